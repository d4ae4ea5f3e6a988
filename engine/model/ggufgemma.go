package model

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/llmd/llmd/quant"
)

// gemmaGGUFNames adds to [ggufNames]. Of two names that start alike, the longer comes first.
var gemmaGGUFNames = []string{
	"pre_feedforward_layernorm_2", "pre_ffw_norm_2", "pre_feedforward_layernorm", "ffn_norm", "post_feedforward_layernorm", "post_ffw_norm",
	"model.embed_tokens_per_layer", "per_layer_token_embd", "model.per_layer_model_projection", "per_layer_model_proj",
	"model.per_layer_projection_norm", "per_layer_proj_norm", "per_layer_input_gate", "inp_gate", "per_layer_projection", "proj",
	"post_per_layer_input_norm", "post_norm", "layer_scalar", "layer_output_scale.weight",
	"router.proj", "ffn_gate_inp", "router.scale", "ffn_gate_inp.scale", "router.per_expert_scale", "ffn_down_exps.scale",
	"experts.gate_up_proj", "ffn_gate_up_exps", "experts.gate_proj", "ffn_gate_exps", "experts.up_proj", "ffn_up_exps", "experts.down_proj", "ffn_down_exps",
}

// readGemma takes the keys of Gemma 3 and 4, and leaves the common ones as the first layer with a window has them.
func (k *ggufKeys) readGemma(file *quant.GGUF) {
	c := k.config
	c.gemmaKeys, c.Pattern = gemmaKeys{LocalTheta: k.number("rope.freq_base_swa", 1e4)}, 1
	if limit := k.number("final_logit_softcapping", 0); limit != 0 {
		c.LogitCap = new(float32(limit))
	}
	for _, slides := range k.list("attention.sliding_window_pattern") {
		c.LayerTypes = append(c.LayerTypes, map[bool]string{true: slidingLayer, false: fullLayer}[slides != 0])
	}
	if window := k.count("attention.sliding_window", 0); window > 0 {
		c.Window, c.Pattern = &window, k.count("attention.sliding_window_pattern", 6)
	}
	if c.family.name == gemma4Family.name {
		k.readGemma4(file)
		return
	}
	// The file does not hold the scale of scores. As in llama.cpp, the one model with another is known by its depth.
	const layersOf27B = 62
	if c.ScoreRoot = k.peek("attention.key_length"); k.peek("block_count") == layersOf27B {
		c.ScoreRoot = k.peek("embedding_length") / max(k.peek("attention.head_count"), 1)
	}
}

func (k *ggufKeys) readGemma4(file *quant.GGUF) {
	c := k.config
	c.Borrowers, c.SideWidth = k.count("attention.shared_kv_layers", 0), k.count("embedding_length_per_layer_input", 0)
	if shape := file.Shape("per_layer_token_embd.weight"); len(shape) == 2 {
		c.SideVocab = count(shape[0])
	}
	c.Experts, c.TopExperts, c.ExpertInner = k.count("expert_count", 0), k.count("expert_used_count", 0), k.count("expert_feed_forward_length", 0)
	c.HasExperts = c.Experts > 0

	c.GlobalHeadDim = k.count("attention.key_length", required)
	localHeadDim := k.count("attention.key_length_swa", required)
	k.unread[k.prefix+"attention.key_length"] = float64(localHeadDim)
	for _, key := range []string{"attention.value_length", "rope.dimension_count"} {
		k.expect(key, c.GlobalHeadDim)
		k.expect(key+"_swa", localHeadDim)
	}
	// The tensors' shapes show any layer that these lists set apart in another way.
	global := max(slices.Index(c.LayerTypes, fullLayer), 0)
	if heads := k.list("attention.head_count_kv"); len(heads) > global {
		k.unread[k.prefix+"attention.head_count_kv"] = heads[min(max(slices.Index(c.LayerTypes, slidingLayer), 0), len(heads)-1)]
		c.GlobalKVHeads = new(count(heads[global]))
	}
	if widths := k.list("feed_forward_length"); len(widths) > 0 {
		k.unread[k.prefix+"feed_forward_length"], c.DoubleWide = widths[0], widths[len(widths)-1] != widths[0]
	}
	c.KeysAreValues = file.Shape(fmt.Sprintf("blk.%d.attn_v.weight", global)) == nil
}

// list takes a key if its value is a list of numbers.
func (k *ggufKeys) list(key string) []float64 {
	values, ok := k.unread[k.prefix+key].([]float64)
	if ok {
		delete(k.unread, k.prefix+key)
	}
	return values
}

// peek returns a key's whole number, or 0, and leaves it unread.
func (k *ggufKeys) peek(key string) float64 {
	n, _ := k.unread.Int(k.prefix + key)
	return float64(n)
}

// expect refuses a key that has another value.
func (k *ggufKeys) expect(key string, value count) {
	if stated := k.count(key, value); stated != value {
		k.err = cmp.Or(k.err, k.config.unsupported("sets %s%s to %d and not %d, which llmd does not implement; use another model", k.prefix, key, stated, value))
	}
}
