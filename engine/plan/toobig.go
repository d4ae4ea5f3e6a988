package plan

import (
	"cmp"
	"errors"
	"fmt"
	"sort"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/quant"
)

// DoesNotFitError reports a model that needs more memory than it may have.
type DoesNotFitError struct {
	// Plan is the smallest that the options allow, as the rank that does not fit sees it.
	Plan Plan
	// Available is the limit that it passes: on the cache if CacheOnly, on the
	// experts in the host's memory if RAMOnly, else on the whole.
	Available          int64
	CacheOnly, RAMOnly bool
	// Remedies are flags that make it fit, each set on its own. All have been tried.
	Remedies []string

	limit string
}

func (e *DoesNotFitError) Error() string {
	p := &e.Plan
	need := fmt.Sprintf("it needs %s (weights %s, buffers %s, reserve %s, cache %s) for a context of %s tokens",
		size(p.TotalBytes()), size(p.WeightBytes), size(p.BufferBytes), size(p.ReserveBytes), size(p.CacheBytes), commas(p.MaxModelLen))
	if e.CacheOnly {
		need = fmt.Sprintf("a context of %s tokens needs a cache of %s", commas(p.MaxModelLen), size(p.CacheBytes))
	} else if e.RAMOnly {
		need = p.describeRAMNeed()
	}
	advice := "free some memory, or choose a smaller model"
	if len(e.Remedies) > 0 {
		advice = "it fits with " + strings.Join(e.Remedies, ", or with ")
	} else if e.RAMOnly {
		advice = "free some RAM or some of the card's memory, or choose a smaller model"
	} else if p.Device.Kind == CUDA && p.Split.Size() > 1 {
		advice = "add cards, free some of their memory, or choose a smaller model"
	} else if p.Device.Kind == CUDA {
		advice = "free some of the card's memory, choose a smaller model, or try --device cpu"
	}
	where := cmp.Or(p.Device.Name, string(p.Device.Kind))
	if p.Split.Size() > 1 {
		where = fmt.Sprintf("%d ranks (%s)", p.Split.Size(), p.Split.shape().flags())
		need = fmt.Sprintf("for rank %d, on %s, %s", p.Rank, p.Device.label(), need)
	}
	return fmt.Sprintf("the model does not fit on %s: %s, and %s is %s; %s",
		where, need, e.limit, size(e.Available), advice)
}

// A change edits options that do not fit, and returns its flags, or "" if it does not apply.
type change func(m *model.Model, t target, o *Options) string

func fits(m *model.Model, t target, o Options) bool {
	_, err := fit(m, t, o)
	return err == nil
}

// remedies returns ways to fit: first those that keep the model's quality, then the
// least loss in the cache and in the weights that is enough, and only then both.
func remedies(m *model.Model, t target, asked Options) []string {
	found := losslessRemedies(m, t, asked)
	if flags := expertsToRAM(m, t, asked); flags != "" {
		found = append(found, flags)
	}
	try := func(o Options, flags string) bool {
		if !fits(m, t, o) {
			return false
		}
		found = append(found, flags)
		return true
	}
	smallCache, cacheFlag := asked, ""
	if asked.eightBitCache() == "" {
		smallCache.KVCacheDType, cacheFlag = "fp8", " --kv-cache-dtype fp8"
		if try(smallCache, cacheFlag[1:]) {
			cacheFlag = ""
		}
	}
	// A quantised checkpoint refuses these, or stays the size that it is.
	schemes := []quant.Scheme{quant.SchemeInt8, quant.SchemeFP6, quant.SchemeInt4}
	for _, s := range schemes {
		flag := "-q " + string(s)
		if try(asked.with(s), flag) || cacheFlag != "" && m.Quantization == "" && try(smallCache.with(s), flag+cacheFlag) {
			return found
		}
	}
	if len(found) > 0 {
		return found
	}
	flags := cacheFlag
	if smallest := schemes[len(schemes)-1]; m.Quantization == "" {
		smallCache, flags = smallCache.with(smallest), " -q "+string(smallest)+flags
	}
	for _, more := range losslessRemedies(m, t, smallCache) {
		found = append(found, more+flags)
	}
	return found
}

