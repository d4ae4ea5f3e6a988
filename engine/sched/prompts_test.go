package sched

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/step"
)

// timed is a device whose attention costs other than the scheduler guesses.
func timed(st *step.Step) {
	st.Busy = 4 * time.Millisecond
	for _, span := range st.Spans {
		st.Busy += time.Duration(span.Len * (22_000 + span.Pos + span.Len/2))
	}
}

func TestPromptsKeepTheStepsOfStreamsShort(t *testing.T) {
	for _, background := range []bool{false, true} {
		s := mustNew(t, config(32768, 8192, 64, 4096))
		for id := range uint64(32) {
			req := request(id, 128, 1000)
			req.Background = background
			mustAdd(t, s, req)
		}
		turn(s, timed)
		for id, length := range []int{8192, 8192, 30000, 8192} {
			req := request(uint64(100+id), length, 1)
			req.Background = background
			mustAdd(t, s, req)
		}
		var took []time.Duration
		for len(s.live) > 32 {
			turn(s, func(st *step.Step) { timed(st); took = append(took, st.Busy) })
		}
		slices.Sort(took)
		median, longest := took[len(took)/2], took[len(took)-1]
		if background && median < 2*streamGap || !background && (median < streamGap*3/4 || longest > streamGap*5/4) {
			t.Errorf("background %v: the median step took %v, and the longest %v", background, median, longest)
		}
	}
}

func TestTurnsOfLongChatsKeepTheStepsOfStreamsShort(t *testing.T) {
	s, history := mustNew(t, config(65536, 8192, 64, 4096)), request(100, 48000, 1)
	mustAdd(t, s, request(0, 128, 1000))
	mustAdd(t, s, history)
	for len(s.live) > 1 {
		turn(s, timed)
	}
	for id := range uint64(20) {
		mustAdd(t, s, after(1+id, history.Prompt, 200, 1))
	}
	for len(s.live) > 1 {
		turn(s, func(st *step.Step) {
			if timed(st); st.Busy > streamGap*5/4 {
				t.Errorf("a step of %d tokens took %v", len(st.Tokens), st.Busy)
			}
		})
	}
}

func TestDepthCostsLessWhereLayersHaveWindows(t *testing.T) {
	for window, want := range map[int]float64{0: 1.0 / 16000, 1024: 0} {
		var p op.Program
		p.Attend(p.Linear(op.Value{}, &op.Matrix{Rows: 53248, Cols: 4096}), op.Attention{Heads: 32, HeadDim: 128, Window: window})
		if got := DepthCost(&p); math.Abs(got-want) > want/100 {
			t.Errorf("a layer of an 8B with the window %d: %g", window, got)
		}
	}
}

func TestAShortPromptPassesItsUsersLongOnes(t *testing.T) {
	r := newRig(t, config(1024, 512, 8, 32))
	turnBefore := request(50, 600, 1)
	r.add(turnBefore)
	r.finishAll()
	long := r.crowd(0, 3, "", false, 1000, 1)
	r.steps(2)
	nextTurn := request(51, 610, 1)
	copy(nextTurn.Prompt, turnBefore.Prompt)
	medium, short, cached := r.add(request(100, 300, 1)), r.add(request(101, 10, 1)), r.add(nextTurn)
	r.steps(4)
	if len(short.drawn) == 0 || len(cached.drawn) == 0 {
		t.Errorf("the short prompt has %d tokens, and the one that is mostly cached %d", len(short.drawn), len(cached.drawn))
	}
	r.steps(20)
	if len(medium.drawn) == 0 {
		t.Error("a prompt of several steps waits")
	}
	r.crowd(200, 500, "", false, 15, 1)
	r.steps(2 * 1000 / 15)
	if long[0].finish != Length {
		t.Error("a stream of short prompts starves the long one")
	}
}

func TestOnlyWaitsBetweenStepsCountAsStalls(t *testing.T) {
	s := mustNew(t, config(64, 8, 2, 16))
	for id := range uint64(2) {
		mustAdd(t, s, request(id, 4, 3))
		for len(s.live) > 0 {
			turn(s, func(st *step.Step) { st.Busy, st.Idle = 100, 1 })
		}
	}
	if stats := s.Stats(); stats.Busy != 600 || stats.Stalled != 4 {
		t.Errorf("two runs of three steps were busy for %v, and stalled for %v", stats.Busy, stats.Stalled)
	}
}
