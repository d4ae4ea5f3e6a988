package cuda

import (
	"fmt"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/kernels/cuda"
)

func (g *gpu) sumOf(o op.AddNormed) cuda.AddNormed {
	return cuda.AddNormed{
		Out: g.value(o.Out), Residual: g.value(o.Residual), Delta: g.value(o.Delta), Gain: g.vector(o.Gain),
		Norm: g.normOf(o.Norm), Width: o.Norm.Scale.Len,
	}
}

// absorbedSum returns the op that makes v, if it is left to the product that v feeds.
func (g *gpu) absorbedSum(v op.Value) (op.AddNormed, bool) {
	o, ok := g.opAt(v.ID).(op.AddNormed)
	return o, ok && o.Norm.Scale.Len == v.Width && g.feedsProduct(v)
}

// feedsSum reports whether v goes straight to a sum that is left to a product.
func (g *gpu) feedsSum(v op.Value) bool {
	o, ok := g.opAt(v.ID + 1).(op.AddNormed)
	if ok && o.Delta == v {
		_, ok = g.absorbedSum(o.Out)
		return ok
	}
	return false
}

func (g *gpu) addNormed(o op.AddNormed) {
	if _, absorbed := g.absorbedSum(o.Out); !absorbed {
		g.addSum(g.sumOf(o), o.Out)
	}
}

// floatNorm is for a norm whose result stays in fp32.
func (g *gpu) floatNorm(o op.RMSNorm) {
	g.addSum(cuda.AddNormed{Out: g.value(o.Out), Delta: g.value(o.In), Norm: g.normOf(o.Norm), Width: o.Out.Width}, o.Out)
}

func (g *gpu) addSum(sum cuda.AddNormed, out op.Value) {
	g.add(fmt.Sprint("add normed ", sum.Width), out.Sampled, func(rows int) { g.queue.AddNormed(rows*out.Width/sum.Width, sum) })
}

func (g *gpu) scale(o op.Scale) {
	at, stride := g.value(o.Out), plan.CUDAStride(o.Out)
	g.add("scale", o.Out.Sampled, func(rows int) { g.queue.Scale(at, rows*stride, o.By, o.Cap) })
}

func (g *gpu) gateColumns(o op.GateColumns) {
	gate := cuda.GateColumns{
		Out: g.value(o.Out), Gates: g.value(o.Gates), Ups: g.value(o.Ups) + cuda.Ptr(4*o.First),
		Width: int32(o.Out.Width), UpsStride: int32(o.Ups.Width), Gate: cuda.Gate(o.Gate),
	}
	g.add("gate columns", o.Out.Sampled, func(rows int) { g.queue.GateColumns(rows, gate) })
}
