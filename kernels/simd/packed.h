// packed: out[T,N] = in[T,K] * weight[N,K]^T for weights that stay packed, with the
// same neighbours as linear. A lane is a row, so nothing is summed across lanes.
//
// Order   A block's products are summed by ascending column, or exactly where they
//         are integers. Blocks are scaled and added in ascending order. Both paths
//         do just this, so an output has the same bits in any batch.
// One T   Bound by memory. Codes are unpacked in registers as they stream by.
// More T  A panel of operands is unpacked once, and serves every tile of tokens.
//         Integer pairs make twice the products of floats in an instruction.
// Oracle  ref.Linear on the weights of quant.Layout.Decode.
#pragma once

#include "inputs.h"
#include "linear.h"
#include "nibbles.h"

enum {
  STREAM_VECTORS = HEIGHT / LANES < 4 ? HEIGHT / LANES : 4,
  WAYS = 4 / STREAM_VECTORS, // an exact sum is split, so that four chains hide the latency
  STREAM_TILES = 2,
  PANEL_TILES = PANEL_ROWS / HEIGHT,
  LONG_STRETCH = 512,  // columns: a panel stays in L2, and a tile of tokens in L1
  SHORT_STRETCH = 128, // for few tokens: the panel stays in L1, and memory is never left idle
  UNPACKED_TILE_BYTES = (LONG_STRETCH + 2 * LONG_STRETCH / UNIT) * STEP_BYTES,
};

typedef struct {
  char inputs[OWN_INPUT_BYTES];
  char panel[PANEL_TILES][UNPACKED_TILE_BYTES];
  float totals[PANEL_TILES][PANEL_TOKENS + PACKED_TOKENS][HEIGHT];
} packed_scratch;

_Static_assert(sizeof(packed_scratch) <= MIN_SCRATCH, "inputs, a panel and its totals fit the scratch");

INLINE vec multiply_add(bool paired, vec sum, vec operands, const char *input) {
  vec x = load_word_everywhere(input); // a float, or two int16s
  return paired ? add_pair_products(sum, (shorts)operands, (shorts)x) : fmadd(operands, x, sum);
}

INLINE void add_block(bool paired, float *total, vec sum, vec scale, vec zero, block_terms terms) {
  if (paired) {
    sum = fmadd(-zero, splat(terms.sum), __builtin_convertvector((mask)sum, vec));
    scale *= terms.scale;
  }
  store(total, fmadd(sum, scale, load(total)));
}

// Adds one token's products with the cursor's next columns, which are whole blocks, to a tile's totals.
INLINE void stream_stretch(code_type code, float *totals, const packed_op *p, cursor *from, const char *inputs,
                           const block_terms *first_terms, int cols, const lookup_table *table) {
  bool paired = is_paired(code);
  cursor c;
  for (int row = 0; row < HEIGHT; row += STREAM_VECTORS * LANES) {
    const char *x = inputs;
    const block_terms *terms = first_terms;
    c = *from;
    for (int col = 0; col < cols; col += p->block, terms++) {
      enter_block(&c, p);
      vec sums[2][STREAM_VECTORS] = {0}, scales[STREAM_VECTORS], zeros[STREAM_VECTORS];
      for (int left = min(p->block, cols - col); left > 0; left -= UNIT, x += 4 * steps_in(paired, UNIT)) {
        if (takes_nibbles(code)) {
          multiply_nibbles(code, sums[0], sums[1], c.unit, x, table);
        } else {
          UNROLL for (int step = 0; step < steps_in(paired, UNIT); step++) {
            vec *sum = sums[paired ? step % WAYS : 0], operands[2];
            UNROLL for (int v = 0; v < STREAM_VECTORS; v++) {
              if (v % 2 == 0) load_operands(code, operands, c.unit, row + v * LANES, step, table);
              sum[v] = multiply_add(paired, sum[v], operands[v % 2], x + 4 * step);
            }
          }
        }
        leave_unit(code, &c);
      }
      block_terms scaled = paired ? *terms : (block_terms){0};
      load_scaling(STREAM_VECTORS, scales, zeros, &c, p, row);
      UNROLL for (int v = 0; v < STREAM_VECTORS; v++) {
        vec sum = (vec)((bits)sums[0][v] + ((bits)sums[1][v] << 8 * takes_nibbles(code)));
        add_block(paired, totals + row + v * LANES, sum, scales[v], zeros[v], scaled);
      }
    }
  }
  *from = c;
}

