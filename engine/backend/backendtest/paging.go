package backendtest

import (
	"math"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/quant"
)

// withNaNToken makes the last token's embedding NaN, and with it all that follows that token.
func (f *fixture) withNaNToken() *fixture {
	return f.withRows(embeddings, func(token int, row func(int) []float32) {
		if token == f.vocab-1 {
			row(token)[0] = float32(math.NaN())
		}
	})
}

// poison fills the last n free pages for each table with NaN.
func (r *rig) poison(n int) {
	for i := range n {
		s := r.start(slices.Repeat([]int32{int32(r.vocab - 1)}, step.PageSize))
		for t := range s.pages {
			s.pages[t], s.borrowed = []int32{r.pool[len(r.pool)-1-i*len(s.pages)-t]}, 1
		}
		r.score(nil, span{s, step.PageSize})
		r.finish(s)
	}
}

// readsOnlyItsOwnPages batches a cache hit, a miss and a decode at every length,
// with NaN in all the memory that they should not read.
func (c Config) readsOnlyItsOwnPages(t *testing.T) {
	t.Run("auto", func(t *testing.T) { c.readsOnlyItsOwn(t, builtIn(t, "qwen2-mixed")) })
	for _, cache := range thinned(c, eightBitCaches, 0) {
		t.Run(string(cache), func(t *testing.T) {
			c := c.withCache(cache)
			c.SkipLong = true
			c.readsOnlyItsOwn(t, builtInWithCache(t, "qwen2-mixed", cache))
		})
	}
}

func (c Config) readsOnlyItsOwn(t *testing.T, f *fixture) {
	f, longest := f.withNaNToken(), 260
	if c.SkipLong {
		longest = pick(c, 130, 50)
	}
	r := c.open(t, f.checkpoint(t), size{context: longest, slots: 6, stepTokens: longest + 2*step.PageSize, cacheTokens: (3*pages(longest) + 2) * step.PageSize})

	kinds := []string{"hit", "miss", "decode"}
	texts, alone, got := make([][]int32, len(kinds)), make([][]row, len(kinds)), make([][]row, len(kinds))
	for i, kind := range kinds {
		texts[i] = f.text(kind, longest)
		s := r.start(texts[i])
		alone[i] = r.prefill(everyRow, s, longest)
		r.finish(s)
	}
	r.poison(len(r.pool) / len(r.plan.Tables))

	source, decode := r.start(texts[0]), r.start(texts[2])
	for length := 1; length <= longest; length++ {
		if nearEdge := (length+1)%step.PageSize <= 2; c.SkipLong && !nearEdge {
			continue
		}
		r.prefill(nil, source, length-1)
		r.prefill(nil, decode, length-1)
		hit, miss := r.startAfter(source, length-1), r.start(texts[1])
		last := func(_ *sequence, pos int) bool { return pos == length-1 }
		for i, row := range r.score(last, span{hit, length - hit.fed}, span{miss, length}, span{decode, 1}) {
			got[i] = append(got[i], row)
		}
		r.finish(hit, miss)
		r.poison(1 + pages(length))
	}
	for i, kind := range kinds {
		c.sameAsAlone(t, kind, f, got[i], alone[i])
	}
}

func (c Config) nanStaysInItsSequence(t *testing.T) {
	const length = 24
	f := builtIn(t, "qwen2-mixed").withNaNToken()
	r := c.open(t, f.checkpoint(t), size{context: 32, slots: 2, stepTokens: 64, cacheTokens: 64})
	s := r.start(f.Tokens[:length])
	alone := r.prefill(everyRow, s, length)
	r.finish(s)

	spoilt := f.text("spoilt", length)
	spoilt[3] = int32(f.vocab - 1)
	// The second round swaps the slots and the pages, so the healthy text inherits the NaNs.
	for _, sampling := range []step.Sampling{plain(), {Temperature: 1, TopK: 9, TopP: 0.9, MinP: 0.01, RepetitionPenalty: 1}} {
		sick, healthy := r.start(spoilt), r.start(f.Tokens[:length])
		sick.sampling = sampling
		var rows []row
		for _, n := range []int{length - 5, 1, 1, 1, 1, 1} {
			s := r.build(span{sick, n}, span{healthy, n})
			s.Queries = []step.Query{
				{Row: n - 1, Slot: sick.slot, Target: step.Draw, Logprobs: true, Top: 3},
				{Row: 2*n - 1, Slot: healthy.slot, Target: step.Draw},
			}
			r.run(s)
			if !s.Results[0].NonFinite || s.Results[0].Token != 0 || s.Results[1].NonFinite {
				t.Fatalf("at position %d the spoilt text gave token %d, NonFinite %t, and the healthy one NonFinite %t",
					sick.fed-1, s.Results[0].Token, s.Results[0].NonFinite, s.Results[1].NonFinite)
			}
			rows = append(rows, row{healthy, healthy.fed - 1, r.logits(1)})
		}
		c.sameAsAlone(t, "beside NaNs", f, rows, alone)
		r.finish(healthy, sick)
	}
}

// longestPromptInFullCache uses every page, table entry, query and row that the plan has.
func (c Config) longestPromptInFullCache(t *testing.T) {
	f, length := builtIn(t, "qwen2-mixed"), pick(c, 512, 64)
	r := c.open(t, f.checkpoint(t), size{context: length, slots: 1, stepTokens: length / 2, cacheTokens: length})
	s := r.start(f.text("longest", length))
	for s.fed < length {
		st := r.build(span{s, r.plan.MaxStepTokens})
		for i := len(st.Tokens) - r.plan.MaxQueries; i < len(st.Tokens); i++ {
			target := step.Draw
			if next := st.Spans[0].Pos + i + 1; next < length {
				target = s.tokens[next]
			}
			st.Queries = append(st.Queries, step.Query{Row: i, Slot: s.slot, Target: target, Logprobs: true, Top: step.MaxTop})
		}
		r.run(st)
		for i, q := range st.Queries {
			checkResult(t, st.Results[i], r.logits(i), q, s.sampling, nil, s.tokens, nil)
		}
	}
}

// farPages puts keys and values past element 2^31 of the cache, however it is laid out.
func (c Config) farPages(t *testing.T) {
	t.Run("auto", c.farPagesOfOneCache)
	t.Run("fp8", c.withCache(quant.E4M3).farPagesOfOneCache)
}

func (c Config) farPagesOfOneCache(t *testing.T) {
	const length, headDim = 40, 128
	f := builtIn(t, "long-llama3")
	r := c.open(t, f.checkpoint(t), size{context: length, slots: 1, stepTokens: length, cacheTokens: 1<<31/headDim + 4*step.PageSize})
	runOn := func(pages ...int32) []row {
		s := r.start(f.Tokens[:length])
		s.pages[0], s.borrowed = pages, len(pages)
		defer r.finish(s)
		return append(r.prefill(everyRow, s, length-1), r.score(everyRow, span{s, 1})...)
	}
	last := int32(r.plan.Pages - 1)
	near := runOn(0, 1, 2)
	sameBits(t, "far pages", runOn(last, last-1, last-2), byPosition(near))
}
