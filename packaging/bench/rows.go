package main

import (
	"fmt"
	"slices"
	"strings"
)

// row is a line of a table: one of llmd's figures, and what it is held against.
type row struct {
	table, work string
	ours, peer  probe
	// limit is nil where no single resource bounds the work.
	limit limit
	goals []goal
}

// probe names a figure, and the job that yields it.
type probe struct {
	subject subject
	job     job
	figure  string
}

// key names the figure in the report. Ours is also the row's name, which BENCH matches.
func (p probe) key() string { return p.subject.String() + "/" + p.figure }

// job is a row of `llmctl bench`, or a kernel's benchmark, with the size of its work.
type job struct {
	row, flags              string
	streams, prompt, output int
}

var (
	decode      = job{"decode", "", 1, 32, 128}
	prefill     = job{"prefill", "", 1, 4096, 1}
	concurrency = job{"concurrency", "", 200, 128, 128}
	agent       = job{"agent", "", 1, 32768, 4096} // the output stands for the later turns
	mixed       = job{"mixed", "", 32, 8192, 1}
	load        = job{"load", "", 1, 32, 1}
	cpuDecode   = job{"decode", "--output-tokens 32", 1, 32, 32}
	cpuPrefill  = job{"prefill", "--prefill-tokens 512", 1, 512, 1}
)

const (
	byFormat  = "Each format, beside llama.cpp"
	byWork    = "Other work"
	byShape   = "Other shapes"
	mainShape = "llama-8b"
)

// column is a format, llama.cpp's nearest, and the ratios to it that we aim for.
type column struct {
	format, peerFormat   string
	decode               map[string]float64 // by card
	prefill, concurrency float64
}

var columns = []column{
	{"bf16", "f16", map[string]float64{"H100": 1.1, "H200": 1.2}, 1.7, 2.2},
	{"fp8-dynamic", "q8_0", map[string]float64{"H100": 1.4, "H200": 1.8}, 4.5, 0},
	{"awq", "q4_0", map[string]float64{"H100": 1.5, "H200": 1.9}, 2.8, 3},
	{"gptq", "q4_0", map[string]float64{"H100": 1.5, "H200": 1.9}, 2.8, 3},
}

// floods have the output tokens a second of Llama-3.1-8B in fp8, from the performance overview of TensorRT-LLM 1.0.
var floods = []struct {
	requests, prompt, output int
	published                map[string]float64
}{
	{1024, 128, 128, map[string]float64{"H100": 28_312, "H200": 27_911}},
	{320, 1000, 1000, map[string]float64{"H100": 15_220, "H200": 17_744}},
	{192, 2048, 128, map[string]float64{"H100": 3450, "H200": 3538}},
}

// forCard returns 0 for a card that has no entry. The PCIe and NVL cards are slower than their namesakes.
func forCard(card string, values map[string]float64) float64 {
	words := strings.Fields(card)
	for name, value := range values {
		if slices.Contains(words, name) && !slices.Contains(words, "PCIe") && !slices.Contains(words, "NVL") {
			return value
		}
	}
	return 0
}

func (s subject) probe(j job) probe { return probe{s, j, j.row} }

// versus is a row that llama.cpp runs too, on a file of the same shape.
func versus(table, work string, s subject, peerFormat string, j job, bound limit, goals ...goal) row {
	peer := subject{engine: llamaCpp, shape: s.shape, format: peerFormat, cpu: s.cpu}
	return row{table, work, s.probe(j), peer.probe(j), bound, goals}
}

// allRows lists the tables, for a main shape on a card. Models are measured in the order in which they first appear.
func allRows(shape, card string) []row {
	return slices.Concat(formatRows(shape, card), servingRows(shape, card), attentionRows(), sizeRows(shape), shapeRows(), expertRows(), hybridRows(), windowRows(), cpuRows())
}

func formatRows(shape, card string) []row {
	var decodes, prefills, crowds []row
	for _, c := range columns {
		s := subject{shape: shape, format: c.format}
		decodes = append(decodes, versus(byFormat, "Decode, one stream", s, c.peerFormat, decode, readingWeights,
			beyondLimit(0.7), timesPeer(forCard(card, c.decode))))
		prefills = append(prefills, versus(byFormat, "Prefill of 4,096 tokens", s, c.peerFormat, prefill, multiplying, timesPeer(c.prefill)))
		crowds = append(crowds, versus(byFormat, "200 streams", s, c.peerFormat, concurrency, batching, timesPeer(c.concurrency)))
	}
	return slices.Concat(decodes, prefills, crowds)
}

