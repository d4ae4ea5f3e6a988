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

func TestARandomGGUFHeadHoldsNoRowOfTheEmbeddings(t *testing.T) {
	const cols = 32
	for dtype, rows := range map[string]int{"F32": 1 << 13, "Q8_0": sampleRows} {
		source := &GGUF{checkpoint: newCheckpoint("", Format{})}
		for _, name := range []string{"token_embd.weight", "output.weight"} {
			source.tensors[name] = &tensor{name: name, dtype: dtype, shape: []int{rows, cols}}
		}
		source.Randomise()
		// Two stretches of one noise need not start at the same place.
		embeddings, runs := must(Floats(must(source.Table("token_embd", rows, cols)))), map[[cols / 2]float32]bool{}
		for i := range len(embeddings) - cols/2 {
			runs[[cols / 2]float32(embeddings[i:])] = true
		}
		for row := range slices.Chunk(must(Floats(must(source.Matrix("output", rows, cols)))), cols) {
			if runs[[cols / 2]float32(row)] {
				t.Errorf("%s: both have the row %v", dtype, row)
				break
			}
		}
	}
}
