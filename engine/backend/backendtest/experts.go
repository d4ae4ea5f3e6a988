package backendtest

import (
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// In a stack of experts no rounding can change the routing: a token takes all but the
// second, at weights of its own. The families' fixtures test the choice itself.
const expertStackConfig = `{"model_type":"gpt_oss","vocab_size":%d,"hidden_size":128,"intermediate_size":%d,"num_hidden_layers":%d,
	"num_attention_heads":%d,"num_key_value_heads":%d,"head_dim":32,"sliding_window":37,"max_window_layers":%d,
	"num_local_experts":4,"num_experts_per_tok":3,"swiglu_limit":2}`

// fillMixture stores gate and up in the layer's first layout, and down in its last.
func (l layer) fillMixture(m op.Mixture) {
	m.Router.Parts[0] = uniform(m.Router.Name, m.Count, m.Router.Cols, 0, 0.15)
	m.Router.Bias.Parts[0] = computed(1, m.Count, func(_, e int) float32 { return []float32{0.5, -100, 0, -0.5}[e] })
	for bank, layout := range map[*op.Matrix]quant.Layout{m.GateUp: l.layouts[0], m.Down: l.layouts[len(l.layouts)-1]} {
		layout.Inputs = quant.Inputs{}
		own := layer{name: l.name + bank.Name, layouts: []quant.Layout{layout}}
		if bank == m.GateUp {
			own.orders = min(l.orders, 1) * m.Count
		}
		for i, part := range bank.Parts {
			rows, cols := part.Shape()
			// An expert's gate and up are Count apart, and so have one order.
			bank.Parts[i] = own.matrix(i/2+i%2*m.Count, rows, cols)
			bank.Bias.Parts[i] = quant.Cut(uniform(bank.Bias.Name, 1, bank.Bias.Len, 0, 0.7), quant.Slice{Rows: 1, Col: i * rows, Cols: rows})
		}
	}
}

// expertStacks leaves out the layers that differ from others only in their inputs, which experts leave alone.
func (c Config) expertStacks() (stacks []stack) {
	if c.Quick || c.Reference {
		return []stack{stackOf("one-order", "mixed-with-dense")}
	}
	for _, s := range c.stacks() {
		if s[0].layouts[0].Inputs.Round == "" {
			stacks = append(stacks, s)
		}
	}
	return stacks
}

// expertsCombine takes experts in every layout, with sinks, through the cells of
// [Config.everythingCombines], and a real routing through the losses that a load may add.
func (c Config) expertsCombine(t *testing.T) {
	alone := schedule{"alone", promptThenDecoded.run} // a single row is not sorted
	for i, s := range c.expertStacks() {
		cache := cacheKinds[i%len(cacheKinds)]
		a := arithmetic{[]quant.DType{quant.BF16, quant.F16}[i%2], c.Options.Eager || i%3 == 2}
		t.Run(s.name()+"/"+cache.name+"/"+a.name(), func(t *testing.T) {
			c := c.withCache(cache.dtype)
			c.Options.DType, c.Options.Eager = string(a.dtype), a.eager
			l := c.prepareShaped(t, s, stackShape{inner: 96, heads: 4, kvHeads: 2, experts: true}, cellRoom, nil)
			if cache.scaled {
				withCacheScales(l.program)
			}
			r := c.start(t, l, nil)
			c.matchOn(r, r.judge(stackText("text", cellPrompt+cellDecoded)), append(c.cells(i+1), alone)...)
		})
	}
	for i, loss := range losses {
		if name := []string{"gpt-oss", "qwen3-moe", "mixtral"}[i%3]; loss.scheme != "" && (!c.SkipLong || loss.scheme == quant.SchemeW8A8) {
			t.Run(name+"/"+string(loss.scheme), func(t *testing.T) { c.withLoss(t, builtIn(t, name), loss.scheme, "") })
		}
	}
}

// expertsSplit cuts three groups of 128 in every expert.
func (c Config) expertsSplit(t *testing.T) {
	for i, s := range c.expertStacks() {
		by := []split{{2, 2}, {3, 1}, {2, 1}}[i%3]
		if slices.ContainsFunc(s, func(l layer) bool { return l.layouts[len(l.layouts)-1].Group > 128 }) {
			by = split{2, 1} // a third rank would have no group, which the plan refuses
		}
		t.Run(s.name()+"/"+by.name(), func(t *testing.T) {
			c, shape := c.splitBy(by), splitStack
			shape.experts = true
			r := c.start(t, c.prepareShaped(t, s, shape, splitRoom, nil), nil)
			c.matchOn(r, r.judge(stackText("text", splitText)), promptThenDecoded)
		})
	}
	if !c.SkipLong {
		t.Run("AtLoad/tp3-pp1", func(t *testing.T) { c.splitBy(split{3, 1}).withLoss(t, builtIn(t, "gpt-oss"), quant.SchemeInt8, "") })
	}
}
