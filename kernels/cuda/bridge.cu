// bridge: all that lies between two large products, in one pass. It scales the sums of the
// first, adds them to the residual stream and normalises it or else applies the gate, and
// rotates and rounds the result for the second.
//
// Bound   Memory. Sums and the residual stream are read once; the gate's output is never stored.
// Layout  Sums are bf16 or int32. The scales of the weights' rows lie side by side.
// Work    A block holds a row in registers, and starts all its loads before it uses any.
// Needs   The width is a multiple of 8, and at most 8 * kPasses * kThreads.
// Oracle  Rescale and then Prepare (rowwise.cu), which serve any width, order and bias.
#include "gate.cuh"
#include "inputs.cuh"
#include "ptx_rows.cuh"

enum class Source { kHalves, kResidual, kGated };
enum class Type : int { kBF16, kF16, kE4M3, kInt8 };

struct BridgeArgs {
  Inputs in;                   // has no order
  const void* sums;            // null where in.x is up to date
  const float* column_scales;  // of the sums
  float* row_scales;           // of the sums, and then of out
  void* out;
  Gate gate;
  int width;
  Type half, to;
  int rows, ahead;  // the sums of the row so far ahead are fetched to L2
};

DEVICE void widen(float (&v)[8], uint4 bits, Type half) {
  const Half* halves = reinterpret_cast<const Half*>(&bits);
  half == Type::kBF16 ? load8<BF16>(v, halves) : load8<F16>(v, halves);
}

// Sums holds 8 of them as they were loaded.
template <bool kInteger>
struct Sums {
  uint4 bits[1 + kInteger];

  // They pass L1 by, which keeps the columns' scales there.
  DEVICE void load(const void* sums, int64_t at) {
#pragma unroll
    for (int i = 0; i <= kInteger; i++) bits[i] = load_fresh(static_cast<const uint4*>(sums) + (at / 8 << kInteger) + i);
  }

  DEVICE void scaled(float (&v)[8], float row_scale, const float* column_scales) const {
    float scales[8];
    load8(scales, column_scales);
    if (!kInteger) widen(v, bits[0], Type::kBF16);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (kInteger) v[i] = reinterpret_cast<const int*>(bits)[i];
      v[i] *= row_scale * scales[i];
    }
  }
};

// four_codes rounds values that have been divided by their scale.
DEVICE uint32_t four_codes(const float* v, Type to) {
  if (to == Type::kE4M3) return permute(e4m3_pair(v[0], v[1]), e4m3_pair(v[2], v[3]), 0x5410);
  uint32_t codes[4];
#pragma unroll
  for (int i = 0; i < 4; i++) codes[i] = __float_as_uint(fminf(fmaxf(v[i], -127.f), 127.f) + 0x1.8p23f);  // whose last place is 1
  return permute(permute(codes[0], codes[1], 0x40), permute(codes[2], codes[3], 0x40), 0x5410);
}

template <Source kSource, int kThreadCount, int kPasses>
struct Bridge : Block<kThreadCount, kThreadCount / 32 * sizeof(float2), 1024 / kThreadCount> {
  using Args = BridgeArgs;
  using Values = float[kPasses][8];

  static DEVICE int column(int pass) { return (pass * kThreadCount + threadIdx.x) * 8; }

  // each_pass visits the passes in which this thread has columns.
  template <class Visit>
  static DEVICE void each_pass(const Args& a, Visit visit) {
#pragma unroll
    for (int pass = 0; pass < kPasses; pass++) {
      if (column(pass) < a.width) visit(pass, column(pass));
    }
  }

  template <bool kInteger>
  static DEVICE void add_sums(Values& v, const Args& a, int64_t row) {
    Sums<kInteger> sums[kPasses] = {};
    each_pass(a, [&](int pass, int col) { sums[pass].load(a.sums, row + col); });
    const float row_scale = a.row_scales[blockIdx.x];
    each_pass(a, [&](int pass, int col) {
      float delta[8], *x = static_cast<float*>(const_cast<void*>(a.in.x)) + row + col;
      sums[pass].scaled(delta, row_scale, a.column_scales + col);
#pragma unroll
      for (int i = 0; i < 8; i++) v[pass][i] += delta[i];
#pragma unroll
      for (int i = 0; i < 8; i += 4) as<float4>(x + i) = {v[pass][i], v[pass][i + 1], v[pass][i + 2], v[pass][i + 3]};
    });
  }

