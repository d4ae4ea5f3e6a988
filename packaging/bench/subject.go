package main

import (
	"bytes"
	"context"
	"embed"
	"encoding/json/v2"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed config.json shapes formats *.py
var carried embed.FS

// engine is the kind of program that is measured.
type engine string

const llmd, llamaCpp, kernels, pyTorch engine = "", "llama.cpp", "kernels", "torch"

// subject is what is loaded once, for all its jobs.
type subject struct {
	engine engine
	// shape names a file in shapes/. format is one of ggufTypes, q:SCHEME, the NAME of
	// formats/8b-NAME.json, or bf16 or stored for what the shape's config says.
	shape, format string
	// cache is a --kv-cache-dtype.
	cache string
	// portable runs the kernels of an sm_80 card. onDisk reads real files, where random weights need none.
	portable, cpu, onDisk bool
	// expertsInRAM leaves all of them to the CPU, and the rest to the card.
	expertsInRAM bool
}

// readsRAM reports whether the host's memory bounds the subject's decode.
func (s subject) readsRAM() bool { return s.cpu || s.expertsInRAM }

var ggufTypes = []string{"f16", "q8_0", "q4_0", "q4_k_m", "mxfp4_moe"}

// shapeFiles has the shapes that lie elsewhere than in shapes/.
var shapeFiles = map[string]string{mainShape: "config.json", "llama-70b": "formats/70b-awq.json"}

func (s subject) parts() []string {
	only := func(wanted bool, part string) string {
		if wanted {
			return part
		}
		return ""
	}
	return slices.DeleteFunc([]string{
		string(s.engine), only(s.cpu, "cpu"), s.shape, s.format, only(s.cache != "", "kv:"+s.cache), only(s.portable, "portable"), only(s.onDisk, "files"),
		only(s.expertsInRAM, "cpu-moe"),
	}, func(part string) bool { return part == "" })
}

func (s subject) String() string { return strings.Join(s.parts(), "/") }
func (s subject) title() string  { return strings.Join(s.parts(), " ") }

func withoutBOM(data []byte) []byte { return bytes.TrimPrefix(data, []byte("\ufeff")) }

// config is a model's config.json.
type config map[string]any

func readConfig(read func(string) ([]byte, error), path string) (c config, err error) {
	data, err := read(path)
	if err != nil {
		return nil, err
	} else if err := json.Unmarshal(withoutBOM(data), &c); err != nil || c == nil {
		return nil, fmt.Errorf("%s is not a model's config: %v", path, err)
	}
	return c, nil
}

// config returns the subject's shape in its format.
func (b *bench) config(s subject) (config, error) {
	read, path := carried.ReadFile, "shapes/"+s.shape+".json"
	if s.shape == b.shape && b.ownConfig != "" {
		read, path = os.ReadFile, b.ownConfig
	} else if file, ok := shapeFiles[s.shape]; ok {
		path = file
	}
	c, err := readConfig(read, path)
	if err != nil || s.format == "bf16" || s.format == "stored" || strings.HasPrefix(s.format, "q:") || slices.Contains(ggufTypes, s.format) {
		return c, err
	}
	format, err := readConfig(carried.ReadFile, "formats/8b-"+s.format+".json")
	if err != nil {
		return nil, fmt.Errorf("there is no case %q; docs/building.md lists them", s.format)
	}
	c["quantization_config"] = format["quantization_config"]
	if path != b.ownConfig {
		c["torch_dtype"] = format["torch_dtype"]
	}
	return c, nil
}

// text returns the part of a multimodal config that describes the text model.
func (c config) text() config {
	if text, ok := c["text_config"].(map[string]any); ok {
		return text
	}
	return c
}

func (c config) number(key string) float64 {
	value, _ := c.text()[key].(float64)
	return value
}

// cut keeps two layers, or as many more as it takes to have every kind.
func (c config) cut() {
	text, depth := c.text(), 2
	if kinds, ok := text["layer_types"].([]any); ok {
		for i, kind := range kinds {
			if slices.Index(kinds, kind) == i {
				depth = max(depth, i+1)
			}
		}
		depth = min(depth, len(kinds))
		text["layer_types"] = kinds[:depth]
	}
	text["num_hidden_layers"] = float64(depth)
}

// operations counts a token's multiplications and additions before the head. It knows only plain layers, and gives 0 for others.
func (c config) operations() (inProducts, perKey float64) {
	if c.text()["layer_types"] != nil || c.number("num_experts")+c.number("num_local_experts")+c.number("sliding_window") > 0 {
		return 0, 0
	}
	layers, hidden, heads := c.number("num_hidden_layers"), c.number("hidden_size"), c.number("num_attention_heads")
	head, kvHeads := c.number("head_dim"), c.number("num_key_value_heads")
	if head == 0 {
		head = over(hidden, heads)
	}
	if kvHeads == 0 {
		kvHeads = heads
	}
	return 2 * layers * hidden * (2*head*(heads+kvHeads) + 3*c.number("intermediate_size")), 4 * layers * heads * head
}

func (b *bench) modelFolder() string { return filepath.Join(b.scratch, "models") }

// writeModel makes a folder for a model, and returns the path that llmd or llama.cpp loads.
func (b *bench) writeModel(ctx context.Context, s subject, c config) (string, error) {
	if err := os.MkdirAll(b.modelFolder(), 0o777); err != nil {
		return "", err
	}
	folder, err := os.MkdirTemp(b.modelFolder(), "")
	if err != nil {
		return "", err
	}
	path := filepath.Join(folder, "config.json")
	data, err := json.Marshal(c)
	if err != nil {
		return "", err
	} else if err := os.WriteFile(path, data, 0o666); err != nil {
		return "", err
	}
	model := filepath.Join(folder, "model")
	switch {
	case s.onDisk:
		_, err = b.script(ctx, "write_checkpoint.py", path, model, "--tokenizer", b.tokenizer)
	case s.engine == llamaCpp:
		model += ".gguf"
		_, err = b.script(ctx, "write_gguf.py", path, model, "--type", s.format)
	case slices.Contains(ggufTypes, s.format):
		model += ".gguf"
		_, err = b.script(ctx, "write_gguf.py", path, model, "--type", s.format, "--hollow")
	default:
		model = path
	}
	return model, err
}

// addTokenizer puts the tokenizer and the chat template beside a config.
func (b *bench) addTokenizer(configPath string) error {
	files, err := os.ReadDir(b.tokenizer)
	for _, file := range files {
		if name := file.Name(); err == nil && (strings.Contains(name, "token") || strings.HasPrefix(name, "chat_template")) {
			var data []byte
			if data, err = os.ReadFile(filepath.Join(b.tokenizer, name)); err == nil {
				err = os.WriteFile(filepath.Join(filepath.Dir(configPath), name), data, 0o666)
			}
		}
	}
	return err
}
