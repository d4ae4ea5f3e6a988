package cpu_test

import (
	"math"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/kernels/simd"
	"github.com/llmd/llmd/kernels/tiles"
	"github.com/llmd/llmd/quant"
)

// bank returns random weights in that many parts for each expert, and each expert's values.
func (r rig) bank(l quant.Layout, count, parts, rows, cols int, ordered bool) (b simd.Bank, values [][]float32) {
	var data []byte
	var orders, order []int32
	for range count {
		if ordered {
			order = r.order(cols)
		}
		var expert []float32
		for range parts {
			part, more := r.part(l, rows, cols, order)
			data, expert = append(data, part.Data...), append(expert, more...)
		}
		values, orders = append(values, expert), append(orders, order...)
	}
	data = append(r.guarded(len(data))[:0], data...)
	if ordered {
		orders = held(r, orders)
	}
	b.ExpertBytes, b.Bias = int64(len(data)/count), held(r, r.normal(count*parts*rows, 1))
	for i := range parts {
		b.Weight = append(b.Weight, simd.Matrix{Data: data[i*len(data)/count/parts:], Layout: l, Rows: rows, Cols: cols, Order: orders})
	}
	return b, values
}

// mixture is a layer of experts, with the values of their weights.
type mixture struct {
	op.Mixture
	kernel       simd.Experts
	width, inner int
	gateUp, down [][]float32
}

func (r rig) mixture(m op.Mixture, l quant.Layout, width, inner int, ordered bool) mixture {
	x := mixture{Mixture: m, width: width, inner: inner, kernel: simd.Experts{
		Top: m.Top, Shared: m.Shared, Normalise: m.Normalise, Gate: simd.Gate(m.Gate), Factors: held(r, r.normal(m.Count, 0.5)),
	}}
	x.kernel.GateUp, x.gateUp = r.bank(l, m.Count, 2, inner, width, ordered)
	x.kernel.Down, x.down = r.bank(l, m.Count, 1, width, inner, false)
	return x
}

func (m mixture) run(r rig, pool *simd.Pool, x, scores []float32) []float32 {
	e, tokens := m.kernel, len(x)/m.width
	choices := tokens * m.Taken()
	e.Out, e.In, e.Scores = r.blank(tokens, m.width), r.rows(x, m.width), r.rows(scores, m.Count)
	e.Sorted, e.Ungated, e.Gated = r.blank(choices, m.width), r.blank(choices, 2*m.inner), r.blank(choices, m.inner)
	e.Prepared = r.guarded(choices * tiles.InputBytes(e.Down.Weight[0].Layout, max(m.width, m.inner)))
	p := r.program(pool, tokens, 0)
	p.Experts(e)
	p.Run(oneSpan(0, tokens))
	return e.Out.Data
}

func (m mixture) want(x, scores []float32) []float32 {
	y := make([]float32, len(x))
	for t := range len(x) / m.width {
		for _, c := range ref.Route(scores[t*m.Count:][:m.Count], m.kernel.Factors, m.Mixture) {
			gateUp := ref.Linear(x[t*m.width:][:m.width], m.gateUp[c.Expert], m.kernel.GateUp.Bias[c.Expert*2*m.inner:][:2*m.inner], m.width)
			for i, v := range ref.Linear(ref.Gated(gateUp, m.inner, m.Gate), m.down[c.Expert], m.kernel.Down.Bias[c.Expert*m.width:][:m.width], m.inner) {
				y[t*m.width+i] += c.Weight * v
			}
		}
	}
	return y
}

func TestExperts(t *testing.T) {
	layouts := slices.DeleteFunc(quant.ExampleLayouts(), func(l quant.Example) bool { return l.Inputs != quant.Inputs{} })
	for _, dtype := range dtypes {
		layouts = append(layouts, quant.Example{Name: string(dtype), Layout: quant.Layout{Code: dtype}})
	}
	mixtures := []op.Mixture{
		{Count: 5, Top: 2, Normalise: true, Gate: op.Gate{Slope: 1.702, Limit: 1.5, Shift: 1}},
		{Count: 9, Top: 3, Shared: true, Gate: op.SiLU},
		{Count: 2, Top: 2, Gate: op.GELU},
	}
	forEachISA(t, func(r rig) {
		for n, l := range layouts {
			m := r.mixture(mixtures[n%3], l.Layout, 64, []int{48, 96}[n%2], n%4 == 0 && !l.Code.Dense())
			tokens := []int{2, 9, 70, 33}[n%4]
			x, scores := r.normal(tokens*m.width, 1), r.normal(tokens*m.Count, 2)
			clear(scores[:m.Count]) // a tie
			together, last := m.run(r, r.crowd, x, scores), m.run(r, r.alone, x[len(x)-m.width:], scores[len(scores)-m.Count:])
			r.near(l.Name, together, m.want(x, scores), 2*packedTolerance(l.Layout)) // two products
			r.identical(l.Name, together[len(x)-m.width:], last)
		}
	})
}

func TestExpertsReadOnlyTheChosenAndHideNoNaN(t *testing.T) {
	forEachISA(t, func(r rig) {
		m := r.mixture(op.Mixture{Count: 4, Top: 2, Normalise: true, Gate: op.SiLU}, quant.Layout{Code: quant.BF16}, 32, 32, false)
		m.kernel.GateUp.ExpertBytes, m.kernel.Down.ExpertBytes = 1<<46, 1<<46 // only the first expert can be read
		m.Top, m.kernel.Top = 1, 1
		x, nan := r.normal(2*32, 1), float32(math.NaN())
		scores := []float32{1, 0, 0, 0, nan, 0, 5, 0}
		got := m.run(r, r.crowd, x, scores)
		r.near("the first row", got[:32], m.want(x[:32], scores), 1e-5)
		if !math.IsNaN(float64(got[32])) {
			r.Errorf("a score of NaN gave %v", got[32])
		}
	})
}
