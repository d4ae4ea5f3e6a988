package lifecycle

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/hardware"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/schema"
)

// The driver may show memory as used for a moment after its last user has gone.
const settleChecks, settlePause = 100, 20 * time.Millisecond

// makeRoom places a job's model, and returns when its memory is free. The caller has the turn.
func (m *Manager) makeRoom(ctx context.Context, j *job, files *checkpoint, kind plan.Kind) (placement, error) {
	if err := m.awaitDepartures(ctx); err != nil {
		return placement{}, err
	}
	p, err := m.decide(j, files, func(p placement) error {
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case p.whole.Device.Kind != kind:
			return fault.Unavailable.Errorf("a card came or went during the load; see `llmctl status`, and load again")
		case !j.mayEvict() && slices.ContainsFunc(p.evict, func(other *Model) bool { return !other.leaving }):
			return errNoRoom
		}
		j.placed = true
		m.announce()
		for _, other := range p.evict {
			if other.slot == j.slot {
				m.retire(other)
			} else {
				m.standBy(other, j.entry.Name+" needs the room")
			}
		}
		return nil
	})
	if err != nil {
		return p, err
	}
	made := len(p.shrink)+len(p.evict) > 0
	if made {
		j.progress(Progress{Stage: schema.StageMakingRoom})
	}
	for _, other := range p.shrink {
		m.resize(other, true)
	}
	for _, other := range p.evict {
		if err := await(ctx, other.gone); err != nil {
			return p, err
		}
	}
	return m.confirm(j, files, p, made)
}

// awaitDepartures waits for the models that have nothing left to do but go, as their memory cannot be measured meanwhile.
func (m *Manager) awaitDepartures(ctx context.Context) error {
	var going []*Model
	m.mu.Lock()
	for _, model := range m.residents {
		if _, idle := model.idleSince(); idle && model.leaving {
			going = append(going, model)
		}
	}
	m.mu.Unlock()
	for _, model := range going {
		if err := await(ctx, model.gone); err != nil {
			return err
		}
	}
	return nil
}

// confirm measures the devices again. If the room is not there after all, it plans for what is.
func (m *Manager) confirm(j *job, files *checkpoint, p placement, made bool) (placement, error) {
	inForce := p.whole
	if p.shrunk {
		inForce = p.least
	}
	for checks := 0; ; checks++ {
		devices, err := m.measureAgain(p.whole)
		if err != nil {
			return p, err
		}
		lacksRoom := func(d plan.Device) bool {
			return d.FreeBytes < bytesOn(inForce, d) || d.CPU.FreeBytes < inForce.RAMOn(d.Host)
		}
		if !slices.ContainsFunc(devices, lacksRoom) {
			p.whole.Device.FreeBytes, p.least.Device.FreeBytes = devices[0].FreeBytes, devices[0].FreeBytes
			for rank := range p.whole.Ranks {
				p.whole.Ranks[rank].Device.FreeBytes = devices[rank].FreeBytes
			}
			return p, nil
		} else if !made || checks == settleChecks {
			again, err := sizes(files.model, devices, j.options.Plan())
			if again.evict = p.evict; err != nil {
				return p, m.refuse(err, devices, j.slot)
			}
			return again, nil
		}
		time.Sleep(settlePause)
	}
}

// measureAgain returns the device of each of a plan's ranks, with the memory that is free now.
func (m *Manager) measureAgain(p *plan.Plan) ([]plan.Device, error) {
	wish := hardware.Wish{Kind: p.Device.Kind}
	for _, d := range devicesOf(p) {
		wish.GPUs = append(wish.GPUs, d.Index)
	}
	devices, _, _, err := m.measure(func() ([]plan.Device, error) { return m.config.Devices.Choose(wish) }, nil)
	if wish.Kind == plan.CPU {
		devices = slices.Repeat(devices, p.Split.Size())
	}
	return devices, err
}

// resize gives a model its smallest cache, or its whole one. The caller has the turn.
func (m *Manager) resize(model *Model, shrunk bool) {
	m.mu.Lock()
	model.shrunk, model.sized = shrunk, time.Now()
	p := model.plan()
	m.mu.Unlock()
	encoded, err := json.Marshal(p)
	if err == nil {
		err = model.Runner.Resize(encoded)
	}
	if err == nil { // else the model has gone, which frees its memory too
		model.log.Info().Int("cache_tokens", p.CacheTokens).Msg("resized the cache")
	}
}

// growCaches gives models their whole caches back, as far as there is room. Busy ones too: they
// need it most, and have little to compute again. The caller holds m.mu.
func (m *Manager) growCaches(kind plan.Kind) {
	for _, model := range m.residents {
		if model.shrunk && !model.leaving && model.Plan.Device.Kind == kind && m.life.Err() == nil {
			m.tasks.Go(func() { m.grow(model) })
		}
	}
}

func (m *Manager) grow(model *Model) {
	turn := m.turns[model.Plan.Device.Kind]
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
	case <-model.gone:
		return
	}
	devices, err := m.measureAgain(model.Plan) // a model that can shrink has one
	bytes := model.Plan.TotalBytes()
	fits := err == nil && devices[0].FreeBytes >= bytes-model.least.TotalBytes()+headroom(devices[0].Kind, bytes, model.options)
	m.mu.Lock()
	wanted := model.shrunk && !model.leaving
	m.mu.Unlock()
	if fits && wanted {
		m.resize(model, false)
	}
}
