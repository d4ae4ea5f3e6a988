package chat

import (
	"regexp"
	"strings"

	"github.com/ardanlabs/jinja"

	"github.com/llmd/llmd/daemon/reply"
)

// traits say what a template can do. Its name and its source are poor guides,
// so each is found by rendering a small conversation.
type traits struct {
	system            bool // it shows a first system message
	systemWithResults bool // also where a tool's result comes last
	lateSystem        bool // it shows later ones too, in their places
	repeats           bool // a role may speak twice in a row
	calls             bool // it shows calls and their results
	parallel          bool // and several calls in one message
	longIDs           bool // it takes any id for a call
	userAfterResult   bool
	dropsStrays       bool // it leaves out a result that does not follow its call at once
	textBeforeCalls   bool // it shows a message's text before the results of its calls
	syntax            reply.Syntax
}

const (
	probeTool  = "llmd_probe"
	probeTools = `[{"type": "function", "function": {"name": "llmd_probe", "description": "A probe.",
		"parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}, "required": ["x"]}}}]`
)

// How the probe's call looks in each syntax.
var spellings = []struct {
	syntax reply.Syntax
	*regexp.Regexp
}{
	{reply.QwenXML, regexp.MustCompile(`<function=llmd_probe>\s*<parameter=x>`)},
	{reply.Hermes, regexp.MustCompile(`<tool_call>\s*\{\s*"name":\s*"llmd_probe"`)},
	{reply.MistralList, regexp.MustCompile(`\[TOOL_CALLS\]\s*\[`)},
	{reply.MistralID, regexp.MustCompile(`\[TOOL_CALLS\]llmd_probe\[CALL_ID\]`)},
	{reply.MistralArgs, regexp.MustCompile(`\[TOOL_CALLS\]llmd_probe\[ARGS\]`)},
	{reply.Gemma, regexp.MustCompile(`<\|tool_call>call:llmd_probe\{x:`)},
	{reply.Harmony, regexp.MustCompile(`to=functions\.llmd_probe\b`)},
	{reply.Llama, regexp.MustCompile(`\{"name":\s*"llmd_probe",\s*"parameters":\s*\{"x"`)},
}

func (p *program) probe(j *job) traits {
	// render returns "" unless the text of every message shows, in order.
	render := func(messages ...Message) string {
		vars := globals(j)
		vars["add_generation_prompt"] = jinja.NewBool(true)
		vars["tools"], _ = parseJSON([]byte(probeTools), '[')
		vars["messages"], _ = messageValues(messages, p.needsParts)
		text, _ := p.RenderValues(vars)
		rest := text
		for _, m := range messages {
			var found bool
			if _, rest, found = strings.Cut(rest, strings.Join(m.Parts, "")); !found {
				return ""
			}
		}
		return text
	}
	shows := func(messages ...Message) bool { return render(messages...) != "" }
	say := func(role, text string) Message { return Message{Role: role, Parts: []string{"llmd-" + text}} }
	calling := func(ids ...string) Message {
		m := Message{Role: assistant}
		for _, id := range ids {
			m.ToolCalls = append(m.ToolCalls, ToolCall{id, probeTool, `{"x": 7070707}`})
		}
		return m
	}
	result := func(id string) Message { return Message{Role: tool, Parts: []string{"llmd-for-" + id}, ToolCallID: id} }

	const id, otherID, longID = "a1b2c3d4e", "f5g6h7i8j", "call_0123456789abcdef"
	rules, note := say(system, "rules"), say(system, "note")
	question, answer, next := say(user, "question"), say(assistant, "answer"), say(user, "next")
	called := render(question, calling(id), result(id))
	announced := calling(id)
	announced.Parts = answer.Parts
	t := traits{
		system:            shows(rules, question),
		systemWithResults: shows(rules, question, calling(id), result(id)),
		lateSystem:        shows(rules, question, note, answer, note, next),
		repeats:           shows(question, next),
		calls:             strings.Contains(called, "7070707"),
		parallel:          strings.Count(render(question, calling(id, otherID), result(id), result(otherID)), "7070707") > 1,
		longIDs:           shows(question, calling(longID), result(longID)),
		userAfterResult:   shows(question, calling(id), result(id), next),
		dropsStrays:       shows(question, calling(id), next, Message{Role: tool, ToolCallID: id}) && !shows(question, calling(id), next, result(id)),
		textBeforeCalls:   shows(question, announced, result(id)),
	}
	showsTools := strings.Contains(render(question), probeTool)
	for _, s := range spellings {
		if t.syntax == reply.NoCalls && showsTools && s.MatchString(called) {
			t.syntax = s.syntax
		}
	}
	return t
}
