package model

import "github.com/llmd/llmd/engine/op"

var mixtralFamily = family{
	name:    "mixtral",
	classes: []string{"MixtralForCausalLM"},
	defaults: func() *config {
		return &config{
			Vocab: 32000, Hidden: 4096, Inner: 14336, Layers: 32, Heads: 32, KVHeads: new(count(8)), MaxPositions: 131072, Eps: 1e-5,
			ropeKeys: ropeKeys{Theta: new(1e6)}, expertKeys: expertKeys{Experts: 8, Top: 2},
		}
	},
	implements: expertCountKeys,
	build: func(c *config, b *binder) (network, error) {
		c.LayerTypes = nil // transformers has the window on every layer or on none
		return newSparseLlama(c, b, nil, c.Window, 0, func(_ int, layer string) (*op.Mixture, error) {
			block := layer + "block_sparse_moe."
			if b.source.Has(layer + "mlp.gate") { // as transformers 5 has it in memory
				block = layer + "mlp."
			}
			return b.mixture(expertLayer{
				router: block + "gate", experts: block + "experts", names: []string{"w1", "w3", "w2"}, inner: c.Inner, normalise: true, gate: op.SiLU,
			})
		})
	},
}
