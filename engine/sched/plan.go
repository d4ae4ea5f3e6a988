package sched

import (
	"math"
	"slices"

	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
)

// flight is a step, with the sequence of each of its spans, and of each of its steers.
type flight struct {
	step.Step
	seqs, steered []*sequence
	// short is set when a running sequence got too few pages, so that no newcomer takes one.
	short bool
	// decodes counts the leading spans of one token.
	decodes int
	// tokenWork is set in a step that is paced. Tokens that cost more add the difference to surcharge.
	tokenWork float64
	surcharge int
}

// spent returns how much of the budget is used.
func (f *flight) spent() int { return len(f.Tokens) + f.surcharge }

// has reports whether a prompt is in the step already.
func (f *flight) has(q *sequence) bool { return slices.Contains(f.seqs[f.decodes:], q) }

func newFlight(l plan.Limits, tables int) flight {
	return flight{
		Step: step.Step{
			Admits:    make([]step.Admit, 0, l.MaxSeqs),
			Tables:    make([]step.TableUpdate, 0, l.MaxSeqs*tables),
			Tokens:    make([]int32, 0, l.MaxStepTokens),
			Spans:     make([]step.Span, 0, l.MaxSeqs),
			Snapshots: make([]step.Snapshot, 0, l.MaxStepTokens/step.PageSize+l.MaxSeqs),
			Queries:   make([]step.Query, 0, l.MaxQueries),
			Results:   make([]step.Result, 0, l.MaxQueries),
		},
		seqs: make([]*sequence, 0, l.MaxSeqs),
	}
}

// Plan returns the next step to launch. It returns nil when Depth steps are in
// flight, or when nothing can run until the next commit or request.
//
// Prefill and decode are one rule: close the gap between the tokens known and
// those scheduled, within the step's budget. Gaps of one token go first, so no
// prompt stalls a decode. They cannot use up the budget, which has a token and a
// query for every slot, so no decode stalls the oldest prompt. Nor does that stall
// a much shorter one, or another user's, which may have half of what is left.
func (s *Scheduler) Plan() *step.Step {
	if s.inFlight == len(s.flights) {
		return nil
	}
	f := &s.flights[(s.oldest+s.inFlight)%len(s.flights)]
	f.Admits, f.Tables, f.Tokens, f.Spans, f.Queries = f.Admits[:0], f.Tables[:0], f.Tokens[:0], f.Spans[:0], f.Queries[:0]
	f.Snapshots, f.Steers, f.steered, f.seqs, f.short = f.Snapshots[:0], f.Steers[:0], f.steered[:0], f.seqs[:0], false
	f.tokenWork, f.surcharge = 0, 0
	defer s.returnToLine()

	// Preemption shortens s.running from its end, so these loops check its length each time.
	budget := s.limits.MaxStepTokens
	mostDecodes, mostPromptTokens := s.portion()
	for i := 0; i < len(s.running) && len(f.Tokens) < mostDecodes; i++ {
		// A pipeline's first stage cannot see a token that its last has yet to return.
		if q := s.running[i]; q.gap() == 1 && (s.stages == 1 || q.draws == 0) {
			s.schedule(f, q, budget)
		}
	}
	f.decodes = len(f.Tokens)
	budget = min(budget, f.decodes+min(mostPromptTokens, s.pace(f)))
	if len(s.shares) > 1 {
		s.freeSlotsFairly()
		s.admitWhile(f, (f.decodes+budget)/2, s.passesPrompts)
	}
	s.passShortPrompts(f, (f.decodes+budget)/2)
	for i := 0; i < len(s.running); i++ {
		if q := s.running[i]; q.gap() > 1 && !f.has(q) {
			s.schedule(f, q, budget)
		}
	}
	s.admitWhile(f, budget, nil)

	if len(f.Tokens) == 0 {
		return nil
	}
	f.Results = f.Results[:len(f.Queries)]
	clear(f.Results)
	s.inFlight++
	return &f.Step
}

// admitWhile starts waiting sequences for as long as there is room, and eligible, if set, agrees.
func (s *Scheduler) admitWhile(f *flight, budget int, eligible func(*sequence) bool) {
	for !f.short && len(f.Queries) < s.limits.MaxQueries {
		q := s.nextInLine()
		if q == nil || s.room(f, q, budget) <= 0 || (eligible != nil && !eligible(q)) {
			return
		} else if s.standsAside(q) {
			continue
		} else if !s.admit(f, q) {
			return
		}
		s.schedule(f, q, budget)
	}
}

