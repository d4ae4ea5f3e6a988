// Package pack arranges weights as the CUDA kernels read them (kernels/cuda/weights.cuh).
// It is pure Go, so that the memory plan knows their size.
package pack

import (
	"math"
	"math/bits"

	"github.com/llmd/llmd/quant"
)

// A record is the unit that a warp copies: a tile of rows, by this many columns.
const (
	TileRows   = 16
	RecordCols = 128
)

// Format is how a layout lies on a card that computes in a 16-bit type.
//
// Dense weights are row-major. So are 8-bit ones whose inputs are rounded, since
// cuBLASLt reads them too; each such row ends with its scale. All others are tiles
// of records, and a tile ends with its rows' scales. A record holds its codes, then
// [group][row g, row g+8] scales, then zeros likewise.
type Format struct {
	// Name is the source of weights in the kernels' names.
	Name   string
	Layout quant.Layout
	// RecordBytes is a record's size in shared memory.
	RecordBytes int
	Scaling

	dtype quant.DType
}

// Scaling is the end of the kernels' Weights, whose comments describe it.
type Scaling struct {
	GroupShift, ScaleBytes, ZeroBytes int32
	UnitScale, ScaleBase              uint32
	Table                             [2][16]byte
}

// FormatOf returns the format of a layout. Sizes do not depend on the dtype.
func FormatOf(l quant.Layout, dtype quant.DType) Format {
	f := Format{Name: string(l.Code), Layout: l, dtype: dtype}
	if l.Code.Dense() {
		f.Name, f.RecordBytes = "dense", 2*TileRows*RecordCols
		return f
	}
	f.GroupShift = int32(bits.TrailingZeros(uint(l.Group | RecordCols)))
	f.UnitScale = both(f.half(f.unit()))
	switch {
	case l.Group == 0 || l.Scale == "":
	case !l.Scale.Dense() && l.Code.Mantissa() > 0:
		f.ScaleBytes = 1
		f.ScaleBase = both(uint16(max(0, int(f.half(f.unit()))-31<<f.mantissa())))
	default:
		f.ScaleBytes = 2
	}
	if l.Zero != "" {
		f.ZeroBytes = int32(min(2, l.Zero.Size()))
	}
	switch {
	case f.RowMajor():
		f.Name += "_rows"
	case l.Code.Integer() && l.Code.Bits() <= 4 && f.groups() == 1 && f.ScaleBytes == 2 && f.ZeroBytes < 2:
		f.Name, f.ZeroBytes = f.Name+"_usual", 1
	case l.Code == quant.Table4:
		for i, value := range l.Table {
			f.Table[0][i], f.Table[1][i] = byte(f.half(value)), byte(f.half(value)>>8)
		}
	}
	f.RecordBytes = f.codeBytes() + f.groups()*TileRows*int(f.ScaleBytes+f.ZeroBytes)
	return f
}

// RowMajor reports whether cuBLASLt can read the weights as they lie.
func (f *Format) RowMajor() bool { return f.Layout.Code.Dense() || f.Layout.Inputs.Round != "" }

// Pitch returns the bytes from one row to the next, or from one tile of records to the next.
func (f *Format) Pitch(cols int) int {
	switch {
	case f.Layout.Code.Dense():
		return 2 * cols
	case f.RowMajor():
		// Rows that start on a cache line make cuBLASLt up to 8% faster at a prompt's sizes.
		return roundUp(cols+4, 128)
	}
	// Whole multiples of 64 rows then need no padding, so the parts of a matrix stay contiguous.
	return roundUp(roundUp(cols, RecordCols)/RecordCols*f.RecordBytes+4*TileRows, 64)
}

// Bytes returns the size of a matrix.
func (f *Format) Bytes(rows, cols int) int64 {
	if !f.RowMajor() {
		rows = roundUp(rows, TileRows) / TileRows
	}
	return int64(rows) * int64(f.Pitch(cols))
}

func (f *Format) groups() int    { return RecordCols >> f.GroupShift }
func (f *Format) codeBytes() int { return TileRows * RecordCols * f.Layout.Code.Bits() / 8 }

func (f *Format) mantissa() int {
	if f.dtype == quant.F16 {
		return 10
	}
	return 7
}

// unit is the stored scale that stands for 1. A small float's makes up for the
// exponent bias that it lacks once it is moved into the 16-bit type.
func (f *Format) unit() float32 {
	code := f.Layout.Code
	if code.Mantissa() == 0 {
		return 1
	}
	bias := func(bits, mantissa int) int { return 1<<(bits-mantissa-2) - 1 }
	return float32(math.Ldexp(1, bias(16, f.mantissa())-bias(code.Bits(), code.Mantissa())))
}

func (f *Format) half(x float32) uint16 {
	if f.dtype == quant.F16 {
		return quant.F32ToF16(x)
	}
	return quant.F32ToBF16(x)
}

func both(half uint16) uint32 { return uint32(half) * 0x10001 }

func roundUp(n, multiple int) int { return (n + multiple - 1) / multiple * multiple }
