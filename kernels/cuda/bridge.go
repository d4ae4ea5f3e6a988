package cuda

import (
	"slices"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/quant"
)

// bridgeWidths lists, for each source of bridge.cu, the widest row of each of its kernels.
var bridgeWidths = map[string][]int{"halves": {4096, 16384}, "residual": {4096, 8192}, "gated": {16384, 32768}}

// From scaledRows on, cuBLASLt's few and slower kernels that apply scales cost less than a pass of ours after its fastest.
const scaledRows = 1024

// bridgeTypes is in the order of the kernel's Type.
var bridgeTypes = []quant.DType{quant.BF16, quant.F16, quant.E4M3, quant.Int8}

// RowScales writes the scales of 8-bit weights of k columns side by side, for [Linear.Scales].
func (q *Queue) RowScales(out Ptr, w Weights, k int) {
	type args struct {
		out, weights Ptr
		rows, pitch  int32
	}
	launch(q, kernelName{module: "bridge", name: "row_scales"}, choose.CeilDiv(w.N, 256), 1, args{out, w.At, int32(w.N), int32(w.Format.Pitch(k))})
}

// byteProduct multiplies 8-bit codes. If p allows it, its sums stay in the wide scratch for the next product to finish.
func (q *Queue) byteProduct(p product) {
	code := p.Format.Layout.Code
	if !q.bridge(p, code) {
		q.prepare(p.Rows, prepareArgs{in: p.in, out: p.prepared, scales: q.scratch.InputScales, width: int32(p.K), integer: flag(code == quant.Int8)})
	}
	m := Multiply{
		Y: q.scratch.Wide.At, X: p.prepared, W: p.w.at, In: code, Out: sumsOf(code),
		Rows: p.Rows, N: p.N, K: p.K, WStride: int(p.w.pitch), YStride: p.N,
	}
	if code == quant.E4M3 && p.out.kind == ToHalf && p.out.bias == 0 && p.scales != 0 && p.Rows >= scaledRows && p.Rows%16 == 0 && q.library.ScalesRows() {
		m.Y, m.YStride, m.Out, m.XScales, m.WScales = p.out.y, int(p.out.stride), q.dtype, q.scratch.InputScales, p.scales
		q.multiply(m)
		return
	}
	q.multiply(m)
	if q.unfinished = p; !p.feeds {
		q.finish()
	}
}

func sumsOf(code quant.DType) quant.DType {
	if code == quant.Int8 {
		return Int32
	}
	return quant.BF16
}

// finish writes the outputs of a product that has left its sums, if there is one.
func (q *Queue) finish() {
	q.finishChain()
	q.finishHeld()
	if p := q.unfinished; p.Rows > 0 {
		q.unfinished.Rows = 0
		q.rescale(p, sumsOf(p.Format.Layout.Code))
	}
}

// bridge prepares the inputs of p in a type, and finishes on the way the product that
// they come from. It does nothing and returns false where it has no kernel for them.
func (q *Queue) bridge(p product, to quant.DType) bool {
	type args struct {
		in                                 inputArgs
		sums, columnScales, rowScales, out Ptr
		gate                               Gate
		width, half, to, rows, ahead       int32
	}
	a := args{
		in: p.in, rowScales: q.scratch.InputScales, out: p.prepared,
		rows: int32(p.Rows), ahead: int32(2 * q.card.SMs),
		width: int32(p.K), half: int32(slices.Index(bridgeTypes, q.dtype)), to: int32(slices.Index(bridgeTypes, to)),
	}
	source := "halves"
	if p.in.norm != 0 {
		source = "residual"
	}
	if from := &q.unfinished; from.passesTo(p, to) {
		a.sums, a.columnScales, a.gate = q.scratch.Wide.At, from.scales, from.out.gate
		if from.Gated {
			source = "gated"
		}
	}
	size := slices.IndexFunc(bridgeWidths[source], func(width int) bool { return p.K <= width })
	if size < 0 || p.in.order != 0 {
		return false
	} else if a.sums != 0 {
		q.unfinished.Rows = 0
	}
	launch(q, kernelName{module: "bridge", name: source, size: bridgeWidths[source][size]}, p.Rows, 1, a)
	return true
}

// passesTo reports whether the sums of an unfinished product can go straight to the inputs of the next.
func (p *product) passesTo(next product, code quant.DType) bool {
	return p.Rows == next.Rows && p.out.y == next.in.x && p.N>>flag(p.Gated) == next.K && p.Format.Layout.Code == code &&
		p.scales != 0 && p.out.bias == 0 && (p.out.kind == AddToFloat && next.in.norm != 0 || p.Gated && next.in.norm == 0)
}
