package main

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/llmd/llmd/ctl/client"
)

// checks holds the largest error of any token's log-probability, in standard deviations of the logits.
type checks struct {
	// AgainstCPU is for the first layers of the shape, judged by the CPU's kernels.
	AgainstCPU float64 `json:"against_cpu,omitzero"`
	// AgainstPrefill is for the model that is timed, whose prefill judges its decode.
	AgainstPrefill float64 `json:"against_prefill,omitzero"`
}

// An answer is drawn from the likeliest tokens, some four deviations above the mean. A model that
// computes something else sees them as any others, and so is off by that much. Rounding grows with depth.
const (
	checkTemperature     = 0.25
	cpuBound, wholeBound = 0.5, 1.5
	// leastLift is how far above the mean a sampler must draw.
	leastLift = 1.0
	// answerTokens keeps the first stream of a batch running until the last has begun.
	answerTokens = 24
)

// exercise is the size of a check.
type exercise struct{ streams, prompt int }

// exercise has the job's batch or its length, whichever sets it apart.
func (j job) exercise() exercise {
	if j.streams > 1 {
		return exercise{min(j.streams, saturatedSeats), min(j.prompt, 48)}
	}
	return exercise{1, j.prompt}
}

// answer is a prompt, the tokens drawn after it and their log-probabilities.
type answer struct {
	prompt, tokens []int32
	logprobs       []float64
}

// answers runs an exercise, and returns its first stream and its last.
func (d *daemon) answers(ctx context.Context, model *client.ModelInfo, e exercise) ([]answer, error) {
	all := make([]answer, e.streams)
	group, ctx := errgroup.WithContext(ctx)
	for i := range all {
		a, random := &all[i], rand.New(rand.NewPCG(uint64(e.streams<<32+e.prompt), uint64(i)))
		for range e.prompt {
			a.prompt = append(a.prompt, random.Int32N(int32(model.VocabSize)))
		}
		group.Go(func() error {
			for chunk, err := range d.Generate(ctx, client.GenerateRequest{
				Model: model.Name, Input: client.Input{TokenIDs: a.prompt}, MaxTokens: new(answerTokens), IgnoreEOS: true, Logprobs: new(0),
				Sampling: client.Sampling{Temperature: new(checkTemperature), TopP: new(0.95), Seed: new(int64(i))},
			}) {
				if err != nil {
					return err
				}
				for _, l := range chunk.Logprobs {
					a.tokens, a.logprobs = append(a.tokens, l.ID), append(a.logprobs, float64(l.Logprob))
				}
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return slices.Delete(all, 1, max(1, len(all)-1)), nil
}

// judge has a model score answers as prompts, and returns their largest error.
func (d *daemon) judge(ctx context.Context, model *client.ModelInfo, answers []answer, bound float64) (worst float64, err error) {
	for _, a := range answers {
		var scores []float64
		for chunk, err := range d.Generate(ctx, client.GenerateRequest{
			Model: model.Name, Input: client.Input{TokenIDs: slices.Concat(a.prompt, a.tokens)}, MaxTokens: new(1), PromptLogprobs: new(0),
		}) {
			if err != nil {
				return 0, err
			}
			for _, l := range chunk.PromptLogprobs {
				scores = append(scores, float64(l.Logprob))
			}
		}
		miss, err := a.compare(scores, bound)
		if err != nil {
			return 0, fmt.Errorf("the output is wrong after a prompt of %d tokens: %w", len(a.prompt), err)
		}
		worst = max(worst, miss)
	}
	return worst, nil
}

// compare takes the judge's log-probability of every token after the first. Those of the random prompt give the scale.
func (a answer) compare(scores []float64, bound float64) (worst float64, err error) {
	if len(a.tokens) != answerTokens || len(scores) != len(a.prompt)-1+answerTokens {
		return 0, fmt.Errorf("there are %d tokens and %d scores", len(a.tokens), len(scores))
	}
	prompt, drawn := scores[:len(a.prompt)-1], scores[len(a.prompt)-1:]
	mean, deviation := moments(prompt)
	for i, score := range drawn {
		worst = max(worst, math.Abs(a.logprobs[i]-score)/deviation)
	}
	if !(worst <= bound) {
		return 0, fmt.Errorf("a log-probability is off by %.2f deviations, and %g is allowed", worst, bound)
	} else if drawnMean, _ := moments(drawn); drawnMean < mean+leastLift*deviation {
		return 0, fmt.Errorf("the tokens drawn are only %.2f deviations likelier than random ones", (drawnMean-mean)/deviation)
	}
	return worst, nil
}

func moments(values []float64) (mean, deviation float64) {
	for _, v := range values {
		mean += v / float64(len(values))
	}
	for _, v := range values {
		deviation += (v - mean) * (v - mean) / float64(len(values))
	}
	return mean, math.Sqrt(deviation)
}

// checkAgainstCPU runs the subject's first layers on the card, which take the same kernels as all the others.
func (b *bench) checkAgainstCPU(ctx context.Context, t *task) error {
	s := t.subject
	s.onDisk = false
	c, err := b.config(s)
	if err != nil {
		return err
	}
	c.cut()
	// A tied head can make a random model repeat its last token with certainty, whatever the layers compute.
	c.text()["tie_word_embeddings"] = false
	path, err := b.writeModel(ctx, s, c)
	if err != nil {
		return err
	}
	d, err := b.startDaemon(ctx, s)
	if err != nil {
		return err
	}
	defer d.stop()
	options := b.loadOptions(s, t.jobs())
	options.MaxModelLen, options.GPUMemoryUtilization = 1024, 0
	model, err := d.Load(ctx, client.LoadRequest{Model: path, Name: "card", Options: options})
	if err != nil {
		return err
	}
	var answers []answer
	var done []exercise
	for _, j := range t.jobs() {
		// The CPU would take too long over a whole prompt.
		if e := (exercise{j.exercise().streams, min(j.exercise().prompt, 320)}); !slices.Contains(done, e) {
			more, err := d.answers(ctx, model, e)
			if err != nil {
				return err
			}
			answers, done = append(answers, more...), append(done, e)
		}
	}
	b.cores.Lock()
	defer b.cores.Unlock()
	options.Device, options.GPUs, options.CPUMoE, options.MaxNumSeqs, options.KVCacheMemory = "cpu", nil, 0, 1, 256<<20
	if model, err = d.Load(ctx, client.LoadRequest{Model: path, Name: "judge", Options: options}); err != nil {
		return fmt.Errorf("its judge on the CPU: %w", err)
	}
	t.againstCPU, err = d.judge(ctx, model, answers, cpuBound)
	return err
}
