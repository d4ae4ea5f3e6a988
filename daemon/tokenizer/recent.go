package tokenizer

import (
	"crypto/sha256"
	"io"
	"slices"
	"sync"
)

const (
	// leastRecalled is the shortest text, in bytes, that takes longer to encode than to look up.
	leastRecalled = 64
	// generationBytes is half of what a tokenizer remembers: room for a million tokens.
	generationBytes = 4 << 20
	entryBytes      = 96
)

// A Client encodes for one user. Each turn of a chat repeats the messages before it, so the tokenizer
// remembers the ids of the text between added tokens, which depend on nothing around them. Users share
// no entry, so the time taken tells nobody what another has sent.
type Client struct {
	*Tokenizer
	// user is nil where nothing is remembered.
	user *digest
}

// For returns a user's client.
func (t *Tokenizer) For(user string) Client {
	return Client{t, new(digest(sha256.Sum256([]byte(user))))}
}

// Forgetful returns a client that neither recalls nor remembers.
func (t *Tokenizer) Forgetful() Client { return Client{Tokenizer: t} }

type digest [sha256.Size]byte

// recalling returns encode, but for pieces that the user has sent lately.
func (c Client) recalling(e *encoding, encode func(piece)) func(piece) {
	if c.user == nil {
		return encode
	}
	hash := sha256.New()
	return func(p piece) {
		if len(p.text) < leastRecalled {
			encode(p)
			return
		}
		key := recentKey{user: *c.user, first: p.first}
		hash.Reset()
		_, _ = io.WriteString(hash, p.text) // a hash never fails
		hash.Sum(key.text[:0])
		if ids, ok := c.recent.get(key); ok {
			e.ids = append(e.ids, ids...)
			return
		}
		start := len(e.ids)
		if encode(p); e.err == nil {
			c.recent.put(key, e.ids[start:])
		}
	}
}

type recentKey struct {
	user, text digest
	first      bool
}

// recent keeps two generations of entries. When the young one is full, the old one goes.
type recent struct {
	mu         sync.Mutex
	young, old map[recentKey][]int32
	youngBytes int
}

func (r *recent) get(key recentKey) (ids []int32, ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if ids, ok = r.young[key]; !ok {
		if ids, ok = r.old[key]; ok {
			r.keep(key, ids)
		}
	}
	return ids, ok
}

func (r *recent) put(key recentKey, ids []int32) {
	if sizeOfEntry(ids) <= generationBytes {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.keep(key, slices.Clone(ids))
	}
}

func (r *recent) keep(key recentKey, ids []int32) {
	if r.young == nil || r.youngBytes+sizeOfEntry(ids) > generationBytes {
		r.young, r.old, r.youngBytes = map[recentKey][]int32{}, r.young, 0
	}
	r.young[key] = ids
	r.youngBytes += sizeOfEntry(ids)
}

func sizeOfEntry(ids []int32) int { return entryBytes + 4*len(ids) }
