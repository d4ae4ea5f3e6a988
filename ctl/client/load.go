package client

import (
	"context"
	"math"
	"time"

	"capnproto.org/go/capnp/v3"

	"github.com/llmd/llmd/schema"
)

// LoadRequest asks for a model to be made ready.
type LoadRequest struct {
	// Model is an absolute path, or a hub name: "org/name" or "org/name@revision".
	Model string
	// Name is what requests will call it. The default is the hub name or the folder's name.
	// A model that has this name is replaced, and finishes its requests.
	Name string
	// Aliases are further names that requests may use.
	Aliases []string
	Options LoadOptions
	// DryRun makes the plan from the config and the headers, and loads nothing.
	DryRun bool
	// CardBytes has a dry run plan for idle cards of these sizes, in place of the machine's.
	CardBytes []uint64
	Hub       HubAccess
	// Pin keeps the model and its whole cache when another model needs the room.
	Pin bool
	// KeepAlive puts the model on standby once it has been idle this long. A
	// negative time keeps it until another model needs the room.
	KeepAlive *time.Duration
	// Progress, if set, is called on the goroutine that called Load.
	Progress func(Progress)
}

// LoadOptions have vLLM's names. A zero value selects the default.
type LoadOptions struct {
	Device               string // "auto", "cpu" or "cuda"
	GPUs                 []int  // numbered as in [Status]
	DType                string
	MaxModelLen          int // prompt and output together
	MaxNumSeqs           int // requests that run at once
	MaxNumBatchedTokens  int // tokens in one step
	EnforceEager         bool
	GPUMemoryUtilization float64
	KVCacheMemory        uint64 // bytes
	KVCacheDType         string
	Quantization         string
	TensorParallelSize   int
	PipelineParallelSize int
	DisablePrefixCaching bool
	// LoadFormat is "auto", or "dummy" for random weights. A dummy needs only a
	// config, and Model may name that file.
	LoadFormat string
	// DeepSpeedFPBits is the width for the Quantization "deepspeedfp".
	DeepSpeedFPBits int
	// AllowQualityLoss loads the model even if it fails its [QualityCheck].
	AllowQualityLoss bool
	// These are Aphrodite's names for the Quantization "int8", "int4" and "w8a8".
	LoadIn8Bit, LoadIn4Bit, LoadInSmooth bool
	// ChatTemplate is Jinja source, which takes the place of the model's.
	ChatTemplate string
	// TokenizerMode is "auto", or "mistral" to prefer tekken.json or tokenizer.model to tokenizer.json.
	TokenizerMode string
	// CPUMoE is the number of layers whose experts stay in RAM and run on the CPU, or [AutoCPUMoE].
	CPUMoE int
}

// AutoCPUMoE puts the experts of the fewest layers in RAM with which the model fits.
const AutoCPUMoE = -1

// Progress says how far a stage of a load or a download has come.
type Progress struct {
	// Stage is a label, such as "downloading", "reading weights" or "warming up".
	Stage string
	// Total is 0 if it is not known.
	Done, Total int64
	// InBytes tells whether Done and Total count bytes or passes.
	InBytes bool
}

// ModelInfo describes a model that is loaded or planned.
type ModelInfo struct {
	Name         string `json:"name"`
	Source       string `json:"source"`
	Architecture string `json:"architecture"`
	VocabSize    int    `json:"vocab_size"`
	Plan         Plan   `json:"plan"`
	// Kernels names the code that runs. It is empty for a dry run.
	Kernels string `json:"kernels"`
	// Notes are sentences on what was chosen for the user, or is slower than it could be.
	Notes []string `json:"notes"`
	// Quality is nil for a dry run, and where llmd adds no loss to the checkpoint.
	Quality *QualityCheck `json:"quality"`
}

// QualityCheck compares a built-in text with and without the losses that
// Quantization and KVCacheDType add.
type QualityCheck struct {
	// Divergence is the mean KL divergence of the next token, in nats.
	Divergence float64 `json:"divergence"`
	// Bound is the Divergence above which a load needs AllowQualityLoss.
	Bound float64 `json:"bound"`
	// Agreement is the share of the scored positions, the text's last, where the best next token is the same.
	Agreement float64 `json:"agreement"`
	Tokens    int     `json:"tokens"`
}

