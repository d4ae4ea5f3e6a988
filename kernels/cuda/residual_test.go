package cuda_test

import (
	"math"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/quant"
)

// normedSum makes up a sum whose delta is past float16's range, and returns its result too.
func (r *rig) normedSum(rows, width int, gain []float32) (cuda.AddNormed, []float32) {
	const eps = 1e9
	x, delta, scale := r.random(rows*width, 1), ref.Scale(r.random(rows*width, 1), 1e5, 0), r.random(width, 1)
	return cuda.AddNormed{
		Out: put(r, r.random(rows*width, 1)), Residual: put(r, x), Delta: put(r, delta), Gain: put(r, gain),
		Norm: cuda.Norm{Scale: put(r, scale), Eps: eps}, Width: width,
	}, ref.AddNormed(x, delta, scale, gain, eps)
}

func (r *rig) checkAtEnd(sum cuda.Ptr, want []float32) {
	r.Cleanup(func() { r.near("the stored sum", get[float32](r, sum, len(want)), want, 1e-5) })
}

func TestAddNormedMatchesTheReference(t *testing.T) {
	r := newRig(t, quant.F16)
	for i, width := range []int{8, 512, 520, 4096, 5376, 8192} {
		sum, want := r.normedSum(3, width, [][]float32{nil, {0.3}}[i%2])
		r.AddNormed(3, sum)
		r.near(width, get[float32](r, sum.Out, len(want)), want, 1e-5)
	}
}

func TestAProductWorksOutTheSumBeforeIt(t *testing.T) {
	eachType(t, func(r *rig) {
		r.useLibrary()
		for i, c := range []productCase{
			{rows: 1, k: 5376}, {rows: 2, k: 72}, {rows: 1, k: 8192, output: cuda.ToSwiGLU}, {rows: 3, k: 520}, {rows: 20, k: 136, output: cuda.ToSwiGLU},
			{rows: 2, k: 4224, ordered: true, layouts: []quant.Example{awq}}, {rows: 9, k: 256, ordered: true, layouts: []quant.Example{awq}},
			{rows: 1, k: 256, output: cuda.ToSwiGLU, layouts: []quant.Example{awq, dense}},
		} {
			if c.n, c.normed, c.summed = 32, true, true; c.layouts == nil {
				c.layouts = []quant.Example{dense}
			}
			c.biased = i%2 == 0
			r.checkProduct(c)
		}
		for i, example := range quant.ExampleLayouts() {
			if example.Inputs != (quant.Inputs{}) {
				r.checkProduct(productCase{rows: 1 + i%3, n: 32, k: 256, normed: true, summed: true, layouts: []quant.Example{example}})
			}
		}
	})
}

func TestScaleCapsSoftlyAndHidesNoInfinity(t *testing.T) {
	r := newRig(t, quant.BF16)
	for _, limit := range []float32{0, 30} {
		x := r.random(1032, 20)
		want := ref.Scale(x, 1.5, limit)
		if limit != 0 {
			x[5], want[5] = float32(math.Inf(1)), nan
		}
		at := put(r, x)
		r.Scale(at, len(x), 1.5, limit)
		r.near(limit, get[float32](r, at, len(x)), want, 1e-6)
	}
}

func TestGateColumnsReadsItsOwnUps(t *testing.T) {
	eachType(t, func(r *rig) {
		const rows, width, all = 3, 520, 1560
		gates, ups, out := r.random(rows*width, 1), r.random(rows*all, 1), r.poisoned(rows*width)
		r.GateColumns(rows, cuda.GateColumns{
			Out: out, Gates: r.putHalves(gates), Ups: put(r, ups) + 4*width, Width: width, UpsStride: all, Gate: cuda.Gate(op.GELU),
		})
		r.near("gated", r.getHalves(out, rows*width), ref.Gated(ref.Beside(gates, ups, width, width), width, op.GELU), r.rounding())
	})
}
