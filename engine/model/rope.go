package model

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/llmd/llmd/engine/op"
)

// ropeKeys holds both spellings: version 4 of transformers writes rope_theta
// and rope_scaling, and version 5 rope_parameters.
type ropeKeys struct {
	Theta      *float64       `json:"rope_theta"`
	Original   *float64       `json:"original_max_position_embeddings"`
	Partial    *float64       `json:"partial_rotary_factor"`
	Scaling    map[string]any `json:"rope_scaling"`
	Parameters map[string]any `json:"rope_parameters"`
	// unstated is the family's scaling for a config that has neither.
	unstated map[string]any
}

// rope is a kind of rotary embedding, with every setting filled in.
type rope struct {
	Kind     string  `json:"rope_type"`
	OldKind  string  `json:"type"`
	Theta    float64 `json:"rope_theta"`
	Partial  float64 `json:"partial_rotary_factor"`
	Factor   float64 `json:"factor"`
	Original float64 `json:"original_max_position_embeddings"`

	LowFreq  float64 `json:"low_freq_factor"`
	HighFreq float64 `json:"high_freq_factor"`

	Attention float64 `json:"attention_factor"`
	BetaFast  float64 `json:"beta_fast"`
	BetaSlow  float64 `json:"beta_slow"`
	MScale    float64 `json:"mscale"`
	MScaleAll float64 `json:"mscale_all_dim"`
	Truncate  bool    `json:"truncate"`
	// Gain is vLLM's key. It multiplies the usual amplitude, which Attention replaces.
	Gain float64 `json:"attn_factor"`

	// Short and Long divide longrope's frequencies, in contexts up to Original and past it.
	Short []float32 `json:"short_factor"`
	Long  []float32 `json:"long_factor"`

	headDim, positions float64
	// moving is the share of a whole head's frequencies that proportional RoPE keeps.
	moving float64
	// stretched says that positions already allows for linear scaling.
	stretched bool
	// ggufFactors, if any, divide the frequencies. They are how a GGUF file states llama3 scaling.
	ggufFactors []float32
}

// ropeSettings lists the keys that each kind takes beside commonRoPESettings.
var ropeSettings = map[string][]string{
	"default":      nil,
	"linear":       nil,
	"dynamic":      nil,
	"proportional": {partialKey},
	"llama3":       {"low_freq_factor", "high_freq_factor"},
	"yarn":         {"attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"},
	"longrope":     {"attention_factor", "short_factor", "long_factor"},
}

// mropeKey shares the frequencies out between an image's axes. In text, all axes have the same position.
const mropeKey = "mrope_section"

