package cuda

import (
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/pack"
)

// wgmmArgs, unmergedArgs and arrangedArgs are the kernels' WgmmArgs, Unmerged and Arranged.
type wgmmArgs struct {
	w        weightArgs
	x        Ptr
	out      outputArgs
	division divisionArgs
	choose.Ring
}

type unmergedArgs struct {
	out      outputArgs
	division divisionArgs
	n        int32
}

type arrangedArgs struct {
	at      Ptr
	rows, k int32
}

// heldProduct is a wgmm whose inputs are ready. One that feeds another waits
// for it, since the kernels that end the first depend on the second.
type heldProduct struct {
	format *pack.Format
	args   wgmmArgs
}

// hasWgmm reports whether p has that kernel, and room for its inputs.
func (q *Queue) hasWgmm(p product) bool {
	return choose.HasWgmm(q.card, p.Format) && choose.ArrangedBytes(p.Rows, p.K) <= q.scratch.Wide.Bytes
}

func (q *Queue) wgmm(p product, r routing) {
	division, ring := choose.WgmmFor(q.card, p.Shape)
	x := q.arrange(p, r)
	q.held = heldProduct{p.Format, wgmmArgs{p.w, x, p.out, q.divide(p, r, division, 8), ring}}
	if !p.feeds {
		q.finishHeld()
	}
}

// arrange returns the inputs of p as wgmm reads them.
func (q *Queue) arrange(p product, r routing) Ptr {
	out, plain := arrangedArgs{q.scratch.Wide.At, int32(p.Rows), int32(p.K)}, p.in == inputArgs{x: p.in.x}
	from := &q.held.args
	fed := q.held.format != nil && from.out.y == p.in.x && int(from.division.Rows) == p.Rows && r.sources == 0
	switch {
	case fed && plain && from.out.kind == ToSwiGLU && int(from.w.n) == 2*p.K && p.K%pack.RecordCols == 0:
		from.division.arranges = 1
		q.finishHeld()
		return p.in.x
	case plain:
		type args struct {
			out                arrangedArgs
			x, gather, offsets Ptr
			experts            int32
		}
		launch(q, kernelName{module: "units", name: "arrange"}, choose.CeilDiv(p.Rows, 8), choose.CeilDiv(p.K, 256),
			args{out, p.in.x, r.sources, r.offsets, int32(p.Experts)})
	default:
		a := struct {
			out  arrangedArgs
			in   inputArgs
			from unmergedArgs
		}{out: out, in: p.in}
		if fed {
			a.from = q.launchHeld()
		}
		launch(q, kernelName{module: "units", name: "relay", dtype: q.dtype}, p.Rows, 1, a)
	}
	return out.at
}

// launchHeld launches the product that is held, if there is one, and returns what is left to merge.
func (q *Queue) launchHeld() unmergedArgs {
	format, a := q.held.format, q.held.args
	if format == nil {
		return unmergedArgs{}
	}
	q.held.format = nil
	launch(q, kernelName{module: "products_hopper", name: "wgmm", source: format.Name, dtype: q.dtype}, int(a.Blocks), 1, a)
	if a.division.Splits == 1 {
		return unmergedArgs{}
	}
	return unmergedArgs{a.out, a.division, a.w.n}
}

func (q *Queue) finishHeld() {
	if a := q.launchHeld(); a.n != 0 {
		blocks := choose.CeilDiv(int(a.division.ColumnBlocks)*choose.WgmmColumns, 128*8)
		launch(q, kernelName{module: "units", name: "merge", dtype: q.dtype}, int(a.division.Rows), blocks, a)
	}
}
