package reply

import (
	"cmp"
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

var tools = []Tool{
	{Name: "count", Schema: `{"type": "object", "properties": {"n": {"type": "integer"}}}`},
	{Name: "now", Schema: `{"type": "object", "properties": {}}`},
	{Name: "edit", Schema: `{"type": "object", "$defs": {"Id": {"type": "string"}}, "properties": {
		"text": {"type": "string"}, "note": {"type": ["string", "null"]}, "force": {"type": "boolean"},
		"lines": {"type": "array"}, "id": {"anyOf": [{"$ref": "#/$defs/Id"}, {"type": "null"}]}}}`},
}

// parse joins neighbouring events of a kind, as a client does.
func parse(o Options, pieces ...string) (sum []Event) {
	p := NewParser(o)
	var events []Event
	for _, piece := range pieces {
		events = append(events, p.Push(piece)...)
	}
	for _, e := range append(events, p.End()...) {
		if last := len(sum) - 1; last >= 0 && sum[last].Kind == e.Kind && e.Kind != Call {
			sum[last].Text += e.Text
		} else {
			sum = append(sum, e)
		}
	}
	return sum
}

func text(s string) []Event    { return []Event{{Text, s}} }
func thought(s string) []Event { return []Event{{Reasoning, s}} }
func call(name, arguments string) []Event {
	return []Event{{Call, name}, {Arguments, arguments}}
}

var (
	join     = slices.Concat[[]Event]
	twoCalls = join(call("count", `{"n":7}`), call("now", `{}`))
)

func tagsOf(syntax Syntax) Tags {
	return cmp.Or(map[Syntax]Tags{Gemma: GemmaTags, Harmony: HarmonyTags}[syntax], ThinkTags)
}

// A nil want means that all is text.
var cases = map[string]struct {
	syntax Syntax
	text   string
	want   []Event
}{
	"Hermes":                {Hermes, "<tool_call>\n{\"name\": \"count\", \"arguments\": {\"n\":7}}\n</tool_call>\n<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>\n", twoCalls},
	"Llama":                 {Llama, `{"name": "count", "parameters": {"n":7}}; {"type": "function", "name": "now", "parameters": {}}`, twoCalls},
	"Llama's tag":           {Llama, `Sure. <|python_tag|>{"name": "now", "parameters": {}}`, join(text("Sure."), call("now", "{}"))},
	"Mistral's list":        {MistralList, `[TOOL_CALLS] [{"name": "count", "arguments": {"n":7}, "id": "a1b2c3d4e"}, {"name": "now", "arguments": {}}]`, twoCalls},
	"Mistral's names":       {MistralArgs, `[TOOL_CALLS]count[ARGS]{"n":7}[TOOL_CALLS]now[ARGS]{}`, twoCalls},
	"Mistral's ids":         {MistralID, `[TOOL_CALLS]count[CALL_ID]a1b2c3d4e[ARGS]{"n":7}[TOOL_CALLS]now{}`, twoCalls},
	"Qwen3-Coder":           {QwenXML, "<tool_call>\n<function=count>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>", join(call("count", `{"n": 7}`), call("now", "{}"))},
	"no opening tag":        {QwenXML, "Look:\n<function=now>\n</function>\n</tool_call>", join(text("Look:"), call("now", "{}"))},
	"JSON in XML":           {QwenXML, "<tool_call>\n<function=count>\n{\"n\":7}\n</function>\n</tool_call>", call("count", `{"n":7}`)},
	"types from the schema": {QwenXML, "<function=edit><parameter=text>\n7\n</parameter><parameter=note>\nNone\n</parameter><parameter=force>\nTrue\n</parameter><parameter=lines>\n[1]\n</parameter><parameter=id>\n12\n</parameter></function>", call("edit", `{"text": "7", "note": null, "force": true, "lines": [1], "id": "12"}`)},
	"a value kept whole":    {QwenXML, "<function=edit>\n<parameter=text>\n  \"é\" </parameter> x\n\n</parameter>\n</function>", call("edit", `{"text": "  \"é\" </parameter> x\n"}`)},
	"an empty value":        {QwenXML, "<function=edit>\n<parameter=text>\n\n</parameter>\n</function>", call("edit", `{"text": ""}`)},
	"a value cut off":       {QwenXML, "<function=edit>\n<parameter=text>\nhal", call("edit", `{"text": "hal`)},

	"Gemma":                    {Gemma, "<|channel>thought\nHm.\n<channel|>So <|tool_call>call:count{n:7}<tool_call|><|tool_call>call:now{}<tool_call|><|tool_response>made up", join(thought("Hm."), text("So"), call("count", `{"n": 7}`), call("now", "{}"))},
	"Gemma's values":           {Gemma, `<|tool_call>call:edit{text:<|"|>a"},\ <|"|>,my key:[None,true,-1.5,{<|"|>k<|"|>:[]},"j\n", bare word ]}<tool_call|>`, call("edit", `{"text": "a\"},\\ ", "my key": [null, true, -1.5, {"k": []}, "j\n", "bare word"]}`)},
	"Gemma cut off":            {Gemma, `<|tool_call>call:edit{lines:[1,<|"|>hal`, call("edit", `{"lines": [1, "hal`)},
	"Gemma, a bracket missing": {Gemma, `<|tool_call>call:count{n:7<tool_call|>`, call("count", `{"n": 7`)},
	"Gemma's tag in prose":     {Gemma, "<|tool_call>call:me maybe", nil},

	"harmony":                     {Harmony, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Say <|end|> now.\n<|end|>", join(thought("Hm."), text("Say <|end|> now.\n"))},
	"harmony's call":              {Harmony, `<|channel|>commentary<|message|>On it.<|end|><|start|>assistant<|channel|>commentary to=functions.count <|constrain|>json<|message|>{"n":7}<|call|>made up`, join(text("On it."), call("count", `{"n":7}`))},
	"harmony, recipient first":    {Harmony, ` to=functions.count<|channel|>commentary json<|message|>{"n":7}<|end|><|start|>assistant to=functions.now<|channel|>analysis<|message|>{}`, twoCalls},
	"harmony, a built-in tool":    {Harmony, "<|channel|>analysis to=python code<|message|>print(1)<|call|>", call("python", "print(1)")},
	"harmony thinks again":        {Harmony, "<|channel|>analysis<|message|>a<|end|><|channel|>commentary<|message|>b<|end|><|channel|>analysis<|message|>c<|end|><|channel|>final<|message|>d", join(thought("a"), text("b"), thought("\n\nc"), text("\n\nd"))},
	"harmony, a header unended":   {Harmony, "<|channel|>final Hello there", text(" Hello there")},
	"harmony, a header cut off":   {Harmony, "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>fin", thought("a")},
	"harmony goes on with a text": {Harmony, " and so to bed", nil},

	"all three":              {Hermes, "\n<think>\nHm.\n\nSo.\n</think>\n\nOn it 😀\n\n<tool_call>{\"name\": \"now\"}</tool_call>\nDone.", join(thought("Hm.\n\nSo."), text("On it 😀"), call("now", "{}"), text("\nDone."))},
	"arguments first":        {Hermes, `<tool_call>{"arguments": {"n":7}, "name": "count"}</tool_call>`, call("count", `{"n":7}`)},
	"arguments in a string":  {Hermes, `<tool_call>{"name": "count", "arguments": "{\"n\":7}"}</tool_call>`, call("count", `{"n":7}`)},
	"a tag in a string":      {Hermes, `<tool_call>{"name": "edit", "arguments": {"text": "}\"</tool_call>\\"}}</tool_call>`, call("edit", `{"text": "}\"</tool_call>\\"}`)},
	"slips with one meaning": {Hermes, "<tool_call>{\"name\": \"edit\", \"arguments\": {\"text\": \"a\nb \\d it\\'s\"}\n</tool_call>", call("edit", `{"text": "a\nb \\d it's"}`)},
	"a bracket missing":      {Hermes, `<tool_call>{"name": "count", "arguments": {"n":7</tool_call>`, call("count", `{"n":7`)},
	"a tool not offered":     {Hermes, `<tool_call>{"name": "fly", "arguments": {}}</tool_call>`, call("fly", "{}")},
	"no thoughts":            {Hermes, "<think>\n\n</think>\n\nHi", text("Hi")},
	"thinking cut off":       {Hermes, "<think>a </thin", thought("a </thin")},
	"a call in a thought":    {Hermes, `<think><tool_call>{"name": "now"}</think>`, thought(`<tool_call>{"name": "now"}`)},

	"half a tag":            {Hermes, " a <tool_ca b <tool_", nil},
	"a tag in prose":        {Hermes, "Write <tool_call> and then </tool_call>. \n", nil},
	"half a name":           {Hermes, `<tool_call>{"name": "cou`, nil},
	"a late think":          {Hermes, "The <think> tag</think>", nil},
	"JSON that is no call":  {Llama, `{"name": "Ada", "parameters": {"n": 7}}`, nil},
	"JSON with other keys":  {Llama, `{"name": "count", "age": 7}`, nil},
	"a call quoted":         {Llama, `Send {"name": "now", "parameters": {}}`, nil},
	"a marker in prose":     {MistralList, "[TOOL_CALLS] [are] special", nil},
	"a function in prose":   {QwenXML, "<function=fly> <tool_call><function=", nil},
	"no tools were offered": {NoCalls, `<tool_call>{"name": "now"}</tool_call>`, nil},
}

func TestRepliesCutAnywhere(t *testing.T) {
	for name, c := range cases {
		if c.want == nil {
			c.want = text(c.text)
		}
		cuts := [][]string{strings.Split(c.text, "")}
		for i := range c.text {
			cuts = append(cuts, []string{c.text[:i], c.text[i:]})
		}
		for _, pieces := range cuts {
			if got := parse(Options{Syntax: c.syntax, Tools: tools, Tags: tagsOf(c.syntax)}, pieces...); !reflect.DeepEqual(got, c.want) {
				t.Errorf("%s, as %q:\n got %v\nwant %v", name, pieces, got, c.want)
				break
			}
		}
	}
}

func TestThinkingThatThePromptBegan(t *testing.T) {
	for _, reply := range []string{"Hm.\n</think>\n\nYes", "<think>Hm.</think>Yes"} {
		if got := parse(Options{Tags: ThinkTags, Thinking: true}, reply); !reflect.DeepEqual(got, join(thought("Hm."), text("Yes"))) {
			t.Errorf("%q: %v", reply, got)
		}
	}
}

func TestNothingCertainIsHeldBack(t *testing.T) {
	p := NewParser(Options{Syntax: Hermes, Tools: tools, Tags: ThinkTags, SingleCall: true})
	for _, step := range []struct {
		push string
		want []Event
	}{
		{"<think>a</", thought("a")}, {"think>b <", text("b")}, {"3", text(" <3")},
		{`<tool_call>{"name": "edit", "arguments": {"text": "lo`, call("edit", `{"text": "lo`)},
		{`ng"}`, []Event{{Arguments, `ng"}`}}},
	} {
		if got := p.Push(step.push); !reflect.DeepEqual(got, step.want) {
			t.Errorf("after %q: got %v, want %v", step.push, got, step.want)
		}
	}
	if !p.Done() || p.End() != nil {
		t.Error("the reply goes on after its single call")
	}
}

func FuzzParser(f *testing.F) {
	for _, c := range cases {
		f.Add(uint8(c.syntax), c.text, false)
	}
	f.Fuzz(func(t *testing.T, syntax uint8, reply string, single bool) {
		reply = strings.ToValidUTF8(reply, "?")
		o := Options{Syntax: Syntax(syntax) % (Harmony + 1), Tools: tools, SingleCall: single}
		o.Tags = tagsOf(o.Syntax)
		tagged := o.Syntax != Harmony
		whole := parse(o, reply)
		if cut := parse(o, strings.Split(reply, "")...); !reflect.DeepEqual(whole, cut) {
			t.Fatalf("whole %v\ncut %v", whole, cut)
		}
		calls := 0
		for i, e := range whole {
			if e.Kind == Call {
				calls++
			}
			if !utf8.ValidString(e.Text) || e.Kind == Reasoning && i > 0 && tagged || e.Kind == Call && !ValidName(e.Text) ||
				e.Kind == Arguments && (i == 0 || whole[i-1].Kind != Call || e.Text[0] != '{' && tagged) {
				t.Fatalf("event %d of %v", i, whole)
			}
		}
		if calls == 0 && !strings.Contains(reply, o.Tags.Open) && (tagged || !strings.ContainsAny(reply, "<=")) && reply != "" && !reflect.DeepEqual(whole, text(reply)) || single && calls > 1 {
			t.Fatalf("%q became %v", reply, whole)
		}
	})
}

// FuzzArguments checks that any string reaches the tool as the model wrote it.
func FuzzArguments(f *testing.F) {
	f.Add("}\"\\ </tool_call>\n\t😀 [TOOL_CALLS]")
	f.Fuzz(func(t *testing.T, value string) {
		value = strings.ToValidUTF8(value, "?")
		object := `{"text": ` + Quote(value) + "}"
		replies := map[Syntax]string{
			Hermes: `<tool_call>{"name": "edit", "arguments": ` + object + "}</tool_call>", Llama: `{"name": "edit", "parameters": ` + object + "}",
			MistralList: `[TOOL_CALLS][{"name": "edit", "arguments": ` + object + "}]", MistralArgs: "[TOOL_CALLS]edit[ARGS]" + object,
		}
		replies[Harmony] = "<|channel|>commentary to=functions.edit<|message|>" + object
		if !strings.Contains(value, gemmaQuote) {
			replies[Gemma] = "<|tool_call>call:edit{text:" + gemmaQuote + value + gemmaQuote + "}<tool_call|>"
		}
		if !strings.Contains(value, paramClose) {
			replies[QwenXML] = "<function=edit>\n<parameter=text>\n" + value + "\n</parameter>\n</function>"
		}
		for syntax, reply := range replies {
			var got struct{ Text string }
			if events := parse(Options{Syntax: syntax, Tools: tools, Tags: tagsOf(syntax)}, reply); len(events) != 2 || json.Unmarshal([]byte(events[1].Text), &got) != nil || got.Text != value {
				t.Fatalf("%q became %v", reply, events)
			}
		}
	})
}
