package cuda_test

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/cuda/cudatest"
	"github.com/llmd/llmd/quant"
)

// watchedLibrary keeps the inputs and the sums of each 8-bit product. In the emulation it also does the product.
type watchedLibrary struct {
	cuda.Library
	*rig
	inputs, sums [][]float32
}

func (w *watchedLibrary) values(at cuda.Ptr, n int, t quant.DType) []float32 {
	values := make([]float32, n)
	switch t {
	case quant.Int8:
		for i, code := range get[int8](w.rig, at, n) {
			values[i] = float32(code)
		}
	case quant.E4M3:
		for i, code := range get[byte](w.rig, at, n) {
			values[i] = t.Value(uint32(code))
		}
	case cuda.Int32:
		for i, sum := range get[int32](w.rig, at, n) {
			values[i] = float32(sum)
		}
	default:
		t.Decode(values, get[byte](w.rig, at, n*t.Size()))
	}
	return values
}

func (w *watchedLibrary) ScalesRows() bool { return cudatest.Emulated || w.Library.ScalesRows() }

func (w *watchedLibrary) Multiply(m cuda.Multiply, workspace cuda.Buffer) error {
	x := w.values(m.X, m.Rows*m.K, m.In)
	if cudatest.Emulated {
		weights, sums, integers := w.values(m.W, m.N*m.WStride, m.In), make([]float32, m.Rows*m.N), make([]int32, m.Rows*m.N)
		var xScales, wScales []float32
		if m.XScales != 0 {
			xScales, wScales = get[float32](w.rig, m.XScales, m.Rows), get[float32](w.rig, m.WScales, m.N)
		}
		for i := range sums {
			sum := 0.0
			for k, input := range x[i/m.N*m.K:][:m.K] {
				sum += float64(input * weights[i%m.N*m.WStride+k])
			}
			if m.XScales != 0 {
				sum *= float64(xScales[i/m.N] * wScales[i%m.N])
			}
			sums[i], integers[i] = float32(sum), int32(sum)
		}
		out := cuda.Bytes(integers)
		if m.Out != cuda.Int32 {
			out = out[:2*len(sums)]
			m.Out.Encode(out, sums)
		}
		w.must(w.device.Upload(m.Y, out))
	} else {
		w.must(w.Library.Multiply(m, workspace))
	}
	w.inputs, w.sums = append(w.inputs, x), append(w.sums, w.values(m.Y, m.Rows*m.N, m.Out))
	return nil
}

func (r *rig) watchLibrary() *watchedLibrary {
	w := &watchedLibrary{rig: r}
	if !cudatest.Emulated {
		var err error
		w.Library, err = r.device.Library()
		r.must(err)
	}
	r.UseLibrary(w)
	return w
}

// roundedLayouts returns the examples that this card multiplies in 8 bits.
func (r *rig) roundedLayouts() []quant.Example {
	return slices.DeleteFunc(quant.ExampleLayouts(), func(e quant.Example) bool { return !r.Rounds(e.Inputs.Round) })
}

func TestEightBitProductsMatchTheReference(t *testing.T) {
	eachType(t, func(r *rig) {
		r.watchLibrary()
		for i, example := range r.roundedLayouts() {
			for j, k := range []int{128, 4224, 8320, 16512} {
				r.checkProduct(productCase{
					by: choose.ByteLibrary, rows: 3, n: 32, k: k, layouts: []quant.Example{example},
					output: outputs[(i+j)%len(outputs)], normed: (i+j)%2 == 0, biased: j == 1, gate: op.GELU,
				})
			}
		}
	})
}

func TestAnyGateFollowsALibraryProduct(t *testing.T) {
	r := newRig(t, quant.BF16)
	r.watchLibrary()
	for _, gate := range []op.Gate{op.GELU, {Slope: 1.702, Limit: 0.7, Shift: 1}} {
		r.checkProduct(productCase{by: choose.Library, rows: 9, n: 64, k: 4104, output: cuda.ToSwiGLU, normed: true, gate: gate, layouts: []quant.Example{dense}})
	}
}

