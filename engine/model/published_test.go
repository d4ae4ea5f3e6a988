package model_test

import (
	"errors"
	"path/filepath"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/quant"
)

// published lists the configs that must plan. The counts are transformers' num_parameters.
var published = map[string]struct {
	parameters int64
	format     string
	// window is that of the first layer, in a model that has two groups.
	window int
}{
	"Llama-3.1-8B-Instruct":          {parameters: 8_030_261_248},
	"Llama-3.1-70B-Instruct":         {parameters: 70_553_706_496},
	"Llama-3.2-1B-Instruct":          {parameters: 1_235_814_400},
	"Mistral-Nemo-Instruct-2407":     {parameters: 12_247_782_400},
	"Phi-3-mini-128k-instruct":       {parameters: 3_821_079_552},
	"Qwen2.5-0.5B":                   {parameters: 494_032_768},
	"Qwen2.5-7B-Instruct":            {parameters: 7_615_616_512},
	"Qwen3-0.6B":                     {parameters: 596_049_920},
	"Qwen3-32B":                      {parameters: 32_762_123_264},
	"Qwen3-30B-A3B":                  {parameters: 30_532_122_624},
	"gemma-3-1b-it":                  {parameters: 999_885_952, window: 512},
	"gemma-3-27b-it":                 {parameters: 27_009_346_304, window: 1024},
	"gpt-oss-20b":                    {format: "MXFP4, 4-bit experts"},
	"Genz-70b-GPTQ":                  {format: "GPTQ, 3 bits"},
	"Qwen3-32B-FP8":                  {format: "FP8, blocks of 128 x 128"},
	"Llama-3.2-1B-Instruct-bnb-4bit": {format: "bitsandbytes, nf4, blocks of 64, double quantisation"},
}

func TestPublishedConfigsPlanOrAreRefusedByName(t *testing.T) {
	paths := must(filepath.Glob("../../../shared/configs/*.json"))
	if paths == nil {
		t.Skip("there are no published configs beside the repository")
	}
	for _, path := range paths {
		name := strings.TrimSuffix(filepath.Base(path), ".json")
		t.Run(name, func(t *testing.T) {
			m, err := model.Open(path, model.Options{RandomWeights: true})
			want, runs := published[name]
			if err != nil && !runs {
				wantRefusalByName(t, path, err)
				return
			} else if err != nil {
				t.Fatal(err)
			}
			if runs && m.Format != want.format {
				t.Errorf("the format is %q, not %q", m.Format, want.format)
			}
			groups := m.Program(m.MaxContext).Groups
			if want.parameters != 0 && (m.Parameters != want.parameters || m.DType != quant.BF16 || len(groups) != 1+min(want.window, 1) || groups[0].Window != want.window) {
				t.Errorf("%d parameters of %s in groups %+v", m.Parameters, m.DType, groups)
			}
			wantPlans(t, m)
		})
	}
}

func wantRefusalByName(t *testing.T, path string, err error) {
	var config struct{ Architectures []string }
	must(0, quant.ReadJSON(path, &config))
	refused, runs, _ := strings.Cut(err.Error(), "; it runs ")
	if !errors.Is(err, quant.ErrUnsupported) || !strings.Contains(refused, config.Architectures[0]) {
		t.Errorf("%s is not refused by name: %v", config.Architectures[0], err)
	}
	for _, family := range []string{"Llama", "Mistral", "Qwen2", "Qwen3", "Phi3"} {
		if !strings.Contains(runs, family+"ForCausalLM") {
			t.Errorf("the refusal does not offer %s: %v", family, err)
		}
	}
}

func wantPlans(t *testing.T, m *model.Model) {
	cpu := plan.Device{Kind: plan.CPU, TotalBytes: 1 << 40, FreeBytes: 1 << 40, Threads: 8}
	card, other := cpu, cpu
	card.Kind, other.Kind, other.Index, other.UUID = plan.CUDA, plan.CUDA, 1, "other"
	for _, devices := range [][]plan.Device{{cpu}, {card}, {card, other}} {
		p, err := plan.Across(m, devices, plan.Options{TensorParallel: len(devices)})
		if err != nil {
			t.Errorf("on %d of %v: %v", len(devices), devices[0].Kind, err)
		} else if p.MaxModelLen != m.MaxContext {
			t.Errorf("on %d of %v: the context is %d, not %d", len(devices), devices[0].Kind, p.MaxModelLen, m.MaxContext)
		}
	}
}
