package sched

import (
	"cmp"
	"slices"

	"github.com/llmd/llmd/engine/kv"
)

// noSlot is the slot of a sequence that holds nothing on the device.
const noSlot = -1

// sequence is a request in progress.
type sequence struct {
	Request
	// arrival orders the queues. All background requests count as the youngest.
	arrival uint64
	share   *share
	// tokens is the prompt and the output so far. It may grow to limit.
	tokens           []int32
	promptLen, limit int
	// scored counts the prompt's rows that need no score, or no longer do.
	scored int
	// cachedTokens is the prefix hit of the first admission, which sets started.
	// Before that, if probed is set, it is what the cache once held.
	cachedTokens                   int
	probed, started, paused, ended bool
	// aside is set while it is in the scheduler's list of that name.
	aside bool
	// stuck says why its guide cannot go on.
	stuck error

	// queue is the one that the sequence is in, or nil.
	queue *queue
	// slot and pages are held from admission until eviction, and then until no step uses them.
	slot    int
	pages   kv.Sequence
	evicted bool
	// scheduled counts the leading tokens that are in the cache, or in a step in flight.
	scheduled int
	// flights counts the steps in flight that have it, and draws those that sample for it.
	flights, draws int
}

// known counts the tokens that a new step may use, with those still being sampled.
func (q *sequence) known() int { return len(q.tokens) + q.draws }

// gap counts the tokens that wait for a step: one when decoding, and none once
// the last token allowed is being sampled.
func (q *sequence) gap() int {
	if q.known() == q.limit {
		return 0
	}
	return q.known() - q.scheduled
}

// firstQuery returns the first position that still wants logits. From there on,
// every row of the prompt does; so does the last token, but no other.
func (q *sequence) firstQuery() int {
	if q.scored < q.promptLen-1 {
		return q.scored
	}
	return q.known() - 1
}

// fit returns how much of the gap a step can take with so many tokens and queries left.
func (q *sequence) fit(tokens, queries int) int {
	return min(q.gap(), tokens, max(0, q.firstQuery()-q.scheduled)+queries)
}

// accept adds a drawn token, unless the guide objects.
func (q *sequence) accept(token int32) bool {
	if q.Guide != nil && q.stuck == nil {
		q.stuck = q.Guide.Accept(token)
	}
	if q.stuck == nil {
		q.tokens = append(q.tokens, token)
	}
	return q.stuck == nil
}

// finish says whether the last token ends the sequence.
func (q *sequence) finish() Finish {
	switch {
	case q.stuck != nil:
		return Stuck
	case len(q.tokens) > q.promptLen && slices.Contains(q.StopTokens, q.tokens[len(q.tokens)-1]):
		return Stopped
	case q.Guide != nil && q.Guide.Complete():
		return Complete
	case len(q.tokens) >= q.limit:
		return Length
	}
	return Unfinished
}

// queue holds sequences, oldest first.
type queue []*sequence

func (l queue) search(q *sequence) int {
	i, _ := slices.BinarySearchFunc(l, q.arrival, func(q *sequence, arrival uint64) int { return cmp.Compare(q.arrival, arrival) })
	return i
}

// moveTo takes a sequence out of its queue, and puts it in another unless that is nil.
func (q *sequence) moveTo(to *queue) {
	if from := q.queue; from != nil {
		i := from.search(q)
		*from = slices.Delete(*from, i, i+1)
	}
	if q.queue = to; to != nil {
		*to = slices.Insert(*to, to.search(q), q)
	}
}
