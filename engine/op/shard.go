package op

import (
	"fmt"
	"slices"

	"github.com/llmd/llmd/quant"
)

// Layers returns the number of layers, which is the most stages that a pipeline may have.
func (p *Program) Layers() int { return len(p.layerStarts()) }

// Entangled reports whether more than the residual stream passes between layers, which rules out a pipeline.
func (p *Program) Entangled() bool {
	return slices.ContainsFunc(p.Ops, func(o Op) bool {
		_, gates := o.(GateColumns)
		attend, _ := o.(Attend)
		return gates || attend.Borrows
	})
}

// MostRanks returns how many ranks can share each layer: each needs a query head, a row
// of every matrix, and a whole group of every expert's inner columns.
func (p *Program) MostRanks() int {
	most := p.Logits().Width
	for _, o := range p.Ops {
		most = min(most, o.Writes().Width)
		if attend, ok := o.(Attend); ok {
			most = min(most, attend.Heads)
		}
		if delta, ok := o.(DeltaRule); ok {
			most = min(most, delta.ValueHeads)
		}
		if experts, ok := o.(Experts); ok {
			most = min(most, max(1, experts.Inner()/experts.innerUnit()))
		}
	}
	return most
}

// Shard returns one rank's part of the program. Each stage has width ranks, at most
// [Program.MostRanks], and the given number of layers; rank r is in stage r/width.
func (p *Program) Shard(width int, layers []int, rank int) *Program {
	if width == 1 && len(layers) <= 1 {
		return p
	}
	s := &sharder{
		whole: p, part: &Program{Groups: slices.Clone(p.Groups)}, width: width, rank: rank % width,
		values: map[int]Value{}, spread: map[int]shares{}, tables: map[*Matrix]*Matrix{},
	}
	for i, g := range p.Groups {
		s.part.Groups[i].KVHeads, s.part.Groups[i].Layers = kvHeadsOf(g.KVHeads, width, s.rank).count, 0
	}
	from, to := p.stageOps(layers, rank/width)
	if from > 0 {
		residual := p.Ops[from-1].Writes()
		s.values[residual.ID] = s.part.record(Receive{Out: s.part.next(residual.Width, false), From: rank - width})
	}
	for _, o := range p.Ops[from:to] {
		s.values[o.Writes().ID] = s.shard(o)
	}
	last := s.gathered(p.Ops[to-1].Writes())
	if to < len(p.Ops) {
		s.part.record(Send{Out: s.part.next(0, false), In: last, To: rank + width})
	}
	return s.part
}

// layerStarts returns each layer's first op, which follows the last sum before its attention.
func (p *Program) layerStarts() (starts []int) {
	afterSum := 0
	for i, o := range p.Ops {
		switch o.(type) {
		case Add, AddNormed:
			if starts != nil { // the first layer takes all that comes before it
				afterSum = i + 1
			}
		case Attend, DeltaRule:
			starts = append(starts, afterSum)
		}
	}
	return starts
}

// stageOps returns a stage's range of ops.
func (p *Program) stageOps(layers []int, stage int) (from, to int) {
	starts, first := p.layerStarts(), 0
	for _, count := range layers[:stage] {
		first += count
	}
	if stage >= len(layers)-1 {
		return starts[first], len(p.Ops)
	}
	return starts[first], starts[first+layers[stage]]
}

// sharder records a rank's part of a stage. Its maps are keyed by the whole program's values.
type sharder struct {
	whole, part *Program
	width, rank int // within the stage

	values map[int]Value
	// spread has the values of which each rank holds only some columns.
	spread map[int]shares
	// tables keeps a tied embedding and head one matrix.
	tables map[*Matrix]*Matrix
}

func (s *sharder) shard(o Op) Value {
	switch o := o.(type) {
	case Embed:
		table, vocab := s.table(o.Table)
		return s.summed(s.part.record(Embed{Out: s.part.next(table.Cols, false), Table: table, First: vocab[s.rank]}))
	case RMSNorm:
		return s.part.RMSNorm(s.gathered(o.In), o.Norm)
	case Linear:
		return s.linear(o)
	case Attend:
		return s.attend(o)
	case SwiGLU:
		s.spread[o.Out.ID] = s.inner(o)
		return s.part.Gated(s.values[o.In.ID], o.Gate)
	case DeltaRule:
		return s.deltaRule(o)
	case SigmoidGate:
		return s.gate(o)
	case Experts:
		return s.experts(o)
	case Add:
		return s.part.Add(s.gathered(o.Residual), s.gathered(o.Delta))
	case AddNormed:
		return s.part.AddNormed(s.gathered(o.Residual), s.gathered(o.Delta), o.Norm, o.Gain)
	case Scale:
		return s.part.Scale(s.gathered(o.In), o.By, o.Cap)
	case GateColumns:
		return s.part.GateColumns(s.gathered(o.Gates), s.gathered(o.Ups), o.First, o.Gate)
	case SampledRows:
		return s.part.SampledRows(s.gathered(o.In))
	}
	panic(fmt.Sprintf("op: no rule shares out %T", o))
}

// gathered returns all columns of a value.
func (s *sharder) gathered(v Value) Value {
	if spread := s.spread[v.ID]; spread != nil && s.width > 1 {
		s.values[v.ID] = s.part.record(AllGather{Out: s.part.next(v.Width, v.Sampled), In: s.values[v.ID], Widths: spread.widths()})
		delete(s.spread, v.ID)
	}
	return s.values[v.ID]
}

