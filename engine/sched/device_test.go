package sched

import (
	"errors"
	"slices"

	"pgregory.net/rapid"

	"github.com/llmd/llmd/engine/step"
)

// The toy model's cache holds a hash for each position, of its token and of every
// cell that it attends to. Reading one wrong cell changes all later output.
const (
	vocab = 50
	// poison is a prompt token whose cell, and any cell that attends to it, is not finite.
	poison    = vocab - 1
	nonFinite = ^uint64(0)
)

func mix(a, b uint64) uint64 {
	if a == nonFinite || b == nonFinite {
		return nonFinite
	}
	x := (a*31 + b + 1) * 0x9e3779b97f4a7c15
	return (x ^ x>>29) >> 1
}

func firstSeen(window, pos int) int {
	if window == 0 {
		return 0
	}
	return max(0, pos-window+1)
}

func toyCell(c Config, token int32, pos int, read func(table, pos int) uint64) uint64 {
	if token == poison {
		return nonFinite
	}
	cell := mix(uint64(token), uint64(pos))
	for g, table := range c.Plan.Tables {
		for j := firstSeen(table.Window, pos); j < pos; j++ {
			cell = mix(cell, read(g, j))
		}
	}
	return cell
}

// toyResult depends on all that real sampling does: the seed, the index and the history.
func toyResult(cell uint64, q step.Query, s *step.Sampling, steer step.Steer, prompt, output []int32) step.Result {
	if cell == nonFinite {
		return step.Result{NonFinite: true}
	}
	r := step.Result{Scored: step.Scored{Token: q.Target}}
	if q.Target == step.Draw {
		draw := mix(mix(cell, uint64(s.Uniform(q.Index, step.PickToken)*1e9)), uint64(len(prompt)))
		for _, token := range output {
			draw = mix(draw, uint64(token))
		}
		for _, bias := range steer.Bias {
			draw = mix(draw, uint64(bias.Token))
		}
		r.Token = int32(draw % poison)
	}
	if q.Logprobs {
		r.Logprob = -float32(mix(cell, uint64(q.Top)) % 1e6)
	}
	return r
}

// toyGuide steers most draws by all that it has seen, and is complete or stuck after certain tokens.
type toyGuide struct{ output []int32 }

const completing, sticking = 3, 5

func (g *toyGuide) after(token int32) bool {
	return len(g.output) > 0 && g.output[len(g.output)-1] == token
}
func (g *toyGuide) Steers(index int) bool { return index%4 != 3 }
func (g *toyGuide) Complete() bool        { return g.after(completing) }

func (g *toyGuide) Accept(token int32) error {
	g.output = append(g.output, token)
	return nil
}

func (g *toyGuide) Steer(tokens []int32, to *step.Steer) error {
	if g.after(sticking) {
		return errors.New("stuck")
	}
	for _, token := range slices.Concat(tokens, g.output) {
		to.Bias = append(to.Bias, step.Bias{Token: token})
	}
	return nil
}

// outcome is all that a request has been told.
type outcome struct {
	scored, drawn []step.Scored
	finish        Finish
}

func (o *outcome) tokens() (tokens []int32) {
	for _, d := range o.drawn {
		tokens = append(tokens, d.Token)
	}
	return tokens
}

// solo answers a request with no scheduler and no pages.
func solo(c Config, r Request) (o outcome) {
	tokens := slices.Concat(r.Prompt, r.Output)
	var cells []uint64
	var guide toyGuide
	var state uint64
	for pos := 0; o.finish == Unfinished; pos++ {
		cells = append(cells, recur(c, &state, toyCell(c, tokens[pos], pos, func(_, j int) uint64 { return cells[j] })))
		var result step.Result
		if pos+1 == len(tokens) {
			q := step.Query{Target: step.Draw, Index: len(tokens) - len(r.Prompt), Logprobs: r.Logprobs.Wanted, Top: r.Logprobs.Top}
			var steer step.Steer
			if r.Guide != nil && guide.Steers(q.Index) && guide.Steer(tokens, &steer) != nil && cells[pos] != nonFinite {
				o.finish = Stuck
				break
			}
			result = toyResult(cells[pos], q, &r.Sampling, steer, r.Prompt, tokens[len(r.Prompt):])
		} else if r.PromptLogprobs.Wanted && pos >= r.PromptScored && pos+1 < len(r.Prompt) {
			result = toyResult(cells[pos], step.Query{Target: tokens[pos+1], Logprobs: true, Top: r.PromptLogprobs.Top}, nil, step.Steer{}, nil, nil)
		} else {
			continue
		}
		if result.NonFinite {
			return outcome{finish: NonFinite}
		}
		if pos+1 < len(tokens) {
			o.scored = append(o.scored, result.Scored)
			continue
		}
		tokens, o.drawn = append(tokens, result.Token), append(o.drawn, result.Scored)
		if guide.output = append(guide.output, result.Token); slices.Contains(r.StopTokens, result.Token) {
			o.finish = Stopped
		} else if r.Guide != nil && guide.Complete() {
			o.finish = Complete
		} else if len(tokens) == c.Plan.MaxModelLen || len(tokens)-len(r.Prompt) == r.MaxTokens {
			o.finish = Length
		}
	}
	return o
}

type slotState struct {
	step.Admit
	sampled int32
	tables  map[[2]int]int32 // by table and index
}

