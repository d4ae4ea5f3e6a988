package plan

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/quant"
)

// Options are a user's choices for a load. A zero leaves the choice to the plan.
type Options struct {
	DType, KVCacheDType, Quantization string
	// These are other engines' ways to say Quantization.
	LoadIn8Bit, LoadIn4Bit, LoadInSmooth bool
	DeepSpeedFPBits                      int
	// AllowQualityLoss loads a model whose check at load is past its bound.
	AllowQualityLoss bool
	// MaxModelLen, MaxSeqs and MaxStepTokens are --max-model-len, --max-num-seqs and --max-num-batched-tokens.
	MaxModelLen, MaxSeqs, MaxStepTokens int
	// GPUMemoryUtilization is the share of the card's whole memory that the model
	// may hold. The cache takes what is left of it, unless KVCacheBytes is set.
	// Both hold for each device of a split model: ranks on one card share the first, and each has the second.
	GPUMemoryUtilization             float64
	KVCacheBytes                     int64
	TensorParallel, PipelineParallel int
	Eager, NoPrefixCaching           bool
	// CPUMoE is the number of layers whose experts stay in RAM, or [AutoCPUMoE].
	CPUMoE int
	// CPUMoEByDefault says that the number was not given for this model, so it holds only for experts on a card.
	CPUMoEByDefault bool `json:"-"`
}

// OptionError reports an option that is invalid, or that this model or device cannot honour.
type OptionError struct {
	// Flag is the option as the command line spells it, with its value.
	Flag    string
	Problem string
}

func (e *OptionError) Error() string { return e.Flag + " " + e.Problem }

func refuse(flag string, value any, format string, args ...any) error {
	if text, ok := value.(string); ok {
		value = fmt.Sprintf("%.50q", text)
	}
	return &OptionError{fmt.Sprint(flag, " ", value), fmt.Sprintf(format, args...)}
}

// Limits on options, well above what is of use.
const (
	mostSeqs       = 4096
	mostStepTokens = 1 << 17
	// MostRanks bounds the tensor size times the pipeline size.
	MostRanks = 64
)

// Validate returns an [*OptionError] for options that are wrong whatever the model and the device.
func (o Options) Validate() error {
	_, knownDType := dtypes[strings.ToLower(o.DType)]
	_, denseCache := dtypes[strings.ToLower(o.KVCacheDType)]
	switch {
	case o.MaxModelLen < 0 || o.MaxModelLen == 1:
		return refuse("--max-model-len", o.MaxModelLen, "must be at least 2")
	case o.MaxSeqs < 0 || o.MaxSeqs > mostSeqs:
		return refuse("--max-num-seqs", o.MaxSeqs, "must be from 1 to %d", mostSeqs)
	case o.MaxStepTokens < 0 || o.MaxStepTokens > mostStepTokens:
		return refuse("--max-num-batched-tokens", o.MaxStepTokens, "must be from 1 to %d", mostStepTokens)
	case o.MaxStepTokens > 0 && o.MaxStepTokens < o.MaxSeqs:
		return refuse("--max-num-batched-tokens", o.MaxStepTokens, "leaves no token in a step for each of %d sequences; raise it, or lower --max-num-seqs", o.MaxSeqs)
	case o.CPUMoE < AutoCPUMoE:
		return refuse("--n-cpu-moe", o.CPUMoE, "must be a number of layers, or auto")
	case o.KVCacheBytes < 0:
		return refuse("--kv-cache-memory", o.KVCacheBytes, "must be positive")
	case !(o.GPUMemoryUtilization >= 0 && o.GPUMemoryUtilization <= 1):
		return refuse("--gpu-memory-utilization", o.GPUMemoryUtilization, "must be above 0 and at most 1")
	case o.TensorParallel < 0 || o.TensorParallel > MostRanks:
		return refuse("--tensor-parallel-size", o.TensorParallel, "must be from 1 to %d", MostRanks)
	case o.PipelineParallel < 0 || o.PipelineParallel > MostRanks:
		return refuse("--pipeline-parallel-size", o.PipelineParallel, "must be from 1 to %d", MostRanks)
	case o.askedShape().size() > MostRanks:
		return &OptionError{o.askedShape().flags(), fmt.Sprintf("makes %d ranks, and a model may have %d", o.askedShape().size(), MostRanks)}
	case !knownDType:
		return refuse("--dtype", o.DType, "is unknown; use auto, bfloat16, float16 or float32")
	case !denseCache && o.eightBitCache() == "":
		return refuse("--kv-cache-dtype", o.KVCacheDType, "is unknown; use auto, fp8, fp8_e5m2 or int8")
	}
	_, err := o.request()
	return err
}

