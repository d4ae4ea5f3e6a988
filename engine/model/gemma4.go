package model

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/llmd/llmd/engine/op"
)

// gemma4 adds to Gemma 3 wider heads in the layers without a window, a norm on values and a gain on each layer.
// The small models have layers that borrow a cache and an embedding for each layer, and one has experts beside its MLPs.
type gemma4 struct {
	decoder[struct{}]
	SideTokens *op.Matrix `weight:"model.embed_tokens_per_layer" shape:"sideVocab sides" cut:"rows" lookup:"true" if:"sides"`
	SideIn     *op.Matrix `weight:"model.per_layer_model_projection" shape:"sides hidden" if:"sides"`
	SideNorm   op.Norm    `weight:"model.per_layer_projection_norm" shape:"side" if:"sides"`

	layers   []gemma4Layer
	unnormed op.Norm
	logitCap float32
}

type gemma4Layer struct {
	sandwich
	Q     *op.Matrix   `weight:"self_attn.q_proj" shape:"queries hidden" cut:"heads" bias:"attentionBias" if:"borrows"`
	QKK   *op.Matrix   `weight:"self_attn.{q,k,k}_proj" shape:"{queries,keys,keys} hidden" cut:"heads" bias:"attentionBias" if:"keysAreValues"`
	QKV   *op.Matrix   `weight:"self_attn.{q,k,v}_proj" shape:"{queries,keys,keys} hidden" cut:"heads" bias:"attentionBias" if:"values"`
	KNorm *op.Norm     `weight:"self_attn.k_norm" shape:"head" unless:"Q"`
	Gain  *op.Vector   `weight:"layer_scalar" shape:"one"`
	Attn  op.Attention `scales:"self_attn"`

	PostDenseNorm   op.Norm    `weight:"post_feedforward_layernorm_1" shape:"hidden" if:"experts"`
	ExpertsNorm     op.Norm    `weight:"pre_feedforward_layernorm_2" shape:"hidden" if:"experts"`
	PostExpertsNorm op.Norm    `weight:"post_feedforward_layernorm_2" shape:"hidden" if:"experts"`
	RouterScale     *op.Vector `weight:"router.scale" shape:"hidden" if:"experts"`
	Factors         *op.Vector `weight:"router.per_expert_scale" shape:"experts" if:"experts"`
	experts         *op.Mixture

	SideGate     *op.Matrix `weight:"per_layer_input_gate" shape:"side hidden" if:"sides"`
	SideOut      *op.Matrix `weight:"per_layer_projection" shape:"hidden side" if:"sides"`
	PostSideNorm op.Norm    `weight:"post_per_layer_input_norm" shape:"hidden" if:"sides"`
}

func (m *gemma4) Forward(p *op.Program, rope *op.RoPE) op.Value {
	x := embedScaled(p, m.Tokens, m.Tokens.Cols)
	var sides op.Value // [T, layers * side]
	if m.SideTokens != nil {
		looked := embedScaled(p, m.SideTokens, m.SideNorm.Scale.Len)
		sides = p.AddNormed(looked, p.Linear(p.RMSNorm(x, m.unnormed), m.SideIn), m.SideNorm, constant("gain", math.Sqrt2/2))
	}
	for i, l := range m.layers {
		l.Attn.KNorm = l.KNorm
		x = l.attend(p, x, cmp.Or(l.Q, l.QKK, l.QKV), l.Attn, rope)
		delta, norm := l.mlp(p, x), l.PostMLPNorm
		if l.experts != nil {
			dense, in := p.RMSNorm(delta, l.PostDenseNorm), p.RMSNorm(x, l.ExpertsNorm)
			routed := p.Experts(in, p.RMSNorm(x, op.Norm{Scale: l.RouterScale, Eps: norm.Eps}), *l.experts)
			delta = p.AddNormed(dense, routed, l.PostExpertsNorm, nil)
		}
		if l.SideGate != nil {
			x = p.AddNormed(x, delta, norm, nil)
			gates := p.Linear(p.RMSNorm(x, m.unnormed), l.SideGate)
			delta, norm = p.Linear(p.GateColumns(gates, sides, i*gates.Width, op.GELU), l.SideOut), l.PostSideNorm
		}
		x = p.AddNormed(x, delta, norm, l.Gain)
	}
	return m.cappedLogits(p, x, m.logitCap)
}

func newGemma4(c *config, b *binder) (network, error) {
	m := &gemma4{layers: make([]gemma4Layer, c.Layers), unnormed: *gains(slices.Repeat([]float32{1}, int(c.Hidden))), logitCap: c.logitCap()}
	b.sizes["side"], b.sizes["sides"], b.sizes["sideVocab"] = c.SideWidth, c.SideWidth*c.Layers, c.SideVocab
	b.sizes["one"], b.sizes["experts"] = 1, c.experts()
	if err := b.bind(m, switches{"sides": c.SideWidth > 0, "experts": c.HasExperts, "attentionBias": c.AttentionBias}); err != nil {
		return nil, err
	}
	m.SideNorm.Eps *= float32(c.Hidden) // in place of dividing its input by the root of that

	windows, err := c.windows(c.Window, 0)
	local := c.localRoPE.table(0)
	for i := 0; i < len(windows) && err == nil; i++ {
		a := op.Attention{Heads: int(c.Heads), KVHeads: int(*c.GlobalKVHeads), HeadDim: int(c.GlobalHeadDim), Scale: 1, Borrows: count(i) >= c.Layers-c.Borrowers}
		if c.LayerTypes[i] == slidingLayer {
			a.KVHeads, a.HeadDim, a.RoPE, a.Window = int(*c.KVHeads), int(*c.HeadDim), local, windows[i]
			if c.Borrowers > 0 { // a window that hides nothing still tells the two caches apart
				a.Window = int(*c.Window)
			}
		}
		a.NormValues = !a.Borrows
		m.layers[i].Attn = a
		err = b.gemma4Layer(&m.layers[i], b.naming.stored(fmt.Sprintf("model.layers.%d.", i)), c.KeysAreValues && c.LayerTypes[i] == fullLayer)
	}
	return m, err
}

