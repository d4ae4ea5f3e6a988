package simd

// #include "ops.h"
import "C"

import (
	"unsafe"

	"github.com/llmd/llmd/kernels/tiles"
)

// Experts sends each row of In through the MLPs that its Scores choose, and sums their weighted
// results. The fields are those of op.Mixture. No two of its buffers may overlap.
type Experts struct {
	Out, In, Scores   Rows
	Top               int
	Shared, Normalise bool
	Factors           []float32
	GateUp, Down      Bank
	Gate              Gate
	// These are scratch, with a row for each choice of each token. Sorted is as wide as In.
	Sorted, Ungated, Gated Rows
	Prepared               []byte
}

// Bank is one product's weights for every expert.
type Bank struct {
	// Weight is the first expert's. Each further one's lies ExpertBytes on, and its order follows the last.
	Weight      []Matrix
	ExpertBytes int64
	// Bias has those of all experts in turn.
	Bias []float32
	// Stream, if set, takes the place of Weight. It has record note a product for each run of an
	// expert's rows, and must [Program.Flush] before it reuses their memory.
	Stream func(expert int, record func(rows Matrix, first int))
}

// Experts records a mixture, which reads only the weights of the experts that were chosen.
func (p *Program) Experts(e Experts) {
	count, taken := e.Scores.Width, e.Top
	if e.Shared {
		taken++
	}
	for _, r := range []Rows{e.Sorted, e.Ungated, e.Gated} {
		atLeast[float32](r.Data, p.maxRows*taken*r.Width)
	}
	args := C.mixture_op{
		out: p.rows(e.Out, e.In.Width), in: p.rows(e.In, e.Sorted.Width), sorted: address[C.float](e.Sorted.Data), width: C.int(e.In.Width),
		scores: p.rows(e.Scores, count), factors: optional(e.Factors, count), routing: p.routingFor(count, taken),
		count: C.int(count), top: C.int(e.Top), taken: C.int(taken), normalise: C.bool(e.Normalise),
	}
	for _, kind := range []C.op_kind{C.ROUTE, C.SORT, C.SCATTER} {
		record(p, kind, false, args)
	}
	p.bank(args, e.GateUp, Linear{Out: e.Ungated, In: e.Sorted, Gated: e.Gated, Gate: e.Gate, Prepared: e.Prepared})
	p.bank(args, e.Down, Linear{Out: e.Sorted, In: e.Gated, Prepared: e.Prepared})
	record(p, C.COMBINE, false, args)
}

// routingFor returns room for a step's routing, which layers of one shape share.
func (p *Program) routingFor(count, taken int) *C.routing {
	shape := [2]int{count, taken}
	if p.routings[shape] == nil {
		p.routings[shape] = &allocate[C.routing](p, 1)[0]
		*p.routings[shape] = C.routing{
			choices: address[C.choice](allocate[C.choice](p, p.maxRows*taken)), cohorts: address[C.cohort](allocate[C.cohort](p, count)),
		}
	}
	return p.routings[shape]
}

func (p *Program) bank(m C.mixture_op, b Bank, l Linear) {
	all := C.grouped_op{routing: m.routing, end: m.count, expert_bytes: C.int64_t(b.ExpertBytes)}
	optional(b.Bias, int(m.count)*l.Out.Width)
	multiply := func(g C.grouped_op, l Linear) {
		bytes := tiles.InputBytes(l.Weight[0].Layout, l.In.Width)
		atLeast[byte](l.Prepared, p.maxRows*int(m.taken)*bytes)
		g.input_bytes = C.int64_t(bytes)
		p.grouped(g, func() { p.Linear(l) })
	}
	if b.Stream == nil {
		l.Weight, l.Bias = b.Weight, b.Bias
		multiply(all, l)
		return
	}
	for expert := range m.count {
		part := Linear{Out: l.Out, In: l.In, Prepared: l.Prepared}
		if b.Bias != nil {
			part.Bias = b.Bias[int(expert)*l.Out.Width:]
		}
		b.Stream(int(expert), func(rows Matrix, first int) {
			part.Weight, part.First = []Matrix{rows}, first
			multiply(C.grouped_op{routing: m.routing, first: expert, end: expert + 1}, part)
		})
	}
	if l.Gated.Data != nil {
		p.grouped(all, func() { p.Gate(l.Gated, l.Out, l.Gate) })
	}
}

// grouped has the ops that recorder records run once for each cohort.
func (p *Program) grouped(g C.grouped_op, recorder func()) {
	start := len(p.ops)
	recorder()
	products := allocate[C.op](p, len(p.ops)-start)
	copy(products, p.ops[start:])
	p.ops, g.kernels = p.ops[:start], p.pool.kernels
	for i := range products {
		delete(p.firstRead, start+i) // which expert comes first is not known
		g.product = (*C.struct_op)(unsafe.Pointer(&products[i]))
		record(p, C.GROUPED, false, g)
	}
}
