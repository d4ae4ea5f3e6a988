// What happens to a row before a product, in this order: its columns are
// reordered, normalised, rotated and rounded to 8 bits. Each step is optional.
// A block of kPrepareThreads does it, as a kernel of its own or at the start of gemv.
//
// Oracle  ref.RMSNorm, quant.Inputs.Apply.
#pragma once

#include "common.cuh"

constexpr int kPrepareThreads = 512;

struct Inputs {
  const void* x;      // fp32 where there is a norm, else 16-bit
  const float* norm;  // the norm's scale; may be null
  const int* order;   // the input of each column; may be null
  float eps;
  int rotate;         // the run of the Hadamard transform, or 0
  Rounding rounding;
  float fixed_scale;  // of the rounding; 0 where each row has its own

  DEVICE bool plain() const { return !norm && !order && !rotate && !rounding.largest; }
  DEVICE const void* row(int i, int k) const { return static_cast<const Half*>(x) + int64_t{i} * (norm ? 2 * k : k); }
};

// flip_signs applies quant's hadamardSigns.
DEVICE void flip_signs(float (&v)[8], int run) {
  const int lane = lane_id() & (run / 8 - 1);
  const uint32_t signs = lane < 8 ? permute(0xb1ebb8b7, 0xfc8f5910, lane % 8) : permute(0x98286a6b, 0x4c8221c9, lane % 8);
#pragma unroll
  for (int i = 0; i < 8; i++) v[i] = __uint_as_float(__float_as_uint(v[i]) ^ (signs << (31 - i) & 0x80000000));
}

// hadamard transforms runs of up to 128 values, of which each lane has 8.
DEVICE void hadamard(float (&v)[8], int run) {
  flip_signs(v, run);
#pragma unroll
  for (int span = 1; span < 8; span *= 2) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (i & span) continue;
      const float a = v[i], b = v[i + span];
      v[i] = a + b, v[i + span] = a - b;
    }
  }
  for (int mask = 1; mask < run / 8; mask *= 2) {
#pragma unroll
    for (float& value : v) value = shuffle_xor(value, mask) + (lane_id() & mask ? -value : value);
  }
  flip_signs(v, run);
}

// load_inputs gives 8 columns before any scaling of the whole row, and returns the
// sum of their squares as they were. Columns from k on are zeros.
template <class T>
DEVICE float load_inputs(float (&v)[8], const Inputs& in, const void* row, int col, int k) {
  const float* wide = static_cast<const float*>(row);
  const Half* narrow = static_cast<const Half*>(row);
  float scale[8];
#pragma unroll
  for (int i = 0; i < 8; i++) v[i] = 0.f, scale[i] = 1.f;
  if (col < k && in.order) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int from = in.order[col + i];
      if (in.norm) {
        v[i] = wide[from], scale[i] = in.norm[from];
      } else {
        v[i] = T::unpack(narrow[from]).x;
      }
    }
  } else if (col < k && in.norm) {
    load8(v, wide + col);
    load8(scale, in.norm + col);
  } else if (col < k) {
    load8<T>(v, narrow + col);
  }
  const float squares = sum_squares(v);
#pragma unroll
  for (int i = 0; i < 8; i++) v[i] *= scale[i];
  if (in.rotate) hadamard(v, in.rotate);
  return squares;
}

// prefetch_inputs brings to L2 the weights that prepare_row needs.
DEVICE void prefetch_inputs(const Inputs& in, int k) {
  for (int col = threadIdx.x * 32; col < k; col += kPrepareThreads * 32) {
    if (in.norm) prefetch_l2(in.norm + col);
    if (in.order) prefetch_l2(in.order + col);
  }
}

// prepare_row calls emit(col, v, scale) for the columns up to width. Where the row is to be
// rounded, v is already divided by scale. A barrier must pass before scratch is used again.
template <class T, class Emit>
DEVICE void prepare_row(const Inputs& in, const void* row, int k, int width, float2* scratch, Emit emit) {
  constexpr int kPass = 8 * kPrepareThreads;
  const int first = threadIdx.x * 8, passes = ceil_div(width, kPass);
  const bool measured = in.norm || in.rounding.largest;
  float v[8], factor = in.rotate ? rsqrtf(in.rotate) : 1.f, scale = 1.f, inverse = 1.f;
  float2 seen = {};
  // Measuring runs backwards, so that the first pass stays in registers; up to 4,096 columns, that is all.
  for (int turn = measured ? -passes : 0; turn < passes; turn++) {
    const int col = (turn < 0 ? ~turn : turn) * kPass + first;
    if (turn != 0 || !measured) {
      seen.x += load_inputs<T>(v, in, row, col, k);
#pragma unroll
      for (float value : v) seen.y = fmaxf(seen.y, fabsf(value));
    } else {
      seen = reduce_block<kPrepareThreads / 32>(seen, SumAndMax{}, scratch);
      if (in.norm) factor *= rsqrtf(seen.x / k + in.eps);
      if (in.rounding.largest) {
        scale = in.fixed_scale ? in.fixed_scale : seen.y ? seen.y * factor / in.rounding.largest : 1.f;
        scale += 0.f * seen.x;  // clamping would hide a NaN
        inverse = 1.f / scale;
      }
    }
    if (turn < 0 || col >= width) continue;
#pragma unroll
    for (float& value : v) value *= factor;
    if (in.rounding.largest) {
#pragma unroll
      for (float& value : v) value = divide(value, scale, inverse);
    }
    emit(col, v, scale);
  }
}

// narrow_inputs gives what prepare_row emits in 16 bits.
template <class T>
DEVICE uint4 narrow_inputs(const Inputs& in, float (&v)[8], float scale) {
  if (in.rounding.largest) {
#pragma unroll
    for (float& value : v) value = in.rounding.value(value) * scale;
  }
  return narrow8<T>(v);
}
