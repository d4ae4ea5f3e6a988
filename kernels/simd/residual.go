package simd

// #include "ops.h"
import "C"

// AddNormed writes gain * (residual + norm(delta)). The norm acts on each run of as many
// values as it has scales, and the gain has one entry or is nil.
func (p *Program) AddNormed(out, residual, delta Rows, norm Norm, gain []float32) {
	record(p, C.ADD_NORMED, out.Sampled, C.add_normed_op{
		out: p.rows(out, out.Width), residual: p.rows(residual, out.Width), delta: p.rows(delta, out.Width),
		gain: optional(gain, 1), norm: norm.c(len(norm.Scale)), width: C.int(out.Width), run: C.int(len(norm.Scale)),
	})
}

// Scale multiplies x in place. A limit other than zero then makes that limit * tanh(x / limit).
func (p *Program) Scale(x Rows, by, limit float32) {
	record(p, C.SCALE, x.Sampled, C.scale_op{values: p.rows(x, x.Width), width: C.int(x.Width), by: C.float(by), cap: C.float(limit)})
}

// GateColumns writes the activation of gates, and of the columns of ups from first on.
func (p *Program) GateColumns(out, gates, ups Rows, first int, g Gate) {
	p.rows(ups, max(ups.Width, first+out.Width))
	record(p, C.GATE_COLUMNS, out.Sampled, C.gate_columns_op{
		out: p.rows(out, out.Width), gates: p.rows(gates, out.Width), ups: address[C.float](ups.Data[first:]),
		width: C.int(out.Width), ups_width: C.int(ups.Width), gate: g.c(),
	})
}
