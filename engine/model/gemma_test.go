package model

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

const (
	gemma3Keys = `"model_type":"gemma3_text","num_hidden_layers":2,`
	gemma4Keys = `"model_type":"gemma4_text","num_hidden_layers":2,`
)

func TestBadGemmaConfigsAreExplained(t *testing.T) {
	for reason, cases := range map[error]map[string]string{
		quant.ErrUnsupported: {
			gemma3Keys + `"attn_logit_softcapping":50`:                                                    "sets attn_logit_softcapping to 50",
			gemma3Keys + `"hidden_activation":"gelu"`:                                                     `sets hidden_activation to "gelu"`,
			gemma3Keys + `"use_bidirectional_attention":true`:                                             "sets use_bidirectional_attention to true",
			gemma3Keys + `"rope_parameters":{"rope_theta":5}`:                                             `sets "rope_theta" in rope_parameters`,
			gemma3Keys + `"rope_scaling":{"type":"linear","factor":8}`:                                    "call it rope_type",
			gemma3Keys + `"rope_parameters":{"sliding_attention":{"rope_type":"dynamic","factor":2}}`:     "dynamic RoPE in layers with a window",
			gemma4Keys + `"use_bidirectional_attention":"all"`:                                            `sets use_bidirectional_attention to "all"`,
			gemma4Keys + `"query_pre_attn_scalar":256`:                                                    "sets query_pre_attn_scalar to 256",
			gemma4Keys + `"rope_scaling":{"factor":8}`:                                                    "sets rope_scaling",
			gemma4Keys + `"per_layer_config":{"0":{"head_dim":8}}`:                                        `sets "head_dim" for layer 0 alone`,
			gemma4Keys + `"per_layer_config":{"1":{"intermediate_size":8}}`:                               `sets "intermediate_size" for layer 1 alone`,
			gemma4Keys + `"per_layer_config":{"1":{"skip":["mlp"]}}`:                                      "per_layer_config with more than sizes of heads",
			gemma4Keys + `"rope_parameters":{"full_attention":{"partial_rotary_factor":0.5}}`:             "partial_rotary_factor",
			gemma4Keys + `"layer_types":["chunked_attention","full_attention"],"num_kv_shared_layers":1`:  `"chunked_attention"`,
			`"model_type":"gemma3","text_config":` + tiny(gemma3Keys+`"final_logit_softcapping":30`):      "final_logit_softcapping in a multimodal",
			`"model_type":"gemma3n","architectures":["Gemma3nForConditionalGeneration"],"text_config":{}`: "Gemma3nForConditionalGeneration",
		},
		quant.ErrDamaged: {
			gemma3Keys + `"query_pre_attn_scalar":0`:                                 "query_pre_attn_scalar is 0",
			gemma3Keys + `"sliding_window_pattern":0`:                                "sliding_window_pattern is 0",
			gemma3Keys + `"sliding_window":null`:                                     "no positive sliding_window",
			gemma3Keys + `"final_logit_softcapping":0`:                               "final_logit_softcapping is 0",
			gemma4Keys + `"layer_types":[]`:                                          "layer_types has 0 entries",
			gemma4Keys + `"sliding_window":null`:                                     "no positive sliding_window",
			gemma4Keys + `"global_head_dim":7`:                                       "global_head_dim is 7",
			gemma4Keys + `"attention_k_eq_v":true,"num_global_key_value_heads":3`:    "num_global_key_value_heads (3)",
			gemma4Keys + `"num_kv_shared_layers":1`:                                  "must leave a layer of each type",
			gemma4Keys + `"num_kv_shared_layers":-1`:                                 "num_kv_shared_layers is -1",
			gemma4Keys + `"hidden_size_per_layer_input":-1`:                          "hidden_size_per_layer_input is -1",
			gemma4Keys + `"vocab_size_per_layer_input":9`:                            "vocab_size_per_layer_input is 9",
			gemma4Keys + `"enable_moe_block":true,"num_experts":2,"top_k_experts":3`: "top_k_experts is 3",
			gemma4Keys + `"per_layer_config":{"2":{"head_dim":8}}`:                   `names layer "2" of 2`,
		},
	} {
		for keys, says := range cases {
			_, err := open(t, files{"config.json": tiny(keys)})
			wantRefusal(t, err, reason, says)
		}
	}
}

