package ref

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
	"github.com/llmd/llmd/quant"
)

// device rounds dense weights and the cache to the plan's types, inputs as their
// layouts ask, and nothing else. It keeps to the plan's limits and pages but not
// to its bytes, and it fails a step that breaks the contract of [step.Step], so it
// also checks whoever made it.
type device struct {
	program *op.Program
	plan    *plan.Plan
	mesh    *collective.Mesh
	// unit is that of InBFloat16, or 0.
	unit   float32
	rounds []quant.DType
	// exact is set during RunExact.
	exact bool

	matrices map[*op.Matrix][]Part
	vectors  map[*op.Vector][]float32
	cache    map[cacheKey]cached
	states   map[stateKey]storedState
	slots    []*slot
	inFlight []launched
	logits   []float32 // of the step last collected
}

// cacheKey names no table, as all share the pool.
type cacheKey struct{ nthLayer, page, offset int }

type cached struct{ key, value []float32 }

type slot struct {
	sampling       step.Sampling
	prompt, output []int32
	tables         []map[int]int32 // by table, then by entry
}

type launched struct {
	step    *step.Step
	logits  []float32
	results []step.Result
	// held is set until a step with Steers has been steered.
	held bool
}

// Open is a [backend.Open]. It rounds inputs wherever a layout asks for that.
func Open(program *op.Program, p *plan.Plan, peers backend.Peers, image []*os.File, progress backend.Progress) (backend.Backend, error) {
	return Rounding(quant.Int8, quant.E4M3)(program, p, peers, image, progress)
}

// Rounding stands in for a device that rounds inputs only to those types.
func Rounding(types ...quant.DType) backend.Open { return opener(0, types) }

// InBFloat16 is like [Rounding], but holds every weight and activation in bfloat16, as
// transformers' own bfloat16 run does. Its distance from the plain run is a yardstick.
// Values are rounded in that unit: each from 1 up to 2 gives other errors of the same size.
func InBFloat16(unit float32, types ...quant.DType) backend.Open { return opener(unit, types) }

func opener(unit float32, types []quant.DType) backend.Open {
	return func(program *op.Program, p *plan.Plan, peers backend.Peers, _ []*os.File, progress backend.Progress) (backend.Backend, error) {
		d := &device{
			program: program, plan: p, unit: unit, rounds: types, matrices: map[*op.Matrix][]Part{}, vectors: map[*op.Vector][]float32{},
			cache: map[cacheKey]cached{}, states: map[stateKey]storedState{},
			slots: make([]*slot, p.MaxSeqs), mesh: collective.New(peers, p.Rank, p.Split.Width()),
		}
		for i, o := range program.Ops {
			if err := d.readWeights(o); err != nil {
				return nil, err
			}
			if progress != nil {
				progress(backend.ReadingWeights, p.WeightBytes*int64(i+1)/int64(len(program.Ops)), p.WeightBytes)
			}
		}
		return d, nil
	}
}

func (d *device) Depth() int { return 2 }
func (d *device) Info() backend.Info {
	return backend.Info{Kernels: "reference", RoundsInputs: d.rounds}
}
func (d *device) Close() error { return nil }

func (d *device) Image() ([]*os.File, error) { return nil, nil }

func (d *device) Launch(s *step.Step) error {
	if len(d.inFlight) == d.Depth() {
		return errors.New("too many steps are in flight")
	}
	if len(d.inFlight) > 0 && d.inFlight[0].held {
		return errors.New("a step was launched before the last was steered")
	}
	if err := d.apply(s); err != nil {
		return err
	}
	rows, err := d.rows(s)
	if err != nil {
		return err
	}
	logits, err := d.forward(rows, s.Queries)
	if err != nil {
		return err
	}
	l := launched{step: s, logits: logits, held: len(s.Steers) > 0}
	if !l.held && d.samples() {
		d.sample(&l)
	}
	d.inFlight = append(d.inFlight, l)
	return nil
}

func (d *device) Steer(s *step.Step) error {
	if len(d.inFlight) != 1 || d.inFlight[0].step != s || !d.inFlight[0].held {
		return errors.New("the step to steer is not waiting for that, alone")
	}
	d.inFlight[0].held = false
	d.sample(&d.inFlight[0])
	return nil
}

