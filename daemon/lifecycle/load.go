package lifecycle

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/llmd/llmd/daemon/config"
	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/hardware"
	"github.com/llmd/llmd/daemon/hub"
	"github.com/llmd/llmd/daemon/runner"
	"github.com/llmd/llmd/engine/check"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/schema"
	"github.com/llmd/llmd/schema/wire"
)

// stageWaiting is shown while another load has the turn.
const stageWaiting = "waiting for another load"

func (m *Manager) dryRun(ctx context.Context, j *job, cards []int64) (_ Info, err error) {
	m.mu.Lock()
	j.slot = m.slots[j.entry.Name]
	j.options, err = m.optionsOf(j.entry)
	m.mu.Unlock()
	if err != nil {
		return Info{}, err
	}
	files, err := m.open(ctx, j, (*hub.Client).Headers)
	if err != nil {
		return Info{}, err
	}
	defer files.close()
	if err := files.checkTokenizer(); err != nil {
		return Info{}, err
	}
	var p placement
	if len(cards) > 0 {
		j.options.Device = strings.Replace(j.options.Device, config.Auto, string(plan.CUDA), 1)
		p, err = imagine(files.model, cards, j.options)
	} else {
		p, err = m.place(j, files)
	}
	if err != nil {
		return Info{}, err
	}
	model := m.describe(j, files, p)
	if others := namesOf(p.evict); len(others) > 0 {
		return model.info().withNote("To make room, a load would first unload " + strings.Join(others, ", ") + "."), nil
	}
	return model.info(), nil
}

// load publishes the model before it gives up its turn, so that the next load counts its memory.
func (m *Manager) load(ctx context.Context, j *job) (*Model, error) {
	// A machine that cannot run the model should say so before a download.
	devices, err := m.devices(j)
	if err == nil && m.spansHosts(j) {
		err = m.checkAlone(j)
	}
	if err != nil {
		return nil, err
	}
	kind := devices[0].Kind
	if _, err := m.programs[kind].Locate(); err != nil {
		return nil, missingWorker(m.programs[kind].Path, devices[0])
	}
	j.log.Info().Str("source", j.entry.Source).Msg("loading a model")
	files, err := m.weights(ctx, j)
	if err != nil {
		return nil, err
	}
	defer files.close()
	if m.spansHosts(j) && m.cluster.Rank > 0 {
		return nil, m.follow(ctx, j, files)
	}

	if len(m.turns[kind]) > 0 {
		j.progress(Progress{Stage: stageWaiting})
	}
	select {
	case m.turns[kind] <- struct{}{}:
		defer func() { <-m.turns[kind] }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	var p placement
	if m.spansHosts(j) {
		p, err = m.placeOnHosts(ctx, j, files)
	} else {
		p, err = m.makeRoom(ctx, j, files, kind)
	}
	if err != nil {
		return nil, err
	}

	model := m.describe(j, files, p)
	if others := namesOf(slices.DeleteFunc(p.evict, func(other *Model) bool { return other.slot == j.slot })); len(others) > 0 {
		model.Info = model.withNote("To make room, it put " + strings.Join(others, ", ") + " on standby.")
	}
	model.files, files.held = files.held, nil
	if err = files.view.Explain(m.start(ctx, j, files, model)); err == nil {
		err = m.publish(ctx, j, model)
	}
	if err != nil {
		model.close(err)
		return nil, err
	}
	return model, nil
}

func namesOf(models []*Model) (names []string) {
	for _, model := range models {
		names = append(names, model.Name)
	}
	return names
}

// describe returns a model that has a plan, and nothing else yet.
func (m *Manager) describe(j *job, files *checkpoint, p placement) *Model {
	model := &Model{
		Info: Info{
			Name: j.entry.Name, Source: j.entry.Source, Architecture: files.model.Family, Vocab: files.model.Vocab,
			Plan: p.whole, Notes: slices.Concat(files.snapshot.Notes, p.whole.Notes),
		},
		EOS: slices.Clone(files.model.EOS), Defaults: files.model.Defaults, MaxContext: files.model.MaxContext,
		manager: m, log: j.log, options: j.options, commit: files.snapshot.Commit, least: p.least, shrunk: p.shrunk, gone: make(chan struct{}),
	}
	model.released.L = &m.mu
	if j.options.Device == config.Auto && m.config.Devices.HidesAll() {
		model.Info = model.withNote("It runs on the CPU because the daemon's CUDA_VISIBLE_DEVICES hides every card.")
	}
	return model
}

// start reads the tokenizer while the worker reads the weights.
func (m *Manager) start(ctx context.Context, j *job, files *checkpoint, model *Model) error {
	spec, err := m.spec(model, files.view.Path, 0)
	if err != nil {
		return err
	}
	probe := make(chan []int32, 1)
	if model.Plan.Lossy() {
		spec.Probe = func() []int32 { return <-probe }
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		defer close(probe)
		err := model.readText(files.model, spec.Load.Dummy)
		if err == nil && spec.Probe != nil && model.Tokenizer != nil {
			tokens, _ := model.Tokenizer.Encode(check.Text, true) // the check makes some up if there are none
			probe <- slices.DeleteFunc(tokens, model.isForeign)
		}
		return err
	})
	group.Go(func() (err error) {
		model.Runner, err = runner.Start(ctx, spec, func(p wire.Progress) {
			j.progress(Progress{Stage: p.Stage, Done: p.Done, Total: p.Total, InBytes: p.Stage == schema.StageReadingWeights})
		})
		return err
	})
	if err := group.Wait(); err != nil {
		return err
	}
	ready := model.Runner.Ready
	model.Kernels, model.Notes = ready.Kernels, append(model.Notes, ready.Notes...)
	model.EOS = slices.DeleteFunc(model.EOS, model.isForeign)
	if ready.Quality != nil {
		return json.Unmarshal(ready.Quality, &model.Quality)
	}
	return nil
}

