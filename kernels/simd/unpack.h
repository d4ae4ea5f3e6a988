// Reading the tiles of a packed matrix, which package tiles describes.
//
// A step is one operand for each row: two columns as 16-bit integers where the
// codes are paired, and otherwise one column as a float.
#pragma once

#include "vector.h"

enum {
  UNIT = 16,                // columns
  STEP_BYTES = 4 * HEIGHT,  // of operands
  FETCH_DISTANCE = 4 << 10, // covers the latency of memory at one core's best rate
};

INLINE bool is_paired(code_type code) { return code <= TABLE_CODE; }
INLINE int steps_in(bool paired, int cols) { return paired ? cols / 2 : cols; }

INLINE int bits_of(code_type code) {
  const int sizes[] = {[INT2_CODE] = 2,  [INT3_CODE] = 3, [INT4_CODE] = 4, [INT8_CODE] = 8,
                       [TABLE_CODE] = 4, [E3M2_CODE] = 6, [E4M3_CODE] = 8, [E4M7_CODE] = 12,
                       [INT5_CODE] = 5,  [INT6_CODE] = 6, [E2M1_CODE] = 4};
  return sizes[code];
}

INLINE int unit_bytes(code_type code) { return HEIGHT * UNIT * bits_of(code) / 8; }

// Calls f with a constant first argument, so that f is compiled once for each code.
#define FOR_CODE(code, f, ...)                        \
  ((code) == INT4_CODE    ? f(INT4_CODE, __VA_ARGS__)  \
   : (code) == INT8_CODE  ? f(INT8_CODE, __VA_ARGS__)  \
   : (code) == E2M1_CODE  ? f(E2M1_CODE, __VA_ARGS__)  \
   : (code) == TABLE_CODE ? f(TABLE_CODE, __VA_ARGS__) \
   : (code) == E4M3_CODE  ? f(E4M3_CODE, __VA_ARGS__)  \
   : (code) == INT5_CODE  ? f(INT5_CODE, __VA_ARGS__)  \
   : (code) == INT6_CODE  ? f(INT6_CODE, __VA_ARGS__)  \
   : (code) == INT2_CODE  ? f(INT2_CODE, __VA_ARGS__)  \
   : (code) == INT3_CODE  ? f(INT3_CODE, __VA_ARGS__)  \
   : (code) == E3M2_CODE  ? f(E3M2_CODE, __VA_ARGS__)  \
                          : f(E4M7_CODE, __VA_ARGS__))

// Returns 16 bits of each of the streams that start with those of `row`.
INLINE halves load_word(code_type code, const char *unit, int row, int word) {
  if (2 * word + 1 == bits_of(code)) return load_bytes_as_halves(unit + 4 * HEIGHT * word + 2 * row);
  return (halves)load(unit + (word * HEIGHT + row) * (is_paired(code) ? 4 : 2));
}

// Returns a code of each stream, in the low or the top bits. The other bits may be set.
INLINE halves load_codes(code_type code, const char *unit, int row, int step, bool at_top) {
  int size = bits_of(code), word = step * size / 16, shift = step * size % 16, spare = 16 - size - shift;
  halves first = load_word(code, unit, row, word);
  if (spare >= 0) return at_top ? first << spare : first >> shift;
  halves second = load_word(code, unit, row, word + 1);
  return at_top ? first >> -spare | second << (16 + spare) : first >> shift | second << (16 - shift);
}

// Returns the operands of the low or the high nibbles of a word of 4-bit codes, a byte each.
INLINE halves load_nibbles(code_type code, const char *unit, int row, int word, bool high, const lookup_table *table) {
  halves codes = load_word(code, unit, row, word) >> 4 * high & 0x0f0f;
  return code == E2M1_CODE ? look_up_bytes(table, codes) : codes;
}

