package op

import (
	"testing"

	"pgregory.net/rapid"
)

func TestARanksValueHeadsReadTheKeyHeadsThatTheyDidBefore(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		keys, each := rapid.IntRange(1, 16).Draw(t, "key heads"), rapid.IntRange(1, 4).Draw(t, "value heads of each")
		whole := DeltaHeads{KeyHeads: keys, ValueHeads: keys * each, Share: rapid.SampledFrom([]int{1, each}).Draw(t, "share")}
		width, next := rapid.IntRange(1, whole.ValueHeads).Draw(t, "ranks"), 0
		for rank := range width {
			mine := (&sharder{width: width, rank: rank}).deltaShare(whole)
			for head := range mine.ValueHeads {
				if got := mine.keys.first + mine.KeyHead(head); mine.values.first+head != next || got != whole.KeyHead(next) {
					t.Fatalf("rank %d has %+v, so value head %d reads key head %d", rank, mine, next, got)
				}
				next++
			}
		}
		if next != whole.ValueHeads {
			t.Fatalf("the ranks have %d value heads", next)
		}
	})
}
