package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/llmd/llmd/ctl/client"
)

// test is one row of bench.
type test struct {
	row, work string
	// tokens is the context that it needs, which sizeFlags set.
	tokens    int
	sizeFlags string
	measure   func(context.Context) ([]sample, error)
	// warmUp, if set, takes the place of measure in the unmeasured runs.
	warmUp func(context.Context) ([]sample, error)
}

// sample is one figure from one run.
type sample struct {
	name, unit string
	value      float64
}

// result is one figure from all runs.
type result struct {
	Name    string    `json:"name"`
	Work    string    `json:"work"`
	Unit    string    `json:"unit"`
	Median  float64   `json:"median"`
	Min     float64   `json:"min"`
	Max     float64   `json:"max"`
	Samples []float64 `json:"samples"`
}

func (r *result) add(value float64) {
	r.Samples = append(r.Samples, value)
	sorted := slices.Sorted(slices.Values(r.Samples))
	last := len(sorted) - 1
	r.Min, r.Max, r.Median = sorted[0], sorted[last], (sorted[last/2]+sorted[(last+1)/2])/2
}

func formatWork(streams, prompt, output int) string {
	return fmt.Sprintf("%s x (%s in, %s out)", formatCount(streams), formatCount(prompt), formatCount(output))
}

func (b *bench) tests() []test {
	sized := func(row string, streams, prompt, output int, sizeFlags string, measure func(context.Context) ([]sample, error)) test {
		return test{row: row, work: formatWork(streams, prompt, output), tokens: prompt + output, sizeFlags: sizeFlags, measure: measure}
	}
	const streamFlags = "--stream-prompt-tokens or --output-tokens"
	mixed := sized(mixedRow, b.arrivals, b.arrivalTokens, 1, "--arrival-tokens or --stream-prompt-tokens", b.measureMixed)
	mixed.work += fmt.Sprintf(" beside %s streams", formatCount(b.mixedStreams))
	mixed.tokens = max(mixed.tokens, b.streamTokens+2)
	tests := []test{
		{row: "load", work: formatBytes(b.model.Plan.WeightBytes) + " of weights", measure: b.measureLoad},
		sized("decode", 1, b.shortTokens, b.outputTokens, "--output-tokens", b.measureDecode),
		sized("prefill", 1, b.prefillTokens, 1, "--prefill-tokens", b.measurePrefill),
		sized("ttft", 1, b.shortTokens, 1, "--short-prompt-tokens", b.measureFirstToken),
		sized("concurrency", b.streams, b.streamTokens, b.outputTokens, streamFlags, b.measureConcurrency),
		sized(httpRow, b.streams, b.streamTokens, b.outputTokens, streamFlags, b.measureHTTP),
		b.agent(), mixed,
	}
	for _, f := range b.floods {
		tests = append(tests, b.saturated(f))
	}
	return tests
}

func (b *bench) measureLoad(ctx context.Context) ([]sample, error) {
	if err := b.llmd.Unload(ctx, b.own.Name); err != nil {
		return nil, err
	}
	again := b.own
	again.Hub.Offline = true // asking the hub for news is no part of a load
	start := time.Now()
	_, err := b.llmd.Load(ctx, again)
	return []sample{{"load", "s", time.Since(start).Seconds()}}, err
}

func (b *bench) measureDecode(ctx context.Context) ([]sample, error) {
	t, idle, err := b.raceAndWatch(ctx, "decode", 1, b.shortTokens)
	if err != nil {
		return nil, err
	}
	rate, err := t.decodeRate()
	samples := []sample{
		{"decode", "tokens/s", rate},
		{"decode_bandwidth", "GB/s", rate * float64(b.model.Plan.WeightBytesPerToken) / 1e9},
	}
	if inRAM := b.model.Plan.RAMWeightBytesPerToken; inRAM > 0 {
		samples = append(samples, sample{"decode_ram_bandwidth", "GB/s", rate * float64(inRAM) / 1e9})
	}
	return append(samples, idle...), err
}

func (b *bench) measurePrefill(ctx context.Context) ([]sample, error) {
	t, err := b.race(ctx, b.record, 1, b.prefillTokens, 1)
	if err != nil {
		return nil, err
	}
	return []sample{{"prefill", "tokens/s", float64(b.prefillTokens) / t.allBegun().Seconds()}}, nil
}

func (b *bench) measureFirstToken(ctx context.Context) ([]sample, error) {
	t, err := b.race(ctx, b.record, 1, b.shortTokens, 1)
	if err != nil {
		return nil, err
	}
	return []sample{{"ttft", "ms", t.allBegun().Seconds() * 1000}}, nil
}

