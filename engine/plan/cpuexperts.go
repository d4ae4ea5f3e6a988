package plan

import (
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// CPUExperts places the scratch that all of a program's mixtures share on the CPU; see simd.Experts.
type CPUExperts struct {
	Scores, Sorted, Ungated, Gated, Prepared Region
	// Exact holds some rows of an exact expert.
	Exact Region
}

func placeCPUExperts(ops []op.Op, rows int, dtype quant.DType, take func(count int, bytesEach int64) Region) CPUExperts {
	var scores, sorted, gated, prepared, exact int64
	for _, o := range ops {
		if e, ok := o.(op.Experts); ok {
			taken, gateUp, down := int64(e.Taken()), e.GateUp.Expert(0, e.Count), e.Down.Expert(0, e.Count)
			scores, sorted, gated = max(scores, int64(e.Count)), max(sorted, taken*int64(e.In.Width)), max(gated, taken*int64(e.Inner()))
			prepared = max(prepared, cpuInputBytes(e.Router), taken*cpuInputBytes(gateUp), taken*cpuInputBytes(down))
			exact = max(exact, cpuExactRoom(gateUp, dtype), cpuExactRoom(down, dtype))
		}
	}
	return CPUExperts{take(rows, 4*scores), take(rows, 4*sorted), take(rows, 8*gated), take(rows, 4*gated), take(rows, prepared), take(1, exact)}
}
