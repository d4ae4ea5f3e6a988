package model

import (
	"slices"

	"github.com/llmd/llmd/engine/op"
)

var gptOSSFamily = family{
	name:    "gpt_oss",
	classes: []string{"GptOssForCausalLM"},
	defaults: func() *config {
		yarn := map[string]any{"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096.0}
		return &config{
			Vocab: 201088, Hidden: 2880, Inner: 2880, Layers: 36, Heads: 64, KVHeads: new(count(8)), HeadDim: new(count(64)),
			MaxPositions: 131072, Eps: 1e-5, Window: new(count(128)), AttentionBias: true,
			ropeKeys:   ropeKeys{Theta: new(150000.0), unstated: yarn},
			expertKeys: expertKeys{Experts: 128, Top: 4, GateSlope: 1.702, GateLimit: 7},
		}
	},
	implements: append([]string{"swiglu_limit", "swiglu_alpha"}, expertCountKeys...),
	build: func(c *config, b *binder) (network, error) {
		if c.GateLimit <= 0 || c.GateSlope <= 0 {
			return nil, c.invalid("swiglu_limit and swiglu_alpha must be positive")
		}
		if c.LayerTypes == nil {
			c.LayerTypes = slices.Repeat([]string{slidingLayer, fullLayer}, int(c.Layers))[:c.Layers]
		}
		on := switches{"sinks": true, "qkvBias": c.AttentionBias, "outBias": c.AttentionBias}
		return newSparseLlama(c, b, on, c.Window, 0, func(_ int, layer string) (*op.Mixture, error) {
			return b.mixture(expertLayer{
				router: layer + "mlp.router", experts: layer + "mlp.experts", inner: c.Inner, normalise: true, biases: true, alternate: true,
				gate: op.Gate{Slope: c.GateSlope, Limit: c.GateLimit, Shift: 1},
			})
		})
	},
}
