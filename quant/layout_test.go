package quant_test

import (
	"testing"

	"github.com/llmd/llmd/quant"
)

func TestARowsScalingsAreThoseOfItsGroups(t *testing.T) {
	const cols = 400
	for _, example := range quant.ExampleLayouts() {
		row, f := quant.RandomRows(example.Layout, 1, cols, 1), example.Fields(cols)
		scales, zeros := make([]float32, f.Groups), make([]float32, f.Groups)
		example.Scalings(scales, zeros, row, f)
		for group := range f.Groups {
			if scale, zero := example.Scaling(row, f, group); scales[group] != scale || zeros[group] != zero {
				t.Errorf("%s: group %d has %g and %g, want %g and %g", example.Name, group, scales[group], zeros[group], scale, zero)
			}
		}
	}
}
