package chat

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/llmd/llmd/daemon/reply"
	"github.com/llmd/llmd/daemon/tokenizer"
)

// A Prompt is a rendered conversation, and what it tells of the answer to come.
type Prompt struct {
	// Text already has its special tokens, so encode it without adding any.
	Text string
	// Pieces, if set, are Text as one of Mistral's own tokenizers must encode it.
	Pieces []tokenizer.Piece
	// Syntax is set for a request with tools.
	Syntax reply.Syntax
	// Tags enclose thinking, if the model has any.
	Tags reply.Tags
	// MayThink says that the answer may begin with thinking, and Thinking that Text has begun it.
	MayThink, Thinking bool
}

// A Format writes a model's conversations: it is a [Template] or a [Mistral].
type Format interface {
	Prompt(context.Context, Request) (Prompt, error)
	Close()
}

// endMark shows where the last message ends in the rendered text.
const endMark = "\ufdd0llmd-end\ufdd0"

// gpt-oss knows three efforts.
var harmonyEfforts = map[string]string{"minimal": "low", "xhigh": "high", "max": "high"}

func tagsOf(source string) reply.Tags {
	switch {
	case strings.Contains(source, reply.MistralTags.Open):
		return reply.MistralTags
	case strings.Contains(source, reply.GemmaTags.Close): // a template that only strips thinking never names its channel
		return reply.GemmaTags
	case strings.Contains(source, reply.HarmonyTags.Open+reply.HarmonyTags.Channel):
		return reply.HarmonyTags
	}
	return reply.ThinkTags
}

// Render returns the text of a request's Prompt.
func (t *Template) Render(ctx context.Context, r Request) (string, error) {
	prompt, err := t.Prompt(ctx, r)
	return prompt.Text, err
}

// Prompt renders a request.
func (t *Template) Prompt(ctx context.Context, r Request) (Prompt, error) {
	if err := r.check(); err != nil {
		return Prompt{}, err
	}
	if r.ContinueFinal {
		r.Messages, r.AddGenerationPrompt = slices.Clone(r.Messages), false
		last := &r.Messages[len(r.Messages)-1]
		last.Parts = []string{strings.Join(last.Parts, "\n") + endMark}
	}
	source := t.sources.choose(len(r.Tools) > 0)
	tags := tagsOf(source)
	if tags == reply.HarmonyTags {
		r.Effort = cmp.Or(harmonyEfforts[r.Effort], r.Effort)
	}
	out, err := t.children.run(ctx, &job{t.sources, t.specialTokens, r, t.now()})
	switch {
	case err != nil:
		return Prompt{}, err
	case out.Status == raised:
		return Prompt{}, &RaisedError{out.Text}
	case out.Status == badRequest:
		return Prompt{}, fmt.Errorf("%w: %s", ErrBadRequest, out.Text)
	case out.Status == failed || out.Status == malformed:
		return Prompt{}, templateError(out.Text)
	}
	p := Prompt{Text: out.Text, Syntax: out.Syntax, Tags: tags}
	if tags == reply.GemmaTags {
		p.Text = callAsText.Replace(p.Text)
	}
	if r.ContinueFinal {
		end := strings.LastIndex(p.Text, endMark)
		if end < 0 {
			return Prompt{}, fmt.Errorf("%w: the model's template leaves out the last message's text, so it cannot be continued", ErrBadRequest)
		}
		p.Text = p.Text[:end]
	}
	if tags == reply.HarmonyTags {
		if out.Unthinking && r.AddGenerationPrompt {
			p.Text += reply.HarmonyNoThoughts
		}
		p.MayThink = !r.ContinueFinal
		return p, nil
	}
	opening := tags.Open + tags.Channel
	if out.Unthinking && strings.HasSuffix(strings.TrimSpace(p.Text), opening) {
		p.Text += "\n" + p.Tags.Close + "\n\n" // the template has no switch of its own
	}
	tail := strings.TrimSpace(p.Text)
	p.Thinking = strings.HasSuffix(tail, opening)
	p.MayThink = p.Thinking || !r.ContinueFinal && strings.Contains(source, p.Tags.Close) && !strings.HasSuffix(tail, p.Tags.Close)
	return p, nil
}
