// Package ranks makes one back end of the several that share a model.
//
// Rank 0 repeats each call of its step loop to the others, over a link to each. The
// tensors do not pass here: the back ends exchange those themselves. Every rank of
// the last stage samples, and the first of them has the results.
package ranks

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
)

// reporter returns the first rank of the last stage.
func reporter(s plan.Split) int { return s.Size() - s.Width() }

// Group is rank 0's back end, standing for all.
//
// A group of several stages may be steered while earlier steps are in flight. It takes
// step.Pending too, but must then wait for those steps, which leaves stages idle.
type Group struct {
	local *member
	split plan.Split
	// links are by rank. Rank 0 has none.
	links []io.ReadWriter
	out   frame

	// flying holds the steps in flight, of which the first answered have their results.
	flying   []*step.Step
	answered int
	// drawn holds each slot's latest token.
	drawn []int32
	// replies is nil where rank 0 has the results itself.
	replies *replies
}

var _ backend.Lossless = (*Group)(nil)

// Lead returns when every other rank is in [Follow]. The Group owns the back end.
// Its caller closes the links, after the Group.
func Lead(device backend.Backend, p *plan.Plan, links []io.ReadWriter) (*Group, error) {
	g := &Group{local: newMember(device, p), split: p.Split, links: links, drawn: make([]int32, p.MaxSeqs)}
	for rank := 1; rank < len(links); rank++ {
		in := newReceiver(links[rank])
		if v, err := in.next(); err != nil || v != ready {
			return nil, fmt.Errorf("rank %d did not become ready: %w", rank, cmp.Or(err, errMalformed))
		} else if rank == reporter(p.Split) {
			g.replies = listen(in, g.Depth())
		}
	}
	return g, nil
}

// Depth has a step for each stage, beside those that a back end prepares ahead.
func (g *Group) Depth() int {
	return min(g.split.Stages()+g.local.device.Depth()-1, g.split.StepsInFlight())
}

// Info describes rank 0.
func (g *Group) Info() backend.Info { return g.local.device.Info() }

// Image holds rank 0's weights.
func (g *Group) Image() ([]*os.File, error) { return g.local.device.Image() }

// Close closes rank 0's back end.
func (g *Group) Close() error { return g.local.device.Close() }

// tell sends the frame to the ranks from one up to another.
func (g *Group) tell(from, to int) error {
	for rank := max(from, 1); rank < to; rank++ {
		if err := g.out.sendTo(g.links[rank]); err != nil {
			return fmt.Errorf("sending to rank %d: %w", rank, err)
		}
	}
	return nil
}

// Launch holds a pipeline's steered step back until Steer. The last stage might
// otherwise wait for the masks, while the first waits for it to take the tensors.
func (g *Group) Launch(s *step.Step) error {
	if g.flying = append(g.flying, s); len(s.Steers) > 0 && g.split.Stages() > 1 {
		return nil
	} else if err := g.share(launch, s); err != nil {
		return err
	}
	return g.local.launch()
}

// share gives a step to every rank, and makes it the next of rank 0's.
func (g *Group) share(v verb, s *step.Step) error {
	own := g.local.next()
	room := own.Results
	*own = *s
	own.Results = room
	if g.split.Stages() > 1 && slices.Contains(s.Tokens, step.Pending) {
		if err := g.await(len(g.flying) - 1); err != nil {
			return err
		}
		own.Tokens = slices.Clone(s.Tokens)
		for _, span := range s.Spans {
			if own.Tokens[span.Row] == step.Pending {
				own.Tokens[span.Row] = g.drawn[span.Slot]
			}
		}
	}
	g.out.begin(v).step(own)
	return g.tell(1, len(g.links))
}

// Steer implements [backend.Backend].
func (g *Group) Steer(s *step.Step) error {
	if g.split.Stages() > 1 {
		if err := g.share(launch, s); err != nil {
			return err
		}
	}
	g.out.begin(steer).steers(s)
	if err := g.tell(reporter(g.split), len(g.links)); err != nil {
		return err
	} else if g.split.Stages() > 1 {
		return g.local.launch()
	}
	g.local.newest().Steers = s.Steers
	return g.local.steer()
}

// Collect implements [backend.Backend].
func (g *Group) Collect(s *step.Step) error {
	if len(g.flying) == 0 || g.flying[0] != s {
		return errors.New("the step to collect is not the oldest in flight")
	}
	err := g.await(1)
	g.flying, g.answered = slices.Delete(g.flying, 0, 1), g.answered-1
	return err
}

// await has all ranks collect, until that many of the steps in flight have their results.
func (g *Group) await(steps int) error {
	for ; g.answered < steps; g.answered++ {
		g.out.begin(collect)
		if err := g.tell(1, len(g.links)); err != nil {
			return err
		} else if err := g.local.retire(); err != nil {
			return err
		} else if err := g.fetch(g.flying[g.answered], g.local.at(g.local.retired-1)); err != nil {
			return err
		}
	}
	return nil
}

// fetch gives a step its results, which in a group of one stage are in rank 0's own copy.
func (g *Group) fetch(s, own *step.Step) error {
	s.Busy, s.Idle = own.Busy, own.Idle
	if withResults(s); g.replies == nil {
		copy(s.Results, own.Results)
		return nil
	} else if err := g.replies.take(results, func(f *frame) { f.results(s) }); err != nil {
		return fmt.Errorf("waiting for the results of rank %d: %w", reporter(g.split), err)
	}
	for i, q := range s.Queries {
		if q.Target == step.Draw {
			g.drawn[q.Slot] = s.Results[i].Token
		}
	}
	return nil
}

// RunExact implements [backend.Lossless].
func (g *Group) RunExact(s *step.Step) error {
	if err := g.share(runExact, s); err != nil {
		return err
	} else if err := g.local.runExact(); err != nil {
		return err
	}
	return g.fetch(s, g.local.next())
}

// Logits implements [backend.Backend].
func (g *Group) Logits(query int, dst []float32) error {
	rank := reporter(g.split)
	if rank == 0 {
		return g.local.device.Logits(query, dst)
	}
	g.out.begin(logits).ints(&query, new(len(dst)))
	if err := g.tell(rank, rank+1); err != nil {
		return err
	}
	return g.replies.take(logits, func(f *frame) { f.floats(dst) })
}
