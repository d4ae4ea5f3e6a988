// How the ranges of a split sequence meet in decode.cu.
//
// Bound   Latency: memory idles meanwhile. So there is no fence and no flag. The memory is zero between
//         launches, a word that has been written is odd, and the reader asks again for what it lacks.
// Needs   The reader is the last block of its sequence to start, so all that it waits for are running.
#pragma once

#include "common.cuh"
#include "ptx_grid.cuh"

// Merge is a running weighted mean of four columns, with weights given as log2.
struct Merge {
  float4 sum = {};
  float best = -kInfinity, total = 0.f;

  // raise comes before add, with the largest log2 of the weights to come. They are then given over 2^best.
  DEVICE void raise(float log_weight) {
    const float top = fmaxf(best, log_weight), old = fast_exp2(best - top);
    sum = {sum.x * old, sum.y * old, sum.z * old, sum.w * old}, total *= old, best = top;
  }
  DEVICE void add(float4 mean, float weight) {
    sum = {sum.x + mean.x * weight, sum.y + mean.y * weight, sum.z + mean.z * weight, sum.w + mean.w * weight}, total += weight;
  }
  DEVICE float4 mean(float sink = -kInfinity) const {
    const float inverse = fast_divide(1.f, total + fast_exp2(sink - best));
    return {sum.x * inverse, sum.y * inverse, sum.z * inverse, sum.w * inverse};
  }
  DEVICE float log_weight() const { return best + log2f(total); }
};

// Strip is a range's result for kCols columns of a head. Those of a sequence's ranges lie side by side.
struct Strip {
  static constexpr int kCols = 64, kQuads = kCols / 4;

  uint4 means[kQuads];
  uint32_t log_weight;
  uint32_t tickets;  // in a block's first strip of the first range: how many ranges have started

  // Being odd costs a float its last bit.
  static DEVICE uint32_t odd(float value) { return __float_as_uint(value) | 1; }
  static DEVICE bool arrived(const uint4& v) { return v.x & v.y & v.z & v.w & 1; }

  DEVICE void write(int quad, const Merge& merge) {
    const float4 mean = merge.mean();
    post(&means[quad], uint4{odd(mean.x), odd(mean.y), odd(mean.z), odd(mean.w)});
    if (quad == 0) post(&log_weight, odd(merge.log_weight()));
  }
};
static_assert(sizeof(Strip) == 272, "choose.Heads.ArrivalBytes");

// merge_strips has a warp await, merge and clear that many strips, always in the same order. Lane i gets quad i % 16.
// It takes 32 strips at once: a lane has the weight of one, and its quad of every other.
DEVICE Merge merge_strips(Strip* strips, int count) {
  constexpr int kHeld = 16;
  const int lane = lane_id(), quad = lane % Strip::kQuads, half = lane / Strip::kQuads;
  Merge merge;
#pragma unroll 1
  for (; count > 0; count -= 32, strips += 32) {
    // What lies past the end has arrived, and will have no weight.
    uint32_t weight_bits = lane >= count;
    uint4 means[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; i++) means[i].x = means[i].y = means[i].z = means[i].w = 2 * i + half >= count;
    poll([&] {
      if (!weight_bits) peek(weight_bits, &strips[lane].log_weight);
#pragma unroll
      for (int i = 0; i < kHeld; i++) {
        if (!Strip::arrived(means[i])) peek(means[i], &strips[2 * i + half].means[quad]);
      }
      uint32_t all = weight_bits;
#pragma unroll
      for (const uint4& v : means) all &= v.x & v.y & v.z & v.w;
      return all & 1;
    });
    const float log_weight = lane < count ? __uint_as_float(weight_bits) : -kInfinity;
    merge.raise(reduce_lanes<32>(log_weight, Max{}));
    const float weight = fast_exp2(log_weight - merge.best);
#pragma unroll
    for (int i = 0; i < kHeld; i++) {
      const uint4& v = means[i];
      merge.add({__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)}, shuffle(weight, 2 * i + half));
      if (2 * i + half < count) strips[2 * i + half].means[quad] = {};
    }
    if (lane < count) strips[lane].log_weight = 0;
  }
  auto other = [](float value) { return shuffle_xor(value, Strip::kQuads); };
  merge.sum = plus(merge.sum, {other(merge.sum.x), other(merge.sum.y), other(merge.sum.z), other(merge.sum.w)});
  merge.total += other(merge.total);
  return merge;
}
