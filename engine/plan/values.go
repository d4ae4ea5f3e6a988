package plan

import (
	"slices"

	"github.com/llmd/llmd/engine/op"
)

// alignment suits cuBLASLt, vector loads and cache lines alike.
const alignment = 256

func aligned(bytes int64) int64 { return (bytes + alignment - 1) / alignment * alignment }

// Values places a program's activations in one arena.
type Values struct {
	// Offsets is indexed by op.Value.ID.
	Offsets []int64
	Bytes   int64
}

// PlaceValues lets values share memory when their lives do not overlap. A value
// outlives its last reader by one op, so that a back end may fuse two neighbours.
// The inputs of an AddNormed also outlive the norm, the product and the activation after it.
func PlaceValues(program *op.Program, bytes func(op.Value) int64) Values {
	owner := make([]int, len(program.Ops)) // the value whose buffer each value uses
	lastUse := make([]int, len(program.Ops))
	for i, o := range program.Ops {
		owner[i] = i
		until := i
		switch o := o.(type) {
		case op.AddNormed:
			until += 2
		case op.Scale:
			owner[i] = owner[o.In.ID]
		case op.Add:
			owner[i] = owner[o.Residual.ID]
		case op.AllReduce:
			owner[i] = owner[o.In.ID]
		}
		lastUse[owner[i]] = i
		for _, v := range o.Reads() {
			lastUse[owner[v.ID]] = max(lastUse[owner[v.ID]], until)
		}
	}

	type extent struct {
		start, end int64
		owner      int
	}
	var live []extent // by ascending start
	values := Values{Offsets: make([]int64, len(program.Ops))}
	for i, o := range program.Ops {
		if owner[i] != i {
			values.Offsets[i] = values.Offsets[owner[i]]
			continue
		}
		live = slices.DeleteFunc(live, func(e extent) bool { return lastUse[e.owner]+1 < i })
		size, start, at := aligned(bytes(o.Writes())), int64(0), 0
		for ; at < len(live) && start+size > live[at].start; at++ {
			start = live[at].end
		}
		live = slices.Insert(live, at, extent{start, start + size, i})
		values.Offsets[i] = start
		values.Bytes = max(values.Bytes, start+size)
	}
	return values
}

// Rows returns the most rows that a value can have.
func (l Limits) Rows(v op.Value) int {
	if v.Sampled {
		return l.MaxQueries
	}
	return l.MaxStepTokens
}
