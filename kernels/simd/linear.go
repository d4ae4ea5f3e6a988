package simd

// #include "ops.h"
import "C"

import (
	"fmt"
	"math"
	"slices"

	"github.com/llmd/llmd/kernels/tiles"
	"github.com/llmd/llmd/quant"
)

var _ [tiles.Rows]struct{} = [C.HEIGHT]struct{}{}

// Matrix is a weight with a row for each output: dense and row-major, or packed in [tiles].
type Matrix struct {
	Data       []byte
	Layout     quant.Layout
	Rows, Cols int
	// Order is a packed matrix's [quant.Order].
	Order []int32
}

// bytes returns just the matrix's own data.
func (m Matrix) bytes() []byte {
	size := m.Layout.Bytes(m.Rows, m.Cols)
	if !m.Layout.Code.Dense() {
		size = tiles.Packing{}.Bytes(m.Layout, m.Rows, m.Cols)
	}
	atLeast[byte](m.Data, int(size))
	return m.Data[:size]
}

func (m Matrix) dense() C.matrix {
	return C.matrix{data: address[C.char](m.bytes()), _type: dtype(m.Layout.Code), rows: C.int(m.Rows), cols: C.int(m.Cols)}
}

// Linear is In times the transpose of Weight, plus Bias, with the neighbours
// that can share its barrier. No two of its buffers may overlap.
type Linear struct {
	Out, In Rows
	// Weight's parts are stacked by rows, and write the columns of Out from First on.
	Weight []Matrix
	First  int
	// Bias has an entry for each column of Out.
	Bias []float32
	// Accumulate adds the product to what Out holds.
	Accumulate bool
	// With a Norm, the input is that norm of Unnormed, and In is only scratch.
	Norm     Norm
	Unnormed Rows
	// Gated, if it has data, receives Gate's activation of Out.
	Gated Rows
	Gate  Gate
	// Prepared is scratch: the most [tiles.InputBytes] of any part, for each row.
	Prepared []byte
}

// Linear records a product: one op for each run of parts that a kernel takes together.
func (p *Program) Linear(l Linear) {
	gated, parts := l.Gated, l.Weight
	for len(parts) > 0 {
		n, rows := 1, parts[0].Rows
		for ; n < min(len(parts), C.MAX_PARTS) && alike(parts[0], parts[n]); n++ {
			rows += parts[n].Rows
		}
		l.Weight, parts = parts[:n], parts[n:]
		if l.First+rows > l.Out.Width {
			panic(fmt.Sprintf("simd: a product writes %d columns of %d", l.First+rows, l.Out.Width))
		}
		dense := l.Weight[0].Layout.Code.Dense()
		if rows < l.Out.Width || !dense && (n != 2 || 2*l.Weight[0].Rows != rows) {
			l.Gated = Rows{}
		}
		if dense {
			p.denseLinear(l)
		} else {
			p.packedLinear(l)
		}
		l.First += rows
	}
	if gated.Data != nil && l.Gated.Data == nil {
		p.Gate(gated, l.Out, l.Gate)
	}
}

// alike reports whether two packed parts prepare their inputs, and read their codes, in one way.
func alike(a, b Matrix) bool {
	for _, m := range []*Matrix{&a, &b} {
		m.Layout.Inputs = quant.Inputs{Rotate: m.Layout.Inputs.Rotate} // inputs are never rounded
	}
	return !a.Layout.Code.Dense() && a.Layout == b.Layout && address[int32](a.Order) == address[int32](b.Order)
}

func (p *Program) gated(l Linear) *C.float {
	if l.Gated.Data == nil {
		return nil
	}
	return p.rows(l.Gated, l.Out.Width/2)
}

func (p *Program) denseLinear(l Linear) {
	w := l.Weight[0]
	p.rows(l.Out, l.Out.Width)
	args := C.linear_op{
		out: address[C.float](l.Out.Data[l.First:]), width: C.int(l.Out.Width), in: p.rows(l.In, w.Cols), weight: w.dense(),
		accumulate: C.bool(l.Accumulate), gated: p.gated(l), gate: l.Gate.c(),
		prepared: atLeast[C.char](l.Prepared, p.mostRows(l.In)*tiles.InputBytes(w.Layout, w.Cols)),
	}
	if l.Bias != nil {
		args.bias = optional(l.Bias[l.First:], w.Rows)
	}
	if l.Norm.Scale != nil {
		p.norm(l.In, l.Unnormed, l.Norm, true)
		args.before, args.norm = p.rows(l.Unnormed, w.Cols), l.Norm.c(w.Cols)
	}
	if args.gated != nil {
		w.Rows /= 2
	}
	record(p, C.SPLIT, l.Out.Sampled, args)
	p.firstRead[len(p.ops)] = w.bytes()
	record(p, C.LINEAR, l.Out.Sampled, args)
}

