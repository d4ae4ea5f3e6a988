package daemon

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/ctl/client"
	"github.com/llmd/llmd/schema/wire"
)

// saysHi is a chat request with more members.
func saysHi(more ...string) string {
	return "{" + strings.Join(append([]string{`"messages": [{"role": "user", "content": "hi"}]`}, more...), ", ") + "}"
}

// chatSum is what a client makes of one choice, streamed or not.
type chatSum struct {
	Reasoning, Text, Reason string
	// Calls have a name and then the arguments.
	Calls []string
}

// sumChat adds up chunks, or reads one whole response.
func sumChat(t testing.TB, chunks ...node) (sum chatSum) {
	t.Helper()
	var ids []string
	for _, chunk := range chunks {
		for _, choice := range chunk.at("choices").list() {
			part := choice.at("delta")
			if part.value == nil {
				part = choice.at("message")
			}
			sum.Reasoning += part.at("reasoning_content").text()
			sum.Text += part.at("content").text()
			sum.Reason += choice.at("finish_reason").text()
			for _, call := range part.at("tool_calls").list() {
				if id := call.at("id").text(); id != "" && !slices.Contains(ids, id) {
					ids, sum.Calls = append(ids, id), append(sum.Calls, "")
				}
				if index := call.at("index"); index.value != nil {
					index.is(t, fmt.Sprint(len(ids)-1))
				}
				sum.Calls[len(ids)-1] += call.at("function.name").text() + call.at("function.arguments").text()
			}
		}
	}
	return sum
}

// play runs one chat on a script, cut into reports of the lengths that cut chooses.
func play(r *rig, w *worker, stream bool, tokens []int32, cut func() int, more ...string) chatSum {
	r.Helper()
	wait := r.post(chatPath, saysHi(append(more, fmt.Sprint(`"stream": `, stream))...))
	id := w.expectAdd().ID
	for left := tokens; len(left) > 0; {
		n, finish := min(cut(), len(left)), wire.Unfinished
		if last := left[n-1]; last == eos || last == otherEOS {
			finish = wire.FinishStop
		} else if n == len(left) {
			finish = wire.FinishLength
		}
		w.emit(id, finish, left[:n]...)
		left = left[n:]
	}
	if !stream {
		return sumChat(r, wait().json())
	}
	events := wait().events()
	equal(r, "the last event", events[len(events)-1].text(), "[DONE]")
	return sumChat(r, events...)
}

// expectAdd passes over the cancels that a stop string may have caused.
func (w *worker) expectAdd() wire.Command {
	for {
		if len(w.pending) == 0 {
			w.pending = must(w.conn.Receive()).(*wire.Batch).Commands
		}
		if w.pending[0].Verb != wire.Cancel {
			return w.expect(wire.Add)
		}
		w.pending = w.pending[1:]
	}
}

const twoTools = `"tools": [{"type": "function", "function": {"name": "f"}}, {"type": "function", "function": {"name": "g"}}]`

func servingTools(t testing.TB) (*rig, *worker) {
	r := webRig(t, "")
	r.boot()
	template := string(must(os.ReadFile("../packaging/clients/tools.jinja"))) + "{# <think></think> #}"
	return r, r.load(client.LoadRequest{Model: tiny().write(t), Options: client.LoadOptions{ChatTemplate: template}})
}

