package model

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

func TestBadMixturesAreExplained(t *testing.T) {
	const (
		mixtral = `"model_type":"mixtral","hidden_size":64,"intermediate_size":64,`
		qwen    = `"model_type":"qwen3_moe","hidden_size":64,"moe_intermediate_size":64,"num_experts":8,`
		gptq    = `"quantization_config":{"quant_method":"gptq","bits":4,"group_size":32,"dynamic":`
	)
	for reason, cases := range map[error]map[string]string{
		quant.ErrUnsupported: {
			`"num_local_experts":8`:                          "sets num_local_experts to 8",
			mixtral + `"norm_topk_prob":false`:               "sets norm_topk_prob to false",
			mixtral + `"swiglu_limit":7`:                     "sets swiglu_limit to 7",
			mixtral + `"hidden_act":"gelu"`:                  "sets hidden_act",
			qwen + `"shared_expert_intermediate_size":64`:    "sets shared_expert_intermediate_size to 64",
			qwen + `"scoring_func":"sigmoid"`:                `sets scoring_func to "sigmoid"`,
			qwen + `"routed_scaling_factor":2.5`:             "sets routed_scaling_factor to 2.5",
			qwen + gptq + `{".*\\.5\\.down":{"bits":8}}}`:    "down_proj: expert 5 is not quantised as the rest",
			qwen + gptq + `{".*up_proj":{"desc_act":true}}}`: "expert 0 orders the inputs of gate and up differently",
		},
		quant.ErrDamaged: {
			mixtral + `"num_local_experts":0`:          "the number of experts is 0",
			mixtral + `"num_experts":1e9`:              "must be from 1 to 1024",
			mixtral + `"num_experts_per_tok":9`:        "num_experts_per_tok is 9, and must be from 1 to 8",
			qwen + `"moe_intermediate_size":0`:         "moe_intermediate_size is 0",
			qwen + `"decoder_sparse_step":0`:           "decoder_sparse_step is 0",
			`"model_type":"gpt_oss","swiglu_limit":-1`: "swiglu_limit and swiglu_alpha must be positive",
		},
	} {
		for keys, says := range cases {
			_, err := open(t, files{"config.json": tiny(keys)})
			wantRefusal(t, err, reason, says)
		}
	}
}

func TestQwen3CodersSpareKeysAreAccepted(t *testing.T) {
	mustOpen(t, files{"config.json": tiny(`"model_type":"qwen3_moe","qkv_bias":false,"use_qk_norm":true,"shared_expert_intermediate_size":0`)})
}

// editedCase opens a fixture in whose file one text is replaced by another.
func editedCase(t *testing.T, name, file, old, replacement string) (*Model, error) {
	contents := files{}
	for _, each := range []string{"config.json", "model.safetensors"} {
		data, err := os.ReadFile(filepath.Join(cases, name, each))
		if err != nil || each == file && !bytes.Contains(data, []byte(old)) {
			t.Fatalf("%s of %s lacks %q (%v)", each, name, old, err)
		}
		contents[each] = string(data)
	}
	contents[file] = strings.Replace(contents[file], old, replacement, 1)
	return open(t, contents)
}

func TestExpertsAreCheckedFromTheirHeaders(t *testing.T) {
	for _, c := range []struct{ name, file, old, replacement, says string }{
		{"gpt-oss-mxfp4", "config.json", `"num_local_experts": 3`, `"num_local_experts": 4`, "but config.json calls for 4 experts"},
		{"gpt-oss-mxfp4", "config.json", `"intermediate_size": 96`, `"intermediate_size": 64`, "has shape [192 2 16]"},
		{"gpt-oss-mxfp4", "model.safetensors", "down_proj_scales", "down_proj_SCALES", `lacks tensor "model.layers.0.mlp.experts.down_proj.0.weight_scales"`},
		{"gpt-oss-mxfp4", "model.safetensors", "sinks", "SINKS", `lacks tensor "model.layers.0.self_attn.sinks"`},
		{"qwen3-moe-awq", "model.safetensors", "2.up_proj.qweight", "3.up_proj.qweight", `lacks tensor "model.layers.0.mlp.experts.2.up_proj.qweight"`},
	} {
		_, err := editedCase(t, c.name, c.file, c.old, c.replacement)
		wantRefusal(t, err, quant.ErrDamaged, c.says)
	}
}

func TestALoadSaysThatExpertsKeepTheirActivations(t *testing.T) {
	m, err := editedCase(t, "mixtral-fp8-static", "config.json", "{", "{")
	if err != nil || !slices.Contains(m.Notes(16), plainInputsNote) {
		t.Errorf("got %v, or no such note", err)
	}
}

func TestAQuantisedRouterIsHeldDense(t *testing.T) {
	m := mustOpen(t, files{"config.json": tiny(`"model_type":"mixtral","hidden_size":64,"intermediate_size":64,
		"quantization_config":{"quant_method":"gptq","bits":4,"group_size":32,"desc_act":true}`)})
	router := m.Program(16).Ops[7].(op.Experts).Router
	packed, err := m.source.Matrix(router.Name, router.Rows, router.Cols)
	if err != nil {
		t.Fatal(err)
	}
	values, err := quant.Floats(packed, router.Parts[0])
	if err != nil || !router.Parts[0].Layout().Code.Dense() || quant.Order(packed) == nil {
		t.Fatalf("got %v and %+v", err, router.Parts[0].Layout())
	}
	for row := range router.Rows {
		for col, input := range quant.Order(packed) {
			if got, want := values[(router.Rows+row)*router.Cols+int(input)], values[row*router.Cols+col]; got != want {
				t.Fatalf("expert %d weighs input %d by %g, not %g", row, input, got, want)
			}
		}
	}
}
