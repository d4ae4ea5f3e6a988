package simd

// #include "ops.h"
import "C"

// Sizes that the kernels are compiled for.
const (
	PageSize = C.PAGE
	MaxTop   = C.MAX_TOP
	// InPrompt marks, in [Query.Counts], a token of the prompt. The bits below it
	// count the token in the output.
	InPrompt = C.IN_PROMPT
)

const (
	maxRunTokens = 24
	// tasksPerThread is how finely attention is cut, where it can be.
	tasksPerThread = 2
)

// Batch is one step's input. The caller sees to it that every index is in range.
type Batch struct {
	// Tokens has an entry for each row; the spans cover them all.
	Tokens    []int32
	Spans     []Span
	Snapshots []Snapshot
	Queries   []Query
}

// Span is a run of one sequence's tokens, from row Row and position Pos on.
type Span struct {
	Slot, Row, Pos, Len int
	// From and To are the recurrent states before it, unless Pos is 0, and after it.
	From, To int32
}

// Scored is a token with a bias or a log-probability.
type Scored struct {
	Token int32
	Value float32
}

// Query asks for the token that follows a row, or for the score of a given one.
type Query struct {
	Row int
	// Target is the token to score. A negative one asks for a draw.
	Target   int32
	Logprobs bool
	Top      int

	Temperature, TopP, MinP         float32
	TopK                            int
	Repetition, Frequency, Presence float32
	Bias                            []Scored
	// Counts has an entry for each token of the vocabulary. Nil turns the penalties off.
	Counts []uint16
	// Uniform is the draw's random number, in [0, 1).
	Uniform float64

	// Allowed has a bit for each token, or is nil for all. LateBias follows Bias.
	Allowed  []uint32
	LateBias []Scored
	// These are step.Shaping's, with XTC decided.
	DynatempMin, DynatempMax, DynatempExponent, TopNSigma, TopA, TypicalP, XTCThreshold float32
}

// Result answers a query.
type Result struct {
	Chosen    Scored
	Top       [MaxTop]Scored
	NonFinite bool
}

// load copies a batch to where the kernels read it.
func (p *Program) load(b *Batch) {
	p.batch.rows = C.int(len(b.Tokens))
	copy(p.tokens[:len(b.Tokens)], b.Tokens)
	p.batch.lone_tokens = len(b.Spans) == len(b.Tokens)
	for _, s := range b.Spans {
		for i := range s.Len {
			p.positions[s.Row+i] = int32(s.Pos + i)
		}
	}
	p.cutRuns(b)
	p.loadCarries(b)

	p.batch.query_count = C.int(len(b.Queries))
	for i := range b.Queries {
		q := &b.Queries[i]
		p.queries[i] = C.query{
			row: C.int(q.Row), target: C.int32_t(q.Target), logprobs: C.bool(q.Logprobs), top: C.int(q.Top),
			temperature: C.float(q.Temperature), top_p: C.float(q.TopP), min_p: C.float(q.MinP), top_k: C.int(min(q.TopK, 1<<30)),
			repetition: C.float(q.Repetition), frequency: C.float(q.Frequency), presence: C.float(q.Presence),
			biases: C.int(len(q.Bias)), bias: address[C.scored](q.Bias), counts: address[C.uint16_t](q.Counts),
			uniform: C.double(q.Uniform),

			allowed: address[C.uint32_t](q.Allowed), late_biases: C.int(len(q.LateBias)), late_bias: address[C.scored](q.LateBias),
			dynatemp_min: C.float(q.DynatempMin), dynatemp_max: C.float(q.DynatempMax), dynatemp_exponent: C.float(q.DynatempExponent),
			top_n_sigma: C.float(q.TopNSigma), top_a: C.float(q.TopA), typical_p: C.float(q.TypicalP), xtc_threshold: C.float(q.XTCThreshold),
		}
	}
}

// cutRuns shares attention out. Long runs reuse the most keys, so spans are cut
// only as finely as the threads need. If whole tokens are still too few, each
// context is cut as well, while there is room for its partial results.
func (p *Program) cutRuns(b *Batch) {
	wanted := 1
	if p.pool.threads > 1 {
		wanted = ceilDiv(tasksPerThread*p.pool.threads, p.kvHeads)
	}
	length := min(maxRunTokens, max(1, len(b.Tokens)/wanted))
	runs, splits, partials := p.runs[:0], p.splits[:0], 0
	for _, s := range b.Spans {
		for done := 0; done < s.Len; done += length {
			run := C.run{row: C.int(s.Row + done), tokens: C.int(min(length, s.Len-done)), slot: C.int(s.Slot), parts: 1}
			blocks := ceilDiv(s.Pos+done+1, C.BLOCK)
			if parts := min(blocks, ceilDiv(wanted, len(b.Tokens))); parts > 1 && partials+blocks <= p.partialBlocks {
				run.parts, run.partial = C.int(parts), C.int(partials)
				partials += blocks
				splits = append(splits, run)
			}
			for ; run.part < run.parts; run.part++ {
				runs = append(runs, run)
			}
		}
	}
	p.batch.run_count, p.batch.split_count = C.int(len(runs)), C.int(len(splits))
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
