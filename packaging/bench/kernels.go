package main

import (
	"context"
	"encoding/json/v2"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// kernelTests is the test program of kernels/cuda, which holds the kernels' benchmarks too.
const kernelTests = "cuda.test"

// prepareKernels judges the kernels by the reference, and has the driver compile any PTX.
func (b *bench) prepareKernels(ctx context.Context, t *task) error {
	if t.subject.cpu {
		return nil
	}
	tests := []string{"TestSumWordsReadsEveryWordOnce"}
	if slices.ContainsFunc(t.jobs(), func(j job) bool { return strings.HasPrefix(j.row, "Attention") }) {
		tests = append(tests, "TestAttentionMatchesTheReference", "TestAttentionOverLongSequences")
	}
	return b.withSeat(ctx, func() error {
		out, err := b.output(ctx, b.onCard(t.subject), filepath.Join(b.bin, kernelTests), "-test.v", "-test.run", "^("+strings.Join(tests, "|")+")$")
		for _, test := range tests {
			if err == nil && !strings.Contains(string(out), "--- PASS: "+test+" ") {
				err = fmt.Errorf("%s did not run %s: %s", kernelTests, test, lastWords(string(out)))
			}
		}
		return err
	})
}

func (b *bench) measureKernels(ctx context.Context, t *task) error {
	return b.eachJob(ctx, t, func(j job) (map[string]figure, error) {
		name := t.probes[slices.IndexFunc(t.probes, func(p probe) bool { return p.job == j })].figure
		if t.subject.cpu {
			f, err := b.measureHostBandwidth(ctx)
			return map[string]figure{name: f}, err
		}
		out, err := b.output(ctx, b.onCard(t.subject), filepath.Join(b.bin, kernelTests), "-test.v", "-test.run", "^$", "-test.benchtime", "100ms",
			"-test.count", strconv.Itoa(b.runs), "-test.bench", "^Benchmark"+strings.ReplaceAll(j.row, "/", "$/^")+"$")
		unit := "TFLOP/s"
		if j.output == 1 || j == cardBandwidth.job {
			unit = "GB/s"
		}
		if strings.Contains(string(out), "--- SKIP") {
			return map[string]figure{name: {Notes: []string{"This card, or its libraries, cannot run it."}}}, err
		}
		return map[string]figure{name: parseBenchmark(string(out), unit)}, err
	})
}

func parseBenchmark(out, unit string) figure {
	var samples []float64
	for _, match := range regexp.MustCompile(`\s([0-9.]+) `+regexp.QuoteMeta(unit)).FindAllStringSubmatch(out, -1) {
		if value, err := strconv.ParseFloat(match[1], 64); err == nil {
			samples = append(samples, value)
		}
	}
	return figureOf(unit, samples)
}

func (b *bench) measureHostBandwidth(ctx context.Context) (figure, error) {
	var samples []float64
	for range b.runs {
		var printed struct {
			Rate float64 `json:"bytes_per_second"`
		}
		if out, err := b.output(ctx, nil, filepath.Join(b.bin, "membw"), "-json"); err != nil {
			return figure{}, err
		} else if err := json.Unmarshal(out, &printed); err != nil {
			return figure{}, err
		}
		samples = append(samples, printed.Rate/1e9)
	}
	return figureOf("GB/s", samples), nil
}

// prepareTorch finds out whether Python has torch, and brings it into the page cache.
func (b *bench) prepareTorch(ctx context.Context, t *task) error {
	if _, err := b.output(ctx, nil, b.python, "-c", "import torch; assert torch.version.cuda"); err != nil {
		logf("cuDNN and FlashAttention-2 are left out: %s has no torch with CUDA; PYTHON names another", b.python)
		t.probes = nil
	}
	return nil
}

func (b *bench) measureTorch(ctx context.Context, t *task) error {
	var printed struct {
		Version string               `json:"version"`
		Samples map[string][]float64 `json:"samples"`
	}
	if out, err := b.script(ctx, "time_attention.py", strconv.Itoa(b.runs)); err != nil {
		return err
	} else if err := json.Unmarshal(out, &printed); err != nil {
		return err
	}
	return b.eachJob(ctx, t, func(j job) (map[string]figure, error) {
		f := figureOf("TFLOP/s", printed.Samples[j.row])
		f.Program = printed.Version
		return map[string]figure{j.row: f}, nil
	})
}
