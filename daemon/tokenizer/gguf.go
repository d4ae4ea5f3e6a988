package tokenizer

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/llmd/llmd/quant/gguf"
)

// A wordRule is what a GGUF file leaves out of its tokenizer, and only names.
type wordRule struct {
	pattern                        string
	digits, nfc, ignoreMerges, bos bool
}

var (
	llama3Rule = wordRule{pattern: llama3Pattern, ignoreMerges: true, bos: true}
	qwenRule   = wordRule{pattern: qwenPattern, nfc: true}

	// wordRules holds the values of tokenizer.ggml.pre.
	wordRules = map[string]wordRule{
		"llama-bpe": llama3Rule, "llama3": llama3Rule, "llama-v3": llama3Rule,
		"qwen2": qwenRule, "deepseek-r1-qwen": qwenRule,
		"tekken": {pattern: tekkenPattern, ignoreMerges: true, bos: true},
		"qwen35": {pattern: qwen35Pattern, nfc: true},
		"gpt-4o": {pattern: o200kPattern, ignoreMerges: true},
		"dbrx":   {pattern: llama3Pattern}, "smaug-bpe": {pattern: llama3Pattern},
		"smollm": {pattern: gpt2Pattern, digits: true},
		"gpt-2":  {pattern: gpt2Pattern},
	}
)

// ggufKey starts the keys of a tokenizer. Its kinds of token are SentencePiece's.
const ggufKey = "tokenizer.ggml."

// FromGGUF returns the tokenizer in the metadata of the file at path.
func FromGGUF(path string, metadata gguf.Metadata) (*Tokenizer, error) {
	if model := metadata.Text(ggufKey + "model"); model == "" || model == "none" || model == "no_vocab" {
		return nil, fmt.Errorf("%s %w", path, noEmbedded{})
	}
	t, err := parseGGUF(metadata)
	if errors.Is(err, errUnsupported) {
		return nil, fmt.Errorf("%s: %w; use the model's safetensors checkpoint, or a file with SentencePiece or with one of the pre-tokenizers %s",
			path, err, strings.Join(slices.Sorted(maps.Keys(wordRules)), ", "))
	} else if err != nil {
		return nil, damaged(path, err)
	}
	return t, nil
}

type noEmbedded struct{}

func (noEmbedded) Error() string { return "holds no tokenizer; convert the model again with one" }
func (noEmbedded) Unwrap() error { return ErrNoFiles }

// ggufVocabulary is a file's tokens. Those that only pad it are empty.
type ggufVocabulary struct {
	gguf.Metadata
	tokens stringList
	kinds  []float64
	added  []addedToken
	named  map[string]string
}

func parseGGUF(metadata gguf.Metadata) (t *Tokenizer, err error) {
	v := &ggufVocabulary{Metadata: metadata}
	if err := v.read(); err != nil {
		return nil, err
	}
	bos := true
	switch model := v.Text(ggufKey + "model"); model {
	case "llama":
		t, err = v.sentencePiece()
	case "gemma4":
		t, err = v.byCharacters()
	case "gpt2":
		rule, known := wordRules[v.Text(ggufKey+"pre")]
		if !known {
			return nil, unsupported("pre-tokenizer", v.Text(ggufKey+"pre"))
		}
		t, err = v.byteLevel(rule)
		bos = rule.bos
	default:
		return nil, unsupported("model", model)
	}
	if err != nil {
		return nil, err
	}
	if t.prefix, err = v.surrounding("bos", bos, t); err == nil {
		t.suffix, err = v.surrounding("eos", false, t)
	}
	return t, err
}

func (v *ggufVocabulary) read() error {
	texts := v.Texts(ggufKey + "tokens")
	if v.kinds = v.Numbers(ggufKey + "token_type"); len(texts) == 0 || len(texts) > maxIDs || len(v.kinds) != len(texts) {
		return fmt.Errorf("it has %d tokens and %d token types", len(texts), len(v.kinds))
	}
	for len(texts) > 0 && v.kinds[len(texts)-1] == unusedPiece {
		texts = texts[:len(texts)-1]
	}
	for id, text := range texts {
		switch kind := v.kinds[id]; {
		case len(text) > maxTokenBytes:
			return fmt.Errorf("token %d is longer than %d bytes", id, maxTokenBytes)
		case kind == unusedPiece:
			text = ""
		case kind == unknownPiece || kind == controlPiece || kind == userPiece:
			v.added = append(v.added, addedToken{Content: text, Special: kind != userPiece})
		}
		v.tokens.data = append(v.tokens.data, text...)
		v.tokens.end()
	}
	v.stripAsPhi()
	v.named = map[string]string{}
	for name, key := range map[string]string{"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"} {
		if id, ok := v.Int(ggufKey + key + "_token_id"); ok && id < len(texts) && v.kinds[id] != unusedPiece {
			v.named[name] = texts[id]
		}
	}
	return nil
}

func (v *ggufVocabulary) isPhi() bool { return v.Text("general.architecture") == "phi3" }

