package simd

// #include "ops.h"
import "C"

import (
	"cmp"
	"fmt"
	"math"

	"github.com/llmd/llmd/quant"
)

// Embed looks up each token's row of the table, which starts at token first. Other tokens get zeros.
func (p *Program) Embed(out Rows, table Matrix, first int) {
	if !table.Layout.Code.Dense() {
		args := packedFormat(table.Layout, table.Cols)
		args.out = p.rows(out, table.Cols)
		args.parts[0] = C.packed_part{data: address[C.char](table.bytes()), row: C.int(first), rows: C.int(table.Rows)}
		record(p, C.LOOKUP, false, args)
		return
	}
	record(p, C.EMBED, false, C.embed_op{out: p.rows(out, table.Cols), table: table.dense(), first: C.int(first)})
}

func (p *Program) rowwise(out, in Rows, inWidth int) C.rowwise_op {
	return C.rowwise_op{out: p.rows(out, out.Width), in: p.rows(in, inWidth), width: C.int(out.Width)}
}

// RMSNorm normalises each row.
func (p *Program) RMSNorm(out, in Rows, norm Norm) { p.norm(out, in, norm, false) }

func (p *Program) norm(out, in Rows, norm Norm, fused bool) {
	args := p.rowwise(out, in, out.Width)
	args.norm, args.fused = norm.c(out.Width), C.bool(fused)
	record(p, C.NORM, out.Sampled, args)
}

// Gate is an op.Gate. The zero value is SiLU.
type Gate struct{ Slope, Cubic, Limit, Shift float32 }

func (g Gate) c() C.gate {
	g = cmp.Or(g, Gate{Slope: 1, Limit: math.MaxFloat32})
	if g.Limit == math.MaxFloat32 {
		g.Limit = float32(math.Inf(1)) // or it would hide an infinity
	}
	return C.gate{slope: C.float(g.Slope), cubic: C.float(g.Cubic), limit: C.float(g.Limit), shift: C.float(g.Shift)}
}

// Gate takes rows of [gate | up] and writes their activation.
func (p *Program) Gate(out, in Rows, g Gate) {
	args := p.rowwise(out, in, 2*out.Width)
	args.gate = g.c()
	record(p, C.SWIGLU, out.Sampled, args)
}

// Add adds delta to sum.
func (p *Program) Add(sum, delta Rows) {
	record(p, C.ADD, sum.Sampled, p.rowwise(sum, delta, sum.Width))
}

// Gather copies the row of each query.
func (p *Program) Gather(out, in Rows) {
	record(p, C.GATHER, true, p.rowwise(out, in, out.Width))
}

// Angles writes, for each token, the cosines and then the sines of its position
// times each frequency, all multiplied by scale. It copies frequencies.
func (p *Program) Angles(out Rows, frequencies []float32, scale float32) {
	held := p.hold(frequencies)
	record(p, C.ANGLES, false, C.angles_op{
		out: p.rows(out, 2*len(held)), frequencies: address[C.float](held), pairs: C.int(len(held)), scale: C.float(scale),
	})
}

// hold copies values out of Go's heap.
func (p *Program) hold(values []float32) []float32 {
	if values == nil {
		return nil
	}
	return append(allocate[float32](p, len(values))[:0], values...)
}

// Cache is one layer's pages.
type Cache struct {
	Data  []byte
	DType quant.DType
	Pages int
	// Stride is the bytes from one page to the next, whose heads then lie side by side.
	// Where it is 0, each head has all its pages end to end.
	Stride int
	// Tables has TableLen page numbers for each slot.
	Tables   []int32
	TableLen int
	// KeyScales and ValueScales, if set, fix an 8-bit cache's scales for each kv head. They are copied.
	KeyScales, ValueScales []float32
}

// PageBytes returns the size of one kv head's page.
func PageBytes(headDim int, dtype quant.DType) int {
	if dtype.Dense() {
		return 2 * PageSize * headDim * dtype.Size()
	}
	return 2 * PageSize * (headDim + 4)
}

// Attend takes rows of [queries | keys | values]. It normalises and rotates the
// queries and keys, appends the keys and values to the cache, and attends over it.
type Attend struct {
	Out, QKV                Rows
	Heads, KVHeads, HeadDim int
	Scale                   float32
	// Window is the number of positions that a query sees; zero sees them all.
	Window       int
	QNorm, KNorm Norm
	// NormValues gives values the norm of keys, without its scale.
	NormValues bool
	// Borrows says that QKV has only queries, and that an earlier op has written the cache.
	Borrows bool
	// Sinks, if set, has a score for each head that joins its softmax, and has no value.
	Sinks []float32
	// Angles comes from [Program.Angles]. With no data, nothing is rotated.
	Angles Rows
	Cache  Cache
	// Partials lets threads share one token's context. Layers may share it.
	Partials []float32
}

// Attend records attention.
func (p *Program) Attend(a Attend) {
	if a.HeadDim > C.MAX_HEAD_DIM {
		panic(fmt.Sprintf("simd: a head of %d is larger than %d", a.HeadDim, C.MAX_HEAD_DIM))
	}
	heads := a.Heads + 2*a.KVHeads
	if a.Borrows {
		heads = a.Heads
	}
	head := PageBytes(a.HeadDim, a.Cache.DType)
	headStride, pageStride := head, a.Cache.Stride
	if pageStride == 0 {
		headStride, pageStride = a.Cache.Pages*head, head
	}
	args := C.attend_op{
		out: p.rows(a.Out, a.Heads*a.HeadDim), qkv: p.rows(a.QKV, heads*a.HeadDim), borrows: C.bool(a.Borrows),
		q_norm: a.QNorm.c(a.HeadDim), k_norm: a.KNorm.c(a.HeadDim), norm_values: C.bool(a.NormValues), sinks: optional(a.Sinks, a.Heads),
		heads: C.int(a.Heads), kv_heads: C.int(a.KVHeads), dim: C.int(a.HeadDim), window: C.int(min(a.Window, 1<<30)), scale: C.float(a.Scale),
		cache:      atLeast[C.char](a.Cache.Data, (a.KVHeads-1)*headStride+(a.Cache.Pages-1)*pageStride+head),
		cache_type: dtype(a.Cache.DType), head_stride: C.int64_t(headStride), page_stride: C.int64_t(pageStride),
		tables: address[C.int32_t](a.Cache.Tables), table_len: C.int64_t(a.Cache.TableLen),
		key_scales: optional(p.hold(a.Cache.KeyScales), a.KVHeads), value_scales: optional(p.hold(a.Cache.ValueScales), a.KVHeads),
		partials: address[C.float](a.Partials),
	}
	if a.Angles.Data != nil {
		args.angles = p.rows(a.Angles, a.HeadDim)
	}
	p.kvHeads = min(p.kvHeads, a.KVHeads)
	p.partialBlocks = min(p.partialBlocks, len(a.Partials)/(a.Heads*(ceilDiv(a.HeadDim, 16)+1)*16))
	for _, kind := range []C.op_kind{C.APPEND, C.ATTEND, C.MERGE} {
		record(p, kind, false, args)
	}
}

// Sample answers each query from its row of logits, which it does not change.
func (p *Program) Sample(logits Rows) {
	if p.pool.scratchEach < ScratchBytes(logits.Width) {
		panic(fmt.Sprintf("simd: the pool's scratch is too small for a vocabulary of %d", logits.Width))
	}
	record(p, C.SAMPLE, true, C.sample_op{logits: p.rows(logits, logits.Width), vocab: C.int(logits.Width)})
}
