package sched

import (
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/plan"
)

// windowedRig has three tables with a window of 64 for one without.
func windowedRig(t *testing.T, pages int) *rig {
	c := config(2048, pages, 16, 64)
	c.Plan.Tables = plan.Tables{{Window: 64}, {Window: 64}, {Window: 64}, {}}
	return newRig(t, c)
}

func TestOnePoolServesALongTextOrManyShortOnes(t *testing.T) {
	r := windowedRig(t, 128+3*5) // 512 would hold the long one in every table
	r.answer(request(100, 2000, 48))
	for id := range uint64(10) {
		r.add(request(id, 20, 12))
	}
	r.steps(6)
	running := r.Stats().Running
	if r.finishAll(); running != 10 || r.Stats().Preemptions != 0 {
		t.Errorf("%d short texts ran at once, with %d preemptions", running, r.Stats().Preemptions)
	}
}

// Each long text here passes more pages than the pool has to spare.
func TestAChatsWindowsOutlastLongAnswersAndOthersPrompts(t *testing.T) {
	r := windowedRig(t, 640)
	chat := r.answer(request(0, 300, 1500))
	r.answer(request(1, 2000, 1))
	rewritten := chat.Prompt[:len(chat.Prompt)-5]
	r.answer(after(2, rewritten, 30, 1)).wantCached(t, "a turn without the answer's thinking", 288, 288)
	r.answer(after(3, slices.Concat(chat.Prompt, chat.tokens()), 30, 1)).wantCached(t, "a tool's result", 1792, 1792)
	r.answer(after(4, chat.Prompt[:200], 30, 1)).wantCached(t, "a replaced message", 192, 192)
	r.finishAll()
}

func TestTheWindowOfASharedPrefixOutlastsWhatFollowsIt(t *testing.T) {
	r, system := windowedRig(t, 400), request(100, 200, 1).Prompt
	for id, want := range []int{0, 0, 192, 192} {
		r.answer(after(uint64(id), system, 1800, 1)).wantCached(t, "a prompt", want, want)
	}
}

func TestWithWindowsAloneTheFirstOutlastsWhatFollowsIt(t *testing.T) {
	c := config(2048, 80, 4, 64)
	c.Plan.Tables[0].Window = 128
	r, system := newRig(t, c), request(100, 100, 1).Prompt
	for id, want := range []int{0, 96, 96} {
		r.answer(after(uint64(id), system, 1800, 1)).wantCached(t, "a prompt", want, want)
	}
}

func TestACacheWithRoomHitsBehindAnyWindow(t *testing.T) {
	r := windowedRig(t, 600)
	first := r.answer(request(0, 1500, 1))
	r.answer(after(1, first.Prompt[:400], 10, 1)).wantCached(t, "an early edit", 400, 400)
	r.finishAll()
}

func TestAWindowedPromptWaitsForRoomToPrefillInWholeSteps(t *testing.T) {
	r := windowedRig(t, 150)
	r.add(request(0, 1000, 8))
	r.stepUntil(func() bool { return len(r.clients[0].drawn) > 0 })
	before := r.Stats().Steps
	if r.answer(request(1, 850, 1)); r.Stats().Steps-before > 8+850/64+1 {
		t.Errorf("the prompt took %d steps", r.Stats().Steps-before)
	}
}
