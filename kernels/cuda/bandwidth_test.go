package cuda_test

import (
	"testing"

	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/quant"
)

func TestSumWordsReadsEveryWordOnce(t *testing.T) {
	const runs = 3
	r := newRig(t, quant.BF16)
	words, want := make([]uint32, runs*cuda.SumRunBytes/4), uint32(0)
	for i := range words {
		words[i] = r.rand.Uint32()
		want += words[i]
	}
	sums, got := r.alloc(4*runs*cuda.SumsPerRun), uint32(0)
	r.SumWords(sums, put(r, words), runs)
	for _, sum := range get[uint32](r, sums, runs*cuda.SumsPerRun) {
		got += sum
	}
	if got != want {
		t.Errorf("got %#x, want %#x", got, want)
	}
}
