package cpu

import (
	"fmt"
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/simd"
	"github.com/llmd/llmd/quant"
)

// The kernels are compiled for the scheduler's sizes.
var (
	_ [step.PageSize]struct{} = [simd.PageSize]struct{}{}
	_ [step.MaxTop]struct{}   = [simd.MaxTop]struct{}{}
)

// lowering records a model's ops as the device's program. Each barrier costs a
// small model about as much as an op's work, so a product absorbs the norm
// before it, and the SwiGLU or the residual sum after it.
type lowering struct {
	*device
	program *simd.Program
	// exact leaves out what llmd adds to the losses of the checkpoint, and runs ops as it goes.
	exact  bool
	angles map[*op.RoPE]simd.Rows
}

func (l *lowering) lower() error {
	l.angles = map[*op.RoPE]simd.Rows{}
	for i := 0; i < len(l.ops); i++ {
		switch o := l.ops[i].(type) {
		case op.Embed:
			table := l.weights.matrix(o.Table)
			if len(table) != 1 || !table[0].Layout.CanLookUp() || table[0].Order != nil {
				return fmt.Errorf("%s is quantised in a way that the CPU back end cannot look tokens up in", o.Table.Name)
			}
			l.program.Embed(l.rows(o.Out), table[0], o.First)
		case op.RMSNorm:
			if next, ok := l.soleReader(o.Out).(op.Linear); ok && !l.streams(next) {
				i = l.linear(next, &o)
			} else {
				l.program.RMSNorm(l.rows(o.Out), l.rows(o.In), l.weights.norm(&o.Norm))
			}
		case op.Linear:
			if !l.streams(o) {
				i = l.linear(o, nil)
			} else if err := l.exactLinear(o); err != nil {
				return err
			}
		case op.Experts:
			if err := l.experts(o); err != nil {
				return err
			}
		case op.Attend:
			l.attend(o)
		case op.DeltaRule:
			l.deltaRule(o)
		case op.SigmoidGate:
			l.program.SigmoidGate(l.rows(o.Out), l.rows(o.In), l.rows(o.By))
		case op.SwiGLU:
			l.program.Gate(l.rows(o.Out), l.rows(o.In), simd.Gate(o.Gate))
		case op.Add:
			l.program.Add(l.rows(o.Out), l.rows(o.Delta))
		case op.AddNormed:
			l.program.AddNormed(l.rows(o.Out), l.rows(o.Residual), l.rows(o.Delta), l.weights.norm(&o.Norm), l.weights.vector(o.Gain))
		case op.Scale:
			l.program.Scale(l.rows(o.Out), o.By, o.Cap)
		case op.GateColumns:
			l.program.GateColumns(l.rows(o.Out), l.rows(o.Gates), l.rows(o.Ups), o.First, simd.Gate(o.Gate))
		case op.SampledRows:
			l.program.Gather(l.rows(o.Out), l.rows(o.In))
		case op.AllReduce:
			l.allReduce(o)
		case op.AllGather:
			l.allGather(o)
		case op.Send:
			l.send(o)
		case op.Receive: // see device.receive
		default:
			return fmt.Errorf("the CPU back end has no kernel for %T", o)
		}
	}
	if l.samples() {
		l.logits = l.rows(l.ops[len(l.ops)-1].Writes())
		l.program.Sample(l.logits)
	}
	return nil
}

// soleReader returns the op after v's, if no other op reads v.
func (l *lowering) soleReader(v op.Value) op.Op {
	reads := func(o op.Op) bool { return slices.Contains(o.Reads(), v) }
	if later := l.ops[v.ID+1:]; len(later) > 0 && reads(later[0]) && !slices.ContainsFunc(later[1:], reads) {
		return later[0]
	}
	return nil
}

func (l *lowering) product(o op.Linear, weight []simd.Matrix) simd.Linear {
	return simd.Linear{
		Out: l.rows(o.Out), In: l.rows(o.In), Weight: weight, Bias: l.weights.vector(o.Weight.Bias),
		Prepared: region[byte](l.device, l.layout.Staging),
	}
}

// linear records a product and the norm before it, if any. It returns the index
// of the last op that it has dealt with.
func (l *lowering) linear(o op.Linear, norm *op.RMSNorm) int {
	fused := l.product(o, l.weights.matrix(o.Weight))
	last := o.Out
	switch next := l.soleReader(o.Out).(type) {
	case op.SwiGLU:
		fused.Gated, fused.Gate, last = l.rows(next.Out), simd.Gate(next.Gate), next.Out
	case op.Add:
		if next.Residual != o.Out && !l.overlap(next.Out, o.In) {
			fused.Out, fused.Accumulate, last = l.rows(next.Out), true, next.Out
		}
	}
	switch {
	case norm == nil:
	case l.overlap(norm.In, last):
		l.program.RMSNorm(fused.In, l.rows(norm.In), l.weights.norm(&norm.Norm))
	default:
		fused.Norm, fused.Unnormed = l.weights.norm(&norm.Norm), l.rows(norm.In)
	}
	l.program.Linear(fused)
	return last.ID
}

func (l *lowering) attend(o op.Attend) {
	if _, recorded := l.angles[o.RoPE]; !recorded && o.RoPE != nil {
		l.angles[o.RoPE] = simd.Rows{Data: region[float32](l.device, l.layout.Angles[o.RoPE]), Width: o.HeadDim}
		l.program.Angles(l.angles[o.RoPE], o.RoPE.InvFreq, o.RoPE.Scale)
	}
	l.program.Attend(simd.Attend{
		Out: l.rows(o.Out), QKV: l.rows(o.QKV),
		Heads: o.Heads, KVHeads: o.KVHeads, HeadDim: o.HeadDim, Scale: o.Scale, Window: o.Window,
		QNorm: l.weights.norm(o.QNorm), KNorm: l.weights.norm(o.KNorm), NormValues: o.NormValues, Borrows: o.Borrows,
		Angles: l.angles[o.RoPE], Sinks: l.weights.vector(o.Sinks),
		Cache: l.layerCache(o), Partials: region[float32](l.device, l.layout.Partials),
	})
}

// layerCache returns one layer's pages.
func (l *lowering) layerCache(o op.Attend) simd.Cache {
	place := l.plan.PlaceLayer(l.model, o)
	c := simd.Cache{
		Data: l.cache[place.Offset:], DType: l.plan.CacheDType, Pages: l.plan.Pages, Stride: place.Stride,
		Tables: l.tables(place.Table), TableLen: l.layout.TableLen,
	}
	if l.exact {
		c.Data, c.DType, c.Pages, c.Stride = l.cache, l.plan.DType, len(l.plan.Tables)*l.exactPages(), l.plan.ExactStride(l.model)
	}
	if c.DType == quant.E4M3 {
		c.KeyScales, c.ValueScales = o.KeyScales, o.ValueScales
	}
	return c
}

func (d *device) place(v op.Value) plan.Region {
	return plan.Region{Offset: d.layout.Values.Offsets[v.ID], Bytes: 4 * int64(d.plan.Rows(v)) * int64(v.Width)}
}

func (d *device) rows(v op.Value) simd.Rows {
	return simd.Rows{Data: region[float32](d, d.place(v)), Width: v.Width, Sampled: v.Sampled}
}

func (l *lowering) overlap(v, w op.Value) bool {
	a, b := l.place(v), l.place(w)
	return a.Offset < b.Offset+b.Bytes && b.Offset < a.Offset+a.Bytes
}
