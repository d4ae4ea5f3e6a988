package model

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

const hybrid = `"model_type":"qwen3_5_text","head_dim":16,"num_hidden_layers":4,`

func TestBadQwen35ConfigsAreExplained(t *testing.T) {
	for reason, cases := range map[error]map[string]string{
		quant.ErrUnsupported: {
			`"linear_conv_kernel_dim":3`:                               "sets linear_conv_kernel_dim to 3",
			`"attn_output_gate":false`:                                 "sets attn_output_gate to false",
			`"output_gate_type":"sigmoid"`:                             `sets output_gate_type to "sigmoid"`,
			`"attention_bias":true`:                                    "sets attention_bias to true",
			`"full_attention_interval":5`:                              "has no layer of type full_attention",
			`"rope_parameters":{"xdrope_section":1}`:                   "xdrope_section",
			`"layer_types":["full_attention","mamba","mamba","mamba"]`: `has a layer of type "mamba"`,
		},
		quant.ErrDamaged: {
			`"linear_num_key_heads":5`:         "linear_num_value_heads (32) is not a multiple of linear_num_key_heads (5)",
			`"linear_num_key_heads":0`:         "linear_num_key_heads is 0",
			`"linear_value_head_dim":100000`:   "linear_value_head_dim is 100000",
			`"vocab_size":"10"`:                `{"vocab_size":"10"}`,
			`"full_attention_interval":0`:      "full_attention_interval is 0",
			`"layer_types":["full_attention"]`: "layer_types has 1 entries for 4 layers",
		},
	} {
		for keys, says := range cases {
			for _, config := range []string{tiny(hybrid + keys), `{"model_type":"qwen3_5","text_config":` + tiny(hybrid+keys) + "}"} {
				_, err := open(t, files{"config.json": config})
				wantRefusal(t, err, reason, says)
			}
		}
	}
}

// The counts are transformers' num_parameters of the text models.
func TestQwen35sDefaultsAreThe9BAndThe35B(t *testing.T) {
	for kind, want := range map[string]struct {
		parameters int64
		recurrent  int
	}{"qwen3_5": {8_953_803_264, 24}, "qwen3_5_moe": {34_660_610_688, 30}} {
		m := mustOpen(t, files{"config.json": fmt.Sprintf(`{"model_type":%q}`, kind)})
		if r := m.Program(16).Recurrent; m.Parameters != want.parameters || r.Layers != want.recurrent || r.Share != 2 {
			t.Errorf("%s has %d parameters, and %+v", kind, m.Parameters, r)
		}
	}
}

func TestAMultimodalCheckpointLoadsAsItsTextModelAndSaysSo(t *testing.T) {
	text := tiny(hybrid + `"eos_token_id":3`)
	m := mustOpen(t, files{"config.json": `{"architectures":["Qwen3_5ForConditionalGeneration"],"eos_token_id":[4],"dtype":"float16",
		"vocab_size":99,"hidden_act":"gelu","vision_config":{"depth":2},"text_config":` + text + "}"})
	if m.Vocab != 10 || m.DType != quant.F16 || !slices.Equal(m.EOS, []int32{3, 4}) || !slices.Contains(m.Notes(16), textOnlyNote) {
		t.Errorf("got %+v", m)
	}
	if notes := mustOpen(t, files{"config.json": text}).Notes(16); slices.Contains(notes, textOnlyNote) {
		t.Errorf("a text model has the notes %q", notes)
	}
}

func TestAQuantisersSkipListGoesByTheStoredNames(t *testing.T) {
	m := mustOpen(t, files{"config.json": `{"model_type":"qwen3_5","text_config":{"num_hidden_layers":4},"quantization_config":
		{"quant_method":"fp8","weight_block_size":[128,128],"modules_to_not_convert":["in_proj_a","in_proj_b","model.language_model.layers.1"]}}`})
	for _, o := range m.Program(16).Ops {
		if l, ok := o.(op.Linear); ok && strings.Contains(l.Weight.Name, "in_proj") {
			for i, part := range l.Weight.Parts {
				if part.Layout().Code.Dense() != (i >= 4 || strings.Contains(l.Weight.Name, "layers.1.")) {
					t.Errorf("part %d of %s is %s", i, l.Weight.Name, part.Layout().Code)
				}
			}
		}
	}
}
