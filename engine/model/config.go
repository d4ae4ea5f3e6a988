package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/llmd/llmd/quant"
)

// These are values of layer_types.
const slidingLayer, fullLayer = "sliding_attention", "full_attention"

// config is config.json. Decoding starts from the family's defaults, so an absent
// key keeps its default, and a null clears a pointer.
type config struct {
	Type         string  `json:"model_type"`
	Vocab        count   `json:"vocab_size"`
	Hidden       count   `json:"hidden_size"`
	Inner        count   `json:"intermediate_size"`
	Layers       count   `json:"num_hidden_layers"`
	Heads        count   `json:"num_attention_heads"`
	KVHeads      *count  `json:"num_key_value_heads"`
	HeadDim      *count  `json:"head_dim"`
	MaxPositions count   `json:"max_position_embeddings"`
	Eps          float32 `json:"rms_norm_eps"`
	Tied         bool    `json:"tie_word_embeddings"`

	AttentionBias bool `json:"attention_bias"`
	MLPBias       bool `json:"mlp_bias"`

	Window          *count   `json:"sliding_window"`
	UseWindow       bool     `json:"use_sliding_window"`
	MaxWindowLayers count    `json:"max_window_layers"`
	LayerTypes      []string `json:"layer_types"`

	DType      string `json:"dtype"`
	TorchDType string `json:"torch_dtype"`
	EOS        tokens `json:"eos_token_id"`
	ropeKeys
	deltaKeys
	expertKeys
	gemmaKeys

	path   string
	family family
	format quant.Format
	rope   rope
	// localRoPE is for the layers with a window, in a family that gives them their own.
	localRoPE rope
	// idle holds the prefixes of tensors that a checkpoint may store, and the model does not use.
	idle []string
	// consolidated is set for a params.json.
	consolidated bool
}

// count is a whole number, which some writers spell as 4096.0.
type count int

func (n *count) UnmarshalJSON(text []byte) error {
	value := float64(*n)
	if err := json.Unmarshal(text, &value); err != nil || value != math.Trunc(value) || math.Abs(value) > 1<<53 {
		return errors.New("not a whole number")
	}
	*n = count(value)
	return nil
}

func readConfig(path string) (*config, error) {
	var kind struct {
		Type          string   `json:"model_type"`
		Architectures []string `json:"architectures"`
		quant.Declaration
	}
	var keys map[string]any
	if err := quant.ReadJSON(path, &kind, &keys); err != nil {
		return nil, err
	}
	f, err := findFamily(path, kind.Type, kind.Architectures)
	if err != nil {
		return nil, err
	}
	c := f.defaults()
	c.path, c.family = path, f
	if c.format, err = kind.Detect(path); err != nil {
		return nil, err
	}
	if f.nested {
		keys, err = c.readNested()
	} else {
		err = quant.ReadJSON(path, c)
	}
	if err != nil {
		return nil, err
	}
	c.Type = f.name
	if err := cmp.Or(c.refuseUnimplemented(keys), c.resolveSizes()); err != nil {
		return nil, err
	}
	return c, c.resolve()
}

func (c *config) resolve() error {
	if c.family.resolve != nil {
		return c.family.resolve(c)
	}
	settings, err := c.chosenRoPEKeys()
	if err == nil {
		c.rope, err = c.ropeOf(settings, c.Theta, *c.HeadDim)
	}
	return err
}

// neutral lists the keys that change the arithmetic in some variant of these
// families, with the values at which they do not. Null is always neutral.
var neutral = map[string][]any{
	"hidden_act":                  {"silu", "swish"},
	"is_causal":                   {true},
	"use_bidirectional_attention": {false},
	partialKey:                    {1.0},
	"rotary_pct":                  {1.0},
	"interpolate_factor":          {1.0},
	"lm_head_bias":                {false},
	"use_qk_norm":                 {false},
	"blocksparse_block_size":      nil,
	"rope_interleaved":            {false},
	"use_mrope":                   {false},
	"no_rope_layers":              nil,
	"alibi":                       {false},
	"clip_qkv":                    nil,
	"attn_logit_softcapping":      nil,
	"final_logit_softcapping":     nil,
	"query_pre_attn_scalar":       nil,
	"attention_multiplier":        nil,
	"attention_chunk_size":        nil,
	"embedding_multiplier":        {1.0},
	"residual_multiplier":         {1.0},
	"logits_scaling":              {1.0},
	"logit_scale":                 {1.0},
	"scale_emb":                   {1.0},
	"scale_depth":                 nil,
	"dual_chunk_attention_config": nil,
	"per_layer_config":            nil,
	"linear_conv_kernel_dim":      {4.0},
	"attn_output_gate":            {true},
	"output_gate_type":            {"silu", "swish"},
	"num_experts":                 {0.0},
	"num_local_experts":           {0.0},
}

