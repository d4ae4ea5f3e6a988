package sched

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/llmd/llmd/engine/plan"
)

// drawConfig favours pools that are barely large enough. Only in a long context do prompts wait for each other.
func drawConfig(t *rapid.T) Config {
	context, seqs := rapid.OneOf(rapid.IntRange(20, 100), rapid.IntRange(20, 100), rapid.IntRange(300, 340)).Draw(t, "context"), rapid.IntRange(1, 5).Draw(t, "seqs")
	c := config(context, 0, seqs, 0)
	c.Plan.MaxQueries += rapid.IntRange(0, 10).Draw(t, "more queries")
	c.Plan.MaxStepTokens = c.Plan.MaxQueries + rapid.IntRange(0, 60).Draw(t, "more tokens")
	c.Plan.PrefixCaching = rapid.IntRange(0, 3).Draw(t, "caching") < 3
	c.Depth = rapid.IntRange(1, 3).Draw(t, "depth")
	c.Plan.Split.Layers = make([]int, rapid.IntRange(1, c.Depth).Draw(t, "stages"))
	c.Plan.States = rapid.SampledFrom([]int{0, 0, 0, 2, 3, 5, 30}).Draw(t, "states")
	c.Plan.Tables = nil
	for _, window := range rapid.SliceOfN(rapid.SampledFrom([]int{0, 2, 16, 17, 18, 40}), 1, 4).Draw(t, "windows") {
		c.Plan.Tables = append(c.Plan.Tables, plan.Table{Window: window})
	}
	c.Plan.Pages = c.Plan.Tables.Held(context, 0) + rapid.IntRange(0, 8*len(c.Plan.Tables)).Draw(t, "more pages")
	return c
}

// drawRequest often continues an earlier conversation, so that pages are shared.
func drawRequest(t *rapid.T, r *rig) Request {
	id, context := uint64(len(r.clients)), r.limits.MaxModelLen
	req := request(id, rapid.IntRange(1, context-1).Draw(t, "prompt"), rapid.IntRange(1, context).Draw(t, "max tokens"))
	if earlier := r.clients[rapid.Uint64Range(0, id).Draw(t, "continues")]; earlier != nil {
		copy(req.Prompt, slices.Concat(earlier.Prompt, earlier.Output, earlier.tokens()))
	}
	if rapid.IntRange(0, 9).Draw(t, "poisoned") == 9 {
		req.Prompt[rapid.IntRange(0, len(req.Prompt)-1).Draw(t, "poison")] = poison
	}
	req.Salt = rapid.SampledFrom([]string{"", "", "other"}).Draw(t, "user")
	req.Background = rapid.IntRange(0, 3).Draw(t, "background") == 3
	req.StopTokens = rapid.SliceOfN(rapid.Int32Range(1, poison-1), 0, 2).Draw(t, "stops")
	if rapid.IntRange(0, 2).Draw(t, "guided") == 2 {
		req.Guide = new(toyGuide)
	}
	if rapid.Bool().Draw(t, "logprobs") {
		req.Logprobs = Scoring{true, 2}
	}
	if rapid.Bool().Draw(t, "prompt logprobs") {
		req.PromptLogprobs, req.PromptScored = Scoring{true, 1}, rapid.IntRange(0, len(req.Prompt)-1).Draw(t, "scored")
	} else if rapid.Bool().Draw(t, "resumed") {
		req.Output = make([]int32, rapid.IntRange(0, min(req.MaxTokens, context-len(req.Prompt))-1).Draw(t, "output"))
	}
	return req
}

func TestEveryRequestGetsItsSoloAnswerWhateverHappensAround(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := newRig(t, drawConfig(t))
		r.gapWork, r.depthCost = rapid.SampledFrom([]float64{0, 300}).Draw(t, "pace"), 0.1
		add := func(t *rapid.T) { r.add(drawRequest(t, r)) }
		pick := func(t *rapid.T) uint64 { return rapid.Uint64Range(0, uint64(len(r.clients)-1)).Draw(t, "id") }
		for range 3 {
			add(t)
		}
		t.Repeat(map[string]func(*rapid.T){
			"add": add,
			"choices": func(t *rapid.T) {
				req := drawRequest(t, r)
				req.Prompt, req.Output, req.Guide = append(req.Prompt, make([]int32, max(0, r.limits.MaxModelLen-10-len(req.Prompt)))...), nil, nil
				for range 2 {
					r.add(req)
					req.ID, req.Sampling.Seed = req.ID+1, req.ID+1
				}
			},
			"launch":  func(*rapid.T) { r.launch() },
			"collect": func(*rapid.T) { r.collect() },
			"cancel":  func(t *rapid.T) { r.cancel(pick(t)) },
			"pause":   func(t *rapid.T) { r.Pause(pick(t)) },
			"resume":  func(t *rapid.T) { r.Resume(pick(t)) },
			"run": func(t *rapid.T) {
				for range rapid.IntRange(1, 30).Draw(t, "steps") {
					r.step()
				}
			},
		})
		// Those that are paused must hold nobody up.
		r.stepUntil(func() bool { return len(r.running)+len(r.waiting) == 0 })
		for id := range uint64(len(r.clients)) {
			r.Resume(id)
		}
		r.finishAll()
	})
}
