package rpcfront

import (
	"context"
	"math"

	"github.com/llmd/llmd/daemon/access"
	"github.com/llmd/llmd/daemon/config"
	"github.com/llmd/llmd/daemon/lifecycle"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/schema"
)

const (
	maxGPUs = 256
	// maxCardBytes is far above any card, and keeps sums of sizes from overflowing.
	maxCardBytes = 1 << 50
)

// session is the Daemon capability of one connection.
type session struct {
	*Server
	user access.User
	// files is nil for a user who may not import.
	files *schema.FileConn
}

func (s *session) Version(_ context.Context, call schema.Daemon_version) error {
	results, err := call.AllocResults()
	if err != nil {
		return err
	}
	return results.SetVersion(s.version)
}

func (s *session) Load(ctx context.Context, call schema.Daemon_load) error {
	c := new(codec)
	from := get(c, call.Args().Request)
	request := lifecycle.LoadRequest{
		Source:  get(c, from.Model),
		Name:    get(c, from.Name),
		Options: c.loadOptions(get(c, from.Options)),
		DryRun:  from.DryRun(),
		Hub:     c.hubAccess(get(c, from.Hub)),
		Pin:     from.Pin(),
	}
	request.Aliases = c.texts("aliases", config.MaxAliases, from.Aliases)
	cards := get(c, from.CardBytes)
	request.Cards = each(c, "cardBytes", config.MaxRanks, cards.Len(), cards.At, func(bytes uint64) int64 { return int64(min(bytes, maxCardBytes)) })
	if seconds, set := get(c, from.KeepAliveSeconds).Get(); set {
		request.KeepAlive = new(config.Seconds(seconds))
	}
	if !s.policy.Trusts(s.user) {
		request.Reader = &s.user
	}
	info, err := attempt(s, access.Manage, call.Args(), c, func() (lifecycle.Info, error) {
		progress := startProgress(ctx, call.Args().Progress())
		defer progress.finish()
		return s.models.Load(ctx, request, progress.report)
	})
	return reply(call.AllocResults, err, func(c *codec, r schema.LoadResult) {
		build(c, r.NewOk, func(to schema.ModelInfo) { c.putInfo(to, info) })
	})
}

func (c *codec) loadOptions(from schema.LoadOptions) config.Options {
	gpus := get(c, from.Gpus)
	return config.Options{
		Device:               get(c, from.Device),
		GPUs:                 each(c, "gpus", maxGPUs, gpus.Len(), gpus.At, func(i uint32) int { return int(i) }),
		LoadFormat:           get(c, from.LoadFormat),
		DType:                get(c, from.Dtype),
		MaxModelLen:          int(from.MaxModelLen()),
		MaxNumSeqs:           int(from.MaxNumSeqs()),
		MaxNumBatchedTokens:  int(from.MaxNumBatchedTokens()),
		EnforceEager:         from.EnforceEager(),
		GPUMemoryUtilization: from.GpuMemoryUtilization(),
		KVCacheMemory:        config.Size(min(from.KvCacheMemory(), math.MaxInt64)),
		KVCacheDType:         get(c, from.KvCacheDtype),
		Quantization:         get(c, from.Quantization),
		LoadIn8Bit:           from.LoadIn8bit(),
		LoadIn4Bit:           from.LoadIn4bit(),
		LoadInSmooth:         from.LoadInSmooth(),
		DeepSpeedFPBits:      int(from.DeepspeedFpBits()),
		AllowQualityLoss:     from.AllowQualityLoss(),
		TensorParallelSize:   int(from.TensorParallelSize()),
		PipelineParallelSize: int(from.PipelineParallelSize()),
		NoPrefixCaching:      config.Negated(from.DisablePrefixCaching()),
		ChatTemplate:         get(c, from.ChatTemplate),
		TokenizerMode:        get(c, from.TokenizerMode),
		CPUMoE:               config.Layers(from.NCpuMoe()),
	}
}

func (c *codec) hubAccess(from schema.HubAccess) lifecycle.HubAccess {
	return lifecycle.HubAccess{Token: get(c, from.Token), Offline: from.Offline()}
}

