package backendtest

import (
	"os"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/quant"
)

func in[O op.Op](change func(*O)) func(op.Op) op.Op {
	return func(o op.Op) op.Op {
		if mine, ok := o.(O); ok {
			change(&mine)
			return mine
		}
		return o
	}
}

// edited is a vector with other values.
type edited struct {
	*op.Vector
	edit func([]float32)
}

func (e edited) Layout() quant.Layout    { return quant.Layout{Code: quant.F32} }
func (e edited) Shape() (rows, cols int) { return 1, e.Len }

func (e edited) Read(dst []byte, _ quant.Slice) error {
	values, err := quant.Floats(e.Parts...)
	e.edit(values)
	quant.F32.Encode(dst, values)
	return err
}

func editing(v **op.Vector, edit func([]float32)) {
	*v = &op.Vector{Len: (*v).Len, Parts: []quant.Matrix{edited{*v, edit}}}
}

func eachOf(change func(float32) float32) func([]float32) {
	return func(values []float32) {
		for i, x := range values {
			values[i] = change(x)
		}
	}
}

func TestQwen35FixturesExposePlantedMistakes(t *testing.T) {
	const narrow = "qwen3.5-multimodal-yarn"
	oldestLast := func(weights []float32) {
		for taps := range slices.Chunk(weights, op.ConvTaps) {
			slices.Reverse(taps)
		}
	}
	exposeAll(t, []mistake{
		{"taps reversed", "qwen3.5", in(func(d *op.DeltaRule) { editing(&d.Conv, oldestLast) })},
		{"decay a tenth too fast", "qwen3.5", in(func(d *op.DeltaRule) { editing(&d.Decay, eachOf(func(x float32) float32 { return 1.1 * x })) })},
		{"no step bias", "qwen3.5", in(func(d *op.DeltaRule) { editing(&d.StepBias, func(v []float32) { clear(v) }) })},
		{"1 added to the gated norm", "qwen3.5", in(func(d *op.DeltaRule) { editing(&d.Norm.Scale, eachOf(func(x float32) float32 { return x + 1 })) })},
		{"1 not added to the other norms", "qwen3.5", in(func(n *op.RMSNorm) { editing(&n.Norm.Scale, eachOf(func(x float32) float32 { return x - 1 })) })},
		{"value heads in GGUF's order", narrow, in(func(d *op.DeltaRule) { d.Share = 1 })},
		{"attention gated by itself", "qwen3.5", in(func(g *op.SigmoidGate) { g.By = g.In })},
		{"whole heads turned", "qwen3.5", unscaled(10000)},
		{"head norms in another order", narrow, inAttention(func(a *op.Attend) { a.QNorm = new(*a.QNorm); editing(&a.QNorm.Scale, slices.Reverse) })},
		{"shared expert left to the router", "qwen3.5-moe", in(func(e *op.Experts) { e.Shared = false })},
		{"weights not normalised", "qwen3.5-moe-wide-shared", in(func(e *op.Experts) { e.Normalise = false })},
	})
}

// forgetful loses a step's snapshots.
type forgetful struct{ backend.Backend }

func (b forgetful) Launch(s *step.Step) error {
	s.Snapshots = nil
	return b.Backend.Launch(s)
}

func TestTheReferenceRefusesAStateOfAnotherPosition(t *testing.T) {
	f := builtIn(t, "qwen3.5")
	r := Config{Kind: plan.CPU, Open: func(program *op.Program, p *plan.Plan, _ backend.Peers, _ []*os.File, _ backend.Progress) (backend.Backend, error) {
		b, err := ref.Open(program, p, nil, nil, nil)
		return forgetful{b}, err
	}}.open(t, f.checkpoint(t), size{slots: 2, stepTokens: f.Length}.forText(f.Length))
	source := r.start(f.Tokens)
	r.prefill(nil, source, 20)
	if err := r.backend.Launch(r.build(span{r.startAfter(source, 20), 4})); err == nil {
		t.Error("a span starts from a snapshot that was never taken")
	}
}
