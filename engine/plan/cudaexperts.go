package plan

import (
	"fmt"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/pack"
)

// CUDAExperts places what layers of experts use in turn.
type CUDAExperts struct {
	// Scratch is for cuda.Experts, and Exact takes one expert's matrix as the checkpoint has it.
	Scratch, Exact int64
}

// placeCUDAExperts also returns the room that grouped products want for their gathered inputs.
func placeCUDAExperts(program *op.Program, limits Limits, take func(bytes int64) int64) (at CUDAExperts, wide int64) {
	var scratch, exact int64
	for _, o := range program.Ops {
		e, ok := o.(op.Experts)
		if !ok || e.InRAM {
			continue
		}
		rows := limits.Rows(e.In)
		scratch = max(scratch, choose.Mixture{Count: e.Count, Taken: e.Taken(), Hidden: e.In.Width, Inner: e.Inner()}.Scratch(rows).Bytes)
		wide = max(wide, choose.ArrangedBytes(rows*e.Taken(), max(e.In.Width, e.Inner())))
		if e.GateUp.Exact != nil {
			exact = max(exact, 2*int64(e.GateUp.Rows/e.Count)*int64(e.GateUp.Cols))
		}
	}
	return CUDAExperts{take(scratch), take(exact)}, wide
}

func cudaCanRunExperts(o op.Experts) error {
	switch {
	case o.InRAM:
	case o.In.Width%pack.TileRows != 0 || o.Inner()%pack.TileRows != 0:
		return fmt.Errorf("an expert has %d inputs and %d inner columns, and the CUDA kernels need multiples of %d; use --device cpu", o.In.Width, o.Inner(), pack.TileRows)
	case o.Count-o.Taken()+o.Top > choose.MaxExperts || o.Taken() > choose.MaxTaken:
		return fmt.Errorf("a token goes through %d of %d experts, and the CUDA kernels serve at most %d of %d; use --device cpu", o.Taken(), o.Count, choose.MaxTaken, choose.MaxExperts)
	}
	return nil
}
