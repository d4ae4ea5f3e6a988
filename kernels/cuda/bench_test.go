//go:build cuda

package cuda_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

// The benchmarks use Llama-3.1-8B's shapes, and rotate over more memory than L2 holds.
var llamaHeads = choose.Heads{Query: 32, KV: 8, Dim: 128}

// noise returns that many bytes of random 16-bit values.
func (r *rig) noise(bytes int64, scale float64) cuda.Ptr {
	at := r.alloc(bytes)
	pattern, err := r.device.AllocHost(int(min(bytes, 8<<20)))
	r.must(err)
	copy(pattern, slices.Repeat(r.encode(r.random(1<<16, scale)), 64))
	for done := int64(0); done < bytes; done += int64(len(pattern)) {
		r.must(r.device.Upload(at+cuda.Ptr(done), pattern[:min(int64(len(pattern)), bytes-done)]))
	}
	return at
}

// time replays a graph of launches, and reports the cost of one.
func (r *rig) time(b *testing.B, launches int, bytes, flops float64, launch func(i int)) {
	all := func() error {
		for i := range launches {
			launch(i)
		}
		return r.Err()
	}
	r.must(all())
	graph, err := r.device.Capture(all)
	r.must(err)
	r.must(graph.Launch())
	r.must(r.device.Wait())
	for b.Loop() {
		r.must(graph.Launch())
		r.must(r.device.Wait())
	}
	seconds := b.Elapsed().Seconds() / float64(b.N*launches)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(seconds*1e6, "µs")
	b.ReportMetric(bytes/seconds/1e9, "GB/s")
	b.ReportMetric(flops/seconds/1e12, "TFLOP/s")
}

// BenchmarkLayerProducts times the four products of a layer, with their norms.
func BenchmarkLayerProducts(b *testing.B) {
	for _, example := range append(quant.ExampleLayouts(), dense) {
		for _, rows := range []int{1, 2, 4, 8, 16, 32, 64, 128, 208, 512, 4096} {
			b.Run(fmt.Sprintf("%s/rows=%d", example.Name, rows), func(b *testing.B) {
				newRig(b, quant.BF16).timeLayer(b, example.Layout, rows)
			})
		}
	}
}

func (r *rig) timeLayer(b *testing.B, layout quant.Layout, rows int) {
	const layers, hidden, inner, qkv = 4, 4096, 14336, 6144
	r.useLibrary()
	format, inputs := pack.FormatOf(layout, r.dtype), int64(rows)*inner*2
	bytes := format.Bytes(qkv+hidden+2*inner, hidden) + format.Bytes(hidden, inner)
	weights, x, norm := r.noise(layers*bytes, 0.02), r.noise(inputs, 1), cuda.Norm{Scale: r.noise(hidden*4, 1), Eps: 1e-5}
	y, prepared, ungated := r.alloc(inputs), r.alloc(inputs), r.alloc(2*inputs)
	r.time(b, 8*layers, float64(bytes), 2*hidden*(qkv+hidden+3*inner)*float64(rows), func(layer int) {
		at := weights + cuda.Ptr(int64(layer%layers)*bytes)
		for _, l := range []cuda.Linear{
			{W: []cuda.Weights{{N: qkv}}, K: hidden, YStride: qkv, Norm: norm},
			{W: []cuda.Weights{{N: hidden}}, K: hidden, YStride: hidden, Output: cuda.AddToFloat},
			{W: []cuda.Weights{{N: 2 * inner}}, K: hidden, YStride: inner, Output: cuda.ToSwiGLU, Norm: norm},
			{W: []cuda.Weights{{N: hidden}}, K: inner, YStride: hidden, Output: cuda.AddToFloat},
		} {
			l.Y, l.X, l.Rows, l.Prepared, l.Ungated, l.W[0].At, l.W[0].Format = y, x, rows, prepared, ungated, at, &format
			r.Linear(l)
			at += cuda.Ptr(format.Bytes(l.W[0].N, l.K))
		}
	})
}

func BenchmarkAttention(b *testing.B) {
	for _, cache := range []quant.DType{quant.BF16, quant.E4M3} {
		b.Run(string(cache), func(b *testing.B) { benchmarkAttention(b, cache) })
	}
}

