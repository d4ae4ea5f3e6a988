package cuda

import (
	"cmp"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

// RunExact implements backend.Lossless.
func (g *gpu) RunExact(s *step.Step) error {
	g.exact = true
	defer func() { g.exact = false }()
	if err := g.launch(s, g.pad(len(s.Tokens)), g.pad(len(s.Queries)), g.forward); err != nil {
		return err
	}
	return g.Collect(s)
}

// exactLinear runs l on the checkpoint's own weights, which it reads into the wide scratch.
func (g *gpu) exactLinear(l cuda.Linear, m *op.Matrix) {
	if l.W = []cuda.Weights{g.readExact(g.buffer(g.buffers.Wide), m)}; g.err == nil {
		g.queue.Linear(l)
	}
}

// readExact puts m.Exact on the card, as one dense matrix.
func (g *gpu) readExact(at cuda.Ptr, m *op.Matrix) cuda.Weights {
	// Pieces are small, so that even the least of a layer's matrices keeps all readers busy.
	var pieces []cuda.Piece
	for _, p := range plan.PlaceExact(m, g.plan.DType).Pieces(cuda.MaxPieceBytes / 8) {
		pieces = append(pieces, cuda.Piece(p))
	}
	if g.err == nil {
		g.err = cmp.Or(g.queue.Err(), g.device.Fill(at, pieces))
	}
	return cuda.Weights{At: at, N: m.Rows, Format: new(pack.FormatOf(quant.Layout{Code: g.plan.DType}, g.plan.DType))}
}
