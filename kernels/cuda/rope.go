package cuda

import (
	"math"

	"github.com/llmd/llmd/kernels/choose"
)

// ropeThreads is the size of a block of either kernel.
const ropeThreads = 128

// Angles writes, for each of Rows, Half cosines and then Half sines, times Scale.
type Angles struct {
	Out, InvFreq, Rows Ptr
	Half               int32
	Scale              float32
}

// Angles launches a.
func (q *Queue) Angles(rows int, a Angles) {
	launch(q, kernelName{module: "rope", name: "angles"}, rows, choose.CeilDiv(int(a.Half), ropeThreads), a)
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
}

// RoPE launches r.
func (q *Queue) RoPE(rows int, r RoPE) {
	type args struct {
		cache                                   cacheArgs
		qkv, angles, rows, qNorm, kNorm, scales Ptr
		heads                                   int32
		eps                                     float32
		rounding                                rounding
		scaleGain                               float32
	}
	a := args{q.cacheArgs(r.Cache), r.QKV, r.Angles, r.Rows, r.QNorm, r.KNorm, r.Scales, int32(r.Heads), r.Eps, roundingTo(r.Cache.DType), 1}
	if !r.Cache.DType.Dense() {
		a.scaleGain = float32(math.Ldexp(1, topExponent(r.Cache.DType)))
	}
	lanes := 8 * choose.CeilDiv(r.Cache.HeadDim, 256)
	launch(q, kernelName{module: "rope", name: "rope", size: lanes, dtype: q.dtype}, rows, choose.CeilDiv((r.Heads+2*r.Cache.KVHeads)*lanes, ropeThreads), a)
}
