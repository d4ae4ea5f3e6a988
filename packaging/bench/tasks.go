package main

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
)

// task is all the work on one subject.
type task struct {
	subject subject
	// probes shrinks as its figures are recorded.
	probes []probe
	// These are set as it is prepared.
	model      string
	cost       cost
	againstCPU float64
	err        error
}

func (t *task) jobs() (jobs []job) {
	for _, p := range t.probes {
		if !slices.Contains(jobs, p.job) {
			jobs = append(jobs, p.job)
		}
	}
	return jobs
}

// tasks groups the probes that rows need by subject. Each peer follows the model that it is compared with.
func (b *bench) tasks(rows []row) (tasks []*task) {
	add := func(probes ...probe) {
		for _, p := range probes {
			if p == (probe{}) || p.subject.engine == llamaCpp && b.peerFolder(p.subject) == "" {
				continue
			}
			i := slices.IndexFunc(tasks, func(t *task) bool { return t.subject == p.subject })
			if i < 0 {
				i, tasks = len(tasks), append(tasks, &task{subject: p.subject})
			}
			if !slices.Contains(tasks[i].probes, p) {
				tasks[i].probes = append(tasks[i].probes, p)
			}
		}
	}
	for _, r := range rows {
		if r.limit != nil && r.ours.subject.readsRAM() {
			add(hostBandwidth)
		} else if r.limit != nil {
			add(cardBandwidth, cardHalves, cardBytes)
		}
		add(r.ours, r.peer)
	}
	return tasks
}

type stage func(context.Context, *task) error

func (b *bench) stages(e engine) (prepare, measure stage) {
	switch e {
	case llamaCpp:
		return b.preparePeer, b.measurePeer
	case kernels:
		return b.prepareKernels, b.measureKernels
	case pyTorch:
		return b.prepareTorch, b.measureTorch
	}
	return b.prepareLlmd, b.measureLlmd
}

// perform prepares all tasks at once, and then times each with the machine to itself.
func (b *bench) perform(ctx context.Context, tasks []*task) error {
	logf("writing models, compiling kernels and checking results")
	var preparing sync.WaitGroup
	for _, t := range tasks {
		preparing.Go(func() {
			prepare, _ := b.stages(t.subject.engine)
			t.err = prepare(ctx, t)
			logf("prepared %s", t.subject)
		})
	}
	preparing.Wait()
	for _, t := range tasks {
		if _, measure := b.stages(t.subject.engine); t.err == nil && len(t.probes) > 0 {
			t.err = measure(ctx, t)
		}
		if t.err != nil {
			if err := b.eachJob(ctx, t, func(job) (map[string]figure, error) { return nil, t.err }); err != nil {
				return err
			}
		}
	}
	return nil
}

// withSeat bounds the checks and warm-ups that share the card.
func (b *bench) withSeat(ctx context.Context, work func() error) error {
	if err := b.seats.Acquire(ctx, 1); err != nil {
		return err
	}
	defer b.seats.Release(1)
	return work()
}

// eachJob runs the jobs that are left, and saves the report after each. A job that fails does not stop the others.
func (b *bench) eachJob(ctx context.Context, t *task, run func(job) (map[string]figure, error)) error {
	for _, j := range t.jobs() {
		figures, err := run(j)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		for _, p := range t.probes {
			if f, ok := figures[p.figure]; p.job != j {
				continue
			} else if err != nil {
				b.record(p, figure{Failure: err.Error()})
			} else if !ok {
				b.record(p, figureOf("", nil))
			} else {
				b.record(p, f)
			}
		}
		t.probes = slices.DeleteFunc(t.probes, func(p probe) bool { return p.job == j })
		if b.out != "" {
			if err := b.report.save(b.out); err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *bench) record(p probe, f figure) {
	f.Time, f.Machine = time.Now().UTC().Truncate(time.Second), fmt.Sprintf("%s, driver %s", b.card.Name, b.card.Driver)
	if p.subject.cpu {
		f.Machine = b.processor
	}
	if f.Failure != "" {
		b.failed = append(b.failed, p.key())
	}
	b.report.add(p.key(), f)
	logf("%s: %s %s%s", p.key(), f, f.Unit, f.Failure)
}
