package sched

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
)

// turn runs a step on a device that costs nothing, and draws token 0 unless fill says otherwise.
func turn(s *Scheduler, fill func(*step.Step)) []Event {
	for s.Plan() != nil {
	}
	if fill != nil {
		fill(s.Oldest())
	}
	return s.Commit()
}

func TestAnyStopTokenEndsTheOutputAndLaterDrawsAreDropped(t *testing.T) {
	s, req := mustNew(t, config(64, 4, 1, 16)), request(1, 3, 10)
	req.StopTokens = []int32{2, 7}
	mustAdd(t, s, req)
	var got []int32
	var finish Finish
	for _, token := range []int32{5, 7, 9} {
		for _, e := range turn(s, func(st *step.Step) { st.Results[0].Token = token }) {
			got, finish = append(got, e.Drawn[0].Token), e.Finish
		}
	}
	if !slices.Equal(got, []int32{5, 7}) || finish != Stopped || s.Plan() != nil {
		t.Errorf("got %v and finish %d, want [5 7], a stop and no more work", got, finish)
	}
}

func TestNonFiniteLogitsEndOneRequestWhosePagesAreNotCached(t *testing.T) {
	r := newRig(t, config(128, 32, 4, 16))
	broken := request(1, 70, 5)
	broken.Prompt[20] = poison // in a chunk that asks for no logits
	failed, neighbour := r.add(broken), r.add(request(2, 30, 40))
	r.finishAll()
	broken.ID = 3
	again := r.add(broken)
	r.finishAll()
	if failed.finish != NonFinite || neighbour.finish != Length || again.cached != 0 {
		t.Errorf("the finishes are %d and %d, and a retry found %d tokens cached", failed.finish, neighbour.finish, again.cached)
	}
}

func TestASeedDrawsAlikeAloneInCompanyAndAfterPreemption(t *testing.T) {
	var answers [][]int32
	for _, c := range []struct{ neighbours, pages, preemptions int }{{0, 4, 0}, {3, 16, 0}, {1, 4, 1}} {
		r := newRig(t, config(64, c.pages, 4, 64))
		for id := range c.neighbours {
			r.add(request(uint64(10+id), 10, 50))
		}
		seeded := r.add(request(5, 10, 32))
		r.finishAll()
		answers = append(answers, seeded.tokens())
		if got := r.Stats().Preemptions; got != int64(c.preemptions) || len(answers[0]) != 32 || !slices.Equal(seeded.tokens(), answers[0]) {
			t.Errorf("%+v: %d preemptions, and the draws are %v", c, got, answers)
		}
	}
}

func TestTwoRequestsThatOutgrowTheCacheFinishAfterOnePreemption(t *testing.T) {
	for _, caching := range []bool{true, false} {
		c := config(8*step.PageSize, 10, 2, step.PageSize)
		c.Plan.PrefixCaching = caching
		r := newRig(t, c)
		r.add(request(1, 32, 96))
		r.add(request(2, 32, 96))
		r.finishAll()
		if got := r.Stats().Preemptions; got != 1 {
			t.Errorf("prefix caching %v: %d preemptions", caching, got)
		}
	}
}

func TestADecodeAndEndlessPromptsAllAdvanceEveryStep(t *testing.T) {
	const budget = 512
	for _, window := range []int{0, 256} {
		c := config(4096, 1024, 4, budget)
		if c.Plan.Tables[0].Window = window; window > 0 {
			c.Plan.Pages = (4*window + 2*budget) / step.PageSize
		}
		s := mustNew(t, c)
		mustAdd(t, s, request(0, 1, 4000))
		for id := range uint64(30) {
			mustAdd(t, s, request(id+1, 4000, 1))
		}
		for i := range 200 {
			tokens := 0
			events := turn(s, func(st *step.Step) { tokens = len(st.Tokens) })
			if tokens != budget || !slices.ContainsFunc(events, func(e Event) bool { return e.ID == 0 }) {
				t.Fatalf("window %d: step %d ran %d tokens, and yielded %+v", window, i, tokens, events)
			}
		}
	}
}

