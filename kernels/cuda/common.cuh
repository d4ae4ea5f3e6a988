// What the kernels share: a step's inputs, vector accesses and reductions.
#pragma once

#include "ptx.cuh"

// EXPORT_KERNEL_16 exports a kernel template for both 16-bit types.
#define EXPORT_KERNEL_16(name, Kernel, ...)                 \
  EXPORT_KERNEL(name##_bfloat16, Kernel<BF16, ##__VA_ARGS__>) \
  EXPORT_KERNEL(name##_float16, Kernel<F16, ##__VA_ARGS__>)

using Half = uint16_t;  // the bits of a BF16 or an F16

// A block with kWholeSM gets choose.Card.BlockSharedBytes, so that no second such block fits beside it.
constexpr int kWholeSM = -1;
constexpr uint32_t kBoth = 0x10001, kSigns = 0x8000 * kBoth;  // for the two halves of a word
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kInfinity = __builtin_huge_valf();

// Row is one token of a step. A row that only pads the step has a negative slot.
struct Row {
  int token, pos, slot;
};

// Block gives a kernel struct its launch shape.
template <int kThreadCount, int kShared = 0, int kResident = 1>
struct Block {
  static constexpr int kThreads = kThreadCount, kWarps = kThreadCount / 32;
  static constexpr int kSharedBytes = kShared, kBlocksPerSM = kResident;
  static_assert(kShared <= 99 * 1024, "must fit a GeForce card");
};

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <class Vector, class T>
DEVICE Vector& as(T* at) {
  return *reinterpret_cast<Vector*>(at);
}

template <class Vector, class T>
DEVICE const Vector& as(const T* at) {
  return *reinterpret_cast<const Vector*>(at);
}

// await_all_but is await_copies for a count that the launcher chose, from 0 to 4.
DEVICE void await_all_but(int pending) {
  if (pending > 2) {
    pending == 3 ? await_copies<3>() : await_copies<4>();
  } else if (pending == 2) {
    await_copies<2>();
  } else {
    pending == 1 ? await_copies<1>() : await_copies<0>();
  }
}

// arrives_last is true in the last of count blocks to call it, which then sees what
// the others wrote, and has cleared the counter. It overwrites a shared word.
DEVICE bool arrives_last(uint32_t* counter, int count, uint32_t* shared_word) {
  fence_device();
  sync_block();
  if (threadIdx.x == 0) *shared_word = atomic_add(counter, 1);
  sync_block();
  if (static_cast<int>(*shared_word) != count - 1) return false;
  fence_device();
  if (threadIdx.x == 0) *counter = 0;
  return true;
}

template <class T>
DEVICE Half narrow(float value) {
  return static_cast<Half>(T::pack(value, 0.f));
}

template <class T>
DEVICE void load8(float (&to)[8], const Half* from) {
  const uint4 v = as<uint4>(from);
  const uint32_t words[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float2 pair = T::unpack(words[i]);
    to[2 * i] = pair.x;
    to[2 * i + 1] = pair.y;
  }
}

DEVICE void load8(float (&to)[8], const float* from) {
  const float4 a = as<float4>(from), b = as<float4>(from + 4);
  to[0] = a.x, to[1] = a.y, to[2] = a.z, to[3] = a.w;
  to[4] = b.x, to[5] = b.y, to[6] = b.z, to[7] = b.w;
}

template <class T>
DEVICE uint4 narrow8(const float (&v)[8]) {
  return {T::pack(v[0], v[1]), T::pack(v[2], v[3]), T::pack(v[4], v[5]), T::pack(v[6], v[7])};
}

template <class T>
DEVICE void store8(Half* to, const float (&v)[8]) {
  as<uint4>(to) = narrow8<T>(v);
}

template <class T>
DEVICE void store4(Half* to, float4 v) {
  as<uint2>(to) = {T::pack(v.x, v.y), T::pack(v.z, v.w)};
}

DEVICE float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// divide is a / b at a third of its cost, given 1 / b.
DEVICE float divide(float a, float b, float inverse) { return fmaf(fmaf(-a * inverse, b, a), inverse, a * inverse); }

DEVICE float sum_squares(const float (&v)[8]) {
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 8; i++) sum += v[i] * v[i];
  return sum;
}

DEVICE float swiglu(float gate, float up) { return fast_divide(gate, 1.f + fast_exp2(-kLog2E * gate)) * up; }

struct Sum {
  template <class T>
  DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Max {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  DEVICE uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

struct SumAndMax {
  DEVICE float2 operator()(float2 a, float2 b) const { return {a.x + b.x, fmaxf(a.y, b.y)}; }
};

// reduce_lanes combines each aligned group of kLanes lanes, and tells them all.
template <int kLanes, class T, class Combine>
DEVICE T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

// reduce_block tells every thread the result. A barrier must pass before
// scratch, of kWarps entries, is used again.
template <int kWarps, class T, class Combine>
DEVICE T reduce_block(T value, Combine combine, T* scratch) {
  value = reduce_lanes<32>(value, combine);
  if (lane_id() == 0) scratch[warp_id()] = value;
  sync_block();
  return reduce_lanes<kWarps>(scratch[lane_id() % kWarps], combine);
}

// Rounding describes an 8-bit type as a sign and a magnitude. For int8 that is a
// float whose values are all subnormal.
struct Rounding {
  float largest;        // 0 where nothing is rounded
  uint32_t min_normal;  // as the bits of a float
  int dropped;          // the mantissa bits that a float has and the type lacks

  // Adding a power of two whose last place is the result's does the rounding, ties to even.
  DEVICE float power(float size) const {
    return __uint_as_float(max(__float_as_uint(size) & 0x7f800000u, min_normal) + (dropped << 23));
  }
  DEVICE float value(float x) const {
    const float size = fminf(fabsf(x), largest), big = power(size);
    return copysignf(size + big - big, x);
  }
  DEVICE uint32_t code(float x) const {
    const float size = fminf(fabsf(x), largest), big = power(size);
    const uint32_t binades = __float_as_uint(big) - (dropped << 23) - min_normal;
    return __float_as_uint(x) >> 31 << 7 | (__float_as_uint(size + big) - __float_as_uint(big) + (binades >> dropped));
  }
};
