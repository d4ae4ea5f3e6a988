package kv

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
)

func newCache(t rapid.TB, pages int, windows ...int) *Cache {
	t.Helper()
	p := &plan.Plan{Limits: plan.Limits{MaxModelLen: pages * step.PageSize}, PrefixCaching: true}
	for _, window := range windows {
		p.Tables, p.Pages = append(p.Tables, plan.Table{Window: window}), p.Pages+pages
	}
	c, err := New(p)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

// text has a page of each given token.
func text(pages ...int32) (tokens []int32) {
	for _, token := range pages {
		tokens = append(tokens, slices.Repeat([]int32{token}, step.PageSize)...)
	}
	return tokens
}

// compute runs tokens through the cache a page at a time, and returns the pages that hit.
func compute(t *testing.T, c *Cache, s *Sequence, tokens []int32) int {
	t.Helper()
	hit, ok := c.Admit(s, tokens, len(tokens), 0)
	if !ok {
		t.Fatal("no room")
	}
	for pos := hit; pos < len(tokens); {
		pos += c.Grow(s, pos, step.PageSize, 0)
		c.Advance(s, tokens[:pos])
	}
	c.Release(s)
	return hit / step.PageSize
}

func anonymous(c *Cache) *Sequence { return new(c.NewSequence("", "", 0)) }

func wantPrefix(t *testing.T, c *Cache, tokens []int32, pages int) {
	t.Helper()
	if got, _ := c.longestPrefix(anonymous(c), tokens); got != pages {
		t.Errorf("the hit is %d pages, want %d", got, pages)
	}
}

func TestAPageMatchesOnlyAfterTheSamePrefix(t *testing.T) {
	c := newCache(t, 10, 0)
	compute(t, c, anonymous(c), text(1, 2, 3))
	compute(t, c, anonymous(c), text(4, 5))
	wantPrefix(t, c, text(1, 2, 3, 4), 3)
	wantPrefix(t, c, text(1, 2, 3)[:47], 2)
	wantPrefix(t, c, text(4, 2, 3), 1)
	wantPrefix(t, c, text(2, 3), 0)
}

func TestSaltsAndSpareHashesShareNothing(t *testing.T) {
	c := newCache(t, 20, 0)
	for round := range 2 {
		for _, id := range [][2]string{{"", ""}, {"a", ""}, {"", "a"}, {"ab", "c"}, {"a", "bc"}} {
			if got := compute(t, c, new(c.NewSequence(id[0], id[1], 0)), text(1)); got != round {
				t.Errorf("round %d of %q hit %d pages", round, id, got)
			}
		}
	}
}

func TestAnEqualKeyWithOtherTokensMisses(t *testing.T) {
	c := newCache(t, 4, 0)
	first, colliding := anonymous(c), anonymous(c)
	compute(t, c, first, text(1))
	colliding.keys = first.keys
	if got, _ := c.longestPrefix(colliding, text(2)); got != 0 {
		t.Errorf("a collision hit %d pages", got)
	}
}

func TestEvictionTakesTheEndOfTheLeastRecentlyUsed(t *testing.T) {
	c := newCache(t, 6, 0)
	compute(t, c, anonymous(c), text(1, 2, 3))
	compute(t, c, anonymous(c), text(4, 5, 6))
	compute(t, c, anonymous(c), text(1, 2, 3))
	compute(t, c, anonymous(c), text(7, 8))
	wantPrefix(t, c, text(1, 2, 3), 3)
	wantPrefix(t, c, text(4, 5, 6), 1)
}

func TestAHitIsTheLongestThatEveryTableServes(t *testing.T) {
	c := newCache(t, 10, 0, 2*step.PageSize)
	s, tokens := anonymous(c), text(1, 2, 3, 4, 5, 6)
	compute(t, c, s, tokens)
	for _, loss := range []struct{ table, page, want int }{
		{1, 0, 6}, // far behind the window
		{1, 4, 4},
		{0, 3, 3},
		{1, 1, 0},
	} {
		c.pool.forget(s.page(tokens, loss.page, loss.table))
		wantPrefix(t, c, tokens, loss.want)
	}
}

func TestAPoolTooSmallForTheContextIsRefused(t *testing.T) {
	for window, need := range map[int]int{0: 63, 17: 2, 18: 3, 5000: 63} {
		for _, pages := range []int{need - 1, need} {
			_, err := New(&plan.Plan{Limits: plan.Limits{MaxModelLen: 1000}, Pages: pages, Tables: plan.Tables{{Window: window}}})
			if (err == nil) != (pages == need) {
				t.Errorf("window %d, %d pages: %v", window, pages, err)
			}
		}
	}
}

type holder struct {
	*Sequence
	tokens   []int32
	computed int
}

// audit checks that holders, counts, the free list and the index tell one story.
func audit(t *rapid.T, c *Cache, holders []*holder) {
	auditStates(t, c, holders)
	refs, tableOf := map[int32]int32{}, map[int32]int{}
	for _, h := range holders {
		for i, table := range h.tables {
			if table.first != c.tables[i].FirstSeen(h.computed) {
				t.Fatalf("at position %d, pages are held from %d", h.computed, table.first)
			}
			for _, id := range table.pages[table.first:] {
				if refs[id]++; refs[id] > 1 && tableOf[id] != i {
					t.Fatalf("page %d is in tables %d and %d", id, tableOf[id], i)
				}
				tableOf[id] = i
			}
		}
	}
	if c.pool.audit(t, refs); len(holders) == 0 && c.surplus != 0 {
		t.Fatalf("%d pages are to come back to an idle cache", c.surplus)
	}
}

func (p *pool) audit(t *rapid.T, refs map[int32]int32) {
	var lengths [lists]int
	for l := range lists {
		for id := p.pages[p.ring(l)].after; id != p.ring(l); id = p.pages[id].after {
			if lengths[l]++; refs[id] != 0 || p.pages[id].list != l {
				t.Fatalf("page %d is in list %d, but is %+v", id, l, p.pages[id])
			}
		}
	}
	if lengths != p.lengths || p.free()+len(refs) != p.size() {
		t.Fatalf("%d free (counted as %d) and %d held, of %d", lengths, p.lengths, len(refs), p.size())
	}
	for id := range int32(p.size()) {
		pg := &p.pages[id]
		if pg.refs != refs[id] || (pg.list != blank) != (p.find(name{&pg.key, &pg.tokens, int(pg.table)}) == id) {
			t.Fatalf("page %d has %d holders, but is %+v", id, refs[id], pg)
		}
	}
}

func TestPagesAlwaysAddUp(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := newCache(t, rapid.IntRange(4, 16).Draw(t, "pages"), rapid.SliceOfN(rapid.IntRange(0, 40), 1, 3).Draw(t, "windows")...)
		if states := rapid.SampledFrom([]int{0, 2, 4, 12}).Draw(t, "states"); states > 0 {
			c.states = newPool(states)
		}
		var holders []*holder
		pick := func(t *rapid.T) *holder {
			if len(holders) == 0 {
				t.Skip()
			}
			return holders[rapid.IntRange(0, len(holders)-1).Draw(t, "holder")]
		}
		t.Repeat(map[string]func(*rapid.T){
			"admit": func(t *rapid.T) {
				h := &holder{Sequence: anonymous(c), tokens: text(rapid.SliceOfN(rapid.Int32Range(0, 1), 1, 6).Draw(t, "text")...)}
				known := rapid.IntRange(1, len(h.tokens)).Draw(t, "known")
				h.PromptLen = known
				if hit, ok := c.Admit(h.Sequence, h.tokens[:known], known-1, rapid.IntRange(0, 2).Draw(t, "spare")); ok {
					h.computed, holders = hit, append(holders, h)
				}
			},
			"compute": func(t *rapid.T) {
				h := pick(t)
				n := c.Grow(h.Sequence, h.computed, min(40, len(h.tokens)-h.computed), rapid.IntRange(0, 2).Draw(t, "spare"))
				c.Carry(h.Sequence, &step.Step{Spans: []step.Span{{Pos: h.computed, Len: n}}})
				if h.computed += n; rapid.IntRange(0, 4).Draw(t, "abandoned") == 4 {
					c.Release(h.Sequence)
					holders = slices.DeleteFunc(holders, func(other *holder) bool { return other == h })
					return
				}
				c.Advance(h.Sequence, h.tokens[:h.computed])
			},
			"spoil": func(t *rapid.T) {
				h := pick(t)
				if c.Spoil(h.Sequence, h.tokens); c.Cached(anonymous(c), h.tokens[:h.cached*step.PageSize]) != 0 && c.tables[0].Window != 1 {
					t.Fatal("a spoiled page was found")
				}
			},
			"release": func(t *rapid.T) {
				h := pick(t)
				c.Release(h.Sequence)
				holders = slices.DeleteFunc(holders, func(other *holder) bool { return other == h })
			},
			"": func(t *rapid.T) { audit(t, c, holders) },
		})
	})
}