func servingRows(shape, card string) (rows []row) {
	for _, f := range floods {
		j := job{"saturated", fmt.Sprintf("--floods %dx%d/%d", f.requests, f.prompt, f.output), f.requests, f.prompt, f.output}
		r := row{table: byWork, work: fmt.Sprintf("Saturated, %d x %d/%d", f.requests, f.prompt, f.output)}
		r.ours = probe{subject{shape: shape, format: "fp8-dynamic", cache: "fp8"}, j, fmt.Sprintf("saturated_%d_%d", f.prompt, f.output)}
		if published := forCard(card, f.published); published > 0 && shape == mainShape {
			r.goals = []goal{ofPublished(0.85, published, "TensorRT-LLM")}
		}
		rows = append(rows, r)
	}
	add := func(work string, j job, figure string, g goal) {
		rows = append(rows, row{table: byWork, work: work, ours: probe{subject{shape: shape, format: "bf16"}, j, figure}, goals: []goal{g}})
	}
	add("An agent's turn, 32k cached and 200 new", agent, "agent", atMost(100))
	add("32 streams beside 8k prompts: 99th-percentile gap", mixed, "mixed_gap_p99", atMost(60))
	add("The prompts' rate meanwhile", mixed, "mixed_prefill_share", atLeast(70))
	add("GPU idle, one stream", decode, "decode_gpu_idle", atMost(2))
	add("GPU idle, 200 streams", concurrency, "concurrency_gpu_idle", atMost(2))
	return rows
}

func attentionRows() []row {
	kernel := func(s subject, figure, cache string, streams, cached, fresh int) probe {
		name := fmt.Sprintf("Attention/%s/streams=%d/cached=%d/new=%d", cache, streams, cached, fresh)
		return probe{s, job{name, "", streams, cached, fresh}, figure}
	}
	own, portable, torch := subject{engine: kernels}, subject{engine: kernels, portable: true}, subject{engine: pyTorch}
	rows := []row{
		{byWork, "Prefill attention at 8k", kernel(own, "attention_prefill", "bfloat16", 1, 0, 8192),
			torch.probe(job{row: "cuDNN"}), peakArithmetic, []goal{timesPeer(0.85)}},
		{byWork, "Prefill attention at 8k", kernel(portable, "attention_prefill", "bfloat16", 1, 0, 8192),
			torch.probe(job{row: "FlashAttention-2"}), peakArithmetic, []goal{timesPeer(0.9)}},
	}
	for _, cache := range []string{"bfloat16", "fp8_e4m3"} {
		for _, streams := range []int{1, 32} {
			rows = append(rows, row{
				table: byWork, work: fmt.Sprintf("Decode attention, %d x 32k in %s", streams, cache), limit: peakBandwidth, goals: []goal{ofLimit(80)},
				ours: kernel(own, fmt.Sprintf("attention_decode_%d_%s", streams, cache), cache, streams, 32767, 1),
			})
		}
	}
	return rows
}

func sizeRows(shape string) []row {
	stored := subject{shape: shape, format: "bf16", onDisk: true}
	rows := []row{{table: byWork, work: "Load to ready, from the page cache", ours: stored.probe(load), goals: []goal{atMost(2)}}}
	for _, c := range columns[:3] {
		own, portable := subject{shape: shape, format: c.format}, subject{shape: shape, format: c.format, portable: true}
		rows = append(rows, row{byWork, "Decode, one stream", portable.probe(decode), own.probe(decode), readingWeights, []goal{timesPeer(0.9)}})
	}
	large := subject{shape: "llama-70b", format: "awq"}
	return append(rows, row{table: byWork, work: "Decode, one stream", ours: large.probe(decode), limit: readingWeights, goals: []goal{ofLimit(75)}})
}

func shapeRows() (rows []row) {
	for _, shape := range []string{"qwen2.5-7b", "llama-1b"} {
		for _, c := range columns[:3] {
			s := subject{shape: shape, format: c.format}
			rows = append(rows,
				row{table: byShape, work: "Decode, one stream", ours: s.probe(decode), limit: readingWeights, goals: []goal{beyondLimit(0.7)}},
				row{table: byShape, work: "Prefill of 4,096 tokens", ours: s.probe(prefill), limit: multiplying})
		}
	}
	gguf := subject{shape: mainShape, format: "q4_k_m"}
	return append(rows,
		versus(byShape, "Decode, one stream", gguf, "q4_k_m", decode, readingWeights, timesPeer(1.3)),
		versus(byShape, "Prefill of 4,096 tokens", gguf, "q4_k_m", prefill, multiplying, timesPeer(2)))
}