// with returns the options with a scheme in place of any that they had.
func (o Options) with(s quant.Scheme) Options {
	o.Quantization, o.DeepSpeedFPBits, o.LoadIn8Bit, o.LoadIn4Bit, o.LoadInSmooth = string(s), 0, false, false, false
	return o
}

// losslessRemedies returns the changes that fit alone, or else the shortest run of them that fits together.
func losslessRemedies(m *model.Model, t target, asked Options) []string {
	changes := []change{allFreeMemory, halveWeights, shortenContext, shrinkSteps}
	var found []string
	for _, apply := range changes {
		o := asked
		if flags := apply(m, t, &o); flags != "" && fits(m, t, o) {
			found = append(found, flags)
		}
	}
	if len(found) > 0 {
		return found
	}
	for _, apply := range append(changes, shortenContext) { // smaller steps may make room for a context
		if flags := apply(m, t, &asked); flags != "" {
			if found = append(found, flags); fits(m, t, asked) {
				return []string{strings.Join(found, " ")}
			}
		}
	}
	return nil
}

// allFreeMemory lifts the limits that the defaults or the options put on a free device.
func allFreeMemory(m *model.Model, t target, o *Options) string {
	var flags []string
	d := t.fullest()
	if share := freeShare(d); d.Kind == CUDA && share > o.GPUMemoryUtilization && (o.KVCacheBytes == 0 || o.GPUMemoryUtilization > 0) {
		o.GPUMemoryUtilization = share
		flags = append(flags, fmt.Sprintf("--gpu-memory-utilization %.2f", share))
	}
	if d.Kind == CPU || o.KVCacheBytes > 0 {
		// A cache of one byte is refused with the size that the context needs.
		tiny := *o
		tiny.KVCacheBytes = 1
		_, err := fit(m, t, tiny)
		if tooBig, ok := errors.AsType[*DoesNotFitError](err); ok {
			var mebibytes int64
			for _, part := range tooBig.Plan.Parts() {
				mebibytes = max(mebibytes, (part.CacheBytes-1)>>20+1)
			}
			mebibytes = max(mebibytes, largestCache(m, t, *o, mebibytes)/10*9) // free memory moves
			o.KVCacheBytes = mebibytes << 20
			flags = append(flags, fmt.Sprintf("--kv-cache-memory %dMiB", mebibytes))
		}
	}
	return strings.Join(flags, " ")
}

// largestCache returns the most mebibytes that fit, from least up to the size that was asked for.
func largestCache(m *model.Model, t target, o Options, least int64) int64 {
	most := min(o.KVCacheBytes, t.fullest().FreeBytes) >> 20
	return least + int64(sort.Search(int(max(most-least, 0)), func(i int) bool {
		o.KVCacheBytes = (least + int64(i) + 1) << 20
		return !fits(m, t, o)
	}))
}

func halveWeights(m *model.Model, t target, o *Options) string {
	if dtype, _ := o.dtype(m.DType, t.kind()); dtype != quant.F32 {
		return ""
	}
	o.DType = string(quant.BF16)
	return "--dtype bfloat16"
}

func shortenContext(m *model.Model, t target, o *Options) string {
	free := *o
	free.MaxModelLen = 0
	p, err := fit(m, t, free)
	if err != nil || o.MaxModelLen == 0 {
		return ""
	}
	o.MaxModelLen = p.MaxModelLen
	return fmt.Sprint("--max-model-len ", p.MaxModelLen)
}

func shrinkSteps(_ *model.Model, t target, o *Options) string {
	const seqs, tokens = 16, 128
	if o.limits(t.smallest()).MaxStepTokens <= tokens {
		return ""
	}
	o.MaxSeqs, o.MaxStepTokens = seqs, tokens
	return fmt.Sprintf("--max-num-seqs %d --max-num-batched-tokens %d", seqs, tokens)
}

// freeShare is the largest --gpu-memory-utilization, in hundredths, that the card can give.
func freeShare(d Device) float64 { return float64(d.FreeBytes*100/max(d.TotalBytes, 1)) / 100 }

func size(bytes int64) string { return humanize.IBytesN(uint64(max(bytes, 0)), 3) }
