package cuda

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/quant"
)

// fewRows take no longer to sum in fp32 than in bf16, with its extra kernel.
const fewRows = 4

// reach returns nobody after an error, since what this rank would send then means nothing.
func (g *gpu) reach(team cuda.Team) cuda.Team {
	if g.err != nil || g.queue.Err() != nil {
		return nobody{}
	}
	return team
}

func (g *gpu) keepError(err error) { g.err = cmp.Or(g.err, err) }

// sumFloats adds the ranks' fp32 rows in place. Embeddings, of which all but one are zeros, stay exact.
func (g *gpu) sumFloats(o op.AllReduce) {
	at, staging := g.value(o.Out), g.buffer(g.buffers.Staging)
	_, exact := g.opAt(o.In.ID).(op.Embed)
	g.add(fmt.Sprint("sum ", exact), false, func(rows int) {
		count := rows * o.Out.Width
		if exact || rows <= fewRows {
			g.keepError(g.reach(g.teams.stage).Sum(at, count, quant.F32))
			return
		}
		g.queue.NarrowShare(staging, at, count)
		g.keepError(g.reach(g.teams.stage).Sum(staging, count, quant.BF16))
		g.queue.WidenSum(at, staging, count)
	})
}

// sumProduct adds the stage of a product whose sum over the ranks joins the residual stream.
func (g *gpu) sumProduct(l cuda.Linear, weight *op.Matrix, add op.Add) {
	g.sumShares(kindOf(l), add, func(rows int, y cuda.Ptr, output cuda.Output) {
		l.Y, l.Output = y, output
		g.multiply(l, weight, rows)
	})
}

// sumShares adds a stage that has run write this rank's share of add's delta, and then sums the shares.
func (g *gpu) sumShares(kind string, add op.Add, run func(rows int, y cuda.Ptr, output cuda.Output)) {
	residual, share, width := g.value(add.Out), g.value(add.Delta), add.Out.Width

	// Few rows are summed in the residual stream itself, whose old value only the first rank keeps.
	few := cuda.ToFloat
	if g.plan.Rank%g.plan.Split.Width() == 0 {
		few = cuda.AddToFloat
	}
	g.add("summed "+kind, false, func(rows int) {
		if rows <= fewRows {
			run(rows, residual, few)
			g.keepError(g.reach(g.teams.stage).Sum(residual, rows*width, quant.F32))
			return
		}
		if staging := g.buffer(g.buffers.Staging); g.plan.DType == quant.BF16 {
			run(rows, share, cuda.ToHalf)
		} else {
			run(rows, staging, cuda.ToFloat)
			g.queue.NarrowShare(share, staging, rows*width)
		}
		g.keepError(g.reach(g.teams.stage).Sum(share, rows*width, quant.BF16))
		g.queue.AddSum(residual, share, rows*width)
	})
}

// gather adds the stage of o, and reports whether it absorbed next.
func (g *gpu) gather(o op.AllGather, next op.Op) bool {
	out := o.Out
	join := cuda.Join{
		Pieces: g.buffer(g.buffers.Staging), Starts: g.buffer(g.buffers.Starts[o.Out]),
		Members: len(o.Widths), Widest: plan.CUDAStride(op.Value{Width: slices.Max(o.Widths)}),
	}
	if plan.CUDAIsFloat(g.program, o.In) {
		join.Output = cuda.ToFloat
		if add, ok := next.(op.Add); ok && add.Delta == o.Out {
			join.Output, out = cuda.AddToFloat, add.Out
		} else if !plan.CUDAIsFloat(g.program, o.Out) {
			g.keepError(unsupported(o))
		}
	}
	join.Out, join.Stride = g.value(out), plan.CUDAStride(out)

	starts := []int32{0}
	for i, width := range o.Widths {
		starts = append(starts, starts[i]+int32(width))
	}
	g.keepError(g.device.Upload(join.Starts, cuda.Bytes(starts)))
	own := g.value(o.In)
	g.add(join.Output, out.Sampled, func(rows int) {
		g.keepError(g.reach(g.teams.stage).Gather(join.Pieces, own, join.PieceBytes(rows)))
		g.queue.Join(rows, join)
	})
	return out != o.Out
}

func (g *gpu) sendOn(o op.Send) {
	at, to := g.value(o.In), g.plan.Split.Stage(o.To)
	g.add("send", false, func(rows int) { g.keepError(g.reach(g.teams.line).Send(to, at, 4*rows*o.In.Width)) })
}

func (g *gpu) receive(o op.Receive) {
	at, from := g.value(o.Out), g.plan.Split.Stage(o.From)
	g.add("receive", false, func(rows int) {
		g.keepError(g.reach(g.teams.line).Receive(from, at, 4*rows*o.Out.Width))
		g.angles(rows)
	})
}
