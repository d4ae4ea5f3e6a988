// Package cuda runs a model on a GPU. A step crosses to the card in one copy
// and comes back in one; decode replays a graph; and the host never waits
// between launching one step and preparing the next.
package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
)

// The kernels are built for the engine's limits; a difference does not compile.
var _ = [...]struct{}{{}}[(step.PageSize^choose.PageSize)|(step.MaxTop^cuda.MaxTop)|(step.MaxBiases^cuda.MaxBiases)|(step.MaxCount^cuda.MaxCount)]

// gpu implements backend.Backend.
type gpu struct {
	device  cuda.Device
	card    choose.Card
	queue   *cuda.Queue
	program *op.Program
	plan    *plan.Plan
	info    backend.Info
	memory
	recurrence recurrence
	offload    *offload
	// peers and network are nil where there is one rank.
	peers   *peers
	network cuda.Network
	teams   teams

	stages []stage
	// inTail is set from [gpu.beginTail] on, and so stays set where the stages have a tail.
	inTail bool
	// exact is set while RunExact runs the stages.
	exact bool
	// err is the first failure of an upload or an exchange that a stage needs.
	err error
	// graphs holds the decode step for each padded row count.
	graphs map[int]cuda.Graph
	slots  []step.Sampling
	// sampler is the last stage's launch, and steers the host's side of plan.CUDABuffers.Steers.
	sampler cuda.Sample
	steers  []byte

	// flights lets the host prepare one step while each stage runs another.
	flights             []flight
	launched, collected int
	// lastEnd is the card's clock at the end of the step last collected.
	lastEnd time.Duration
	// frame and the slices below it are reused by every step.
	frame   frame
	spans   []choose.Span
	work    []choose.Work
	counted []uint32
}

// flight is the host's side of one step.
type flight struct {
	// output holds the times at which the step began and ended, and then results.
	input, output []byte
	results       []cuda.Result
	done          cuda.Event
}

// On returns the back end's opener for the devices that open gives.
func On(open func() (cuda.Device, error)) backend.Open {
	return func(program *op.Program, p *plan.Plan, peers backend.Peers, image []*os.File, progress backend.Progress) (backend.Backend, error) {
		device, err := open()
		if err != nil {
			return nil, err
		}
		g := newGPU(device, program, p)
		if peers != nil {
			g.peers = watch(peers)
		}
		if err := g.load(image, progress); err != nil {
			if g.peers != nil {
				g.peers.fail(fmt.Errorf("rank %d failed: %w", p.Rank, err))
			}
			_ = g.Close() // it would only repeat the cause
			return nil, err
		}
		return g, nil
	}
}

func newGPU(device cuda.Device, program *op.Program, p *plan.Plan) *gpu {
	return &gpu{
		device: device, card: device.Card(), program: program, plan: p, teams: alone,
		graphs: map[int]cuda.Graph{}, slots: make([]step.Sampling, p.MaxSeqs),
	}
}

func (g *gpu) Depth() int         { return len(g.flights) }
func (g *gpu) Info() backend.Info { return g.info }

func (g *gpu) Close() error {
	if g.peers != nil {
		if g.launched > g.collected {
			g.peers.fail(fmt.Errorf("rank %d stopped during a step", g.plan.Rank))
		}
		g.peers.close()
	}
	return errors.Join(g.offload.close(), g.device.Close())
}

// samples is false on the stages of a pipeline before the last.
func (g *gpu) samples() bool { return g.plan.Split.Samples(g.plan.Rank) }

func (g *gpu) Image() ([]*os.File, error) {
	file, err := g.device.ExportWeights()
	if err != nil {
		return nil, err
	}
	inRAM, err := g.offload.image()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return append([]*os.File{file}, inRAM...), nil
}

func (g *gpu) Launch(s *step.Step) error {
	g.injectFault()
	rows, queries := g.pad(len(s.Tokens)), g.pad(len(s.Queries))
	if graph := g.graphs[rows]; graph != nil && len(s.Spans) == len(s.Tokens) && (len(s.Queries) > 0 || !g.samples()) {
		return g.launch(s, rows, rows, graph.Launch)
	}
	return g.launch(s, rows, queries, g.forward)
}

// launch sends s, padded to that many rows and queries, and has run work on it.
func (g *gpu) launch(s *step.Step, rows, queries int, run func() error) error {
	f := &g.flights[g.launched%len(g.flights)]
	g.launched++
	g.offload.begin()
	if err := g.peers.err(); err != nil {
		return err
	}
	if err := g.send(s, rows, queries, f.input); err != nil {
		return err
	}
	if err := run(); err != nil || len(s.Steers) > 0 {
		return cmp.Or(g.peers.err(), err)
	}
	return g.fetch(s, f)
}

// fetch has a step's results follow it back to the host.
func (g *gpu) fetch(s *step.Step, f *flight) error {
	bytes := plan.CUDATimesBytes
	if g.samples() {
		bytes += len(cuda.Bytes(f.results[:len(s.Queries)]))
	}
	g.queue.Copy(cuda.Pinned(&f.output[0]), g.buffer(g.buffers.Results), bytes)
	return cmp.Or(g.queue.Err(), f.done.Record())
}

func (g *gpu) forward() error { return g.run(g.stages) }

func (g *gpu) run(stages []stage) error {
	for _, s := range stages {
		if queriesOnly := s.sampled || s.tail && g.frame.dropsRows; !queriesOnly {
			s.run(g.frame.rows)
		} else if g.frame.queries > 0 {
			s.run(g.frame.queries)
		}
	}
	return cmp.Or(g.err, g.queue.Err())
}

func (g *gpu) Collect(s *step.Step) error {
	f := &g.flights[g.collected%len(g.flights)]
	g.collected++
	if err := f.done.Wait(); err != nil {
		return fmt.Errorf("the GPU failed during a step: %w", err)
	}
	if err := cmp.Or(g.offload.end(), g.peers.err()); err != nil {
		return err // the step may have ended only because its exchanges were aborted
	}
	if times := cuda.View[time.Duration](f.output); times[0] != 0 { // only a first stage notes its beginning
		s.Busy, s.Idle, g.lastEnd = times[1]-times[0], times[0]-g.lastEnd, times[1]
	}
	for i, q := range s.Queries {
		got, result := &f.results[i], &s.Results[i]
		*result = step.Result{Scored: scored(got.Chosen), NonFinite: got.NonFinite != 0}
		if q.Logprobs && !result.NonFinite {
			for j := range min(q.Top, g.program.Logits().Width) {
				result.Top[j] = scored(got.Top[j])
			}
		}
	}
	return nil
}

func scored(s cuda.Scored) step.Scored { return step.Scored{Token: s.Token, Logprob: s.Value} }

func (g *gpu) Logits(query int, dst []float32) error {
	logits := g.program.Logits()
	row := g.value(logits) + cuda.Ptr(query*plan.CUDAStride(logits)*4)
	return errors.Join(g.device.Download(cuda.Bytes(dst[:logits.Width]), row), g.device.Wait())
}

// pad rounds a row count up to one that the warm-up has run.
func (g *gpu) pad(rows int) int {
	return choose.PadRows(rows, g.plan.MaxSeqs, g.plan.MaxQueries, g.plan.MaxStepTokens)
}
