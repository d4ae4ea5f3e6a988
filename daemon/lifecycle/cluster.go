package lifecycle

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/llmd/llmd/daemon/config"
	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/hosts"
	"github.com/llmd/llmd/daemon/runner"
	"github.com/llmd/llmd/engine/plan"
)

// stageHosts is shown until every host has joined.
const stageHosts = "waiting for the other hosts"

// spansHosts reports whether a job's model is the one that several hosts serve.
func (m *Manager) spansHosts(j *job) bool { return m.cluster.On() && !j.borrows }

// checkAlone refuses a second model, as the other hosts have the files of one.
func (m *Manager) checkAlone(j *job) error {
	if err := j.options.Plan().Validate(); err != nil {
		return classify(err, fault.Unsupported)
	}
	if ranks, nodes := askedRanks(j.options), m.cluster.Nodes; ranks%nodes != 0 {
		return fault.InvalidArgument.In("options", "%d ranks cannot be shared equally by --nnodes %d; use --tensor-parallel-size %d --pipeline-parallel-size %d, or leave both out",
			ranks, nodes, max(ranks/nodes, 1), nodes)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range m.slots {
		if s == j.slot && s.model != nil || s != j.slot && (s.model != nil || s.job != nil) {
			return fault.Unsupported.Errorf("this daemon serves %q together with other hosts, and takes no other load; start the hosts again with the model that you want", s.entry.Name)
		}
	}
	return nil
}

func (m *Manager) hostConfig(j *job, files *checkpoint) (hosts.Config, error) {
	digests, err := files.held.Fingerprint(files.model.GGUF)
	options := j.options.Plan()
	options.CPUMoEByDefault = false // hosts may have the number from different places
	return hosts.Config{Cluster: m.cluster, Log: j.log, Holdings: hosts.Holdings{
		Version: m.config.Version, Files: digests, Dummy: j.options.LoadFormat == config.Dummy, Options: options,
	}}, err
}

// lead returns the Leader for those holdings. Hosts that joined with others must join again.
func (m *Manager) lead(c hosts.Config) (_ *hosts.Leader, err error) {
	leader := m.leader.Load()
	if leader != nil && reflect.DeepEqual(leader.Holdings, c.Holdings) {
		return leader, nil
	} else if leader != nil {
		leader.Close()
	}
	leader, err = hosts.Lead(c)
	m.leader.Store(leader)
	return leader, err
}

// placeOnHosts gives each host the same number of ranks. Only a client's own load waits for the hosts.
func (m *Manager) placeOnHosts(ctx context.Context, j *job, files *checkpoint) (placement, error) {
	c, err := m.hostConfig(j, files)
	if err != nil {
		return placement{}, err
	}
	leader, err := m.lead(c)
	if err != nil {
		return placement{}, err
	} else if j.asked && leader.Missing() != nil {
		j.progress(Progress{Stage: stageHosts})
		err = leader.Await(ctx)
	}
	if err == nil {
		err = cmp.Or(leader.Missing(), m.awaitDepartures(ctx))
	}
	offers := make([][]plan.Device, c.Nodes)
	if err == nil {
		offers[0], err = m.devices(j)
	}
	for host := 1; err == nil && host < c.Nodes; host++ {
		offers[host], err = leader.Survey(ctx, host)
	}
	if err != nil {
		return placement{}, err
	}
	devices, options, err := shareOut(offers, j.options)
	if err != nil {
		return placement{}, err
	}
	p, err := fixed(plan.Across(files.model, devices, options.Plan()))
	if err != nil {
		return p, classify(err, fault.Unsupported)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	j.placed = true
	return p, nil
}

// shareOut returns a device for each rank, from what each host offers. With neither size
// given, a host is a stage, and its cards share the stage's layers.
func shareOut(offers [][]plan.Device, o config.Options) (devices []plan.Device, _ config.Options, _ error) {
	fewest := len(slices.MinFunc(offers, func(a, b []plan.Device) int { return len(a) - len(b) }))
	if askedRanks(o) == 0 {
		o.TensorParallelSize, o.PipelineParallelSize = fewest, len(offers)
	}
	each := askedRanks(o) / len(offers)
	for host, offer := range offers {
		switch kind := offer[0].Kind; {
		case kind != offers[0][0].Kind:
			return nil, o, fault.InvalidArgument.In("device", "host %d would run on %s and host 0 on %s; give all the same --device", host, kind, offers[0][0].Kind)
		case kind == plan.CPU:
			offer = slices.Repeat(offer, each)
		case len(offer) < each:
			return nil, o, fault.InvalidArgument.In("options", "each host needs %d cards for %d ranks, and host %d has %d; use --tensor-parallel-size %d --pipeline-parallel-size %d",
				each, askedRanks(o), host, len(offer), fewest, len(offers))
		}
		devices = append(devices, offer[:each]...)
	}
	return devices, o, nil
}

// following is the job of a host other than 0.
type following struct {
	*hosts.Follower
	// plan is the latest from host 0. It is guarded by Manager.mu.
	plan *plan.Plan
}

// follow runs the ranks that host 0 gives this one. The job ends only in an error.
func (m *Manager) follow(ctx context.Context, j *job, files *checkpoint) error {
	c, err := m.hostConfig(j, files)
	if err != nil {
		return err
	}
	f := &following{Follower: &hosts.Follower{Config: c, Devices: func() ([]plan.Device, error) { return m.devices(j) }}}
	f.Hire = func(encoded []byte) (*runner.Crew, error) {
		model := &Model{log: j.log, options: j.options, files: files.held}
		if err := json.Unmarshal(encoded, &model.Plan); err != nil {
			return nil, err
		} else if m.programs[model.Plan.Device.Kind] == nil {
			return nil, fmt.Errorf("there is no worker for %.20q", model.Plan.Device.Kind)
		}
		spec, err := m.spec(model, files.view.Path, c.Rank)
		m.mu.Lock()
		defer m.mu.Unlock()
		f.plan = model.Plan
		return runner.NewCrew(spec, c.Rank), err
	}
	m.mu.Lock()
	j.following = f
	m.mu.Unlock()
	return f.Follow(ctx)
}

// describe fills in a status with this host's part. The caller holds Manager.mu.
func (f *following) describe(status *Status) {
	now := f.Status()
	if now.Absence != nil {
		status.State, status.Failure = Waiting, now.Absence.Error()
	} else if f.plan == nil {
		return
	}
	for _, rank := range slices.Sorted(maps.Keys(now.Workers)) {
		part := f.plan.Parts()[min(rank, f.plan.Split.Size()-1)]
		status.Workers = append(status.Workers, Worker{now.Workers[rank], rank, part.Device})
		status.MemoryBytes += part.TotalBytes()
	}
	if status.Plan = f.plan; now.Absence == nil && len(now.Workers) == f.plan.Split.Size()/f.Nodes {
		status.State = Ready
	}
}
