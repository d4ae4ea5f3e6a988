package quant

import (
	"encoding/binary"
	"math"

	"github.com/llmd/llmd/quant/gguf"
)

// blockMatrix is a GGUF tensor of a packed type. Its codes are kept as they are. Scales that are
// products of two levels, and offsets, are rounded to float16, by at most one part in 2,048.
type blockMatrix struct {
	blockType
	*tensor
	kind       gguf.Type
	rows, cols int
}

func (m blockMatrix) Layout() Layout          { return m.layout }
func (m blockMatrix) Shape() (rows, cols int) { return m.rows, m.cols }

// Read converts whole rows, so that a cut may fall inside a block and still has the same weights.
func (m blockMatrix) Read(dst []byte, s Slice) error {
	if err := (&packed{layout: m.layout, rows: m.rows, cols: m.cols}).checkSlice(dst, s); err != nil || s.Rows*s.Cols == 0 {
		return err
	}
	l, f := m.layout, m.layout.Fields(m.cols)
	values, size := m.kind.Block()
	rowBytes, groups := m.cols/values*size, values/l.Group
	buffer, giveBack := borrow(min(s.Rows, blockRows)*rowBytes + m.cols + f.Bytes)
	defer giveBack()
	codes, whole, stored := buffer[:m.cols], buffer[m.cols:][:f.Bytes], buffer[m.cols+f.Bytes:]
	scaling := make([]float32, 2*f.Groups)
	scales, offsets := scaling[:f.Groups], scaling[f.Groups:]
	for i := range s.Rows {
		if i%blockRows == 0 {
			if err := m.readAt(stored[:min(s.Rows-i, blockRows)*rowBytes], m.start+int64(s.Row+i)*int64(rowBytes)); err != nil {
				return err
			}
		}
		clear(codes)
		for b := range m.cols / values {
			m.unpack(stored[i%blockRows*rowBytes+b*size:][:size], codes[b*values:][:values], scales[b*groups:], offsets[b*groups:])
		}
		m.putScaling(whole, f, codes, scales, offsets)
		lanesOf(l.Code.Bits()).squeeze(codes)
		copy(whole[:f.Scales], codes)
		l.CopyColumns(dst[l.Bytes(i, s.Cols):], whole, m.cols, s)
	}
	return nil
}

// putScaling writes a row's scales and zeros. It may change the codes.
func (m blockMatrix) putScaling(row []byte, f Fields, codes []byte, scales, offsets []float32) {
	if m.layout.Scale == E8M0 {
		for g, code := range scales {
			row[f.Scales+g] = byte(code)
		}
		f.setRowScale(row, 1)
		return
	}
	var largest uint32 // without their signs, floats compare as their bits do
	for g, scale := range scales {
		largest = max(largest, math.Float32bits(scale)&^signBit, math.Float32bits(offsets[g])&^signBit)
	}
	// A power of two moves the row's scales to the top of float16's range, away from its subnormals.
	const topExponent, largestZero = 15, 65504
	_, exponent := math.Frexp(float64(math.Float32frombits(largest)))
	factor := float32(math.Ldexp(1, topExponent-exponent))
	f.setRowScale(row, 1/factor)
	for g, scale := range scales {
		stored := F32ToF16(scale * factor)
		if m.layout.Zero != "" {
			offset := offsets[g] * factor
			zero := -offset / F16ToF32(stored)
			if !(zero <= largestZero && zero >= -largestZero) {
				// The group is constant, which no zero point can say of a scale of 0.
				clear(codes[g*m.layout.Group:][:m.layout.Group])
				stored, zero = F32ToF16(offset+0*scale), -1 // a scale that is not finite stays so
			}
			binary.LittleEndian.PutUint16(row[f.Zeros+2*g:], F32ToF16(zero))
		}
		binary.LittleEndian.PutUint16(row[f.Scales+2*g:], stored)
	}
}