func (b *binder) gemma4Layer(l *gemma4Layer, prefix string, keysAreValues bool) (err error) {
	c, a := b.config, l.Attn
	b.on["borrows"], b.on["keysAreValues"], b.on["values"] = a.Borrows, !a.Borrows && keysAreValues, !a.Borrows && !keysAreValues
	b.sizes["head"], b.sizes["queries"], b.sizes["keys"] = count(a.HeadDim), count(a.Heads*a.HeadDim), count(a.KVHeads*a.HeadDim)
	if a.Borrows && c.DoubleWide {
		b.sizes["inner"] = 2 * c.Inner
	}
	if a.Borrows { // the published checkpoints store these all the same
		c.idle = append(c.idle, expand(prefix+"self_attn.{k_proj,v_proj,k_norm}.")...)
	}
	if c.HasExperts {
		l.experts, err = b.mixture(expertLayer{router: prefix + "router.proj", experts: prefix + "experts", inner: c.ExpertInner, normalise: true, gate: op.GELU})
	}
	if err = cmp.Or(err, b.bindAt(l, prefix)); err != nil || !c.HasExperts {
		return err
	}
	root := float32(math.Sqrt(float64(c.Hidden)))
	l.experts.Factors, l.RouterScale = l.Factors, derive(l.RouterScale, func(stored []float32, i int) float32 { return stored[i] / root })
	return nil
}

func resolveGemma4(c *config) error {
	if err := c.resolveGemmaLayers(); err != nil {
		return err
	}
	c.LayerTypes[c.Layers-1], c.Top = fullLayer, c.TopExperts // as transformers forces it
	if !c.KeysAreValues || c.GlobalKVHeads == nil {
		c.GlobalKVHeads = c.KVHeads
	}
	if c.Overrides != nil {
		if err := c.resolveOverrides(); err != nil {
			return err
		}
	}
	owners := c.Layers - c.Borrowers
	switch {
	case c.GlobalHeadDim < 4 || c.GlobalHeadDim > 1<<10 || c.GlobalHeadDim%2 != 0:
		return c.invalid("global_head_dim is %d, and must be even and from 4 to %d", c.GlobalHeadDim, 1<<10)
	case *c.GlobalKVHeads < 1 || c.Heads%*c.GlobalKVHeads != 0:
		return c.invalid("num_attention_heads (%d) is not a multiple of num_global_key_value_heads (%d)", c.Heads, *c.GlobalKVHeads)
	case c.Borrowers < 0 || owners < 1 || slices.ContainsFunc(c.LayerTypes, func(kind string) bool { return !slices.Contains(c.LayerTypes[:owners], kind) }):
		return c.invalid("num_kv_shared_layers is %d, and must leave a layer of each type with a cache of its own", c.Borrowers)
	case c.SideWidth < 0 || c.SideWidth > 1<<13:
		return c.invalid("hidden_size_per_layer_input is %d, and must be from 0 to %d", c.SideWidth, 1<<13)
	case c.SideWidth > 0 && (c.SideVocab < c.Vocab || c.SideVocab > 1<<22):
		return c.invalid("vocab_size_per_layer_input is %d, and must be from vocab_size (%d) to %d", c.SideVocab, c.Vocab, 1<<22)
	case c.HasExperts && (c.Top < 1 || c.Top > c.experts()):
		return c.invalid("top_k_experts is %d, and must be from 1 to num_experts (%d)", c.Top, c.experts())
	}
	return c.resolveGemmaRoPE(c.GlobalHeadDim)
}

func gemma4Defaults() *config {
	global := map[string]any{"rope_type": "proportional", partialKey: 0.25}
	return &config{
		Vocab: 262144, Hidden: 2304, Inner: 9216, Layers: 30, Heads: 8, KVHeads: new(count(4)), HeadDim: new(count(256)),
		MaxPositions: 131072, Eps: 1e-6, Tied: true, Window: new(count(512)),
		ropeKeys:  ropeKeys{Theta: new(1e6), unstated: map[string]any{fullLayer: global}},
		gemmaKeys: gemmaKeys{LocalTheta: 1e4, Pattern: 6, GlobalHeadDim: 512, SideWidth: 256, SideVocab: 262144},
	}
}

var gemma4Family = family{
	name:       "gemma4_text",
	classes:    []string{"Gemma4ForCausalLM"},
	wrapper:    wrapper{"gemma4", "Gemma4ForConditionalGeneration"},
	defaults:   gemma4Defaults,
	implements: append([]string{"final_logit_softcapping", "per_layer_config"}, expertCountKeys...),
	neutral:    gemma4Neutral,
	resolve:    resolveGemma4,
	build:      newGemma4,
}

// gemma4UnifiedFamily is the 12B model, whose text side has neither experts nor an embedding for each layer.
var gemma4UnifiedFamily = family{
	name:    "gemma4_unified_text",
	classes: []string{"Gemma4UnifiedForCausalLM"},
	wrapper: wrapper{"gemma4_unified", "Gemma4UnifiedForConditionalGeneration"},
	defaults: func() *config {
		c := gemma4Defaults()
		c.MaxPositions, c.Window, c.SideWidth = 262144, new(count(1024)), 0
		return c
	},
	implements: []string{"final_logit_softcapping", "per_layer_config"},
	neutral:    gemma4Neutral,
	resolve:    resolveGemma4,
	build:      newGemma4,
}
