// What happens to a head of a new token before attention: a norm, the rotation,
// and for an 8-bit cache the rounding. Each is optional.
//
// Work    kHeadLanes lanes own a head, each with pairs of runs of 8 values. The runs of
//         a pair rotate into each other, or lie side by side past the rotated columns.
// Needs   head_dim is a multiple of 16, and half a multiple of 8.
// Oracle  ref.RMSNorm, ref.RoPE and quant.DType.RoundScaled.
#pragma once

#include "cache.cuh"

constexpr int kHeadLanes = 8;

enum class Role { kNone, kQuery, kKey, kValue };

struct Rotation {
  const float* angles;           // [row][cosines | sines]
  const float *q_norm, *k_norm;  // may be null
  const float* fixed_scales;     // [keys, values][KV head]; may be null
  int half;                      // column i turns with column half + i
  int norms_values;              // without a scale
  int appends;                   // 0 where the layer reads another's cache, and has only queries
  float eps;
  Rounding rounding;
  float scale_gain;  // undoes Cache::gain
};

// Fresh is a finished head, in the form that a page holds it.
template <int kDim>
struct alignas(16) Fresh {
  char bytes[2 * kDim];
  float scale;
};

template <class T, int kDim>
struct Head {
  static constexpr int kTurns = (kDim / 16 + kHeadLanes - 1) / kHeadLanes;

  const Rotation& how;
  const Role role;
  const int dim;
  const float* norm;
  float fixed_scale = 0.f;
  float runs[kTurns][2][8];

  // Only weights are read here, so it need not await the kernel before.
  DEVICE Head(const Rotation& rotation, const Cache& cache, Role its_role, int kv_head)
      : how(rotation), role(its_role), dim(cache.head_dim) {
    norm = role == Role::kQuery ? how.q_norm : role == Role::kKey ? how.k_norm : nullptr;
    if (norm) each_run([&](float (&)[8], int col) { prefetch_l2(norm + col); });
    if (how.fixed_scales && role >= Role::kKey) fixed_scale = how.fixed_scales[(role == Role::kValue) * cache.kv_heads + kv_head];
  }

  static DEVICE int place(int turn) { return (turn * kHeadLanes + threadIdx.x % kHeadLanes) * 8; }

  // each_run visits this lane's runs, with their first columns.
  template <class Visit>
  DEVICE void each_run(Visit visit) {
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++) {
      const int at = place(turn);
      if (role == Role::kNone || 2 * at >= dim) continue;
      visit(runs[turn][0], at < how.half ? at : 2 * at);
      visit(runs[turn][1], at < how.half ? at + how.half : 2 * at + 8);
    }
  }

  DEVICE void normalise() {
    float squares = 0.f;
    each_run([&](float (&v)[8], int) { squares += sum_squares(v); });
    const float inverse = rsqrtf(reduce_lanes<kHeadLanes>(squares, Sum{}) / dim + how.eps);
    if (!norm && !(role == Role::kValue && how.norms_values)) return;
    each_run([&](float (&v)[8], int col) {
      float scale[8] = {1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f};
      if (norm) load8(scale, norm + col);
#pragma unroll
      for (int i = 0; i < 8; i++) v[i] *= inverse * scale[i];
    });
  }

  DEVICE bool rotates(int turn) const { return (role == Role::kQuery || role == Role::kKey) && place(turn) < how.half; }

  // load reads the head, and normalises and rotates it. Whole warps call it.
  DEVICE void load(const Half* from, int row) {
    float cosines[kTurns][8], sines[kTurns][8];
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++) {
      if (!rotates(turn)) continue;
      const float* angles = how.angles + int64_t{row} * 2 * how.half + place(turn);
      load8(cosines[turn], angles);
      load8(sines[turn], angles + how.half);
    }
    each_run([&](float (&v)[8], int col) { load8<T>(v, from + col); });
    if (how.q_norm || how.k_norm || how.norms_values) normalise();
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++) {
      if (!rotates(turn)) continue;
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const float x = runs[turn][0][i], y = runs[turn][1][i];
        runs[turn][0][i] = fmaf(x, cosines[turn][i], -y * sines[turn][i]);
        runs[turn][1][i] = fmaf(y, cosines[turn][i], x * sines[turn][i]);
      }
    }
  }

  // scale_of returns the scale of an 8-bit head, which is NaN if any value is not finite.
  DEVICE float scale_of() {
    float2 seen = {};
    each_run([&](float (&v)[8], int) {
#pragma unroll
      for (float value : v) seen = SumAndMax{}(seen, {0.f * value, fabsf(value)});
    });
    seen = reduce_lanes<kHeadLanes>(seen, SumAndMax{});
    return (fixed_scale ? fixed_scale : seen.y ? seen.y / how.rounding.largest : 1.f) + seen.x;
  }

  // store rounds keys and values as the cache does. Whole warps call it.
  DEVICE void store(Fresh<kDim>& to) {
    const bool rounded = how.rounding.largest && role >= Role::kKey;
    const float scale = any_lane(rounded) ? scale_of() : 1.f;
    if (!rounded) return each_run([&](float (&v)[8], int col) { store8<T>(reinterpret_cast<Half*>(to.bytes) + col, v); });
    const float inverse = 1.f / scale;
    each_run([&](float (&v)[8], int col) {
#pragma unroll
      for (int i = 0; i < 8; i++) to.bytes[col / 16 * 16 + 2 * i + col / 8 % 2] = how.rounding.code(divide(v[i], scale, inverse));
    });
    to.scale = scale * how.scale_gain;
  }
};

// append has kLanes lanes copy a head to row `at` of a page's keys or values.
template <int kLanes, int kDim>
DEVICE void append(char* rows, int at, const Fresh<kDim>& head, int dim, int value_bytes) {
  const int row_bytes = dim * value_bytes, lane = threadIdx.x % kLanes;
#pragma unroll
  for (int first = 0; first < 2 * kDim; first += 16 * kLanes) {
    if (const int byte = first + 16 * lane; byte < row_bytes) as<uint4>(rows + at * row_bytes + byte) = as<uint4>(head.bytes + byte);
  }
  if (value_bytes == 1 && lane == 0) as<float>(rows + kPageSize * row_bytes + 4 * at) = head.scale;
}
