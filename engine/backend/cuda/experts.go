package cuda

import (
	"fmt"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/pack"
)

// experts adds the stage of a mixture and any norm of its router's input, and returns how many of the ops after it it absorbed.
func (g *gpu) experts(norm *op.RMSNorm, o op.Experts) int {
	if o.InRAM {
		return g.expertsInRAM(norm, o)
	}
	e := cuda.Experts{
		X: g.value(o.In), Factors: g.vector(o.Factors), Top: o.Top, Shared: o.Shared, Normalise: o.Normalise,
		Router: cuda.Linear{X: g.value(o.RouterIn), W: g.weightsOf(o.Router), Bias: g.vector(o.Router.Bias), K: o.Router.Cols},
		GateUp: g.bank(o.GateUp, o.Count), Down: g.bank(o.Down, o.Count), Scratch: g.buffer(g.buffers.Experts.Scratch),
	}
	if e.GateUp.Gate = cuda.Gate(o.Gate); norm != nil {
		e.Router.X, e.Router.Norm, e.Router.Prepared = g.value(norm.In), g.normOf(norm.Norm), g.value(norm.Out)
	}
	kind := fmt.Sprint("experts ", o.Taken(), o.Inner(), e.GateUp.W.Order != 0, kindOf(e.Router))
	for _, bank := range []cuda.Bank{e.GateUp, e.Down} {
		kind += fmt.Sprint(" ", bank.W.Format.Name, bank.W.Format.RecordBytes)
	}
	exactly := func(product cuda.Grouped) { g.exactGrouped(product, o) }
	return g.addExperts(kind, o, func(rows int, y cuda.Ptr, output cuda.Output) {
		if e.Rows, e.Y, e.Output, e.Multiply = rows, y, output, nil; g.exact && o.GateUp.Exact != nil {
			e.Multiply = exactly
		}
		g.queue.Experts(e)
	})
}

// addExperts adds the stage in which run leaves a mixture's results where the ops after it want them.
func (g *gpu) addExperts(kind string, o op.Experts, run func(rows int, y cuda.Ptr, output cuda.Output)) int {
	out, output := o.Out, cuda.ToHalf
	switch next := g.opAt(o.Out.ID + 1).(type) {
	case op.AllReduce:
		if add, ok := g.opAt(next.Out.ID + 1).(op.Add); ok && add.Delta == next.Out {
			g.sumShares(kind, add, run)
			return 2
		}
	case op.Add:
		if next.Delta == o.Out {
			out, output = next.Out, cuda.AddToFloat
		}
	}
	if plan.CUDAIsFloat(g.program, o.Out) && out == o.Out {
		output = cuda.ToFloat
	}
	y := g.value(out)
	g.add(kind, false, func(rows int) { run(rows, y, output) })
	return out.ID - o.Out.ID
}

func (g *gpu) bank(m *op.Matrix, count int) cuda.Bank {
	placed := g.image.Bank(m)
	w := cuda.Weights{At: g.weights + cuda.Ptr(placed.Offset), N: m.Rows / count, Format: new(pack.FormatOf(placed.Layout, g.plan.DType))}
	if placed.Orders >= 0 {
		w.Order = g.weights + cuda.Ptr(placed.Orders)
	}
	return cuda.Bank{W: w, Count: count, K: m.Cols, Bias: g.vector(m.Bias)}
}

// exactGrouped runs a product on the checkpoint's own weights, an expert at a time.
func (g *gpu) exactGrouped(product cuda.Grouped, o op.Experts) {
	bank := o.Down
	if product.Gate != (cuda.Gate{}) {
		bank = o.GateUp
	}
	product.Count = 1
	for e := range o.Count {
		if product.W = g.readExact(g.buffer(g.buffers.Experts.Exact), bank.Expert(e, o.Count)); g.err != nil {
			return
		}
		g.queue.Grouped(product)
		if product.Offsets += 4; product.Bias != 0 {
			product.Bias += cuda.Ptr(4 * product.W.N)
		}
	}
}
