package worker

import (
	"encoding/json"
	"testing"

	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/quant"
	"github.com/llmd/llmd/schema/wire"
)

const (
	tinyModel   = "testdata/tiny"
	tinyVocab   = 1003
	tinyContext = 128
)

func tinyPlan(pages, stepTokens int) plan.Plan {
	return plan.Plan{
		Device: plan.Device{Kind: plan.CPU, Threads: 2},
		Limits: plan.Limits{MaxModelLen: tinyContext, MaxSeqs: 4, MaxStepTokens: stepTokens, MaxQueries: 7},
		DType:  quant.BF16, CacheDType: quant.BF16, Pages: pages, Tables: plan.Tables{{}}, CacheTokens: pages * step.PageSize, PrefixCaching: true,
	}
}

func greedy(prompt []int32, maxTokens int) *wire.Request {
	return &wire.Request{Prompt: prompt, MaxTokens: maxTokens, Sampling: wire.Sampling{TopP: 1, RepetitionPenalty: 1}}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// daemon plays the daemon's part, and joins up each request's outputs.
type daemon struct {
	*wire.Conn
	t        *testing.T
	outputs  map[uint64]*wire.Output
	counters wire.Counters
}

func newDaemon(t *testing.T, conn *wire.Conn) *daemon {
	t.Cleanup(func() { _ = conn.Close() }) // many tests hang up themselves
	return &daemon{Conn: conn, t: t, outputs: map[uint64]*wire.Output{}}
}

func (d *daemon) load(path string, p plan.Plan) {
	d.t.Helper()
	encoded, err := json.Marshal(p)
	must(d.t, err)
	must(d.t, d.Send(&wire.Load{Path: path, Dummy: true, Plan: encoded}))
}

func (d *daemon) command(commands ...wire.Command) {
	d.t.Helper()
	must(d.t, d.Send(&wire.Batch{Commands: commands}))
}

// add sends requests in one batch, with ids from first on.
func (d *daemon) add(first uint64, requests ...*wire.Request) {
	d.t.Helper()
	var commands []wire.Command
	for i, r := range requests {
		id := first + uint64(i)
		commands, d.outputs[id] = append(commands, wire.Command{ID: id, Request: r}), &wire.Output{}
	}
	d.command(commands...)
}

func (d *daemon) receive() wire.Message {
	d.t.Helper()
	m, err := d.Receive()
	must(d.t, err)
	if report, ok := m.(*wire.Report); ok {
		d.counters = report.Counters
		for _, o := range report.Outputs {
			all := d.outputs[o.ID]
			if all.Finish != wire.Unfinished {
				d.t.Fatalf("%+v follows the request's end", o)
			}
			all.Tokens = append(all.Tokens, o.Tokens...)
			all.Logprobs = append(all.Logprobs, o.Logprobs...)
			all.PromptLogprobs = append(all.PromptLogprobs, o.PromptLogprobs...)
			all.CachedTokens, all.Finish, all.Error = o.CachedTokens, o.Finish, o.Error
		}
	}
	return m
}

func (d *daemon) until(done func() bool) {
	d.t.Helper()
	for !done() {
		if failed, ok := d.receive().(*wire.Failed); ok {
			d.t.Fatalf("the worker failed: %s", failed.Cause)
		}
	}
}

func (d *daemon) finish(id uint64) wire.Output {
	d.t.Helper()
	d.until(func() bool { return d.outputs[id].Finish != wire.Unfinished })
	return *d.outputs[id]
}

func (d *daemon) lastWords() string {
	d.t.Helper()
	for {
		if failed, ok := d.receive().(*wire.Failed); ok {
			return failed.Cause
		}
	}
}
