// How the ranges of a split sequence meet in decode.cu.
//
// Bound   Latency: memory idles meanwhile. So there is no fence and no flag. The memory is zero between
//         launches, a word that has been written is not, and the reader asks again for what it lacks.
// Needs   The reader is the last block of its sequence to start, so all that it waits for are running.
#pragma once

#include "common.cuh"
#include "ptx_grid.cuh"

// Merge holds weighted sums of four columns and the total of their weights, all over 2^best.
struct Merge {
  float4 sum = {};
  float best = -kInfinity, total = 0.f;

  // raise comes before add, with the largest best of the parts to come.
  DEVICE void raise(float other) {
    const float top = fmaxf(best, other), old = fast_exp2(best - top);
    sum = times(old), total *= old, best = top;
  }
  DEVICE void add(float4 part, float factor) { sum = {sum.x + part.x * factor, sum.y + part.y * factor, sum.z + part.z * factor, sum.w + part.w * factor}; }
  DEVICE float4 times(float factor) const { return {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor}; }
  DEVICE float4 mean(float sink) const { return times(fast_divide(1.f, total + fast_exp2(sink - best))); }
};

// Strip is a range's result for kCols columns of a head. Those of a sequence's ranges lie side by side.
struct Strip {
  static constexpr int kCols = 64, kQuads = kCols / 4;

  uint4 sums[kQuads];
  uint32_t best, total;
  uint32_t tickets;  // in a block's first strip of the first range: how many ranges have started

  // Only 0 changes, to the least float above it.
  static DEVICE uint32_t written(float value) { return max(__float_as_uint(value), 1u); }

  DEVICE void write(int quad, const Merge& merge) {
    post(&sums[quad], uint4{written(merge.sum.x), written(merge.sum.y), written(merge.sum.z), written(merge.sum.w)});
    if (quad == 0) post(&best, written(merge.best)), post(&total, written(merge.total));
  }
};
static_assert(sizeof(Strip) == 272, "choose.Heads.ArrivalBytes");

// merge_strips has a warp await, merge and clear that many strips, always in the same order. Lane i gets quad i % 16.
// It takes 32 strips at once: a lane has the best and total of one, and its quad of every other.
DEVICE Merge merge_strips(Strip* strips, int count) {
  constexpr int kHeld = 16;
  const int lane = lane_id(), quad = lane % Strip::kQuads, half = lane / Strip::kQuads;
  Merge merge;
#pragma unroll 1
  for (; count > 0; count -= 32, strips += 32) {
    // What lies past the end has arrived, and will have no weight.
    uint32_t best = lane >= count, total = best;
    uint4 sums[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; i++) sums[i].x = sums[i].y = sums[i].z = sums[i].w = 2 * i + half >= count;
    poll([&] {
      uint32_t least = min(best, total);
      if (least == 0) peek(best, &strips[lane].best), peek(total, &strips[lane].total);
#pragma unroll
      for (int i = 0; i < kHeld; i++) {
        const uint32_t word = min(min(sums[i].x, sums[i].y), min(sums[i].z, sums[i].w));
        if (word == 0) peek(sums[i], &strips[2 * i + half].sums[quad]);
        least = min(least, word);
      }
      return least != 0;
    });
    const float own = lane < count ? __uint_as_float(best) : -kInfinity;
    merge.raise(reduce_lanes<32>(own, Max{}));
    const float factor = fast_exp2(own - merge.best);
    merge.total += reduce_lanes<32>(factor * __uint_as_float(total), Sum{});
#pragma unroll
    for (int i = 0; i < kHeld; i++) {
      const uint4& v = sums[i];
      merge.add({__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)}, shuffle(factor, 2 * i + half));
      if (2 * i + half < count) strips[2 * i + half].sums[quad] = {};
    }
    if (lane < count) strips[lane].best = strips[lane].total = 0;
  }
  auto other = [](float value) { return shuffle_xor(value, Strip::kQuads); };
  merge.sum = plus(merge.sum, {other(merge.sum.x), other(merge.sum.y), other(merge.sum.z), other(merge.sum.w)});
  return merge;
}
