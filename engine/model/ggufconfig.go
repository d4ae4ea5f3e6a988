package model

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/llmd/llmd/quant"
	"github.com/llmd/llmd/quant/gguf"
)

// ggufFamilies holds the values of general.architecture. Mistral's and Mixtral's files say "llama".
var ggufFamilies = map[string]family{
	"llama": llamaFamily, "qwen2": qwen2Family, "qwen3": qwen3Family, "qwen3moe": qwen3MoEFamily, "gpt-oss": gptOSSFamily,
	"qwen35": qwen35Family, "qwen35moe": qwen35MoEFamily, "gemma3": gemma3Family, "gemma4": gemma4Family, "phi3": phi3Family,
}

// ggufKeys hands out the keys of a file's architecture, and keeps the first error.
type ggufKeys struct {
	config *config
	prefix string
	unread gguf.Metadata
	err    error
}

// number returns a key's value, or otherwise if there is none.
func (k *ggufKeys) number(key string, otherwise float64) float64 {
	value, stated := k.unread[k.prefix+key]
	delete(k.unread, k.prefix+key)
	x, ok := value.(float64)
	if _, list := value.([]float64); list {
		k.err = cmp.Or(k.err, k.config.unsupported("sets %s%s layer by layer, which llmd does not implement; use another model", k.prefix, key))
	} else if stated && (!ok || math.IsNaN(x) || math.IsInf(x, 0)) {
		k.err = cmp.Or(k.err, k.config.invalid("%s%s is not a number", k.prefix, key))
	} else if stated {
		return x
	}
	return otherwise
}

// required marks a count that has no default.
const required count = -1

func (k *ggufKeys) count(key string, otherwise count) count {
	x := k.number(key, float64(otherwise))
	if x < 0 || x > math.MaxUint32 || x != math.Trunc(x) {
		k.err = cmp.Or(k.err, k.config.invalid("%s%s is missing, or is not a count", k.prefix, key))
		return 1
	}
	return count(x)
}

func ggufConfig(path string, file *quant.GGUF, metadata gguf.Metadata) (*config, error) {
	c := &config{path: path, format: quant.Format{Method: quant.MethodGGUF}}
	architecture := metadata.Text("general.architecture")
	f, known := ggufFamilies[architecture]
	embeddings := file.Shape("token_embd.weight")
	switch {
	case metadata.Text("general.type") == "adapter":
		return nil, c.unsupported("is a LoRA adapter, not a whole model; merge it into its base model first")
	case architecture == "":
		return nil, c.invalid("general.architecture is missing")
	case !known:
		return nil, c.unsupported("has the architecture %.80q, which llmd cannot run from a GGUF file; it runs %s",
			architecture, strings.Join(slices.Sorted(maps.Keys(ggufFamilies)), ", "))
	case file.Shape("blk.0.ffn_up.0.weight") != nil:
		return nil, c.unsupported("has a tensor for each expert, as llama.cpp wrote them until April 2024; use a newer file")
	case len(embeddings) != 2:
		return nil, c.invalid("the matrix token_embd.weight is missing")
	}
	k := &ggufKeys{config: c, prefix: architecture + ".", unread: maps.Clone(metadata)}
	if c.family = f; f.isGemma() {
		k.readGemma(file)
	}
	c.Vocab, c.Hidden, c.Inner = k.count("vocab_size", count(embeddings[0])), k.count("embedding_length", required), k.count("feed_forward_length", k.expertInner())
	c.Layers, c.Heads, c.MaxPositions = k.count("block_count", required), k.count("attention.head_count", required), k.count("context_length", required)
	c.KVHeads, c.HeadDim = new(k.count("attention.head_count_kv", c.Heads)), new(k.count("attention.key_length", c.Hidden/max(c.Heads, 1)))
	c.Eps, c.Tied = float32(k.number("attention.layer_norm_rms_epsilon", 1e-5)), true
	c.AttentionBias, c.MLPBias = file.Shape("blk.0.attn_q.bias") != nil, file.Shape("blk.0.ffn_up.bias") != nil
	if architecture == "llama" || architecture == "phi3" {
		if window := k.count("attention.sliding_window", 0); window > 0 {
			c.Window = &window
		}
	}
	if architecture == "llama" && c.Window != nil {
		f = mistralFamily
	}
	if slices.Contains(f.implements, partialKey) {
		c.Partial = new(k.number("rope.dimension_count", float64(*c.HeadDim)) / float64(max(*c.HeadDim, 1)))
	}
	k.readRoPE(file)
	if !f.isGemma() {
		c.family = k.readExperts(f)
	}
	c.Type = c.family.name
	k.readDelta()
	if err := cmp.Or(k.err, k.refuseTheRest(), c.resolveSizes()); err != nil {
		return nil, err
	}
	return c, c.resolve()
}

