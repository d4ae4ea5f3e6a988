package cuda

import (
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

// linkArgs and gemvArgs are the kernel's Link and GemvArgs.
type linkArgs struct {
	w                        weightArgs
	in                       inputArgs
	sum                      normedSumArgs
	places                   Ptr
	out                      outputArgs
	units, each, up, records int32
	recordsInverse           uint32
}

type gemvArgs struct {
	counter      Ptr
	count, rows  int32
	warpsInverse uint32
	choose.GemvPlan
	links [choose.MaxLinks]linkArgs
}

// chain holds the products that feed each other until the last has come, so that one launch takes them all.
type chain struct {
	count  int
	shapes [choose.MaxLinks]choose.Shape
	links  [choose.MaxLinks]linkArgs
}

// preparesInGemv reports whether every block should prepare the rows in turn, which beats a kernel of its own only for the fewest.
func (p *product) preparesInGemv() bool {
	switch {
	case p.in.norm != 0 && p.K > choose.MaxNormedWidth:
		return false
	case p.Format.Layout.Inputs != quant.Inputs{}:
		return p.Rows <= 2 && p.places == 0
	}
	return p.Rows <= 2 || p.in.norm == 0
}

func (q *Queue) gemv(p product, sum AddNormed) {
	link := linkArgs{w: p.w, in: p.in, sum: sum.args(Norm{p.in.norm, p.in.eps}), places: p.places, out: p.out}
	if link.in.order = 0; sum.Out != 0 {
		link.in.norm = 0
	} else if !p.preparesInGemv() {
		link.in, link.places = inputArgs{x: q.plainInputs(p)}, 0
	}
	c := &q.chain
	if c.shapes[c.count] = p.Shape; c.count == 0 || !choose.Chains(q.card, c.shapes[:c.count+1]) {
		q.finish()
	}
	c.shapes[c.count], c.links[c.count] = p.Shape, link
	if c.count++; !p.feeds || c.count == choose.MaxLinks {
		q.finishChain()
	}
}

// finishChain launches the products that are held, if there are any.
func (q *Queue) finishChain() {
	shapes := q.chain.shapes[:q.chain.count]
	if len(shapes) == 0 {
		return
	}
	q.chain.count = 0
	plan, _ := choose.GemvFor(q.card, shapes...)
	if q.chain.links[0].sum.out != 0 { // a sum reads its own inputs, which would wait for all stages anyway
		plan.EarlyStages = plan.Stages
	}
	a := gemvArgs{q.scratch.Arrivals, int32(len(shapes)), int32(shapes[0].Rows), inverse(int(plan.Warps)), plan, q.chain.links}
	for i, s := range shapes {
		link, units, records := &a.links[i], int32(s.GemvUnits()), choose.CeilDiv(s.K, pack.RecordCols)
		link.units, link.each, link.up = units, int32(s.GemvUnitsEach(q.card)), units*flag(s.Gated)
		link.records, link.recordsInverse = int32(records), inverse(records)
	}
	how, format := Kernel.Launch, shapes[0].Format
	if len(shapes) > 1 {
		how = Kernel.LaunchTogether
	}
	launchBy(q, how, kernelName{module: modulesOf(format).gemv, name: "gemv", source: format.Name, dtype: q.dtype}, int(plan.Blocks), 1, a)
}
