package kv

import (
	"slices"

	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
)

// A hit needs more than the pages of full attention: the window that ends there, or a snapshot of the recurrent
// state. Those are too large to keep for every position, so they are kept where a later prompt is likely to fork
// from this one: near the end of the prompt, at the end of the answer, and where it forked from an earlier one.
// These distances are in pages, except the first.
const (
	// rewrittenTokens covers the end of a prompt that a chat template writes differently in the next turn.
	rewrittenTokens = 8
	// nearestBack covers a short last message that is replaced.
	nearestBack = 32
	// leastGain is the least prefill that is worth a snapshot of its own, and leastWait a wait of two steps.
	leastGain, leastWait = 4, 16
)

// anchorPages returns the hit that the next turn can count on.
func (s *Sequence) anchorPages() int { return max(0, s.PromptLen-rewrittenTokens) / step.PageSize }

// leadsToFork reports whether a table's i-th page is in the window of a likely hit.
func (s *Sequence) leadsToFork(t plan.Table, i int) bool {
	serves := func(from, to int) bool { return t.FirstSeen(from*step.PageSize) <= i && i < to }
	return serves(s.anchorPages()-nearestBack, s.PromptLen/step.PageSize) || serves(s.junction, s.junction)
}

// Cached returns how many leading tokens an admission would now find in the cache.
func (c *Cache) Cached(s *Sequence, tokens []int32) int {
	hit, _ := c.longestPrefix(s, tokens)
	return hit * step.PageSize
}

// longestPrefix returns the most leading pages after which the cache has all that the next
// token needs. The junction, which is no less, is as far as earlier texts are known to agree.
func (c *Cache) longestPrefix(s *Sequence, tokens []int32) (hit, junction int) {
	if !c.prefixCaching {
		return 0, 0
	}
	// lacks looks for page i in the tables that a position attends to it in.
	lacks := func(i, pos int, windowed bool) bool {
		for t, kind := range c.tables {
			if (kind.Window > 0) == windowed && i >= kind.FirstSeen(pos) && c.pool.find(s.page(tokens, i, t)) == none {
				return true
			}
		}
		return false
	}
	for junction < len(tokens)/step.PageSize && !lacks(junction, 0, false) {
		junction++
	}
	hit = junction
	for i := hit - 1; i >= 0; i-- {
		if i == hit-1 && c.recurrent() && c.states.find(s.state(tokens, hit)) == none || lacks(i, hit*step.PageSize, true) {
			hit = i
		}
	}
	if len(c.tables) > 0 && !slices.ContainsFunc(c.tables, func(t plan.Table) bool { return t.Window == 0 }) {
		// With windows alone, nothing remembers the start of a long text. The best guess is a system prompt.
		junction = max(hit, c.tables[0].Window/step.PageSize)
	}
	return hit, junction
}

// Follows reports whether a sequence that waits would gain from what a running one has yet
// to put in the cache, as the other choices of a request do. Its tokens are those that may be a hit.
func (c *Cache) Follows(s *Sequence, tokens []int32, ahead *Sequence, aheadTokens []int32) bool {
	anchor := ahead.anchorPages()
	if !c.prefixCaching || ahead.spoiled || ahead.cached >= anchor || anchor-ahead.hit < leastWait || anchor*step.PageSize > len(tokens) {
		return false
	}
	return *s.key(tokens, anchor-1) == *ahead.key(aheadTokens, anchor-1)
}
