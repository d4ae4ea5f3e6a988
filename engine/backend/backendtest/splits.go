package backendtest

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/quant"
	"github.com/llmd/llmd/quant/fixtures"
)

// split is a tensor size and a pipeline size.
type split struct{ tensor, pipeline int }

var splits = []split{{2, 1}, {3, 1}, {4, 1}, {8, 1}, {1, 2}, {1, 3}, {2, 2}}

func (s split) name() string { return fmt.Sprintf("tp%d-pp%d", s.tensor, s.pipeline) }

func (c Config) splitBy(s split) Config {
	c.Options.TensorParallel, c.Options.PipelineParallel = s.tensor, s.pipeline
	return c
}

// splitStack has three groups of 128 in its MLP, and fewer KV heads than the widest split has ranks.
// Two ranks can cut most layouts' columns, and eight only those of the narrowest groups.
var splitStack = stackShape{inner: 384, heads: 8, kvHeads: 4}

// RunSplits checks that a model split over several ranks matches what one rank is judged by.
// Subtests are named CASE/MODEL/.../tpN-ppM. Every layout meets every split, and so does every
// cache type; with $LLMD_ALL_SPLITS set, it takes the whole product of the three. SkipLong
// leaves about 15 loads.
func RunSplits(t *testing.T, c Config) {
	c.SkipLong = c.SkipLong || c.Quick
	t.Run("Layouts", c.layoutsSplit)
	t.Run("ThreeGroupsOverTwoRanks", c.threeGroupsOverTwoRanks)
	t.Run("Families", c.familiesSplit)
	t.Run("Experts", c.expertsSplit)
	t.Run("Formats", c.formatsSplit)
	t.Run("AtLoad", c.lossesSplit)
	if !c.SkipLong {
		t.Run("StepsInFlight/tp2-pp1", c.splitBy(split{2, 1}).stepsInFlight)
		quick := c.splitBy(split{2, 2})
		quick.Quick, quick.SkipLong = true, true
		t.Run("Steers/tp2-pp2", quick.steersAsReference)
	}
	if c.Kind == plan.CPU && !c.Reference { // only a memfd tells its size
		t.Run("Shares/tp2-pp2", c.holdsItsShare)
	}
}

func allSplits() bool { return os.Getenv("LLMD_ALL_SPLITS") != "" }

func (c Config) layoutsSplit(t *testing.T) {
	stacks := c.stacks()
	if c.Quick {
		stacks = []stack{stackOf("int4-g128-f16-zint", "own-orders")}
	}
	for i, s := range stacks {
		caches, weights := cacheKinds[i%len(cacheKinds):][:1], map[*layer][]quant.Matrix{}
		if allSplits() {
			caches = cacheKinds
		}
		for _, cache := range caches {
			t.Run(s.name()+"/"+cache.name, func(t *testing.T) {
				var judged *fixture
				for _, by := range pick(c, thinned(c, splits, i), []split{{3, 1}, {2, 2}}) {
					t.Run(by.name(), func(t *testing.T) {
						c := c.withCache(cache.dtype).splitBy(by)
						l := c.prepareShaped(t, s, splitStack, splitRoom, weights)
						if l.source.CacheScales = cache.scaled; cache.scaled {
							withCacheScales(l.program)
						}
						r := c.start(t, l, nil)
						if judged == nil || r.roundsItsOwnInputs() {
							judged = r.judge(stackText("text", splitText))
						}
						c.matchOn(r, judged, promptThenDecoded, cached)
					})
				}
			})
		}
	}
}

// splitText passes a stack's window.
const splitText = 44

var splitRoom = size{slots: 4, stepTokens: splitText}.forText(splitText)

var promptThenDecoded = schedule{"decoded", func(r *rig, f *fixture) []row {
	s := r.start(f.Tokens)
	defer r.finish(s)
	rows := r.prefill(f.judged, s, f.Length-cellDecoded)
	for s.fed < f.Length {
		rows = append(rows, r.score(f.judged, span{s, 1})...)
	}
	return rows
}}

// roundsItsOwnInputs reports whether ranks scale rounded activations by their own share of them,
// so that the judge must be split alike.
func (r *rig) roundsItsOwnInputs() bool {
	rounds := r.backend.Info().RoundsInputs
	return r.plan.Split.Width() > 1 && slices.ContainsFunc(r.program.Ops, func(o op.Op) bool {
		linear, ok := o.(op.Linear)
		if !ok || linear.Weight.Cut != op.CutColumns {
			return false
		}
		inputs := linear.Weight.Parts[0].Layout().Inputs
		return inputs.Scale == 0 && slices.Contains(rounds, inputs.Round)
	})
}

