package op

// AddNormed is Gain * (Residual + Norm(Delta)). Unlike that of [Add], its result has a buffer of its
// own, so that each block of the product after it can work it out from inputs that do not change.
type AddNormed struct {
	Out, Residual, Delta Value
	// Norm acts on each run of as many values as it has scales.
	Norm Norm
	// Gain has one entry, or is nil for 1.
	Gain *Vector
}

// Scale multiplies In by By. With a Cap, the result is Cap * tanh(that / Cap).
// No later op reads In, so Out shares its buffer.
type Scale struct {
	Out, In Value
	By, Cap float32
}

// GateColumns is Gate's activation, with the gates in Gates, and the ups in the columns of Ups from First on.
type GateColumns struct {
	Out, Gates, Ups Value
	First           int
	Gate            Gate
}

// AddNormed records an [AddNormed].
func (p *Program) AddNormed(residual, delta Value, norm Norm, gain *Vector) Value {
	return p.record(AddNormed{Out: p.next(residual.Width, residual.Sampled), Residual: residual, Delta: delta, Norm: norm, Gain: gain})
}

// Scale records a [Scale]. A limit of zero is no cap.
func (p *Program) Scale(x Value, by, limit float32) Value {
	return p.record(Scale{Out: p.next(x.Width, x.Sampled), In: x, By: by, Cap: limit})
}

// GateColumns records a [GateColumns].
func (p *Program) GateColumns(gates, ups Value, first int, gate Gate) Value {
	return p.record(GateColumns{Out: p.next(gates.Width, gates.Sampled), Gates: gates, Ups: ups, First: first, Gate: gate})
}

func (o AddNormed) Reads() []Value   { return []Value{o.Residual, o.Delta} }
func (o Scale) Reads() []Value       { return []Value{o.In} }
func (o GateColumns) Reads() []Value { return []Value{o.Gates, o.Ups} }

func (o AddNormed) Writes() Value   { return o.Out }
func (o Scale) Writes() Value       { return o.Out }
func (o GateColumns) Writes() Value { return o.Out }
