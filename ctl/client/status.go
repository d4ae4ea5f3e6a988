package client

import (
	"context"
	"time"

	"capnproto.org/go/capnp/v3"

	"github.com/llmd/llmd/schema"
)

// Status is the daemon at one moment.
type Status struct {
	Version       string        `json:"version"`
	PID           int           `json:"pid"`
	UptimeSeconds float64       `json:"uptime_seconds"`
	Models        []ModelStatus `json:"models"`
	GPUs          []GPU         `json:"gpus"`
	// Notes say, for example, why no card is listed.
	Notes []string `json:"notes"`
	// Problems has a sentence on each thing that is wrong now. A healthy daemon has none.
	Problems []string `json:"problems"`
	// MayManage tells whether this user may load and unload.
	MayManage bool `json:"may_manage"`
	// ConfigPath is the file that [Client.Reload] reads. It need not exist.
	ConfigPath string `json:"config_path"`
	// HTTPAddress is where the HTTP APIs listen, as "IP:PORT". It is empty while they are off.
	HTTPAddress string `json:"http_address,omitempty"`
}

// State is a stage in a model's life. Later daemons may have more.
type State string

// The states.
const (
	StateLoading    State = schema.StateLoading
	StateReady      State = schema.StateReady
	StateUnloading  State = schema.StateUnloading
	StateFailed     State = schema.StateFailed
	StateRecovering State = schema.StateRecovering // its worker is being replaced, and requests pause
	StateStandby    State = schema.StateStandby    // it holds no memory, and loads on first use
	StateWaiting    State = schema.StateWaiting    // it loads when a GPU or a host can be used again
)

// ModelStatus is one model. Until it has loaded, only the Name and Source of its
// ModelInfo are certain to be set.
type ModelStatus struct {
	ModelInfo
	State State `json:"state"`
	// Failure says why the state is StateFailed or StateWaiting.
	Failure string `json:"failure,omitempty"`
	// Restarts counts how often its workers were replaced.
	Restarts int `json:"restarts"`
	// Running counts the requests in the batch, and Waiting those in the queue.
	Running int      `json:"running"`
	Waiting int      `json:"waiting"`
	Workers []Worker `json:"workers"`
	// CacheTokensUsed is the part of Plan.CacheTokens that requests hold.
	CacheTokensUsed int `json:"cache_tokens_used"`
	// Usage is summed over its requests since the load.
	Usage Usage `json:"usage"`
	// LastFault is nil if no worker has failed.
	LastFault *Fault `json:"last_fault"`
	// TokensPerSecond is the output of the last few seconds, and PromptTokensPerSecond the input.
	TokensPerSecond       float64 `json:"tokens_per_second"`
	PromptTokensPerSecond float64 `json:"prompt_tokens_per_second"`
	// Preemptions counts how often a request gave up its pages to another.
	Preemptions int `json:"preemptions"`
	// MemoryBytes is what it holds now, with any model that it is replacing.
	MemoryBytes uint64 `json:"memory_bytes"`
	Pinned      bool   `json:"pinned"`
	// KeepAliveSeconds is nil if no idle time puts it on standby.
	KeepAliveSeconds *float64 `json:"keep_alive_seconds"`
	// IdleSeconds is 0 while it has requests.
	IdleSeconds float64 `json:"idle_seconds"`
	// Incoming is the source of a model that is loading to replace this one.
	Incoming string `json:"incoming,omitempty"`
	// Aliases are further names that requests may use.
	Aliases []string `json:"aliases,omitempty"`
	// GPUBusySeconds is the time in steps since the load, by the card's own clock, and GPUStalledSeconds
	// the time between steps while there were requests to run. Both are 0 on the CPU.
	GPUBusySeconds    float64 `json:"gpu_busy_seconds,omitempty"`
	GPUStalledSeconds float64 `json:"gpu_stalled_seconds,omitempty"`
}

// Fault is the failure of a worker.
type Fault struct {
	Time time.Time `json:"time"`
	// Cause includes the worker's last words.
	Cause string `json:"cause"`
	// RecoverySeconds is how long a new worker took to be ready, or 0 until then.
	RecoverySeconds float64 `json:"recovery_seconds"`
}

// Worker is a process that runs a model.
type Worker struct {
	PID int `json:"pid"`
	// Device is "cpu", or "cuda:" and the card's number.
	Device string `json:"device"`
	Rank   int    `json:"rank,omitempty"`
	// Host is the --node-rank of its machine, whose PID it is.
	Host int `json:"host,omitempty"`
}

