// One token's products with 4-bit codes, a byte at a time. On AVX-512 that takes a third fewer
// instructions than pairs do, and they bound a core that streams such codes. AVX2 gains nothing.
//
// An input is a signed low byte plus 256 times a signed high one. The sums of the two
// add up to the very integer that pairs give, so the bits are theirs.
#pragma once

#include "unpack.h"

#if LANES == 16

INLINE bool takes_nibbles(code_type code) { return code == INT4_CODE || code == E2M1_CODE; }

// Turns each 8 inputs into four words: the low bytes of those that meet a word's low
// nibbles, of those that meet its high nibbles, and then their high bytes likewise.
INLINE void split_inputs(char *out, const char *inputs, int cols) {
  __m256i half = _mm256_set1_epi16(0x80);
  __m256i order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 8, 2, 10, 4, 12, 6, 14, 1, 9, 3, 11, 5, 13, 7, 15));
  for (int at = 0; at < 2 * cols; at += 2 * UNIT) {
    __m256i bytes = _mm256_add_epi16(_mm256_loadu_si256((const void *)(inputs + at)), half) ^ half;
    _mm256_storeu_si256((void *)(out + at), _mm256_shuffle_epi8(bytes, order));
  }
}

// Multiplies a unit by its split inputs.
INLINE void multiply_nibbles(code_type code, vec low[HEIGHT / LANES], vec high[HEIGHT / LANES], const char *unit,
                             const char *inputs, const lookup_table *table) {
  UNROLL for (int i = 0; i < 4; i++) {
    const char *x = inputs + 16 * (i / 2) + 4 * (i % 2);
    UNROLL for (int v = 0; v < HEIGHT / LANES; v++) {
      halves operands = load_nibbles(code, unit, v * LANES, i / 2, i % 2, table);
      low[v] = add_byte_products(low[v], operands, load_word_everywhere(x));
      high[v] = add_byte_products(high[v], operands, load_word_everywhere(x + 8));
    }
  }
}

#else

INLINE bool takes_nibbles(code_type code) { return false; }
#define split_inputs(...) __builtin_unreachable()
#define multiply_nibbles(...) __builtin_unreachable()

#endif
