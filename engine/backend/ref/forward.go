package ref

import (
	"fmt"
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/quant"
)

// forward runs the program, and returns a row of logits for each query.
func (d *device) forward(rows []token, queries []step.Query) ([]float32, error) {
	values := make([][]float32, len(d.program.Ops))
	for i, o := range d.program.Ops {
		y, err := d.run(o, values, rows, queries)
		if err != nil {
			return nil, err
		}
		values[i] = d.hold(y)
	}
	return values[len(values)-1], d.mesh.Err()
}

// run returns the result of one op, given those of the ops before it.
func (d *device) run(o op.Op, values [][]float32, rows []token, queries []step.Query) (y []float32, err error) {
	switch o := o.(type) {
	case op.Embed:
		y = d.embed(o, rows)
	case op.RMSNorm:
		y = RMSNorm(values[o.In.ID], d.vectors[o.Norm.Scale], o.Norm.Eps)
	case op.Linear:
		y, err = d.linear(o.Weight, values[o.In.ID])
	case op.Attend:
		y, err = d.attend(o, values[o.QKV.ID], rows)
	case op.SwiGLU:
		y = Gated(values[o.In.ID], o.Out.Width, o.Gate)
	case op.DeltaRule:
		y, err = d.deltaRule(o, values[o.In.ID], rows)
	case op.SigmoidGate:
		y = SigmoidGate(values[o.In.ID], values[o.By.ID])
	case op.Experts:
		y, err = d.experts(o, values[o.In.ID], values[o.RouterIn.ID])
	case op.Add:
		y = Add(values[o.Residual.ID], values[o.Delta.ID])
	case op.AddNormed:
		y = AddNormed(values[o.Residual.ID], values[o.Delta.ID], d.vectors[o.Norm.Scale], d.vectors[o.Gain], o.Norm.Eps)
	case op.Scale:
		y = Scale(values[o.In.ID], o.By, o.Cap)
	case op.GateColumns:
		y = Gated(Beside(values[o.Gates.ID], values[o.Ups.ID], o.Out.Width, o.First), o.Out.Width, o.Gate)
	case op.SampledRows:
		for _, q := range queries {
			y = append(y, row(values[o.In.ID], q.Row, o.In.Width)...)
		}
	case op.AllReduce:
		y = d.allReduce(values[o.In.ID])
	case op.AllGather:
		y = d.allGather(o, values[o.In.ID])
	case op.Send:
		d.mesh.Send(o.To, values[o.In.ID])
	case op.Receive:
		y = make([]float32, len(rows)*o.Out.Width)
		d.mesh.Receive(o.From, y)
	default:
		err = fmt.Errorf("the reference back end has no %T", o)
	}
	return y, err
}

func (d *device) linear(m *op.Matrix, x []float32) (y []float32, err error) {
	parts := d.matrices[m]
	if d.exact && m.Exact != nil {
		if parts, err = ReadParts(m.Exact, d.plan.DType); err != nil {
			return nil, err
		}
	}
	return Product(x, parts, d.vectors[m.Bias], m.Cols, d.rounds), nil
}

// attend caches every row's key and value, and then lets each row attend.
func (d *device) attend(o op.Attend, qkv []float32, rows []token) ([]float32, error) {
	qWidth, kvWidth := o.Out.Width, o.KVHeads*o.HeadDim
	cache := d.plan.CacheDType
	if d.exact {
		cache = d.plan.DType
	}
	for i := 0; i < len(rows) && !o.Borrows; i++ {
		t := rows[i]
		at, err := d.locate(o, t.slot, t.pos)
		if err != nil {
			return nil, err
		}
		kv := row(qkv, i, o.QKV.Width)[qWidth:]
		key, value := d.rotate(kv[:kvWidth], o.KNorm, t.pos, o.RoPE), kv[kvWidth:]
		if o.NormValues {
			value = RMSNorm(value, slices.Repeat([]float32{1}, o.HeadDim), o.KNorm.Eps)
		}
		d.cache[at] = cached{Cached(key, cache, o.HeadDim, o.KeyScales), Cached(value, cache, o.HeadDim, o.ValueScales)}
	}

	var y, keys, values []float32
	next := 0 // keys and values hold the slot's positions up to next
	for i, t := range rows {
		if i == 0 || t.slot != rows[i-1].slot {
			keys, values, next = nil, nil, 0
			if o.Window > 0 {
				next = max(0, t.pos+1-o.Window)
			}
		}
		for ; next <= t.pos; next++ {
			at, err := d.locate(o, t.slot, next)
			if err != nil {
				return nil, err
			}
			kv, written := d.cache[at]
			if !written {
				return nil, fmt.Errorf("position %d was never written to page %d", next, at.page)
			}
			keys, values = append(keys, kv.key...), append(values, kv.value...)
		}
		q := d.rotate(row(qkv, i, o.QKV.Width)[:qWidth], o.QNorm, t.pos, o.RoPE)
		y = append(y, AttentionWithSinks(q, keys, values, d.vectors[o.Sinks], o.Attention)...)
	}
	return y, nil
}

func (d *device) locate(o op.Attend, s *slot, pos int) (cacheKey, error) {
	table, nth := d.plan.Tables.Place(o)
	page, mapped := s.tables[table][pos/step.PageSize]
	if !mapped || page < 0 || int(page) >= d.plan.Pages {
		return cacheKey{}, fmt.Errorf("position %d has no page in table %d", pos, table)
	}
	return cacheKey{nth, int(page), pos % step.PageSize}, nil
}

func (d *device) rotate(heads []float32, norm *op.Norm, pos int, rope *op.RoPE) []float32 {
	if norm != nil {
		heads = RMSNorm(heads, d.vectors[norm.Scale], norm.Eps)
	}
	return d.hold(RoPE(heads, pos, rope))
}

// hold rounds x in place.
func (d *device) hold(x []float32) []float32 {
	for i := 0; d.unit != 0 && i < len(x); i++ {
		if quant.BF16.Round(x[i]) != x[i] {
			x[i] = quant.BF16.Round(x[i]/d.unit) * d.unit
		}
	}
	return x
}