func benchmarkAttention(b *testing.B, dtype quant.DType) {
	const layers = 4
	for _, c := range []struct{ streams, pos, tokens int }{
		{1, 0, 512}, {1, 0, 4096}, {1, 0, 8192}, {1, 32768, 200}, {1, 200, 1}, {1, 4096, 1}, {1, 32767, 1}, {200, 192, 1}, {32, 8191, 1},
		{32, 32767, 1},
	} {
		b.Run(fmt.Sprintf("streams=%d/cached=%d/new=%d", c.streams, c.pos, c.tokens), func(b *testing.B) {
			r, h := newRig(b, quant.BF16), llamaHeads
			spans, rows := spansOf(slices.Repeat([]int{c.pos, c.tokens}, c.streams)...)
			tableLen := choose.CeilDiv(c.pos+c.tokens, choose.PageSize)
			var tables []int32
			for _, page := range r.rand.Perm(c.streams * tableLen) {
				tables = append(tables, int32(page))
			}
			layerBytes := int64(len(tables)) * pageBytes(h, dtype)
			pool := r.noise(layers*layerBytes, 1)
			cache := cuda.Cache{Tables: put(r, tables), TableLen: tableLen, KVHeads: h.KV, HeadDim: h.Dim, DType: dtype}
			a := r.attention(h, cache, r.noise(int64(rows*(h.Query+2*h.KV)*h.Dim*2), 1), rows)
			prefill, decode := r.workList(h.PrefillWork(nil, spans, r.device.Card())), r.workList(h.DecodeWork(nil, spans, r.device.Card()))
			flops := 4 * float64(rows*h.Query*h.Dim) * (float64(c.pos) + float64(c.tokens+1)/2)
			rope := cuda.RoPE{Cache: cache, Heads: h.Query, Angles: put(r, r.random(c.streams*h.Dim, 0.7))}
			r.time(b, 8*layers, float64(layerBytes), flops, func(i int) {
				a.Cache.Pages = pool + cuda.Ptr(int64(i%layers)*layerBytes)
				if r.Prefill(a, prefill); decode.Len > 0 {
					r.RoPEAndDecode(rope, a, decode)
				}
			})
		})
	}
}

func BenchmarkSteer(b *testing.B) {
	const vocab = 128256
	for name, steer := range map[string]cuda.Steer{
		"mask": {}, "mask,typical": {TypicalP: 0.9}, "mask,xtc": {XTCThreshold: 0.1},
		"mask,all": {DynatempMax: 1.5, DynatempExponent: 1, TopNSigma: 3, TopA: 0.1, TypicalP: 0.9, XTCThreshold: 0.1},
	} {
		for _, rows := range []int{1, 200} {
			b.Run(fmt.Sprintf("%s/rows=%d", name, rows), func(b *testing.B) {
				r := newRig(b, quant.F32)
				// The mask has all tokens, since those that it rules out would be gone for the next round.
				steer.Query = cuda.Query{Target: -1, Top: -1, Uniform: 1 << 52, Temperature: 0.8, TopP: 1}
				steer.Allowed = put(r, slices.Repeat([]uint32{1<<32 - 1}, vocab/32))
				steers, logits := slices.Repeat([]cuda.Steer{steer}, rows), slices.Repeat(r.random(vocab, 2), rows)
				for i := range steers {
					steers[i].Index = int32(i)
				}
				s, at := r.sampler(vocab, logits, make([]cuda.Query, rows), make([]uint16, vocab), nil), put(r, steers)
				r.time(b, 16, float64(4*len(logits)), 0, func(int) { r.Steer(rows, at, s) })
			})
		}
	}
}

func BenchmarkSample(b *testing.B) {
	const vocab = 128256
	for name, query := range map[string]cuda.Query{
		"greedy": {}, "temperature": {Temperature: 0.8, TopP: 1}, "top-p": {Temperature: 0.8, TopP: 0.95},
		"top-k,top-p": {Temperature: 0.8, TopP: 0.95, TopK: 40},
	} {
		for _, rows := range []int{1, 200} {
			b.Run(fmt.Sprintf("%s/rows=%d", name, rows), func(b *testing.B) {
				r := newRig(b, quant.F32)
				query.Target, query.Top, query.Uniform = -1, -1, 1<<52
				logits := slices.Repeat(r.random(vocab, 2), rows)
				s := r.sampler(vocab, logits, slices.Repeat([]cuda.Query{query}, rows), make([]uint16, vocab), nil)
				surveys := r.surveys(rows, vocab)
				r.time(b, 16, float64(4*len(logits)), 0, func(int) { r.Sample(rows, s, surveys) })
			})
		}
	}
}
