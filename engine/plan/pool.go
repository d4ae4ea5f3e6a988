package plan

import (
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/quant"
)

// All layers draw on one pool of equal pages, so the same memory serves one long text, whose windowed
// layers hold little, or many short ones. A page holds step.PageSize tokens of the layers that share
// a page table. A group that is larger than another deals its layers out among several tables.

const (
	// mostTables bounds the host's work for a page of tokens, and tableCost is the share of the cache that a table must save.
	mostTables, tableCost = 16, 0.005
	// usualBytes is as much as a default cache takes, in 16 bits, for short texts that fill its windowed layers.
	usualBytes = 8 << 30
)

// Table describes one of the page tables that each slot has.
type Table struct {
	// Group indexes op.Program.Groups, and Window is that group's.
	Group, Window int
}

// FirstSeen returns the first entry that a position attends to.
func (t Table) FirstSeen(pos int) int {
	if t.Window == 0 {
		return 0
	}
	return max(0, pos-t.Window+1) / step.PageSize
}

// MostSeen returns the most entries that any of the first n positions attends to.
func (t Table) MostSeen(n int) int {
	if t.Window == 0 {
		return pages(n)
	}
	return min(pages(n), pages(t.Window-1)+1)
}

// Tables is in the order of the groups.
type Tables []Table

// of returns a group's first table, and how many it has.
func (tables Tables) of(group int) (first, count int) {
	first = slices.IndexFunc(tables, func(t Table) bool { return t.Group == group })
	for _, t := range tables {
		if t.Group == group {
			count++
		}
	}
	return first, count
}

// Place returns a layer's table, and its number among the layers of that table.
func (tables Tables) Place(o op.Attend) (table, nth int) {
	first, count := tables.of(o.Group)
	return first + o.Layer%count, o.Layer / count
}

// Held returns the most pages that a sequence of that length holds, while so many of its tokens are in flight.
func (tables Tables) Held(length, inFlight int) (held int) {
	for _, t := range tables {
		held += min(pages(length), t.MostSeen(length)+pages(inFlight))
	}
	return held
}

// Lowest puts a text in slot 0, on the lowest pages of the pool.
func (tables Tables) Lowest(tokens int) []step.TableUpdate {
	updates := make([]step.TableUpdate, len(tables))
	for t := range updates {
		updates[t].Table = t
		for i := range pages(tokens) {
			updates[t].Pages = append(updates[t].Pages, int32(t*pages(tokens)+i))
		}
	}
	return updates
}

// layerBytes returns the size of a page's keys and values in one layer, with an 8-bit cache's scales.
func layerBytes(g op.Group, cache quant.DType) int {
	head := g.HeadDim * cache.Size()
	if !cache.Dense() {
		head += 4
	}
	return 2 * g.KVHeads * step.PageSize * head
}

// share returns what a page must hold for one of a group's tables.
func (tables Tables) share(program *op.Program, group int, cache quant.DType) int64 {
	g := program.Groups[group]
	_, count := tables.of(group)
	return int64((g.Layers+count-1)/count) * int64(layerBytes(g, cache))
}

func (tables Tables) pageBytes(program *op.Program, cache quant.DType) (bytes int64) {
	for group := range program.Groups {
		bytes = max(bytes, tables.share(program, group, cache))
	}
	return bytes
}

// PoolBytes returns the size of all pages, on the rank that runs a program.
func (p *Plan) PoolBytes(program *op.Program) int64 {
	return int64(p.Pages) * p.Tables.pageBytes(program, p.CacheDType)
}

// dealTables gives the largest group one more table at a time, and returns the deal that pads
// least. Short texts, which fill every table, count as much as long ones, which fill those without a window.
func dealTables(ranks []*op.Program, cache quant.DType) (best Tables) {
	var tables Tables
	for group, g := range ranks[0].Groups {
		tables = append(tables, Table{group, g.Window})
	}
	for leastCost := 0.0; len(tables) > 0; {
		var page, short, long, shortUsed, longUsed float64
		shares := make([]int64, len(ranks[0].Groups))
		for _, program := range ranks {
			page = float64(tables.pageBytes(program, cache))
			for group, g := range program.Groups {
				_, count := tables.of(group)
				used := float64(g.Layers * layerBytes(g, cache))
				shares[group] += tables.share(program, group, cache)
				if short, shortUsed = short+page*float64(count), shortUsed+used; g.Window == 0 {
					long, longUsed = long+page*float64(count), longUsed+used
				}
			}
		}
		if cost := short/shortUsed + long/max(longUsed, 1) + tableCost*float64(len(tables)); best == nil || cost < leastCost {
			best, leastCost = slices.Clone(tables), cost
		}
		if len(tables) >= mostTables {
			break
		}
		largest, _ := tables.of(slices.Index(shares, slices.Max(shares)))
		tables = slices.Insert(tables, largest, tables[largest])
	}
	return best
}