func TestAFullHouseOfDecodesLeavesAPromptItsToken(t *testing.T) {
	r := newRig(t, config(200, 64, 4, 4))
	for id := range uint64(3) {
		r.add(request(id, 1, 150))
	}
	prompt := r.add(request(9, 40, 1))
	r.stepUntil(func() bool { return prompt.finish != Unfinished })
	if got := r.Stats().Steps; got != 40 {
		t.Errorf("a prompt of 40 tokens took %d steps", got)
	}
}

func TestCancellingStopsWorkWithinTwoStepsAndFreesEveryPage(t *testing.T) {
	for phase, steps := range map[string]int{"queued": 0, "in prefill": 2, "in decode": 10} {
		r := newRig(t, config(256, 16, 2, 16))
		r.add(request(1, 100, 100))
		for range steps {
			r.step()
			r.launch()
		}
		r.cancel(1)
		r.step()
		r.step()
		if stats := r.Stats(); r.step() || stats.PagesUsed+stats.Running+stats.Waiting != 0 {
			t.Errorf("%s: work goes on, with %+v", phase, stats)
		}
	}
}

func TestAPausedRequestKeepsItsPagesUntilAnotherNeedsThem(t *testing.T) {
	r := newRig(t, config(128, 8, 2, 64))
	slow := r.add(request(1, 60, 60))
	r.step()
	r.Pause(1)
	for id, prompt := range []int{10, 100} {
		other := r.add(request(uint64(2+id), prompt, 5))
		r.stepUntil(func() bool { return other.finish != Unfinished })
		if got := r.Stats().Preemptions; got != int64(id) || len(slow.drawn) != 2 {
			t.Errorf("beside a prompt of %d: %d preemptions, and %d tokens", prompt, got, len(slow.drawn))
		}
	}
	r.Resume(1)
	r.finishAll()
}

func TestWhatARepeatedPromptFindsCached(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*Request, []int32)
		want   int
	}{
		"all but the last token's page": {func(*Request, []int32) {}, 48},
		"the answer too":                {func(r *Request, answer []int32) { r.Prompt = slices.Concat(r.Prompt, answer) }, 80},
		"nothing of another user":       {func(r *Request, _ []int32) { r.Salt = "other" }, 0},
		"nothing of another adapter":    {func(r *Request, _ []int32) { r.SpareHash = "other" }, 0},
		"no row that wants a score":     {func(r *Request, _ []int32) { r.PromptLogprobs.Wanted = true }, 0},
		"rows that have had one":        {func(r *Request, _ []int32) { r.PromptLogprobs.Wanted, r.PromptScored = true, 40 }, 32},
	} {
		r, req := newRig(t, config(128, 32, 2, 32)), request(1, 64, 20)
		first := r.add(req)
		r.finishAll()
		req.ID = 2
		c.change(&req, first.tokens())
		second := r.add(req)
		r.finishAll()
		if second.cached != c.want || r.Stats().CachedTokens != int64(c.want) {
			t.Errorf("%s: %d tokens, want %d", name, second.cached, c.want)
		}
	}
}

func TestAWindowedModelRunsALongContextInThreePages(t *testing.T) {
	c := config(1000, 3, 1, 64)
	c.Plan.Tables[0].Window = 32
	r := newRig(t, c)
	long := r.add(request(1, 700, 1000))
	r.finishAll()
	if len(long.drawn) != 300 {
		t.Errorf("got %d tokens, want the 300 that fill the context", len(long.drawn))
	}
}

