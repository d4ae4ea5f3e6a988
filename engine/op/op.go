// Package op is the seam between models and back ends: a model records a flat
// list of coarse ops once, and each back end decides how to run them.
package op

// Op is one of this package's types that have these methods.
type Op interface {
	// Reads returns the op's inputs.
	Reads() []Value
	// Writes returns the op's one output.
	Writes() Value
}

// Embed looks up the row of Table for each token of the step.
type Embed struct {
	Out   Value
	Table *Matrix
	// First is the token of the table's first row. A rank may hold only some rows,
	// and gives zeros for the other tokens.
	First int
}

// RMSNorm divides each row by its root mean square, then scales each column.
type RMSNorm struct {
	Out, In Value
	Norm    Norm
}

// Linear is In times the transpose of Weight, plus its bias.
type Linear struct {
	Out, In Value
	Weight  *Matrix
}

// Attend takes rows of [queries | keys | values]. It normalises and rotates the
// queries and keys, appends the keys and values to the layer's cache, and
// returns causal attention over that cache. If it Borrows, it takes only queries.
type Attend struct {
	Out, QKV Value
	Attention
	// Group indexes Program.Groups, and Layer counts within that group.
	Group, Layer int
}

// SwiGLU takes rows of [gate | up] and returns their activation.
type SwiGLU struct {
	Out, In Value
	Gate    Gate
}

// Add adds Delta to the residual stream. No later op reads Residual, so Out
// shares its buffer.
type Add struct {
	Out, Residual, Delta Value
}

// SampledRows keeps the rows that want logits, in the order of the step's queries.
type SampledRows struct {
	Out, In Value
}

// Attention describes one attention layer.
type Attention struct {
	Heads, KVHeads, HeadDim int
	// Scale multiplies the scores before the softmax.
	Scale float32
	// Window lets position p see p-Window < j <= p. Zero means no window.
	Window int
	// QNorm and KNorm, where present, act on each head before RoPE.
	QNorm, KNorm *Norm
	// NormValues gives each head of values a norm with KNorm's epsilon and no scale.
	NormValues bool
	// Borrows marks a layer that has no keys or values. It reads those of the latest layer with the same [State].
	Borrows bool
	RoPE    *RoPE
	// Sinks, where present, holds a score for each query head that joins its softmax unscaled, and has no value.
	Sinks *Vector
	// KeyScales and ValueScales hold the checkpoint's scale for each KV head of an
	// fp8_e4m3 cache, or are nil. Any other cache ignores them.
	KeyScales, ValueScales []float32
}

// Vectors returns the weights that the layer has.
func (a Attention) Vectors() (vectors []*Vector) {
	if a.Sinks != nil {
		vectors = append(vectors, a.Sinks)
	}
	for _, norm := range []*Norm{a.QNorm, a.KNorm} {
		if norm != nil {
			vectors = append(vectors, norm.Scale)
		}
	}
	return vectors
}

// RoPE rotates element i of a head with element i+len(InvFreq), by the float32
// product of the position and InvFreq[i]. Layers with equal settings share one.
type RoPE struct {
	// InvFreq has HeadDim/2 entries.
	InvFreq []float32
	// Scale multiplies both the cosine and the sine.
	Scale float32
}

func (o Embed) Reads() []Value       { return nil }
func (o RMSNorm) Reads() []Value     { return []Value{o.In} }
func (o Linear) Reads() []Value      { return []Value{o.In} }
func (o Attend) Reads() []Value      { return []Value{o.QKV} }
func (o SwiGLU) Reads() []Value      { return []Value{o.In} }
func (o Add) Reads() []Value         { return []Value{o.Residual, o.Delta} }
func (o SampledRows) Reads() []Value { return []Value{o.In} }

func (o Embed) Writes() Value       { return o.Out }
func (o RMSNorm) Writes() Value     { return o.Out }
func (o Linear) Writes() Value      { return o.Out }
func (o Attend) Writes() Value      { return o.Out }
func (o SwiGLU) Writes() Value      { return o.Out }
func (o Add) Writes() Value         { return o.Out }
func (o SampledRows) Writes() Value { return o.Out }
