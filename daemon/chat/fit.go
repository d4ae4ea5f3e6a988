package chat

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strings"

	"github.com/llmd/llmd/daemon/reply"
)

// The roles that every front knows.
const (
	system    = "system"
	developer = "developer"
	user      = "user"
	assistant = "assistant"
	tool      = "tool"
)

// ordinary reports whether the user and the assistant take turns, and nobody
// else speaks. Any template takes that as it is.
func ordinary(messages []Message) bool {
	for i, m := range messages {
		if m.Role != [...]string{user, assistant}[i%2] || len(m.ToolCalls) > 0 {
			return false
		}
	}
	return true
}

// fit rewrites what the template would refuse or drop. All text stays, and in its
// place: moving a late system message to the top would change the start of the
// prompt on every turn, and so defeat the prefix cache.
func (t traits) fit(messages []Message, hasTools bool) []Message {
	messages = t.fitSystem(t.fitCalls(inCallOrder(messages)), hasTools)
	var fitted []Message
	for i, m := range messages {
		switch {
		case i == 0:
		case !t.repeats && m.Role == messages[i-1].Role && (m.Role == user || m.Role == assistant) && len(messages[i-1].ToolCalls) == 0:
			last := &fitted[len(fitted)-1]
			last.Parts, last.ToolCalls = paragraphs(last.Parts, m.Parts), m.ToolCalls
			continue
		case !t.userAfterResult && m.Role == user && messages[i-1].Role == tool:
			fitted = append(fitted, Message{Role: assistant})
		}
		fitted = append(fitted, m)
	}
	return fitted
}

func paragraphs(first, second []string) []string {
	if len(first) == 0 || len(second) == 0 {
		return append(first, second...)
	}
	return append(append(first, ""), second...)
}

func (t traits) fitSystem(messages []Message, hasTools bool) (fitted []Message) {
	for _, m := range messages {
		if m.Role == developer {
			m.Role = system
		}
		if m.Role == system && len(fitted) > 0 {
			// With tools, some templates take the second message for the user's.
			last := &fitted[len(fitted)-1]
			if !t.lateSystem && last.Role != assistant || hasTools && len(fitted) == 1 && last.Role == system {
				last.Parts = paragraphs(last.Parts, m.Parts)
				continue
			} else if !t.lateSystem {
				m.Role = user
			}
		}
		m.Parts = slices.Clip(m.Parts)
		fitted = append(fitted, m)
	}
	if fitted[0].Role != system || t.system && (t.systemWithResults || fitted[len(fitted)-1].Role != tool) {
		return fitted
	}
	// A template that shows the system message at all shows it in the user's last turn.
	host := -1
	for i, m := range fitted {
		if m.Role == user && (host < 0 || t.system) {
			host = i
		}
	}
	if host < 0 {
		fitted[0].Role = user
		return fitted
	}
	fitted[host].Parts = paragraphs(fitted[0].Parts, fitted[host].Parts)
	return fitted[1:]
}

// inCallOrder sorts results as their calls were made. Agents send them as they
// finish, and most templates show no id that would tell the model which is whose.
func inCallOrder(messages []Message) []Message {
	messages = slices.Clone(messages)
	for i, m := range messages {
		if len(m.ToolCalls) < 2 {
			continue
		}
		places, end := map[string]int{}, i+1
		for place, call := range m.ToolCalls {
			places[call.ID] = place - len(m.ToolCalls) // so that an unknown id comes last
		}
		for end < len(messages) && messages[end].Role == tool {
			end++
		}
		slices.SortStableFunc(messages[i+1:end], func(a, b Message) int { return places[a.ToolCallID] - places[b.ToolCallID] })
	}
	return messages
}

func (t traits) fitCalls(messages []Message) (fitted []Message) {
	names := map[string]string{}
	var waiting []ToolCall // calls that go out one by one, each before its result
	callAlone := func(i int) {
		fitted = append(fitted, Message{Role: assistant, ToolCalls: []ToolCall{waiting[i]}})
		waiting = slices.Delete(waiting, i, i+1)
	}
	for _, m := range messages {
		m.ToolCalls = slices.Clone(m.ToolCalls)
		for i, call := range m.ToolCalls {
			names[call.ID], m.ToolCalls[i].ID = call.Name, t.fitID(call.ID)
		}
		if m.Role == tool && m.Name == "" {
			m.Name = names[m.ToolCallID]
		}
		m.ToolCallID = t.fitID(m.ToolCallID)
		if t.syntax == reply.Harmony && len(m.ToolCalls) > 0 && m.Reasoning != "" {
			// The template shows the text before a call as thinking, and refuses a message that has both.
			if strings.Join(m.Parts, "") == "" { // or the prompt would part from what the model wrote, and miss the cache
				m.Parts = nil
			}
			m.Parts, m.Reasoning = paragraphs([]string{m.Reasoning}, m.Parts), ""
		}
		if t.syntax == reply.Gemma && !t.textBeforeCalls && t.parallel {
			m = textAsCall(m)
		}
		if i := slices.IndexFunc(waiting, func(c ToolCall) bool { return c.ID == m.ToolCallID }); m.Role == tool && i >= 0 {
			callAlone(i)
		}
		for m.Role != tool && len(waiting) > 0 {
			callAlone(0)
		}
		switch {
		case !t.calls, m.Role == tool && t.dropsStrays && !awaitsResult(fitted):
			m = inWords(m)
		case !t.parallel && len(m.ToolCalls) > 1:
			m.ToolCalls, waiting = m.ToolCalls[:1], m.ToolCalls[1:]
		}
		fitted = append(fitted, m)
	}
	for len(waiting) > 0 {
		callAlone(0)
	}
	return fitted
}

func awaitsResult(messages []Message) bool {
	last := len(messages) - 1
	return last >= 0 && (messages[last].Role == tool || len(messages[last].ToolCalls) > 0)
}

const textMark = "\ufdd0llmd-text\ufdd0"

// textAsCall has Gemma's template show a message's text where the model wrote it, before its calls. The template
// would put it after their results and end the turn, as if it were the answer. callAsText takes the disguise off.
func textAsCall(m Message) Message {
	if text := strings.TrimSpace(strings.Join(m.Parts, "\n")); text != "" && len(m.ToolCalls) > 0 {
		m.Parts, m.ToolCalls = nil, slices.Insert(m.ToolCalls, 0, ToolCall{ID: textMark, Name: textMark + text + textMark})
	}
	return m
}

var callAsText = strings.NewReplacer("<|tool_call>call:"+textMark, "", textMark+"{}<tool_call|>", "")

// fitID gives an id the nine letters and digits that Mistral's templates demand.
func (t traits) fitID(id string) string {
	if t.longIDs || id == "" || len(id) == shortIDLength {
		return id
	}
	return shortID(id)
}

const shortIDLength = 9

func shortID(id string) string {
	sum := sha256.Sum256([]byte(id))
	return hex.EncodeToString(sum[:])[:shortIDLength]
}

// inWords keeps what tools did in a conversation that began with another model.
func inWords(m Message) Message {
	if m.Role == tool {
		m.Role = user
	}
	for _, call := range m.ToolCalls {
		m.Parts = append(slices.Clip(m.Parts), call.Name+"("+call.Arguments+")")
	}
	m.ToolCalls = nil
	return m
}
