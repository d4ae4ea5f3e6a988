// sample: score or draw a token from each row of fp32 logits.
//
// Bound   A few passes over the row, from L2.
// Work    A block owns a row, and leaves it as it found it. Nothing is sorted:
//         top-k and top-p find their cut-off a digit at a time, from histograms
//         of each token's distance below the best. Weights are integers, so
//         their sums do not depend on order, and a seed always draws alike.
// Limits  A token that weighs under 2^-40 of the best is never drawn.
// Oracle  ref.Sample; step.Sampling defines the order of the settings.
#pragma once

#include "sampler.cuh"

struct Sample : Block<kThreads, sizeof(Scratch)> {
  struct Args {
    Result* results;
    float* logits;
    const Query* queries;
    int* last_tokens;      // [slot]
    uint16_t* counts;      // [slot][stride]
    const Scored* biases;  // [slot][kMaxBiases]
    int vocab, stride;
  };

  static DEVICE void list_top(const Logits& raw, int count, float log_total, Scored* top) {
    uint64_t last = ~uint64_t{0}, mine = last;
    for (int i = 0; i < count; i++) {
      if (mine == last) {  // only the last winner must look again
        mine = 0;
        raw.each([&](int token, float logit) {
          const uint64_t rank = rank_of(token, logit);
          if (rank < last && rank > mine) mine = rank;
        });
      }
      last = across_block(mine, Max{});
      if (threadIdx.x == 0) top[i] = {ranked(last).token, ranked(last).value - log_total};
    }
  }

  static DEVICE int choose(const Query& q, const Logits& logits, Scored best) {
    if (q.biases || q.penalised) {
      bool finite;
      best = ranked(logits.best(finite));
    }
    if (q.temperature == 0.f) return best.token;
    Weights weights = Weights::at(q.temperature, logits, best.value);
    weights.cut_top(q);
    weights.cut_below(q.min_p);
    return weights.draw(q.uniform);
  }

  static DEVICE Logits penalised(const Args& a, const Query& q, const float* row) {
    return {row, a.vocab, q.penalised ? a.counts + int64_t{q.slot} * a.stride : nullptr, q.repetition, q.frequency, q.presence};
  }

  template <class Choose>
  static DEVICE int draw(const Args& a, const Query& q, float* row, Scored best, Choose choose) {
    const Biased biased(row, a.biases + q.slot * kMaxBiases, q.biases);
    // Settings may push every logit out of range; the id must stay in it.
    const int token = min(choose(row, penalised(a, q, row), best), a.vocab - 1);
    biased.undo();
    return token;
  }

  static DEVICE void run(const Args& a) {
    const Query q = a.queries[blockIdx.x];
    await_previous();
    if (q.slot < 0) return;
    answer(a, q, blockIdx.x, [&](float*, const Logits& logits, Scored best) { return choose(q, logits, best); });
  }

  template <class Choose>
  static DEVICE void answer(const Args& a, const Query& q, int index, Choose choose) {
    float* row = a.logits + int64_t{index} * a.stride;
    const Logits raw = {row, a.vocab};

    bool finite;
    const Scored best = ranked(raw.best(finite));
    finite = across_block(int{!finite}, Sum{}) == 0;
    float log_total = 0.f;
    if (finite && q.top >= 0) {
      float total = 0.f;
      raw.each([&](int, float logit) { total += fast_exp2((logit - best.value) * kLog2E); });
      log_total = best.value + logf(across_block(total, Sum{}));
      list_top(raw, min(q.top, a.vocab), log_total, a.results[index].top);
    }
    const int token = !finite ? 0 : q.target >= 0 ? q.target : draw(a, q, row, best, choose);

    if (threadIdx.x == 0) conclude(a, q, index, {token, finite && q.top >= 0 ? row[token] - log_total : 0.f}, finite);
  }

  static DEVICE void conclude(const Args& a, const Query& q, int index, Scored chosen, bool finite) {
    a.results[index].chosen = chosen;
    a.results[index].non_finite = !finite;
    if (q.target >= 0) return;
    a.last_tokens[q.slot] = chosen.token;
    uint16_t& count = a.counts[int64_t{q.slot} * a.stride + chosen.token];
    if (q.penalised && (count & kMaxCount) < kMaxCount) count++;
  }
};
