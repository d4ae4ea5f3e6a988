package backendtest

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"path/filepath"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/step"
)

// A back end matches when its KL divergence from transformers' float32 run is
// within these multiples of that of transformers' own bfloat16 run.
const (
	meanAllowance  = 2
	worstAllowance = 4
)

var quickCases = []string{
	"llama3-odd", "qwen2-mixed", "qwen3", "phi4-mini-partial", "huge-residual-fp16", "qwen3-moe", "gpt-oss", "qwen3.5-multimodal-yarn",
	"gemma3-multimodal-linear", "gemma4-experts",
}

func (c Config) matchesTransformers(t *testing.T) {
	entries, err := testdata.ReadDir("testdata/cases")
	must(t, err)
	for _, entry := range entries {
		name := entry.Name()
		if c.Quick && !slices.Contains(quickCases, name) || c.SkipLong && name == "long-llama3" {
			continue
		}
		t.Run(name, func(t *testing.T) {
			f, s := builtIn(t, name), size{slots: 4, stepTokens: pick(c, 512, 64)}
			schedules := []schedule{whole, chunked, decoded, batched, cached}
			switch {
			case f.Length > 1000:
				schedules = []schedule{decoded}
			case name == "qwen2-mixed", name == "qwen3.5" && !c.SkipLong:
				s.slots, schedules = pick(c, 72, 6), append(schedules, crowded)
			case c.SkipLong:
				schedules = []schedule{chunked}
			}
			c.match(t, f, s, schedules)
		})
	}
}

func (c Config) matchesJudgeDir(t *testing.T) {
	dir := os.Getenv("LLMD_JUDGE_DIR")
	if dir == "" {
		t.Skip("LLMD_JUDGE_DIR is not set")
	}
	verdicts, err := fs.Glob(os.DirFS(dir), "*/judge.json")
	if len(verdicts) == 0 {
		t.Fatalf("LLMD_JUDGE_DIR=%s holds no case (%v); write some with testdata/judge.py", dir, err)
	}
	for _, verdict := range verdicts {
		name := path.Dir(verdict)
		t.Run(name, func(t *testing.T) {
			f := readFixture(t, os.DirFS(dir), name)
			f.dir = filepath.Join(dir, name)
			c.match(t, f, size{slots: 208, stepTokens: 4096}, []schedule{whole, chunked, decoded, batched, cached, crowded})
			if f.Quantise {
				c.eachLoss(t, 3, func(*testing.T, int) *fixture { return f })
			}
		})
	}
}

// match runs a fixture's text in each way, and compares each run with the judge.
func (c Config) match(t *testing.T, f *fixture, s size, schedules []schedule) {
	c.matchOn(c.open(t, f.checkpoint(t), s.forText(f.Length)), f, schedules...)
}

// forText makes room for any schedule of a text.
func (s size) forText(length int) size {
	s.context, s.cacheTokens = length, (4*pages(length)+s.slots)*step.PageSize
	return s
}

func (c Config) matchOn(r *rig, f *fixture, schedules ...schedule) {
	t := r.t
	var first map[int][]float32
	for _, sch := range schedules {
		rows := sch.run(r, f)
		mean, worst := divergence(rows, f.logits)
		report := fmt.Sprintf("%-7s mean KL %.2e (bound %.2e), worst %.2e (bound %.2e), %d rows",
			sch.name, mean, meanAllowance*f.MeanKL, worst, worstAllowance*f.WorstKL, len(rows))
		if f.allows(mean, worst, 1) {
			t.Log(report)
		} else {
			t.Error("does not match the judge: ", report)
		}
		if first == nil {
			first = byPosition(rows)
		} else if c.BitExact {
			sameBits(t, sch.name, rows, first)
		}
	}
}

// allows is false for a NaN, and so for a run with no rows.
func (f *fixture) allows(mean, worst, slack float64) bool {
	return mean <= slack*meanAllowance*f.MeanKL && worst <= slack*worstAllowance*f.WorstKL
}

// divergence returns the mean and the worst KL divergence of rows from the wanted logits.
func divergence(rows []row, want map[int][]float32) (mean, worst float64) {
	for _, r := range rows {
		kl, q := 0.0, ref.LogSoftmax(r.logits)
		for i, p := range ref.LogSoftmax(want[r.pos]) {
			kl += math.Exp(p) * (p - q[i])
		}
		mean, worst = mean+kl, max(worst, kl)
	}
	return mean / float64(len(rows)), worst
}

func byPosition(rows []row) map[int][]float32 {
	logits := map[int][]float32{}
	for _, r := range rows {
		logits[r.pos] = r.logits
	}
	return logits
}

func sameBits(t *testing.T, name string, rows []row, want map[int][]float32) {
	t.Helper()
	for _, r := range rows {
		if !slices.Equal(r.logits, want[r.pos]) {
			t.Errorf("%s: the logits at position %d are not bit for bit those of the first run", name, r.pos)
			return
		}
	}
}

// sameAsAlone compares rows with the back end's own run of that text alone.
func (c Config) sameAsAlone(t *testing.T, name string, f *fixture, rows, alone []row) {
	t.Helper()
	want := byPosition(alone)
	const slack = 2 // both runs are rounded
	if mean, worst := divergence(rows, want); !f.allows(mean, worst, slack) {
		t.Errorf("%s: mean KL %.2e and worst %.2e from the run alone", name, mean, worst)
	} else if c.BitExact {
		sameBits(t, name, rows, want)
	}
}

func (c Config) realModel(t *testing.T) {
	dir := os.Getenv("LLMD_TEST_MODEL")
	if dir == "" {
		t.Skip("LLMD_TEST_MODEL is not set")
	}
	var answers []struct {
		Prompt, Tokens []int32
		// Margins says how far each token's logit was ahead of the next best.
		Margins []float32
	}
	text, err := os.ReadFile(filepath.Join(dir, "greedy.json")) // a cut of the model brings its own
	if errors.Is(err, fs.ErrNotExist) {
		text, err = testdata.ReadFile("testdata/greedy.json")
	}
	must(t, err)
	must(t, json.Unmarshal(text, &answers))

	// A bfloat16 logit between 16 and 32 moves in eighths, so a closer race may go either way.
	const closeRace = 0.25
	r := c.open(t, dir, size{context: 128, slots: 4, stepTokens: 128, cacheTokens: 128})
	for i, answer := range answers {
		s := r.start(answer.Prompt)
		agreed := 0
		for j, want := range answer.Tokens {
			draw := r.drawStep(s)
			r.run(draw)
			if got := draw.Results[0].Token; got == want {
				agreed++
			} else if answer.Margins[j] > closeRace {
				t.Errorf("answer %d, token %d: got %d, but transformers prefers %d by %g", i, j, got, want, answer.Margins[j])
			}
			s.tokens = append(s.tokens, want)
		}
		t.Logf("answer %d: %d of %d tokens agree", i, agreed, len(answer.Tokens))
		r.finish(s)
	}
}