const notImplemented = "which llmd does not implement; use another model, or remove the key if this one can do without it"

func (c *config) refuseUnimplemented(keys map[string]any) error {
	neutral := maps.Clone(neutral)
	if c.family.hasExperts() {
		maps.Copy(neutral, neutralAmongExperts)
	}
	maps.Copy(neutral, c.family.neutral)
	for _, key := range slices.Sorted(maps.Keys(neutral)) {
		if value := keys[key]; value != nil && !slices.Contains(neutral[key], value) && !slices.Contains(c.family.implements, key) {
			text, _ := json.Marshal(value)
			return c.unsupported("sets %s to %.80s, %s", key, text, notImplemented)
		}
	}
	return nil
}

// maxContext is where float32 stops telling positions apart.
const maxContext = 1 << 24

func (c *config) resolveSizes() error {
	if c.KVHeads == nil {
		c.KVHeads = &c.Heads
	}
	if c.HeadDim == nil {
		c.HeadDim = new(c.Hidden / max(c.Heads, 1))
	}
	for _, size := range []struct {
		key          string
		value, limit count
	}{
		{"vocab_size", c.Vocab, 1 << 22},
		{"hidden_size", c.Hidden, 1 << 17},
		{"intermediate_size", c.Inner, 1 << 20},
		{"num_hidden_layers", c.Layers, 1 << 10},
		{"num_attention_heads", c.Heads, 1 << 10},
		{"num_key_value_heads", *c.KVHeads, c.Heads},
		{"head_dim", *c.HeadDim, 1 << 10},
		{"max_position_embeddings", c.MaxPositions, math.MaxInt32},
	} {
		if err := c.checkSize(size.key, size.value, size.limit); err != nil {
			return err
		}
	}
	switch {
	case c.Heads%*c.KVHeads != 0:
		return c.invalid("num_attention_heads (%d) is not a multiple of num_key_value_heads (%d)", c.Heads, *c.KVHeads)
	case *c.HeadDim%2 != 0 || *c.HeadDim < 4:
		return c.invalid("the head size is %d, and RoPE needs an even size of at least 4", *c.HeadDim)
	case c.Eps < 0:
		return c.invalid("rms_norm_eps is negative")
	}
	return nil
}

func (c *config) checkSize(key string, value, limit count) error {
	if value < 1 || value > limit {
		return c.invalid("%s is %d, and must be from 1 to %d", key, value, limit)
	}
	return nil
}

// windows returns each layer's window, or 0 where it sees everything. Unless
// layer_types says otherwise, the layers from first on are windowed.
func (c *config) windows(window *count, first count) ([]int, error) {
	if c.LayerTypes != nil && len(c.LayerTypes) != int(c.Layers) {
		return nil, c.invalid("layer_types has %d entries for %d layers", len(c.LayerTypes), c.Layers)
	}
	windows := make([]int, c.Layers)
	for i := range windows {
		slides := window != nil && i >= int(first)
		if c.LayerTypes != nil {
			slides = c.LayerTypes[i] == slidingLayer
			if !slides && c.LayerTypes[i] != fullLayer {
				return nil, c.unsupported("has a layer of type %.50q; llmd runs full_attention and sliding_attention", c.LayerTypes[i])
			}
		}
		switch {
		case !slides:
		case window == nil || *window < 1:
			return nil, c.invalid("layer %d has sliding attention, but no positive sliding_window is in use", i)
		case int(*window) < c.rope.maxContext(): // a longer window never hides anything
			windows[i] = int(*window)
		}
	}
	return windows, nil
}

func (c *config) isIdle(tensor string) bool {
	return slices.ContainsFunc(c.idle, func(prefix string) bool {
		return strings.HasPrefix(tensor, prefix) || strings.HasPrefix(tensor, ggufNames.Replace(prefix))
	})
}

// dtype is the type that the config claims. Real weights speak for themselves.
func (c *config) dtype() quant.DType {
	switch t := quant.DType(strings.TrimPrefix(cmp.Or(c.DType, c.TorchDType), "torch.")); t {
	case quant.F16, quant.F32:
		return t
	}
	return quant.BF16
}

func (c *config) invalid(format string, args ...any) error {
	return quant.Errorf(quant.ErrDamaged, "%s: %s; correct it or download it again", c.path, fmt.Sprintf(format, args...))
}

func (c *config) unsupported(format string, args ...any) error {
	return quant.Errorf(quant.ErrUnsupported, "%s %s", c.path, fmt.Sprintf(format, args...))
}
