package choose

import (
	"math"

	"github.com/llmd/llmd/kernels/pack"
)

// Division cuts a product into the units of units.cuh.
type Division struct {
	// With experts, RowBlocks is only a bound.
	Rows, BlockRows, RowBlocks, ColumnBlocks, Splits int32
}

// Units returns the number of units, or with experts a bound.
func (d Division) Units() int { return int(d.RowBlocks) * int(d.ColumnBlocks) * int(d.Splits) }

// divide cuts s into blocks of that many rows and columns, and does not split K.
func divide(s Shape, rows, cols int) Division {
	rowBlocks := CeilDiv(s.Rows, rows)
	if s.Experts > 0 {
		// Each expert's last block may have one row, and its first start 7 rows early.
		rowBlocks = min(s.Rows, (s.Rows+min(s.Experts, s.Rows)*(rows+6))/rows)
	}
	return Division{int32(s.Rows), int32(rows), int32(rowBlocks), int32(CeilDiv(s.N, cols)), 1}
}

// mostSplits bounds the splits by the room for their shares. The list of experts' rows takes that room.
func (d Division) mostSplits(s Shape, cols int) int {
	if s.Experts > 0 {
		return 1
	}
	return max(1, min(s.records()/2, MaxSplitBlocks*SplitBytes/(4*s.Rows*int(d.ColumnBlocks)*cols)))
}

const gemmColumns = gemmTiles * pack.TileRows

// GemmPlan is a gemm's work. Its kernel is the one for 16 rows, or for up to 64.
type GemmPlan struct {
	Division
	Stages int32
}

// GemmFor splits K where the blocks of the output would not fill the card evenly.
func GemmFor(card Card, s Shape) GemmPlan {
	rows := evenRows(s.usualRows(), 64)
	if s.Experts > 0 {
		rows = min(64, CeilDiv(s.usualRows(), 16)*16)
	}
	shared := 99 << 10
	if rows == 16 {
		shared = card.BlockSharedBytes()
	}
	p := GemmPlan{Division: divide(s, rows, gemmColumns)}
	p.Stages = int32(min(6, shared/(rows*(2*pack.RecordCols+16)+gemmTiles*s.Format.RecordBytes)))

	// Costs count a block's time for one record. Starting and ending take about two, and merging more.
	least, blocks := math.MaxInt, p.Units()
	for splits := 1; splits <= p.mostSplits(s, gemmColumns) && blocks*splits <= MaxSplitBlocks; splits++ {
		cost := CeilDiv(blocks*splits, card.SMs) * (CeilDiv(s.records(), splits) + 2)
		if splits > 1 {
			cost += 1 + splits/2
		}
		if cost < least {
			least, p.Splits = cost, int32(splits)
		}
	}
	return p
}

// evenRows returns the least multiple of 16 that takes no more blocks than the most does.
func evenRows(rows, most int) int { return CeilDiv(rows, 16*CeilDiv(rows, most)) * 16 }

// usualRows is what most matrices get at most. Routers are uneven, so that is more than the mean.
func (s Shape) usualRows() int {
	if s.Experts > 0 {
		return CeilDiv(3*s.Rows, 2*s.Experts)
	}
	return s.Rows
}
