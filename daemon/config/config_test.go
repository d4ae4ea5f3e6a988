package config

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
)

const sample = `# A comment.
[defaults]
keep_alive = "30m"
enforce_eager = true
enable_prefix_caching = false

[limits]
request_size = "1M"
drain_timeout = 5

[models."org/big"]
model = "org/big@v2"
pin = true
Deepspeed-FP-Bits = 6
quantization = "deepspeedfp"
kv_cache_memory = "1.5GiB"
gpus = [1]
n-cpu-moe = "Auto"
[models.small]
model = "/models/small/"
enforce_eager = false
enable_prefix_caching = true
keep_alive = -1
`

func read(t *testing.T, text string) (File, error) {
	path := filepath.Join(t.TempDir(), "llmd.toml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return Read(path)
}

func TestAFileMeansTheSameHoweverItIsSaved(t *testing.T) {
	want, halfHour := Default(), Duration(30*time.Minute)
	want.Limits.RequestSize, want.Limits.DrainTimeout = 1<<20, Duration(5*time.Second)
	want.Defaults = Defaults{Options{EnforceEager: true, NoPrefixCaching: true}, &halfHour}
	want.Models["org/big"] = Model{Source: "org/big@v2", Pin: true, Defaults: Defaults{Options{
		Device: Auto, LoadFormat: Auto, GPUs: []int{1}, EnforceEager: true, NoPrefixCaching: true,
		Quantization: "deepspeedfp", DeepSpeedFPBits: 6, KVCacheMemory: 3 << 29, CPUMoE: -1,
	}, &halfHour}}
	want.Models["small"] = Model{Source: "/models/small", Defaults: Defaults{Options{Device: Auto, LoadFormat: Auto}, new(Seconds(-1))}}

	for name, text := range map[string]string{
		"clean":              sample,
		"CRLF and a BOM":     "\ufeff" + strings.ReplaceAll(sample, "\n", "\r\n"),
		"UTF-16":             "\xff\xfe" + strings.Join(strings.Split(sample, ""), "\x00") + "\x00",
		"no end to the line": "\n\n" + strings.TrimSpace(sample),
	} {
		if got, err := read(t, text); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: %v\ngot  %+v\nwant %+v", name, err, got, want)
		}
	}
}

func TestABadFileIsRefusedWithItsLine(t *testing.T) {
	for _, c := range []struct{ old, spoilt, says string }{
		{`pin = true`, `pin = yes`, ":13: this is not valid TOML"},
		{`pin = true`, "pin = true\npin = false", ":14: this is not valid TOML"},
		{`pin = true`, "pin = true\nPin = false", ":14: pin is set twice"},
		{`pin = true`, "pin =\u00a0true", `:13: this is not valid TOML: it has "\u00a0"`},
		{`"30m"`, `“30m”`, `:3: this is not valid TOML: it has "\u201c"`},
		{`pin = true`, `pin = "yes"`, `:13: "pin" must be true or false`},
		{`pin = true`, `pinned = true`, `:13: "pinned" is unknown here; the keys are allow_quality_loss,`},
		{`[limits]`, `[limit]`, `:7: "limit" is unknown`},
		{`[models.small]`, `[[models.small]]`, `:19: "small" must be a table`},
		{`[models.small]`, `[models." "]`, `:19: " " cannot be a model's name`},
		{`model = "/models/small/"`, ``, `:19: the model "small" has no source`},
		{`"/models/small/"`, `"~/small"`, `:20: "~/small" is neither an absolute path`},
		{`"30m"`, `"half an hour"`, `:3: "keep_alive" is wrong: it must be a time`},
		{`"1.5GiB"`, `"plenty"`, `:16: "kv_cache_memory" is wrong: it must be a size`},
		{`"1M"`, `"1G"`, `:8: request_size must be from 1KiB to 32MiB`},
		{`"Auto"`, `"all"`, `:18: "n-cpu-moe" is wrong: it must be a number of layers`},
		{`"Auto"`, `-7`, `:18: --n-cpu-moe -7 must be`},
		{`gpus = [1]`, `gpus = 1`, `:17: "gpus" must be a list`},
		{`gpus = [1]`, `device = "tpu"`, `:17: --device "tpu" is unknown`},
		{`gpus = [1]`, `gpu_memory_utilization = nan`, `:17: "gpu_memory_utilization" must be a finite number`},
		{`enforce_eager = true`, `quantization = "in4"`, `:4: --quantization "in4"`},
	} {
		if _, err := read(t, strings.Replace(sample, c.old, c.spoilt, 1)); err == nil || !strings.Contains(err.Error(), "llmd.toml"+c.says) {
			t.Errorf("%s: got %v, want %s", c.spoilt, err, c.says)
		}
	}
}

