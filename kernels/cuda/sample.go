package cuda

import "github.com/llmd/llmd/kernels/choose"

// The sampler's limits, as sample.cu is built.
const (
	MaxTop    = 20
	MaxBiases = 1024
)

// A token's count is 16 bits: how often the output has it, and whether the prompt does.
const (
	MaxCount = 0x7fff
	InPrompt = 0x8000
)

// Query tells the sampler what to do with one row of logits.
type Query struct {
	Slot int32
	// Target is the token to score, or negative to draw one.
	Target int32
	// Top is the number of alternatives, or negative for no logprobs at all.
	Top int32
	// Biases counts the slot's biases. Penalised is 1 where its counts are in use.
	Biases, Penalised, TopK                                  int32
	Temperature, TopP, MinP, Repetition, Frequency, Presence float32
	// Uniform is the random number, as a fraction of 2^53.
	Uniform uint64
}

// Scored is a token with a logprob, or with a bias.
type Scored struct {
	Token int32
	Value float32
}

// Result answers a Query.
type Result struct {
	Chosen    Scored
	Top       [MaxTop]Scored
	NonFinite int32
}

// Sample answers Queries from fp32 Logits, whose rows are Stride apart. It notes
// each draw in LastTokens, [slot], and Counts, [slot][Stride]. Biases is [slot][MaxBiases].
type Sample struct {
	Results, Logits, Queries   Ptr
	LastTokens, Counts, Biases Ptr
	Vocab, Stride              int32
}

// Sample launches s. Surveys has [choose.SurveyBytes] of room for each query.
func (q *Queue) Sample(queries int, s Sample, surveys Ptr) {
	slices := choose.SampleSlices(q.card, queries, int(s.Vocab))
	if slices == 0 {
		launch(q, kernelName{module: "sample", name: "sample"}, queries, 1, s)
		return
	}
	args := struct {
		Sample
		Surveys      Ptr
		Slices, Part int32
	}{s, surveys, int32(slices), int32(choose.CeilDiv(int(s.Vocab), slices*32*32) * 32)}
	for _, name := range [...]string{"survey_best", "survey_counts", "survey_draw"} {
		launch(q, kernelName{module: "survey", name: name}, slices, queries, args)
	}
}

// Steer is a draw that [Queue.Sample] passed over as padding, and what the host has added to it.
type Steer struct {
	Query Query
	// Allowed has a bit for each token, or is 0 for all. Bias has Biases entries.
	Allowed, Bias Ptr
	// Index is that of the draw's row of logits, and of its result.
	Biases, Index int32
	// These are step.Shaping's, with XTC decided.
	DynatempMin, DynatempMax, DynatempExponent, TopNSigma, TopA, TypicalP, XTCThreshold, _ float32
}

// Steer makes the draws of count [Steer]s, in the buffers of s. It overwrites the logits that they mask.
func (q *Queue) Steer(count int, steers Ptr, s Sample) {
	launch(q, kernelName{module: "sample", name: "steer"}, count, 1, struct {
		Sample
		Steers Ptr
	}{s, steers})
}
