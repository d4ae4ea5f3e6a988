package cuda_test

import (
	"math"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/quant"
)

// sampler gives each row of logits its own slot.
func (r *rig) sampler(vocab int, logits []float32, queries []cuda.Query, counts []uint16, biases []cuda.Scored) cuda.Sample {
	return cuda.Sample{
		Results: put(r, make([]cuda.Result, len(queries))), Logits: put(r, logits), Queries: put(r, queries),
		LastTokens: put(r, make([]int32, len(queries))), Counts: put(r, counts), Biases: put(r, biases),
		Vocab: int32(vocab), Stride: int32(len(logits) / len(queries)),
	}
}

// surveys returns a workspace full of rubbish.
func (r *rig) surveys(rows, vocab int) cuda.Ptr {
	return put(r, slices.Repeat([]byte{0xa5}, rows*choose.SurveyBytes(vocab)))
}

func pick[T any](r *rig, choices ...T) T { return choices[r.rand.IntN(len(choices))] }

func (r *rig) randomSettings(vocab int) step.Sampling {
	s := step.Sampling{
		Temperature: pick[float32](r, 0, 1e-30, 0.3, 1, 1, 50), TopK: pick(r, 0, 0, 1, 40, vocab-1),
		TopP: pick[float32](r, 1, 1, 0.9, 0.3, 1e-9), MinP: pick[float32](r, 0, 0, 0.05, 1),
		RepetitionPenalty: pick[float32](r, 1, 1, 1.4), FrequencyPenalty: pick[float32](r, 0, 0, -0.7), PresencePenalty: pick[float32](r, 0, 0, 0.5),
		Seed: r.rand.Uint64(),
	}
	for _, token := range r.rand.Perm(vocab)[:min(vocab, pick(r, 0, 3, cuda.MaxBiases))] {
		s.Bias = append(s.Bias, step.Bias{Token: int32(token), Value: pick[float32](r, -100, 2, 5)})
	}
	return s
}

func TestSampleMatchesTheReference(t *testing.T) {
	r := newRig(t, quant.BF16) // its coarse logits have ties
	for vocab, rows := range map[int]int{5: 10, 1003: 80, 9001: 30, 128256: 8} {
		stride := choose.CeilDiv(vocab, 8) * 8
		logits, counts := r.random(rows*stride, 3), make([]uint16, rows*stride)
		biases := make([]cuda.Scored, rows*cuda.MaxBiases)
		var queries []cuda.Query
		var want []step.Result
		for slot := range rows {
			s, q := r.randomSettings(vocab), step.Query{Target: pick(r, step.Draw, step.Draw, step.Draw, 3), Logprobs: true, Top: pick(r, 0, 2, cuda.MaxTop)}
			row := logits[slot*stride:][:vocab]
			if slot%10 == 7 {
				row[vocab-1] = pick(r, nan, float32(math.Inf(1)), float32(math.Inf(-1)))
			}
			best := int32(slices.Index(row, slices.Max(row[:vocab-1])))
			prompt, output := []int32{1, best}, []int32{2, best, best}
			counts[slot*stride+1], counts[slot*stride+int(best)] = cuda.InPrompt, cuda.InPrompt
			for _, token := range output {
				counts[slot*stride+int(token)]++
			}
			for i, bias := range s.Bias {
				biases[slot*cuda.MaxBiases+i] = cuda.Scored(bias)
			}
			queries = append(queries, cuda.Query{
				Slot: int32(slot), Target: q.Target, Top: int32(q.Top), Biases: int32(len(s.Bias)), Penalised: 1, TopK: int32(s.TopK),
				Temperature: s.Temperature, TopP: s.TopP, MinP: s.MinP,
				Repetition: s.RepetitionPenalty, Frequency: s.FrequencyPenalty, Presence: s.PresencePenalty,
				Uniform: uint64(s.Uniform(0, step.PickToken) * (1 << 53)),
			})
			want = append(want, ref.Sample(row, q, &s, prompt, output))
		}

		launch := r.sampler(vocab, logits, queries, counts, biases)
		r.Sample(rows, launch, r.surveys(rows, vocab))
		last := get[int32](r, launch.LastTokens, rows)
		for slot, got := range get[cuda.Result](r, launch.Results, rows) {
			w := want[slot]
			same := func(got cuda.Scored, want step.Scored) bool {
				return got.Token == want.Token && math.Abs(float64(got.Value-want.Logprob)) < 1e-4
			}
			if !same(got.Chosen, w.Scored) || !slices.EqualFunc(got.Top[:], w.Top[:], same) || (got.NonFinite != 0) != w.NonFinite {
				t.Errorf("vocabulary %d, %+v:\n got %v\nwant %v", vocab, queries[slot], got, w)
			}
			if queries[slot].Target == step.Draw {
				counts[slot*stride+int(w.Token)]++
				if last[slot] != w.Token {
					t.Errorf("slot %d remembers token %d, want %d", slot, last[slot], w.Token)
				}
			}
		}
		if !slices.Equal(get[uint16](r, launch.Counts, len(counts)), counts) {
			t.Error("the counts are not the old ones plus the draws")
		}
		if !slices.Equal(get[byte](r, launch.Logits, 4*len(logits)), cuda.Bytes(logits)) {
			t.Error("the logits were not left as they were")
		}
	}
}

// The steered kernel gives a row to one block, so with no steer it is the oracle of the kernels that share one.
func TestASharedRowDrawsAsAWholeOneDoes(t *testing.T) {
	r := newRig(t, quant.F32)
	for _, size := range []struct{ vocab, rows int }{{4097, 24}, {20001, 24}, {70000, 2}, {151936, 1}} {
		stride := choose.CeilDiv(size.vocab, 8) * 8
		var logits []float32
		var queries []cuda.Query
		var steers []cuda.Steer
		for slot := range int32(size.rows) {
			logits = append(logits, r.random(stride, pick(r, 0, 0.01, 1, 1, 1, 3, 3, 20))...)
			queries = append(queries, cuda.Query{
				Slot: slot, Target: -1, Top: -1, Temperature: pick[float32](r, 0.2, 0.8, 0.8, 1.5), TopK: pick[int32](r, 0, 0, 0, 20, 5000),
				TopP: pick[float32](r, 1, 0.9999, 0.95, 0.95, 0.5, 0.01), MinP: pick[float32](r, 0, 0, 0.1, 1e-4), Uniform: r.rand.Uint64() >> 11,
			})
			steers = append(steers, cuda.Steer{Query: queries[slot], Index: slot})
		}
		s := r.sampler(size.vocab, logits, queries, make([]uint16, len(logits)), nil)
		r.Sample(size.rows, s, r.surveys(size.rows, size.vocab))
		got := get[cuda.Result](r, s.Results, size.rows)
		r.Steer(size.rows, put(r, steers), s)
		for slot, want := range get[cuda.Result](r, s.Results, size.rows) {
			if got[slot] != want {
				t.Errorf("vocabulary %d, %+v: drew %v, want %v", size.vocab, queries[slot], got[slot].Chosen, want.Chosen)
			}
		}
	}
}
