// Package model turns a checkpoint's config and headers into a recorded forward
// pass. It reads no weight and knows no device.
package model

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// Options changes how a model is opened.
type Options struct {
	// RandomWeights makes the weights up, so that only config.json is needed.
	RandomWeights bool
	// HeadersOnly is for files whose tensors have not been downloaded. The model then serves only for planning.
	HeadersOnly bool
}

// Model is an open checkpoint.
type Model struct {
	// Dir is the folder with the config and the tokenizer's files.
	Dir string
	// GGUF is the file that holds those instead, or is empty.
	GGUF string
	// Family is the config's model_type.
	Family string
	Vocab  int
	// MaxContext is the longest sequence that the config allows, RoPE scaling included.
	MaxContext int
	// DType is the type that most of the dense weights are stored in.
	DType quant.DType
	// Quantization is the checkpoint's method, one of [quant.Methods], and Format describes
	// it to a user. Both are empty where no weight is quantised.
	Quantization, Format string
	// Random is true for made-up weights.
	Random     bool
	Parameters int64
	// EOS lists the tokens that either config file says end an answer.
	EOS      []int32
	Defaults Defaults

	network network
	rope    rope
	source  quant.Source
	notes   []string
}

// network is a family's weights, with the pass that uses them.
type network interface {
	Forward(p *op.Program, rope *op.RoPE) op.Value
}

const randomNote = "The weights are random, so the output means nothing."

// Open checks a model's config against its headers. The path is a folder, or a
// GGUF, .safetensors or config file. Errors match [quant.ErrMissing],
// [quant.ErrDamaged] or [quant.ErrUnsupported], unless the system refused a read.
func Open(path string, opts Options) (*Model, error) {
	if first, err := quant.FindGGUF(path); err != nil {
		return nil, err
	} else if first != "" {
		return openGGUF(first, opts)
	}
	dir, configPath, weightsPath, err := locate(path)
	if err != nil {
		return nil, err
	}
	var c *config
	if quant.IsConsolidated(path) {
		c, err = readParams(dir)
	} else {
		c, err = readConfig(configPath)
	}
	if errors.Is(err, quant.ErrMissing) {
		if other := quant.RefuseOtherFormats(weightsPath); other != nil {
			return nil, other
		}
	}
	if err != nil {
		return nil, err
	}
	m := &Model{Dir: dir, Family: c.Type, Vocab: int(c.Vocab), MaxContext: c.rope.maxContext(), rope: c.rope}
	if err := m.readGeneration(c); err != nil {
		return nil, err
	}
	if m.Random = opts.RandomWeights; m.Random {
		m.source = c.format.Random(c.dtype())
		m.notes = append(m.notes, randomNote)
	} else if c.consolidated {
		m.source, err = openConsolidated(dir, c)
	} else {
		m.source, err = c.format.Open(weightsPath, opts.HeadersOnly)
	}
	if err != nil {
		return nil, err
	}
	if err := m.bind(c); err != nil {
		_ = m.Close()
		return nil, err
	}
	return m, nil
}

func locate(path string) (dir, config, weights string, err error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return "", "", "", quant.Errorf(quant.ErrMissing, "%s does not exist; name a folder that holds config.json and safetensors weights, or a GGUF file", path)
	case err != nil:
		return "", "", "", err
	case info.IsDir():
		return path, filepath.Join(path, "config.json"), path, nil
	}
	dir = filepath.Dir(path)
	if strings.HasSuffix(path, ".index.json") {
		path = dir
	} else if strings.EqualFold(filepath.Ext(path), ".json") {
		return dir, path, dir, nil
	}
	return dir, filepath.Join(dir, "config.json"), path, nil
}

func (m *Model) bind(c *config) error {
	if m.Random && c.family.hasExperts() && (!c.Tied || m.source.Has("lm_head")) {
		m.source = loudTokens{m.source}
	}
	b := newBinder(m.source, c)
	b.random = m.Random
	var err error
	if m.network, err = c.family.build(c, b); err != nil {
		return err
	}
	m.DType, m.Parameters = b.commonestType(), b.parameters
	format, notes, err := m.source.Describe()
	if err != nil {
		return err
	} else if format != "" {
		m.Quantization, m.Format = c.format.Method, format
	}
	if m.notes = slices.Concat(m.notes, notes, slices.Sorted(maps.Keys(b.notes))); c.family.nested {
		m.notes = append(m.notes, textOnlyNote)
	}

	var spare []string
	for _, name := range m.source.Unused() {
		switch {
		case strings.HasSuffix(name, "rotary_emb.inv_freq"): // old checkpoints store what the config determines
		case c.isIdle(name):
		case strings.HasPrefix(name, b.naming.stored("model.layers.")), c.consolidated && strings.HasPrefix(name, "layers."):
			return quant.Errorf(quant.ErrDamaged, "the checkpoint holds tensor %.200q, for which %s has no place; %s", name, filepath.Base(c.path), quant.SameModel)
		default:
			spare = append(spare, name)
		}
	}
	if len(spare) > 0 {
		m.notes = append(m.notes, fmt.Sprintf("Tensors that are no part of the language model are not loaded: %d, such as %.200q.", len(spare), spare[0]))
	}
	return nil
}

// Program records the forward pass for sequences of up to maxModelLen tokens.
// Its weights can be read until the model is closed.
func (m *Model) Program(maxModelLen int) *op.Program {
	p := new(op.Program)
	m.network.Forward(p, m.rope.table(maxModelLen))
	return p
}

// Notes returns whole sentences on what a user might not expect of the model at that length.
func (m *Model) Notes(maxModelLen int) []string {
	return append(m.rope.notes(maxModelLen), m.notes...)
}

// Close closes the checkpoint's files.
func (m *Model) Close() error { return m.source.Close() }
