package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// cases is a comparison of the user's own choosing: some formats, and the flags of `llmctl bench` for all of them.
type cases struct {
	names, flags []string
	rows         string
	runs         int
}

func parseCases(args []string) (c cases, err error) {
	c.runs = 3
	for len(args) > 0 && !strings.HasPrefix(args[0], "-") {
		c.names, args = append(c.names, args[0]), args[1:]
	}
	for i := 0; i < len(args); i++ {
		flag, value, joined := strings.Cut(args[i], "=")
		if flag == "--help" || flag == "-h" {
			return c, errors.New("usage: bench [CASE...] [flags of llmctl bench]; docs/building.md has the cases and the variables")
		} else if flag != "--rows" && flag != "--runs" {
			c.flags = append(c.flags, args[i])
			continue
		} else if !joined {
			if i++; i == len(args) {
				return c, fmt.Errorf("%s needs a value", flag)
			}
			value = args[i]
		}
		if flag == "--rows" {
			c.rows = strings.ToLower(value)
		} else if c.runs, err = strconv.Atoi(value); err != nil || c.runs < 1 || c.runs > 1000 {
			return c, fmt.Errorf("--runs is %q; give a number from 1 to 1,000", value)
		}
	}
	return c, nil
}

func (b *bench) caseSubject(name string) subject {
	s := subject{shape: b.shape, format: name, cpu: b.card.UUID == ""}
	if cache, ok := strings.CutPrefix(name, "kv:"); ok {
		s.format, s.cache = "bf16", cache
	} else if slices.Contains(ggufTypes[:3], name) {
		s.engine = llamaCpp
	}
	return s
}

// rival returns the case that another is compared with, if any.
func rival(name string, onCPU bool) string {
	switch {
	case slices.Contains(ggufTypes[:3], name), name == "kv:auto", onCPU && name == "bf16":
		return ""
	case strings.HasPrefix(name, "kv:"):
		return "kv:auto"
	case onCPU:
		return "bf16"
	case name == "bf16":
		return "f16"
	case strings.Contains(name, "4"), slices.Contains([]string{"awq", "gptq", "gptq-act-order", "hqq"}, name):
		return "q4_0"
	case strings.Contains(name, "8"):
		return "q8_0"
	}
	return ""
}

func (b *bench) runCases(ctx context.Context, c cases) error {
	switch onCPU := b.card.UUID == ""; {
	case onCPU && c.names == nil:
		return b.runRealModel(ctx, c)
	case onCPU:
		c.rows, b.cpuPeer = cmp.Or(c.rows, "decode"), cmp.Or(b.cpuPeer, b.cardPeer)
	case c.names == nil && b.cardPeer != "":
		c.names = []string{"bf16", "f16"}
	case c.names == nil:
		c.names = []string{"bf16"}
	}
	c.rows = cmp.Or(c.rows, "decode,prefill,ttft,concurrency") // random weights come from no file, so the load row would flatter
	for _, name := range c.names {
		if s := b.caseSubject(name); s.engine == llamaCpp && b.peerFolder(s) == "" {
			return fmt.Errorf("for %s, set LLAMACPP_BIN to the folder of llama-bench and llama-batched-bench", name)
		} else if _, err := b.config(s); err != nil {
			return err
		}
	}
	for _, name := range c.names {
		if err := b.runCase(ctx, c, b.caseSubject(name)); ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			logf("%s: %v", name, err)
			b.failed = append(b.failed, name)
		}
	}
	fmt.Print("\n", b.compareCases(c.names), "\n", b.report.footnotes())
	return nil
}

func (b *bench) runCase(ctx context.Context, c cases, s subject) error {
	t := &task{subject: s}
	for _, j := range []job{decode, prefill, concurrency} {
		if strings.Contains(c.rows, j.row) || j == decode && s.engine == llmd {
			t.probes = append(t.probes, s.probe(j))
		}
	}
	if s.engine == llamaCpp {
		return b.perform(ctx, []*task{t})
	} else if err := b.prepareLlmd(ctx, t); err != nil {
		return err
	}
	o := b.loadOptions(s, nil)
	args := []string{t.model, "--device", o.Device, "--load-format", "dummy", "--allow-quality-loss"}
	if o.Quantization != "" {
		args = append(args, "-q", o.Quantization)
	}
	if s.cache != "" {
		// The answers are long, so that all the streams run together for most of the time.
		c.rows = concurrency.row
		args = append(args, strings.Fields("--kv-cache-memory 36GiB --streams 32 --stream-prompt-tokens 7936 --output-tokens 512 --warm-up-runs 0 --runs 1")...)
		args = append(args, "--kv-cache-dtype", s.cache)
	} else if strings.Contains(c.rows, agent.row) {
		if err := b.findTokenizer(); err != nil {
			return err
		} else if err := b.addTokenizer(t.model); err != nil {
			return err
		}
	}
	return b.benchCase(ctx, c, s, args)
}

// benchCase has `llmctl bench` load a model itself, because the user's flags may bear on the load.
func (b *bench) benchCase(ctx context.Context, c cases, s subject, args []string) error {
	var flags []string
	if strings.Contains(c.rows, "http") {
		flags = []string{"--http", "0"}
	}
	d, err := b.startDaemon(ctx, s, flags...)
	if err != nil {
		return err
	}
	defer d.stop()
	figures, err := b.llmctlBench(ctx, d, slices.Concat(args, []string{"--rows", c.rows}, c.flags), slices.Contains(c.flags, "--json"))
	for _, name := range slices.Sorted(maps.Keys(figures)) {
		b.record(probe{subject: s, figure: name}, figures[name])
	}
	return err
}

func (b *bench) runRealModel(ctx context.Context, c cases) error {
	c.rows = cmp.Or(c.rows, "load,decode,prefill,ttft")
	s := subject{shape: realModel, cpu: true}
	err := b.benchCase(ctx, c, s, []string{realModel, "--device", "cpu", "--prefill-tokens", "512"})
	if err == nil {
		err = b.perform(ctx, []*task{{subject: hostBandwidth.subject, probes: []probe{hostBandwidth}}})
	}
	if used := b.report.figure(probe{subject: s, figure: "decode_bandwidth"}).Median; used > 0 {
		fmt.Printf("Decode reads %.1f GB/s of weights: %.0f%% of the bandwidth.\n", used, 100*over(used, b.report.figure(hostBandwidth).Median))
	}
	fmt.Print(b.report.footnotes())
	return err
}

func (b *bench) compareCases(names []string) string {
	rows := [][]string{{"Case", "Row", "Median", "Unit", "Against", "Its", "Ratio"}}
	for _, name := range names {
		s := b.caseSubject(name)
		for _, key := range slices.Sorted(maps.Keys(b.report.Figures)) {
			row, ok := strings.CutPrefix(key, s.String()+"/")
			if !ok || strings.Contains(row, "/") {
				continue
			}
			ours, other := b.report.Figures[key], rival(name, s.cpu)
			cells := []string{name, row, ours.String(), ours.Unit, "", "", ""}
			if theirs := b.report.figure(probe{subject: b.caseSubject(other), figure: row}); theirs.Median > 0 {
				copy(cells[4:], []string{other, theirs.String(), fmt.Sprintf("%.2f", ours.Median/theirs.Median)})
			}
			rows = append(rows, cells)
		}
	}
	return markdown(rows)
}
