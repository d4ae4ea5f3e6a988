package main

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/llmd/llmd/ctl/client"
)

// raceAndWatch is race, and also gives a row's figure for how long the GPU waited between
// steps once every stream had begun. The CPU has no such figure.
func (b *bench) raceAndWatch(ctx context.Context, row string, streams, promptTokens int) (timeline, []sample, error) {
	var begun atomic.Int64
	var before client.ModelStatus
	var asking errgroup.Group
	t, err := b.race(ctx, func(streamCtx context.Context, req client.GenerateRequest, start time.Time) ([]delivery, error) {
		return b.recordAndTell(streamCtx, req, start, func() {
			if begun.Add(1) == int64(streams) {
				asking.Go(func() (err error) {
					before, err = b.modelStatus(ctx)
					return err
				})
			}
		})
	}, streams, promptTokens, b.outputTokens)
	if asked := asking.Wait(); err != nil {
		return nil, nil, err
	} else if asked != nil {
		return nil, nil, asked
	}
	after, err := b.modelStatus(ctx)
	busy, stalled := after.GPUBusySeconds-before.GPUBusySeconds, after.GPUStalledSeconds-before.GPUStalledSeconds
	if busy <= 0 {
		return t, nil, err
	}
	return t, []sample{{row + "_gpu_idle", "% of the time", 100 * stalled / (busy + stalled)}}, nil
}

func (b *bench) modelStatus(ctx context.Context) (model client.ModelStatus, err error) {
	status, err := b.llmd.Status(ctx)
	if err != nil {
		return model, err
	} else if i := slices.IndexFunc(status.Models, func(m client.ModelStatus) bool { return m.Name == b.model.Name }); i >= 0 {
		model = status.Models[i]
	}
	return model, nil
}
