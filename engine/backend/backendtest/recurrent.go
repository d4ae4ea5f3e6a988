package backendtest

import (
	"testing"

	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/quant"
)

// snapshotOf returns the state that follows one of a sequence's pages. The pool has two states for each slot, and then one for each page.
func (r *rig) snapshotOf(s *sequence, page int) int32 {
	return int32(2*r.plan.MaxSeqs) + s.pages[0][page]
}

// carry gives the step's last span its states, and a snapshot at the end of every page.
// Some spans work in place, but none in a step that [rig.score] may run twice.
func (r *rig) carry(s *step.Step, sp span, all []span) {
	if r.plan.States == 0 {
		return
	}
	rows := 0
	for _, other := range all {
		rows += other.n
	}
	last := &s.Spans[len(s.Spans)-1]
	last.From, last.To = sp.state, int32(2*sp.slot)
	if sp.fed == 0 {
		last.From = 1<<31 - 1
	} else if inPlace := rows <= r.plan.MaxQueries && sp.fed%3 > 0; (last.From == last.To) != inPlace {
		last.To++
	}
	sp.state = last.To
	for page := sp.fed / step.PageSize; page < (sp.fed+sp.n)/step.PageSize; page++ {
		s.Snapshots = append(s.Snapshots, step.Snapshot{Row: last.Row + (page+1)*step.PageSize - 1 - sp.fed, State: r.snapshotOf(sp.sequence, page)})
	}
}

// recurrentStatesCombine takes a hybrid model through the cells of [Config.everythingCombines],
// past states that hold NaN, and through the losses that a load may add.
func (c Config) recurrentStatesCombine(t *testing.T) {
	for _, a := range thinned(c, []arithmetic{{quant.BF16, c.Options.Eager}, {quant.F16, true}}, 0) {
		t.Run(a.name(), func(t *testing.T) { c.familyCombines(t, "qwen3.5", a, 2) })
	}
	if c.Quick {
		return
	}
	t.Run("AmongNaNs", func(t *testing.T) {
		c := c
		c.SkipLong, c.Quick = true, c.SkipLong || c.Reference
		c.readsOnlyItsOwn(t, builtIn(t, "qwen3.5"))
	})
	c.eachLoss(t, 3, func(t *testing.T, _ int) *fixture { return builtIn(t, "qwen3.5") })
}