// LayerCache says where in the pool a layer keeps its keys and values.
type LayerCache struct {
	Table int
	// Offset is that of page 0. Stride is the bytes from one page to the next, or 0
	// where the layer has a run of the pool for all its pages, to order as it likes.
	Offset int64
	Stride int
}

// PlaceLayer gives each layer of a table its own run of the pool, which keeps its reads close together.
// Layers whose heads differ cannot take turns in a run, so there each page is in one piece.
func (p *Plan) PlaceLayer(program *op.Program, o op.Attend) LayerCache {
	g := program.Groups[o.Group]
	table, nth := p.Tables.Place(o)
	c := LayerCache{Table: table, Offset: int64(nth * layerBytes(g, p.CacheDType))}
	differs := func(other op.Group) bool { return other.KVHeads != g.KVHeads || other.HeadDim != g.HeadDim }
	if slices.ContainsFunc(program.Groups, differs) {
		c.Stride = int(p.Tables.pageBytes(program, p.CacheDType))
	} else {
		c.Offset *= int64(p.Pages)
	}
	return c
}

// ExactStride returns the size of a page in an exact run, where a table's layers all have offset 0.
func (p *Plan) ExactStride(program *op.Program) (stride int) {
	for _, g := range program.Groups {
		stride = max(stride, min(g.Layers, 1)*layerBytes(g, p.DType))
	}
	return stride
}

// leastPages serves one whole sequence at full speed, and the check at load.
func (p *Plan) leastPages() int {
	each, inFlight := p.pagesPerText()
	least := each + inFlight
	if p.Lossy() {
		least = max(least, p.DType.Size()*len(p.Tables)*pages(min(CheckTokens, p.MaxModelLen, p.MaxStepTokens)))
	}
	return least
}

// pagesPerText returns the pages that a text of the longest length holds, and what the steps in flight add.
func (p *Plan) pagesPerText() (each, inFlight int) {
	if len(p.Tables) == 0 { // pages take no memory, and only measure the pool of recurrent states
		return pages(p.MaxModelLen), 0
	}
	each = p.Tables.Held(p.MaxModelLen, 0)
	return each, p.Tables.Held(p.MaxModelLen, p.Split.StepsInFlight()*p.MaxStepTokens) - each
}

// usualPages holds defaultCacheTokens in texts of the longest length, and in short ones as far as usualBytes go.
func (p *Plan) usualPages(whole *op.Program) int {
	each, inFlight := p.pagesPerText()
	long := inFlight + choose.CeilDiv(pages(defaultCacheTokens)*each, pages(p.MaxModelLen))
	return min(pages(defaultCacheTokens)*max(len(p.Tables), 1), max(long, int(usualBytes/max(p.Tables.pageBytes(whole, quant.BF16), 1))))
}

// cacheTokens returns the tokens that the pool holds in texts of the longest length.
func (p *Plan) cacheTokens() int {
	each, inFlight := p.pagesPerText()
	return pages(p.MaxModelLen) * (p.Pages - inFlight) / each * step.PageSize
}

// noteWindows says how much less than CacheTokens the pool holds of texts that pass no window.
func (p *Plan) noteWindows() {
	window := p.MaxModelLen
	for _, t := range p.Tables {
		if t.Window > 0 {
			window = min(window, t.Window)
		}
	}
	if short := p.Pages / max(len(p.Tables), 1) * step.PageSize; window < p.MaxModelLen && short < p.CacheTokens {
		p.note("Layers with a window keep only that, so the cache holds %s tokens in texts as long as the context, or %s in texts of up to %s.",
			commas(p.CacheTokens), commas(short), commas(window))
	}
}
