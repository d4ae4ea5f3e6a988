package cuda

import "github.com/llmd/llmd/kernels/choose"

// NarrowShare rounds count fp32 values to bf16.
func (q *Queue) NarrowShare(out, in Ptr, count int) { q.eachValue("narrow_share", out, in, count) }

// AddSum adds count bf16 values to fp32 ones.
func (q *Queue) AddSum(out, in Ptr, count int) { q.eachValue("add_sum", out, in, count) }

// WidenSum writes count bf16 values in fp32.
func (q *Queue) WidenSum(out, in Ptr, count int) { q.eachValue("widen_sum", out, in, count) }

func (q *Queue) eachValue(name string, out, in Ptr, count int) {
	type args struct {
		out, in Ptr
		count   int64
	}
	launch(q, kernelName{module: "exchange", name: name}, choose.CeilDiv(count, columnsPerBlock), 1, args{out, in, int64(count)})
}

// Join puts the pieces that [Team.Gather] has left side by side, in rows that are Stride apart.
type Join struct {
	Out, Pieces Ptr
	// Starts holds the first column of each member's piece as an int32, and then the whole width.
	Starts Ptr
	// Widest is the largest distance between a piece's rows, which is its width padded to a multiple of 8.
	Members, Widest, Stride int
	// Output is ToHalf, ToFloat or AddToFloat. The pieces have the type of Out.
	Output Output
}

// PieceBytes returns the room of each member.
func (j Join) PieceBytes(rows int) int {
	if j.Output == ToHalf {
		return 2 * rows * j.Widest
	}
	return 4 * rows * j.Widest
}

// Join launches j.
func (q *Queue) Join(rows int, j Join) {
	type args struct {
		out, pieces, starts Ptr
		pieceLen            int64
		stride, runs        int32
	}
	name := [...]string{ToHalf: "join_halves", ToFloat: "join_floats", AddToFloat: "join_adding"}[j.Output]
	runs := choose.CeilDiv(j.Widest, columnsPerBlock)
	launch(q, kernelName{module: "exchange", name: name}, rows, j.Members*runs, args{
		j.Out, j.Pieces, j.Starts, int64(rows * j.Widest), int32(j.Stride), int32(runs),
	})
}
