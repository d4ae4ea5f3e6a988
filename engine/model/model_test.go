package model

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// tiny returns a small Llama config. Later keys replace earlier ones.
func tiny(keys string) string {
	base := map[string]any{
		"model_type": "llama", "vocab_size": 10, "hidden_size": 8, "intermediate_size": 16,
		"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2,
	}
	if err := json.Unmarshal([]byte("{"+keys+"}"), &base); err != nil {
		panic(err)
	}
	text, _ := json.MarshalIndent(base, "", " ")
	return string(text)
}

type files = map[string]string

func open(t *testing.T, contents files) (*Model, error) {
	dir := t.TempDir()
	for name, text := range contents {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	m, err := Open(dir, Options{RandomWeights: contents["model.safetensors"] == ""})
	if err == nil {
		t.Cleanup(func() { _ = m.Close() })
	}
	return m, err
}

func mustOpen(t *testing.T, contents files) *Model {
	t.Helper()
	m, err := open(t, contents)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func wantRefusal(t *testing.T, err, reason error, says string) {
	t.Helper()
	if !errors.Is(err, reason) || !strings.Contains(err.Error(), says) {
		t.Errorf("got %v, want %q (%v)", err, says, reason)
	}
}

func attentions(p *op.Program) (all []op.Attend) {
	for _, o := range p.Ops {
		if a, ok := o.(op.Attend); ok {
			all = append(all, a)
		}
	}
	return all
}

func TestBadConfigsAreExplained(t *testing.T) {
	for reason, cases := range map[error]map[string]string{
		quant.ErrUnsupported: {
			`"model_type":"mamba"`:                                                         `cannot run model type "mamba"; it runs LlamaForCausalLM`,
			`"architectures":["LlamaForSequenceClassification"]`:                           "LlamaForSequenceClassification",
			`"quantization_config":{"quant_method":"aqlm"}`:                                `quantised with "aqlm"`,
			`"hidden_act":"gelu"`:                                                          `hidden_act to "gelu"`,
			`"partial_rotary_factor":0.5`:                                                  "partial_rotary_factor",
			`"dual_chunk_attention_config":{"chunk_size":1}`:                               "dual_chunk_attention_config",
			`"layer_types":["linear_attention"]`:                                           "linear_attention",
			`"rope_scaling":{"type":"su"}`:                                                 `RoPE of type "su"`,
			`"rope_scaling":{"mrope_section":[1]}`:                                         "mrope_section",
			`"rope_parameters":{"partial_rotary_factor":0.5}`:                              "partial_rotary_factor",
			`"rope_parameters":{"full_attention":{"rope_theta":9},"sliding_attention":{}}`: "other RoPE settings",
		},
		quant.ErrDamaged: {
			`"model_type":null`:                           "names no model_type",
			`"hidden_size":"8"`:                           `wrong type, {"hidden_size":`,
			`"hidden_size":8.5`:                           `wrong type, {"hidden_size":`,
			`"num_attention_heads":0`:                     "num_attention_heads is 0",
			`"num_hidden_layers":1e9`:                     "must be from 1 to 1024",
			`"num_attention_heads":3,"head_dim":4`:        "not a multiple",
			`"head_dim":7`:                                "even size",
			`"layer_types":[]`:                            "0 entries for 1 layers",
			`"layer_types":["sliding_attention"]`:         "no positive sliding_window",
			`"rope_theta":0`:                              "rope_theta is 0",
			`"rope_scaling":{"factor":4}`:                 "no rope_type",
			`"rope_scaling":{"type":"linear"}`:            "needs a factor",
			`"rope_scaling":{"type":"llama3","factor":8}`: "low_freq_factor",
			`"rope_scaling":{"type":"yarn","factor":"4"}`: "wrong type",
		},
	} {
		for keys, says := range cases {
			_, err := open(t, files{"config.json": tiny(keys)})
			wantRefusal(t, err, reason, says)
		}
	}
	for _, c := range []struct {
		files  files
		reason error
		says   string
	}{
		{nil, quant.ErrMissing, "config.json is missing"},
		{files{"m.gguf": ""}, quant.ErrDamaged, "m.gguf is cut off"},
		{files{"config.json": "[]"}, quant.ErrDamaged, "does not hold a JSON object"},
		{files{"config.json": tiny(""), "quantize_config.json": `{"bits":5}`}, quant.ErrUnsupported, "GPTQ at 5 bits"},
		{files{"config.json": tiny(""), "generation_config.json": `{"top_p":7}`}, quant.ErrDamaged, "top_p is 7"},
	} {
		_, err := open(t, c.files)
		wantRefusal(t, err, c.reason, c.says)
	}
	_, err := Open(filepath.Join(t.TempDir(), "nothing"), Options{})
	wantRefusal(t, err, quant.ErrMissing, "does not exist")
}

func TestConfigSavedOnWindowsReadsTheSame(t *testing.T) {
	clean := mustOpen(t, files{"config.json": tiny("")})
	saved := mustOpen(t, files{"config.json": "\ufeff" + strings.NewReplacer("\n", "\r\n", ": 16", ": 16.0").Replace(tiny(""))})
	if saved.Parameters != clean.Parameters {
		t.Errorf("%d parameters, want %d", saved.Parameters, clean.Parameters)
	}
}

func TestWindows(t *testing.T) {
	for keys, want := range map[string][]int{
		`"sliding_window":9`:                                                          {0, 0},
		`"model_type":"mistral"`:                                                      {4096, 4096},
		`"model_type":"mistral","sliding_window":null`:                                {0, 0},
		`"model_type":"mistral","max_position_embeddings":4096`:                       {0, 0},
		`"model_type":"qwen2","sliding_window":9,"max_window_layers":0`:               {0, 0},
		`"model_type":"qwen3","use_sliding_window":true,"max_window_layers":1`:        {0, 4096},
		`"model_type":"mistral","layer_types":["sliding_attention","full_attention"]`: {4096, 0},

		`"model_type":"phi3","sliding_window":9,"layer_types":["sliding_attention","full_attention"]`:    {9, 9},
		`"model_type":"mixtral","sliding_window":9,"layer_types":["sliding_attention","full_attention"]`: {9, 9},
	} {
		all := attentions(mustOpen(t, files{"config.json": tiny(keys + `,"num_hidden_layers":2`)}).Program(16))
		if got := []int{all[0].Window, all[1].Window}; !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", keys, got, want)
		}
	}
}

func TestGenerationDefaults(t *testing.T) {
	for text, want := range map[string]Model{
		`{"eos_token_id":null,"temperature":null}`: {EOS: []int32{2}, Defaults: Defaults{Temperature: 1, TopP: 1, RepetitionPenalty: 1}},
		`{"do_sample":false,"temperature":0.7}`:    {EOS: []int32{2}, Defaults: Defaults{TopP: 1, RepetitionPenalty: 1}},
		`{"eos_token_id":[7,2,99],"temperature":0.6,"top_k":20,"top_p":0.9,"min_p":0.1,"repetition_penalty":1.05,"max_new_tokens":64}`: {
			EOS: []int32{7, 2}, Defaults: Defaults{Temperature: 0.6, TopK: 20, TopP: 0.9, MinP: 0.1, RepetitionPenalty: 1.05, MaxTokens: 64},
		},
	} {
		m := mustOpen(t, files{"config.json": tiny(`"eos_token_id":2`), "generation_config.json": text})
		if !slices.Equal(m.EOS, want.EOS) || m.Defaults != want.Defaults {
			t.Errorf("%s: got %v and %+v", text, m.EOS, m.Defaults)
		}
	}
	m := mustOpen(t, files{"config.json": tiny(""), "generation_config.json": `{"num_beams":4,"typical_p":1,"suppress_tokens":[1]}`})
	if notes := strings.Join(m.Notes(16), " "); !strings.Contains(notes, "num_beams") || !strings.Contains(notes, "suppress") || strings.Contains(notes, "typical_p") {
		t.Errorf("got notes %q", notes)
	}
}

type shapes = map[string][]int

// weights returns float16 zeros for the tiny config, with some shapes changed, or removed by a nil.
func weights(changes shapes) string {
	all := shapes{"model.embed_tokens.weight": {10, 8}, "lm_head.weight": {10, 8}, "model.norm.weight": {8}}
	for name, shape := range (shapes{
		"input_layernorm": {8}, "post_attention_layernorm": {8}, "mlp.gate_proj": {16, 8}, "mlp.up_proj": {16, 8}, "mlp.down_proj": {8, 16},
		"self_attn.q_proj": {8, 8}, "self_attn.k_proj": {8, 8}, "self_attn.v_proj": {8, 8}, "self_attn.o_proj": {8, 8},
	}) {
		all["model.layers.0."+name+".weight"] = shape
	}
	for name, shape := range changes {
		all[name] = shape
	}
	header, end := map[string]any{}, 0
	for name, shape := range all {
		if shape != nil {
			bytes := 2 * shape[0] * append(shape, 1)[1]
			header[name] = map[string]any{"dtype": "F16", "shape": shape, "data_offsets": []int{end, end + bytes}}
			end += bytes
		}
	}
	text, _ := json.Marshal(header)
	return string(slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text, make([]byte, end)))
}

