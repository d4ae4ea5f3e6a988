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
	// Ordered says that each expert has an order of its inputs.
	Ordered bool
}

// Sorts reports whether that many rows are sorted by expert. Fewer seldom choose
// the same one, so reading it for each costs less than four more kernels would,
// if a row's inputs leave room in shared memory.
func (m Mixture) Sorts(rows int) bool {
	return rows > 8 || rows > 1 && 2*rows*m.Taken > m.Count || max(m.upInputBytes(), m.downInputBytes()) > 64<<10
}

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
type ChosenPlan struct{ Tiles, Blocks, Warps, RingsAt int32 }

// ChosenUp divides the first product of that many rows.
func (m Mixture) ChosenUp(card Card, f *pack.Format, rows int) ChosenPlan {
	tiles := m.Inner / pack.TileRows
	return chosenPlan(card, f, rows, tiles, m.Taken*tiles, 2, m.upInputBytes())
}

// ChosenDown divides the second product.
func (m Mixture) ChosenDown(card Card, f *pack.Format, rows int) ChosenPlan {
	tiles := m.Hidden / pack.TileRows
	return chosenPlan(card, f, rows, tiles, tiles, m.Taken, m.downInputBytes())
}

func (m Mixture) downInputBytes() int { return m.Taken * recordsBytes(m.Inner) }

func (m Mixture) upInputBytes() int {
	if m.Ordered {
		return m.Taken * recordsBytes(m.Hidden)
	}
	return recordsBytes(m.Hidden)
}

// chosenPlan divides a row's units, each of a group of strips.
func chosenPlan(card Card, f *pack.Format, rows, tiles, units, group, inputBytes int) ChosenPlan {
	const mostStrips, mostWarps, headerBytes = 32, 16, 6 << 10
	stages := 2
	if bits := f.Layout.Code.Bits(); bits <= 4 {
		stages = 4
	} else if bits <= 6 {
		stages = 3
	}
	wave, ringsAt := max(1, card.SMs/rows), headerBytes+inputBytes
	blocks := min(units, wave*CeilDiv(units, mostStrips/group*wave))
	warps := min(mostWarps, (card.BlockSharedBytes()-ringsAt)/(stages*f.RecordBytes))
	return ChosenPlan{Tiles: int32(tiles), Blocks: int32(blocks), Warps: int32(warps), RingsAt: int32(ringsAt)}
}