// Tiles of nibbles take turns, as a core reads two streams faster than one. Others would lose more by the turns.
INLINE void stream_tiles_as(code_type code, float (*totals)[HEIGHT], const packed_op *p, cursor *cursors, int tiles,
                            const char *inputs) {
  lookup_table table = make_table(p->table);
  const block_terms *terms = terms_in(inputs, p);
  if (!takes_nibbles(code)) {
    for (int i = 0; i < tiles; i++) stream_stretch(code, totals[i], p, &cursors[i], inputs, terms, p->cols, &table);
    return;
  }
  int blocks = SHORT_STRETCH / p->block, stretch = blocks * p->block;
  for (int col = 0; col < p->cols; col += stretch, terms += blocks) {
    _Alignas(64) char split[2 * SHORT_STRETCH];
    int cols = min(stretch, p->cols - col);
    split_inputs(split, inputs + 2 * col, cols);
    for (int i = 0; i < tiles; i++) stream_stretch(code, totals[i], p, &cursors[i], split, terms, cols, &table);
  }
}

OUTLINE void stream_tiles(float (*totals)[HEIGHT], const packed_op *p, cursor *cursors, int tiles, const char *inputs) {
  FOR_CODE(p->code, stream_tiles_as, totals, p, cursors, tiles, inputs);
}

// Two vectors of rows of an unpacked tile, and the tokens that they meet.
typedef struct {
  const packed_op *op;
  const char *weights, *inputs;
  const block_terms *terms;
  float *totals;
  int cols;
} strip;

INLINE void multiply_strip_of(int tokens, bool paired, const strip *s) {
  const char *w = s->weights, *x = s->inputs, *terms = (const char *)s->terms;
  int64_t stride = s->op->input_bytes;
  float *totals = s->totals;
  for (int col = 0; col < s->cols; col += s->op->block, terms += sizeof(block_terms)) {
    const char *scaling = w;
    w += 2 * STEP_BYTES;
    vec sums[PACKED_TOKENS][2];
    UNROLL for (int t = 0; t < tokens; t++) sums[t][0] = sums[t][1] = splat(0);
    const char *end = x + 4 * steps_in(paired, min(s->op->block, s->cols - col));
    do {
      UNROLL for (int step = 0; step < 2; step++, w += STEP_BYTES, x += 4) {
        vec operands[2] = {load(w), load(w + sizeof(vec))};
        UNROLL for (int t = 0; t < tokens; t++) {
          UNROLL for (int v = 0; v < 2; v++) sums[t][v] = multiply_add(paired, sums[t][v], operands[v], x + t * stride);
        }
      }
    } while (x != end);
    UNROLL for (int v = 0; v < 2; v++) {
      vec scale = load(scaling + v * sizeof(vec)), zero = load(scaling + STEP_BYTES + v * sizeof(vec));
      UNROLL for (int t = 0; t < tokens; t++) {
        add_block(paired, totals + t * HEIGHT + v * LANES, sums[t][v], scale, zero,
                  paired ? *(const block_terms *)(terms + t * stride) : (block_terms){0});
      }
    }
  }
}

INLINE void multiply_strip_as(bool paired, const strip *s, int tokens) {
  if (PACKED_TOKENS > 6 && tokens == PACKED_TOKENS) {
    multiply_strip_of(PACKED_TOKENS, paired, s);
  } else {
    FOR_COUNT(tokens, PACKED_TOKENS < 6 ? PACKED_TOKENS : 6, multiply_strip_of, paired, s);
  }
}

OUTLINE void multiply_strip(const strip *s, int tokens) {
  is_paired(s->op->code) ? multiply_strip_as(true, s, tokens) : multiply_strip_as(false, s, tokens);
}

// Returns one tile of the matrix, counting through its parts.
INLINE packed_part tile_at(const packed_op *p, int index) {
  const packed_part *part = p->parts;
  for (; index * HEIGHT >= part->rows; part++) index -= ceil_div(part->rows, HEIGHT);
  return (packed_part){part->data + index * p->tile_bytes, part->row + index * HEIGHT,
                       min(HEIGHT, part->rows - index * HEIGHT)};
}

static void multiply_tiles(packed_scratch *s, const packed_op *p, const char *inputs, int tokens, int first,
                           int tiles) {
  bool paired = is_paired(p->code);
  int stretch = (tokens > MAX_STREAMED ? LONG_STRETCH : SHORT_STRETCH) / p->block * p->block;
  cursor cursors[PANEL_TILES];
  for (int i = 0; i < tiles; i++) cursors[i] = start_of(tile_at(p, first + i).data);
  for (int col = 0; col < p->cols; col += stretch) {
    strip at = {.op = p, .cols = min(stretch, padded_cols(p) - col)};
    for (int i = 0; i < tiles; i++) unpack(s->panel[i], &cursors[i], p, at.cols);
    for (int token = 0, n; token < tokens; token += n) {
      n = tokens - token >= PACKED_TOKENS ? PACKED_TOKENS : min(tokens - token, 6);
      at.inputs = inputs + token * p->input_bytes + 4 * steps_in(paired, col);
      at.terms = terms_in(inputs + token * p->input_bytes, p) + col / p->block;
      for (int row = 0; row < tiles * HEIGHT; row += 2 * LANES) {
        // Each strip fetches its part of the next tile of tokens.
        for (int t = n + row / (2 * LANES); t < 2 * n && tokens > MAX_STREAMED; t += tiles * HEIGHT / (2 * LANES))
          fetch_bytes(at.inputs + t * p->input_bytes, 4 * steps_in(paired, at.cols));
        at.weights = s->panel[row / HEIGHT] + 4 * (row % HEIGHT);
        at.totals = s->totals[row / HEIGHT][token] + row % HEIGHT;
        multiply_strip(&at, n);
      }
    }
  }
}

