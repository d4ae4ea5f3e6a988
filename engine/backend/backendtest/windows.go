package backendtest

import (
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/step"
)

// recycled hands each page that a window has passed to the next table that needs one, as the scheduler
// does. Its chunks and decodes never cross the end of a page, which would take one more.
var recycled = schedule{"recycled", func(r *rig, f *fixture) (rows []row) {
	s, freed := r.start(f.Tokens), make([]int, len(r.plan.Tables))
	for i := 0; s.fed < f.Length; i++ {
		n := min([]int{1, 5, step.PageSize}[i%3], step.PageSize-s.fed%step.PageSize)
		rows = append(rows, r.score(f.judged, span{s, min(n, f.Length-s.fed)})...)
		for t, table := range r.plan.Tables {
			seen := table.FirstSeen(s.fed)
			r.pool, freed[t] = slices.Concat(s.pages[t][freed[t]:seen], r.pool), seen
		}
	}
	return rows
}}

// windowsGiveTheirPagesAway runs texts past their windows, in the least pool that holds them.
func (c Config) windowsGiveTheirPagesAway(t *testing.T) {
	for _, name := range pick(c, []string{"gemma3", "gemma4-shared-caches", "gpt-oss", "mistral-window"}, []string{"gemma4-shared-caches"}) {
		t.Run(name, func(t *testing.T) {
			f := builtIn(t, name)
			l := c.prepare(t, f.checkpoint(t), model.Options{}, size{context: f.Length, slots: 1, stepTokens: step.PageSize})
			l.plan.Pages = l.plan.Tables.Held(f.Length, 0)
			if l.recount(); l.plan.Pages >= len(l.plan.Tables)*pages(f.Length) {
				t.Fatalf("a text of %d tokens uses none of %d pages twice", f.Length, l.plan.Pages)
			}
			c.matchOn(c.start(t, l, nil), f, recycled)
		})
	}
}
