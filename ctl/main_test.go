package main

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/llmd/llmd/ctl/internal/fake"
	"github.com/llmd/llmd/schema"
)

func init() { time.Local = time.UTC }

type outcome struct {
	status         int
	stdout, stderr string
}

// start serves a fake daemon where llmctl will find it, and hides the user's hub settings.
func start(t *testing.T, daemon *fake.Daemon) *fake.Daemon {
	t.Setenv("LLMD_SOCKET", daemon.Start(t).Socket)
	t.Setenv("HF_TOKEN", "secret")
	t.Setenv("HF_HUB_OFFLINE", "")
	t.Setenv("TRANSFORMERS_OFFLINE", "")
	return daemon
}

// llmctl runs a command line, whose arguments have no spaces.
func llmctl(ctx context.Context, line, stdin string) outcome {
	var stdout, stderr strings.Builder
	status := run(ctx, strings.Fields(line), strings.NewReader(stdin), &stdout, &stderr)
	return outcome{status, stdout.String(), stderr.String()}
}

func wantParts(t *testing.T, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("no %q in:\n%s", part, got)
		}
	}
}

func saying(text string, finish schema.FinishReason) *fake.Daemon {
	return &fake.Daemon{Answer: func(_ context.Context, _ schema.GenerateRequest, write func(...fake.Output) error) error {
		return write(fake.Output{Text: text, TokenIDs: []int32{1}, FinishReason: finish})
	}}
}

