// packed, for several tokens on the tile unit, where the operands fit in a byte.
//
// The unit multiplies bytes, so the 16-bit inputs are taken apart into low and high ones.
// Their two sums add up to the very integer that the other paths find, so the bits are theirs.
//
// Layout  One product takes `depth` columns. Inputs and operands both put a column of its
//         first half in each word's even bytes, and that of the second half in the odd ones.
// Bound   The vector units, which scale each block's sums while the next are made.
// Oracle  The packed product of AVX-512.
#pragma once

#include "amx.h"
#include "packed.h"

enum {
  FEWEST_BYTE_TOKENS = 5, // for fewer, vectors are as fast
  BYTE_TILES = 4,
  BYTE_STRETCH = 256, // columns: their operands stay in L1 while all tokens pass
};

// One block's sums for a tile of tokens, and where they belong.
typedef struct {
  _Alignas(64) int32_t low[SIDE][HEIGHT], high[SIDE][HEIGHT];
  const char *scaling, *terms;
  float *totals;
  int first; // the tokens before it were in the last tile too
} block_sums;

typedef struct {
  _Alignas(64) char panel[(BYTE_STRETCH / 4 + 2 * BYTE_STRETCH / UNIT) * STEP_BYTES];
  block_sums sums[2];
  float totals[BYTE_TILES][PANEL_TOKENS + SIDE][HEIGHT];
} byte_scratch;

_Static_assert(sizeof(byte_scratch) <= MIN_SCRATCH, "operands and totals fit the scratch");

// The columns of one product.
INLINE int depth_of(const packed_op *p) { return (p->block | padded_cols(p)) % (4 * UNIT) == 0 ? 4 * UNIT : 2 * UNIT; }

INLINE bool suits_bytes(const op *o) {
  const packed_op *p = &o->as.packed;
  return o->rows >= FEWEST_BYTE_TOKENS && p->code < TABLE_CODE && (p->block | padded_cols(p)) % (2 * UNIT) == 0;
}

// The low bytes of two vectors of 16-bit values, and their high bytes.
INLINE halves low_bytes(halves first, halves second) { return (first & 0xff) | second << 8; }
INLINE halves high_bytes(halves first, halves second) { return first >> 8 | (second & 0xff00); }

// Leaves each product's inputs as their low bytes, and then their high ones.
static void run_prepare_bytes(const op *o, int task, worker *self) {
  llmd_avx512[PREPARE].run(o, task, self);
  if (!suits_bytes(o)) return;
  const packed_op *p = &o->as.packed;
  int depth = depth_of(p);
  __mmask16 words = (1 << depth / 4) - 1;
  FOR_ROWS (row) {
    char *x = p->prepared + row * p->input_bytes;
    for (char *end = x + 2 * padded_cols(p); x != end; x += 2 * depth) {
      halves first = (halves)_mm512_maskz_loadu_epi32(words, x), second = (halves)_mm512_maskz_loadu_epi32(words, x + depth);
      _mm512_mask_storeu_epi32(x, words, (__m512i)low_bytes(first, second));
      _mm512_mask_storeu_epi32(x + depth, words, (__m512i)high_bytes(first, second));
    }
  }
}

// Is unpack, with a byte for each operand.
INLINE void unpack_bytes_as(code_type code, char *out, cursor *from, const packed_op *p, int cols) {
  if (code >= TABLE_CODE) return;
  lookup_table table = make_table(p->table);
  cursor c = *from;
  int depth = depth_of(p), half = depth / (2 * UNIT);
  for (int col = 0; col < cols; col += p->block) {
    out = unpack_scaling(out, &c, p);
    for (int left = min(p->block, cols - col); left > 0; left -= depth) {
      for (int unit = 0; unit < half; unit++) {
        UNROLL for (int step = 0; step < UNIT / 2; step++, out += STEP_BYTES) {
          vec first[2], second[2];
          load_operands(code, first, c.unit, 0, step, &table);
          load_operands(code, second, c.unit + half * unit_bytes(code), 0, step, &table);
          UNROLL for (int v = 0; v < 2; v++) ((halves *)out)[v] = low_bytes((halves)first[v], (halves)second[v]);
        }
        leave_unit(code, &c);
      }
      for (int unit = 0; unit < half; unit++) leave_unit(code, &c);
    }
  }
  *from = c;
}

OUTLINE void unpack_bytes(char *out, cursor *from, const packed_op *p, int cols) {
  FOR_CODE(p->code, unpack_bytes_as, out, from, p, cols);
}

// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 operands.
INLINE void shape_for_blocks(int tokens, int depth) {
  tile_shapes s = {0};
  for (int t = 0; t < 8; t++) shape_tile(&s, t, t < 6 ? tokens : depth / 4, t / 2 == 2 ? depth : 64);
  TILES_BEGIN(s);
}

