package plan

import (
	"fmt"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/choose"
)

const (
	// tokensPerState gives recurrent states about as much memory as the pages beside them.
	tokensPerState = 1024
	// leastStates serves a few conversations, each with its snapshots.
	leastStates = 8
	// statesPerSequence is all that one has use for: its own, and two snapshots.
	statesPerSequence = 3
)

// StateBytes returns the size of one recurrent state in all layers.
func StateBytes(r op.Recurrent, kind Kind) int64 {
	activation := 4
	if kind == CUDA {
		activation = 2
	}
	return int64(r.Layers) * r.StateBytes(activation)
}

// statesFor returns the number of recurrent states that go with that many pages. A cache of
// the default size has one for each sequence that was asked for, and some to spare.
func (pl planner) statesFor(p *Plan, pages int) int {
	if pl.whole.Recurrent.Layers == 0 {
		return 0
	}
	usual := max(defaultCacheTokens/tokensPerState, pl.MaxSeqs+pl.MaxSeqs/4)
	states := max(min(leastStates, statesPerSequence*p.MaxSeqs), pages*step.PageSize*usual/defaultCacheTokens)
	if !p.PrefixCaching {
		return min(states, p.MaxSeqs)
	}
	return states
}

// noteStates says when the pool of recurrent states is what limits the batch.
func (pl planner) noteStates(p *Plan) {
	if p.States == 0 || p.States >= p.MaxSeqs {
		return
	}
	advice := "A larger cache holds more."
	if pl.statesFor(p, min(p.Pages, p.usualPages(pl.whole))) > p.States { // one full context took their memory
		advice = "A shorter --max-model-len leaves room for more."
	}
	p.note("At most %d sequences run at once: the cache holds that many recurrent states, of %s each. %s",
		p.States, size(StateBytes(pl.whole.Recurrent, pl.kind())), advice)
}

// cudaDeltaBytes returns the scratch memory of a program's delta rule, and what it adds to a step's upload.
func cudaDeltaBytes(r op.Recurrent, l Limits) (scratch int64, input int) {
	if r.Layers == 0 {
		return 0, 0
	}
	const pieceBytes = 32 // with its entry in the list of spans
	return choose.DeltaTokenBytes * int64(l.MaxStepTokens) * int64(r.ValueHeads), pieceBytes * (choose.MaxPieces(l.MaxStepTokens, l.MaxSeqs) + 1)
}

func cudaCanRunDelta(o op.DeltaRule) error {
	if o.KeyDim%16 != 0 || o.ValueDim%16 != 0 || max(o.KeyDim, o.ValueDim) > choose.MaxDeltaDim {
		return fmt.Errorf("the delta rule has heads of %d keys and %d values, and the CUDA kernels need multiples of 16 up to %d; use --device cpu",
			o.KeyDim, o.ValueDim, choose.MaxDeltaDim)
	}
	return nil
}
