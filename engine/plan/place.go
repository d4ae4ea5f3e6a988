package plan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/dustin/go-humanize/english"

	"github.com/llmd/llmd/engine/model"
)

// usefulContext is worth taking another card for, in a model that needs several anyway.
const usefulContext = 8192

// Across plans a model with one rank on each device, in their order. A device that is
// listed several times is shared out equally. With neither size among the options, it
// chooses them as [Place] does. Its errors are those of [New].
func Across(m *model.Model, devices []Device, o Options) (*Plan, error) {
	return chooser{m: m, o: o, devices: devices, fixed: true}.choose()
}

// Place plans a model on some of the cards. With neither size among the options, it takes
// one card if the model fits on it, and otherwise the fewest that hold a useful context: they
// share each layer where they are alike and joined by NVLink, and else form a pipeline.
// Its errors are those of [New].
func Place(m *model.Model, cards []Device, o Options) (*Plan, error) {
	cards = slices.Clone(cards)
	slices.SortStableFunc(cards, func(a, b Device) int { return cmp.Compare(b.FreeBytes, a.FreeBytes) })
	return chooser{m: m, o: o, devices: cards}.choose()
}

type chooser struct {
	m *model.Model
	o Options
	// devices are the ranks' own if fixed, and otherwise the cards to choose from, the freest first.
	devices []Device
	fixed   bool
	// terse spares a refusal the search for remedies.
	terse bool
}

func (c chooser) choose() (*Plan, error) {
	if err := c.o.Validate(); err != nil {
		return nil, err
	} else if len(c.devices) == 0 {
		return nil, errors.New("there is no device to plan for")
	}
	if c.o.CPUMoEByDefault && c.layersForRAM() == 0 {
		c.o.CPUMoE = 0
	}
	if c.o.CPUMoE == AutoCPUMoE {
		return c.fewestInRAM()
	} else if c.o.leavesShapeOpen() {
		return c.spread()
	}
	asked := c.o.askedShape()
	targets := c.targets(asked)
	if len(targets) == 0 {
		return nil, c.wrongCount(asked)
	}
	p, err := c.first(targets)
	if c.terse {
		return p, err
	} else if tooBig, ok := errors.AsType[*DoesNotFitError](err); ok {
		tooBig.Remedies = remedies(c.m, targets[len(targets)-1], c.o)
		if flags := c.nearest(asked); flags != "" {
			tooBig.Remedies = slices.Insert(tooBig.Remedies, 0, flags)
		}
	} else if option, ok := errors.AsType[*OptionError](err); ok && asked.check(c.m.Program(c.m.MaxContext)) != nil {
		if flags := c.nearest(asked); flags != "" {
			option.Problem += "; it fits with " + flags
		} else {
			option.Problem += "; use fewer ranks"
		}
	}
	return p, err
}

// first returns the plan on the first target that holds the model, or else the last one's error.
func (c chooser) first(targets []target) (p *Plan, err error) {
	for _, t := range targets {
		if p, err = fit(c.m, t, c.o); err == nil {
			break
		}
	}
	return p, err
}

// spread chooses the shape as well as the cards.
func (c chooser) spread() (*Plan, error) {
	var best *Plan
	var refusal error
	var refused target
	most, weights := min(len(c.devices), MostRanks), sync.OnceValue(c.weightBytes)
	for ranks := 1; ranks <= most; ranks++ {
		for _, t := range c.preferred(ranks) {
			if ranks > 1 && ranks < most && t.roomForWeights() < weights() { // the largest explains a refusal
				continue
			}
			p, err := fit(c.m, t, c.o)
			switch _, tooBig := errors.AsType[*DoesNotFitError](err); {
			case err != nil && (refusal == nil || tooBig && len(t.devices) > len(refused.devices)):
				refusal, refused = err, t
			case err != nil:
			case ranks == 1 || c.isUseful(p):
				return c.explained(p), nil
			case best == nil || p.MaxModelLen > best.MaxModelLen:
				best = p
			}
		}
	}
	if best != nil {
		return c.explained(best), nil
	}
	if tooBig, ok := errors.AsType[*DoesNotFitError](refusal); ok && !c.terse {
		tooBig.Remedies = remedies(c.m, refused, c.o)
	}
	return nil, cmp.Or(refusal, c.wrongCount(shape{1, 1}))
}

func (c chooser) isUseful(p *Plan) bool {
	return p.MaxModelLen >= min(cmp.Or(c.o.MaxModelLen, usefulContext), c.m.MaxContext)
}

// explained says why a shape was chosen.
func (c chooser) explained(p *Plan) *Plan {
	if p.Split.Size() == 1 {
		return p
	}
	var t target
	for _, part := range p.Ranks {
		t = target{append(t.devices, part.Device), p.Split.Width()}
	}
	why := "Cards that are alike and joined by NVLink share each layer."
	if t.width == 1 {
		why = "A pipeline suits devices that are unequal or have no NVLink."
	} else if !t.suitsTensors() {
		why = "They share each layer though they have no NVLink or are unequal, as that leaves more room than a pipeline."
	}
	if !c.fixed {
		why = fmt.Sprintf("The model is too big for one card, and takes %d. %s", p.Split.Size(), why)
	}
	p.Notes = slices.Insert(p.Notes, 0, why)
	return p
}