// The counts are transformers' num_parameters of the text models, which leave out each layer's gain.
func TestGemma4HasThePublishedShapes(t *testing.T) {
	fifth := strings.Repeat(`,"sliding_attention"`, 4) + `,"full_attention"`
	for keys, want := range map[string]struct {
		parameters int64
		groups     []op.Group
	}{
		`"hidden_size":1536,"intermediate_size":6144,"num_hidden_layers":35,"num_key_value_heads":1,"num_kv_shared_layers":20,
		"use_double_wide_mlp":true,"layer_types":[` + strings.Repeat(fifth, 7)[1:] + "]": {
			4_628_569_344 + 35, []op.Group{{State: op.State{KVHeads: 1, HeadDim: 256, Window: 512}, Layers: 12}, {State: op.State{KVHeads: 1, HeadDim: 512}, Layers: 3}},
		},
		`"hidden_size":2816,"intermediate_size":2112,"num_attention_heads":16,"num_key_value_heads":8,"num_global_key_value_heads":2,"attention_k_eq_v":true,
		"hidden_size_per_layer_input":0,"enable_moe_block":true,"num_experts":128,"top_k_experts":8,"moe_intermediate_size":704,"sliding_window":1024`: {
			25_233_141_760 + 30, []op.Group{{State: op.State{KVHeads: 8, HeadDim: 256, Window: 1024}, Layers: 25}, {State: op.State{KVHeads: 2, HeadDim: 512}, Layers: 5}},
		},
	} {
		m := mustOpen(t, files{"config.json": fmt.Sprintf(`{"model_type":"gemma4","text_config":{"use_bidirectional_attention":"vision",%s}}`, keys)})
		if groups := m.Program(16).Groups; m.Parameters != want.parameters || !slices.Equal(groups, want.groups) || !slices.Contains(m.Notes(16), textOnlyNote) {
			t.Errorf("got %d parameters in groups %+v, not %+v", m.Parameters, groups, want)
		}
	}
}

func TestRandomGemmaNormsScaleByOne(t *testing.T) {
	m := mustOpen(t, files{"config.json": tiny(gemma3Keys + `"head_dim":4`)})
	scale, err := quant.Floats(attentions(m.Program(16))[0].QNorm.Scale.Parts...)
	if err != nil || !slices.Equal(scale, []float32{1, 1, 1, 1}) {
		t.Errorf("got %v, %v", scale, err)
	}
}

func TestLinearScalingDoesNotLengthenGemmasContext(t *testing.T) {
	m := mustOpen(t, files{"config.json": tiny(gemma3Keys + `"sliding_window_pattern":2,"rope_scaling":{"rope_type":"linear","factor":8}`)})
	if layers := attentions(m.Program(16)); m.MaxContext != 131072 || layers[0].RoPE.InvFreq[0] != 1 || layers[1].RoPE.InvFreq[0] != 0.125 {
		t.Errorf("the context is %d, and the layers are %+v", m.MaxContext, layers)
	}
}

func TestGemmaTakesTheOriginalContextOnlyFromItsRoPESettings(t *testing.T) {
	const yarn = gemma3Keys + `"sliding_window_pattern":2,"head_dim":64,"rope_scaling":{"rope_type":"yarn","factor":4,"original_max_position_embeddings":4096}`
	frequencies := func(keys string) []float32 {
		return attentions(mustOpen(t, files{"config.json": tiny(keys)}).Program(16))[1].RoPE.InvFreq
	}
	if got, want := frequencies(yarn+`,"original_max_position_embeddings":64`), frequencies(yarn); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
