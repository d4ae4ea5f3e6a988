package cuda

import (
	"math"

	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/cuda"
)

// patcher collects changes to the slots' state: page tables, biases and token
// counts. They ride behind the step's inputs in the same copy.
type patcher struct {
	*gpu
	input   []byte // what precedes the patches
	patches []cuda.Patch
	at      cuda.Ptr
	err     error
}

func (g *gpu) uploadWithPatches(p *packer, s *step.Step) error {
	room, at := reserve[cuda.Patch](p, plan.CUDAPatches)
	changes := patcher{gpu: g, input: p.memory[:at-p.at], patches: room[:0:len(room)], at: at}
	for _, admit := range s.Admits {
		if g.samples() {
			changes.admit(admit)
		}
	}
	for _, update := range s.Tables {
		for i, page := range update.Pages {
			changes.set(g.buffers.Tables[update.Table], update.Slot*g.buffers.TableLen+update.First+i, uint32(page))
		}
	}
	changes.flush()
	return changes.err
}

func (p *patcher) admit(a step.Admit) {
	for i, bias := range a.Sampling.Bias {
		word := 2 * (a.Slot*step.MaxBiases + i)
		p.set(p.buffers.Biases, word, uint32(bias.Token))
		p.set(p.buffers.Biases, word+1, math.Float32bits(bias.Value))
	}
	if !a.Sampling.Penalised() {
		return
	}

	counts, first := cuda.View[uint16](cuda.Bytes(p.counted)), a.Slot*len(p.counted)
	clear(counts)
	for _, token := range a.Output {
		counts[token] = min(counts[token]+1, cuda.MaxCount)
	}
	for _, token := range a.Prompt {
		counts[token] |= cuda.InPrompt
	}
	if p.err == nil {
		p.err = p.device.Zero(p.buffer(p.buffers.Counts+int64(first)*4), int64(len(p.counted))*4)
	}
	for i, pair := range p.counted {
		if pair != 0 {
			p.set(p.buffers.Counts, first+i, pair)
		}
	}
}

// set changes a word of the buffer at offset.
func (p *patcher) set(offset int64, word int, value uint32) {
	if len(p.patches) == cap(p.patches) {
		// Only a step that admits several very long sequences gets here, and waits.
		if p.flush(); p.err == nil {
			p.err = p.device.Wait()
		}
	}
	p.patches = append(p.patches, cuda.Patch{Index: uint32((offset-p.buffers.State)/4) + uint32(word), Value: value})
}

func (p *patcher) flush() {
	if p.err == nil {
		p.queue.Copy(p.buffer(p.buffers.Input), cuda.Pinned(&p.input[0]), len(p.input)+len(cuda.Bytes(p.patches)))
		if len(p.patches) > 0 {
			p.queue.Patch(p.buffer(p.buffers.State), p.at, len(p.patches))
		}
		p.err = p.queue.Err()
	}
	p.patches = p.patches[:0]
}
