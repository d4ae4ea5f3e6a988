package cuda

import (
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

// Row is one token of a step. A negative Token stands for the slot's last draw.
type Row struct {
	Token, Pos, Slot int32
}

// NoSlot is the slot of a row or a query that only pads a step.
const NoSlot = -1

// Patch sets one 32-bit word.
type Patch struct {
	Index, Value uint32
}

// columnsPerBlock is what a block of an elementwise kernel covers.
const columnsPerBlock = 256 * 8

// Patch applies count patches, no two with one index, to words.
func (q *Queue) Patch(words, patches Ptr, count int) {
	type args struct {
		words, patches Ptr
		count          int32
	}
	launch(q, kernelName{module: "rowwise", name: "patch"}, choose.CeilDiv(count, 256), 1, args{words, patches, int32(count)})
}

// Embed widens a row of Table into the fp32 Out for each of Rows.
type Embed struct {
	Out, Table, Rows, LastTokens Ptr
	// Began, unless zero, takes the time as [Queue.Stamp] gives it.
	Began Ptr
	Width int32
	// The table has that many Tokens, from First on. The others get zeros.
	First, Tokens int32
}

// Embed must be a step's first kernel, after any patches.
func (q *Queue) Embed(rows int, e Embed) {
	launch(q, q.rowwise("embed"), rows, 1, e)
}

// Copy is for a few kilobytes, of which either end may be [Pinned] memory. It rounds them up to a multiple of 8.
func (q *Queue) Copy(to, from Ptr, bytes int) {
	type args struct {
		to, from Ptr
		count    int32
	}
	count := choose.CeilDiv(bytes, 8)
	launch(q, kernelName{module: "rowwise", name: "copy"}, choose.CeilDiv(count, 256), 1, args{to, from, int32(count)})
}

// Stamp writes the card's clock, in 64 bits of nanoseconds, once all earlier kernels have ended.
func (q *Queue) Stamp(at Ptr) { launch(q, kernelName{module: "rowwise", name: "stamp"}, 1, 1, at) }

// Lookup is Embed for a packed table, of integer or 4-bit codes. It ignores e.Table.
func (q *Queue) Lookup(rows int, e Embed, table Weights) {
	type args struct {
		w                     weightArgs
		out, rows, lastTokens Ptr
		first                 int32
	}
	if e.Began != 0 {
		q.Stamp(e.Began)
	}
	name := kernelName{module: "lookup", name: "lookup", source: string(table.Format.Layout.Code), dtype: q.dtype}
	launch(q, name, rows, choose.CeilDiv(int(e.Width), 4*pack.RecordCols), args{table.args(int(e.Width)), e.Out, e.Rows, e.LastTokens, e.First})
}

// KeepRows moves the rows that kept lists, in ascending order, to the top of values. Zeros may pad
// the list. A row is a multiple of 16 bytes.
func (q *Queue) KeepRows(values Ptr, rowBytes int, kept Ptr, count int) {
	type args struct {
		values, kept Ptr
		count, width int32
	}
	width := rowBytes / 16
	launch(q, kernelName{module: "rowwise", name: "keep_rows"}, choose.CeilDiv(width, 64), 1, args{values, kept, int32(count), int32(width)})
}

func (q *Queue) rowwise(name string) kernelName {
	return kernelName{module: "rowwise", name: name, dtype: q.dtype}
}

func (q *Queue) swiGLU(out, gateUp Ptr, rows, width int, gate Gate) {
	type args struct {
		out, gateUp Ptr
		width       int32
		gate        Gate
	}
	launch(q, q.rowwise("swiglu"), rows, choose.CeilDiv(width, columnsPerBlock), args{out, gateUp, int32(width), gate.orSiLU()})
}

func (q *Queue) addBias(out outputArgs, rows, n int) {
	type args struct {
		out, bias              Ptr
		width, stride, isFloat int32
	}
	launch(q, q.rowwise("add_bias"), rows, choose.CeilDiv(n, columnsPerBlock), args{out.y, out.bias, int32(n), out.stride, flag(out.kind != ToHalf)})
}

// rescale finishes p from the sums in the wide scratch.
func (q *Queue) rescale(p product, sums quant.DType) {
	type args struct {
		w                           weightArgs
		out                         outputArgs
		sums, scales, columnScales  Ptr
		rows, rowsPerBlock, integer int32
	}
	columnBlocks := choose.CeilDiv(p.N>>flag(p.Gated), 128*8)
	each := min(32, choose.CeilDiv(p.Rows*columnBlocks, 6*q.card.SMs))
	launch(q, q.rowwise("rescale"), columnBlocks, choose.CeilDiv(p.Rows, each), args{
		p.w, p.out, q.scratch.Wide.At, q.scratch.InputScales, p.scales, int32(p.Rows), int32(each), flag(sums == Int32),
	})
}

func flag(set bool) int32 {
	if set {
		return 1
	}
	return 0
}
