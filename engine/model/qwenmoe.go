package model

import (
	"slices"

	"github.com/llmd/llmd/engine/op"
)

var qwen3MoEFamily = family{
	name:    "qwen3_moe",
	classes: []string{"Qwen3MoeForCausalLM"},
	defaults: func() *config {
		return &config{
			Vocab: 151936, Hidden: 2048, Inner: 6144, Layers: 24, Heads: 32, KVHeads: new(count(4)), MaxPositions: 32768, Eps: 1e-6,
			Window: new(count(4096)), expertKeys: expertKeys{Experts: 128, Top: 8, ExpertInner: 768, SparseStep: 1},
		}
	},
	// Qwen3-Coder states use_qk_norm, and transformers has the head norms whatever it says.
	neutral:    map[string][]any{"use_qk_norm": {true, false}},
	implements: append([]string{"norm_topk_prob", "decoder_sparse_step"}, expertCountKeys...),
	build: func(c *config, b *binder) (network, error) {
		if c.SparseStep < 1 {
			return nil, c.invalid("decoder_sparse_step is %d, and must be positive", c.SparseStep)
		}
		// Unlike the dense Qwens, it has its window on every layer or on none.
		if c.LayerTypes = nil; !c.UseWindow {
			c.Window = nil
		}
		on := switches{"headNorms": true, "qkvBias": c.AttentionBias, "outBias": c.AttentionBias}
		return newSparseLlama(c, b, on, c.Window, 0, func(i int, layer string) (*op.Mixture, error) {
			if c.experts() == 0 || count(i+1)%c.SparseStep != 0 || slices.Contains(c.DenseLayers, count(i)) {
				return nil, nil
			}
			return b.mixture(expertLayer{router: layer + "mlp.gate", experts: layer + "mlp.experts", inner: c.ExpertInner, normalise: c.NormaliseTop, gate: op.SiLU})
		})
	},
}
