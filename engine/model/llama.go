package model

import (
	"fmt"
	"math"

	"github.com/llmd/llmd/engine/op"
)

// decoder is what every family has around its layers. The tags are explained at [binder].
type decoder[Layer any] struct {
	Tokens *op.Matrix `weight:"model.embed_tokens" shape:"vocab hidden" cut:"rows" tied:"lm_head" lookup:"true"`
	Layers []Layer    `weight:"model.layers"`
	Norm   op.Norm    `weight:"model.norm" shape:"hidden"`
	Head   *op.Matrix `weight:"lm_head" shape:"vocab hidden" cut:"rows" tied:"model.embed_tokens"`
}

// llama is the decoder of Llama and the families that differ from it only in biases,
// head norms, sinks, windows, experts and storage.
type llama decoder[llamaLayer]

type llamaLayer struct {
	AttnNorm op.Norm      `weight:"input_layernorm" shape:"hidden"`
	QKV      *op.Matrix   `weight:"self_attn.{q,k,v}_proj" shape:"{queries,keys,keys} hidden" cut:"heads" bias:"qkvBias" fused:"self_attn.qkv_proj"`
	QNorm    *op.Norm     `weight:"self_attn.q_norm" shape:"head" if:"headNorms"`
	KNorm    *op.Norm     `weight:"self_attn.k_norm" shape:"head" if:"headNorms"`
	Sinks    *op.Vector   `weight:"self_attn.sinks" shape:"heads" if:"sinks"`
	Out      *op.Matrix   `weight:"self_attn.o_proj" shape:"hidden queries" cut:"columns" bias:"outBias"`
	MLPNorm  op.Norm      `weight:"post_attention_layernorm" shape:"hidden"`
	GateUp   *op.Matrix   `weight:"mlp.{gate,up}_proj" shape:"{inner,inner} hidden" cut:"rows" bias:"mlpBias" fused:"mlp.gate_up_proj" unless:"Experts"`
	Down     *op.Matrix   `weight:"mlp.down_proj" shape:"hidden inner" cut:"columns" bias:"mlpBias" unless:"Experts"`
	Attn     op.Attention `scales:"self_attn"`
	Experts  *op.Mixture
}

func (m *llama) Forward(p *op.Program, rope *op.RoPE) op.Value {
	x := p.Embed(m.Tokens) // [T, D]: T tokens, from all sequences of the step
	for _, l := range m.Layers {
		l.Attn.QNorm, l.Attn.KNorm, l.Attn.Sinks, l.Attn.RoPE = l.QNorm, l.KNorm, l.Sinks, rope
		qkv := p.Linear(p.RMSNorm(x, l.AttnNorm), l.QKV)
		x = p.Add(x, p.Linear(p.Attend(qkv, l.Attn), l.Out))
		if normed := p.RMSNorm(x, l.MLPNorm); l.Experts != nil {
			x = p.Add(x, p.Experts(normed, normed, *l.Experts))
		} else {
			x = p.Add(x, p.Linear(p.SwiGLU(p.Linear(normed, l.GateUp)), l.Down))
		}
	}
	return p.Linear(p.RMSNorm(p.SampledRows(x), m.Norm), m.Head) // [S, Vocab]
}

// newLlama binds the decoder, with a window on the layers from firstWindowed on.
func newLlama(c *config, b *binder, on switches, window *count, firstWindowed count) (network, error) {
	return newSparseLlama(c, b, on, window, firstWindowed, func(int, string) (*op.Mixture, error) { return nil, nil })
}

// newSparseLlama is [newLlama] with a mixture in place of the MLP, in each layer for which experts returns one.
func newSparseLlama(c *config, b *binder, on switches, window *count, firstWindowed count, experts func(layer int, prefix string) (*op.Mixture, error)) (network, error) {
	windows, err := c.windows(window, firstWindowed)
	if err != nil {
		return nil, err
	}
	m := &llama{Layers: make([]llamaLayer, c.Layers)}
	for i := range m.Layers {
		m.Layers[i].Attn = op.Attention{
			Heads: int(c.Heads), KVHeads: int(*c.KVHeads), HeadDim: int(*c.HeadDim),
			Scale: float32(1 / math.Sqrt(float64(*c.HeadDim))), Window: windows[i],
		}
		if m.Layers[i].Experts, err = experts(i, fmt.Sprint(b.naming.stored("model.layers."), i, ".")); err != nil {
			return nil, err
		}
	}
	if err := b.bind(m, on); err != nil {
		return nil, err
	}
	for i := range m.Layers {
		l := &m.Layers[i]
		l.QNorm, l.KNorm = c.rope.rotatePartly(l.QKV, l.QNorm, l.KNorm)
	}
	return m, nil
}

var llamaFamily = family{
	name:    "llama",
	classes: []string{"LlamaForCausalLM", "LLaMAForCausalLM"},
	defaults: func() *config {
		return &config{Vocab: 32000, Hidden: 4096, Inner: 11008, Layers: 32, Heads: 32, MaxPositions: 2048, Eps: 1e-6}
	},
	build: func(c *config, b *binder) (network, error) {
		return newLlama(c, b, switches{"qkvBias": c.AttentionBias, "outBias": c.AttentionBias, "mlpBias": c.MLPBias}, nil, 0)
	},
}

var mistralFamily = family{
	name:    "mistral",
	classes: []string{"MistralForCausalLM"},
	defaults: func() *config {
		return &config{
			Vocab: 32000, Hidden: 4096, Inner: 14336, Layers: 32, Heads: 32, KVHeads: new(count(8)),
			MaxPositions: 131072, Eps: 1e-6, Window: new(count(4096)),
		}
	},
	build: func(c *config, b *binder) (network, error) { return newLlama(c, b, nil, c.Window, 0) },
}
