package cuda_test

import (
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

const invalidPage = 1 << 30

// paged is a host copy of a cache. Whatever no kernel may read is NaN, or an invalid page.
type paged struct {
	heads    choose.Heads
	tableLen int
	tables   []int32
	pool     []float32
}

// newPaged gives shuffled pages to the positions that each span can see.
func (r *rig) newPaged(heads choose.Heads, spans []choose.Span) *paged {
	c := &paged{heads: heads}
	for _, s := range spans {
		c.tableLen = max(c.tableLen, choose.CeilDiv(s.Pos+s.Len, choose.PageSize)+1)
	}
	c.tables = slices.Repeat([]int32{invalidPage}, len(spans)*c.tableLen)
	var needed []int
	for _, s := range spans {
		for page := firstSeen(heads, s.Pos) / choose.PageSize; page*choose.PageSize < s.Pos+s.Len; page++ {
			needed = append(needed, s.Slot*c.tableLen+page)
		}
	}
	for i, page := range r.rand.Perm(len(needed)) {
		c.tables[needed[i]] = int32(page + 1)
	}
	c.pool = slices.Repeat([]float32{nan}, (len(needed)+1)*c.pageValues())
	return c
}

func firstSeen(heads choose.Heads, pos int) int {
	if heads.Window == 0 {
		return 0
	}
	return max(0, pos+1-heads.Window)
}

func (c *paged) pageValues() int { return c.heads.KV * 2 * choose.PageSize * c.heads.Dim }

// set stores one token's keys and values.
func (c *paged) set(slot, pos int, keys, values []float32) {
	dim, page := c.heads.Dim, int(c.tables[slot*c.tableLen+pos/choose.PageSize])
	for head := range c.heads.KV {
		at := page*c.pageValues() + (head*2*choose.PageSize+pos%choose.PageSize)*dim
		copy(c.pool[at:], keys[head*dim:][:dim])
		copy(c.pool[at+choose.PageSize*dim:], values[head*dim:][:dim])
	}
}

// upload puts the pages after `skipped` others.
func (c *paged) upload(r *rig, skipped int) cuda.Cache {
	offset := int64(skipped) * int64(c.pageValues()) * 2
	pool := r.alloc(offset + 2*int64(len(c.pool)))
	r.must(r.device.Upload(pool+cuda.Ptr(offset), r.encode(c.pool)))
	tables := slices.Clone(c.tables)
	for i := range tables {
		tables[i] += int32(skipped)
	}
	return cuda.Cache{Pages: pool, Tables: put(r, tables), TableLen: c.tableLen, KVHeads: c.heads.KV, HeadDim: c.heads.Dim, DType: r.dtype}
}

// spansOf lays out pairs of a first position and a length.
func spansOf(pairs ...int) (spans []choose.Span, rows int) {
	for pair := range slices.Chunk(pairs, 2) {
		spans = append(spans, choose.Span{Slot: len(spans), Row: rows, Pos: pair[0], Len: pair[1]})
		rows += pair[1]
	}
	return spans, rows
}

func (r *rig) attention(heads choose.Heads, cache cuda.Cache, qkv cuda.Ptr, rows int) cuda.Attention {
	return cuda.Attention{
		Cache: cache, Heads: heads, Scale: float32(1 / math.Sqrt(float64(heads.Dim))), QKV: qkv,
		Out:    r.poisoned(rows * heads.Query * heads.Dim),
		Shares: r.alloc(choose.PrefillShareBytes), Arrivals: r.alloc(heads.ArrivalBytes()),
	}
}

func (r *rig) workList(work []choose.Work) cuda.WorkList {
	return cuda.WorkList{At: put(r, work), Len: len(work)}
}

func (r *rig) checkAttention(heads choose.Heads, skippedPages int, pairs ...int) {
	r.Helper()
	spans, rows := spansOf(pairs...)
	queryWidth, kvWidth := heads.Query*heads.Dim, heads.KV*heads.Dim
	layer := op.Attention{Heads: heads.Query, KVHeads: heads.KV, HeadDim: heads.Dim, Window: heads.Window, Scale: float32(1 / math.Sqrt(float64(heads.Dim)))}
	cache, qkv := r.newPaged(heads, spans), r.random(rows*(queryWidth+2*kvWidth), 2)
	var want []float32
	for _, s := range spans {
		keys, values := r.random((s.Pos+s.Len)*kvWidth, 1), r.random((s.Pos+s.Len)*kvWidth, 1)
		for pos := firstSeen(heads, s.Pos); pos < s.Pos+s.Len; pos++ {
			cache.set(s.Slot, pos, keys[pos*kvWidth:], values[pos*kvWidth:])
		}
		for i := range s.Len {
			seen := (s.Pos + i + 1) * kvWidth
			want = append(want, ref.Attention(qkv[(s.Row+i)*(queryWidth+2*kvWidth):][:queryWidth], keys[:seen], values[:seen], layer)...)
		}
	}

	a := r.attention(heads, cache.upload(r, skippedPages), r.putHalves(qkv), rows)
	r.Prefill(a, r.workList(heads.PrefillWork(nil, spans, r.device.Card())))
	decode := r.workList(append(heads.DecodeWork(nil, spans, r.device.Card()), choose.Work{}))
	r.Decode(a, decode)
	got := r.getHalves(a.Out, len(want))
	for row := range rows {
		r.near(fmt.Sprintf("%+v, row %d", heads, row), got[row*queryWidth:][:queryWidth], want[row*queryWidth:][:queryWidth], 3*r.rounding())
	}
	if slices.Max(get[uint32](r, a.Arrivals, int(heads.ArrivalBytes()/4))) != 0 {
		r.Errorf("%+v: decode left a word set", heads)
	}
}

func TestAttentionMatchesTheReference(t *testing.T) {
	eachType(t, func(r *rig) {
		for _, heads := range []choose.Heads{
			{Query: 7, KV: 1, Dim: 64}, {Query: 2, KV: 2, Dim: 80}, {Query: 4, KV: 1, Dim: 128, Window: 50},
			{Query: 2, KV: 1, Dim: 256}, {Query: 18, KV: 1, Dim: 32, Window: 300}, {Query: 1, KV: 1, Dim: 192, Window: 1},
		} {
			// Prompts, chunks after a prefix, and decodes around the edges of pages and of ranges.
			r.checkAttention(heads, 0, 0, 2, 0, 65, 63, 19, 128, 16, 0, 1, 15, 1, 16, 1, 255, 1, 256, 1, 700, 1)
		}
	})
}

func TestAttentionOverLongSequences(t *testing.T) {
	r := newRig(t, quant.BF16)
	// So many KV heads leave decode unsplit on a small card, and a warp then passes 32 turns.
	r.checkAttention(choose.Heads{Query: 8, KV: 8, Dim: 16}, 0, 2200, 1)
	r.checkAttention(choose.Heads{Query: 2, KV: 1, Dim: 64}, 0, 9000, 1, 8200, 3)
	if !cudatest.Emulated {
		r.checkAttention(choose.Heads{Query: 32, KV: 8, Dim: 128}, 0, 0, 300, 9000, 10, 33000, 1, 40, 1)
		r.checkAttention(choose.Heads{Query: 28, KV: 4, Dim: 128, Window: 4096}, 0, slices.Repeat([]int{4200, 1}, 12)...)
	}
}

func TestAttentionReachesPagesPastElement2To31(t *testing.T) {
	heads := choose.Heads{Query: 2, KV: 1, Dim: 128}
	newRig(t, quant.BF16).checkAttention(heads, 1<<31/(2*choose.PageSize*heads.Dim), 5, 30, 40, 1)
}

func TestRoPERotatesQueriesAndAppendsToTheCache(t *testing.T) {
	eachType(t, func(r *rig) {
		for i, heads := range []choose.Heads{{Query: 7, KV: 1, Dim: 64}, {Query: 15, KV: 3, Dim: 80}, {Query: 2, KV: 2, Dim: 256}, {Query: 4, KV: 2, Dim: 128}, {Query: 7, KV: 1, Dim: 512}} {
			heads.Window = 1 // only the written pages exist
			r.checkRoPE(heads, i%2 == 0)
		}
	})
}

func (r *rig) checkRoPE(heads choose.Heads, normed bool) {
	spans, count := spansOf(14, 4, 131071, 1)
	queryWidth, kvWidth := heads.Query*heads.Dim, heads.KV*heads.Dim
	width := queryWidth + 2*kvWidth
	rope := &op.RoPE{Scale: 1.25}
	for i := range heads.Dim / 2 {
		rope.InvFreq = append(rope.InvFreq, float32(math.Pow(1e4, -2*float64(i)/float64(heads.Dim))))
	}
	var qNorm, kNorm []float32
	if normed {
		qNorm, kNorm = r.random(heads.Dim, 1), r.random(heads.Dim, 1)
	}
	rotate := func(x, norm []float32, pos int) []float32 {
		if normed {
			x = ref.RMSNorm(x, norm, 0.1)
		}
		return ref.RoPE(x, pos, rope)
	}

	cache, qkv := r.newPaged(heads, spans), r.random((count+1)*width, 1)
	launch := cuda.RoPE{
		Cache: cache.upload(r, 0), QKV: r.putHalves(qkv), Angles: r.alloc(int64((count + 1) * heads.Dim * 4)),
		QNorm: put(r, qNorm), KNorm: put(r, kNorm), Heads: heads.Query, Eps: 0.1,
	}
	var rows []cuda.Row
	for _, s := range spans {
		for pos := s.Pos; pos < s.Pos+s.Len; pos++ {
			row := qkv[len(rows)*width:][:width]
			copy(row, rotate(row[:queryWidth], qNorm, pos))
			cache.set(s.Slot, pos, rotate(row[queryWidth:][:kvWidth], kNorm, pos), row[queryWidth+kvWidth:])
			rows = append(rows, cuda.Row{Pos: int32(pos), Slot: int32(s.Slot)})
		}
	}
	launch.Rows = put(r, append(rows, cuda.Row{Slot: cuda.NoSlot}))
	r.Angles(count+1, cuda.Angles{Out: launch.Angles, InvFreq: put(r, rope.InvFreq), Rows: launch.Rows, Half: int32(heads.Dim / 2), Scale: rope.Scale})
	r.RoPE(count+1, launch)
	r.near(heads, r.getHalves(launch.QKV, len(qkv)), qkv, r.rounding())
	r.near(heads, r.getHalves(launch.Cache.Pages, len(cache.pool)), cache.pool, r.rounding())
}
