package chat

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/llmd/llmd/daemon/reply"
)

var realSyntaxes = map[string]reply.Syntax{
	"Qwen-Qwen2.5-7B-Instruct": reply.Hermes, "Qwen-Qwen3-0.6B": reply.Hermes, "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": reply.Hermes,
	"Qwen3-Coder": reply.QwenXML, "Qwen3.5-4B": reply.QwenXML,
	"meta-llama-Llama-3.1-8B-Instruct": reply.Llama, "meta-llama-Llama-3.2-3B-Instruct": reply.Llama,
	"mistralai-Mistral-Nemo-Instruct-2407": reply.MistralList, "Mistral-Small-3.2-24B-Instruct-2506": reply.MistralID,
	"HuggingFaceTB-SmolLM3-3B": reply.NoCalls, "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": reply.NoCalls,
	"google-gemma-4-31B-it": reply.Gemma, "openai-gpt-oss-120b": reply.Harmony,
}

func realTemplate(t *testing.T, name string) *Template {
	source, err := os.ReadFile(filepath.Join("../../../shared/chat-templates", name+".jinja"))
	if errors.Is(err, fs.ErrNotExist) {
		t.Skip(err)
	}
	return fromSource(t, string(source))
}

func say(role string, parts ...string) Message { return Message{Role: role, Parts: parts} }

