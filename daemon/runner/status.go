package runner

import (
	"time"

	"github.com/llmd/llmd/schema/wire"
)

// rateSeconds is how many whole seconds the rates look back.
const rateSeconds = 3

// Status is a Runner at one moment.
type Status struct {
	// PID is rank 0's process id, and 0 while there is none. PIDs has every rank's.
	PIDs                  []int
	PID                   int
	Running, Waiting      int
	PagesUsed, PagesTotal int64
	// Usage counts each request once, however many workers have had it.
	Usage
	Preemptions int64
	// Busy and Stalled are those of [wire.Counters], over all workers.
	Busy, Stalled          time.Duration
	PromptRate, OutputRate float64
	Restarts               int
	LastFault              Fault
	IdleSince              time.Time
}

// Usage counts tokens. Cached is a part of Prompt.
type Usage struct{ Prompt, Cached, Output int64 }

// Fault is a worker's death.
type Fault struct {
	At    time.Time
	Cause string
	// Recovery is 0 until another worker is ready.
	Recovery time.Duration
}

// meter keeps a Runner's figures across its workers.
type meter struct {
	counters wire.Counters
	// earlier sums the preemptions and the times of the workers before this one.
	earlier   wire.Counters
	restarts  int
	lastFault Fault
	idleSince time.Time
	total     Usage
	// recent is a ring with an entry for each second.
	recent [rateSeconds + 1]struct {
		second int64
		Usage
	}
}

func (u *Usage) add(more Usage) {
	u.Prompt, u.Cached, u.Output = u.Prompt+more.Prompt, u.Cached+more.Cached, u.Output+more.Output
}

func (m *meter) count(now time.Time, used Usage) {
	bucket := &m.recent[now.Unix()%int64(len(m.recent))]
	if bucket.second != now.Unix() {
		bucket.second, bucket.Usage = now.Unix(), Usage{}
	}
	bucket.add(used)
	m.total.add(used)
}

// retire ends the counters of a worker.
func (m *meter) retire() {
	m.earlier.Preemptions += m.counters.Preemptions
	m.earlier.Busy += m.counters.Busy
	m.earlier.Stalled += m.counters.Stalled
	m.counters = wire.Counters{}
}

func (m *meter) rates(now time.Time) (prompt, output float64) {
	var sum Usage
	for _, bucket := range m.recent {
		if age := now.Unix() - bucket.second; age >= 0 && age <= rateSeconds {
			sum.add(bucket.Usage)
		}
	}
	seconds := rateSeconds + float64(now.Nanosecond())/1e9
	return float64(sum.Prompt) / seconds, float64(sum.Output) / seconds
}

// Status never waits for the worker.
func (r *Runner) Status() Status {
	r.mu.Lock()
	defer r.mu.Unlock()
	m := &r.meter
	running := min(int(m.counters.Running), len(r.sequences))
	status := Status{
		Running: running, Waiting: len(r.sequences) - running, PagesUsed: m.counters.PagesUsed, PagesTotal: m.counters.PagesTotal,
		Usage: m.total, Preemptions: m.earlier.Preemptions + m.counters.Preemptions, Restarts: m.restarts, LastFault: m.lastFault, IdleSince: m.idleSince,
		Busy: m.earlier.Busy + m.counters.Busy, Stalled: m.earlier.Stalled + m.counters.Stalled,
	}
	status.PromptRate, status.OutputRate = m.rates(time.Now())
	if r.worker != nil {
		status.PID, status.PIDs = r.worker.pid(), r.worker.pids
	}
	return status
}