// isForeign reports a token that the tokenizer or the config knows, and the weights do not.
func (model *Model) isForeign(id int32) bool { return id < 0 || int(id) >= model.Vocab }

// spec describes a model's workers, as one of its hosts sees them.
func (m *Manager) spec(model *Model, path string, host int) (spec runner.Spec, err error) {
	spec = runner.Spec{
		Program: m.programs[model.Plan.Device.Kind], Timing: m.config.Timing, Log: model.log,
		Load:    wire.Load{Path: path, Dummy: model.options.LoadFormat == config.Dummy},
		Changed: model.reviewNow, Reopen: model.reopen,
	}
	var inspectors []func(error) (bool, error)
	for _, device := range devicesOf(model.Plan) {
		rank := runner.Rank{Host: device.Host, Env: slices.Clip(m.config.Env)}
		if device.Host > 0 && host == 0 {
			spec.Hosts = m.leader.Load()
		} else if device.Kind == plan.CUDA && device.Host == host {
			rank.Env, inspectors = append(rank.Env, "CUDA_VISIBLE_DEVICES="+device.UUID), append(inspectors, m.inspector(device))
		}
		spec.Ranks = append(spec.Ranks, rank)
	}
	spec.Inspect = func(death error) (intact bool, lost error) {
		intact = true
		for _, inspect := range inspectors {
			sound, err := inspect(death)
			intact, lost = intact && sound, cmp.Or(lost, err)
		}
		return intact, lost
	}
	spec.Load.Plan, err = json.Marshal(model.plan())
	return spec, err
}

func (model *Model) reopen(readsWeights bool) (path string, done func(), err error) {
	if readsWeights {
		if err := model.files.CheckWeights(); err != nil {
			return "", nil, err
		}
	}
	view, err := model.files.View()
	return view.Path, view.Close, err
}

// inspector returns a runner.Spec.Inspect that distrusts a card's memory after each new ECC error.
func (m *Manager) inspector(device plan.Device) func(error) (bool, error) {
	eccErrors := func() (int64, error) {
		gpus, err := m.config.Devices.GPUs()
		i := slices.IndexFunc(gpus, func(g hardware.GPU) bool { return g.UUID == device.UUID && !g.Lost })
		switch {
		case err != nil:
			return 0, fault.Unavailable.In("device", "GPU %d (%s) is lost: %w; the model comes back when it does", device.Index, device.Name, err)
		case i < 0:
			return 0, fault.Unavailable.In("device", "GPU %d (%s) is lost; the model comes back when it does", device.Index, device.Name)
		case gpus[i].ECCErrors == nil:
			return 0, nil
		}
		return *gpus[i].ECCErrors, nil
	}
	known, _ := eccErrors() // if the card is lost, the load finds out
	return func(death error) (intact bool, err error) {
		before := known
		known, err = eccErrors()
		return known == before && !strings.Contains(death.Error(), "ECC"), err
	}
}

func missingWorker(program string, device plan.Device) error {
	if device.Kind == plan.CUDA {
		return fault.Unavailable.Errorf("there is a GPU (%s), but the CUDA worker %s is missing; install the CUDA toolkit and run `make build`, %s", device.Name, program, hardware.OrUseCPU)
	}
	return fault.Unavailable.Errorf("the CPU worker %s is missing; run `make build`, and keep the workers beside llmd", program)
}
