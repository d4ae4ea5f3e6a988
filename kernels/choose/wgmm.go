package choose

import (
	"math"

	"github.com/llmd/llmd/kernels/pack"
)

// Sizes that wgmm.cuh is built with.
const (
	// WgmmColumns is the width of a wgmm's units.
	WgmmColumns = 256

	wgmmRows      = 128
	wgmmStages    = 16
	wgmmRingBytes = 205 << 10
)

// wgmmSources are those of products_hopper.cu. The rare ones do not repay their time in the compiler.
var wgmmSources = map[string]bool{
	"int4": true, "int4_usual": true, "fp4_e2m1": true, "table4": true, "int5": true, "int6": true, "int8": true, "fp8_e4m3": true,
}

// HasWgmm reports whether a card has that product for a format.
func HasWgmm(card Card, f *pack.Format) bool { return card.Hopper && wgmmSources[f.Name] }

// ArrangedBytes returns the size of a wgmm's inputs.
func ArrangedBytes(rows, k int) int64 {
	return 2 * int64(rows) * int64(CeilDiv(k, pack.RecordCols)*pack.RecordCols)
}

// Ring is the end of wgmm.cuh's arguments, whose comments describe it.
type Ring struct{ Blocks, Stages, StageBytes int32 }

// WgmmFor returns the division that ends soonest.
func WgmmFor(card Card, s Shape) (best Division, ring Ring) {
	if s.Experts > 0 {
		best = divide(s, min(wgmmRows, CeilDiv(s.usualRows()+7, 16)*16), WgmmColumns)
	}
	least := math.MaxInt
	for rows := 16; rows <= min(wgmmRows, s.Rows+15) && s.Experts == 0; rows += 16 {
		d := divide(s, rows, WgmmColumns)
		for most := int32(min(16, d.mostSplits(s, WgmmColumns))); d.Splits <= most; d.Splits++ {
			if cost := wgmmNanoseconds(card, s, d); cost < least {
				least, best = cost, d
			}
		}
	}
	stageBytes := CeilDiv(2*pack.RecordCols*int(best.BlockRows)+WgmmColumns/pack.TileRows*s.Format.RecordBytes, 1024) * 1024
	return best, Ring{int32(min(card.SMs, best.Units())), int32(min(wgmmStages, wgmmRingBytes/stageBytes)), int32(stageBytes)}
}

func wgmmNanoseconds(card Card, s Shape, d Division) int {
	rows, splits := int(d.BlockRows), int(d.Splits)
	cost := CeilDiv(d.Units(), card.SMs) * (CeilDiv(s.records(), splits)*max(780, 600+8*rows) + 500 + 10*rows)
	if splits > 1 {
		cost += 3000 + splits*s.Rows*s.N/600
	}
	return cost
}