// GPU is one of the host's cards.
type GPU struct {
	Index             int    `json:"index"`
	Name              string `json:"name"`
	UUID              string `json:"uuid"`
	ComputeCapability string `json:"compute_capability"`
	TotalBytes        uint64 `json:"total_bytes"`
	FreeBytes         uint64 `json:"free_bytes"`
	// ModelBytes is the part of the used memory that llmd's models have planned.
	ModelBytes uint64 `json:"model_bytes"`
	Driver     string `json:"driver"`
	// Problem says why no model can run on it.
	Problem string `json:"problem,omitempty"`

	// These are nil where the card does not report them.
	Utilization        *float64 `json:"utilization"` // from 0 to 1
	TemperatureCelsius *float64 `json:"temperature_celsius"`
	PowerWatts         *float64 `json:"power_watts"`
	PowerLimitWatts    *float64 `json:"power_limit_watts"`
	ECCErrors          *int64   `json:"ecc_errors"` // uncorrected, since the driver loaded

	// Xids are the latest since the daemon started, oldest first.
	Xids []Xid `json:"xids"`
}

// Xid is an error that NVIDIA's driver reported. Any program on the card may have caused it.
type Xid struct {
	Code    int       `json:"code"`
	Time    time.Time `json:"time"`
	Meaning string    `json:"meaning"`
}

// Status lists the models and the cards.
func (c *Client) Status(ctx context.Context) (*Status, error) {
	answer, release := c.daemon.Status(ctx, nil)
	return await(ctx, answer.Future, release, func(s capnp.Struct) *Status {
		status := unwrap(must(schema.Daemon_status_Results(s).Result()))
		return &Status{
			Version:       must(status.Version()),
			PID:           int(status.Pid()),
			UptimeSeconds: status.UptimeSeconds(),
			Models:        decodeList(must(status.Models()), decodeModelStatus),
			GPUs:          decodeList(must(status.Gpus()), decodeGPU),
			Notes:         decodeTexts(must(status.Notes())),
			Problems:      decodeTexts(must(status.Problems())),
			MayManage:     status.MayManage(),
			ConfigPath:    must(status.ConfigPath()),
			HTTPAddress:   must(status.HttpAddress()),
		}
	})
}

func decodeModelStatus(s schema.ModelStatus) ModelStatus {
	model := ModelStatus{
		ModelInfo: decodeModelInfo(must(s.Info())),
		State:     State(must(s.State())),
		Failure:   must(s.Failure()),
		Restarts:  int(s.Restarts()),
		Running:   int(s.Running()),
		Waiting:   int(s.Waiting()),
		Workers: decodeList(must(s.Workers()), func(w schema.Worker) Worker {
			return Worker{PID: int(w.Pid()), Device: must(w.Device()), Rank: int(w.Rank()), Host: int(w.Host())}
		}),
		CacheTokensUsed:       int(s.CacheTokensUsed()),
		Usage:                 decodeUsage(must(s.Usage())),
		TokensPerSecond:       s.TokensPerSecond(),
		PromptTokensPerSecond: s.PromptTokensPerSecond(),
		Preemptions:           int(s.Preemptions()),
		MemoryBytes:           s.MemoryBytes(),
		Pinned:                s.Pinned(),
		KeepAliveSeconds:      decodeOptional(must(s.KeepAliveSeconds())),
		IdleSeconds:           s.IdleSeconds(),
		GPUBusySeconds:        s.GpuBusySeconds(),
		GPUStalledSeconds:     s.GpuStalledSeconds(),
		Incoming:              must(s.Incoming()),
		Aliases:               decodeTexts(must(s.Aliases())),
	}
	if f := must(s.LastFault()); s.HasLastFault() {
		model.LastFault = &Fault{Time: decodeTime(f.UnixSeconds()), Cause: must(f.Cause()), RecoverySeconds: f.RecoverySeconds()}
	}
	return model
}

func decodeGPU(s schema.Gpu) GPU {
	return GPU{
		Index:              int(s.Index()),
		Name:               must(s.Name()),
		UUID:               must(s.Uuid()),
		ComputeCapability:  must(s.ComputeCapability()),
		TotalBytes:         s.TotalBytes(),
		FreeBytes:          s.FreeBytes(),
		ModelBytes:         s.ModelBytes(),
		Driver:             must(s.Driver()),
		Problem:            must(s.Problem()),
		Utilization:        decodeOptional(must(s.Utilization())),
		TemperatureCelsius: decodeOptional(must(s.TemperatureCelsius())),
		PowerWatts:         decodeOptional(must(s.PowerWatts())),
		PowerLimitWatts:    decodeOptional(must(s.PowerLimitWatts())),
		ECCErrors:          decodeOptional(must(s.EccErrors())),
		Xids: decodeList(must(s.Xids()), func(x schema.Xid) Xid {
			return Xid{Code: int(x.Code()), Time: decodeTime(x.UnixSeconds()), Meaning: must(x.Meaning())}
		}),
	}
}
