package model

import (
	"cmp"
	"maps"
	"math"
	"path/filepath"
	"slices"
	"strings"

	"github.com/llmd/llmd/quant"
	"github.com/llmd/llmd/quant/gguf"
)

// openGGUF is Open for the first file of a GGUF model. Nothing else in its folder counts.
func openGGUF(path string, opts Options) (*Model, error) {
	file, metadata, err := quant.OpenGGUF(path)
	if err != nil {
		return nil, err
	}
	m := &Model{Dir: filepath.Dir(path), GGUF: path, Random: opts.RandomWeights}
	if err := m.bindGGUF(file, metadata, opts); err != nil {
		_ = file.Close()
		return nil, err
	}
	return m, nil
}

func (m *Model) bindGGUF(file *quant.GGUF, metadata gguf.Metadata, opts Options) error {
	c, err := ggufConfig(m.GGUF, file, metadata)
	if err != nil {
		return err
	}
	if m.Random {
		file.Randomise()
		m.notes = append(m.notes, randomNote)
	}
	if err := c.readRoPEDivisors(file, opts.HeadersOnly); err != nil {
		return err
	}
	m.Family, m.Vocab, m.MaxContext, m.rope = c.Type, int(c.Vocab), c.rope.maxContext(), c.rope
	m.Defaults, m.EOS = ggufDefaults(metadata), ggufEOS(metadata, m.Vocab)
	source := ggufSource{Source: file, postAttentionNorm: file.Shape("blk.0.post_attention_norm.weight") != nil}
	source.flatSharedGate = len(file.Shape("blk.0.ffn_gate_inp_shexp.weight")) == 1
	if metadata.Text("general.architecture") == "llama" {
		source.interleavedHead = int(*c.HeadDim)
	}
	m.source = source
	if err := m.bind(c); err != nil {
		return err
	}
	if m.Format != "" { // as the scales are: bfloat16 would round Q8_0's weights as much again as its codes do
		m.DType = quant.F16
	}
	if c.Type == gptOSSFamily.name || c.family.isGemma() { // whose activations pass float16's range
		m.DType = quant.BF16
	}
	if spare := slices.DeleteFunc(slices.DeleteFunc(file.Unused(), c.drafts), c.isIdle); len(spare) > 0 { // a GGUF file holds nothing but its model
		return c.unsupported("holds tensor %.200q, for which llmd's %s has no place; use another model", spare[0], c.Type)
	}
	return nil
}

const shortFactors, longFactors = "rope_factors_short.weight", "rope_factors_long.weight"

// readRoPEDivisors reads the settings of RoPE that a file keeps in tensors.
func (c *config) readRoPEDivisors(file *quant.GGUF, headersOnly bool) error {
	read := func(to *[]float32, name string) error {
		stored, err := file.Vector(name, int(c.rope.turned())/2)
		if err != nil || headersOnly {
			return err
		}
		if *to, err = quant.Floats(stored); slices.ContainsFunc(*to, func(x float32) bool { return !(x > 0) }) {
			return c.invalid("%s holds a factor that is not positive", name)
		}
		return err
	}
	if c.rope.Kind == "longrope" {
		return cmp.Or(read(&c.rope.Short, shortFactors), read(&c.rope.Long, longFactors))
	} else if name := "rope_freqs.weight"; file.Shape(name) != nil {
		return read(&c.rope.ggufFactors, name)
	}
	return nil
}

// ggufDefaults takes the sampling settings that are stated and valid.
func ggufDefaults(metadata gguf.Metadata) Defaults {
	d := Defaults{Temperature: 1, TopP: 1, RepetitionPenalty: 1}
	const positive = math.SmallestNonzeroFloat32
	for key, setting := range map[string]struct {
		to          *float32
		least, most float64
	}{
		"temp": {&d.Temperature, 0, math.MaxFloat32}, "top_p": {&d.TopP, positive, 1},
		"min_p": {&d.MinP, 0, 1}, "penalty_repeat": {&d.RepetitionPenalty, positive, math.MaxFloat32},
	} {
		if x, ok := metadata["general.sampling."+key].(float64); ok && x >= setting.least && x <= setting.most {
			*setting.to = float32(x)
		}
	}
	d.TopK, _ = metadata.Int("general.sampling.top_k")
	return d
}

// endings are added tokens that end an answer. A file states one id where generation_config.json listed several.
var endings = []string{
	"<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>",
	"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>",
}

func ggufEOS(metadata gguf.Metadata, vocab int) []int32 {
	const control, userDefined = 3, 4
	ids := map[int32]bool{}
	for _, name := range []string{"eos", "eot", "eom"} {
		if id, ok := metadata.Int("tokenizer.ggml." + name + "_token_id"); ok && id < vocab {
			ids[int32(id)] = true
		}
	}
	tokens, kinds := metadata.Texts("tokenizer.ggml.tokens"), metadata.Numbers("tokenizer.ggml.token_type")
	phi := metadata.Text("general.architecture") == "phi3" // in gpt-oss's answers, more follows <|end|>
	for id := range min(len(tokens), len(kinds), vocab) {
		if (kinds[id] == control || kinds[id] == userDefined) && slices.Contains(endings, tokens[id]) || phi && tokens[id] == "<|end|>" {
			ids[int32(id)] = true
		}
	}
	return slices.Sorted(maps.Keys(ids))
}

