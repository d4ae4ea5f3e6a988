package plan

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/llmd/llmd/engine/model"
)

const (
	// seventyB has Llama-3.1-70B's shape: 131 GiB of weights.
	seventyB = `"model_type":"llama","vocab_size":128256,"hidden_size":8192,"intermediate_size":28672,"num_hidden_layers":80,
		"num_attention_heads":64,"num_key_value_heads":8,"max_position_embeddings":131072`
	awq      = `,"quantization_config":{"quant_method":"awq","bits":4,"group_size":128,"zero_point":true,"version":"gemm"}`
	actOrder = `,"quantization_config":{"quant_method":"gptq","bits":4,"group_size":128,"desc_act":true,"sym":true}`
	// sixWide has six layers of 9.3 GiB, and 3.9 GiB of tables: it plans quickly, and dwarfs the reserves.
	sixWide = seventyB + `,"num_hidden_layers":6,"intermediate_size":196608`
)

// cards describes idle cards by their GiB.
func cards(sizes ...int64) (devices []Device) {
	for i, size := range sizes {
		devices = append(devices, Device{Kind: CUDA, Index: i, UUID: fmt.Sprint("GPU-", i), TotalBytes: size * gib, FreeBytes: size * gib})
	}
	return devices
}

func linked(devices []Device, fabrics ...int) []Device {
	for i, fabric := range fabrics {
		devices[i].Fabric = fabric
	}
	return devices
}

func onHosts(devices []Device, hosts ...int) []Device {
	for i, host := range hosts {
		devices[i].Host = host
	}
	return devices
}

func indexes(p *Plan) (cards []int) {
	for _, part := range p.Parts() {
		cards = append(cards, part.Device.Index)
	}
	return cards
}

func TestPlacementFollowsMemoryAndLinks(t *testing.T) {
	m := shaped(t, sixWide)
	for name, c := range map[string]struct {
		cards   []Device
		options Options
		want    []int
		split   Split
		note    string
	}{
		"one card is enough":     {cards(40, 80, 40), Options{}, []int{1}, Split{}, ""},
		"the equal pair":         {cards(48, 24, 48), Options{TensorParallel: 2}, []int{0, 2}, Split{2, []int{6}}, "2 ranks on GPU 0 and GPU 2 share each layer"},
		"the linked pair":        {linked(cards(80, 48, 80, 48), 0, 1, 0, 1), Options{TensorParallel: 2}, []int{1, 3}, Split{2, []int{6}}, ""},
		"not if it is too small": {linked(cards(48, 6, 48, 6), 0, 1, 0, 1), Options{TensorParallel: 2}, []int{0, 2}, Split{2, []int{6}}, ""},
		"stages follow links":    {linked(cards(32, 32, 32, 32), 1, 2, 1, 2), Options{TensorParallel: 2, PipelineParallel: 2}, []int{0, 2, 1, 3}, Split{2, []int{3, 3}}, ""},
		"and hosts":              {onHosts(cards(32, 32, 32, 32), 1, 0, 0, 1), Options{TensorParallel: 2, PipelineParallel: 2}, []int{1, 2, 0, 3}, Split{2, []int{3, 3}}, "GPU 3 of host 1"},
		"NVLink shares layers":   {linked(cards(48, 48, 48), 1, 1, 1), Options{}, []int{0, 1}, Split{2, []int{6}}, "too big for one card, and takes 2"},
		"PCIe makes a pipeline":  {cards(48, 48, 48), Options{}, []int{0, 1}, Split{1, []int{3, 3}}, "3 layers for GPU 0, then 3 layers for GPU 1"},
		"so do unequal cards":    {linked(cards(36, 58), 1, 1), Options{}, []int{1, 0}, Split{1, []int{4, 2}}, "A pipeline suits"},
		"linked pairs do both":   {linked(cards(26, 26, 26, 26), 1, 1, 2, 2), Options{}, []int{0, 1, 2, 3}, Split{2, []int{3, 3}}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			p, err := Place(m, c.cards, c.options)
			if err != nil {
				t.Fatal(err)
			}
			if notes := strings.Join(p.Notes, " "); !slices.Equal(indexes(p), c.want) || !reflect.DeepEqual(p.Split, c.split) || !strings.Contains(notes, c.note) {
				t.Errorf("got cards %v, split %v and the notes %q", indexes(p), p.Split, notes)
			}
		})
	}
}

