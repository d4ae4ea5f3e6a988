package openai

import (
	"encoding/json/jsontext"
	"maps"
	"slices"

	"github.com/llmd/llmd/daemon/fault"
)

// others are the members of a request that no field has taken.
type others map[string]jsontext.Value

// unsupported has the options of OpenAI, vLLM, Aphrodite and llama.cpp that would
// change the answer, each with the values that turn it off. Front ends send those
// with every request.
var unsupported = map[string][]string{
	"audio": nil, "modalities": {`["text"]`}, "moderation": nil, "web_search_options": nil, "store": {"false"},
	"functions": nil, "function_call": {`"none"`}, "suffix": nil, "echo": {"false"},
	"images": nil, "image_data": nil, "multi_modal_data": {"{}"},

	"use_beam_search": {"false"}, "length_penalty": {"1"}, "early_stopping": {"false"}, "priority": {"0"},
	"add_special_tokens":     {"false"},
	"truncate_prompt_tokens": nil, "allowed_token_ids": nil, "prompt_embeds": nil, "prompt_logprobs": nil,
	"chat_template": nil, "documents": nil, "logits_processors": nil, "return_tokens_as_token_ids": {"false"},
	"guided_grammar": nil, "grammar": nil, "guided_whitespace_pattern": nil, "structural_tag": nil,

	"dynatemp_range": {"0"}, "dry_penalty_last_n": {"0", "-1"}, "repeat_penalty": {"1"}, "n_probs": {"0"},
	"tfs": {"1"}, "tfs_z": {"1"}, "eta_cutoff": {"0"}, "epsilon_cutoff": {"0"}, "smoothing_factor": {"0"}, "skew": {"0"},
	"mirostat": {"0"}, "mirostat_mode": {"0"}, "no_repeat_ngram_size": {"0"}, "temperature_last": {"false"},
	"sampler_priority": nil, "custom_token_bans": nil,
}

// ofChats are options of /v1/chat/completions that change the answer, and that some other route lacks.
var ofChats = map[string][]string{
	"n": {"1"}, "best_of": {"1"}, "max_tokens": nil, "max_completion_tokens": nil, "logprobs": {"false", "0"}, "top_logprobs": {"0"},
	"stop": nil, "stop_token_ids": nil, "ignore_eos": {"false"}, "include_stop_str_in_output": {"false"}, "skip_special_tokens": {"true"},
	"response_format": {`{"type":"text"}`}, "json_schema": {"{}"}, "structured_outputs": {"{}"}, "guided_json": {"{}"}, "guided_regex": nil, "guided_choice": nil,
	"tools": nil, "tool_choice": {`"none"`, `"auto"`}, "reasoning_effort": nil, "add_generation_prompt": {"true"}, "continue_final_message": {"false"},
}

// check refuses the options that llmd lacks, and those that the route does. It returns the rest: hints, and names that it does not know.
func (o others) check(routeLacks map[string][]string) (skipped []string, err error) {
	for _, name := range slices.Sorted(maps.Keys(o)) {
		off, known := unsupported[name]
		if !known {
			off, known = routeLacks[name]
		}
		if o[name].Kind() == 'n' {
			continue
		} else if !known {
			skipped = append(skipped, name)
			continue
		}
		value := o[name].Clone()
		if value.Canonicalize() != nil || !slices.Contains(append([]string{`""`, "[]"}, off...), string(value)) {
			return nil, fault.Unsupported.In(name, "llmd does not support %s on this route; leave it out", name)
		}
	}
	return skipped, nil
}