func (b *bench) measureConcurrency(ctx context.Context) ([]sample, error) {
	t, idle, err := b.raceAndWatch(ctx, "concurrency", b.streams, b.streamTokens)
	if err != nil {
		return nil, err
	}
	rate, err := t.decodeRate()
	return append([]sample{{"concurrency", "tokens/s", rate}, {"concurrency_end_to_end", "tokens/s", t.rateAfter(0)}}, idle...), err
}

// delivery is some tokens reaching the client, at a time since the start.
type delivery struct {
	at     time.Duration
	tokens int
}

// timeline holds each stream's deliveries, in order. None is empty.
type timeline [][]delivery

// allBegun returns when the last stream got its first token.
func (t timeline) allBegun() time.Duration {
	var latest time.Duration
	for _, stream := range t {
		latest = max(latest, stream[0].at)
	}
	return latest
}

// rateAfter returns the tokens delivered after a moment, over the time from
// then to the last of them; or 0 if there are none. The daemon gathers tokens, so
// a delivery that was gathered partly before the moment counts in proportion.
func (t timeline) rateAfter(moment time.Duration) float64 {
	tokens, end := 0.0, moment
	for _, stream := range t {
		var previous time.Duration
		for _, d := range stream {
			if d.at > moment {
				tokens += float64(d.tokens) * min(1, float64(d.at-moment)/float64(d.at-previous))
				end = max(end, d.at)
			}
			previous = d.at
		}
	}
	if tokens == 0 {
		return 0
	}
	return tokens / (end - moment).Seconds()
}

// decodeRate is the rate once every prompt has been prefilled.
func (t timeline) decodeRate() (float64, error) {
	rate := t.rateAfter(t.allBegun())
	if rate == 0 {
		return 0, errors.New("all tokens arrived at once, which leaves nothing to time; raise --output-tokens")
	}
	return rate, nil
}

// recorder runs one stream through a front.
type recorder func(ctx context.Context, req client.GenerateRequest, start time.Time) ([]delivery, error)

// race starts streams together, each on a new random prompt, and records their tokens.
func (b *bench) race(ctx context.Context, record recorder, streams, promptTokens, outputTokens int) (timeline, error) {
	requests := b.randomRequests(streams, promptTokens, outputTokens)
	return runTogether(ctx, record, requests, time.Now())
}

func (b *bench) randomRequests(streams, promptTokens, outputTokens int) []client.GenerateRequest {
	requests := make([]client.GenerateRequest, streams)
	for i := range requests {
		prompt := make([]int32, promptTokens)
		for j := range prompt {
			prompt[j] = rand.Int32N(int32(b.model.VocabSize))
		}
		requests[i] = client.GenerateRequest{
			Model: b.model.Name, Input: client.Input{TokenIDs: prompt},
			Sampling: b.sampling, MaxTokens: &outputTokens, IgnoreEOS: true,
		}
	}
	return requests
}

func runTogether(ctx context.Context, record recorder, requests []client.GenerateRequest, start time.Time) (timeline, error) {
	t := make(timeline, len(requests))
	group, groupCtx := errgroup.WithContext(ctx)
	for i, req := range requests {
		group.Go(func() (err error) {
			t[i], err = record(groupCtx, req, start)
			return err
		})
	}
	return t, group.Wait()
}

// record runs one stream, and checks that it did the work that will be credited.
func (b *bench) record(ctx context.Context, req client.GenerateRequest, start time.Time) ([]delivery, error) {
	return b.recordAndTell(ctx, req, start, func() {})
}

// recordAndTell calls begun at the first token.
func (b *bench) recordAndTell(ctx context.Context, req client.GenerateRequest, start time.Time, begun func()) ([]delivery, error) {
	var deliveries []delivery
	tokens := 0
	for chunk, err := range b.llmd.Generate(ctx, req) {
		switch {
		case err != nil:
			return nil, err
		case len(chunk.TokenIDs) > 0:
			deliveries = append(deliveries, delivery{time.Since(start), len(chunk.TokenIDs)})
			if tokens += len(chunk.TokenIDs); len(deliveries) == 1 {
				begun()
			}
		case chunk.Summary != nil && chunk.Summary.Usage.CachedTokens > 0:
			return nil, errCacheHit
		}
	}
	return deliveries, checkCount(tokens, *req.MaxTokens)
}

var errCacheHit = errors.New("a random prompt hit the prefix cache; load the model with --no-enable-prefix-caching")

func checkCount(tokens, asked int) error {
	if tokens != asked {
		return fmt.Errorf("a stream gave %d tokens in place of %d; read llmd's log", tokens, asked)
	}
	return nil
}
