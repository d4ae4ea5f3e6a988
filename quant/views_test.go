package quant

import (
	"slices"
	"testing"
)

func TestViewsGiveTheirMatrixInAnySlice(t *testing.T) {
	const rows, cols = 70, 45
	for _, dtype := range []DType{BF16, F32} {
		m := must(Format{}.Random(dtype).Matrix("m", rows, cols))
		values, backwards := must(Floats(m)), func(row int) int { return rows - 1 - 2*row }
		var picked, transposed []float32
		for row := range rows / 2 {
			picked = append(picked, values[backwards(row)*cols:][:cols]...)
		}
		for i := range values {
			transposed = append(transposed, values[i%rows*cols+i/rows])
		}
		for i, view := range []Matrix{Pick(m, rows/2, backwards), Transpose(m)} {
			if checkSlices(t, view, 20); !slices.Equal(must(Floats(view)), [][]float32{picked, transposed}[i]) {
				t.Errorf("%T of %s has other values", view, dtype)
			}
		}
	}
}
