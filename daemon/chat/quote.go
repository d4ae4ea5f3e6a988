package chat

import (
	"encoding/json/jsontext"
	"errors"
	"io"
	"slices"
	"strings"

	"github.com/llmd/llmd/daemon/reply"
)

// Quoted passes through quote the text that others may have written, so that none of it can end
// a turn or forge one. The caller's own instructions, and the start of an answer, stay as they are.
func (r Request) Quoted(quote func(string) string) Request {
	r.Tools, r.Messages = []byte(quoteJSON(string(r.Tools), quote)), slices.Clone(r.Messages)
	for i := range r.Messages {
		m := &r.Messages[i]
		if m.Role == system || m.Role == developer || r.ContinueFinal && i == len(r.Messages)-1 && m.Role == assistant {
			continue
		}
		m.Parts, m.ToolCalls = slices.Clone(m.Parts), slices.Clone(m.ToolCalls)
		m.Name, m.Reasoning, m.ToolCallID = quote(m.Name), quote(m.Reasoning), quote(m.ToolCallID)
		for j, part := range m.Parts {
			m.Parts[j] = quote(part)
		}
		for j, call := range m.ToolCalls {
			m.ToolCalls[j] = ToolCall{quote(call.ID), quote(call.Name), quoteJSON(call.Arguments, quote)}
		}
	}
	return r
}

// quoteJSON quotes each string as a template will see it, without its escapes. What is not JSON is one text.
func quoteJSON(text string, quote func(string) string) string {
	var quoted strings.Builder
	done := 0
	for dec := jsontext.NewDecoder(strings.NewReader(text), jsontext.AllowDuplicateNames(true)); ; {
		if dec.PeekKind() != '"' {
			if _, err := dec.ReadToken(); errors.Is(err, io.EOF) {
				return quoted.String() + text[done:]
			} else if err != nil {
				return quote(text)
			}
			continue
		}
		spelled, err := dec.ReadValue()
		if err != nil {
			return quote(text)
		}
		plain, _ := jsontext.AppendUnquote(nil, spelled) // the decoder has checked it
		if changed := quote(string(plain)); len(changed) != len(plain) {
			end := int(dec.InputOffset())
			quoted.WriteString(text[done:end-len(spelled)] + reply.Quote(changed))
			done = end
		}
	}
}
