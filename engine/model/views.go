package model

import (
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// derived is a vector whose values are worked out from stored ones as it is read.
type derived struct {
	from  *op.Vector
	value func(stored []float32, i int) float32
}

// derive returns a vector as long as v, whose entry i is value(v, i).
func derive(v *op.Vector, value func(stored []float32, i int) float32) *op.Vector {
	return &op.Vector{Name: v.Name, Len: v.Len, Parts: []quant.Matrix{derived{v, value}}}
}

func (d derived) Layout() quant.Layout    { return quant.Layout{Code: quant.F32} }
func (d derived) Shape() (rows, cols int) { return 1, d.from.Len }

func (d derived) Read(dst []byte, s quant.Slice) error {
	stored, err := quant.Floats(d.from.Parts...)
	if err != nil {
		return err
	}
	values := make([]float32, s.Rows*s.Cols)
	for i := range values {
		values[i] = d.value(stored, s.Col+i)
	}
	quant.F32.Encode(dst, values)
	return nil
}