// schedule adds as much of a sequence's gap as the budget and the free pages allow.
func (s *Scheduler) schedule(f *flight, q *sequence, budget int) {
	weight := s.weight(f, q)
	want := q.fit(int(math.Ceil(float64(s.room(f, q, budget))/weight)), s.limits.MaxQueries-len(f.Queries))
	for want > 0 {
		if n := s.cache.Grow(&q.pages, q.scheduled, want, len(s.running)-1); n > 0 {
			f.add(q, n)
			f.short, f.surcharge = f.short || n < want, f.surcharge+int(float64(n)*(weight-1))
			s.cache.Carry(&q.pages, &f.Step)
			return
		}
		// A prompt's last chunk gives back the pages behind its window when it lands.
		awaitsOwnPages := q.flights > q.draws
		if awaitsOwnPages || (!s.preempt(s.paused, nil) && !s.preempt(s.running, q)) {
			f.short = true
			return
		}
	}
}

// preempt evicts the youngest sequence of a queue, unless that is keep. So a
// running sequence yields only to an older one, and the oldest always advances.
// It does nothing while pages are already on their way back.
func (s *Scheduler) preempt(from queue, keep *sequence) bool {
	if s.draining > 0 || len(from) == 0 || from[len(from)-1] == keep {
		return false
	}
	s.evict(from[len(from)-1])
	s.totals.Preemptions++
	return true
}

// admit gives a waiting sequence a slot and pages, if it can. It leaves pages
// for every running sequence, lest the newcomer be preempted at once.
func (s *Scheduler) admit(f *flight, q *sequence) bool {
	if q.evicted {
		return false
	}
	for {
		if last := len(s.freeSlots) - 1; last >= 0 {
			if hit, ok := s.cache.Admit(&q.pages, q.tokens, q.firstQuery(), len(s.running)); ok {
				q.slot, s.freeSlots, q.scheduled = s.freeSlots[last], s.freeSlots[:last], hit
				break
			}
		}
		if !s.preempt(s.paused, nil) && !s.displaceFor(q) {
			return false
		}
	}
	if !q.started {
		q.started, q.cachedTokens = true, min(q.scheduled, q.promptLen)
		s.totals.PromptTokens += int64(q.promptLen)
		s.totals.CachedTokens += int64(q.cachedTokens)
	}
	s.requeue(q)
	f.Admits = append(f.Admits, step.Admit{Slot: q.slot, Sampling: &q.Sampling, Prompt: q.tokens[:q.promptLen], Output: q.tokens[q.promptLen:]})
	return true
}

// add appends a span of a sequence's next n tokens, and the queries among them.
func (f *flight) add(q *sequence, n int) {
	row, start, end := len(f.Tokens), q.scheduled, q.scheduled+n
	f.seqs = append(f.seqs, q)
	f.Spans = append(f.Spans, step.Span{Slot: q.slot, Row: row, Pos: start, Len: n})
	f.Tables = q.pages.AppendUpdates(f.Tables, q.slot)
	if q.draws > 0 {
		f.Tokens = append(f.Tokens, step.Pending)
	} else {
		f.Tokens = append(f.Tokens, q.tokens[start:end]...)
	}

	for pos := max(start, q.scored); pos < min(end, q.promptLen-1); pos++ {
		f.Queries = append(f.Queries, step.Query{
			Row: row + pos - start, Slot: q.slot, Target: q.tokens[pos+1], Logprobs: true, Top: q.PromptLogprobs.Top,
		})
	}
	if end == q.known() {
		query := step.Query{Row: row + n - 1, Slot: q.slot, Target: step.Draw, Index: end - q.promptLen}
		if q.Logprobs.Wanted {
			query.Logprobs, query.Top = true, q.Logprobs.Top
		}
		if q.Guide != nil && q.Guide.Steers(query.Index) {
			f.Steers, f.steered = append(f.Steers, step.Steer{Query: len(f.Queries)}), append(f.steered, q)
		}
		f.Queries = append(f.Queries, query)
		q.draws++
	}
	q.scheduled = end
	q.flights++
}
