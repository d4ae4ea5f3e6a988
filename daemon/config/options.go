package config

import (
	"cmp"
	"encoding/json"
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/tokenizer"
	"github.com/llmd/llmd/engine/plan"
)

// Auto leaves a choice to llmd, and Dummy is the load format of random weights.
const Auto, Dummy = "auto", "dummy"

// Options are a user's choices for a load. A zero is the default. The tags are
// the keys of the config file and of the state file, so they never change.
type Options struct {
	Device               string  `json:"device,omitzero"`
	GPUs                 []int   `json:"gpus,omitempty"`
	LoadFormat           string  `json:"load_format,omitzero"`
	DType                string  `json:"dtype,omitzero"`
	MaxModelLen          int     `json:"max_model_len,omitzero"`
	MaxNumSeqs           int     `json:"max_num_seqs,omitzero"`
	MaxNumBatchedTokens  int     `json:"max_num_batched_tokens,omitzero"`
	EnforceEager         bool    `json:"enforce_eager,omitzero"`
	GPUMemoryUtilization float64 `json:"gpu_memory_utilization,omitzero"`
	KVCacheMemory        Size    `json:"kv_cache_memory,omitzero"`
	KVCacheDType         string  `json:"kv_cache_dtype,omitzero"`
	Quantization         string  `json:"quantization,omitzero"`
	LoadIn8Bit           bool    `json:"load_in_8bit,omitzero"`
	LoadIn4Bit           bool    `json:"load_in_4bit,omitzero"`
	LoadInSmooth         bool    `json:"load_in_smooth,omitzero"`
	DeepSpeedFPBits      int     `json:"deepspeed_fp_bits,omitzero"`
	AllowQualityLoss     bool    `json:"allow_quality_loss,omitzero"`
	TensorParallelSize   int     `json:"tensor_parallel_size,omitzero"`
	PipelineParallelSize int     `json:"pipeline_parallel_size,omitzero"`
	NoPrefixCaching      Negated `json:"enable_prefix_caching,omitzero"`
	// ChatTemplate is Jinja source, which takes the place of the model's.
	ChatTemplate  string `json:"chat_template,omitzero"`
	TokenizerMode string `json:"tokenizer_mode,omitzero"`
	CPUMoE        Layers `json:"n_cpu_moe,omitzero"`
	// CPUMoEByDefault says that CPUMoE is a number from the config's defaults.
	CPUMoEByDefault bool `json:"-"`
}

// Over returns the options, with defaults in the place of those that are unset or auto.
func (o Options) Over(defaults Options) (merged Options, err error) {
	for _, choice := range []*string{&o.Device, &o.LoadFormat, &o.DType, &o.KVCacheDType, &o.TokenizerMode} {
		if strings.EqualFold(*choice, Auto) {
			*choice = ""
		}
	}
	for _, layer := range []Options{defaults.yieldTo(o), o} {
		text, err := json.Marshal(layer)
		if err != nil {
			return merged, fault.InvalidArgument.In("options", "an option is not a finite number: %w", err)
		}
		if err := json.Unmarshal(text, &merged); err != nil {
			return merged, fault.InvalidArgument.In("options", "%w", err)
		}
	}
	merged.CPUMoEByDefault = o.CPUMoEByDefault || o.CPUMoE == 0 && merged.CPUMoE > 0
	return merged, nil
}

// yieldTo drops the defaults that would contradict or outrank a user's choice of another key.
func (o Options) yieldTo(chosen Options) Options {
	if chosen.Quantization != "" || chosen.LoadIn8Bit || chosen.LoadIn4Bit || chosen.LoadInSmooth {
		o.Quantization, o.DeepSpeedFPBits, o.LoadIn8Bit, o.LoadIn4Bit, o.LoadInSmooth = "", 0, false, false, false
	}
	if strings.EqualFold(chosen.Device, string(plan.CPU)) {
		o.GPUs, o.GPUMemoryUtilization, o.CPUMoE = nil, 0, 0
	}
	if len(chosen.GPUs) > 0 {
		o.Device = ""
	}
	if chosen.GPUMemoryUtilization > 0 {
		o.KVCacheMemory = 0
	}
	return o
}

