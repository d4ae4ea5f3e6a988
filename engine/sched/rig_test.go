package sched

import (
	"slices"

	"pgregory.net/rapid"

	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
)

// config describes a model with full attention, and a back end with two steps in flight.
func config(context, pages, seqs, stepTokens int) Config {
	return Config{
		Plan: &plan.Plan{
			Limits: plan.Limits{MaxModelLen: context, MaxSeqs: seqs, MaxStepTokens: stepTokens, MaxQueries: seqs},
			Pages:  pages, Tables: plan.Tables{{}}, PrefixCaching: true,
		},
		Vocab: vocab, Depth: 2, DepthCost: 1.0 / 16384,
	}
}

// request has a prompt that no other id shares, and draws with its id as the seed.
func request(id uint64, promptLen, maxTokens int) Request {
	prompt := make([]int32, promptLen)
	for i := range prompt {
		prompt[i] = int32(mix(id, uint64(i)) % poison)
	}
	return Request{ID: id, Prompt: prompt, MaxTokens: maxTokens, Sampling: step.Sampling{Temperature: 1, TopP: 1, RepetitionPenalty: 1, Seed: id}}
}

func mustNew(t rapid.TB, c Config) *Scheduler {
	t.Helper()
	s, err := New(c)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func mustAdd(t rapid.TB, s *Scheduler, r Request) {
	t.Helper()
	if finish, err := s.Add(r); err != nil || finish != Unfinished {
		t.Fatalf("adding request %d: finish %d, %v", r.ID, finish, err)
	}
}

type client struct {
	Request
	outcome
	cached    int
	cancelled bool
}

// rig joins a scheduler to the toy device, and keeps what each request is told.
type rig struct {
	*Scheduler
	t       rapid.TB
	device  *device
	clients map[uint64]*client
	// held has been launched, and waits to be steered.
	held *step.Step
}

func newRig(t rapid.TB, c Config) *rig {
	return &rig{Scheduler: mustNew(t, c), t: t, device: newDevice(t, c), clients: map[uint64]*client{}}
}

func (r *rig) add(request Request) *client {
	mustAdd(r.t, r.Scheduler, request)
	r.clients[request.ID] = &client{Request: request}
	return r.clients[request.ID]
}

func (r *rig) cancel(id uint64) {
	r.Cancel(id)
	r.clients[id].cancelled = true
}

func (r *rig) launch() bool {
	if r.held != nil && !r.CanSteer() {
		return false
	} else if r.held != nil {
		r.Steer()
		r.held = nil
	}
	s := r.Plan()
	if s == nil {
		return false
	}
	if r.device.launch(s); len(s.Steers) > 0 {
		r.held = s
	}
	r.device.require(r.stages == 1 || !slices.Contains(s.Tokens, step.Pending), "a pipeline gets no pending token")
	for _, q := range r.flights[(r.oldest+r.inFlight-1)%len(r.flights)].seqs {
		r.device.require(!q.paused && !q.ended, "no work starts for a request that is paused or over")
		r.device.require(q.known()-q.promptLen <= q.MaxTokens, "no token past the limit is drawn")
	}
	return true
}

func (r *rig) collect() bool {
	s := r.Oldest()
	if s == nil {
		return false
	}
	if s == r.held {
		r.Steer()
		r.held = nil
	}
	r.device.collect(s)
	for _, e := range r.Commit() {
		c := r.clients[e.ID]
		if c.cancelled || c.finish != Unfinished {
			r.t.Fatalf("request %d got an event after its end", e.ID)
		}
		for _, result := range e.Scored {
			c.scored = append(c.scored, result.Scored)
		}
		for _, result := range e.Drawn {
			c.drawn = append(c.drawn, result.Scored)
		}
		c.finish, c.cached = e.Finish, e.CachedTokens
	}
	r.audit()
	return true
}

// audit checks that each slot has one owner, and that no page is held beyond their needs.
func (r *rig) audit() {
	owners := map[*sequence]bool{}
	for _, q := range slices.Concat(r.running, r.paused) {
		owners[q] = true
	}
	for i := range r.inFlight {
		for _, q := range r.flights[(r.oldest+i)%len(r.flights)].seqs {
			owners[q] = true
		}
	}
	slots, most := slices.Clone(r.freeSlots), 0
	for q := range owners {
		slots = append(slots, q.slot)
		most += r.device.Plan.Tables.Held(max(len(q.tokens), q.scheduled), q.flights*r.limits.MaxStepTokens)
	}
	slices.Sort(slots)
	r.device.require(len(slots) == r.limits.MaxSeqs && len(slices.Compact(slots)) == r.limits.MaxSeqs, "each slot is free or has one owner")
	r.device.require(r.Stats().PagesUsed <= int64(most), "only sequences with a slot hold pages, and behind a window none")
}

// step is one turn of a worker's loop. It reports whether there was work.
func (r *rig) step() bool {
	for r.launch() {
	}
	return r.collect()
}

func (r *rig) stepUntil(done func() bool) {
	for !done() {
		if !r.step() || r.Stats().Steps > 100_000 {
			r.t.Fatalf("the scheduler is stuck at %+v", r.Stats())
		}
	}
}

// finishAll runs to the end, where each request must have had its solo answer and nothing may be held.
func (r *rig) finishAll() {
	r.stepUntil(func() bool { return len(r.live) == 0 && r.Oldest() == nil })
	if stats := r.Stats(); stats.PagesUsed+stats.Running+stats.Waiting != 0 || len(r.shares) != 0 {
		r.t.Fatalf("an idle scheduler has %+v", stats)
	}
	for id, c := range r.clients {
		want := solo(r.device.Config, c.Request)
		if c.cancelled && c.finish == Unfinished {
			if want.finish == NonFinite {
				continue
			}
			want = outcome{scored: want.scored[:len(c.scored)], drawn: want.drawn[:len(c.drawn)]}
		}
		if c.finish != want.finish || !slices.Equal(c.drawn, want.drawn) || (want.finish != NonFinite && !slices.Equal(c.scored, want.scored)) {
			r.t.Fatalf("request %d got\n%+v, but alone it gets\n%+v", id, c.outcome, want)
		}
	}
}