func TestWeightsMustFitTheConfig(t *testing.T) {
	for says, changes := range map[string]shapes{
		`lacks tensor "lm_head.weight"`:                      {"lm_head.weight": nil},
		`lacks tensor "model.layers.0.mlp.up_proj.weight"`:   {"model.layers.0.mlp.up_proj.weight": nil},
		"has shape [4 8], but config.json calls for [8 8]":   {"model.layers.0.self_attn.k_proj.weight": {4, 8}},
		`q_proj.bias", for which config.json has no place`:   {"model.layers.0.self_attn.q_proj.bias": {8}},
		`"model.layers.1.input_layernorm.weight", for which`: {"model.layers.1.input_layernorm.weight": {8}},
	} {
		_, err := open(t, files{"config.json": tiny(""), "model.safetensors": weights(changes)})
		wantRefusal(t, err, quant.ErrDamaged, says)
	}
	m := mustOpen(t, files{
		"config.json":       tiny(`"torch_dtype":"float32"`),
		"model.safetensors": weights(shapes{"model.layers.0.self_attn.rotary_emb.inv_freq": {2}, "v_head.weight": {1, 8}}),
	})
	if notes := fmt.Sprint(m.Notes(16)); m.DType != quant.F16 || !strings.Contains(notes, `1, such as "v_head.weight"`) {
		t.Errorf("got %s, with notes %s", m.DType, notes)
	}
	for _, name := range []string{"config.json", "model.safetensors"} {
		again, err := Open(filepath.Join(m.Dir, name), Options{})
		if err != nil || again.Dir != m.Dir || again.Close() != nil {
			t.Errorf("by its %s: %v", name, err)
		}
	}
}