func (c *codec) putInfo(to schema.ModelInfo, info lifecycle.Info) {
	c.note(to.SetName(info.Name))
	c.note(to.SetSource(info.Source))
	c.note(to.SetArchitecture(info.Architecture))
	c.note(to.SetKernels(info.Kernels))
	c.putTexts(to.NewNotes, info.Notes)
	to.SetVocabSize(uint32(info.Vocab))
	if info.Plan != nil {
		build(c, to.NewPlan, func(to schema.Plan) { c.putPlan(to, info.Plan) })
	}
	if q := info.Quality; q != nil {
		build(c, to.NewQuality, func(to schema.QualityCheck) {
			to.SetDivergence(q.KL)
			to.SetBound(q.Bound)
			to.SetAgreement(q.Agreement)
			to.SetTokens(uint32(q.Tokens))
		})
	}
}

func (c *codec) putPlan(to schema.Plan, p *plan.Plan) {
	var sum plan.Part
	var ram int64
	buildList(c, to.NewDevices, p.Parts(), func(c *codec, to schema.PlanDevice, part plan.Part) {
		d := part.Device
		c.note(to.SetDevice(lifecycle.DeviceName(d)))
		c.note(to.SetName(d.Name))
		to.SetTotalBytes(uint64(d.TotalBytes))
		to.SetFreeBytes(uint64(d.FreeBytes))
		to.SetHost(uint32(d.Host))
		to.SetWeightBytes(uint64(part.WeightBytes))
		to.SetPlannedBytes(uint64(part.TotalBytes()))
		sum.WeightBytes += part.WeightBytes
		sum.BufferBytes += part.BufferBytes
		sum.CacheBytes += part.CacheBytes
		sum.ReserveBytes += part.ReserveBytes
		sum.WeightBytesPerToken += part.WeightBytesPerToken
		sum.RAM.WeightBytesPerToken += part.RAM.WeightBytesPerToken
		ram += part.RAM.TotalBytes()
	})
	to.SetTensorParallelSize(uint32(p.Split.Width()))
	if stages, err := to.NewStageLayers(int32(len(p.Split.Layers))); err != nil {
		c.note(err)
	} else {
		for i, layers := range p.Split.Layers {
			stages.Set(i, uint32(layers))
		}
	}
	c.note(to.SetDtype(string(p.DType)))
	c.note(to.SetKvCacheDtype(string(p.CacheDType)))
	c.note(to.SetQuantization(p.Quantization))
	to.SetMaxModelLen(uint32(p.MaxModelLen))
	to.SetMaxNumSeqs(uint32(p.MaxSeqs))
	to.SetMaxNumBatchedTokens(uint32(p.MaxStepTokens))
	to.SetPrefixCaching(p.PrefixCaching)
	to.SetCacheTokens(uint64(p.CacheTokens))
	to.SetWeightBytes(uint64(sum.WeightBytes))
	to.SetBufferBytes(uint64(sum.BufferBytes))
	to.SetCacheBytes(uint64(sum.CacheBytes))
	to.SetReserveBytes(uint64(sum.ReserveBytes))
	to.SetTotalBytes(uint64(sum.TotalBytes()))
	to.SetWeightBytesPerToken(uint64(sum.WeightBytesPerToken))
	to.SetCpuMoeLayers(uint32(p.CPUMoE))
	to.SetRamBytes(uint64(ram))
	to.SetRamWeightBytesPerToken(uint64(sum.RAM.WeightBytesPerToken))
}

func (s *session) Pull(ctx context.Context, call schema.Daemon_pull) error {
	c := new(codec)
	from := get(c, call.Args().Request)
	name, hub := get(c, from.Model), c.hubAccess(get(c, from.Hub))
	pulled, err := attempt(s, access.Manage, call.Args(), c, func() (lifecycle.Pulled, error) {
		progress := startProgress(ctx, call.Args().Progress())
		defer progress.finish()
		return s.models.Pull(ctx, name, hub, progress.report)
	})
	return reply(call.AllocResults, err, func(c *codec, r schema.PullResult) {
		build(c, r.NewOk, func(to schema.Pulled) {
			c.note(to.SetPath(pulled.Dir))
			c.note(to.SetCommit(pulled.Commit))
			c.note(to.SetNote(pulled.Note))
		})
	})
}

func (s *session) Unload(ctx context.Context, call schema.Daemon_unload) error {
	c := new(codec)
	name := get(c, call.Args().Name)
	_, err := attempt(s, access.Manage, call.Args(), c, func() (any, error) { return nil, s.models.Unload(ctx, name, call.Args().Now()) })
	return reply(call.AllocResults, err, func(_ *codec, r schema.UnloadResult) { r.SetOk() })
}
