package quant

import "slices"

// Pick returns a matrix of that many rows, each of which is row stored(row) of m.
func Pick(m Matrix, rows int, stored func(row int) int) Matrix {
	_, cols := m.Shape()
	return picked{m, rows, cols, stored}
}

type picked struct {
	Matrix
	rows, cols int
	stored     func(row int) int
}

func (p picked) Shape() (rows, cols int) { return p.rows, p.cols }
func (p picked) Order() []int32          { return Order(p.Matrix) }

// Read takes all the rows between those it wants, since some formats make single rows costly.
func (p picked) Read(dst []byte, s Slice) error {
	if err := checkRead(p, dst, s); err != nil || len(dst) == 0 {
		return err
	}
	rows := make([]int, s.Rows)
	for i := range rows {
		rows[i] = p.stored(s.Row + i)
	}
	s.Row, s.Rows = slices.Min(rows), slices.Max(rows)-slices.Min(rows)+1
	size := len(dst) / len(rows)
	between, giveBack := borrow(s.Rows * size)
	defer giveBack()
	if err := p.Matrix.Read(between, s); err != nil {
		return err
	}
	for i, row := range rows {
		copy(dst[i*size:][:size], between[(row-s.Row)*size:])
	}
	return nil
}

// Transpose returns the transpose of a dense matrix.
func Transpose(m Matrix) Matrix { return transposed{m} }

type transposed struct{ Matrix }

func (t transposed) Shape() (rows, cols int) {
	cols, rows = t.Matrix.Shape()
	return rows, cols
}

// Read takes whole stored rows, a few at a time, so that a read is one request and writes fill cache lines.
func (t transposed) Read(dst []byte, s Slice) error {
	if err := checkRead(t, dst, s); err != nil || len(dst) == 0 {
		return err
	}
	const atOnce = 32
	width, _ := t.Shape()
	size := t.Layout().Code.Size()
	stored, giveBack := borrow(atOnce * width * size)
	defer giveBack()
	for col := 0; col < s.Cols; col += atOnce {
		cols := min(atOnce, s.Cols-col)
		if err := t.Matrix.Read(stored[:cols*width*size], Slice{s.Col + col, cols, 0, width}); err != nil {
			return err
		}
		for i := range s.Rows {
			to, from := dst[(i*s.Cols+col)*size:][:cols*size], stored[(s.Row+i)*size:]
			for at := 0; at < len(to); at += 2 {
				*(*[2]byte)(to[at:]) = [2]byte(from[(at&^(size-1))*width+at&(size-1):])
			}
		}
	}
	return nil
}

// WithPlainInputs returns a checkpoint's matrix for inputs that are not rounded.
func WithPlainInputs(m Matrix) Matrix {
	if m.Layout().Inputs.Round == "" {
		return m
	}
	return plainInputs{m}
}

type plainInputs struct{ Matrix }

func (p plainInputs) Order() []int32 { return Order(p.Matrix) }

func (p plainInputs) Layout() Layout {
	l := p.Matrix.Layout()
	l.Inputs = Inputs{}
	return l
}

// Scaled returns a matrix that has no [Order], times a factor.
func Scaled(m Matrix, factor float32) Matrix { return scaled{m, factor} }

type scaled struct {
	Matrix
	factor float32
}

func (m scaled) Read(dst []byte, s Slice) error {
	if err := m.Matrix.Read(dst, s); err != nil || len(dst) == 0 {
		return err
	}
	l, values := m.Layout(), make([]float32, s.Cols)
	f := l.Fields(s.Cols)
	for row := range slices.Chunk(dst, f.Bytes) {
		if !l.Code.Dense() {
			f.setRowScale(row, f.RowScaleOf(row)*m.factor)
			continue
		}
		l.Code.Decode(values, row)
		for i := range values {
			values[i] *= m.factor
		}
		l.Code.Encode(row, values)
	}
	return nil
}

// AsStored returns m without its [Order], for inputs that are already in that order.
func AsStored(m Matrix) Matrix { return struct{ Matrix }{m} }

// Decoded returns a small matrix of a checkpoint as a dense one, with its columns in their inputs' order.
func Decoded(m Matrix) Matrix {
	if m.Layout().Code.Dense() {
		return m
	}
	return decoded{m}
}

type decoded struct{ Matrix }

func (decoded) Layout() Layout { return Layout{Code: F32} }

func (d decoded) Read(dst []byte, s Slice) error {
	if err := checkRead(d, dst, s); err != nil || len(dst) == 0 {
		return err
	}
	_, cols := d.Shape()
	values, err := Floats(Cut(d.Matrix, Slice{s.Row, s.Rows, 0, cols}))
	if err != nil {
		return err
	}
	for i := range s.Rows {
		stored := values[i*cols:][:cols]
		row := slices.Clone(stored)
		for col, input := range Order(d.Matrix) {
			row[input] = stored[col]
		}
		F32.Encode(dst[4*i*s.Cols:], row[s.Col:][:s.Cols])
	}
	return nil
}
