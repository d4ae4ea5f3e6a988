package backendtest

import (
	"io/fs"
	"os"
	"path"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
	"github.com/llmd/llmd/quant/fixtures"
)

var quickFormats = []string{"awq-g32-skipped-biases", "gptq-3bit-asymmetric-act-order", "ct-fp8-static-cache-scales", "bnb-nf4-double", "gptq-mixtral-act-order"}

// formatsMatch runs the checkpoints that each format's own library wrote, against transformers.
func (c Config) formatsMatch(t *testing.T) {
	entries, err := fixtures.FS.ReadDir(fixtures.Cases)
	must(t, err)
	for _, entry := range entries {
		if c.Quick && !slices.Contains(quickFormats, entry.Name()) {
			continue
		}
		files, err := fs.Sub(fixtures.FS, path.Join(fixtures.Cases, entry.Name()))
		must(t, err)
		t.Run(entry.Name(), func(t *testing.T) { c.formatMatches(t, files, "") })
		if _, err := fs.Stat(files, "judge-cache.json"); err == nil {
			t.Run(entry.Name()+"+fp8", func(t *testing.T) { c.withCache(quant.E4M3).formatMatches(t, files, "-cache") })
		}
	}
	families := []string{"llama", "qwen2", "qwen3", "phi3", "mixtral", "qwen3_moe", "gpt_oss", "qwen35", "qwen35moe", "gemma3", "gemma4", "gemma4_experts", "qwen35-merged"}
	for _, family := range pick(c, families, []string{"qwen2"}) {
		files, err := fs.Sub(fixtures.FS, path.Join(fixtures.GGUF, family))
		must(t, err)
		t.Run("gguf-"+family, func(t *testing.T) { c.formatMatches(t, files, "") })
	}
}

func (c Config) formatMatches(t *testing.T, files fs.FS, variant string) {
	f, dir := new(fixture).withVerdict(t, files, ".", variant), t.TempDir()
	must(t, os.CopyFS(dir, files))
	l := c.prepare(t, dir, model.Options{}, size{slots: 4, stepTokens: 4 * f.Length}.forText(f.Length))

	var rounded quant.DType
	for _, o := range l.program.Ops {
		linear, ok := o.(op.Linear)
		for i := 0; ok && i < len(linear.Weight.Parts); i++ {
			part := &linear.Weight.Parts[i]
			if layout := (*part).Layout(); layout.Inputs.Round != "" && variant == "" {
				rounded = layout.Inputs.Round
			} else if layout.Inputs.Round != "" { // the judge of the cache left the activations alone
				layout.Inputs = quant.Inputs{}
				*part = relaid{*part, layout}
			}
		}
	}
	r := c.start(t, l, nil)
	if r.roundsItsOwnInputs() {
		f = r.judge(f.Tokens)
	} else if slices.Contains(r.backend.Info().RoundsInputs, rounded) {
		f.withVerdict(t, files, ".", "-rounded")
	}
	if c.SkipLong {
		c.matchOn(r, f, chunked)
	} else {
		c.matchOn(r, f, chunked, decoded, together(4))
	}
}

// relaid is a matrix whose bytes are read as if they had another layout, and no order.
type relaid struct {
	quant.Matrix
	layout quant.Layout
}

func (r relaid) Layout() quant.Layout { return r.layout }
