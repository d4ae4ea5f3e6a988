package rpcfront

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/llmd/llmd/daemon/access"
	"github.com/llmd/llmd/daemon/hardware"
	"github.com/llmd/llmd/daemon/lifecycle"
	"github.com/llmd/llmd/schema"
)

// Status takes none of the user's quota of requests, so a health check works under any load.
func (s *session) Status(_ context.Context, call schema.Daemon_status) error {
	return reply(call.AllocResults, s.policy.Check(s.user, access.Generate), func(c *codec, r schema.StatusResult) {
		report := s.models.Report()
		build(c, r.NewOk, func(to schema.Status) {
			c.note(to.SetVersion(s.version))
			to.SetPid(uint32(os.Getpid()))
			to.SetUptimeSeconds(time.Since(s.started).Seconds())
			buildList(c, to.NewModels, report.Models, (*codec).putModelStatus)
			buildList(c, to.NewGpus, report.GPUs, (*codec).putGPU)
			c.putTexts(to.NewNotes, report.Notes)
			c.putTexts(to.NewProblems, report.Problems)
			to.SetMayManage(s.policy.Check(s.user, access.Manage) == nil)
			c.note(to.SetConfigPath(s.models.Config().SettingsPath))
			if s.HTTPAddress != nil {
				c.note(to.SetHttpAddress(s.HTTPAddress()))
			}
		})
	})
}

func (c *codec) putModelStatus(to schema.ModelStatus, m lifecycle.Status) {
	n := m.Counters
	build(c, to.NewInfo, func(to schema.ModelInfo) { c.putInfo(to, m.Info) })
	c.note(to.SetState(string(m.State)))
	c.note(to.SetFailure(m.Failure))
	c.note(to.SetIncoming(m.Incoming))
	c.putTexts(to.NewAliases, m.Aliases)
	to.SetRestarts(uint32(n.Restarts))
	to.SetRunning(uint32(n.Running))
	to.SetWaiting(uint32(n.Waiting))
	to.SetCacheTokensUsed(uint64(m.CacheTokensUsed))
	to.SetTokensPerSecond(n.OutputRate)
	to.SetPromptTokensPerSecond(n.PromptRate)
	to.SetPreemptions(uint64(n.Preemptions))
	to.SetGpuBusySeconds(n.Busy.Seconds())
	to.SetGpuStalledSeconds(n.Stalled.Seconds())
	to.SetMemoryBytes(uint64(m.MemoryBytes))
	to.SetPinned(m.Pinned)
	to.SetIdleSeconds(m.Idle.Seconds())
	if m.KeepAlive != nil {
		c.putFloat(to.NewKeepAliveSeconds, new(m.KeepAlive.Seconds()))
	}
	buildList(c, to.NewWorkers, m.Workers, func(c *codec, to schema.Worker, w lifecycle.Worker) {
		to.SetPid(uint32(w.PID))
		c.note(to.SetDevice(lifecycle.DeviceName(w.Device)))
		to.SetRank(uint32(w.Rank))
		to.SetHost(uint32(w.Device.Host))
	})
	build(c, to.NewUsage, func(to schema.Usage) {
		to.SetPromptTokens(uint64(n.Prompt))
		to.SetCachedTokens(uint64(n.Cached))
		to.SetCompletionTokens(uint64(n.Output))
	})
	if last := n.LastFault; last.Cause != "" {
		build(c, to.NewLastFault, func(to schema.Fault) {
			to.SetUnixSeconds(unixSeconds(last.At))
			c.note(to.SetCause(last.Cause))
			to.SetRecoverySeconds(last.Recovery.Seconds())
		})
	}
}

func (c *codec) putGPU(to schema.Gpu, g lifecycle.GPU) {
	to.SetIndex(uint32(g.Index))
	c.note(to.SetName(g.Name))
	c.note(to.SetUuid(g.UUID))
	c.note(to.SetComputeCapability(fmt.Sprintf("%d.%d", g.Major, g.Minor)))
	c.note(to.SetDriver(g.Driver))
	c.note(to.SetProblem(g.Problem))
	to.SetTotalBytes(uint64(g.TotalBytes))
	to.SetFreeBytes(uint64(g.FreeBytes))
	to.SetModelBytes(uint64(g.ModelBytes))
	c.putFloat(to.NewUtilization, g.Utilization)
	c.putFloat(to.NewTemperatureCelsius, g.Celsius)
	c.putFloat(to.NewPowerWatts, g.Watts)
	c.putFloat(to.NewPowerLimitWatts, g.WattsLimit)
	if g.ECCErrors != nil {
		build(c, to.NewEccErrors, func(to schema.OptionalInt) { to.SetValue(*g.ECCErrors) })
	}
	buildList(c, to.NewXids, g.Xids, func(c *codec, to schema.Xid, x hardware.Xid) {
		to.SetCode(uint32(x.Code))
		to.SetUnixSeconds(unixSeconds(x.At))
		c.note(to.SetMeaning(x.Meaning()))
	})
}

func (c *codec) putFloat(allocate func() (schema.OptionalFloat, error), value *float64) {
	if value != nil {
		build(c, allocate, func(to schema.OptionalFloat) { to.SetValue(*value) })
	}
}

func unixSeconds(t time.Time) float64 { return float64(t.UnixMicro()) / 1e6 }
