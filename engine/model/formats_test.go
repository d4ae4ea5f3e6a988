package model

import (
	"cmp"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

func TestBenchmarkConfigsMakeRandomWeightsInTheirFormats(t *testing.T) {
	want := map[string]string{
		"70b-awq":           "AWQ, 4 bits, groups of 128",
		"8b-awq":            "AWQ, 4 bits, groups of 128",
		"8b-bnb-int8":       "bitsandbytes, 8 bits",
		"8b-bnb-nf4":        "bitsandbytes, nf4, blocks of 64, double quantisation",
		"8b-fp8-block":      "FP8, blocks of 128 x 128",
		"8b-fp8-dynamic":    "compressed-tensors, 8-bit floats, dynamic 8-bit activations",
		"8b-fp8-static":     "FP8, a scale for each tensor, static 8-bit activations",
		"8b-gptq":           "GPTQ, 4 bits, groups of 128",
		"8b-gptq-2bit":      "GPTQ, 2 bits, groups of 128",
		"8b-gptq-3bit":      "GPTQ, 3 bits, groups of 128",
		"8b-gptq-8bit":      "GPTQ, 8 bits, groups of 128",
		"8b-gptq-act-order": "GPTQ, 4 bits, groups of 128, act-order",
		"8b-hqq":            "HQQ, 4 bits, groups of 64",
		"8b-mxfp4":          "compressed-tensors, MXFP4",
		"8b-nvfp4":          "compressed-tensors, NVFP4",
		"8b-w4a16":          "compressed-tensors, 4 bits, groups of 128",
		"8b-w8a16":          "compressed-tensors, 8 bits",
		"8b-w8a8":           "compressed-tensors, 8 bits, dynamic 8-bit activations",
	}
	for name, format := range want {
		m, err := Open(filepath.Join("../../packaging/bench/formats", name+".json"), Options{RandomWeights: true})
		if err != nil {
			t.Fatal(err)
		}
		ops := m.Program(16).Ops
		table, head := ops[0].(op.Embed).Table.Parts[0], ops[len(ops)-1].(op.Linear).Weight.Parts[0]
		if m.Format != format || !m.Random || !table.Layout().Code.Dense() || !head.Layout().Code.Dense() {
			t.Errorf("%s: got %q, with a table in %s and a head in %s", name, m.Format, table.Layout().Code, head.Layout().Code)
		}
		queries := ops[2].(op.Linear).Weight.Parts[0]
		_, cols := queries.Shape()
		stored, row := make([]byte, queries.Layout().Bytes(1, cols)), make([]float32, cols)
		if err := queries.Read(stored, quant.Slice{Row: 7, Rows: 1, Cols: cols}); err != nil {
			t.Fatal(err)
		}
		queries.Layout().Decode(row, stored, cols)
		length := 0.0
		for _, w := range row {
			length = math.Hypot(length, float64(w))
		}
		if queries.Layout().Code.Dense() || !(length > 0.5 && length < 2) {
			t.Errorf("%s: a row in %s has length %g", name, queries.Layout().Code, length)
		}
	}
}

const cases = "../../quant/fixtures/testdata/cases"

// The back ends' tests run these checkpoints, and package quant checks their weights.
func TestFixturesAreDescribedAndHaveWhatTheirJudgesApplied(t *testing.T) {
	described := map[string]string{
		"awq-whole-rows-side-file":  "AWQ, 4 bits",
		"gptq-side-file":            "GPTQ, 4 bits, groups of 32, act-order",
		"gptq-overrides":            "GPTQ, mostly 4 bits, groups of 32",
		"bnb-fp4-skipped":           "bitsandbytes, fp4, blocks of 64",
		"ct-w8a8-static":            "compressed-tensors, 8 bits, static 8-bit activations",
		"ct-nvfp4":                  "compressed-tensors, NVFP4",
		"fp8-fbgemm":                "FBGEMM, a scale for each row, dynamic 8-bit activations",
		"modelopt-fp8-cache-scales": "ModelOpt, FP8, a scale for each tensor, static 8-bit activations",
	}
	leavesActivations := []string{"bnb-int8", "ct-fp8-partial-blocks", "ct-mixed", "ct-nvfp4", "fp8-blocks", "fp8-blocks-powers-of-two", "modelopt-nvfp4", "gemma3-fp8-blocks", "phi-fp8-blocks", "qwen3-moe-fp8-blocks", "qwen3.5-fp8-blocks"}
	folders, err := os.ReadDir(cases)
	if err != nil {
		t.Fatal(err)
	}
	for _, folder := range folders {
		name := folder.Name()
		m, err := Open(filepath.Join(cases, name), Options{})
		if err != nil {
			t.Errorf("%s: %v", name, err)
			continue
		}
		judged := func(variant string) bool {
			_, err := os.Stat(filepath.Join(cases, name, "judge-"+variant+".json"))
			return err == nil
		}
		program, notes := m.Program(16), strings.Join(m.Notes(16), " ")
		attention := attentions(program)[0]
		rounds := program.Ops[attention.QKV.ID].(op.Linear).Weight.Parts[0].Layout().Inputs.Round != ""
		if rounds != judged("rounded") || (len(attention.KeyScales) == attention.KVHeads) != judged("cache") {
			t.Errorf("%s: rounding is %t, and the key scales are %v", name, rounds, attention.KeyScales)
		}
		if m.Format != cmp.Or(described[name], m.Format) || !slices.Contains(quant.Methods(), m.Quantization) {
			t.Errorf("%s: got %q and %q, with notes %q", name, m.Quantization, m.Format, notes)
		}
		if strings.Contains(notes, "activations is not applied") != slices.Contains(leavesActivations, name) || strings.Contains(notes, "not loaded") {
			t.Errorf("%s: got notes %q", name, notes)
		}
		if err := m.Close(); err != nil {
			t.Error(err)
		}
	}
}

func TestDenseWeightsUnderAQuantisedConfigAreRefused(t *testing.T) {
	const awq = `"quantization_config":{"quant_method":"awq"}`
	_, err := open(t, files{"config.json": tiny(awq), "model.safetensors": weights(nil)})
	wantRefusal(t, err, quant.ErrDamaged, "declares AWQ, but")
	_, err = open(t, files{"config.json": tiny(awq), "model.safetensors": weights(shapes{"model.layers.0.mlp.up_proj.weight": nil})})
	wantRefusal(t, err, quant.ErrDamaged, `lacks tensor "model.layers.0.mlp.up_proj.qweight"`)
}

func TestCacheScalesAloneLeaveAModelUnquantised(t *testing.T) {
	m := mustOpen(t, files{"config.json": tiny(`"quantization_config":{"quant_method":"compressed-tensors","kv_cache_scheme":{"type":"float"}}`)})
	if a := attentions(m.Program(16))[0]; m.Quantization != "" || len(a.KeyScales) != 2 || len(a.ValueScales) != 2 {
		t.Errorf("got %q, with scales %v and %v", m.Quantization, a.KeyScales, a.ValueScales)
	}
}
