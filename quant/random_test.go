package quant

import (
	"slices"
	"testing"
)

func TestARandomHeadHoldsNoRowOfTheEmbeddings(t *testing.T) {
	const rows, cols = 1 << 16, 8
	source := Format{}.Random(F32)
	embeddings := map[[cols]float32]bool{}
	for row := range slices.Chunk(must(Floats(must(source.Table("model.embed_tokens", 2*rows, cols)))), cols) {
		embeddings[[cols]float32(row)] = true
	}
	for row := range slices.Chunk(must(Floats(must(source.Matrix("lm_head", 15*rows, cols)))), cols) {
		if embeddings[[cols]float32(row)] {
			t.Fatalf("both have the row %v", row)
		}
	}
}