func TestBadSplitsAreRefusedWithOneThatWorks(t *testing.T) {
	m, twice := shaped(t, sixWide), cards(96)[0]
	for _, c := range []struct {
		plan    func(*model.Model, []Device, Options) (*Plan, error)
		cards   []Device
		options Options
		says    string
	}{
		{Place, cards(48, 48), Options{TensorParallel: 4}, "makes 4 ranks, each of which needs a device, but there are only 2 cards; it fits with --tensor-parallel-size 2"},
		{Place, cards(48, 48, 48), Options{TensorParallel: 2, PipelineParallel: 2}, "it fits with --tensor-parallel-size 1 --pipeline-parallel-size 2"},
		{Place, cards(48), Options{TensorParallel: 2}, "there is only 1 card; it fits with --tensor-parallel-size 1 -q "},
		{Place, cards(2), Options{PipelineParallel: 2}, "add cards or choose a smaller model"},
		{Place, cards(32, 32, 32), Options{TensorParallel: 2}, "is 28.8 GiB; it fits with --tensor-parallel-size 3, or with "},
		{Place, cards(80, 24), Options{TensorParallel: 2}, "for rank 1, on GPU 1, it needs"},
		{Place, cards(28, 28), Options{}, "does not fit on 2 ranks (--pipeline-parallel-size 2)"},
		{Place, cards(2, 2, 2, 2), Options{}, "does not fit on 4 ranks"},
		{Place, cards(2, 2), Options{TensorParallel: 2}, "add cards, free some of their memory"},
		{Place, cards(slices.Repeat([]int64{24}, 7)...), Options{PipelineParallel: 7}, "more than the model's 6 layers, and each stage needs one; it fits with "},
		{Place, cards(24), Options{TensorParallel: -1}, "must be from 1 to 64"},
		{Place, cards(24), Options{TensorParallel: 16, PipelineParallel: 5}, "makes 80 ranks, and a model may have 64"},
		{Across, cards(48, 48), Options{TensorParallel: 3}, "2 devices are given; it fits with --tensor-parallel-size 2"},
		{Across, []Device{twice, twice}, Options{TensorParallel: 2, GPUMemoryUtilization: 0.5}, "1/2 of --gpu-memory-utilization 0.5 of the card is 24.0 GiB"},
	} {
		if _, err := c.plan(m, c.cards, c.options); err == nil || !strings.Contains(err.Error(), c.says) {
			t.Errorf("%+v: got %v, want %q", c.options, err, c.says)
		}
	}
	few := shaped(t, `"model_type":"llama","num_hidden_layers":2,"hidden_size":256,"num_attention_heads":2`)
	if _, err := Place(few, cards(24, 24, 24), Options{TensorParallel: 3}); err == nil || !strings.Contains(err.Error(), "needs an attention head; it fits with --tensor-parallel-size 2") {
		t.Errorf("got %v", err)
	}
	if _, err := Across(few, slices.Repeat([]Device{idle(CPU, 8*gib)}, 3), Options{TensorParallel: 3}); err == nil || !strings.HasSuffix(err.Error(), "it fits with --tensor-parallel-size 2") {
		t.Errorf("on the CPU: got %v", err)
	}
}

func TestLayersThatShareCachesSplitOnlyByTensors(t *testing.T) {
	m := shaped(t, `"model_type":"gemma4_text","num_hidden_layers":18,"num_kv_shared_layers":6`)
	if _, err := Place(m, cards(24, 24), Options{PipelineParallel: 2}); err == nil || !strings.Contains(err.Error(), "whose layers share caches or embeddings; it fits with") {
		t.Errorf("got %v", err)
	}
	if p, err := Place(m, cards(7, 7), Options{}); err != nil || p.Split.Width() != 2 {
		t.Errorf("on two cards without NVLink: got %+v, %v", p, err)
	}
}

func TestRanksHoldEvenSharesOfALargeModel(t *testing.T) {
	for _, format := range []string{"", awq, actOrder} {
		m := shaped(t, seventyB+`,"num_hidden_layers":12`+format)
		one, err := New(m, cards(200)[0], Options{MaxModelLen: 1024})
		if err != nil {
			t.Fatal(err)
		}
		for _, s := range []shape{{2, 1}, {3, 1}, {8, 1}, {16, 1}, {2, 2}} {
			p, err := Across(m, cards(slices.Repeat([]int64{80}, s.size())...), Options{MaxModelLen: 1024, TensorParallel: s.width, PipelineParallel: s.stages})
			if err != nil {
				t.Fatal(err)
			}
			for rank, part := range p.Ranks {
				if share := float64(part.WeightBytes) * float64(s.size()) / float64(one.WeightBytes); share < 0.95 || share > 1.05 {
					t.Errorf("%s%s: rank %d holds %.3f of an even share", s.flags(), format, rank, share)
				}
			}
		}
	}
}

