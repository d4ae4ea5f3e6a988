package choose

import "github.com/llmd/llmd/kernels/pack"

// The most experts that the kernels choose among, and the most that a row may go through.
const (
	MaxExperts = 512
	MaxTaken   = 32
)

// Mixture is the shape of a layer of experts.
type Mixture struct {
	Count, Taken  int
	Hidden, Inner int
}

// Sorts reports whether that many rows are sorted by expert. Fewer seldom choose
// the same one, so reading it for each costs less than four more kernels would.
func (m Mixture) Sorts(rows int) bool { return rows > 8 || rows > 1 && 2*rows*m.Taken > m.Count }

// ScoreStride is the distance between rows of scores.
func (m Mixture) ScoreStride() int { return CeilDiv(m.Count, 8) * 8 }

// MixtureScratch places what passes between a mixture's kernels; see routing.cu.
type MixtureScratch struct {
	Scores, Experts, Weights, Places, Sources, Offsets int64
	// Activations and Results have a 16-bit row for each pair.
	Activations, Results int64
	Bytes                int64
}

// Scratch lays out the room for that many rows. More rows never need less.
func (m Mixture) Scratch(rows int) (s MixtureScratch) {
	take := func(count, size int) int64 {
		at := s.Bytes
		s.Bytes += int64(CeilDiv(count*size, 256)) * 256
		return at
	}
	pairs := rows * m.Taken
	s.Scores, s.Offsets = take(rows*m.ScoreStride(), 4), take(m.Count+1, 4)
	s.Experts, s.Weights, s.Places, s.Sources = take(pairs, 2), take(pairs, 4), take(pairs, 4), take(pairs, 4)
	s.Activations, s.Results = take(pairs*m.Inner, 2), take(pairs*m.Hidden, 2)
	return s
}

// ChosenPlan is the end of experts.cu's arguments, whose comments describe it.
type ChosenPlan struct{ Tiles, Units, Blocks, Warps int32 }

// ChosenFor divides the first product of that many rows, which is gated, or the second.
func (m Mixture) ChosenFor(card Card, f *pack.Format, rows int, gated bool) ChosenPlan {
	const mostStrips, mostWarps, headerBytes = 32, 16, 6 << 10
	tiles, group, stages, sharedBytes := m.Hidden/pack.TileRows, m.Taken, 3, 78<<10
	if gated {
		rows, tiles, group, stages, sharedBytes = rows*m.Taken, m.Inner/pack.TileRows, 2, 4, card.BlockSharedBytes()
	}
	if f.Layout.Code.Bits() > 4 {
		stages = 2
	}
	units := rows * tiles
	blocks := min(units, card.SMs*CeilDiv(units, mostStrips/group*card.SMs))
	warps := min(mostWarps, (sharedBytes-headerBytes)/(stages*(f.RecordBytes+2*pack.RecordCols)))
	return ChosenPlan{int32(tiles), int32(units), int32(blocks), int32(warps)}
}
