package worker

import (
	"fmt"
	"sync"
	"time"

	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
)

const (
	// beat is how often a long step is reported. Time is counted in beats, so a
	// machine that sleeps through a step does not make it late.
	beat = time.Second
	// A step has hung when it has run for lateness times what the worker's own pace
	// predicts, and for the grace that a busy neighbour may cost it.
	lateness           = 20
	gpuGrace, cpuGrace = 4 * time.Second, 30 * time.Second
	// paceMemory lets one slow step be forgotten over a few thousand others.
	paceMemory = 0.998

	// A step's work is counted in tokens. Reading the weights costs stepWork,
	// and attending to attentionSpan positions as much as a token does.
	stepWork, attentionSpan = 16, 4096
	// Until a step has been timed, a token is taken to pass this many bytes of weights a second.
	gpuRate, cpuRate = 2e12, 1e9
)

// pace tells a step that hangs from one that is long, by the work that it holds.
type pace struct {
	grace time.Duration
	busy  chan struct{}
	// where is said of a hang. Ranks wait for one another, so rank 0 cannot tell which has stopped.
	where string

	mu sync.Mutex
	// slowest is the seconds that a token of work has lately taken at worst.
	slowest float64
	timed   bool
	// steps and work are in flight. Since began, none has ended.
	steps int
	work  float64
	began time.Time
	beats int
	// steering is set while the device waits for the host, which is no hang.
	steering bool
}

func newPace(p *plan.Plan) *pace {
	grace, rate := cpuGrace, cpuRate
	if p.Device.Kind == plan.CUDA {
		grace, rate = gpuGrace, gpuRate
	}
	if p.CPUMoE > 0 {
		grace = cpuGrace
	}
	var seconds float64
	for _, part := range p.Parts() { // they may share a device, or wait for one another
		seconds += float64(part.WeightBytes)/rate + float64(part.RAM.WeightBytesPerToken)/cpuRate
	}
	var where string
	if ranks := p.Split.Size(); ranks > 1 {
		where = fmt.Sprintf(" on one of the %d ranks, or on a link between them", ranks)
	}
	return &pace{grace: grace, where: where, slowest: seconds, busy: make(chan struct{}, 1)}
}

func workOf(s *step.Step) float64 {
	work := float64(stepWork)
	for _, span := range s.Spans {
		work += float64(span.Len) * (1 + float64(span.Pos+span.Len/2)/attentionSpan)
	}
	return work
}

func (p *pace) launching(s *step.Step) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.steps == 0 {
		p.work, p.began = 0, time.Now()
		select {
		case p.busy <- struct{}{}:
		default:
		}
	}
	p.steps++
	p.work += workOf(s)
}

func (p *pace) setSteering(on bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.steering, p.beats = on, 0
}

func (p *pace) collected(s *step.Step) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now, work := time.Now(), workOf(s)
	if !p.timed {
		p.slowest, p.timed = 0, true
	}
	p.slowest = max(p.slowest*paceMemory, now.Sub(p.began).Seconds()/work)
	p.steps, p.work, p.began, p.beats = p.steps-1, p.work-work, now, 0
}

// watch ends the worker if a step hangs, and until then tells the daemon that it
// is alive. It sleeps while nothing runs, and returns when stop is closed.
func (p *pace) watch(out *outbox, stop <-chan struct{}) {
	for {
		select {
		case <-p.busy:
		case <-stop:
			return
		}
		for running := true; running; {
			select {
			case <-time.After(beat):
				running = p.judge(out)
			case <-stop:
				return
			}
		}
	}
}

func (p *pace) judge(out *outbox) (running bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.steps == 0 {
		return false
	}
	waited, expected := time.Duration(p.beats)*beat, time.Duration(p.slowest*p.work*float64(time.Second))
	if p.beats++; !p.steering && waited >= p.grace+lateness*expected {
		out.end(fmt.Errorf("a step has hung%s: it has run for %v, and should take %v at most", p.where, waited, expected.Round(time.Millisecond)))
		return false
	}
	out.pulse()
	return true
}
