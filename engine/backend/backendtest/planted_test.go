package backendtest

import (
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/quant"
)

func inAttention(change func(*op.Attend)) func(op.Op) op.Op {
	return func(o op.Op) op.Op {
		if attend, ok := o.(op.Attend); ok {
			attend.RoPE = new(*attend.RoPE)
			change(&attend)
			return attend
		}
		return o
	}
}

func inMixture(change func(*op.Mixture)) func(op.Op) op.Op {
	return func(o op.Op) op.Op {
		if experts, ok := o.(op.Experts); ok {
			change(&experts.Mixture)
			return experts
		}
		return o
	}
}

func unscaled(theta float64) func(op.Op) op.Op {
	return inAttention(func(a *op.Attend) {
		a.RoPE.InvFreq = make([]float32, a.HeadDim/2)
		for i := range a.RoPE.InvFreq {
			a.RoPE.InvFreq[i] = float32(math.Pow(theta, -2*float64(i)/float64(a.HeadDim)))
		}
	})
}

func withoutBias(cut op.Cut) func(op.Op) op.Op {
	return func(o op.Op) op.Op {
		if linear, ok := o.(op.Linear); ok && linear.Weight.Cut == cut {
			linear.Weight.Bias = nil
		}
		return o
	}
}

// planting opens the reference back end on a changed copy of the program.
func planting(change func(op.Op) op.Op) backend.Open {
	return func(program *op.Program, p *plan.Plan, _ backend.Peers, _ []*os.File, progress backend.Progress) (backend.Backend, error) {
		changed := &op.Program{Groups: program.Groups, Recurrent: program.Recurrent}
		for _, o := range program.Ops {
			changed.Ops = append(changed.Ops, change(o))
		}
		return ref.Open(changed, p, nil, nil, progress)
	}
}

func (f *fixture) mustExpose(t *testing.T, rows []row) {
	mean, worst := divergence(rows, f.logits)
	t.Logf("the mean KL is %.1f times its bound", mean/(meanAllowance*f.MeanKL))
	if f.allows(mean, worst, 1) {
		t.Error("the mistake goes unnoticed")
	}
}

// Made-up weights can hide a mistake. These must not.
func TestFixturesExposePlantedMistakes(t *testing.T) {
	exposeAll(t, []mistake{
		{"llama3 scaling ignored", "llama3-odd", unscaled(500000)},
		{"linear scaling ignored", "llama-linear-biases-fp32", unscaled(10000)},
		{"dynamic scaling ignored", "llama-dynamic", unscaled(1000)},
		{"yarn frequencies ignored", "qwen2-yarn", unscaled(1e6)},
		{"yarn amplitude ignored", "qwen2-yarn", inAttention(func(a *op.Attend) { a.RoPE.Scale = 1 })},
		{"yarn mscale ignored", "qwen3-yarn-layer-types", inAttention(func(a *op.Attend) { a.RoPE.Scale = 1 })},
		{"long factors ignored", "phi3-long-window", unscaled(10000)},
		{"short factors ignored", "phi3-short", unscaled(10000)},
		{"longrope amplitude ignored", "phi3-short", inAttention(func(a *op.Attend) { a.RoPE.Scale = 1 })},
		{"amplitude on the pairs that stay still", "phi4-mini-partial", inAttention(func(a *op.Attend) { a.QNorm, a.KNorm = nil, nil })},
		{"one expert too few", "qwen3-moe", inMixture(func(m *op.Mixture) { m.Top-- })},
		{"one expert too many", "qwen3-moe", inMixture(func(m *op.Mixture) { m.Top++ })},
		{"weights not normalised", "mixtral", inMixture(func(m *op.Mixture) { m.Normalise = false })},
		{"weights normalised", "qwen3-moe-stacked-partly-dense", inMixture(func(m *op.Mixture) { m.Normalise = true })},
		{"one expert's gate and up swapped", "mixtral", inMixture(func(m *op.Mixture) { slices.Reverse(m.GateUp.Parts[8:]) })},
		{"two experts' downs swapped", "qwen3-moe", inMixture(func(m *op.Mixture) { slices.Reverse(m.Down.Parts[10:]) })},
		{"no router bias", "gpt-oss", inMixture(func(m *op.Mixture) { m.Router.Bias = nil })},
		{"no bias on an expert's gate and up", "gpt-oss", inMixture(func(m *op.Mixture) { m.GateUp.Bias = nil })},
		{"no bias on an expert's down", "gpt-oss", inMixture(func(m *op.Mixture) { m.Down.Bias = nil })},
		{"no clamp", "gpt-oss", inMixture(func(m *op.Mixture) { m.Gate.Limit = 7 })},
		{"SiLU's slope", "gpt-oss", inMixture(func(m *op.Mixture) { m.Gate.Slope = 1 })},
		{"up not shifted", "gpt-oss", inMixture(func(m *op.Mixture) { m.Gate.Shift = 0 })},
		{"no sinks", "gpt-oss", inAttention(func(a *op.Attend) { a.Sinks = nil })},
		{"window on every layer", "gpt-oss", inAttention(func(a *op.Attend) { a.Window = 21 })},
		{"wrong base", "qwen3", unscaled(500000)},
		{"no QKV bias", "qwen2-mixed", withoutBias(op.CutHeads)},
		{"no gate and up bias", "llama-linear-biases-fp32", withoutBias(op.CutRows)},
		{"no output bias", "qwen3-yarn-layer-types", withoutBias(op.CutColumns)},
		{"no window", "mistral-window", inAttention(func(a *op.Attend) { a.Window = 0 })},
		{"window one too wide", "mistral-window", inAttention(func(a *op.Attend) { a.Window++ })},
		{"window one too narrow", "qwen2-mixed", inAttention(func(a *op.Attend) { a.Window = max(0, a.Window-1) })},
		{"no query norm", "qwen3", inAttention(func(a *op.Attend) { a.QNorm = nil })},
		{"no key norm", "qwen3", inAttention(func(a *op.Attend) { a.KNorm = nil })},
		{"head norms swapped", "qwen3", inAttention(func(a *op.Attend) { a.QNorm, a.KNorm = a.KNorm, a.QNorm })},
		{"scores scaled for a padded head", "llama2-fp16-sharded", inAttention(func(a *op.Attend) { a.Scale = 1 / float32(math.Sqrt(96)) })},
	})
}

