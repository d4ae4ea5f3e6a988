// Package lifecycle loads, swaps, evicts and unloads models, and says which one a name means.
//
// A name is a slot, which outlives the models that serve under it. A job loads one
// model for a slot. A model that has left its slot stays resident until its requests
// have ended. One lock guards all three, and is never held over I/O.
package lifecycle

import (
	"cmp"
	"context"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/llmd/llmd/daemon/config"
	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/hardware"
	"github.com/llmd/llmd/daemon/hosts"
	"github.com/llmd/llmd/daemon/hub"
	"github.com/llmd/llmd/daemon/runner"
	"github.com/llmd/llmd/daemon/state"
	"github.com/llmd/llmd/daemon/store"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/schema"
)

// Config is what a Manager needs from its surroundings.
type Config struct {
	// WorkerDir holds llmd-cpu and llmd-cuda, and Env is their environment.
	WorkerDir string
	Env       []string
	Devices   hardware.Chooser
	Hub       *hub.Client
	Store     store.Store
	// StateDir holds the state file.
	StateDir string
	// ReadSettings reads the config file at SettingsPath.
	ReadSettings func() (config.File, error)
	SettingsPath string
	Timing       runner.Timing
	// Retry is the first pause before a model looks for its GPU again. Other pauses are multiples of it.
	Retry time.Duration
	Log   zerolog.Logger
	// Version is the daemon's, which other hosts must have too.
	Version string
}

// Manager holds a daemon's models.
type Manager struct {
	config   Config
	programs map[plan.Kind]*runner.Program
	// turns lets one load at a time measure and fill each kind of memory.
	turns map[plan.Kind]chan struct{}
	// life ends when the Manager takes no more work, and tasks is all that goes on in the background.
	life    context.Context
	end     context.CancelCauseFunc
	tasks   sync.WaitGroup
	changed chan struct{}
	// cluster is the config's at the start, and leader is set once host 0 listens for the others.
	cluster config.Cluster
	leader  atomic.Pointer[hosts.Leader]

	// saving orders the writes of the state file, which is nil if it cannot be had.
	saving    sync.Mutex
	stateFile *state.File
	reloading sync.Mutex

	mu        sync.Mutex
	settings  config.File
	slots     map[string]*slot
	residents map[uint64]*Model
	lastID    uint64
	// departures counts the models whose memory has been freed.
	departures int
	// These are sentences for the status, or empty.
	stateNote, stateProblem, settingsProblem string
}

// slot is a name in use.
type slot struct {
	// entry says what to load. Until known is set, that has never succeeded and is not stored.
	entry state.Model
	known bool
	// model takes the name's requests. While it is nil, they are waiters.
	model   *Model
	waiters []chan<- grant
	job     *job
	// unloaded is set during an unload, and closed after it.
	unloaded chan struct{}
	// stale says that the config's declaration has changed, and unapplied why it did not take effect.
	stale     bool
	unapplied error

	// failure is why the model is not loaded, for the failures-th time in a row.
	// Until retryAt, requests get it. timer makes the next attempt.
	failure  error
	failures int
	retryAt  time.Time
	timer    *time.Timer
	// last holds the figures of the latest model, as they were when it left.
	last runner.Status
}

// NewManager returns a Manager that has begun to load the models of the state file
// and of the config.
func NewManager(c Config, settings config.File) *Manager {
	m := &Manager{
		config: c, programs: map[plan.Kind]*runner.Program{}, turns: map[plan.Kind]chan struct{}{}, changed: make(chan struct{}, 1),
		settings: settings, cluster: settings.Cluster, slots: map[string]*slot{}, residents: map[uint64]*Model{},
	}
	m.life, m.end = context.WithCancelCause(context.Background())
	for _, kind := range []plan.Kind{plan.CPU, plan.CUDA} {
		m.programs[kind], m.turns[kind] = &runner.Program{Path: filepath.Join(c.WorkerDir, "llmd-"+string(kind))}, make(chan struct{}, 1)
		_, _ = m.programs[kind].Locate() // one that is missing is looked for again at a load
	}
	m.restore()
	return m
}

// Config returns what the Manager was made with.
func (m *Manager) Config() Config { return m.config }

var errShutdown = fault.Unavailable.Errorf("the daemon is shutting down; try again when it is back")

func errUnloaded(name string) error {
	return fault.Unavailable.Errorf("the model %q was unloaded; load it again", name)
}

// Load returns when the model is ready; the end of ctx abandons the load. To load
// what a name already means changes only its pin and keep-alive. Anything else
// takes the name over once it is ready. progress must not block, and is not called
// after the return.
func (m *Manager) Load(ctx context.Context, request LoadRequest, progress func(Progress)) (Info, error) {
	entry, err := m.entry(request)
	if err != nil {
		return Info{}, err
	}
	j := &job{entry: entry, hub: request.Hub, progress: progress, asked: true}
	if request.DryRun {
		return m.dryRun(ctx, j, request.Cards)
	} else if len(request.Cards) > 0 {
		return Info{}, fault.InvalidArgument.In("cards", "--cards describes cards that need not exist, so it goes with --dry-run")
	}
	for {
		busy, err := m.claim(ctx, j, request.Name != "")
		if err != nil {
			return Info{}, err
		} else if busy == nil {
			<-j.done
			return j.info, j.err
		}
		if err := await(ctx, busy); err != nil {
			return Info{}, err
		}
	}
}

