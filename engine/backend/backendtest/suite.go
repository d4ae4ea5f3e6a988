// Package backendtest is the conformance suite that every back end passes. It
// drives a back end with hand-built steps, and judges it by transformers'
// recorded logits and by the reference sampler.
//
// $LLMD_JUDGE_DIR names a folder of more cases, written by testdata/judge.py,
// and $LLMD_TEST_MODEL the folder of SmolLM2-135M-Instruct, or of such a case cut from it.
package backendtest

import (
	"cmp"
	"os"
	"runtime"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
)

// Config describes the back end under test. Whatever else it does, it must give
// the same bits when the same steps are run again.
type Config struct {
	// Open is called, and its back end used, on one subtest's goroutine at a time.
	Open backend.Open
	// OpenRank, if set, serves the ranks of a split in place of Open, for a device whose ranks are processes.
	OpenRank func(Source) backend.Open
	Kind     plan.Kind
	// BitExact demands the same logits however a sequence is batched, chunked or cached.
	BitExact bool
	// SkipLong leaves out the costliest tests, and runs most models in one way only.
	SkipLong bool
	// Quick also cuts the rest down to a few short cases, for an emulated device.
	Quick bool
	// Reference marks the back end that judges the others, and spares it most of judging itself.
	Reference bool
	// HugeCache adds a test that maps a cache of 8 GiB and touches both its ends.
	HugeCache bool
	// Threads is the plan's number of CPU threads; zero takes them all.
	Threads int
	// Options may set the type of the weights, turn graphs off and split the model. The suite sets the sizes.
	Options plan.Options
}

// Run runs the suite as subtests of t.
func Run(t *testing.T, c Config) {
	c.SkipLong = c.SkipLong || c.Quick
	for _, test := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"MatchesTransformers", c.matchesTransformers},
		{"MatchesJudgeDir", c.matchesJudgeDir},
		{"RealModelAnswersAsTransformersDoes", c.realModel},
		{"FormatsMatchTheirLibraries", c.formatsMatch},
		{"EightBitCachesMatchTransformers", c.cachesMatchTransformers},
		{"CacheScalesAreApplied", c.cacheScalesAreApplied},
		{"EveryKernelSizeMultipliesAsDecoded", c.multipliesAsDecoded},
		{"EverythingCombines", c.everythingCombines},
		{"ExpertsCombine", c.expertsCombine},
		{"RunsExactlyWhatItQuantised", c.runsExactly},
		{"OpensOnAnImage", c.opensOnImage},
		{"ReadsOnlyItsOwnPages", c.readsOnlyItsOwnPages},
		{"WindowsGiveTheirPagesAway", c.windowsGiveTheirPagesAway},
		{"RecurrentStatesCombine", c.recurrentStatesCombine},
		{"NaNFailsOnlyItsOwnSequence", c.nanStaysInItsSequence},
		{"LongestPromptIsScoredInAFullCache", c.longestPromptInFullCache},
		{"FarPagesWorkAsNearOnesDo", c.farPages},
		{"SamplesAsTheReferenceDoes", c.samplesAsReference},
		{"SteersAsTheReferenceDoes", c.steersAsReference},
		{"StepsInFlightChangeNothing", c.stepsInFlight},
		{"SeededDrawsIgnoreNeighbours", c.seededDraws},
	} {
		leftOut := c.SkipLong && test.name == "RealModelAnswersAsTransformersDoes" || !c.HugeCache && test.name == "FarPagesWorkAsNearOnesDo"
		if !leftOut {
			t.Run(test.name, test.run)
		}
	}
}

// size is what a test needs of a plan. The cache holds cacheTokens in every table.
type size struct{ context, slots, stepTokens, cacheTokens int }

// load is a model with its plan, ready for a back end.
type load struct {
	// program is the whole model's, even where the plan is split.
	program *op.Program
	plan    *plan.Plan
	source  Source
}

// open loads a model, and closes it when the test ends.
func (c Config) open(t *testing.T, dir string, s size) *rig {
	return c.start(t, c.prepare(t, dir, model.Options{}, s), nil)
}

func (c Config) prepare(t *testing.T, dir string, o model.Options, s size) load {
	m, err := model.Open(dir, o)
	must(t, err)
	t.Cleanup(func() { must(t, m.Close()) })

	options := c.Options
	options.MaxModelLen, options.MaxSeqs, options.MaxStepTokens = s.context, s.slots, s.stepTokens
	device := plan.Device{Kind: c.Kind, TotalBytes: 1 << 40, FreeBytes: 1 << 40, Threads: cmp.Or(c.Threads, runtime.GOMAXPROCS(0))}
	device.CPU = plan.HostCPU{FreeBytes: device.FreeBytes, Threads: min(device.Threads, 4)}
	ranks := max(options.TensorParallel, 1) * max(options.PipelineParallel, 1)
	p, err := plan.Across(m, slices.Repeat([]plan.Device{device}, ranks), options)
	must(t, err)
	// Tests keep windowed pages for sharing, so those tables need the full size too.
	p.CacheTokens, p.Pages = s.cacheTokens, pages(s.cacheTokens)*len(p.Tables)
	if p.States > 0 {
		p.States = 2*p.MaxSeqs + p.Pages
	}
	l := load{p.Whole(m), p, Source{Dir: dir, Options: o}}
	l.recount()
	return l
}

// recount brings the plan's bytes up to date with its pages and the program's weights.
func (l load) recount() {
	p, parts := l.plan, l.plan.Parts()
	for rank := range parts {
		program, part := p.For(rank).Shard(l.program), &parts[rank]
		part.WeightBytes, part.CacheBytes = plan.PlaceWeights(program, p.DType, plan.PackingFor(p.Device.Kind)).Bytes, int64(p.States)*plan.StateBytes(program.Recurrent, p.Device.Kind)
		part.CacheBytes += p.PoolBytes(program)
	}
	p.WeightBytes, p.CacheBytes = parts[0].WeightBytes, parts[0].CacheBytes
}

// start opens the back end, on an image or none, until the test ends.
func (c Config) start(t *testing.T, l load, image []*os.File) *rig {
	open := c.Open
	if l.plan.Split.Size() > 1 {
		if c.OpenRank != nil {
			open = c.OpenRank(l.source)
		}
		open = inLockstep(open)
	}
	b, err := open(l.program, l.plan, nil, image, func(backend.Stage, int64, int64) {})
	must(t, err)
	t.Cleanup(func() { must(t, b.Close()) })
	return newRig(t, b, l)
}

// pick returns the first value in a full run, and the second in a quick one.
func pick[T any](c Config, full, quick T) T {
	if c.Quick {
		return quick
	}
	return full
}
