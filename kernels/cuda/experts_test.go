package cuda_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/cuda/cudatest"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

type expertsCase struct {
	op.Mixture
	rows, hidden, inner int
	layout              quant.Example
	output              cuda.Output
	// extras are biases and factors, and ties gives every expert the same score.
	extras, normed, ordered, ties bool
}

var clamped = op.Gate{Slope: 1.702, Limit: 1, Shift: 1}

func TestExpertsMatchTheReference(t *testing.T) {
	cases := []expertsCase{
		{Mixture: op.Mixture{Count: 1, Shared: true}, rows: 1, hidden: 16, inner: 16},
		{Mixture: op.Mixture{Count: 5, Top: 2, Normalise: true}, rows: 1, hidden: 272, inner: 1040, normed: true},
		{Mixture: op.Mixture{Count: 41, Top: 3, Shared: true}, rows: 4, hidden: 48, inner: 32, extras: true, ordered: true},
		{Mixture: op.Mixture{Count: 41, Top: 3, Shared: true}, rows: 9, hidden: 48, inner: 32, extras: true, ordered: true, normed: true},
		{Mixture: op.Mixture{Count: 130, Top: 11}, rows: 2, hidden: 96, inner: 16, normed: true, extras: true},
		{Mixture: op.Mixture{Count: 40, Top: 2}, rows: 1, hidden: 16, inner: 16, ties: true},
		{Mixture: op.Mixture{Count: 3, Top: 2, Normalise: true}, rows: 141, hidden: 32, inner: 16},
	}
	if !cudatest.Emulated {
		cases = append(cases,
			expertsCase{Mixture: op.Mixture{Count: 513, Top: 31, Shared: true}, rows: 1, hidden: 160, inner: 32},
			expertsCase{Mixture: op.Mixture{Count: 9, Top: 8}, rows: 1, hidden: 16, inner: 4096}, // the widest that is not sorted
			expertsCase{Mixture: op.Mixture{Count: 9, Top: 8}, rows: 1, hidden: 16, inner: 4112},
			expertsCase{Mixture: op.Mixture{Count: 16, Top: 4}, rows: 2, hidden: 2880, inner: 256, normed: true},
			expertsCase{Mixture: op.Mixture{Count: 128, Top: 8}, rows: 2100, hidden: 128, inner: 32, normed: true})
	}
	eachType(t, func(r *rig) {
		for i, c := range cases {
			c.layout.Code, c.output, c.Gate = r.dtype, outputs[(i+r.rand.IntN(3))%3], []op.Gate{op.SiLU, clamped, op.GELU}[i%3]
			r.checkExperts(c)
		}
	})
}

func TestChosenExpertsAreReadInEveryLayout(t *testing.T) {
	eachType(t, func(r *rig) {
		for i, example := range quant.ExampleLayouts() {
			example.Inputs = quant.Inputs{}
			r.checkExperts(expertsCase{
				Mixture: op.Mixture{Count: 3, Top: 2, Normalise: true, Gate: op.SiLU}, rows: 1, hidden: 160, inner: 32,
				layout: example, output: cuda.AddToFloat, extras: i%2 == 0, ordered: i%3 == 0,
			})
		}
	})
}

// bank is experts on the device, and as the reference has them.
type bank struct {
	cuda.Bank
	parts []ref.Part
	bias  []float32
}

func (r *rig) bank(c expertsCase, n, k int, ordered bool) (b bank) {
	var data []byte
	var orders []int32
	format := pack.FormatOf(c.layout.Layout, r.dtype)
	for range c.Count {
		packed, part := packRows(&format, quant.RandomRows(c.layout.Layout, n, k, r.rand.Uint64()), n, k)
		for _, input := range r.rand.Perm(k) {
			if ordered {
				part.Order = append(part.Order, int32(input))
			}
		}
		data, orders, b.parts = append(data, packed...), append(orders, part.Order...), append(b.parts, part)
	}
	if c.extras {
		b.bias = r.random(c.Count*n, 1)
	}
	b.Bank = cuda.Bank{W: cuda.Weights{At: put(r, data), N: n, Format: &format, Order: put(r, orders)}, Count: c.Count, K: k, Bias: put(r, b.bias)}
	return b
}

