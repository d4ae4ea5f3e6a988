package sched

import (
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/step"
)

// recur passes a cell through the toy model's recurrent layer, if it has one.
func recur(c Config, state *uint64, cell uint64) uint64 {
	if c.Plan.States == 0 {
		return cell
	}
	*state = mix(*state, cell)
	return *state
}

// toyState has the number of the step that last used it, and that span's slot.
type toyState struct {
	value      uint64
	step, slot int
}

func (d *device) startOf(span step.Span) uint64 {
	if d.Plan.States == 0 || span.Pos == 0 {
		return 0
	}
	state, written := d.states[span.From]
	d.require(written, "a span starts from a state that was written")
	d.states[span.From] = toyState{state.value, d.collected, span.Slot}
	return state.value
}

// keep writes the states that follow a span's i-th token.
func (d *device) keep(s *step.Step, span step.Span, i int, value uint64) {
	write := func(id int32) {
		last, used := d.states[id]
		d.require(!used || last.slot == span.Slot || last.step < d.collectedAtLaunch[d.collected], "a state in flight is not reused")
		d.states[id] = toyState{value, d.collected, span.Slot}
	}
	if snapshot := s.SnapshotAt(span.Row + i); snapshot != nil {
		d.require(snapshot.State != span.To && snapshot.State != span.From, "a snapshot has a state of its own")
		write(snapshot.State)
	}
	if d.Plan.States > 0 && i == span.Len-1 {
		write(span.To)
	}
}

func hybridRig(t *testing.T, states int) *rig {
	c := config(4096, 2048, 8, 256)
	c.Plan.States = states
	return newRig(t, c)
}

// after is a request that starts with those tokens, and then has some of its own.
func after(id uint64, shared []int32, own, maxTokens int) Request {
	r := request(id, own, maxTokens)
	r.Prompt = slices.Concat(shared, r.Prompt)
	return r
}

// answer runs a request to its end, with all else that has been added.
func (r *rig) answer(req Request) *client {
	c := r.add(req)
	r.stepUntil(func() bool { return len(r.live) == 0 && r.Oldest() == nil })
	return c
}

func (c *client) wantCached(t *testing.T, what string, least, most int) {
	t.Helper()
	if c.cached < least || c.cached > most {
		t.Errorf("%s found %d tokens in the cache, and should find from %d to %d", what, c.cached, least, most)
	}
}

func TestEachTurnOfAChatStartsNearTheEndOfTheLastPrompt(t *testing.T) {
	const rewritten = 5 // Qwen's template drops the opening of the answer's thinking
	r := hybridRig(t, 3)
	last := r.answer(request(0, 100, 70))
	for turn := uint64(1); turn <= step.PageSize; turn++ { // prompts end at every place in a page
		shared := last.Prompt[:len(last.Prompt)-rewritten]
		last = r.answer(after(turn, shared, step.PageSize+rewritten+1, 70))
		last.wantCached(t, "a turn", len(shared)-20, len(shared))
	}
	r.finishAll()
}

func TestAToolsResultStartsNearTheEndOfItsCall(t *testing.T) {
	r := hybridRig(t, 8)
	other := r.answer(request(0, 100, 1))
	call := r.answer(request(1, 100, 900))
	r.answer(after(2, slices.Concat(call.Prompt, call.tokens()), 30, 1)).wantCached(t, "the result", 1000-64, 1000)
	r.answer(after(3, other.Prompt, 30, 1)).wantCached(t, "a chat from before the long answer", 80, 100)
	r.finishAll()
}

func TestAPrefixThatTwoPromptsShareServesTheThird(t *testing.T) {
	r, system := hybridRig(t, 8), request(100, 200, 1).Prompt
	for id, want := range []int{0, 0, 192, 192} {
		r.answer(after(uint64(id), system, 100, 1)).wantCached(t, "a prompt", want, want)
	}
	r.finishAll()
}

func TestAnEditCostsAboutFourTimesWhatFollowsIt(t *testing.T) {
	for _, following := range []int{30, 500, 600, 2000} {
		r := hybridRig(t, 16)
		kept := r.answer(request(0, 3000, 1)).Prompt[:3000-following]
		r.answer(after(1, kept, 10, 1)).wantCached(t, "an edit", 3000-max(4*following, 540), len(kept))
	}
}

func TestChoicesPrefillTheirPromptOnce(t *testing.T) {
	prompt := request(100, 600, 1).Prompt
	for name, r := range map[string]*rig{"recurrent": hybridRig(t, 8), "full": hybridRig(t, 0), "windowed": windowedRig(t, 400)} {
		var choices []*client
		for id := range uint64(4) {
			choices = append(choices, r.add(after(id, prompt, 0, 20)))
		}
		r.finishAll()
		for _, c := range choices[1:] {
			c.wantCached(t, "a later choice in a "+name+" model", 592, 592)
		}
	}
}

func TestChoicesThatWaitHoldUpNoOtherRequest(t *testing.T) {
	r := newRig(t, config(512, 512, 16, 2048))
	for id := range uint64(12) {
		r.add(after(id, request(100+id/2, 300, 1).Prompt, 0, 5))
	}
	r.steps(2)
	if stats := r.Stats(); stats.Running != 12 || stats.CachedTokens != 6*288 {
		t.Errorf("after two steps of six requests with two choices: %+v", stats)
	}
	r.finishAll()
}

func TestNobodyWaitsForAPromptInTheBackground(t *testing.T) {
	r, slow := hybridRig(t, 8), request(0, 2000, 1)
	slow.Background = true
	r.add(request(1, 1, 200))
	behind := r.add(slow)
	r.steps(2)
	urgent := r.add(after(2, slow.Prompt, 10, 1))
	if r.steps(12); urgent.finish != Length || behind.finish != Unfinished {
		t.Errorf("the foreground's finish is %d, and the background's %d", urgent.finish, behind.finish)
	}
}

func TestAPreemptedAnswerDoesNotPrefillItsPromptAgain(t *testing.T) {
	c := config(512, 40, 2, 256)
	c.Plan.States = 16
	r, prefilled := newRig(t, c), 0
	r.add(request(0, 250, 90))
	r.add(request(1, 250, 90))
	for len(r.live) > 0 {
		for r.launch() {
		}
		prefilled += len(r.Oldest().Tokens)
		r.collect()
	}
	if r.finishAll(); r.Stats().Preemptions == 0 || prefilled > 2*340+100 {
		t.Errorf("%d preemptions made two texts of 340 tokens cost %d", r.Stats().Preemptions, prefilled)
	}
}

func TestStatesLimitTheBatchAndAllComeBack(t *testing.T) {
	r := hybridRig(t, 3)
	for round := range uint64(3) {
		for id := range uint64(6) {
			r.add(request(6*round+id, 40, 100))
		}
		r.steps(10)
		if running := r.Stats().Running; running != 3 {
			t.Errorf("%d sequences run on 3 states", running)
		}
		r.cancel(6 * round)
		r.finishAll()
	}
}