// driversShare is the most of an idle card that is not free. vLLM's users ask for up to 0.995,
// of a total that leaves out what the driver keeps.
const driversShare = 0.02

func (o Options) shareOf(d Device) int64 {
	return int64(o.GPUMemoryUtilization * float64(d.TotalBytes))
}

func (o Options) check(m *model.Model, t target) error {
	d := t.fullest()
	switch err := o.Validate(); {
	case err != nil:
		return err
	case d.Kind != CPU && d.Kind != CUDA:
		return refuse("--device", string(d.Kind), "is unknown; use auto, cpu or cuda")
	case o.MaxModelLen > m.MaxContext:
		return refuse("--max-model-len", o.MaxModelLen, "must be from 2 to %d, the longest context that the model's config allows", m.MaxContext)
	case d.Kind == CUDA && o.shareOf(d) > d.FreeBytes+int64(driversShare*float64(d.TotalBytes)):
		card := "the card"
		if len(t.devices) > 1 {
			card = d.label()
		}
		return refuse("--gpu-memory-utilization", o.GPUMemoryUtilization, "asks for %s, but only %s of %s's %s is free; use %.2f or less, or free the card",
			size(o.shareOf(d)), size(d.FreeBytes), card, size(d.TotalBytes), freeShare(d))
	}
	return nil
}

// dtypes holds vLLM's spellings and the usual short ones. Auto is the empty type.
var dtypes = map[string]quant.DType{
	"": "", "auto": "",
	"bfloat16": quant.BF16, "bf16": quant.BF16,
	"float16": quant.F16, "fp16": quant.F16, "f16": quant.F16, "half": quant.F16,
	"float32": quant.F32, "fp32": quant.F32, "f32": quant.F32, "float": quant.F32,
}

func (o Options) dtype(stored quant.DType, kind Kind) (quant.DType, error) {
	asked := dtypes[strings.ToLower(o.DType)]
	switch {
	case kind == CUDA && asked == quant.F32:
		return "", refuse("--dtype", o.DType, "is not supported on a GPU; use bfloat16 or float16, or --device cpu")
	case kind == CUDA && stored == quant.F32:
		stored = quant.BF16
	}
	return cmp.Or(asked, stored), nil
}

var eightBitCaches = map[string]quant.DType{"fp8": quant.E4M3, "fp8_e4m3": quant.E4M3, "fp8_e5m2": quant.E5M2, "int8": quant.Int8}

func (o Options) eightBitCache() quant.DType {
	return eightBitCaches[strings.ReplaceAll(strings.ToLower(o.KVCacheDType), "-", "_")]
}

func (o Options) cacheDType(dtype quant.DType) (quant.DType, error) {
	if cache := o.eightBitCache(); cache != "" {
		return cache, nil
	}
	if cmp.Or(dtypes[strings.ToLower(o.KVCacheDType)], dtype) != dtype {
		return "", refuse("--kv-cache-dtype", o.KVCacheDType, "is not supported; use auto (the model's %s), fp8, fp8_e5m2 or int8", dtype)
	}
	return dtype, nil
}

// limits sizes a step. MaxModelLen is left for the caller.
func (o Options) limits(d Device) Limits {
	// Spare rows of logits let a prompt be scored in reasonable chunks when there are few slots.
	seqs, tokens, queries := 64, 512, 64
	if d.Kind == CUDA {
		seqs, tokens, queries = 256, 2048, 256
		if o.CPUMoE > 0 {
			tokens = offloadStepTokens
		} else if d.TotalBytes >= 40e9 {
			tokens = 4096
		}
	}
	tokens = cmp.Or(o.MaxStepTokens, max(tokens, o.MaxSeqs))
	seqs = cmp.Or(o.MaxSeqs, min(seqs, tokens))
	return Limits{MaxSeqs: seqs, MaxStepTokens: tokens, MaxQueries: min(max(seqs, queries), tokens)}
}
