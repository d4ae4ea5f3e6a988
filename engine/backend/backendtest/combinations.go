package backendtest

import (
	"fmt"
	"slices"
	"testing"

	"github.com/llmd/llmd/quant"
)

const (
	// layersOfAStack trades the number of loads against how clearly one layer's mistake shows.
	layersOfAStack = 6
	// A cell's text is a prompt and a few decoded tokens. With its neighbour's it passes 128 rows.
	cellPrompt, cellDecoded, cellHit, neighbourPrompt = 52, 4, 32, 110
	// A step of that many copies of the text passes 1,024 rows, where a device may widen its weights.
	manyCopies = 19
)

var (
	cellRoom = size{context: 128, slots: 4, stepTokens: cellPrompt + neighbourPrompt, cacheTokens: 320}
	wideRoom = size{context: 128, slots: manyCopies, stepTokens: manyCopies * 64, cacheTokens: manyCopies * 64}
)

// cacheKind is a cache type, with the checkpoint's scales or without.
type cacheKind struct {
	name   string
	dtype  quant.DType
	scaled bool
}

// The two that must ignore a checkpoint's scales are given them too.
var cacheKinds = []cacheKind{
	{"auto", "", true}, {"fp8", quant.E4M3, false}, {"fp8-scaled", quant.E4M3, true}, {"fp8_e5m2", quant.E5M2, false}, {"int8", quant.Int8, true},
}

// arithmetic is the part of a load that the judge need not know.
type arithmetic struct {
	dtype quant.DType
	eager bool
}

func (a arithmetic) name() string {
	return string(a.dtype) + "/" + choose(a.eager, "eager", "graphs")
}

func choose(first bool, a, b string) string {
	if first {
		return a
	}
	return b
}

// everythingCombines takes the product of weight layout, cache type, dtype, graphs or eager,
// chunked or whole, prefix hit or miss, and preempted or not. Subtests are named
// LAYOUT+LAYOUT+.../CACHE/DTYPE/graphs, and each runs the eight cells of its load.
func (c Config) everythingCombines(t *testing.T) {
	arithmetics := []arithmetic{{quant.BF16, true}, {quant.F16, true}}
	if !c.Options.Eager {
		arithmetics = append(arithmetics, arithmetic{quant.BF16, false}, arithmetic{quant.F16, false})
	}
	t.Run("sandwiches", c.sandwichesCombine)
	t.Run("phi", func(t *testing.T) {
		c.familyCombines(t, "phi3-long-window", arithmetic{quant.BF16, c.Options.Eager}, 1)
	})
	for i, s := range c.stacks() {
		t.Run(s.name(), func(t *testing.T) {
			weights := map[*layer][]quant.Matrix{}
			for _, cache := range thinned(c, cacheKinds, i) {
				var judged *fixture
				for _, a := range thinned(c, arithmetics, i+2) {
					t.Run(cache.name+"/"+a.name(), func(t *testing.T) {
						c := c.withCache(cache.dtype)
						c.Options.DType, c.Options.Eager = string(a.dtype), a.eager
						room, cells := cellRoom, c.cells(i)
						if cache.dtype == "" && a.eager && !c.SkipLong {
							room, cells = wideRoom, append(cells, together(manyCopies))
						}
						l := c.prepareStack(t, s, room, weights)
						if cache.scaled {
							withCacheScales(l.program)
						}
						r := c.start(t, l, nil)
						if judged == nil {
							judged = r.judge(stackText("text", cellPrompt+cellDecoded))
						}
						c.matchOn(r, judged, cells...)
					})
				}
			}
		})
	}
}

// familyCombines takes one of the built-in models through the cells.
func (c Config) familyCombines(t *testing.T, name string, a arithmetic, turn int) {
	f := builtIn(t, name)
	c.Options.DType, c.Options.Eager, f.Length = string(a.dtype), a.eager, cellPrompt+cellDecoded
	c.matchOn(c.open(t, f.checkpoint(t), cellRoom), f, c.cells(turn)...)
}

