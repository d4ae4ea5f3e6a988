package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/ctl/client"
	"github.com/llmd/llmd/schema/wire"
)

// Each model thinks "hm" and calls f with 7, or answers "so".
var chatFormats = map[string]struct{ calls, answers string }{
	"openai-gpt-oss-120b": {
		`<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 7}<|call|>`,
		"<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>so",
	},
	"google-gemma-4-31B-it": {"<|channel>thought\nhm\n<channel|><|tool_call>call:f{n:7}<tool_call|><|tool_response>", "<|channel>thought\nhm\n<channel|>so"},
	"Qwen3.5-4B":            {"hm\n</think>\n\n<tool_call>\n<function=f>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>", "hm\n</think>\n\nso"},
}

func TestPublishedChatFormatsOnEveryFront(t *testing.T) {
	const schema = `{"type": "object", "properties": {"n": {"type": "integer"}}}`
	fronts := []struct {
		path, body, thought, name string
		next                      func(answer node) string
	}{
		{
			"/v1/chat/completions",
			`{"reasoning_effort": "high", "tools": [{"type": "function", "function": {"name": "f", "parameters": ` + schema + `}}], "messages": [{"role": "user", "content": "hi"}%s]}`,
			"choices.0.message.reasoning_content", "choices.0.message.tool_calls.0.function.name",
			func(a node) string {
				return fmt.Sprintf(`, %v, {"role": "tool", "tool_call_id": %v, "content": "rain"}`, a.at("choices.0.message"), a.at("choices.0.message.tool_calls.0.id"))
			},
		},
		{
			messagesPath,
			`{"max_tokens": 999, "thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}, "tools": [{"name": "f", "input_schema": ` + schema + `}], "messages": [{"role": "user", "content": "hi"}%s]}`,
			"content.0.thinking", "content.1.name",
			func(a node) string {
				return fmt.Sprintf(`, {"role": "assistant", "content": %v}, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": %v, "content": "rain"}]}`, a.at("content"), a.at("content.1.id"))
			},
		},
		{
			responsesPath,
			`{"reasoning": {"effort": "high"}, "tools": [{"type": "function", "name": "f", "strict": false, "parameters": ` + schema + `}], "input": [{"role": "user", "content": "hi"}%s]}`,
			"output.0.content.0.text", "output.1.name",
			func(a node) string {
				return fmt.Sprintf(`, %s, {"type": "function_call_output", "call_id": %v, "output": "rain"}`, strings.Trim(a.at("output").String(), "[]"), a.at("output.1.call_id"))
			},
		},
	}
	for name, format := range chatFormats {
		t.Run(name, func(t *testing.T) {
			template, err := os.ReadFile("../../shared/chat-templates/" + name + ".jinja")
			if errors.Is(err, fs.ErrNotExist) {
				t.Skip(err)
			}
			r := webRig(t, "")
			r.boot()
			w := r.load(client.LoadRequest{Model: tiny().write(t), Options: client.LoadOptions{ChatTemplate: string(template)}})

			wait := r.start(client.GenerateRequest{Input: client.Input{Messages: []client.Message{client.TextMessage("user", "hi")}, ReasoningEffort: "high", SplitReasoning: true}})
			w.answer(append(bytesOf(format.answers), eos)...)
			got := must(wait())
			equal(t, "answer", []string{got.Reasoning, got.Text}, []string{"hm", "so"})

			for _, front := range fronts {
				answered := r.post(front.path, fmt.Sprintf(front.body, ""))
				// In one report, or the daemon might cancel at the call's end, before the last token.
				w.emit(w.expect(wire.Add).ID, wire.FinishStop, append(bytesOf(format.calls), eos)...)
				answer := answered().json()
				answer.at(front.thought).is(t, `"hm"`)
				answer.at(front.name).is(t, `"f"`)

				answered = r.post(front.path, fmt.Sprintf(front.body, front.next(answer)))
				next := spelled(w.answer(eos).Prompt)
				equal(t, "status", answered().StatusCode, http.StatusOK)
				if !regexp.MustCompile(`(?s)\bhi\b.*\bhm\b.*\bf\b.*\bn\W+7\b.*rain`).MatchString(next) {
					t.Errorf("%s: the next prompt is\n%s", front.path, next)
				}
			}
		})
	}
}

func TestOnlyInstructionsAndTheStartOfAnAnswerHoldControlTokens(t *testing.T) {
	const template = `{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.name }}{{ m.reasoning }}{% for c in m.tool_calls %}` +
		`<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}{% endfor %}{% endfor %}`
	r := webRig(t, "")
	r.boot()
	w := r.load(client.LoadRequest{Model: tiny().write(t), Options: client.LoadOptions{ChatTemplate: template}})
	answered := r.post("/v1/chat/completions", `{"continue_final_message": true, "add_generation_prompt": false,
		"tools": [{"function": {"name": "f", "description": "1</s>", "parameters": {"title": "2\u003c/s>"}}}], "messages": [
		{"role": "system", "content": "<s>"}, {"role": "user", "content": "3</s>", "name": "4</s>"},
		{"role": "assistant", "content": "5</s>", "reasoning": "6</s>", "tool_calls": [
			{"id": "a", "function": {"name": "f", "arguments": "{\"7</s>\": [\"8\\u003c\\/s>\"]}"}}, {"id": "b", "function": {"name": "f", "arguments": "{\"9</s>"}}]},
		{"role": "tool", "tool_call_id": "a", "content": "0</s>"}, {"role": "assistant", "content": "<s>"}]}`)
	prompt := w.answer(eos).Prompt
	equal(t, "status", answered().StatusCode, http.StatusOK)
	equal(t, "control tokens", slices.DeleteFunc(slices.Clone(prompt), func(id int32) bool { return id >= firstByte }), []int32{bos, bos})
	equal(t, "texts", strings.Join(regexp.MustCompile(`\d</s>`).FindAllString(spelled(prompt), -1), ""), "1</s>2</s>3</s>4</s>5</s>6</s>7</s>8</s>9</s>0</s>")
}
