package cuda

// Bank is the weights of Count experts, each W.N rows by K columns, which follow each other with
// no gap. W.N is a multiple of 8, and of 32 under a gate; its format leaves inputs as they are.
type Bank struct {
	W        Weights
	Count, K int
	// Bias is [Count][W.N] in fp32, or zero.
	Bias Ptr
	// Gate, unless it is zero, takes each expert as [gate; up], and leaves W.N/2 columns.
	Gate Gate
}

// Grouped multiplies rows that are sorted by expert, each by its own expert. It does not heed W.Order.
type Grouped struct {
	Bank
	// Y and X are 16-bit, with no gap between rows.
	Y, X Ptr
	// Offsets holds Count+1 int32s: expert e has the rows from Offsets[e] up to Offsets[e+1].
	// The first need not be 0, and no other row of Y is written.
	Offsets Ptr
	// Sources, unless it is zero, holds each sorted row's row of X, as an int32.
	Sources Ptr
	// Rows is at least Offsets[Count].
	Rows int
	// Feeds is as in [Linear], where the next call is Grouped.
	Feeds bool
}

// Grouped launches g.
func (q *Queue) Grouped(g Grouped) {
	l := Linear{Y: g.Y, X: g.X, Bias: g.Bias, Rows: g.Rows, K: g.K, YStride: g.W.N, Gate: g.Gate, Feeds: g.Feeds}
	if g.Gate != (Gate{}) {
		l.Output, l.YStride = ToSwiGLU, g.W.N/2
	}
	p := q.part(l, Weights{At: g.W.At, N: g.W.N, Format: g.W.Format}, 0)
	p.Experts = g.Count
	if r := (routing{g.Offsets, g.Sources}); q.hasWgmm(p) {
		q.wgmm(p, r)
	} else {
		q.gemm(p, r)
	}
}
