// Package wire is the private protocol between the daemon and a worker.
//
// The daemon sends one [Load], a [Probe] if that calls for one, then any number of
// [Batch] messages. The worker sends [Progress] until it is [Ready], then a [Report]
// for every step, and one a second during a long step. At any point its last
// message may be [Failed]. It exits when the socket closes.
package wire

import (
	"os"
	"time"

	"github.com/llmd/llmd/schema/wire/internal/frame"
)

// Message is a *Load, *Probe, *Batch, *Progress, *Ready, *Failed or *Report.
type Message interface {
	encode(*codec, frame.Frame)
}

// Load names the model that a worker is to serve.
type Load struct {
	// Path is the model's folder.
	Path string
	// Dummy asks for random weights in the shape of the model's config.
	Dummy bool
	// Plan is a plan.Plan as JSON.
	Plan []byte
	// Replacement says that an earlier worker passed the load's checks.
	Replacement bool
	// Image, if set, holds the weights as an earlier worker's Ready gave them.
	Image []*os.File
	// Rank is the worker's place in the plan. Ranks other than 0 get no later message,
	// and send no Report.
	Rank int
	// Links holds sockets: one for the back end to each other rank, in order, and then
	// those for steps, which join rank 0 and each other rank.
	Links []*os.File
}

// Probe holds the text of the quality check. It follows the first Load of a lossy
// plan, so that the tokenizer and the weights can be read side by side.
type Probe struct {
	// Tokens is empty for a model with no tokenizer.
	Tokens []int32
}

// Batch holds commands, which take effect in order.
type Batch struct {
	Commands []Command
}

// Verb says what a command does.
type Verb uint8

// The verbs. All but Add ignore an id that is unknown or has finished.
const (
	Add Verb = iota
	// Cancel drops a request. It gets no Finish, and outputs on their way still arrive.
	Cancel
	// Pause stops work on a request until Resume. Steps in flight still yield their tokens.
	Pause
	Resume
)

// Command acts on one request.
type Command struct {
	Verb Verb
	// ID is chosen by the daemon, and never used for a second request.
	ID uint64
	// Request is set for Add alone.
	Request *Request
}

// Request holds all that a worker needs to start a sequence, or to resume it.
type Request struct {
	Prompt []int32
	// Output holds the tokens that an earlier worker generated.
	Output   []int32
	Sampling Sampling
	// MaxTokens is at least 1, and counts Output too. The context bounds the output as well.
	MaxTokens  int
	StopTokens []int32
	// Logprobs asks for each new token's log-probability, with Top alternatives.
	Logprobs bool
	Top      int
	// PromptLogprobs asks the same for every prompt token after the first, with
	// PromptTop alternatives. PromptScored counts those that an earlier worker reported.
	PromptLogprobs bool
	PromptTop      int
	PromptScored   int
	// Requests share cached pages only where both of these are equal. Salt names
	// the client's user, and SpareHash any other input, such as an adapter.
	Salt, SpareHash string
	// Background requests yield to all others.
	Background bool
	Guidance   Guidance
	// Vocabulary comes with a worker's first request whose Guidance reads text.
	Vocabulary *Vocabulary
}

// Sampling mirrors step.Sampling, with every default filled in.
type Sampling struct {
	Temperature       float32
	TopK              int     // 0 keeps all
	TopP              float32 // 1 keeps all
	MinP              float32
	RepetitionPenalty float32 // 1 changes nothing
	FrequencyPenalty  float32
	PresencePenalty   float32
	Bias              []Bias // no token twice
	Seed              uint64
	Choice            uint32
	Shaping
}

// Bias shifts one token's logit.
type Bias struct {
	Token int32
	Value float32
}

// Progress says how far a stage of the load has come.
type Progress struct {
	// Stage is a backend.Stage.
	Stage       string
	Done, Total int64
}

// Ready ends a load that succeeded.
type Ready struct {
	// Kernels and Notes are those of backend.Info.
	Kernels string
	Notes   []string
	// Quality is a check.Result as JSON, if the check ran.
	Quality []byte
	// Image keeps the weights in memory, unless the Load brought them.
	Image []*os.File
}

// Failed holds a worker's last words, during the load or after it.
type Failed struct {
	Cause string
	// TooLossy says that the quality check refused the load.
	TooLossy bool
	// Bereft says that another rank had gone first, so the cause is to be found there.
	Bereft bool
}

// Report holds what one step yielded, or several steps if the daemon reads slowly.
// One also follows Ready, and any command that changes the counters.
type Report struct {
	// Outputs are in order, and may name a request more than once.
	Outputs  []Output
	Counters Counters
}

// Output is news of one request.
type Output struct {
	ID     uint64
	Tokens []int32
	// Logprobs has an entry for each of Tokens, where the request asked for them.
	Logprobs []Logprob
	// PromptLogprobs continues from the last one reported. All precede the first token.
	PromptLogprobs []Logprob
	// CachedTokens counts the prompt tokens found in the cache when the request started.
	CachedTokens int
	Finish       Finish
	// Error gives the cause of FinishInvalid and FinishError.
	Error string
}

// Finish says why a request ended. No output follows it.
type Finish uint8

// The ways to end.
const (
	Unfinished     Finish = iota
	FinishStop            // the request's last token, sent like any other, is one of StopTokens
	FinishLength          // it reached MaxTokens or the end of the context
	FinishComplete        // its grammar allows no more; the last token is part of the text
	FinishInvalid         // the worker refused the request, or found no token that it allows
	FinishError           // the model failed on this request alone
)

// Scored is a token with its log-probability.
type Scored struct {
	Token   int32
	Logprob float32
}

// Logprob scores a token, and the best alternatives to it, best first.
type Logprob struct {
	Scored
	Top []Scored
}

// Counters describe a worker after a step.
type Counters struct {
	// Running requests hold pages; Waiting ones are queued or preempted.
	Running, Waiting int64
	// PagesUsed leaves out pages that only the prefix cache keeps.
	PagesUsed, PagesTotal int64
	// The rest are totals since the worker started. CachedTokens is the part of
	// PromptTokens that the prefix cache served.
	Steps, Preemptions                       int64
	PromptTokens, CachedTokens, OutputTokens int64
	// Busy is the device's time in steps, and Stalled its time between steps while it had requests to run.
	Busy, Stalled time.Duration
}
