// The sum of models that normalise what they add to the residual stream, with the norm of
// the product that follows it: as a kernel of its own, or at the start of gemv.
//
// Layout  What joins the stream is fp32, as the stream is: Gemma's passes 65,504.
// Work    A block holds a row in registers.
// Needs   The width is a multiple of 8, and at most 16 for each thread.
// Oracle  ref.AddNormed, ref.RMSNorm.
#pragma once

#include "common.cuh"

// NormedSum is out = gain * (residual + norm(delta)).
struct NormedSum {
  float* out;
  const float *residual, *delta, *norm, *gain, *next_norm;  // residual, gain and next_norm may be null
  float eps, next_eps;

  static constexpr int kPasses = 2;
  using Values = float[kPasses][8];

  template <int kThreads, class Visit>
  static DEVICE void each_pass(int width, Visit visit) {
#pragma unroll
    for (int pass = 0; pass < kPasses; pass++) {
      const int col = (pass * kThreads + threadIdx.x) * 8;
      if (col < width) visit(pass, col);
    }
  }

  template <int kThreads>
  static DEVICE float inverse_rms(const Values& v, int width, float eps, float* scratch) {
    float squares = 0.f;
#pragma unroll
    for (auto& run : v) squares += sum_squares(run);
    return rsqrtf(reduce_block<kThreads / 32>(squares, Sum{}, scratch) / width + eps);
  }

  template <int kThreads>
  DEVICE void prefetch(int width) const {
    if (gain) prefetch_l2(gain);
    for (int col = threadIdx.x * 32; col < width; col += kThreads * 32) {
      prefetch_l2(norm + col);
      if (next_norm) prefetch_l2(next_norm + col);
    }
  }

  // add works out a row, and writes it to out if it stores. With a next_norm, it calls emit(col, v)
  // for the columns up to padded, which past width are zeros. Scratch has two entries for each warp.
  template <int kThreads, class Emit>
  DEVICE void add(int row, int width, int padded, bool stores, float* scratch, Emit emit) const {
    const int64_t first = int64_t{row} * width;
    const float factor = gain ? *gain : 1.f;
    Values x = {}, added = {}, scale = {};
    each_pass<kThreads>(width, [&](int pass, int col) {
      load8(added[pass], delta + first + col);
      load8(scale[pass], norm + col);
      if (residual) load8(x[pass], residual + first + col);
    });
    const float inverse = inverse_rms<kThreads>(added, width, eps, scratch);
    each_pass<kThreads>(width, [&](int pass, int col) {
      float(&v)[8] = x[pass];
#pragma unroll
      for (int i = 0; i < 8; i++) v[i] = (v[i] + added[pass][i] * inverse * scale[pass][i]) * factor;
      if (next_norm) load8(scale[pass], next_norm + col);
#pragma unroll
      for (int i = 0; i < 8 && stores; i += 4) as<float4>(out + first + col + i) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
    });
    if (!next_norm) return;

    const float next_inverse = inverse_rms<kThreads>(x, width, next_eps, scratch + kThreads / 32);
    each_pass<kThreads>(padded, [&](int pass, int col) {
#pragma unroll
      for (int i = 0; i < 8; i++) x[pass][i] = x[pass][i] * scale[pass][i] * next_inverse;
      emit(col, x[pass]);
    });
  }
};
