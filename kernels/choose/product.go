package choose

import (
	"github.com/llmd/llmd/kernels/pack"
)

// Product names a way to multiply.
type Product string

// The products.
const (
	Gemv Product = "gemv"
	Gemm Product = "gemm"
	// Wgmm is Hopper's own, for packed weights.
	Wgmm Product = "wgmm"
	// Library is cuBLASLt in 16 bits, on weights that are widened first if they are packed.
	Library Product = "cuBLASLt"
	// ByteLibrary is cuBLASLt on the 8-bit tensor cores.
	ByteLibrary Product = "cuBLASLt-8"
)

// Shape is Rows inputs of K columns, times N rows of weights.
type Shape struct {
	Rows, N, K int
	// Gated products apply SwiGLU to their two halves.
	Gated  bool
	Format *pack.Format
	// Experts, unless it is zero, is the number of matrices among which the rows are shared out.
	Experts int
}

// Sizes that the kernels are built with.
const (
	gemvRows  = 8
	gemvTiles = 16
	gemmTiles = 8

	// MaxSplitBlocks bounds the grid of a gemm that splits K. Each block needs SplitBytes of workspace.
	MaxSplitBlocks = 1024
	SplitBytes     = 64 * gemmTiles * pack.TileRows * 4
)

// Multiply picks the fastest product for a shape, among those for which the caller has the means.
func Multiply(card Card, s Shape, wgmm, library, byteLibrary bool) Product {
	// Widening pays once its pass over memory costs less than cuBLASLt saves, which is
	// much only against gemm on Hopper, whose fastest instructions it does not use.
	widenFrom := 1024
	if card.Arch == 90 && !wgmm {
		widenFrom = 129
	}
	_, fits := GemvFor(card, s)
	switch {
	case fits:
		return Gemv
	case byteLibrary && s.Rows > gemvRows:
		return ByteLibrary
	case library && s.Format.Layout.Code.Dense() && s.Rows > 16, library && s.Rows >= widenFrom:
		return Library
	case wgmm:
		return Wgmm
	}
	return Gemm
}

// GemvPlan is the end of gemv.cuh's arguments, whose comments describe it.
type GemvPlan struct {
	Blocks, Warps, SumsAt, RingsAt int32
}

// GemvFor divides the work and shared memory, if the inputs leave room for the rings.
func GemvFor(card Card, s Shape) (p GemvPlan, fits bool) {
	stages, tilesPerUnit := 2, 1
	if s.Format.Layout.Code.Bits() <= 4 {
		stages = 4
	}
	if s.Gated {
		tilesPerUnit = 2
	}
	units := CeilDiv(s.N, pack.TileRows*tilesPerUnit)
	blocks := min(units, card.SMs*CeilDiv(units, card.SMs*gemvTiles/tilesPerUnit))

	const header = (gemvTiles*pack.TileRows + 2*16) * 8
	sumsAt := header + s.Rows*(2*pack.RecordCols*s.records()+16)
	for warps := 16; warps >= 8 && s.Rows <= gemvRows && s.K <= pack.MaxPlaces; warps -= 4 {
		slots := CeilDiv(units, blocks)*tilesPerUnit + warps
		ringsAt := CeilDiv(sumsAt+slots*s.Rows*pack.TileRows*4, 128) * 128
		if ringsAt+warps*stages*s.Format.RecordBytes <= card.BlockSharedBytes() {
			return GemvPlan{int32(blocks), int32(warps), int32(sumsAt), int32(ringsAt)}, true
		}
	}
	return p, false
}

func (s Shape) records() int { return CeilDiv(s.K, pack.RecordCols) }
