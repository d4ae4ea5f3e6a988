// Package check measures, at load, the loss that -q and an 8-bit cache add to a
// checkpoint. It runs one text with and without them, on the loaded back end.
package check

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
)

const (
	// scoredRows bounds the logits that are fetched and compared. They are the text's last.
	scoredRows = 64
	// decodedRows of those take a step each, as decoding has kernels of its own.
	decodedRows = 4
)

// Device is the part of a back end that the check drives. It must also be a backend.Lossless.
// The daemon imports this package, which therefore imports no back end.
type Device interface {
	Launch(s *step.Step) error
	Collect(s *step.Step) error
	Logits(query int, dst []float32) error
}

// Result is what the check measured.
type Result struct {
	// KL is the mean divergence of the next token from the exact run's, in nats. Bound is the most that may load.
	KL    float64 `json:"kl"`
	Bound float64 `json:"bound"`
	// Agreement is the share of positions with the same best token.
	Agreement float64 `json:"agreement"`
	Tokens    int     `json:"tokens"`
	Seconds   float64 `json:"seconds"`
}

func (r Result) String() string {
	verdict := "within"
	if r.KL > r.Bound {
		verdict = "past"
	}
	return fmt.Sprintf("On a text of %d tokens, the KL divergence from the exact model is %.2g, %s the bound of %.2g; the best token is the same %.0f%% of the time.",
		r.Tokens, r.KL, verdict, r.Bound, 100*r.Agreement)
}

// Run checks a back end that has just been opened with a lossy plan, and leaves nothing
// of use in its cache. tokens is [Text] encoded, or nil where there is no tokenizer.
// A loss past the bound is a [*LossError], unless the plan allows it.
func Run(d Device, program *op.Program, p *plan.Plan, tokens []int32) (Result, error) {
	start, vocab := time.Now(), program.Logits().Width
	lossless, ok := d.(interface{ RunExact(*step.Step) error })
	if !ok {
		return Result{}, errors.New("this back end cannot measure the loss of -q or --kv-cache-dtype; load without them")
	}
	t := newText(tokens, vocab, p)
	exact, lossy := make([]float32, t.scored*vocab), make([]float32, t.scored*vocab)

	whole := t.step(0, len(t.tokens))
	if err := lossless.RunExact(whole); err != nil {
		return Result{}, fmt.Errorf("running the check's text exactly: %w", err)
	}
	if err := t.fetch(d, whole, exact); err != nil {
		return Result{}, err
	}
	for from, to := 0, max(1, len(t.tokens)-decodedRows); from < len(t.tokens); from, to = to, to+1 {
		s := t.step(from, to)
		err := d.Launch(s)
		if err == nil {
			err = d.Collect(s)
		}
		if err != nil {
			return Result{}, fmt.Errorf("running the check's text: %w", err)
		}
		if err := t.fetch(d, s, lossy); err != nil {
			return Result{}, err
		}
	}

	r := Result{Bound: Bound(p), Tokens: len(t.tokens)}
	r.KL, r.Agreement = Compare(exact, lossy, vocab)
	r.Seconds = time.Since(start).Seconds()
	if r.KL > r.Bound && !p.AllowQualityLoss {
		return r, &LossError{r, p.Scheme, p.CacheDType}
	}
	return r, nil
}

// text is as much of the check's tokens as a plan has room for, in slot 0.
type text struct {
	tokens        []int32
	scored, vocab int
	tables        plan.Tables
}

func newText(tokens []int32, vocab int, p *plan.Plan) text {
	// A tokenizer may know more tokens than a cut-down model does.
	tokens = slices.DeleteFunc(slices.Clone(tokens), func(id int32) bool { return id < 0 || int(id) >= vocab })
	if len(tokens) == 0 {
		rng := rand.New(rand.NewPCG(1, 1))
		for range plan.CheckTokens {
			tokens = append(tokens, rng.Int32N(int32(vocab)))
		}
	}
	length := min(len(tokens), plan.CheckTokens, p.MaxModelLen, p.MaxStepTokens)
	return text{tokens[:length], min(length, scoredRows, p.MaxQueries), vocab, p.Tables}
}

// step runs the positions from one up to another.
func (t text) step(from, to int) *step.Step {
	s := &step.Step{Tokens: t.tokens[from:to], Spans: []step.Span{{Pos: from, Len: to - from}}}
	if from == 0 {
		s.Admits = []step.Admit{{Sampling: &step.Sampling{TopP: 1, RepetitionPenalty: 1}, Prompt: t.tokens}}
		s.Tables = t.tables.Lowest(len(t.tokens))
	}
	for pos := max(from, len(t.tokens)-t.scored); pos < to; pos++ {
		s.Queries = append(s.Queries, step.Query{Row: pos - from})
	}
	s.Results = make([]step.Result, len(s.Queries))
	return s
}

// fetch copies the logits of the step just run to their rows of dst.
func (t text) fetch(d Device, s *step.Step, dst []float32) error {
	for i, q := range s.Queries {
		row := s.Spans[0].Pos + q.Row - (len(t.tokens) - t.scored)
		if err := d.Logits(i, dst[row*t.vocab:][:t.vocab]); err != nil {
			return fmt.Errorf("reading the check's logits: %w", err)
		}
	}
	return nil
}

// Compare returns the mean KL divergence of rows of logits from the exact ones, and
// the share of rows with the same best token. Both are finite whatever the logits are.
func Compare(exact, lossy []float32, vocab int) (kl, agreement float64) {
	rows := len(exact) / vocab
	kls, same := make([]float64, rows), make([]bool, rows)
	var wg sync.WaitGroup
	for first, stride := 0, runtime.GOMAXPROCS(0); first < min(stride, rows); first++ {
		wg.Go(func() {
			for i := first; i < rows; i += stride {
				kls[i], same[i] = compareRow(exact[i*vocab:][:vocab], lossy[i*vocab:][:vocab])
			}
		})
	}
	wg.Wait()
	for i := range kls {
		if kl += kls[i]; same[i] {
			agreement++
		}
	}
	return kl / float64(rows), agreement / float64(rows)
}

// notFinite is the divergence that a row with a NaN or an infinity counts as: enough to pass any bound alone.
const notFinite = 1000

func compareRow(exact, lossy []float32) (kl float64, sameBest bool) {
	bestExact, bestLossy := argmax(exact), argmax(lossy)
	var sumExact, sumLossy, gaps float64
	for i := range exact {
		a, b := float64(exact[i]-exact[bestExact]), float64(lossy[i]-lossy[bestLossy])
		weight := math.Exp(a)
		sumExact, sumLossy, gaps = sumExact+weight, sumLossy+math.Exp(b), gaps+weight*(a-b)
	}
	if kl = gaps/sumExact + math.Log(sumLossy/sumExact); !(math.Abs(kl) < notFinite) {
		return notFinite, false
	}
	return max(kl, 0), bestExact == bestLossy
}

func argmax(x []float32) (best int) {
	for i, v := range x {
		if v > x[best] {
			best = i
		}
	}
	return best
}
