package main

import (
	"context"
	"encoding/json"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/llmd/llmd/ctl/internal/fake"
	"github.com/llmd/llmd/schema"
)

func TestRatesLeaveOutThePrefill(t *testing.T) {
	const s = time.Second
	streams := timeline{
		{{1 * s, 1}, {3 * s, 3}, {5 * s, 4}}, // half of the last four were made before the other began
		{{4 * s, 1}, {5 * s, 3}, {6 * s, 1}},
	}
	rate, err := streams.decodeRate()
	if begun, whole := streams.allBegun(), streams.rateAfter(0); begun != 4*s || rate != 6.0/2 || err != nil || whole != 13.0/6 {
		t.Errorf("all began at %v; the rate from then is %v, %v, and overall %v", begun, rate, err, whole)
	}
	if rate, err := (timeline{{{s, 128}}}).decodeRate(); err == nil {
		t.Errorf("one delivery gave a rate of %v", rate)
	}
}

func TestMedianAndSpread(t *testing.T) {
	var r result
	for i, median := range []float64{9, 5, 2, 3} {
		if r.add([]float64{9, 1, 2, 4}[i]); r.Median != median {
			t.Errorf("the median of %v is not %v", r.Samples, r.Median)
		}
	}
	if r.Min != 1 || r.Max != 9 {
		t.Errorf("got %+v", r)
	}
}

// counting gives the tokens that were asked for, less some, one at a time.
func counting(less int64) *fake.Daemon {
	return &fake.Daemon{Answer: func(_ context.Context, req schema.GenerateRequest, write func(...fake.Output) error) error {
		limit, err := req.MaxTokens()
		for i := less; i < limit.Value() && err == nil; i++ {
			err = write(fake.Output{TokenIDs: []int32{1}})
		}
		return err
	}}
}

func TestBenchLoadsMeasuresAndUnloads(t *testing.T) {
	daemon := start(t, counting(0))
	got := llmctl(t.Context(), "bench shape/config.json --runs 2 --output-tokens 4 --prefill-tokens 50 --streams 9 --json", "")
	var report benchReport
	if err := json.Unmarshal([]byte(got.stdout), &report); err != nil {
		t.Fatalf("%+v: %v", got, err)
	}
	var names []string
	for _, r := range report.Results {
		if names = append(names, r.Name); len(r.Samples) != 2 || r.Min <= 0 {
			t.Errorf("got %+v", r)
		}
	}
	if want := strings.Fields("load decode decode_bandwidth prefill ttft concurrency concurrency_end_to_end"); !slices.Equal(names, want) {
		t.Fatalf("got the rows %q", names)
	}
	if perToken := report.Results[2].Median / report.Results[1].Median; math.Abs(perToken-3) > 1e-9 {
		t.Errorf("a token reads %v GB, and the plan says 3", perToken)
	}
	wantParts(t, strings.Join(report.Notes, "\n"), "Only 8 of the 9 streams")

	calls := daemon.Calls()
	wantParts(t, calls[0], `/shape/config.json"`, `loadFormat = "dummy"`)
	wantParts(t, calls[len(calls)-1], `unload(name = "`+report.Model.Name)
	distinct := map[string]bool{}
	for _, call := range calls {
		if strings.HasPrefix(call, "generate") {
			distinct[call] = true
			wantParts(t, call, "tokenIds = [", "temperature = (value = 0.8)", "topP = (value = 0.95)", "ignoreEos = true")
		}
	}
	if want := (1 + 2) * (1 + 1 + 1 + 9); len(distinct) != want {
		t.Errorf("%d distinct prompts, want %d", len(distinct), want)
	}
}

func TestBenchCreditsNoWorkThatWasNotDone(t *testing.T) {
	daemon := counting(1)
	daemon.Models = []string{"tiny"}
	start(t, daemon)
	got := llmctl(t.Context(), "bench --rows decode --output-tokens 4", "")
	wantParts(t, got.stderr, "3 tokens in place of 4")
	if calls := daemon.Calls(); got.status != exitFailure || len(calls) != 1 {
		t.Errorf("got %+v; the user's model must stay loaded, after %q", got, calls)
	}
}

func TestAnInterruptedBenchUnloadsItsModel(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	daemon := start(t, &fake.Daemon{Answer: func(ctx context.Context, _ schema.GenerateRequest, _ func(...fake.Output) error) error {
		interrupt()
		<-ctx.Done()
		return ctx.Err()
	}})
	got := llmctl(ctx, "bench org/tiny --rows decode", "")
	if calls := daemon.Calls(); got.status != exitInterrupted || !strings.HasPrefix(calls[len(calls)-1], "unload") {
		t.Errorf("got %+v after %q", got, calls)
	}
}

func TestGapsAreThoseThatOverlapThePrompts(t *testing.T) {
	streams := timeline{{{1, 1}, {2, 1}, {12, 3}, {15, 1}, {35, 1}, {99, 1}}, {{9, 1}, {30, 1}, {80, 1}}}
	gaps := streams.gaps(10, 30)
	if !slices.Equal(gaps, []time.Duration{3, 10, 20, 21}) || percentile(gaps, 99) != 21 || percentile(gaps, 50) != 10 {
		t.Errorf("got the gaps %d", gaps)
	}
}

func TestFloodsAreParsedWhole(t *testing.T) {
	if f, err := parseFlood("30X1000/128"); f != (flood{30, 1000, 128}) || err != nil {
		t.Errorf("got %+v, %v", f, err)
	}
	for _, text := range []string{"", "128/128", "3x4/5/6", "3x4/5k", "0x4/5", "3x-4/5", "10001x4/5"} {
		if f, err := parseFlood(text); err == nil {
			t.Errorf("%q gave %+v", text, f)
		}
	}
}

func TestSaturatedOffersEveryRequestAfterAShortWarmUp(t *testing.T) {
	daemon := counting(0)
	daemon.Models = []string{"tiny"}
	start(t, daemon)
	got := llmctl(t.Context(), "bench --rows saturated --floods 11x20/17,2x5/1 --runs 1", "")
	wantParts(t, got.stdout, "saturated_20_17", "11 x (20 in, 17 out)", "saturated_5_1")
	calls := strings.Join(daemon.Calls(), "\n")
	if whole, short := strings.Count(calls, "maxTokens = (value = 17)"), strings.Count(calls, "maxTokens = (value = 16)"); whole != 11 || short != 8 {
		t.Errorf("%d whole requests and %d short ones, in %s", whole, short, calls)
	}
}
