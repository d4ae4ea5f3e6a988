package kv

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"

	"github.com/llmd/llmd/engine/step"
)

// Sequence is what the cache knows of one run of tokens. The caller keeps the
// tokens, passes them where they are needed, and only ever appends to them.
type Sequence struct {
	// PromptLen places the windows and the snapshots that are kept for the next turn.
	PromptLen int

	root key
	// keys has an entry for each full page that has been hashed so far.
	keys []key
	// tables has an entry for each of the plan's.
	tables []table
	// cached counts the leading pages that have been offered to the index.
	cached int
	// hit counts those that were found there. Earlier texts agree as far as junction, and more may come.
	hit, junction int
	// surplus is its part of the cache's.
	surplus int
	// spoiled is set once the sequence's pages are not to be trusted.
	spoiled bool
	recurrence
}

// table lists a sequence's pages. It holds those from first on,
// and the back end has been told of those before sent.
type table struct {
	pages       []int32
	first, sent int
}

// NewSequence returns a sequence that holds no page, with room to describe
// capacity tokens without allocating. It shares pages only with sequences that
// have the same salt and spare hash. A cache serves one set of weights, so keys
// need not name them.
func (c *Cache) NewSequence(salt, spareHash string, capacity int) Sequence {
	s := Sequence{
		root:   sha256.Sum256(fmt.Appendf(nil, "%q%q", salt, spareHash)),
		keys:   make([]key, 0, pagesFor(capacity)),
		tables: make([]table, len(c.tables)),
	}
	for t := range s.tables {
		s.tables[t].pages = make([]int32, 0, pagesFor(capacity))
	}
	return s
}

// page names the sequence's i-th full page in a table.
func (s *Sequence) page(tokens []int32, i, table int) name {
	return name{s.key(tokens, i), (*contents)(tokens[i*step.PageSize:]), table}
}

func (s *Sequence) key(tokens []int32, i int) *key {
	for n := len(s.keys); n <= i; n++ {
		parent := &s.root
		if n > 0 {
			parent = &s.keys[n-1]
		}
		text := append(make([]byte, 0, sha256.Size+4*step.PageSize), parent[:]...)
		for _, token := range tokens[n*step.PageSize:][:step.PageSize] {
			text = binary.LittleEndian.AppendUint32(text, uint32(token))
		}
		s.keys = append(s.keys, sha256.Sum256(text))
	}
	return &s.keys[i]
}

// AppendUpdates appends the page table entries that the back end has yet to
// see. They stay valid until the sequence is released.
func (s *Sequence) AppendUpdates(updates []step.TableUpdate, slot int) []step.TableUpdate {
	for i := range s.tables {
		if t := &s.tables[i]; t.sent < len(t.pages) {
			updates = append(updates, step.TableUpdate{Table: i, Slot: slot, First: t.sent, Pages: t.pages[t.sent:]})
			t.sent = len(t.pages)
		}
	}
	return updates
}
