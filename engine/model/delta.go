package model

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// deltaKeys describe layers of the gated delta rule.
type deltaKeys struct {
	// FullEvery is the distance between attention layers, where layer_types is absent.
	FullEvery   count `json:"full_attention_interval"`
	KeyHeads    count `json:"linear_num_key_heads"`
	ValueHeads  count `json:"linear_num_value_heads"`
	KeyDim      count `json:"linear_key_head_dim"`
	ValueDim    count `json:"linear_value_head_dim"`
	SharedInner count `json:"shared_expert_intermediate_size"`
	// drafting counts the blocks after a GGUF file's layers, which only propose tokens.
	drafting count
}

// deltaWeights is a layer of the gated delta rule. The tags are explained at [binder].
type deltaWeights struct {
	// Merged is In as newer GGUF files have it.
	Merged   *op.Matrix `weight:"in_proj_{qkvz,ba}" shape:"{qkvz,ba} hidden" cut:"heads" if:"merged"`
	In       *op.Matrix `weight:"in_proj_{qkv,z,b,a}" shape:"{channels,values,valueHeads,valueHeads} hidden" cut:"heads" unless:"Merged"`
	Conv     *op.Vector `weight:"conv1d.weight" shape:"channels one taps"`
	Decay    *op.Vector `weight:"A_log" shape:"valueHeads"`
	StepBias *op.Vector `weight:"dt_bias" shape:"valueHeads"`
	Norm     op.Norm    `weight:"norm" shape:"valueHead" plain:"true"`
	Out      *op.Matrix `weight:"out_proj" shape:"hidden values" cut:"columns"`
	heads    op.DeltaHeads
}

func (w *deltaWeights) forward(p *op.Program, x op.Value) op.Value {
	rule := op.Delta{DeltaHeads: w.heads, Conv: w.Conv, Decay: w.Decay, StepBias: w.StepBias, Norm: w.Norm}
	return p.Linear(p.DeltaRule(p.Linear(x, w.In), rule), w.Out)
}

func (b *binder) delta(prefix string) (*deltaWeights, error) {
	c := b.config
	h := op.DeltaHeads{KeyHeads: int(c.KeyHeads), ValueHeads: int(c.ValueHeads), KeyDim: int(c.KeyDim), ValueDim: int(c.ValueDim), Share: 1}
	b.sizes["channels"], b.sizes["one"], b.sizes["taps"] = count(h.Channels()), 1, op.ConvTaps
	b.sizes["values"], b.sizes["valueHeads"], b.sizes["valueHead"] = c.ValueHeads*c.ValueDim, c.ValueHeads, c.ValueDim
	b.sizes["qkvz"], b.sizes["ba"] = b.sizes["channels"]+b.sizes["values"], 2*c.ValueHeads
	b.on["merged"] = c.format.Method == quant.MethodGGUF && b.source.Has(prefix+"in_proj_qkvz")
	w := &deltaWeights{heads: h}
	if err := b.bindAt(w, prefix); err != nil {
		return nil, err
	}
	// A GGUF file's value heads take the key heads in turn, and it holds the decay itself.
	if c.format.Method != quant.MethodGGUF {
		w.heads.Share = h.ValueHeads / h.KeyHeads
		w.Decay = derive(w.Decay, func(logs []float32, i int) float32 { return -float32(math.Exp(float64(logs[i]))) })
	}
	keys, values := h.KeyHeads*h.KeyDim, h.ValueHeads*h.ValueDim
	if w.Merged == nil {
		w.In.Parts = slices.Concat(cutRows(w.In.Parts[0], keys, keys, values), w.In.Parts[1:])
	} else {
		w.In = w.Merged
		w.In.Parts = slices.Concat(cutRows(w.In.Parts[0], keys, keys, values, values), cutRows(w.In.Parts[1], h.ValueHeads, h.ValueHeads))
	}
	w.In.Delicate = 2 // b and a, whose errors compound from token to token
	return w, nil
}

func cutRows(m quant.Matrix, counts ...int) (parts []quant.Matrix) {
	var next quant.Slice
	_, next.Cols = m.Shape()
	for _, next.Rows = range counts {
		parts = append(parts, quant.Cut(m, next))
		next.Row += next.Rows
	}
	return parts
}

// recurrentLayers checks the keys, and says which layers have the delta rule in place of attention.
func (c *config) recurrentLayers() ([]bool, error) {
	const mostHeads, widestHead = 1 << 10, 1 << 9
	if err := cmp.Or(
		c.checkSize("linear_num_value_heads", c.ValueHeads, mostHeads), c.checkSize("linear_num_key_heads", c.KeyHeads, c.ValueHeads),
		c.checkSize("linear_key_head_dim", c.KeyDim, widestHead), c.checkSize("linear_value_head_dim", c.ValueDim, widestHead),
		c.checkSize("full_attention_interval", c.FullEvery, 1<<10),
	); err != nil {
		return nil, err
	}
	if c.ValueHeads%c.KeyHeads != 0 {
		return nil, c.invalid("linear_num_value_heads (%d) is not a multiple of linear_num_key_heads (%d)", c.ValueHeads, c.KeyHeads)
	} else if c.LayerTypes != nil && len(c.LayerTypes) != int(c.Layers) {
		return nil, c.invalid("layer_types has %d entries for %d layers", len(c.LayerTypes), c.Layers)
	}
	recurrent, attends := make([]bool, c.Layers), false
	for i := range recurrent {
		if recurrent[i] = (i+1)%int(c.FullEvery) != 0; c.LayerTypes != nil {
			if recurrent[i] = c.LayerTypes[i] == "linear_attention"; !recurrent[i] && c.LayerTypes[i] != fullLayer {
				return nil, c.unsupported("has a layer of type %.50q; llmd runs full_attention and linear_attention in this family", c.LayerTypes[i])
			}
		}
		attends = attends || !recurrent[i]
	}
	if !attends {
		return nil, c.unsupported("has no layer of type full_attention, and llmd needs one; use another model")
	}
	return recurrent, nil
}

// readDelta reads what a GGUF file says of a hybrid model.
func (k *ggufKeys) readDelta() {
	c := k.config
	if c.family.defaults().FullEvery == 0 {
		return
	}
	c.FullEvery, c.KeyHeads, c.KeyDim = k.count("full_attention_interval", 4), k.count("ssm.group_count", required), k.count("ssm.state_size", required)
	c.ValueHeads = k.count("ssm.time_step_rank", required)
	c.ValueDim = k.count("ssm.inner_size", required) / max(c.ValueHeads, 1)
	delete(k.unread, k.prefix+"rope.dimension_sections") // see mropeKey
	if c.family.hasExperts() {
		c.SharedInner = k.count("expert_shared_feed_forward_length", required)
	}
	c.drafting = k.count("nextn_predict_layers", 0)
	c.Layers -= c.drafting
	const layersKey = "attention.recurrent_layers"
	if listed := k.unread.Numbers(k.prefix + layersKey); listed != nil {
		delete(k.unread, k.prefix+layersKey)
		for _, recurrent := range listed[:max(0, min(len(listed), int(c.Layers)))] {
			kind := fullLayer
			if recurrent != 0 {
				kind = "linear_attention"
			}
			c.LayerTypes = append(c.LayerTypes, kind)
		}
	}
}

// drafts reports whether a GGUF file's tensor is in one of those blocks.
func (c *config) drafts(tensor string) bool {
	var block count
	_, err := fmt.Sscanf(tensor, "blk.%d.", &block)
	return err == nil && block >= c.Layers && block < c.Layers+c.drafting
}
