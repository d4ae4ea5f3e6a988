package model

import (
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

const partialKey = "partial_rotary_factor"

// rotatePartly suits a layer to a RoPE that turns only the start of each head, on back ends
// that turn all of it. A score is the same in any order that queries and keys share, so
// their rows move to where the pairs that stay still meet frequencies of zero.
// It returns what replaces the head norms, which may be nil.
func (r rope) rotatePartly(qkv *op.Matrix, qNorm, kNorm *op.Norm) (q, k *op.Norm) {
	head, moving := int(r.headDim), int(r.turned())/2
	if 2*moving == head {
		return qNorm, kNorm
	}
	stored := paired(head, moving)
	for i, part := range qkv.Parts[:2] {
		rows, _ := part.Shape()
		qkv.Parts[i] = quant.Pick(part, rows, stored)
	}
	// Back ends give those pairs RoPE's amplitude too, so they are first divided by it.
	amplitude := float32(r.amplitude())
	if qNorm == nil && amplitude == 1 {
		return nil, nil
	} else if qNorm == nil {
		qNorm = gains(slices.Repeat([]float32{1}, head))
		kNorm = qNorm
	}
	suit := func(n *op.Norm) *op.Norm {
		return &op.Norm{Eps: n.Eps, Scale: derive(n.Scale, func(scale []float32, i int) float32 {
			if i%(head/2) < moving {
				return scale[stored(i)]
			}
			return scale[stored(i)] / amplitude
		})}
	}
	return suit(qNorm), suit(kNorm)
}

// paired returns where each row is stored. A head is stored as [a b | c d], where a turns with b, and is read as [a c | b d].
func paired(head, moving int) func(row int) int {
	return func(row int) int {
		switch within := row % head; {
		case within < moving || within >= head/2+moving:
			return row
		case within < head/2:
			return row + moving
		}
		return row + moving - head/2
	}
}

// gains returns a norm that only multiplies. Its epsilon is so large that the mean square
// is rounded away beside it, which leaves a division by a power of two.
func gains(factors []float32) *op.Norm {
	const root = 1 << 40
	scale := make(constants, len(factors))
	for i, factor := range factors {
		scale[i] = factor * root
	}
	return &op.Norm{Scale: constant("gains", scale...), Eps: root * root}
}

// constants is a vector that no checkpoint holds.
type constants []float32

func constant(name string, values ...float32) *op.Vector {
	return &op.Vector{Name: name, Len: len(values), Parts: []quant.Matrix{constants(values)}}
}

func (c constants) Layout() quant.Layout    { return quant.Layout{Code: quant.F32} }
func (c constants) Shape() (rows, cols int) { return 1, len(c) }

func (c constants) Read(dst []byte, s quant.Slice) error {
	quant.F32.Encode(dst, c[s.Col:][:s.Rows*s.Cols])
	return nil
}
