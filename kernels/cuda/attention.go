package cuda

import (
	"math"

	"github.com/llmd/llmd/kernels/choose"
)

// Attention attends the queries in QKV to Cache.
type Attention struct {
	Cache    Cache
	Heads    choose.Heads
	Scale    float32
	Out, QKV Ptr
	// Shares and Arrivals have the sizes that Heads gives; Arrivals starts as zeros.
	Shares, Arrivals Ptr
	// Sinks holds op.Attention.Sinks in fp32, or is zero.
	Sinks Ptr
}

// WorkList is an array of choose.Work on the device.
type WorkList struct {
	At  Ptr
	Len int
}

// Decode runs the work that choose.Heads.DecodeWork listed, which zeros may pad.
func (q *Queue) Decode(a Attention, work WorkList) {
	q.attend("decode", "decode8", a.Heads.DecodeBlocks(), a, work)
}

func (q *Queue) attend(module, eightBit string, blocksPerWork int, a Attention, work WorkList) {
	type args struct {
		cache                            cacheArgs
		out, qkv, work, shares, arrivals Ptr
		heads, window                    int32
		scaleLog2                        float32
	}
	name := module
	if !a.Cache.DType.Dense() {
		name = eightBit
	}
	const maxGridY = 1<<16 - 1
	for done := 0; done < work.Len; done += maxGridY {
		launch(q, kernelName{module: module, name: name, size: a.Heads.TileDim(), dtype: q.dtype}, blocksPerWork, min(maxGridY, work.Len-done), args{
			q.cacheArgs(a.Cache), a.Out, a.QKV, work.At + Ptr(done*sizeOf[choose.Work]()), a.Shares, a.Arrivals,
			int32(a.Heads.Query), int32(a.Heads.Window), a.Scale * math.Log2E,
		})
	}
}