func TestChatAnswersStreamedOrNot(t *testing.T) {
	r, w := servingTools(t)
	n := bytesOf("N")[0]
	calls := "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\":7}}\n</tool_call>\n<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>"
	for _, c := range []struct {
		option string
		emits  []int32
		want   chatSum
	}{
		{`"n": 1`, []int32{five, otherEOS}, chatSum{Text: "five", Reason: "stop"}},
		{`"n": 1`, bytesOf("😀"), chatSum{Text: "😀", Reason: "length"}},
		{`"n": 1`, bytesOf("\xf0\x9f"), chatSum{Text: "\uFFFD", Reason: "length"}},
		{`"stop": "END"`, []int32{pieceAE, n, pieceDB}, chatSum{Text: "a ", Reason: "stop"}},
		{`"stop": ["END"]`, []int32{pieceAE, n, eos}, chatSum{Text: "a EN", Reason: "stop"}},
		{`"stop": "END", "include_stop_str_in_output": true`, []int32{pieceAE, n, pieceDB}, chatSum{Text: "a END", Reason: "stop"}},
		{`"skip_special_tokens": false`, []int32{bos, five}, chatSum{Text: "<s>five", Reason: "length"}},
		{twoTools, append(bytesOf(calls), eos), chatSum{Calls: []string{`f{"n":7}`, "g{}"}, Reason: "tool_calls"}},
		{twoTools, append(bytesOf("a <tool_c"), eos), chatSum{Text: "a <tool_c", Reason: "stop"}},
		{twoTools, append(bytesOf("<think>hm</think>so"), eos), chatSum{Reasoning: "hm", Text: "so", Reason: "stop"}},
	} {
		for _, stream := range []bool{false, true} {
			equal(t, c.option, play(r, w, stream, c.emits, func() int { return 1 }, c.option), c.want)
		}
	}
}

func TestChatDeltasAddUpToTheWholeAnswer(t *testing.T) {
	r, w := servingTools(t)
	pieces := []string{"<think>", "</think>", "<tool_call>", "</tool_call>", `{"name": "f", "arguments": `, `{"a": "é"}`, "}", "\n", " ", "x", "EN", "D", "😀", "\xf0", "<"}
	random := rand.New(rand.NewPCG(5, 0))
	for range 60 {
		var script string
		for range 1 + random.IntN(10) {
			script += pieces[random.IntN(len(pieces))]
		}
		tokens := append(bytesOf(script), []int32{eos, five}[random.IntN(2)])
		whole := play(r, w, false, tokens, func() int { return len(tokens) }, twoTools, `"stop": "END"`)
		equal(t, script, play(r, w, true, tokens, func() int { return 1 + random.IntN(6) }, twoTools, `"stop": "END"`), whole)
	}
}

func TestHTTPGivesTheWorkerWhatTheSocketDoes(t *testing.T) {
	r, w := servingHTTP(t)
	wait := r.start(client.GenerateRequest{Input: client.Input{Messages: []client.Message{client.TextMessage("user", "hi")}}, Sampling: client.Sampling{Seed: new(int64(5))}})
	want := w.answer(eos)
	must(wait())
	equal(t, "the model's own temperature", want.Sampling.Temperature, 0.6)
	for path, body := range map[string]string{
		chatPath:        saysHi(`"seed": 5.0, "temperature": null, "top_logprobs": null, "max_tokens": 1000000`),
		completionsPath: `{"prompt": "hi>", "seed": 5, "max_tokens": null}`,
	} {
		answered := r.post(path, body)
		got := w.answer(eos)
		equal(t, "status", answered().StatusCode, http.StatusOK)
		if got.Salt == want.Salt {
			t.Error("a client of HTTP shares the cache of the socket's user")
		}
		got.Salt = want.Salt
		equal(t, path, got, want)
	}
	r.fetch("POST /tokenize", saysHi()).json().is(t, `{"count": 4, "max_model_len": 8192, "tokens": [1, 114, 115, 72]}`)
	r.fetch("POST /tokenize", `{"prompt": "h", "add_special_tokens": false}`).json().at("tokens").is(t, `[114]`)
	r.fetch("POST /detokenize", `{"tokens": [1, 114]}`).json().is(t, `{"prompt": "<s>h"}`)
}

