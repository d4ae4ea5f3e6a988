package sched

import (
	"slices"

	"github.com/llmd/llmd/engine/step"
)

// Finish says why a request ended.
type Finish uint8

// The ways to end.
const (
	Unfinished Finish = iota
	Stopped           // its last token is a stop token
	Length            // it reached its limit, or the end of the context
	NonFinite         // its logits held a NaN or an infinity
	Complete          // its guide allows no more
	Stuck             // its guide failed
)

// Event is what one step yielded for one request.
type Event struct {
	ID uint64
	// Scored holds the next scores of the prompt, and Drawn the new tokens.
	Scored, Drawn []step.Result
	// Logprobs and PromptLogprobs are the request's; they say which fields of a result are set.
	Logprobs, PromptLogprobs Scoring
	// CachedTokens counts the prompt tokens that the request found in the cache.
	CachedTokens int
	Finish       Finish
	// Cause is set for Stuck.
	Cause error
}

// Oldest returns the step to collect next, or nil when none is in flight.
func (s *Scheduler) Oldest() *step.Step {
	if s.inFlight == 0 {
		return nil
	}
	return &s.flights[s.oldest].Step
}

// Commit applies the results of the oldest step. The events are valid until the
// next call of Plan or Commit.
func (s *Scheduler) Commit() []Event {
	f := &s.flights[s.oldest]
	s.oldest = (s.oldest + 1) % len(s.flights)
	s.inFlight--
	s.totals.Steps++
	s.totals.Busy += f.Busy
	if s.wanted {
		s.totals.Stalled += f.Idle
	}
	s.learnPace(&f.Step)
	s.events = s.events[:0]

	next := 0
	for i, span := range f.Spans {
		first := next
		for next < len(f.Queries) && f.Queries[next].Row < span.Row+span.Len {
			next++
		}
		firstDraw := next
		if next > first && f.Queries[next-1].Target == step.Draw {
			firstDraw--
		}
		s.land(f.seqs[i], span.Pos+span.Len, f.Results[first:firstDraw], f.Results[firstDraw:next])
	}
	s.wanted = s.inFlight+len(s.running)+len(s.waiting) > 0
	// An idle scheduler keeps no finished request alive.
	clear(f.seqs)
	clear(f.steered)
	clear(f.Steers)
	clear(f.Admits)
	return s.events
}

// land applies one span, which ended before position end.
func (s *Scheduler) land(q *sequence, end int, scored, drawn []step.Result) {
	q.flights--
	q.draws -= len(drawn)
	broken := anyNonFinite(scored) || anyNonFinite(drawn)
	if broken {
		s.cache.Spoil(&q.pages, q.tokens)
	}
	// A step that was launched before its sequence ended may run past the last token kept.
	s.cache.Advance(&q.pages, q.tokens[:min(end, len(q.tokens))])

	if !q.ended && len(scored)+len(drawn) > 0 {
		event := Event{ID: q.ID, Logprobs: q.Logprobs, PromptLogprobs: q.PromptLogprobs, CachedTokens: q.cachedTokens, Finish: NonFinite}
		if !broken {
			q.scored += len(scored)
			for i := range drawn {
				if !q.accept(drawn[i].Token) {
					drawn = drawn[:i]
					break
				}
			}
			s.totals.OutputTokens += int64(len(drawn))
			event.Scored, event.Drawn, event.Finish, event.Cause = scored, drawn, q.finish(), q.stuck
		}
		s.events = append(s.events, event)
		if event.Finish != Unfinished {
			s.end(q)
		}
	}
	s.reclaim(q)
}

func anyNonFinite(results []step.Result) bool {
	return slices.ContainsFunc(results, func(r step.Result) bool { return r.NonFinite })
}