// Plan is the memory that a model holds, summed over its devices, and what that buys.
type Plan struct {
	Devices             []PlanDevice `json:"devices"`
	DType               string       `json:"dtype"`
	MaxModelLen         int          `json:"max_model_len"`
	MaxNumSeqs          int          `json:"max_num_seqs"`
	MaxNumBatchedTokens int          `json:"max_num_batched_tokens"`
	PrefixCaching       bool         `json:"prefix_caching"`
	CacheTokens         int          `json:"cache_tokens"`
	WeightBytes         uint64       `json:"weight_bytes"`
	BufferBytes         uint64       `json:"buffer_bytes"`
	CacheBytes          uint64       `json:"cache_bytes"`
	// ReserveBytes is for the driver, graphs and libraries, or for the runtime.
	ReserveBytes uint64 `json:"reserve_bytes"`
	TotalBytes   uint64 `json:"total_bytes"`
	// WeightBytesPerToken is the part of WeightBytes that decoding one token reads.
	WeightBytesPerToken uint64 `json:"weight_bytes_per_token"`
	KVCacheDType        string `json:"kv_cache_dtype"`
	// Quantization names the weights' format for people. It is empty if they are not quantised.
	Quantization string `json:"quantization"`
	// TensorParallelSize counts the ranks that share each layer, and StageLayers the
	// layers in each stage of a pipeline. Devices has each rank's, stage by stage.
	TensorParallelSize int   `json:"tensor_parallel_size,omitempty"`
	StageLayers        []int `json:"stage_layers,omitempty"`
	// CPUMoELayers counts the layers whose experts run on the CPU beside the cards. What they
	// hold in RAM, and what one token reads of that, is not among the bytes above.
	CPUMoELayers           int    `json:"cpu_moe_layers,omitempty"`
	RAMBytes               uint64 `json:"ram_bytes,omitempty"`
	RAMWeightBytesPerToken uint64 `json:"ram_weight_bytes_per_token,omitempty"`
}

// PlanDevice is a device as it was before the load.
type PlanDevice struct {
	// Device is "cpu", or "cuda:" and the card's number.
	Device     string `json:"device"`
	Name       string `json:"name"`
	TotalBytes uint64 `json:"total_bytes"`
	FreeBytes  uint64 `json:"free_bytes"`
	// Host is the --node-rank of its machine.
	Host int `json:"host,omitempty"`
	// WeightBytes is the rank's part of the weights, and PlannedBytes all that it holds.
	WeightBytes  uint64 `json:"weight_bytes,omitempty"`
	PlannedBytes uint64 `json:"planned_bytes,omitempty"`
}

// Load downloads a model if need be, and returns when it is ready.
func (c *Client) Load(ctx context.Context, req LoadRequest) (*ModelInfo, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	sink := newProgressSink(ctx, req.Progress)
	answer, release := c.daemon.Load(ctx, params(func(p schema.Daemon_load_Params) {
		s := must(p.NewRequest())
		check(s.SetModel(req.Model))
		check(s.SetName(req.Name))
		encodeTexts(req.Aliases, s.NewAliases)
		s.SetDryRun(req.DryRun)
		cards := must(s.NewCardBytes(int32(len(req.CardBytes))))
		for i, bytes := range req.CardBytes {
			cards.Set(i, bytes)
		}
		s.SetPin(req.Pin)
		if req.KeepAlive != nil {
			must(s.NewKeepAliveSeconds()).SetValue(req.KeepAlive.Seconds())
		}
		req.Options.encode(must(s.NewOptions()))
		req.Hub.encode(must(s.NewHub()))
		sink.attach(p.SetProgress)
	}))
	sink.follow(answer.Future)
	return await(ctx, answer.Future, release, func(s capnp.Struct) *ModelInfo {
		return new(decodeModelInfo(unwrap(must(schema.Daemon_load_Results(s).Result()))))
	})
}

// Unload lets the model's requests finish, and returns when its memory is free.
// The unload goes on if the context ends.
func (c *Client) Unload(ctx context.Context, name string) error { return c.unload(ctx, name, false) }

// UnloadNow is [Client.Unload], but fails the model's requests.
func (c *Client) UnloadNow(ctx context.Context, name string) error { return c.unload(ctx, name, true) }

func (c *Client) unload(ctx context.Context, name string, now bool) error {
	answer, release := c.daemon.Unload(ctx, params(func(p schema.Daemon_unload_Params) {
		check(p.SetName(name))
		p.SetNow(now)
	}))
	_, err := await(ctx, answer.Future, release, func(s capnp.Struct) struct{} {
		checkResult(must(schema.Daemon_unload_Results(s).Result()))
		return struct{}{}
	})
	return err
}

