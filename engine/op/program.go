package op

import "slices"

// Value names an activation: a matrix with a row for each token of the step,
// or for each sampled row.
type Value struct {
	// ID is the index of the op that writes it.
	ID    int
	Width int
	// Sampled is true from SampledRows on.
	Sampled bool
}

// State is what a layer remembers of each token. Layers with equal state share
// a page table.
type State struct {
	KVHeads, HeadDim int
	// Window is the number of positions that must be kept; zero keeps them all.
	Window int
}

// Group is the layers that have one kind of state. All ranks number their groups
// alike, so a stage may have no layer in one.
type Group struct {
	State
	// Layers leaves out those that borrow.
	Layers int
}

// place returns a layer's place in the group's cache.
func (g *Group) place(a Attention) int {
	if !a.Borrows {
		g.Layers++
	}
	return g.Layers - 1
}

// Program is a recorded forward pass. Its last op writes the logits, or is a [Send].
type Program struct {
	Ops    []Op
	Groups []Group
	// Recurrent has no layers in a model of attention alone.
	Recurrent Recurrent
}

// Logits returns the program's result, whose width is the vocabulary, or 0 after a [Send].
func (p *Program) Logits() Value { return p.Ops[len(p.Ops)-1].Writes() }

// Reader returns the first op that reads a value, or nil.
func (p *Program) Reader(v Value) Op {
	for _, o := range p.Ops[v.ID+1:] {
		if slices.Contains(o.Reads(), v) {
			return o
		}
	}
	return nil
}

// Embed records an [Embed].
func (p *Program) Embed(table *Matrix) Value {
	return p.record(Embed{Out: p.next(table.Cols, false), Table: table})
}

// RMSNorm records an [RMSNorm].
func (p *Program) RMSNorm(x Value, norm Norm) Value {
	return p.record(RMSNorm{Out: p.next(x.Width, x.Sampled), In: x, Norm: norm})
}

// Linear records a [Linear].
func (p *Program) Linear(x Value, weight *Matrix) Value {
	return p.record(Linear{Out: p.next(weight.Rows, x.Sampled), In: x, Weight: weight})
}

// Attend records an [Attend], and gives the layer a place in the cache.
func (p *Program) Attend(qkv Value, a Attention) Value {
	state := State{KVHeads: a.KVHeads, HeadDim: a.HeadDim, Window: a.Window}
	group := slices.IndexFunc(p.Groups, func(g Group) bool { return g.State == state })
	if group < 0 {
		group = len(p.Groups)
		p.Groups = append(p.Groups, Group{State: state})
	}
	layer := p.Groups[group].place(a)
	return p.record(Attend{Out: p.next(a.Heads*a.HeadDim, false), QKV: qkv, Attention: a, Group: group, Layer: layer})
}

// SwiGLU records a [SwiGLU] with the usual gate.
func (p *Program) SwiGLU(gateUp Value) Value { return p.Gated(gateUp, SiLU) }

// Gated records a [SwiGLU].
func (p *Program) Gated(gateUp Value, gate Gate) Value {
	return p.record(SwiGLU{Out: p.next(gateUp.Width/2, gateUp.Sampled), In: gateUp, Gate: gate})
}

// Add records an [Add].
func (p *Program) Add(residual, delta Value) Value {
	return p.record(Add{Out: p.next(residual.Width, residual.Sampled), Residual: residual, Delta: delta})
}

// SampledRows records a [SampledRows].
func (p *Program) SampledRows(x Value) Value {
	return p.record(SampledRows{Out: p.next(x.Width, true), In: x})
}

func (p *Program) next(width int, sampled bool) Value {
	return Value{ID: len(p.Ops), Width: width, Sampled: sampled}
}

func (p *Program) record(o Op) Value {
	p.Ops = append(p.Ops, o)
	return o.Writes()
}
