package tiles_test

import (
	"testing"

	"github.com/llmd/llmd/kernels/tiles"
	"github.com/llmd/llmd/quant"
)

// The kernels' tests in engine/backend/cpu judge what is packed.
func BenchmarkPack(b *testing.B) {
	const rows, cols = 128, 4096
	for _, l := range quant.ExampleLayouts() {
		b.Run(l.Name, func(b *testing.B) {
			src, dst := quant.RandomRows(l.Layout, rows, cols, 1), make([]byte, tiles.Packing{}.Bytes(l.Layout, rows, cols))
			b.SetBytes(int64(len(src)))
			for b.Loop() {
				tiles.Packing{}.Pack(dst, src, l.Layout, rows, cols)
			}
		})
	}
}
