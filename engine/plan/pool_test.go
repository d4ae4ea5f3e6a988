package plan

import (
	"cmp"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// gemma27B has Gemma 3 27B's shape: a window of 1,024 in 52 of its 62 layers.
const gemma27B = `"model_type":"gemma3_text","head_dim":128,"hidden_size":5376,"intermediate_size":21504,"num_attention_heads":32,
	"num_hidden_layers":62,"num_key_value_heads":16,"sliding_window":1024`

func TestGemma27BAt128KTakesUnderAQuarterOfFullAttention(t *testing.T) {
	m, card := shaped(t, gemma27B), idle(CUDA, 140*gib)
	for _, o := range []Options{{}, {KVCacheDType: "fp8"}, {TensorParallel: 2}} {
		p, err := Across(m, slices.Repeat([]Device{card}, o.askedShape().size()), o)
		if err != nil {
			t.Fatal(err)
		}
		cache, full := int64(0), int64(62*2*16*128*131072*p.CacheDType.Size())
		for _, part := range p.Parts() {
			cache += part.CacheBytes
		}
		if p.MaxModelLen != 131072 || p.CacheTokens < 131072 || cache >= full/4 {
			t.Errorf("%+v: %d of %d bytes, for %d tokens in texts of %d", o, cache, full, p.CacheTokens, p.MaxModelLen)
		}
	}
}

func TestWhatAWindowedCacheHolds(t *testing.T) {
	for _, c := range []struct {
		keys          string
		options       Options
		tables, pages int
		note          string
	}{
		{gemma27B, Options{}, 13, 2*8192 + 11*(65+512), "131,072 tokens in texts as long as the context, or 27,968 in texts of up to 1,024"},
		{gemma27B, Options{MaxModelLen: 4096}, 13, 16*(2*256+11*65) + 11*(256-65), "holds 65,536 tokens in texts as long"},
		{mixed, Options{}, 8, 8 * 4096, "or 65,536 in texts of up to 1,024"},
		{mixed, Options{KVCacheBytes: 32 * gib}, 8, 131072, "1,932,464 tokens in texts as long as the context, or 262,144"},
		{mixed, Options{MaxModelLen: 1024}, 8, 8 * 4096, ""},
		{`"model_type":"mistral"`, Options{}, 1, 4096, "or 65,536 in texts of up to 4,096"},
		{eightB, Options{}, 1, 8192, ""},
	} {
		p, err := New(shaped(t, c.keys), idle(CUDA, 140*gib), c.options)
		if err != nil {
			t.Fatal(err)
		}
		notes := strings.Join(p.Notes, " ")
		if len(p.Tables) != c.tables || p.Pages != c.pages || !strings.Contains(notes, c.note) || c.note == "" && strings.Contains(notes, "window") {
			t.Errorf("%+v: %d tables and %d pages. %s", c.options, len(p.Tables), p.Pages, notes)
		}
	}
}

// Any page may go to any table, so two layers may overlap only where they have the same page in different tables.
func TestLayersStayOutOfEachOthersWay(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var program op.Program
		kinds := rapid.SliceOfN(rapid.SampledFrom([]op.Attention{
			{KVHeads: 2, HeadDim: 64}, {KVHeads: 2, HeadDim: 64, Window: 9}, {KVHeads: 1, HeadDim: 128}, {KVHeads: 3, HeadDim: 80, Window: 9},
		}), 1, 3).Draw(t, "kinds")
		for _, a := range rapid.SliceOfN(rapid.SampledFrom(kinds), 1, 30).Draw(t, "layers") {
			program.Attend(op.Value{}, a)
		}
		p := Plan{Pages: 3, CacheDType: rapid.SampledFrom([]quant.DType{quant.BF16, quant.E4M3}).Draw(t, "type")}
		p.Tables = dealTables([]*op.Program{&program}, p.CacheDType)

		type run struct{ from, to, table, page int }
		var runs []run
		for _, o := range program.Ops {
			place, bytes := p.PlaceLayer(&program, o.(op.Attend)), layerBytes(program.Groups[o.(op.Attend).Group], p.CacheDType)
			for page := range p.Pages {
				from := int(place.Offset) + page*cmp.Or(place.Stride, bytes)
				own := run{from, from + bytes, place.Table, page}
				if int64(own.to) > p.PoolBytes(&program) || slices.ContainsFunc(runs, func(r run) bool {
					return r.from < own.to && own.from < r.to && (r.page != own.page || r.table == own.table)
				}) {
					t.Fatalf("%+v is outside the pool, or in another's way", own)
				}
				runs = append(runs, own)
			}
		}
	})
}