// preferred returns the targets of that many ranks, the fastest first: shared layers
// where the cards suit that, then a pipeline, then shared layers over any link.
func (c chooser) preferred(ranks int) []target {
	var fast, slow []target
	for width := ranks; width >= 1; width-- {
		if ranks%width != 0 {
			continue
		}
		for _, t := range c.targets(shape{width, ranks / width}) {
			if t.suitsTensors() {
				fast = append(fast, t)
			} else {
				slow = append(slow, t)
			}
		}
	}
	return append(fast, slow...)
}

// suitsTensors reports whether each stage's cards are joined by NVLink and have about as much memory free.
func (t target) suitsTensors() bool {
	for stage := range slices.Chunk(t.devices, t.width) {
		for _, d := range stage[1:] {
			least, most := min(d.FreeBytes, stage[0].FreeBytes), max(d.FreeBytes, stage[0].FreeBytes)
			if !sameFabric(d, stage[0]) || least < most/5*4 {
				return false
			}
		}
	}
	return true
}

func sameFabric(a, b Device) bool { return a.Host == b.Host && a.Fabric == b.Fabric && a.Fabric != 0 }

// targets returns ways to fill a shape: with the closest links first, and with the most memory last.
func (c chooser) targets(s shape) (targets []target) {
	if c.fixed {
		if s.size() != len(c.devices) {
			return nil
		}
		return []target{{c.devices, s.width}}
	}
	for _, joined := range []func(a, b Device) bool{
		sameFabric,
		func(a, b Device) bool { return a.Host == b.Host },
		func(Device, Device) bool { return true },
	} {
		devices := pick(c.devices, s, joined)
		if devices != nil && (len(targets) == 0 || !slices.Equal(devices, targets[len(targets)-1].devices)) {
			targets = append(targets, target{devices, s.width})
		}
	}
	return targets
}

// pick fills each stage with the joined cards whose fullest has the most memory free, or returns nil.
func pick(cards []Device, s shape, joined func(a, b Device) bool) []Device {
	var stages [][]Device
	for cards = slices.Clone(cards); len(stages) < s.stages; {
		var stage []Device
		for last := 0; len(stage) < s.width; last++ {
			if last == len(cards) {
				return nil
			}
			stage = slices.DeleteFunc(slices.Clone(cards[:last]), func(d Device) bool { return !joined(d, cards[last]) })
			stage = append(stage, cards[last])
		}
		cards = slices.DeleteFunc(cards, func(d Device) bool { return slices.Contains(stage, d) })
		slices.SortFunc(stage, inRankOrder)
		stages = append(stages, stage)
	}
	slices.SortFunc(stages, func(a, b []Device) int { return inRankOrder(a[0], b[0]) })
	return slices.Concat(stages...)
}

// inRankOrder keeps a host's ranks together, and puts its largest cards first, as uneven cuts give those more.
func inRankOrder(a, b Device) int {
	return cmp.Or(cmp.Compare(a.Host, b.Host), cmp.Compare(b.TotalBytes, a.TotalBytes), cmp.Compare(a.Index, b.Index))
}

// nearest returns the flags of the shape that fits and is most like the one asked for, or "".
func (c chooser) nearest(asked shape) string {
	var shapes []shape
	most := min(len(c.devices), MostRanks)
	for width := 1; width <= most; width++ {
		for stages := 1; width*stages <= most; stages++ {
			if s := (shape{width, stages}); s != asked {
				shapes = append(shapes, s)
			}
		}
	}
	// Changing a size that the user gave is nearer than bringing in the other kind of split.
	change := func(to, from int) int {
		switch {
		case to == from:
			return 0
		case from > 1:
			return 1
		}
		return 2
	}
	distance := func(s shape) int {
		return MostRanks*(change(s.width, asked.width)+change(s.stages, asked.stages)) + max(s.size()-asked.size(), asked.size()-s.size())
	}
	slices.SortStableFunc(shapes, func(a, b shape) int { return cmp.Compare(distance(a), distance(b)) })
	weights, all := c.weightBytes(), c.devices
	for _, s := range shapes {
		if all[0].Kind == CPU && (target{devices: all}).ranksOn(all[0]) == len(all) {
			c.devices = all[:s.size()] // nobody listed these, so there may be fewer
		}
		if p, _ := c.first(slices.DeleteFunc(c.targets(s), func(t target) bool { return t.roomForWeights() < weights })); p != nil {
			return s.inPlaceOf(asked)
		}
	}
	return ""
}

// weightBytes returns what the weights take on one device, and so the least that any split needs.
func (c chooser) weightBytes() int64 {
	p, err := fit(c.m, target{c.devices[:1], 1}, c.o)
	if tooBig, ok := errors.AsType[*DoesNotFitError](err); ok {
		return tooBig.Plan.WeightBytes
	} else if err != nil {
		return 0
	}
	return p.WeightBytes
}

func (c chooser) wrongCount(asked shape) error {
	has := "there " + english.PluralWord(len(c.devices), "is only ", "are only ") + english.Plural(len(c.devices), "card", "")
	if c.fixed {
		has = english.Plural(len(c.devices), "device is", "devices are") + " given"
	}
	advice := "the model fits on no split of them, so add cards or choose a smaller model"
	if flags := c.nearest(asked); flags != "" {
		advice = "it fits with " + flags
	} else if all := c.preferred(len(c.devices)); len(all) > 0 {
		if more := remedies(c.m, all[0], c.o); len(more) > 0 {
			advice = fmt.Sprintf("it fits with %s %s", all[0].shape().inPlaceOf(asked), more[0])
		}
	}
	return &OptionError{asked.flags(), fmt.Sprintf("makes %s, each of which needs a device, but %s; %s", english.Plural(asked.size(), "rank", ""), has, advice)}
}