func TestAResumedRequestThatIsCompleteRunsNothing(t *testing.T) {
	s := mustNew(t, config(16, 1, 1, 16))
	for _, c := range []struct {
		prompt, maxTokens int
		output            []int32
		want              Finish
	}{{4, 9, []int32{1, 7}, Stopped}, {4, 2, []int32{1, 2}, Length}, {14, math.MaxInt, []int32{1, 2}, Length}} {
		req := request(1, c.prompt, c.maxTokens)
		req.Output, req.StopTokens = c.output, []int32{7}
		if finish, err := s.Add(req); finish != c.want || err != nil || s.Plan() != nil {
			t.Errorf("%+v: finish %d, %v", c, finish, err)
		}
	}
}

func TestInvalidRequestsAreRefusedByName(t *testing.T) {
	r, nan := newRig(t, config(64, 8, 2, 16)), float32(math.NaN())
	r.add(request(1, 10, 10))
	for want, spoil := range map[string]func(*Request){
		"id 1 is in use":       func(r *Request) { r.ID = 1 },
		"prompt is empty":      func(r *Request) { r.Prompt = nil },
		"64 tokens leave no":   func(r *Request) { r.Prompt = make([]int32, 64) },
		"65 tokens leave no":   func(r *Request) { r.Output = make([]int32, 55) },
		"token id 50":          func(r *Request) { r.Prompt[3] = vocab },
		"token id -1":          func(r *Request) { r.Output = []int32{-1} },
		"bias: token id 50":    func(r *Request) { r.Sampling.Bias = []step.Bias{{Token: vocab}} },
		"token 0 must be":      func(r *Request) { r.Sampling.Bias = make([]step.Bias, 2) },
		"token 3 must be":      func(r *Request) { r.Sampling.Bias = []step.Bias{{Token: 3, Value: nan}} },
		"bias has 1025 tokens": func(r *Request) { r.Sampling.Bias = make([]step.Bias, 1025) },
		"1025 stop tokens":     func(r *Request) { r.StopTokens = make([]int32, 1025) },
		"max tokens is 0":      func(r *Request) { r.MaxTokens = 0 },
		"logprobs is 21":       func(r *Request) { r.PromptLogprobs.Top = 21 },
		"had 10 scored":        func(r *Request) { r.PromptScored = 10 },
		"temperature is +Inf":  func(r *Request) { r.Sampling.Temperature = float32(math.Inf(1)) },
		"top-k is -1":          func(r *Request) { r.Sampling.TopK = -1 },
		"top-p is 0":           func(r *Request) { r.Sampling.TopP = 0 },
		"min-p is 2":           func(r *Request) { r.Sampling.MinP = 2 },
		"repetition penalty":   func(r *Request) { r.Sampling.RepetitionPenalty = 0 },
		"presence penalty":     func(r *Request) { r.Sampling.PresencePenalty = nan },
	} {
		req := request(2, 10, 10)
		spoil(&req)
		if _, err := r.Add(req); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	r.finishAll()
}

// decoding returns a scheduler with 256 sequences in decode, each good for outputRoom steps.
func decoding(t testing.TB) *Scheduler {
	c := config(2048, 256*128, 256, 8192)
	c.Plan.Tables = append(c.Plan.Tables, plan.Table{Window: 32})
	s := mustNew(t, c)
	for id := range uint64(256) {
		mustAdd(t, s, request(id, 1+int(id)%32, outputRoom))
	}
	turn(s, nil)
	return s
}

func TestStepsAllocateNothing(t *testing.T) {
	s := decoding(t)
	// A run of many steps, so that a rare allocation is not rounded away.
	allocs := testing.AllocsPerRun(1, func() {
		for range 100 {
			if len(turn(s, nil)) != 256 {
				t.Fatal("a sequence did not advance")
			}
		}
	})
	if allocs != 0 {
		t.Errorf("100 steps allocate %v times", allocs)
	}
}

func BenchmarkDecodeStepOf256(b *testing.B) {
	b.ReportAllocs()
	s := decoding(b)
	for b.Loop() {
		if turn(s, nil); s.totals.Steps == outputRoom-2 {
			b.StopTimer()
			s = decoding(b)
			b.StartTimer()
		}
	}
}
