package cpu_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/backend/backendtest"
	"github.com/llmd/llmd/engine/backend/cpu"
	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/simd"
)

func TestConformance(t *testing.T) {
	for i, isa := range simd.ISAs() {
		t.Run(isa.String(), func(t *testing.T) {
			t.Setenv("LLMD_CPU_ISA", isa.String())
			backendtest.Run(t, backendtest.Config{Open: cpu.Open, Kind: plan.CPU, BitExact: true, HugeCache: i == 0, SkipLong: i > 0})
		})
	}
}

func TestSplitsMatchOneRank(t *testing.T) {
	backendtest.RunSplits(t, backendtest.Config{Open: cpu.Open, Kind: plan.CPU, BitExact: true})
}

// llama is the shape of a model with random weights.
type llama struct{ layers, hidden, inner, heads, kvHeads, vocab int }

var (
	tiny    = llama{layers: 2, hidden: 56, inner: 100, heads: 7, kvHeads: 1, vocab: 1003}
	smolLM2 = llama{layers: 30, hidden: 576, inner: 1536, heads: 9, kvHeads: 3, vocab: 49152}
	llama1B = llama{layers: 16, hidden: 2048, inner: 8192, heads: 32, kvHeads: 8, vocab: 128256}
)

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func (l llama) plan(tb testing.TB, threads int, options plan.Options) (*op.Program, *plan.Plan) {
	config, err := json.Marshal(map[string]any{
		"architectures": []string{"LlamaForCausalLM"}, "model_type": "llama", "torch_dtype": "bfloat16", "tie_word_embeddings": true,
		"num_hidden_layers": l.layers, "hidden_size": l.hidden, "intermediate_size": l.inner, "vocab_size": l.vocab,
		"num_attention_heads": l.heads, "num_key_value_heads": l.kvHeads, "max_position_embeddings": 8192,
	})
	must(tb, err)
	dir := tb.TempDir()
	must(tb, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
	m, err := model.Open(dir, model.Options{RandomWeights: true})
	must(tb, err)
	tb.Cleanup(func() { must(tb, m.Close()) })
	p, err := plan.New(m, plan.Device{Kind: plan.CPU, TotalBytes: 1 << 40, FreeBytes: 1 << 40, Threads: threads}, options)
	must(tb, err)
	return p.Program(m), p
}

func open(tb testing.TB, program *op.Program, p *plan.Plan) backend.Backend {
	b, err := cpu.Open(program, p, nil, nil, nil)
	must(tb, err)
	tb.Cleanup(func() { must(tb, b.Close()) })
	return b
}

// stepOf admits that many sequences, each with pages of its own, and draws a
// token after their n tokens from pos on.
func stepOf(sequences, pos, n int, sampling step.Sampling) *step.Step {
	s, pages := &step.Step{Results: make([]step.Result, sequences)}, (pos+n+step.PageSize-1)/step.PageSize
	for slot := range sequences {
		table := step.TableUpdate{Slot: slot}
		for i := range pages {
			table.Pages = append(table.Pages, int32(slot*pages+i))
		}
		for i := range n {
			s.Tokens = append(s.Tokens, int32((slot+pos+i)%1000))
		}
		s.Admits, s.Tables = append(s.Admits, step.Admit{Slot: slot, Sampling: &sampling, Prompt: s.Tokens[slot*n:]}), append(s.Tables, table)
		s.Spans = append(s.Spans, step.Span{Slot: slot, Row: slot * n, Pos: pos, Len: n})
		s.Queries = append(s.Queries, step.Query{Row: len(s.Tokens) - 1, Slot: slot, Target: step.Draw})
	}
	return s
}

var greedy = step.Sampling{TopP: 1, RepetitionPenalty: 1}

func run(tb testing.TB, b backend.Backend, s *step.Step) {
	must(tb, b.Launch(s))
	must(tb, b.Collect(s))
}

func TestThreadsChangeNoBit(t *testing.T) {
	var first []float32
	for _, threads := range []int{1, 2, 7, 16} {
		program, p := tiny.plan(t, threads, plan.Options{})
		b, logits := open(t, program, p), make([]float32, tiny.vocab)
		run(t, b, stepOf(1, 0, 300, greedy))
		run(t, b, stepOf(1, 300, 2, greedy))
		run(t, b, stepOf(1, 302, 1, greedy))
		must(t, b.Logits(0, logits))
		if first == nil {
			first = logits
		}
		if !slices.Equal(logits, first) || slices.Min(logits) == slices.Max(logits) {
			t.Errorf("%d threads gave logits that are flat, or differ from one thread's", threads)
		}
	}
}

func TestALoadSaysThatActivationsAreNotRounded(t *testing.T) {
	for scheme, want := range map[string]bool{"fp8": true, "int8": false} {
		program, p := tiny.plan(t, 1, plan.Options{Quantization: scheme})
		if notes := strings.Join(open(t, program, p).Info().Notes, " "); strings.Contains(notes, "does not round") != want {
			t.Errorf("-q %s has the notes %q", scheme, notes)
		}
	}
}

func TestAStepAllocatesNothing(t *testing.T) {
	program, p := tiny.plan(t, 2, plan.Options{})
	b := open(t, program, p)
	sampling := step.Sampling{Temperature: 1, TopK: 9, TopP: 0.9, RepetitionPenalty: 1.2, Bias: []step.Bias{{Token: 5, Value: 1}}}
	for _, s := range []*step.Step{stepOf(1, 200, 1, sampling), stepOf(3, 0, 40, sampling)} {
		s.Queries[0].Logprobs, s.Queries[0].Top = true, step.MaxTop
		if allocations := testing.AllocsPerRun(20, func() { run(t, b, s) }); allocations != 0 {
			t.Errorf("a step of %d tokens allocates %v times", len(s.Tokens), allocations)
		}
	}
}

// resident returns the memory that the process holds, less what Go's runtime
// could give back, and its open descriptors.
func resident(t *testing.T) (bytes int64, descriptors int) {
	debug.FreeOSMemory()
	rollup, err := os.ReadFile("/proc/self/smaps_rollup")
	must(t, err)
	_, rest, _ := strings.Cut(string(rollup), "\nRss:")
	_, err = fmt.Sscan(rest, &bytes)
	must(t, err)
	open, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return bytes << 10, len(open)
}

func TestAFullCacheHoldsWhatThePlanSaysAndCloseFreesIt(t *testing.T) {
	const slots, context, slack = 256, 32, 12 << 20
	wide := llama{layers: 4, hidden: 512, inner: 64, heads: 8, kvHeads: 8, vocab: 16000}
	program, p := wide.plan(t, 2, plan.Options{MaxModelLen: context, MaxSeqs: slots, KVCacheBytes: 64 << 20})
	before, descriptors := resident(t)
	b, err := cpu.Open(program, p, nil, nil, nil)
	must(t, err)
	// One token is enough to make its whole page resident.
	for half := range 2 {
		s := stepOf(slots, 0, 1, greedy)
		for i := range s.Tables {
			s.Tables[i].Pages[0] += int32(half * slots)
		}
		run(t, b, s)
	}
	full, _ := resident(t)
	if held, planned := full-before, p.TotalBytes()-p.ReserveBytes; held < planned-slack || held > planned+slack {
		t.Errorf("the back end holds %d MiB, and the plan says %d beside its reserve", held>>20, planned>>20)
	}
	must(t, b.Close())
	if after, open := resident(t); after > before+slack || open != descriptors {
		t.Errorf("%d MiB and %d descriptors are left after Close", (after-before)>>20, open-descriptors)
	}
}

func TestAStepOutOfBoundsIsRefused(t *testing.T) {
	program, p := tiny.plan(t, 1, plan.Options{MaxModelLen: 64})
	for name, spoil := range map[string]func(*step.Step){
		"token":   func(s *step.Step) { s.Tokens[1] = int32(tiny.vocab) },
		"pending": func(s *step.Step) { s.Tokens[0] = step.Pending },
		"page":    func(s *step.Step) { s.Tables[0].Pages[1] = int32(p.Pages) },
		"table":   func(s *step.Step) { s.Tables[0].First = 3 },
		"context": func(s *step.Step) { s.Spans[0].Pos = 45 },
		"length":  func(s *step.Step) { s.Spans[0].Len++ },
		"slot":    func(s *step.Step) { s.Spans[0].Slot = p.MaxSeqs },
		"row":     func(s *step.Step) { s.Queries[0].Row++ },
		"target":  func(s *step.Step) { s.Queries[0].Target = int32(tiny.vocab) },
		"top":     func(s *step.Step) { s.Queries[0].Top = step.MaxTop + 1 },
		"bias":    func(s *step.Step) { s.Admits[0].Sampling.Bias = []step.Bias{{Token: -1}} },
	} {
		s := stepOf(1, 0, 20, greedy)
		spoil(s)
		if err := open(t, program, p).Launch(s); err == nil {
			t.Errorf("a step with a bad %s was run", name)
		}
	}
}

// GB/s counts the weights once a step; compare it with kernels/simd/cmd/membw.
func BenchmarkStep(b *testing.B) {
	threads, err := plan.HostThreads()
	must(b, err)
	for _, m := range []struct {
		name, scheme string
		llama
	}{{"135M", "", smolLM2}, {"1B", "", llama1B}, {"1B-int4", "int4", llama1B}} {
		b.Run(m.name, func(b *testing.B) {
			program, p := m.plan(b, threads, plan.Options{MaxStepTokens: 512, Quantization: m.scheme})
			device := open(b, program, p)
			for _, work := range []struct {
				name              string
				sequences, pos, n int
			}{{"decode", 1, 128, 1}, {"decode at 2048", 1, 2048, 1}, {"8 streams", 8, 128, 1}, {"64 streams", 64, 128, 1}, {"prefill", 1, 0, 512}} {
				b.Run(work.name, func(b *testing.B) {
					s := stepOf(work.sequences, work.pos, work.n, greedy)
					run(b, device, s)
					for b.Loop() {
						run(b, device, s)
					}
					steps := float64(b.N) / b.Elapsed().Seconds()
					b.ReportMetric(steps*float64(len(s.Tokens)), "tokens/s")
					b.ReportMetric(steps*float64(p.WeightBytes)/1e9, "GB/s")
				})
			}
		})
	}
}