func TestFlagsReachTheDaemon(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	if err := errors.Join(os.MkdirAll("org/local", 0o700), os.MkdirAll("hf.co/org/here", 0o700)); err != nil {
		t.Fatal(err)
	}
	const userHi = `messages = [(role = "user", content = [(text = "hi")]` + noExtras + `)]`
	for _, test := range []struct {
		line, stdin string
		want        []string
	}{
		{
			line: `load org/tiny@v2 --name n --dry-run --device cuda --gpus 0,2 --dtype float16 --max_model_len 010
				--max-num-seqs 3 --max-num-batched-tokens 4 --enforce-eager --gpu-memory-utilization 0.5 --kv-cache-memory 2K
				--kv-cache-dtype fp8 -q awq -tp 5 -pp=6 --no-enable-prefix-caching --load-format dummy
				--deepspeed_fp_bits 6 --allow-quality-loss --load-in-4bit --n-cpu-moe Auto --pin --keep-alive 2m`,
			want: []string{`model = "org/tiny@v2", name = "n", options = (device = "cuda", gpus = [0, 2], dtype = "float16", ` +
				`maxModelLen = 10, maxNumSeqs = 3, maxNumBatchedTokens = 4, enforceEager = true, gpuMemoryUtilization = 0.5, ` +
				`kvCacheMemory = 2048, kvCacheDtype = "fp8", quantization = "awq", tensorParallelSize = 5, pipelineParallelSize = 6, ` +
				`disablePrefixCaching = true, loadFormat = "dummy", deepspeedFpBits = 6, allowQualityLoss = true, loadIn8bit = false, ` +
				`loadIn4bit = true, loadInSmooth = false, chatTemplate = "", tokenizerMode = "auto", nCpuMoe = -1), dryRun = true, hub = (token = "secret", offline = false), ` +
				`pin = true, keepAliveSeconds = (value = 120)`},
		},
		{line: "load org/tiny --load-in-8bit --keep-alive -1", want: []string{"loadIn8bit = true", "keepAliveSeconds = (value = -1)"}},
		{line: "load org/tiny --load-in-smooth", want: []string{"loadInSmooth = true", "keepAliveSeconds = (unset = void)"}},
		{line: "load org/local", want: []string{`model = "` + filepath.Join(dir, "org/local") + `"`, `token = ""`}},
		{line: "load hf.co/org/tiny:Q4_K_M", want: []string{`model = "org/tiny:Q4_K_M"`, `token = "secret"`}},
		{line: "load https://huggingface.co/org/local", want: []string{`model = "org/local"`}},
		{line: "load HF.co/org/tiny@refs/pr/1", want: []string{`model = "org/tiny@refs/pr/1"`}},
		{line: "load hf.co/tiny@refs/pr/1", want: []string{`model = "hf.co/tiny@refs/pr/1"`}},
		{line: "load hf.co/org/here", want: []string{`model = "` + filepath.Join(dir, "hf.co/org/here") + `"`}},
		{line: "load hf.com/org/tiny", want: []string{`model = "` + filepath.Join(dir, "hf.com/org/tiny") + `"`}},
		{line: "load ./missing", want: []string{`model = "` + filepath.Join(dir, "missing") + `"`}},
		{line: "pull org/tiny", want: []string{`pull(request = (model = "org/tiny", hub = (token = "secret"`}},
		{line: "unload tiny", want: []string{`unload(name = "tiny", now = false)`}},
		{line: "unload tiny --now", want: []string{`now = true`}},
		{line: "rm org/tiny", want: []string{`remove(name = "org/tiny")`}},
		{
			line: `gen hi -m n --system s --chat-template-kwargs {"z":1,"a":2} --max-tokens 9 --temperature 0 --top-k -1 --top-p 0.5
				--min-p 0.25 --repetition-penalty 2 --frequency-penalty 3 --presence-penalty -4 --logit-bias 7=-1 --logit-bias 2=1
				--seed 5 --stop a,b --stop -tp --stop-token-ids 1,2 --ignore-eos --logprobs 0 --prompt-logprobs 6 --json`,
			want: []string{
				`model = "n"`, `[(role = "system", content = [(text = "s")], `, `), (role = "user", content = [(text = "hi")], `, `:1,`,
				`sampling = (temperature = (value = 0), topK = (value = -1), topP = (value = 0.5), minP = (value = 0.25), ` +
					`repetitionPenalty = (value = 2), frequencyPenalty = (value = 3), presencePenalty = (value = -4), ` +
					`logitBias = [(tokenId = 2, bias = 1), (tokenId = 7, bias = -1)], seed = (value = 5), `,
				`maxTokens = (value = 9), ` +
					`stop = ["a,b", "-tp"], stopTokenIds = [1, 2], ignoreEos = true, logprobs = (value = 0), promptLogprobs = (value = 6)`,
			},
		},
		{line: "gen hi", want: []string{userHi, "temperature = (unset = void)", "seed = (unset = void)", "maxTokens = (unset = void)"}},
		{line: "gen -", stdin: "\ufeffhi\r\n\r\n", want: []string{userHi}},
		{line: "gen", stdin: "\xff\xfeh\x00i\x00", want: []string{userHi}},
		{line: "gen --raw", stdin: "hi\r\n", want: []string{`input = (text = "hi\r\n")`}},
		{line: "gen --token-ids [4,5]", want: []string{`input = (tokenIds = [4, 5])`}},
		{line: "tokenize hi --no-special-tokens", want: []string{`input = (text = "hi"), omitSpecialTokens = true`}},
		{line: "tokenize hi --chat", want: []string{userHi}},
		{line: "tokenize --decode", stdin: "1 2\r\n3\n", want: []string{`detokenize(`, `tokenIds = [1, 2, 3]`}},
	} {
		daemon := start(t, &fake.Daemon{})
		if got := llmctl(t.Context(), test.line, test.stdin); got.status != 0 {
			t.Errorf("%s: %+v", test.line, got)
			continue
		}
		wantParts(t, daemon.Calls()[0], test.want...)
	}
}

