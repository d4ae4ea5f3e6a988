package tokenizer

import (
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/quant"
	"github.com/llmd/llmd/quant/gguf"
)

// embedded writes a tokenizer as llama.cpp's converter does. Without a pre-tokenizer's name it is SentencePiece.
func embedded(name, pre string) gguf.Metadata {
	var spec fileSpec
	must(0, readJSON(filepath.Join("testdata", name, tokenizersName), &spec))
	original := family(name)
	tokens, kinds := make([]string, original.Size()), make([]float64, original.Size())
	for id := range spec.Model.Vocab.tokens.len() {
		if tokens[id], kinds[id] = string(spec.Model.Vocab.tokens.at(id)), normalPiece; strings.HasPrefix(tokens[id], "<0x") {
			kinds[id] = bytePiece
		}
	}
	m := gguf.Metadata{ggufKey + "model": "gpt2", ggufKey + "pre": pre}
	for _, token := range numberAdded(spec.AddedTokens, must(readConfig(filepath.Join("testdata", name))), &spec.Model.Vocab) {
		if tokens[token.id], kinds[token.id] = token.Content, userPiece; token.Special {
			kinds[token.id] = controlPiece
		} else if strings.HasPrefix(token.Content, spaceMark) { // so that merges still lead to it
			kinds[token.id] = normalPiece
		}
		for _, role := range []string{"bos", "eos"} {
			if original.named[role+"_token"] == token.Content {
				m[ggufKey+role+"_token_id"] = float64(token.id)
			}
		}
	}
	var merges []string
	for i := 0; i < spec.Model.Merges.len(); i += 2 {
		merges = append(merges, string(spec.Model.Merges.at(i))+" "+string(spec.Model.Merges.at(i+1)))
	}
	m[ggufKey+"tokens"], m[ggufKey+"token_type"], m[ggufKey+"merges"] = append(tokens, "[PAD]"), append(kinds, unusedPiece), merges
	switch pre {
	case "":
		m[ggufKey+"model"], m[ggufKey+"scores"] = "llama", make([]float64, len(tokens)+1)
	case "gemma4":
		m[ggufKey+"model"] = pre
	}
	m[ggufKey+"add_space_prefix"] = name != "gemma"
	return m
}

func TestEmbeddedTokenizersMatchTheTokenizersPackage(t *testing.T) {
	for _, variant := range []string{"llama3 llama-bpe", "qwen qwen2", "nemo tekken", "smollm smollm", "mistral", "llama2", "gemma", "gemma gemma4"} {
		name, pre, _ := strings.Cut(variant, " ")
		var groups []struct {
			Cases []struct {
				Text, Decoded string
				IDs           []int32
			}
		}
		must(0, json.Unmarshal(must(os.ReadFile(filepath.Join("testdata", name, "cases.json"))), &groups))
		metadata := embedded(name, pre)
		if name == "llama2" { // whose rules for spaces Phi-3 has
			metadata["general.architecture"] = "phi3"
		}
		tok := must(FromGGUF("m.gguf", metadata))
		if original := family(name); tok.Size() != original.Size() || tok.eos != original.eos {
			t.Errorf("%s has %d tokens and ends with %d", name, tok.Size(), tok.eos)
		}
		for _, c := range groups[0].Cases {
			if pre == "" && name != "gemma" && slices.ContainsFunc(c.IDs[1:], func(id int32) bool { return tok.special[id] }) {
				continue // a space follows control tokens
			}
			if got := must(tok.Encode(c.Text, true)); !slices.Equal(got, c.IDs) || tok.Decode(got, true) != c.Decoded {
				t.Errorf("%s: Encode(%+.200q)\n got %v\nwant %v", variant, c.Text, got, c.IDs)
			}
		}
	}
}