func (b bank) product(x []float32, expert int) []float32 {
	bias := b.bias
	if bias != nil {
		bias = bias[expert*b.W.N:]
	}
	return ref.Product(x, b.parts[expert:][:1], bias, b.K, nil)
}

// isCloseRace reports whether rounding could change which experts have the best scores.
func isCloseRace(scores []float32, m op.Mixture) bool {
	ranked := slices.Sorted(slices.Values(scores[:m.Count-m.Taken()+m.Top]))
	last := len(ranked) - m.Top
	return m.Top > 0 && ranked[last]-ranked[last-1] < 0.03
}

// asStored rounds values that pass between kernels in 16 bits.
func (r *rig) asStored(values []float32) []float32 {
	r.dtype.Decode(values, r.encode(values))
	return values
}

func (r *rig) checkExperts(c expertsCase) {
	r.Helper()
	const eps = 1e-5
	router, scale := r.random(c.Count*c.hidden, 4/float64(16+c.hidden/8)), r.random(c.hidden, 1)
	var routerBias, factors, stream, want []float32
	if c.extras {
		routerBias, factors = r.random(c.Count, 1), r.random(c.Count, 1)
	} else if c.ties {
		clear(router)
	}
	gateUp, down := r.bank(c, 2*c.inner, c.hidden, c.ordered), r.bank(c, c.hidden, c.inner, false)
	for len(stream) < c.rows*c.hidden {
		row := r.random(c.hidden, 1)
		x, sums := row, make([]float32, c.hidden)
		if c.normed {
			x = r.asStored(ref.RMSNorm(row, scale, eps))
		}
		scores := ref.Linear(x, router, routerBias, c.hidden)
		if !c.ties && isCloseRace(scores, c.Mixture) {
			continue
		}
		for _, choice := range ref.Route(scores, factors, c.Mixture) {
			for i, v := range down.product(r.asStored(ref.Gated(gateUp.product(x, choice.Expert), c.inner, c.Gate)), choice.Expert) {
				sums[i] += choice.Weight * v
			}
		}
		stream, want = append(stream, row...), append(want, sums...)
	}

	denseFormat := pack.FormatOf(quant.Layout{Code: r.dtype}, r.dtype)
	e := cuda.Experts{
		Output: c.output, X: r.putHalves(stream), Factors: put(r, factors), Top: c.Top, Shared: c.Shared, Normalise: c.Normalise,
		GateUp: gateUp.Bank, Down: down.Bank, Rows: c.rows,
		Scratch: r.poisoned(int(choose.Mixture{Count: c.Count, Taken: c.Taken(), Hidden: c.hidden, Inner: c.inner}.Scratch(c.rows).Bytes / 2)),
	}
	e.GateUp.Gate = cuda.Gate(c.Gate)
	e.Router = cuda.Linear{X: e.X, W: []cuda.Weights{{At: r.putHalves(router), N: c.Count, Format: &denseFormat}}, Bias: put(r, routerBias), K: c.hidden}
	if c.normed {
		e.X = r.poisoned(len(stream))
		e.Router.X, e.Router.Norm, e.Router.Prepared = put(r, stream), cuda.Norm{Scale: put(r, scale), Eps: eps}, e.X
	}
	before := r.random(len(want), 0.1)
	e.Y = put(r, before)
	r.Experts(e)

	got := get[float32](r, e.Y, len(want))
	switch c.output {
	case cuda.ToHalf:
		got = r.getHalves(e.Y, len(want))
	case cuda.AddToFloat:
		want = ref.Add(want, before)
	}
	r.near(fmt.Sprintf("%d rows through %d of %d experts in %v", c.rows, c.Taken(), c.Count, c.layout.Layout), got, want, 12*r.rounding())
}
