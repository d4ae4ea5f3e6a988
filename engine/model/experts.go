package model

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// expertKeys describe mixtures of experts.
type expertKeys struct {
	// transformers takes either name for the number of experts. A family's default is in Experts.
	Experts      count  `json:"num_experts"`
	LocalExperts *count `json:"num_local_experts"`
	Top          count  `json:"num_experts_per_tok"`
	ExpertInner  count  `json:"moe_intermediate_size"`
	NormaliseTop bool   `json:"norm_topk_prob"`
	// Every SparseStep-th layer has experts, unless it is in DenseLayers.
	SparseStep  count   `json:"decoder_sparse_step"`
	DenseLayers []count `json:"mlp_only_layers"`
	GateSlope   float32 `json:"swiglu_alpha"`
	GateLimit   float32 `json:"swiglu_limit"`
}

var expertCountKeys = []string{"num_experts", "num_local_experts"}

// neutralAmongExperts adds to [neutral] in the families that have experts.
var neutralAmongExperts = map[string][]any{
	"n_routed_experts":                {0.0},
	"n_shared_experts":                {0.0},
	"num_shared_experts":              {0.0},
	"shared_expert_intermediate_size": {0.0},
	"norm_topk_prob":                  {true},
	"scoring_func":                    {"softmax"},
	"topk_method":                     {"greedy"},
	"n_group":                         {1.0},
	"routed_scaling_factor":           {1.0},
	"decoder_sparse_step":             {1.0},
	"first_k_dense_replace":           {0.0},
	"swiglu_limit":                    nil,
	"swiglu_alpha":                    nil,
}

func (f family) hasExperts() bool { return slices.Contains(f.implements, expertCountKeys[0]) }

func (c *config) experts() count { return *cmp.Or(c.LocalExperts, &c.Experts) }

// expertLayer says how a family names, stores and computes a layer's experts.
type expertLayer struct {
	// router is a module, and experts the prefix of the experts' own.
	router, experts string
	inner           count
	normalise       bool
	gate            op.Gate
	// names replaces gate_proj, up_proj and down_proj, for experts that have a module each.
	names  []string
	biases bool
	// alternate is gpt-oss's storage: rows of gate and up take turns, and dense matrices are transposed.
	alternate bool
}

// projection is one matrix of one expert, and its bias or nil.
type projection struct{ weight, bias quant.Matrix }

// expert holds gate, up and down.
type expert [3]projection

const (
	mostExperts     = 1 << 10
	plainInputsNote = "The experts' activations are not quantised: they stay in the model's type, which loses less."
)

// mixture binds a layer's router and experts.
func (b *binder) mixture(l expertLayer) (*op.Mixture, error) {
	c := b.config
	switch {
	case c.experts() < 1 || c.experts() > mostExperts:
		return nil, c.invalid("the number of experts is %d, and must be from 1 to %d", c.experts(), mostExperts)
	case c.Top < 1 || c.Top > c.experts():
		return nil, c.invalid("num_experts_per_tok is %d, and must be from 1 to %d", c.Top, c.experts())
	case l.inner < 1 || l.inner > 1<<20:
		return nil, c.invalid("moe_intermediate_size is %d, and must be from 1 to %d", l.inner, 1<<20)
	}
	read, err := b.expertReader(l)
	if err != nil {
		return nil, err
	}
	return b.mix(l, int(c.experts()), int(c.Top), read)
}

// withShared adds an expert that every token takes, whose score comes from the module router. It joins
// m where it is stored as m's experts are, and else is a mixture of its own. Their results add up.
func (b *binder) withShared(m *op.Mixture, module, router string, inner count) ([]op.Mixture, error) {
	if inner < 1 || inner > 1<<20 {
		return nil, b.config.invalid("shared_expert_intermediate_size is %d, and must be from 1 to %d", inner, 1<<20)
	}
	l := expertLayer{router: router, experts: module, inner: inner, gate: m.Gate}
	shared, err := b.mix(l, 1, 0, func(int) (expert, error) {
		return b.separate(l, func(name string) string { return module + "." + name })
	})
	if err != nil {
		return nil, err
	}
	shared.Shared = true
	if shared.Inner() != m.Inner() || !storedAlike(m.GateUp.Parts[0], shared.GateUp.Parts[0]) || !storedAlike(m.Down.Parts[0], shared.Down.Parts[0]) {
		return []op.Mixture{*m, *shared}, nil
	}
	for to, from := range map[*op.Matrix]*op.Matrix{m.Router: shared.Router, m.GateUp: shared.GateUp, m.Down: shared.Down} {
		to.Rows, to.Parts = to.Rows+from.Rows, append(to.Parts, from.Parts...)
	}
	m.Count, m.Shared = m.Count+1, true
	return []op.Mixture{*m}, nil
}

