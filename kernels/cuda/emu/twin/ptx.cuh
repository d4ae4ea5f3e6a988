// The twin of ../../ptx.cuh in plain C++. It also checks what a card would
// forgive by luck: alignment, and that a copy is awaited before it is read.
#pragma once

#include <math.h>

#include "fibers.h"

#define DEVICE inline

#define EXPORT_KERNEL(name, ...)                                                                                \
  extern "C" {                                                                                                  \
  int name##_info[3] = {__VA_ARGS__::kThreads, __VA_ARGS__::kSharedBytes, sizeof(__VA_ARGS__::Args)};           \
  void name(const void* args, int grid_x, int grid_y) {                                                         \
    emu::launch(#name, name##_info, grid_x, grid_y, args,                                                       \
                [](const void* at) { __VA_ARGS__::run(*static_cast<const __VA_ARGS__::Args*>(at)); });          \
  }                                                                                                             \
  }

struct alignas(8) float2 { float x, y; };
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };

using emu::blockIdx;
using emu::threadIdx;
using std::max;
using std::min;

template <class To, class From>
inline To bits_as(From from) {
  To to = {};
  memcpy(&to, &from, min(sizeof to, sizeof from));
  return to;
}

inline float __uint_as_float(uint32_t bits) { return bits_as<float>(bits); }
inline uint32_t __float_as_uint(float value) { return bits_as<uint32_t>(value); }
inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_divide(float a, float b) { return a / b; }

template <class T>
inline T* shared_memory() { return reinterpret_cast<T*>(emu::shared); }

inline void release_next() {}
inline void await_previous() {}
inline void fence_device() {}
inline void sync_block() { emu::wait_for_block(); }
inline void sync_warp() { emu::wait_for_warp(nullptr, [](void* const*) {}); }

template <class T>
inline T shuffle(T value, int lane) {
  struct Exchange { T mine, theirs; int lane; } exchange = {value, value, lane & 31};
  emu::wait_for_warp(&exchange, [](void* const* lanes) {
    for (int i = 0; i < 32; i++) {
      auto* e = static_cast<Exchange*>(lanes[i]);
      e->theirs = static_cast<Exchange*>(lanes[e->lane])->mine;
    }
  });
  return exchange.theirs;
}

template <class T>
inline T shuffle_xor(T value, int mask) { return shuffle(value, threadIdx.x ^ mask); }

inline uint32_t warp_max(uint32_t value) {
  emu::wait_for_warp(&value, [](void* const* lanes) {
    uint32_t most = 0;
    for (int i = 0; i < 32; i++) most = max(most, *static_cast<uint32_t*>(lanes[i]));
    for (int i = 0; i < 32; i++) *static_cast<uint32_t*>(lanes[i]) = most;
  });
  return value;
}

inline bool any_lane(bool holds) {
  emu::wait_for_warp(&holds, [](void* const* lanes) {
    const bool any = std::any_of(lanes, lanes + 32, [](void* lane) { return *static_cast<bool*>(lane); });
    for (int i = 0; i < 32; i++) *static_cast<bool*>(lanes[i]) = any;
  });
  return holds;
}

inline uint32_t transposed(uint32_t pair) {
  const int g = threadIdx.x % 32 / 4, from = threadIdx.x % 4 * 8 + g / 2;
  const uint32_t first = shuffle(pair, from), second = shuffle(pair, from + 4);
  return (first >> g % 2 * 16 & 0xffff) | second >> g % 2 * 16 << 16;
}

inline uint32_t atomic_add(uint32_t* at, uint32_t value) { return std::exchange(*at, *at + value); }

inline void add_to(float* at, float value) { *at += value; }
inline void add_to(float* at, float4 v) {
  float4& sum = *reinterpret_cast<float4*>(at);
  sum = {sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w};
}
inline uint32_t and_or(uint32_t a, uint32_t mask, uint32_t b) { return (a & mask) | b; }

inline uint32_t permute(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t result = 0;
  for (int i = 0; i < 4; i++) {
    const uint32_t pick = picks >> 4 * i, byte = (uint64_t{high} << 32 | low) >> (pick & 7) * 8 & 0xff;
    result |= (pick & 8 ? byte / 128 * 0xff : byte) << 8 * i;
  }
  return result;
}

inline uint32_t extend_bytes(uint32_t word, int odd) { return permute(word, 0, odd ? 0xb391 : 0xa280); }

inline const void* aligned16(const void* at) {
  if (reinterpret_cast<uintptr_t>(at) % 16) emu::fail("a 16-byte access is misaligned");
  return at;
}

template <class T>
inline T load_fresh(const T* from) { return *from; }

inline void prefetch_l2(const void* at) { (void)*static_cast<const volatile char*>(at); }

