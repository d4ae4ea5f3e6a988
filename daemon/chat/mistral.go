package chat

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/llmd/llmd/daemon/reply"
	"github.com/llmd/llmd/daemon/tokenizer"
)

// Mistral writes a conversation as the mistral-common package does. That package
// refuses much that agents send, such as long ids or text beside a call; here
// those take the nearest form that the version has.
type Mistral struct{ *tokenizer.Mistral }

// The versions with which the format changed.
const (
	withTools       = 2  // and control tokens for turns
	withCallIDs     = 3  // and calls that stay after the user's next turn
	withSystemTurns = 7  // and results that are plain text
	withNamedCalls  = 11 // in place of a JSON list
	withToolsFirst  = 13 // and thinking, and no ids
	withSettings    = 15 // and no blank line between a message's parts
)

const blankLine = "\n\n"

// Close does nothing.
func (Mistral) Close() {}

// Prompt writes a request. The format has no generation prompt and no variables.
func (m Mistral) Prompt(_ context.Context, r Request) (Prompt, error) {
	if err := r.check(); err != nil {
		return Prompt{}, err
	}
	w := &mistralWriter{Mistral: m}
	turns, err := w.turns(r.Messages)
	if err == nil {
		err = w.prepare(r)
	}
	if err == nil && r.ContinueFinal && r.Messages[len(r.Messages)-1].Role != assistant {
		err = fmt.Errorf("%w: in Mistral's format only the assistant's message can be continued", ErrBadRequest)
	}
	if err != nil {
		return Prompt{}, err
	}
	w.conversation(turns, r.ContinueFinal)

	var text strings.Builder
	for _, piece := range w.pieces {
		text.WriteString(piece.Text)
	}
	p := Prompt{Text: text.String(), Pieces: w.pieces, Tags: reply.ThinkTags}
	if m.thinks() {
		p.Tags, p.MayThink = reply.MistralTags, !r.ContinueFinal
	}
	if w.tools != "" {
		p.Syntax = m.syntax()
	}
	return p, nil
}

func (m Mistral) thinks() bool {
	_, ok := m.Controls[reply.MistralTags.Close]
	return ok && m.Version >= withToolsFirst
}

func (m Mistral) syntax() reply.Syntax {
	switch {
	case m.Version >= withToolsFirst:
		return reply.MistralArgs
	case m.Version >= withNamedCalls:
		return reply.MistralID
	case m.Version >= withTools:
		return reply.MistralList
	}
	return reply.NoCalls
}

type mistralWriter struct {
	Mistral
	// system is for the versions that put it in a user's turn. The others are JSON.
	system          []string
	tools, settings string
	pieces          []tokenizer.Piece
}

// A turn is a message, or a run of the user's or the assistant's. Each has its text as its one part.
type turn []Message

func (w *mistralWriter) turns(messages []Message) (turns []turn, err error) {
	if w.Version >= withNamedCalls {
		messages = inCallOrder(messages)
	}
	separator, previous, names := blankLine, "", map[string]string{}
	if w.Version >= withSettings {
		separator = ""
	}
	for _, m := range messages {
		if w.Version < withTools {
			m = inWords(m)
		}
		for _, call := range m.ToolCalls {
			names[call.ID] = call.Name
		}
		if m.Role == developer {
			m.Role = system
		}
		m.Name, m.Parts = cmp.Or(m.Name, names[m.ToolCallID]), []string{joinFilled(m.Parts, separator)}
		switch {
		case !slices.Contains([]string{system, user, assistant, tool}, m.Role):
			return nil, fmt.Errorf("%w: Mistral's format has no role %.40q; use system, user, assistant or tool", ErrBadRequest, m.Role)
		case m.Role == system && w.Version < withSystemTurns:
			w.system = append(w.system, m.Parts[0])
		case m.Role == previous && (m.Role == user || m.Role == assistant):
			turns[len(turns)-1] = append(turns[len(turns)-1], m)
		default:
			turns = append(turns, turn{m})
		}
		previous = m.Role
	}
	if w.Version < withSystemTurns && (len(turns) == 0 || turns[0][0].Role != user) {
		turns = slices.Insert(turns, 0, turn{{Role: user}})
	}
	return turns, nil
}

func joinFilled(texts []string, separator string) string {
	return strings.Join(slices.DeleteFunc(slices.Clone(texts), func(text string) bool { return text == "" }), separator)
}

func (t turn) text() string {
	var texts []string
	for _, m := range t {
		texts = append(texts, m.Parts...)
	}
	return joinFilled(texts, blankLine)
}