func TestANaNOutlivesRoundingAndSparesOtherRows(t *testing.T) {
	r := newRig(t, quant.BF16)
	r.watchLibrary()
	for _, example := range r.roundedLayouts() {
		const rows, n, k = 2, 16, 128
		l, _ := r.operands(productCase{by: choose.ByteLibrary, rows: rows, n: n, k: k, layouts: []quant.Example{example}})
		x := r.random(rows*k, 1)
		x[5] = nan
		l.X, l.Y, l.YStride = r.putHalves(x), r.alloc(2*rows*n), n
		r.Linear(l)
		for i, y := range r.getHalves(l.Y, rows*n) {
			if math.IsNaN(float64(y)) != (i < n) {
				r.Fatalf("%s: output %d is %g", example.Name, i, y)
			}
		}
	}
}

func TestManyRowsOfFP8AreScaledByTheLibrary(t *testing.T) {
	eachType(t, func(r *rig) {
		r.watchLibrary()
		if !r.Rounds(quant.E4M3) {
			r.Skip("this card rounds no inputs to fp8")
		}
		const rows, n, k = 1040, 48, 64
		fp8 := quant.Example{Layout: quant.Layout{Code: quant.E4M3, Inputs: quant.Inputs{Round: quant.E4M3}}}
		l, want := r.operands(productCase{rows: rows, n: n, k: k, layouts: []quant.Example{fp8}})
		l.Y, l.YStride, l.Scales = r.poisoned(rows*n), n, r.alloc(4*n)
		r.RowScales(l.Scales, l.W[0], k)
		r.Linear(l)
		r.near("the product", r.getHalves(l.Y, rows*n), want, 6*0x1p-8)
	})
}

func TestOneKernelEndsAProductAndPreparesTheNext(t *testing.T) {
	r := newRig(t, quant.BF16)
	for _, example := range r.roundedLayouts() {
		for _, c := range []productCase{
			{output: cuda.AddToFloat, n: 384}, {output: cuda.AddToFloat, n: 4224},
			{output: cuda.ToSwiGLU, n: 2 * 4224}, {output: cuda.ToSwiGLU, n: 2 * 16512, gate: op.GELU},
		} {
			c.by, c.rows, c.k, c.layouts = choose.ByteLibrary, 2, 128, []quant.Example{example}
			r.checkBridge(c)
		}
	}
}

// checkBridge starts from the first product's own sums, so that only the kernel after it is judged.
func (r *rig) checkBridge(c productCase) {
	example, library, gated := c.layouts[0], r.watchLibrary(), c.output == cuda.ToSwiGLU
	width := c.n
	if gated {
		width /= 2
	}
	residual, norm := r.random(c.rows*width, 1), r.random(width, 1)
	first, _ := r.operands(c)
	first.Y, first.YStride, first.Gate, first.Scales, first.Feeds = put(r, residual), width, cuda.Gate(c.gate), r.alloc(int64(4*c.n)), true
	r.RowScales(first.Scales, first.W[0], c.k)
	r.Linear(first)
	y, rowScales, columnScales := library.sums[0], get[float32](r, r.scratch.InputScales, c.rows), get[float32](r, first.Scales, c.n)
	for i := range y {
		y[i] *= rowScales[i/c.n] * columnScales[i%c.n]
	}

	second, _ := r.operands(productCase{by: c.by, rows: c.rows, n: 16, k: width, layouts: c.layouts})
	second.X, second.Y, second.YStride = first.Y, r.poisoned(c.rows*16), 16
	if !gated {
		second.Norm = cuda.Norm{Scale: put(r, norm), Eps: 0.5}
	}
	r.Linear(second)
	name := fmt.Sprintf("%s, output %d, width %d", example.Name, c.output, width)
	if gated {
		y = ref.Gated(y, width, cmp.Or(c.gate, op.SiLU))
	} else {
		residual = ref.Add(residual, y)
		y = ref.RMSNorm(residual, norm, 0.5)
	}
	r.near(name+": the output, which a gate leaves alone", get[float32](r, first.Y, len(residual)), residual, 1e-6)

	for row := range slices.Chunk(y, width) {
		example.Inputs.Apply(row, true)
	}
	// A value near a tie may round the other way.
	rowScales, flipped := get[float32](r, r.scratch.InputScales, c.rows), 0
	for i, code := range library.inputs[1] {
		scale := rowScales[i/width]
		if off := math.Abs(float64(y[i]/scale - code)); !(off <= max(1, math.Abs(float64(code))/8)+0.01) {
			r.Fatalf("%s: input %d is %g, want %g", name, i, code*scale, y[i])
		} else if off > 1e-3 {
			flipped++
		}
	}
	if flipped > 2+len(y)/1000 {
		r.Errorf("%s: %d of %d inputs are rounded the wrong way", name, flipped, len(y))
	}
}
