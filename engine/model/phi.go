package model

// phi3Family is Phi-3, Phi-3.5 and Phi-4: Llama's decoder, with q, k and v in one
// tensor, and gate and up in another.
var phi3Family = family{
	name:    "phi3",
	classes: []string{"Phi3ForCausalLM"},
	defaults: func() *config {
		return &config{
			Vocab: 32064, Hidden: 3072, Inner: 8192, Layers: 32, Heads: 32, MaxPositions: 4096, Eps: 1e-5,
			ropeKeys: ropeKeys{Original: new(4096.0)},
		}
	},
	implements: []string{partialKey},
	// The first Phi-3 configs have these names for longrope.
	ropeNames: map[string]string{"su": "longrope", "yarn": "longrope"},
	build: func(c *config, b *binder) (network, error) {
		c.LayerTypes = nil // transformers has the window on every layer or on none
		return newLlama(c, b, switches{"fused": true}, c.Window, 0)
	},
}
