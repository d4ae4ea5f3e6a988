package cuda

import (
	"math"

	"github.com/llmd/llmd/kernels/choose"
)

// prefillArgs is the kernels' PrefillArgs.
type prefillArgs struct {
	cache                                            cacheArgs
	out, queries, work, shares, arrivals, sinks      Ptr
	heads, group, queryStride, window, items, blocks int32
	scaleLog2                                        float32
	groupInverse, kvInverse                          uint32
}

// inverse lets a kernel divide by n with one product.
func inverse(n int) uint32 { return uint32(choose.CeilDiv(1<<31, n)) }

// Prefill runs the work that choose.Heads.PrefillWork listed.
func (q *Queue) Prefill(a Attention, work WorkList) {
	if work.Len == 0 {
		return
	}
	h := a.Heads
	name := kernelName{module: "prefill", name: "prefill", size: h.TileDim(), dtype: q.dtype}
	if !a.Cache.DType.Dense() {
		name.name = "prefill8"
	}
	args := prefillArgs{
		cache: q.cacheArgs(a.Cache), out: a.Out, queries: a.QKV, work: work.At, shares: a.Shares, arrivals: a.Arrivals, sinks: a.Sinks,
		heads: int32(h.Query), group: int32(h.Query / h.KV), queryStride: int32(a.stride()), window: int32(h.Window),
		items: int32(work.Len * h.KV), scaleLog2: a.Scale * math.Log2E,
		groupInverse: inverse(h.Query / h.KV), kvInverse: inverse(h.KV),
	}
	if q.card.Hopper {
		name.module, args.blocks = "prefill_hopper", min(args.items, int32(q.card.SMs))
		launch(q, name, int(args.blocks), 1, args)
		return
	}
	const maxGridY = 1<<16 - 1
	for done := 0; done < work.Len; done += maxGridY {
		args.work = work.At + Ptr(done*sizeOf[choose.Work]())
		launch(q, name, h.KV, min(maxGridY, work.Len-done), args)
	}
}
