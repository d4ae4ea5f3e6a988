package backendtest

import (
	"cmp"
	"os"
	"testing"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/check"
	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/quant"
)

// losses pairs every scheme with a cache type.
var losses = []struct {
	scheme quant.Scheme
	cache  quant.DType
}{
	{quant.SchemeInt4, quant.E4M3}, {quant.SchemeW8A8, ""}, {quant.SchemeFP8, quant.Int8},
	{"", quant.E5M2}, {quant.SchemeNF4, ""}, {quant.SchemeFP4, quant.Int8},
	{quant.SchemeFP6, quant.E4M3}, {quant.SchemeInt8, quant.E5M2}, {quant.SchemeFP12, quant.E4M3},
}

func (c Config) runsExactly(t *testing.T) {
	names := []string{"qwen2-mixed", "llama2-fp16-sharded", "llama3-odd"}
	count := len(losses)
	if c.SkipLong {
		count = pick(c, 4, 2)
	}
	c.eachLoss(t, count, func(t *testing.T, turn int) *fixture { return builtIn(t, names[turn%len(names)]) })
}

// eachLoss loads a model under each of the first losses. Its exact run must match transformers on the
// plain checkpoint, and leave it fit to match the reference under that loss.
func (c Config) eachLoss(t *testing.T, count int, fixtureFor func(t *testing.T, turn int) *fixture) {
	for i, loss := range losses[:count] {
		t.Run(string(cmp.Or(loss.scheme, "none")+"+")+string(cmp.Or(loss.cache, "auto")), func(t *testing.T) {
			c.withLoss(t, fixtureFor(t, i), loss.scheme, loss.cache)
		})
	}
}

func (c Config) withLoss(t *testing.T, f *fixture, scheme quant.Scheme, cache quant.DType) {
	c = c.withCache(cache)
	c.Options.Quantization, c.Options.AllowQualityLoss = string(scheme), true
	tokens := f.Tokens[:min(f.Length, pick(c, 64, 40))]
	// The exact run's pages are all of its half of the pool.
	r := c.open(t, f.checkpoint(t), size{context: len(tokens), slots: 2, stepTokens: len(tokens), cacheTokens: 2 * pages(len(tokens)) * step.PageSize})
	c.matchOn(r, f, schedule{"exact", func(r *rig, _ *fixture) []row { return r.runExact(tokens) }})
	judged := r.judge(tokens)
	c.matchOn(r, judged, chunked)
	r.checksAsTheReference(tokens, meanAllowance*judged.MeanKL)
}

func (r *rig) runExact(tokens []int32) (rows []row) {
	lossless, ok := r.backend.(backend.Lossless)
	if !ok {
		r.t.Fatal("the back end is not a backend.Lossless")
	}
	s := r.start(tokens)
	defer r.finish(s)
	for t, update := range r.plan.Tables.Lowest(len(tokens)) {
		s.pages[t] = update.Pages
	}
	s.borrowed = pages(len(tokens))
	exact := r.build(span{s, len(tokens)})
	for pos := range tokens {
		exact.Queries = append(exact.Queries, step.Query{Row: pos, Slot: s.slot})
	}
	exact.Results = make([]step.Result, len(tokens))
	must(r.t, lossless.RunExact(exact))
	for pos := range tokens {
		rows = append(rows, row{s, pos, r.logits(pos)})
	}
	return rows
}

// checksAsTheReference compares the figures of the check at load. noise is the KL divergence that rounding may add.
func (r *rig) checksAsTheReference(tokens []int32, noise float64) {
	reference, err := ref.Rounding(r.backend.Info().RoundsInputs...)(r.program, r.plan, nil, nil, nil)
	must(r.t, err)
	want, err := check.Run(reference, r.program, r.plan, tokens)
	must(r.t, err)
	got, err := check.Run(r.backend, r.program, r.plan, tokens)
	must(r.t, err)
	if slack := want.KL/4 + noise; got.KL > want.KL+slack || got.KL < want.KL-slack || want.KL == 0 {
		r.t.Errorf("the check measures a KL divergence of %.3g, and on the reference %.3g", got.KL, want.KL)
	}
}

var imageRoom = size{context: 20, slots: 1, stepTokens: 20, cacheTokens: 20}

// opensOnImage replaces a back end by one that has only its image, and a checkpoint that cannot be read.
func (c Config) opensOnImage(t *testing.T) {
	room, all := imageRoom, layers()
	for name, prepare := range map[string]func(*testing.T) load{
		"checkpoint": func(t *testing.T) load { return c.prepareStack(t, all[len(all)-pick(c, 5, 1):], room, nil) },
		"experts":    c.expertsForImage,
		"at-load": func(t *testing.T) load {
			c := c.withCache(quant.E4M3)
			c.Options.Quantization = string(quant.SchemeInt4)
			return c.prepare(t, builtIn(t, "qwen3").checkpoint(t), model.Options{}, room)
		},
	} {
		t.Run(name, func(t *testing.T) { c.openOnImage(t, prepare(t)) })
	}
	for _, name := range thinned(c, []string{"qwen3.5-moe", "gpt-oss", "gemma3", "gemma4-shared-caches", "phi4-mini-partial"}, 0) {
		t.Run(name, func(t *testing.T) {
			c.openOnImage(t, c.prepare(t, builtIn(t, name).checkpoint(t), model.Options{}, room))
		})
	}
}

func (c Config) expertsForImage(t *testing.T) load {
	return c.prepareShaped(t, stackOf("one-order"), stackShape{inner: 32, heads: 2, kvHeads: 2, experts: true}, imageRoom, nil)
}

func (c Config) openOnImage(t *testing.T, l load) {
	length := l.plan.MaxModelLen
	tokens := stackText("text", length)
	run := func(r *rig) []row {
		s := r.start(tokens)
		return append(r.prefill(everyRow, s, length-1), r.score(everyRow, span{s, 1})...)
	}
	first, err := c.Open(l.program, l.plan, nil, nil, func(backend.Stage, int64, int64) {})
	must(t, err)
	want := run(newRig(t, first, l))
	image, err := first.Image()
	must(t, err)
	t.Cleanup(func() { closeAll(t, image) })
	must(t, first.Close())
	if len(image) == 0 {
		t.Skip("the back end has no image")
	}
	makeUnreadable(l.program)
	sameBits(t, "on the image", run(c.start(t, l, image)), byPosition(want))
}

func closeAll(t *testing.T, files []*os.File) {
	for _, file := range files {
		must(t, file.Close())
	}
}

func makeUnreadable(program *op.Program) {
	spoil := func(lists ...[]quant.Matrix) {
		for _, parts := range lists {
			for i, part := range parts {
				rows, cols := part.Shape()
				parts[i] = &stored{layout: part.Layout(), rows: rows, cols: cols, order: quant.Order(part)}
			}
		}
	}
	for _, o := range program.Ops {
		switch o := o.(type) {
		case op.Embed:
			spoil(o.Table.Parts)
		case op.RMSNorm:
			spoil(o.Norm.Scale.Parts)
		case op.Linear:
			spoil(o.Weight.Parts, o.Weight.Exact)
		case op.Experts:
			spoil(o.Router.Parts, o.GateUp.Parts, o.GateUp.Exact, o.Down.Parts, o.Down.Exact)
		}
	}
}