func TestGemma3sRunsOfSpacesAreTokensOfTheirOwn(t *testing.T) {
	m := embedded("gemma", "")
	run := slices.Index(m.Texts(ggufKey+"tokens"), spaceMark+spaceMark)
	m.Texts(ggufKey + "tokens")[run], m.Numbers(ggufKey + "token_type")[run] = "  ", userPiece // as the converter writes it
	const text = "  Hello world"
	tok := must(FromGGUF("m.gguf", m))
	if got := must(tok.Encode(text, true)); !slices.Equal(got, must(family("gemma").Encode(text, true))) || tok.Decode(got, true) != text {
		t.Errorf("got %v", got)
	}
}

func TestBadEmbeddedTokenizersAreExplained(t *testing.T) {
	good := embedded("llama3", "llama-bpe")
	for _, c := range []struct {
		key   string
		value any
		says  string
	}{
		{"pre", "falcon", `the pre-tokenizer "falcon" is not supported`}, {"model", "t5", `the model "t5" is not supported`},
		{"model", "llama", "0 scores"}, {"token_type", "none", "0 token types"}, {"merges", []string{"a"}, "not in the vocabulary"},
		{"bos_token_id", 1e9, "names none"},
	} {
		m := maps.Clone(good)
		m[ggufKey+c.key] = c.value
		if _, err := FromGGUF("m.gguf", m); err == nil || !strings.Contains(err.Error(), c.says) {
			t.Errorf("got %v, want %q", err, c.says)
		}
	}
	if _, err := FromGGUF("m.gguf", nil); !errors.Is(err, ErrNoFiles) {
		t.Errorf("got %v", err)
	}
}

func TestPhisEmbeddedTokensSwallowWhiteSpace(t *testing.T) {
	for _, c := range []struct{ architecture, pre, text, want string }{
		{"phi3", "gpt-4o", "a <|im_sep|>\n a <|endoftext|> a", "a <|im_sep|>a <|endoftext|> a"},
		{"phi3", "dbrx", "a <|im_sep|>\n a <|endoftext|> a", "a<|im_sep|>a<|endoftext|>a"},
		{"llama", "dbrx", "a <|im_sep|> a", "a<|im_sep|>a"},
		{"gpt-oss", "gpt-4o", "a <|im_sep|> a", "a <|im_sep|> a"},
	} {
		tok := must(FromGGUF("m.gguf", gguf.Metadata{
			"general.architecture": c.architecture, ggufKey + "model": "gpt2", ggufKey + "pre": c.pre, ggufKey + "merges": []string{"Ġ a"},
			ggufKey + "tokens":     []string{"a", "Ġ", "Ċ", "Ġa", "<|im_sep|>", "<|endoftext|>"},
			ggufKey + "token_type": []float64{normalPiece, normalPiece, normalPiece, normalPiece, controlPiece, controlPiece},
		}))
		if got := tok.Decode(must(tok.Encode(c.text, true)), false); got != c.want {
			t.Errorf("%s with %s keeps %q, want %q", c.architecture, c.pre, got, c.want)
		}
	}
}

// TestRealGGUFFilesTokenizeAsTheOriginalDoes takes the files that by_llamacpp.py wrote into $LLMD_TEST_GGUF.
func TestRealGGUFFilesTokenizeAsTheOriginalDoes(t *testing.T) {
	if os.Getenv("LLMD_TEST_GGUF") == "" {
		t.Skip("LLMD_TEST_GGUF is not set")
	}
	verdicts := must(filepath.Glob(filepath.Join(os.Getenv("LLMD_TEST_GGUF"), "*/texts.json")))
	if len(verdicts) == 0 {
		t.Fatal("LLMD_TEST_GGUF holds no case")
	}
	for _, path := range verdicts {
		var original map[string][]int32
		must(0, json.Unmarshal(must(os.ReadFile(path)), &original))
		file := must(quant.FindGGUF(filepath.Dir(path)))
		tok := must(FromGGUF(file, must(quant.ReadGGUF(file))))
		for text, want := range original {
			if got := must(tok.Encode(text, true)); !slices.Equal(got, want) {
				t.Errorf("%s: Encode(%+.200q)\n got %v\nwant %v", file, text, got, want)
			}
		}
		t.Logf("%s: %d texts", file, len(original))
	}
}