func TestTiedEmbeddingsAreOneMatrixUnlessBothAreStored(t *testing.T) {
	for absent, want := range map[string]bool{"lm_head.weight": true, "model.embed_tokens.weight": true, "neither": false} {
		ops := mustOpen(t, files{"config.json": tiny(`"tie_word_embeddings":true`), "model.safetensors": weights(shapes{absent: nil})}).Program(16).Ops
		if got := ops[0].(op.Embed).Table == ops[len(ops)-1].(op.Linear).Weight; got != want {
			t.Errorf("without %s: tied is %t", absent, got)
		}
	}
}

func TestBothSpellingsOfRoPEAgree(t *testing.T) {
	want := ropeOf(t, `"rope_theta":500,"rope_scaling":{"type":"linear","factor":2}`, 16)
	for _, keys := range []string{
		`"rope_parameters":{"rope_type":"linear","factor":2.0,"rope_theta":500},"rope_scaling":null`,
		`"rope_theta":500,"rope_scaling":{"rope_type":"linear","factor":2},"rope_parameters":{"rope_type":"default"}`,
		`"rope_theta":500,"rope_parameters":{"full_attention":{"rope_type":"linear","factor":2}}`,
	} {
		if got := ropeOf(t, keys, 16); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %v, want %v", keys, got, want)
		}
	}
}

