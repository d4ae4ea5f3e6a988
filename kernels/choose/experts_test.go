package choose_test

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/pack"
)

func TestChosenExpertsFitTheirBlocks(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		width := func(name string) int { return pack.TileRows * rapid.IntRange(1, 1024).Draw(t, name) }
		m := choose.Mixture{
			Count: choose.MaxExperts, Taken: rapid.IntRange(1, choose.MaxTaken).Draw(t, "taken"),
			Hidden: width("hidden"), Inner: width("inner"), Ordered: rapid.Bool().Draw(t, "ordered"),
		}
		card, rows := cards.Draw(t, "card"), rapid.IntRange(1, 8).Draw(t, "rows")
		format := rapid.SampledFrom([]*pack.Format{&awq, &dense}).Draw(t, "format")
		if m.Sorts(rows) {
			return
		}
		check := func(p choose.ChosenPlan, units, group int) {
			strips, leastBytes := choose.CeilDiv(units, int(p.Blocks))*group, int(p.RingsAt)+int(p.Warps)*2*format.RecordBytes
			if p.Warps < 1 || int(p.Blocks) > units || strips > 32 || leastBytes > card.BlockSharedBytes() {
				t.Errorf("%+v gives a block %d strips and at least %d bytes", p, strips, leastBytes)
			}
		}
		check(m.ChosenUp(card, format, rows), m.Taken*m.Inner/pack.TileRows, 2)
		check(m.ChosenDown(card, format, rows), m.Hidden/pack.TileRows, m.Taken)
	})
}
