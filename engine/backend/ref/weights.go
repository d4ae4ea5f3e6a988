package ref

import (
	"errors"
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// Part is some rows of a matrix, decoded but still in their stored order and rotation.
type Part struct {
	Values []float32
	Order  []int32
	Inputs quant.Inputs
}

// ReadParts decodes the parts of a matrix. It rounds the dense ones to dtype.
func ReadParts(stored []quant.Matrix, dtype quant.DType) ([]Part, error) {
	parts := make([]Part, len(stored))
	for i, m := range stored {
		if m.Layout().Code.Dense() {
			m = quant.Convert(m, dtype)
		}
		values, err := quant.Floats(m)
		if err != nil {
			return nil, err
		}
		parts[i] = Part{values, quant.Order(stored[i]), m.Layout().Inputs}
	}
	return parts, nil
}

// Product is [Linear] for a matrix in parts, on a device that rounds inputs to the listed types.
func Product(x []float32, parts []Part, bias []float32, cols int, rounds []quant.DType) []float32 {
	rows, products := len(x)/cols, make([][]float32, len(parts))
	for i, p := range parts {
		products[i] = Linear(p.prepare(x, cols, slices.Contains(rounds, p.Inputs.Round)), p.Values, bias, cols)
		if bias != nil {
			bias = bias[len(p.Values)/cols:]
		}
	}
	var y []float32
	for t := range rows {
		for _, product := range products {
			y = append(y, row(product, t, len(product)/rows)...)
		}
	}
	return y
}

// prepare returns the inputs as this part's columns meet them.
func (p Part) prepare(x []float32, cols int, round bool) []float32 {
	prepared := slices.Clone(x)
	for t := range len(x) / cols {
		for col, input := range p.Order {
			prepared[t*cols+col] = x[t*cols+int(input)]
		}
		p.Inputs.Apply(row(prepared, t, cols), round)
	}
	return prepared
}

// readWeights reads what one op uses.
func (d *device) readWeights(o op.Op) error {
	switch o := o.(type) {
	case op.Embed:
		return d.readMatrix(o.Table)
	case op.Linear:
		return errors.Join(d.readMatrix(o.Weight), d.readVector(o.Weight.Bias))
	case op.RMSNorm:
		return d.readVector(o.Norm.Scale)
	case op.DeltaRule:
		return d.readVectors(o.Vectors()...)
	case op.Experts:
		return d.readMixture(o.Mixture)
	case op.Attend:
		return d.readVectors(o.Vectors()...)
	case op.AddNormed:
		return d.readVectors(o.Norm.Scale, o.Gain)
	}
	return nil
}

func (d *device) readVectors(vectors ...*op.Vector) (err error) {
	for _, v := range vectors {
		err = errors.Join(err, d.readVector(v))
	}
	return err
}

func (d *device) readMatrix(m *op.Matrix) (err error) {
	d.matrices[m], err = ReadParts(m.Parts, d.plan.DType)
	for _, part := range d.matrices[m] {
		d.hold(part.Values)
	}
	return err
}

func (d *device) readVector(v *op.Vector) (err error) {
	if v != nil {
		d.vectors[v], err = quant.Floats(v.Parts...)
	}
	return err
}
