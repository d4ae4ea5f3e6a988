package plan

import (
	"fmt"
	"math"
	"slices"
	"sort"

	"github.com/dustin/go-humanize"

	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/quant"
)

const (
	// defaultCacheTokens serves many short requests at once, and leaves the card to other models.
	defaultCacheTokens = 1 << 16
	// shortestContext is the least that is worth loading a model for unasked.
	shortestContext = 256
)

// New plans a model on one device. It fails with an [*OptionError], with a
// [*DoesNotFitError], or because the device has no kernel for the model's shapes.
func New(m *model.Model, d Device, o Options) (*Plan, error) { return Across(m, []Device{d}, o) }

// planner holds what does not depend on the context length.
type planner struct {
	Options
	target
	base Plan
	// whole is the model's program, and programs has each rank's part of it.
	whole    *op.Program
	programs []*op.Program
}

func fit(m *model.Model, t target, o Options) (*Plan, error) {
	if err := o.check(m, t); err != nil {
		return nil, err
	}
	dtype, err := o.dtype(m.DType, t.kind())
	if err != nil {
		return nil, err
	}
	cache, err := o.cacheDType(dtype)
	if err != nil {
		return nil, err
	}
	scheme, became, err := o.scheme(m)
	if err != nil {
		return nil, err
	}
	program := quantised(m.Program(m.MaxContext), scheme) // the length changes only RoPE's frequencies
	if err := t.shape().check(program); err != nil {
		return nil, err
	}
	inRAM, err := o.cpuMoE(program, t)
	if err != nil {
		return nil, err
	}
	pl := planner{Options: o, target: t, whole: offloaded(program, inRAM), base: Plan{
		Limits: o.limits(t.smallest()), DType: dtype, CacheDType: cache,
		Scheme: scheme, Quantization: m.Format, AllowQualityLoss: o.AllowQualityLoss || m.Random,
		PrefixCaching: !o.NoPrefixCaching, Eager: o.Eager, CPUMoE: inRAM,
	}}
	if err := pl.shareOut(); err != nil {
		return nil, err
	}

	length := o.MaxModelLen
	if length == 0 {
		length = pl.longestContext(m.MaxContext)
	}
	p, err := pl.smallest(length)
	if err != nil {
		return nil, err
	}
	if err := p.checkRAM(); err != nil {
		return nil, err
	}
	pl.growCache(p)
	p = p.seenBy(0)
	p.noteSplit()
	p.noteRAM(program)

	if scheme != "" {
		p.Quantization = fmt.Sprintf("%s at load, %s", scheme, scheme.Describe())
	}
	if became != "" {
		p.Notes = append(p.Notes, became)
	}
	p.noteCache(program)
	pl.noteSizes(p, m)
	pl.noteStates(p)
	p.noteWindows()
	if from := converted(program, dtype); from != "" {
		p.note("Weights stored as %s are converted to %s.", from, dtype)
	}
	p.Notes = append(p.Notes, m.Notes(length)...)
	return p, nil
}

// noteSizes explains the sizes that the options left open.
func (pl planner) noteSizes(p *Plan, m *model.Model) {
	length := p.MaxModelLen
	shortened := pl.MaxModelLen == 0 && length < m.MaxContext
	if shortened {
		p.note("The context is %s tokens, the longest that fits; the model allows %s. %s", commas(length), commas(m.MaxContext), pl.moreCache())
	} else if pl.MaxModelLen == 0 {
		p.note("The context is %s tokens, the longest that the model allows.", commas(length))
	}
	if !pl.cacheIsSet() && p.CacheTokens < defaultCacheTokens && !shortened {
		p.note("The cache holds %s tokens, as the usual %s do not fit. %s", commas(p.CacheTokens), commas(defaultCacheTokens), pl.moreCache())
	}
	if d := pl.fullest(); d.Kind == CPU && pl.GPUMemoryUtilization > 0 {
		p.note("--gpu-memory-utilization does not apply, as the model runs on the CPU; --kv-cache-memory sets the cache's size.")
	} else if pl.shareOf(d) > d.FreeBytes {
		p.note("--gpu-memory-utilization %g is a little more than is free, so the model takes the %s that is.", pl.GPUMemoryUtilization, size(d.FreeBytes))
	}
	if pl.MaxSeqs == 0 && p.MaxSeqs < (Options{}).limits(p.Device).MaxSeqs {
		p.note("At most %d sequences run at once, as each needs one of a step's tokens.", p.MaxSeqs)
	}
}

// longestContext returns the longest length that fits, or else the shortest worth having.
func (pl planner) longestContext(limit int) int {
	tooLong := func(length int) bool {
		_, err := pl.smallest(length)
		return err != nil
	}
	if !tooLong(limit) {
		return limit
	} else if tooLong(shortestContext) {
		return min(shortestContext, limit)
	}
	fitting := sort.Search(pages(limit), func(i int) bool { return tooLong((i + 1) * step.PageSize) })
	return min(max(fitting*step.PageSize, shortestContext), limit)
}

