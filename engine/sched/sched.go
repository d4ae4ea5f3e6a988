// Package sched decides what each step computes. It is a pure state machine:
// it reads no clock, takes no lock and touches no device.
//
// The caller launches every step that [Scheduler.Plan] returns, collects
// [Scheduler.Oldest], and calls [Scheduler.Commit]. A step that has Steers is
// the last to be planned until [Scheduler.CanSteer], and [Scheduler.Steer] has filled
// them in. Requests may be added, paused and cancelled between any two of those calls.
package sched

import (
	"fmt"
	"slices"
	"time"

	"github.com/llmd/llmd/engine/kv"
	"github.com/llmd/llmd/engine/plan"
)

// outputRoom is the output that a sequence has room for at first. Past it, its slices double.
const outputRoom = 1024

// Config describes the model and the back end.
type Config struct {
	Plan  *plan.Plan
	Vocab int
	// Depth is the most steps in flight.
	Depth int
	// DepthCost is the model's [DepthCost].
	DepthCost float64
}

// Stats describes a scheduler's load, and totals its work.
type Stats struct {
	// Running counts requests with a slot, paused or not; Waiting counts the rest.
	Running, Waiting      int64
	PagesUsed, PagesTotal int64
	Steps, Preemptions    int64
	// CachedTokens is the part of PromptTokens that the prefix cache served.
	PromptTokens, CachedTokens, OutputTokens int64
	// Busy is the device's time in steps, and Stalled its time between steps while it had requests to run.
	Busy, Stalled time.Duration
}

// Scheduler serves each user's requests in the order of their arrival.
type Scheduler struct {
	limits plan.Limits
	vocab  int
	stages int
	cache  *kv.Cache

	live     map[uint64]*sequence
	arrivals uint64
	shares   map[owner]*share
	// Sequences in running and paused have a slot. A paused one without is in no queue.
	running, paused, waiting queue
	freeSlots                []int
	// aside holds the waiting sequences that the step being planned passes over.
	aside []*sequence
	// draining counts evicted sequences whose slot and pages a step in flight still uses.
	draining int

	// flights is a ring, of which inFlight entries from oldest on are in use.
	flights          []flight
	oldest, inFlight int
	events           []Event
	totals           Stats
	// gapWork is the work of prompts that fits in streamGap, and 0 until a step has been timed.
	gapWork   float64
	depthCost float64
	// wanted says that work was left when the last step ended.
	wanted bool
}

// New returns a scheduler with no request.
func New(c Config) (*Scheduler, error) {
	l := c.Plan.Limits
	if c.Depth < 1 || l.MaxSeqs < 1 || l.MaxQueries < l.MaxSeqs || l.MaxStepTokens < l.MaxQueries {
		return nil, fmt.Errorf("no step can be planned under the limits %+v with %d in flight", l, c.Depth)
	}
	cache, err := kv.New(c.Plan)
	if err != nil {
		return nil, err
	}
	s := &Scheduler{
		limits: l, vocab: c.Vocab, stages: c.Plan.Split.Stages(), depthCost: c.DepthCost, cache: cache,
		live: map[uint64]*sequence{}, shares: map[owner]*share{}, events: make([]Event, 0, l.MaxSeqs), aside: make([]*sequence, 0, lookAhead),
	}
	for slot := l.MaxSeqs - 1; slot >= 0; slot-- {
		s.freeSlots = append(s.freeSlots, slot)
	}
	for range c.Depth {
		s.flights = append(s.flights, newFlight(l, len(c.Plan.Tables)))
	}
	return s, nil
}

// Add queues a request, unless it is invalid, or its Output already finishes it.
func (s *Scheduler) Add(r Request) (Finish, error) {
	if s.live[r.ID] != nil {
		return Unfinished, fmt.Errorf("request id %d is in use", r.ID)
	}
	if err := r.validate(s.vocab, s.limits.MaxModelLen); err != nil {
		return Unfinished, err
	}
	q := &sequence{Request: r, arrival: s.arrivals, promptLen: len(r.Prompt), scored: len(r.Prompt) - 1, slot: noSlot}
	q.limit = q.promptLen + min(r.MaxTokens, s.limits.MaxModelLen-q.promptLen)
	if r.PromptLogprobs.Wanted {
		q.scored = r.PromptScored
	}
	capacity := min(q.limit, len(r.Prompt)+len(r.Output)+outputRoom)
	q.tokens = append(append(make([]int32, 0, capacity), r.Prompt...), r.Output...)
	q.Prompt, q.Output = nil, nil
	if finish := q.finish(); finish != Unfinished {
		return finish, nil
	}
	q.pages = s.cache.NewSequence(r.Salt, r.SpareHash, capacity)
	q.pages.PromptLen = q.promptLen
	s.arrivals++
	s.live[r.ID] = q
	s.join(q)
	s.requeue(q)
	return Unfinished, nil
}

// Cancel ends a request with no event. Like Pause and Resume, it ignores an unknown id.
func (s *Scheduler) Cancel(id uint64) {
	if q := s.live[id]; q != nil {
		s.end(q)
	}
}

// Pause keeps a request out of new steps. It keeps its slot and pages only
// until another request needs them.
func (s *Scheduler) Pause(id uint64) { s.setPaused(id, true) }

// Resume undoes Pause. The request takes back its place in the order of arrival.
func (s *Scheduler) Resume(id uint64) { s.setPaused(id, false) }

func (s *Scheduler) setPaused(id uint64, paused bool) {
	if q := s.live[id]; q != nil {
		q.paused = paused
		s.requeue(q)
	}
}

// Stats returns the current figures.
func (s *Scheduler) Stats() Stats {
	stats := s.totals
	used, total := s.cache.Usage()
	stats.PagesUsed, stats.PagesTotal = int64(used), int64(total)
	stats.Running = int64(len(s.running) + len(s.paused))
	stats.Waiting = int64(len(s.live)) - stats.Running
	return stats
}

// requeue puts a sequence in the queue that its state calls for.
func (s *Scheduler) requeue(q *sequence) {
	resident := q.slot != noSlot && !q.evicted
	s.tally(q, -1)
	defer s.tally(q, +1)
	switch {
	case q.ended, q.paused && !resident:
		q.moveTo(nil)
	case q.paused:
		q.moveTo(&s.paused)
	case resident:
		q.moveTo(&s.running)
	default:
		q.moveTo(&s.waiting)
	}
}

func (s *Scheduler) end(q *sequence) {
	q.ended = true
	delete(s.live, q.ID)
	s.leave(q)
	s.evict(q)
}

// evict takes a sequence's slot and pages, as soon as no step in flight uses them.
func (s *Scheduler) evict(q *sequence) {
	if q.slot != noSlot && !q.evicted {
		q.evicted = true
		s.draining++
		s.reclaim(q)
	}
	s.requeue(q)
}

func (s *Scheduler) reclaim(q *sequence) {
	if !q.evicted || q.flights > 0 {
		return
	}
	s.cache.Release(&q.pages)
	// The lowest slot goes out first, so that a light load touches little memory.
	at, _ := slices.BinarySearchFunc(s.freeSlots, q.slot, func(free, slot int) int { return slot - free })
	s.freeSlots = slices.Insert(s.freeSlots, at, q.slot)
	q.slot, q.evicted = noSlot, false
	s.draining--
}