func (s *sharder) summed(v Value) Value {
	if s.width == 1 {
		return v
	}
	return s.part.record(AllReduce{Out: s.part.next(v.Width, v.Sampled), In: v})
}

func (s *sharder) linear(o Linear) Value {
	m, inputs := o.Weight, s.spread[o.In.ID]
	if m.Cut == CutColumns && inputs != nil && m.cutsAt(inputs) {
		return s.summed(s.part.Linear(s.values[o.In.ID], m.columns(inputs.of(s.rank))))
	}
	// Columns that cannot be cut are all read, and the rows are cut instead.
	in := s.gathered(o.In)
	if m.Cut == CutNever {
		return s.part.Linear(in, m)
	}
	switch next := s.whole.Reader(o.Out).(type) {
	case Attend:
		queries := queryHeads(next.Attention, s.width).of(s.rank).times(next.HeadDim)
		keys := kvHeadsOf(next.KVHeads, s.width, s.rank).times(next.HeadDim)
		return s.part.Linear(in, m.rows([]span{queries, keys, keys}[:len(m.Parts)]...))
	case DeltaRule:
		return s.part.Linear(in, s.deltaInputs(m, next))
	case SigmoidGate:
		return s.part.Linear(in, m.rows(s.spread[next.In.ID].of(s.rank)))
	case SwiGLU:
		inner := s.inner(next).of(s.rank)
		return s.part.Linear(in, m.rows(inner, inner))
	}
	m, s.spread[o.Out.ID] = s.table(m)
	return s.part.Linear(in, m)
}

// table cuts a matrix of one part by rows.
func (s *sharder) table(m *Matrix) (*Matrix, shares) {
	rows := evenly(m.Rows, 1, s.width)
	if s.tables[m] == nil {
		s.tables[m] = m.rows(rows.of(s.rank))
	}
	return s.tables[m], rows
}

// inner cuts an MLP where the product after it can be cut, if that leaves something for every rank.
func (s *sharder) inner(o SwiGLU) shares {
	unit := 1
	if down, ok := s.whole.Reader(o.Out).(Linear); ok {
		if u := down.Weight.columnUnit(); u > 0 && o.Out.Width >= u*s.width {
			unit = u
		}
	}
	return evenly(o.Out.Width, unit, s.width)
}

func (s *sharder) attend(o Attend) Value {
	heads, kv := queryHeads(o.Attention, s.width), kvHeadsOf(o.KVHeads, s.width, s.rank)
	for _, head := range heads {
		s.spread[o.Out.ID] = append(s.spread[o.Out.ID], head*o.HeadDim)
	}
	if o.KeyScales != nil {
		o.KeyScales, o.ValueScales = o.KeyScales[kv.first:][:kv.count], o.ValueScales[kv.first:][:kv.count]
	}
	if own := heads.of(s.rank); o.Sinks != nil {
		sinks := quant.Cut(o.Sinks.Parts[0], quant.Slice{Rows: 1, Col: own.first, Cols: own.count})
		o.Sinks = &Vector{Name: o.Sinks.Name, Len: own.count, Parts: []quant.Matrix{sinks}}
	}
	o.Heads, o.KVHeads, o.Layer = heads.of(s.rank).count, kv.count, s.part.Groups[o.Group].place(o.Attention)
	o.QKV, o.Out = s.values[o.QKV.ID], s.part.next(o.Heads*o.HeadDim, false)
	return s.part.record(o)
}

// columnUnit is the [quant.ColumnUnit] of a matrix of one part, and 0 for any other.
func (m *Matrix) columnUnit() int {
	if len(m.Parts) != 1 {
		return 0
	}
	return quant.ColumnUnit(m.Parts[0])
}

func (m *Matrix) cutsAt(inputs shares) bool {
	unit := m.columnUnit()
	return !slices.ContainsFunc(inputs[1:len(inputs)-1], func(col int) bool { return unit == 0 || col%unit != 0 })
}

// rows returns a span of each part's rows.
func (m *Matrix) rows(spans ...span) *Matrix {
	cut := &Matrix{Name: m.Name, Cols: m.Cols, Cut: m.Cut}
	if m.Bias != nil {
		cut.Bias = &Vector{Name: m.Bias.Name}
	}
	for i, s := range spans {
		cut.Rows += s.count
		cut.take(m, i, quant.Slice{Row: s.first, Rows: s.count, Cols: m.Cols})
		if m.Bias != nil {
			cut.Bias.Len += s.count
			cut.Bias.Parts = append(cut.Bias.Parts, quant.Cut(m.Bias.Parts[i], quant.Slice{Rows: 1, Col: s.first, Cols: s.count}))
		}
	}
	return cut
}

// columns returns a span of the columns. The first has the bias, so that the sum has it once.
func (m *Matrix) columns(s span) *Matrix {
	cut := &Matrix{Name: m.Name, Rows: m.Rows, Cols: s.count, Cut: m.Cut}
	if s.first == 0 {
		cut.Bias = m.Bias
	}
	for i, part := range m.Parts {
		rows, _ := part.Shape()
		cut.take(m, i, quant.Slice{Rows: rows, Col: s.first, Cols: s.count})
	}
	return cut
}

func (m *Matrix) take(from *Matrix, part int, s quant.Slice) {
	m.Parts = append(m.Parts, quant.Cut(from.Parts[part], s))
	if from.Exact != nil {
		m.Exact = append(m.Exact, quant.Cut(from.Exact[part], s))
	}
}
