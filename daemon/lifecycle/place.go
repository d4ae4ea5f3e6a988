package lifecycle

import (
	"errors"
	"slices"
	"strings"

	"github.com/llmd/llmd/daemon/config"
	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/hardware"
	"github.com/llmd/llmd/daemon/ledger"
	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/plan"
)

// placement is where a model would go, and which others would make room.
type placement struct {
	whole, least  *plan.Plan
	shrunk        bool
	shrink, evict []*Model
}

// devices measures those that a job's model may run on.
func (m *Manager) devices(j *job) ([]plan.Device, error) {
	wish := hardware.Wish{GPUs: j.options.GPUs}
	if j.options.Device != config.Auto {
		wish.Kind = plan.Kind(j.options.Device)
	} else if j.entry.OnGPU {
		wish.Kind = plan.CUDA
	}
	devices, err := m.config.Devices.Choose(wish)
	if _, field := fault.Of(err); field == "gpus" && j.entry.OnGPU { // its card was there before
		return nil, fault.Unavailable.In("device", "%w", err)
	}
	return devices, err
}

// place chooses a job's device and plan, and changes nothing.
func (m *Manager) place(j *job, files *checkpoint) (placement, error) {
	return m.decide(j, files, func(placement) error { return nil })
}

// decide chooses a placement, and calls act under m.mu, while the choice still holds.
func (m *Manager) decide(j *job, files *checkpoint, act func(placement) error) (placement, error) {
	for {
		devices, pools, departures, err := m.measure(func() ([]plan.Device, error) { return m.devices(j) }, j.slot)
		if err != nil {
			return placement{}, err
		}
		attainable := slices.Clone(devices)
		for i := range attainable {
			attainable[i].FreeBytes = pools[i].Attainable()
			attainable[i].CPU.FreeBytes += m.yieldingRAM(devices[i], j.slot)
		}
		choices, refusal := candidates(files.model, attainable, pools, j.options)
		if len(choices) == 0 {
			return placement{}, m.refuse(refusal, devices, j.slot)
		}
		if p, current, err := m.choose(j, devices, choices, departures, act); current {
			return p, err
		}
	}
}

// yieldingRAM returns what the experts of the models on a card would give back by making room on it.
func (m *Manager) yieldingRAM(card plan.Device, own *slot) (bytes int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, model := range m.residents {
		if model.isOn(card) && (model.slot == own || !model.slot.entry.Pin) {
			bytes += model.Plan.RAMOn(card.Host)
		}
	}
	return bytes
}

// choose is not current if the models have changed since the devices were measured.
func (m *Manager) choose(j *job, devices []plan.Device, choices []placement, departures int, act func(placement) error) (p placement, current bool, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	offers := make([]ledger.Offer, len(choices))
	for i, p := range choices {
		offers[i].Context = p.whole.MaxModelLen
		for _, d := range distinct(devicesOf(p.whole)) {
			offers[i].Claims = append(offers[i].Claims, p.claim(d, m.pool(devices[indexOf(devices, d)], j.slot), j.options))
		}
	}
	best, moves := ledger.Place(offers)
	if best < 0 || departures != m.departures {
		return p, false, nil
	}
	p = choices[best]
	p.shrunk = !moves.Whole
	for _, h := range moves.Shrink {
		p.shrink = append(p.shrink, m.residents[h.ID])
	}
	for _, h := range moves.Evict {
		p.evict = append(p.evict, m.residents[h.ID])
	}
	return p, true, act(p)
}

// sizes plans a model with its whole cache, and with one for a single context unless the user chose
// its size. A group's cache keeps its size, on which the cuts of its weights depend.
func sizes(m *model.Model, devices []plan.Device, options plan.Options) (placement, error) {
	if len(devices) > 1 || options.TensorParallel > 1 || options.PipelineParallel > 1 {
		return fixed(plan.Across(m, devices, options))
	}
	device := devices[0]
	whole, err := plan.New(m, device, options)
	if err != nil || options.KVCacheBytes > 0 || options.GPUMemoryUtilization > 0 || whole.CacheTokens <= whole.MaxModelLen {
		return placement{whole: whole, least: whole}, err
	}
	options.MaxModelLen, options.CPUMoE = whole.MaxModelLen, whole.CPUMoE
	options.KVCacheBytes = 1 + int64(float64(whole.CacheBytes)*float64(whole.MaxModelLen)/float64(whole.CacheTokens))
	small, err := plan.New(m, device, options)
	if tooSmall, ok := errors.AsType[*plan.DoesNotFitError](err); ok { // which comes with the smallest there is
		small = &tooSmall.Plan
	}
	if small == nil || small.CacheBytes >= whole.CacheBytes {
		return placement{whole: whole, least: whole}, nil
	}
	least := *whole
	least.Pages, least.States, least.CacheBytes, least.CacheTokens = small.Pages, small.States, small.CacheBytes, small.CacheTokens
	return placement{whole: whole, least: &least}, nil
}