var commonRoPESettings = []string{"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}

// ropeOf fills in and checks one set of settings. Theta, if any, serves where they have none.
func (c *config) ropeOf(settings map[string]any, theta *float64, headDim count) (rope, error) {
	r := rope{Theta: 10000, Partial: 1, Truncate: true, headDim: float64(headDim), positions: float64(c.MaxPositions)}
	r.Original = r.positions
	if theta != nil {
		r.Theta = *theta
	}
	if c.Partial != nil {
		r.Partial = *c.Partial
	}
	text, _ := json.Marshal(settings)
	if err := json.Unmarshal(text, &r); err != nil {
		return r, c.invalid("the RoPE settings %.200s hold a value of the wrong type", text)
	}
	if c.Original != nil {
		r.Original = *c.Original
	}
	r.Kind = cmp.Or(r.Kind, r.OldKind, "default")
	r.Kind = cmp.Or(c.family.ropeNames[r.Kind], r.Kind)
	own, known := ropeSettings[r.Kind]
	if !known {
		return r, c.unsupported("asks for RoPE of type %.50q; llmd runs default, linear, dynamic, llama3, yarn, longrope and proportional", r.Kind)
	}
	if r.Partial == 1 || slices.Contains(c.family.implements, partialKey) {
		own = append([]string{partialKey}, own...)
	}
	if slices.Contains(c.family.implements, mropeKey) {
		own = append([]string{mropeKey, "mrope_interleaved"}, own...)
	}
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		implemented := slices.Contains(own, key) || slices.Contains(commonRoPESettings, key)
		if settings[key] != nil && !implemented {
			return r, c.unsupported("sets %.50q for %s RoPE, %s", key, r.Kind, notImplemented)
		}
	}
	if r.Kind == "yarn" && settings["factor"] == nil {
		r.Factor = r.positions / r.Original
	} else if r.Kind == "longrope" && settings["factor"] == nil {
		r.Factor = max(r.positions/r.Original, 1)
	}
	if r.Kind == "proportional" {
		r.Factor, r.moving, r.Partial = cmp.Or(r.Factor, 1), r.Partial, 1
	}
	pairs := int(r.turned()) / 2
	switch {
	case r.moving < 0 || r.moving > 1:
		return r, c.invalid("%s is %g, and must be from 0 to 1", partialKey, r.moving)
	case r.Partial > 1 || r.turned() < 4 || r.turned() != float64(2*pairs):
		return r, c.invalid("%s is %g, and must leave an even number from 4 to %g of a head's values to turn", partialKey, r.Partial, r.headDim)
	case r.Theta <= 1:
		return r, c.invalid("rope_theta is %g, and must be above 1", r.Theta)
	case r.Kind == "default" && r.Factor != 0 && r.Factor != 1:
		return r, c.invalid("RoPE has a factor of %g, but no rope_type that scales", r.Factor)
	case r.Original < 1:
		return r, c.invalid("original_max_position_embeddings must be positive")
	case r.Kind != "default" && r.Factor < 1:
		return r, c.invalid("%s RoPE needs a factor of at least 1", r.Kind)
	case r.Kind == "llama3" && (r.LowFreq <= 0 || r.HighFreq < r.LowFreq):
		return r, c.invalid("llama3 RoPE needs a positive low_freq_factor, and a high_freq_factor no smaller")
	case min(r.Attention, r.Gain, r.BetaFast, r.BetaSlow, r.MScale, r.MScaleAll) < 0:
		return r, c.invalid("%s RoPE has a negative setting", r.Kind)
	case r.Kind == "longrope" && (len(r.Short) != pairs || len(r.Long) != pairs || min(slices.Min(r.Short), slices.Min(r.Long)) <= 0):
		return r, c.invalid("longrope needs %d positive numbers in each of short_factor and long_factor", pairs)
	case r.Kind == "longrope" && r.Original < 2:
		return r, c.invalid("longrope needs an original_max_position_embeddings of at least 2")
	}
	return r, nil
}

// chosenRoPEKeys picks the spelling that counts, and flattens settings keyed by layer type.
func (c *config) chosenRoPEKeys() (map[string]any, error) {
	settings := c.Scaling
	if len(settings) == 0 {
		settings = c.Parameters
	}
	if settings == nil {
		settings = c.unstated
	}
	full, hasFull := settings[fullLayer].(map[string]any)
	sliding, hasSliding := settings[slidingLayer].(map[string]any)
	switch {
	case hasFull && hasSliding && fmt.Sprint(full) != fmt.Sprint(sliding):
		return nil, c.unsupported("has other RoPE settings for sliding_attention than for full_attention, which llmd does not implement; use a model with one set")
	case hasFull:
		return full, nil
	case hasSliding:
		return sliding, nil
	}
	return settings, nil
}

// turned is the number of values at the start of each head that RoPE turns.
func (r rope) turned() float64 { return math.Floor(r.headDim * r.Partial) }

// maxContext stretches max_position_embeddings as vLLM does.
func (r rope) maxContext() int {
	length := r.positions
	switch {
	case r.Kind == "linear" && !r.stretched, r.Kind == "dynamic":
		length *= r.Factor
	case r.Kind == "yarn":
		length = max(length, r.Original*r.Factor)
	}
	return int(min(length, maxContext))
}

