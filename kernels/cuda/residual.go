package cuda

import (
	"slices"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/quant"
)

// AddNormed is Out = Gain * (Residual + Norm(Delta)), in fp32. Width is at most [choose.MaxNormedWidth].
type AddNormed struct {
	// Residual and Gain may be zero.
	Out, Residual, Delta, Gain Ptr
	Norm                       Norm
	Width                      int
}

// addNormedWidths lists the widest row of each of the kernels.
var addNormedWidths = []int{512, 4096, choose.MaxNormedWidth}

// AddNormed launches a.
func (q *Queue) AddNormed(rows int, a AddNormed) { q.addNormed(rows, a, 0, Norm{}) }

// normedSumArgs is the kernels' NormedSum.
type normedSumArgs struct {
	out, residual, delta, norm, gain, nextNorm Ptr
	eps, nextEps                               float32
}

func (a *AddNormed) args(next Norm) normedSumArgs {
	return normedSumArgs{a.Out, a.Residual, a.Delta, a.Norm.Scale, a.Gain, next.Scale, a.Norm.Eps, next.Eps}
}

// addNormed also writes the next norm of the result in 16 bits, if there is one.
func (q *Queue) addNormed(rows int, a AddNormed, normed Ptr, next Norm) {
	type args struct {
		sum    normedSumArgs
		normed Ptr
		width  int32
	}
	size := addNormedWidths[slices.IndexFunc(addNormedWidths, func(width int) bool { return a.Width <= width })]
	launch(q, kernelName{module: "residual", name: "add_normed", size: size, dtype: q.dtype}, rows, 1, args{a.args(next), normed, int32(a.Width)})
}

// sumFor launches l.Sum unless gemv will work it out, and returns what is left to do of l.
func (q *Queue) sumFor(l Linear) Linear {
	folds := true
	for _, w := range l.W {
		p := q.part(l, w, 0)
		folds = folds && q.choose(l, p) == choose.Gemv && p.preparesInGemv()
	}
	switch {
	case folds:
		return l
	case slices.ContainsFunc(l.W, Weights.preparesInputs):
		q.AddNormed(l.Rows, l.Sum)
	default:
		q.addNormed(l.Rows, l.Sum, l.Prepared, l.Norm)
		l.X, l.Norm = l.Prepared, Norm{}
	}
	l.Sum = AddNormed{}
	return l
}

func (w Weights) preparesInputs() bool {
	return w.Order != 0 || w.Format.Layout.Inputs != quant.Inputs{}
}

// Scale multiplies count fp32 values, a multiple of 4, in place. A limit other than zero then makes each limit * tanh(x / limit).
func (q *Queue) Scale(values Ptr, count int, by, limit float32) {
	type args struct {
		values    Ptr
		count     int64
		by, limit float32
	}
	launch(q, kernelName{module: "residual", name: "scale"}, choose.CeilDiv(count, 4*256), 1, args{values, int64(count / 4), by, limit})
}

// GateColumns writes the activation of 16-bit Gates and of fp32 Ups, whose rows are UpsStride apart.
type GateColumns struct {
	Out, Gates, Ups  Ptr
	Width, UpsStride int32
	Gate             Gate
}

// GateColumns launches g.
func (q *Queue) GateColumns(rows int, g GateColumns) {
	launch(q, kernelName{module: "residual", name: "gate_columns", dtype: q.dtype}, rows, 1, g)
}