__attribute__((noinline)) inline void copy_async(void* to, const void* from, bool valid) {
  aligned16(to);
  memset(to, 0xff, 16);  // NaN until it is awaited
  emu::current->copies.push_back({to, valid ? aligned16(from) : nullptr, emu::current->commits});
}

inline void copy_async_if(bool wanted, void* to, const void* from, bool valid) {
  if (wanted) copy_async(to, from, valid);
}

inline void commit_copies() { emu::current->commits++; }

template <int kPending>
inline void await_copies() {
  auto& copies = emu::current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < emu::current->commits - kPending; ++copy) {
    copy->from ? memcpy(copy->to, copy->from, 16) : memset(copy->to, 0, 16);
  }
  copies.erase(copies.begin(), copy);
}

template <bool kTransposed>
inline void load_tiles_as(uint32_t (&to)[4], const void* row) {
  struct Load { uint32_t* to; const uint16_t* row; } load = {to, static_cast<const uint16_t*>(aligned16(row))};
  emu::wait_for_warp(&load, [](void* const* lanes) {
    for (int lane = 0; lane < 32; lane++) {
      for (int tile = 0; tile < 4; tile++) {
        auto at = [&](int g, int k) -> uint32_t {
          return static_cast<Load*>(lanes[tile * 8 + (kTransposed ? k : g)])->row[kTransposed ? g : k];
        };
        static_cast<Load*>(lanes[lane])->to[tile] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

inline void load_tiles(uint32_t (&to)[4], const void* row) { load_tiles_as<false>(to, row); }
inline void load_tiles_transposed(uint32_t (&to)[4], const void* row) { load_tiles_as<true>(to, row); }

template <class T>
struct Arithmetic {
  __attribute__((noinline)) static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    const float2 x = T::unpack(a), y = T::unpack(b), z = T::unpack(c);
    return T::pack(x.x * y.x + z.x, x.y * y.y + z.y);
  }

  __attribute__((noinline)) static void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    struct Fragments { float* sum; const uint32_t* a; uint32_t b[2]; } mine = {sum, a, {b0, b1}};
    emu::wait_for_warp(&mine, [](void* const* lanes) {
      float left[16][16], right[16][8], product[16][8] = {};
      for (int lane = 0; lane < 32; lane++) {
        const auto* f = static_cast<Fragments*>(lanes[lane]);
        const int g = lane / 4, k = lane % 4 * 2;
        for (int i = 0; i < 4; i++) {
          const float2 pair = T::unpack(f->a[i]);
          left[g + i % 2 * 8][k + i / 2 * 8] = pair.x;
          left[g + i % 2 * 8][k + i / 2 * 8 + 1] = pair.y;
        }
        for (int i = 0; i < 2; i++) {
          const float2 pair = T::unpack(f->b[i]);
          right[k + i * 8][g] = pair.x;
          right[k + i * 8 + 1][g] = pair.y;
        }
      }
      for (int row = 0; row < 16; row++) {
        for (int k = 0; k < 16; k++) {
          for (int col = 0; col < 8; col++) product[row][col] += left[row][k] * right[k][col];
        }
      }
      for (int i = 0; i < 128; i++) {
        const int lane = i / 4;
        static_cast<Fragments*>(lanes[lane])->sum[i % 4] += product[lane / 4 + i % 4 / 2 * 8][lane % 4 * 2 + i % 2];
      }
    });
  }
};

struct BF16 : Arithmetic<BF16> {
  static constexpr int kMantissa = 7, kBias = 127;
  static uint32_t round(float value) {
    const uint32_t bits = __float_as_uint(value);
    return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static uint32_t pack(float first, float second) { return round(first) | round(second) << 16; }
  static float2 unpack(uint32_t word) { return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)}; }
};

// Not every compiler has _Float16. Scaling by 2^112 moves between the two exponent biases.
struct F16 : Arithmetic<F16> {
  static constexpr int kMantissa = 10, kBias = 15;
  static uint32_t round(float value) {
    const uint32_t sign = __float_as_uint(value) >> 16 & 0x8000;
    const float size = fabsf(value);
    if (!(size < 65520.f)) return sign | (isnan(value) ? 0x7fff : 0x7c00);
    if (size < 0x1p-14f) return sign | static_cast<uint32_t>(lrintf(size * 0x1p24f));
    const uint32_t bits = __float_as_uint(size * 0x1p-112f);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  }
  static float widen(uint32_t bits) {
    const uint32_t size = bits & 0x7fff;
    const float value = size >= 0x7c00 ? __uint_as_float(0x7f800000 | size << 13)
                        : size < 0x400 ? size * 0x1p-24f
                                       : __uint_as_float(size << 13) * 0x1p112f;
    return bits & 0x8000 ? -value : value;
  }
  static uint32_t pack(float first, float second) { return round(first) | round(second) << 16; }
  static float2 unpack(uint32_t word) { return {widen(word), widen(word >> 16)}; }
};
