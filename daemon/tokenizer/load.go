package tokenizer

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// The largest tokenizer.json in common use, Gemma's, has 33 MB.
const maxFileBytes = 256 << 20

// Load reads the tokenizer in a model's folder, in one of the modes.
func Load(dir, mode string) (t *Tokenizer, err error) {
	name := mistralFile(dir)
	if exists(dir, tokenizersName) && (mode != ModeMistral || name == "") {
		name = tokenizersName
	} else if name == "" {
		return nil, fmt.Errorf("%s %w", dir, ErrNoFiles)
	}
	path := filepath.Join(dir, name)
	data, err := readFile(path)
	if err != nil {
		return nil, err
	}
	// Many families have a plain tokenizer.model, and only Mistral's come with params.json.
	var c *config
	if name == tokenizersName || name == sentencePieceName && mode != ModeMistral && !exists(dir, "params.json") {
		if c, err = readConfig(dir); err != nil {
			return nil, err
		}
	}
	if t, err = parse(name, data, c); errors.Is(err, errUnsupported) {
		return nil, fmt.Errorf("%s: %w; use a model with a BPE tokenizer like those of Llama, Mistral, Qwen or Gemma", path, err)
	} else if err != nil {
		return nil, damaged(path, err)
	}
	return t, nil
}

// parse reads a file as transformers does, or without a config as mistral-common does.
func parse(name string, data []byte, c *config) (*Tokenizer, error) {
	switch name {
	case tokenizersName:
		var spec fileSpec
		if err := parseJSON(data, &spec); err != nil {
			return nil, err
		}
		return build(&spec, c)
	case tekkenName:
		var spec tekkenSpec
		if err := parseJSON(data, &spec); err != nil {
			return nil, err
		}
		return spec.build()
	}
	if bytes.HasPrefix(data, []byte("IQ== 0")) { // as Meta ships Llama 3's
		return nil, unsupported("format, without a tokenizer.json,", "tiktoken")
	}
	model, err := parseSentencePiece(data)
	if err != nil {
		return nil, err
	} else if c != nil {
		return model.asLlama(c)
	}
	return model.asMistral(name)
}

func damaged(path string, err error) error {
	return fmt.Errorf("%s is damaged: %w; download it again", path, err)
}

func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	var data bytes.Buffer
	if _, err := data.ReadFrom(io.LimitReader(f, maxFileBytes+1)); err != nil {
		return nil, err
	}
	if data.Len() > maxFileBytes {
		return nil, damaged(path, fmt.Errorf("it is larger than %d MiB", maxFileBytes>>20))
	}
	if bytes.HasPrefix(data.Bytes(), []byte("version https://git-lfs")) {
		return nil, fmt.Errorf("%s is a git-lfs pointer; run `git lfs pull` in its folder", path)
	}
	return data.Bytes(), nil
}

func readJSON(path string, into any) error {
	data, err := readFile(path)
	if err != nil {
		return err
	}
	if err := parseJSON(data, into); err != nil {
		return damaged(path, err)
	}
	return nil
}

func parseJSON(data []byte, into any) error {
	return json.Unmarshal(bytes.TrimPrefix(data, []byte("\ufeff")), into, jsontext.AllowDuplicateNames(true))
}

// config is what transformers keeps beside tokenizer.json.
type config struct {
	named   map[string]string // "bos_token" and its like
	special []string          // the named tokens and the unnamed ones
	added   map[int]addedToken

	// These matter only without a tokenizer.json.
	class         string
	legacy, noBOS bool
}

func readConfig(dir string) (*config, error) {
	c := &config{named: map[string]string{}}
	for _, name := range []string{"tokenizer_config.json", "special_tokens_map.json"} {
		var file struct {
			Added map[int]addedToken `json:"added_tokens_decoder"`
			Rest  map[string]any     `json:",embed"`
		}
		if err := readJSON(filepath.Join(dir, name), &file); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		// As in transformers, the second file wins, unless the first is of the
		// newer kind that lists the added tokens.
		c.collect(file.Rest, c.added == nil)
		if c.added == nil {
			c.added = file.Added
		}
		if class, ok := file.Rest["tokenizer_class"].(string); ok {
			c.class, c.legacy, c.noBOS = class, file.Rest["legacy"] == true, file.Rest["add_bos_token"] == false
		}
	}
	if c.added == nil && !exists(dir, tokenizersName) {
		var ids map[string]int
		if err := readJSON(filepath.Join(dir, "added_tokens.json"), &ids); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		c.added = map[int]addedToken{}
		for text, id := range ids {
			c.added[id] = addedToken{Content: text}
		}
	}
	c.special = slices.AppendSeq(c.special, maps.Values(c.named))
	return c, nil
}

