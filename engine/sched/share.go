package sched

import "slices"

const (
	// backgroundBit, in an arrival, sorts a sequence behind all in the foreground.
	backgroundBit = 1 << 63
	// backgroundPart is the part of a step that background prompts may fill while
	// foreground requests run, whose every token waits for the whole step.
	backgroundPart = 8
)

// owner is whose turn a request uses.
type owner struct {
	user       string
	background bool
}

// share counts an owner's sequences: all of them, and those in two of the queues.
type share struct{ live, running, waiting int }

func (q *sequence) owner() owner { return owner{q.Salt, q.Background} }

func (s *Scheduler) join(q *sequence) {
	if q.Background {
		q.arrival |= backgroundBit
	}
	if q.share = s.shares[q.owner()]; q.share == nil {
		q.share = new(share)
		s.shares[q.owner()] = q.share
	}
	q.share.live++
}

func (s *Scheduler) leave(q *sequence) {
	if q.share.live--; q.share.live == 0 {
		delete(s.shares, q.owner())
	}
}

func (s *Scheduler) tally(q *sequence, change int) {
	switch q.queue {
	case &s.running:
		q.share.running += change
	case &s.waiting:
		q.share.waiting += change
	}
}

// nextInLine returns the oldest waiting sequence of the user who has the fewest running, or nil.
func (s *Scheduler) nextInLine() (next *sequence) {
	if len(s.aside) == lookAhead {
		return nil
	}
	for _, q := range s.waiting {
		if next != nil && (len(s.shares) == 1 || q.Background != next.Background) {
			break
		} else if !q.aside && (next == nil || q.share.running < next.share.running) {
			next = q
		}
	}
	return next
}

// passesPrompts reports whether a waiting sequence may start ahead of the prompts
// in progress: there are some, and none is its user's.
func (s *Scheduler) passesPrompts(q *sequence) bool {
	own := func(other *sequence) bool { return other.gap() > 1 && other.share == q.share }
	prefilling := func(other *sequence) bool { return other.gap() > 1 }
	return !q.Background && slices.ContainsFunc(s.running, prefilling) && !slices.ContainsFunc(s.running, own)
}

// room returns how many tokens of the step a sequence may have.
func (s *Scheduler) room(f *flight, q *sequence, budget int) int {
	if q.Background && len(s.running) > 0 && !s.running[0].Background {
		budget = min(budget, len(s.running)+1+budget/backgroundPart)
	}
	return budget - f.spent()
}

// displaceFor evicts, for a sequence that finds no room, the youngest of those
// with a weaker claim: one in the background, or one of a user who would still
// have no fewer running. No more are on their way out than its user has waiting.
func (s *Scheduler) displaceFor(q *sequence) bool {
	if len(s.shares) == 1 || s.draining >= q.share.waiting {
		return false
	}
	for _, other := range slices.Backward(s.running) {
		if other.Background == q.Background && other.share.running > q.share.running+s.draining+1 || other.Background && !q.Background {
			s.evict(other)
			s.totals.Preemptions++
			return true
		}
	}
	return false
}

// freeSlotsFairly displaces sequences from a full house, whose decodes may leave
// no room in the step for an admission even to be tried.
func (s *Scheduler) freeSlotsFairly() {
	for len(s.waiting) > 0 && len(s.freeSlots)+len(s.paused) == 0 && s.displaceFor(s.nextInLine()) {
	}
}