func TestAChatReachesTheTemplateAsItWasWritten(t *testing.T) {
	r := webRig(t, "")
	r.boot()
	template := `{% for t in tools or [] %}{{ t.function.parameters | tojson }}<tool_call>{% endfor %}{% for m in messages %}` +
		`{% if m.role == "system" and not loop.first %}{{ raise_exception("one system message") }}{% endif %}{% if m.role != "User" %}{{ m.content }}{% endif %}|{% endfor %}{{ extra }}`
	r.load(client.LoadRequest{Model: tiny().write(t), Options: client.LoadOptions{ChatTemplate: template}})
	render := func(body string) string {
		return r.fetch("POST /detokenize", fmt.Sprintf(`{"tokens": %v}`, r.fetch("POST /tokenize", body).json().at("tokens"))).json().at("prompt").text()
	}
	const schema = `{"z": "<&>", "a": {"type": ["string", "null"]}, "m": 1}`
	for range 100 {
		equal(t, "prompt", render(saysHi(`"chat_template_kwargs": {"extra": "!"}, "tools": [{"function": {"name": "f", "parameters": `+schema+`}}]`)), schema+"<tool_call>hi|!")
	}
	equal(t, "a role in capitals", render(`{"messages": [{"role": "User", "content": "hi"}]}`), "hi|")
	turn := func(role, a, b string) string {
		return fmt.Sprintf(`{"role": %q, "content": [{"type": "text", "text": %q}, {"type": "text", "text": %q}]}`, role, a, b)
	}
	got := render(`{"messages": [` + turn("system", "1", "2") + "," + turn("user", "3", "4") + "," + turn("system", "5", "6") + `]}`)
	equal(t, got, strings.Join(strings.FieldsFunc(got, func(c rune) bool { return c < '0' || c > '9' }), ""), "123456")
}

func TestCompletionsOfSeveralPromptsEchoTheirScores(t *testing.T) {
	r, w := servingHTTP(t)
	score := func(token int32, logprob float32) []wire.Logprob {
		return []wire.Logprob{{Scored: wire.Scored{Token: token, Logprob: logprob}, Top: []wire.Scored{{Token: nine, Logprob: -0.25}}}}
	}
	for _, stream := range []bool{false, true} {
		wait := r.post(completionsPath, fmt.Sprintf(`{"prompt": [[5, 9], [9, 5]], "n": 2, "echo": true, "logprobs": 1, "stream": %t}`, stream))
		var adds []wire.Command
		for range 4 {
			adds = append(adds, w.expect(wire.Add))
		}
		for _, add := range slices.Backward(adds) { // second choices end before the first bring the prompt's scores
			out := wire.Output{ID: add.ID, Tokens: bytesOf("\xf0"), Logprobs: score(firstByte+0xf0, -2), Finish: wire.FinishLength, CachedTokens: 1}
			if add.Request.PromptLogprobs {
				out.PromptLogprobs = score(add.Request.Prompt[1], -1)
			}
			w.send(&wire.Report{Outputs: []wire.Output{out}})
		}
		var choices []node
		if stream {
			for _, event := range wait().events() {
				choices = append(choices, event.at("choices").list()...)
			}
			slices.SortFunc(choices, func(a, b node) int { return strings.Compare(a.at("index").String(), b.at("index").String()) })
		} else {
			whole := wait().json()
			whole.at("usage").is(t, `{"prompt_tokens": 4, "completion_tokens": 4, "total_tokens": 8,
				"prompt_tokens_details": {"cached_tokens": 2}, "completion_tokens_details": {"reasoning_tokens": 0}}`)
			choices = whole.at("choices").list()
		}
		equal(t, "choices", len(choices), 4)
		choices[1].at("text").is(t, `"fivenine\ufffd"`)
		choices[3].is(t, `{"index": 3, "text": "ninefive\ufffd", "finish_reason": "length", "logprobs": {
			"tokens": ["nine", "five", "bytes:\\xf0"], "token_logprobs": [null, -1, -2], "text_offset": [0, 4, 8],
			"top_logprobs": [null, {"nine": -0.25, "five": -1}, {"nine": -0.25, "bytes:\\xf0": -2}]}}`)
	}
}