func ropeOf(t *testing.T, keys string, length int) *op.RoPE {
	return attentions(mustOpen(t, files{"config.json": tiny(keys + `,"head_dim":128`)}).Program(length))[0].RoPE
}

func TestRoPEFrequenciesAreTransformers(t *testing.T) {
	const llama3 = `"rope_theta":5e5,"rope_scaling":{"rope_type":"llama3","factor":8,"low_freq_factor":1,"high_freq_factor":4,"original_max_position_embeddings":8192}`
	const yarn = `"rope_theta":1e6,"rope_scaling":{"rope_type":"yarn","factor":4,"original_max_position_embeddings":32768}`
	for _, c := range []struct {
		keys             string
		index            int
		frequency, scale float32
	}{
		{`"rope_theta":5e5`, 63, 2.455141e-6, 1},
		{llama3, 1, 0.8146172, 1},
		{llama3, 32, 5.248460e-4, 1},
		{llama3, 63, 3.068926e-7, 1},
		{yarn, 32, 6.029411e-4, 1.138629},
	} {
		near := func(a, b float32) bool { return max(a/b, b/a) < 1+1e-6 }
		if got := ropeOf(t, c.keys, 16); !near(got.InvFreq[c.index], c.frequency) || !near(got.Scale, c.scale) {
			t.Errorf("%s: frequency %d is %g, scaled by %g", c.keys, c.index, got.InvFreq[c.index], got.Scale)
		}
	}
}

func TestDynamicRoPEIsFixedFromTheContextAndSaysSo(t *testing.T) {
	const keys = `"rope_scaling":{"type":"dynamic","factor":4}`
	m, unscaled := mustOpen(t, files{"config.json": tiny(keys)}), ropeOf(t, `"rope_scaling":null`, 2048)
	if m.MaxContext != 8192 || !reflect.DeepEqual(ropeOf(t, keys, 2048), unscaled) || reflect.DeepEqual(ropeOf(t, keys, 8192), unscaled) {
		t.Errorf("the context is %d, or the frequencies do not follow it", m.MaxContext)
	}
	if strings.Contains(fmt.Sprint(m.Notes(2048)), "RoPE") || !strings.Contains(fmt.Sprint(m.Notes(8192)), "fixed for 8,192 tokens") {
		t.Errorf("got notes %q and %q", m.Notes(2048), m.Notes(8192))
	}
}

// DeepSeek-R1-0528-Qwen3-8B has this factor, which cancels yarn's own amplitude.
func TestYarnTakesVLLMsAttnFactorAndSaysSo(t *testing.T) {
	const yarn = `"rope_scaling":{"rope_type":"yarn","factor":4,"attn_factor":0.8782488562869419`
	for keys, want := range map[string]float32{yarn + `}`: 1, yarn + `,"attention_factor":1.5}`: 1.5} {
		notes := fmt.Sprint(mustOpen(t, files{"config.json": tiny(keys)}).Notes(2048))
		if got := ropeOf(t, keys, 2048).Scale; got != want || strings.Contains(notes, "attn_factor") != (want == 1) {
			t.Errorf("%s: the amplitude is %v, not %v, with the notes %s", keys, got, want, notes)
		}
	}
}

func FuzzConfig(f *testing.F) {
	f.Add(tiny(`"rope_scaling":{"type":"yarn","factor":4},"eos_token_id":[1]`))
	f.Add(tiny(`"model_type":"qwen3","use_sliding_window":true,"layer_types":["sliding_attention"]`))
	f.Fuzz(func(t *testing.T, text string) {
		m, err := open(t, files{"config.json": text})
		if err == nil && m.Program(m.MaxContext).Logits().Width != m.Vocab {
			t.Error("the logits are not as wide as the vocabulary")
		} else if err != nil && !errors.Is(err, quant.ErrDamaged) && !errors.Is(err, quant.ErrUnsupported) && !errors.Is(err, quant.ErrMissing) {
			t.Error(err)
		}
	})
}