// readRoPE spells the settings as config.json does.
func (k *ggufKeys) readRoPE(file *quant.GGUF) {
	c, kind := k.config, k.unread.Text(k.prefix+"rope.scaling.type")
	if kind != "" {
		delete(k.unread, k.prefix+"rope.scaling.type")
	}
	c.Theta = new(k.number("rope.freq_base", 10000))
	factor := k.number("rope.scaling.factor", k.number("rope.scale_linear", 0))
	original := k.number("rope.scaling.original_context_length", float64(c.MaxPositions))
	if pairs := file.Shape(longFactors); len(pairs) == 1 && factor == 0 && (kind == "" || kind == "longrope") {
		unread := slices.Repeat([]float32{1}, min(pairs[0], int(*c.HeadDim), 1<<12)) // see readRoPEDivisors
		c.Scaling = map[string]any{
			"rope_type": "longrope", "original_max_position_embeddings": original, "short_factor": unread, "long_factor": unread,
			"attention_factor": k.number("rope.scaling.attn_factor", 0),
		}
		return
	}
	if kind == "none" || factor == 0 && (kind == "" || kind == "linear") {
		return
	}
	c.Scaling = map[string]any{"rope_type": cmp.Or(kind, "linear"), "factor": factor, "original_max_position_embeddings": original}
	if kind == "yarn" {
		c.Scaling["beta_fast"], c.Scaling["beta_slow"] = k.number("rope.scaling.yarn_beta_fast", 32), k.number("rope.scaling.yarn_beta_slow", 1)
		truncate, stated := k.unread[k.prefix+"rope.scaling.yarn_truncate"]
		if delete(k.unread, k.prefix+"rope.scaling.yarn_truncate"); stated {
			c.Scaling["truncate"] = truncate
		}
	}
}

// refuseTheRest refuses each key of the architecture that was not read, unless it changes nothing.
func (k *ggufKeys) refuseTheRest() error {
	head := float64(*k.config.HeadDim)
	harmless := map[string][]any{
		"attention.value_length": {head}, "rope.dimension_count": {head}, "attention.causal": {true}, "attention.sliding_window": {0.0},
		"expert_count": {0.0}, "expert_used_count": {0.0}, "pooling_type": {0.0}, "use_parallel_residual": {false},
		"rope.scaling.finetuned": {true, false}, "rope.scaling.attn_factor": {1.0}, "rope.scaling.yarn_attn_factor": {1.0},
		"rope.scaling.yarn_ext_factor": {1.0, -1.0}, "ssm.conv_kernel": {4.0},
		"expert_shared_count": {0.0}, "expert_shared_feed_forward_length": {0.0}, "expert_group_count": {0.0, 1.0}, "expert_group_used_count": {0.0, 1.0},
		"expert_weights_norm": {true}, "expert_weights_scale": {1.0},
	}
	for _, key := range slices.Sorted(maps.Keys(k.unread)) {
		if name, own := strings.CutPrefix(key, k.prefix); own && !slices.Contains(harmless[name], k.unread[key]) {
			return k.config.unsupported("sets %.200q to %.80q, which llmd does not implement; use another model", key, fmt.Sprint(k.unread[key]))
		}
	}
	return nil
}
