package cuda

import (
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
)

// mixesRows reports whether one row's result depends on other rows, or is kept for later steps.
func mixesRows(o op.Op) bool {
	switch o.(type) {
	case op.Attend, op.DeltaRule:
		return true
	}
	return false
}

// beginTail follows each op that mixes rows. After the model's last, a row that wants no logits has no effect,
// so the step drops those rows there, which spares a prompt most of a layer.
func (g *gpu) beginTail(after op.Value) {
	rest := g.program.Ops[after.ID+1:]
	if !g.samples() || slices.ContainsFunc(rest, mixesRows) {
		return
	}
	g.inTail = true
	for _, earlier := range g.program.Ops[:after.ID+1] {
		v := earlier.Writes()
		if !slices.ContainsFunc(rest, func(o op.Op) bool { return slices.Contains(o.Reads(), v) }) {
			continue
		}
		at, rowBytes := g.value(v), 2*plan.CUDAStride(v)
		if plan.CUDAIsFloat(g.program, v) {
			rowBytes *= 2
		}
		g.add("keep rows", false, func(rows int) {
			if g.frame.dropsRows {
				g.queue.KeepRows(at, rowBytes, g.frame.gatherAt, rows)
			}
		})
	}
}
