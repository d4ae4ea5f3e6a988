// Package pipeline is the one path that every front's requests take: template,
// tokens, worker, text.
package pipeline

import (
	"context"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	"github.com/llmd/llmd/daemon/chat"
	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/lifecycle"
	"github.com/llmd/llmd/daemon/reply"
	"github.com/llmd/llmd/daemon/textstream"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/schema/wire"
)

// The limits of one request.
const (
	MaxInputTokens = 1 << 22
	MaxMessages    = 1 << 16
	MaxStops       = textstream.MaxStops
	MaxStopTokens  = 1024
	MaxChoices     = 128
	MaxTools       = 1024
	MaxBiases      = step.MaxBiases
)

// Pipeline serves the models of a Manager.
type Pipeline struct {
	// Observe, if it is set before the first request, is told of each one that has run.
	Observe func(Summary)

	models *lifecycle.Manager
	// bulky lets one very long text be encoded at a time, which bounds the memory.
	bulky   chan struct{}
	tidy    *time.Timer
	streams atomic.Int64
}

// New returns a pipeline with no requests.
func New(models *lifecycle.Manager) *Pipeline {
	tidy := time.AfterFunc(time.Hour, func() {
		runtime.GC() // pooled buffers outlive one collection
		debug.FreeOSMemory()
	})
	tidy.Stop()
	return &Pipeline{models: models, bulky: make(chan struct{}, 1), tidy: tidy}
}

// Handled takes the size of a request that has ended. Soon after a large one, its memory goes back to the system.
func (p *Pipeline) Handled(bytes int) {
	if bytes >= bulkyBytes {
		p.tidy.Reset(tidyDelay)
	}
}

// Request asks for answers to one prompt. A nil option takes its default.
type Request struct {
	// Model may be empty while just one is loaded.
	Model string
	// User names who is asking. Users share the engine fairly, and no cached prefix.
	User string
	// Background requests take only the room that others leave.
	Background bool
	Input      Input
	Sampling   Sampling
	Constraint Constraint
	// N is the number of answers, or choices.
	N *int64
	// MaxTokens is a ceiling: the answer also ends where the context does.
	MaxTokens  *int64
	Stop       []string
	StopTokens []int32
	IgnoreEOS  bool
	// IncludeStop shows the stop string that ends the text, and KeepSpecial the special tokens in it.
	IncludeStop, KeepSpecial bool
	// Logprobs and PromptLogprobs ask for scores, with that many alternatives.
	Logprobs, PromptLogprobs *int64
}

// Generate checks a request and starts it, so a bad one fails before any
// output. The caller must close the Stream.
func (p *Pipeline) Generate(ctx context.Context, request Request) (*Stream, error) {
	arrived := time.Now()
	model, err := p.models.Acquire(ctx, request.Model)
	if err != nil {
		return nil, err
	}
	defer model.Release() // from then on its sequence keeps it
	work, err := request.resolve(model)
	if err != nil {
		return nil, err
	}
	var prompt chat.Prompt
	if work.Prompt, prompt, err = p.encode(ctx, model, model.Tokenizer.For(request.User), request.Input); err != nil {
		return nil, err
	}
	room := model.Plan.MaxModelLen - len(work.Prompt)
	if len(work.Prompt) == 0 {
		return nil, fault.InvalidArgument.In("input", "the prompt is empty; give at least one token")
	} else if room < 1 {
		return nil, fault.ContextOverflow.In("input", "%w", &Overflow{len(work.Prompt), model.Plan.MaxModelLen, model.MaxContext})
	}
	work.MaxTokens = min(work.MaxTokens, room)
	var layout *reply.Options
	if input, ok := request.Input.(Chat); ok {
		if layout, request.Constraint, err = input.expect(prompt, request.Constraint); err != nil {
			return nil, err
		}
	}
	if err := request.guide(model, &work); err != nil {
		return nil, err
	}
	return p.start(model, &request, work, layout, arrived)
}

// Overflow is the cause of a [fault.ContextOverflow], in tokens.
type Overflow struct {
	Prompt, Context int
	// Longest is the context that the model's config allows.
	Longest int
}

func (e *Overflow) Error() string {
	remedy := "shorten the prompt"
	if e.Prompt < e.Longest {
		remedy += ", or load the model with a larger --max-model-len"
	}
	return fmt.Sprintf("the prompt has %d tokens, and the model's context holds %d for the prompt and the answer together; %s", e.Prompt, e.Context, remedy)
}

// resolve checks all but the prompt, and fills in the model's defaults.
func (r *Request) resolve(model *lifecycle.Model) (wire.Request, error) {
	var c checker
	work := wire.Request{
		Sampling:       r.Sampling.resolve(&c, model),
		MaxTokens:      model.Plan.MaxModelLen,
		StopTokens:     r.StopTokens,
		Logprobs:       r.Logprobs != nil,
		Top:            min(c.alternatives("logprobs", r.Logprobs), model.Vocab),
		PromptLogprobs: r.PromptLogprobs != nil,
		PromptTop:      min(c.alternatives("promptLogprobs", r.PromptLogprobs), model.Vocab),
		Salt:           r.User,
		Background:     r.Background,
	}
	if r.MaxTokens != nil {
		c.require(*r.MaxTokens >= 1, "maxTokens", *r.MaxTokens, "at least 1")
		work.MaxTokens = int(*r.MaxTokens)
	} else if model.Defaults.MaxTokens > 0 {
		work.MaxTokens = model.Defaults.MaxTokens
	}
	if r.N != nil {
		c.require(*r.N >= 1 && *r.N <= MaxChoices, "n", *r.N, fmt.Sprintf("from 1 to %d", MaxChoices))
	}
	c.count("stopTokenIds", len(r.StopTokens), MaxStopTokens)
	c.tokens("stopTokenIds", model.Vocab, r.StopTokens...)
	if !r.IgnoreEOS {
		work.StopTokens = slices.Concat(r.StopTokens, model.EOS)
	}
	return work, c.err
}