func (w *mistralWriter) prepare(r Request) error {
	if tools, ok := respell(cmp.Or(string(r.Tools), "[]")); !ok || tools[0] != '[' {
		return fmt.Errorf("%w: the tools must be a JSON array, nested at most %d deep", ErrBadRequest, maxDepth)
	} else if tools != "[]" {
		w.tools = tools
	}
	if w.Version < withSettings || len(w.Efforts) == 0 {
		return nil
	}
	effort := cmp.Or(r.Effort, w.DefaultEffort)
	if r.NoThinking {
		effort = "none"
	}
	if effort != "" && !slices.Contains(w.Efforts, effort) {
		return fmt.Errorf("%w: the model has no reasoning effort %.40q; use %.200s", ErrBadRequest, effort, strings.Join(w.Efforts, " or "))
	} else if effort != "" {
		w.settings = `{"reasoning_effort": ` + reply.Quote(effort) + "}"
	}
	return nil
}

func (w *mistralWriter) control(name string) {
	w.pieces = append(w.pieces, tokenizer.Piece{Text: name, Control: true})
}

func (w *mistralWriter) text(text string) { w.pieces = append(w.pieces, tokenizer.Piece{Text: text}) }

// block writes [NAME]text[/NAME].
func (w *mistralWriter) block(name, text string) {
	w.control("[" + name + "]")
	w.text(text)
	w.control("[/" + name + "]")
}

func (w *mistralWriter) conversation(turns []turn, open bool) {
	first, last := -1, -1 // of the user's turns
	for i, t := range turns {
		if t[0].Role == user {
			if last = i; first < 0 {
				first = i
			}
		}
	}
	host := last // the turn that brings the tools, the settings and an early version's system prompt
	if w.Version < withTools || w.Version >= withToolsFirst {
		host = first
	}
	w.control("<s>")
	for i, t := range turns {
		forgotten := w.Version < withCallIDs && i < last
		switch t[0].Role {
		case system:
			w.block("SYSTEM_PROMPT", t.text())
		case user:
			w.question(t.text(), i == host)
		case assistant:
			if w.answer(t, forgotten) && (!open || i < len(turns)-1) {
				w.control("</s>")
			}
		case tool:
			if !forgotten {
				w.result(t[0])
			}
		}
	}
}

func (w *mistralWriter) question(text string, isHost bool) {
	if rules := joinFilled(w.system, blankLine); isHost && rules != "" {
		text = rules + blankLine + text
	}
	if w.Version < withTools {
		w.text("[INST] " + text + " [/INST]")
		return
	}
	if isHost && w.tools != "" {
		w.block("AVAILABLE_TOOLS", w.tools)
	}
	if isHost && w.settings != "" {
		w.block("MODEL_SETTINGS", w.settings)
	}
	w.block("INST", text)
}

// answer reports whether the turn shows at all.
func (w *mistralWriter) answer(t turn, forgetCalls bool) bool {
	var calls []ToolCall
	unwritten, thought := 0, false
	for i, m := range t {
		if calls = append(calls, m.ToolCalls...); m.Reasoning != "" && w.thinks() {
			w.text(t[unwritten:i].text())
			w.block("THINK", m.Reasoning)
			unwritten, thought = i, true
		}
	}
	text := t[unwritten:].text()
	if !thought && w.Version >= withTools {
		text = strings.TrimRight(text, " ")
	}
	if w.text(text); len(calls) == 0 {
		return true
	} else if forgetCalls {
		return text != ""
	}
	w.calls(calls)
	return true
}

func (w *mistralWriter) calls(calls []ToolCall) {
	var objects []string
	for _, call := range calls {
		arguments, id := jsonOrString(call.Arguments), mistralID(call.ID)
		if w.Version < withNamedCalls {
			if id != "" && w.Version >= withCallIDs {
				arguments += `, "id": ` + reply.Quote(id)
			}
			objects = append(objects, `{"name": `+reply.Quote(call.Name)+`, "arguments": `+arguments+"}")
			continue
		}
		w.control("[TOOL_CALLS]")
		if w.text(call.Name); id != "" && w.Version < withToolsFirst {
			w.control("[CALL_ID]")
			w.text(id)
		}
		w.control("[ARGS]")
		w.text(arguments)
	}
	if objects != nil {
		w.control("[TOOL_CALLS]")
		w.text("[" + strings.Join(objects, ", ") + "]")
	}
}

func (w *mistralWriter) result(m Message) {
	content, id := m.Parts[0], mistralID(m.ToolCallID)
	w.control("[TOOL_RESULTS]")
	switch {
	case w.Version < withCallIDs:
		content = `[{"name": ` + reply.Quote(m.Name) + `, "content": ` + jsonOrString(content) + "}]"
	case w.Version < withSystemTurns:
		content = `{"content": ` + jsonOrString(content) + `, "call_id": ` + reply.Quote(id) + "}"
	case w.Version < withToolsFirst:
		w.text(id)
		w.control("[TOOL_CONTENT]")
	}
	w.text(content)
	w.control("[/TOOL_RESULTS]")
}

var nineCharacters = regexp.MustCompile(`^([a-zA-Z0-9]{9})?$`)

func mistralID(id string) string {
	if nineCharacters.MatchString(id) {
		return id
	}
	return shortID(id)
}