// headroom is what a model of that size leaves free of a card, unless the user chose its size: a tenth of what it found.
func headroom(kind plan.Kind, bytes int64, options config.Options) int64 {
	if kind != plan.CUDA || options.KVCacheMemory > 0 || options.GPUMemoryUtilization > 0 {
		return 0
	}
	return bytes / 9
}

func (p placement) claim(device plan.Device, pool ledger.Pool, options config.Options) ledger.Claim {
	of := func(p *plan.Plan) int64 {
		bytes := bytesOn(p, device)
		return max(bytes, min(bytes+headroom(device.Kind, bytes, options), pool.Attainable()))
	}
	return ledger.Claim{Pool: pool, Need: ledger.Need{Whole: of(p.whole), Least: of(p.least)}}
}

// refuse adds to a plan's error the pinned models that are in the way.
func (m *Manager) refuse(err error, devices []plan.Device, own *slot) error {
	err = classify(err, fault.Unsupported)
	m.mu.Lock()
	defer m.mu.Unlock()
	var pinned []string
	for _, model := range m.residents {
		if slices.ContainsFunc(devices, model.isOn) && model.slot != own && model.slot.entry.Pin && !model.leaving {
			pinned = append(pinned, model.Name)
		}
	}
	if kind, _ := fault.Of(err); kind == fault.DoesNotFit && len(pinned) > 0 {
		slices.Sort(pinned)
		return kind.Errorf("%w; these are pinned there, and keep their memory until they are unloaded: %s", err, strings.Join(pinned, ", "))
	}
	return err
}

func (model *Model) isOn(device plan.Device) bool {
	return bytesOn(model.Plan, device) > 0
}

// measure returns devices whose free memory is really to be had, their pools, and the count of departures before.
func (m *Manager) measure(list func() ([]plan.Device, error), own *slot) (devices []plan.Device, pools []ledger.Pool, departures int, err error) {
	type tenant struct {
		*Model
		plan *plan.Plan
	}
	var tenants []tenant
	m.mu.Lock()
	for _, model := range m.residents {
		tenants = append(tenants, tenant{model, model.plan()})
	}
	departures = m.departures
	m.mu.Unlock()

	if devices, err = list(); err != nil {
		return nil, nil, 0, err
	}
	for i := range devices {
		d, unplanned := &devices[i], devices[i].TotalBytes
		for _, t := range tenants {
			pids := t.Runner.Status().PIDs
			for rank, part := range t.plan.Parts() {
				if !sameDevice(part.Device, *d) {
					continue
				}
				unplanned -= part.TotalBytes()
				// A card's memory is taken at load, and all but the weights is let go during a
				// recovery. RAM is taken only as it is touched. What is promised is not free.
				if pids == nil {
					d.FreeBytes -= part.TotalBytes() - part.WeightBytes
				} else if d.Kind == plan.CPU {
					d.FreeBytes -= max(0, part.TotalBytes()-hardware.Resident(pids[rank]))
				}
			}
		}
		d.FreeBytes = max(0, min(d.FreeBytes, unplanned))
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, d := range devices {
		pools = append(pools, m.pool(d, own))
	}
	return devices, pools, departures, nil
}

// pool describes a measured device to the ledger, for a newcomer to a slot. The caller holds m.mu.
func (m *Manager) pool(device plan.Device, own *slot) ledger.Pool {
	pool := ledger.Pool{Total: device.TotalBytes, Free: device.FreeBytes}
	for _, model := range m.residents {
		if model.isOn(device) {
			since, idle := model.idleSince()
			bytes := bytesOn(model.plan(), device)
			pool.Holders = append(pool.Holders, ledger.Holder{
				ID: model.id, Bytes: bytes, Spare: bytes - bytesOn(model.least, device), LastUsed: since,
				Pinned: model.slot.entry.Pin, Busy: !idle, Leaving: model.leaving, Replaced: model.slot == own,
			})
		}
	}
	return pool
}