// stripAsPhi has the added tokens of Phi's vocabularies swallow white space, as the originals do. No key records that.
func (v *ggufVocabulary) stripAsPhi() {
	// Phi-4 is also published with Llama's architecture.
	phi4 := v.Text(ggufKey+"pre") == "dbrx" && slices.ContainsFunc(v.added, func(t addedToken) bool { return t.Content == "<|im_sep|>" })
	if !phi4 && !v.isPhi() {
		return
	}
	for i, token := range v.added {
		plain := slices.Contains([]string{"<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>"}, token.Content)
		v.added[i].LStrip, v.added[i].RStrip = phi4, phi4 || !plain
	}
}

func (v *ggufVocabulary) flag(key string, otherwise bool) bool {
	if set, stated := v.Metadata[ggufKey+key].(bool); stated {
		return set
	}
	return otherwise
}

// surrounding returns the token that goes before or after a text, if one does.
func (v *ggufVocabulary) surrounding(name string, usual bool, t *Tokenizer) ([]int32, error) {
	if !v.flag("add_"+name+"_token", usual) {
		return nil, nil
	}
	id := t.model.vocab.id([]byte(t.named[name+"_token"]))
	if id == noToken {
		return nil, fmt.Errorf("it adds a %s token to texts, but names none", name)
	}
	return []int32{id}, nil
}

func (v *ggufVocabulary) byteLevel(rule wordRule) (*Tokenizer, error) {
	words := &stageSpec{Type: "Split", Behavior: isolated}
	words.Pattern.Regex = rule.pattern
	spec := fileSpec{
		AddedTokens: v.added, Model: modelSpec{IgnoreMerges: rule.ignoreMerges}, Decoder: &stageSpec{Type: "ByteLevel"},
		PreTokenizer: &stageSpec{Type: "Sequence", PreTokenizers: []*stageSpec{words, {Type: "ByteLevel", UseRegex: new(false)}}},
	}
	if rule.digits {
		spec.PreTokenizer.PreTokenizers = slices.Insert(spec.PreTokenizer.PreTokenizers, 0, &stageSpec{Type: "Digits", IndividualDigits: true})
	}
	if rule.nfc {
		spec.Normalizer = &stageSpec{Type: "NFC"}
	}
	return v.merged(&spec)
}

// byCharacters is Gemma 4's tokenizer, which merges whole texts once their spaces are marked.
func (v *ggufVocabulary) byCharacters() (*Tokenizer, error) {
	replace := func(old, replacement string) *stageSpec {
		stage := &stageSpec{Type: "Replace", Content: replacement}
		stage.Pattern.String = old
		return stage
	}
	spec := fileSpec{
		AddedTokens: v.added, Model: modelSpec{FuseUnknown: true, ByteFallback: true}, Normalizer: replace(" ", spaceMark),
		Decoder: &stageSpec{Type: "Sequence", Decoders: []*stageSpec{replace(spaceMark, " "), {Type: "ByteFallback"}, {Type: "Fuse"}}},
	}
	if unknown, named := v.named["unk_token"]; named {
		spec.Model.Unknown = &unknown
	}
	return v.merged(&spec)
}

// merged gives a tokenizer the file's tokens and merges.
func (v *ggufVocabulary) merged(spec *fileSpec) (*Tokenizer, error) {
	if err := spec.Model.Vocab.index(v.tokens); err != nil {
		return nil, err
	}
	merges := &spec.Model.Merges
	for _, merge := range v.Texts(ggufKey + "merges") {
		left, right, _ := strings.Cut(merge, " ")
		for _, token := range []string{left, right} {
			merges.data = append(merges.data, token...)
			merges.end()
		}
	}
	if merges.len() == 0 {
		return nil, errors.New("it has no merges")
	}
	return build(spec, &config{named: v.named, special: slices.Collect(maps.Values(v.named))})
}

func (v *ggufVocabulary) sentencePiece() (*Tokenizer, error) {
	scores := v.Numbers(ggufKey + "scores")
	if len(scores) != len(v.kinds) {
		return nil, fmt.Errorf("it has %d tokens and %d scores", len(v.kinds), len(scores))
	} else if v.flag("remove_extra_whitespaces", false) {
		return nil, unsupported("option", "remove_extra_whitespaces")
	}
	var ranked []rankedToken
	options := modelSpec{FuseUnknown: true, ByteFallback: true}
	for id := range v.tokens.len() {
		switch v.kinds[id] {
		case normalPiece:
			ranked = append(ranked, rankedToken{int32(id), scores[id]})
		case unknownPiece:
			options.Unknown = new(string(v.tokens.at(id)))
		}
	}
	// A file that was made from tokenizer.json has one score for all, and its tokens in their order of merging.
	if !slices.ContainsFunc(ranked, func(token rankedToken) bool { return token.score != ranked[0].score }) {
		for i := range ranked {
			ranked[i].score = float64(-i)
		}
	}
	s := sentencePiece{added: v.added, dummyPrefix: v.flag("add_space_prefix", true)}
	var err error
	if s.model, err = newRankedBPE(v.tokens, ranked, options, false); err != nil {
		return nil, err
	}
	// The file does not say whether a space follows control tokens. In llama.cpp one does.
	t, err := s.asLlama(&config{named: v.named, special: slices.Collect(maps.Values(v.named)), legacy: true, noBOS: true})
	if err == nil && v.isPhi() {
		t.normalize, t.preTokenizers = s.normalizer(), nil
	}
	return t, err
}
