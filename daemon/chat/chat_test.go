package chat

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestMain(m *testing.M) {
	ServeIfChild()
	os.Exit(m.Run())
}

var hello = Request{Messages: []Message{{Role: "user", Parts: []string{"hello"}}}}

func folder(t testing.TB, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func open(t testing.TB, dir string) *Template {
	t.Helper()
	tpl, err := Load(dir, map[string]string{"bos_token": "<s>", "eos_token": "</s>"})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(tpl.Close)
	tpl.now = func() time.Time { return time.Date(2026, 3, 5, 0, 0, 0, 0, time.UTC) }
	return tpl
}

func fromSource(t testing.TB, source string) *Template {
	t.Helper()
	return open(t, folder(t, map[string]string{"chat_template.jinja": source}))
}

func expect(t *testing.T, tpl *Template, r Request, want string) {
	t.Helper()
	if got, err := tpl.Render(t.Context(), r); err != nil || got != want {
		t.Errorf("error %v\n got %q\nwant %q", err, got, want)
	}
}

// A pythonCase is a template, its variables and what jinja2 rendered.
type pythonCase struct {
	Template, Source, Case, Want string
	Context                      map[string]json.RawMessage
}

func (c *pythonCase) request(t testing.TB) Request {
	t.Helper()
	r := Request{Tools: c.Context["tools"], AddGenerationPrompt: string(c.Context["add_generation_prompt"]) == "true"}
	var messages []json.RawMessage
	if err := json.Unmarshal(c.Context["messages"], &messages); err != nil {
		t.Fatal(err)
	}
	for _, fields := range messages {
		r.Messages = append(r.Messages, Message{Role: "from the fields", Fields: fields})
	}
	for _, name := range []string{"messages", "tools", "add_generation_prompt"} {
		delete(c.Context, name)
	}
	r.Kwargs, _ = json.Marshal(c.Context)
	return r
}

func comparePython(t *testing.T, dir string) {
	lines, err := os.ReadFile(filepath.Join(dir, "cases.jsonl"))
	if err != nil {
		t.Fatal(err)
	}
	templates := map[string]*Template{}
	for line := range strings.Lines(string(lines)) {
		var c pythonCase
		if err := json.Unmarshal([]byte(line), &c); err != nil {
			t.Fatal(err)
		}
		if c.Template != "" {
			source, err := os.ReadFile(filepath.Join(dir, c.Template))
			if err != nil {
				t.Fatal(err)
			}
			c.Source = string(source)
		}
		if templates[c.Source] == nil {
			templates[c.Source] = fromSource(t, c.Source)
		}
		t.Run(c.Template+" "+c.Case, func(t *testing.T) { expect(t, templates[c.Source], c.request(t), c.Want) })
	}
}

func TestRealTemplatesMatchPython(t *testing.T) {
	const dir = "../../../shared/chat-templates"
	if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
		t.Skip(dir + " is absent")
	}
	comparePython(t, dir)
}

func TestLanguageMatchesPython(t *testing.T) { comparePython(t, "testdata") }

func TestRealModel(t *testing.T) {
	dir := os.Getenv("LLMD_TEST_MODEL")
	if dir == "" {
		t.Skip("LLMD_TEST_MODEL is not set")
	}
	expect(t, open(t, dir), Request{Messages: hello.Messages, AddGenerationPrompt: true},
		"<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"+
			"<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n")
}

func TestToolsReachTheTemplateUnchanged(t *testing.T) {
	const tools = `[{"z": "<&>", "a": {"type": ["string", "null"]}, "m": [1, 1.0, "é", true, null]}]`
	tpl := fromSource(t, "{{ tools | tojson }} {{ options | tojson }}")
	r := Request{Messages: hello.Messages, Tools: []byte(tools), Kwargs: []byte(`{"options":{"z":1,"a":2}}`)}
	for range 100 {
		expect(t, tpl, r, tools+` {"z": 1, "a": 2}`)
	}
}

