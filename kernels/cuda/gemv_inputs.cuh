// How a block of gemv brings its rows to shared memory, and does to them what inputs.cuh describes.
//
// Bound   Latency: every block does all of it, and memory idles once the rings are full.
// Work    A thread has the same 8 columns of each 4,096 throughout. Rounded rows stay codes,
//         which 16 bits hold exactly, and their scale goes on the sums.
// Needs   A row with a norm has at most 8,192 columns. Inputs that have places are neither rotated nor rounded.
#pragma once

#include "inputs.cuh"
#include "residual.cuh"

constexpr int kGemvThreads = 512, kGemvRows = 8;

struct GemvInputs {
  Inputs in;               // has no order
  NormedSum sum;           // unless its out is null, it and its next norm stand in for in.x
  const uint16_t* places;  // the column of each input; may be null
};

struct GemvShared {
  float2 scratch[2][kGemvThreads / 32];
  float scales[kGemvRows];
  Half x[8];  // rows of whole records, padded by 16 bytes
};

template <class T>
struct GemvRows {
  static constexpr int kPass = 8 * kGemvThreads, kHeld = 2, kAtOnce = 4;

  const GemvInputs& from;
  const Inputs& in = from.in;
  GemvShared& shared = *shared_memory<GemvShared>();
  const int rows, k, width, first = threadIdx.x * 8;
  float norm[kHeld][8] = {};
  uint4 held[kAtOnce];  // the last that was fetched

  // Only weights are read here, so it need not await the product before.
  DEVICE GemvRows(const GemvInputs& inputs, int row_count, int columns, int padded) : from(inputs), rows(row_count), k(columns), width(padded) {
#pragma unroll
    for (int i = 0; i < kHeld; i++) {
      if (in.norm && first + i * kPass < k) load8(norm[i], in.norm + first + i * kPass);
    }
    if (from.sum.out) from.sum.prefetch<kGemvThreads>(k);
#pragma unroll 1
    for (int col = 8 * first; from.places && col < k; col += 8 * kPass) prefetch_l2(from.places + col);
  }

  DEVICE Half* row_at(int row) const { return shared.x + row * (width + 8); }

