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

func (s Shape) records() int { return CeilDiv(s.K, pack.RecordCols) }

// recordsBytes returns the size of k inputs of 16 bits, padded to whole records.
func recordsBytes(k int) int { return 2 * CeilDiv(k, pack.RecordCols) * pack.RecordCols }
