package worker

import (
	"os"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/backend/cpu"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/schema/wire"
)

const workerName = "llmd-cpu"

// TestMain makes the test binary a CPU worker when it is run under that name.
func TestMain(m *testing.M) {
	if os.Args[0] == workerName {
		Main(cpu.Open)
	}
	os.Exit(m.Run())
}

func workerCommand(t *testing.T, args ...string) *exec.Cmd {
	self, err := os.Executable()
	must(t, err)
	cmd := exec.Command(self, args...)
	cmd.Args[0] = workerName
	cmd.Env = append(cmd.Environ(), "GORACE=atexit_sleep_ms=0")
	return cmd
}

// start runs a worker process, which must end with the given status once the daemon hangs up.
func start(t *testing.T, path string, p plan.Plan, status int) *daemon {
	conn, socket, err := wire.Pair()
	must(t, err)
	cmd, stderr := workerCommand(t), &strings.Builder{}
	cmd.ExtraFiles, cmd.Stderr = []*os.File{socket}, stderr
	must(t, cmd.Start())
	must(t, socket.Close())
	t.Cleanup(func() {
		if err := cmd.Wait(); cmd.ProcessState.ExitCode() != status {
			t.Errorf("the worker ended with %v, want status %d: %s", err, status, stderr)
		}
	})
	d := newDaemon(t, conn)
	d.load(path, p)
	return d
}

func TestAFailedLoadExitsWithAnError(t *testing.T) {
	if cause := start(t, t.TempDir(), tinyPlan(8, 16), 1).lastWords(); !strings.Contains(cause, "config.json") {
		t.Errorf("the cause is %q", cause)
	}
}

func TestRunningAWorkerByHand(t *testing.T) {
	for _, c := range []struct {
		args   []string
		status int
		want   string
	}{{[]string{"--version"}, 0, workerName + " "}, {[]string{"--help"}, 0, "llmctl load"}, {nil, 2, "llmctl load"}} {
		cmd := workerCommand(t, c.args...)
		if text, err := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != c.status || !strings.Contains(string(text), c.want) {
			t.Errorf("%v: %v, %q", c.args, err, text)
		}
	}
}

// mixedRequests use every way of sampling, and end around the edges of pages and of the context.
func mixedRequests() []*wire.Request {
	var requests []*wire.Request
	for i, length := range []int{17, 33, 48, tinyContext - 1} {
		prompt := make([]int32, length)
		for j := range prompt {
			prompt[j] = int32((i + 1) * (j + 3) * 37 % tinyVocab)
		}
		r := greedy(prompt, 50)
		r.Logprobs, r.Top, r.PromptLogprobs, r.PromptTop = true, i, i%2 == 1, 2
		if i > 0 {
			r.Sampling = wire.Sampling{
				Temperature: 0.8, TopK: 100, TopP: 0.9, MinP: 0.01, Seed: uint64(i),
				RepetitionPenalty: 1.3, FrequencyPenalty: 0.2, PresencePenalty: 0.1, Bias: []wire.Bias{{Token: 7, Value: 2}},
			}
		}
		requests = append(requests, r)
	}
	return requests
}

const (
	windowedModel, hybridModel, sandwichModel = "testdata/windowed", "testdata/hybrid", "testdata/sandwich"
	expertsModel, fusedModel                  = "testdata/experts", "testdata/fused"
)

func hybridPlan(pages, stepTokens int) plan.Plan {
	p := tinyPlan(pages, stepTokens)
	p.States = 24
	return p
}

// withTables makes plans with that many pages for each table.
func withTables(tables ...plan.Table) func(pages, stepTokens int) plan.Plan {
	return func(pages, stepTokens int) plan.Plan {
		p := tinyPlan(len(tables)*pages, stepTokens)
		p.Tables = tables
		return p
	}
}

func TestOutputIsBitIdenticalHoweverItIsScheduled(t *testing.T) {
	for path, fewPages := range map[string]int{tinyModel: 8, windowedModel: 6, hybridModel: 8, sandwichModel: 8, expertsModel: 8, fusedModel: 6} {
		t.Run(path, func(t *testing.T) {
			tinyPlan, cached := tinyPlan, int64(16+32)
			switch path {
			case hybridModel: // its snapshots stop short of a prompt's end
				tinyPlan, cached = hybridPlan, 32
			case windowedModel, fusedModel:
				tinyPlan = withTables(plan.Table{Window: 40}, plan.Table{Window: 40})
			case sandwichModel, expertsModel:
				tinyPlan = withTables(plan.Table{Window: 40}, plan.Table{Group: 1})
			}
			requests := mixedRequests()
			var alone []wire.Output
			roomy := start(t, path, tinyPlan(64, 256), 0)
			for i, r := range requests {
				roomy.add(uint64(i), r)
				o := roomy.finish(uint64(i))
				if o.Finish != wire.FinishLength || len(o.Logprobs) != min(50, tinyContext-len(r.Prompt)) || len(o.Logprobs[0].Top) != r.Top ||
					(r.PromptLogprobs && len(o.PromptLogprobs) != len(r.Prompt)-1) {
					t.Fatalf("request %d alone got %+v", i, o)
				}
				alone = append(alone, o)
			}
			matchAlone := func(how string, d *daemon, requests []*wire.Request, earlier []wire.Output) wire.Counters {
				const first = 100
				d.add(first, requests...)
				for i := range earlier {
					d.outputs[first+uint64(i)] = &earlier[i]
				}
				for i, want := range alone {
					got := d.finish(first + uint64(i))
					if got.CachedTokens = 0; !reflect.DeepEqual(got, want) {
						t.Errorf("%s, request %d got\n%+v, but alone\n%+v", how, i, got, want)
					}
				}
				return d.counters
			}

			if n := matchAlone("cached", roomy, requests, nil); n.CachedTokens != cached {
				t.Errorf("%d tokens were cached", n.CachedTokens)
			}
			matchAlone("batched", start(t, path, tinyPlan(64, 256), 0), requests, nil)
			matchAlone("chunked", start(t, path, tinyPlan(64, 7), 0), requests, nil)
			if n := matchAlone("preempted", start(t, path, tinyPlan(fewPages, 32), 0), requests, nil); n.Preemptions == 0 {
				t.Error("nothing was preempted")
			}
			resumed, earlier := halfway(requests, alone)
			matchAlone("resumed", start(t, path, tinyPlan(64, 32), 0), resumed, earlier)
		})
	}
}

// halfway returns the first half of each answer, and the requests that ask for the rest.
func halfway(requests []*wire.Request, answers []wire.Output) (resumed []*wire.Request, earlier []wire.Output) {
	for i, o := range answers {
		tokens, scored := len(o.Tokens)/2, len(o.PromptLogprobs)
		if tokens == 0 {
			scored /= 2
		}
		r := *requests[i]
		r.Output, r.PromptScored = o.Tokens[:tokens], scored
		resumed = append(resumed, &r)
		earlier = append(earlier, wire.Output{
			Tokens: o.Tokens[:tokens:tokens], Logprobs: o.Logprobs[:tokens:tokens], PromptLogprobs: o.PromptLogprobs[:scored:scored],
		})
	}
	return resumed, earlier
}
