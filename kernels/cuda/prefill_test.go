package cuda_test

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/cuda/cudatest"
	"github.com/llmd/llmd/quant"
)

// prefillCase is a step of spans, given as pairs of a first position and a length.
type prefillCase struct {
	heads      choose.Heads
	dtype      quant.DType
	cache      quant.DType
	sinks, cut bool
	pairs      []int
}

func TestPrefillMatchesTheReference(t *testing.T) {
	const bf16, f16 = quant.BF16, quant.F16
	cases := []prefillCase{
		// More items than SMs, so that a block of Hopper's takes several.
		{choose.Heads{Query: 14, KV: 2, Dim: 64}, bf16, bf16, true, false, []int{0, 2, 0, 65, 63, 19, 128, 16, 250, 7}},
		{choose.Heads{Query: 8, KV: 2, Dim: 64, Window: 128}, f16, quant.E4M3, true, false, []int{0, 40, 300, 70, 1000, 3, 17, 2}},
		{choose.Heads{Query: 3, KV: 1, Dim: 80, Window: 1}, f16, f16, false, false, []int{5, 50}},
		{choose.Heads{Query: 2, KV: 1, Dim: 112}, bf16, quant.Int8, false, false, []int{120, 20}},
		{choose.Heads{Query: 4, KV: 1, Dim: 128}, bf16, bf16, true, true, []int{1500, 5, 0, 9}},
		{choose.Heads{Query: 4, KV: 2, Dim: 128, Window: 1100}, bf16, quant.E4M3, false, true, []int{1203, 10}},
		{choose.Heads{Query: 2, KV: 1, Dim: 256}, bf16, bf16, false, true, []int{1030, 3}},
		{choose.Heads{Query: 2, KV: 1, Dim: 192, Window: 100}, f16, quant.E5M2, false, false, []int{110, 40}},
		{choose.Heads{Query: 8, KV: 1, Dim: 512}, bf16, bf16, true, true, []int{1030, 3, 0, 10}},
		{choose.Heads{Query: 8, KV: 2, Dim: 512, Window: 30}, f16, quant.E4M3, false, false, []int{20, 35, 0, 18}},
	}
	if !cudatest.Emulated {
		for _, cache := range []quant.DType{bf16, quant.E4M3} {
			cases = append(cases,
				prefillCase{choose.Heads{Query: 32, KV: 8, Dim: 128}, bf16, cache, false, true, []int{4000, 20, 0, 130}},
				prefillCase{choose.Heads{Query: 28, KV: 4, Dim: 128}, bf16, cache, false, false, []int{0, 400, 0, 128, 0, 127, 0, 129}},
				prefillCase{choose.Heads{Query: 64, KV: 8, Dim: 64, Window: 128}, bf16, cache, true, false, []int{0, 500, 900, 200}},
				prefillCase{choose.Heads{Query: 16, KV: 4, Dim: 256, Window: 300}, bf16, cache, false, false, []int{100, 400, 0, 150}},
			)
		}
	}
	for name, open := range map[string]func(testing.TB) cuda.Device{"usual": cudatest.Device, "hopper": cudatest.Hopper} {
		for _, c := range cases {
			if name == "usual" || cudatest.Emulated { // a card is the same both times
				t.Run(fmt.Sprintf("%s/dim=%d,window=%d/%s", name, c.heads.Dim, c.heads.Window, c.cache), func(t *testing.T) { rigOn(t, open(t), c.dtype).checkPrefill(c) })
			}
		}
	}
}

// cacheSequence writes a slot's keys and values, from position `first` on, as a step would.
func (r *rig) cacheSequence(cache cuda.Cache, slot, first int, keys, values []float32) {
	kvWidth := cache.KVHeads * cache.HeadDim
	var qkv []float32
	var rows []cuda.Row
	for pos := first; pos < len(keys)/kvWidth; pos++ {
		qkv = append(append(append(qkv, make([]float32, cache.HeadDim)...), keys[pos*kvWidth:][:kvWidth]...), values[pos*kvWidth:][:kvWidth]...)
		rows = append(rows, cuda.Row{Pos: int32(pos), Slot: int32(slot)})
	}
	noRotation := slices.Repeat(append(slices.Repeat([]float32{1}, cache.HeadDim/2), make([]float32, cache.HeadDim/2)...), len(rows))
	r.RoPE(len(rows), cuda.RoPE{Cache: cache, QKV: r.putHalves(qkv), Angles: put(r, noRotation), Rows: put(r, rows), Heads: 1})
}

func (r *rig) checkPrefill(c prefillCase) {
	h := c.heads
	spans, rows := spansOf(c.pairs...)
	queryWidth, kvWidth := h.Query*h.Dim, h.KV*h.Dim
	width := queryWidth + 2*kvWidth
	layer := op.Attention{Heads: h.Query, KVHeads: h.KV, HeadDim: h.Dim, Window: h.Window, Scale: float32(1 / math.Sqrt(float64(h.Dim)))}
	var sinks []float32
	if c.sinks {
		sinks = r.random(h.Query, 4)
	}

	layout, qkv := r.newPaged(h, spans), r.random(rows*width, 2)
	allNaN := bytes.Repeat([]byte{0xff}, len(layout.pool)/layout.pageValues()*int(pageBytes(h, c.cache)))
	cache := cuda.Cache{Pages: put(r, allNaN), Tables: put(r, layout.tables), TableLen: layout.tableLen, KVHeads: h.KV, HeadDim: h.Dim, DType: c.cache}
	var want []float32
	for _, s := range spans {
		keys, values := r.random((s.Pos+s.Len)*kvWidth, 1), r.random((s.Pos+s.Len)*kvWidth, 1)
		r.cacheSequence(cache, s.Slot, firstSeen(h, s.Pos), keys, values)
		for at := 0; at < len(keys); at += kvWidth {
			copy(keys[at:], ref.Cached(keys[at:][:kvWidth], c.cache, h.Dim, nil))
			copy(values[at:], ref.Cached(values[at:][:kvWidth], c.cache, h.Dim, nil))
		}
		for i := range s.Len {
			seen := (s.Pos + i + 1) * kvWidth
			want = append(want, ref.AttentionWithSinks(qkv[(s.Row+i)*width:][:queryWidth], keys[:seen], values[:seen], sinks, layer)...)
		}
	}

	a, work := r.attention(h, cache, r.putHalves(qkv), rows), h.PrefillWork(nil, spans, r.device.Card())
	a.Sinks = put(r, sinks)
	if c.cut && !slices.ContainsFunc(work, func(w choose.Work) bool { return w.Splits > 1 }) {
		r.Fatal("no keys were cut into ranges")
	}
	r.Prefill(a, r.workList(work))
	got := r.getHalves(a.Out, len(want))
	for row := 0; row < rows && !r.Failed(); row++ {
		r.near(fmt.Sprint("row ", row), got[row*queryWidth:][:queryWidth], want[row*queryWidth:][:queryWidth], 3*r.rounding())
	}
	if slices.Max(get[uint32](r, a.Arrivals, choose.PrefillArrivalBytes/4)) != 0 {
		r.Error("a counter is left set")
	}
}
