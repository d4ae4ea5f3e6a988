package kv

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/llmd/llmd/engine/plan"
)

func auditStates(t *rapid.T, c *Cache, holders []*holder) {
	if !c.recurrent() {
		return
	}
	refs := map[int32]int32{}
	for _, h := range holders {
		if refs[h.own]++; c.states.pages[h.own].cached || refs[h.own] > 1 {
			t.Fatalf("state %d is a sequence's own, and others may read it", h.own)
		}
		if h.borrowed {
			refs[h.hit.state]++
		}
	}
	c.states.audit(t, refs)
}

func TestOneStateCannotServeAPrefixCache(t *testing.T) {
	for _, caching := range []bool{false, true} {
		if _, err := New(nil, &plan.Plan{States: 1, PrefixCaching: caching}); (err != nil) != caching {
			t.Errorf("with prefix caching %t: %v", caching, err)
		}
	}
}
