package lifecycle

import (
	"fmt"
	"math"
	"slices"

	"github.com/llmd/llmd/daemon/config"
	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/ledger"
	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/plan"
)

func sameDevice(a, b plan.Device) bool {
	return a.Kind == b.Kind && a.Host == b.Host && a.UUID == b.UUID
}

func indexOf(devices []plan.Device, d plan.Device) int {
	return slices.IndexFunc(devices, func(other plan.Device) bool { return sameDevice(other, d) })
}

// distinct drops the devices that came before.
func distinct(devices []plan.Device) (each []plan.Device) {
	for _, d := range devices {
		if indexOf(each, d) < 0 {
			each = append(each, d)
		}
	}
	return each
}

// devicesOf lists each rank's.
func devicesOf(p *plan.Plan) (devices []plan.Device) {
	for _, part := range p.Parts() {
		devices = append(devices, part.Device)
	}
	return devices
}

// bytesOn sums the ranks that share a device.
func bytesOn(p *plan.Plan, d plan.Device) (bytes int64) {
	for _, part := range p.Parts() {
		if sameDevice(part.Device, d) {
			bytes += part.TotalBytes()
		}
	}
	return bytes
}

// askedRanks is 0 if the options leave the number open.
func askedRanks(o config.Options) int {
	if o.TensorParallelSize == 0 && o.PipelineParallelSize == 0 {
		return 0
	}
	return max(o.TensorParallelSize, 1) * max(o.PipelineParallelSize, 1)
}

// candidates returns the ways to place a model, among which the ledger chooses. devices are as
// the user listed them, or else all usable ones, and have all that could be made free.
func candidates(m *model.Model, devices []plan.Device, pools []ledger.Pool, o config.Options) (choices []placement, refusal error) {
	add := func(p placement, err error) {
		if err == nil {
			choices = append(choices, p)
		} else if refusal == nil {
			refusal = err
		}
	}
	if err := o.Plan().Validate(); err != nil {
		return nil, err
	}
	switch ranks, listed := askedRanks(o), len(o.GPUs); {
	case devices[0].Kind == plan.CPU:
		add(sizes(m, slices.Repeat(devices, max(ranks, 1)), o.Plan()))
		return choices, refusal
	case listed > 0 && (ranks == 0 || ranks == listed || len(distinct(devices)) < listed):
		add(sizes(m, devices, o.Plan()))
		return choices, refusal
	case ranks <= 1:
		for i := range devices {
			add(sizes(m, devices[i:i+1], o.Plan()))
		}
		if len(devices) > 1 && o.CPUMoE == plan.AutoCPUMoE { // further cards are faster than the CPU
			choices = slices.DeleteFunc(choices, func(p placement) bool { return p.whole.CPUMoE > 0 })
		}
		if len(choices) > 0 || len(devices) == 1 {
			return choices, refusal
		}
		refusal = nil
	}

	var vacant []plan.Device
	for i, d := range devices {
		if len(pools[i].Holders) == 0 {
			vacant = append(vacant, d)
		}
	}
	add(fixed(plan.Place(m, devices, o.Plan())))
	if len(vacant) > 1 && len(vacant) < len(devices) {
		add(fixed(plan.Place(m, vacant, o.Plan())))
	}
	return choices, refusal
}

// fixed is the placement of a plan whose cache never shrinks.
func fixed(p *plan.Plan, err error) (placement, error) { return placement{whole: p, least: p}, err }

// imagine plans for idle cards of the sizes that the user gave, beside any amount of RAM.
func imagine(m *model.Model, sizes []int64, o config.Options) (placement, error) {
	if o.Device == string(plan.CPU) || len(o.GPUs) > 0 {
		return placement{}, fault.InvalidArgument.In("cards", "--cards stands in for this machine's devices; leave out --gpus and --device cpu")
	}
	var cards []plan.Device
	for i, bytes := range sizes {
		name := fmt.Sprintf("a card of %.3g GiB", float64(bytes)/(1<<30))
		cards = append(cards, plan.Device{
			Kind: plan.CUDA, Name: name, Index: i, UUID: fmt.Sprint("imagined-", i), TotalBytes: bytes, FreeBytes: bytes,
			CPU: plan.HostCPU{FreeBytes: math.MaxInt64, Threads: 1},
		})
	}
	p, err := fixed(plan.Place(m, cards, o.Plan()))
	if err != nil {
		return p, classify(err, fault.Unsupported)
	}
	return p, nil
}
