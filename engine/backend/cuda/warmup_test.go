package cuda_test

import (
	"testing"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/backend/cuda"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	kernels "github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/cuda/cudatest"
)

// kernelLog lists the kernels that are loaded, each of which is about to have its first launch.
type kernelLog struct {
	kernels.Device
	names []string
}

func (l *kernelLog) Kernel(module, name string) (kernels.Kernel, error) {
	l.names = append(l.names, name)
	return l.Device.Kernel(module, name)
}

func TestNoStepNeedsAKernelThatTheWarmUpLeftOut(t *testing.T) {
	slots := 160 // more than wide blocks of attention serve
	if cudatest.Emulated {
		slots = 12
	}
	m := tinyModel(t, splittableConfig)
	for _, eager := range []bool{false, true} {
		p, err := plan.New(m, plan.Device{Kind: plan.CUDA, TotalBytes: 1 << 40, FreeBytes: 1 << 40}, plan.Options{MaxSeqs: slots, MaxStepTokens: 2 * slots, Eager: eager})
		must(t, err)
		log := &kernelLog{}
		open := cuda.On(func() (_ kernels.Device, err error) {
			log.Device, err = cudatest.Open()
			return log, err
		})
		b, err := open(p.Program(m), p, nil, nil, func(backend.Stage, int64, int64) {})
		must(t, err)
		log.names = nil
		for _, size := range []struct{ sequences, tokens int }{{1, 1}, {slots, 1}, {1, 5}, {slots, 2}} {
			var s step.Step
			for range size.sequences {
				admit(&s, size.tokens, step.Sampling{TopP: 1, RepetitionPenalty: 1})
			}
			must(t, b.Launch(&s))
			must(t, b.Collect(&s))
		}
		must(t, b.Close())
		if len(log.names) > 0 {
			t.Errorf("with eager %v, steps were the first to run %v", eager, log.names)
		}
	}
}