func TestIntegersBeyondInt64KeepTheirDigits(t *testing.T) {
	const arguments, tools = `{"id": 123456789012345678901234567890, "ids": [-9223372036854775809]}`, `[{"maximum": 18446744073709551615}]`
	tpl := fromSource(t, "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.n }}"+
		"{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{{ call.function.arguments.id }}{% endfor %}{% endfor %}")
	r := Request{Tools: []byte(tools), Messages: []Message{
		{Role: "user", Fields: []byte(`{"n": 9223372036854775808}`)},
		{Role: "assistant", ToolCalls: []ToolCall{{ID: "a", Name: "f", Arguments: arguments}}},
	}}
	expect(t, tpl, r, tools+"9223372036854775808"+arguments+"123456789012345678901234567890")
}

func TestNoToolsIsNone(t *testing.T) {
	tpl := fromSource(t, "{{ bos_token }}{{ tools }} {{ documents }}")
	for _, tools := range []string{"", "null", " [] "} {
		expect(t, tpl, Request{Messages: hello.Messages, Tools: []byte(tools)}, "<s>None None")
	}
}

func TestPartsTakeTheFormThatTheTemplateReads(t *testing.T) {
	r := Request{Messages: []Message{{Role: "user", Parts: []string{"one", "two"}}}}
	expect(t, fromSource(t, "{{ messages[0].content }}"), r, "one\ntwo")
	expect(t, fromSource(t, "{% for p in messages[0].content %}{{ p.type }}={{ p.text }};{% endfor %}"), r, "text=one;text=two;")
}

func TestRaiseExceptionIsTheSendersError(t *testing.T) {
	tpl := fromSource(t, `{% macro check(m) %}{{ raise_exception("no " + m.role) }}{% endmacro %}{{ check(messages[0]) | trim }}`)
	_, err := tpl.Render(t.Context(), hello)
	if refusal, ok := errors.AsType[*RaisedError](err); !ok || refusal.Message != "no user" || !errors.Is(err, ErrBadRequest) {
		t.Errorf("got %v", err)
	}
}

func TestBadRequests(t *testing.T) {
	tpl, one := fromSource(t, "ok"), hello.Messages
	for want, r := range map[string]Request{
		"no messages":         {},
		"message 1 has no":    {Messages: []Message{{}}},
		"larger than 16 MiB":  {Messages: []Message{{Role: "user", Parts: []string{strings.Repeat("a", maxTextBytes)}}}},
		"fields of message 1": {Messages: []Message{{Role: "user", Fields: []byte(`{"a": 1,`)}}},
		"JSON array":          {Messages: one, Tools: []byte(`{}`)},
		"more text":           {Messages: one, Tools: []byte(`[] []`)},
		"deeper than 128":     {Messages: one, Tools: []byte(strings.Repeat("[", 5000))},
		"JSON object":         {Messages: one, Kwargs: []byte(`[1]`)},
		"reserved":            {Messages: one, Kwargs: []byte(`{"messages": []}`)},
	} {
		if _, err := tpl.Render(t.Context(), r); !errors.Is(err, ErrBadRequest) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func FuzzParseJSON(f *testing.F) {
	f.Add([]byte(`{"a": [1, -2.5e3, "\u00e9", {"a": null, "a": true}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		value, err := parseJSON(data, '{')
		if err == nil && len(data) > 0 && (!json.Valid(data) || !value.IsDict() && !value.IsNone()) {
			t.Errorf("%q was read as %v", data, value)
		}
	})
}

// BenchmarkRender renders about 32,000 tokens in 200 messages.
func BenchmarkRender(b *testing.B) {
	tpl := fromSource(b, "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}")
	var r Request
	for range 200 {
		r.Messages = append(r.Messages, Message{Role: "user", Parts: []string{strings.Repeat("one ", 160)}})
	}
	for b.Loop() {
		if _, err := tpl.Render(b.Context(), r); err != nil {
			b.Fatal(err)
		}
	}
}