func (c *config) collect(fields map[string]any, override bool) {
	for key, value := range fields {
		_, known := c.named[key]
		switch {
		case strings.HasSuffix(key, "_token") && tokenText(value) != "" && (override || !known):
			c.named[key] = tokenText(value)
		case key == "additional_special_tokens" || key == "extra_special_tokens":
			list, _ := value.([]any)
			for _, token := range list {
				c.special = append(c.special, tokenText(token))
			}
			named, _ := value.(map[string]any)
			c.collect(named, override)
		}
	}
}

// tokenText reads a token that is given as a string or as {"content": ...}.
func tokenText(value any) string {
	if object, ok := value.(map[string]any); ok {
		value = object["content"]
	}
	text, _ := value.(string)
	return text
}

func build(spec *fileSpec, c *config) (*Tokenizer, error) {
	if err := spec.Model.check(); err != nil {
		return nil, err
	}
	if max(len(spec.Normalizer.flatten()), len(spec.PreTokenizer.flatten())) > maxStages {
		return nil, fmt.Errorf("it has more than %d normalizers or pre-tokenizers", maxStages)
	}
	t := &Tokenizer{named: c.named, eos: noToken}
	var byteLevel bool
	var err error
	if t.normalize, err = newNormalizer(spec.Normalizer); err != nil {
		return nil, err
	}
	if t.preTokenizers, byteLevel, err = newPreTokenizers(spec.PreTokenizer); err != nil {
		return nil, err
	}
	decoder, err := newDecoder(spec.Decoder)
	if err != nil {
		return nil, err
	}
	if t.model, err = newBPE(&spec.Model, byteLevel); err != nil {
		return nil, err
	}
	if err = t.addTokens(numberAdded(spec.AddedTokens, c, &t.model.vocab), decoder); err != nil {
		return nil, err
	}
	if t.prefix, t.suffix, err = surroundings(spec.PostProcessor, t.Size()); err != nil {
		return nil, err
	}
	return t, nil
}

// numberAdded lists the added tokens of both files. As in the tokenizers
// package, each takes its id in the vocabulary or else the next free one.
func numberAdded(listed []addedToken, c *config, v *vocab) []addedToken {
	for _, id := range slices.Sorted(maps.Keys(c.added)) {
		listed = append(listed, c.added[id])
	}
	special := map[string]bool{}
	for _, text := range c.special {
		if special[text] = true; v.id([]byte(text)) != noToken {
			listed = append(listed, addedToken{Content: text})
		}
	}
	var tokens []addedToken
	next, seen := int32(v.count), map[string]bool{"": true}
	for _, token := range listed {
		if seen[token.Content] {
			continue
		}
		seen[token.Content] = true
		token.Special = token.Special || special[token.Content]
		if token.id = v.id([]byte(token.Content)); token.id == noToken {
			token.id = next
		}
		next = max(next, token.id+1)
		tokens = append(tokens, token)
	}
	return tokens
}

// addTokens sets up the search for added tokens, and every token's bytes.
func (t *Tokenizer) addTokens(added []addedToken, d *decoder) error {
	var raw, normalized, controls []addedToken
	byID := make(map[int]addedToken, len(added))
	vocab := &t.model.vocab.tokens
	size := vocab.len()
	for _, token := range added {
		if token.id >= maxIDs || len(token.Content) > maxTokenBytes {
			return fmt.Errorf("added token %.40q is past the limits of %d ids and %d bytes", token.Content, maxIDs, maxTokenBytes)
		}
		if token.Content == t.named["eos_token"] {
			t.eos = token.id
		}
		if token.steers() {
			controls = append(controls, token)
		}
		if token.Normalized {
			var err error
			if token.Content, err = t.normalize.apply(token.Content); err != nil || token.Content == "" {
				return fmt.Errorf("added token %d does not survive the normalizer", token.id)
			}
			normalized = append(normalized, token)
		} else {
			raw = append(raw, token)
		}
		byID[int(token.id)], size = token, max(size, int(token.id)+1)
	}
	t.rawTokens, t.normalizedTokens, t.controls = newAddedTokens(raw), newAddedTokens(normalized), newAddedTokens(controls)

	t.special, t.leadingSpace = make([]bool, size), d.leadingSpace
	t.decoded.ends = make([]uint32, 0, size)
	for id := range size {
		if token, ok := byID[id]; ok {
			t.decoded.data, t.special[id] = d.appendBytes(t.decoded.data, []byte(token.Content)), token.Special
		} else if id < vocab.len() {
			t.decoded.data = d.appendBytes(t.decoded.data, vocab.at(id))
		}
		if t.decoded.end(); t.special[id] {
			t.specialIDs = append(t.specialIDs, int32(id))
		}
	}
	return nil
}