func prompt(t *testing.T, tpl *Template, r Request) Prompt {
	t.Helper()
	r.AddGenerationPrompt = true
	p, err := tpl.Prompt(t.Context(), r)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func inOrder(t *testing.T, text string, words ...string) {
	t.Helper()
	rest := text
	for _, word := range words {
		var found bool
		if _, rest, found = strings.Cut(rest, word); !found {
			t.Fatalf("%q is missing or out of order in\n%s", word, text)
		}
	}
}

var weather = json.RawMessage(`[{"type": "function", "function": {"name": "weather", "description": "Rain <&> shine.", "parameters":
	{"type": "object", "properties": {"zip": {"type": "string", "description": "Z"}, "alt": {"type": ["string", "null"], "description": "A"}, "max": {"type": "integer", "description": "M"}}}}}]`)

func TestConversationsOnRealTemplates(t *testing.T) {
	for name, syntax := range realSyntaxes {
		t.Run(name, func(t *testing.T) {
			tpl := realTemplate(t, name)
			late := []Message{say(system, "A-1", "A-2"), say(user, "hi-1", "hi-2"), say(system, "B-1", "B-2"), say(assistant, "ok-1"), say(developer, "C-1"), say(user, "D-1"), say(user, "D-2")}
			if syntax != reply.MistralList { // which moves the system message to the last turn
				inOrder(t, prompt(t, tpl, Request{Messages: late}).Text, "A-1", "A-2", "hi-1", "hi-2", "B-1", "B-2", "ok-1", "C-1", "D-1", "D-2")
			}
			stray := []Message{say(user, "hi-1"), {Role: assistant, ToolCalls: []ToolCall{{"1", "f", "{}"}}}, say(developer, "note-1"), {Role: tool, ToolCallID: "1", Parts: []string{"result-1"}}}
			if syntax != reply.MistralList && syntax != reply.MistralID { // which refuse it
				inOrder(t, prompt(t, tpl, Request{Messages: stray}).Text, "hi-1", "note-1", "result-1")
			}
			inOrder(t, prompt(t, tpl, Request{Messages: late[:3]}).Text, "A-1", "A-2", "hi-1", "hi-2", "B-1", "B-2")

			request := Request{Tools: weather, Messages: []Message{say(system, "rules-1"), say(developer, "rules-2"), say(user, "question-1")}}
			first := prompt(t, tpl, request)
			if first.Syntax != syntax {
				t.Fatalf("syntax %d, want %d", first.Syntax, syntax)
			} else if syntax != reply.NoCalls {
				shown := []string{"Rain <&> shine.", "zip", "alt", "null", "max"}
				if syntax == reply.Gemma { // which sorts them
					shown = []string{"Rain <&> shine.", "alt", "NULL", "max", "zip"}
				}
				inOrder(t, first.Text, shown...)
				roundTrip(t, tpl, request, syntax, first.Tags)
			}
		})
	}
}

// roundTrip has the template write two calls, and the parser read them back.
func roundTrip(t *testing.T, tpl *Template, request Request, syntax reply.Syntax, tags reply.Tags) {
	calls := []ToolCall{{"toolu_01-long-id", "weather", `{"max": 3, "zip": "07"}`}, {"b", "weather", `{"zip": "line\n\"two\" é"}`}}
	request.Messages = append(request.Messages, Message{Role: assistant, ToolCalls: calls},
		Message{Role: tool, ToolCallID: calls[1].ID, Parts: []string{"result-2"}}, Message{Role: tool, ToolCallID: calls[0].ID, Parts: []string{"result-1"}},
		say(system, "reminder-1"))
	text := prompt(t, tpl, request).Text
	inOrder(t, text, "rules-1", "rules-2", "question-1", "result-1", "result-2", "reminder-1")

	_, turns, _ := strings.Cut(text, "question-1")
	switch syntax {
	case reply.Llama: // its calls count only where a turn begins
		turns = strings.ReplaceAll(turns, "assistant<|end_header_id|>", "<|python_tag|>")
	case reply.Harmony: // a reply ends with its call
		turns = strings.NewReplacer("<|call|>", "<|end|>", " to=assistant", "").Replace(turns)
	}
	parser := reply.NewParser(reply.Options{Syntax: syntax, Tags: tags, Tools: []reply.Tool{{Name: "weather", Schema: `{"properties": {"zip": {"type": "string"}}}`}}})
	var got []string
	for _, event := range append(parser.Push(turns), parser.End()...) {
		if event.Kind != reply.Text {
			got = append(got, event.Text)
		}
	}
	if want := []string{"weather", calls[0].Arguments, "weather", calls[1].Arguments}; !reflect.DeepEqual(got, want) {
		t.Errorf("read %q, want %q, from\n%s", got, want, turns)
	}

	request.Messages = append(request.Messages, say(user, "question-2"), Message{Role: assistant, ToolCalls: []ToolCall{{"c", "weather", `{"zip": "cut-1`}}},
		Message{Role: tool, ToolCallID: "c", Parts: []string{"result-3"}})
	inOrder(t, prompt(t, tpl, request).Text, "result-2", "reminder-1", "question-2", "INVALID_JSON", "cut-1", "result-3")
}

func TestToolsRenderTheSameEveryTime(t *testing.T) {
	tpl := fromSource(t, "{{ tools[0].function.parameters | tojson }}")
	const schema = `{"z": "<&>", "a": {"type": ["string", "null"]}, "m": 1}`
	for range 100 {
		expect(t, tpl, Request{Messages: hello.Messages, Tools: json.RawMessage(`[{"function": {"parameters": ` + schema + `}}]`)}, schema)
	}
}

func TestATemplateForTwoRolesKeepsAllText(t *testing.T) {
	tpl := fromSource(t, `{% for m in messages %}{% if m.role != ["user", "assistant"][loop.index0 % 2] %}{{ raise_exception("take turns") }}{% endif %}[{{ m.content }}]{% endfor %}`)
	expect(t, tpl, Request{Messages: []Message{
		say(system, "A"), say(user, "hi"), say(system, "B"), {Role: assistant, ToolCalls: []ToolCall{{"1", "f", "{}"}}}, say(tool, "7"), say(user, "so?"),
	}}, "[A\n\nhi\n\nB][f({})][7\n\nso?]")
}

func TestThinkingOnRealTemplates(t *testing.T) {
	const qwen3, r1 = "Qwen-Qwen3-0.6B", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"
	const qwen35, gemma, oss = "Qwen3.5-4B", "google-gemma-4-31B-it", "openai-gpt-oss-120b"
	called := Request{Tools: weather, Effort: "high", Messages: []Message{
		say(user, "hi"), {Role: assistant, Reasoning: "Hm.", Parts: []string{"On it."}, ToolCalls: []ToolCall{{"1", "weather", "{}"}}},
		{Role: tool, ToolCallID: "1", Parts: []string{"rain"}},
	}}
	prefill := []Message{say(user, "hi"), say(assistant, "It is ")}
	for _, c := range []struct {
		template           string
		request            Request
		ends               string
		mayThink, thinking bool
	}{
		{qwen3, Request{}, "assistant\n", true, false},
		{qwen3, Request{NoThinking: true}, "<think>\n\n</think>\n\n", false, false},
		{qwen3, Request{NoThinking: true, Kwargs: []byte(`{"enable_thinking": true}`)}, "assistant\n", true, false},
		{qwen3, Request{Messages: prefill, ContinueFinal: true}, "</think>\n\nIt is ", false, false},
		{r1, Request{Effort: "high"}, "<think>\n", true, true},
		{r1, Request{NoThinking: true}, "<think>\n\n</think>\n\n", false, false},
		{qwen35, Request{}, "<think>\n", true, true},
		{qwen35, Request{NoThinking: true}, "<think>\n\n</think>\n\n", false, false},
		{gemma, Request{}, "<|channel>thought\n<channel|>", false, false},
		{gemma, Request{Effort: "high"}, "<|turn>model\n", true, false},
		{gemma, called, "Hm.\n<channel|>On it.<|tool_call>call:weather{}<tool_call|><|tool_response>response:weather{value:<|\"|>rain<|\"|>}<tool_response|>", true, false},
		{oss, Request{NoThinking: true}, "<|channel|>analysis<|message|><|end|><|start|>assistant", true, false},
		{oss, Request{Messages: prefill, ContinueFinal: true}, "<|channel|>final<|message|>It is ", false, false},
		{oss, called, "analysis<|message|>Hm.\n\nOn it.<|end|><|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{}<|call|>" +
			`<|start|>functions.weather to=assistant<|channel|>commentary<|message|>"rain"<|end|><|start|>assistant`, true, false},
		{"Qwen3-Coder", Request{}, "assistant\n", false, false},
	} {
		if c.request.Messages == nil {
			c.request.Messages = hello.Messages
		}
		if p := prompt(t, realTemplate(t, c.template), c.request); !strings.HasSuffix(p.Text, c.ends) || p.MayThink != c.mayThink || p.Thinking != c.thinking {
			t.Errorf("%+v gave %+v", c, p)
		}
	}
}

func TestGemmaKeepsOneTurnAroundItsCalls(t *testing.T) {
	text := prompt(t, realTemplate(t, "google-gemma-4-31B-it"), Request{Messages: []Message{
		say(user, "hi"), {Role: assistant, Parts: []string{"On it."}, ToolCalls: []ToolCall{{"", "f", "{}"}}}, say(tool, "7"), say(assistant, "Seven."), say(user, "so?"),
	}}).Text
	inOrder(t, text, `<|turn>model`+"\n"+`On it.<|tool_call>call:f{}<tool_call|><|tool_response>response:f{value:<|"|>7<|"|>}<tool_response|>Seven.<turn|>`)
}

// Some of Gemma's templates open the thinking after a tool's result, and some only strip it from earlier turns.
func TestGemmasThinkingIsFoundInEachKindOfTemplate(t *testing.T) {
	const strips = `{{ messages[0].content.split("<channel|>")[-1] }}`
	for source, thinking := range map[string]bool{strips: false, strips + `{{ "<|channel>thought\n" }}`: true} {
		if p := prompt(t, fromSource(t, source), hello); p.Tags != reply.GemmaTags || !p.MayThink || p.Thinking != thinking {
			t.Errorf("%s gave %+v", source, p)
		}
	}
}

func TestEmptyTextAddsNothingToHarmonysThinking(t *testing.T) {
	inOrder(t, prompt(t, realTemplate(t, "openai-gpt-oss-120b"), Request{Messages: []Message{
		say(user, "hi"), {Role: assistant, Reasoning: "Hm.", Parts: []string{""}, ToolCalls: []ToolCall{{"1", "f", "{}"}}}, say(tool, "7"),
	}}).Text, "analysis<|message|>Hm.<|end|>")
}