// smallest returns the plan whose cache holds just one sequence of that length.
func (pl planner) smallest(length int) (*Plan, error) {
	p, err := pl.withoutCache(length)
	if err != nil {
		return nil, err
	}
	pl.sizeCache(p, 0)
	for rank := range p.Ranks {
		p.Ranks[rank].CacheBytes = max(p.Ranks[rank].CacheBytes, pl.KVCacheBytes) // a size that was asked for must fit whole
	}
	for rank, part := range p.Ranks {
		switch total, cache := pl.budgets(rank); {
		case part.TotalBytes() > total.bytes:
			return nil, &DoesNotFitError{Plan: *p.seenBy(rank), Available: total.bytes, limit: total.name}
		case part.CacheBytes > cache.bytes:
			return nil, &DoesNotFitError{Plan: *p.seenBy(rank), Available: cache.bytes, CacheOnly: true, limit: cache.name}
		}
	}
	return p, nil
}

// withoutCache returns the plan with each rank's buffers and reserve for a context of that length.
func (pl planner) withoutCache(length int) (_ *Plan, err error) {
	p := pl.base
	p.MaxModelLen, p.Ranks = length, slices.Clone(p.Ranks)
	needs := cpuNeeds
	if pl.kind() == CUDA {
		needs = cudaNeeds
	}
	for rank, program := range pl.programs {
		if p.Ranks[rank].BufferBytes, p.Ranks[rank].ReserveBytes, err = needs(program, p.For(rank)); err != nil {
			return nil, err
		}
	}
	if pl.kind() == CPU && p.Lossy() {
		// The check at load holds the logits of half its text twice, exact and lossy.
		p.Ranks[0].ReserveBytes += CheckTokens * 4 * int64(pl.whole.Logits().Width)
	}
	return &p, nil
}

// growCache gives the cache its default size or all that it was given, as far as every rank's budgets go.
func (pl planner) growCache(p *Plan) {
	rooms, most := make([]int64, len(p.Ranks)), 0
	for rank, part := range p.Ranks {
		total, cache := pl.budgets(rank)
		rooms[rank] = min(cache.bytes, total.bytes-(part.TotalBytes()-part.CacheBytes))
		if page := p.Tables.pageBytes(pl.programs[rank], p.CacheDType); page > 0 {
			most = max(most, int(min(rooms[rank]/page, math.MaxInt32))) // page ids are 32-bit
		}
	}
	if !pl.cacheIsSet() {
		most = p.usualPages(pl.whole)
	}
	pl.sizeCache(p, sort.Search(most, func(i int) bool {
		pl.sizeCache(p, i+1)
		return !slices.EqualFunc(p.Ranks, rooms, func(part Part, room int64) bool { return part.CacheBytes <= room })
	}))
}

// sizeCache gives the pool that many pages, or the least that it needs.
func (pl planner) sizeCache(p *Plan, want int) {
	p.Pages, p.States = max(want, p.leastPages()), pl.statesFor(p, want)
	for rank, program := range pl.programs {
		p.Ranks[rank].CacheBytes = p.PoolBytes(program) + int64(p.States)*StateBytes(program.Recurrent, pl.kind())
	}
	p.CacheTokens = p.cacheTokens()
}

// budget is a limit on memory, and the words that explain it.
type budget struct {
	bytes int64
	name  string
}

// budgets returns the limits on all that a rank holds and on its cache.
func (pl planner) budgets(rank int) (total, cache budget) {
	d := pl.devices[rank]
	shared := func(b budget) budget {
		if ranks := pl.ranksOn(d); ranks > 1 {
			return budget{b.bytes / int64(ranks), fmt.Sprintf("1/%d of %s", ranks, b.name)}
		}
		return b
	}
	switch {
	case d.Kind == CPU:
		total = budget{d.FreeBytes, "the free RAM"}
	case pl.GPUMemoryUtilization > 0:
		total = budget{min(pl.shareOf(d), d.FreeBytes), fmt.Sprintf("--gpu-memory-utilization %g of the card", pl.GPUMemoryUtilization)}
	case pl.KVCacheBytes > 0:
		total = budget{d.FreeBytes, "the card's free memory"}
	default:
		total = budget{d.FreeBytes / 10 * 9, "90% of the card's free memory"}
	}
	switch total = shared(total); {
	case pl.KVCacheBytes > 0:
		return total, budget{pl.KVCacheBytes, "--kv-cache-memory"}
	case d.Kind == CPU:
		return total, shared(budget{d.TotalBytes / 4, "a quarter of the RAM"})
	}
	return total, total
}

func (pl planner) cacheIsSet() bool {
	return pl.KVCacheBytes > 0 || pl.GPUMemoryUtilization > 0 && pl.kind() == CUDA
}

func (pl planner) moreCache() string {
	advice := "--gpu-memory-utilization sets the model's share of the card"
	if pl.KVCacheBytes > 0 || pl.kind() == CPU {
		advice = "--kv-cache-memory sets the cache's size"
	}
	if pl.base.CacheDType.Dense() {
		advice += ", and --kv-cache-dtype fp8 holds nearly twice the tokens in it"
	}
	return advice + "."
}

// converted returns a stored type that matrices are converted from, if there is one.
func converted(program *op.Program, to quant.DType) quant.DType {
	for _, p := range PlaceWeights(program, to, RowPacking{}).parts {
		if from := p.stored.Layout().Code; !p.vector && from != p.as.Code {
			return from
		}
	}
	return ""
}

func (p *Plan) note(format string, args ...any) {
	p.Notes = append(p.Notes, fmt.Sprintf(format, args...))
}

func pages(tokens int) int { return (tokens + step.PageSize - 1) / step.PageSize }

func commas(n int) string { return humanize.Comma(int64(n)) }
