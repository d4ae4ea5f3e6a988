package e2e

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/llmd/llmd/ctl/client"
)

// smallAs gives the small shape another model_type, and that family's keys.
func smallAs(family string) string { return strings.Replace(smallShape, `"qwen2"`, family, 1) }

func TestAMixtureOfExpertsResumesBitForBitFromItsImage(t *testing.T) {
	d := newHome(t).start()
	d.resumesBitForBit(d.writeModel("m", smallAs(`"mixtral", "num_local_experts": 6`), 1, nil), "")
}

// A new worker has to rebuild recurrent states, windows that have moved on, and shared caches.
func TestEveryKindOfLayerResumesBitForBit(t *testing.T) {
	const windowed = `"head_dim": 64, "sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]`
	for name, family := range map[string]string{
		"qwen3.5": `"qwen3_5_text", "head_dim": 64, "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
			"linear_key_head_dim": 32, "linear_value_head_dim": 32`,
		"gpt-oss": `"gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, ` + windowed,
		"gemma3":  `"gemma3_text", ` + windowed,
		"gemma4": `"gemma4_text", "head_dim": 64, "global_head_dim": 128, "sliding_window": 40, "layer_types": ["full_attention", "full_attention"],
			"num_kv_shared_layers": 1, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 1003`,
		"phi3": `"phi3", "sliding_window": 40, "partial_rotary_factor": 0.75`,
	} {
		t.Run(name, func(t *testing.T) {
			d, dir := newHome(t).start(), t.TempDir()
			d.ok(os.WriteFile(filepath.Join(dir, "config.json"), []byte(smallAs(family)), 0o600))
			d.resumesBitForBit(dir, "dummy")
		})
	}
}

// resumesBitForBit loads a model, deletes its folder, and kills its worker under some streams.
func (d *daemon) resumesBitForBit(dir, loadFormat string) {
	const streams, tokens = 8, 200
	d.load(client.LoadRequest{Model: dir, Options: client.LoadOptions{LoadFormat: loadFormat, MaxNumSeqs: 6, MaxNumBatchedTokens: 64}})
	want := d.together(streams, tokens, nil)
	d.ok(os.RemoveAll(dir))

	for before := d.model(); d.model().Restarts == before.Restarts; {
		moment := d.model().Usage.CompletionTokens + tokens
		got := d.together(streams, tokens, func(running func() bool) {
			d.eventually("the streams are under way", func() bool { return d.model().Usage.CompletionTokens >= moment })
			if running() {
				_ = syscall.Kill(before.Workers[0].PID, syscall.SIGKILL) // the last round may have ended as it died
			}
		})
		if !reflect.DeepEqual(got, want) {
			d.Fatalf("the streams are\n%v\nand undisturbed they are\n%v", got, want)
		}
	}
}
