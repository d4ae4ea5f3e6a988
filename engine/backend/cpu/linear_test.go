package cpu_test

import (
	"math"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/kernels/simd"
	"github.com/llmd/llmd/kernels/tiles"
	"github.com/llmd/llmd/quant"
)

// The shapes sit around every edge: vectors (4 to 16 columns), tiles (4 rows, 2 to
// 6 tokens), the fused norm (4 tokens), streaming (32 tokens), panels (64 rows,
// 256 tokens) and stretches (768 columns). The last are AMX's: tiles (16 and 32 rows
// or tokens), bands (128 tokens, 512 rows) and stretches (512 columns).
var shapes = []struct{ tokens, rows, cols int }{
	{1, 2, 1}, {1, 6, 3}, {2, 8, 15}, {3, 10, 16}, {4, 14, 17}, {5, 18, 33}, {6, 62, 64}, {7, 66, 100},
	{1, 1006, 56}, {1, 192, 576}, {4, 12, 767}, {13, 20, 769}, {2, 8, 4100},
	{32, 130, 72}, {33, 126, 73}, {34, 130, 1540}, {257, 6, 40}, {300, 132, 24},
	{1, 70, 64}, {3, 32, 32}, {16, 66, 96}, {17, 134, 1056}, {33, 70, 544}, {34, 166, 1056}, {150, 1090, 32},
}

func TestLinear(t *testing.T) {
	forEachISA(t, func(r rig) {
		for _, dtype := range dtypes {
			for _, s := range shapes {
				weight, w := r.matrix(s.rows, s.cols, dtype)
				r.checkLinear([]any{dtype, s}, []simd.Matrix{weight}, w, s.tokens, 1e-5)
			}
		}
	})
}

// checkLinear compares each form of product with the reference, whose weights are w,
// and the last token's bits with what it gives alone.
func (r rig) checkLinear(what any, weight []simd.Matrix, w []float32, tokens int, tolerance float64) {
	r.Helper()
	cols, inputBytes := weight[0].Cols, 0
	for _, part := range weight {
		inputBytes = max(inputBytes, tiles.InputBytes(part.Layout, cols))
	}
	rows := len(w) / cols
	x, residual := r.normal(tokens*cols, 1), r.normal(tokens*rows, 1)
	bias, norm := held(r, r.normal(rows, 1)), simd.Norm{Scale: held(r, r.normal(cols, 1)), Eps: 1e-5}

	// run returns the plain, the accumulated and the normed product of the last n tokens, and SwiGLU of that.
	run := func(pool *simd.Pool, n int) [4][]float32 {
		in, sum := r.rows(x[(tokens-n)*cols:], cols), r.rows(residual[(tokens-n)*rows:], rows)
		plain, normed, gated := r.blank(n, rows), r.blank(n, rows), r.blank(n, rows/2)
		prepared, p := r.guarded(n*inputBytes), r.program(pool, n, 0)
		for _, l := range []simd.Linear{
			{Out: plain, In: in},
			{Out: sum, In: in, Bias: bias, Accumulate: true},
			{Out: normed, In: r.blank(n, cols), Bias: bias, Norm: norm, Unnormed: in, Gated: gated},
		} {
			l.Weight, l.Prepared = weight, prepared
			p.Linear(l)
		}
		p.Run(oneSpan(0, n))
		return [4][]float32{plain.Data, sum.Data, normed.Data, gated.Data}
	}
	together, last := run(r.crowd, tokens), run(r.alone, 1)
	want := [4][]float32{
		ref.Linear(x, w, nil, cols),
		ref.Add(residual, ref.Linear(x, w, bias, cols)),
		ref.Linear(ref.RMSNorm(x, norm.Scale, norm.Eps), w, bias, cols),
		ref.SwiGLU(together[2], rows/2),
	}
	for i, form := range []string{"plain", "accumulated", "normed", "gated"} {
		r.near([]any{form, what}, together[i], want[i], tolerance)
		r.identical([]any{form, what}, together[i][len(together[i])-len(last[i]):], last[i])
	}
}

func TestRowwiseOps(t *testing.T) {
	forEachISA(t, func(r rig) {
		for _, s := range shapes {
			// A deviation of 60 takes SwiGLU's exponential past both ends of its range.
			x, gateUp := r.normal(s.tokens*s.cols, 1e4), r.normal(2*s.tokens*s.cols, 60)
			in, sum, norm := r.rows(x, s.cols), r.rows(gateUp[:len(x)], s.cols), simd.Norm{Scale: held(r, r.normal(s.cols, 1)), Eps: 1e-6}
			normed, gated, gathered := r.blank(s.tokens, s.cols), r.blank(s.tokens, s.cols), r.blank(1, s.cols)
			gathered.Sampled = true

			p, batch := r.program(r.crowd, s.tokens, 1), oneSpan(0, s.tokens)
			p.RMSNorm(normed, in, norm)
			p.Gate(gated, r.rows(gateUp, 2*s.cols), simd.Gate{})
			p.Add(sum, in)
			p.Gather(gathered, in)
			batch.Queries = []simd.Query{{Row: s.tokens - 1}}
			p.Run(batch)

			r.near([]any{"norm", s}, normed.Data, ref.RMSNorm(x, norm.Scale, norm.Eps), 1e-6)
			r.near([]any{"swiglu", s}, gated.Data, ref.SwiGLU(gateUp, s.cols), 1e-6)
			r.identical([]any{"add", s}, sum.Data, ref.Add(gateUp[:len(x)], x))
			r.identical([]any{"gather", s}, gathered.Data, x[len(x)-s.cols:])
		}
	})
}

func TestEmbedDecodesEvery16BitValue(t *testing.T) {
	forEachISA(t, func(r rig) {
		const cols = 1<<16 + 3
		for _, dtype := range []quant.DType{quant.BF16, quant.F16} {
			table := simd.Matrix{Data: r.guarded(2 * 2 * cols), Layout: quant.Layout{Code: dtype}, Rows: 2, Cols: cols}
			for i := range cols {
				simd.View[uint16](table.Data)[cols+i] = uint16(i)
			}
			out, want, p := r.blank(1, cols), make([]float32, cols), r.program(r.alone, 1, 0)
			p.Embed(out, table, 0)
			p.Run(&simd.Batch{Tokens: []int32{1}, Spans: []simd.Span{{Len: 1}}})
			dtype.Decode(want, table.Data[2*cols:])
			for i, got := range out.Data {
				if bothNaN := math.IsNaN(float64(got)) && math.IsNaN(float64(want[i])); got != want[i] && !bothNaN {
					r.Fatalf("%s %#04x decodes to %g, want %g", dtype, i, got, want[i])
				}
			}
		}
	})
}

func TestEmbedReachesRowsPastFourGiB(t *testing.T) {
	forEachISA(t, func(r rig) {
		const rows, cols = 1<<25 + 1, 64
		last, want := r.matrix(1, cols, quant.BF16)
		table := simd.Matrix{Data: r.guarded(2 * rows * cols), Layout: last.Layout, Rows: rows, Cols: cols}
		copy(table.Data[2*(rows-1)*cols:], last.Data)
		out, p := r.blank(1, cols), r.program(r.alone, 1, 0)
		p.Embed(out, table, 0)
		p.Run(&simd.Batch{Tokens: []int32{rows - 1}, Spans: []simd.Span{{Len: 1}}})
		r.identical("the last row", out.Data, want)
	})
}
