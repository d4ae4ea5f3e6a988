// Package kv accounts for the pages of the attention cache. A page is only an
// integer here; the back end owns the memory. All page tables draw on one pool,
// and pages that nobody holds double as the prefix cache.
package kv

import (
	"errors"
	"fmt"
	"slices"

	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
)

// Cache shares out pages among sequences.
type Cache struct {
	tables plan.Tables
	pool   pool
	// states holds recurrent states and their snapshots. It is empty in most models.
	states        pool
	prefixCaching bool
	stepTokens    int
	// surplus counts the pages beyond a window that sequences hold, which come back when their steps end.
	surplus int
}

func pagesFor(tokens int) int { return (tokens + step.PageSize - 1) / step.PageSize }

// New returns the empty cache of a plan. It refuses one in which a lone
// sequence could run out of pages, since nothing could then make progress.
func New(p *plan.Plan) (*Cache, error) {
	if need := p.Tables.Held(p.MaxModelLen, 0); p.Pages < need {
		return nil, fmt.Errorf("the plan has a pool of %d pages, but a context of %d tokens needs %d", p.Pages, p.MaxModelLen, need)
	}
	c := &Cache{tables: p.Tables, pool: newPool(p.Pages), prefixCaching: p.PrefixCaching, stepTokens: p.MaxStepTokens}
	if p.States == 1 && p.PrefixCaching {
		return nil, errors.New("the plan has one recurrent state, but a sequence that starts from a snapshot needs two")
	} else if p.States > 0 {
		c.states = newPool(p.States)
	}
	return c, nil
}

// Usage counts the pages that sequences hold, and all pages.
func (c *Cache) Usage() (used, total int) { return c.pool.size() - c.pool.free(), c.pool.size() }

// Admit gives pages to a sequence that holds none: the longest cached prefix of
// at most maxHit tokens, whose length it returns, and new pages for the rest of
// its tokens, or for a window of them. Taking them all now keeps a prefill from
// starting that could not finish. If that would not leave a page in each table
// for so many others, nothing changes and ok is false.
func (c *Cache) Admit(s *Sequence, tokens []int32, maxHit, others int) (hit int, ok bool) {
	hitPages, junction := c.longestPrefix(s, tokens[:maxHit])
	hit = hitPages * step.PageSize
	extent := func(t plan.Table) (first, end int) {
		first = t.FirstSeen(hit)
		return first, min(pagesFor(len(tokens)), first+t.MostSeen(len(tokens)))
	}

	// A prompt had better wait than crawl, so its windows also want room for a step.
	need, room := others*len(c.tables), 0
	for t, kind := range c.tables {
		first, end := extent(kind)
		need, room = need+end-first, room+min(pagesFor(len(tokens))-end, pagesFor(c.stepTokens))
		for i := first; i < hitPages; i++ {
			if c.pool.pages[c.pool.find(s.page(tokens, i, t))].refs > 0 {
				need--
			}
		}
	}
	if c.pool.free() < c.pool.size() {
		need += max(0, room-c.surplus)
	}
	if c.pool.free() < need || !c.admitState(s, tokens, hitPages) {
		return 0, false
	}

	for t, kind := range c.tables {
		first, end := extent(kind)
		own := &s.tables[t]
		*own = table{pages: slices.Grow(own.pages[:0], end)[:end], first: first, sent: first}
		for i := first; i < hitPages; i++ {
			own.pages[i] = c.pool.find(s.page(tokens, i, t))
			c.pool.hold(own.pages[i])
			c.pool.keep(own.pages[i])
		}
	}
	for _, own := range s.tables { // only now, lest one table evict another's hit
		for i := hitPages; i < len(own.pages); i++ {
			own.pages[i] = c.pool.take()
		}
	}
	s.hit, s.cached, s.junction = hitPages, hitPages, junction
	return hit, true
}

// Grow gives a sequence pages for up to n tokens from pos on, and returns how many of those
// have a place. For any but the first token, it leaves a page in each table for so many others.
func (c *Cache) Grow(s *Sequence, pos, n, others int) int {
	defer c.countSurplus(s)
	for i := pos / step.PageSize; i < pagesFor(pos+n); i++ {
		need := 0
		for t := range s.tables {
			if len(s.tables[t].pages) == i {
				need++
			}
		}
		if need > 0 && i > pos/step.PageSize {
			need += others * len(c.tables)
		}
		if c.pool.free() < need {
			return i*step.PageSize - pos
		}
		for t := range s.tables {
			if own := &s.tables[t]; len(own.pages) == i {
				own.pages = append(own.pages, c.pool.take())
			}
		}
	}
	return n
}

// Advance records that finished steps have computed these leading tokens. Their
// full pages join the prefix cache, and pages behind a window are released.
func (c *Cache) Advance(s *Sequence, computed []int32) {
	defer c.countSurplus(s)
	for ; c.prefixCaching && !s.spoiled && s.cached < len(computed)/step.PageSize; s.cached++ {
		for t, own := range s.tables {
			c.pool.index(own.pages[s.cached], s.page(computed, s.cached, t))
		}
	}
	c.advanceState(s, computed)
	// Pages leave in the order of their positions, since one table's is of no use without the others'.
	for more := true; more; {
		more = false
		for t, kind := range c.tables {
			if own := &s.tables[t]; own.first < kind.FirstSeen(len(computed)) {
				if s.leadsToFork(kind, own.first) {
					c.pool.keep(own.pages[own.first])
				}
				c.pool.pass(own.pages[own.first])
				own.first++
				more = true
			}
		}
	}
}

func (c *Cache) countSurplus(s *Sequence) {
	c.surplus, s.surplus = c.surplus-s.surplus, 0
	for t, own := range s.tables {
		s.surplus += max(0, len(own.pages)-own.first-c.tables[t].MostSeen(len(own.pages)*step.PageSize))
	}
	c.surplus += s.surplus
}

// Spoil keeps all of a sequence's pages out of the prefix cache, now and later.
// A non-finite logit does not say which page it came from, so none is trusted.
func (c *Cache) Spoil(s *Sequence, tokens []int32) {
	s.spoiled = true
	for i := range s.cached {
		for t := range c.tables {
			c.pool.forget(s.page(tokens, i, t))
		}
		if c.recurrent() {
			c.states.forget(s.state(tokens, i+1))
		}
	}
}

// Release gives back all of a sequence's pages. No step in flight may use them.
// The sequence may be admitted again.
func (c *Cache) Release(s *Sequence) {
	defer c.countSurplus(s)
	c.releaseState(s)
	end := 0
	for _, own := range s.tables {
		end = max(end, len(own.pages))
	}
	// The end goes first, as a page is of no use without those before it.
	for i := end - 1; i >= 0; i-- {
		for t, own := range s.tables {
			switch {
			case i >= len(own.pages):
			case i >= own.first:
				c.pool.release(own.pages[i])
			case i < len(s.keys) && s.leadsToFork(c.tables[t], i) && c.pool.has(own.pages[i], &s.keys[i], t):
				c.pool.keep(own.pages[i]) // it ages from now on, as the rest do
			}
		}
	}
	for t, own := range s.tables {
		s.tables[t] = table{pages: own.pages[:0]}
	}
}
