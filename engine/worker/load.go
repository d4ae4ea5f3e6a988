package worker

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime/debug"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/check"
	"github.com/llmd/llmd/engine/guide"
	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/ranks"
	"github.com/llmd/llmd/engine/sched"
	"github.com/llmd/llmd/schema"
	"github.com/llmd/llmd/schema/wire"
)

// run loads the model and serves it, until the inbox closes or something fails.
func run(open backend.Open, in *inbox, out *outbox) {
	load := in.awaitLoad()
	if load == nil {
		return
	}
	out.setLinks(load.Links)
	p, err := ownPlan(load)
	if err != nil {
		out.end(err)
		return
	}
	links, err := openLinks(p, load.Links)
	if err != nil {
		out.end(err)
		return
	}
	m, err := model.Open(load.Path, model.Options{RandomWeights: load.Dummy})
	if err != nil {
		out.end(err)
		return
	}
	defer func() { out.end(m.Close()) }()
	whole := p.Whole(m)
	device, err := open(p.Program(m), p, links.peers, load.Image, out.setProgress)
	if err != nil {
		out.end(err)
		return
	}
	// The last words go out first, as a broken device may never close.
	defer func() { out.end(device.Close()) }()

	switch {
	case p.Rank > 0:
		out.end(follow(device, p, load, links.steps[0], out))
	case p.Split.Size() == 1:
		out.end(lead(device, whole, p, load, in, out))
	default:
		group, err := ranks.Lead(device, p, links.steps)
		if err == nil {
			err = lead(group, whole, p, load, in, out)
		}
		out.end(err)
	}
}

func ownPlan(load *wire.Load) (*plan.Plan, error) {
	var p plan.Plan
	if err := json.Unmarshal(load.Plan, &p); err != nil {
		return nil, fmt.Errorf("reading the memory plan: %w", err)
	} else if load.Rank >= len(p.Parts()) {
		return nil, fmt.Errorf("the memory plan has no rank %d", load.Rank)
	}
	return p.For(load.Rank), nil
}

// lead checks the load, and then schedules the requests. program is the whole model's.
func lead(device backend.Backend, program *op.Program, p *plan.Plan, load *wire.Load, in *inbox, out *outbox) (err error) {
	ready := &wire.Ready{Kernels: device.Info().Kernels, Notes: device.Info().Notes}
	if p.Lossy() && !load.Replacement {
		ready.Quality, err = checkQuality(device, program, p, in, out)
	}
	if err == nil && len(load.Image) == 0 {
		ready.Image, err = device.Image()
	}
	scheduler, unschedulable := sched.New(sched.Config{Plan: p, Vocab: program.Logits().Width, Depth: device.Depth(), DepthCost: sched.DepthCost(program)})
	if err = errors.Join(err, unschedulable); err != nil {
		return err
	}
	out.ready(ready)

	pace, stop := newPace(p), make(chan struct{})
	defer close(stop)
	go in.prepare(guide.NewLibrary(program.Logits().Width))
	go pace.watch(out, stop)
	return loop(device, scheduler, pace, in, out)
}

// checkQuality returns a check.Result as JSON.
func checkQuality(device backend.Backend, program *op.Program, p *plan.Plan, in *inbox, out *outbox) ([]byte, error) {
	out.setProgress(schema.StageCheckingQuality, 0, 1)
	probe := in.awaitProbe()
	if probe == nil {
		return nil, errors.New("the daemon left before it sent the check's text")
	}
	result, err := check.Run(device, program, p, probe.Tokens)
	if err != nil {
		return nil, err
	}
	go debug.FreeOSMemory() // its logits, which an idle worker would keep
	out.setProgress(schema.StageCheckingQuality, 1, 1)
	return json.Marshal(result)
}

func lastWords(cause error, links []*os.File) *wire.Failed {
	_, tooLossy := errors.AsType[*check.LossError](cause)
	return &wire.Failed{Cause: cause.Error(), TooLossy: tooLossy, Bereft: anyHungUp(links)}
}
