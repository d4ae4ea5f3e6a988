package ref

import (
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/quant"
)

// Trace runs a text through a whole program in float32, and returns the logits of the
// given rows. Visit sees each op's result, and later ops read what it leaves there.
// Only one op's weights are in memory at a time.
func Trace(program *op.Program, tokens []int32, sampled []int, visit func(op.Op, []float32)) ([]float32, error) {
	pages := (len(tokens) + step.PageSize - 1) / step.PageSize
	text, p := new(slot), &plan.Plan{DType: quant.F32, CacheDType: quant.F32}
	for group := range program.Groups {
		table := map[int]int32{}
		for entry := range pages {
			table[entry] = int32(p.Pages + entry)
		}
		text.tables, p.Tables, p.Pages = append(text.tables, table), append(p.Tables, plan.Table{Group: group}), p.Pages+pages
	}
	rows, queries := make([]token, len(tokens)), make([]step.Query, len(sampled))
	for pos, id := range tokens {
		rows[pos] = token{id: int(id), pos: pos, slot: text}
	}
	for i, row := range sampled {
		queries[i].Row = row
	}
	d := &device{
		plan: p, matrices: map[*op.Matrix][]Part{}, vectors: map[*op.Vector][]float32{}, cache: map[cacheKey]cached{},
	}
	values := make([][]float32, len(program.Ops))
	for i, o := range program.Ops {
		err := d.readWeights(o)
		if err == nil {
			values[i], err = d.run(o, values, rows, queries)
		}
		if err != nil {
			return nil, err
		}
		visit(o, values[i])
		clear(d.matrices)
		for _, v := range o.Reads() {
			if !slices.ContainsFunc(program.Ops[i+1:], func(later op.Op) bool { return slices.Contains(later.Reads(), v) }) {
				values[v.ID] = nil
			}
		}
	}
	return values[len(values)-1], nil
}