func TestBadOpenAIRequestsNameTheirField(t *testing.T) {
	r, w := servingHTTP(t)
	for _, c := range []struct{ path, body, param, says string }{
		{chatPath, ``, "", "JSON object"},
		{chatPath, `{"messages": [{"role": "user",]}`, "messages[0]", "not valid JSON"},
		{chatPath, `{"messages": []}`, "messages", "at least one"},
		{chatPath, `{"messages": [{"content": "hi"}]}`, "messages[0].role", "missing"},
		{chatPath, `{"messages": [{"role": "user", "content": 3}]}`, "messages[0].content", "a list of parts"},
		{chatPath, `{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}`, "messages[0].content[0]", "only text"},
		{chatPath, `{"messages": [{"role": "villain", "content": ""}]}`, "messages", "villain"},
		{chatPath, saysHi(`"temperature": "hot"`), "temperature", "number"},
		{chatPath, saysHi(`"top_p": 2, "stream": true`), "top_p", "top_p is 2"},
		{chatPath, saysHi(`"n": 1, "n": 2`), "n", "duplicate"},
		{chatPath, saysHi(`"top_k": 1.5`), "top_k", "whole number"},
		{chatPath, saysHi(`"n": 0`), "n", "from 1"},
		{chatPath, saysHi(`"max_completion_tokens": 0`), "max_completion_tokens", "at least 1"},
		{chatPath, saysHi(`"logprobs": true, "top_logprobs": 21`), "top_logprobs", "20"},
		{chatPath, saysHi(`"logprobs": 5`), "logprobs", "true or false"},
		{chatPath, saysHi(`"n": 2, "best_of": 3`), "best_of", "above n"},
		{chatPath, saysHi(`"banned_strings": [""]`), "banned_strings", "banned_strings has 0 bytes"},
		{chatPath, `{"messages": [{"role": "user", "content": "hi", "images": ["AA=="]}]}`, "messages[0].images", "only text"},
		{chatPath, `{"messages": [{"role": "user", "content": "hi"}], "images": ["AA=="]}`, "images", "does not support"},
		{"/v1/completions", `{"prompt": "hi", "image_data": [{"data": "AA=="}]}`, "image_data", "does not support"},
		{"/v1/completions", `{"prompt": "hi", "multi_modal_data": {"image": "AA=="}}`, "multi_modal_data", "does not support"},
		{chatPath, saysHi(`"tool_choice": "required", "tools": [{"function": {"name": "f", "parameters": {"type": "string"}}}]`), "tools", `the type "object"`},
		{completionsPath, `{"prompt": "a", "top_logprobs": 2}`, "top_logprobs", "on this route"},
		{completionsPath, `{"prompt": "a", ` + twoTools + `}`, "tools", "on this route"},
		{responsesPath, `{"input": "a", "json_schema": {"type": "null"}}`, "json_schema", "on this route"},
		{chatPath, saysHi(`"logit_bias": {"266": 1}`), "logit_bias", "266"},
		{chatPath, saysHi(`"logit_bias": {"a": 1}`), "logit_bias", `"a"`},
		{chatPath, saysHi(`"mirostat_mode": 2`), "mirostat_mode", "not support"},
		{chatPath, saysHi(`"tool_choice": "any"`), "tool_choice", "required"},
		{chatPath, saysHi(`"tools": [{"type": "web_search"}]`), "tools[0].type", "web_search"},
		{chatPath, saysHi(`"response_format": {"type": "yaml"}`), "response_format.type", "yaml"},
		{chatPath, saysHi(`"structured_outputs": {"grammar": "root ::= x"}`), "structured_outputs", "grammar"},
		{chatPath, saysHi(`"guided_regex": "a", "guided_choice": ["a"]`), "guided_choice", "guided_regex"},
		{completionsPath, `{}`, "prompt", "missing"},
		{completionsPath, `{"prompt": [1, "a"]}`, "prompt", "token ids"},
		{completionsPath, `{"prompt": [266]}`, "prompt", "266"},
		{completionsPath, `{"prompt": "a", "suffix": "b"}`, "suffix", "not support"},
		{completionsPath, `{"prompt": "` + strings.Repeat("a", 9000) + `"}`, "prompt", "maximum context length is 8192 tokens. However, your messages resulted in 9001 tokens"},
		{"/tokenize", `{}`, "prompt", "either"},
		{"/detokenize", `{"tokens": [266]}`, "tokens", "266"},
	} {
		r.rejected(r.fetch("POST "+c.path, c.body), http.StatusBadRequest, c.param, c.says)
	}

	// Options that are off pass, and what has no effect is named.
	wait := r.post(chatPath, "\ufeff"+saysHi(`"mirostat_mode": 0.0, "guided_json": {}, "suffix": "", "user": "me", "a\r\nb": 1`))
	w.answer(eos)
	equal(t, "skipped", wait().Header.Get("Llmd-Skipped"), "a??b, user")
}

