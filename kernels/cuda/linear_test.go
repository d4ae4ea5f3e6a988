package cuda_test

import (
	"cmp"
	"fmt"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/cuda/cudatest"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

var (
	dense   = quant.Example{Name: "dense", Layout: quant.Layout{Code: quant.BF16}}
	outputs = []cuda.Output{cuda.ToHalf, cuda.ToFloat, cuda.AddToFloat, cuda.ToSwiGLU}
)

// productCase has n rows of weights in each of its layouts.
type productCase struct {
	by                      choose.Product
	rows, n, k              int
	output                  cuda.Output
	biased, normed, ordered bool
	// summed has the normed inputs come from a cuda.AddNormed.
	summed  bool
	layouts []quant.Example
	gate    op.Gate
}

func TestDenseProductsMatchTheReference(t *testing.T) {
	// One row, a tile less one and plus one, fewer records than stages, several waves, and split ranges.
	cases := []productCase{
		{by: choose.Gemv, rows: 1, n: 16, k: 8}, {by: choose.Gemv, rows: 3, n: 15, k: 264}, {by: choose.Gemv, rows: 8, n: 64, k: 1032},
		{by: choose.Gemv, rows: 2, n: 2211, k: 72}, {by: choose.Gemv, rows: 1, n: 32, k: 8712},
		{by: choose.Gemm, rows: 9, n: 17, k: 1096}, {by: choose.Gemm, rows: 17, n: 160, k: 40}, {by: choose.Gemm, rows: 32, n: 16, k: 2056},
		{by: choose.Gemm, rows: 33, n: 127, k: 8}, {by: choose.Gemm, rows: 65, n: 96, k: 648},
	}
	if !cudatest.Emulated {
		cases = append(cases, productCase{by: choose.Library, rows: 17, n: 1003, k: 72}, productCase{by: choose.Library, rows: 200, n: 80, k: 328},
			productCase{by: choose.Gemv, rows: 1, n: 8192, k: 1024}, productCase{by: choose.Gemm, rows: 40, n: 256, k: 14336})
	}
	eachType(t, func(r *rig) {
		r.useLibrary()
		for i, c := range cases {
			for _, c.output = range outputs {
				c.layouts, c.biased, c.normed = []quant.Example{dense}, (i+int(c.output))%2 == 0, (i+int(c.output))%3 == 0
				c.ordered = c.output == cuda.ToFloat || c.output == cuda.AddToFloat
				if c.n%16 == 0 || c.output == cuda.ToFloat { // only logits have a ragged width
					r.checkProduct(c)
				}
			}
		}
	})
}

func TestEveryLayoutMatchesTheReferenceInEveryProduct(t *testing.T) {
	cases := []productCase{
		{by: choose.Gemv, rows: 2, n: 32, k: 384}, {by: choose.Gemv, rows: 5, n: 19, k: 200},
		{by: choose.Gemm, rows: 9, n: 32, k: 648}, {by: choose.Gemm, rows: 17, n: 16, k: 136}, {by: choose.Gemm, rows: 33, n: 16, k: 128},
	}
	if !cudatest.Emulated {
		cases = append(cases, productCase{by: choose.Gemv, rows: 1, n: 64, k: 14336},
			productCase{by: choose.Library, rows: 40, n: 48, k: 1160}, productCase{by: choose.ByteLibrary, rows: 70, n: 1056, k: 384})
	}
	eachType(t, func(r *rig) {
		r.useLibrary()
		for i, example := range quant.ExampleLayouts() {
			for j, c := range cases {
				c.layouts, c.output = []quant.Example{example}, outputs[(i+j)%len(outputs)]
				c.biased, c.normed, c.ordered = r.rand.IntN(2) == 0, r.rand.IntN(2) == 0, r.rand.IntN(3) == 0
				if c.n%16 != 0 {
					c.output = cuda.ToFloat
				}
				if c.k > 4096 {
					c.output = cuda.AddToFloat // as in a model
				}
				if example.Inputs.Rotate != 0 {
					c.k = choose.CeilDiv(c.k, example.Inputs.Rotate) * example.Inputs.Rotate
				}
				if c.by != choose.ByteLibrary || r.Rounds(example.Inputs.Round) {
					r.checkProduct(c)
				}
			}
		}
	})
}

func TestEveryProductAppliesItsGate(t *testing.T) {
	r := newRig(t, quant.F16)
	for _, gate := range []op.Gate{op.GELU, {Slope: 1.702, Limit: 0.7, Shift: 1}} {
		for _, c := range []productCase{{by: choose.Gemv, rows: 2}, {by: choose.Gemm, rows: 9}} {
			c.n, c.k, c.output, c.biased, c.gate, c.layouts = 64, 128, cuda.ToSwiGLU, true, gate, []quant.Example{dense}
			r.checkProduct(c)
		}
	}
}

func TestAMatrixMayMixLayouts(t *testing.T) {
	r, examples := newRig(t, quant.BF16), quant.ExampleLayouts()
	r.useLibrary()
	for i, rows := range []int{1, 4, 20, 70} {
		r.checkProduct(productCase{
			rows: rows, n: 24, k: 128, output: outputs[i], biased: true, normed: true, ordered: i%2 == 0,
			layouts: []quant.Example{examples[6+i], dense, examples[20+i], examples[30+i]},
		})
	}
}

func TestGemvReordersTheInputsOfTheWidestModels(t *testing.T) {
	newRig(t, quant.F16).checkProduct(productCase{by: choose.Gemv, rows: 1, n: 32, k: 28672, output: cuda.AddToFloat, ordered: true, layouts: []quant.Example{awq}})
}

func TestWidenGivesEveryWeight(t *testing.T) {
	eachType(t, func(r *rig) {
		const n, k = 19, 1160
		for _, example := range quant.ExampleLayouts() {
			stored := quant.RandomRows(example.Layout, n, k, 3)
			if example.Scale == quant.E4M3 {
				stored[example.Fields(k).Scales+5] ^= 0x80 // a negative scale
			}
			w, part := r.weights(example.Layout, stored, n, k)
			out := r.poisoned(n * k)
			r.Widen(out, w, k)
			r.near(example.Name, r.getHalves(out, n*k), part.Values, 3*r.rounding())
		}
	})
}

func (r *rig) useLibrary() {
	if !cudatest.Emulated {
		library, err := r.device.Library()
		r.must(err)
		r.UseLibrary(library)
	}
}

// weights puts rows in a layout on the device.
func (r *rig) weights(layout quant.Layout, stored []byte, n, k int) (cuda.Weights, ref.Part) {
	format := pack.FormatOf(layout, r.dtype)
	packed, part := packRows(&format, stored, n, k)
	return cuda.Weights{At: put(r, packed), N: n, Format: &format}, part
}

func packRows(format *pack.Format, stored []byte, n, k int) ([]byte, ref.Part) {
	part := ref.Part{Values: make([]float32, n*k), Inputs: format.Layout.Inputs}
	format.Layout.Decode(part.Values, stored, k)
	if format.Layout.Code.Dense() {
		return stored, part
	}
	packed := make([]byte, format.Bytes(n, k))
	format.Pack(packed, stored, n, k)
	return packed, part
}

// operands fills in all of a product but its output, and returns its sums.
func (r *rig) operands(c productCase) (cuda.Linear, []float32) {
	n, x := c.n*len(c.layouts), r.random(c.rows*c.k, 1)
	l := cuda.Linear{X: r.putHalves(x), Rows: c.rows, K: c.k, Output: c.output, By: c.by, Prepared: r.poisoned(len(x)), Ungated: r.poisoned(c.rows * n)}
	if c.normed {
		if l.X = put(r, x); c.summed {
			l.Sum, x = r.normedSum(c.rows, c.k, []float32{0.7})
			l.X = l.Sum.Out
			r.checkAtEnd(l.X, x)
		}
		scale := r.random(c.k, 1)
		l.Norm, x = cuda.Norm{Scale: put(r, scale), Eps: 0.5}, ref.RMSNorm(x, scale, 0.5)
	}
	for i := 0; c.summed && c.rows <= 2 && i < len(x); i++ { // gemv holds them in 16 bits before it rounds them to 8
		x[i] = r.dtype.Round(x[i])
	}
	var parts []ref.Part
	for _, example := range c.layouts {
		if example.Code.Dense() {
			example.Code = r.dtype
		}
		w, part := r.weights(example.Layout, quant.RandomRows(example.Layout, c.n, c.k, r.rand.Uint64()), c.n, c.k)
		if c.ordered {
			for _, input := range r.rand.Perm(c.k) {
				part.Order = append(part.Order, int32(input))
			}
			w.Places = put(r, pack.Places(part.Order))
		}
		w.Order = put(r, part.Order)
		l.W, parts = append(l.W, w), append(parts, part)
	}
	var bias []float32
	if c.biased {
		bias = r.random(n, 1)
	}
	l.Bias = put(r, bias)
	rounds := slices.DeleteFunc([]quant.DType{quant.Int8, quant.E4M3}, func(t quant.DType) bool { return !r.Rounds(t) })
	return l, ref.Product(x, parts, bias, c.k, rounds)
}

func (r *rig) checkProduct(c productCase) {
	r.Helper()
	l, want := r.operands(c)
	width := len(want) / c.rows
	if c.output == cuda.ToSwiGLU {
		width /= 2
		l.Gate, want = cuda.Gate(c.gate), ref.Gated(want, width, cmp.Or(c.gate, op.SiLU))
	}
	l.YStride = choose.CeilDiv(width, 8) * 8
	size, inFloat := c.rows*l.YStride, c.output == cuda.ToFloat || c.output == cuda.AddToFloat
	l.Y = put(r, slices.Repeat([]uint32{^uint32(0)}, size)) // NaN in any type
	if c.output == cuda.AddToFloat {
		residual := r.random(size, 1)
		l.Y, want = put(r, residual), ref.Add(residual, want)
	}
	r.Linear(l)
	name := c.layouts[0].Name
	if err := r.device.Wait(); err != nil {
		r.Fatalf("%s by %q, %d x %d x %d: %v", name, c.by, c.rows, c.n, c.k, err)
	}

	got, tolerance := r.getHalves(l.Y, size), 6*r.rounding()
	if inFloat {
		got = get[float32](r, l.Y, size)
	}
	if inFloat && !c.normed && len(c.layouts) == 1 && c.layouts[0] == dense {
		tolerance = 1e-4 // nothing is rounded to 16 bits
	}
	if c.by == choose.ByteLibrary && c.layouts[0].Code == quant.E4M3 {
		tolerance = 6 * 0x1p-8 // its sums are bf16
	}
	var rows []float32
	for row := range slices.Chunk(got, l.YStride) {
		rows = append(rows, row[:width]...)
	}
	c.layouts = nil
	r.near(fmt.Sprintf("%s %+v", name, c), rows, want, tolerance)
	if slices.Max(get[uint32](r, r.scratch.Arrivals, choose.MaxSplitBlocks)) != 0 {
		r.Errorf("%+v left a counter set", c)
	}
}
