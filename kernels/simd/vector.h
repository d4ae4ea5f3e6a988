// The vectors that every kernel is written in. An instruction set's file defines
//
//   LANES         the floats in a vector
//   TILE_TOKENS   the tokens that a product keeps in registers, for 4 outputs each
//   PACKED_TOKENS the same in a packed product, for 2 vectors of outputs each
//   TILE_VECTORS  the vectors that attention keeps in registers, for each of 6 rows
//
// then includes this file, defines the primitives below, and includes kernels.h.
//
// The compiler may not fuse or reorder arithmetic: a sum must have the same bits
// in every tile shape that it is inlined into. GCC obeys through -std=c11.
#pragma once

#include <float.h>
#include <math.h>
#include <string.h>

#include "ops.h"

#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16)));
typedef uint16_t halves __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));

// 16 values of 16 bits, as look_up wants them.
typedef struct {
  halves parts[2];
} lookup_table;

// Adding this to a small number rounds it to an integer, and leaves that in the low bits.
#define ROUNDER 0x1.8p23f

INLINE vec splat(float x);
INLINE vec fmadd(vec a, vec b, vec c); // a*b + c
INLINE vec larger(vec a, vec b);       // b, if either is a NaN
INLINE vec smaller(vec a, vec b);      // likewise
INLINE vec pick(mask m, vec yes, vec no);
INLINE bool any(mask m);
INLINE vec load_bf16(const void *p);
INLINE vec load_f16(const void *p);
INLINE vec load_e4m3(const void *p); // over 256, and with no NaN
INLINE vec load_e5m2(const void *p);
INLINE mask load_int8(const void *p);
INLINE mask load_uint8(const void *p);
INLINE halves load_bytes_as_halves(const void *p);
INLINE void store_low_halves(void *p, bits v);
INLINE void widen_halves(vec out[2], halves f16);
// Each lane adds the products of its two pairs to an int32. That is typed as a float,
// as a cast would make the compiler copy every sum in every step.
INLINE vec add_pair_products(vec sum, shorts a, shorts b);
INLINE lookup_table make_table(const int16_t *values);
INLINE halves look_up(const lookup_table *table, halves index); // by the low 4 bits
INLINE halves look_up_bytes(const lookup_table *table, halves index); // the low byte of an entry, for each byte
// Sums the lanes of each argument, all in the same order.
INLINE quad sum_each(vec a, vec b, vec c, vec d);

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int unit) { return ceil_div(a, unit) * unit; }
// Where part i starts, when n things are cut into nearly equal parts.
INLINE int part_start(int n, int i, int parts) { return (int)((int64_t)n * i / parts); }
INLINE int64_t size_of(dtype type) { return type == F32 ? 4 : type < F32 ? 2 : 1; }

INLINE vec keep(mask m, vec v) { return (vec)(m & (mask)v); }
INLINE vec magnitude(vec v) { return (vec)((bits)v & 0x7fffffff); }
INLINE float sum_lanes(vec v) { return sum_each(v, v, v, v)[0]; }

INLINE float largest_lane(vec v) {
  quad quads[LANES / 4];
  memcpy(quads, &v, sizeof v);
  UNROLL for (int q = 1; q < LANES / 4; q++) {
    for (int i = 0; i < 4; i++) quads[0][i] = quads[q][i] > quads[0][i] ? quads[q][i] : quads[0][i];
  }
  float a = quads[0][0] > quads[0][1] ? quads[0][0] : quads[0][1],
        b = quads[0][2] > quads[0][3] ? quads[0][2] : quads[0][3];
  return a > b ? a : b;
}

