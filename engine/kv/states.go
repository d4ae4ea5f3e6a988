package kv

import (
	"slices"

	"github.com/llmd/llmd/engine/step"
)

// outputEvery is the number of pages after which an answer's one snapshot moves on, for the tool's result that may follow.
const outputEvery = 4

// snapshot is the state after that many pages.
type snapshot struct {
	pages int
	state int32
}

// recurrence is what a sequence holds of the pool of states. Its zero value holds nothing.
type recurrence struct {
	admitted bool
	own      int32
	// source is the snapshot that the first span starts from. It is held while borrowed is set.
	source   int32
	borrowed bool
	// taking holds the snapshots that steps in flight write, oldest first.
	taking []snapshot
	// anchor is the snapshot that the next turn will want, and latest the answer's. Neither is held.
	anchor, latest snapshot
}

func (c *Cache) recurrent() bool { return c.states.pages != nil }

// state names the snapshot after that many pages.
func (s *Sequence) state(tokens []int32, pages int) name { return s.page(tokens, pages-1, 0) }

// admitState gives a sequence a state of its own, and holds the snapshot that ends its hit.
func (c *Cache) admitState(s *Sequence, tokens []int32, hitPages int) (ok bool) {
	if !c.recurrent() {
		return true
	}
	hit, need := snapshot{hitPages, none}, 1
	if hitPages > 0 {
		if hit.state = c.states.find(s.state(tokens, hitPages)); c.states.pages[hit.state].refs == 0 {
			need++
		}
	}
	if c.states.free() < need {
		return false
	}
	if hitPages > 0 {
		c.states.hold(hit.state)
	}
	s.recurrence = recurrence{
		admitted: true, own: c.states.take(), source: hit.state, borrowed: hitPages > 0, anchor: hit, taking: s.taking[:0],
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
	if s.borrowed && span.Pos == s.hit*step.PageSize {
		span.From = s.source
	}
	last := (span.Pos + span.Len) / step.PageSize
	for pages := span.Pos/step.PageSize + 1; c.prefixCaching && pages <= last && c.states.free() > 0; pages++ {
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
	case pages-s.hit < leastGain:
		return false
	case pages == s.junction:
		return true
	case c.states.free() <= 2*(c.states.size()-c.states.free()): // the rest would push out the anchors of those that run
		return false
	case back < 0:
		return pages*step.PageSize > s.PromptLen && pages == last/outputEvery*outputEvery
	}
	// A long prompt has one at nearestBack, and at each fourfold of it. So an edit costs at most about four times the tokens that follow it.
	for back > nearestBack && back%4 == 0 {
		back /= 4
	}
	return back == nearestBack
}

// advanceState offers the snapshots that finished steps have written to the prefix cache.
func (c *Cache) advanceState(s *Sequence, computed []int32) {
	if s.borrowed {
		c.states.release(s.source)
		s.borrowed = false
	}
	for len(s.taking) > 0 && s.taking[0].pages*step.PageSize <= len(computed) {
		taken := s.taking[0]
		s.taking = slices.Delete(s.taking, 0, 1)
		if !s.spoiled {
			c.states.index(taken.state, s.state(computed, taken.pages))
		}
		c.states.release(taken.state)
		if taken.pages == s.anchorPages() {
			s.anchor = taken
		} else if taken.pages*step.PageSize > s.PromptLen {
			if c.keeps(s, s.latest) {
				c.states.forget(s.state(computed, s.latest.pages))
			}
			s.latest = taken
		}
	}
}

// keeps reports whether one of a sequence's snapshots is still in the cache.
func (c *Cache) keeps(s *Sequence, at snapshot) bool {
	return at.pages > 0 && !s.spoiled && c.states.has(at.state, &s.keys[at.pages-1], 0)
}

func (c *Cache) releaseState(s *Sequence) {
	if !s.admitted {
		return
	}
	if c.states.release(s.own); s.borrowed {
		c.states.release(s.source)
	}
	for _, unused := range s.taking {
		c.states.release(unused.state)
	}
	if c.keeps(s, s.anchor) { // it ages from now on, as the pages do
		c.states.keep(s.anchor.state)
	}
	s.recurrence = recurrence{taking: s.taking[:0]}
}