  // Gathering from global memory would cost a transaction for each column, so reordered inputs are scattered.
  static DEVICE void scatter(Half* to, const uint4& places, const uint4& values) {
    const uint32_t where[4] = {places.x, places.y, places.z, places.w}, what[4] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int i = 0; i < 8; i++) to[where[i / 2] >> i % 2 * 16 & 0xffff] = what[i / 2] >> i % 2 * 16;
  }

  DEVICE void place(int row, int col, const uint4& values) const {
    if (from.places) return scatter(row_at(row), as<uint4>(from.places + col), values);
    as<uint4>(row_at(row) + col) = values;
  }

  // Ending is what a row's values still lack once it has been measured.
  struct Ending {
    Rounding rounding;
    float factor, scale = 1.f, inverse = 1.f;

    // seen holds the row's sum of squares, or anything else that is finite just if the row is, and its largest size.
    DEVICE Ending(const Inputs& in, float by, float2 seen) : rounding(in.rounding), factor(in.rotate ? by * rsqrtf(in.rotate) : by) {
      if (!rounding.largest) return;
      scale = (in.fixed_scale ? in.fixed_scale : seen.y ? seen.y * factor / rounding.largest : 1.f) + 0.f * seen.x;  // clamping would hide a NaN
      inverse = 1.f / scale;
    }

    // A sum whose last place is the code's does the rounding, as in Rounding::value, but for either sign.
    DEVICE uint4 operator()(float (&v)[8]) const {
#pragma unroll
      for (float& value : v) value *= factor;
      if (!rounding.largest) return narrow8<T>(v);
      const float lift = __uint_as_float(__float_as_uint(1.5f) + (rounding.dropped << 23));
#pragma unroll
      for (float& value : v) {
        value = fminf(fmaxf(divide(value, scale, inverse), -rounding.largest), rounding.largest);
        const float binade = __uint_as_float(max(__float_as_uint(value) & 0x7f800000u, rounding.min_normal));
        value = fmaf(-binade, lift, fmaf(binade, lift, value));
      }
      return narrow8<T>(v);
    }
  };

  static DEVICE float largest(float so_far, const float (&v)[8]) {
#pragma unroll
    for (float value : v) so_far = fmaxf(so_far, fabsf(value));
    return so_far;
  }

  DEVICE float2 over_row(int row, float2 seen) const { return reduce_block<kGemvThreads / 32>(seen, SumAndMax{}, shared.scratch[row % 2]); }

  // fetch starts to read this thread's columns from col on, as they lie. Row 0's first are left to the caller of load.
  DEVICE void fetch(int row, int col) {
    const char* const x = static_cast<const char*>(in.x) + (row * k + col) * (in.norm ? 4 : 2);
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) held[i] = {};
    if (in.norm) {
#pragma unroll
      for (int i = 0; i < kAtOnce; i++) {
        if (col + i / 2 * kPass < k) held[i] = as<uint4>(x + 4 * (i / 2 * kPass) + i % 2 * 16);
      }
    } else if (!from.sum.out) {
#pragma unroll
      for (int i = 0; i < kAtOnce; i++) {
        if (col + i * kPass < k) held[i] = as<uint4>(x + 2 * i * kPass);
      }
    }
  }

  DEVICE void normalise(int row) {
    if (row > 0) fetch(row, first);
    float v[kHeld][8];
    float2 seen = {};
#pragma unroll
    for (int i = 0; i < kHeld; i++) load8(v[i], reinterpret_cast<const float*>(&held[2 * i]));
#pragma unroll
    for (int i = 0; i < kHeld; i++) {
      if (i * kPass >= k) break;
      seen.x += sum_squares(v[i]);
#pragma unroll
      for (int j = 0; j < 8; j++) v[i][j] *= norm[i][j];
      if (in.rotate) hadamard(v[i], in.rotate);
      seen.y = largest(seen.y, v[i]);
    }
    seen = over_row(row, seen);
    const Ending end(in, rsqrtf(fast_divide(seen.x, k) + in.eps), seen);
#pragma unroll
    for (int i = 0; i < kHeld; i++) {
      if (first + i * kPass < width) place(row, first + i * kPass, end(v[i]));
    }
    if (threadIdx.x == 0) shared.scales[row] = end.scale;
  }

  // copy goes through registers, since awaiting a copy would await the stages that are fetched after it too.
  DEVICE void copy(int row) {
#pragma unroll 1
    for (int col = first; col < width; col += kAtOnce * kPass) {
      if (row > 0 || col > first) fetch(row, col);
      uint4 places[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; i++) {
        if (col + i * kPass < width && from.places) places[i] = as<uint4>(from.places + col + i * kPass);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; i++) {
        if (col + i * kPass < width && !from.places) as<uint4>(row_at(row) + col + i * kPass) = held[i];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce && from.places; i++) {
        if (col + i * kPass < width) scatter(row_at(row), places[i], held[i]);
      }
    }
  }

  // copy_all has all of many rows on their way at once. They follow the rings, so awaiting those costs nothing.
  DEVICE void copy_all() {
    const int direct = from.places || rows <= 2 ? rows : 1;
#pragma unroll 1
    for (int row = direct; row < rows; row++) {
#pragma unroll 1
      for (int col = first; col < width; col += kPass) copy_async(row_at(row) + col, static_cast<const Half*>(in.x) + (col < k ? row * k + col : 0), col < k);
    }
#pragma unroll 1
    for (int row = 0; row < direct; row++) copy(row);
    if (direct == rows) return;
    commit_copies();
    await_copies<0>();
  }

  // round_held is copy and refine in one pass, for a row that is only rounded and that the threads can hold.
  DEVICE void round_held(int row) {
    if (row > 0) fetch(row, first);
    // Sizes compare as integers, and those that are not finite are the largest.
    uint32_t top = 0;
#pragma unroll
    for (const uint4& v : held) {
      const uint32_t words[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (uint32_t word : words) top = max(top, max(word & ~kSigns, (word & ~kSigns) << 16));
    }
    const float size = T::unpack(top).y;
    const Ending end(in, 1.f, over_row(row, {0.f * size, size}));
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) {
      if (first + i * kPass >= width) break;
      float v[8];
      load8<T>(v, reinterpret_cast<const Half*>(&held[i]));
      as<uint4>(row_at(row) + first + i * kPass) = end(v);
    }
    if (threadIdx.x == 0) shared.scales[row] = end.scale;
  }

  // each_run visits this thread's columns of a row in shared memory, once they are rotated.
  template <class Visit>
  DEVICE void each_run(int row, Visit visit) const {
#pragma unroll 1
    for (int col = first; col - 8 * lane_id() < width; col += kPass) {
      float v[8] = {};
      if (col < width) load8<T>(v, row_at(row) + col);
      if (in.rotate) hadamard(v, in.rotate);
      if (col < width) visit(v, col);
    }
  }

  // refine rotates and rounds a 16-bit row in place, and returns its scale.
  DEVICE float refine(int row) const {
    float2 seen = {};
    if (in.rounding.largest) {
      each_run(row, [&](float (&v)[8], int) {
        seen.y = largest(seen.y, v);
#pragma unroll
        for (float value : v) seen.x = fmaf(0.f, value, seen.x);
      });
      seen = over_row(row, seen);
    }
    const Ending end(in, 1.f, seen);
    each_run(row, [&](float (&v)[8], int col) { as<uint4>(row_at(row) + col) = end(v); });
    return end.scale;
  }

  DEVICE void load() {
    if (in.norm) {
#pragma unroll 1
      for (int row = 0; row < rows; row++) normalise(row);
      return sync_block();
    }
    if (in.rounding.largest && !in.rotate && !from.sum.out && width <= kAtOnce * kPass) {
#pragma unroll 1
      for (int row = 0; row < rows; row++) round_held(row);
      return sync_block();
    }
    if (from.sum.out) {
      // Every block works out the whole sum, which costs less than a launch, and the first stores it.
#pragma unroll 1
      for (int row = 0; row < rows; row++) {
        from.sum.add<kGemvThreads>(row, k, width, blockIdx.x == 0, &shared.scratch[1][0].x, [&](int col, float (&v)[8]) { place(row, col, narrow8<T>(v)); });
      }
    } else {
      copy_all();
    }
#pragma unroll 1
    for (int row = 0; row < rows; row++) {
      const float scale = in.plain() ? 1.f : refine(row);
      if (threadIdx.x == 0) shared.scales[row] = scale;
    }
    sync_block();
  }
};
