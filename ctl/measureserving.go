package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

const saturatedRow, mixedRow = "saturated", "mixed"

// flood is many requests of one size, offered at once.
type flood struct{ requests, prompt, output int }

func parseFlood(text string) (f flood, err error) {
	_, err = fmt.Sscanf(strings.ToLower(text)+"\n", "%dx%d/%d\n", &f.requests, &f.prompt, &f.output)
	if err != nil || min(f.requests, f.prompt, f.output) < 1 || f.requests > maxBenchStreams || max(f.prompt, f.output) > 1<<24 {
		return f, fmt.Errorf("write REQUESTSxIN/OUT, as in 2048x128/128, with at most %s requests", formatCount(maxBenchStreams))
	}
	return f, nil
}

// saturated follows TensorRT-LLM's method: all output tokens over the whole time, prefill and the last stragglers included.
func (b *bench) saturated(f flood) test {
	run := func(f flood, name string) func(context.Context) ([]sample, error) {
		return func(ctx context.Context) ([]sample, error) {
			t, err := b.race(ctx, b.record, f.requests, f.prompt, f.output)
			return []sample{{name, "tokens/s", t.rateAfter(0)}}, err
		}
	}
	name := fmt.Sprintf("%s_%d_%d", saturatedRow, f.prompt, f.output)
	return test{
		row: saturatedRow, work: formatWork(f.requests, f.prompt, f.output), tokens: f.prompt + f.output, sizeFlags: "--floods",
		measure: run(f, name),
		// A whole run can take a minute. This one reaches the same batch sizes.
		warmUp: run(flood{min(f.requests, b.model.Plan.MaxNumSeqs), min(f.prompt, 16), min(f.output, 16)}, name),
	}
}

// measureMixed prefills a queue of long prompts alone, and then beside streams that are decoding.
func (b *bench) measureMixed(ctx context.Context) ([]sample, error) {
	if seats := b.model.Plan.MaxNumSeqs; b.mixedStreams >= seats {
		return nil, fmt.Errorf("%d streams leave no seat for a prompt among %d; lower --mixed-streams, or raise --max-num-seqs", b.mixedStreams, seats)
	}
	alone, err := b.race(ctx, b.record, b.arrivals, b.arrivalTokens, 1)
	if err != nil {
		return nil, err
	}
	var from, to time.Duration
	streams, err := b.whileDecoding(ctx, func(ctx context.Context, start time.Time) error {
		requests := b.randomRequests(b.arrivals, b.arrivalTokens, 1)
		from = time.Since(start)
		t, err := runTogether(ctx, b.record, requests, start)
		if err == nil {
			to = t.allBegun()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	gaps := streams.gaps(from, to)
	tokens := float64(b.arrivals * b.arrivalTokens)
	return []sample{
		{"mixed_gap_p99", "ms", percentile(gaps, 99).Seconds() * 1000},
		{"mixed_gap_median", "ms", percentile(gaps, 50).Seconds() * 1000},
		{"mixed_prefill", "tokens/s", tokens / (to - from).Seconds()},
		{"mixed_prefill_share", "% of the rate alone", 100 * alone.allBegun().Seconds() / (to - from).Seconds()},
	}, nil
}

// whileDecoding calls work once every stream has begun. Each stream stops at its first token after that call.
func (b *bench) whileDecoding(ctx context.Context, work func(ctx context.Context, start time.Time) error) (timeline, error) {
	requests := b.randomRequests(b.mixedStreams, b.streamTokens, b.model.Plan.MaxModelLen-b.streamTokens)
	t, begun, done := make(timeline, len(requests)), make(chan struct{}, len(requests)), make(chan struct{})
	group, ctx := errgroup.WithContext(ctx)
	start := time.Now()
	for i, req := range requests {
		group.Go(func() error {
			announce := sync.OnceFunc(func() { begun <- struct{}{} })
			for chunk, err := range b.llmd.Generate(ctx, req) {
				if err != nil {
					return err
				} else if len(chunk.TokenIDs) == 0 {
					continue
				}
				last := isClosed(done)
				t[i] = append(t[i], delivery{time.Since(start), len(chunk.TokenIDs)})
				if announce(); last {
					return nil
				}
			}
			return errors.New("a stream filled the context before the prompts were done; lower --arrivals, or raise --max-model-len")
		})
	}
	group.Go(func() error {
		defer close(done)
		for range requests {
			select {
			case <-begun:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		return work(ctx, start)
	})
	return t, group.Wait()
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// gaps returns, in rising order, every wait between two deliveries that overlaps a span of time.
// Tokens that arrive together share one wait, as their reader sees it.
func (t timeline) gaps(from, to time.Duration) (gaps []time.Duration) {
	for _, stream := range t {
		for i, d := range stream[1:] {
			if before := stream[i].at; d.at > from && before < to {
				gaps = append(gaps, d.at-before)
			}
		}
	}
	slices.Sort(gaps)
	return gaps
}

func percentile(sorted []time.Duration, percent float64) time.Duration {
	return sorted[int(math.Ceil(percent*float64(len(sorted))/100))-1]
}
