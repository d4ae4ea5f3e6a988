package cuda

import "github.com/llmd/llmd/kernels/choose"

// Attention attends the queries in QKV to Cache.
type Attention struct {
	Cache    Cache
	Heads    choose.Heads
	Scale    float32
	Out, QKV Ptr
	// Shares has choose.PrefillShareBytes. Arrivals has the size that Heads gives, and is zeros between launches.
	Shares, Arrivals Ptr
	// Sinks holds op.Attention.Sinks in fp32, or is zero.
	Sinks Ptr
	// QueriesOnly is true of a layer that reads another's cache. Its QKV has no keys or values.
	QueriesOnly bool
}

// stride returns the width of QKV.
func (a *Attention) stride() int {
	if a.QueriesOnly {
		return a.Heads.Query * a.Heads.Dim
	}
	return (a.Heads.Query + 2*a.Heads.KV) * a.Heads.Dim
}

// WorkList is an array of choose.Work on the device.
type WorkList struct {
	At  Ptr
	Len int
}
