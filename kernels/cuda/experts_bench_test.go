//go:build cuda

package cuda_test

import (
	"fmt"
	"testing"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

// BenchmarkExperts times a layer of Qwen3-30B-A3B or gpt-oss-20b, from its norm to the residual sum.
func BenchmarkExperts(b *testing.B) {
	qwen, gptOSS := choose.Mixture{Count: 128, Taken: 8, Hidden: 2048, Inner: 768}, choose.Mixture{Count: 32, Taken: 4, Hidden: 2880, Inner: 2880}
	q4K := quant.Layout{Code: quant.Int4, Group: 32, Scale: quant.F16, Zero: quant.F16}
	awq, mxfp4 := quant.Layout{Code: quant.Int4, Group: 128, Scale: quant.F16, Zero: quant.Int8}, quant.Layout{Code: quant.E2M1, Group: 32, Scale: quant.E8M0}
	for _, c := range []struct {
		name string
		choose.Mixture
		gateUp, down quant.Layout
	}{
		{"awq", qwen, awq, awq}, {"q4_k", qwen, q4K, q4K}, {"q4_k+q6_k", qwen, q4K, quant.Layout{Code: quant.Int6, Group: 16, Scale: quant.F16}},
		{"mxfp4", gptOSS, mxfp4, mxfp4},
	} {
		for _, rows := range []int{1, 2, 4, 32, 2048, 4096} {
			b.Run(fmt.Sprintf("%s/rows=%d", c.name, rows), func(b *testing.B) {
				newRig(b, quant.BF16).timeExperts(b, c.Mixture, c.gateUp, c.down, rows)
			})
		}
	}
}

// timeExperts gives each launch a router of its own, so that L2 seldom has what it chooses.
func (r *rig) timeExperts(b *testing.B, m choose.Mixture, gateUp, down quant.Layout, rows int) {
	launches := max(4, 64/rows)
	r.useLibrary()
	var expertBytes int64
	bank := func(l quant.Layout, n, k int) cuda.Bank {
		format := pack.FormatOf(l, r.dtype)
		expertBytes += format.Bytes(n, k)
		return cuda.Bank{W: cuda.Weights{At: r.noise(format.Bytes(m.Count*n, k), 0.02), N: n, Format: &format}, Count: m.Count, K: k}
	}
	values, dense := int64(rows*m.Hidden), pack.FormatOf(quant.Layout{Code: r.dtype}, r.dtype)
	e := cuda.Experts{
		Y: r.alloc(4 * values), Output: cuda.AddToFloat, X: r.alloc(2 * values), Top: m.Taken, Normalise: true, Rows: rows,
		GateUp: bank(gateUp, 2*m.Inner, m.Hidden), Down: bank(down, m.Hidden, m.Inner), Scratch: r.alloc(m.Scratch(rows).Bytes),
	}
	e.GateUp.Gate = cuda.Gate{Slope: 1, Limit: 7}
	e.Router = cuda.Linear{X: put(r, r.random(int(values), 1)), Norm: cuda.Norm{Scale: put(r, r.random(m.Hidden, 1)), Eps: 1e-5}, Prepared: e.X, K: m.Hidden}
	routers, pairs := r.putHalves(r.random((launches+m.Count)*m.Hidden, 0.02)), rows*m.Taken
	r.time(b, launches, float64(min(pairs, m.Count))*float64(expertBytes), float64(6*pairs*m.Hidden*m.Inner), func(i int) {
		e.Router.W = []cuda.Weights{{At: routers + cuda.Ptr(i*(2*m.Hidden-256)), N: m.Count, Format: &dense}}
		r.Experts(e)
	})
}