  // Integer sums take twice the registers, so they come a pass at a time.
  template <bool kInteger>
  static DEVICE void gate_sums(Values& v, const Args& a, int64_t row) {
    Sums<kInteger> gates[kPasses] = {}, ups[kPasses] = {};
    auto load = [&](int pass, int col) { gates[pass].load(a.sums, 2 * row + col), ups[pass].load(a.sums, 2 * row + a.width + col); };
    if (!kInteger) each_pass(a, load);
    const float row_scale = a.row_scales[blockIdx.x];
    // Few such blocks fit on an SM, so memory would idle while they calculate.
    if (static_cast<int>(blockIdx.x) + a.ahead < a.rows) {
      const int bytes = a.width * (kInteger ? 8 : 4);
      const char* later = static_cast<const char*>(a.sums) + int64_t{blockIdx.x + a.ahead} * bytes;
#pragma unroll 1
      for (int at = threadIdx.x * 128; at < bytes; at += kThreadCount * 128) prefetch_l2(later + at);
    }
    each_pass(a, [&](int pass, int col) {
      if (kInteger) load(pass, col);
      float up[8];
      gates[pass].scaled(v[pass], row_scale, a.column_scales + col);
      ups[pass].scaled(up, row_scale, a.column_scales + a.width + col);
      auto apply = [&](Gate gate) {
#pragma unroll
        for (int i = 0; i < 8; i++) v[pass][i] = gate(v[pass][i], up[i]);
      };
      // Most gates have no limit, and a third fewer instructions once the compiler knows it.
      a.gate.limit < 3e38f || a.gate.shift ? apply(a.gate) : apply({a.gate.slope, a.gate.cubic, kInfinity, -0.f});
    });
  }

  static DEVICE void load(Values& v, const Args& a, int64_t row) {
    const bool integer = a.to == Type::kInt8;
    if (kSource == Source::kGated) {
      integer ? gate_sums<true>(v, a, row) : gate_sums<false>(v, a, row);
    } else if (kSource == Source::kResidual) {
      each_pass(a, [&](int pass, int col) { load8(v[pass], static_cast<const float*>(a.in.x) + row + col); });
      if (a.sums) integer ? add_sums<true>(v, a, row) : add_sums<false>(v, a, row);
    } else {
      uint4 bits[kPasses] = {};
      each_pass(a, [&](int pass, int col) { bits[pass] = as<uint4>(static_cast<const Half*>(a.in.x) + row + col); });
      each_pass(a, [&](int pass, int) { widen(v[pass], bits[pass], a.half); });
    }
  }

  template <Type kTo>
  static DEVICE void store_codes(Values& v, const Args& a, int64_t row, float divisor) {
    const float inverse = 1.f / divisor;
    each_pass(a, [&](int pass, int col) {
      // The gate's own last bit is approximate, so an exact division would add nothing to it.
#pragma unroll
      for (float& value : v[pass]) value = kSource == Source::kGated ? value * inverse : divide(value, divisor, inverse);
      as<uint2>(static_cast<char*>(a.out) + row + col) = {four_codes(v[pass], kTo), four_codes(v[pass] + 4, kTo)};
    });
  }

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    const int64_t row = int64_t{blockIdx.x} * a.width;
    Values v = {};
    load(v, a, row);

    float2 seen = {};
    each_pass(a, [&](int pass, int col) {
      seen.x += sum_squares(v[pass]);
      if (kSource != Source::kResidual) return;
      float norm[8];
      load8(norm, a.in.norm + col);
#pragma unroll
      for (int i = 0; i < 8; i++) v[pass][i] *= norm[i];
    });
#pragma unroll
    for (auto& run : v) {
      if (a.in.rotate) hadamard(run, a.in.rotate);
#pragma unroll
      for (float value : run) seen.y = fmaxf(seen.y, fabsf(value));
    }
    seen = reduce_block<kThreadCount / 32>(seen, SumAndMax{}, shared_memory<float2>());

    float factor = a.in.rotate ? rsqrtf(a.in.rotate) : 1.f;
    if (kSource == Source::kResidual) factor *= rsqrtf(seen.x / a.width + a.in.eps);
    if (kSource == Source::kResidual && !a.in.rounding.largest) {
      return each_pass(a, [&](int pass, int col) {
#pragma unroll
        for (float& value : v[pass]) value *= factor;
        as<uint4>(static_cast<Half*>(a.out) + row + col) = a.to == Type::kBF16 ? narrow8<BF16>(v[pass]) : narrow8<F16>(v[pass]);
      });
    }
    float scale = a.in.fixed_scale ? a.in.fixed_scale : seen.y ? seen.y * factor / a.in.rounding.largest : 1.f;
    scale += 0.f * seen.x;  // clamping would hide a NaN
    if (threadIdx.x == 0) a.row_scales[blockIdx.x] = scale;
    a.to == Type::kInt8 ? store_codes<Type::kInt8>(v, a, row, scale / factor) : store_codes<Type::kE4M3>(v, a, row, scale / factor);
  }
};
EXPORT_KERNEL(halves_4096, Bridge<Source::kHalves, 128, 4>)
EXPORT_KERNEL(halves_16384, Bridge<Source::kHalves, 512, 4>)
EXPORT_KERNEL(residual_4096, Bridge<Source::kResidual, 256, 2>)
EXPORT_KERNEL(residual_8192, Bridge<Source::kResidual, 512, 2>)
EXPORT_KERNEL(gated_16384, Bridge<Source::kGated, 512, 4>)
EXPORT_KERNEL(gated_32768, Bridge<Source::kGated, 1024, 4>)

// RowScales copies the scale that ends each row of 8-bit weights.
struct RowScales : Block<256> {
  struct Args {
    float* out;
    const char* weights;
    int rows, pitch;
  };

  static DEVICE void run(const Args& a) {
    await_previous();
    const int row = blockIdx.x * kThreads + threadIdx.x;
    if (row < a.rows) a.out[row] = as<float>(a.weights + int64_t{row + 1} * a.pitch - 4);
  }
};
EXPORT_KERNEL(row_scales, RowScales)
