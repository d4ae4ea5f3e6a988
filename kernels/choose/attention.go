package choose

// PageSize is the number of positions in a page, as the kernels are built.
const PageSize = 16

// MaxHeadDim is the widest head that the kernels take.
const MaxHeadDim = 512

// MaxCuts is the most ranges that splitting adds to one step's decode work.
const MaxCuts = 128

// MaxShares is the most ranges that the sequences that were split have in all.
const MaxShares = 2 * MaxCuts

// minRangePages keeps short sequences whole: a merge costs more than it saves them.
const minRangePages = 16

// Decode has wide blocks for heads up to maxWideDim, and merges rangesAtOnce ranges in a pass.
const maxWideDim, rangesAtOnce = 128, 32

// Heads is the shape of an attention layer.
type Heads struct {
	Query, KV, Dim int
	// Window is zero where a token sees all before it.
	Window int
}

// Span is a run of one sequence's tokens within a step.
type Span struct {
	Slot, Row, Pos, Len int
}

// Work is one block's share of a span; prefill.cuh describes its fields.
type Work struct {
	Slot, Row, Pos        int32
	First, Count          int32
	Begin, End            int32
	Split, Splits, Shares int32
}

// TileDim returns the head size of the kernels that serve h.
func (h Heads) TileDim() int {
	switch {
	case h.Dim <= 64:
		return 64
	case h.Dim <= 128:
		return 128
	case h.Dim <= 256:
		return 256
	default:
		return MaxHeadDim
	}
}

// DecodeBlocks returns the number of blocks that run each item of decode work.
func (h Heads) DecodeBlocks() int { return h.KV * CeilDiv(h.group(), 8) }

func (h Heads) group() int { return h.Query / h.KV }

// firstSeen returns the first position that the token at pos attends to.
func (h Heads) firstSeen(pos int) int {
	if h.Window == 0 {
		return 0
	}
	return max(0, pos+1-h.Window)
}

// Cuts returns the most ranges that DecodeWork adds on a card: enough to fill it once.
func (h Heads) Cuts(card Card) int {
	const blockBytes = 76 << 10 // a decode block's shared memory
	resident := max(1, card.SharedBytes/blockBytes)
	if h.Dim <= maxWideDim {
		resident = min(resident, 2)
	}
	cuts := min(MaxCuts, max(1, card.SMs*resident/h.DecodeBlocks()))
	if cuts > rangesAtOnce {
		cuts -= cuts % 8 // a few ranges more are not worth another pass
	}
	return cuts
}

// DecodesWide reports whether that many items of decode work, padding included, are few enough for wide blocks.
func (h Heads) DecodesWide(card Card, items int) bool {
	return h.Dim <= maxWideDim && items <= 2*h.Cuts(card)
}

// DecodeWork appends the work of the spans that have one token. It cuts long
// sequences into ranges of like size, so that neither a small batch nor one
// long sequence leaves the card idle.
func (h Heads) DecodeWork(work []Work, spans []Span, card Card) []Work {
	pagesOf := func(s Span) int { return s.Pos/PageSize + 1 - h.firstSeen(s.Pos)/PageSize }
	total := 0
	for _, s := range spans {
		if s.Len == 1 {
			total += pagesOf(s)
		}
	}
	most := max(minRangePages, CeilDiv(total, h.Cuts(card)))
	shares := 0
	for _, s := range spans {
		if s.Len != 1 {
			continue
		}
		begin, pages := h.firstSeen(s.Pos), pagesOf(s)
		splits := CeilDiv(pages, most)
		edge := func(split int) int32 {
			return int32(min(max((begin/PageSize+pages*split/splits)*PageSize, begin), s.Pos+1))
		}
		for split := range splits {
			work = append(work, Work{
				Slot: int32(s.Slot), Row: int32(s.Row), Pos: int32(s.Pos), Count: int32(h.group()),
				Begin: edge(split), End: edge(split + 1), Split: int32(split), Splits: int32(splits), Shares: int32(shares),
			})
		}
		if splits > 1 {
			shares += splits
		}
	}
	return work
}

// ArrivalBytes is the zeroed memory of attention: decode's ranges meet in it, and prefill's are counted.
func (h Heads) ArrivalBytes() int64 {
	const stripCols, stripBytes = 64, 272
	return max(PrefillArrivalBytes, int64(MaxShares*h.Query*h.TileDim()/stripCols*stripBytes))
}
