// The primitives of vector.h for AVX-512: 32 registers of 16 floats.
#pragma once

#define LANES 16
#define TILE_TOKENS 6
#define PACKED_TOKENS 12
#define TILE_VECTORS 4
#include "vector.h"

INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec pick(mask m, vec yes, vec no) { return (vec)((m & (mask)yes) | (~m & (mask)no)); }
INLINE bool any(mask m) { return _mm512_test_epi32_mask((__m512i)m, (__m512i)m) != 0; }
INLINE vec load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vec load_bf16(const void *p) { return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)), 16); }
INLINE mask load_int8(const void *p) { return (mask)_mm512_cvtepi8_epi32(_mm_loadu_si128(p)); }
INLINE mask load_uint8(const void *p) { return (mask)_mm512_cvtepu8_epi32(_mm_loadu_si128(p)); }
INLINE halves load_bytes_as_halves(const void *p) { return (halves)_mm512_cvtepu8_epi16(_mm256_loadu_si256(p)); }
INLINE void store_low_halves(void *p, bits v) { _mm256_storeu_si256(p, _mm512_cvtepi32_epi16((__m512i)v)); }

INLINE vec load_e5m2(const void *p) {
  return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm_loadu_si128(p)), 8));
}

INLINE vec load_e4m3(const void *p) {
  return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(p)), 7) & _mm256_set1_epi16(~0x4000));
}

INLINE void widen_halves(vec out[2], halves f16) {
  out[0] = _mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)f16));
  out[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)f16, 1));
}

// These two alone need VNNI. As assembly, they keep the compiler from using that elsewhere.
INLINE vec add_pair_products(vec sum, shorts a, shorts b) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// Each lane adds the products of four unsigned bytes with four signed ones.
INLINE vec add_byte_products(vec sum, halves a, vec b) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// The table is there twice, so the fifth bit of an index does no harm. Its low bytes follow.
INLINE lookup_table make_table(const int16_t *values) {
  __m256i all = _mm256_loadu_si256((const void *)values);
  return (lookup_table){{(halves)_mm512_broadcast_i64x4(all), (halves)_mm512_broadcast_i32x4(_mm256_cvtepi16_epi8(all))}};
}

INLINE halves look_up(const lookup_table *table, halves index) {
  return (halves)_mm512_permutexvar_epi16((__m512i)index, (__m512i)table->parts[0]);
}

INLINE halves look_up_bytes(const lookup_table *table, halves index) {
  return (halves)_mm512_shuffle_epi8((__m512i)table->parts[1], (__m512i)index);
}

INLINE quad sum_each(vec a, vec b, vec c, vec d) {
  __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  __m512 quarters = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}
