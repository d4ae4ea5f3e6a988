package cpu_test

import (
	"math"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/kernels/simd"
	"github.com/llmd/llmd/quant"
)

// attention is one sequence and one layer.
type attention struct {
	heads, kvHeads, dim, window, length int
	// rotated also turns the heads' norms on.
	rotated bool
	dtype   quant.DType
	// keyScales and valueScales are a checkpoint's.
	keyScales, valueScales []float32
	sinks                  []float32
	// firstPage is the number of untouched pages before the sequence's own.
	firstPage int
}

func (a attention) width() int { return (a.heads + 2*a.kvHeads) * a.dim }

func (a attention) settings() (op.Attention, []float32) {
	rope, scale := &op.RoPE{Scale: 1.1}, make([]float32, a.dim)
	for i := range a.dim / 2 {
		rope.InvFreq = append(rope.InvFreq, float32(math.Pow(1e4, -2*float64(i)/float64(a.dim))))
		scale[2*i], scale[2*i+1] = 1.5, 1+float32(i)/float32(a.dim)
	}
	return op.Attention{Heads: a.heads, KVHeads: a.kvHeads, HeadDim: a.dim, Window: a.window, Scale: float32(1 / math.Sqrt(float64(a.dim))), RoPE: rope}, scale
}

// run feeds qkv to the kernels in chunks, with pages out of order and full of
// NaNs, and with table entries that may not be followed leading far outside.
func (a attention) run(r rig, pool *simd.Pool, qkv []float32, chunk int) (out []float32) {
	settings, scale := a.settings()
	pages := (a.length + simd.PageSize - 1) / simd.PageSize
	cache := simd.Cache{DType: a.dtype, Pages: a.firstPage + pages, Tables: held(r, make([]int32, pages)), TableLen: pages}
	cache.KeyScales, cache.ValueScales = a.keyScales, a.valueScales
	pageBytes := simd.PageBytes(a.dim, a.dtype)
	cache.Data = r.guarded(a.kvHeads * cache.Pages * pageBytes)
	for head := range a.kvHeads {
		copy(cache.Data[(head*cache.Pages+a.firstPage)*pageBytes:], slices.Repeat([]byte{0xff}, pages*pageBytes))
	}
	layer := simd.Attend{
		Out: r.blank(chunk, a.heads*a.dim), QKV: r.blank(chunk, a.width()), Cache: cache,
		Heads: a.heads, KVHeads: a.kvHeads, HeadDim: a.dim, Scale: settings.Scale, Window: a.window,
		Partials: r.blank(a.length/64+1, a.heads*((a.dim+15)/16+1)*16).Data,
	}
	if a.sinks != nil {
		layer.Sinks = held(r, a.sinks)
	}
	p := r.program(pool, chunk, 0)
	if a.rotated {
		layer.QNorm = simd.Norm{Scale: held(r, scale), Eps: 1e-6}
		layer.KNorm, layer.Angles = layer.QNorm, r.blank(chunk, a.dim)
		p.Angles(layer.Angles, settings.RoPE.InvFreq, settings.RoPE.Scale)
	}
	p.Attend(layer)

	for pos := 0; pos < a.length; pos += chunk {
		n := min(chunk, a.length-pos)
		for i := range pages {
			cache.Tables[i] = int32(a.firstPage + pages - 1 - i)
			if i*simd.PageSize >= pos+n || a.window > 0 && (i+1)*simd.PageSize <= pos+1-a.window {
				cache.Tables[i] = math.MinInt32
			}
		}
		copy(layer.QKV.Data, qkv[pos*a.width():])
		p.Run(oneSpan(pos, n))
		out = append(out, layer.Out.Data[:n*layer.Out.Width]...)
	}
	return out
}

// cached returns what the cache keeps of one token's keys or values.
func (a attention) cached(x, scales []float32) []float32 {
	x = slices.Clone(x)
	if a.dtype.Dense() {
		for i := range x {
			x[i] = a.dtype.Round(x[i])
		}
		return x
	}
	if scales == nil {
		scales = make([]float32, a.kvHeads)
	}
	for head, scale := range scales {
		a.dtype.RoundScaled(x[head*a.dim:][:a.dim], scale)
	}
	return x
}

var cacheTypes = append([]quant.DType{quant.E4M3, quant.E5M2, quant.Int8}, dtypes...)

func (a attention) want(qkv []float32) (out []float32) {
	settings, scale := a.settings()
	var keys, values []float32
	for pos := range a.length {
		row := qkv[pos*a.width():][:a.width()]
		qk, v := row[:len(row)-a.kvHeads*a.dim], row[len(row)-a.kvHeads*a.dim:]
		if a.rotated {
			qk = ref.RoPE(ref.RMSNorm(qk, scale, 1e-6), pos, settings.RoPE)
		}
		keys, values = append(keys, a.cached(qk[a.heads*a.dim:], a.keyScales)...), append(values, a.cached(v, a.valueScales)...)
		out = append(out, ref.AttentionWithSinks(qk[:a.heads*a.dim], keys, values, a.sinks, settings)...)
	}
	return out
}

