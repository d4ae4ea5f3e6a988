package cuda_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
)

const (
	tinyConfig = `{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16", "num_hidden_layers": 1,
		"hidden_size": 32, "intermediate_size": 32, "vocab_size": 1100, "num_attention_heads": 1, "max_position_embeddings": 64}`
	hybridConfig = `{"model_type": "qwen3_5_text", "num_hidden_layers": 2, "full_attention_interval": 2, "hidden_size": 32, "intermediate_size": 32,
		"vocab_size": 100, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 64,
		"linear_num_key_heads": 1, "linear_num_value_heads": 1}`
	sandwichConfig = `{"model_type": "gemma4_text", "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 100,
		"num_attention_heads": 1, "num_key_value_heads": 1, "global_head_dim": 32, "max_position_embeddings": 64,
		"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 100, "final_logit_softcapping": 30}`
	splittableConfig = `{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16", "num_hidden_layers": 2,
		"hidden_size": 32, "intermediate_size": 32, "vocab_size": 100, "num_attention_heads": 2, "max_position_embeddings": 64}`
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func tinyModel(t *testing.T, config string) *model.Model {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(config), 0o600))
	m, err := model.Open(dir, model.Options{RandomWeights: true})
	must(t, err)
	t.Cleanup(func() { must(t, m.Close()) })
	return m
}

func openTiny(t *testing.T, options plan.Options) backend.Backend {
	return openConfig(t, tinyConfig, options)
}

func openConfig(t *testing.T, modelConfig string, options plan.Options) backend.Backend {
	m := tinyModel(t, modelConfig)
	p, err := plan.New(m, plan.Device{Kind: plan.CUDA, TotalBytes: 1 << 40, FreeBytes: 1 << 40}, options)
	must(t, err)
	b, err := config().Open(p.Program(m), p, nil, nil, func(backend.Stage, int64, int64) {})
	must(t, err)
	t.Cleanup(func() { must(t, b.Close()) })
	return b
}

// admit adds a sequence of n tokens to a step, in the next slot and its page.
func admit(s *step.Step, n int, sampling step.Sampling) {
	slot := len(s.Spans)
	s.Admits = append(s.Admits, step.Admit{Slot: slot, Sampling: &sampling, Prompt: []int32{1, 2}})
	s.Tables = append(s.Tables, step.TableUpdate{Slot: slot, Pages: []int32{int32(slot)}})
	s.Spans = append(s.Spans, step.Span{Slot: slot, Row: len(s.Tokens), Len: n})
	s.Tokens = append(s.Tokens, make([]int32, n)...)
	s.Queries, s.Results = append(s.Queries, step.Query{Row: len(s.Tokens) - 1, Slot: slot, Target: step.Draw}), append(s.Results, step.Result{})
}

func TestAStepAllocatesNothing(t *testing.T) {
	for _, modelConfig := range []string{tinyConfig, hybridConfig, sandwichConfig} {
		b := openConfig(t, modelConfig, plan.Options{MaxSeqs: 2, MaxStepTokens: 16, Quantization: "int8", KVCacheDType: "fp8"})
		for _, tokens := range []int{1, 5} { // a graph, and launches
			var s step.Step
			admit(&s, tokens, step.Sampling{Temperature: 1, TopP: 0.9, RepetitionPenalty: 1.1})
			admit(&s, tokens, step.Sampling{TopP: 1, RepetitionPenalty: 1})
			s.Spans[1].To = 1
			if n := testing.AllocsPerRun(3, func() { must(t, b.Launch(&s)); must(t, b.Collect(&s)) }); n != 0 {
				t.Errorf("a step of %d tokens a sequence allocates %v times", tokens, n)
			}
		}
	}
}

func TestEverySlotMayHaveAFullSteerAndThatAllocatesNothing(t *testing.T) {
	const slots, vocab = 3, 1100
	b := openTiny(t, plan.Options{MaxSeqs: slots, MaxStepTokens: 16})
	var s step.Step
	for slot := range slots {
		admit(&s, 1, step.Sampling{TopP: 1, RepetitionPenalty: 1})
		steer := step.Steer{Query: slot, Allowed: make(step.Mask, step.MaskWords(vocab))}
		for token := range int32(step.MaxBiases) {
			steer.Bias = append(steer.Bias, step.Bias{Token: token, Value: -1000})
		}
		steer.Allowed.Add(int32(slot))
		steer.Allowed.Add(int32(vocab - 1 - slot))
		s.Steers = append(s.Steers, steer)
	}
	if n := testing.AllocsPerRun(3, func() { must(t, b.Launch(&s)); must(t, b.Steer(&s)); must(t, b.Collect(&s)) }); n != 0 {
		t.Errorf("it allocates %v times", n)
	}
	for slot, result := range s.Results {
		if int(result.Token) != vocab-1-slot {
			t.Errorf("slot %d drew %d", slot, result.Token)
		}
	}
}

func TestAStepMayChangeMoreThanOneUploadHolds(t *testing.T) {
	const slots = plan.CUDAPatches/(2*step.MaxBiases) + 2
	b := openTiny(t, plan.Options{MaxSeqs: slots, MaxStepTokens: slots, Eager: true})
	var s step.Step
	for slot := range slots {
		sampling := step.Sampling{TopP: 1, RepetitionPenalty: 1, Bias: make([]step.Bias, step.MaxBiases)}
		for i := range sampling.Bias {
			sampling.Bias[i].Token = int32(i)
		}
		sampling.Bias[step.MaxBiases-1-slot].Value = 100
		admit(&s, 1, sampling)
	}
	must(t, b.Launch(&s))
	must(t, b.Collect(&s))
	for slot, result := range s.Results {
		if want := step.MaxBiases - 1 - slot; int(result.Token) != want {
			t.Errorf("slot %d drew %d, and its bias forces %d", slot, result.Token, want)
		}
	}
}
