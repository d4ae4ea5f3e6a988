package cuda

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

// linear adds the stage of a product and any norm before it, and returns how many of the ops after it it absorbed.
func (g *gpu) linear(norm *op.RMSNorm, o op.Linear) int {
	next := g.opAt(o.Out.ID + 1)
	output, out := g.fuse(o, next)
	l := cuda.Linear{
		Y: g.value(out), X: g.value(o.In), W: g.weightsOf(o.Weight), Bias: g.vector(o.Weight.Bias),
		K: o.Weight.Cols, YStride: plan.CUDAStride(out), Output: output,
		Prepared: g.buffer(g.buffers.Prepared), Ungated: g.value(o.Out),
	}
	if norm != nil {
		l.X, l.Norm, l.Prepared = g.value(norm.In), g.normOf(norm.Norm), g.value(norm.Out)
		if sum, ok := g.absorbedSum(norm.In); ok && norm.Out.ID == norm.In.ID+1 {
			l.Sum = g.sumOf(sum)
		}
	}
	if gated, ok := next.(op.SwiGLU); ok {
		l.Gate = cuda.Gate(gated.Gate)
	}
	if sum, ok := next.(op.AllReduce); ok {
		if add, ok := g.opAt(sum.Out.ID + 1).(op.Add); ok && add.Delta == sum.Out {
			g.sumProduct(l, o.Weight, add)
			return 2
		}
	}
	l.Feeds = len(l.W) == 1 && (g.feedsProduct(out) || g.feedsSum(out))
	if at, ok := g.buffers.RowScales[o.Weight]; ok && len(l.W) == 1 {
		l.Scales = g.buffer(at)
		g.queue.RowScales(l.Scales, l.W[0], l.K)
	}
	g.add(kindOf(l), out.Sampled, func(rows int) { g.multiply(l, o.Weight, rows) })
	return out.ID - o.Out.ID
}

// feedsProduct reports whether v goes straight to a product: through its norm, or else to it alone.
func (g *gpu) feedsProduct(v op.Value) bool {
	if norm, ok := g.opAt(v.ID + 1).(op.RMSNorm); ok && norm.In == v {
		next, ok := g.opAt(v.ID + 2).(op.Linear)
		return ok && next.In == norm.Out
	}
	next, ok := g.opAt(v.ID + 1).(op.Linear)
	return ok && next.In == v && !slices.ContainsFunc(g.program.Ops[v.ID+2:], func(o op.Op) bool { return slices.Contains(o.Reads(), v) })
}

func (g *gpu) multiply(l cuda.Linear, weight *op.Matrix, rows int) {
	l.Rows, l.Feeds = rows, l.Feeds && !g.exact // exact weights take the scratch in which sums would wait
	if g.exact && weight.Exact != nil {
		g.exactLinear(l, weight)
	} else {
		g.queue.Linear(l)
	}
}

// fuse returns what a product does with its sums, and the value that it writes.
func (g *gpu) fuse(o op.Linear, next op.Op) (cuda.Output, op.Value) {
	switch next := next.(type) {
	case op.Add:
		if next.Delta == o.Out {
			return cuda.AddToFloat, next.Out
		}
	case op.SwiGLU:
		if next.In == o.Out {
			return cuda.ToSwiGLU, next.Out
		}
	}
	if plan.CUDAIsFloat(g.program, o.Out) {
		return cuda.ToFloat, o.Out
	}
	return cuda.ToHalf, o.Out
}

// weightsOf joins the parts of a matrix that one launch can take together.
func (g *gpu) weightsOf(m *op.Matrix) (joined []cuda.Weights) {
	for i, part := range g.image.Parts(m) {
		w := cuda.Weights{At: g.weights + cuda.Ptr(part.Offset), N: part.Rows, Format: new(pack.FormatOf(part.Layout, g.plan.DType))}
		if part.Order >= 0 {
			w.Order, w.Places = g.weights+cuda.Ptr(part.Order), g.buffer(g.buffers.Places[m][i])
			g.err = cmp.Or(g.err, g.device.Upload(w.Places, cuda.Bytes(pack.Places(quant.Order(m.Parts[i])))))
		}
		if last := len(joined) - 1; last >= 0 && continues(joined[last], w, m.Cols) {
			joined[last].N += w.N
		} else {
			joined = append(joined, w)
		}
	}
	return joined
}

func continues(a, b cuda.Weights, cols int) bool {
	return *a.Format == *b.Format && a.Order == b.Order && a.At+cuda.Ptr(a.Format.Bytes(a.N, cols)) == b.At &&
		(a.Format.RowMajor() || a.N%pack.TileRows == 0)
}

// kindOf is equal between products that choose the same kernels.
func kindOf(l cuda.Linear) string {
	kind := fmt.Sprint(l.K, l.YStride, l.Output, l.Bias != 0, l.Norm.Scale != 0, l.Sum.Out != 0, l.Feeds)
	for _, w := range l.W {
		kind += fmt.Sprint(" ", w.N, w.Format.Name, w.Format.RecordBytes, w.Order != 0, w.Format.Layout.Inputs.Rotate)
	}
	return kind
}