func (o LoadOptions) encode(s schema.LoadOptions) {
	check(s.SetDevice(o.Device))
	gpus := must(s.NewGpus(int32(len(o.GPUs))))
	for i, gpu := range o.GPUs {
		gpus.Set(i, count("gpus", gpu))
	}
	check(s.SetDtype(o.DType))
	s.SetMaxModelLen(count("maxModelLen", o.MaxModelLen))
	s.SetMaxNumSeqs(count("maxNumSeqs", o.MaxNumSeqs))
	s.SetMaxNumBatchedTokens(count("maxNumBatchedTokens", o.MaxNumBatchedTokens))
	s.SetEnforceEager(o.EnforceEager)
	s.SetGpuMemoryUtilization(o.GPUMemoryUtilization)
	s.SetKvCacheMemory(o.KVCacheMemory)
	check(s.SetKvCacheDtype(o.KVCacheDType))
	check(s.SetQuantization(o.Quantization))
	s.SetTensorParallelSize(count("tensorParallelSize", o.TensorParallelSize))
	s.SetPipelineParallelSize(count("pipelineParallelSize", o.PipelineParallelSize))
	s.SetDisablePrefixCaching(o.DisablePrefixCaching)
	check(s.SetLoadFormat(o.LoadFormat))
	s.SetDeepspeedFpBits(count("deepspeedFpBits", o.DeepSpeedFPBits))
	s.SetAllowQualityLoss(o.AllowQualityLoss)
	s.SetLoadIn8bit(o.LoadIn8Bit)
	s.SetLoadIn4bit(o.LoadIn4Bit)
	s.SetLoadInSmooth(o.LoadInSmooth)
	check(s.SetChatTemplate(o.ChatTemplate))
	check(s.SetTokenizerMode(o.TokenizerMode))
	s.SetNCpuMoe(int32(max(math.MinInt32, min(o.CPUMoE, math.MaxInt32))))
}

func decodeModelInfo(s schema.ModelInfo) ModelInfo {
	info := ModelInfo{
		Name:         must(s.Name()),
		Source:       must(s.Source()),
		Architecture: must(s.Architecture()),
		VocabSize:    int(s.VocabSize()),
		Plan:         decodePlan(must(s.Plan())),
		Kernels:      must(s.Kernels()),
		Notes:        decodeTexts(must(s.Notes())),
	}
	if q := must(s.Quality()); s.HasQuality() {
		info.Quality = &QualityCheck{Divergence: q.Divergence(), Bound: q.Bound(), Agreement: q.Agreement(), Tokens: int(q.Tokens())}
	}
	return info
}

func decodePlan(s schema.Plan) Plan {
	var stages []int
	for layers, i := must(s.StageLayers()), 0; i < layers.Len(); i++ {
		stages = append(stages, int(layers.At(i)))
	}
	return Plan{
		Devices: decodeList(must(s.Devices()), func(d schema.PlanDevice) PlanDevice {
			return PlanDevice{
				Device: must(d.Device()), Name: must(d.Name()), TotalBytes: d.TotalBytes(), FreeBytes: d.FreeBytes(),
				Host: int(d.Host()), WeightBytes: d.WeightBytes(), PlannedBytes: d.PlannedBytes(),
			}
		}),
		TensorParallelSize:  int(s.TensorParallelSize()),
		StageLayers:         stages,
		DType:               must(s.Dtype()),
		MaxModelLen:         int(s.MaxModelLen()),
		MaxNumSeqs:          int(s.MaxNumSeqs()),
		MaxNumBatchedTokens: int(s.MaxNumBatchedTokens()),
		PrefixCaching:       s.PrefixCaching(),
		CacheTokens:         int(s.CacheTokens()),
		WeightBytes:         s.WeightBytes(),
		BufferBytes:         s.BufferBytes(),
		CacheBytes:          s.CacheBytes(),
		ReserveBytes:        s.ReserveBytes(),
		TotalBytes:          s.TotalBytes(),
		WeightBytesPerToken: s.WeightBytesPerToken(),
		KVCacheDType:        must(s.KvCacheDtype()),
		Quantization:        must(s.Quantization()),

		CPUMoELayers: int(s.CpuMoeLayers()), RAMBytes: s.RamBytes(), RAMWeightBytesPerToken: s.RamWeightBytesPerToken(),
	}
}

// progressSink serves the daemon's reports for one call.
type progressSink struct {
	caller  context.Context
	show    func(Progress)
	reports relay[Progress]
}

func newProgressSink(caller context.Context, show func(Progress)) *progressSink {
	return &progressSink{caller: caller, show: show, reports: make(relay[Progress])}
}

// attach puts the sink into a call's parameters, if anyone is listening.
func (p *progressSink) attach(set func(schema.ProgressSink) error) {
	if p.show != nil {
		check(set(schema.ProgressSink_ServerToClient(p)))
	}
}

// follow shows reports until the call ends.
func (p *progressSink) follow(answer *capnp.Future) {
	for report := range p.reports.values(p.caller, answer) {
		p.show(report)
	}
}

func (p *progressSink) Report(ctx context.Context, call schema.ProgressSink_report) error {
	var report Progress
	if err := catch(func() {
		s := must(call.Args().Progress())
		report = Progress{Stage: must(s.Stage()), Done: int64(s.Done()), Total: int64(s.Total()), InBytes: s.InBytes()}
	}); err != nil {
		return err
	}
	return p.reports.send(ctx, p.caller, report)
}
