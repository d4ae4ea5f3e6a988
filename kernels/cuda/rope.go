package cuda

import (
	"math"

	"github.com/llmd/llmd/kernels/choose"
)

// Angles writes, for each of Rows, Half cosines and then Half sines, times Scale.
type Angles struct {
	Out, InvFreq, Rows Ptr
	Half               int32
	Scale              float32
}

// Angles launches a.
func (q *Queue) Angles(rows int, a Angles) {
	launch(q, kernelName{module: "rope", name: "angles"}, rows, 1, a)
}

// RoPE rotates the queries of QKV in place, and appends its rotated keys and its values to Cache.
type RoPE struct {
	Cache             Cache
	QKV, Angles, Rows Ptr
	// QNorm and KNorm are the fp32 scales of a norm over each head, or zero.
	QNorm, KNorm Ptr
	// Scales, unless zero, fixes an 8-bit cache's scale for each head's keys, then for each one's values.
	Scales Ptr
	Heads  int
	Eps    float32
	// Unrotated counts a head's last columns that do not turn. It is a multiple of 16.
	Unrotated int
	// NormValues gives each head of values a norm without a scale.
	NormValues bool
	// QueriesOnly is as for [Attention]: nothing is appended.
	QueriesOnly bool
}

// rotationArgs is the kernels' Rotation.
type rotationArgs struct {
	angles, qNorm, kNorm, scales Ptr
	half, normsValues, appends   int32
	eps                          float32
	rounding                     rounding
	scaleGain                    float32
}

func (r *RoPE) rotation() rotationArgs {
	a := rotationArgs{
		r.Angles, r.QNorm, r.KNorm, r.Scales, int32(r.Cache.HeadDim-r.Unrotated) / 2, flag(r.NormValues), flag(!r.QueriesOnly),
		r.Eps, roundingTo(r.Cache.DType), 1,
	}
	if !r.Cache.DType.Dense() {
		a.scaleGain = float32(math.Ldexp(1, topExponent(r.Cache.DType)))
	}
	return a
}

// RoPE launches r.
func (q *Queue) RoPE(rows int, r RoPE) {
	type args struct {
		cache     cacheArgs
		rotation  rotationArgs
		qkv, rows Ptr
		heads     int32
	}
	const headsPerBlock = 16
	heads := r.Heads
	if !r.QueriesOnly {
		heads += 2 * r.Cache.KVHeads
	}
	name := kernelName{module: "rope", name: "rope", size: max(128, choose.Heads{Dim: r.Cache.HeadDim}.TileDim()), dtype: q.dtype}
	launch(q, name, rows, choose.CeilDiv(heads, headsPerBlock), args{q.cacheArgs(r.Cache), r.rotation(), r.QKV, r.Rows, int32(r.Heads)})
}
