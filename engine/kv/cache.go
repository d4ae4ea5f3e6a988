// Package kv accounts for the pages of the attention cache. A page is only an
// integer here; the back end owns the memory. Each group of layers has a pool,
// and pages that nobody holds double as the prefix cache.
package kv

import (
	"errors"
	"fmt"
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
)

// Cache shares out the pages of all groups among sequences.
type Cache struct {
	pools []pool
	// states holds recurrent states and their snapshots. It is empty in most models.
	states        pool
	prefixCaching bool
	// lastMiss is scratch for pagedPrefix, with an entry for each group.
	lastMiss []int
}

func pagesFor(tokens int) int { return (tokens + step.PageSize - 1) / step.PageSize }

// New returns the empty cache of a plan. It refuses one in which a lone
// sequence could run out of pages, since nothing could then make progress.
func New(groups []op.Group, p *plan.Plan) (*Cache, error) {
	if len(p.Pages) != len(groups) {
		return nil, fmt.Errorf("the plan has %d pools of pages, but the model needs %d", len(p.Pages), len(groups))
	}
	c := &Cache{prefixCaching: p.PrefixCaching, lastMiss: make([]int, len(groups))}
	if p.States == 1 && p.PrefixCaching {
		return nil, errors.New("the plan has one recurrent state, but a sequence that starts from a snapshot needs two")
	} else if p.States > 0 {
		c.states = newPool(p.States, 0)
	}
	for g, group := range groups {
		if need := (&pool{window: group.Window}).mostSeen(p.MaxModelLen); p.Pages[g] < need {
			return nil, fmt.Errorf("the plan has a pool of %d pages, but a context of %d tokens needs %d", p.Pages[g], p.MaxModelLen, need)
		}
		c.pools = append(c.pools, newPool(p.Pages[g], group.Window))
	}
	return c, nil
}

// Usage counts the pages that sequences hold, and all pages, over every group.
func (c *Cache) Usage() (used, total int) {
	for g := range c.pools {
		total += c.pools[g].size()
		used += c.pools[g].size() - c.pools[g].free
	}
	return used, total
}

// Admit gives pages to a sequence that holds none: the longest cached prefix of
// at most maxHit tokens, whose length it returns, and new pages for the rest of
// its tokens, or for a window of them. Taking them all now keeps a prefill from
// starting that could not finish. If that would leave a pool with fewer than
// spare free pages, nothing changes and ok is false.
func (c *Cache) Admit(s *Sequence, tokens []int32, maxHit, spare int) (hit int, ok bool) {
	hitPages := c.longestPrefix(s, tokens[:maxHit])
	hit = hitPages * step.PageSize
	extent := func(p *pool) (first, end int) {
		first = p.firstSeen(hit)
		return first, min(pagesFor(len(tokens)), first+p.mostSeen(len(tokens)))
	}

	for g := range c.pools {
		p := &c.pools[g]
		first, end := extent(p)
		need := end - first
		for i := first; i < hitPages; i++ {
			if p.pages[p.find(s.page(tokens, i))].refs > 0 {
				need--
			}
		}
		if p.free < need+spare {
			return 0, false
		}
	}
	if !c.admitState(s, tokens[:maxHit], hitPages) {
		return 0, false
	}

	for g := range c.pools {
		p, t := &c.pools[g], &s.tables[g]
		first, end := extent(p)
		*t = table{pages: slices.Grow(t.pages[:0], end)[:end], first: first, sent: first}
		for i := first; i < hitPages; i++ {
			t.pages[i] = p.find(s.page(tokens, i))
			p.hold(t.pages[i])
		}
		for i := hitPages; i < end; i++ {
			t.pages[i] = p.take()
		}
	}
	s.cached = hitPages
	return hit, true
}

// Cached returns how many leading tokens an admission would now find in the cache.
func (c *Cache) Cached(s *Sequence, tokens []int32) int {
	return c.longestPrefix(s, tokens) * step.PageSize
}

// pagedPrefix returns the most leading pages after which every group has all
// that the next token attends to. A windowed group may lack earlier ones.
func (c *Cache) pagedPrefix(s *Sequence, tokens []int32) (pages int) {
	if !c.prefixCaching {
		return 0
	}
	for g := range c.lastMiss {
		c.lastMiss[g] = -1
	}
	for i := range len(tokens) / step.PageSize {
		served := true
		for g := range c.pools {
			p := &c.pools[g]
			if p.find(s.page(tokens, i)) == none {
				if p.window == 0 {
					return pages
				}
				c.lastMiss[g] = i
			}
			served = served && c.lastMiss[g] < p.firstSeen((i+1)*step.PageSize)
		}
		if served {
			pages = i + 1
		}
	}
	return pages
}

// Grow gives a sequence pages for up to n tokens from pos on, and returns how
// many of those have a place. For any but the first token, it leaves spare pages free.
func (c *Cache) Grow(s *Sequence, pos, n, spare int) int {
	end := pagesFor(pos + n)
	for g := range c.pools {
		free, have := c.pools[g].free, len(s.tables[g].pages)
		forFirst := min(pagesFor(pos+1), have+free)
		end = min(end, max(have, forFirst, have+free-spare))
	}
	for g := range c.pools {
		for t := &s.tables[g]; len(t.pages) < end; {
			t.pages = append(t.pages, c.pools[g].take())
		}
	}
	return min(n, end*step.PageSize-pos)
}

// Advance records that finished steps have computed these leading tokens. Their
// full pages join the prefix cache, and pages behind a window are released.
func (c *Cache) Advance(s *Sequence, computed []int32) {
	for ; c.prefixCaching && !s.spoiled && s.cached < len(computed)/step.PageSize; s.cached++ {
		k, tokens := s.page(computed, s.cached)
		for g := range c.pools {
			c.pools[g].index(s.tables[g].pages[s.cached], k, tokens)
		}
	}
	c.advanceState(s, computed)
	for g := range c.pools {
		p, t := &c.pools[g], &s.tables[g]
		for seen := p.firstSeen(len(computed)); t.first < seen; t.first++ {
			p.release(t.pages[t.first])
		}
	}
}

// Spoil keeps all of a sequence's pages out of the prefix cache, now and later.
// A non-finite logit does not say which page it came from, so none is trusted.
func (c *Cache) Spoil(s *Sequence, tokens []int32) {
	s.spoiled = true
	for i := range s.cached {
		for g := range c.pools {
			c.pools[g].forget(s.page(tokens, i))
		}
		if c.recurrent() {
			c.states.forget(s.page(tokens, i))
		}
	}
}

// Release gives back all of a sequence's pages. No step in flight may use them.
// The sequence may be admitted again.
func (c *Cache) Release(s *Sequence) {
	c.releaseState(s)
	for g := range c.pools {
		t := &s.tables[g]
		// The end goes first, as a page is of no use without those before it.
		for _, id := range slices.Backward(t.pages[t.first:]) {
			c.pools[g].release(id)
		}
		*t = table{pages: t.pages[:0]}
	}
}
