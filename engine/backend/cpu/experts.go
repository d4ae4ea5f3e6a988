package cpu

import (
	"cmp"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/kernels/simd"
)

func (l *lowering) experts(o op.Experts) error {
	return l.mixture(o.Mixture, l.rows(o.Out), l.rows(o.In), l.rows(o.RouterIn))
}

func (l *lowering) mixture(m op.Mixture, out, in, routerIn simd.Rows) (err error) {
	at := l.layout.Experts
	e := simd.Experts{
		Out: out, In: in, Scores: simd.Rows{Data: region[float32](l.device, at.Scores), Width: m.Count},
		Top: m.Top, Shared: m.Shared, Normalise: m.Normalise, Factors: l.weights.vector(m.Factors), Gate: simd.Gate(m.Gate),
		Sorted:   simd.Rows{Data: region[float32](l.device, at.Sorted), Width: in.Width},
		Ungated:  simd.Rows{Data: region[float32](l.device, at.Ungated), Width: 2 * m.Inner()},
		Gated:    simd.Rows{Data: region[float32](l.device, at.Gated), Width: m.Inner()},
		Prepared: region[byte](l.device, at.Prepared),
	}
	bank := func(w *op.Matrix) simd.Bank {
		b := l.weights.bank(w, m.Count)
		if l.exact && w.Exact != nil {
			b.Stream = func(expert int, record func(simd.Matrix, int)) {
				err = cmp.Or(err, l.streamExact(w.Expert(expert, m.Count), at.Exact, record))
			}
		}
		return b
	}
	e.GateUp, e.Down = bank(m.GateUp), bank(m.Down)
	l.program.Linear(simd.Linear{
		Out: e.Scores, In: routerIn, Weight: l.weights.matrix(m.Router), Bias: l.weights.vector(m.Router.Bias), Prepared: e.Prepared,
	})
	l.program.Experts(e)
	return err
}

func (w *weights) bank(m *op.Matrix, count int) simd.Bank {
	placed, parts := w.Bank(m), len(m.Parts)/count
	b := simd.Bank{ExpertBytes: int64(parts) * placed.PartBytes, Bias: w.vector(m.Bias)}
	if placed.Layout.Code.Dense() {
		parts = 1 // they lie end to end
	}
	for i := range int64(parts) {
		part := simd.Matrix{Data: w.memory.Bytes[placed.Offset+i*placed.PartBytes:], Layout: placed.Layout, Rows: m.Rows / count / parts, Cols: m.Cols}
		if placed.Orders >= 0 {
			part.Order = simd.View[int32](w.memory.Bytes[placed.Orders:])[:count*m.Cols]
		}
		b.Weight = append(b.Weight, part)
	}
	return b
}