func (b *binder) mix(l expertLayer, count, top int, read func(i int) (expert, error)) (*op.Mixture, error) {
	hidden, inner := int(b.config.Hidden), int(l.inner)
	m := &op.Mixture{
		Count: count, Top: top, Normalise: l.normalise, Gate: l.gate, Router: &op.Matrix{Name: l.router, Cols: hidden},
		GateUp: &op.Matrix{Name: l.experts + ".gate_up_proj", Cols: hidden, Cut: op.CutRows},
		Down:   &op.Matrix{Name: l.experts + ".down_proj", Cols: inner, Cut: op.CutColumns},
	}
	router, err := b.projection(l, l.router, count, hidden, false)
	if err != nil {
		return nil, err
	}
	router.weight = quant.Decoded(router.weight)
	router.appendTo(m.Router)
	for i := range count {
		e, err := read(i)
		if err != nil {
			return nil, err
		}
		if !slices.Equal(quant.Order(e[0].weight), quant.Order(e[1].weight)) {
			return nil, quant.Errorf(quant.ErrUnsupported, "llmd cannot load %s: expert %d orders the inputs of gate and up differently; use another quantisation of the model", l.experts, i)
		}
		for j, p := range e.plain(b) {
			bank := []*op.Matrix{m.GateUp, m.GateUp, m.Down}[j]
			if p.appendTo(bank); !storedAlike(bank.Parts[0], p.weight) {
				return nil, quant.Errorf(quant.ErrUnsupported, "llmd cannot load %s: expert %d is not quantised as the rest of it is; use another quantisation of the model", bank.Name, i)
			}
		}
	}
	return m, nil
}

func storedAlike(a, b quant.Matrix) bool {
	x, y := a.Layout(), b.Layout()
	return (x == y || x.Code.Dense() && y.Code.Dense()) && (quant.Order(a) == nil) == (quant.Order(b) == nil)
}

// plain leaves nothing to do between an expert's products: gate and up give their outputs in the order that down wants.
func (e expert) plain(b *binder) expert {
	if order := quant.Order(e[2].weight); order != nil {
		stored := func(row int) int { return int(order[row]) }
		e[0], e[1], e[2].weight = e[0].pick(len(order), stored), e[1].pick(len(order), stored), quant.AsStored(e[2].weight)
	}
	for i, p := range e {
		if p.weight.Layout().Inputs.Round != "" {
			e[i].weight, b.notes[plainInputsNote] = quant.WithPlainInputs(p.weight), true
		}
	}
	return e
}

// expertReader finds out how the experts are stored: gate and up in one stack, each in its own, or in a module for each expert.
func (b *binder) expertReader(l expertLayer) (func(i int) (expert, error), error) {
	stacked := map[string]bool{}
	for _, name := range []string{"gate_up_proj", "gate_proj", "up_proj", "down_proj"} {
		var err error
		if stacked[name], err = b.source.Unstack(l.experts+"."+name, int(b.config.experts())); err != nil {
			return nil, err
		}
	}
	return func(i int) (expert, error) {
		inStack := func(name string) string { return fmt.Sprint(l.experts, ".", name, ".", i) }
		switch {
		case stacked["gate_proj"]:
			l.names = nil
			return b.separate(l, inStack)
		case stacked["gate_up_proj"] || l.alternate:
			return b.joined(l, inStack, l.alternate && stacked["gate_up_proj"] && b.config.format.Method == "")
		}
		return b.separate(l, func(name string) string { return fmt.Sprint(l.experts, ".", i, ".", name) })
	}, nil
}

