package plan

import (
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// Image places a program's weights in one block of memory: dense matrices
// row-major with their parts stacked, packed parts as the device's [Packing] has
// them, and vectors in float32. Tied weights appear once.
type Image struct {
	Bytes int64

	packing  Packing
	matrices map[*op.Matrix][]PlacedPart
	vectors  map[*op.Vector]int64
	banks    map[*op.Matrix]PlacedBank
	parts    []part
	orders   []order
	// lookedUp is the size of the embedding tables that no product reads.
	lookedUp int64
	// unchosen is the size of the experts that one token does not go through.
	unchosen int64
	// padding is what lies between the rows of 8-bit products, which nothing reads.
	padding int64
}

// PlacedPart says where some rows of a matrix are.
type PlacedPart struct {
	// Offset is a multiple of 256, unless this dense part continues another.
	Offset    int64
	Layout    quant.Layout
	Row, Rows int
	// Order is the offset of the part's [quant.Order], as int32s, or -1. Equal orders share one.
	Order int64
}

// part is one checkpoint tensor, and where it goes.
type part struct {
	name   string
	offset int64
	stored quant.Matrix
	as     quant.Layout
	vector bool
}

type order struct {
	offset int64
	inputs []int32
}

// PlaceWeights lays out the weights in the order of their first use, each aligned to 256 bytes.
func PlaceWeights(program *op.Program, dtype quant.DType, packing Packing) *Image {
	image := &Image{packing: packing, matrices: map[*op.Matrix][]PlacedPart{}, vectors: map[*op.Vector]int64{}, banks: map[*op.Matrix]PlacedBank{}}
	tables := map[*op.Matrix]int64{}
	for _, o := range program.Ops {
		switch o := o.(type) {
		case op.Embed:
			image.placeMatrix(o.Table, dtype)
			tables[o.Table] = quant.Layout{Code: dtype}.Bytes(o.Table.Rows, o.Table.Cols)
			if l := image.Parts(o.Table)[0].Layout; !l.Code.Dense() {
				tables[o.Table] = packing.Bytes(l, o.Table.Rows, o.Table.Cols)
			}
		case op.Linear:
			image.placeMatrix(o.Weight, dtype)
			delete(tables, o.Weight)
			for _, p := range image.Parts(o.Weight) {
				if p.Layout.Inputs.Round != "" {
					image.padding += max(0, packing.Bytes(p.Layout, p.Rows, o.Weight.Cols)-p.Layout.Bytes(p.Rows, o.Weight.Cols))
				}
			}
		case op.RMSNorm:
			image.placeVector(o.Norm.Scale)
		case op.DeltaRule:
			image.placeVectors(o.Vectors()...)
		case op.AddNormed:
			image.placeVectors(o.Norm.Scale, o.Gain)
		case op.Experts:
			if !o.InRAM {
				image.placeMixture(o.Mixture, dtype)
			}
		case op.Attend:
			image.placeVectors(o.Vectors()...)
		}
	}
	for _, bytes := range tables {
		image.lookedUp += bytes
	}
	return image
}

// PlaceExact lays out only m.Exact, as one row-major matrix of dtype at offset 0.
func PlaceExact(m *op.Matrix, dtype quant.DType) *Image {
	image := &Image{matrices: map[*op.Matrix][]PlacedPart{}}
	image.placeMatrix(&op.Matrix{Name: m.Name, Parts: m.Exact}, dtype)
	return image
}

func (im *Image) placeMatrix(m *op.Matrix, dtype quant.DType) {
	if _, placed := im.matrices[m]; placed {
		return
	}
	placed, row := make([]PlacedPart, len(m.Parts)), 0
	for i, stored := range m.Parts {
		rows, cols := stored.Shape()
		layout := stored.Layout()
		if layout.Code.Dense() {
			layout = quant.Layout{Code: dtype}
		} else {
			im.Bytes = aligned(im.Bytes)
		}
		placed[i] = PlacedPart{Offset: im.Bytes, Layout: layout, Row: row, Rows: rows}
		im.parts = append(im.parts, part{name: m.Name, offset: im.Bytes, stored: stored, as: layout})
		if row += rows; layout.Code.Dense() {
			im.Bytes += layout.Bytes(rows, cols)
		} else {
			im.Bytes += aligned(im.packing.Bytes(layout, rows, cols))
		}
	}
	im.Bytes = aligned(im.Bytes)
	for i, stored := range m.Parts {
		placed[i].Order = im.placeOrder(quant.Order(stored))
	}
	im.matrices[m] = placed
	if m.Bias != nil {
		im.placeVector(m.Bias)
	}
}

func (im *Image) placeOrder(inputs []int32) int64 {
	if inputs == nil {
		return -1
	}
	if i := slices.IndexFunc(im.orders, func(o order) bool { return slices.Equal(o.inputs, inputs) }); i >= 0 {
		return im.orders[i].offset
	}
	offset := im.Bytes
	im.orders = append(im.orders, order{offset, inputs})
	im.Bytes += aligned(4 * int64(len(inputs)))
	return offset
}

// placeVectors passes over those that are nil.
func (im *Image) placeVectors(vectors ...*op.Vector) {
	for _, v := range vectors {
		if v != nil {
			im.placeVector(v)
		}
	}
}

func (im *Image) placeVector(v *op.Vector) {
	if _, placed := im.vectors[v]; placed {
		return
	}
	im.vectors[v] = im.Bytes
	layout := quant.Layout{Code: quant.F32}
	for _, stored := range v.Parts {
		im.parts = append(im.parts, part{name: v.Name, offset: im.Bytes, stored: stored, as: layout, vector: true})
		im.Bytes += layout.Bytes(stored.Shape())
	}
	im.Bytes = aligned(im.Bytes)
}

// Matrix returns the offset of one of the program's matrices: that of its first part.
func (im *Image) Matrix(m *op.Matrix) int64 { return im.matrices[m][0].Offset }

// Parts returns where each of m.Parts is.
func (im *Image) Parts(m *op.Matrix) []PlacedPart { return im.matrices[m] }

// Vector returns the offset of one of the program's vectors.
func (im *Image) Vector(v *op.Vector) int64 { return im.vectors[v] }
