package simd

// #include "ops.h"
import "C"

// Snapshot asks for a copy of a sequence's recurrent state, as it is after a row.
type Snapshot struct {
	Row   int
	State int32
}

// DeltaRule is one layer of the gated delta rule, over rows of [queries | keys | values | z | b | a].
type DeltaRule struct {
	Out, In Rows
	// Value head h reads key head (h + Skew) / Share % KeyHeads.
	KeyHeads, ValueHeads, KeyDim, ValueDim, Share, Skew int
	Conv, Decay, StepBias                               []float32
	Norm                                                Norm
	// States starts at this layer's part of state 0, and the next state is StateFloats further.
	States      []float32
	StateFloats int
}

// DeltaRule records d.
func (p *Program) DeltaRule(d DeltaRule) {
	const taps = 4
	keys, values := d.KeyHeads*d.KeyDim, d.ValueHeads*d.ValueDim
	if p.carries == nil {
		p.carries, p.snapshots = allocate[C.carry](p, p.maxRows), allocate[int32](p, p.maxRows)
		p.batch.carries, p.batch.snapshots = address[C.carry](p.carries), address[C.int32_t](p.snapshots)
	}
	record(p, C.DELTA, false, C.delta_op{
		out: p.rows(d.Out, values), in: p.rows(d.In, 2*(keys+values+d.ValueHeads)),
		key_heads: C.int(d.KeyHeads), value_heads: C.int(d.ValueHeads), key_dim: C.int(d.KeyDim), value_dim: C.int(d.ValueDim),
		share: C.int(d.Share), skew: C.int(d.Skew), norm: d.Norm.c(d.ValueDim),
		conv: atLeast[C.float](d.Conv, taps*(2*keys+values)), decay: atLeast[C.float](d.Decay, d.ValueHeads),
		step_bias: atLeast[C.float](d.StepBias, d.ValueHeads), states: address[C.float](d.States), state_floats: C.int64_t(d.StateFloats),
	})
}

// SigmoidGate writes in times the sigmoid of by.
func (p *Program) SigmoidGate(out, in, by Rows) {
	record(p, C.SIGMOID_GATE, out.Sampled, C.sigmoid_gate_op{
		out: p.rows(out, out.Width), in: p.rows(in, out.Width), by: p.rows(by, out.Width), width: C.int(out.Width),
	})
}

func (p *Program) loadCarries(b *Batch) {
	if p.carries == nil {
		return
	}
	p.batch.carry_count = C.int(len(b.Spans))
	for i, s := range b.Spans {
		p.carries[i] = C.carry{row: C.int(s.Row), tokens: C.int(s.Len), from: C.int(s.From), to: C.int(s.To)}
	}
	for row := range b.Tokens {
		p.snapshots[row] = -1
	}
	for _, s := range b.Snapshots {
		p.snapshots[s.Row] = s.State
	}
}
