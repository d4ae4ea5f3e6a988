// Package cpu runs a model on the host's cores, with the kernels of package simd.
//
// Dense matrices and the cache are in the plan's types, packed matrices stay packed,
// and activations are float32. A token's logits have the same bits whatever else is
// in its step, however its prompt was chunked, and on any number of threads.
package cpu

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/collective"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/simd"
	"github.com/llmd/llmd/quant"
)

type device struct {
	plan  *plan.Plan
	ops   []op.Op
	model *op.Program
	info  backend.Info
	// closers free what Open has made so far, in the order of its making.
	closers []func() error

	mesh    *collective.Mesh
	weights *weights
	layout  plan.CPUArena
	arena   []byte
	cache   []byte
	states  states
	pool    *simd.Pool
	program *simd.Program
	logits  simd.Rows
	slots   []slot

	batch    simd.Batch
	inFlight *step.Step
	held     bool // inFlight waits for Steer
	results  []simd.Result
}

// Open is a [backend.Open].
func Open(program *op.Program, p *plan.Plan, peers backend.Peers, image []*os.File, progress backend.Progress) (backend.Backend, error) {
	if progress == nil {
		progress = func(backend.Stage, int64, int64) {}
	}
	if ranks := p.Split.Size(); ranks > 1 && len(peers) != ranks {
		return nil, fmt.Errorf("the plan has %d ranks, but there are connections for %d", ranks, len(peers))
	}
	d := &device{plan: p, ops: program.Ops, model: program, mesh: collective.New(peers, p.Rank, p.Split.Width())}
	if err := d.open(program, image, progress); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// start gets the weights, the arena and the threads.
func (d *device) start(program *op.Program, image []*os.File, progress backend.Progress) error {
	isa, err := simd.ChooseISA()
	if err != nil {
		return err
	}
	d.info = describe(isa, d.plan.Device.Threads, d.ops)
	if d.weights, err = openWeights(program, d.plan, image, progress); err != nil {
		return err
	}
	d.closers = append(d.closers, d.weights.close)

	arena, err := d.allocate(d.layout.Bytes)
	if err != nil {
		return err
	}
	// No request should pay for these pages, or find that the host lacks them.
	// The cache, which is far larger, becomes resident as it fills.
	arena.Touch()
	d.arena = arena.Bytes

	if d.pool, err = simd.NewPool(isa, d.plan.Device.Threads, region[byte](d, d.layout.Scratch)); err != nil {
		return err
	}
	d.closers = append(d.closers, func() error {
		d.pool.Close()
		return nil
	})
	return nil
}

func (d *device) open(program *op.Program, image []*os.File, progress backend.Progress) (err error) {
	if d.layout, err = plan.PlaceCPUArena(program, d.plan); err != nil {
		return err
	}
	if err := d.start(program, image, progress); err != nil {
		return err
	}
	if bytes := d.plan.PoolBytes(program); bytes > 0 {
		cache, err := d.allocate(bytes)
		if err != nil {
			return err
		}
		d.cache = cache.Bytes
	}
	if err := d.allocateStates(program.Recurrent); err != nil {
		return err
	}

	d.program = simd.NewProgram(d.pool, d.plan.MaxStepTokens, d.plan.MaxQueries)
	d.closers = append(d.closers, func() error {
		d.program.Close()
		return nil
	})
	if err := (&lowering{device: d, program: d.program}).lower(); err != nil {
		return err
	}
	d.makeSlots()
	d.batch = simd.Batch{
		Tokens:  make([]int32, 0, d.plan.MaxStepTokens),
		Spans:   make([]simd.Span, 0, d.plan.MaxSeqs),
		Queries: make([]simd.Query, 0, d.plan.MaxQueries),
	}
	return d.warmUp(progress)
}

func describe(isa simd.ISA, threads int, ops []op.Op) backend.Info {
	info := backend.Info{Kernels: fmt.Sprintf("%s, %d threads", isa, threads)}
	if threads == 1 {
		info.Kernels = fmt.Sprintf("%s, 1 thread", isa)
	}
	if fastest := simd.ISAs()[0]; isa != fastest {
		info.Notes = append(info.Notes, fmt.Sprintf("LLMD_CPU_ISA chose the %s kernels, though this CPU also runs %s.", isa, fastest))
	}
	if slices.ContainsFunc(ops, asksForRounding) {
		info.Notes = append(info.Notes, "The CPU does not round activations to 8 bits: these weights run with finer ones.")
	}
	return info
}

func asksForRounding(o op.Op) bool {
	linear, ok := o.(op.Linear)
	return ok && slices.ContainsFunc(linear.Weight.Parts, func(m quant.Matrix) bool { return m.Layout().Inputs.Round != "" })
}

func (d *device) allocate(bytes int64) (*simd.Memory, error) {
	m, err := simd.Map(bytes)
	if err == nil {
		d.closers = append(d.closers, m.Close)
	}
	return m, err
}

func region[T any](d *device, r plan.Region) []T {
	return simd.View[T](d.arena[r.Offset:][:r.Bytes])
}

// warmUp runs one token through every op, on page 0, which the fresh tables name.
func (d *device) warmUp(progress backend.Progress) error {
	progress(backend.WarmingUp, 0, 1)
	b := &d.batch
	b.Tokens, b.Spans, b.Queries = append(b.Tokens, 0), append(b.Spans, simd.Span{Len: 1}), append(b.Queries, simd.Query{})
	d.receive()
	d.program.Run(b)
	progress(backend.WarmingUp, 1, 1)
	return d.mesh.Err()
}

// Depth is 1: the cores that would plan ahead are the ones that compute.
func (d *device) Depth() int { return 1 }

func (d *device) Info() backend.Info { return d.info }

func (d *device) begin(s *step.Step) error {
	if d.inFlight != nil {
		return errors.New("a step was launched before the last was collected")
	}
	if err := d.prepare(s); err != nil {
		return fmt.Errorf("invalid step: %w", err)
	}
	d.receive()
	return d.mesh.Err()
}

func (d *device) Launch(s *step.Step) error {
	if err := d.begin(s); err != nil {
		return err
	}
	if d.inFlight, d.held = s, len(s.Steers) > 0; !d.held {
		d.results = d.program.Run(&d.batch)
	}
	return d.mesh.Err()
}

// Steer runs the whole step, since the cores that make the masks are the ones that compute.
func (d *device) Steer(s *step.Step) error {
	if s != d.inFlight || !d.held {
		return errors.New("the step to steer is not waiting for that")
	}
	for _, steer := range s.Steers {
		if err := d.steer(s, steer); err != nil {
			return fmt.Errorf("invalid step: %w", err)
		}
	}
	d.held, d.results = false, d.program.Run(&d.batch)
	return d.mesh.Err()
}

func (d *device) Collect(s *step.Step) error {
	if s != d.inFlight || d.held {
		return errors.New("the step to collect is not in flight, or has not been steered")
	}
	d.inFlight, s.Results = nil, s.Results[:0]
	for i, q := range s.Queries[:len(d.results)] {
		r := &d.results[i]
		result := step.Result{Scored: scored(r.Chosen), NonFinite: r.NonFinite}
		for rank := range q.Top {
			result.Top[rank] = scored(r.Top[rank])
		}
		s.Results = append(s.Results, result)
		if q.Target == step.Draw {
			d.slots[q.Slot].emit(result.Token)
		}
	}
	return nil
}

func scored(s simd.Scored) step.Scored { return step.Scored{Token: s.Token, Logprob: s.Value} }

func (d *device) Logits(query int, dst []float32) error {
	if query < 0 || query >= len(d.results) {
		return fmt.Errorf("the last step had no query %d", query)
	}
	copy(dst, d.logits.Data[query*d.logits.Width:][:d.logits.Width])
	return nil
}

func (d *device) Close() (err error) {
	for i := len(d.closers) - 1; i >= 0; i-- {
		err = errors.Join(err, d.closers[i]())
	}
	*d = device{}
	return err
}

func (d *device) Image() ([]*os.File, error) {
	file, err := duplicate(d.weights.file)
	if err != nil {
		return nil, err
	}
	return []*os.File{file}, nil
}
