package model

import (
	"strings"

	"github.com/llmd/llmd/quant"
)

// mistralNames turns transformers' names of tensors into Mistral's.
var mistralNames = strings.NewReplacer(
	"model.embed_tokens", "tok_embeddings", "lm_head", "output", "model.", "",
	"input_layernorm", "attention_norm", "post_attention_layernorm", "ffn_norm",
	"self_attn.q_proj", "attention.wq", "self_attn.k_proj", "attention.wk", "self_attn.v_proj", "attention.wv", "self_attn.o_proj", "attention.wo",
	"mlp.gate_proj", "feed_forward.w1", "mlp.down_proj", "feed_forward.w2", "mlp.up_proj", "feed_forward.w3",
)

// consolidated shows Mistral's own weights as transformers has them.
type consolidated struct {
	quant.Source
	headDim int
}

func openConsolidated(dir string, c *config) (quant.Source, error) {
	source, err := quant.OpenConsolidated(dir)
	return consolidated{source, int(*c.HeadDim)}, err
}

func (c consolidated) Matrix(module string, rows, cols int) (quant.Matrix, error) {
	m, err := c.Source.Matrix(mistralNames.Replace(module), rows, cols)
	if err == nil && (strings.HasSuffix(module, "q_proj") || strings.HasSuffix(module, "k_proj")) {
		m = interleaved{m, c.headDim}
	}
	return m, err
}

func (c consolidated) Table(module string, rows, cols int) (quant.Matrix, error) {
	return c.Source.Table(mistralNames.Replace(module), rows, cols)
}

func (c consolidated) Vector(name string, shape ...int) (quant.Matrix, error) {
	return c.Source.Vector(mistralNames.Replace(name), shape...)
}

func (c consolidated) Has(module string) bool { return c.Source.Has(mistralNames.Replace(module)) }

// interleaved is stored with the two rows that RoPE rotates together side by side,
// and is read with them half a head apart.
type interleaved struct {
	quant.Matrix
	headDim int
}

func (m interleaved) Read(dst []byte, s quant.Slice) error {
	size, half := int(m.Layout().Bytes(1, s.Cols)), m.headDim/2
	for i := range s.Rows {
		within := (s.Row + i) % m.headDim
		stored := s.Row + i - within + within%half*2 + within/half
		if err := m.Matrix.Read(dst[i*size:][:size], quant.Slice{Row: stored, Rows: 1, Col: s.Col, Cols: s.Cols}); err != nil {
			return err
		}
	}
	return nil
}
