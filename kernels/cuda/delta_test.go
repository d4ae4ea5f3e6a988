package cuda_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/quant"
)

// deltaLayer is a layer with random weights, and a pool of states that start as NaN.
type deltaLayer struct {
	*rig
	weights ref.DeltaWeights
	launch  cuda.DeltaRule
	width   int
}

// deltaSpan takes its snapshot, if it has one, at the end of its first piece.
type deltaSpan struct {
	pos, len           int
	from, to, snapshot int32
}

func newDeltaLayer(r *rig, h op.DeltaHeads, states, rows int) *deltaLayer {
	w := ref.DeltaWeights{DeltaHeads: h, Conv: r.random(op.ConvTaps*h.Channels(), 0.6), StepBias: r.random(h.ValueHeads, 1), Norm: r.random(h.ValueDim, 1), Eps: 1e-4}
	for head := range h.ValueHeads { // from a long memory to hardly any
		w.Decay = append(w.Decay, -float32(math.Pow(8, float64(head%4-2))))
	}
	width, bytes := h.Channels()+h.ValueHeads*(h.ValueDim+2), h.StateBytes(2)
	return &deltaLayer{r, w, cuda.DeltaRule{
		States: put(r, slices.Repeat([]byte{0xff}, states*int(bytes))), StateBytes: bytes, Scratch: r.alloc(int64(choose.DeltaTokenBytes * rows * h.ValueHeads)),
		Conv: put(r, w.Conv), Decay: put(r, w.Decay), StepBias: put(r, w.StepBias), Norm: put(r, w.Norm), Eps: w.Eps,
		Rows: int32(rows), InStride: int32(choose.CeilDiv(width, 8) * 8), Share: int32(h.Share), Skew: int32(h.Skew),
		KeyHeads: int32(h.KeyHeads), ValueHeads: int32(h.ValueHeads), KeyDim: int32(h.KeyDim), ValueDim: int32(h.ValueDim),
	}, width}
}

func (l *deltaLayer) work(spans []deltaSpan) (work cuda.DeltaWork, rows int) {
	var lone, pieces []choose.Piece
	var starts []int32
	for _, s := range spans {
		own := choose.AppendPieces(nil, choose.Span{Row: rows, Pos: s.pos, Len: s.len}, s.from, s.to)
		if own[0].Snapshot, rows = s.snapshot, rows+s.len; s.len == 1 {
			lone = append(lone, own[0])
		} else {
			starts, pieces = append(starts, int32(len(pieces))), append(pieces, own...)
		}
	}
	return cuda.DeltaWork{
		Lone: cuda.WorkList{At: put(l.rig, lone), Len: len(lone)}, Pieces: cuda.WorkList{At: put(l.rig, pieces), Len: len(pieces)},
		Starts: cuda.WorkList{At: put(l.rig, starts), Len: len(starts)},
	}, rows
}

func TestDeltaRuleCarriesItsStateFromStepToStep(t *testing.T) {
	const none = choose.NoState
	steps := [][]deltaSpan{
		{{0, 47, 0, 0, 1}, {0, 1, 0, 2, none}, {0, 2, 0, 3, none}},
		{{47, 2, 0, 0, 4}, {1, 14, 2, 2, none}, {16, 83, 1, 5, 6}, {2, 1, 3, 3, none}},
		{{48, 1, 4, 7, none}, {15, 1, 2, 2, 8}, {32, 3, 6, 6, none}, {3, 13, 3, 3, none}},
		{{49, 1, 0, 0, none}, {16, 16, 8, 1, none}, {16, 1, 2, 2, none}, {99, 1, 5, 5, none}, {49, 5, 7, 7, none}},
	}
	eachType(t, func(r *rig) {
		for _, h := range []op.DeltaHeads{
			{KeyHeads: 2, ValueHeads: 3, KeyDim: 128, ValueDim: 128, Share: 2, Skew: 1},
			{KeyHeads: 2, ValueHeads: 4, KeyDim: 48, ValueDim: 80, Share: 1},
		} {
			l, states := newDeltaLayer(r, h, 9, 100), map[int32]ref.DeltaState{}
			for i, spans := range steps {
				work, rows := l.work(spans)
				x := r.random(rows*int(l.launch.InStride), 1)
				var want []float32
				for _, s := range spans {
					var state ref.DeltaState
					if s.pos > 0 {
						state = states[s.from]
					}
					for pos := s.pos; pos < s.pos+s.len; pos++ {
						var y []float32
						y, state = ref.DeltaRule(x[len(want)/(h.ValueHeads*h.ValueDim)*int(l.launch.InStride):][:l.width], l.weights, state)
						if want = append(want, y...); pos == s.pos|(choose.PageSize-1) {
							states[s.snapshot] = state
						}
					}
					states[s.to] = state
				}
				l.launch.In, l.launch.Out = r.putHalves(x), r.poisoned(len(want))
				r.DeltaRule(l.launch, work)
				r.nearAsAWhole(fmt.Sprintf("%+v, step %d", h, i), r.getHalves(l.launch.Out, len(want)), want, h.ValueHeads*h.ValueDim)
			}
		}
	})
}

// nearAsAWhole is [rig.near] for the lengths of rows. One value says little: the norm
// magnifies the rounding of a head whose query all but misses its keys.
func (r *rig) nearAsAWhole(what string, got, want []float32, width int) {
	r.Helper()
	rows, typical := len(want)/width, 0.0
	wrong, own := make([]float64, rows), make([]float64, rows)
	for i, w := range want {
		wrong[i/width], own[i/width] = math.Hypot(wrong[i/width], float64(got[i]-w)), math.Hypot(own[i/width], float64(w))
		typical = math.Hypot(typical, float64(w)/math.Sqrt(float64(rows)))
	}
	for row := range rows {
		if !(wrong[row] <= 2*r.rounding()*(own[row]+typical)) {
			r.Errorf("%s: row %d, of length %.3g, is off by %.3g", what, row, own[row], wrong[row])
			return
		}
	}
}

func TestSigmoidGate(t *testing.T) {
	eachType(t, func(r *rig) {
		const n = 2056
		x, by, out := r.random(n, 1), r.random(n, 30), r.poisoned(n)
		r.SigmoidGate(out, r.putHalves(x), r.putHalves(by), n)
		r.near("gate", r.getHalves(out, n), ref.SigmoidGate(x, by), r.rounding())
	})
}

// BenchmarkDeltaRule times one layer of Qwen3.5-9B.
func BenchmarkDeltaRule(b *testing.B) {
	for _, size := range []struct{ spans, tokens int }{{1, 1}, {64, 1}, {1, 256}, {1, 4096}, {16, 256}} {
		b.Run(fmt.Sprintf("%dx%d", size.spans, size.tokens), func(b *testing.B) {
			r := newRig(b, quant.BF16)
			l := newDeltaLayer(r, op.DeltaHeads{KeyHeads: 16, ValueHeads: 32, KeyDim: 128, ValueDim: 128, Share: 2}, size.spans, size.spans*size.tokens)
			var spans []deltaSpan
			for i := range int32(size.spans) {
				spans = append(spans, deltaSpan{choose.PageSize, size.tokens, i, i, choose.NoState})
			}
			work, rows := l.work(spans)
			l.launch.In, l.launch.Out = r.alloc(2*int64(rows)*int64(l.launch.InStride)), r.alloc(2*int64(rows)*32*128)
			r.DeltaRule(l.launch, work)
			r.must(r.device.Wait())
			b.ResetTimer()
			for range b.N {
				r.DeltaRule(l.launch, work)
			}
			r.must(r.Err())
			r.must(r.device.Wait())
		})
	}
}
