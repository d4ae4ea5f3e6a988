package chat

import (
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/ardanlabs/jinja"
)

// A renderer runs in the child, and keeps the templates that it has compiled.
type renderer map[string]*program

type program struct {
	*jinja.Template
	needsParts bool // it shows a message's content only if that is a list of parts
	traits     func() traits
}

func (r renderer) render(j *job) (out outcome) {
	defer func() {
		if cause := recover(); cause != nil {
			out = outcome{Status: failed, Text: fmt.Sprintf("%.300q", fmt.Sprint(cause))}
		}
	}()
	wide := standIns{}
	wide.narrow(&j.Request)
	vars, err := variables(j)
	if err != nil {
		return outcome{Status: badRequest, Text: err.Error()}
	}
	source := j.Sources.choose(!vars["tools"].IsNone())
	if source == "" {
		return outcome{Status: badRequest, Text: "the model only has a template for requests with tools; send tools, or plain text (llmctl gen --raw)"}
	}
	if r[source] == nil {
		p, err := compile(source, j)
		if err != nil {
			return outcome{Status: malformed, Text: fmt.Sprintf("%.300q", err)}
		}
		r[source] = p
	}
	messages, hasTools := j.Request.Messages, !vars["tools"].IsNone()
	if !ordinary(messages) {
		messages = r[source].traits().fit(messages, hasTools)
	}
	if vars["messages"], err = messageValues(messages, r[source].needsParts); err != nil {
		return outcome{Status: badRequest, Text: err.Error()}
	}

	text, err := r[source].RenderValues(vars)
	if refusal, ok := errors.AsType[*RaisedError](err); ok {
		return outcome{Status: raised, Text: fmt.Sprintf("%.1000s", wide.widen(refusal.Message))}
	}
	switch text = wide.widen(text); {
	case err != nil:
		return outcome{Status: failed, Text: fmt.Sprintf("%.300q", err)}
	case len(text) > maxTextBytes:
		return outcome{Status: failed, Text: fmt.Sprintf("its output is larger than %d MiB", maxTextBytes>>20)}
	}
	out = outcome{Status: rendered, Text: text, Unthinking: j.Request.NoThinking && !vars["enable_thinking"].IsTruthy()}
	if hasTools {
		out.Syntax = r[source].traits().syntax
	}
	return out
}

func compile(source string, j *job) (*program, error) {
	t, err := jinja.Compile(translate(source))
	if err != nil {
		return nil, err
	}
	// Some templates of multimodal models loop over the content, and would drop
	// a plain string without a word.
	const probe = "llmd-probe"
	shows := func(asParts bool) bool {
		vars := globals(j)
		vars["messages"], _ = messageValues([]Message{{Role: "user", Parts: []string{probe}}}, asParts)
		text, _ := t.RenderValues(vars)
		return strings.Contains(text, probe)
	}
	p := &program{Template: t, needsParts: !shows(false) && shows(true)}
	plain := &job{SpecialTokens: j.SpecialTokens, Now: j.Now}
	p.traits = sync.OnceValue(func() traits { return p.probe(plain) })
	return p, nil
}
