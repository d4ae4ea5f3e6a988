package chat

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/daemon/reply"
	"github.com/llmd/llmd/daemon/tokenizer"
)

// openAIChat is a request as testdata/mistral/generate.py gave it to the judge.
type openAIChat struct {
	Tools    json.RawMessage
	Continue bool   `json:"continue_final_message"`
	Effort   string `json:"reasoning_effort"`
	Messages []struct {
		Role, Name, Reasoning string
		Content               json.RawMessage
		ToolCallID            string `json:"tool_call_id"`
		ToolCalls             []struct {
			ID       string
			Function struct{ Name, Arguments string }
		} `json:"tool_calls"`
	}
}

func (c openAIChat) request() Request {
	r := Request{Tools: c.Tools, ContinueFinal: c.Continue, Effort: c.Effort}
	for _, from := range c.Messages {
		m := Message{Role: from.Role, Name: from.Name, Reasoning: from.Reasoning, ToolCallID: from.ToolCallID}
		parts := make([]struct{ Text string }, 1)
		_, _ = json.Unmarshal(from.Content, &parts[0].Text), json.Unmarshal(from.Content, &parts) // it is one or the other
		for _, part := range parts {
			m.Parts = append(m.Parts, part.Text)
		}
		for _, call := range from.ToolCalls {
			m.ToolCalls = append(m.ToolCalls, ToolCall{call.ID, call.Function.Name, call.Function.Arguments})
		}
		r.Messages = append(r.Messages, m)
	}
	return r
}

// verdict has the checksums of the judge's ids, and 0 for what it refuses or cannot judge.
type verdict struct {
	Source, Name          string
	Members               map[string]json.RawMessage
	Config                json.RawMessage
	Texts, Decoded, Chats []uint32
}

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (v verdict) load(t *testing.T, from string) *tokenizer.Tokenizer {
	data, err := os.ReadFile(filepath.Join(from, v.Source))
	noError(t, err)
	if len(v.Members) > 0 {
		var file map[string]json.RawMessage
		noError(t, json.Unmarshal(data, &file))
		maps.Copy(file, v.Members)
		data, _ = json.Marshal(file)
	}
	dir := t.TempDir()
	noError(t, os.WriteFile(filepath.Join(dir, v.Name), data, 0o600))
	if v.Config != nil {
		noError(t, os.WriteFile(filepath.Join(dir, "tokenizer_config.json"), v.Config, 0o600))
	}
	tok, err := tokenizer.Load(dir, tokenizer.ModeAuto)
	noError(t, err)
	return tok
}

func checksum(ids []int32) uint32 {
	data, _ := binary.Append(nil, binary.LittleEndian, ids)
	return crc32.ChecksumIEEE(data)
}

func TestMistralMatchesItsLibraryTokenForToken(t *testing.T) {
	dir := cmp.Or(os.Getenv("LLMD_TEST_MISTRAL"), "testdata/mistral")
	var cases struct {
		Texts    []string
		Chats    []openAIChat
		Verdicts []verdict
	}
	data, err := os.ReadFile(filepath.Join(dir, "cases.json"))
	noError(t, err)
	noError(t, json.Unmarshal(data, &cases))
	for _, v := range cases.Verdicts {
		t.Run(v.Name, func(t *testing.T) {
			tok, judged := v.load(t, dir), 0
			for i, want := range v.Texts {
				if ids, err := tok.Encode(cases.Texts[i], true); err != nil || want != 0 && checksum(ids) != want {
					t.Errorf("text %d, %+.80q, is not %.100s: %v", i, cases.Texts[i], fmt.Sprint(ids), err)
				} else if text := tok.Decode(ids, true); v.Decoded != nil && crc32.ChecksumIEEE([]byte(text)) != v.Decoded[i] {
					t.Errorf("text %d, %+.80q, does not come back as %+.80q", i, cases.Texts[i], text)
				}
			}
			for i, want := range v.Chats {
				prompt, err := Mistral{tok.Mistral()}.Prompt(t.Context(), cases.Chats[i].request())
				noError(t, err)
				ids, err := tok.For("").EncodePieces(prompt.Pieces)
				if noError(t, err); want != 0 && checksum(ids) != want {
					t.Errorf("in version %d, chat %d is not %q", tok.Mistral().Version, i, prompt.Text)
				} else if want != 0 {
					judged++
				}
			}
			if t.Logf("%d texts and %d chats match", len(v.Texts), judged); judged < len(v.Chats)/6 {
				t.Error("the judge refused too many chats")
			}
		})
	}
}

