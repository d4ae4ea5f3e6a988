package cuda

import (
	"cmp"
	"math"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

// Output says what becomes of a product's fp32 sums.
type Output int32

// The outputs, as linear.cuh numbers them.
const (
	ToHalf Output = iota
	ToFloat
	AddToFloat
	// ToSwiGLU takes W as [gate; up], and writes N/2 16-bit columns.
	ToSwiGLU
)

// Gate is op.Gate, the activation of [ToSwiGLU]. Its zero value stands for SiLU.
type Gate struct{ Slope, Cubic, Limit, Shift float32 }

func (g Gate) orSiLU() Gate { return cmp.Or(g, Gate{Slope: 1, Limit: math.MaxFloat32}) }

// Linear is Y = X[Rows, K] * W^T + Bias. K and YStride are multiples of 8.
type Linear struct {
	Y, X Ptr
	// Norm, unless its Scale is zero, is applied to X, which is then fp32.
	Norm Norm
	// Sum, unless its Out is zero, is what makes X, which then has a Norm.
	Sum AddNormed
	// W is stacked from these parts.
	W []Weights
	// Bias is fp32, or zero.
	Bias             Ptr
	Rows, K, YStride int
	Output           Output
	Gate             Gate
	// Prepared is room for X in 16 bits, where it has a norm or a part prepares its
	// inputs. Ungated is room for the 16-bit product before a SwiGLU.
	Prepared, Ungated Ptr
	// Scales, unless zero, holds the [Queue.RowScales] of W, which then has one part.
	Scales Ptr
	// Feeds promises that the next call on the device is a Linear that reads Y, and that nothing else
	// reads a gated Y. One kernel may then end this product and prepare the inputs of that one, or run both.
	Feeds bool
	// By, for tests and benchmarks, overrides the choice of product.
	By choose.Product
}

// Weights is N rows of a matrix.
type Weights struct {
	At     Ptr
	N      int
	Format *pack.Format
	// Order lists the input that each column multiplies, or is zero. Places is then its [pack.Places].
	Order, Places Ptr
}

// Scratch is memory that products use in turn.
type Scratch struct {
	// Workspace holds choose.MaxSplitBlocks times choose.SplitBytes, and Arrivals as many zeroed words.
	Workspace Buffer
	Arrivals  Ptr
	// Wide takes widened weights, arranged inputs, or the sums of an 8-bit product. A product that it cannot hold does without.
	Wide Buffer
	// InputScales has a float32 for each row.
	InputScales Ptr
}

// weightArgs and outputArgs are the kernels' Weights and Outputs.
type weightArgs struct {
	at                       Ptr
	n, k, pitch, recordBytes int32
	scaling                  pack.Scaling
}

type outputArgs struct {
	y, bias Ptr
	stride  int32
	kind    Output
	gate    Gate
}

// product is one part of a Linear.
type product struct {
	choose.Shape
	in  inputArgs
	w   weightArgs
	out outputArgs
	// prepared is where inputs that are not plain may go.
	prepared       Ptr
	places, scales Ptr
	feeds          bool
}

// Linear launches l, each part with the kernels that suit its shape.
func (q *Queue) Linear(l Linear) {
	if l.Output == ToSwiGLU && !q.fusesSwiGLU(l) {
		out, n := l.Y, 0
		for _, w := range l.W {
			n += w.N
		}
		l.Y, l.YStride, l.Output = l.Ungated, n, ToHalf
		q.Linear(l)
		q.swiGLU(out, l.Ungated, l.Rows, n/2, l.Gate)
		return
	}
	if l.Sum.Out != 0 {
		l = q.sumFor(l)
	}
	if len(l.W) > 1 {
		q.finish() // each part reads the inputs anew
	}
	first := 0
	for _, w := range l.W {
		p := q.part(l, w, first)
		by := q.choose(l, p)
		if by != choose.Gemv {
			q.finishChain()
		}
		switch by {
		case choose.Gemv:
			q.gemv(p, l.Sum)
		case choose.Gemm:
			q.gemm(p, routing{})
		case choose.Wgmm:
			q.wgmm(p, routing{})
		case choose.Library:
			q.libraryProduct(p)
		case choose.ByteLibrary:
			q.byteProduct(p)
		}
		first += w.N
	}
}

func (q *Queue) fusesSwiGLU(l Linear) bool {
	return len(l.W) == 1 && l.W[0].N%(2*pack.TileRows) == 0 && q.choose(l, q.part(l, l.W[0], 0)) != choose.Library
}

// part describes w, whose outputs start at column first.
func (q *Queue) part(l Linear, w Weights, first int) product {
	p := product{
		Shape: choose.Shape{Rows: l.Rows, N: w.N, K: l.K, Gated: l.Output == ToSwiGLU, Format: w.Format},
		in:    q.inputs(l.X, l.Norm, w.Order, w.Format.Layout.Inputs), prepared: l.Prepared, places: w.Places,
		scales: l.Scales, feeds: l.Feeds,
		w:   w.args(l.K),
		out: outputArgs{l.Y + Ptr(4*first), 0, int32(l.YStride), l.Output, l.Gate.orSiLU()},
	}
	if l.Output == ToHalf {
		p.out.y = l.Y + Ptr(2*first)
	}
	if l.Bias != 0 {
		p.out.bias = l.Bias + Ptr(4*first)
	}
	return p
}

func (q *Queue) choose(l Linear, p product) choose.Product {
	if l.By != "" {
		return l.By
	}
	// cuBLASLt's fast kernels want aligned outputs, and ours that follow it take 8 columns at a time.
	usable := q.library != nil && p.out.y%256 == 0 && (p.N%8 == 0 || l.Output == ToFloat)
	holds := func(bytes int) bool { return int64(p.N)*int64(bytes) <= q.scratch.Wide.Bytes }
	return choose.Multiply(q.card, p.Shape, q.hasWgmm(p), usable && (p.Format.Layout.Code.Dense() || holds(2*p.K)),
		usable && p.in.rounding.largest != 0 && p.N%16 == 0 && p.K%16 == 0 && holds(4*p.Rows))
}

// modules name where the kernels of a format are. A module holds those of like width.
type modules struct{ gemv, products string }

func modulesOf(f *pack.Format) modules {
	switch code := f.Layout.Code; {
	case code.Dense():
		return modules{"gemv_dense", "products_dense"}
	case code.Bits() == 4:
		return modules{"gemv_4bit", "products_4bit"}
	case code.Bits() == 8:
		return modules{"gemv_8bit", "products_8bit"}
	case code == quant.Int5 || code == quant.Int6:
		return modules{"gemv_5_6bit", "products_5_6bit"}
	}
	return modules{"gemv_rare", "products_rare"}
}

// productKernel names a kernel of products.cuh.
func (q *Queue) productKernel(name string, f *pack.Format, size int) kernelName {
	return kernelName{module: modulesOf(f).products, name: name, source: f.Name, size: size, dtype: q.dtype}
}

func (q *Queue) libraryProduct(p product) {
	m := Multiply{
		Y: p.out.y, X: q.plainInputs(p), W: p.w.at, In: q.dtype, Out: quant.F32, Add: p.out.kind == AddToFloat,
		Rows: p.Rows, N: p.N, K: p.K, WStride: p.K, YStride: int(p.out.stride),
	}
	if p.out.kind == ToHalf {
		m.Out = q.dtype
	}
	if !p.Format.Layout.Code.Dense() {
		m.W = q.scratch.Wide.At
		q.Widen(m.W, Weights{At: p.w.at, N: p.N, Format: p.Format}, p.K)
	}
	q.multiply(m)
	if p.out.bias != 0 {
		q.addBias(p.out, p.Rows, p.N)
	}
}

// Widen writes packed weights of k columns as a row-major 16-bit matrix.
func (q *Queue) Widen(out Ptr, w Weights, k int) {
	type args struct {
		w   weightArgs
		out Ptr
	}
	launch(q, q.productKernel("widen", w.Format, 0), choose.CeilDiv(k, 8*pack.RecordCols), choose.CeilDiv(w.N, pack.TileRows), args{w.args(k), out})
}

func (w Weights) args(k int) weightArgs {
	return weightArgs{w.At, int32(w.N), int32(k), int32(w.Format.Pitch(k)), int32(w.Format.RecordBytes), w.Format.Scaling}
}

func (q *Queue) multiply(m Multiply) {
	if q.finish(); q.err == nil {
		q.err = q.library.Multiply(m, q.scratch.Workspace)
	}
}