// stacks holds every kind of layer. For an emulated device it holds a few, in stacks of one.
func (c Config) stacks() (stacks []stack) {
	var plain, rounding []layer
	quick := []string{"int4-g128-f16-zint", "w8a8-rotate128", "own-orders", "mixed-with-dense", "mixed-inputs"}
	for _, l := range layers() {
		switch {
		case c.Quick || c.Reference:
			if slices.Contains(quick, l.name) {
				stacks = append(stacks, stack{l})
			}
		case l.layouts[0].Inputs.Round != "": // their noise would blunt the test of the others
			rounding = append(rounding, l)
		default:
			plain = append(plain, l)
		}
	}
	return slices.Concat(stacks, deal(plain), deal(rounding))
}

// deal shares layers out in turn, as a stack of only the narrowest integers amplifies every rounding.
func deal(all []layer) []stack {
	stacks := make([]stack, (len(all)+layersOfAStack-1)/layersOfAStack)
	for i, l := range all {
		stacks[i%len(stacks)] = append(stacks[i%len(stacks)], l)
	}
	return stacks
}

// thinned returns all the values, or for a slow back end the one whose turn it is.
func thinned[T any](c Config, all []T, turn int) []T {
	if c.SkipLong {
		return all[turn%len(all):][:1]
	}
	return all
}

// cell is one way to schedule a text.
type cell struct{ chunked, hit, preempted bool }

func (c Config) cells(turn int) (cells []schedule) {
	for bits := range 8 {
		if way := (cell{bits&1 > 0, bits&2 > 0, bits&4 > 0}); !c.Quick || bits == 3*turn%8 {
			name := fmt.Sprintf("%s, %s, %s:", choose(way.chunked, "chunked", "whole"), choose(way.hit, "hit", "miss"), choose(way.preempted, "preempted", "kept"))
			cells = append(cells, schedule{name, way.run})
		}
	}
	return cells
}

// run takes the text through a prompt and some decoding, behind a neighbour in the same steps.
func (way cell) run(r *rig, f *fixture) (rows []row) {
	source := r.start(f.Tokens)
	defer r.finish(source)
	if way.hit {
		rows = r.prefill(everyRow, source, cellHit)
	}
	neighbour := r.start(stackText("neighbour", r.plan.MaxModelLen))
	defer r.finish(neighbour)

	s := r.startAfter(source, source.fed)
	advance := func(mine, others int) {
		rows = append(rows, r.score(func(of *sequence, _ int) bool { return of == s }, span{neighbour, others}, span{s, mine})...)
	}
	// A whole prompt makes a step of more than 128 rows, and chunks make steps of 7, 15 and 31.
	prefill := func(end, others int) {
		if !way.chunked {
			advance(end-s.fed, others)
		}
		for chunk := 5; s.fed < end; chunk = 2*chunk + 3 {
			advance(min(chunk, end-s.fed), 2)
		}
	}
	prefill(cellPrompt, neighbourPrompt)
	for s.fed < f.Length {
		if done := s.fed; way.preempted && done == cellPrompt+cellDecoded/2 {
			r.finish(s)
			s = r.startAfter(source, source.fed)
			prefill(done, 1)
		}
		advance(1, 1)
	}
	r.finish(s)
	return rows
}

// multipliesAsDecoded takes AWQ's layout alone through every size of step at which the kernels change.
func (c Config) multipliesAsDecoded(t *testing.T) {
	awq := quant.Layout{Code: quant.Int4, Group: 128, Scale: quant.F16, Zero: quant.Int8}
	steps := pick(c, []int{1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 257}, []int{1, 8, 9, 129})
	longest := slices.Max(steps)
	for _, dtype := range pick(c, []quant.DType{quant.BF16, quant.F16}, []quant.DType{quant.F16}) {
		t.Run(string(dtype), func(t *testing.T) {
			c.Options.DType = string(dtype)
			room := size{context: longest, slots: longest, stepTokens: longest, cacheTokens: longest} // a slot for each row gives a query for each
			r := c.start(t, c.prepareStack(t, stack{{"awq", []quant.Layout{awq}, 0}}, room, nil), nil)
			f := r.judge(stackText("text", longest))
			c.matchOn(r, f, schedule{"each size", func(r *rig, f *fixture) (rows []row) {
				for _, n := range slices.Backward(steps) {
					s := r.start(f.Tokens)
					rows = append(rows, r.prefill(everyRow, s, n)...)
					r.finish(s)
				}
				return rows
			}})
		})
	}
}
