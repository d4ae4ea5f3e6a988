package quant

import (
	"encoding/binary"
	"math"
)

// Layout says how a matrix's values are encoded. Back ends know layouts, never
// checkpoint formats. Rows are contiguous, and a dense row is just its values.
// A packed row has four fields, each starting at a multiple of 4 bytes:
//
//	codes      one for each column, as a little-endian stream of bits
//	scales     one for each group, unless Scale is empty
//	zeros      one for each group, unless Zero is empty
//	row scale  a float32
//
// A weight is (code's value - zero) * scale * row scale.
type Layout struct {
	Code DType
	// Group is the number of columns that share a scale and a zero: a multiple of
	// 16, or 0 for the whole row. The last group may be short.
	Group int
	// Scale is empty, a dense type, E4M3 or E8M0.
	Scale DType
	// Zero is Int8 or a dense type, and only for integer codes. Where it is empty,
	// their zero point is 2^(bits-1).
	Zero DType
	// Table holds the values of Table4 codes, from -1 to 1.
	Table [16]float32
	// Inputs is what happens to the activations before the product.
	Inputs Inputs
}

// Inputs describes how a product's activations are prepared: after any [Order],
// they are rotated and then rounded.
type Inputs struct {
	// Rotate, a power of two from 16 to 128 that divides the columns, multiplies each
	// run of that many inputs by the orthogonal matrix of [Hadamard].
	// That spreads outliers, and the stored weights are rotated alike. 0 does nothing.
	Rotate int
	// Round is Int8 or E4M3, and is then also the Code, with only a row scale. A
	// device with no tensor cores for that type leaves the inputs as they are.
	Round DType
	// Scale is the fixed scale of rounded inputs. At 0 each token has its own: its
	// largest magnitude over 127, or over 448.
	Scale float32
}

// Fields holds the offsets within a packed row, whose codes are at 0.
type Fields struct {
	Scales, Zeros, RowScale int
	// Groups counts the row's groups, and Bytes is its size.
	Groups, Bytes int
}

// Fields lays out a row of that many columns.
func (l Layout) Fields(cols int) Fields {
	if l.Code.Dense() {
		return Fields{Bytes: cols * l.Code.Size()}
	}
	words := func(t DType, n int) int { return (n*t.Bits() + 31) / 32 * 4 }
	f := Fields{Groups: 1, Scales: words(l.Code, cols)}
	if l.Group > 0 {
		f.Groups = (cols + l.Group - 1) / l.Group
	}
	f.Zeros = f.Scales + words(l.Scale, f.Groups)
	f.RowScale = f.Zeros + words(l.Zero, f.Groups)
	f.Bytes = f.RowScale + 4
	return f
}

// Bytes returns the size of a matrix of that shape in this layout.
func (l Layout) Bytes(rows, cols int) int64 { return int64(rows) * int64(l.Fields(cols).Bytes) }

// CanLookUp reports whether an embedding table may have this layout.
func (l Layout) CanLookUp() bool {
	return l.Code.Dense() || l.Inputs == Inputs{} && (l.Code.Integer() || l.Code.Bits() == 4)
}

// GroupOf returns the group of a column.
func (l Layout) GroupOf(col int) int {
	if l.Group == 0 {
		return 0
	}
	return col / l.Group
}

// At returns code i of a little-endian stream of this type.
func (t DType) At(stream []byte, i int) uint32 {
	bits := t.Bits()
	var window uint64
	for b := (i*bits + bits - 1) / 8; b >= i*bits/8; b-- {
		window = window<<8 | uint64(stream[b])
	}
	return uint32(window >> (i * bits % 8) & (1<<bits - 1))
}

// Scaling returns a group's scale, without the row's, and its zero point.
func (l Layout) Scaling(row []byte, f Fields, group int) (scale, zero float32) {
	scale = 1
	if l.Scale != "" {
		scale = l.Scale.Value(l.Scale.At(row[f.Scales:], group))
	}
	if l.Zero == "" {
		return scale, l.Middle()
	}
	return scale, l.Zero.Value(l.Zero.At(row[f.Zeros:], group))
}

// Middle returns the zero point of a layout that stores none.
func (l Layout) Middle() float32 {
	if !l.Code.Integer() {
		return 0
	}
	return float32(int(1) << (l.Code.Bits() - 1))
}

// Scalings is [Layout.Scaling] for all the groups of a row.
func (l Layout) Scalings(scales, zeros []float32, row []byte, f Fields) {
	l.Scale.values(scales[:f.Groups], row[f.Scales:], 1)
	l.Zero.values(zeros[:f.Groups], row[f.Zeros:], l.Middle())
}

// byteValues has the value of each code, for the types of one byte.
var byteValues = func() map[DType]*[256]float32 {
	tables := map[DType]*[256]float32{Int8: {}, E4M3: {}, E5M2: {}, E8M0: {}}
	for t, table := range tables {
		for code := range table {
			table[code] = t.Value(uint32(code))
		}
	}
	return tables
}()

// values decodes a field of whole bytes, or one that the layout lacks.
func (t DType) values(dst []float32, src []byte, absent float32) {
	switch {
	case t == "":
		for i := range dst {
			dst[i] = absent
		}
	case t.Dense():
		t.Decode(dst, src)
	default:
		table := byteValues[t]
		for i, code := range src[:len(dst)] {
			dst[i] = table[code]
		}
	}
}

// RowScaleOf returns the scale of a whole packed row.
func (f Fields) RowScaleOf(row []byte) float32 {
	return math.Float32frombits(binary.LittleEndian.Uint32(row[f.RowScale:]))
}

// Decode fills dst with the weights of whole rows in src, in their stored order
// and rotation. It is the definition that faster code is judged by.
func (l Layout) Decode(dst []float32, src []byte, cols int) {
	if l.Code.Dense() {
		l.Code.Decode(dst, src)
		return
	}
	f := l.Fields(cols)
	for n := range len(dst) / cols {
		row := src[n*f.Bytes:]
		var scale, zero float32
		for col := range cols {
			if col%16 == 0 {
				scale, zero = l.Scaling(row, f, l.GroupOf(col))
				scale *= f.RowScaleOf(row)
			}
			if code := l.Code.At(row, col); l.Code == Table4 {
				dst[n*cols+col] = l.Table[code] * scale
			} else {
				dst[n*cols+col] = (l.Code.Value(code) - zero) * scale
			}
		}
	}
}
