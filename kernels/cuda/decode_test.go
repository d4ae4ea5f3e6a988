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

// tokenCase is a layer that decodes one token after each of several prompts.
type tokenCase struct {
	choose.Heads
	prompts                              []int
	unrotated                            int
	norms, normValues, sinks, borrowsOne bool
}

func TestDecodeRotatesAndAppendsItsOwnToken(t *testing.T) {
	cases := []tokenCase{
		{Heads: choose.Heads{Query: 16, KV: 2, Dim: 64, Window: 20}, prompts: []int{0, 15, 16, 50}, sinks: true},
		{Heads: choose.Heads{Query: 11, KV: 1, Dim: 80}, prompts: []int{1, 290}, unrotated: 32, sinks: true},
		{Heads: choose.Heads{Query: 4, KV: 1, Dim: 128}, prompts: []int{31, 140}, norms: true},
		{Heads: choose.Heads{Query: 2, KV: 1, Dim: 256}, prompts: []int{70}, unrotated: 192, norms: true, borrowsOne: true},
		{Heads: choose.Heads{Query: 8, KV: 1, Dim: 512}, prompts: []int{3, 40}, norms: true, normValues: true},
	}
	if !cudatest.Emulated {
		cases = append(cases, tokenCase{Heads: choose.Heads{Query: 32, KV: 8, Dim: 128}, prompts: []int{5000, 700, 7}},
			tokenCase{Heads: choose.Heads{Query: 8, KV: 2, Dim: 512}, prompts: []int{3000}, sinks: true},
			tokenCase{Heads: choose.Heads{Query: 32, KV: 16, Dim: 128, Window: 1024}, prompts: []int{4110}, norms: true})
	}
	eachType(t, func(r *rig) {
		for i, c := range cases {
			r.checkTokens(c, r.dtype)
			r.checkTokens(c, []quant.DType{quant.E4M3, quant.E5M2, quant.Int8}[i%3])
		}
	})
}

// checkTokens compares the two ways to decode with each other, and in 16 bits with the reference.
// In 8 bits, the last bit of a rotation can move a code; cache_test.go judges those without one.
func (r *rig) checkTokens(c tokenCase, dtype quant.DType) {
	queryWidth, kvWidth := c.Query*c.Dim, c.KV*c.Dim
	width, tableLen := queryWidth+2*kvWidth, slices.Max(c.prompts)/choose.PageSize+1
	layer := op.Attention{Heads: c.Query, KVHeads: c.KV, HeadDim: c.Dim, Window: c.Window, Scale: float32(1 / math.Sqrt(float64(c.Dim)))}
	var qNorm, kNorm, vNorm, sinks []float32
	if c.norms {
		qNorm, kNorm = r.random(c.Dim, 1), r.random(c.Dim, 1)
	}
	if c.normValues {
		vNorm = slices.Repeat([]float32{1}, c.Dim)
	}
	if c.sinks {
		sinks = r.random(c.Query, 3)
	}
	rope := &op.RoPE{Scale: 1, InvFreq: r.random((c.Dim-c.unrotated)/2, 0.1)}
	prepare := func(x, norm []float32, pos int, rotated bool) (y []float32) {
		if norm != nil {
			x = ref.RMSNorm(x, norm, 0.1)
		}
		y = slices.Clone(x)
		for head := range slices.Chunk(y, c.Dim) {
			if turned := head[:c.Dim-c.unrotated]; rotated {
				copy(turned, ref.RoPE(turned, pos, rope))
			}
		}
		return y
	}

	var old, fresh []float32
	var oldRows, rows []cuda.Row
	var spans []choose.Span
	var want [][]float32
	for slot, prompt := range c.prompts {
		var keys, values []float32
		for pos := 0; pos <= prompt; pos++ {
			row, at := r.random(width, 1), cuda.Row{Pos: int32(pos), Slot: int32(slot)}
			keys = append(keys, ref.Cached(prepare(row[queryWidth:][:kvWidth], kNorm, pos, true), r.dtype, c.Dim, nil)...)
			values = append(values, ref.Cached(prepare(row[queryWidth+kvWidth:], vNorm, pos, false), r.dtype, c.Dim, nil)...)
			if pos < prompt || c.borrowsOne {
				old, oldRows = append(old, row...), append(oldRows, at)
			}
			if pos == prompt {
				query := ref.Cached(prepare(row[:queryWidth], qNorm, pos, true), r.dtype, c.Dim, nil)
				want = append(want, ref.AttentionWithSinks(query, keys, values, sinks, layer))
				if c.borrowsOne {
					row = row[:queryWidth]
				}
				fresh, rows = append(fresh, row...), append(rows, at)
			}
		}
		spans = append(spans, choose.Span{Slot: slot, Row: slot, Pos: prompt, Len: 1})
	}

	var tables []int32
	for _, page := range r.rand.Perm(len(spans) * tableLen) {
		tables = append(tables, int32(page))
	}
	poolBytes := len(tables) * int(pageBytes(c.Heads, dtype))
	var results [2][]byte
	for way := range results {
		launch := cuda.RoPE{
			Cache: cuda.Cache{
				Pages: put(r, bytes.Repeat([]byte{0xff}, poolBytes)), Tables: put(r, tables), TableLen: tableLen, KVHeads: c.KV, HeadDim: c.Dim, DType: dtype,
			},
			QNorm: put(r, qNorm), KNorm: put(r, kNorm), Heads: c.Query, Eps: 0.1, Unrotated: c.unrotated, NormValues: c.normValues,
		}
		take := func(qkv []float32, rows []cuda.Row) {
			launch.QKV, launch.Rows, launch.Angles = r.putHalves(qkv), put(r, rows), r.alloc(int64(len(rows)*c.Dim*4))
			r.Angles(len(rows), cuda.Angles{Out: launch.Angles, InvFreq: put(r, rope.InvFreq), Rows: launch.Rows, Half: int32(len(rope.InvFreq)), Scale: 1})
		}
		take(old, oldRows)
		r.RoPE(len(oldRows), launch)
		r.must(r.device.Wait())
		take(fresh, rows)
		a := r.attention(c.Heads, launch.Cache, launch.QKV, len(rows))
		a.Sinks, a.QueriesOnly, launch.QueriesOnly = put(r, sinks), c.borrowsOne, c.borrowsOne
		if work := r.workList(c.DecodeWork(nil, spans, r.device.Card())); way == 0 {
			r.RoPE(len(rows), launch)
			r.Decode(a, work)
		} else {
			r.RoPEAndDecode(launch, a, work)
		}
		for i, got := range slices.Collect(slices.Chunk(r.getHalves(a.Out, len(rows)*queryWidth), queryWidth)) {
			if dtype.Dense() {
				r.near(fmt.Sprintf("%+v, way %d, sequence %d", c, way, i), got, want[i], 3*r.rounding())
			} else if slices.ContainsFunc(got, func(v float32) bool { return v != v }) {
				r.Errorf("%+v in %s, way %d: sequence %d has NaN", c, dtype, way, i)
			}
		}
		results[way] = append(get[byte](r, launch.Cache.Pages, poolBytes), get[byte](r, a.Out, 2*len(rows)*queryWidth)...)
	}
	if !bytes.Equal(results[0], results[1]) {
		r.Errorf("%+v in %s: the two ways differ in their caches or their outputs", c, dtype)
	}
}
