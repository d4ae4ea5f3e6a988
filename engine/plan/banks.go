package plan

import (
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// PlacedBank says where a bank of experts is. Its parts follow each other with no gap, so
// where each is whole tiles, the bank is one matrix. Its bias is an ordinary vector.
type PlacedBank struct {
	// Offset is a multiple of 256. Part i of the bank is PartBytes*i further on.
	Offset, PartBytes int64
	Layout            quant.Layout
	// Orders is the offset of each expert's [quant.Order] in turn, as int32s, or -1.
	Orders int64
}

// Bank returns the place of a mixture's GateUp or Down.
func (im *Image) Bank(m *op.Matrix) PlacedBank { return im.banks[m] }

func (im *Image) placeMixture(m op.Mixture, dtype quant.DType) {
	im.placeMatrix(m.Router, dtype)
	if m.Factors != nil {
		im.placeVector(m.Factors)
	}
	before := im.Bytes
	im.placeBank(m.GateUp, m.Count, dtype)
	im.placeBank(m.Down, m.Count, dtype)
	im.unchosen += (im.Bytes - before) / int64(m.Count) * int64(m.Count-m.Taken())
}

func (im *Image) placeBank(m *op.Matrix, count int, dtype quant.DType) {
	rows := m.Rows / len(m.Parts)
	bank := PlacedBank{Offset: im.Bytes, Layout: m.Parts[0].Layout()}
	if bank.Layout.Code.Dense() {
		bank.Layout = quant.Layout{Code: dtype}
		bank.PartBytes = bank.Layout.Bytes(rows, m.Cols)
	} else {
		bank.PartBytes = im.packing.Bytes(bank.Layout, rows, m.Cols)
	}
	var orders []int32
	for i, stored := range m.Parts {
		im.parts = append(im.parts, part{name: m.Name, offset: im.Bytes, stored: stored, as: bank.Layout})
		if im.Bytes += bank.PartBytes; i%(len(m.Parts)/count) == 0 {
			orders = append(orders, quant.Order(stored)...)
		}
	}
	im.Bytes = aligned(im.Bytes)
	bank.Orders = im.placeOrder(orders)
	im.banks[m] = bank
	if m.Bias != nil {
		im.placeVector(m.Bias)
	}
}

// quantisedBank leaves the activations in 16 bits under every scheme.
func quantisedBank(m op.Matrix, scheme quant.Scheme) *op.Matrix {
	layout := scheme.Layout(m.Cols)
	layout.Inputs = quant.Inputs{}
	m.Exact, m.Parts = m.Parts, make([]quant.Matrix, len(m.Parts))
	for i, part := range m.Exact {
		m.Parts[i] = quant.Quantise(part, layout)
	}
	return &m
}