// device runs the toy model, and holds the scheduler to the contract of package
// step. It reads a step only when collecting it, as a real device may.
type device struct {
	t rapid.TB
	Config
	cells    map[int32]*[step.PageSize]uint64
	states   map[int32]toyState
	slots    []slotState
	launched []*step.Step
	// lastUse holds the number of the step that last used a page, and the slot.
	lastUse map[int32][2]int
	// collected counts steps, and collectedAtLaunch holds what it was at each launch.
	collected         int
	collectedAtLaunch []int
}

func newDevice(t rapid.TB, c Config) *device {
	return &device{t: t, Config: c, states: map[int32]toyState{}, cells: map[int32]*[step.PageSize]uint64{}, slots: make([]slotState, c.Plan.MaxSeqs), lastUse: map[int32][2]int{}}
}

func (d *device) require(ok bool, rule string) {
	if !ok {
		d.t.Fatalf("step %d breaks a rule: %s", d.collected, rule)
	}
}

func hasSlot(s *step.Step, slot int) bool {
	return slices.ContainsFunc(s.Spans, func(span step.Span) bool { return span.Slot == slot })
}

func (d *device) launch(s *step.Step) {
	d.require(len(d.launched) < d.Depth, "at most Depth steps are in flight")
	d.require(len(s.Tokens) > 0 && len(s.Tokens) <= d.Plan.MaxStepTokens, "tokens are within the budget")
	d.require(len(s.Queries) <= d.Plan.MaxQueries && len(s.Results) == len(s.Queries), "queries are within the budget")
	for i, a := range s.Admits {
		d.require(!slices.ContainsFunc(s.Admits[:i], func(b step.Admit) bool { return a.Slot == b.Slot }), "a slot is admitted once")
		d.require(!slices.ContainsFunc(d.launched, func(s *step.Step) bool { return hasSlot(s, a.Slot) }), "a slot in flight is not reused")
	}
	row := 0
	for i, span := range s.Spans {
		d.require(span.Row == row && span.Len > 0, "spans lie end to end")
		d.require(!hasSlot(&step.Step{Spans: s.Spans[:i]}, span.Slot), "a slot has one span")
		d.require(span.Pos+span.Len < d.Plan.MaxModelLen, "the next token fits the context")
		if slices.Contains(s.Tokens[row:row+span.Len], step.Pending) {
			d.require(span.Len == 1 && slices.ContainsFunc(d.launched, func(s *step.Step) bool { return hasSlot(s, span.Slot) }), "a pending token is in flight")
		}
		row += span.Len
	}
	d.require(row == len(s.Tokens), "spans cover the tokens")
	d.launched, d.collectedAtLaunch = append(d.launched, s), append(d.collectedAtLaunch, d.collected)
}

func (d *device) cell(slot, table, pos int, write bool) *uint64 {
	page, ok := d.slots[slot].tables[[2]int{table, pos / step.PageSize}]
	d.require(ok && page >= 0 && int(page) < d.Plan.Pages, "a table entry that is followed is set")
	if last, used := d.lastUse[page]; used && write && last[1] != slot {
		d.require(last[0] < d.collectedAtLaunch[d.collected], "a page in flight is not reused")
	}
	d.lastUse[page] = [2]int{d.collected, slot}
	if d.cells[page] == nil {
		d.cells[page] = (*[step.PageSize]uint64)(slices.Repeat([]uint64{nonFinite}, step.PageSize))
	}
	return &d.cells[page][pos%step.PageSize]
}

func (d *device) collect(s *step.Step) {
	d.require(s == d.launched[0], "steps are collected in order")
	for _, a := range s.Admits {
		a.Output = slices.Clone(a.Output)
		d.slots[a.Slot] = slotState{Admit: a, tables: map[[2]int]int32{}}
	}
	for _, u := range s.Tables {
		d.require((u.First+len(u.Pages)-1)*step.PageSize < d.Plan.MaxModelLen, "a table fits the context")
		for i, page := range u.Pages {
			_, set := d.slots[u.Slot].tables[[2]int{u.Table, u.First + i}]
			d.require(!set, "a table entry is set once")
			d.slots[u.Slot].tables[[2]int{u.Table, u.First + i}] = page
		}
	}
	d.require(s.CheckStates(d.Plan.States) == nil, "states are in the pool, and snapshots end pages")
	next := 0
	for _, span := range s.Spans {
		slot, state := &d.slots[span.Slot], d.startOf(span)
		for i, token := range s.Tokens[span.Row:][:span.Len] {
			if token == step.Pending {
				token = slot.sampled
			}
			cell := toyCell(d.Config, token, span.Pos+i, func(g, pos int) uint64 { return *d.cell(span.Slot, g, pos, false) ^ uint64(g) })
			cell = recur(d.Config, &state, cell)
			d.keep(s, span, i, state)
			for g := range d.Plan.Tables {
				*d.cell(span.Slot, g, span.Pos+i, true) = cell ^ uint64(g) // so that one table's page is wrong in another
			}
			if next < len(s.Queries) && s.Queries[next].Row == span.Row+i {
				q := s.Queries[next]
				d.require(q.Slot == span.Slot, "a query names its row's slot")
				var steer step.Steer
				if at := slices.IndexFunc(s.Steers, func(s step.Steer) bool { return s.Query == next }); at >= 0 {
					steer = s.Steers[at]
				}
				s.Results[next] = toyResult(cell, q, slot.Sampling, steer, slot.Prompt, slot.Output)
				if q.Target == step.Draw {
					slot.sampled = s.Results[next].Token
					slot.Output = append(slot.Output, slot.sampled)
				}
				next++
			}
		}
	}
	d.require(next == len(s.Queries), "queries ascend by row")
	d.launched = d.launched[1:]
	d.collected++
}
