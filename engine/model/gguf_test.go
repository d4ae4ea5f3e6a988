package model_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/quant"
)

const ggufDir = "../../quant/fixtures/testdata/llamacpp"

func ggufCopy(t *testing.T, family string) string {
	dir := t.TempDir()
	must(0, os.CopyFS(dir, os.DirFS(filepath.Join(ggufDir, family))))
	return dir
}

func TestAGGUFModelGoesByAnyOfItsNames(t *testing.T) {
	split, blob := ggufCopy(t, "qwen3"), ggufCopy(t, "qwen2")
	must(0, os.Rename(filepath.Join(blob, "model.gguf"), filepath.Join(blob, "sha256-00")))
	must(0, os.WriteFile(filepath.Join(blob, "generation_config.json"), []byte("another model's"), 0o600))
	for path, format := range map[string]string{
		split: "GGUF, Q4_0 with Q4_K, Q8_0, Q5_1",
		filepath.Join(split, "model-00002-of-00003.gguf"): "GGUF, Q4_0 with Q4_K, Q8_0, Q5_1",
		filepath.Join(blob, "sha256-00"):                  "GGUF, Q4_K with Q6_K, Q5_0, Q5_K, Q8_0",
	} {
		for _, random := range []bool{false, true} {
			m := must(model.Open(path, model.Options{RandomWeights: random}))
			if m.Format != format || m.Quantization != quant.MethodGGUF || m.Vocab != 40 || m.Close() != nil {
				t.Errorf("%s: got %+v", path, m)
			}
		}
	}
}

func TestBadGGUFFoldersAreExplained(t *testing.T) {
	const second = "model-00002-of-00003.gguf"
	for says, spoil := range map[string]func(dir string) error{
		second + ", part 2 of 3, is missing": func(dir string) error { return os.Remove(filepath.Join(dir, second)) },
		second + " is cut off":               func(dir string) error { return os.Truncate(filepath.Join(dir, second), 1000) },
		"holds 2 GGUF models":                func(dir string) error { return os.WriteFile(filepath.Join(dir, "other.gguf"), nil, 0o600) },
		"is part 3 of 3, but its name": func(dir string) error {
			return os.Rename(filepath.Join(dir, "model-00003-of-00003.gguf"), filepath.Join(dir, second))
		},
	} {
		dir := ggufCopy(t, "qwen3")
		must(0, spoil(dir))
		if _, err := model.Open(dir, model.Options{}); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want %q", err, says)
		}
	}
}

// openEdited opens the Llama fixture with each old text replaced by one of the same length.
func openEdited(t *testing.T, old, replacement string) error {
	path, file := filepath.Join(t.TempDir(), "m.gguf"), must(os.ReadFile(filepath.Join(ggufDir, "llama/model.gguf")))
	must(0, os.WriteFile(path, bytes.ReplaceAll(file, []byte(old), []byte(replacement)), 0o600))
	m, err := model.Open(path, model.Options{})
	if err == nil {
		m.Program(min(m.MaxContext, 64))
		err = m.Close()
	}
	return err
}

func TestBadGGUFHeadersAreRefusedByName(t *testing.T) {
	const embeddings = "token_embd.weight\x02\x00\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00\x28\x00\x00\x00\x00\x00\x00\x00"
	for _, c := range []struct {
		old, replacement, says string
		reason                 error
	}{
		{"llama", "mamba", `architecture "mamba", which llmd cannot run from a GGUF file; it runs gemma3, gemma4, gpt-oss, llama, phi3, qwen2, qwen3`, quant.ErrUnsupported},
		{embeddings + "\x0c", embeddings + "\x10", "the type IQ2_XXS, which llmd cannot load; use a file whose types are BF16, F16, F32, IQ4_NL", quant.ErrUnsupported},
		{embeddings + "\x0c", embeddings + "\x63", "the type number 99", quant.ErrUnsupported},
		{"GGUF\x03\x00\x00\x00", "GGUF\x01\x00\x00\x00", "version 1", quant.ErrUnsupported},
		{"GGUF\x03\x00\x00\x00", "GGUF\x00\x00\x00\x03", "big-endian", quant.ErrUnsupported},
		{"GGUF\x03", "<!DOC", "is not a GGUF file", quant.ErrDamaged},
		{"llama.vocab_size", "llama.logit_gain", `sets "llama.logit_gain" to "40"`, quant.ErrUnsupported},
		{"dimension_count\x04\x00\x00\x00\x20", "dimension_count\x04\x00\x00\x00\x10", "llama.rope.dimension_count", quant.ErrUnsupported},
		{"blk.0.ffn_gate.weight", "blk.0.ffn_up.0.weight", "has a tensor for each expert", quant.ErrUnsupported},
		{"rope_freqs", "rope_other", `holds tensor "rope_other.weight"`, quant.ErrUnsupported},
		{"llama.block_count", "other.block_count", "llama.block_count is missing", quant.ErrDamaged},
		{"blk.1.ffn_up", "blk.1.ffn_UP", `lacks tensor "blk.1.ffn_up.weight"`, quant.ErrDamaged},
	} {
		if err := openEdited(t, c.old, c.replacement); !errors.Is(err, c.reason) || !strings.Contains(err.Error(), c.says) {
			t.Errorf("got %v, want %q", err, c.says)
		}
	}
}

func FuzzGGUF(f *testing.F) {
	f.Add("block_count\x04\x00\x00\x00\x02", "block_count\x04\x00\x00\x00\x01")
	f.Add("head_count\x04\x00\x00\x00\x02", "head_count\x06\x00\x00\x00\x00")
	f.Fuzz(func(t *testing.T, old, replacement string) {
		n := min(len(old), len(replacement))
		if err := openEdited(t, old[:n], replacement[:n]); err != nil && !errors.Is(err, quant.ErrDamaged) && !errors.Is(err, quant.ErrUnsupported) {
			t.Error(err)
		}
	})
}
