package cuda

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/quant"
)

// stage launches the kernels of one op, or of a few that were fused.
type stage struct {
	// kind is equal between stages that choose the same kernels.
	kind any
	// sampled stages have a row for each query, and the others one for each token.
	sampled bool
	// tail stages have a row for each query too, in a step that drops the other rows.
	tail bool
	run  func(rows int)
}

// lower turns the program into stages. A product absorbs the norm before it and the activation
// or residual sum after it, and the last norm the choice of rows before it.
func (g *gpu) lower() error {
	ops := g.program.Ops
	for i := 0; i < len(ops); i++ {
		next := g.opAt(i + 1)
		switch o := ops[i].(type) {
		case op.Embed:
			g.embed(o)
		case op.RMSNorm:
			if e, ok := next.(op.Experts); ok && e.RouterIn == o.Out {
				i += 1 + g.experts(&o, e)
			} else if plan.CUDAIsFloat(g.program, o.Out) {
				g.floatNorm(o)
			} else if l, ok := next.(op.Linear); !ok || l.In != o.Out {
				g.norm(o, o.In)
			} else {
				i += 1 + g.linear(&o, l)
			}
		case op.AddNormed:
			g.addNormed(o)
		case op.Scale:
			g.scale(o)
		case op.GateColumns:
			g.gateColumns(o)
		case op.Attend:
			g.attend(o)
			g.beginTail(o.Out)
		case op.Experts:
			i += g.experts(nil, o)
		case op.DeltaRule:
			g.deltaRule(o)
			g.beginTail(o.Out)
		case op.SigmoidGate:
			g.sigmoidGate(o)
		case op.Linear:
			i += g.linear(nil, o)
		case op.SampledRows:
			norm, ok := next.(op.RMSNorm)
			if !ok || norm.In != o.Out {
				return unsupported(o)
			}
			g.norm(norm, o.In)
			i++
		case op.AllReduce:
			if !plan.CUDAIsFloat(g.program, o.In) {
				return unsupported(o)
			}
			g.sumFloats(o)
		case op.AllGather:
			if g.gather(o, next) {
				i++
			}
		case op.Send:
			g.sendOn(o)
		case op.Receive:
			g.receive(o)
		default:
			return unsupported(o)
		}
	}
	if g.samples() {
		g.sample()
	}
	// Every step ends so, even one that drops all its rows.
	g.stages = append(g.stages, stage{kind: "stamp", run: func(int) { g.queue.Stamp(g.buffer(g.buffers.Results) + 8) }})
	return g.err
}

func (g *gpu) opAt(i int) op.Op {
	if i < len(g.program.Ops) {
		return g.program.Ops[i]
	}
	return nil
}

func unsupported(o op.Op) error {
	return fmt.Errorf("the CUDA back end has no kernel for %T at step %d of this model", o, o.Writes().ID)
}

func (g *gpu) add(kind any, sampled bool, run func(rows int)) {
	g.stages = append(g.stages, stage{kind, sampled, g.inTail, run})
}

func (g *gpu) embed(o op.Embed) {
	embed := cuda.Embed{
		Out: g.value(o.Out), Table: g.matrix(o.Table), LastTokens: g.buffer(g.buffers.LastTokens), Width: int32(o.Out.Width),
		First: int32(o.First), Tokens: int32(o.Table.Rows),
	}
	opens := o.Out.ID == 0
	if opens {
		embed.Began = g.buffer(g.buffers.Results)
	}
	table := g.weightsOf(o.Table)[0]
	g.add(o.Table, false, func(rows int) {
		if embed.Rows = g.frame.rowsAt; table.Format.RowMajor() {
			g.queue.Embed(rows, embed)
		} else {
			g.queue.Lookup(rows, embed, table)
		}
		if opens {
			g.angles(rows)
		}
	})
}