func (p *Program) packedLinear(l Linear) {
	w, in := l.Weight[0], l.In
	if l.Norm.Scale != nil {
		in = l.Unnormed
	}
	args := packedFormat(w.Layout, w.Cols)
	args.out, args.width, args.gated = p.rows(l.Out, l.Out.Width), C.int(l.Out.Width), p.gated(l)
	args.bias, args.accumulate, args.gate = optional(l.Bias, l.Out.Width), C.bool(l.Accumulate), l.Gate.c()
	args.in, args.norm = p.rows(in, w.Cols), l.Norm.c(w.Cols)
	args.prepared = atLeast[C.char](l.Prepared, p.mostRows(in)*int(args.input_bytes))
	if w.Order != nil {
		args.order = atLeast[C.int32_t](w.Order, w.Cols)
	}
	row := l.First
	for i, part := range l.Weight {
		args.parts[i] = C.packed_part{data: address[C.char](part.bytes()), row: C.int(row), rows: C.int(part.Rows)}
		args.tiles += C.int(ceilDiv(part.Rows, tiles.Rows))
		row += part.Rows
	}
	record(p, C.PREPARE, l.Out.Sampled, args)

	// The parts lie nearly end to end, which is enough for a hint.
	first := w.bytes()
	if args.gated == nil {
		first = first[:min(cap(first), int(args.tiles)*int(args.tile_bytes))]
	}
	p.firstRead[len(p.ops)] = first
	record(p, C.PACKED, l.Out.Sampled, args)
}

// codes gives each kind of code, and what its operands must be multiplied by.
var codes = map[quant.DType]struct {
	kind   C.code_type
	factor C.float
}{
	quant.Int2: {C.INT2_CODE, 1}, quant.Int3: {C.INT3_CODE, 1}, quant.Int4: {C.INT4_CODE, 1}, quant.Int8: {C.INT8_CODE, 1},
	quant.Int5: {C.INT5_CODE, 1}, quant.Int6: {C.INT6_CODE, 1},
	quant.E2M1: {C.E2M1_CODE, 1}, quant.Table4: {C.TABLE_CODE, 1},
	quant.E3M2: {C.E3M2_CODE, 1 << 12}, quant.E4M3: {C.E4M3_CODE, 1 << 8}, quant.E4M7: {C.E4M7_CODE, 1 << 8},
}

// packedFormat returns a product with the fields that follow from its layout.
func packedFormat(l quant.Layout, cols int) C.packed_op {
	code, known := codes[l.Code]
	if !known {
		panic(fmt.Sprintf("simd: no kernels for codes of %q", l.Code))
	}
	block := tiles.Block(l)
	args := C.packed_op{
		cols: C.int(cols), rotate: C.int(l.Inputs.Rotate), input_bytes: C.int64_t(tiles.InputBytes(l, cols)),
		code: code.kind, factor: code.factor, scale: dtype(l.Scale), zero: dtype(l.Zero), group: C.int(l.Group), block: C.int(block),
		zeros_at: C.int(tiles.Rows * l.Scale.Size()), scaling_bytes: C.int(tiles.Rows * (l.Scale.Size() + l.Zero.Size())),
		tile_bytes: C.int64_t(tiles.Packing{}.Bytes(l, tiles.Rows, cols)),
	}
	if l.Group == 0 {
		args.group = C.int(ceilDiv(cols, block) * block)
	}
	if l.Scale == quant.E4M3 {
		args.factor *= codes[quant.E4M3].factor
	}
	if l.Zero == quant.Int8 {
		args.zero = C.UINT8
	}
	if l.Code.Integer() {
		args.usual_zero, args.reach = C.float(l.Code.Max()+1), C.float(2*l.Code.Max()+1)
	}
	if code.kind == C.E2M1_CODE || code.kind == C.TABLE_CODE {
		values, step := tableOf(l)
		args.factor *= C.float(step)
		if code.kind == C.E2M1_CODE { // which makes every operand an unsigned byte
			args.usual_zero = C.float(float64(slices.Max(values[:])) / step)
		}
		for i, value := range values {
			entry := math.Round(float64(value)/step) + float64(args.usual_zero)
			args.table[i], args.reach = C.int16_t(entry), max(args.reach, C.float(math.Abs(entry)))
		}
	}
	return args
}

// tableOf returns the values of 4-bit codes, and the step of the 14-bit integers that
// come nearest to them. For a table of simple fractions those are exact.
func tableOf(l quant.Layout) (values [16]float32, step float64) {
	if l.Code == quant.E2M1 {
		for i := range values {
			values[i] = quant.E2M1.Value(uint32(i))
		}
		return values, 0.5
	}
	least := math.Inf(1)
	for steps := 8192.0; steps > 6144; steps-- {
		var off float64
		for _, value := range l.Table {
			off += math.Abs(math.Round(float64(value)*steps)/steps - float64(value))
		}
		if off < least {
			least, step = off, 1/steps
		}
	}
	return l.Table, step
}
