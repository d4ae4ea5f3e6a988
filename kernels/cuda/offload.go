package cuda

import (
	"sync/atomic"
	"unsafe"

	"github.com/llmd/llmd/kernels/choose"
)

// Mailbox is where a card and its host take turns. It lies in memory from [Device.AllocHost].
type Mailbox struct {
	// Errand is set by the card, and cleared by the host when the results are there.
	Errand atomic.Int32
	// Rows counts the rows that are tokens.
	Rows atomic.Int32
	// Closed, once it is not 0, keeps the card from waiting.
	Closed atomic.Int32
}

// Pinned returns the address at which kernels see memory from [Device.AllocHost].
func Pinned[T any](at *T) Ptr { return Ptr(uintptr(unsafe.Pointer(at))) }

// Crossing is a step's rows on their way between the card and pinned memory, where they are fp32.
type Crossing struct {
	Card, Host Ptr
	// Steps holds a [Row] for each.
	Steps       Ptr
	Rows, Width int
}

const crossingThreads = 256

// ToHost sends the 16-bit rows that are tokens, and their number.
func (q *Queue) ToHost(c Crossing, mailbox *Mailbox) {
	type args struct {
		out, in, rows, mailbox Ptr
		width, count           int32
	}
	launch(q, kernelName{module: "offload", name: "to_host", dtype: q.dtype}, c.Rows, choose.CeilDiv(c.Width, 4*crossingThreads),
		args{c.Host, c.Card, c.Steps, Pinned(mailbox), int32(c.Width), int32(c.Rows)})
}

// AwaitHost posts an errand, which is not 0, and holds back all later work until the host has cleared it.
func (q *Queue) AwaitHost(mailbox *Mailbox, errand int) {
	type args struct {
		mailbox Ptr
		errand  int64
	}
	launch(q, kernelName{module: "offload", name: "await_host"}, 1, 1, args{Pinned(mailbox), int64(errand)})
}

// FromHost fetches rows. The output is ToHalf, ToFloat or AddToFloat.
func (q *Queue) FromHost(c Crossing, output Output) {
	type args struct {
		out, in, rows Ptr
		width         int32
		narrows, adds int16
	}
	a := args{out: c.Card, in: c.Host, rows: c.Steps, width: int32(c.Width)}
	switch output {
	case ToHalf:
		a.narrows = 1
	case AddToFloat:
		a.adds = 1
	}
	launch(q, kernelName{module: "offload", name: "from_host", dtype: q.dtype}, c.Rows, choose.CeilDiv(c.Width, crossingThreads), a)
}