// threeGroupsOverTwoRanks takes an AWQ MLP that is 384 wide, which has no half in groups of 128.
func (c Config) threeGroupsOverTwoRanks(t *testing.T) {
	awq, text := stackOf("int4-g128-f16-zint"), stackText("text", splitText)
	one := c.start(t, c.prepareShaped(t, awq, splitStack, splitRoom, nil), nil)
	f := one.judge(text)

	c = c.splitBy(split{2, 1})
	two := c.start(t, c.prepareShaped(t, awq, splitStack, splitRoom, nil), nil)
	for rank, want := range []int{256, 128} {
		ops := two.plan.For(rank).Shard(two.program).Ops
		gated := slices.IndexFunc(ops, func(o op.Op) bool { _, ok := o.(op.SwiGLU); return ok })
		if down, ok := ops[gated+1].(op.Linear); !ok || down.Weight.Cols != want {
			t.Errorf("rank %d follows its MLP's activation with %+v, not with a product of %d columns", rank, ops[gated+1], want)
		}
	}
	c.matchOn(two, f, promptThenDecoded)
	if mean, worst := divergence(whole.run(two, f), byPosition(whole.run(one, f))); !f.allows(mean, worst, 1) {
		t.Errorf("two ranks are a mean KL of %.2e from one, and at worst %.2e", mean, worst)
	}
}

// familiesSplit covers tied tables, biases, head norms, windows, one KV head for all, and sums past float16's range.
func (c Config) familiesSplit(t *testing.T) {
	smallExperts := split{4, 2}
	if c.Kind == plan.CUDA {
		smallExperts.tensor = 2 // a card needs 16 of an expert's 32 inner columns
	}
	cases := []struct {
		name string
		by   split
	}{
		{"huge-residual-fp16", split{2, 1}}, {"llama3-odd", split{3, 1}}, {"gemma4-shared-caches", split{2, 1}},
		{"llama3-odd", split{7, 2}}, {"llama-linear-biases-fp32", split{3, 1}}, {"qwen2-yarn", split{4, 1}},
		{"qwen3", split{2, 2}}, {"qwen2-mixed", split{1, 2}}, {"qwen3-yarn-layer-types", split{2, 1}},
		{"qwen3.5", split{2, 3}}, {"qwen3.5-multimodal-yarn", split{4, 1}}, {"qwen3.5-moe", split{2, 1}}, {"qwen3.5-moe-wide-shared", split{2, 2}},
		{"mixtral", split{4, 1}}, {"qwen3-moe", split{3, 2}}, {"qwen3-moe-stacked-partly-dense", split{2, 3}}, {"gpt-oss", split{4, 1}},
		{"phi3-long-window", split{2, 1}}, {"phi4-mini-partial", split{2, 2}},
		{"gemma3", split{2, 3}}, {"gemma3-multimodal-linear", split{3, 1}},
		{"gemma4-experts", smallExperts}, {"gemma4-unified-wide-heads", split{2, 1}},
	}
	if c.SkipLong {
		cases = cases[:3]
	}
	for _, test := range cases {
		t.Run(test.name+"/"+test.by.name(), func(t *testing.T) {
			schedules := pick(c, []schedule{chunked, batched}, []schedule{chunked})
			c.splitBy(test.by).match(t, builtIn(t, test.name), size{slots: 4, stepTokens: pick(c, 512, 64)}, schedules)
		})
	}
}

// formatsSplit reads slices of the checkpoints that each format's own library wrote.
func (c Config) formatsSplit(t *testing.T) {
	entries, err := fixtures.FS.ReadDir(fixtures.Cases)
	must(t, err)
	for _, by := range thinned(c, []split{{4, 1}, {2, 2}}, 0) { // its value heads take the key heads in turn
		files, err := fs.Sub(fixtures.FS, path.Join(fixtures.GGUF, "qwen35"))
		must(t, err)
		quick := c.splitBy(by)
		if quick.SkipLong = true; !c.Quick {
			t.Run("gguf-qwen35/"+by.name(), func(t *testing.T) { quick.formatMatches(t, files, "") })
		}
	}
	for i, entry := range entries {
		if c.SkipLong && entry.Name() != "gptq-3bit-asymmetric-act-order" {
			continue
		}
		files, err := fs.Sub(fixtures.FS, path.Join(fixtures.Cases, entry.Name()))
		must(t, err)
		var config struct {
			Heads int `json:"num_attention_heads"`
			Top   int `json:"num_experts_per_tok"`
		}
		text, err := fs.ReadFile(files, "config.json")
		must(t, errors.Join(err, json.Unmarshal(text, &config)))
		most := config.Heads
		if config.Top > 0 {
			most = 3 // an expert's groups
		}
		for _, by := range thinned(c, slices.Compact([]split{{2, 1}, {min(3+i%2, most), 1}}), 0) {
			quick := c.splitBy(by)
			quick.SkipLong = true
			t.Run(entry.Name()+"/"+by.name(), func(t *testing.T) { quick.formatMatches(t, files, "") })
		}
	}
}

// lossesSplit quantises slices at load, and runs the quality check across the ranks.
func (c Config) lossesSplit(t *testing.T) {
	for i, loss := range losses {
		if loss.scheme != quant.SchemeInt8 && (c.SkipLong || i > 1 && !allSplits()) {
			continue
		}
		by := []split{{2, 2}, {2, 1}, {3, 1}}[i%3]
		t.Run(fmt.Sprintf("%s+%s/%s", cmp.Or(loss.scheme, "none"), cmp.Or(loss.cache, "auto"), by.name()), func(t *testing.T) {
			c.splitBy(by).withLoss(t, builtIn(t, "qwen2-yarn"), loss.scheme, loss.cache)
		})
	}
}
