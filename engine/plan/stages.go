package plan

import (
	"math"
	"slices"

	"github.com/llmd/llmd/engine/op"
)

// shareOut gives each rank its program, and its part of the weights.
func (pl *planner) shareOut() error {
	stages := pl.shape().stages
	pl.cut(shareLayers(pl.whole.Layers(), make([]int64, stages)))
	if stages == 1 {
		return nil
	}
	// What a rank needs beside its layers hardly depends on how many it has.
	p, err := pl.withoutCache(max(pl.MaxModelLen, shortestContext))
	if err != nil {
		return err
	}
	rooms := slices.Repeat([]int64{math.MaxInt64}, stages)
	for rank, part := range p.Ranks {
		total, _ := pl.budgets(rank)
		stage := p.Split.Stage(rank)
		rooms[stage] = min(rooms[stage], total.bytes-part.BufferBytes-part.ReserveBytes-pl.tableBytes(pl.programs[rank]))
	}
	pl.cut(shareLayers(pl.whole.Layers(), rooms))
	return nil
}

func (pl *planner) cut(layers []int) {
	if len(pl.devices) > 1 {
		pl.base.Split = Split{Tensor: pl.width, Layers: layers}
	}
	pl.programs, pl.base.Ranks = nil, nil
	for rank, d := range pl.devices {
		program := pl.whole.Shard(pl.width, layers, rank)
		image := PlaceWeights(program, pl.base.DType, PackingFor(d.Kind))
		if d.Threads > 0 {
			d.Threads = max(1, d.Threads/pl.ranksOn(d))
		}
		pl.programs = append(pl.programs, program)
		pl.base.Ranks = append(pl.base.Ranks, Part{Device: d, WeightBytes: image.Bytes, WeightBytesPerToken: image.Bytes - image.lookedUp - image.unchosen - image.padding})
	}
	pl.base.Tables = dealTables(pl.programs, pl.base.CacheDType)
	if pl.base.CPUMoE > 0 {
		pl.placeRAM()
	}
}

// tableBytes returns the size of a rank's embeddings and head.
func (pl *planner) tableBytes(program *op.Program) int64 {
	ends := slices.DeleteFunc(slices.Clone(program.Ops), func(o op.Op) bool {
		_, embeds := o.(op.Embed)
		return !embeds && !o.Writes().Sampled
	})
	return PlaceWeights(&op.Program{Ops: ends}, pl.base.DType, PackingFor(pl.kind())).Bytes
}

// shareLayers gives every stage a layer, and each further one to the stage that then has the most
// room for a layer. The tightest stage bounds the cache, so that leaves the largest one.
func shareLayers(layers int, rooms []int64) []int {
	counts := slices.Repeat([]int{1}, len(rooms))
	roomEach := func(stage int) float64 { return float64(max(rooms[stage], 1)) / float64(counts[stage]+1) }
	for range layers - len(rooms) {
		best := 0
		for stage := range rooms {
			if roomEach(stage) > roomEach(best) {
				best = stage
			}
		}
		counts[best]++
	}
	return counts
}