// claim starts a job on its name, or returns what to wait for before trying again.
func (m *Manager) claim(ctx context.Context, j *job, named bool) (busy <-chan struct{}, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	name := j.entry.Name
	s := m.slots[name]
	switch clash := m.checkNames(j.entry); {
	case m.life.Err() != nil:
		return nil, errShutdown
	case clash != nil:
		return nil, clash
	case s == nil && len(m.slots) >= config.MaxModels:
		return nil, fault.LimitExceeded.Errorf("the daemon has %d models, which is the limit; unload one", config.MaxModels)
	case s == nil:
		s = &slot{entry: j.entry}
		m.slots[name] = s
	case s.unloaded != nil:
		return s.unloaded, nil
	case !named && m.origin(s.entry.Source) != m.origin(j.entry.Source) && s.failure == nil:
		return nil, fault.AlreadyExists.In("name", "the name %q is in use for %s; give --name %[1]q to replace that model, or another --name to load both", name, m.origin(s.entry.Source))
	case s.job != nil:
		return s.job.done, nil
	}
	m.begin(ctx, s, j)
	return nil, nil
}

// Unload refuses the model's new requests, ends its load, and returns when its memory
// is free. Its other requests finish, unless now is set.
func (m *Manager) Unload(ctx context.Context, name string, now bool) error {
	m.mu.Lock()
	s, err := m.find(name, "name")
	if err != nil {
		m.mu.Unlock()
		return err
	}
	m.unload(s, now)
	unloaded := s.unloaded
	m.mu.Unlock()
	return await(ctx, unloaded)
}

// unload forgets a model, or puts one of the config's on standby. The caller holds m.mu.
func (m *Manager) unload(s *slot, now bool) {
	name := s.entry.Name
	pending := m.vacate(s, errUnloaded(name), now)
	if s.unloaded != nil {
		return
	}
	s.unloaded = make(chan struct{})
	m.tasks.Go(func() {
		m.save()
		for _, event := range pending {
			<-event
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.slots, name)
		if declared, ok := m.settings.Models[name]; ok {
			m.slots[name] = &slot{entry: entryOf(name, declared, s.entry), known: true}
			if s.stale {
				m.redeclare(m.slots[name])
			}
		}
		close(s.unloaded)
		m.announce()
	})
}

// vacate ends all that goes on under a name, and returns what to wait for. The caller holds m.mu.
func (m *Manager) vacate(s *slot, cause error, now bool) (pending []<-chan struct{}) {
	s.settle(nil, cause)
	s.clearFailure()
	if s.job != nil {
		s.job.cancel(cause)
		pending = append(pending, s.job.done)
	}
	for _, model := range m.residents {
		if model.slot == s {
			m.retire(model)
			pending = append(pending, model.gone)
			if now {
				m.tasks.Go(func() { model.Runner.Stop(cause) })
			}
		}
	}
	return pending
}

// Close refuses new work, lets running requests finish until ctx ends, fails the rest,
// and returns when every worker has gone. The state file stays as it was.
func (m *Manager) Close(ctx context.Context) {
	for _, now := range []bool{false, true} {
		m.mu.Lock()
		m.end(errShutdown)
		var pending []<-chan struct{}
		for _, s := range m.slots {
			pending = append(pending, m.vacate(s, errShutdown, now)...)
		}
		m.mu.Unlock()
		for _, event := range pending {
			_ = await(ctx, event) // the second round ends what is left
		}
	}
	m.tasks.Wait()
	if leader := m.leader.Load(); leader != nil {
		leader.Close()
	}
	for _, program := range m.programs {
		program.Close()
	}
	m.saving.Lock()
	defer m.saving.Unlock()
	if m.stateFile != nil {
		_ = m.stateFile.Close() // each save was synced
		m.stateFile = nil
	}
}

// Changed has a value whenever the list of models, or the state of one, may have changed.
func (m *Manager) Changed() <-chan struct{} { return m.changed }

func (m *Manager) announce() {
	select {
	case m.changed <- struct{}{}:
	default:
	}
}

func (m *Manager) find(name, field string) (*slot, error) {
	switch s := cmp.Or(m.named(name), m.named(schema.TrimHubHost(name))); {
	case m.life.Err() != nil:
		return nil, errShutdown
	case s != nil:
		return s, nil
	case len(m.slots) == 0:
		return nil, fault.NotFound.In(field, "no model is loaded; load one with `llmctl load MODEL`")
	}
	return nil, fault.NotFound.In(field, "no model is called %.200q; the known ones are %s", name, m.names())
}

func await(ctx context.Context, event <-chan struct{}) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
