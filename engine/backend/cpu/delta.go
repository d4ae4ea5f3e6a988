package cpu

import (
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/kernels/simd"
)

// states is the pool of recurrent states, each of which is ordered by layer.
type states struct {
	values             []float32
	stateLen, layerLen int
}

func (d *device) allocateStates(r op.Recurrent) error {
	if r.Layers == 0 {
		return nil
	}
	bytes := plan.StateBytes(r, plan.CPU)
	pool, err := d.allocate(int64(d.plan.States) * bytes)
	if err == nil {
		d.states = states{simd.View[float32](pool.Bytes), int(bytes / 4), int(bytes/4) / r.Layers}
	}
	return err
}

func (l *lowering) deltaRule(o op.DeltaRule) {
	w := l.weights
	l.program.DeltaRule(simd.DeltaRule{
		Out: l.rows(o.Out), In: l.rows(o.In),
		KeyHeads: o.KeyHeads, ValueHeads: o.ValueHeads, KeyDim: o.KeyDim, ValueDim: o.ValueDim, Share: o.Share, Skew: o.Skew,
		Conv: w.vector(o.Conv), Decay: w.vector(o.Decay), StepBias: w.vector(o.StepBias), Norm: w.norm(&o.Norm),
		States: l.states.values[o.Layer*l.states.layerLen:], StateFloats: l.states.stateLen,
	})
}
