// Package ref is the slow, plain back end that judges the others. Its functions
// take row-major float32 matrices, sum in float64, and return new slices.
package ref

import (
	"math"
	"runtime"
	"slices"
	"sync"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// Linear returns x times the transpose of w, plus a bias that may be nil. Rows
// of both x and w have cols values.
func Linear(x, w, bias []float32, cols int) []float32 {
	rows, outputs := len(x)/cols, len(w)/cols
	y, fours := make([]float32, rows*outputs), make([][4]float64, (rows+3)/4*cols)
	for t := range rows {
		for k, v := range row(x, t, cols) {
			fours[t/4*cols+k][t%4] = float64(v)
		}
	}
	inParallel(outputs, len(x), func(n int) {
		for first := 0; first < rows; first += 4 {
			sums := fourDots(fours[first/4*cols:], row(w, n, cols))
			for i, sum := range sums[:min(4, rows-first)] {
				if bias != nil {
					sum += float64(bias[n])
				}
				y[(first+i)*outputs+n] = float32(sum)
			}
		}
	})
	return y
}

// RMSNorm normalises each run of len(scale) values: a row, or a head.
func RMSNorm(x, scale []float32, eps float32) []float32 {
	y, width := make([]float32, len(x)), len(scale)
	for t := range len(x) / width {
		in := row(x, t, width)
		rms := math.Sqrt(dot(in, in)/float64(width) + float64(eps))
		for i, v := range in {
			y[t*width+i] = float32(float64(v) / rms * float64(scale[i]))
		}
	}
	return y
}

// RoPE rotates the heads of one token, which lie end to end in x.
func RoPE(x []float32, pos int, rope *op.RoPE) []float32 {
	y, half := make([]float32, len(x)), len(rope.InvFreq)
	for i, frequency := range rope.InvFreq {
		sin, cos := math.Sincos(float64(float32(float32(pos) * frequency)))
		sin, cos = sin*float64(rope.Scale), cos*float64(rope.Scale)
		for j := i; j < len(x); j += 2 * half {
			a, b := float64(x[j]), float64(x[j+half])
			y[j], y[j+half] = float32(a*cos-b*sin), float32(b*cos+a*sin)
		}
	}
	return y
}

// Cached returns what a cache of that type keeps of one token's keys, or of its
// values. The checkpoint's scales, one for each head, may be nil.
func Cached(heads []float32, cache quant.DType, headDim int, scales []float32) []float32 {
	y := slices.Clone(heads)
	for head := range len(y) / headDim {
		switch values := row(y, head, headDim); {
		case cache.Dense():
			for i, v := range values {
				values[i] = cache.Round(v)
			}
		case cache == quant.E4M3 && scales != nil:
			cache.RoundScaled(values, scales[head])
		default:
			cache.RoundScaled(values, 0)
		}
	}
	return y
}

// Attention returns the output for the last token of a sequence. q holds that
// token's heads; keys and values hold a row of KVHeads*HeadDim for each position
// up to its own. Norms and RoPE have been applied; the window is applied here.
func Attention(q, keys, values []float32, a op.Attention) []float32 {
	return AttentionWithSinks(q, keys, values, nil, a)
}

// AttentionWithSinks is [Attention] with the values of a.Sinks, which may be nil.
func AttentionWithSinks(q, keys, values, sinks []float32, a op.Attention) []float32 {
	length, first := len(keys)/(a.KVHeads*a.HeadDim), 0
	if a.Window > 0 {
		first = max(0, length-a.Window)
	}
	y := make([]float32, len(q))
	scores := make([]float64, length)
	for head := range a.Heads {
		kvHead, best := head/(a.Heads/a.KVHeads), math.Inf(-1)
		for j := first; j < length; j++ {
			scores[j] = float64(a.Scale) * dot(row(q, head, a.HeadDim), row(keys, j*a.KVHeads+kvHead, a.HeadDim))
			best = max(best, scores[j])
		}
		sums, total := make([]float64, a.HeadDim), 0.0
		if sinks != nil {
			total = math.Exp(float64(sinks[head]) - best)
		}
		for j := first; j < length; j++ {
			weight := math.Exp(scores[j] - best)
			addScaled(sums, weight, row(values, j*a.KVHeads+kvHead, a.HeadDim))
			total += weight
		}
		for i, sum := range sums {
			y[head*a.HeadDim+i] = float32(sum / total)
		}
	}
	return y
}

// SwiGLU takes rows of [gate | up], each half inner wide, and returns silu(gate) * up.
func SwiGLU(x []float32, inner int) []float32 { return Gated(x, inner, op.SiLU) }

// Add returns the sum of two matrices.
func Add(x, delta []float32) []float32 {
	y := make([]float32, len(x))
	for i := range y {
		y[i] = x[i] + delta[i]
	}
	return y
}

func row(x []float32, i, width int) []float32 { return x[i*width : (i+1)*width] }

// The race detector would make the inner loops twenty times slower.
//
//go:norace
func dot(a, b []float32) (sum float64) {
	for i, v := range a {
		sum += float64(v) * float64(b[i])
	}
	return sum
}

// fourDots takes four rows at once, interleaved, so that no addition waits for the last.
//
//go:norace
func fourDots(x [][4]float64, w []float32) [4]float64 {
	var a, b, c, d float64
	x = x[:len(w)]
	for k, v := range w {
		weight, four := float64(v), &x[k]
		a, b, c, d = a+weight*four[0], b+weight*four[1], c+weight*four[2], d+weight*four[3]
	}
	return [4]float64{a, b, c, d}
}

//go:norace
func addScaled(sums []float64, weight float64, x []float32) {
	for i, v := range x {
		sums[i] += weight * float64(v)
	}
}

// inParallel calls do for each index below n, on all cores if n times the cost of a call repays it.
func inParallel(n, cost int, do func(i int)) {
	const worthwhile = 1 << 20
	workers := min(runtime.GOMAXPROCS(0), 1+n*cost/worthwhile)
	share := func(worker int) {
		for i := worker * n / workers; i < (worker+1)*n/workers; i++ {
			do(i)
		}
	}
	var wg sync.WaitGroup
	for worker := 1; worker < workers; worker++ {
		wg.Go(func() { share(worker) })
	}
	share(0)
	wg.Wait()
}
