package kv

import (
	"crypto/sha256"
	"encoding/binary"
	"math/bits"

	"github.com/llmd/llmd/engine/step"
)

// none stands for no page.
const none int32 = -1

// key is the hash of a full page's tokens and of all that came before them.
type key [sha256.Size]byte

// contents is the tokens of a full page.
type contents = [step.PageSize]int32

// name is what a cached page is found by.
type name struct {
	key    *key
	tokens *contents
	table  int
}

// list is one of the lists that a page is in while nobody holds it.
type list uint8

const (
	blank  list = iota // not in the index
	passed             // left behind by a window, where no hit is expected
	kept
	lists
)

// Passed pages are evicted first, until they are one in passedPart of those that are free.
// So recent texts hit anywhere, and yet one long prompt cannot flush the windows of every chat.
const passedPart = 8

type page struct {
	refs int32
	// before and after link a page that nobody holds into its list.
	before, after int32
	list          list
	// A page that is not blank is in the index, where sibling is the next of its bucket.
	table   uint8
	sibling int32
	key     key
	tokens  contents
}

// pool hands out pages. A free page keeps its place in the index until it is
// handed out again, so the free lists are also the order of eviction.
// All are linked through the pages themselves, and never allocate.
type pool struct {
	// pages ends with an extra one for each list, which closes it into a ring.
	pages   []page
	lengths [lists]int
	buckets []int32
}

func newPool(size int) pool {
	p := pool{pages: make([]page, size+int(lists)), buckets: make([]int32, 1<<bits.Len(uint(size)))}
	for i := range p.buckets {
		p.buckets[i] = none
	}
	for l := range lists {
		ring := p.ring(l)
		p.pages[ring].before, p.pages[ring].after = ring, ring
	}
	for id := int32(size) - 1; id >= 0; id-- {
		p.link(id)
	}
	return p
}

func (p *pool) size() int         { return len(p.pages) - int(lists) }
func (p *pool) free() int         { return p.lengths[blank] + p.lengths[passed] + p.lengths[kept] }
func (p *pool) ring(l list) int32 { return int32(p.size()) + int32(l) }

// take holds the free page whose loss costs least. There must be one.
func (p *pool) take() int32 {
	from := kept
	if p.lengths[blank] > 0 {
		from = blank
	} else if p.lengths[passed]*passedPart > p.free() {
		from = passed
	}
	id := p.pages[p.ring(from)].after
	p.hold(id)
	p.unindex(id)
	return id
}

func (p *pool) hold(id int32) {
	if p.pages[id].refs == 0 {
		p.unlink(id)
	}
	p.pages[id].refs++
}

// release gives back a page that a later text may want.
func (p *pool) release(id int32) {
	p.keep(id)
	p.pass(id)
}

// pass gives back a page, which is soon evicted unless one of its holders has kept it.
func (p *pool) pass(id int32) {
	if p.pages[id].refs--; p.pages[id].refs == 0 {
		p.link(id)
	}
}

// keep makes a cached page, held or not, the last to be evicted.
func (p *pool) keep(id int32) {
	if p.pages[id].list != blank {
		p.hold(id)
		p.pages[id].list = kept
		p.pass(id)
	}
}

// link puts a page at the end of its list. A blank one goes first, so that a light load touches little memory.
func (p *pool) link(id int32) {
	l := p.pages[id].list
	before := p.ring(l)
	if l != blank {
		before = p.pages[before].before
	}
	after := p.pages[before].after
	p.pages[id].before, p.pages[id].after = before, after
	p.pages[before].after, p.pages[after].before = id, id
	p.lengths[l]++
}

func (p *pool) unlink(id int32) {
	pg := &p.pages[id]
	p.pages[pg.before].after, p.pages[pg.after].before = pg.after, pg.before
	p.lengths[pg.list]--
}

func (p *pool) bucket(k *key, table int) *int32 {
	return &p.buckets[(binary.LittleEndian.Uint64(k[:])+uint64(table))&uint64(len(p.buckets)-1)]
}

// has reports whether a page is still in the index, for that key and table.
func (p *pool) has(id int32, k *key, table int) bool {
	pg := &p.pages[id]
	return pg.list != blank && int(pg.table) == table && pg.key == *k
}

// find returns the cached page of that name, or none.
func (p *pool) find(n name) int32 {
	id := *p.bucket(n.key, n.table)
	for id != none && (!p.has(id, n.key, n.table) || p.pages[id].tokens != *n.tokens) {
		id = p.pages[id].sibling
	}
	return id
}

// index makes a held page findable. It takes the place of a twin, which is nearer to eviction.
func (p *pool) index(id int32, n name) {
	pg, bucket := &p.pages[id], p.bucket(n.key, n.table)
	pg.list, pg.key, pg.tokens, pg.table = max(passed, p.forget(n)), *n.key, *n.tokens, uint8(n.table)
	pg.sibling, *bucket = *bucket, id
}

// forget takes a page out of the index, if it is there, and returns the list that it belonged to.
func (p *pool) forget(n name) (was list) {
	if id := p.find(n); id != none {
		was = p.pages[id].list
		p.hold(id)
		p.unindex(id)
		p.pass(id)
	}
	return was
}

// unindex blanks a held page.
func (p *pool) unindex(id int32) {
	pg := &p.pages[id]
	if pg.list == blank {
		return
	}
	at := p.bucket(&pg.key, int(pg.table))
	for *at != id {
		at = &p.pages[*at].sibling
	}
	*at, pg.list = pg.sibling, blank
}
