package cuda

import (
	"math"

	"github.com/llmd/llmd/quant"
)

// Norm is an RMS norm with an fp32 scale.
type Norm struct {
	Scale Ptr
	Eps   float32
}

// rounding and inputArgs are the kernels' Rounding and Inputs.
type rounding struct {
	largest            float32
	minNormal, dropped uint32
}

type inputArgs struct {
	x, norm, order Ptr
	eps            float32
	rotate         int32
	rounding       rounding
	fixedScale     float32
}

// smallTypes gives the bits of mantissa and the exponent's bias of each 8-bit type.
// The magnitudes of int8 are the subnormals of a float whose first normal value is 128.
var smallTypes = map[quant.DType]struct{ mantissa, bias int }{quant.E4M3: {3, 7}, quant.E5M2: {2, 15}, quant.Int8: {7, -6}}

// roundingTo returns the zero value, which rounds nothing, for any other type.
func roundingTo(t quant.DType) rounding {
	small, ok := smallTypes[t]
	if !ok {
		return rounding{}
	}
	return rounding{t.Max(), math.Float32bits(float32(math.Ldexp(1, 1-small.bias))), uint32(23 - small.mantissa)}
}

// Rounds reports whether the card has tensor cores for a type of quant.Inputs.Round.
func (q *Queue) Rounds(t quant.DType) bool {
	return t == quant.Int8 || t == quant.E4M3 && q.card.Arch >= 89
}

func (q *Queue) inputs(x Ptr, norm Norm, order Ptr, how quant.Inputs) inputArgs {
	in := inputArgs{x: x, norm: norm.Scale, order: order, eps: norm.Eps, rotate: int32(how.Rotate)}
	if q.Rounds(how.Round) {
		in.rounding, in.fixedScale = roundingTo(how.Round), how.Scale
	}
	return in
}

type prepareArgs struct {
	in                  inputArgs
	out, scales, gather Ptr
	width, integer      int32
}

func (q *Queue) prepare(rows int, a prepareArgs) { launch(q, q.rowwise("prepare"), rows, 1, a) }

// plainInputs returns a product's inputs in 16 bits, with nothing left to do to them.
func (q *Queue) plainInputs(p product) Ptr {
	if p.in == (inputArgs{x: p.in.x}) {
		return p.in.x
	}
	onlyNorm := p.in == inputArgs{x: p.in.x, norm: p.in.norm, eps: p.in.eps}
	if !onlyNorm || p.Rows <= 8 || !q.bridge(p, q.dtype) {
		q.prepare(p.Rows, prepareArgs{in: p.in, out: p.prepared, width: int32(p.K)})
	}
	return p.prepared
}

// RMSNorm normalises fp32 rows into 16-bit ones.
type RMSNorm struct {
	Out, In Ptr
	Norm    Norm
	// Gather, unless zero, lists the input row of each output row.
	Gather Ptr
	Width  int
}

// RMSNorm launches n.
func (q *Queue) RMSNorm(rows int, n RMSNorm) {
	q.prepare(rows, prepareArgs{in: q.inputs(n.In, n.Norm, 0, quant.Inputs{}), out: n.Out, gather: n.Gather, width: int32(n.Width)})
}
