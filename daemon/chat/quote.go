package chat

import (
	"encoding/json/jsontext"
	"slices"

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
	quoted, isJSON := replaceInJSON(text, '"', func(spelled string) string {
		plain, _ := jsontext.AppendUnquote(nil, spelled) // the decoder has checked it
		if changed := quote(string(plain)); len(changed) != len(plain) {
			return reply.Quote(changed)
		}
		return spelled
	})
	if !isJSON {
		return quote(text)
	}
	return quoted
}
