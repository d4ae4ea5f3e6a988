package cuda_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/cuda/cudatest"
	"github.com/llmd/llmd/quant"
)

// launchCounter counts the launches whose blocks wait for each other.
type launchCounter struct {
	cuda.Device
	together *int
}

type countedKernel struct {
	cuda.Kernel
	together *int
}

func (d launchCounter) Kernel(module, name string) (cuda.Kernel, error) {
	kernel, err := d.Device.Kernel(module, name)
	return countedKernel{kernel, d.together}, err
}

func (k countedKernel) LaunchTogether(gridX, gridY int, args []byte) error {
	*k.together++
	return k.Kernel.LaunchTogether(gridX, gridY, args)
}

// Other tests judge each product alone. In a chain its sums are dealt out alike, so they have the same bits.
func TestAChainOfProductsGivesWhatEachGivesAlone(t *testing.T) {
	type layerCase struct {
		rows, hidden, inner int
		down                quant.Example
	}
	// Blocks without a tile, rings that span several links, a norm that parts the chain, and another format.
	cases := []layerCase{{1, 128, 384, awq}, {2, 256, 48, awq}, {3, 128, 256, awq}, {1, 128, 128, dense}}
	if !cudatest.Emulated {
		cases = append(cases, layerCase{1, 2304, 4608, awq})
	}
	for _, c := range cases {
		together := 0
		r := rigOn(t, launchCounter{cudatest.Device(t), &together}, quant.F16)
		product := func(example quant.Example, n, k int, output cuda.Output) cuda.Linear {
			if example == dense {
				example.Code = r.dtype
			}
			w, _ := r.weights(example.Layout, quant.RandomRows(example.Layout, n, k, r.rand.Uint64()), n, k)
			return cuda.Linear{W: []cuda.Weights{w}, Rows: c.rows, K: k, YStride: n, Output: output, By: choose.Gemv, Prepared: r.poisoned(c.rows * k)}
		}
		out, up := product(awq, c.hidden, 256, cuda.AddToFloat), product(awq, 2*c.inner, c.hidden, cuda.ToSwiGLU)
		down, next := product(c.down, c.hidden, c.inner, cuda.AddToFloat), product(awq, 208, c.hidden, cuda.ToFloat)
		x, norm := r.random(c.rows*c.hidden, 1), cuda.Norm{Scale: put(r, r.random(c.hidden, 0.1)), Eps: 0.5}
		out.X, up.Norm, up.YStride, next.Norm = r.putHalves(r.random(c.rows*256, 1)), norm, c.inner, norm

		run := func(feeds bool) []float32 {
			residual, gated := put(r, x), r.poisoned(c.rows*c.inner)
			out.Y, up.X, up.Y, down.X, down.Y, next.X, next.Y = residual, residual, gated, gated, residual, residual, r.poisoned(2*c.rows*208)
			out.Feeds, up.Feeds, down.Feeds = feeds, feeds, feeds
			for _, l := range []cuda.Linear{out, up, down, next} {
				r.Linear(l)
			}
			return append(get[float32](r, next.Y, c.rows*208), get[float32](r, residual, len(x))...)
		}
		name, want := fmt.Sprintf("%d x %d x %d to %s", c.rows, c.hidden, c.inner, c.down.Name), run(false)
		const runs = 2 // the second finds the counter as the first left it
		for range runs {
			if !slices.Equal(run(true), want) {
				t.Errorf("%s: the chain differs", name)
			}
		}
		if together != runs {
			t.Errorf("%s: %d chains in %d runs", name, together, runs)
		}
	}
}

// The row is long enough for every warp's ring to go round.
func TestEveryLayoutMatchesTheReferenceForALoneRow(t *testing.T) {
	eachType(t, func(r *rig) {
		for i, example := range quant.ExampleLayouts() {
			r.checkProduct(productCase{
				by: choose.Gemv, rows: 1, n: 16, k: 8320, output: cuda.AddToFloat, ordered: i%3 == 0, layouts: []quant.Example{example},
			})
		}
	})
}