// Scripts depend on these keys.
func TestOutput(t *testing.T) {
	start(t, &fake.Daemon{Models: []string{"tiny"}})
	for line, want := range map[string]string{
		"gen hi": "Hello, world",
		"gen hi --json --logprobs 1": `{"text":"Hello, world","finish_reason":"stop","token_ids":[5,6,7],` +
			`"logprobs":[{"token_id":5,"token":"Hello","logprob":-0.5,"top_logprobs":[{"token_id":9,"token":"Hi","logprob":-0.25}]}],` +
			`"prompt_logprobs":[],"model":"tiny","prompt_token_ids":[1,2,3],"usage":{"prompt_tokens":3,"cached_tokens":0,"completion_tokens":3},` +
			`"seed":42,"timings":{"first_token_seconds":0.25,"total_seconds":1.5}}` + "\n",
		"status --json": `{"version":"v1.2.3","pid":100,"uptime_seconds":61.5,"models":[{"name":"tiny","source":"org/tiny",` +
			`"architecture":"LlamaForCausalLM","vocab_size":1003,"plan":{"devices":[{"device":"cuda:1","name":"L40S",` +
			`"total_bytes":51539607552,"free_bytes":42949672960}],"dtype":"bfloat16","max_model_len":2048,"max_num_seqs":8,` +
			`"max_num_batched_tokens":512,"prefix_caching":true,"cache_tokens":4096,"weight_bytes":4294967296,"buffer_bytes":536870912,` +
			`"cache_bytes":2147483648,"reserve_bytes":1073741824,"total_bytes":8053063680,"weight_bytes_per_token":3000000000,` +
			`"kv_cache_dtype":"int8","quantization":"awq"},` +
			`"kernels":"sm_89","notes":["The context is \u001b[1mshort."],` +
			`"quality":{"divergence":0.0125,"bound":0.5,"agreement":0.75,"tokens":256},"state":"ready","restarts":1,"running":2,"waiting":3,` +
			`"workers":[{"pid":101,"device":"cuda:1"}],"cache_tokens_used":1024,"usage":{"prompt_tokens":30,"cached_tokens":16,` +
			`"completion_tokens":20},"last_fault":{"time":"2026-01-01T00:01:00Z","cause":"killed","recovery_seconds":0.25},` +
			`"tokens_per_second":1200,"prompt_tokens_per_second":9000,"preemptions":5,"memory_bytes":7516192768,"pinned":true,` +
			`"keep_alive_seconds":600,"idle_seconds":4}],"gpus":[{"index":1,"name":"L40S","uuid":"GPU-1","compute_capability":"8.9",` +
			`"total_bytes":51539607552,"free_bytes":34359738368,"model_bytes":7516192768,"driver":"580.65","utilization":0.5,` +
			`"temperature_celsius":61,"power_watts":210,"power_limit_watts":350,"ecc_errors":null,` +
			`"xids":[{"code":31,"time":"2026-01-01T00:00:00Z","meaning":"a page fault"}]}],` +
			`"notes":[],"problems":[],"may_manage":true,"config_path":"/etc/llmd.toml"}` + "\n",
		"status": `llmd v1.2.3, pid 100, up 1m1s

MODEL  STATE  DEVICE  CONTEXT  MEMORY    CACHE  HITS  RUNNING  WAITING  TOKENS/S  RESTARTS
tiny   ready  cuda:1  2,048    7.00 GiB  25%    53%   2        3        1,200     1

GPU  NAME  CAPABILITY  MODELS    FREE      TOTAL     LOAD  TEMP  POWER      ECC  XIDS
1    L40S  8.9         7.00 GiB  32.0 GiB  48.0 GiB  50%   61 C  210/350 W  -    1

tiny
  Format: bfloat16; weights: awq; cache: int8.
  Quality: KL divergence 0.013, within the bound of 0.5; the same best token 75% of the time.
  It is pinned.
  It has been idle for 4s, and goes on standby at 10m0s.
  Last fault (2026-01-01 00:01:00, recovered in 0.25 s): killed
  The context is \u001b[1mshort.

GPU 1
  Xid 31 (2026-01-01 00:00:00): a page fault
`,
		"load org/tiny --dry-run": `tiny would fit. Nothing was loaded.

  model    LlamaForCausalLM, bfloat16
  device   cuda:1 (L40S)
  format   awq
  quality  KL divergence 0.013, within the bound of 0.5; the same best token 75% of the time
  kernels  sm_89
  context  2,048 tokens
  batch    up to 8 requests and 512 tokens a step
  weights   4.00 GiB
  buffers    512 MiB
  cache     2.00 GiB  for 4,096 tokens in int8
  reserve   1.00 GiB
  total     7.50 GiB  of 40.0 GiB free

Note: The context is \u001b[1mshort.
`,
		"list": `NAME      SIZE      MODIFIED             FROM          USED BY
org/tiny  4.00 GiB  2026-01-01 00:00:00  the hub       tiny
mine      1.00 MiB  2026-01-01 00:00:00  /models/mine  -
`,
		"list --json": `{"models":[{"name":"org/tiny","path":"/cache/tiny","source":"org/tiny","bytes":4294967296,` +
			`"modified":"2026-01-01T00:00:00Z","used_by":["tiny"]},{"name":"mine","path":"/imports/1","source":"/imports/1/mine",` +
			`"origin":"/models/mine","bytes":1048576,"modified":"2026-01-01T00:00:00Z","used_by":[]}]}` + "\n",
		"rm mine":                    "mine (1.00 MiB) is deleted.\n",
		"reload":                     "/etc/llmd.toml is in force.\n  tiny is new.\n",
		"reload --json":              `{"path":"/etc/llmd.toml","changes":["tiny is new."]}` + "\n",
		"pull org/tiny":              "/cache/tiny\n",
		"pull org/tiny --json":       `{"path":"/cache/tiny","commit":"abc123"}` + "\n",
		"tokenize hi":                "1 2 3\n",
		"tokenize hi --json":         `{"token_ids":[1,2,3],"max_model_len":2048}` + "\n",
		"tokenize --decode 1 --json": `{"text":"one two"}` + "\n",
		"version --json":             `{"llmctl":"` + ownVersion() + `","llmd":"v1.2.3"}` + "\n",
	} {
		if got := llmctl(t.Context(), line, ""); got != (outcome{stdout: want}) {
			t.Errorf("%s: got %+v\nwant %s", line, got, want)
		}
	}
}

