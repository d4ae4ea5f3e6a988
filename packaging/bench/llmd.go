package main

import (
	"context"
	"encoding/json/v2"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/llmd/llmd/ctl/client"
)

const saturatedSeats = 1024

func (b *bench) loadOptions(s subject, jobs []job) client.LoadOptions {
	// What random weights lose says nothing.
	o := client.LoadOptions{Device: "cuda", GPUs: []int{b.card.Index}, LoadFormat: "dummy", KVCacheDType: s.cache, AllowQualityLoss: true}
	if scheme, ok := strings.CutPrefix(s.format, "q:"); ok {
		o.Quantization = scheme
	}
	if s.cpu {
		o.Device, o.GPUs = "cpu", nil
	}
	if s.onDisk {
		o.LoadFormat = ""
	}
	if s.expertsInRAM {
		o.CPUMoE = math.MaxInt32
	}
	for _, j := range jobs {
		o.MaxModelLen = max(o.MaxModelLen, j.prompt+j.output+2*answerTokens)
		if j.row == "saturated" {
			o.MaxNumSeqs, o.GPUMemoryUtilization = saturatedSeats, 0.9
		}
	}
	return o
}

func (b *bench) prepareLlmd(ctx context.Context, t *task) error {
	c, err := b.config(t.subject)
	if err != nil {
		return err
	}
	t.cost.Operations, t.cost.OperationsPerKey = c.operations()
	if t.subject.onDisk || slices.Contains(t.jobs(), agent) {
		if err := b.findTokenizer(); err != nil {
			return err
		}
	}
	if t.model, err = b.writeModel(ctx, t.subject, c); err != nil {
		return err
	} else if slices.Contains(t.jobs(), agent) {
		if err := b.addTokenizer(t.model); err != nil {
			return err
		}
	}
	if t.subject.cpu {
		return nil
	}
	return b.withSeat(ctx, func() error { return b.checkAgainstCPU(ctx, t) })
}

func (b *bench) measureLlmd(ctx context.Context, t *task) error {
	d, err := b.startDaemon(ctx, t.subject)
	if err != nil {
		return err
	}
	defer d.stop()
	model, err := d.Load(ctx, client.LoadRequest{Model: t.model, Name: "bench", Options: b.loadOptions(t.subject, t.jobs())})
	if err != nil {
		return err
	}
	cost := t.cost
	cost.WeightBytes, cost.CacheBytes = float64(model.Plan.WeightBytesPerToken), over(float64(model.Plan.CacheBytes), float64(model.Plan.CacheTokens))
	if t.subject.expertsInRAM {
		cost.WeightBytes = float64(model.Plan.RAMWeightBytesPerToken)
	}
	checked := map[exercise]float64{}
	return b.eachJob(ctx, t, func(j job) (map[string]figure, error) {
		if _, done := checked[j.exercise()]; !done {
			answers, err := d.answers(ctx, model, j.exercise())
			if err != nil {
				return nil, err
			}
			miss, err := d.judge(ctx, model, answers, wholeBound)
			if err != nil {
				return nil, err
			}
			checked[j.exercise()] = miss
		}
		args := []string{"--model", model.Name}
		if j == load {
			if err := d.Unload(ctx, model.Name); err != nil {
				return nil, err
			}
			args = []string{t.model, "--device", "cuda", "--gpus", strconv.Itoa(b.card.Index), "--max-model-len", "8192"}
		}
		figures, err := b.llmctlBench(ctx, d, slices.Concat(args, []string{"--rows", j.row}, strings.Fields(j.flags)), false)
		for name, f := range figures {
			f.Cost, f.Checks = cost, checks{t.againstCPU, checked[j.exercise()]}
			figures[name] = f
		}
		return figures, err
	})
}

// llmctlBench returns the figures of one call of `llmctl bench`, by name. With echo it prints their JSON too.
func (b *bench) llmctlBench(ctx context.Context, d *daemon, args []string, echo bool) (map[string]figure, error) {
	version, err := d.Version(ctx)
	if err != nil {
		return nil, err
	}
	out, err := b.output(ctx, []string{"LLMD_SOCKET=" + d.Socket()}, filepath.Join(b.bin, "llmctl"),
		append([]string{"bench", "--json", "--runs", strconv.Itoa(b.runs)}, args...)...)
	if err != nil {
		return nil, err
	}
	if echo {
		fmt.Printf("%s", out)
	}
	var printed struct {
		Model   client.ModelInfo `json:"model"`
		Notes   []string         `json:"notes"`
		Results []struct {
			Name   string `json:"name"`
			Figure figure `json:",embed"`
		} `json:"results"`
	}
	if err := json.Unmarshal(out, &printed); err != nil {
		return nil, fmt.Errorf("the output of llmctl bench: %w", err)
	}
	figures := map[string]figure{}
	for _, r := range printed.Results {
		r.Figure.Program, r.Figure.Notes = fmt.Sprintf("llmd %s (%s)", version, printed.Model.Kernels), printed.Notes
		figures[r.Name] = r.Figure
	}
	return figures, nil
}