INLINE mask lane_numbers(void) {
  mask numbers = {0};
  UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

INLINE vec load(const void *p) {
  vec v;
  memcpy(&v, p, sizeof v);
  return v;
}

// Returns 32 bits in every lane.
INLINE vec load_word_everywhere(const char *p) {
  float word;
  memcpy(&word, p, sizeof word);
  return splat(word);
}

INLINE void store(float *p, vec v) { memcpy(p, &v, sizeof v); }

INLINE vec load_as(dtype type, const void *p) {
  switch (type) {
  case BF16: return load_bf16(p);
  case F16: return load_f16(p);
  case E4M3: return load_e4m3(p);
  case E5M2: return load_e5m2(p);
  case INT8: return __builtin_convertvector(load_int8(p), vec);
  case UINT8: return __builtin_convertvector(load_uint8(p), vec);
  case E8M0: return larger((vec)((bits)load_uint8(p) << 23), splat(0x1p-127f));
  default: return load(p);
  }
}

OUTLINE vec load_short(dtype type, const void *p, int n) {
  _Alignas(vec) char padded[sizeof(vec)] = {0};
  memcpy(padded, p, n * size_of(type));
  return load_as(type, padded);
}

// The _upto forms touch no more than n values, and read the other lanes as zero.
INLINE vec load_as_upto(dtype type, const void *p, int n) {
  return __builtin_expect(n >= LANES, 1) ? load_as(type, p) : load_short(type, p, n);
}

INLINE vec load_upto(const float *p, int n) { return load_as_upto(F32, p, n); }

OUTLINE void store_short(float *p, vec v, int n) { memcpy(p, &v, n * sizeof(float)); }

INLINE void store_upto(float *p, vec v, int n) {
  if (__builtin_expect(n >= LANES, 1)) {
    store(p, v);
  } else {
    store_short(p, v, n);
  }
}

// e^x to about two units in the last place. It is 0 below -87, stops growing at
// 88, and keeps a NaN.
INLINE vec exponential(vec x) {
  mask vanishes = x < -87.0f;
  x = smaller(splat(88), larger(splat(-87), x));
  vec shifted = fmadd(x, splat((float)M_LOG2E), splat(ROUNDER)), n = shifted - ROUNDER;
  // r = x - n ln 2, with ln 2 in two parts so that the first product is exact.
  vec r = fmadd(n, splat(-(float)(M_LN2 - 0x1.62ep-1)), fmadd(n, splat(-0x1.62ep-1f), x));
  // Taylor's series, with its terms paired so that few steps wait on each other.
  vec square = r * r, low = fmadd(r, splat(1.0f / 6), splat(0.5f)),
      middle = fmadd(r, splat(1.0f / 120), splat(1.0f / 24));
  vec high = fmadd(fmadd(r, splat(1.0f / 5040), splat(1.0f / 720)), square, middle);
  vec series = fmadd(fmadd(high, square, low), square, r + 1.0f);
  return keep(~vanishes, series * (vec)(((bits)shifted + 127) << 23));
}

// Brings a line into L2, which has more misses in flight than L1 does.
INLINE void fetch(const void *p) { __builtin_prefetch(p, 0, 2); }

INLINE void fetch_bytes(const void *p, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) fetch((const char *)p + at);
}

// Calls f with a constant first argument, so that f is compiled once for each dense type.
#define FOR_DTYPE(type, f, ...) \
  ((type) == BF16 ? f(BF16, __VA_ARGS__) : (type) == F16 ? f(F16, __VA_ARGS__) : f(F32, __VA_ARGS__))

#define FOR_CACHE_TYPE(type, f, ...)       \
  ((type) == E4M3   ? f(E4M3, __VA_ARGS__) \
   : (type) == E5M2 ? f(E5M2, __VA_ARGS__) \
   : (type) == INT8 ? f(INT8, __VA_ARGS__) \
                    : FOR_DTYPE(type, f, __VA_ARGS__))

// Likewise for a count n from 1 to most, which is at most 6.
#define FOR_COUNT(n, most, f, ...)                 \
  ((n) == (most)            ? f(most, __VA_ARGS__) \
   : (most) > 5 && (n) == 5 ? f(5, __VA_ARGS__)    \
   : (most) > 4 && (n) == 4 ? f(4, __VA_ARGS__)    \
   : (most) > 3 && (n) == 3 ? f(3, __VA_ARGS__)    \
   : (most) > 2 && (n) == 2 ? f(2, __VA_ARGS__)    \
                            : f(1, __VA_ARGS__))
