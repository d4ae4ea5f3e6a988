package backendtest

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/step"
)

// rig stands in for the scheduler, and is as awkward as the contract allows:
// slots and pages come in shuffled order, and every table entry that a step may
// not follow holds an id outside the pool.
type rig struct {
	t       *testing.T
	backend backend.Backend
	load
	vocab int

	slots []int   // the free ones, reused last
	pool  []int32 // the free pages, likewise
	// steered holds the sequence that each slot was last steered for.
	steered map[int]*sequence
}

// sequence is a text on its way through a back end.
type sequence struct {
	// tokens has the prompt, then the output. It may end in step.Pending.
	tokens   []int32
	prompt   int
	sampling step.Sampling
	steered  bool

	slot, fed int
	state     int32     // the recurrent state after the tokens fed
	pages     [][]int32 // by table
	borrowed  int       // leading pages that belong to another sequence
	sent      [][]int32 // the tables as the back end has them; nil before admission
}

// span asks for a sequence's next n tokens to be run.
type span struct {
	*sequence
	n int
}

func pages(tokens int) int { return (tokens + step.PageSize - 1) / step.PageSize }

func plain() step.Sampling { return step.Sampling{TopP: 1, RepetitionPenalty: 1} }

func newRig(t *testing.T, b backend.Backend, l load) *rig {
	rng, program, p := rand.New(rand.NewPCG(1, 2)), l.program, l.plan
	r := &rig{t: t, backend: b, load: l, vocab: program.Logits().Width, slots: rng.Perm(p.MaxSeqs)}
	r.steered = map[int]*sequence{}
	for _, page := range rng.Perm(p.Pages) {
		r.pool = append(r.pool, int32(page))
	}
	return r
}

// start gives a slot to a prompt.
func (r *rig) start(tokens []int32) *sequence {
	s := &sequence{tokens: slices.Clone(tokens), prompt: len(tokens), sampling: plain(), pages: make([][]int32, len(r.plan.Tables))}
	s.slot, r.slots = r.slots[0], r.slots[1:]
	return s
}

// startAfter starts a copy of source that shares the whole pages before a position.
func (r *rig) startAfter(source *sequence, pos int) *sequence {
	s := r.start(source.tokens)
	s.borrowed = pos / step.PageSize
	s.fed = s.borrowed * step.PageSize
	for g := range s.pages {
		s.pages[g] = slices.Clone(source.pages[g][:s.borrowed])
	}
	if s.borrowed > 0 {
		s.state = r.snapshotOf(s, s.borrowed-1)
	}
	return s
}

// finish frees the sequences' slots and pages.
func (r *rig) finish(sequences ...*sequence) {
	for _, s := range sequences {
		r.slots = append(r.slots, s.slot)
		for g := range s.pages {
			r.pool = append(r.pool, s.pages[g][s.borrowed:]...)
		}
	}
}

// preempt makes the sequences start again, each in the slot that another had.
func (r *rig) preempt(sequences ...*sequence) {
	r.finish(sequences...)
	r.slots = append(r.slots[1:], r.slots[0])
	for _, s := range sequences {
		fresh := r.start(s.tokens)
		fresh.prompt, fresh.sampling, fresh.steered = s.prompt, s.sampling, s.steered
		*s = *fresh
	}
}

// build makes a step without queries, and moves its sequences on.
func (r *rig) build(spans ...span) *step.Step {
	s := new(step.Step)
	for _, sp := range spans {
		if sp.sent == nil {
			sp.sent = make([][]int32, len(r.plan.Tables))
			s.Admits = append(s.Admits, step.Admit{
				Slot: sp.slot, Sampling: new(sp.sampling),
				Prompt: slices.Clone(sp.tokens[:sp.prompt]), Output: slices.Clone(sp.tokens[sp.prompt:]),
			})
		}
		for g := range r.plan.Tables {
			if update := r.mapPages(sp, g); len(update.Pages) > 0 {
				s.Tables = append(s.Tables, update)
			}
		}
		s.Spans = append(s.Spans, step.Span{Slot: sp.slot, Row: len(s.Tokens), Pos: sp.fed, Len: sp.n})
		r.carry(s, sp, spans)
		s.Tokens = append(s.Tokens, sp.tokens[sp.fed:][:sp.n]...)
		sp.fed += sp.n
	}
	return s
}

// mapPages gives a span its pages in one table, and returns the entries that changed.
func (r *rig) mapPages(sp span, g int) step.TableUpdate {
	first, end := 0, pages(sp.fed+sp.n)
	if window := r.plan.Tables[g].Window; window > 0 {
		first = max(0, sp.fed+1-window) / step.PageSize
	}
	if more := end - len(sp.pages[g]); more > 0 {
		sp.pages[g], r.pool = append(sp.pages[g], r.pool[:more]...), r.pool[more:]
	}
	table := make([]int32, pages(r.plan.MaxModelLen))
	for i := range table {
		table[i] = []int32{1<<31 - 1, -1 << 30}[i%2]
	}
	copy(table[first:end], sp.pages[g][first:end])

	from, to, old := 0, len(table), sp.sent[g]
	for old != nil && from < to && table[from] == old[from] {
		from++
	}
	for old != nil && from < to && table[to-1] == old[to-1] {
		to--
	}
	sp.sent[g] = table
	return step.TableUpdate{Table: g, Slot: sp.slot, First: from, Pages: table[from:to]}
}

func (r *rig) launch(s *step.Step) {
	s.Results = make([]step.Result, len(s.Queries))
	must(r.t, r.backend.Launch(s))
}

func (r *rig) run(s *step.Step) {
	if r.launch(s); len(s.Steers) > 0 {
		r.steer(s)
	}
	must(r.t, r.backend.Collect(s))
}

// logits returns those of a query of the step just run.
func (r *rig) logits(query int) []float32 {
	logits := make([]float32, r.vocab)
	must(r.t, r.backend.Logits(query, logits))
	return logits
}

// row is the logits that followed one position of a sequence.
type row struct {
	of     *sequence
	pos    int
	logits []float32
}

// score runs one step and returns the logits of the wanted rows. If the plan has
// too few queries for them, it runs the same tokens again for the rest.
func (r *rig) score(want func(s *sequence, pos int) bool, spans ...span) []row {
	s := r.build(spans...)
	var rows []row
	var queries []step.Query
	for i, sp := range s.Spans {
		for j := range sp.Len {
			if want != nil && want(spans[i].sequence, sp.Pos+j) {
				rows = append(rows, row{of: spans[i].sequence, pos: sp.Pos + j})
				queries = append(queries, step.Query{Row: sp.Row + j, Slot: sp.Slot, Logprobs: true})
			}
		}
	}
	for done := 0; ; s.Admits, s.Tables = nil, nil {
		s.Queries = queries[done:min(len(queries), done+r.plan.MaxQueries)]
		r.run(s)
		for i := range s.Queries {
			rows[done+i].logits = r.logits(i)
		}
		if done += len(s.Queries); done == len(queries) {
			return rows
		}
	}
}

// prefill scores a sequence alone up to a position, in the largest steps.
func (r *rig) prefill(want func(*sequence, int) bool, s *sequence, end int) []row {
	var rows []row
	for s.fed < end {
		rows = append(rows, r.score(want, span{s, min(end-s.fed, r.plan.MaxStepTokens)})...)
	}
	return rows
}

func everyRow(*sequence, int) bool { return true }
