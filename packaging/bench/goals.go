package main

import (
	"fmt"
	"strings"
)

// The probes of the machine itself.
var (
	cardBandwidth = probe{subject{engine: kernels}, job{row: "Limit/read"}, "bandwidth"}
	cardHalves    = probe{subject{engine: kernels}, job{row: "Limit/bfloat16"}, "arithmetic_16bit"}
	cardBytes     = probe{subject{engine: kernels}, job{row: "Limit/fp8_e4m3"}, "arithmetic_fp8"}
	hostBandwidth = probe{subject{engine: kernels, cpu: true}, job{row: "membw"}, "bandwidth"}
)

// limit returns the best figure that the machine allows, or 0 if that is not known.
type limit func(r *report, p probe) float64

func peakBandwidth(r *report, p probe) float64 {
	if p.subject.readsRAM() {
		return r.figure(hostBandwidth).Median
	}
	return r.figure(cardBandwidth).Median
}

func peakArithmetic(r *report, p probe) float64 {
	// A card without fp8 products multiplies such weights in 16 bits. A failure leaves the limit unknown.
	if fp8 := r.figure(cardBytes); (fp8.Median > 0 || fp8.Failure != "") && strings.HasPrefix(p.subject.format, "fp8") {
		return fp8.Median
	}
	return r.figure(cardHalves).Median
}

// over divides, and gives 0 where the divisor was not measured.
func over(a, b float64) float64 {
	if b == 0 {
		return 0
	}
	return a / b
}

func readingWeights(r *report, p probe) float64 {
	return over(peakBandwidth(r, p)*1e9, r.figure(p).Cost.WeightBytes)
}

func multiplying(r *report, p probe) float64 {
	cost := r.figure(p).Cost
	return over(peakArithmetic(r, p)*1e12, cost.Operations+cost.OperationsPerKey*float64(p.job.prompt)/2)
}

// batching is bound by the slower of a step's reading, of weights and of cache, and its arithmetic.
func batching(r *report, p probe) float64 {
	cost, streams, keys := r.figure(p).Cost, float64(p.job.streams), float64(p.job.prompt+p.job.output/2)
	reading := over(peakBandwidth(r, p)*1e9, cost.WeightBytes/streams+cost.CacheBytes*keys)
	return min(reading, over(peakArithmetic(r, p)*1e12, cost.Operations+cost.OperationsPerKey*keys))
}

// goal states a target for a line whose figures are filled in. The zero target stands for none.
type goal func(l *line) target

// target is a bound in the unit of llmd's figure. Value is 0 while what it rests on is not measured.
type target struct {
	Text   string  `json:"text"`
	Value  float64 `json:"value,omitzero"`
	AtMost bool    `json:"at_most,omitzero"`
	Met    *bool   `json:"met"`
}

func atMost(value float64) goal {
	return func(*line) target { return target{Text: "at most", Value: value, AtMost: true} }
}

func atLeast(value float64) goal {
	return func(*line) target { return target{Text: "at least", Value: value} }
}

func timesPeer(ratio float64) goal {
	return func(l *line) target {
		if ratio == 0 {
			return target{}
		}
		return target{Text: fmt.Sprintf("%g x peer", ratio), Value: ratio * l.Peer.Median}
	}
}

// timesPeerInBytes is for formats whose sizes differ.
func timesPeerInBytes(ratio float64) goal {
	return func(l *line) target {
		return target{Text: fmt.Sprintf("%g x peer's bytes/s", ratio), Value: over(ratio*l.Peer.Median*l.Peer.Cost.WeightBytes, l.Ours.Cost.WeightBytes)}
	}
}

func ofLimit(percent float64) goal {
	return func(l *line) target {
		return target{Text: fmt.Sprintf("%g%% of limit", percent), Value: percent / 100 * l.Limit}
	}
}

func ofPublished(ratio, published float64, by string) goal {
	return func(*line) target {
		return target{Text: fmt.Sprintf("%g x %s's published %s", ratio, by, formatNumber(published)), Value: ratio * published}
	}
}

// beyondLimit allows each token some milliseconds more than the limit does.
func beyondLimit(ms float64) goal {
	return func(l *line) target {
		return target{Text: fmt.Sprintf("limit + %g ms", ms), Value: l.Limit / (1 + l.Limit*ms/1000)}
	}
}
