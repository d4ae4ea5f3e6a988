package main

import (
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// foreign is a flag of vLLM's or Aphrodite's that sets nothing here.
type foreign struct {
	// names are separated by spaces.
	names    string
	isSwitch bool
	// needless has the values that ask for what llmd does anyway. Others are refused.
	needless []string
	reason   string
}

var (
	anyValue = []string{"*"}
	whenOff  = []string{"false"}
)

const (
	inChunks  = "a prompt past --max-num-batched-tokens is always read in chunks"
	onlyServe = "several hosts serve a model through llmctl serve"
	ownLoop   = "llmd's engine has no such setting"
)

var foreignFlags = []foreign{
	{"trust-remote-code no-trust-remote-code", true, anyValue, "llmd runs no code of a model's"},
	{"worker-use-ray engine-use-ray", true, anyValue, "llmd starts its own workers"},
	{"distributed-executor-backend", false, anyValue, "llmd starts its own workers"},
	{"enable-chunked-prefill", true, []string{"true"}, inChunks},
	{"no-enable-chunked-prefill", true, whenOff, inChunks},
	{"enable-auto-tool-choice enable-reasoning", true, anyValue, "the chat template says how tool calls and reasoning are written"},
	{"tool-call-parser reasoning-parser chat-template-content-format", false, anyValue, "the chat template says how tool calls, reasoning and content are written"},
	{"config-format", false, []string{"auto", "hf", "mistral"}, "llmd reads config.json or params.json, whichever has its weights"},
	{"generation-config", false, []string{"auto"}, "sampling defaults come from the model's generation_config.json"},
	{"task runner", false, []string{"auto", "generate"}, "llmd only generates text"},
	{"limit-mm-per-prompt", false, anyValue, "llmd reads only text"},
	{"language-model-only", true, anyValue, "llmd reads only text"},
	{"no-enforce-eager", true, []string{"true"}, "CUDA graphs are on, unless --enforce-eager or the daemon's config turns them off"},
	{"attention-backend compilation-config", false, anyValue, "llmd has its own kernels"},
	{"swap-space preemption-mode", false, anyValue, "a preempted request is computed again, from the prefix cache where it can be"},
	{"guided-decoding-backend", false, anyValue, "structured output is built in"},
	{"block-size num-scheduler-steps max-seq-len-to-capture max-context-len-to-capture max-parallel-loading-workers api-server-count", false, anyValue, ownLoop},
	{"async-scheduling use-v2-block-manager disable-custom-all-reduce disable-frontend-multiprocessing disable-async-output-proc", true, anyValue, ownLoop},
	{"disable-log-requests no-enable-log-requests disable-log-stats disable-uvicorn-access-log", true, anyValue, "llmd logs no prompts and no running figures"},
	{"uvicorn-log-level max-log-len", false, anyValue, "llmd logs no prompts and no running figures"},
	{"enable-prompt-tokens-details enable-request-id-headers", true, anyValue, "every answer has its cached tokens and its id"},
	{"max-logprobs", false, anyValue, "llmd has its own limit, and refuses a request past it"},

	{"seed", false, []string{"0"}, "each request brings its own seed, or gets a random one"},
	{"data-parallel-size", false, []string{"1"}, "a model has one copy; load it under another --name for a second"},
	{"nnodes", false, []string{"1"}, onlyServe},
	{"node-rank", false, []string{"0"}, onlyServe},
	{"master-addr master-port", false, nil, onlyServe},
	{"enable-expert-parallel", true, whenOff, "llmd splits a model by -tp and -pp only"},
	{"cpu-offload-gb", false, []string{"0"}, "-q makes the weights smaller, and --n-cpu-moe keeps experts in RAM"},
	{"num-gpu-blocks-override", false, nil, "--kv-cache-memory sets the cache's size"},
	{"enable-lora", true, whenOff, "llmd has no adapters; merge one into its model"},
	{"lora-modules max-loras max-lora-rank", false, nil, "llmd has no adapters; merge one into its model"},
	{"speculative-config speculative-model num-speculative-tokens", false, nil, "llmd has no speculative decoding"},
	{"tokenizer tokenizer-revision", false, nil, "the tokenizer is the one in the model's folder"},
	{"rope-scaling rope-theta hf-overrides", false, nil, "the model's config.json decides; edit a copy of it"},
	{"override-generation-config", false, nil, "the model's generation_config.json decides; edit a copy of it"},
	{"ssl-keyfile ssl-certfile ssl-ca-certs root-path", false, nil, "llmd serves plain HTTP at the root; put a reverse proxy in front of it"},
	{"default-chat-template-kwargs", false, nil, "send chat_template_kwargs in each request, or set the variables in a --chat-template"},
	{"allow-credentials", true, whenOff, "llmd takes keys, and no cookies"},
	{"launch-kobold-api", true, whenOff, "llmd has OpenAI's and Anthropic's APIs only"},
	{"config", false, nil, "llmctl reads no file of flags; give them on the command line"},
}

// cachingFlags turn on what is on by default.
var cachingFlags = []string{"enable-prefix-caching", "context-shift"}

// addForeignFlags lets a verb take a whole command line of vLLM's. Before the verb
// runs, each of them is either reported as needless or refused.
func (a *app) addForeignFlags(cmd *cobra.Command) {
	flags, byName := cmd.Flags(), map[string]foreign{}
	for _, f := range foreignFlags {
		for name := range strings.FieldsSeq(f.names) {
			if flags.Lookup(name) != nil { // the verb has a meaning of its own for it
				continue
			} else if byName[name] = f; f.isSwitch {
				flags.Bool(name, false, "")
			} else {
				flags.String(name, "", "")
			}
			flags.Lookup(name).Hidden = true
		}
	}
	// It runs before the arguments are counted: a refused flag's further values would pass for some.
	checkArgs := cmd.Args
	cmd.Args = func(cmd *cobra.Command, args []string) (err error) {
		var notes []string
		flags.Visit(func(flag *pflag.Flag) {
			f, isForeign := byName[flag.Name]
			switch value := strings.ToLower(flag.Value.String()); {
			case slices.Contains(cachingFlags, flag.Name) && !givenTrue(flags, "no-enable-prefix-caching"):
				notes = append(notes, "--"+flag.Name+" is needless here: prefix caching is on, unless the daemon's config turns it off.")
			case !isForeign:
			case slices.Equal(f.needless, anyValue) || slices.Contains(f.needless, value):
				notes = append(notes, "--"+flag.Name+" is needless here: "+f.reason+".")
			case f.needless == nil || f.isSwitch && value == "true":
				err = usagef("--%s is not supported: %s", flag.Name, f.reason)
			default:
				err = usagef("--%s %.50s is not supported: %s", flag.Name, value, f.reason)
			}
		})
		if err == nil {
			err = checkArgs(cmd, args)
		}
		if err == nil && notes != nil {
			a.sayNotes(notes...)
		}
		return err
	}
}

func givenTrue(flags *pflag.FlagSet, name string) bool {
	return flags.Lookup(name).Value.String() == "true"
}
