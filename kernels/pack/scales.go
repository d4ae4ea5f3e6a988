package pack

import (
	"math"

	"github.com/llmd/llmd/quant"
)

// scaler moves the scales and zeros of one row after another into their records.
type scaler struct {
	*Format
	fields quant.Fields
	unit   float32
	slots  []slot
	// The row's, by group. halves has either of them in the 16-bit type.
	scales, zeros []float32
	halves        []byte
}

// slot is a group of a record. It takes the scale and the zero of the row's group that it lies in.
type slot struct {
	group             int
	scalesAt, zerosAt int // in a tile
}

func (f *Format) newScaler(cols int) *scaler {
	s := &scaler{Format: f, fields: f.Layout.Fields(cols), unit: f.unit()}
	s.scales, s.zeros, s.halves = make([]float32, s.fields.Groups), make([]float32, s.fields.Groups), make([]byte, 2*s.fields.Groups)
	codeBytes, scaleBytes := f.codeBytes(), TileRows*int(f.ScaleBytes)
	for col := 0; col < cols; col += 1 << f.GroupShift {
		first, within := col/RecordCols*f.RecordBytes+codeBytes, col%RecordCols>>f.GroupShift
		s.slots = append(s.slots, slot{f.Layout.GroupOf(col), first + within*scaleBytes, first + f.groups()*scaleBytes + within*TileRows*int(f.ZeroBytes)})
	}
	return s
}

// normalise reads a row's scales, and divides them so that the largest is near 1, which any 16-bit
// type then holds with its full precision. It returns the row scale that makes up for that.
func (s *scaler) normalise(row []byte) float32 {
	s.Layout.Scalings(s.scales, s.zeros, row, s.fields)
	if s.ScaleBytes == 0 {
		only := s.scales[0]
		s.scales[0] = 1
		return s.fields.RowScaleOf(row) * only
	}
	var largest uint32 // without their signs, floats compare as their bits do
	for _, scale := range s.scales {
		largest = max(largest, math.Float32bits(scale)&math.MaxInt32)
	}
	_, exponent := math.Frexp(float64(math.Float32frombits(largest)))
	inverse := math.Ldexp(1, -exponent)
	for i, scale := range s.scales {
		s.scales[i] = float32(float64(scale) * inverse)
	}
	return float32(float64(s.fields.RowScaleOf(row)) / inverse)
}

// pack writes what normalise left, as that row of a tile.
func (s *scaler) pack(tile []byte, row int) {
	s.packZeros(tile, row%8*2+row/8)
	s.packScales(tile, row%8*2+row/8, row)
}

func (s *scaler) packZeros(tile []byte, at int) {
	switch s.ZeroBytes {
	case 1:
		for _, slot := range s.slots {
			tile[slot.zerosAt+at] = byte(s.zeros[slot.group])
		}
	case 2:
		middle := s.Layout.Middle()
		for i, scale := range s.scales {
			s.zeros[i] = (middle - s.zeros[i]) * scale
		}
		s.dtype.Encode(s.halves, s.zeros)
		for _, slot := range s.slots {
			*(*[2]byte)(tile[slot.zerosAt+2*at:]) = [2]byte(s.halves[2*slot.group:])
		}
	}
}

func (s *scaler) packScales(tile []byte, at, row int) {
	for i := range s.scales {
		s.scales[i] *= s.unit
	}
	s.dtype.Encode(s.halves, s.scales)
	switch s.ScaleBytes {
	case 1:
		base, dropped := int(s.ScaleBase&0xffff), s.mantissa()-3
		for i, slot := range s.slots {
			tile[slot.scalesAt+at] = byte(max(0, int(le.Uint16(s.halves[2*slot.group:])&0x7fff)-base) >> dropped)
			if s.scales[slot.group] < 0 {
				s.negate(tile, row, i<<s.GroupShift)
			}
		}
	case 2:
		for _, slot := range s.slots {
			*(*[2]byte)(tile[slot.scalesAt+2*at:]) = [2]byte(s.halves[2*slot.group:])
		}
	}
}

// negate flips the signs of a group's small floats, since a one-byte scale has no sign.
func (f *Format) negate(tile []byte, row, first int) {
	bits := f.Layout.Code.Bits()
	signs, flips := make([]byte, 2*bits+8), make([]byte, 128*bits)
	for i := 1; i <= 16; i++ {
		signs[(i*bits-1)/8] |= 1 << ((i*bits - 1) % 8)
	}
	for col := first; col < first+1<<f.GroupShift; col += 16 {
		clear(flips)
		dealRun(flips, signs, bits, row%8*4+col%64/16, row/8)
		chunk := tile[col/RecordCols*f.RecordBytes+col%RecordCols/64*len(flips):]
		for i, flip := range flips {
			chunk[i] ^= flip
		}
	}
}