func TestAFailureIsOneMessage(t *testing.T) {
	start(t, &fake.Daemon{
		Models:  []string{"a", "b"},
		Refusal: &fake.Refusal{Code: schema.ErrorCode_invalidArgument, Field: "topP", Message: "too \x1b[31mhigh"},
	})
	missing := filepath.Join(t.TempDir(), "none")
	for _, test := range []struct {
		line, stdin string
		status      int
		want        string
	}{
		{"gen hi --top-p 2", "", exitFailure, `--top-p: too \u001b[31mhigh`},
		{"status --socket " + missing, "", exitFailure, "no daemon is running at " + missing + "; start llmd"},
		{"chat", "", exitFailure, "choose one with -m: a, b"},
		{"bench -m c", "", exitFailure, `no loaded model is called "c"`},
		{"bench -m a", "", exitFailure, "needs a context of 4,097 tokens, and the model has 2,048; lower --prefill-tokens"},
		{"gen", "caf\xe9", exitFailure, "not UTF-8"},
		{"stauts", "", exitUsage, "did you mean status?"},
		{"load", "", exitUsage, "needs a MODEL; see 'llmctl load --help'"},
		{"load m --max-model-len 0", "", exitUsage, "from 1 to"},
		{"load m --gpu-memory-utilization 90", "", exitUsage, "at most 1"},
		{"load m --keep-alive soon", "", exitUsage, "such as 90s"},
		{"gen two words", "", exitUsage, "quote"},
		{"gen", "\n", exitUsage, "empty"},
		{"gen hi --temperature nan", "", exitUsage, "must be a number"},
		{"gen hi --raw --system s", "", exitUsage, "need the chat template"},
		{"gen hi --logprobs 1", "", exitUsage, "add --json"},
		{"gen hi --token-ids 1", "", exitUsage, "not both"},
		{"gen hi --logit-bias 1=1 --logit-bias 1=2", "", exitUsage, "already has a bias"},
		{"gen hi --chat-template-kwargs [1]", "", exitUsage, "JSON object"},
		{"tokenize --decode 1,x", "", exitUsage, `"x"`},
		{"bench --rows load", "", exitUsage, "needs a MODEL"},
		{"bench --rows speed", "", exitUsage, "the rows are load, decode"},
		{"bench --max-num-seqs 4", "", exitUsage, "--max-num-seqs is for a MODEL"},
	} {
		got := llmctl(t.Context(), test.line, test.stdin)
		if got.status != test.status || got.stdout != "" || strings.Count(got.stderr, "\n") != 1 || !strings.Contains(got.stderr, test.want) {
			t.Errorf("%s: got %+v, want %q", test.line, got, test.want)
		}
	}
}

func TestARefusalIsPutInTheCommandLinesTerms(t *testing.T) {
	for _, test := range []struct{ line, field, message, want string }{
		{"load nope", "model", "give an absolute path", `there is no file or folder "nope" here; for a model on the hub, write org/name`},
		{"load org/nope", "model", "the hub has no such model", "the hub has no such model"},
		{"tokenize --decode 9", "tokenIds", "tokenIds has token id 9", "the input has token id 9"},
		{"gen --token-ids 9", "tokenIds", "tokenIds has token id 9", "--token-ids has token id 9"},
	} {
		start(t, &fake.Daemon{Refusal: &fake.Refusal{Code: schema.ErrorCode_invalidArgument, Field: test.field, Message: test.message}})
		if got := llmctl(t.Context(), test.line, ""); got != (outcome{exitFailure, "", "llmctl: " + test.want + "\n"}) {
			t.Errorf("%s: got %+v, want %q", test.line, got, test.want)
		}
	}
}

