package backendtest

import (
	"path"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

var eightBitCaches = []quant.DType{quant.E4M3, quant.E5M2, quant.Int8}

func (c Config) withCache(cache quant.DType) Config {
	c.Options.KVCacheDType = string(cache)
	return c
}

// builtInWithCache is a case as transformers runs it when it rounds its cache to that type.
func builtInWithCache(t *testing.T, name string, cache quant.DType) *fixture {
	return builtIn(t, name).withVerdict(t, testdata, path.Join("testdata/cases", name), "-"+string(cache))
}

// cachesMatchTransformers covers head sizes from 64 to 256, windows, head norms and a long context.
func (c Config) cachesMatchTransformers(t *testing.T) {
	names := []string{"qwen2-mixed", "qwen3", "llama3-odd", "llama2-fp16-sharded", "mistral-window", "gemma3-multimodal-linear", "long-llama3"}
	if c.SkipLong {
		names = names[:pick(c, 5, 3)]
	}
	for i, name := range names {
		for _, cache := range thinned(c, eightBitCaches, i) {
			t.Run(name+"/"+string(cache), func(t *testing.T) {
				f, s := builtInWithCache(t, name, cache), size{slots: pick(c, 18, 4), stepTokens: pick(c, 512, 64)}
				schedules := pick(c, []schedule{chunked, decoded, crowded}, []schedule{chunked})
				if f.Length > 1000 {
					schedules = []schedule{decoded}
				}
				c.withCache(cache).match(t, f, s, schedules)
			})
		}
	}
}

// cacheScalesAreApplied makes every key ±896 and every value ±3,584, which fp8 holds
// exactly under scales of 4 and 16, and not at all without. So nothing may be lost.
func (c Config) cacheScalesAreApplied(t *testing.T) {
	const length, key, value = 40, 896, 3584
	l := c.withCache(quant.E4M3).prepareStack(t, stack{{"dense", []quant.Layout{{Code: quant.BF16}}, 0}}, size{slots: 2, stepTokens: length}.forText(length), nil)
	diagonal := func(rows, cols, shift int, weight float32) quant.Matrix {
		return computed(rows, cols, func(row, col int) float32 {
			if col == (row+shift)%cols {
				return weight
			}
			return 0
		})
	}
	embed, norm, qkv := l.program.Ops[0].(op.Embed).Table, l.program.Ops[1].(op.RMSNorm).Norm.Scale, l.program.Ops[2].(op.Linear).Weight
	attend, out := l.program.Ops[3].(op.Attend), l.program.Ops[4].(op.Linear).Weight
	hash, hidden, kv := noise("signs"), embed.Cols, attend.KVHeads*attend.HeadDim
	embed.Parts[0] = computed(embed.Rows, hidden, func(row, col int) float32 { return float32(hash(row*hidden+col)&2) - 1 })
	norm.Parts[0] = uniform("ones", 1, hidden, 1, 0)
	qkv.Parts, qkv.Bias = []quant.Matrix{diagonal(hidden, hidden, 7, 2.0/key), diagonal(kv, hidden, 0, key), diagonal(kv, hidden, kv, value)}, nil
	out.Parts[0] = diagonal(hidden, hidden, 3, 4.0/value)
	attend.RoPE = &op.RoPE{InvFreq: make([]float32, attend.HeadDim/2), Scale: 1}
	attend.KeyScales, attend.ValueScales = slices.Repeat([]float32{4}, attend.KVHeads), slices.Repeat([]float32{16}, attend.KVHeads)
	l.program.Ops[3] = attend

	r := c.start(t, l, nil)
	wide, plan := *r, *r.plan
	plan.CacheDType, wide.plan = plan.DType, &plan
	c.matchOn(r, wide.judge(stackText("text", length)), whole, chunked, decoded)
}
