package model

import (
	"cmp"
	"math"

	"github.com/llmd/llmd/engine/op"
)

// gemma3 has a norm on both sides of each attention and MLP, and another RoPE in the layers with a window.
type gemma3 struct {
	decoder[gemma3Layer]
	logitCap float32
}

type gemma3Layer struct {
	sandwich
	QKV   *op.Matrix   `weight:"self_attn.{q,k,v}_proj" shape:"{queries,keys,keys} hidden" cut:"heads" bias:"attentionBias"`
	KNorm *op.Norm     `weight:"self_attn.k_norm" shape:"head"`
	Attn  op.Attention `scales:"self_attn"`
}

// sandwich is what the layers of Gemma 3 and 4 have in common.
type sandwich struct {
	AttnNorm     op.Norm    `weight:"input_layernorm" shape:"hidden"`
	QNorm        *op.Norm   `weight:"self_attn.q_norm" shape:"head"`
	Out          *op.Matrix `weight:"self_attn.o_proj" shape:"hidden queries" cut:"columns" bias:"attentionBias"`
	PostAttnNorm op.Norm    `weight:"post_attention_layernorm" shape:"hidden"`
	MLPNorm      op.Norm    `weight:"pre_feedforward_layernorm" shape:"hidden"`
	GateUp       *op.Matrix `weight:"mlp.{gate,up}_proj" shape:"{inner,inner} hidden" cut:"rows"`
	Down         *op.Matrix `weight:"mlp.down_proj" shape:"hidden inner" cut:"columns"`
	PostMLPNorm  op.Norm    `weight:"post_feedforward_layernorm" shape:"hidden"`
}

// attend returns the stream after attention. An attention without a RoPE of its own takes the model's.
func (l *sandwich) attend(p *op.Program, x op.Value, qkv *op.Matrix, a op.Attention, rope *op.RoPE) op.Value {
	a.QNorm, a.RoPE = l.QNorm, cmp.Or(a.RoPE, rope)
	return p.AddNormed(x, p.Linear(p.Attend(p.Linear(p.RMSNorm(x, l.AttnNorm), qkv), a), l.Out), l.PostAttnNorm, nil)
}

func (l *sandwich) mlp(p *op.Program, x op.Value) op.Value {
	return p.Linear(p.Gated(p.Linear(p.RMSNorm(x, l.MLPNorm), l.GateUp), op.GELU), l.Down)
}

// embedScaled multiplies each row by the root of a width.
func embedScaled(p *op.Program, table *op.Matrix, width int) op.Value {
	return p.Scale(p.Embed(table), float32(math.Sqrt(float64(width))), 0)
}

// cappedLogits takes a limit of zero for none.
func (m *decoder[Layer]) cappedLogits(p *op.Program, x op.Value, limit float32) op.Value {
	logits := p.Linear(p.RMSNorm(p.SampledRows(x), m.Norm), m.Head)
	if limit == 0 {
		return logits
	}
	return p.Scale(logits, 1, limit)
}

func (m *gemma3) Forward(p *op.Program, rope *op.RoPE) op.Value {
	x := embedScaled(p, m.Tokens, m.Tokens.Cols)
	for _, l := range m.Layers {
		l.Attn.KNorm = l.KNorm
		x = l.attend(p, x, l.QKV, l.Attn, rope)
		x = p.AddNormed(x, l.mlp(p, x), l.PostMLPNorm, nil)
	}
	return m.cappedLogits(p, x, m.logitCap)
}

func newGemma3(c *config, b *binder) (network, error) {
	windows, err := c.windows(c.Window, 0)
	if err != nil {
		return nil, err
	} else if c.ScoreRoot <= 0 {
		return nil, c.invalid("query_pre_attn_scalar is %g, and must be positive", c.ScoreRoot)
	} else if c.family.nested && c.LogitCap != nil { // transformers caps the logits of the text model alone
		return nil, c.unsupported("sets final_logit_softcapping in a multimodal Gemma 3, %s", notImplemented)
	}
	m, local := &gemma3{logitCap: c.logitCap()}, c.localRoPE.table(0)
	for i, window := range windows {
		a := op.Attention{Heads: int(c.Heads), KVHeads: int(*c.KVHeads), HeadDim: int(*c.HeadDim), Scale: float32(1 / math.Sqrt(c.ScoreRoot)), Window: window}
		if c.LayerTypes[i] == slidingLayer {
			a.RoPE = local
		}
		m.Layers = append(m.Layers, gemma3Layer{Attn: a})
	}
	return m, b.bind(m, switches{"zeroCentred": true, "attentionBias": c.AttentionBias})
}

var gemma3Family = family{
	name:    "gemma3_text",
	classes: []string{"Gemma3ForCausalLM"},
	wrapper: wrapper{"gemma3", "Gemma3ForConditionalGeneration"},
	defaults: func() *config {
		return &config{
			Vocab: 262208, Hidden: 2304, Inner: 9216, Layers: 26, Heads: 8, KVHeads: new(count(4)), HeadDim: new(count(256)),
			MaxPositions: 131072, Eps: 1e-6, Tied: true, Window: new(count(4096)),
			ropeKeys: ropeKeys{Theta: new(1e6)}, gemmaKeys: gemmaKeys{ScoreRoot: 256, LocalTheta: 1e4, Pattern: 6},
		}
	},
	implements: []string{"query_pre_attn_scalar", "final_logit_softcapping"},
	neutral:    gemmaNeutral,
	resolve:    func(c *config) error { return cmp.Or(c.resolveGemmaLayers(), c.resolveGemmaRoPE(*c.HeadDim)) },
	build:      newGemma3,
}
