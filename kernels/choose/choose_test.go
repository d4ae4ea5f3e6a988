package choose_test

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

var (
	h100    = choose.Card{Arch: 90, Hopper: true, SMs: 132, SharedBytes: 228 << 10}
	rtx4090 = choose.Card{Arch: 89, SMs: 128, SharedBytes: 100 << 10}
	cards   = rapid.SampledFrom([]choose.Card{h100, rtx4090, {Arch: 80, SMs: 108, SharedBytes: 164 << 10}, {Arch: 86, SMs: 28, SharedBytes: 100 << 10}})
	awq     = pack.FormatOf(quant.Layout{Code: quant.Int4, Group: 128, Scale: quant.F16, Zero: quant.Int8}, quant.F16)
	dense   = pack.FormatOf(quant.Layout{Code: quant.F16}, quant.F16)
)

func TestMultiplyUsesOnlyWhatIsThere(t *testing.T) {
	for _, c := range []struct {
		card           choose.Card
		rows, k        int
		format         *pack.Format
		library, bytes bool
		want           choose.Product
	}{
		{h100, 1, 14336, &dense, true, false, choose.Gemv},
		{rtx4090, 1, 28672, &awq, true, false, choose.Gemv},
		{rtx4090, 8, 14336, &awq, true, false, choose.Gemm}, // the inputs do not fit
		{h100, 200, 4096, &dense, true, false, choose.Library},
		{h100, 200, 4096, &dense, false, false, choose.Gemm},
		{h100, 200, 4096, &awq, true, false, choose.Wgmm},
		{h100, 4096, 4096, &awq, true, false, choose.Library},
		{h100, 4096, 4096, &awq, false, false, choose.Wgmm},
		{rtx4090, 200, 4096, &awq, true, false, choose.Gemm},
		{rtx4090, 200, 4096, &awq, true, true, choose.ByteLibrary},
		{h100, 8, 4096, &awq, true, true, choose.Gemv},
		{h100, 9, 4096, &awq, true, true, choose.ByteLibrary},
	} {
		if got := choose.Multiply(c.card, choose.Shape{Rows: c.rows, N: 4096, K: c.k, Format: c.format}, choose.HasWgmm(c.card, c.format), c.library, c.bytes); got != c.want {
			t.Errorf("%d rows of %d by %s on sm_%d: got %s, want %s", c.rows, c.k, c.format.Name, c.card.Arch, got, c.want)
		}
	}
}

func TestChainsNeedEveryBlockResident(t *testing.T) {
	apart := rtx4090
	apart.Apart = true
	for name, c := range map[string]struct {
		card        choose.Card
		n           int
		first, next *pack.Format
		want        bool
	}{
		"narrow codes":                {h100, 4096, &awq, &awq, true},
		"wide codes without overlap":  {rtx4090, 4096, &dense, &dense, true},
		"wide codes with overlap":     {h100, 4096, &dense, &dense, false},
		"two formats":                 {rtx4090, 4096, &awq, &dense, false},
		"more blocks than SMs":        {rtx4090, 128256, &awq, &awq, false},
		"no launch may take every SM": {apart, 4096, &awq, &awq, false},
	} {
		chain := []choose.Shape{{Rows: 1, N: 4096, K: 4096, Format: c.first}, {Rows: 1, N: c.n, K: 4096, Format: c.next}}
		if got := choose.Chains(c.card, chain); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestProductsFitEveryCard(t *testing.T) {
	layouts := append(quant.ExampleLayouts(), quant.Example{Layout: dense.Layout}, quant.Example{Layout: quant.Layout{Code: quant.Int8, Group: 16, Scale: quant.F32, Zero: quant.F32}})
	rapid.Check(t, func(t *rapid.T) {
		card, format := cards.Draw(t, "card"), pack.FormatOf(rapid.SampledFrom(layouts).Draw(t, "layout").Layout, quant.BF16)
		s := choose.Shape{
			Rows: rapid.IntRange(1, 5000).Draw(t, "rows"), N: 32 * rapid.IntRange(1, 9000).Draw(t, "n"),
			K: 8 * rapid.IntRange(1, 7000).Draw(t, "k"), Gated: rapid.Bool().Draw(t, "gated"), Format: &format,
		}
		gemm := choose.GemmFor(card, s)
		if gemm.Stages < 2 || gemm.Splits > 1 && gemm.Units() > choose.MaxSplitBlocks {
			t.Fatalf("gemm: %+v", gemm)
		}
		gemv, fits := choose.GemvFor(card, s)
		unit := pack.TileRows
		if s.Gated {
			unit *= 2
		}
		if fits && (s.Rows > 8 || int(gemv.Blocks) > s.N/unit || choose.CeilDiv(s.N/unit, int(gemv.Blocks))*unit > 32*pack.TileRows) {
			t.Fatalf("gemv: %+v", gemv)
		}
		if rings := int(gemv.Warps*gemv.Stages) * format.RecordBytes; int(gemv.RingsAt)+rings > card.BlockSharedBytes() || gemv.EarlyStages > gemv.Stages {
			t.Fatalf("gemv's rings: %+v", gemv)
		}
	})
}

func TestPadRowsIsStableAndWithinLimits(t *testing.T) {
	for rows := 1; rows <= 70000; rows++ {
		padded := choose.PadRows(rows, 100, 70000)
		if padded < rows || padded > 70000 || rows <= 100 && padded > 100 || choose.PadRows(padded, 100, 70000) != padded {
			t.Fatalf("%d rows pad to %d", rows, padded)
		}
	}
}

func TestDecodeWorkCoversWhatEachTokenSeesOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		card := cards.Draw(t, "card")
		h := choose.Heads{Query: 32, KV: rapid.SampledFrom([]int{1, 8, 32}).Draw(t, "kv"), Dim: 128, Window: rapid.SampledFrom([]int{0, 1, 4096}).Draw(t, "window")}
		var spans []choose.Span
		var next []int32
		for slot, pos := range rapid.SliceOfN(rapid.IntRange(0, 131071), 1, 300).Draw(t, "positions") {
			spans, next = append(spans, choose.Span{Slot: slot, Row: slot, Pos: pos, Len: 1}), append(next, 0)
			if h.Window > 0 {
				next[slot] = int32(max(0, pos+1-h.Window))
			}
		}
		work := h.DecodeWork(nil, spans, card)
		if len(work) > len(spans)+h.Cuts(card) {
			t.Fatalf("%d ranges for %d tokens pass a graph's grid", len(work), len(spans))
		}
		for _, w := range work {
			if w.Begin != next[w.Slot] || w.End <= w.Begin || w.Splits > 1 && w.Shares+w.Splits > choose.MaxShares {
				t.Fatalf("%+v should begin at %d", w, next[w.Slot])
			}
			next[w.Slot] = w.End
		}
		for _, s := range spans {
			if int(next[s.Slot]) != s.Pos+1 {
				t.Fatalf("%+v is covered up to %d", s, next[s.Slot])
			}
		}
	})
}