func (r rope) notes(length int) []string {
	if r.Gain != 0 && r.Gain != 1 && r.Attention == 0 {
		return []string{fmt.Sprintf("RoPE's attn_factor of %.4g is applied, as in vLLM; transformers ignores that key, so its answers differ.", r.Gain)}
	}
	if r.Kind == "longrope" && float64(length) > r.Original {
		return []string{fmt.Sprintf("RoPE has the model's long factors, for short sequences too; --max-model-len %d gives it the short ones.", int(r.Original))}
	}
	if r.Kind != "dynamic" || float64(length) <= r.positions {
		return nil
	}
	return []string{fmt.Sprintf("Dynamic RoPE is fixed for %s tokens, for short sequences too; --max-model-len %d leaves it unscaled.",
		humanize.Comma(int64(length)), int(r.positions))}
}

// table returns the frequencies for sequences of up to length tokens. Pairs that do not turn have 0.
func (r rope) table(length int) *op.RoPE {
	theta, d := r.Theta, r.turned()
	if r.Kind == "dynamic" {
		theta *= math.Pow(r.Factor*max(float64(length)/r.positions, 1)-r.Factor+1, d/(d-2))
	}
	divisors := r.Short
	if float64(length) > r.Original {
		divisors = r.Long
	}
	table := &op.RoPE{InvFreq: make([]float32, int(r.headDim)/2), Scale: float32(r.amplitude())}
	for i := range int(d) / 2 {
		// These are transformers' roundings. A last bit shows once positions are large.
		period := float32(math.Pow(theta, float64(float32(2*i)/float32(d))))
		if r.Kind == "longrope" {
			period *= divisors[i]
		}
		f := float64(1 / period)
		slowed := r.slowedShare(float64(i), f)
		table.InvFreq[i] = float32(f * (1 - slowed + slowed/max(r.Factor, 1)))
	}
	if r.Kind == "proportional" {
		clear(table.InvFreq[int(r.moving*r.headDim)/2:])
	}
	for i, divisor := range r.ggufFactors {
		table.InvFreq[i] /= divisor
	}
	return table
}

// slowedShare says how far frequency f, the i-th, moves towards f/Factor.
func (r rope) slowedShare(i, f float64) float64 {
	switch r.Kind {
	case "linear", "proportional":
		return 1
	case "llama3":
		return 1 - ramp(r.Original*f/(2*math.Pi), r.LowFreq, r.HighFreq)
	case "yarn":
		// index is that of the frequency that makes so many turns in the original context.
		index := func(turns float64) float64 {
			return r.turned() * math.Log(r.Original/(2*math.Pi*turns)) / (2 * math.Log(r.Theta))
		}
		low, high := index(cmp.Or(r.BetaFast, 32)), index(cmp.Or(r.BetaSlow, 1))
		if r.Truncate {
			low, high = math.Floor(low), math.Ceil(high)
		}
		return ramp(i, max(low, 0), min(high, r.turned()-1))
	}
	return 0
}

func (r rope) amplitude() float64 {
	gain := func(x float64) float64 { return 1 + 0.1*x*math.Log(r.Factor) }
	switch {
	case r.Kind == "longrope":
		return cmp.Or(r.Attention, math.Sqrt(1+math.Log(r.Factor)/math.Log(r.Original)))
	case r.Kind != "yarn":
		return 1
	case r.Attention != 0:
		return r.Attention
	case r.MScale != 0 && r.MScaleAll != 0:
		return cmp.Or(r.Gain, 1) * gain(r.MScale) / gain(r.MScaleAll)
	}
	return cmp.Or(r.Gain, 1) * gain(1)
}

// ramp rises from 0 at low to 1 at high.
func ramp(x, low, high float64) float64 {
	return min(max((x-low)/cmp.Or(high-low, 0.001), 0), 1)
}
