package ref

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"github.com/llmd/llmd/engine/op"
)

// Choice is an expert that a row goes through, and the weight of its result.
type Choice struct {
	Expert int
	Weight float32
}

// Route returns a row's experts, the best first and a shared one last. Factors may be nil.
func Route(scores, factors []float32, m op.Mixture) []Choice {
	routed := make([]int, m.Count-m.Taken()+m.Top)
	for e := range routed {
		routed[e] = e
	}
	slices.SortStableFunc(routed, func(a, b int) int { return cmp.Compare(scores[b], scores[a]) })
	if m.Normalise {
		routed = routed[:m.Top]
	}
	likelihood := func(e int) float64 { return math.Exp(float64(scores[e]) - float64(scores[routed[0]])) }
	var total float64
	for _, e := range routed {
		total += likelihood(e)
	}
	var choices []Choice
	for _, e := range routed[:m.Top] {
		choices = append(choices, Choice{e, float32(likelihood(e) / total)})
	}
	if last := m.Count - 1; m.Shared {
		choices = append(choices, Choice{last, float32(sigmoid(float64(scores[last])))})
	}
	for i := 0; factors != nil && i < len(choices); i++ {
		choices[i].Weight *= factors[choices[i].Expert]
	}
	return choices
}

// Gated takes rows of [gate | up], each half inner wide, and returns their activation.
func Gated(x []float32, inner int, g op.Gate) []float32 {
	y := make([]float32, len(x)/2)
	for i := range y {
		in := row(x, i/inner, 2*inner)
		gate, up := float64(min(in[i%inner], g.Limit)), float64(max(min(in[inner+i%inner], g.Limit), -g.Limit))
		y[i] = float32(gate * sigmoid(gate*(float64(g.Slope)+float64(g.Cubic)*gate*gate)) * (up + float64(g.Shift)))
	}
	return y
}

func sigmoid(x float64) float64 { return 1 / (1 + math.Exp(-x)) }

// experts runs each expert once, on the rows that chose it.
func (d *device) experts(o op.Experts, x, routerIn []float32) ([]float32, error) {
	type taker struct {
		row    int
		weight float64
	}
	scores, err := d.linear(o.Router, routerIn)
	if err != nil {
		return nil, err
	}
	width, takers := o.In.Width, make([][]taker, o.Count)
	for t := range len(x) / width {
		for _, c := range Route(d.hold(row(scores, t, o.Count)), d.vectors[o.Factors], o.Mixture) {
			takers[c.Expert] = append(takers[c.Expert], taker{t, float64(c.Weight)})
		}
	}
	sums := make([]float64, len(x))
	for e, rows := range takers {
		if rows == nil {
			continue
		}
		var in []float32
		for _, t := range rows {
			in = append(in, row(x, t.row, width)...)
		}
		gateUp, err := d.expertProduct(o.GateUp, e, o.Count, in)
		if err != nil {
			return nil, err
		}
		out, err := d.expertProduct(o.Down, e, o.Count, d.hold(Gated(gateUp, o.Inner(), o.Gate)))
		if err != nil {
			return nil, err
		}
		for i, t := range rows {
			addScaled(sums[t.row*width:], t.weight, row(out, i, width))
		}
	}
	y := make([]float32, len(x))
	for i, sum := range sums {
		y[i] = float32(sum)
	}
	return y, nil
}

func (d *device) expertProduct(bank *op.Matrix, e, count int, x []float32) (y []float32, err error) {
	each := len(bank.Parts) / count
	parts, bias := d.matrices[bank][e*each:][:each], d.vectors[bank.Bias]
	if d.exact && bank.Exact != nil {
		if parts, err = ReadParts(bank.Expert(e, count).Exact, d.plan.DType); err != nil {
			return nil, err
		}
	}
	if bias != nil {
		bias = row(bias, e, bank.Rows/count)
	}
	return d.hold(Product(x, parts, bias, bank.Cols, nil)), nil
}

func (d *device) readMixture(m op.Mixture) error {
	err := d.readVector(m.Factors)
	for _, matrix := range []*op.Matrix{m.Router, m.GateUp, m.Down} {
		err = errors.Join(err, d.readMatrix(matrix), d.readVector(matrix.Bias))
	}
	return err
}
