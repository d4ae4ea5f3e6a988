package choose

import (
	"cmp"
	"slices"
)

// PrefillShareBytes is the memory in which the ranges of prefill meet: enough for a large card to
// run one or two of them on each SM. PrefillArrivalBytes has a counter for each share of the narrowest strip.
const (
	PrefillShareBytes   = 18 << 20
	PrefillArrivalBytes = PrefillShareBytes / (stripShareBytes * (64/8 + 1)) * 4
)

const (
	// stripShareBytes is what 16 rows leave for each 8 columns, and once more for their weights.
	stripShareBytes = 512
	// maxPrefillCuts bounds the ranges that splitting adds to a step.
	maxPrefillCuts = 512
	// The costs of a block are counted in keys: it takes them stepKeys at a time, and starting and
	// ending cost it startKeys. Merging costs mergeKeys for each range.
	stepKeys, startKeys, mergeKeys = 128, 192, 48
	// maxResident bounds the blocks that PrefillWork imagines to run at once.
	maxResident = 512
)

// PrefillShape is how a prefill kernel divides its work; the kernels' Shape says the same.
type PrefillShape struct {
	// Rows is the packed rows of a block, and Resident the blocks that a card runs at once.
	Rows, Resident int
	shareBytes     int
}

// Prefill returns the shape of the card's prefill kernel.
func (h Heads) Prefill(card Card) PrefillShape {
	dim := h.TileDim()
	s := PrefillShape{Rows: 64, Resident: card.SMs}
	if dim <= 128 {
		s.Rows += 64
	}
	const tileKeys, reserved = 2 * 64, 2 << 10
	switch {
	case dim > 256:
	case card.Hopper:
		s.Rows += 64
	case card.SharedBytes >= 2*((s.Rows+tileKeys)*dim*2+reserved):
		s.Resident *= 2
	}
	s.shareBytes = s.Rows / 16 * (dim/8 + CeilDiv(dim, 256)) * stripShareBytes
	return s
}

// MaxPrefillWork bounds the work of a step with that many tokens and spans, on any card.
func (h Heads) MaxPrefillWork(tokens, spans int) int {
	return tokens*h.group()/h.Prefill(Card{}).Rows + spans + maxPrefillCuts
}

// PrefillWork appends the work of the spans that have several tokens, longest first. Where that
// would leave much of the card idle, as a few tokens after a long prefix do, it cuts keys into ranges.
func (h Heads) PrefillWork(work []Work, spans []Span, card Card) []Work {
	shape, group, start := h.Prefill(card), h.group(), len(work)
	for _, s := range spans {
		for first := 0; s.Len > 1 && first < s.Len*group; first += shape.Rows {
			count := min(shape.Rows, s.Len*group-first)
			work = append(work, Work{
				Slot: int32(s.Slot), Row: int32(s.Row), Pos: int32(s.Pos), First: int32(first), Count: int32(count),
				Begin: int32(h.firstSeen(s.Pos + first/group)), End: int32(s.Pos + (first+count-1)/group + 1), Splits: 1,
			})
		}
	}
	slices.SortStableFunc(work[start:], func(a, b Work) int { return cmp.Compare(b.steps(), a.steps()) })
	return cheapestCut(work[start:], h.KV, shape).apply(work, start)
}

func (w *Work) firstKey() int { return int(w.Begin) / PageSize * PageSize }

func (w *Work) steps() int { return CeilDiv(int(w.End)-w.firstKey(), stepKeys) }

// cut leaves the first items of a list whole, and divides the others into ranges of at most so many steps.
type cut struct{ whole, steps int }

func (c cut) splits(work []Work, i int) int {
	if i < c.whole {
		return 1
	}
	return CeilDiv(work[i].steps(), c.steps)
}

// cheapestCut tries cutting all the work, and only what is left over after full rounds of the card.
func cheapestCut(work []Work, kvHeads int, shape PrefillShape) cut {
	best, total, long := cut{whole: len(work)}, 0, 0
	for i := range work {
		total += work[i].steps()
		if 2*work[i].steps() > work[0].steps() {
			long++
		}
	}
	const minSteps, maxSplits, evenRounds = 2, 32, 8
	if long == 0 || work[0].steps() < 2*minSteps || total*kvHeads > evenRounds*shape.Resident*work[0].steps() {
		return best
	}
	least, _ := best.cost(work, kvHeads, shape)
	for _, whole := range [...]int{0, long * kvHeads / shape.Resident * shape.Resident / kvHeads} {
		for splits := 2; whole < len(work) && splits <= min(maxSplits, work[whole].steps()/minSteps); splits++ {
			c := cut{whole, CeilDiv(work[whole].steps(), splits)}
			cost, fits := c.cost(work, kvHeads, shape)
			if !fits {
				break
			}
			if cost < least {
				best, least = c, cost
			}
		}
	}
	return best
}

// cost deals the ranges to blocks, forth and back, and returns the largest load.
func (c cut) cost(work []Work, kvHeads int, shape PrefillShape) (most int, fits bool) {
	var loads [2 * maxResident]int
	blocks, at, shares := min(shape.Resident, maxResident), 0, 0
	for i := range work {
		splits := c.splits(work, i)
		cost := startKeys + CeilDiv(work[i].steps(), splits)*stepKeys
		if splits > 1 {
			shares, cost = shares+splits, cost+mergeKeys*(splits+1)
		}
		if shares > maxPrefillCuts || shares*kvHeads*shape.shareBytes > PrefillShareBytes {
			return 0, false
		}
		for range splits * kvHeads {
			loads[at] += cost
			if at++; at == 2*blocks {
				at = 0
			}
		}
	}
	for i := range blocks {
		most = max(most, loads[i]+loads[2*blocks-1-i])
	}
	return most, true
}

// apply replaces work[start:] by its ranges, from the back, so that it needs no second list.
func (c cut) apply(work []Work, start int) []Work {
	uncut, ranges, shares := work[start:], 0, 0
	for i := range uncut {
		splits := c.splits(uncut, i)
		if ranges += splits; splits > 1 {
			shares += splits
		}
	}
	work = slices.Grow(work, ranges-len(uncut))[:start+ranges]
	for i, end := len(uncut)-1, len(work); i >= c.whole; i-- {
		w, splits := uncut[i], c.splits(uncut, i)
		if end -= splits; splits > 1 {
			shares -= splits
		}
		edge := func(split int) int32 {
			return min(max(int32(w.firstKey()+w.steps()*split/splits*stepKeys), w.Begin), w.End)
		}
		for split := range splits {
			r := &work[end+split]
			*r = w
			r.Begin, r.End, r.Split, r.Splits, r.Shares = edge(split), edge(split+1), int32(split), int32(splits), int32(shares)
		}
	}
	return work
}
