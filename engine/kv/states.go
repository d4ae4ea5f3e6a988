package kv

import (
	"slices"

	"github.com/llmd/llmd/engine/step"
)

// A recurrent layer cannot go back, so a prefix is of use only where a snapshot of the state ends
// it. A snapshot is as large as a hundred pages, and is taken only where a later prompt is likely
// to part from this one. These distances are in pages, except the first.
const (
	// rewrittenTokens covers the end of a prompt that a chat template writes differently in the next turn.
	rewrittenTokens = 8
	// Further back, a long prompt has snapshots at nearestBack pages from that one, and at each
	// fourfold of it. So an edit costs at most about four times the tokens that follow it.
	nearestBack = 32
	// outputEvery is the distance at which an answer's one snapshot moves on, for the tool's result that may follow.
	outputEvery = 4
	// leastGain is the least prefill that is worth a snapshot of its own, or a wait for one.
	leastGain = 4
)

// snapshot is the state after that many pages.
type snapshot struct {
	pages int
	state int32
}

// recurrence is what a sequence holds of the pool of states. Its zero value holds nothing.
type recurrence struct {
	admitted bool
	own      int32
	// hit is where the first span starts. It is held while borrowed is set.
	hit      snapshot
	borrowed bool
	// taking holds the snapshots that steps in flight write, oldest first.
	taking []snapshot
	// junction is the length of the prefix whose pages were cached: others have had it, and more may come.
	junction int
	// anchor is the snapshot that the next turn will want, and latest the answer's. Neither is held.
	anchor, latest snapshot
}

func (c *Cache) recurrent() bool { return c.states.pages != nil }

// anchorPages says where the snapshot near the end of the prompt belongs.
func (s *Sequence) anchorPages() int { return max(0, s.PromptLen-rewrittenTokens) / step.PageSize }

// longestPrefix returns the most leading pages that every group serves, and that a snapshot ends.
func (c *Cache) longestPrefix(s *Sequence, tokens []int32) int {
	for {
		pages := c.pagedPrefix(s, tokens)
		saved := pages
		for c.recurrent() && saved > 0 && c.states.find(s.page(tokens, saved-1)) == none {
			saved--
		}
		if saved == pages {
			return pages
		}
		tokens = tokens[:saved*step.PageSize]
	}
}

// admitState gives a sequence a state of its own, and holds the snapshot that ends its hit.
func (c *Cache) admitState(s *Sequence, tokens []int32, hitPages int) (ok bool) {
	if !c.recurrent() {
		return true
	}
	hit, need := snapshot{hitPages, none}, 1
	if hitPages > 0 {
		if hit.state = c.states.find(s.page(tokens, hitPages-1)); c.states.pages[hit.state].refs == 0 {
			need++
		}
	}
	if c.states.free < need {
		return false
	}
	if hitPages > 0 {
		c.states.hold(hit.state)
	}
	s.recurrence = recurrence{
		admitted: true, own: c.states.take(), hit: hit, borrowed: hitPages > 0, anchor: hit,
		taking: s.taking[:0], junction: c.pagedPrefix(s, tokens),
	}
	return true
}

// Carry gives the last span of a step, which is the sequence's, its states and its snapshots.
func (c *Cache) Carry(s *Sequence, to *step.Step) {
	if !c.recurrent() {
		return
	}
	span := &to.Spans[len(to.Spans)-1]
	span.From, span.To = s.own, s.own
	if s.borrowed && span.Pos == s.hit.pages*step.PageSize {
		span.From = s.hit.state
	}
	last := (span.Pos + span.Len) / step.PageSize
	for pages := span.Pos/step.PageSize + 1; c.prefixCaching && pages <= last && c.states.free > 0; pages++ {
		if c.wantsSnapshot(s, pages, last) {
			state := c.states.take()
			s.taking = append(s.taking, snapshot{pages, state})
			to.Snapshots = append(to.Snapshots, step.Snapshot{Row: span.Row + pages*step.PageSize - 1 - span.Pos, State: state})
		}
	}
}

// wantsSnapshot decides on a page's end, in a span whose last whole page is given.
func (c *Cache) wantsSnapshot(s *Sequence, pages, last int) bool {
	back := s.anchorPages() - pages
	switch {
	case back == 0:
		return true
	case pages-s.hit.pages < leastGain:
		return false
	case pages == s.junction:
		return true
	case c.states.free <= 2*(c.states.size()-c.states.free): // the rest would push out the anchors of those that run
		return false
	case back < 0:
		return pages*step.PageSize > s.PromptLen && pages == last/outputEvery*outputEvery
	}
	for back > nearestBack && back%4 == 0 {
		back /= 4
	}
	return back == nearestBack
}

// Follows reports whether a sequence that waits would gain from a snapshot that a running one
// has yet to take, as the other choices of a request do. Its tokens are those that may be a hit.
func (c *Cache) Follows(s *Sequence, tokens []int32, ahead *Sequence, aheadTokens []int32) bool {
	anchor := ahead.anchorPages()
	if !c.recurrent() || !c.prefixCaching || ahead.spoiled || ahead.cached >= anchor || anchor-ahead.hit.pages < leastGain || anchor*step.PageSize > len(tokens) {
		return false
	}
	mine, _ := s.page(tokens, anchor-1)
	theirs, _ := ahead.page(aheadTokens, anchor-1)
	return *mine == *theirs
}

// advanceState offers the snapshots that finished steps have written to the prefix cache.
func (c *Cache) advanceState(s *Sequence, computed []int32) {
	if s.borrowed {
		c.states.release(s.hit.state)
		s.borrowed = false
	}
	for len(s.taking) > 0 && s.taking[0].pages*step.PageSize <= len(computed) {
		taken := s.taking[0]
		s.taking = slices.Delete(s.taking, 0, 1)
		if !s.spoiled {
			k, tokens := s.page(computed, taken.pages-1)
			c.states.index(taken.state, k, tokens)
		}
		c.states.release(taken.state)
		if taken.pages == s.anchorPages() {
			s.anchor = taken
		} else if taken.pages*step.PageSize > s.PromptLen {
			if c.keeps(s, s.latest) {
				c.states.forget(s.page(computed, s.latest.pages-1))
			}
			s.latest = taken
		}
	}
}

// keeps reports whether one of a sequence's snapshots is still in the cache.
func (c *Cache) keeps(s *Sequence, at snapshot) bool {
	return at.pages > 0 && c.states.pages[at.state].cached && c.states.pages[at.state].key == s.keys[at.pages-1]
}

func (c *Cache) releaseState(s *Sequence) {
	if !s.admitted {
		return
	}
	if c.states.release(s.own); s.borrowed {
		c.states.release(s.hit.state)
	}
	for _, unused := range s.taking {
		c.states.release(unused.state)
	}
	if c.keeps(s, s.anchor) { // it ages from now on, as the pages do
		c.states.hold(s.anchor.state)
		c.states.release(s.anchor.state)
	}
	s.recurrence = recurrence{taking: s.taking[:0]}
}
