package cuda

import (
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
)

// recurrence is the pool of recurrent states, each ordered by layer, and the current step's work on it.
type recurrence struct {
	states cuda.Ptr
	work   cuda.DeltaWork
	// The slices are reused by every step.
	lone, pieces []choose.Piece
	starts       []int32
}

func (g *gpu) allocateStates() (err error) {
	if bytes := plan.StateBytes(g.program.Recurrent, plan.CUDA); bytes > 0 {
		g.recurrence.states, err = g.device.Alloc(int64(g.plan.States) * bytes)
	}
	return err
}

func (g *gpu) deltaRule(o op.DeltaRule) {
	bytes := plan.StateBytes(g.program.Recurrent, plan.CUDA)
	d := cuda.DeltaRule{
		Out: g.value(o.Out), In: g.value(o.In), InStride: int32(plan.CUDAStride(o.In)), Scratch: g.buffer(g.buffers.Delta),
		States: g.recurrence.states + cuda.Ptr(int64(o.Layer)*bytes/int64(g.program.Recurrent.Layers)), StateBytes: bytes,
		Conv: g.vector(o.Conv), Decay: g.vector(o.Decay), StepBias: g.vector(o.StepBias), Norm: g.vector(o.Norm.Scale), Eps: o.Norm.Eps,
		KeyHeads: int32(o.KeyHeads), ValueHeads: int32(o.ValueHeads), KeyDim: int32(o.KeyDim), ValueDim: int32(o.ValueDim),
		Share: int32(o.Share), Skew: int32(o.Skew),
	}
	g.add(o.DeltaHeads, false, func(rows int) {
		d.Rows = int32(rows)
		g.queue.DeltaRule(d, g.recurrence.work)
	})
}

func (g *gpu) sigmoidGate(o op.SigmoidGate) {
	g.add("sigmoid gate", o.Out.Sampled, func(rows int) {
		g.queue.SigmoidGate(g.value(o.Out), g.value(o.In), g.value(o.By), rows*plan.CUDAStride(o.Out))
	})
}

func (g *gpu) packRecurrence(p *packer, s *step.Step) {
	if g.program.Recurrent.Layers == 0 {
		return
	}
	r := &g.recurrence
	r.lone, r.pieces, r.starts = r.lone[:0], r.pieces[:0], r.starts[:0]
	for _, span := range s.Spans {
		list := &r.lone
		if span.Len > 1 {
			list, r.starts = &r.pieces, append(r.starts, int32(len(r.pieces)))
		}
		first := len(*list)
		*list = choose.AppendPieces(*list, spanOf(span), span.From, span.To)
		for i := first; i < len(*list); i++ {
			piece := &(*list)[i]
			if snapshot := s.SnapshotAt(int(piece.Row + piece.Count - 1)); snapshot != nil {
				piece.Snapshot = snapshot.State
			}
		}
	}
	for len(r.pieces) == 0 && len(r.lone) < g.frame.rows { // a graph's grid is fixed
		r.lone = append(r.lone, choose.Piece{})
	}
	r.work = cuda.DeltaWork{Lone: packList(p, r.lone), Pieces: packList(p, r.pieces), Starts: packList(p, r.starts)}
}

func packList[T any](p *packer, items []T) cuda.WorkList {
	room, at := reserve[T](p, len(items))
	return cuda.WorkList{At: at, Len: copy(room, items)}
}

func spanOf(s step.Span) choose.Span {
	return choose.Span{Slot: s.Slot, Row: s.Row, Pos: s.Pos, Len: s.Len}
}
