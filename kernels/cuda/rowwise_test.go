package cuda_test

import (
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/quant"
)

func TestPatchSetsOnlyItsWords(t *testing.T) {
	r := newRig(t, quant.BF16)
	want, patches := make([]uint32, 1000), []cuda.Patch{}
	for _, i := range r.rand.Perm(len(want))[:257] {
		want[i] = r.rand.Uint32()
		patches = append(patches, cuda.Patch{Index: uint32(i), Value: want[i]})
	}
	words := r.alloc(4 * int64(len(want)))
	r.Patch(words, put(r, patches), len(patches))
	if !slices.Equal(get[uint32](r, words, len(want)), want) {
		t.Error("the patched words differ")
	}
}

func TestEmbedTakesAPendingTokenFromItsSlot(t *testing.T) {
	eachType(t, func(r *rig) {
		const width = 2056
		table, out := r.random(5*width, 1), r.alloc(2*width*4)
		r.Embed(2, cuda.Embed{
			Out: out, Table: r.putHalves(table), Width: width, Tokens: 5,
			Rows: put(r, []cuda.Row{{Token: 4}, {Token: -1, Slot: 1}}), LastTokens: put(r, []int32{0, 2}),
		})
		r.near("embedding", get[float32](r, out, 2*width), slices.Concat(table[4*width:], table[2*width:3*width]), 0)
	})
}

func TestEmbedGivesZerosForTheTokensOfOtherRanks(t *testing.T) {
	r := newRig(t, quant.BF16)
	const width = 8
	table, out, zeros := r.random(2*width, 1), put(r, r.random(4*width, 1)), make([]float32, width)
	r.Embed(4, cuda.Embed{
		Out: out, Table: r.putHalves(table), Width: width, First: 7, Tokens: 2,
		Rows: put(r, []cuda.Row{{Token: 6}, {Token: 7}, {Token: 8}, {Token: 9}}),
	})
	r.near("embedding", get[float32](r, out, 4*width), slices.Concat(zeros, table, zeros), 0)
}

func TestLookupWidensTheRowsOfAPackedTable(t *testing.T) {
	eachType(t, func(r *rig) {
		const n, k = 27, 584
		for _, example := range quant.ExampleLayouts() {
			if !example.CanLookUp() {
				continue
			}
			table, part := r.weights(example.Layout, quant.RandomRows(example.Layout, n, k, 3), n, k)
			out, zeros := put(r, r.random(5*k, 1)), make([]float32, k)
			r.Lookup(5, cuda.Embed{
				Out: out, Width: k, First: 7, LastTokens: put(r, []int32{0, 10}),
				Rows: put(r, []cuda.Row{{Token: 6}, {Token: 7}, {Token: -1, Slot: 1}, {Token: 33}, {Token: 34}}),
			}, table)
			want := slices.Concat(zeros, part.Values[:k], part.Values[3*k:4*k], part.Values[26*k:], zeros)
			r.near(example.Name, get[float32](r, out, 5*k), want, 3*r.rounding())
		}
	})
}

func TestRMSNormGathersAndNormalisesRowsPastTheRangeOfFloat16(t *testing.T) {
	eachType(t, func(r *rig) {
		for _, width := range []int{8, 4088, 4096, 4104, 12288} {
			x, scale, out := r.random(3*width, 1), r.random(width, 1), r.poisoned(2*width)
			x[2*width] = 80_000
			r.RMSNorm(2, cuda.RMSNorm{Out: out, In: put(r, x), Norm: cuda.Norm{Scale: put(r, scale), Eps: 1e-2}, Gather: put(r, []int32{2, 0}), Width: width})
			r.near(width, r.getHalves(out, 2*width), ref.RMSNorm(slices.Concat(x[2*width:], x[:width]), scale, 1e-2), r.rounding())
		}
	})
}

func TestKeepRowsMovesThemUpOverEachOther(t *testing.T) {
	const width = 260
	r, kept := newRig(t, quant.BF16), []int32{0, 2, 3, 4, 8}
	x := r.random(9*width, 1)
	at, want := put(r, x), slices.Clone(x)
	for row, from := range kept {
		copy(want[row*width:], x[from*width:][:width])
	}
	r.KeepRows(at, 4*width, put(r, kept), len(kept))
	r.near("rows", get[float32](r, at, len(x)), want, 0)
}
