package cuda

import (
	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/step"
)

// warmUp runs every kernel, library algorithm and graph that a step can choose.
// Steps are padded to a few sizes, so it is enough to run one stage of each kind
// at each size. Where an earlier worker has done that, only the graphs are made.
// Ranks do all of that alone, since only some may have an image, and then run one step together.
func (g *gpu) warmUp(checked bool, progress backend.Progress) error {
	var distinct []stage
	seen := map[any]bool{}
	for _, s := range g.stages {
		if !seen[s.kind] {
			seen[s.kind] = true
			distinct = append(distinct, s)
		}
	}
	runDistinct := func() error { return g.runAlone(distinct) }
	var sizes []int
	most := g.plan.MaxStepTokens
	if checked {
		most = g.plan.MaxSeqs
	}
	for rows := 1; rows <= most; rows = g.pad(rows) + 1 {
		sizes = append(sizes, g.pad(rows))
	}

	for i, rows := range sizes {
		err := g.rehearse(min(2, rows), rows, runDistinct)
		if err == nil && rows <= g.plan.MaxSeqs && !g.plan.Eager {
			err = g.rehearse(1, rows, func() error { return g.capture(rows, !checked && g.peers == nil) })
		}
		if err != nil {
			return err
		}
		progress(backend.WarmingUp, int64(i+1), int64(len(sizes)))
	}
	// Many sequences decode with a kernel of their own, and no graph may have run it.
	if err := g.rehearse(1, g.plan.MaxSeqs, runDistinct); err != nil || g.peers == nil {
		return err
	}
	if err := g.peers.meet(); err != nil {
		return err
	}
	if graph := g.graphs[1]; graph != nil {
		return g.rehearse(1, 1, graph.Launch)
	}
	return g.rehearse(1, 1, g.forward)
}

func (g *gpu) runAlone(stages []stage) error {
	defer func(joined teams) { g.teams = joined }(g.teams)
	g.teams = alone
	return g.run(stages)
}

func (g *gpu) capture(rows int, run bool) (err error) {
	if g.graphs[rows], err = g.device.Capture(g.forward); err != nil || !run {
		return err
	}
	return g.graphs[rows].Launch()
}

// rehearse runs a step of a few tokens in slot 0 and page 0, padded to that many rows.
func (g *gpu) rehearse(tokens, rows int, run func() error) error {
	s := &step.Step{
		Admits:  []step.Admit{{Sampling: &step.Sampling{Temperature: 1, TopP: 0.5, RepetitionPenalty: 1}}},
		Tables:  []step.TableUpdate{{Pages: []int32{0}}},
		Tokens:  make([]int32, tokens),
		Spans:   []step.Span{{Len: tokens}},
		Queries: []step.Query{{Target: step.Draw}},
		Results: make([]step.Result, 1),
	}
	queries := rows
	if rows > g.plan.MaxQueries {
		queries = 1
	}
	if rows == g.pad(1) && g.samples() {
		s.Steers = []step.Steer{{}} // its kernel is the same at every size
	}
	err := g.launch(s, rows, queries, run)
	if err == nil && len(s.Steers) > 0 {
		err = g.Steer(s)
	}
	if err != nil {
		return err
	}
	return g.Collect(s)
}
