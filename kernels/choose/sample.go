package choose

const (
	// shortRow logits are too few to be worth more than one block.
	shortRow   = 4096
	mostSlices = 32
)

// SurveyBytes is the workspace of one row that survey.cu samples.
func SurveyBytes(vocab int) int {
	if vocab <= shortRow {
		return 0
	}
	return 49 << 10
}

// SampleSlices is the number of blocks that share a row of logits, or 0 for the kernel that gives it to one.
func SampleSlices(card Card, rows, vocab int) int {
	if vocab <= shortRow {
		return 0
	}
	// Few rows must fit the card at once; many take several waves, so that the last is short.
	slices := card.SMs / rows
	if slices < 4 {
		slices = CeilDiv(4*card.SMs, rows)
	}
	return min(slices, mostSlices, CeilDiv(vocab, shortRow))
}
