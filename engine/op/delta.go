package op

import "github.com/llmd/llmd/quant"

// ConvTaps is the number of positions that a [DeltaRule]'s convolution sees.
const ConvTaps = 4

// DeltaRule takes rows of [queries | keys | values | z | b | a], of which b and a have an entry
// for each value head. The first three pass through a causal convolution and SiLU; then
// keys are scaled to length 1, and queries to 1/√KeyDim. Each value head keeps a matrix S:
//
//	S *= exp(Decay * softplus(a + StepBias))
//	S += k ⊗ sigmoid(b) (v - k S)
//	out = Norm(q S) * silu(z)
type DeltaRule struct {
	Out, In Value
	Delta
	// Layer counts within Program.Recurrent.
	Layer int
}

// SigmoidGate is In times the sigmoid of By.
type SigmoidGate struct {
	Out, In, By Value
}

// Delta describes one layer of the gated delta rule.
type Delta struct {
	DeltaHeads
	// Conv has ConvTaps weights for each channel, the oldest position's first.
	Conv *Vector
	// Decay, which is negative, and StepBias have an entry for each value head.
	Decay, StepBias *Vector
	Norm            Norm
}

// DeltaHeads is the shape of a [Delta].
type DeltaHeads struct {
	KeyHeads, ValueHeads, KeyDim, ValueDim int
	// Share is the number of neighbouring value heads that read one key head, of which
	// Skew belong to other ranks. After the last key head comes the first again.
	Share, Skew int
}

// KeyHead returns the head of queries and keys that a value head reads.
func (h DeltaHeads) KeyHead(valueHead int) int { return (valueHead + h.Skew) / h.Share % h.KeyHeads }

// Channels returns the width of the queries, keys and values together.
func (h DeltaHeads) Channels() int { return 2*h.KeyHeads*h.KeyDim + h.ValueHeads*h.ValueDim }

// StateBytes returns the size of one layer's state. Each value head has its matrix in
// float32, and its own copy of the convolution's inputs, which are activations.
func (h DeltaHeads) StateBytes(activationBytes int) int64 {
	return int64(h.ValueHeads) * int64(4*h.KeyDim*h.ValueDim+activationBytes*(ConvTaps-1)*(2*h.KeyDim+h.ValueDim))
}

// Vectors returns all of the layer's weights.
func (d Delta) Vectors() []*Vector { return []*Vector{d.Conv, d.Decay, d.StepBias, d.Norm.Scale} }

// Recurrent is the layers that keep a state of fixed size for each sequence. All have one shape.
type Recurrent struct {
	DeltaHeads
	Layers int
}

// DeltaRule records a [DeltaRule], and gives the layer a place in the recurrent state.
func (p *Program) DeltaRule(x Value, d Delta) Value {
	layer := p.Recurrent.Layers
	p.Recurrent = Recurrent{d.DeltaHeads, layer + 1}
	return p.record(DeltaRule{Out: p.next(d.ValueHeads*d.ValueDim, false), In: x, Delta: d, Layer: layer})
}

// SigmoidGate records a [SigmoidGate].
func (p *Program) SigmoidGate(x, by Value) Value {
	return p.record(SigmoidGate{Out: p.next(x.Width, x.Sampled), In: x, By: by})
}

func (o DeltaRule) Reads() []Value   { return []Value{o.In} }
func (o SigmoidGate) Reads() []Value { return []Value{o.In, o.By} }

func (o DeltaRule) Writes() Value   { return o.Out }
func (o SigmoidGate) Writes() Value { return o.Out }

// deltaShare is a rank's value heads, and the key heads that those read. Several ranks may hold a key head.
type deltaShare struct {
	DeltaHeads
	keys, values span
}

func (s *sharder) deltaShare(h DeltaHeads) deltaShare {
	values := inUnits(h.ValueHeads, 1, s.width).of(s.rank)
	keys := span{h.KeyHead(values.first), (values.first+values.count-1)/h.Share - values.first/h.Share + 1}
	if h.Skew = values.first % h.Share; keys.first+keys.count > h.KeyHeads {
		keys, h.Skew = span{0, h.KeyHeads}, values.first
	}
	h.KeyHeads, h.ValueHeads = keys.count, values.count
	return deltaShare{h, keys, values}
}

// deltaInputs cuts the product before a layer, which has a part for each of its six inputs.
func (s *sharder) deltaInputs(m *Matrix, o DeltaRule) *Matrix {
	mine := s.deltaShare(o.DeltaHeads)
	keys, values := mine.keys.times(o.KeyDim), mine.values.times(o.ValueDim)
	return m.rows(keys, keys, values, values, mine.values, mine.values)
}

func (s *sharder) deltaRule(o DeltaRule) Value {
	for _, head := range inUnits(o.ValueHeads, 1, s.width) {
		s.spread[o.Out.ID] = append(s.spread[o.Out.ID], head*o.ValueDim)
	}
	mine, section := s.deltaShare(o.DeltaHeads), ConvTaps*o.KeyHeads*o.KeyDim
	queries, values := mine.keys.times(ConvTaps*o.KeyDim), mine.values.times(ConvTaps*o.ValueDim)
	return s.part.DeltaRule(s.values[o.In.ID], Delta{
		DeltaHeads: mine.DeltaHeads,
		Conv:       o.Conv.spans(queries, span{section + queries.first, queries.count}, span{2*section + values.first, values.count}),
		Decay:      o.Decay.spans(mine.values), StepBias: o.StepBias.spans(mine.values), Norm: o.Norm,
	})
}

// gate needs In to be recorded before the product that makes By, which is then cut as In is.
func (s *sharder) gate(o SigmoidGate) Value {
	s.spread[o.Out.ID] = s.spread[o.In.ID]
	return s.part.SigmoidGate(s.values[o.In.ID], s.values[o.By.ID])
}

// spans returns some entries of a vector of one part.
func (v *Vector) spans(spans ...span) *Vector {
	cut := &Vector{Name: v.Name}
	for _, s := range spans {
		cut.Len += s.count
		cut.Parts = append(cut.Parts, quant.Cut(v.Parts[0], quant.Slice{Rows: 1, Col: s.first, Cols: s.count}))
	}
	return cut
}