func mistralOf(version int) Mistral {
	return Mistral{&tokenizer.Mistral{Version: version, Controls: map[string]int32{"[/THINK]": 1}, Efforts: []string{"none", "high"}}}
}

func TestMistralTakesWhatAgentsSend(t *testing.T) {
	const id = "call_0123456789"
	request := Request{Tools: json.RawMessage(`[{}]`), Messages: []Message{
		{Role: developer, Parts: []string{"rules"}},
		{Role: user, Parts: []string{"ask"}},
		{Role: assistant, Parts: []string{"wait"}, ToolCalls: []ToolCall{{id, "f.g", ""}}},
		{Role: tool, Parts: []string{"done"}, ToolCallID: id},
	}}
	const tools = "[AVAILABLE_TOOLS][{}][/AVAILABLE_TOOLS]"
	for _, c := range []struct {
		version int
		syntax  reply.Syntax
		want    string
	}{
		{1, reply.NoCalls, "<s>[INST] rules\n\nask [/INST]wait\n\nf.g()</s>[INST] done [/INST]"},
		{3, reply.MistralList, "<s>" + tools + "[INST]rules\n\nask[/INST]wait[TOOL_CALLS]" +
			`[{"name": "f.g", "arguments": {}, "id": "#"}]</s>[TOOL_RESULTS]{"content": "done", "call_id": "#"}[/TOOL_RESULTS]`},
		{11, reply.MistralID, "<s>[SYSTEM_PROMPT]rules[/SYSTEM_PROMPT]" + tools +
			"[INST]ask[/INST]wait[TOOL_CALLS]f.g[CALL_ID]#[ARGS]{}</s>[TOOL_RESULTS]#[TOOL_CONTENT]done[/TOOL_RESULTS]"},
	} {
		p, err := mistralOf(c.version).Prompt(t.Context(), request)
		if want := strings.ReplaceAll(c.want, "#", shortID(id)); err != nil || p.Text != want || p.Syntax != c.syntax || p.MayThink {
			t.Errorf("version %d: %v\n got %+v\nwant %q", c.version, err, p, want)
		}
	}
	if p, err := mistralOf(13).Prompt(t.Context(), request); err != nil || !p.MayThink || p.Tags != reply.MistralTags || p.Syntax != reply.MistralArgs {
		t.Errorf("version 13: %+v, %v", p, err)
	}
}

func TestMistralRefusesWhatItCannotWrite(t *testing.T) {
	ask := []Message{{Role: user}}
	for want, request := range map[string]Request{
		"no messages":        {},
		`no role "narrator"`: {Messages: []Message{{Role: "narrator"}}},
		"can be continued":   {Messages: ask, ContinueFinal: true},
		"use none or high":   {Messages: ask, Effort: "low"},
		"nested at most":     {Messages: ask, Tools: slices.Concat(slices.Repeat([]byte("["), 200), slices.Repeat([]byte("]"), 200))},
	} {
		if _, err := mistralOf(15).Prompt(t.Context(), request); !errors.Is(err, ErrBadRequest) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func FuzzRespell(f *testing.F) {
	f.Add(`{"a": [1.50, -0, 1e400, NaN, "NaN \u00e9"], "b": {}, "a": null}`)
	f.Add(`{"a"}`)
	f.Fuzz(func(t *testing.T, text string) {
		once, ok := respell(text)
		if twice, _ := respell(once); ok && twice != once {
			t.Errorf("%q became %q, and then %q", text, once, twice)
		}
		if finite := !strings.Contains(once, "NaN") && !strings.Contains(once, "Infinity"); ok && finite && !json.Valid([]byte(once)) {
			t.Errorf("%q became %q, which is not JSON", text, once)
		}
	})
}
