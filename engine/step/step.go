// Package step holds the plain data that the scheduler hands to a back end,
// and what comes back.
package step

import (
	"slices"
	"time"
)

// PageSize is the number of tokens in a page of the cache.
const PageSize = 16

// Pending stands in [Step.Tokens] for the token that the span's slot last
// sampled, when that step is still in flight. Only a span of one token has it.
const Pending int32 = -1

// Step is one forward pass. A back end applies Admits and Tables, then runs the
// tokens. Steps take effect in the order of their launch. The scheduler reuses
// a Step's slices, and leaves them alone until the step has been collected.
type Step struct {
	Admits []Admit
	Tables []TableUpdate
	// Tokens holds the tokens of all spans, end to end. There is at least one.
	Tokens []int32
	// Spans has at most one entry for a slot.
	Spans []Span
	// Snapshots is by ascending row.
	Snapshots []Snapshot
	// Queries lists the rows that want logits, by ascending row, each once. It may be empty.
	Queries []Query
	// Results has an entry for each query; the back end fills them in.
	Results []Result
	// Steers lists the draws that wait for the host, by ascending query. At the
	// launch only their Query is set.
	Steers []Steer
	// Busy is the time from the step's first kernel to the end of its last, and Idle the
	// time before it since the step before. A back end with a clock of its own fills them in.
	Busy, Idle time.Duration
}

// Steer is what the host adds to a draw, once it knows all the tokens before it.
type Steer struct {
	// Query is an index in Step.Queries.
	Query int
	// Allowed is nil for all tokens, and otherwise has at least one.
	Allowed Mask
	// Bias has at most MaxBiases entries, and no token twice.
	Bias []Bias
}

// Mask is a set of tokens, a bit for each.
type Mask []uint32

// MaskWords is the length of a mask over a vocabulary.
func MaskWords(vocab int) int { return (vocab + 31) / 32 }

// Has reports whether the token is in the set.
func (m Mask) Has(token int32) bool { return m[token>>5]>>(token&31)&1 != 0 }

// Add puts a token in the set.
func (m Mask) Add(token int32) { m[token>>5] |= 1 << (token & 31) }

// Fill puts all tokens of a vocabulary in the set.
func (m Mask) Fill(vocab int) {
	for i := range m {
		m[i] = 1<<min(32, vocab-32*i) - 1
	}
}

// IsEmpty reports whether the set has no token.
func (m Mask) IsEmpty() bool {
	return !slices.ContainsFunc(m, func(word uint32) bool { return word != 0 })
}

// Remove takes a token out of the set.
func (m Mask) Remove(token int32) { m[token>>5] &^= 1 << (token & 31) }

// Admit gives a slot to a sequence, replacing all that the back end knew of the slot.
// A step admits to a slot at most once.
type Admit struct {
	Slot     int
	Sampling *Sampling
	// Prompt and Output are the tokens so far, for the penalties. From then on
	// the back end counts the tokens that it samples.
	Prompt, Output []int32
}

// TableUpdate sets entries First, First+1, ... of one of a slot's page tables,
// which the plan lists. Entry i holds positions from i*PageSize. An entry that lies wholly
// before a span's window, or after its end, may hold anything and is never
// followed; so may the unwritten rest of a page. A step sets no entry twice.
type TableUpdate struct {
	Table, Slot, First int
	Pages              []int32
}

// Span is a run of one sequence's tokens. All earlier positions are in the cache.
type Span struct {
	Slot int
	// Row is the index of its first token in Step.Tokens, and Pos that token's position.
	Row, Pos int
	Len      int
	// In a model with recurrent layers, the span starts from the state From, or at position 0 from
	// nothing, and leaves the state To. They may be the same. What a step writes, no other span of it uses.
	From, To int32
}

// Draw stands in [Query.Target] for a token that is to be sampled.
const Draw int32 = -1

// Query asks for the token that follows a row, or for the score of a given one.
type Query struct {
	Row, Slot int
	// Target is Draw, at most once for a slot in a step, or the token to score.
	Target int32
	// Index counts the sequence's output tokens before this draw.
	Index int
	// Logprobs asks for Result.Logprob, and Top for that many alternatives as well.
	Logprobs bool
	Top      int
}

// MaxTop is the most alternatives that a query may ask for.
const MaxTop = 20

// Scored is a token with its log-probability under the model's own logits.
type Scored struct {
	Token   int32
	Logprob float32
}

// Result answers a query.
type Result struct {
	// Scored is the drawn token, or the target.
	Scored
	// Top starts with the query's alternatives: best first, then by lowest id.
	Top [MaxTop]Scored
	// NonFinite reports a NaN or an infinity among the logits. The token is then 0.
	NonFinite bool
}
