package cuda_test

import (
	"fmt"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/cuda/cudatest"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

var awq = exampleNamed("int4-g128-f16-zint")

// newest returns wgmm where the card has it for a layout, and else gemm.
func (r *rig) newest(example quant.Example) choose.Product {
	if choose.HasWgmm(r.device.Card(), new(pack.FormatOf(example.Layout, r.dtype))) {
		return choose.Wgmm
	}
	return choose.Gemm
}

func TestWgmmMatchesTheReferenceInEveryShape(t *testing.T) {
	// Ragged ends, split ranges, a ring that goes round, and more units than blocks.
	cases := []productCase{
		{rows: 9, n: 19, k: 8}, {rows: 17, n: 288, k: 136}, {rows: 16, n: 32, k: 1416}, {rows: 10, n: 2336, k: 128}, {rows: 150, n: 32, k: 128},
	}
	if !cudatest.Emulated {
		for rows := 30; rows < 300; rows += 16 {
			cases = append(cases, productCase{rows: rows, n: 256 * 132, k: 128}, productCase{rows: rows, n: 64, k: 4096})
		}
		cases = append(cases, productCase{rows: 2300, n: 2080, k: 384})
	}
	r := rigOn(t, cudatest.Hopper(t), quant.F16)
	for i, c := range cases {
		c.by, c.layouts, c.output = r.newest(awq), []quant.Example{awq}, outputs[(i+1)%len(outputs)]
		c.biased, c.normed, c.ordered = i%3 != 1, i%2 == 1, i%5 == 3
		r.checkProduct(c)
	}
}

func TestWgmmMatchesTheReferenceInEveryLayout(t *testing.T) {
	for turn, dtype := range []quant.DType{quant.BF16, quant.F16} {
		r, seen := rigOn(t, cudatest.Hopper(t), dtype), map[string]bool{}
		for i, example := range quant.ExampleLayouts() {
			source := pack.FormatOf(example.Layout, dtype).Name
			if r.newest(example) == choose.Wgmm && (!cudatest.Emulated || !seen[source]) {
				seen[source] = true
				r.checkProduct(productCase{by: choose.Wgmm, rows: 11, n: 32, k: 200, output: outputs[(i+turn)%len(outputs)], layouts: []quant.Example{example}})
			}
		}
	}
}

// An MLP between two other products takes each way from one wgmm to the next, with K split or not.
func TestAProductThatFeedsTheNextGivesTheSameResult(t *testing.T) {
	r := rigOn(t, cudatest.Hopper(t), quant.F16)
	for _, c := range []struct {
		rows, hidden, inner int
		down                quant.Example
	}{{9, 1024, 128, awq}, {19, 128, 1024, awq}, {9, 64, 48, awq}, {9, 64, 128, dense}} {
		linear := func(example quant.Example, n, k int) (cuda.Linear, func([]float32) []float32) {
			if example == dense {
				example.Code = r.dtype
			}
			w, part := r.weights(example.Layout, quant.RandomRows(example.Layout, n, k, r.rand.Uint64()), n, k)
			return cuda.Linear{W: []cuda.Weights{w}, Rows: c.rows, K: k, YStride: n, By: r.newest(example), Prepared: r.poisoned(c.rows * k)},
				func(x []float32) []float32 { return ref.Product(x, []ref.Part{part}, nil, k, nil) }
		}
		x, scale := r.random(c.rows*c.hidden, 1), r.random(c.hidden, 1)
		residual, norm := put(r, x), cuda.Norm{Scale: put(r, scale), Eps: 0.5}
		up, upOf := linear(awq, 2*c.inner, c.hidden)
		down, downOf := linear(c.down, c.hidden, c.inner)
		head, headOf := linear(awq, 16, c.hidden)
		up.X, up.Norm, up.Y, up.YStride, up.Output, up.Feeds = residual, norm, r.poisoned(c.rows*c.inner), c.inner, cuda.ToSwiGLU, true
		down.X, down.Y, down.Output, down.Feeds = up.Y, residual, cuda.AddToFloat, true
		head.X, head.Norm, head.Y = residual, norm, r.poisoned(c.rows*16)
		r.Linear(up)
		r.Linear(down)
		r.Linear(head)

		name := fmt.Sprintf("%d x %d x %d to %s", c.rows, c.hidden, c.inner, c.down.Name)
		x = ref.Add(x, downOf(ref.SwiGLU(upOf(ref.RMSNorm(x, scale, 0.5)), c.inner)))
		r.near(name, get[float32](r, residual, len(x)), x, 6*r.rounding())
		r.near(name, r.getHalves(head.Y, c.rows*16), headOf(ref.RMSNorm(x, scale, 0.5)), 6*r.rounding())
	}
}