INLINE void scale_sums(const block_sums *b, int tokens, int64_t stride) {
  vec scales[2] = {load(b->scaling), load(b->scaling + sizeof(vec))};
  vec zeros[2] = {load(b->scaling + STEP_BYTES), load(b->scaling + STEP_BYTES + sizeof(vec))};
  const char *terms = b->terms + b->first * stride;
  float *totals = b->totals;
  _Pragma("GCC unroll 2") for (int64_t t = b->first; t < tokens; t++, terms += stride) {
    block_terms scaled = *(const block_terms *)terms;
    UNROLL for (int v = 0; v < 2; v++) {
      bits sum = (bits)load(&b->low[t][v * LANES]) + ((bits)load(&b->high[t][v * LANES]) << 8);
      add_block(true, totals + t * HEIGHT + v * LANES, (vec)sum, scales[v], zeros[v], scaled);
    }
  }
}

// Multiplies the unpacked stretch, which starts at `col`, by every token. A block's
// sums are scaled while the next one's are made, as a tile's store takes long.
OUTLINE void multiply_stretch(byte_scratch *s, const packed_op *p, const char *inputs, int tokens, int col, int cols,
                              float *totals) {
  int64_t stride = p->input_bytes;
  int height = min(tokens, SIDE), block = p->block, depth = depth_of(p);
  block_sums *earlier = NULL;
  for (int token = 0; token < tokens; token += SIDE) {
    int first = min(token, tokens - height);
    const char *x = inputs + first * stride + 2 * col, *w = s->panel;
    const block_terms *terms = terms_in(inputs + first * stride, p) + col / block;
    for (int done = 0; done < cols; done += block, terms++) {
      block_sums *b = &s->sums[earlier == s->sums];
      b->scaling = w, b->terms = (const char *)terms, b->totals = totals + first * HEIGHT, b->first = token - first;
      w += 2 * STEP_BYTES;
      TILE_ZERO(0);
      TILE_ZERO(1);
      TILE_ZERO(2);
      TILE_ZERO(3);
      for (int left = min(block, cols - done); left > 0; left -= depth, x += 2 * depth, w += depth / 4 * STEP_BYTES) {
        TILE_LOAD(4, x, stride);
        TILE_LOAD(6, w, STEP_BYTES);
        TILE_PRODUCT(buud, 0, 4, 6);
        TILE_LOAD(7, w + sizeof(vec), STEP_BYTES);
        TILE_PRODUCT(buud, 1, 4, 7);
        TILE_LOAD(5, x + depth, stride);
        TILE_PRODUCT(bsud, 2, 5, 6);
        TILE_PRODUCT(bsud, 3, 5, 7);
      }
      if (earlier) scale_sums(earlier, height, stride);
      earlier = b;
      TILE_STORE(0, b->low[0], sizeof b->low[0]);
      TILE_STORE(1, b->low[0] + LANES, sizeof b->low[0]);
      TILE_STORE(2, b->high[0], sizeof b->high[0]);
      TILE_STORE(3, b->high[0] + LANES, sizeof b->high[0]);
    }
  }
  scale_sums(earlier, height, stride);
}

static void multiply_bytes(packed_scratch *scratch, const packed_op *p, const char *inputs, patch at) {
  byte_scratch *s = (byte_scratch *)scratch;
  shape_for_blocks(min(at.tokens, SIDE), depth_of(p));
  int stretch = BYTE_STRETCH / p->block * p->block;
  int height = at.tokens > MAX_STREAMED ? BYTE_TILES : 1;
  for (int first = at.row; first < at.row + at.rows; first += height) {
    int tiles = min(height, at.row + at.rows - first);
    cursor cursors[BYTE_TILES];
    for (int i = 0; i < tiles; i++) {
      cursors[i] = start_of(tile_at(p, first + i).data);
      memset(s->totals[i], 0, at.tokens * sizeof s->totals[i][0]);
    }
    for (int col = 0; col < p->cols; col += stretch) {
      int cols = min(stretch, padded_cols(p) - col);
      for (int i = 0; i < tiles; i++) {
        unpack_bytes(s->panel, &cursors[i], p, cols);
        multiply_stretch(s, p, inputs, at.tokens, col, cols, s->totals[i][0]);
      }
    }
    for (int i = 0; i < tiles; i++) write_totals(p, tile_at(p, first + i), at, s->totals[i][0]);
  }
  TILES_END();
}

INLINE grid byte_grid(const op *o) {
  grid g = packed_grid(o);
  g.tile_tokens = SIDE, g.panel_rows = BYTE_TILES;
  return g;
}

static int count_packed_tiles(const op *o, int threads) {
  if (!suits_bytes(o)) return llmd_avx512[PACKED].count(o, threads);
  return count_patches(byte_grid(o), o->as.packed.tiles * o->as.packed.tile_bytes, threads);
}

static void run_packed_tiles(const op *o, int task, worker *self) {
  if (suits_bytes(o)) {
    run_patch(o, patch_of(byte_grid(o), task, o->tasks), self, multiply_bytes);
  } else {
    llmd_avx512[PACKED].run(o, task, self);
  }
}