func TestRedirectedOutputHasNoEscapeByte(t *testing.T) {
	start(t, &fake.Daemon{})
	for _, line := range []string{"load org/tiny", "pull org/tiny", "gen hi"} {
		if got := llmctl(t.Context(), line, ""); got.status != 0 || got.stdout == "" || strings.ContainsAny(got.stdout+got.stderr, "\x1b\r") {
			t.Errorf("%s: %+v", line, got)
		}
	}
}

func TestAPipeGetsTheExactText(t *testing.T) {
	const text = "a\r\n\x07\u009b<é>"
	start(t, saying(text, schema.FinishReason_stop))
	var decoded struct{ Text string }
	err := json.Unmarshal([]byte(llmctl(t.Context(), "gen hi --json", "").stdout), &decoded)
	if plain := llmctl(t.Context(), "gen hi", "").stdout; plain != text || decoded.Text != text {
		t.Errorf("got %q, and in JSON %q, %v", plain, decoded.Text, err)
	}
}

func TestGenSaysWhenTheContextCutsAnAnswerOff(t *testing.T) {
	start(t, saying("a", schema.FinishReason_length))
	for line, want := range map[string]bool{"gen hi": true, "gen hi --max-tokens 2": true, "gen hi --max-tokens 1": false} {
		if got := llmctl(t.Context(), line, ""); got.stdout != "a" || strings.Contains(got.stderr, "cut off") != want {
			t.Errorf("%s: %+v", line, got)
		}
	}
}

// noExtras ends a message that has only a role and text.
const noExtras = `, name = "", reasoning = "", toolCalls = [], toolCallId = ""`

func TestChatKeepsTheConversation(t *testing.T) {
	daemon := start(t, &fake.Daemon{Models: []string{"tiny"}})
	got := llmctl(t.Context(), "chat --system s", "\ufeffone\r\n\r\ntwo\r\n/clear\r\nthree\r\n/exit\r\nfour")
	calls := daemon.Calls()
	if got != (outcome{stdout: strings.Repeat("Hello, world\n", 3)}) || len(calls) != 3 {
		t.Fatalf("got %+v after %d calls", got, len(calls))
	}
	const system = `[(role = "system", content = [(text = "s")]), `
	wantParts(t, strings.ReplaceAll(calls[1], noExtras, ""), `model = "tiny"`, system+`(role = "user", content = [(text = "one")]), `+
		`(role = "assistant", content = [(text = "Hello, world")]), (role = "user", content = [(text = "two")])]`)
	wantParts(t, strings.ReplaceAll(calls[2], noExtras, ""), system+`(role = "user", content = [(text = "three")])]`)
}

func TestCompletionOffersTheLoadedModels(t *testing.T) {
	daemon := start(t, &fake.Daemon{Models: []string{"alpha", "beta"}})
	t.Setenv("LLMD_SOCKET", filepath.Join(t.TempDir(), "none"))
	for _, line := range []string{"unload a", "gen -m a"} {
		wantParts(t, llmctl(t.Context(), "__complete --socket "+daemon.Socket+" "+line, "").stdout, "alpha\nbeta\n")
	}
	for line, want := range map[string]string{"rm m": "mine\n", "load -q n": "nf4\n", "bench --kv-cache-dtype f": "fp8_e5m2\n"} {
		wantParts(t, llmctl(t.Context(), "__complete --socket "+daemon.Socket+" "+line, "").stdout, want)
	}
}

func TestParseLength(t *testing.T) {
	for text, want := range map[string]int{"8192": 8192, "32k": 32_000, "32K": 32_768, "1M": 1 << 20, "auto": 0, "-1": 0} {
		if got, err := parseLength(text); got != want || err != nil {
			t.Errorf("%s: got %d, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "K", "0", "-2", "1kK", "8,192", "2048M"} {
		if got, err := parseLength(text); err == nil {
			t.Errorf("%q became %d", text, got)
		}
	}
}

func TestParseSize(t *testing.T) {
	for text, want := range map[string]uint64{
		"1024": 1024, "4G": 4 << 30, "4g": 4e9, "4GB": 4e9, "1.5 GiB": 3 << 29, "512mib": 512 << 20,
		"": 0, "0": 0, "-1G": 0, "1,5GiB": 0, "G": 0, "4 gigs": 0, "99EiB": 0,
	} {
		if got, err := parseSize(text); got != want || (err == nil) != (want > 0) {
			t.Errorf("%q: got %d, %v", text, got, err)
		}
	}
}
