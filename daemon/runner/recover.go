package runner

import (
	"bytes"
	"context"
	"crypto/rand"
	"time"

	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/schema"
)

const (
	// maxFailures is how many workers in a row may end without having made a token.
	maxFailures = 8
	// After distrustImage of them, the weights are read again.
	distrustImage = 5
	// A worker that lived for settledLife starts a new row.
	settledLife = time.Minute
	// A lost device is looked for every deviceTicks.
	deviceTicks = 5
)

// supervise keeps a worker running until life ends, or until that is hopeless.
func (r *Runner) supervise(life context.Context, worker *group) {
	for worker != nil {
		born := time.Now()
		m, err := r.receiveReports(worker)
		noticed := time.Now()
		planned := r.detach(noticed.Sub(born) >= settledLife)
		r.spec.Changed()

		// The next one starts up while the driver clears the last one away.
		var next *process
		if life.Err() == nil {
			next, _ = r.spawn(life) // replace tries again
		}
		death := worker.autopsy(m, err)
		if planned {
			death = nil
		}
		if worker, err = r.replace(life, next, death, noticed); err != nil {
			r.refuse(err)
		} else {
			r.spec.Changed()
		}
	}
	r.stop()
	r.dropImage()
	close(r.done)
	r.spec.Changed()
}

// replace returns a worker that has taken over. death is nil if the last one was
// ended on purpose, and next is nil unless one has been started.
func (r *Runner) replace(life context.Context, next *process, death error, noticed time.Time) (worker *group, _ error) {
	faulted := death != nil
	dismiss := func() {
		if next != nil {
			next.kill()
			next.exitsWithin(killGrace)
			next = nil
		}
	}
	for {
		err := life.Err()
		if err == nil && death != nil {
			err = r.mourn(life, death, dismiss)
		}
		if err != nil {
			dismiss()
			return nil, err
		}
		if next == nil {
			if next, death = r.spawn(life); death != nil {
				continue
			}
		}
		if worker, death = r.takeOver(life, next); death == nil {
			break
		}
		next = nil
	}
	if faulted {
		r.mu.Lock()
		r.meter.restarts++
		r.meter.lastFault.Recovery = time.Since(noticed)
		requests := len(r.sequences)
		r.mu.Unlock()
		r.spec.Log.Info().Int("worker_pid", next.pid()).Int("requests", requests).
			Str("took", time.Since(noticed).Round(time.Millisecond).String()).Msg("a new worker has taken over")
	}
	return worker, nil
}

// mourn records a death, and returns when the next worker may load, or why none should.
// dismiss ends a worker that was started ahead.
func (r *Runner) mourn(life context.Context, death error, dismiss func()) error {
	r.spec.Log.Error().Err(death).Msg("a worker failed")
	r.mu.Lock()
	r.failures++
	failures := r.failures
	r.meter.lastFault = Fault{At: time.Now(), Cause: death.Error()}
	r.convict(death)
	r.mu.Unlock()

	intact, err := r.spec.Inspect(death)
	if err != nil { // a handle on the device would keep its driver from being loaded again
		dismiss()
		r.dropImage()
		err = r.awaitDevice(life, death, err)
	}
	if err == nil && r.spec.Hosts != nil {
		err = r.awaitHosts(life)
	}
	switch kind, field := fault.Of(death); {
	case err != nil:
		return err
	case failures >= maxFailures:
		return kind.In(field, "%d workers in a row have failed; the last time, %w", failures, death)
	case !intact || failures >= distrustImage:
		r.dropImage()
	}
	if failures == 1 {
		return nil
	}
	select {
	case <-time.After(r.spec.Timing.Backoff << (failures - 2)):
	case <-life.Done():
	}
	return life.Err()
}

// awaitDevice gives a lost device time to return, for as long as a request waits for it.
func (r *Runner) awaitDevice(life context.Context, death, lost error) error {
	pause := deviceTicks * r.spec.Timing.Tick
	for left := r.spec.Timing.DeviceWait; lost != nil && left > 0; left -= pause {
		if status := r.Status(); status.Running+status.Waiting == 0 {
			break
		}
		select {
		case <-time.After(pause):
		case <-life.Done():
			return life.Err()
		}
		_, lost = r.spec.Inspect(death)
	}
	return lost
}

// awaitHosts gives lost hosts time to return, even with no request, as all have kept their weights.
func (r *Runner) awaitHosts(life context.Context) error {
	lost := r.spec.Hosts.Missing()
	for left := r.spec.Timing.DeviceWait; lost != nil && left > 0; left -= r.spec.Timing.Tick {
		select {
		case <-time.After(r.spec.Timing.Tick):
		case <-life.Done():
			return life.Err()
		}
		lost = r.spec.Hosts.Missing()
	}
	return lost
}

// takeOver has a group load and resume every request, or returns when it has gone.
func (r *Runner) takeOver(life context.Context, leader *process) (*group, error) {
	path, done, err := r.spec.Reopen(len(r.image) == 0 || r.crew.lacksImage())
	if err != nil {
		leader.kill()
		leader.exitsWithin(killGrace)
		return nil, err
	}
	defer done()
	r.mu.Lock()
	load := r.spec.Load
	r.mu.Unlock()
	load.Path, load.Replacement = path, true
	worker, _, err := r.assemble(life, leader, load, nil, nil)
	if err != nil {
		return nil, err
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if !bytes.Equal(load.Plan, r.spec.Load.Plan) {
		worker.kill() // it was resized meanwhile
	} else if r.resizing != nil {
		close(r.resizing)
		r.resizing = nil
	}
	r.attach(worker)
	return worker, nil
}

// attach gives a worker that is ready the requests. The caller holds r.mu, or is alone.
func (r *Runner) attach(worker *group) {
	r.worker = worker
	r.summon()
	go r.sendCommands(worker)
}

// detach takes the requests back from a worker that has ended, and reports whether that was planned.
func (r *Runner) detach(settled bool) (planned bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if settled {
		r.failures = 0
	}
	r.worker, r.outbox = nil, nil
	r.meter.retire()
	planned = r.resizing != nil
	r.adjourn(!planned)
	return planned
}

func (r *Runner) dropImage() {
	_ = schema.CloseFiles(r.image) // nothing was written to them
	r.crew.DropImages()
	r.image, r.weights = nil, rand.Text()
}
