// Quality prints the table in docs/quantisation.md: what each -q and cache type
// costs a model on a text, and what the check at load makes of it.
package main

import (
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/llmd/llmd/daemon/tokenizer"
	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/backend/cpu"
	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/check"
	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/quant"
)

// A text is cut into passages that are scored apart, a step at a time.
const passageTokens, stepTokens = 512, 64

// setting is a row of the table.
type setting struct {
	name    string
	options plan.Options
	// rounded runs on the reference back end, which rounds activations as a GPU does.
	rounded, unrotated bool
}

func settings() []setting {
	var all []setting
	for _, s := range quant.Schemes() {
		row := setting{name: fmt.Sprintf("`-q %s`", s), options: plan.Options{Quantization: string(s)}}
		all = append(all, row)
		if s.Layout(passageTokens).Inputs.Round != "" {
			all = append(all, setting{row.name + ", activations rounded", row.options, true, false})
		}
		if s == quant.SchemeW8A8 {
			all = append(all, setting{"the same without the rotation", row.options, true, true})
		}
	}
	for _, cache := range []string{"int8", "fp8", "fp8_e5m2"} {
		all = append(all, setting{name: fmt.Sprintf("`--kv-cache-dtype %s`", cache), options: plan.Options{KVCacheDType: cache}})
	}
	return append(all, setting{name: "`-q int4 --kv-cache-dtype fp8`", options: plan.Options{Quantization: "int4", KVCacheDType: "fp8"}})
}

func must[T any](value T, err error) T {
	try(err)
	return value
}

func try(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	log.SetFlags(0)
	passages := flag.Int("passages", 2, fmt.Sprintf("the number of passages of %d tokens, spread evenly over the text", passageTokens))
	only := flag.String("only", "", "a regular expression that picks rows by name")
	if flag.Parse(); flag.NArg() != 2 || *passages < 1 {
		log.Fatal("usage: quality [-passages N] [-only ROWS] MODEL_FOLDER TEXT_FILE")
	}
	m := must(model.Open(flag.Arg(0), model.Options{}))
	words := must(tokenizer.Load(m.Dir, tokenizer.ModeAuto))
	// Line breaks that only wrap a paragraph would be the least predictable tokens.
	text := strings.Join(strings.Fields(string(must(os.ReadFile(flag.Arg(1))))), " ")
	tokens := must(words.Encode(text, false))
	if len(tokens) < *passages*(passageTokens+1) {
		log.Fatalf("%s has %d tokens, too few for %d passages", flag.Arg(1), len(tokens), *passages)
	}
	t := table{model: m, checkText: must(words.Encode(check.Text, true))}
	for i := range *passages {
		share := len(tokens) / *passages
		t.passages = append(t.passages, tokens[i*share+(share-passageTokens-1)/2:][:passageTokens+1])
	}

	fmt.Println("| Setting | Weights, MB | KL divergence | Same best token | Perplexity | Check at load | Its bound |\n|---|--:|--:|--:|--:|--:|--:|")
	t.print(setting{name: "as stored"})
	wanted := must(regexp.Compile(*only))
	for _, s := range settings() {
		if wanted.MatchString(s.name) {
			t.print(s)
		}
	}
}

type table struct {
	model     *model.Model
	passages  [][]int32
	checkText []int32
	// exact holds the logits of the first row.
	exact []float32
}

func (t *table) print(s setting) {
	s.options.MaxModelLen, s.options.AllowQualityLoss = passageTokens, true
	device := plan.Device{Kind: plan.CPU, TotalBytes: 1 << 40, FreeBytes: 1 << 40, Threads: must(plan.HostThreads())}
	p := must(plan.New(t.model, device, s.options))
	program, open := p.Program(t.model), backend.Open(cpu.Open)
	if s.rounded {
		open = ref.Open
	}
	if s.unrotated {
		unrotate(program)
	}
	b := must(open(program, p, nil, nil, nil))
	defer func() { try(b.Close()) }()

	atLoad := " | "
	if p.Lossy() {
		result := must(check.Run(b, program, p, t.checkText))
		atLoad = fmt.Sprintf("%s | %.2g", twoFigures(result.KL), result.Bound)
	}
	logits, perplexity := t.score(b, p)
	if t.exact == nil {
		t.exact = logits
	}
	kl, agreement := check.Compare(t.exact, logits, t.model.Vocab)
	fmt.Printf("| %s | %.0f | %s | %.1f%% | %.2f | %s |\n", s.name, float64(p.WeightBytes)/1e6, twoFigures(kl), 100*agreement, perplexity, atLoad)
}

func twoFigures(x float64) string {
	if x == 0 {
		return "0"
	}
	return fmt.Sprintf("%.*f", max(0, 1-int(math.Floor(math.Log10(x)))), x)
}

func unrotate(program *op.Program) {
	for _, o := range program.Ops {
		if linear, ok := o.(op.Linear); ok {
			for i, part := range linear.Weight.Exact {
				layout := linear.Weight.Parts[i].Layout()
				layout.Inputs.Rotate = 0
				linear.Weight.Parts[i] = quant.Quantise(part, layout)
			}
		}
	}
}

// score returns the logits at every position of the passages, and their perplexity.
func (t *table) score(b backend.Backend, p *plan.Plan) (logits []float32, perplexity float64) {
	vocab, positions := t.model.Vocab, len(t.passages)*passageTokens
	logits = make([]float32, positions*vocab)
	rows, surprise := slices.Collect(slices.Chunk(logits, vocab)), 0.0
	for _, passage := range t.passages {
		for pos := 0; pos < passageTokens; pos += stepTokens {
			s := scoringStep(passage, pos, p.Tables)
			try(b.Launch(s))
			try(b.Collect(s))
			for i, result := range s.Results {
				try(b.Logits(i, rows[0]))
				rows, surprise = rows[1:], surprise-float64(result.Logprob)
			}
		}
	}
	return logits, math.Exp(surprise / float64(positions))
}

func scoringStep(passage []int32, pos int, tables plan.Tables) *step.Step {
	s := &step.Step{Tokens: passage[pos:][:stepTokens], Spans: []step.Span{{Pos: pos, Len: stepTokens}}, Results: make([]step.Result, stepTokens)}
	if pos == 0 {
		s.Admits = []step.Admit{{Sampling: &step.Sampling{TopP: 1, RepetitionPenalty: 1}}}
		s.Tables = tables.Lowest(passageTokens)
	}
	for row := range stepTokens {
		s.Queries = append(s.Queries, step.Query{Row: row, Target: passage[pos+row+1], Logprobs: true})
	}
	return s
}