// mistake is a change that a fixture must expose.
type mistake struct {
	mistake, fixture string
	change           func(op.Op) op.Op
}

func exposeAll(t *testing.T, mistakes []mistake) {
	for _, planted := range mistakes {
		t.Run(planted.mistake, func(t *testing.T) {
			c := Config{Kind: plan.CPU, Open: planting(planted.change)}
			f := builtIn(t, planted.fixture)
			r := c.open(t, f.checkpoint(t), size{slots: 1, stepTokens: f.Length}.forText(f.Length))
			f.mustExpose(t, whole.run(r, f))
		})
	}
}

func TestOneFixtureOverflowsFloat16(t *testing.T) {
	if peak := builtIn(t, "huge-residual-fp16").PeakResidual; peak < 80_000 {
		t.Errorf("the residual reaches only %g", peak)
	}
}

// inLayout changes how one kind of layer is read, in only one of its matrices.
func inLayout(name string, change func(*quant.Layout)) func(op.Op) op.Op {
	all := layers()
	target := all[slices.IndexFunc(all, func(l layer) bool { return l.name == name })]
	return func(o op.Op) op.Op {
		linear, ok := o.(op.Linear)
		if !ok || linear.Weight.Cut != op.CutHeads {
			return o
		}
		m := *linear.Weight
		if last := m.Parts[2]; last.Layout() == target.layouts[2%len(target.layouts)] {
			layout := last.Layout()
			change(&layout)
			m.Parts, linear.Weight = []quant.Matrix{m.Parts[0], m.Parts[1], relaid{last, layout}}, &m
		}
		return linear
	}
}

// One layer's mistake must show through the others of its stack, and through the rounding of the coarsest cache.
func TestStacksExposePlantedMistakes(t *testing.T) {
	for _, planted := range []struct {
		mistake, layer string
		cache          quant.DType
		change         func(op.Op) op.Op
	}{
		{"fp4 table read as nf4", "table-fp4-g128-f32", quant.E5M2, inLayout("table-fp4-g128-f32", func(l *quant.Layout) { l.Table = quant.SchemeNF4.Layout(64).Table })},
		{"order ignored", "one-order", quant.E5M2, inLayout("one-order", func(*quant.Layout) {})},
		{"rotation too short", "w8a8-rotate64", quant.E5M2, inLayout("w8a8-rotate64", func(l *quant.Layout) { l.Inputs.Rotate = 32 })},
		{"float16 zeros read as bfloat16", "int4-g64-f16-zf16", quant.E5M2, inLayout("int4-g64-f16-zf16", func(l *quant.Layout) { l.Zero = quant.BF16 })},
		{"cache scales ignored", "nvfp4", quant.E4M3, inAttention(func(a *op.Attend) { a.KeyScales, a.ValueScales = nil, nil })},
		{"cache scales swapped", "nvfp4", quant.E4M3, inAttention(func(a *op.Attend) { a.KeyScales, a.ValueScales = a.ValueScales, a.KeyScales })},
	} {
		t.Run(planted.mistake, func(t *testing.T) {
			c := Config{Kind: plan.CPU, Open: planting(planted.change)}.withCache(planted.cache)
			stacks := c.stacks()
			s := stacks[slices.IndexFunc(stacks, func(s stack) bool { return strings.Contains(s.name(), planted.layer) })]
			l := c.prepareStack(t, s, cellRoom, nil)
			withCacheScales(l.program)
			r := c.start(t, l, nil)
			f := r.judge(stackText("text", cellPrompt+cellDecoded))
			f.mustExpose(t, whole.run(r, f))
		})
	}
}