// ggufNames turns transformers' names of tensors into GGUF's.
var ggufNames = strings.NewReplacer(append(gemmaGGUFNames,
	"model.embed_tokens", "token_embd", "lm_head", "output", "model.norm", "output_norm", "model.layers", "blk",
	"input_layernorm", "attn_norm", "post_attention_layernorm", "ffn_norm", "self_attn.q_norm", "attn_q_norm", "self_attn.k_norm", "attn_k_norm",
	"self_attn.q_proj", "attn_q", "self_attn.k_proj", "attn_k", "self_attn.v_proj", "attn_v", "self_attn.o_proj", "attn_output",
	"linear_attn.in_proj_qkvz", "attn_qkv_gate", "linear_attn.in_proj_ba", "ssm_beta_alpha",
	"linear_attn.in_proj_qkv", "attn_qkv", "linear_attn.in_proj_z", "attn_gate", "linear_attn.in_proj_a", "ssm_alpha", "linear_attn.in_proj_b", "ssm_beta",
	"linear_attn.conv1d", "ssm_conv1d", "linear_attn.A_log", "ssm_a", "linear_attn.dt_bias", "ssm_dt.bias", "linear_attn.norm", "ssm_norm",
	"linear_attn.out_proj", "ssm_out", "mlp.shared_expert_gate", "ffn_gate_inp_shexp", "mlp.shared_expert.gate_proj", "ffn_gate_shexp",
	"mlp.shared_expert.up_proj", "ffn_up_shexp", "mlp.shared_expert.down_proj", "ffn_down_shexp",
	"self_attn.qkv_proj", "attn_qkv", "mlp.gate_up_proj", "ffn_up", "mlp.gate_proj", "ffn_gate", "mlp.up_proj", "ffn_up", "mlp.down_proj", "ffn_down",
	"mlp.experts.gate_up_proj", "ffn_gate_up_exps", "mlp.experts.gate_proj", "ffn_gate_exps", "mlp.experts.up_proj", "ffn_up_exps",
	"mlp.experts.down_proj", "ffn_down_exps", "mlp.gate", "ffn_gate_inp", "mlp.router", "ffn_gate_inp", "self_attn.sinks", "attn_sinks.weight",
)...)

// ggufSource shows a GGUF file's weights as transformers has them.
type ggufSource struct {
	quant.Source
	// interleavedHead is the size of a head whose queries and keys are [interleaved], or 0.
	interleavedHead int
	// postAttentionNorm marks the files that do not call the norm after attention ffn_norm.
	postAttentionNorm bool
	// flatSharedGate marks those where that matrix of one row is a vector, as llama.cpp's quantiser leaves it.
	flatSharedGate bool
}

func (s ggufSource) interleaves(name string) bool {
	return s.interleavedHead > 0 && (strings.Contains(name, "q_proj") || strings.Contains(name, "k_proj"))
}

func (s ggufSource) Matrix(module string, rows, cols int) (quant.Matrix, error) {
	if s.flatSharedGate && strings.HasSuffix(module, "shared_expert_gate") {
		return s.Vector(module+".weight", cols)
	}
	m, err := s.Source.Matrix(s.stored(module), rows, cols)
	if err == nil && s.interleaves(module) {
		m = interleaved{m, s.interleavedHead}
	}
	return m, err
}

func (s ggufSource) Table(module string, rows, cols int) (quant.Matrix, error) {
	return s.Source.Table(s.stored(module), rows, cols)
}

func (s ggufSource) Vector(name string, shape ...int) (quant.Matrix, error) {
	if strings.HasSuffix(name, "conv1d.weight") {
		shape = []int{shape[0], shape[2]}
	}
	v, err := s.Source.Vector(s.stored(name), shape...)
	if err == nil && s.interleaves(name) {
		v = interleavedBias{v, s.interleavedHead}
	}
	return v, err
}

func (s ggufSource) Unstack(name string, count int) (bool, error) {
	return s.Source.Unstack(s.stored(name), count)
}

// stored returns the file's name for a tensor or a module.
func (s ggufSource) stored(name string) string {
	if s.postAttentionNorm {
		name = strings.Replace(name, "post_attention_layernorm", "post_attention_norm", 1)
	}
	return ggufNames.Replace(name)
}

func (s ggufSource) Has(module string) bool { return s.Source.Has(s.stored(module)) }

// interleavedBias goes with an [interleaved] matrix.
type interleavedBias struct {
	quant.Matrix
	headDim int
}

func (v interleavedBias) Read(dst []byte, s quant.Slice) error {
	_, length := v.Shape()
	size, half := v.Layout().Code.Size(), v.headDim/2
	stored := make([]byte, length*size)
	if err := v.Matrix.Read(stored, quant.Slice{Rows: 1, Cols: length}); err != nil {
		return err
	}
	for i := range s.Rows * s.Cols {
		within := (s.Col + i) % v.headDim
		copy(dst[i*size:][:size], stored[(s.Col+i-within+within%half*2+within/half)*size:])
	}
	return nil
}