func (b *binder) separate(l expertLayer, module func(name string) string) (e expert, err error) {
	hidden, inner := int(b.config.Hidden), int(l.inner)
	if l.names == nil {
		l.names = []string{"gate_proj", "up_proj", "down_proj"}
	}
	for i, shape := range [][2]int{{inner, hidden}, {inner, hidden}, {hidden, inner}} {
		if e[i], err = b.projection(l, module(l.names[i]), shape[0], shape[1], false); err != nil {
			break
		}
	}
	return e, err
}

func (b *binder) joined(l expertLayer, module func(name string) string, transposed bool) (e expert, err error) {
	hidden, inner := int(b.config.Hidden), int(l.inner)
	gateUp, err := b.projection(l, module("gate_up_proj"), 2*inner, hidden, transposed)
	if err != nil {
		return e, err
	}
	for half := range 2 {
		if l.alternate {
			e[half] = gateUp.pick(inner, func(row int) int { return 2*row + half })
		} else {
			e[half].weight = quant.Cut(gateUp.weight, quant.Slice{Row: half * inner, Rows: inner, Cols: hidden})
		}
	}
	e[2], err = b.projection(l, module("down_proj"), hidden, inner, transposed)
	return e, err
}

func (b *binder) projection(l expertLayer, module string, rows, cols int, transposed bool) (p projection, err error) {
	if transposed {
		p.weight, err = b.source.Matrix(module, cols, rows)
		p.weight = quant.Transpose(p.weight)
	} else {
		p.weight, err = b.source.Matrix(module, rows, cols)
	}
	if err != nil {
		return p, err
	}
	b.values[p.weight.Layout().Code] += int64(rows * cols)
	if b.parameters += int64(rows * cols); l.biases {
		p.bias, err = b.source.Vector(module+".bias", rows)
		b.parameters += int64(rows)
	}
	return p, err
}

func (p projection) pick(rows int, stored func(row int) int) projection {
	if p.weight = quant.Pick(p.weight, rows, stored); p.bias != nil {
		p.bias = derived{&op.Vector{Len: rows, Parts: []quant.Matrix{p.bias}}, func(values []float32, i int) float32 { return values[stored(i)] }}
	}
	return p
}

func (p projection) appendTo(m *op.Matrix) {
	rows, _ := p.weight.Shape()
	if m.Rows, m.Parts = m.Rows+rows, append(m.Parts, p.weight); p.bias != nil {
		m.Bias = cmp.Or(m.Bias, &op.Vector{Name: m.Name + ".bias"})
		m.Bias.Len, m.Bias.Parts = m.Rows, append(m.Bias.Parts, p.bias)
	}
}

// loudTokens makes random embeddings outweigh the layers. Random attention only averages, so
// tokens would otherwise grow alike, and a benchmark would send them all to the same few experts.
type loudTokens struct{ quant.Source }

func (s loudTokens) Table(module string, rows, cols int) (quant.Matrix, error) {
	table, err := s.Source.Table(module, rows, cols)
	return quant.Scaled(table, 200), err
}

// expertInner returns the width of a GGUF file's experts, or [required].
func (k *ggufKeys) expertInner() count {
	if width, ok := k.unread.Int(k.prefix + "expert_feed_forward_length"); ok {
		return count(width)
	}
	return required
}

// readExperts reads what a GGUF file says of experts, and returns the family that its architecture then means.
func (k *ggufKeys) readExperts(f family) family {
	c := k.config
	if experts, _ := k.unread.Int(k.prefix + "expert_count"); experts > 0 && k.prefix == "llama." {
		f = mixtralFamily
	}
	if !f.hasExperts() {
		return f
	}
	c.expertKeys = f.defaults().expertKeys
	c.Experts, c.Top, c.ExpertInner = k.count("expert_count", required), k.count("expert_used_count", required), k.count("expert_feed_forward_length", c.Inner)
	c.NormaliseTop = true // the file cannot say, and every published model does
	if f.name == gptOSSFamily.name {
		c.Inner, c.Window = c.ExpertInner, new(k.count("attention.sliding_window", required))
		if c.Scaling["rope_type"] == "yarn" && c.Scaling["truncate"] == nil {
			c.Scaling["truncate"] = false // which older files do not say either
		}
	}
	return f
}
