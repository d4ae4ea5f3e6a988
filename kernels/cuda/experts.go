package cuda

import (
	"slices"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

// Experts is an op.Experts. Its widths are multiples of 16, and no value has a gap between rows.
type Experts struct {
	Y      Ptr
	Output Output
	// X is the experts' input, in 16 bits.
	X Ptr
	// Router has dense weights, and lacks what concerns its output. Its Prepared
	// gets the result of its norm, if it has one, before X is read.
	Router Linear
	// Factors is fp32, or zero.
	Factors           Ptr
	Top               int
	Shared, Normalise bool
	// GateUp's W.Order, unless it is zero, has an order for each expert.
	GateUp, Down Bank
	// Scratch has the size that choose.Mixture.Scratch gives.
	Scratch Ptr
	Rows    int
	// Multiply, if set, has the rows sorted however few they are, and runs in place of [Queue.Grouped].
	Multiply func(Grouped)
}

// routingArgs and routedArgs are the kernels' Routing and Routed.
type routingArgs struct {
	scores, factors                       Ptr
	stride, count, top, shared, normalise int32
}

type routedArgs struct {
	experts, weights, places Ptr
	rows, taken              int32
}

// Experts launches e.
func (q *Queue) Experts(e Experts) {
	m := choose.Mixture{Count: e.Down.Count, Taken: e.Top + int(flag(e.Shared)), Hidden: e.Down.W.N, Inner: e.Down.K, Ordered: e.GateUp.W.Order != 0}
	s := m.Scratch(e.Rows)
	routing := routingArgs{e.at(s.Scores), e.Factors, int32(m.ScoreStride()), int32(m.Count), int32(e.Top), flag(e.Shared), flag(e.Normalise)}
	out := outputArgs{y: e.Y, stride: int32(m.Hidden), kind: e.Output}
	if e.Multiply != nil || m.Sorts(e.Rows) {
		q.sortedExperts(e, m, routing)
		return
	}
	q.score(e.Router, e.Rows, routing)
	activations := outputArgs{y: e.at(s.Activations), stride: int32(m.Taken * m.Inner), kind: ToSwiGLU, gate: e.GateUp.Gate}
	q.chosen("chosen_up", e.GateUp, e.Rows, chosenArgs{routing: routing, x: e.X, out: activations, ChosenPlan: m.ChosenUp(q.card, e.GateUp.W.Format, e.Rows)})
	q.chosen("chosen_down", e.Down, e.Rows, chosenArgs{routing: routing, x: activations.y, out: out, ChosenPlan: m.ChosenDown(q.card, e.Down.W.Format, e.Rows)})
}

func (e Experts) at(offset int64) Ptr { return e.Scratch + Ptr(offset) }

func (q *Queue) score(l Linear, rows int, routing routingArgs) {
	type args struct {
		x, norm, normed, router, bias, scores Ptr
		eps                                   float32
		width, stride                         int32
	}
	launch(q, kernelName{module: "routing", name: "score", dtype: q.dtype}, int(routing.count), rows,
		args{l.X, l.Norm.Scale, l.Prepared, l.W[0].At, l.Bias, routing.scores, l.Norm.Eps, int32(l.K), routing.stride})
}

// expertSources names the sources of weights in the order of experts.cu, the commonest first.
var expertSources = []string{
	"int4_usual", "mxfp4", "int4", "fp4_e2m1", "dense", "fp8_e4m3", "int8", "int6", "int5",
	"table4", "int3", "int2", "fp6_e3m2", "fp12_e4m7",
}

func expertSource(f *pack.Format) int {
	name := f.Name
	if f.Layout.Code == quant.E2M1 && f.GroupShift == 5 && f.ScaleBytes == 1 {
		name = "mxfp4"
	} else if !slices.Contains(expertSources, name) { // a code's general source also reads its usual records
		name = string(f.Layout.Code)
	}
	return slices.Index(expertSources, name)
}

// chosenArgs is the kernels' ChosenArgs.
type chosenArgs struct {
	w         weightArgs
	routing   routingArgs
	x, orders Ptr
	out       outputArgs
	source    int32
	choose.ChosenPlan
}

// chosen adds a bank to the arguments, and launches them.
func (q *Queue) chosen(name string, b Bank, rows int, a chosenArgs) {
	all := b.W
	all.N = b.Count * b.W.N
	a.w, a.orders, a.out.bias, a.source = all.args(b.K), b.W.Order, b.Bias, int32(expertSource(b.W.Format))
	launch(q, kernelName{module: "experts", name: name, dtype: q.dtype}, int(a.Blocks), rows, a)
}

func (q *Queue) sortedExperts(e Experts, m choose.Mixture, routing routingArgs) {
	type routeArgs struct {
		routing routingArgs
		routed  routedArgs
	}
	type sortArgs struct {
		routed           routedArgs
		offsets, sources Ptr
	}
	type spreadArgs struct {
		routed         routedArgs
		out, x, orders Ptr
		width          int32
	}
	type combineArgs struct {
		routed     routedArgs
		y, results Ptr
		width      int32
		kind       Output
	}
	const routedRows, combinedCols = 4, 8 * pack.RecordCols
	router, s, pairs := e.Router, m.Scratch(e.Rows), e.Rows*m.Taken
	if router.Norm.Scale != 0 {
		q.RMSNorm(e.Rows, RMSNorm{Out: router.Prepared, In: router.X, Norm: router.Norm, Width: router.K})
		router.X, router.Norm = router.Prepared, Norm{}
	}
	router.Y, router.Rows, router.YStride, router.Output = routing.scores, e.Rows, int(routing.stride), ToFloat
	q.Linear(router)
	routed := routedArgs{e.at(s.Experts), e.at(s.Weights), e.at(s.Places), int32(e.Rows), int32(m.Taken)}
	launch(q, kernelName{module: "routing", name: "route"}, choose.CeilDiv(e.Rows, routedRows), 1, routeArgs{routing, routed})
	launch(q, kernelName{module: "routing", name: "sort_pairs"}, m.Count, 1, sortArgs{routed, e.at(s.Offsets), e.at(s.Sources)})

	first := Grouped{Bank: e.GateUp, Y: e.at(s.Activations), X: e.X, Offsets: e.at(s.Offsets), Sources: e.at(s.Sources), Rows: pairs, Feeds: e.Multiply == nil}
	second := Grouped{Bank: e.Down, Y: e.at(s.Results), X: first.Y, Offsets: first.Offsets, Rows: pairs}
	if orders := e.GateUp.W.Order; orders != 0 {
		first.X, first.Sources = second.Y, 0
		launch(q, kernelName{module: "routing", name: "spread"}, pairs, 1, spreadArgs{routed, first.X, e.X, orders, int32(m.Hidden)})
	}
	for _, g := range [...]Grouped{first, second} {
		if e.Multiply != nil {
			e.Multiply(g)
		} else {
			q.Grouped(g)
		}
	}
	launch(q, kernelName{module: "routing", name: "combine", dtype: q.dtype}, e.Rows, choose.CeilDiv(m.Hidden, combinedCols),
		combineArgs{routed, e.Y, second.Y, int32(m.Hidden), e.Output})
}
