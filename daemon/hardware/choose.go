package hardware

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/engine/plan"
)

// OrUseCPU ends every message about a card that cannot be used.
const OrUseCPU = "or run on the CPU with --device cpu"

// Wish is where the user wants a model.
type Wish struct {
	// Kind is empty for a card if there is one, else the CPU.
	Kind plan.Kind
	// GPUs, if set, holds the indexes of the cards to use. One may come several times.
	GPUs []int
}

// Chooser picks devices.
type Chooser struct {
	Inventory Inventory
	// Visible is the daemon's CUDA_VISIBLE_DEVICES, or nil if that is unset.
	Visible *string
}

// GPUs lists the cards; those that CUDA_VISIBLE_DEVICES leaves out have a Problem.
func (c Chooser) GPUs() ([]GPU, error) {
	gpus, err := c.Inventory.GPUs()
	if err != nil || c.Visible == nil {
		return gpus, err
	}
	gpus = slices.Clone(gpus)
	visible := map[int]bool{}
	for entry := range strings.SplitSeq(*c.Visible, ",") {
		entry = strings.TrimSpace(entry)
		i := slices.IndexFunc(gpus, func(g GPU) bool {
			return entry == strconv.Itoa(g.Index) || strings.HasPrefix(entry, "GPU-") && strings.HasPrefix(g.UUID, entry)
		})
		if i < 0 {
			break // as the driver does
		}
		visible[i] = true
	}
	for i := range gpus {
		if !visible[i] {
			gpus[i].Problem = fmt.Sprintf("the daemon's CUDA_VISIBLE_DEVICES=%q hides it", *c.Visible)
		}
	}
	return gpus, nil
}

// Choose returns the usable cards, in the wish's order or with the most free memory first.
// It returns the CPU only when asked to, when there is no card, or when all are hidden on purpose.
func (c Chooser) Choose(wish Wish) ([]plan.Device, error) {
	anywhere := wish.Kind == "" && len(wish.GPUs) == 0
	if wish.Kind == plan.CPU || anywhere && c.HidesAll() {
		return c.host()
	}
	gpus, err := c.GPUs()
	switch {
	case err != nil:
		return nil, fault.Unavailable.In("device", "%w; repair that, %s", err, OrUseCPU)
	case len(gpus) == 0 && anywhere:
		return c.host()
	case len(gpus) == 0:
		return nil, fault.Unavailable.In("device", "this machine has no NVIDIA card; run on the CPU with --device cpu")
	}
	var listed []GPU
	for _, index := range wish.GPUs {
		if index < 0 || index >= len(gpus) {
			return nil, fault.InvalidArgument.In("gpus", "there is no GPU %d; give --gpus a number from 0 to %d, as `llmctl status` lists them", index, len(gpus)-1)
		}
		listed = append(listed, gpus[index])
	}
	if listed != nil {
		gpus = listed
	}
	var beside plan.HostCPU
	if host, err := c.host(); err == nil { // only --n-cpu-moe needs it, and refuses without
		beside = plan.HostCPU{FreeBytes: host[0].FreeBytes, Threads: host[0].Threads}
	}
	var usable []plan.Device
	var problems []string
	for _, g := range gpus {
		if g.Problem == "" {
			usable = append(usable, plan.Device{
				Kind: plan.CUDA, Name: g.Name, Index: g.Index, UUID: g.UUID, TotalBytes: g.TotalBytes, FreeBytes: g.FreeBytes, Fabric: g.Fabric, CPU: beside,
			})
		} else {
			problems = append(problems, fmt.Sprintf("%v cannot be used: %s", g, g.Problem))
		}
	}
	if len(usable) == 0 || listed != nil && problems != nil {
		return nil, fault.Unavailable.In("device", "%s; use another card, %s", strings.Join(problems, "; "), OrUseCPU)
	}
	if listed == nil {
		slices.SortStableFunc(usable, func(a, b plan.Device) int { return cmp.Compare(b.FreeBytes, a.FreeBytes) })
	}
	return usable, nil
}

// HidesAll reports whether CUDA_VISIBLE_DEVICES asks for no card, in either customary way.
func (c Chooser) HidesAll() bool {
	return c.Visible != nil && (*c.Visible == "" || *c.Visible == "-1")
}

func (c Chooser) host() ([]plan.Device, error) {
	threads, err := plan.HostThreads()
	if err != nil {
		return nil, fault.Unavailable.Errorf("%w", err)
	}
	memory, err := c.Inventory.HostMemory()
	return []plan.Device{{Kind: plan.CPU, Name: "CPU", TotalBytes: memory.TotalBytes, FreeBytes: memory.FreeBytes, Threads: threads}}, err
}
