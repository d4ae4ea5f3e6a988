package ref

import (
	"fmt"
	"math"
	"slices"

	"github.com/llmd/llmd/engine/op"
)

// DeltaWeights holds the values of an op.Delta's vectors.
type DeltaWeights struct {
	op.DeltaHeads
	Conv, Decay, StepBias, Norm []float32
	Eps                         float32
}

// DeltaState is what a layer remembers of a sequence. Its zero value has seen nothing.
type DeltaState struct {
	// matrices is [value head][value][key], and past the convolution's earlier inputs, oldest first.
	matrices, past []float32
}

// DeltaRule takes one token's row through a layer. It leaves the old state as it is.
func DeltaRule(x []float32, w DeltaWeights, old DeltaState) ([]float32, DeltaState) {
	channels, keys, values := w.Channels(), w.KeyHeads*w.KeyDim, w.ValueHeads*w.ValueDim
	if old.past == nil {
		old = DeltaState{make([]float32, values*w.KeyDim), make([]float32, (op.ConvTaps-1)*channels)}
	}
	seen, mixed := slices.Concat(old.past, x[:channels]), make([]float32, channels)
	for c := range mixed {
		sum := 0.0
		for tap := range op.ConvTaps {
			sum += float64(w.Conv[c*op.ConvTaps+tap]) * float64(seen[tap*channels+c])
		}
		mixed[c] = float32(sum * sigmoid(sum))
	}

	next, y := DeltaState{make([]float32, len(old.matrices)), seen[channels:]}, make([]float32, values)
	z, b, a := x[channels:], x[channels+values:], x[channels+values+w.ValueHeads:]
	for head := range w.ValueHeads {
		q, k := unit(row(mixed, w.KeyHead(head), w.KeyDim)), unit(row(mixed[keys:], w.KeyHead(head), w.KeyDim))
		decay := math.Exp(float64(w.Decay[head]) * softplus(float64(a[head])+float64(w.StepBias[head])))
		for v := head * w.ValueDim; v < (head+1)*w.ValueDim; v++ {
			before, after := row(old.matrices, v, w.KeyDim), row(next.matrices, v, w.KeyDim)
			mix(after, decay, before, sigmoid(float64(b[head]))*(float64(mixed[2*keys+v])-decay*dot(k, before)), k)
			y[v] = float32(dot(q, after) / math.Sqrt(float64(w.KeyDim)))
		}
	}
	y = RMSNorm(y, w.Norm, w.Eps)
	for i := range y {
		y[i] = float32(float64(y[i]) * float64(z[i]) * sigmoid(float64(z[i])))
	}
	return y, next
}

// SigmoidGate returns x times the sigmoid of by.
func SigmoidGate(x, by []float32) []float32 {
	y := make([]float32, len(x))
	for i := range y {
		y[i] = float32(float64(x[i]) * sigmoid(float64(by[i])))
	}
	return y
}

func softplus(x float64) float64 { return max(x, 0) + math.Log1p(math.Exp(-math.Abs(x))) }

func unit(x []float32) []float32 {
	const eps = 1e-6
	y := make([]float32, len(x))
	mix(y, 1/math.Sqrt(dot(x, x)+eps), x, 0, y)
	return y
}

// mix sets y to a*x + b*z.
//
//go:norace
func mix(y []float32, a float64, x []float32, b float64, z []float32) {
	for i := range y {
		y[i] = float32(a*float64(x[i]) + b*float64(z[i]))
	}
}

type stateKey struct {
	layer int
	state int32
}

// storedState knows how many tokens it has seen, so that a span cannot start from another position's.
type storedState struct {
	DeltaState
	tokens int
}

func (d *device) deltaRule(o op.DeltaRule, x []float32, rows []token) (y []float32, err error) {
	w := DeltaWeights{o.DeltaHeads, d.vectors[o.Conv], d.vectors[o.Decay], d.vectors[o.StepBias], d.vectors[o.Norm.Scale], o.Norm.Eps}
	var state storedState
	for i, t := range rows {
		switch t.pos {
		case 0:
			state = storedState{}
		case t.span.Pos:
			state = d.states[stateKey{o.Layer, t.span.From}]
		}
		if state.tokens != t.pos {
			return nil, fmt.Errorf("span %+v starts from a state of %d tokens", t.span, state.tokens)
		}
		out, next := DeltaRule(row(x, i, o.In.Width), w, state.DeltaState)
		y, state = append(y, out...), storedState{next, t.pos + 1}
		if t.snapshot != nil {
			d.states[stateKey{o.Layer, t.snapshot.State}] = state
		}
		if t.pos == t.span.Pos+t.span.Len-1 {
			d.states[stateKey{o.Layer, t.span.To}] = state
		}
	}
	return y, nil
}
