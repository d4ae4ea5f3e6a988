package pipeline

import (
	"crypto/rand"
	"slices"
	"strings"

	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/reply"
	"github.com/llmd/llmd/daemon/textstream"
	"github.com/llmd/llmd/schema/wire"
)

// floorLogprob stands for a probability of zero, since JSON has no infinity.
const floorLogprob = -9999

// A decoder turns one choice's tokens into deltas. It takes a token at a time,
// so their sum does not depend on how the tokens were grouped.
type decoder struct {
	index       int
	vocab       textstream.Vocabulary // nil, like text, if the model has no tokenizer
	text        *textstream.Stream
	parser      *reply.Parser // nil if all is text
	includeStop bool

	events                 []reply.Event
	calls, reasoningTokens int
}

// showing is a vocabulary in which some special tokens are text.
type showing struct {
	textstream.Vocabulary
	markers []string
}

func (s showing) IsSpecial(id int32) bool {
	return s.Vocabulary.IsSpecial(id) && !slices.Contains(s.markers, string(s.Bytes(id)))
}

func newDecoder(vocab textstream.Vocabulary, r *Request, prompt []int32, layout *reply.Options) (*decoder, error) {
	d := &decoder{vocab: vocab, includeStop: r.IncludeStop}
	if vocab == nil {
		return d, nil
	}
	options := textstream.Options{Prompt: prompt, Stop: r.Stop, KeepSpecial: r.KeepSpecial}
	if input, ok := r.Input.(Chat); ok && !input.ContinueFinal {
		options.Prompt = nil // an answer is a new text
	}
	if layout != nil {
		vocab = showing{vocab, layout.Markers()}
	}
	var err error
	if d.text, err = textstream.New(vocab, options); err != nil {
		return d, fault.InvalidArgument.In("stop", "%w", err)
	}
	if layout != nil {
		d.parser = reply.NewParser(*layout)
	}
	return d, nil
}

// decode appends one delta or more, of which the last has the tokens and the finish.
// It drops tokens that came after the answer's end.
func (d *decoder) decode(deltas []Delta, out wire.Output) []Delta {
	tokens, finish := out.Tokens, Unfinished
	shown := tokens
	switch out.Finish {
	case wire.FinishStop:
		finish, shown = FinishStop, shown[:max(0, len(shown)-1)]
	case wire.FinishComplete:
		finish = FinishStop
	case wire.FinishLength:
		finish = FinishLength
	}
	stop := ""
	if d.text != nil {
		stopped := false
		for i := 0; i < len(shown) && !stopped; i++ {
			if stopped = d.read(d.text.Push(shown[i])); stopped {
				tokens = tokens[:i+1]
			}
			if d.parser != nil && d.parser.InReasoning() {
				d.reasoningTokens++
			}
		}
		if stopped || finish != Unfinished && d.read(d.text.Flush()) {
			finish, stop = FinishStop, d.text.Stop()
		}
	}
	if finish != Unfinished {
		d.close()
	}

	first := len(deltas)
	deltas = d.gather(deltas)
	deltas[first].PromptLogprobs = d.describe(out.PromptLogprobs)
	if finish == FinishStop && d.calls > 0 && stop == "" {
		finish = FinishToolCalls
	}
	last := &deltas[len(deltas)-1]
	last.Tokens, last.Finish, last.Stop = tokens, finish, stop
	last.Logprobs = d.describe(out.Logprobs[:min(len(out.Logprobs), len(tokens))])
	return deltas
}

// read takes what the text stream gave, and reports whether the answer ends there.
func (d *decoder) read(text string, stopped bool) bool {
	if stopped && d.includeStop {
		text += d.text.Stop()
	}
	if d.parser == nil {
		d.events = append(d.events, reply.Event{Kind: reply.Text, Text: text})
		return stopped
	}
	d.events = append(d.events, d.parser.Push(text)...)
	return stopped || d.parser.Done()
}

func (d *decoder) close() {
	if d.parser != nil {
		d.events = append(d.events, d.parser.End()...)
	}
}

// gather puts the events in as few deltas as keep their order.
func (d *decoder) gather(deltas []Delta) []Delta {
	delta := Delta{Choice: d.index}
	for rest := d.events; len(rest) > 0; {
		kind, n := rest[0].Kind, 0
		var run strings.Builder
		for ; n < len(rest) && rest[n].Kind == kind && (n == 0 || kind != reply.Call); n++ {
			run.WriteString(rest[n].Text)
		}
		switch rest = rest[n:]; kind {
		case reply.Reasoning:
			if delta.Text != "" || len(delta.Calls) > 0 {
				deltas, delta = append(deltas, delta), Delta{Choice: d.index}
			}
			delta.Reasoning = run.String()
		case reply.Text:
			if len(delta.Calls) > 0 {
				deltas, delta = append(deltas, delta), Delta{Choice: d.index}
			}
			delta.Text = run.String()
		case reply.Call:
			delta.Calls = append(delta.Calls, CallDelta{Index: d.calls, ID: "call_" + strings.ToLower(rand.Text()), Name: run.String()})
			d.calls++
		case reply.Arguments:
			if len(delta.Calls) == 0 {
				delta.Calls = []CallDelta{{Index: d.calls - 1}}
			}
			delta.Calls[len(delta.Calls)-1].Arguments = run.String()
		}
	}
	d.events = d.events[:0]
	return append(deltas, delta)
}

func (d *decoder) describe(from []wire.Logprob) []Logprobs {
	to := make([]Logprobs, len(from))
	for i, l := range from {
		to[i] = Logprobs{Scored: d.scored(l.Scored), Top: make([]Scored, len(l.Top))}
		for j, top := range l.Top {
			to[i].Top[j] = d.scored(top)
		}
	}
	return to
}

func (d *decoder) scored(from wire.Scored) Scored {
	to := Scored{Token: from.Token, Logprob: floorLogprob}
	if from.Logprob > floorLogprob { // which NaN is not
		to.Logprob = min(from.Logprob, 0)
	}
	if d.vocab != nil {
		to.Bytes = d.vocab.Bytes(from.Token)
	}
	return to
}
