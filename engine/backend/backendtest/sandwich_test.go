package backendtest

import (
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/op"
)

func TestGemmaFixturesExposePlantedMistakes(t *testing.T) {
	const linear, shared, experts = "gemma3-multimodal-linear", "gemma4-shared-caches", "gemma4-experts"
	global := func(change func(op.Op) op.Op) func(op.Op) op.Op {
		return func(o op.Op) op.Op {
			if a, ok := o.(op.Attend); ok && a.Window == 0 {
				return change(o)
			}
			return o
		}
	}
	exposeAll(t, []mistake{
		{"SiLU for GELU", "gemma3", in(func(g *op.SwiGLU) { g.Gate = op.SiLU })},
		{"embeddings not scaled", "gemma3", in(func(s *op.Scale) { s.By = 1 })},
		{"logits not capped", "gemma3", in(func(s *op.Scale) { s.Cap = 0 })},
		{"scores scaled by the head's size", "gemma3", inAttention(func(a *op.Attend) { a.Scale = 1.0 / 16 })},
		{"1 not added to the later norms", "gemma3", in(func(n *op.AddNormed) { editing(&n.Norm.Scale, eachOf(func(x float32) float32 { return x - 1 })) })},
		{"window one too wide", "gemma3", inAttention(func(a *op.Attend) { a.Window += min(a.Window, 1) })},
		{"one RoPE for all layers", "gemma3", unscaled(1e6)},
		{"linear scaling ignored", linear, global(unscaled(5e4))},
		{"values not normalised", shared, inAttention(func(a *op.Attend) { a.NormValues = false })},
		{"the first cache borrowed", shared, inAttention(func(a *op.Attend) { a.Layer *= map[bool]int{false: 1}[a.Borrows] })},
		{"the first layer's embedding for all", shared, in(func(g *op.GateColumns) { g.First = 0 })},
		{"no gains", shared, in(func(n *op.AddNormed) { n.Gain = nil })},
		{"all of a wide head turned", "gemma4-unified-wide-heads", global(unscaled(1e6))},
		{"experts' factors ignored", experts, inMixture(func(m *op.Mixture) { m.Factors = nil })},
		{"experts' factors reversed", experts, inMixture(func(m *op.Mixture) { editing(&m.Factors, slices.Reverse) })},
		{"SiLU in the experts", experts, inMixture(func(m *op.Mixture) { m.Gate = op.SiLU })},
		{"the router reads the experts' input", experts, in(func(e *op.Experts) { e.RouterIn = e.In })},
	})
}