func TestAttend(t *testing.T) {
	forEachISA(t, func(r rig) {
		for _, a := range []attention{
			{heads: 1, kvHeads: 1, dim: 2, length: 1},
			{heads: 7, kvHeads: 1, dim: 8, length: 200},
			{heads: 2, kvHeads: 2, dim: 20, length: 65},
			{heads: 9, kvHeads: 3, dim: 64, length: 129},
			{heads: 5, kvHeads: 1, dim: 80, length: 64},
			{heads: 4, kvHeads: 2, dim: 128, length: 17},
			{heads: 75, kvHeads: 1, dim: 512, length: 3},
			{heads: 2, kvHeads: 1, dim: 16, length: 70, window: 1},
			{heads: 3, kvHeads: 1, dim: 24, length: 150, window: 17},
			{heads: 2, kvHeads: 1, dim: 32, length: 333, window: 130},
			{heads: 4, kvHeads: 2, dim: 16, length: 140, sinks: []float32{3, -200, 0.5, 200}},
		} {
			qkv := r.normal(a.length*a.width(), 1.5)
			for _, a.dtype = range cacheTypes {
				// A rotated key may round the other way to 16 bits, which would need a loose tolerance.
				a.rotated = a.dtype == quant.F32
				whole := a.run(r, r.crowd, qkv, a.length)
				r.near(a, whole, a.want(qkv), 2e-5)
				r.identical([]any{a, "decoded alone"}, a.run(r, r.alone, qkv, 1), whole)
				r.identical([]any{a, "decoded by many threads"}, a.run(r, r.crowd, qkv, 1), whole)
				r.identical([]any{a, "in chunks"}, a.run(r, r.crowd, qkv, 3), whole)
			}
		}
	})
}

// The small scales make many values clamp, and the large ones make many subnormal.
func TestAttendUsesACheckpointsScales(t *testing.T) {
	forEachISA(t, func(r rig) {
		a := attention{heads: 6, kvHeads: 3, dim: 40, length: 70, dtype: quant.E4M3}
		a.keyScales, a.valueScales = []float32{0.003, 0.02, 90}, []float32{70, 0.004, 0.3}
		qkv := r.normal(a.length*a.width(), 1.5)
		r.near(a, a.run(r, r.crowd, qkv, 9), a.want(qkv), 2e-5)
	})
}

func TestAnEightBitCacheKeepsZerosAndHidesNoNaN(t *testing.T) {
	forEachISA(t, func(r rig) {
		for _, a := range []attention{{dtype: quant.E4M3}, {dtype: quant.E4M3, keyScales: []float32{2}, valueScales: []float32{2}}, {dtype: quant.E5M2}, {dtype: quant.Int8}} {
			a.heads, a.kvHeads, a.dim, a.length = 1, 1, 2, 2
			for _, bad := range []float64{math.NaN(), math.Inf(-1)} {
				for _, at := range []int{8, 10} { // the second token's key, and its value
					qkv := []float32{1, 1, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1}
					qkv[at] = float32(bad)
					if out := a.run(r, r.alone, qkv, 2); out[0] != 0 || !math.IsNaN(float64(out[2])) {
						r.Errorf("%+v with %v at %d gave %v, want 0 for the first token and NaN for the second", a, bad, at, out)
					}
				}
			}
		}
	})
}

func TestAttendReachesPagesPastElement2To32(t *testing.T) {
	forEachISA(t, func(r rig) {
		near := attention{heads: 4, kvHeads: 2, dim: 64, length: 70, rotated: true, dtype: quant.BF16}
		far := near
		far.firstPage = 1 << 32 / (2 * simd.PageSize * near.dim)
		qkv := r.normal(near.length*near.width(), 1)
		r.identical(far, far.run(r, r.crowd, qkv, 9), near.run(r, r.crowd, qkv, 9))
	})
}

// A lone token attends only to itself, so its output is its value as cached.
func TestCacheRoundsToNearestEven(t *testing.T) {
	forEachISA(t, func(r rig) {
		values := []float32{0, 1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11, 0x1p-25, 0x3p-25, 0x1p-14 - 0x1p-26, 65504, -65519}
		for len(values) < 512 {
			values = append(values, float32(r.NormFloat64()*math.Exp2(float64(r.IntN(40)-28))))
		}
		for _, dtype := range dtypes {
			a, qkv := attention{heads: 1, kvHeads: 1, dim: 512, length: 1, dtype: dtype}, append(make([]float32, 2*512), values...)
			r.near(dtype, a.run(r, r.alone, qkv, 1), a.want(qkv), 0)
		}
	})
}

func TestKeyBeyondFloat16IsNotDroppedSilently(t *testing.T) {
	forEachISA(t, func(r rig) {
		a := attention{heads: 1, kvHeads: 1, dim: 2, length: 2, dtype: quant.F16}
		// The second key's true score is -0.05. As an infinity it would weigh nothing.
		out := a.run(r, r.alone, []float32{0, 0, 0, 0, 1, 1, -1e-6, 0, 70000, 0, 3, 3}, 2)
		if out[0] != 1 || !math.IsNaN(float64(out[2])) {
			r.Errorf("attention gave %v, want 1 for the first token and NaN for the second", out)
		}
	})
}
