package model

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// gemmaKeys are those of Gemma 3 and 4.
type gemmaKeys struct {
	ScoreRoot  float64  `json:"query_pre_attn_scalar"`
	LogitCap   *float32 `json:"final_logit_softcapping"`
	LocalTheta float64  `json:"rope_local_base_freq"`
	// Unless layer_types says otherwise, every Pattern-th layer has no window.
	Pattern count `json:"sliding_window_pattern"`

	// Layers without a window have these heads, unless there are Overrides.
	GlobalHeadDim count           `json:"global_head_dim"`
	GlobalKVHeads *count          `json:"num_global_key_value_heads"`
	Overrides     json.RawMessage `json:"per_layer_config"`
	KeysAreValues bool            `json:"attention_k_eq_v"`
	// The last Borrowers layers have no keys and values of their own, and with DoubleWide a wider MLP.
	Borrowers  count `json:"num_kv_shared_layers"`
	DoubleWide bool  `json:"use_double_wide_mlp"`
	// Each layer has an embedding of SideWidth values.
	SideWidth  count `json:"hidden_size_per_layer_input"`
	SideVocab  count `json:"vocab_size_per_layer_input"`
	HasExperts bool  `json:"enable_moe_block"`
	TopExperts count `json:"top_k_experts"`
}

// gemmaNeutral replaces entries of [neutral]. Only an image's tokens see each other under "vision".
var gemmaNeutral = map[string][]any{
	"hidden_act": {"gelu_pytorch_tanh"}, "hidden_activation": {"gelu_pytorch_tanh"}, "use_bidirectional_attention": {false, "vision"},
}

// gemma4Neutral adds the keys of Gemma 3 that transformers ignores in Gemma 4.
var gemma4Neutral = func() map[string][]any {
	keys := map[string][]any{"rope_scaling": nil, "rope_theta": {1e6}, "rope_local_base_freq": {1e4}, "sliding_window_pattern": {6.0}}
	maps.Copy(keys, gemmaNeutral)
	return keys
}()

func (f family) isGemma() bool { return strings.HasPrefix(f.name, "gemma") }

func (c *config) resolveGemmaLayers() error {
	switch {
	case c.LogitCap != nil && *c.LogitCap <= 0:
		return c.invalid("final_logit_softcapping is %g, and must be positive", *c.LogitCap)
	case c.LayerTypes != nil:
		_, err := c.windows(c.Window, 0)
		return err
	case c.Pattern < 1:
		return c.invalid("sliding_window_pattern is %d, and must be positive", c.Pattern)
	}
	c.LayerTypes = slices.Repeat([]string{slidingLayer}, int(c.Layers))
	for i := c.Pattern - 1; i < c.Layers; i += c.Pattern {
		c.LayerTypes[i] = fullLayer
	}
	return nil
}

func (c *config) logitCap() float32 { return *cmp.Or(c.LogitCap, new(float32)) }

// resolveGemmaRoPE reads the settings of each kind of layer. Scaling is for those without a window.
func (c *config) resolveGemmaRoPE(globalHeadDim count) (err error) {
	c.Original = nil // transformers reads it only among a kind's own settings
	stated := c.Parameters
	if stated == nil {
		stated = c.unstated
	}
	settings := map[string]map[string]any{slidingLayer: {}, fullLayer: {}}
	for _, kind := range slices.Sorted(maps.Keys(stated)) {
		own, ok := stated[kind].(map[string]any)
		if stated[kind] != nil && (!ok || settings[kind] == nil) {
			return c.unsupported("sets %.50q in rope_parameters, where Gemma has settings for %s and for %s", kind, slidingLayer, fullLayer)
		}
		maps.Copy(settings[kind], own)
	}
	if c.Scaling["type"] != nil && c.Scaling["rope_type"] == nil {
		return c.unsupported("names the type of rope_scaling in a key that transformers ignores for Gemma; call it rope_type")
	}
	maps.Copy(settings[fullLayer], c.Scaling)
	if c.rope, err = c.ropeOf(settings[fullLayer], c.Theta, globalHeadDim); err != nil {
		return err
	}
	c.rope.stretched = true
	if c.localRoPE, err = c.ropeOf(settings[slidingLayer], &c.LocalTheta, *c.HeadDim); err == nil && slices.Contains([]string{"dynamic", "longrope"}, c.localRoPE.Kind) {
		return c.unsupported("asks for %s RoPE in layers with a window, which llmd does not implement; use another model", c.localRoPE.Kind)
	}
	return err
}

// resolveOverrides reads per_layer_config, which is how transformers saves the heads of layers without a window.
func (c *config) resolveOverrides() error {
	var layers map[string]map[string]count
	if err := json.Unmarshal(c.Overrides, &layers); err != nil {
		return c.unsupported("has a per_layer_config with more than sizes of heads, %s", notImplemented)
	}
	usual := map[string]count{"head_dim": *c.HeadDim, "num_key_value_heads": *c.KVHeads}
	heads := slices.Repeat([]map[string]count{usual}, int(c.Layers))
	for name, own := range layers {
		i, err := strconv.Atoi(name)
		if err != nil || i < 0 || i >= len(heads) {
			return c.invalid("per_layer_config names layer %.20q of %d", name, c.Layers)
		}
		heads[i] = maps.Clone(usual)
		maps.Copy(heads[i], own)
	}
	global := heads[len(heads)-1]
	for i, own := range heads {
		for _, key := range slices.Sorted(maps.Keys(own)) {
			if _, known := usual[key]; !known || own[key] != map[string]count{slidingLayer: usual[key], fullLayer: global[key]}[c.LayerTypes[i]] {
				return c.unsupported("sets %.50q for layer %d alone in per_layer_config, which llmd does not implement; use another model", key, i)
			}
		}
	}
	c.GlobalHeadDim, c.GlobalKVHeads = global["head_dim"], new(global["num_key_value_heads"])
	return nil
}