func TestHTTPClientsChooseAmongKnownModels(t *testing.T) {
	folder := tiny().write(t)
	r := webRig(t, fmt.Sprintf("[models.resting]\nmodel = %q\nserved_model_name = ['org/alias']", folder))
	r.boot()
	card := r.fetch("GET /v1/models/org/alias", "").json()
	equal(t, "card", fmt.Sprint(card.at("root"), card.at("state"), card.at("max_model_len")), `"resting" "standby" 8192`)
	equal(t, "listed", len(r.fetch("GET /v1/models", "").json().at("data").list()), 2)
	for _, name := range []string{folder, "org/downloadable"} {
		r.rejected(r.fetch("POST "+chatPath, saysHi(fmt.Sprintf(`"model": %q`, name))), http.StatusNotFound, "model", "resting, org/alias")
	}

	wait := r.post(chatPath, saysHi(`"model": "org/alias"`))
	r.ready().answer(five, eos)
	got := wait().json()
	equal(t, "answer", []string{got.at("model").text(), sumChat(t, got).Text}, []string{"org/alias", "five"})

	_, err := r.Load(t.Context(), client.LoadRequest{Model: folder, Aliases: []string{"org/alias"}})
	r.refused(err, client.ErrAlreadyExists, "org/alias", "resting")
	r.load(client.LoadRequest{Model: folder, Aliases: []string{"short"}})
	r.shutdown()
	r.boot()
	equal(t, "aliases after a restart", r.model("tiny").Aliases, []string{"short"})
}

func TestOptionsThatMeanTheSame(t *testing.T) {
	r, w := servingTools(t)
	forcing := func(parameters string) string {
		return saysHi(`"seed": 1, "tool_choice": "required", "tools": [{"function": {"name": "f", "parameters": ` + parameters + `}}]`)
	}
	for _, c := range []struct{ path, body, plain string }{
		{completionsPath, `{"prompt": "a", "seed": 1, "max_completion_tokens": 99}`, `{"prompt": "a", "seed": 1, "max_tokens": 99}`},
		{chatPath, saysHi(`"seed": 1, "top_p": 0, "best_of": 1`), saysHi(`"seed": 1, "top_k": 1`)},
		{chatPath, forcing(`{"description": "anything"}`), forcing(`{"type": "object"}`)},
		{chatPath, forcing(`{ }`), forcing(`null`)},
	} {
		work := func(body string) []any {
			wait := r.post(c.path, body)
			got := w.answer(eos)
			equal(t, "status", wait().StatusCode, http.StatusOK)
			return []any{got.MaxTokens > 16, got.Sampling, got.Guidance}
		}
		equal(t, c.body, work(c.body), work(c.plain))
	}
}

func TestAMalformedChatTemplateFailsTheLoad(t *testing.T) {
	r := webRig(t, "")
	r.boot()
	_, err := r.Load(t.Context(), client.LoadRequest{Model: tiny().write(t), Options: client.LoadOptions{ChatTemplate: "{% if"}})
	r.refused(err, client.ErrInvalidArgument, "not valid Jinja")
}

func TestAnOverflowSuggestsOnlyAContextThatTheModelAllows(t *testing.T) {
	r := webRig(t, "")
	r.boot()
	r.load(client.LoadRequest{Model: tiny().write(t), Options: client.LoadOptions{MaxModelLen: 64}})
	for length, helps := range map[int]bool{64: true, contextLen - 1: true, contextLen: false} {
		_, err := r.Complete(t.Context(), client.GenerateRequest{Input: client.Input{TokenIDs: make([]int32, length)}})
		r.refused(err, client.ErrContextOverflow, "shorten the prompt")
		equal(t, err.Error(), strings.Contains(err.Error(), "--max-model-len"), helps)
	}
}
