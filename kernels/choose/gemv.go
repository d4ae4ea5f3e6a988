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
	Blocks, Warps, Stages, EarlyStages, SumsAt, RingsAt int32
}

// GemvUnits counts the tiles of a product's outputs.
func (s Shape) GemvUnits() int { return CeilDiv(s.N, pack.TileRows*s.tilesPerUnit()) }

// GemvUnitsEach gives every block as many units as the fullest must have. The SMs that this spares
// start on the next kernel, such as the few blocks of one stream's attention.
func (s Shape) GemvUnitsEach(card Card) int {
	waves := CeilDiv(s.GemvUnits()*s.tilesPerUnit(), card.SMs*gemvTiles)
	return CeilDiv(s.GemvUnits(), waves*card.SMs)
}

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
		each := s.GemvUnitsEach(card)
		blocks, tiles, width = max(blocks, CeilDiv(s.GemvUnits(), each)), max(tiles, each*s.tilesPerUnit()), max(width, s.K)
	}
	if rows > gemvRows || width > pack.MaxPlaces {
		return p, false
	}
	stages, bits := 2, format.Layout.Code.Bits()
	if bits <= 4 {
		stages = 4
	}
	const header = 2*16*8 + gemvRows*4
	sumsAt := header + rows*(recordsBytes(width)+16)
	for _, warps := range [...]int{16, 12, 8} {
		ringsAt := CeilDiv(sumsAt+(tiles+warps)*rows*pack.TileRows*4, 128) * 128
		room := (card.BlockSharedBytes() - ringsAt) / (warps * format.RecordBytes)
		if room < stages {
			continue
		}
		if rows == 1 && room > stages && bits > 4 && bits < 16 {
			stages++ // a fourth would only hold up the inputs
		}
		early := stages
		if rows <= 2 {
			early = 1 // the first row then arrives before the rest, and is prepared while that does
		}
		return GemvPlan{int32(blocks), int32(warps), int32(stages), int32(early), int32(sumsAt), int32(ringsAt)}, true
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
	if card.Apart || card.Arch >= 90 && first.Format.Layout.Code.Bits() >= 8 || slices.ContainsFunc(chain, differs) {
		return false
	}
	plan, fits := GemvFor(card, chain...)
	return fits && int(plan.Blocks) <= card.SMs
}
