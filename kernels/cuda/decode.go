package cuda

import (
	"math"

	"github.com/llmd/llmd/kernels/choose"
)

// Decode runs the work that choose.Heads.DecodeWork listed, which zeros may pad.
func (q *Queue) Decode(a Attention, work WorkList) { q.decode(a, rotationArgs{}, work) }

// RoPEAndDecode is both in one launch, for a step in which all spans have one token.
// It leaves QKV as it was, and the cache's older tokens must be from earlier steps.
func (q *Queue) RoPEAndDecode(r RoPE, a Attention, work WorkList) { q.decode(a, r.rotation(), work) }

func (q *Queue) decode(a Attention, rotation rotationArgs, work WorkList) {
	type args struct {
		cache                           cacheArgs
		rotation                        rotationArgs
		out, qkv, ranges, sinks, strips Ptr
		entries, heads, group, stride   int32
		scaleLog2                       float32
	}
	name := kernelName{module: "decode", name: "decode", size: a.Heads.TileDim(), dtype: q.dtype}
	if !a.Cache.DType.Dense() {
		name.name = "decode8"
	}
	if a.Heads.DecodesWide(q.card, work.Len) {
		name.source = "wide"
	}
	const maxGridY = 1<<16 - 1
	for done := 0; done < work.Len; done += maxGridY {
		launch(q, name, a.Heads.DecodeBlocks(), min(maxGridY, work.Len-done), args{
			q.cacheArgs(a.Cache), rotation, a.Out, a.QKV, work.At + Ptr(done*sizeOf[choose.Work]()), a.Sinks, a.Arrivals,
			choose.MaxShares, int32(a.Heads.Query), int32(a.Heads.Query / a.Heads.KV), int32(a.stride()), a.Scale * math.Log2E,
		})
	}
}
