package cuda

import (
	"cmp"
	"math"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/quant"
)

// Cache is one layer's pages, which cache.cuh lays out, with its group's tables, [slot][TableLen].
type Cache struct {
	Pages, Tables              Ptr
	TableLen, KVHeads, HeadDim int
	// Stride is the bytes from one page to the next, or 0 where they lie end to end.
	Stride int
	// DType is the queue's, or E4M3, E5M2 or Int8.
	DType quant.DType
}

// cacheArgs is the kernels' Cache.
type cacheArgs struct {
	pages, tables                                    Ptr
	tableLen, kvHeads, headDim, stride, valuesOffset int32
	step, gain                                       uint32
}

func (q *Queue) cacheArgs(c Cache) cacheArgs {
	a := cacheArgs{pages: c.Pages, tables: c.Tables, tableLen: int32(c.TableLen), kvHeads: int32(c.KVHeads), headDim: int32(c.HeadDim)}
	if a.valuesOffset = int32(choose.PageSize * 2 * c.HeadDim); !c.DType.Dense() {
		a.valuesOffset = int32(choose.PageSize * (c.HeadDim + 4))
	}
	if a.stride = cmp.Or(int32(c.Stride), 2*a.kvHeads*a.valuesOffset); c.DType.Dense() {
		return a
	}
	small, mantissa, bias := smallTypes[c.DType], 7, 127
	if q.dtype == quant.F16 {
		mantissa, bias = 10, 15
	}
	a.step = 1 << (mantissa - small.mantissa)
	gain := float32(math.Ldexp(1, bias-small.bias-topExponent(c.DType)))
	if a.gain = uint32(quant.F32ToBF16(gain)); q.dtype == quant.F16 {
		a.gain = uint32(quant.F32ToF16(gain))
	}
	a.gain *= 0x10001
	return a
}

// topExponent is that of a type's largest value. Widened codes are divided by its power of two,
// and stored scales multiplied, so that a softmax weight times a scale keeps its precision in fp16.
func topExponent(t quant.DType) int { return math.Ilogb(float64(t.Max())) }
