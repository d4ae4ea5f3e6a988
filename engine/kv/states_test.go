package kv

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
)

func auditStates(t *rapid.T, c *Cache, holders []*holder) {
	if !c.recurrent() {
		return
	}
	refs := map[int32]int32{}
	for _, h := range holders {
		if refs[h.own]++; c.states.pages[h.own].list != blank || refs[h.own] > 1 {
			t.Fatalf("state %d is a sequence's own, and others may read it", h.own)
		}
		if h.borrowed {
			refs[h.source]++
		}
	}
	c.states.audit(t, refs)
}

func TestOneStateCannotServeAPrefixCache(t *testing.T) {
	for _, caching := range []bool{false, true} {
		if _, err := New(&plan.Plan{States: 1, PrefixCaching: caching}); (err != nil) != caching {
			t.Errorf("with prefix caching %t: %v", caching, err)
		}
	}
}

// A fault may leave a NaN in a snapshot. It must not come back when another sequence has replaced the pages.
func TestASpoiledSequenceLeavesNoSnapshot(t *testing.T) {
	for _, spoiledAt := range []int{0, 48, -1} {
		c, tokens := newCache(t, 10, 0), text(1, 2, 3)
		c.states = newPool(4)
		s := anonymous(c)
		s.PromptLen = len(tokens)
		c.Admit(s, tokens, 0, 0)
		c.Carry(s, &step.Step{Spans: []step.Span{{Len: len(tokens)}}})
		for _, computed := range []int{0, 48} {
			if c.Advance(s, tokens[:computed]); computed == spoiledAt {
				c.Spoil(s, tokens)
			}
		}
		if kept := c.states.find(s.state(tokens, 2)) != none; kept != (spoiledAt < 0) {
			t.Errorf("spoiled after %d tokens, and the snapshot is kept: %t", spoiledAt, kept)
		}
	}
}
