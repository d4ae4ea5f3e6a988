package ranks

import (
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"net"
	"reflect"
	"slices"
	"testing"

	"golang.org/x/sync/errgroup"
	"pgregory.net/rapid"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
)

const slots = 3

// toy holds its caller to a back end's contract. It reads a step as late as it may, and
// its results depend on all that it has been given.
type toy struct {
	backend.Backend
	depth   int
	samples bool
	flying  []*step.Step
	held    bool
	digest  uint32
	last    [slots]int32
}

func (d *toy) Depth() int { return d.depth }

func (d *toy) Launch(s *step.Step) error {
	if d.held || len(d.flying) == d.depth || !d.samples && len(s.Steers) > 0 {
		return errors.New("a launch out of turn")
	}
	d.flying, d.held = append(d.flying, s), len(s.Steers) > 0
	return nil
}

func (d *toy) Steer(s *step.Step) error {
	if !d.held || !slices.Equal(d.flying, []*step.Step{s}) {
		return errors.New("a steer out of turn")
	}
	d.held = false
	return nil
}

func (d *toy) Collect(s *step.Step) error {
	if len(d.flying) == 0 || d.flying[0] != s || d.held && len(d.flying) == 1 {
		return errors.New("a collection out of turn")
	}
	d.flying = d.flying[1:]
	tokens := slices.Clone(s.Tokens)
	for _, span := range s.Spans {
		if tokens[span.Row] == step.Pending {
			tokens[span.Row] = d.last[span.Slot]
		}
	}
	h := fnv.New32()
	_, _ = fmt.Fprint(h, d.digest, tokens, s.Tables, s.Spans, s.Queries, s.Steers)
	for _, a := range s.Admits {
		_, _ = fmt.Fprint(h, a.Slot, a.Prompt, a.Output, *a.Sampling)
	}
	d.digest = h.Sum32()
	for i, q := range s.Queries {
		s.Results[i] = step.Result{Scored: step.Scored{Token: int32(d.digest>>8) + int32(i), Logprob: -1}, NonFinite: d.digest%2 == 0}
		for j := range q.Top {
			s.Results[i].Top[j] = step.Scored{Token: int32(j), Logprob: float32(d.digest)}
		}
		d.last[q.Slot] = s.Results[i].Token
	}
	return nil
}

func (d *toy) RunExact(s *step.Step) error { return errors.Join(d.Launch(s), d.Collect(s)) }

func (d *toy) Logits(query int, dst []float32) error {
	for i := range dst {
		dst[i] = float32(int(d.digest%1000) + query + i)
	}
	return nil
}

// assemble joins the ranks by pipes with no buffer, where any wait in a circle is for ever.
func assemble(t rapid.TB, split plan.Split, device func(rank int) backend.Backend) (_ *Group, end func()) {
	p := plan.Plan{Split: split, Limits: plan.Limits{MaxSeqs: slots}}
	links := make([]io.ReadWriter, split.Size())
	var followers errgroup.Group
	for rank := 1; rank < len(links); rank++ {
		near, far := net.Pipe()
		own, d := p, device(rank)
		links[rank], own.Rank = near, rank
		followers.Go(func() error { return errors.Join(Follow(d, &own, far), far.Close()) })
	}
	g, err := Lead(device(0), &p, links)
	if err != nil {
		t.Fatal(err)
	}
	return g, func() {
		for _, link := range links[1:] {
			_ = link.(net.Conn).Close()
		}
		if err := followers.Wait(); err != nil {
			t.Fatal(err)
		}
	}
}

func drawStep(t *rapid.T) *step.Step {
	numbers := rapid.SliceOfN(rapid.Int32Range(0, 1<<30), 1, 4)
	s := new(step.Step)
	for _, slot := range rapid.SliceOfNDistinct(rapid.IntRange(0, slots-1), 1, slots, rapid.ID).Draw(t, "slots") {
		tokens := []int32{step.Pending}
		if rapid.Bool().Draw(t, "admitted") {
			sampling := rapid.Make[step.Sampling]().Draw(t, "sampling") // so a new field cannot be forgotten
			sampling.TopK, tokens = int(int32(sampling.TopK)), numbers.Draw(t, "tokens")
			s.Admits = append(s.Admits, step.Admit{Slot: slot, Sampling: &sampling, Prompt: tokens, Output: numbers.Draw(t, "output")})
			s.Tables = append(s.Tables, step.TableUpdate{Table: 1, Slot: slot, First: 2, Pages: numbers.Draw(t, "pages")})
		}
		s.Spans = append(s.Spans, step.Span{Slot: slot, Row: len(s.Tokens), Pos: 7, Len: len(tokens)})
		s.Tokens = append(s.Tokens, tokens...)
		switch rapid.IntRange(0, 5).Draw(t, "draw") {
		case 0:
			continue
		case 1:
			s.Steers = append(s.Steers, step.Steer{
				Query: len(s.Queries), Allowed: rapid.SliceOfN(rapid.Uint32(), 0, 3).Draw(t, "mask"), Bias: rapid.Make[[]step.Bias]().Draw(t, "bias"),
			})
		}
		s.Queries = append(s.Queries, step.Query{Row: len(s.Tokens) - 1, Slot: slot, Target: step.Draw, Index: 5, Logprobs: true, Top: slot})
	}
	s.Results = make([]step.Result, len(s.Queries))
	return s
}

func TestAGroupAnswersAsOneBackEndDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		must := func(errs ...error) {
			if err := errors.Join(errs...); err != nil {
				t.Fatal(err)
			}
		}
		split := plan.Split{Tensor: rapid.IntRange(1, 3).Draw(t, "tensor"), Layers: make([]int, rapid.IntRange(1, 3).Draw(t, "stages"))}
		depth, alone := rapid.IntRange(1, 2).Draw(t, "depth"), &toy{depth: 1, samples: true}
		var toys []*toy
		for rank := range split.Size() {
			toys = append(toys, &toy{depth: depth, samples: split.Samples(rank)})
		}
		g, end := assemble(t, split, func(rank int) backend.Backend { return toys[rank] })

		var flying, wanted []*step.Step
		collectDownTo := func(left int) {
			for ; len(flying) > left; flying, wanted = flying[1:], wanted[1:] {
				if must(g.Collect(flying[0])); !reflect.DeepEqual(flying[0].Results, wanted[0].Results) {
					t.Fatalf("got %v, want %v", flying[0].Results, wanted[0].Results)
				}
			}
		}
		for range rapid.IntRange(1, 12).Draw(t, "steps") {
			s := drawStep(t)
			want := *s
			want.Results = slices.Clone(s.Results)
			collectDownTo(rapid.IntRange(0, g.Depth()-1).Draw(t, "left in flight"))
			if must(alone.Launch(&want)); len(s.Steers) > 0 {
				must(alone.Steer(&want))
			}
			must(alone.Collect(&want))

			if len(flying)+len(s.Steers) == 0 && rapid.Bool().Draw(t, "exact") {
				var got, logits [4]float32
				if must(g.RunExact(s), g.Logits(2, got[:]), alone.Logits(2, logits[:])); got != logits || !reflect.DeepEqual(s.Results, want.Results) {
					t.Fatalf("an exact run gave %v and %v, want %v and %v", got, s.Results, logits, want.Results)
				}
				continue
			}
			must(g.Launch(s))
			flying, wanted = append(flying, s), append(wanted, &want)
			if len(s.Steers) > 0 && split.Stages() == 1 {
				collectDownTo(1)
			}
			if len(s.Steers) > 0 {
				must(g.Steer(s))
			}
		}
		collectDownTo(0)
		end()
		for rank, d := range toys {
			if d.samples && d.digest != alone.digest {
				t.Fatalf("rank %d was given other steps", rank)
			}
		}
	})
}

// idle does nothing, and so allocates nothing.
type idle struct{ backend.Backend }

func (idle) Depth() int               { return 2 }
func (idle) Launch(*step.Step) error  { return nil }
func (idle) Collect(*step.Step) error { return nil }

func TestADecodeStepAllocatesNothing(t *testing.T) {
	for stages := 1; stages <= 2; stages++ {
		g, end := assemble(t, plan.Split{Tensor: 2, Layers: make([]int, stages)}, func(int) backend.Backend { return idle{} })
		s := &step.Step{Tokens: []int32{1}, Spans: []step.Span{{Len: 1}}, Queries: []step.Query{{Target: step.Draw}}, Tables: []step.TableUpdate{{Pages: []int32{1}}}}
		if n := testing.AllocsPerRun(200, func() {
			if err := errors.Join(g.Launch(s), g.Collect(s)); err != nil {
				t.Fatal(err)
			}
		}); n > 0 {
			t.Errorf("with %d stages, a step makes %v allocations", stages, n)
		}
		end()
	}
}

func FuzzAStepIsReadAsItWasWritten(f *testing.F) {
	var seed frame
	seed.step(&step.Step{Admits: []step.Admit{{Sampling: new(step.Sampling)}}, Tokens: []int32{1}, Spans: []step.Span{{Len: 1}}, Steers: []step.Steer{{}}})
	f.Add(seed.bytes)
	f.Fuzz(func(t *testing.T, data []byte) {
		var s step.Step
		in, out := frame{bytes: data, reading: true}, frame{}
		if in.step(&s); in.end() == nil {
			if out.step(&s); len(out.bytes) != len(data) {
				t.Errorf("%d bytes became %d", len(data), len(out.bytes))
			}
		}
	})
}
