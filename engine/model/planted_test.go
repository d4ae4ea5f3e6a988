package model_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io/fs"
	"math"
	"math/bits"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/quant"
	"github.com/llmd/llmd/quant/fixtures"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func ignoreProgress[Stage any](Stage, int64, int64) {}

// editTensors changes, in a copy of a fixture, each word of the tensors whose names end so.
func editTensors(dir, suffix string, edit func(i int, word uint32) uint32) {
	name := filepath.Join(dir, "model.safetensors")
	file := must(os.ReadFile(name))
	start := 8 + int(binary.LittleEndian.Uint64(file))
	var header map[string]struct {
		Offsets [2]int `json:"data_offsets"`
	}
	must(0, json.Unmarshal(file[8:start], &header))
	for tensor, entry := range header {
		data := file[start+entry.Offsets[0] : start+entry.Offsets[1]]
		for i := 0; strings.HasSuffix(tensor, suffix) && i < len(data)/4; i++ {
			binary.LittleEndian.PutUint32(data[4*i:], edit(i, binary.LittleEndian.Uint32(data[4*i:])))
		}
	}
	must(0, os.WriteFile(name, file, 0o600))
}

// timesBound returns the reference back end's mean KL divergence from the judge, over its bound.
func timesBound(t *testing.T, dir string) float64 {
	var judge struct {
		Tokens []int32
		MeanKL float64 `json:"mean_kl"`
	}
	must(0, json.Unmarshal(must(os.ReadFile(filepath.Join(dir, "judge.json"))), &judge))
	m, length := must(model.Open(dir, model.Options{})), len(judge.Tokens)
	t.Cleanup(func() { must(0, m.Close()) })
	device := plan.Device{Kind: plan.CPU, TotalBytes: 1 << 30, FreeBytes: 1 << 30, Threads: 1}
	p := must(plan.New(m, device, plan.Options{MaxModelLen: length, MaxSeqs: 1}))
	b := must(ref.Open(m.Program(length), p, nil, nil, ignoreProgress))
	t.Cleanup(func() { must(0, b.Close()) })

	s := &step.Step{
		Admits: []step.Admit{{Sampling: &step.Sampling{TopP: 1, RepetitionPenalty: 1}, Prompt: judge.Tokens}},
		Tables: p.Tables.Lowest(length), Spans: []step.Span{{Len: length}}, Tokens: judge.Tokens, Results: make([]step.Result, length),
	}
	for row := range length {
		s.Queries = append(s.Queries, step.Query{Row: row, Logprobs: true})
	}
	must(0, b.Launch(s))
	must(0, b.Collect(s))
	kl, got, want := 0.0, make([]float32, m.Vocab), make([]float32, m.Vocab)
	for row, halves := range slices.Collect(slices.Chunk(must(os.ReadFile(filepath.Join(dir, "logits.f16"))), 2*m.Vocab)) {
		must(0, b.Logits(row, got))
		quant.F16.Decode(want, halves)
		q := ref.LogSoftmax(got)
		for i, p := range ref.LogSoftmax(want) {
			kl += math.Exp(p) * (p - q[i])
		}
	}
	return kl / float64(length) / (2 * judge.MeanKL)
}

// Each mistake changes the files so that a right decoder reads what a wrong one would.
func TestFormatFixturesExposePlantedMistakes(t *testing.T) {
	words := func(suffix string, edit func(uint32) uint32) func(string) {
		return func(dir string) { editTensors(dir, suffix, func(_ int, word uint32) uint32 { return edit(word) }) }
	}
	offByOne := func(word uint32) uint32 { return word ^ 0x11111111 }
	swapNibbles := func(word uint32) uint32 { return word>>4&0x0f0f0f0f | word&0x0f0f0f0f<<4 }
	unordered := func(group int) func(string) {
		return func(dir string) { editTensors(dir, "g_idx", func(i int, _ uint32) uint32 { return uint32(i / group) }) }
	}
	config := func(old, changed string) func(string) {
		return func(dir string) {
			name := filepath.Join(dir, "config.json")
			must(0, os.WriteFile(name, bytes.ReplaceAll(must(os.ReadFile(name)), []byte(old), []byte(changed)), 0o600))
		}
	}
	for _, planted := range []struct {
		fixture, mistake string
		change           func(dir string)
	}{
		{"awq-g128", "zero points off by one", words("qzeros", offByOne)},
		{"awq-g128", "codes in another nibble order", words("qweight", swapNibbles)},
		{"awq-g128", "zero points in another nibble order", words("qzeros", swapNibbles)},
		{"gptq-4bit-g128", "v1 read as v2", config(`format": "gptq"`, `format": "gptq_v2"`)},
		{"gptq-8bit-v2-head", "v2 read as v1", config(`"gptq_v2"`, `"gptq"`)},
		{"gptq-3bit-whole-rows", "v1 read as v2", config(`format": "gptq"`, `format": "gptq_v2"`)},
		{"gptq-4bit-asymmetric", "codes in another nibble order", words("qweight", swapNibbles)},
		{"gptq-4bit-v2-act-order-short-group", "act-order ignored", unordered(64)},
		{"gptq-2bit-asymmetric-act-order", "act-order ignored", unordered(16)},
		{"ct-w4a16-act-order", "act-order ignored", unordered(32)},
		{"ct-w4a16-asymmetric", "zero points off by one", words("weight_zero_point", offByOne)},
		{"ct-w4a16", "codes read as two's complement", words("weight_packed", func(word uint32) uint32 { return word ^ 0x88888888 })},
		{"ct-nvfp4", "high nibble first", words("weight_packed", swapNibbles)},
		{"ct-mxfp4", "exponents off by one", words("weight_scale", func(word uint32) uint32 { return word + 0x01010101 })},
		{"modelopt-nvfp4", "high nibble first", words("proj.weight", swapNibbles)},
		{"bnb-nf4-double", "low nibble first", words("proj.weight", swapNibbles)},
		{"bnb-nf4-double", "the inner scales dropped", words("nested_absmax", func(uint32) uint32 { return 0 })},
		{"hqq-4bit", "slabs in the wrong order", words("W_q", swapNibbles)},
		{"hqq-4bit", "neighbouring zero points swapped", words(".zero", func(word uint32) uint32 { return bits.RotateLeft32(word, 16) })},
	} {
		t.Run(planted.fixture+"/"+planted.mistake, func(t *testing.T) {
			dir := t.TempDir()
			must(0, os.CopyFS(dir, must(fs.Sub(fixtures.FS, path.Join(fixtures.Cases, planted.fixture)))))
			before := timesBound(t, dir)
			planted.change(dir)
			after := timesBound(t, dir)
			t.Logf("the mean KL goes from %.3f to %.1f times its bound", before, after)
			if !(before < 1 && after > 1) {
				t.Error("the fixture does not tell right from wrong")
			}
		})
	}
}