static void write_totals(const packed_op *p, packed_part tile, patch at, const float *totals) {
  for (int64_t token = at.token; token < at.token + at.tokens; token++, totals += HEIGHT) {
    float *out = p->out + token * p->width + tile.row;
    for (int r = 0; r < tile.rows; r += LANES) {
      vec y = load(totals + r) * (load(tile.data + r * sizeof(float)) * p->factor);
      if (p->bias) y += load_upto(p->bias + tile.row + r, tile.rows - r);
      if (p->accumulate) y += load_upto(out + r, tile.rows - r);
      store_upto(out + r, y, tile.rows - r);
    }
  }
}

// The patch's rows count tiles.
static void multiply_packed(packed_scratch *s, const packed_op *p, const char *inputs, patch at) {
  int height = at.tokens > MAX_STREAMED ? PANEL_TILES : 1;
  for (int first = at.row; first < at.row + at.rows; first += height) {
    int tiles = min(height, at.row + at.rows - first);
    for (int i = 0; i < tiles; i++) memset(s->totals[i], 0, at.tokens * sizeof s->totals[i][0]);
    multiply_tiles(s, p, inputs, at.tokens, first, tiles);
    for (int i = 0; i < tiles; i++) write_totals(p, tile_at(p, first + i), at, s->totals[i][0]);
  }
}

// Multiplies a patch of one token. With SwiGLU, each tile of the gate goes with that of the up projection.
static void stream_packed(const packed_op *p, const char *inputs, patch at) {
  int parts = p->gated ? 2 : 1, count = at.rows * parts;
  for (int first = 0; first < count; first += STREAM_TILES) {
    int n = min(STREAM_TILES, count - first);
    _Alignas(64) float totals[STREAM_TILES][HEIGHT] = {0};
    packed_part tiles[STREAM_TILES];
    cursor cursors[STREAM_TILES];
    for (int i = 0; i < n; i++) {
      tiles[i] = tile_at(p, at.row + (first + i) / parts + (first + i) % parts * p->tiles / 2);
      cursors[i] = start_of(tiles[i].data);
    }
    stream_tiles(totals, p, cursors, n, inputs);
    for (int i = 0; i < n; i++) write_totals(p, tiles[i], at, totals[i]);
  }
}

// With SwiGLU, a task takes the same tiles of the gate and of the up projection.
INLINE grid packed_grid(const op *o) {
  const packed_op *p = &o->as.packed;
  bool in_pairs = o->rows == 1 && takes_nibbles(p->code) && !p->gated && p->tiles >= 2 * STREAM_TILES * o->threads;
  return (grid){o->rows, PACKED_TOKENS, p->gated ? p->tiles / 2 : p->tiles, in_pairs ? STREAM_TILES : 1, PANEL_TILES, PANEL_TOKENS};
}

static int count_packed(const op *o, int threads) {
  return count_patches(packed_grid(o), o->as.packed.tiles * o->as.packed.tile_bytes, threads);
}

INLINE void run_patch(const op *o, patch at, worker *self, __typeof__(multiply_packed) multiply) {
  const packed_op *p = &o->as.packed;
  packed_scratch *s = (packed_scratch *)self->scratch;
  const char *inputs = p->prepared + at.token * p->input_bytes;
  if (prepares_alone(o)) {
    for (int row = 0; row < o->rows && self->task_streak == 0; row++)
      prepare_inputs(s->inputs + row * p->input_bytes, p, row);
    inputs = s->inputs;
  }
  if (o->rows == 1) {
    stream_packed(p, inputs, at);
  } else {
    multiply(s, p, inputs, at);
    if (p->gated) multiply(s, p, inputs, (patch){at.token, at.tokens, p->tiles / 2 + at.row, at.rows});
  }
  if (!p->gated) return;
  int width = p->width / 2, row = at.row * HEIGHT;
  gate_patch(p->gated, p->out, width, (patch){at.token, at.tokens, row, min(at.rows * HEIGHT, width - row)}, p->gate);
}

static void run_packed(const op *o, int task, worker *self) {
  run_patch(o, patch_of(packed_grid(o), task, o->tasks), self, multiply_packed);
}