// expertRows has each model as it is published for vLLM, and in the very file that llama.cpp runs.
func expertRows() (rows []row) {
	for _, c := range [][3]string{
		{"qwen3-30b-a3b", "awq", "q4_0"}, {"qwen3-30b-a3b", "q4_k_m", "q4_k_m"},
		{"gpt-oss-20b", "stored", "mxfp4_moe"}, {"gpt-oss-20b", "mxfp4_moe", "mxfp4_moe"},
	} {
		s := subject{shape: c[0], format: c[1]}
		rows = append(rows,
			versus(byShape, "Decode, one stream", s, c[2], decode, readingWeights, timesPeer(1.3)),
			versus(byShape, "Prefill of 4,096 tokens", s, c[2], prefill, nil, timesPeer(2)))
	}
	inRAM := subject{shape: "gpt-oss-20b", format: "stored", expertsInRAM: true}
	return append(rows, row{table: byShape, work: "Decode, one stream", ours: inRAM.probe(decode), limit: readingWeights, goals: []goal{ofLimit(60)}})
}

func hybridRows() []row {
	s := subject{shape: "qwen3.5-9b", format: "bf16"}
	return []row{
		{table: byShape, work: "Decode, one stream", ours: s.probe(decode), limit: readingWeights, goals: []goal{ofLimit(72)}},
		{table: byShape, work: "Prefill of 4,096 tokens", ours: s.probe(prefill)},
		{table: byShape, work: "An agent's turn, 32k cached and 200 new", ours: s.probe(agent), goals: []goal{atMost(150)}},
	}
}

func windowRows() []row {
	s := subject{shape: "gemma-3-27b", format: "bf16"}
	return []row{
		{table: byShape, work: "Decode, one stream", ours: s.probe(decode), limit: readingWeights, goals: []goal{ofLimit(72)}},
		{table: byShape, work: "Prefill of 4,096 tokens", ours: s.probe(prefill)},
	}
}

func cpuRows() []row {
	dense, packed := subject{shape: "llama-1b", format: "bf16", cpu: true}, subject{shape: "llama-1b", format: "awq", cpu: true}
	return []row{
		versus(byWork, "Decode, one stream", dense, "f16", cpuDecode, readingWeights, timesPeer(1)),
		versus(byWork, "Prefill of 512 tokens", dense, "f16", cpuPrefill, nil, timesPeer(1)),
		versus(byWork, "Decode, one stream", packed, "q4_0", cpuDecode, readingWeights, timesPeerInBytes(1)),
		versus(byWork, "Prefill of 512 tokens", packed, "q4_0", cpuPrefill, nil, timesPeer(1)),
	}
}

// pick keeps the rows that match any of a list of patterns, or all of them for an empty list. A whole name picks only that row.
func pick(rows []row, list string) ([]row, error) {
	patterns := strings.Fields(strings.ToLower(strings.ReplaceAll(list, ",", " ")))
	if len(patterns) == 0 {
		return rows, nil
	}
	names, picked := make([]string, len(rows)), map[string]bool{}
	for i, r := range rows {
		names[i] = r.ours.key()
	}
	for _, pattern := range patterns {
		found := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !matches(name, pattern) })
		if len(found) == 0 {
			return nil, fmt.Errorf("BENCH has %q, which matches none of the rows that can run here:\n  %s", pattern, strings.Join(names, "\n  "))
		} else if slices.Contains(found, pattern) {
			found = []string{pattern}
		}
		for _, name := range found {
			picked[name] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return !picked[r.ours.key()] }), nil
}

// matches reports whether each of a pattern's parts begins a part of a row's name, or is its last word.
func matches(name, pattern string) bool {
	parts := strings.Split(name, "/")
	for want := range strings.SplitSeq(pattern, "/") {
		if !slices.ContainsFunc(parts, func(part string) bool { return strings.HasPrefix(part, want) || strings.HasSuffix(part, "-"+want) }) {
			return false
		}
	}
	return true
}
