package cuda_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/cuda/cudatest"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

// groupedCase gives each expert a count of rows.
type groupedCase struct {
	counts  []int
	n, k    int
	gate    op.Gate
	example string
}

func TestGroupedGivesEachRowItsOwnExpert(t *testing.T) {
	sparse := make([]int, 300)
	sparse[3], sparse[40], sparse[255], sparse[256], sparse[299] = 1, 2, 19, 1, 3
	cases := []groupedCase{
		{counts: []int{5, 0, 70, 17}, n: 24, k: 136, example: "dense"},
		{counts: []int{0, 131, 1}, n: 96, k: 192, gate: op.Gate{Slope: 1.702, Limit: 1, Shift: 1}, example: "mxfp4"},
		{counts: sparse, n: 32, k: 128, gate: op.SiLU, example: "int4-g128-f16-zint"},
		{counts: []int{9, 30}, n: 264, k: 384, example: "int4-g32-f16-zf16"},
	}
	for name, open := range map[string]func(testing.TB) cuda.Device{"portable": cudatest.Device, "hopper": cudatest.Hopper} {
		t.Run(name, func(t *testing.T) {
			r := rigOn(t, open(t), quant.BF16)
			for _, c := range cases {
				r.checkGrouped(c)
			}
		})
	}
}

func exampleNamed(name string) quant.Example {
	examples := append(quant.ExampleLayouts(), dense)
	return examples[slices.IndexFunc(examples, func(e quant.Example) bool { return e.Name == name })]
}

// checkGrouped gathers the rows of a gated product, as a model does. Rows of no expert lie before and after.
func (r *rig) checkGrouped(c groupedCase) {
	r.Helper()
	const skipped, tokens = 3, 50
	offsets, gated := []int32{skipped}, c.gate != op.Gate{}
	for _, count := range c.counts {
		offsets = append(offsets, offsets[len(offsets)-1]+int32(count))
	}
	rows, layout := int(offsets[len(c.counts)])+skipped, exampleNamed(c.example).Layout
	x, bias, format := r.random(max(rows, tokens)*c.k, 1), r.random(len(c.counts)*c.n, 1), pack.FormatOf(layout, r.dtype)
	sorted, width := x, c.n
	var sources []int32
	if gated {
		sorted, width = nil, c.n/2
		for range rows {
			source := r.rand.IntN(tokens)
			sources, sorted = append(sources, int32(source)), append(sorted, x[source*c.k:][:c.k]...)
		}
	}

	var bank []byte
	want := slices.Repeat([]float32{nan}, rows*width)
	for e, count := range c.counts {
		packed, part := packRows(&format, quant.RandomRows(layout, c.n, c.k, uint64(e)), c.n, c.k)
		bank = append(bank, packed...)
		sums := ref.Product(sorted[int(offsets[e])*c.k:][:count*c.k], []ref.Part{part}, bias[e*c.n:][:c.n], c.k, nil)
		if gated {
			sums = ref.Gated(sums, width, c.gate)
		}
		copy(want[int(offsets[e])*width:], sums)
	}
	y := r.poisoned(len(want))
	r.Grouped(cuda.Grouped{
		Bank: cuda.Bank{W: cuda.Weights{At: put(r, bank), N: c.n, Format: &format}, Count: len(c.counts), K: c.k, Bias: put(r, bias), Gate: cuda.Gate(c.gate)},
		Y:    y, X: r.putHalves(x), Offsets: put(r, offsets), Sources: put(r, sources), Rows: rows,
	})
	r.near(fmt.Sprintf("%s, %d experts of %d x %d", c.example, len(c.counts), c.n, c.k), r.getHalves(y, len(want)), want, 6*r.rounding())
}