func (d *device) sample(l *launched) {
	steers := l.step.Steers
	for i, q := range l.step.Queries {
		var steer *step.Steer
		if len(steers) > 0 && steers[0].Query == i {
			steer, steers = &steers[0], steers[1:]
		}
		slot := d.slots[q.Slot]
		l.results = append(l.results, SampleSteered(row(l.logits, i, d.program.Logits().Width), q, &slot.sampling, steer, slot.prompt, slot.output))
		if q.Target == step.Draw {
			slot.output = append(slot.output, l.results[i].Token)
		}
	}
}

func (d *device) Collect(s *step.Step) error {
	if len(d.inFlight) == 0 || d.inFlight[0].step != s || d.inFlight[0].held {
		return errors.New("the step to collect is not the oldest in flight, or has not been steered")
	}
	s.Results, d.logits = append(s.Results[:0], d.inFlight[0].results...), d.inFlight[0].logits
	d.inFlight = d.inFlight[1:]
	return nil
}

func (d *device) Logits(query int, dst []float32) error {
	copy(dst, row(d.logits, query, d.program.Logits().Width))
	return nil
}

// RunExact implements [backend.Lossless].
func (d *device) RunExact(s *step.Step) error {
	if len(d.inFlight) > 0 || len(s.Spans) != 1 || s.Spans[0].Pos != 0 {
		return errors.New("an exact step is one span from position 0, with nothing in flight")
	}
	used := (len(s.Tokens) + step.PageSize - 1) / step.PageSize
	for _, update := range s.Tables {
		for i, page := range update.Pages {
			if entry := update.First + i; entry < used && (int(page) != update.Table*used+entry || 2*used*len(d.plan.Tables) > d.plan.Pages) {
				return errors.New("an exact step takes the lowest pages, and at most half of the pool")
			}
		}
	}
	d.exact = true
	defer func() { d.exact, d.cache = false, map[cacheKey]cached{} }()
	if err := d.Launch(s); err != nil {
		return err
	}
	return d.Collect(s)
}

// apply carries out a step's admissions and table updates.
func (d *device) apply(s *step.Step) error {
	for _, a := range s.Admits {
		admitted := &slot{sampling: *a.Sampling, prompt: slices.Clone(a.Prompt), output: slices.Clone(a.Output)}
		admitted.sampling.Bias = slices.Clone(a.Sampling.Bias)
		for range d.plan.Tables {
			admitted.tables = append(admitted.tables, map[int]int32{})
		}
		d.slots[a.Slot] = admitted
	}
	for _, update := range s.Tables {
		if d.slots[update.Slot] == nil {
			return fmt.Errorf("slot %d has a page table but no sequence", update.Slot)
		}
		for i, page := range update.Pages {
			d.slots[update.Slot].tables[update.Table][update.First+i] = page
		}
	}
	return nil
}

// token is one row of a step.
type token struct {
	id, pos int
	slot    *slot
	span    step.Span
	// snapshot follows the row, or is nil.
	snapshot *step.Snapshot
}

func (d *device) rows(s *step.Step) ([]token, error) {
	if len(s.Tokens) == 0 || len(s.Tokens) > d.plan.MaxStepTokens || len(s.Queries) > d.plan.MaxQueries {
		return nil, fmt.Errorf("a step of %d tokens and %d queries is outside the plan", len(s.Tokens), len(s.Queries))
	}
	var rows []token
	for _, span := range s.Spans {
		slot := d.slots[span.Slot]
		if slot == nil || span.Row != len(rows) || span.Pos+span.Len > d.plan.MaxModelLen {
			return nil, fmt.Errorf("span %+v has no sequence, leaves a gap or passes the context", span)
		}
		for i, id := range s.Tokens[span.Row:][:span.Len] {
			if id == step.Pending && span.Len == 1 && len(slot.output) > 0 {
				id = slot.output[len(slot.output)-1]
			}
			if id < 0 || d.samples() && int(id) >= d.program.Logits().Width {
				return nil, fmt.Errorf("span %+v holds token %d", span, id)
			}
			rows = append(rows, token{int(id), span.Pos + i, slot, span, s.SnapshotAt(span.Row + i)})
		}
	}
	return rows, s.CheckStates(d.plan.States)
}
