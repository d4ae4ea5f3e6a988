package choose_test

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/llmd/llmd/kernels/choose"
)

var hopper = choose.Card{Arch: 90, SMs: 132, SharedBytes: 228 << 10, Hopper: true}

func TestPrefillWorkCoversWhatEachRowSeesOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		card, group := rapid.OneOf(cards, rapid.Just(hopper)).Draw(t, "card"), rapid.IntRange(1, 16).Draw(t, "group")
		h := choose.Heads{
			KV: rapid.SampledFrom([]int{1, 8, 40}).Draw(t, "kv"), Dim: rapid.SampledFrom([]int{64, 128, 256, 512}).Draw(t, "dim"),
			Window: rapid.SampledFrom([]int{0, 1, 4096}).Draw(t, "window"),
		}
		h.Query = group * h.KV
		var spans []choose.Span
		tokens := 0
		for slot, length := range rapid.SliceOfN(rapid.IntRange(2, 700), 1, 6).Draw(t, "lengths") {
			spans = append(spans, choose.Span{Slot: slot, Row: tokens, Pos: rapid.IntRange(0, 131071).Draw(t, "pos"), Len: length})
			tokens += length
		}
		work := h.PrefillWork(nil, spans, card)
		if len(work) > h.MaxPrefillWork(tokens, len(spans)) {
			t.Fatalf("%d items pass the plan's room", len(work))
		}
		rows, shares, shape := map[[2]int32]int32{}, int32(0), h.Prefill(card)
		for i := 0; i < len(work); i += int(work[i].Splits) {
			first := work[i]
			rows[[2]int32{first.Slot, first.First}] += first.Count
			next := int32(0)
			if h.Window > 0 {
				next = max(0, first.Pos+first.First/int32(group)+1-int32(h.Window))
			}
			for split, w := range work[i:][:first.Splits] {
				want := first
				want.Begin, want.End, want.Split = next, max(w.End, next+1), int32(split)
				if next = w.End; w != want || w.Splits > 1 && w.Shares != shares {
					t.Fatalf("got %+v, want %+v with shares from %d", w, want, shares)
				}
			}
			if next != first.Pos+(first.First+first.Count-1)/int32(group)+1 {
				t.Fatalf("%+v is covered up to %d", first, next)
			}
			if first.Splits > 1 {
				shares += first.Splits
			}
		}
		if int(shares)*h.KV*shape.Rows*h.Dim*4 > choose.PrefillShareBytes {
			t.Fatalf("%d shares do not fit", shares)
		}
		for _, s := range spans {
			for first := 0; first < s.Len*group; first += shape.Rows {
				if got := rows[[2]int32{int32(s.Slot), int32(first)}]; int(got) != min(shape.Rows, s.Len*group-first) {
					t.Fatalf("%+v has %d rows from %d", s, got, first)
				}
			}
		}
	})
}

func TestPrefillWorkFillsTheCard(t *testing.T) {
	h := choose.Heads{Query: 32, KV: 8, Dim: 128}
	for _, s := range []choose.Span{{Len: 8192}, {Len: 2048}, {Pos: 32768, Len: 2}, {Pos: 32768, Len: 200}, {Pos: 32768, Len: 300}, {Pos: 32768, Len: 600}, {Pos: 8192, Len: 2200}} {
		loads, total := make([]int, hopper.SMs), 0
		work := h.PrefillWork(nil, []choose.Span{s}, hopper)
		for item := range len(work) * h.KV {
			block, keys := item%len(loads), int(work[item/h.KV].End-work[item/h.KV].Begin)
			if item/len(loads)%2 == 1 {
				block = len(loads) - 1 - block
			}
			loads[block], total = loads[block]+keys, total+keys
		}
		if busy := float64(total) / float64(len(loads)*slices.Max(loads)); busy < 0.7 {
			t.Errorf("%d tokens after %d keep %.2f of the card busy", s.Len, s.Pos, busy)
		}
	}
}