// Normalise checks the options that the daemon acts on, and spells them so that equal ones compare equal.
func (o *Options) Normalise() error {
	o.Device, o.LoadFormat = cmp.Or(strings.ToLower(o.Device), Auto), cmp.Or(strings.ToLower(o.LoadFormat), Auto)
	if o.LoadFormat == "safetensors" || o.LoadFormat == "bitsandbytes" || o.LoadFormat == "mistral" { // vLLM needs to be told
		o.LoadFormat = Auto
	}
	switch o.TokenizerMode = strings.ToLower(o.TokenizerMode); o.TokenizerMode {
	case "", Auto, "hf", "slow":
		o.TokenizerMode = ""
	case tokenizer.ModeMistral:
	default:
		return fault.InvalidArgument.In("tokenizerMode", "--tokenizer-mode %.50q is unknown; use auto or mistral", o.TokenizerMode)
	}
	switch kind := plan.Kind(o.Device); {
	case kind != Auto && kind != plan.CPU && kind != plan.CUDA:
		return fault.InvalidArgument.In("device", "--device %.50q is unknown; use auto, cpu or cuda", o.Device)
	case o.LoadFormat != Auto && o.LoadFormat != Dummy:
		return fault.Unsupported.In("loadFormat", "--load-format %.50q is not supported; use auto or dummy", o.LoadFormat)
	case kind == plan.CPU && o.GPUMemoryUtilization > 0:
		return fault.InvalidArgument.In("options", "--gpu-memory-utilization %g does not apply to a model on the CPU; size its cache with --kv-cache-memory", o.GPUMemoryUtilization)
	case len(o.GPUs) == 0:
		o.GPUs = nil
	case kind == plan.CPU:
		return fault.InvalidArgument.In("gpus", "--gpus contradicts --device cpu; leave one of them out")
	case len(o.GPUs) > MaxRanks:
		return fault.LimitExceeded.In("gpus", "--gpus names %d cards, and the limit is %d", len(o.GPUs), MaxRanks)
	}
	return nil
}

// Plan returns the options that the plan acts on.
func (o Options) Plan() plan.Options {
	return plan.Options{
		DType: o.DType, KVCacheDType: o.KVCacheDType, Quantization: o.Quantization,
		LoadIn8Bit: o.LoadIn8Bit, LoadIn4Bit: o.LoadIn4Bit, LoadInSmooth: o.LoadInSmooth,
		DeepSpeedFPBits: o.DeepSpeedFPBits, AllowQualityLoss: o.AllowQualityLoss,
		MaxModelLen: o.MaxModelLen, MaxSeqs: o.MaxNumSeqs, MaxStepTokens: o.MaxNumBatchedTokens,
		GPUMemoryUtilization: o.GPUMemoryUtilization, KVCacheBytes: int64(o.KVCacheMemory),
		TensorParallel: o.TensorParallelSize, PipelineParallel: o.PipelineParallelSize,
		Eager: o.EnforceEager, NoPrefixCaching: bool(o.NoPrefixCaching),
		CPUMoE: int(o.CPUMoE), CPUMoEByDefault: o.CPUMoEByDefault,
	}
}

// Negated is a switch that files spell the other way round.
type Negated bool

func (n Negated) MarshalJSON() ([]byte, error) { return json.Marshal(!bool(n)) }

func (n *Negated) UnmarshalJSON(data []byte) error {
	var on bool
	err := json.Unmarshal(data, &on)
	*n = Negated(!on)
	return err
}

// Layers is a number, which a file may also give as "auto".
type Layers int

func (l Layers) MarshalJSON() ([]byte, error) {
	if l == plan.AutoCPUMoE {
		return json.Marshal(Auto)
	}
	return json.Marshal(int(l))
}

func (l *Layers) UnmarshalJSON(data []byte) error {
	if strings.EqualFold(string(data), strconv.Quote(Auto)) {
		*l = plan.AutoCPUMoE
	} else if json.Unmarshal(data, (*int)(l)) != nil {
		return errors.New(`it must be a number of layers, or "auto"`)
	}
	return nil
}

// Size is a number of bytes, which a file may also give as "1.5GiB".
type Size int64

// bareCapital is a unit that vLLM reads as binary: 4G is 4GiB, and 4g is 4GB.
var bareCapital = regexp.MustCompile(`[KMGT]$`)

func (s *Size) UnmarshalJSON(data []byte) error {
	var text string
	if json.Unmarshal(data, &text) != nil {
		return json.Unmarshal(data, (*int64)(s))
	}
	bytes, err := humanize.ParseBytes(bareCapital.ReplaceAllString(text, "${0}iB"))
	if err != nil || bytes > math.MaxInt64 || strings.Contains(text, ",") { // 1,5GiB would be read as 15
		return errors.New(`it must be a size, such as "512MiB" or "1.5GiB"`)
	}
	*s = Size(bytes)
	return nil
}

// Duration is a time that files give as "30m", or as a number of seconds.
type Duration time.Duration

// Seconds converts a number, and makes one that is out of range negative, which means for ever.
func Seconds(n float64) Duration {
	if n >= 0 && n < math.MaxInt32 {
		return Duration(n * float64(time.Second))
	}
	return Duration(-time.Second)
}

func (d Duration) MarshalJSON() ([]byte, error) { return json.Marshal(time.Duration(d).String()) }

func (d *Duration) UnmarshalJSON(data []byte) error {
	var seconds float64
	if json.Unmarshal(data, &seconds) == nil {
		*d = Seconds(seconds)
		return nil
	}
	parsed, err := time.ParseDuration(strings.Trim(string(data), `"`))
	if err != nil {
		return errors.New(`it must be a time, such as "90s" or "30m"`)
	}
	*d = Duration(parsed)
	return nil
}