func TestDefaultsFillOnlyWhatIsUnset(t *testing.T) {
	got, err := Options{MaxModelLen: 5, GPUs: []int{1}, DType: Auto}.Over(Options{MaxModelLen: 9, GPUs: []int{2, 3}, DType: "half", NoPrefixCaching: true})
	if want := (Options{MaxModelLen: 5, GPUs: []int{1}, DType: "half", NoPrefixCaching: true}); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestDefaultsYieldToAChoiceOfAnotherKey(t *testing.T) {
	for _, c := range []struct{ chosen, defaults Options }{
		{Options{Quantization: "none"}, Options{LoadIn4Bit: true}},
		{Options{Quantization: "int8"}, Options{Quantization: "deepspeedfp", DeepSpeedFPBits: 6}},
		{Options{LoadIn4Bit: true}, Options{Quantization: "int8"}},
		{Options{Device: "CPU"}, Options{GPUs: []int{1}, GPUMemoryUtilization: 0.5}},
		{Options{GPUs: []int{1}}, Options{Device: "cpu"}},
		{Options{GPUMemoryUtilization: 0.5}, Options{KVCacheMemory: 1 << 30}},
	} {
		if got, err := c.chosen.Over(c.defaults); err != nil || !reflect.DeepEqual(got, c.chosen) {
			t.Errorf("%+v over %+v became %+v, %v", c.chosen, c.defaults, got, err)
		}
	}
}

func TestAModelsOwnNumberOfLayersIsNoDefault(t *testing.T) {
	for own, want := range map[string][2]any{"": {2, true}, "n-cpu-moe = 2": {2, false}, "n_cpu_moe = 0": {0, false}} {
		file, err := read(t, "[defaults]\nn_cpu_moe = 2\n[models.a]\nmodel = 'org/a'\n"+own)
		if err != nil {
			t.Fatal(err)
		}
		if got := file.Models["a"].Plan(); [2]any{got.CPUMoE, got.CPUMoEByDefault} != want {
			t.Errorf("with %q the options are %+v", own, got)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte(`models = {a = {model = "a/b", gpus = [[1]]}}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		if _, err := parse(text); err != nil && !strings.ContainsAny(err.Error()[:1], "123456789") {
			t.Errorf("%v has no line", err)
		}
	})
}

func TestAClusterThatCannotWorkIsRefused(t *testing.T) {
	short := filepath.Join(t.TempDir(), "secret")
	if err := os.WriteFile(short, []byte("hunter2          \n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for keys, says := range map[string]string{
		"nnodes = 2\nnode_rank = 2":                                        "from 0 to 1",
		"nnodes = 2\nmaster_addr = 'first:29501'":                          "with no port",
		"nnodes = 2\nmaster_addr = '[::1]'":                                "secret_file",
		"nnodes = 2\nmaster_addr = 'first'\nsecret_file = '" + short + "'": "at least 16 characters",
	} {
		if _, err := parse([]byte("[cluster]\n" + keys)); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%q: got %v, want %q", keys, err, says)
		}
	}
}
