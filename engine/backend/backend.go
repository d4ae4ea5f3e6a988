// Package backend says what the step loop needs from a device.
package backend

import (
	"net"
	"os"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/quant"
)

// Backend runs one loaded model. The goroutine that opened it makes every call.
// After an error it can only be closed.
type Backend interface {
	// Depth is the number of steps that may be launched and not yet collected.
	Depth() int
	// Launch starts a step, and need not wait for it.
	Launch(s *step.Step) error
	// Steer finishes the launch of a step that has Steers, now filled in, and keeps
	// none of their slices. The step is the only one in flight: none is launched
	// between its Launch and its Steer.
	Steer(s *step.Step) error
	// Collect waits for s, the oldest step in flight, and fills in its results.
	Collect(s *step.Step) error
	// Logits copies the logits of one query of the step just collected, for
	// comparing with a judge. No other step may be in flight, and the query's
	// slot may have no bias, penalty or Steer.
	Logits(query int, dst []float32) error
	// Image returns new descriptors that keep the weights in memory after this
	// process has ended. It returns none where the back end has no such memory.
	Image() ([]*os.File, error)
	// Info describes what the load chose.
	Info() Info
	// Close frees the device's memory.
	Close() error
}

// Info is what a user may want to know of a loaded back end.
type Info struct {
	// Kernels names the code that runs, such as "avx2, 8 threads".
	Kernels string
	// RoundsInputs lists the types of quant.Inputs.Round that this device honours.
	RoundsInputs []quant.DType
	// Notes are whole sentences on anything that is slower or other than expected.
	Notes []string
}

// Progress reports how much of a stage of loading is done. It may be called
// from several goroutines at once.
type Progress func(stage Stage, done, total int64)

// Stage is a part of loading.
type Stage string

// The stages, in order.
const (
	ReadingWeights Stage = "reading weights" // counted in bytes
	WarmingUp      Stage = "warming up"      // counted in passes
)

// Peers holds a connection to each other rank of a group, by rank, and nil at the rank's
// own place. It is nil where there is one rank. The connections carry nothing but the
// back ends' traffic and stay the caller's, who closes them to end a wait for a lost rank.
type Peers []net.Conn

// Open reads a program's weights, allocates what the plan says, and warms up. Given
// the Image of an earlier back end with the same weights, it maps that read-only
// instead, reads no weight, and skips warm-up that only checks. The files stay the caller's.
//
// The ranks of a group are opened at the same time, each with its own program and plan, and
// are given the same steps in the same order. Any call may wait for the other ranks' same
// call. Stages before the last get no Steers and have no use for Admits and Queries, and a
// group of several stages gets no [step.Pending].
type Open func(program *op.Program, p *plan.Plan, peers Peers, image []*os.File, progress Progress) (Backend, error)

// Lossless is a back end that can leave out the losses that llmd adds.
type Lossless interface {
	// RunExact runs and collects a step as if nothing were quantised at load and
	// the cache had the plan's DType; Logits then reads its results. It streams
	// each op.Matrix.Exact through scratch memory, and the layers of a table share their
	// keys' place. So the step is one span from position 0, on the lowest pages, which
	// take at most half of the pool, with nothing in flight. It spoils what the cache held.
	RunExact(s *step.Step) error
}
