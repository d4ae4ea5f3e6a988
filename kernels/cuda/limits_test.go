//go:build cuda

package cuda_test

import (
	"testing"

	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/quant"
)

// BenchmarkLimit measures what bounds every other figure: the card's bandwidth, and its arithmetic in one large product.
func BenchmarkLimit(b *testing.B) {
	b.Run("read", func(b *testing.B) {
		r := newRig(b, quant.BF16)
		const runs = 4 << 30 / cuda.SumRunBytes
		words, sums := r.noise(runs*cuda.SumRunBytes, 1), r.alloc(4*runs*cuda.SumsPerRun)
		r.time(b, 4, runs*cuda.SumRunBytes, 0, func(int) { r.SumWords(sums, words, runs) })
	})
	for _, dtype := range []quant.DType{quant.BF16, quant.E4M3} {
		b.Run(string(dtype), func(b *testing.B) {
			r := newRig(b, quant.BF16)
			library, err := r.device.Library()
			if err != nil || dtype == quant.E4M3 && r.device.Card().Arch < 89 {
				b.Skip("this card, or its cuBLASLt, has no such product: ", err)
			}
			const rows, n, k = 4096, 8192, 8192
			// A card draws less power for zeros, and then clocks higher than real work lets it.
			noise := r.random(1<<16, 1)
			values := r.encode(noise)[:len(noise)*dtype.Size()]
			if dtype == quant.E4M3 {
				for i, x := range noise {
					values[i] = byte(dtype.Nearest(x))
				}
			}
			operand := make([]byte, n*k*dtype.Size())
			for rest := operand; len(rest) > 0; {
				rest = rest[copy(rest, values):]
			}
			m := cuda.Multiply{
				Y: r.alloc(2 * rows * n), X: put(r, operand), W: put(r, operand), In: dtype, Out: quant.BF16,
				Rows: rows, N: n, K: k, WStride: k, YStride: n,
			}
			r.time(b, 4, 0, 2*rows*n*k, func(int) { r.must(library.Multiply(m, r.scratch.Workspace)) })
		})
	}
}
