package cuda

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/backend/cpu"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/kernels/cuda"
)

// offload runs the experts that stay in RAM. At each such layer a kernel posts an errand and waits,
// and a goroutine that watches the mailbox runs it. That goroutine sleeps while no step is in flight.
// A nil offload does nothing.
type offload struct {
	*plan.Offload
	experts *cpu.Offload
	shared  []byte
	mailbox *cuda.Mailbox
	// layers counts the stages so far. An errand is a layer's number from 1, negated in an exact step.
	layers int

	steps   atomic.Int32
	wake    chan struct{}
	serving sync.WaitGroup
	failure atomic.Pointer[error]
}

// openOffload returns the progress that the card's own weights report to.
func (g *gpu) openOffload(image []*os.File, progress backend.Progress) (_ backend.Progress, err error) {
	o := &offload{Offload: plan.PlaceOffload(g.program, g.plan), wake: make(chan struct{}, 1)}
	if o.Offload == nil {
		return progress, nil
	}
	if len(image) == 1 {
		return nil, errors.New("the weight image lacks the experts that are in RAM")
	}
	if o.shared, err = g.device.AllocHost(int(o.SharedBytes)); err != nil {
		return nil, err
	}
	clear(o.shared)
	// One bar covers both: first the experts, then the rest.
	inRAM := g.plan.RAM.WeightBytes
	o.experts, err = cpu.OpenOffload(o.Offload, g.plan, o.shared, image[min(1, len(image)):], func(stage backend.Stage, done, _ int64) {
		progress(stage, done, inRAM+g.plan.WeightBytes)
	})
	if err != nil {
		return nil, fmt.Errorf("load the experts into RAM: %w", err)
	}
	g.offload, o.mailbox = o, &cuda.View[cuda.Mailbox](o.shared)[0]
	g.info.Notes = append(g.info.Notes, o.experts.Info().Notes...)
	o.serving.Go(o.serve)
	return func(stage backend.Stage, done, total int64) {
		progress(stage, inRAM+done+g.plan.WeightBytes-total, inRAM+g.plan.WeightBytes)
	}, nil
}

func (o *offload) serve() {
	for range o.wake {
		for o.steps.Load() > 0 && o.mailbox.Closed.Load() == 0 {
			errand := int(o.mailbox.Errand.Load())
			if errand == 0 {
				_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // a raw call would keep the collector waiting
				continue
			}
			if err := o.experts.Run(max(errand, -errand)-1, int(o.mailbox.Rows.Load()), errand < 0); err != nil {
				o.failure.CompareAndSwap(nil, new(err))
			}
			o.mailbox.Errand.Store(0)
		}
	}
}

// begin comes before a step's launch, and end after its last kernel.
func (o *offload) begin() {
	if o != nil && o.steps.Add(1) == 1 {
		select {
		case o.wake <- struct{}{}:
		default:
		}
	}
}

func (o *offload) end() error {
	if o == nil {
		return nil
	}
	if o.steps.Add(-1); o.failure.Load() != nil {
		return fmt.Errorf("the experts in RAM failed: %w", *o.failure.Load())
	}
	return nil
}

// close comes before the device's, which frees the mailbox.
func (o *offload) close() error {
	if o == nil {
		return nil
	}
	o.mailbox.Closed.Store(1)
	close(o.wake)
	o.serving.Wait()
	return o.experts.Close()
}

func (o *offload) image() ([]*os.File, error) {
	if o == nil {
		return nil, nil
	}
	return o.experts.Image()
}

func (o *offload) describe() string {
	if o == nil {
		return ""
	}
	return "; experts in RAM: " + o.experts.Info().Kernels
}

// expertsInRAM is [gpu.experts] for those that run on the CPU.
func (g *gpu) expertsInRAM(norm *op.RMSNorm, e op.Experts) int {
	if norm != nil {
		g.norm(*norm, norm.In)
	}
	o := g.offload
	o.layers++
	errands := map[bool]int{false: o.layers, true: -o.layers}
	return g.addExperts(fmt.Sprint("experts in RAM ", e.In.Width), e, func(rows int, y cuda.Ptr, output cuda.Output) {
		crossing := func(card cuda.Ptr, host plan.Region) cuda.Crossing {
			return cuda.Crossing{Card: card, Host: cuda.Pinned(&o.shared[host.Offset]), Steps: g.frame.rowsAt, Rows: rows, Width: e.In.Width}
		}
		if g.queue.ToHost(crossing(g.value(e.In), o.In), o.mailbox); e.RouterIn != e.In {
			g.queue.ToHost(crossing(g.value(e.RouterIn), o.RouterIn), o.mailbox)
		}
		g.queue.AwaitHost(o.mailbox, errands[g.exact])
		g.queue.FromHost(crossing(y, o.Out), output)
	})
}
