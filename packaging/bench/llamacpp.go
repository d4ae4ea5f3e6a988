package main

import (
	"bytes"
	"context"
	"encoding/json/v2"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/llmd/llmd/kernels/cores"
)

// peerFolder is empty if the user has named no llama.cpp for the subject's device.
func (b *bench) peerFolder(s subject) string {
	if s.cpu {
		return b.cpuPeer
	}
	return b.cardPeer
}

func (b *bench) preparePeer(ctx context.Context, t *task) error {
	var group errgroup.Group
	group.Go(func() error {
		if t.model = b.namedPeerFile(t.subject); t.model != "" {
			_, err := os.Stat(t.model)
			return err
		}
		c, err := b.config(t.subject)
		if err == nil {
			t.model, err = b.writeModel(ctx, t.subject, c)
		}
		return err
	})
	if !t.subject.cpu && (b.namedPeerFile(t.subject) == "" || b.ownConfig == "") { // our generator knows few architectures
		group.Go(func() error { return b.warmPeer(ctx, t) })
	}
	return group.Wait()
}

func (b *bench) namedPeerFile(s subject) string {
	if s.shape != b.shape {
		return ""
	}
	return strings.ReplaceAll(b.peerFiles, "{}", s.format)
}

// warmPeer runs the jobs on a small model. A build with no machine code for the card
// has the driver compile its kernels at first use, which takes half a minute.
func (b *bench) warmPeer(ctx context.Context, t *task) error {
	c, err := b.config(t.subject)
	if err != nil {
		return err
	}
	c.cut()
	c.text()["vocab_size"] = 2048
	small, err := b.writeModel(ctx, t.subject, c)
	if err != nil {
		return err
	}
	var group errgroup.Group
	for _, j := range t.jobs() {
		group.Go(func() error {
			return b.withSeat(ctx, func() error {
				_, err := b.runPeer(ctx, t.subject, small, []job{j}, 1)
				return err
			})
		})
	}
	return group.Wait()
}

func (b *bench) measurePeer(ctx context.Context, t *task) error {
	// llama-bench takes decode and prefill in one load.
	single := slices.DeleteFunc(t.jobs(), func(j job) bool { return j.streams > 1 })
	figures := map[string]figure{}
	return b.eachJob(ctx, t, func(j job) (_ map[string]figure, err error) {
		if j.streams > 1 {
			return b.runPeer(ctx, t.subject, t.model, []job{j}, b.runs)
		} else if len(figures) == 0 {
			figures, err = b.runPeer(ctx, t.subject, t.model, single, b.runs)
		}
		return figures, err
	})
}

// runPeer takes one job of many streams, or any of one stream.
func (b *bench) runPeer(ctx context.Context, s subject, model string, jobs []job, runs int) (map[string]figure, error) {
	folder := b.peerFolder(s)
	env := append(b.onCard(s), "LD_LIBRARY_PATH="+strings.TrimSuffix(filepath.Join(folder, "..", "lib")+":"+os.Getenv("LD_LIBRARY_PATH"), ":"))
	if j := jobs[0]; j.streams > 1 {
		out, err := b.output(ctx, env, filepath.Join(folder, "llama-batched-bench"), "-m", model, "-fa", "on", "-ub", "2048", "-c", "65536",
			"-npp", strconv.Itoa(j.prompt), "-ntg", strconv.Itoa(j.output), "--output-format", "jsonl",
			"-npl", strings.Join(slices.Repeat([]string{strconv.Itoa(j.streams)}, runs), ","))
		if err != nil {
			return nil, err
		}
		f, err := parseBatchedBench(out)
		return map[string]figure{j.row: f}, err
	}
	sizes := map[string]int{}
	for _, j := range jobs {
		sizes[j.row] = max(j.output, j.prompt)
	}
	// The first run is dropped, as ours is.
	args := []string{"-m", model, "-o", "json", "-r", strconv.Itoa(runs + 1), "-p", strconv.Itoa(sizes["prefill"]), "-n", strconv.Itoa(sizes["decode"])}
	if s.cpu {
		threads, err := cores.Threads()
		if err != nil {
			return nil, err
		}
		args = append(args, "-ngl", "0", "-t", strconv.Itoa(threads))
	} else {
		args = append(args, "-fa", "1", "-ub", "2048")
	}
	out, err := b.output(ctx, env, filepath.Join(folder, "llama-bench"), args...)
	if err != nil {
		return nil, err
	}
	return parseLlamaBench(out, s.cpu)
}

func parseLlamaBench(out []byte, onCPU bool) (map[string]figure, error) {
	var tests []struct {
		Build    int       `json:"build_number"`
		Commit   string    `json:"build_commit"`
		Backends string    `json:"backends"`
		GPU      string    `json:"gpu_info"`
		Bytes    float64   `json:"model_size"`
		Prompt   int       `json:"n_prompt"`
		Samples  []float64 `json:"samples_ts"`
	}
	if err := json.Unmarshal(out, &tests); err != nil {
		return nil, fmt.Errorf("the output of llama-bench: %w", err)
	}
	figures := map[string]figure{}
	for _, t := range tests {
		if !onCPU && t.GPU == "" {
			return nil, fmt.Errorf("llama-bench found no card, and ran on %s; set LLAMACPP_BIN to a CUDA build", t.Backends)
		}
		f, name := figureOf("tokens/s", t.Samples[min(1, len(t.Samples)):]), "decode"
		f.Program, f.Cost.WeightBytes = fmt.Sprintf("llama.cpp b%d (%s, %s)", t.Build, t.Commit, t.Backends), t.Bytes
		if t.Prompt > 0 {
			name = "prefill"
		}
		figures[name] = f
	}
	return figures, nil
}

func parseBatchedBench(out []byte) (figure, error) {
	var samples []float64
	for text := range bytes.Lines(out) {
		var test struct {
			Speed float64 `json:"speed_tg"`
		}
		if !bytes.HasPrefix(text, []byte("{")) {
			continue
		} else if err := json.Unmarshal(text, &test); err != nil {
			return figure{}, fmt.Errorf("the output of llama-batched-bench: %w", err)
		}
		samples = append(samples, test.Speed)
	}
	return figureOf("tokens/s", samples), nil
}
