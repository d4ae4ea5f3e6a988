//go:build amd64

// The kernels for AVX2 with FMA and F16C: 16 registers of 8 floats.
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define KERNELS llmd_avx2
#define LANES 8
#define TILE_TOKENS 3
#define PACKED_TOKENS 6
#define TILE_VECTORS 2
#include "vector.h"

INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec pick(mask m, vec yes, vec no) { return _mm256_blendv_ps(no, yes, (__m256)m); }
INLINE bool any(mask m) { return _mm256_movemask_ps((__m256)m) != 0; }
INLINE vec load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vec load_bf16(const void *p) { return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(p)), 16); }
INLINE mask load_int8(const void *p) { return (mask)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)); }
INLINE mask load_uint8(const void *p) { return (mask)_mm256_cvtepu8_epi32(_mm_loadl_epi64(p)); }
INLINE halves load_bytes_as_halves(const void *p) { return (halves)_mm256_cvtepu8_epi16(_mm_loadu_si128(p)); }

INLINE vec load_e5m2(const void *p) {
  return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadl_epi64(p)));
}

INLINE vec load_e4m3(const void *p) {
  return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(p)), 7) & _mm_set1_epi16(~0x4000));
}

INLINE void store_low_halves(void *p, bits v) {
  __m256i low = (__m256i)(v & 0xffff);
  _mm_storeu_si128(p, _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE void widen_halves(vec out[2], halves f16) {
  out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)f16));
  out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)f16, 1));
}

INLINE vec add_pair_products(vec sum, shorts a, shorts b) {
  // Left to itself, the compiler regroups these sums and runs out of registers.
  __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return sum;
}

// One shuffle finds the low bytes and another the high ones. The upper byte of an
// index is 0, so the first also yields the low byte of entry 0, which the second takes off.
INLINE lookup_table make_table(const int16_t *values) {
  halves all = (halves)load(values);
  __m256i bytes = _mm256_packus_epi16((__m256i)(all & 0xff), (__m256i)(((all >> 8) - all[0]) & 0xff));
  __m256i low = _mm256_permute4x64_epi64(bytes, 0x88), high = _mm256_permute4x64_epi64(bytes, 0xdd);
  return (lookup_table){{(halves)low, (halves)high}};
}

INLINE halves look_up(const lookup_table *table, halves index) {
  index &= 15;
  return (halves)_mm256_shuffle_epi8((__m256i)table->parts[0], (__m256i)index) +
         ((halves)_mm256_shuffle_epi8((__m256i)table->parts[1], (__m256i)index) << 8);
}

INLINE halves look_up_bytes(const lookup_table *table, halves index) {
  return (halves)_mm256_shuffle_epi8((__m256i)table->parts[0], (__m256i)index);
}

INLINE quad sum_each(vec a, vec b, vec c, vec d) {
  __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
