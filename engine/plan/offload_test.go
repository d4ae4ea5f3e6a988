package plan

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

// sparse has 12 layers whose experts take 3 GiB each, and 2.5 GiB of other weights.
const sparse = `"model_type":"mixtral","vocab_size":32000,"hidden_size":4096,"intermediate_size":16384,"num_hidden_layers":12,
	"num_attention_heads":32,"num_key_value_heads":8,"max_position_embeddings":32768,"num_local_experts":8,"num_experts_per_tok":2`

func beside(ram int64, devices []Device) []Device {
	for i := range devices {
		devices[i].CPU = HostCPU{FreeBytes: ram * gib, Threads: 8}
	}
	return devices
}

func TestExpertsLeaveTheCardForRAM(t *testing.T) {
	m := shaped(t, sparse)
	whole, err := Place(m, beside(64, cards(80)), Options{CPUMoE: AutoCPUMoE})
	if err != nil || whole.CPUMoE != 0 || whole.RAM != (RAM{}) || strings.Contains(strings.Join(whole.Notes, " "), "CPU") {
		t.Fatalf("a model that fits got %+v, %v", whole, err)
	}
	for asked, layers := range map[int]int{1: 1, 5: 5, 999: 12} {
		p, err := Place(m, beside(64, cards(80)), Options{CPUMoE: asked})
		if err != nil {
			t.Fatal(err)
		}
		if p.CPUMoE != layers || p.RAM.WeightBytes/gib != int64(3*layers) || p.WeightBytes+p.RAM.WeightBytes != whole.WeightBytes ||
			p.WeightBytesPerToken+p.RAM.WeightBytesPerToken != whole.WeightBytesPerToken {
			t.Errorf("%d layers: got %d, with %d bytes on the card and %+v in RAM", asked, p.CPUMoE, p.WeightBytes, p.RAM)
		}
		if note := fmt.Sprintf("experts of %d of 12 layers run on the CPU", layers); !strings.Contains(strings.Join(p.Notes, " "), note) {
			t.Errorf("%d layers: the notes are %q", asked, p.Notes)
		}
		if placed := PlaceOffload(p.Program(m), p); len(placed.Program.Ops) != layers {
			t.Errorf("%d layers: a worker would run %d on the CPU", asked, len(placed.Program.Ops))
		}
	}
}

func TestAutoTakesTheFewestLayersAndEveryCard(t *testing.T) {
	m := shaped(t, sparse)
	for _, sizes := range [][]int64{{24}, {8}, {16, 16}} {
		p, err := Place(m, beside(64, cards(sizes...)), Options{CPUMoE: AutoCPUMoE})
		if err != nil || p.MaxModelLen < usefulContext || p.Split.Size() != len(sizes) || p.Device.CPU.Threads != 8/len(sizes) {
			t.Fatalf("cards of %v: %+v, %v", sizes, p, err)
		}
		if _, err := Place(m, beside(64, cards(sizes...)), Options{CPUMoE: p.CPUMoE - 1, MaxModelLen: usefulContext}); err == nil {
			t.Errorf("cards of %v: it took %d layers, and fewer fit", sizes, p.CPUMoE)
		}
	}
}

func TestExpertsThatDoNotFitAreRefusedWithTheWayOut(t *testing.T) {
	m := shaped(t, sparse)
	for _, c := range []struct {
		devices []Device
		layers  int
		says    string
	}{
		{beside(64, cards(24)), 0, "--n-cpu-moe 6"},
		{beside(20, cards(24)), 12, "GiB of RAM, and the free RAM is 20.0 GiB; it fits with --n-cpu-moe 6"},
		{beside(4, cards(24)), AutoCPUMoE, "the experts of 6 layers need 18."},
		{cards(24), 3, "--n-cpu-moe 3 needs the host's cores and RAM"},
		{cards(24), -2, "--n-cpu-moe -2 must be a number of layers, or auto"},
		{[]Device{idle(CPU, 99*gib)}, 3, "the whole model runs on the CPU"},
	} {
		if _, err := Across(m, c.devices, Options{CPUMoE: c.layers}); err == nil || !strings.Contains(err.Error(), c.says) {
			t.Errorf("got %v, want %s", err, c.says)
		}
	}
	dense, card := shaped(t, sixWide), beside(64, cards(80))
	if _, err := Place(dense, card, Options{CPUMoE: 2}); !errors.As(err, new(*OptionError)) {
		t.Errorf("a dense model got %v", err)
	}
	onCPU := []Device{{Kind: CPU, FreeBytes: 64 * gib, TotalBytes: 64 * gib, Threads: 4}}
	if p, err := Across(m, onCPU, Options{CPUMoE: 2, CPUMoEByDefault: true}); err != nil || p.CPUMoE != 0 {
		t.Errorf("a default, on the CPU: %v", err)
	}
	if _, err := Place(dense, card, Options{CPUMoE: AutoCPUMoE}); err != nil {
		t.Errorf("auto refused a dense model: %v", err)
	}
}
