// How a row's scores choose its experts.
//
// Oracle  ref.Route.
#pragma once

#include "common.cuh"

// Routing is op.Mixture's, with the scores of a step's rows.
struct Routing {
  const float* scores;   // [row][stride]
  const float* factors;  // may be null
  int stride, count, top, shared, normalise;

  DEVICE int taken() const { return top + shared; }
};

struct Choice {
  int expert;
  float weight;
};

// A key is a score as an integer of the same order. None is 0, so even a row of NaNs chooses real experts.
DEVICE uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.f);  // which makes -0 equal to 0
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

DEVICE float score_of(uint32_t key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

template <int kEach>
DEVICE Choice choose_among(const Routing& r, const float* scores) {
  const int lane = lane_id(), routed = r.count - r.shared;
  const float apart = load_fresh(scores + r.count - 1);
  uint32_t keys[kEach], own = 0;
#pragma unroll
  for (int i = 0; i < kEach; i++) keys[i] = i * 32 + lane < routed ? key_of(load_fresh(scores + i * 32 + lane)) : 0;

  int expert = r.count - 1;
#pragma unroll 1
  for (int turn = 0; turn < r.top; turn++) {
    uint32_t best = 0, first = 0;
#pragma unroll
    for (int i = kEach - 1; i >= 0; i--) {
      if (keys[i] >= best) best = keys[i], first = i * 32 + lane;
    }
    const uint32_t key = warp_max(best), winner = ~warp_max(best == key ? ~first : 0);
#pragma unroll
    for (int i = 0; i < kEach; i++) keys[i] = winner == static_cast<uint32_t>(i * 32 + lane) ? 0 : keys[i];
    if (lane == turn) own = key, expert = winner;
  }

  const float highest = score_of(shuffle(own, 0));
  auto likelihood = [&](uint32_t key) { return key ? fast_exp2(kLog2E * (score_of(key) - highest)) : 0.f; };
  float total = likelihood(own);
#pragma unroll
  for (int i = 0; i < kEach; i++) total += r.normalise ? 0.f : likelihood(keys[i]);
  total = reduce_lanes<32>(total, Sum{});
  const float weight = lane < r.top ? likelihood(own) / total : 1.f / (1.f + fast_exp2(-kLog2E * apart));
  return {expert, r.factors ? weight * r.factors[expert] : weight};
}

// choose takes a whole warp, and gives lane i the row's choice i. It serves choose.MaxExperts.
DEVICE Choice choose(const Routing& r, int row) {
  const float* scores = r.scores + int64_t{row} * r.stride;
  return r.count - r.shared <= 128 ? choose_among<4>(r, scores) : choose_among<16>(r, scores);
}
