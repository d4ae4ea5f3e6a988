package main

import (
	"context"
	"encoding/xml"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/model"
)

const testCard = "NVIDIA H100 80GB HBM3"

func rowNames(t *testing.T, patterns string) (names []string) {
	t.Helper()
	rows, err := pick(allRows(mainShape, testCard), patterns)
	if err != nil {
		t.Fatal(err)
	}
	for _, r := range rows {
		names = append(names, r.ours.key())
	}
	return names
}

func TestPatternsPickRows(t *testing.T) {
	for patterns, want := range map[string]string{
		"llama-8b/awq/decode":     "llama-8b/awq/decode",
		"Decode/AWQ/8b":           "llama-8b/awq/decode llama-8b/awq/portable/decode",
		" 70b,\r\nsaturated_2048": "llama-8b/fp8-dynamic/kv:fp8/saturated_2048_128 llama-70b/awq/decode",
	} {
		if got := strings.Join(rowNames(t, patterns), " "); got != want {
			t.Errorf("%q picks %q, want %q", patterns, got, want)
		}
	}
	if _, err := pick(allRows(mainShape, testCard), "decode awk"); err == nil || !strings.Contains(err.Error(), `"awk"`) {
		t.Errorf("a pattern that matches nothing gave %v", err)
	}
}

func TestEveryRowHasItsOwnNameAndAModelThatOpens(t *testing.T) {
	names := rowNames(t, "")
	if distinct := slices.Compact(slices.Sorted(slices.Values(names))); len(distinct) != len(names) {
		t.Errorf("some names repeat: %q", names)
	}
	b := &bench{scratch: t.TempDir()}
	for _, task := range b.tasks(allRows(mainShape, testCard)) {
		if s := task.subject; s.engine == llmd && !s.onDisk && !slices.Contains(ggufTypes, s.format) {
			c, err := b.config(s)
			if err != nil {
				t.Fatal(err)
			}
			c.cut()
			if path, err := b.writeModel(t.Context(), s, c); err != nil {
				t.Error(err)
			} else if _, err := model.Open(path, model.Options{RandomWeights: true}); err != nil {
				t.Errorf("%s: %v", s, err)
			}
		}
	}
}

