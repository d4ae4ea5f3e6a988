package cpu_test

import (
	"math"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/kernels/simd"
	"github.com/llmd/llmd/kernels/tiles"
	"github.com/llmd/llmd/quant"
)

// pack turns rows as quant describes them into tiles.
func (r rig) pack(l quant.Layout, data []byte, rows, cols int) simd.Matrix {
	m := simd.Matrix{Data: r.guarded(int(tiles.Packing{}.Bytes(l, rows, cols))), Layout: l, Rows: rows, Cols: cols}
	copy(m.Data, slices.Repeat([]byte{0xff}, len(m.Data)))
	tiles.Packing{}.Pack(m.Data, data, l, rows, cols)
	return m
}

// part returns random weights, and the dense matrix that makes the same product.
func (r rig) part(l quant.Layout, rows, cols int, order []int32) (simd.Matrix, []float32) {
	if l.Code.Dense() {
		return r.matrix(rows, cols, l.Code)
	}
	data, stored := quant.RandomRows(l, rows, cols, r.Uint64()), make([]float32, rows*cols)
	l.Decode(stored, data, cols)
	quant.Hadamard(stored, l.Inputs.Rotate)
	m, values := r.pack(l, data, rows, cols), slices.Clone(stored)
	m.Order = order
	for i := 0; i < len(stored) && order != nil; i++ {
		values[i/cols*cols+int(order[i%cols])] = stored[i]
	}
	return m, values
}

func (r rig) order(cols int) []int32 {
	order := make([]int32, cols)
	for i, input := range r.Perm(cols) {
		order[i] = int32(input)
	}
	return held(r, order)
}

// packedTolerance allows for inputs held as int16s, and for a table held in 14 bits.
// Inputs in bfloat16 would need 1e-2.
func packedTolerance(l quant.Layout) float64 {
	switch {
	case l.Code == quant.Table4:
		return 1e-3
	case tiles.Paired(l.Code):
		return 3e-4
	}
	return 1e-5
}

// The shapes sit around every edge: units (16 columns), blocks (128), stretches (128
// and 512), tiles (32 rows, 4 to 12 tokens), inputs that each thread prepares (2
// tokens), pairs of tiles (4 for each thread) and panels (64 rows, 32 and 256 tokens). Rows are those of one part in two.
var packedShapes = []struct{ tokens, rows, cols int }{
	{1, 1, 1}, {1, 33, 1100}, {1, 530, 144}, {2, 31, 17}, {3, 32, 128}, {11, 5, 271}, {17, 70, 48}, {34, 33, 530}, {270, 3, 40}, {35, 130, 288},
}

func TestPackedLinear(t *testing.T) {
	layouts := append(quant.ExampleLayouts(), quant.Example{Name: "int3-g16", Layout: quant.Layout{Code: quant.Int3, Group: 16, Scale: quant.F16}})
	forEachISA(t, func(r rig) {
		for n, l := range layouts {
			for i, s := range packedShapes {
				cols, order := s.cols, []int32(nil)
				if run := l.Inputs.Rotate; run > 0 {
					cols = (cols + run - 1) / run * run
				}
				if (n+i)%3 == 0 {
					order = r.order(cols)
				}
				gate, gateValues := r.part(l.Layout, s.rows, cols, order)
				up, upValues := r.part(l.Layout, s.rows, cols, order)
				r.checkLinear([]any{l.Name, s}, []simd.Matrix{gate, up}, append(gateValues, upValues...), s.tokens, packedTolerance(l.Layout))
			}
		}
	})
}

func TestPartsMayMixLayoutsAndOrders(t *testing.T) {
	forEachISA(t, func(r rig) {
		const cols = 160
		layouts := append(quant.ExampleLayouts(), quant.Example{Layout: quant.Layout{Code: quant.BF16}})
		layouts = slices.DeleteFunc(layouts, func(l quant.Example) bool { return l.Inputs.Rotate > 32 })
		orders := [][]int32{nil, r.order(cols), r.order(cols)}
		for round := range 40 {
			var parts []simd.Matrix
			var values []float32
			l, order := layouts[len(layouts)-1].Layout, orders[0]
			for range 1 + round%7 {
				if r.IntN(3) == 0 {
					l = layouts[r.IntN(len(layouts))].Layout
				}
				if r.IntN(4) == 0 {
					order = orders[r.IntN(len(orders))]
				}
				part, more := r.part(l, 2+2*r.IntN(20), cols, order)
				parts, values = append(parts, part), append(values, more...)
			}
			r.checkLinear(round, parts, values, []int{1, 5, 35}[round%3], 1e-3)
		}
	})
}

