package op

import (
	"math"
	"slices"

	"github.com/llmd/llmd/quant"
)

// Experts sends each row through the few MLPs that its router scores highest, and sums their weighted results.
type Experts struct {
	// RouterIn is what the router reads. In most models it is In.
	Out, In, RouterIn Value
	Mixture
}

// Mixture describes one layer of experts.
type Mixture struct {
	// Count is the number of experts, and Top that of the highest scores that a row takes.
	// Among equal scores the first wins.
	Count, Top int
	// Shared sets the last expert apart. Every row takes it, weighted by the sigmoid of its score.
	Shared bool
	// Normalise takes the softmax over the chosen scores, and otherwise it is over all.
	Normalise bool
	// Router is dense, and has a row for each expert.
	Router *Matrix
	// Factors, where present, multiplies each expert's weight.
	Factors *Vector
	// GateUp and Down are banks: they stack the parts of all experts, so expert e has parts 2e and
	// 2e+1 of GateUp, and part e of Down. A bank's parts have one layout, which leaves inputs as
	// they are. Only those of GateUp may have an order: all or none, and an expert's two the same.
	GateUp, Down *Matrix
	Gate         Gate
	// InRAM has a card's worker keep the whole op's weights in the host's memory, and run it on the CPU.
	InRAM bool
}

// Gate is the activation g * sigmoid(Slope*g + Cubic*g³) * (u + Shift), of
// a gate g that is capped at Limit and an up u that is clamped to ±Limit.
type Gate struct{ Slope, Cubic, Limit, Shift float32 }

// The common gates. GELU is its approximation by tanh.
var (
	SiLU = Gate{Slope: 1, Limit: math.MaxFloat32}
	GELU = Gate{Slope: 2 * math.Sqrt2 / math.SqrtPi, Cubic: 2 * math.Sqrt2 / math.SqrtPi * 0.044715, Limit: math.MaxFloat32}
)

func (o Experts) Reads() []Value { return []Value{o.In, o.RouterIn} }
func (o Experts) Writes() Value  { return o.Out }

// Inner returns the width of an expert's activation.
func (m Mixture) Inner() int { return m.Down.Cols }

// Taken returns the number of experts that each row goes through.
func (m Mixture) Taken() int {
	if m.Shared {
		return m.Top + 1
	}
	return m.Top
}

// Experts records an [Experts].
func (p *Program) Experts(x, routerIn Value, m Mixture) Value {
	return p.record(Experts{Out: p.next(x.Width, x.Sampled), In: x, RouterIn: routerIn, Mixture: m})
}

// experts gives each rank a share of every expert, so that all have the same work whatever the routing.
func (s *sharder) experts(o Experts) Value {
	const tile = 32
	m, unit := o.Mixture, o.innerUnit()
	for unit < tile && m.Inner() >= 2*unit*s.width {
		unit *= 2
	}
	inner := evenly(m.Inner(), unit, s.width).of(s.rank)
	m.GateUp, m.Down = m.GateUp.rows(slices.Repeat([]span{inner}, 2*m.Count)...), m.Down.columns(inner)
	return s.summed(s.part.Experts(s.gathered(o.In), s.gathered(o.RouterIn), m))
}

func (m Mixture) innerUnit() int { return quant.ColumnUnit(m.Down.Parts[0]) }

// Expert returns one of a bank's count experts as a matrix of its own, without its bias.
func (m *Matrix) Expert(e, count int) *Matrix {
	each := len(m.Parts) / count
	expert := &Matrix{Name: m.Name, Rows: m.Rows / count, Cols: m.Cols, Parts: m.Parts[e*each:][:each], Cut: m.Cut}
	if m.Exact != nil {
		expert.Exact = m.Exact[e*each:][:each]
	}
	return expert
}
