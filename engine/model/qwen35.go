package model

import (
	"fmt"
	"math"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// qwen35 has layers of the gated delta rule between layers of gated attention.
type qwen35 decoder[qwen35Layer]

type qwen35Layer struct {
	MixNorm op.Norm    `weight:"input_layernorm" shape:"hidden"`
	MLPNorm op.Norm    `weight:"post_attention_layernorm" shape:"hidden"`
	GateUp  *op.Matrix `weight:"mlp.{gate,up}_proj" shape:"{inner,inner} hidden" cut:"rows" unless:"Experts"`
	Down    *op.Matrix `weight:"mlp.down_proj" shape:"hidden inner" cut:"columns" unless:"Experts"`
	Experts []op.Mixture
	// A layer has one of these.
	delta     *deltaWeights
	attention *gatedAttention
}

type gatedAttention struct {
	QKV   *op.Matrix   `weight:"self_attn.{q,k,v}_proj" shape:"{gatedQueries,keys,keys} hidden" cut:"heads"`
	QNorm *op.Norm     `weight:"self_attn.q_norm" shape:"head"`
	KNorm *op.Norm     `weight:"self_attn.k_norm" shape:"head"`
	Out   *op.Matrix   `weight:"self_attn.o_proj" shape:"hidden queries" cut:"columns"`
	Attn  op.Attention `scales:"self_attn"`
	gate  *op.Matrix
}

func (m *qwen35) Forward(p *op.Program, rope *op.RoPE) op.Value {
	x := p.Embed(m.Tokens)
	for _, l := range m.Layers {
		if a := l.attention; a != nil {
			attn := a.Attn
			attn.RoPE = rope
			attended := p.Attend(p.Linear(p.RMSNorm(x, l.MixNorm), a.QKV), attn)
			gate := p.Linear(p.RMSNorm(x, l.MixNorm), a.gate) // a product absorbs its norm, so each has its own
			x = p.Add(x, p.Linear(p.SigmoidGate(attended, gate), a.Out))
		} else {
			x = p.Add(x, l.delta.forward(p, p.RMSNorm(x, l.MixNorm)))
		}
		normed := p.RMSNorm(x, l.MLPNorm)
		for _, experts := range l.Experts {
			x = p.Add(x, p.Experts(normed, normed, experts))
		}
		if l.Experts == nil {
			x = p.Add(x, p.Linear(p.SwiGLU(p.Linear(normed, l.GateUp)), l.Down))
		}
	}
	return p.Linear(p.RMSNorm(p.SampledRows(x), m.Norm), m.Head)
}

func newQwen35(c *config, b *binder) (network, error) {
	recurrent, err := c.recurrentLayers()
	if err != nil {
		return nil, err
	} else if c.AttentionBias {
		return nil, c.unsupported("sets attention_bias to true, %s", notImplemented)
	}
	m := &qwen35{Layers: make([]qwen35Layer, c.Layers)}
	b.on = switches{"zeroCentred": true}
	for i := range m.Layers {
		l, prefix := &m.Layers[i], b.naming.stored(fmt.Sprintf("model.layers.%d.", i))
		if recurrent[i] {
			l.delta, err = b.delta(prefix + "linear_attn.")
		} else {
			l.attention, err = b.gatedAttention(prefix)
		}
		if err == nil && c.family.hasExperts() {
			l.Experts, err = b.qwen35Experts(prefix + "mlp.")
		}
		if err != nil {
			return nil, err
		}
	}
	return m, b.bind(m, b.on)
}

// gatedAttention takes the gates out of q_proj, where each follows its head's query.
func (b *binder) gatedAttention(prefix string) (*gatedAttention, error) {
	c := b.config
	head, queries := int(*c.HeadDim), int(b.sizes["queries"])
	b.sizes["gatedQueries"] = count(2 * queries)
	a := &gatedAttention{Attn: op.Attention{Heads: int(c.Heads), KVHeads: int(*c.KVHeads), HeadDim: head, Scale: float32(1 / math.Sqrt(float64(head)))}}
	if err := b.bindAt(a, prefix); err != nil {
		return nil, err
	}
	both := a.QKV.Parts[0]
	half := func(i int) quant.Matrix {
		return quant.Pick(both, queries, func(row int) int { return (row/head*2+i)*head + row%head })
	}
	a.gate = &op.Matrix{Name: prefix + "self_attn.q_proj", Rows: queries, Cols: a.QKV.Cols, Parts: []quant.Matrix{half(1)}, Cut: op.CutHeads}
	a.QKV.Rows, a.QKV.Parts[0] = a.QKV.Rows-queries, half(0)
	a.Attn.QNorm, a.Attn.KNorm = c.rope.rotatePartly(a.QKV, a.QNorm, a.KNorm)
	return a, nil
}

func (b *binder) qwen35Experts(mlp string) ([]op.Mixture, error) {
	routed, err := b.mixture(expertLayer{router: mlp + "gate", experts: mlp + "experts", inner: b.config.ExpertInner, normalise: true, gate: op.SiLU})
	if err != nil {
		return nil, err
	}
	return b.withShared(routed, mlp+"shared_expert", mlp+"shared_expert_gate", b.config.SharedInner)
}

var qwen35Family = family{
	name:       "qwen3_5_text",
	classes:    []string{"Qwen3_5ForCausalLM"},
	wrapper:    wrapper{"qwen3_5", "Qwen3_5ForConditionalGeneration"},
	defaults:   qwen35Defaults,
	implements: []string{partialKey, mropeKey},
	build:      newQwen35,
}

var qwen35MoEFamily = family{
	name:    "qwen3_5_moe_text",
	classes: []string{"Qwen3_5MoeForCausalLM"},
	wrapper: wrapper{"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"},
	defaults: func() *config {
		c := qwen35Defaults()
		c.Hidden, c.Layers, c.KVHeads, c.SharedInner = 2048, 40, new(count(2)), 512
		c.expertKeys = expertKeys{Experts: 256, Top: 8, ExpertInner: 512}
		return c
	},
	implements: append([]string{partialKey, mropeKey, "shared_expert_intermediate_size"}, expertCountKeys...),
	build:      newQwen35,
}

func qwen35Defaults() *config {
	return &config{
		Vocab: 248320, Hidden: 4096, Inner: 12288, Layers: 32, Heads: 16, KVHeads: new(count(4)), HeadDim: new(count(256)),
		MaxPositions: 32768, Eps: 1e-6, ropeKeys: ropeKeys{Partial: new(0.25)},
		deltaKeys: deltaKeys{FullEvery: 4, KeyHeads: 16, ValueHeads: 32, KeyDim: 128, ValueDim: 128},
	}
}