func TestTheReportedLoadsFitTheirCards(t *testing.T) {
	const mistralLarge = `"model_type":"mistral","vocab_size":32768,"hidden_size":12288,"intermediate_size":28672,"num_hidden_layers":88,
		"num_attention_heads":96,"sliding_window":null`
	for _, c := range []struct {
		keys    string
		gib     int64
		options Options
	}{
		{seventyB + `,"max_position_embeddings":8192`, 45, Options{TensorParallel: 2, LoadIn8Bit: true, GPUMemoryUtilization: 0.97, MaxModelLen: 8192}},
		{mistralLarge + awq, 45, Options{TensorParallel: 2, Quantization: "awq_marlin", GPUMemoryUtilization: 0.99, MaxModelLen: 8192, MaxSeqs: 1}},
		{eightB, 24, Options{TensorParallel: 2, GPUMemoryUtilization: 0.98, MaxModelLen: 131072, KVCacheDType: "fp8", MaxSeqs: 20}},
		{seventyB + awq, 24, Options{TensorParallel: 4, GPUMemoryUtilization: 0.95, DType: "half", MaxModelLen: 32768}},
	} {
		if _, err := Place(shaped(t, c.keys), cards(c.gib, c.gib, c.gib, c.gib), c.options); err != nil {
			t.Errorf("%+v: %v", c.options, err)
		}
	}
}

func TestLayersGoWhereTheyLeaveTheLargestCache(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rooms := rapid.SliceOfN(rapid.Int64Range(1, 100), 3, 3).Draw(t, "rooms")
		layers := rapid.IntRange(3, 20).Draw(t, "layers")
		tightest := func(counts ...int) float64 {
			return min(float64(rooms[0])/float64(counts[0]), float64(rooms[1])/float64(counts[1]), float64(rooms[2])/float64(counts[2]))
		}
		got := shareLayers(layers, rooms)
		for a := 1; a < layers; a++ {
			for b := 1; a+b < layers; b++ {
				if got[0]+got[1]+got[2] != layers || tightest(a, b, layers-a-b) > tightest(got...) {
					t.Fatalf("got %v, and %d, %d, %d is better", got, a, b, layers-a-b)
				}
			}
		}
	})
}

func TestEveryRankFitsAndEveryRemedyWorks(t *testing.T) {
	const few = `,"num_hidden_layers":4`
	models := []*model.Model{shaped(t, eightB+few), shaped(t, mixed+few+`,"max_window_layers":1`)}
	rapid.Check(t, func(t *rapid.T) {
		m := models[rapid.IntRange(0, 1).Draw(t, "model")]
		devices := cards(rapid.SliceOfN(rapid.Int64Range(5, 12), 4, 4).Draw(t, "GiB")...)
		for i := range devices {
			devices[i].FreeBytes -= devices[i].TotalBytes * rapid.Int64Range(0, 20).Draw(t, "thousandths in use") / 1001
		}
		s := rapid.SampledFrom([]shape{{2, 1}, {3, 1}, {1, 3}, {2, 2}}).Draw(t, "shape")
		o := Options{
			TensorParallel: s.width, PipelineParallel: s.stages,
			MaxModelLen:          rapid.SampledFrom([]int{1001, 131072}).Draw(t, "length"),
			GPUMemoryUtilization: rapid.SampledFrom([]float64{0, 0.95, 0.995}).Draw(t, "share"),
		}
		p, err := Place(m, devices, o)
		if tooBig, ok := errors.AsType[*DoesNotFitError](err); ok {
			for _, flags := range tooBig.Remedies {
				if _, err := Place(m, devices, withFlags(o, flags)); err != nil {
					t.Fatalf("%s does not help: %v", flags, err)
				}
			}
			return
		}
		var sent Plan
		if text, _ := json.Marshal(p); err != nil || json.Unmarshal(text, &sent) != nil || !reflect.DeepEqual(&sent, p.For(0)) {
			t.Fatalf("%v, or the plan changed on its way as JSON", err)
		}
		for rank := range s.size() {
			own := sent.For(rank)
			program := own.Program(m)
			most := min(int64(max(o.GPUMemoryUtilization, 0.9)*float64(own.Device.TotalBytes)), own.Device.FreeBytes)
			if own.TotalBytes() > most || own.PoolBytes(program) != own.CacheBytes || PlaceWeights(program, own.DType, PackingFor(CUDA)).Bytes != own.WeightBytes {
				t.Fatalf("rank %d may hold %d bytes, and has %+v", rank, most, own)
			}
		}
	})
}

func TestAPlanOfOneRankSaysNothingOfRanks(t *testing.T) {
	p, err := New(shaped(t, sixWide), cards(80)[0], Options{TensorParallel: 1, PipelineParallel: 1})
	if text, _ := json.Marshal(p); err != nil || strings.Contains(string(text), "Rank") || strings.Contains(string(text), "Split") {
		t.Errorf("got %s, %v", text, err)
	}
}
