// The kernels in the compiler's own vectors of 4 floats, which become NEON or SSE2.
#define KERNELS llmd_portable
#define LANES 4
#ifdef __aarch64__
#define TILE_TOKENS 5
#define PACKED_TOKENS 6
#define TILE_VECTORS 4
#else
#define TILE_TOKENS 2
#define PACKED_TOKENS 4
#define TILE_VECTORS 2
#endif
#include "vector.h"

INLINE vec splat(float x) { return (vec){x, x, x, x}; }
INLINE vec larger(vec a, vec b) { return pick(a > b, a, b); }
INLINE vec smaller(vec a, vec b) { return pick(a < b, a, b); }
INLINE vec pick(mask m, vec yes, vec no) { return (vec)((m & (mask)yes) | (~m & (mask)no)); }
INLINE bool any(mask m) { return (m[0] | m[1] | m[2] | m[3]) != 0; }

INLINE quad sum_each(vec a, vec b, vec c, vec d) {
  return ((quad){a[0], b[0], c[0], d[0]} + (quad){a[1], b[1], c[1], d[1]}) +
         ((quad){a[2], b[2], c[2], d[2]} + (quad){a[3], b[3], c[3], d[3]});
}

// Loads n values of a narrow type, and converts them to a vector of n lanes.
#define LOAD_WIDENED(type, n, p, to)                      \
  __extension__({                                         \
    type __attribute__((vector_size(n * sizeof(type)))) v; \
    memcpy(&v, p, sizeof v);                              \
    __builtin_convertvector(v, to);                       \
  })

INLINE mask load_int8(const void *p) { return LOAD_WIDENED(int8_t, LANES, p, mask); }
INLINE mask load_uint8(const void *p) { return LOAD_WIDENED(uint8_t, LANES, p, mask); }
INLINE halves load_bytes_as_halves(const void *p) { return LOAD_WIDENED(uint8_t, 2 * LANES, p, halves); }

INLINE void store_low_halves(void *p, bits v) {
  uint16_t low[LANES] = {(uint16_t)v[0], (uint16_t)v[1], (uint16_t)v[2], (uint16_t)v[3]};
  memcpy(p, low, sizeof low);
}

INLINE vec from_f16(bits v) {
  uint16_t low[LANES];
  store_low_halves(low, v);
  return load_f16(low);
}

INLINE vec load_e4m3(const void *p) { return from_f16((bits)load_int8(p) << 7 & 0xbf80); }
INLINE vec load_e5m2(const void *p) { return from_f16((bits)load_uint8(p) << 8); }

INLINE void widen_halves(vec out[2], halves f16) {
  for (int v = 0; v < 2; v++) out[v] = load_f16((const char *)&f16 + v * sizeof f16 / 2);
}

INLINE lookup_table make_table(const int16_t *values) {
  return (lookup_table){{(halves)load(values), (halves)load(values + 2 * LANES)}};
}

INLINE halves look_up(const lookup_table *table, halves index) {
  index &= 15;
  for (int i = 0; i < 2 * LANES; i++) index[i] = ((const uint16_t *)table->parts)[index[i]];
  return index;
}

INLINE halves look_up_bytes(const lookup_table *table, halves index) { return look_up(table, index) | look_up(table, index >> 8) << 8; }

#ifdef __SSE2__
#include <emmintrin.h>

INLINE vec add_pair_products(vec sum, shorts a, shorts b) {
  return (vec)((mask)sum + (mask)_mm_madd_epi16((__m128i)a, (__m128i)b));
}
#else
INLINE mask low_half(shorts v) { return (mask)((bits)v << 16) >> 16; }

INLINE vec add_pair_products(vec sum, shorts a, shorts b) {
  return (vec)((mask)sum + low_half(a) * low_half(b) + ((mask)a >> 16) * ((mask)b >> 16));
}
#endif

#ifdef __aarch64__
#include <arm_neon.h>

INLINE vec fmadd(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec load_bf16(const void *p) { return (vec)vshll_n_u16(vld1_u16(p), 16); }
INLINE vec load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
#else
INLINE vec fmadd(vec a, vec b, vec c) { return a * b + c; }

INLINE vec load_bf16(const void *p) { return (vec)(LOAD_WIDENED(uint16_t, LANES, p, bits) << 16); }

INLINE vec load_f16(const void *p) {
  bits high = (bits)load_bf16(p), rest = (high & 0x7fff0000) >> 3, exponent = rest & 0x0f800000;
  vec normal = (vec)(rest + (112u << 23)), subnormal = (vec)(rest + (113u << 23)) - 0x1p-14f;
  vec size = pick(exponent == 0, subnormal, pick(exponent == 0x0f800000, (vec)(rest | 0x7f800000), normal));
  return (vec)((bits)size | (high & 0x80000000));
}
#endif

#include "kernels.h"
