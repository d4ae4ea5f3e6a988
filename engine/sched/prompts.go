package sched

import (
	"slices"
	"time"

	"github.com/llmd/llmd/engine/step"
)

const (
	// streamGap is how long a step should take while somebody reads a stream, whose every token waits for it.
	streamGap = 45 * time.Millisecond
	// tileRows is the height of a large product's tiles. Rows short of a whole one cost as much.
	tileRows = 128
	// lookAhead is how many waiting sequences are searched for a short prompt, or passed over.
	lookAhead = 64
)

// tokenWork is the cost of a prompt's token at a position, where the first costs 1.
func (s *Scheduler) tokenWork(pos int) float64 { return 1 + float64(pos)*s.depthCost }

// learnPace sets the work of prompts that fits in streamGap, from a step that the device timed.
// Its decodes count as a fixed cost, for which the next few steps correct.
func (s *Scheduler) learnPace(done *step.Step) {
	tokens, work := 0, 0.0
	for _, span := range done.Spans {
		if span.Len > 1 {
			tokens += span.Len
			work += float64(span.Len) * s.tokenWork(span.Pos)
		}
	}
	if tokens >= leastPortion && done.Busy > 0 {
		s.gapWork = work * float64(streamGap) / float64(done.Busy*time.Duration(s.stages))
	}
}

// streaming reports whether a foreground request is past its prompt.
func (s *Scheduler) streaming() bool {
	return slices.ContainsFunc(s.running, func(q *sequence) bool { return !q.Background && q.gap() == 1 })
}

// pace returns how many tokens of prompts may join a step, and notes what each is taken to
// cost. Under hundreds of decodes, which leave little of streamGap, throughput comes first.
func (s *Scheduler) pace(f *flight) int {
	if !s.streaming() || s.gapWork == 0 {
		return s.limits.MaxStepTokens
	}
	f.tokenWork = s.tokenWork(s.deepestPrompt())
	tokens := max(int(s.gapWork/f.tokenWork), 2*f.decodes)
	return max(leastPortion, (f.decodes+tokens)/tileRows*tileRows-f.decodes)
}

// weight returns how much of a paced step's budget a sequence's next token takes.
// It is more than 1 for a newcomer that starts behind a long cached prefix.
func (s *Scheduler) weight(f *flight, q *sequence) float64 {
	if f.tokenWork == 0 {
		return 1
	}
	return max(1, s.tokenWork(q.scheduled)/f.tokenWork)
}

// deepestPrompt returns the furthest position that a prompt in progress has reached.
func (s *Scheduler) deepestPrompt() (pos int) {
	for _, q := range s.running {
		if q.gap() > 1 {
			pos = max(pos, q.scheduled)
		}
	}
	return pos
}

// passShortPrompts gives a budget to the prompts with the least left to do, if that is at most
// half of what the oldest has left. Prompts of like length keep their order, which ends them soonest.
func (s *Scheduler) passShortPrompts(f *flight, budget int) {
	oldest := slices.IndexFunc(s.running, func(q *sequence) bool { return q.gap() > 1 })
	if oldest < 0 {
		return
	}
	for most := s.running[oldest].gap() / 2; f.spent() < budget && len(f.Queries) < s.limits.MaxQueries; {
		q := s.shortestPrompt(f, most)
		if q == nil {
			return
		} else if q.queue == &s.waiting && s.standsAside(q) {
			continue
		} else if q.queue == &s.waiting && !s.admit(f, q) {
			return
		}
		if s.schedule(f, q, budget); q.gap() > 1 {
			return
		}
	}
}

// shortestPrompt returns the foreground prompt with the fewest tokens left, or nil if all have more than most.
func (s *Scheduler) shortestPrompt(f *flight, most int) (shortest *sequence) {
	consider := func(q *sequence, left int) {
		if left <= most && !q.Background {
			shortest, most = q, left-1
		}
	}
	for _, q := range s.running {
		if q.gap() > 1 && !f.has(q) {
			consider(q, q.gap())
		}
	}
	next := s.nextInLine()
	if next == nil || len(s.freeSlots) == 0 || f.short {
		return shortest
	}
	for _, q := range s.waiting[:min(lookAhead, len(s.waiting))] {
		if q.started || q.aside || q.share.running > next.share.running {
			continue
		}
		if !q.probed { // once is enough for a guess, and a long prefix takes a while
			q.probed, q.cachedTokens = true, s.cache.Cached(&q.pages, q.tokens[:q.firstQuery()])
		}
		consider(q, len(q.tokens)-q.cachedTokens)
	}
	return shortest
}

// standsAside lets others pass a waiting sequence whose prompt a running one is about to cache.
func (s *Scheduler) standsAside(q *sequence) bool {
	q.aside = !q.evicted && slices.ContainsFunc(s.running, func(ahead *sequence) bool {
		return (q.Background || !ahead.Background) && s.cache.Follows(&q.pages, q.tokens[:q.firstQuery()], &ahead.pages, ahead.tokens)
	})
	if q.aside {
		s.aside = append(s.aside, q)
	}
	return q.aside
}

func (s *Scheduler) returnToLine() {
	for _, q := range s.aside {
		q.aside = false
	}
	s.aside = slices.Delete(s.aside, 0, len(s.aside))
}
