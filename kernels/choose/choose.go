// Package choose maps shapes and cards to kernels and their work. It is pure
// Go, so its rules are tested without a GPU and the memory plan can use them.
package choose

import "math/bits"

// Card is what the rules know of a GPU.
type Card struct {
	Name string
	// Arch is the compute capability times ten.
	Arch int
	SMs  int
	// SharedBytes is the shared memory of one SM.
	SharedBytes int
	// Hopper is true where the kernels that only sm_90a has can run.
	Hopper bool
	// Code says which build of the kernels runs, such as "sm_90".
	Code string
	// Apart is true where no launch may ask for all its blocks to be resident at once.
	Apart bool
}

// BlockSharedBytes is the shared memory of a product's block. Blocks that start early, beside
// their predecessors, would otherwise double up on some SMs and leave others idle. A large SM keeps
// room for a block of decode attention, during which the next product fetches weights.
func (c Card) BlockSharedBytes() int {
	if c.SharedBytes < 160<<10 {
		return 99 << 10
	}
	return 148 << 10
}

// PadRows rounds a row count up to one of a few sizes, so that every product
// and graph that a step can need is known, and has run, at load. It never
// passes a limit that rows is within.
func PadRows(rows int, limits ...int) int {
	step := 1
	switch {
	case rows > 8192:
		step = 1 << (bits.Len(uint(rows-1)) - 5) // 16 sizes to each doubling keep the warm-up short
	case rows > 1024:
		step = 128
	case rows > 256:
		step = 64
	case rows > 32:
		step = 16
	case rows > 4:
		step = 8
	case rows > 2:
		step = 4
	}
	padded := CeilDiv(rows, step) * step
	for _, limit := range limits {
		if rows <= limit {
			padded = min(padded, limit)
		}
	}
	return padded
}

// CeilDiv divides, rounding up.
func CeilDiv(a, b int) int { return (a + b - 1) / b }
