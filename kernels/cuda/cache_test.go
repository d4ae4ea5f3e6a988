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
	"github.com/llmd/llmd/quant"
)

func pageBytes(h choose.Heads, dtype quant.DType) int64 {
	row := 2 * h.Dim
	if !dtype.Dense() {
		row = h.Dim + 4
	}
	return int64(h.KV * 2 * choose.PageSize * row)
}

func TestAttentionReadsWhatRoPEWroteInEightBits(t *testing.T) {
	eachType(t, func(r *rig) {
		shapes := []choose.Heads{{Query: 4, KV: 2, Dim: 64}, {Query: 3, KV: 1, Dim: 80, Window: 40}, {Query: 2, KV: 1, Dim: 128}, {Query: 1, KV: 1, Dim: 256}}
		for _, heads := range shapes {
			for _, dtype := range []quant.DType{quant.E4M3, quant.E5M2, quant.Int8} {
				r.checkEightBits(heads, dtype, nil)
			}
			r.checkEightBits(heads, quant.E4M3, []float32{0.004, 0.37, 0.0001, 1}[:2*heads.KV]) // some values saturate
		}
	})
}

// checkEightBits caches one sequence, and attends from a chunk in it and from its last token.
func (r *rig) checkEightBits(h choose.Heads, dtype quant.DType, scales []float32) {
	const tokens = 275
	queryWidth, kvWidth := h.Query*h.Dim, h.KV*h.Dim
	width := queryWidth + 2*kvWidth
	layer := op.Attention{Heads: h.Query, KVHeads: h.KV, HeadDim: h.Dim, Window: h.Window, Scale: float32(1 / math.Sqrt(float64(h.Dim)))}
	if scales != nil {
		layer.KeyScales, layer.ValueScales = scales[:h.KV], scales[h.KV:]
	}
	var qkv, keys, values []float32
	var rows []cuda.Row
	for pos := range tokens {
		key, value := r.random(kvWidth, 1), r.random(kvWidth, 0.01*float64(pos%5)) // all zeros, too
		qkv, rows = slices.Concat(qkv, r.random(queryWidth, 2), key, value), append(rows, cuda.Row{Pos: int32(pos)})
		keys, values = append(keys, ref.Cached(key, dtype, h.Dim, layer.KeyScales)...), append(values, ref.Cached(value, dtype, h.Dim, layer.ValueScales)...)
	}

	var table []int32
	for _, page := range r.rand.Perm(choose.CeilDiv(tokens, choose.PageSize)) {
		table = append(table, int32(page))
	}
	pool := put(r, bytes.Repeat([]byte{0xff}, len(table)*int(pageBytes(h, dtype)))) // scales start as NaN
	cache := cuda.Cache{Pages: pool, Tables: put(r, table), TableLen: len(table), KVHeads: h.KV, HeadDim: h.Dim, DType: dtype}
	a := r.attention(h, cache, r.putHalves(qkv), tokens)
	noRotation := slices.Repeat(append(slices.Repeat([]float32{1}, h.Dim/2), make([]float32, h.Dim/2)...), tokens)
	r.RoPE(tokens, cuda.RoPE{Cache: cache, QKV: a.QKV, Angles: put(r, noRotation), Rows: put(r, rows), Scales: put(r, scales), Heads: h.Query})

	spans := []choose.Span{{Row: 60, Pos: 60, Len: 9}, {Row: tokens - 1, Pos: tokens - 1, Len: 1}}
	r.Prefill(a, r.workList(h.PrefillWork(nil, spans, r.device.Card())))
	r.Decode(a, r.workList(h.DecodeWork(nil, spans, r.device.Card())))
	got := r.getHalves(a.Out, tokens*queryWidth)
	for _, s := range spans {
		for pos := s.Pos; pos < s.Pos+s.Len; pos++ {
			want := ref.Attention(qkv[pos*width:][:queryWidth], keys[:(pos+1)*kvWidth], values[:(pos+1)*kvWidth], layer)
			r.near(fmt.Sprintf("%s %v %+v, position %d", dtype, scales, h, pos), got[pos*queryWidth:][:queryWidth], want, 3*r.rounding())
		}
	}
}