// Loads a step of a unit for two vectors of rows. A float is short by the difference
// between its exponent's bias and float16's, which packed_op.factor makes up.
INLINE void load_operands(code_type code, vec out[2], const char *unit, int row, int step, const lookup_table *table) {
  if (code == E2M1_CODE) {
    UNROLL for (int v = 0; v < 2; v++) { // two steps share a look-up
      halves both = load_nibbles(code, unit, row + v * LANES, step / 4, step % 2, table);
      out[v] = (vec)(step % 4 < 2 ? both & 0xff : both >> 8);
    }
    return;
  } else if (is_paired(code)) {
    UNROLL for (int v = 0; v < 2; v++) {
      halves codes = load_codes(code, unit, row + v * LANES, step, false);
      out[v] = (vec)(code == TABLE_CODE ? look_up(table, codes) : codes & (uint16_t)((1 << bits_of(code)) - 1));
    }
    return;
  }
  int gap = code == E3M2_CODE ? 2 : 1; // the exponent bits that float16 has more
  uint16_t fields = 0x8000 | ((1 << (bits_of(code) - 1)) - 1) << (16 - gap - bits_of(code));
  widen_halves(out, (halves)((shorts)load_codes(code, unit, row, step, true) >> gap) & fields);
}

// A place in a tile.
typedef struct {
  const char *scaling, *unit;
  int left; // the group's columns that no block has taken
} cursor;

INLINE cursor start_of(const char *tile) { return (cursor){.unit = tile + HEIGHT * sizeof(float)}; }

INLINE void enter_block(cursor *c, const packed_op *p) {
  if (c->left == 0) {
    fetch_bytes(c->unit + FETCH_DISTANCE, p->scaling_bytes);
    *c = (cursor){c->unit, c->unit + p->scaling_bytes, p->group};
  }
  c->left -= p->block;
}

INLINE void leave_unit(code_type code, cursor *c) {
  UNROLL for (int at = 0; at < unit_bytes(code); at += 64) fetch(c->unit + FETCH_DISTANCE + at);
  c->unit += unit_bytes(code);
}

INLINE void load_field_as(dtype type, int vectors, vec *out, const char *field, int row) {
  UNROLL for (int v = 0; v < vectors; v++) out[v] = load_as(type, field + (row + v * LANES) * size_of(type));
}

// Loads the scales and the zero points of the cursor's group.
INLINE void load_scaling(int vectors, vec *scales, vec *zeros, const cursor *c, const packed_op *p, int row) {
  if (p->scale == ABSENT) {
    UNROLL for (int v = 0; v < vectors; v++) scales[v] = splat(1);
  } else if (p->scale == E4M3) {
    load_field_as(E4M3, vectors, scales, c->scaling, row);
  } else if (p->scale == E8M0) {
    load_field_as(E8M0, vectors, scales, c->scaling, row);
  } else {
    FOR_DTYPE(p->scale, load_field_as, vectors, scales, c->scaling, row);
  }
  if (p->zero == ABSENT) {
    UNROLL for (int v = 0; v < vectors; v++) zeros[v] = splat(p->usual_zero);
  } else if (p->zero == UINT8) {
    load_field_as(UINT8, vectors, zeros, c->scaling + p->zeros_at, row);
  } else {
    FOR_DTYPE(p->zero, load_field_as, vectors, zeros, c->scaling + p->zeros_at, row);
  }
}

// Enters the next block, and writes a step of its scales and one of its zero points. Returns their end.
INLINE char *unpack_scaling(char *out, cursor *c, const packed_op *p) {
  enter_block(c, p);
  load_scaling(HEIGHT / LANES, (vec *)out, (vec *)(out + STEP_BYTES), c, p, 0);
  return out + 2 * STEP_BYTES;
}

// Unpacks the cursor's next columns. Each block becomes its scaling and the steps of its codes.
INLINE void unpack_as(code_type code, char *out, cursor *from, const packed_op *p, int cols) {
  lookup_table table = make_table(p->table);
  cursor c = *from;
  for (int col = 0; col < cols; col += p->block) {
    out = unpack_scaling(out, &c, p);
    for (int left = min(p->block, cols - col); left > 0; left -= UNIT) {
      for (int row = 0; row < HEIGHT; row += 2 * LANES) {
        UNROLL for (int step = 0; step < steps_in(is_paired(code), UNIT); step++)
          load_operands(code, (vec *)(out + step * STEP_BYTES + 4 * row), c.unit, row, step, &table);
      }
      out += steps_in(is_paired(code), UNIT) * STEP_BYTES;
      leave_unit(code, &c);
    }
  }
  *from = c;
}

OUTLINE void unpack(char *out, cursor *from, const packed_op *p, int cols) {
  FOR_CODE(p->code, unpack_as, out, from, p, cols);
}