func TestOperationsAreTwiceTheLayersWeights(t *testing.T) {
	c, err := new(bench).config(subject{shape: mainShape, format: "bf16"})
	const published, tables, norms = 8_030_261_248, 2 * 128_256 * 4096, 65 * 4096
	if got, _ := c.operations(); got != 2*(published-tables-norms) || err != nil {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestTheCheckRefusesWrongOutput(t *testing.T) {
	const prompt, mean = 32, -12
	random := rand.New(rand.NewPCG(1, 2))
	scored := func(lift float64) (answer, []float64) {
		a, scores := answer{prompt: make([]int32, prompt), tokens: make([]int32, answerTokens)}, []float64(nil)
		for range prompt - 1 {
			scores = append(scores, mean+random.NormFloat64())
		}
		for range answerTokens {
			a.logprobs, scores = append(a.logprobs, mean+lift+0.1), append(scores, mean+lift)
		}
		return a, scores
	}
	a, scores := scored(4)
	if miss, err := a.compare(scores, cpuBound); err != nil || miss < 0.05 || miss > 0.2 {
		t.Errorf("rounding gave %v, %v", miss, err)
	}
	for name, spoil := range map[string]func(a *answer, scores []float64){
		"a wrong first token": func(_ *answer, scores []float64) { scores[prompt-1] = mean },
		"a wrong last token":  func(_ *answer, scores []float64) { scores[len(scores)-1] = mean },
		"a NaN":               func(a *answer, _ []float64) { a.logprobs[3] = math.NaN() },
		"equal logits":        func(a *answer, scores []float64) { clear(a.logprobs); clear(scores) },
		"a short answer":      func(a *answer, _ []float64) { a.tokens = a.tokens[1:] },
	} {
		a, scores := scored(4)
		spoil(&a, scores)
		if _, err := a.compare(scores, wholeBound); err == nil {
			t.Errorf("%s passed", name)
		}
	}
	a, scores = scored(0)
	if _, err := a.compare(scores, wholeBound); err == nil {
		t.Error("a sampler that ignores the logits passed")
	}
}

func TestRunsMergeAndAreJudged(t *testing.T) {
	path := filepath.Join(t.TempDir(), "report.json")
	rows, _ := pick(allRows(mainShape, testCard), "llama-8b/bf16/decode")
	measure := func(p probe, f figure, failure error) *report {
		r, err := openReport(path, testCard, mainShape)
		if err != nil {
			t.Fatal(err)
		}
		b := &bench{report: r, out: path}
		if err := b.eachJob(context.Background(), &task{probes: []probe{p}}, func(job) (map[string]figure, error) {
			return map[string]figure{p.figure: f}, failure
		}); err != nil || (b.failed != nil) != (failure != nil) {
			t.Fatal(err, b.failed)
		}
		return r
	}
	ours := figureOf("tokens/s", []float64{180, 171, 183})
	ours.Cost.WeightBytes = 15e9
	measure(cardBandwidth, figureOf("GB/s", []float64{3000}), nil)
	measure(rows[0].ours, ours, nil)
	text := measure(rows[0].peer, figureOf("tokens/s", []float64{170, 170}), nil).text()
	for _, want := range []string{"180 ±5.0%", "llama.cpp F16: 170 ±0.0% (1.06 x)", "200 (90%)", "limit + 0.7 ms, 175: met", "1.1 x peer, 187: MISSED"} {
		if !strings.Contains(text, want) {
			t.Errorf("%q is not in %s", want, text)
		}
	}
	if text := measure(rows[0].ours, figure{}, errors.New("no room")).text(); !strings.Contains(text, "A later run failed: no room") || !strings.Contains(text, "180 ±") {
		t.Errorf("a failure gave %s", text)
	}
	if _, err := openReport(path, "NVIDIA H200", mainShape); err == nil {
		t.Error("another card's figures would be merged")
	}

	chart, err := os.ReadFile(strings.TrimSuffix(path, "json") + "svg")
	for decoder := xml.NewDecoder(strings.NewReader(string(chart))); err == nil; {
		_, err = decoder.Token()
	}
	if !errors.Is(err, io.EOF) || !strings.Contains(string(chart), `width="504.0"`) || !strings.Contains(string(chart), "limit 200") {
		t.Errorf("%v in %s", err, chart)
	}
}

func TestOtherProgramsOutputIsRead(t *testing.T) {
	if f := parseBenchmark("BenchmarkLimit/read\nBenchmarkLimit/read-16 \t 20\t  3100 GB/s\t 0 TFLOP/s\nBenchmarkLimit/read-16 \t 20\t 3000.5 GB/s\t 9 µs\n", "GB/s"); f.Median != 3050.25 {
		t.Errorf("got %+v", f)
	}
	if f := parseBenchmark("PASS\n", "GB/s"); f.Failure == "" {
		t.Errorf("a benchmark that did not run gave %+v", f)
	}
	if f, err := parseBatchedBench([]byte("\nmain: ready\n{\"speed_pp\": 9, \"speed_tg\": 5.5}\n")); f.Median != 5.5 || err != nil {
		t.Errorf("got %+v, %v", f, err)
	}
	onCPU := []byte(`[{"backends": "CPU", "n_prompt": 0, "samples_ts": [1, 7, 9]}, {"n_prompt": 512, "samples_ts": [1, 30]}]`)
	if f, err := parseLlamaBench(onCPU, true); f["decode"].Median != 8 || f["prefill"].Median != 30 || err != nil {
		t.Errorf("got %+v, %v", f, err)
	}
	if _, err := parseLlamaBench(onCPU, false); err == nil {
		t.Error("a peer that ran on the CPU stood for the card")
	}
}

func TestCasesKeepTheirFlags(t *testing.T) {
	c, err := parseCases(strings.Fields("awq q4_0 --runs=5 --streams 8 --rows decode --enforce-eager"))
	if err != nil || c.runs != 5 || c.rows != "decode" || !slices.Equal(c.names, []string{"awq", "q4_0"}) || strings.Join(c.flags, " ") != "--streams 8 --enforce-eager" {
		t.Errorf("got %+v, %v", c, err)
	}
	for _, args := range []string{"--runs", "--runs 0", "--runs=many"} {
		if _, err := parseCases(strings.Fields(args)); err == nil {
			t.Errorf("%q passed", args)
		}
	}
}