// multiply returns one token's product.
func (r rig) multiply(m simd.Matrix, x []float32) []float32 {
	out, p := r.blank(1, m.Rows), r.program(r.alone, 1, 0)
	p.Linear(simd.Linear{Out: out, In: r.rows(x, m.Cols), Weight: []simd.Matrix{m}, Prepared: r.guarded(tiles.InputBytes(m.Layout, m.Cols))})
	p.Run(oneSpan(0, 1))
	return out.Data
}

// Equal inputs against the largest code make the largest sums that there can be.
func TestPackedSumsSurviveExtremeInputs(t *testing.T) {
	forEachISA(t, func(r rig) {
		const cols = 256
		for _, l := range quant.ExampleLayouts() {
			data, w := quant.RandomRows(l.Layout, 1, cols, 1), make([]float32, cols)
			if tiles.Paired(l.Code) {
				copy(data, slices.Repeat([]byte{0xff}, l.Fields(cols).Scales))
			}
			l.Decode(w, data, cols)
			quant.Hadamard(w, l.Inputs.Rotate)
			m, ones := r.pack(l.Layout, data, 1, cols), slices.Repeat([]float32{1}, cols)
			for _, size := range []float32{1e-20, -1, 1e25} {
				got := r.multiply(m, slices.Repeat([]float32{size}, cols))
				r.near([]any{l.Name, size}, []float32{got[0] / size}, ref.Linear(ones, w, nil, cols), packedTolerance(l.Layout))
			}
			r.near(l.Name, r.multiply(m, make([]float32, cols)), []float32{0}, 0)
			for _, bad := range []float64{math.NaN(), math.Inf(1)} {
				ones[77] = float32(bad)
				if got := float64(r.multiply(m, ones)[0]); !math.IsNaN(got) && !math.IsInf(got, 0) {
					r.Errorf("%s: an input of %v gave %v", l.Name, bad, got)
				}
			}
		}
	})
}

func TestANaNInAnFP8CodeOrScaleIsNotHidden(t *testing.T) {
	forEachISA(t, func(r rig) {
		const cols = 32
		for at, l := range map[int]quant.Layout{5: {Code: quant.E4M3}, cols/2 + 1: {Code: quant.E2M1, Group: 16, Scale: quant.E4M3}} {
			data := quant.RandomRows(l, 2, cols, 1)
			data[at] = 0xff
			if got := r.multiply(r.pack(l, data, 2, cols), r.normal(cols, 1)); !math.IsNaN(float64(got[0])) || math.IsNaN(float64(got[1])) {
				r.Errorf("%+v gave %v, want NaN from the first row alone", l, got)
			}
		}
	})
}

func TestTilesTakeNoMoreThanRows(t *testing.T) {
	for _, l := range quant.ExampleLayouts() {
		if tiled, plain := (tiles.Packing{}).Bytes(l.Layout, 192, 576), l.Bytes(192, 576); tiled > plain {
			t.Errorf("%s takes %d bytes in tiles, and %d in rows", l.Name, tiled, plain)
		}
	}
}

func TestEmbedLooksUpAPackedTable(t *testing.T) {
	forEachISA(t, func(r rig) {
		const rows, cols = 35, 168
		for _, l := range quant.ExampleLayouts() {
			if !l.CanLookUp() {
				continue
			}
			table, values := r.part(l.Layout, rows, cols, nil)
			out, zeros, p := r.blank(5, cols), make([]float32, cols), r.program(r.alone, 5, 0)
			p.Embed(out, table, 7)
			p.Run(&simd.Batch{Tokens: []int32{6, 7, 24, 41, 42}, Spans: []simd.Span{{Len: 5}}})
			want := slices.Concat(zeros, values[:cols], values[17*cols:18*cols], values[34*cols:], zeros)
			r.near(l.Name, out.Data, want, packedTolerance(l.Layout))
		}
	})
}