func (g *gpu) angles(rows int) {
	for rope, at := range g.buffers.RoPE {
		g.queue.Angles(rows, cuda.Angles{
			Out: g.buffer(at.Angles), InvFreq: g.buffer(at.InvFreq), Rows: g.frame.rowsAt,
			Half: int32(len(rope.InvFreq)), Scale: rope.Scale,
		})
	}
}

func (g *gpu) normOf(n op.Norm) cuda.Norm { return cuda.Norm{Scale: g.vector(n.Scale), Eps: n.Eps} }

func (g *gpu) norm(o op.RMSNorm, in op.Value) {
	norm := cuda.RMSNorm{
		Out: g.value(o.Out), In: g.value(in), Norm: g.normOf(o.Norm), Width: in.Width,
	}
	g.add("norm", o.Out.Sampled, func(rows int) {
		if norm.Gather = 0; in != o.In && !g.frame.dropsRows {
			norm.Gather = g.frame.gatherAt
		}
		g.queue.RMSNorm(rows, norm)
	})
}

func (g *gpu) attend(o op.Attend) {
	place := g.plan.PlaceLayer(g.program, o)
	cache := cuda.Cache{
		Pages: g.pool + cuda.Ptr(place.Offset), Stride: place.Stride, Tables: g.buffer(g.buffers.Tables[place.Table]),
		TableLen: g.buffers.TableLen, KVHeads: o.KVHeads, HeadDim: o.HeadDim, DType: g.plan.CacheDType,
	}
	rope := cuda.RoPE{QKV: g.value(o.QKV), Angles: g.buffer(g.buffers.RoPE[o.RoPE].Angles), Heads: o.Heads, NormValues: o.NormValues, QueriesOnly: o.Borrows}
	if o.QNorm != nil {
		rope.QNorm, rope.Eps = g.vector(o.QNorm.Scale), o.QNorm.Eps
	}
	if o.KNorm != nil {
		rope.KNorm = g.vector(o.KNorm.Scale)
	}
	if o.KeyScales != nil && cache.DType == quant.E4M3 {
		rope.Scales = g.buffer(g.buffers.CacheScales[o.Out])
		g.err = cmp.Or(g.err, g.device.Upload(rope.Scales, cuda.Bytes(slices.Concat(o.KeyScales, o.ValueScales))))
	}
	attention := cuda.Attention{
		Heads: choose.Heads{Query: o.Heads, KV: o.KVHeads, Dim: o.HeadDim, Window: o.Window}, Scale: o.Scale, QueriesOnly: o.Borrows,
		Out: g.value(o.Out), QKV: rope.QKV, Shares: g.buffer(g.buffers.Shares), Arrivals: g.buffer(g.buffers.Arrivals), Sinks: g.vector(o.Sinks),
	}
	work := &g.frame.attention[o.Group]
	g.add(attention.Heads, false, func(rows int) {
		rope.Rows, rope.Cache = g.frame.rowsAt, cache
		if g.exact {
			rope.Cache.Pages, rope.Cache.Stride, rope.Cache.DType = g.pool, g.plan.ExactStride(g.program), g.plan.DType
		}
		attention.Cache = rope.Cache
		if work.prefill.Len == 0 {
			g.queue.RoPEAndDecode(rope, attention, work.decode)
			return
		}
		g.queue.RoPE(rows, rope)
		g.queue.Prefill(attention, work.prefill)
		g.queue.Decode(attention, work.decode)
	})
}

func (g *gpu) sample() {
	logits := g.program.Logits()
	g.sampler = cuda.Sample{
		Results: g.buffer(g.buffers.Results + plan.CUDATimesBytes), Logits: g.value(logits), LastTokens: g.buffer(g.buffers.LastTokens),
		Counts: g.buffer(g.buffers.Counts), Biases: g.buffer(g.buffers.Biases),
		Vocab: int32(logits.Width), Stride: int32(plan.CUDAStride(logits)),
	}
	g.add("sample", true, func(queries int) {
		g.sampler.Queries = g.frame.queriesAt
		g.queue.Sample(queries, g.sampler, g.buffer(g.buffers.Surveys))
	})
}
