package choose

import (
	"slices"

	"github.com/llmd/llmd/kernels/pack"
)

// Sizes that gemv is built with.
const (
	gemvRows  = 8
	gemvTiles = 32

	// MaxLinks is the most products in one launch: all between one layer's attention and the next.
	MaxLinks = 4
)

// GemvPlan is a part of gemv.cuh's arguments, whose comments describe it.
type GemvPlan struct {
	Blocks, Warps, Stages, SumsAt, RingsAt int32
}

type gemvRing struct{ warps, stages int }

// The rings of codes of up to 4 bits, and of wider ones, with the fastest first.
var (
	narrowRings = []gemvRing{{16, 4}, {12, 4}, {8, 4}}
	wideRings   = []gemvRing{{16, 3}, {16, 2}, {12, 2}, {8, 2}}
)

// GemvUnits counts the tiles of a product's outputs.
func (s Shape) GemvUnits() int { return CeilDiv(s.N, pack.TileRows*s.tilesPerUnit()) }

func (s Shape) tilesPerUnit() int {
	if s.Gated {
		return 2
	}
	return 1
}

// GemvFor divides the work and shared memory for a chain of products, if the inputs leave room for the rings.
func GemvFor(card Card, chain ...Shape) (p GemvPlan, fits bool) {
	rows, format := chain[0].Rows, chain[0].Format
	blocks, tiles, width := 0, 0, 0
	for _, s := range chain {
		waves := CeilDiv(s.GemvUnits()*s.tilesPerUnit(), card.SMs*gemvTiles)
		blocks, width = max(blocks, min(s.GemvUnits(), waves*card.SMs)), max(width, s.K)
	}
	for _, s := range chain {
		tiles = max(tiles, CeilDiv(s.GemvUnits(), blocks)*s.tilesPerUnit())
	}
	if rows > gemvRows || width > pack.MaxPlaces {
		return p, false
	}
	rings := wideRings
	if format.Layout.Code.Bits() <= 4 {
		rings = narrowRings
	}
	const header = 2*16*8 + gemvRows*4
	sumsAt := header + rows*(2*pack.RecordCols*Shape{K: width}.records()+16)
	for _, ring := range rings {
		ringsAt := CeilDiv(sumsAt+(tiles+ring.warps)*rows*pack.TileRows*4, 128) * 128
		if ringsAt+ring.warps*ring.stages*format.RecordBytes <= card.BlockSharedBytes() {
			return GemvPlan{int32(blocks), int32(ring.warps), int32(ring.stages), int32(sumsAt), int32(ringsAt)}, true
		}
	}
	return p, false
}

// Chains reports whether products that feed each other should be one launch of gemv. Where launches
// overlap, wide weights are faster apart: an SM that ends early then starts on the next matrix.
func Chains(card Card, chain []Shape) bool {
	first := chain[0]
	differs := func(s Shape) bool {
		return s.Rows != first.Rows || s.Format.Name != first.Format.Name || s.Format.Scaling != first.Format.Scaling
	}
	if card.Arch >= 90 && first.Format.Layout.Code.Bits() >= 8 || slices.ContainsFunc(chain, differs) {
		return false
	}
	plan, fits := GemvFor(card, chain...)
	return fits && int(plan.Blocks) <= card.SMs
}
