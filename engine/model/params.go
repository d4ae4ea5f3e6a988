package model

import (
	"cmp"
	"encoding/json"
	"path/filepath"

	"github.com/llmd/llmd/quant"
)

// params is Mistral's params.json.
type params struct {
	Vocab     count   `json:"vocab_size"`
	Hidden    count   `json:"dim"`
	Inner     count   `json:"hidden_dim"`
	Layers    count   `json:"n_layers"`
	Heads     count   `json:"n_heads"`
	KVHeads   *count  `json:"n_kv_heads"`
	HeadDim   *count  `json:"head_dim"`
	Positions count   `json:"max_position_embeddings"`
	Length    count   `json:"max_seq_len"`
	Eps       float32 `json:"norm_eps"`
	Theta     float64 `json:"rope_theta"`
	Tied      bool    `json:"tied_embeddings"`
	Windows   windows `json:"sliding_window"`
}

// windows is one window for all layers, or a pattern that repeats, in which null sees everything.
type windows []*count

func (w *windows) UnmarshalJSON(text []byte) error {
	if text[0] == '[' || text[0] == 'n' {
		return json.Unmarshal(text, (*[]*count)(w))
	}
	*w = make(windows, 1)
	return json.Unmarshal(text, &(*w)[0])
}

// unstatedPositions is the context that vLLM gives a params.json that states none.
const unstatedPositions = 128_000

// unimplementedParams belong to other architectures, or to quantised weights.
var unimplementedParams = []string{"moe", "yarn", "llama_4_scaling", "kv_lora_rank", "ragged_attention", "lora", "quantization", "quantization_config"}

func readParams(dir string) (*config, error) {
	c := &config{Type: mistralFamily.name, path: filepath.Join(dir, quant.ParamsName), family: mistralFamily, consolidated: true}
	p, keys := params{Eps: 1e-5}, map[string]any{}
	if err := quant.ReadJSON(c.path, &p, &keys); err != nil {
		return nil, err
	}
	if keys["multiple_of"] != nil {
		return nil, c.unsupported("is in Meta's layout; use the model's copy for transformers, which has a config.json")
	}
	for _, key := range unimplementedParams {
		if keys[key] != nil {
			return nil, c.unsupported("sets %s, which llmd does not implement in Mistral's own layout; use another model, or its copy with a config.json", key)
		}
	}
	for _, key := range []string{"dim", "hidden_dim", "n_layers", "n_heads", "vocab_size"} {
		if keys[key] == nil {
			return nil, c.invalid("%s is missing", key)
		}
	}
	c.Vocab, c.Hidden, c.Inner, c.Layers, c.Heads, c.KVHeads, c.HeadDim = p.Vocab, p.Hidden, p.Inner, p.Layers, p.Heads, p.KVHeads, p.HeadDim
	c.MaxPositions, c.Eps, c.Tied = cmp.Or(p.Positions, p.Length, unstatedPositions), p.Eps, p.Tied
	if c.Theta = new(cmp.Or(p.Theta, 1e6)); p.Theta == 0 && len(p.Windows) > 0 {
		*c.Theta = 1e4 // the first Mistral 7B
	}
	err := c.resolveSizes()
	if err == nil {
		err = c.repeatWindows(p.Windows)
	}
	if err == nil {
		err = c.resolve()
	}
	return c, err
}

func (c *config) repeatWindows(pattern windows) error {
	for i := 0; i < int(c.Layers) && len(pattern) > 0; i++ {
		kind := fullLayer
		if window := pattern[i%len(pattern)]; window != nil && c.Window != nil && *window != *c.Window {
			return c.unsupported("has sliding windows of %d and %d tokens, and llmd runs one size in a model", *c.Window, *window)
		} else if window != nil {
			kind, c.Window = slidingLayer, window
		}
		c.LayerTypes = append(c.LayerTypes, kind)
	}
	return nil
}
