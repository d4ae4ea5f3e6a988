// linear, for bfloat16 weights on the tile unit.
//
// Inputs  Each is split into three bfloat16s, whose sum is exactly the float. That
//         triples the products, of which the unit makes 16 times as many as AVX-512.
//         They lie as [16 tokens][step][term][pair of columns][token].
// Order   Every output adds its steps of 32 columns by ascending column, and a step's
//         terms in one order. So it has the same bits in any batch.
// Few T   Bound by memory. 32 rows stream by, as stored.
// Many T  Bound by the caches. A stretch of a band's inputs stays in L2 while the
//         panel's rows pass, and the next rows are fetched meanwhile.
// Oracle  ref.Linear.
#pragma once

#include "amx.h"
#include "linear.h"

enum {
  STEP = 32, // columns
  TERMS = 3,
  PAIR = 2 * SIDE, // rows or tokens: the sums are two tiles each way
  BAND_TOKENS = 128,
  BAND_ROWS = 512,
  BAND_STRETCH = 1024,
  STREAM_LEAD = 256, // columns: how far ahead rows that stream by are fetched
  SPLIT_STRETCH = 512,
  FLATTEST = 8, // columns for each row
};

// The sums of a pair of tiles of rows and a pair of tiles of tokens: [token tile][row][token].
typedef struct {
  _Alignas(64) float at[2][PAIR][SIDE];
} pair_sums;

_Static_assert(BAND_ROWS / PAIR * (BAND_TOKENS / PAIR) * sizeof(pair_sums) <= MIN_SCRATCH, "sums fit the scratch");

// A matrix as flat as a router has too few pairs of tiles to share among the threads.
INLINE bool suits_tiles(const linear_op *l) {
  const matrix *w = &l->weight;
  return w->type == BF16 && w->cols % STEP == 0 && w->rows >= PAIR && w->rows * FLATTEST > w->cols;
}

// For one token, every thread splitting it anew costs less than a barrier.
INLINE bool splits_alone(int rows, int cols) {
  return rows == 1 && cols * (sizeof(float) + 2 * TERMS) + sizeof(pair_sums) <= MIN_SCRATCH;
}

static int count_norm_for_tiles(const op *o, int threads) {
  return o->as.rowwise.fused && splits_alone(o->rows, o->as.rowwise.width) ? 0 : count_rowwise(o, threads);
}

INLINE void transpose(vec v[SIDE]) {
  UNROLL for (int span = 1; span < SIDE; span *= 2) {
    mask lane = lane_numbers(), from = (lane & ~span) + (((lane & span) != 0) & SIDE);
    UNROLL for (int i = 0; i < SIDE; i++) {
      if (i & span) continue;
      vec a = v[i], b = v[i + span];
      v[i] = _mm512_permutex2var_ps(a, (__m512i)from, b);
      v[i + span] = _mm512_permutex2var_ps(a, (__m512i)(from + span), b);
    }
  }
}

// Writes n words of each term, `apart` bytes from each other.
INLINE void split_pairs(char *out, int64_t apart, vec even, vec odd, int n) {
  UNROLL for (int term = 0; term < TERMS; term++) {
    bits low = (bits)even & 0xffff0000, high = (bits)odd & 0xffff0000;
    _mm512_mask_storeu_epi32(out + term * apart, (1 << n) - 1, (__m512i)(high | low >> 16));
    even -= (vec)low, odd -= (vec)high;
  }
}

static void split_token(char *out, const float *in, int cols) {
  for (int col = 0; col < cols; col += STEP, out += 2 * TERMS * STEP) {
    vec a = load(in + col), b = load(in + col + LANES);
    split_pairs(out, 2 * STEP, _mm512_permutex2var_ps(a, (__m512i)(2 * lane_numbers()), b),
                _mm512_permutex2var_ps(a, (__m512i)(2 * lane_numbers() + 1), b), LANES);
  }
}

static int count_split(const op *o, int threads) {
  const linear_op *l = &o->as.linear;
  if (!suits_tiles(l) || splits_alone(o->rows, l->weight.cols)) return 0;
  return ceil_div(o->rows, SIDE) * ceil_div(l->weight.cols, SPLIT_STRETCH);
}

static void run_split(const op *o, int task, worker *self) {
  const linear_op *l = &o->as.linear;
  int64_t cols = l->weight.cols, stretches = ceil_div(cols, SPLIT_STRETCH), token = task / stretches * SIDE;
  int n = min(SIDE, o->rows - token), first = task % stretches * SPLIT_STRETCH;
  for (int col = first; col < min(first + SPLIT_STRETCH, cols); col += LANES) {
    vec columns[SIDE];
    UNROLL for (int t = 0; t < SIDE; t++) columns[t] = load(l->in + (token + min(t, n - 1)) * cols + col);
    transpose(columns);
    char *out = l->prepared + 2 * TERMS * (token * cols + col / STEP * STEP * n) + 2 * n * (col % STEP);
    UNROLL for (int i = 0; i < SIDE; i += 2) split_pairs(out + 2 * n * i, 2 * STEP * n, columns[i], columns[i + 1], n);
  }
}

// Tiles 0 to 3 hold sums, 4 and 5 weights, and 6 and 7 the inputs of that many tokens.
INLINE void shape_for_tokens(int tokens) {
  tile_shapes s = {0};
  for (int half = 0; half < 2; half++) {
    int bytes = 4 * max(0, min(SIDE, tokens - half * SIDE));
    shape_tile(&s, 2 * half, SIDE, bytes), shape_tile(&s, 2 * half + 1, SIDE, bytes);
    shape_tile(&s, 4 + half, SIDE, 2 * STEP), shape_tile(&s, 6 + half, SIDE, bytes);
  }
  TILES_BEGIN(s);
}

// A pair of tiles of rows, a pair of tiles of tokens, and a stretch of their columns.
typedef struct {
  pair_sums *sums;
  const char *weights, *inputs; // at column 0
  int tokens, cols, first, end;
  // Where the rows that come next have column `first`, and how many of them to fetch.
  const char *later;
  int later_rows, lead; // with a lead, fetching starts in these rows, that many columns on
} pair_product;

INLINE void multiply_pair_as(bool both, pair_product p) {
  enum { SUM_STRIDE = SIDE * sizeof(float) };
  int64_t stride = 2 * (int64_t)p.cols, left = 4 * min(p.tokens, SIDE), right = 4 * (p.tokens - SIDE);
  const char *x = p.inputs + TERMS * left * p.first / 2, *y = p.inputs + TERMS * (SIDE * stride + right * p.first / 2);
  if (p.first == 0) {
    TILE_ZERO(0);
    TILE_ZERO(1);
    if (both) TILE_ZERO(2);
    if (both) TILE_ZERO(3);
  } else {
    TILE_LOAD(0, p.sums->at[0][0], SUM_STRIDE);
    TILE_LOAD(1, p.sums->at[0][SIDE], SUM_STRIDE);
    if (both) TILE_LOAD(2, p.sums->at[1][0], SUM_STRIDE);
    if (both) TILE_LOAD(3, p.sums->at[1][SIDE], SUM_STRIDE);
  }
  for (int col = p.first; col < p.end; col += STEP) {
    int lead = col + p.lead;
    const char *ahead = !p.lead ? p.later + 2 * (col - p.first) : lead < p.cols ? p.weights + 2 * lead : p.later + 2 * (lead - p.cols);
    TILE_LOAD(4, p.weights + 2 * col, stride);
    UNROLL for (int term = 0; term < TERMS; term++, x += SIDE * left, y += SIDE * right) {
      // In one burst, the fetches would hold up the loads of tiles.
      for (int r = term * p.later_rows / TERMS; r < (term + 1) * p.later_rows / TERMS; r++) fetch(ahead + r * stride);
      TILE_LOAD(6, x, left);
      if (term == 0) TILE_LOAD(5, p.weights + SIDE * stride + 2 * col, stride);
      TILE_PRODUCT(bf16ps, 0, 4, 6);
      TILE_PRODUCT(bf16ps, 1, 5, 6);
      if (!both) continue;
      TILE_LOAD(7, y, right);
      TILE_PRODUCT(bf16ps, 2, 4, 7);
      TILE_PRODUCT(bf16ps, 3, 5, 7);
    }
  }
  TILE_STORE(0, p.sums->at[0][0], SUM_STRIDE);
  TILE_STORE(1, p.sums->at[0][SIDE], SUM_STRIDE);
  if (both) TILE_STORE(2, p.sums->at[1][0], SUM_STRIDE);
  if (both) TILE_STORE(3, p.sums->at[1][SIDE], SUM_STRIDE);
}

OUTLINE void multiply_pair(const pair_product *p) {
  p->tokens > SIDE ? multiply_pair_as(true, *p) : multiply_pair_as(false, *p);
}

// Writes the part of the sums, which start at row `first`, that lies in the patch.
static void write_sums(const linear_op *l, const pair_sums *sums, int first, patch p) {
  for (int token = 0; token < p.tokens; token += SIDE) {
    for (int r = 0; r < PAIR; r += SIDE) {
      mask row = lane_numbers() + first + r;
      __mmask16 within = _mm512_movepi32_mask((__m512i)((row >= p.row) & (row < p.row + p.rows)));
      vec y[SIDE], bias = l->bias ? load(l->bias + first + r) : splat(0);
      UNROLL for (int i = 0; i < SIDE; i++) y[i] = load(sums->at[token / SIDE][r + i]);
      transpose(y);
      float *out = l->out + (int64_t)(p.token + token) * l->width + first + r;
      for (int t = 0; t < min(SIDE, p.tokens - token); t++, out += l->width) {
        vec before = _mm512_maskz_loadu_ps(l->accumulate ? within : 0, out);
        _mm512_mask_storeu_ps(out, within, y[t] + bias + before);
      }
    }
  }
}

static void multiply_band(const linear_op *l, const char *inputs, patch p, pair_sums *all) {
  const matrix *w = &l->weight;
  int pairs = ceil_div(p.tokens, PAIR), stretch = pairs > 1 ? BAND_STRETCH : w->cols, shaped = 0;
  int share = ceil_div(PAIR, pairs); // of the next rows, which each pair of tokens fetches
  int64_t token_bytes = 2 * TERMS * (int64_t)w->cols, row_bytes = 2 * (int64_t)w->cols;
  for (int col = 0; col < w->cols; col += stretch) {
    int end = min(col + stretch, w->cols);
    pair_sums *sums = all;
    for (int row = p.row; row < p.row + p.rows; row += PAIR) {
      int first = min(row, w->rows - PAIR); // the last rows repeat some before them
      const char *later = row + PAIR < p.row + p.rows || end == w->cols ? matrix_at(w, row + PAIR, col) : matrix_at(w, p.row, end);
      for (int token = 0; token < p.tokens; token += PAIR, sums += pairs > 1) {
        pair_product product = {sums, matrix_at(w, first, 0), inputs + (p.token + token) * token_bytes,
                                min(PAIR, p.tokens - token), w->cols, col, end,
                                later + token / PAIR * share * row_bytes, share, pairs == 1 ? STREAM_LEAD : 0};
        if (shaped != product.tokens) shape_for_tokens(shaped = product.tokens);
        multiply_pair(&product);
        patch done = {p.token + token, product.tokens, row, min(PAIR, p.row + p.rows - row)};
        if (end == w->cols) write_sums(l, sums, first, done);
      }
    }
  }
  TILES_END();
}

INLINE grid band_grid(const op *o, int threads) {
  grid g = linear_grid(o);
  g.tile_tokens = g.tile_rows = PAIR, g.panel_tokens = BAND_TOKENS;
  // Tall panels read the inputs less often, but every thread needs a few.
  int panels = ceil_div(4 * threads, ceil_div(max(g.tokens, 1), BAND_TOKENS));
  g.panel_rows = min(BAND_ROWS, round_up(ceil_div(g.rows, panels), PAIR));
  return g;
}

static int count_linear_tiles(const op *o, int threads) {
  const matrix *w = &o->as.linear.weight;
  if (!suits_tiles(&o->as.linear)) return llmd_avx512[LINEAR].count(o, threads);
  return count_patches(band_grid(o, threads), 2 * (int64_t)w->rows * w->cols, threads);
}

static void run_linear_tiles(const op *o, int task, worker *self) {
  const linear_op *l = &o->as.linear;
  if (!suits_tiles(l)) {
    llmd_avx512[LINEAR].run(o, task, self);
    return;
  }
  pair_sums *sums = (pair_sums *)self->scratch;
  const char *inputs = l->prepared;
  int cols = l->weight.cols;
  if (splits_alone(o->rows, cols)) {
    float *normed = (float *)(sums + 1);
    if (self->task_streak == 0 && l->before) normalise(normed, l->before, cols, l->norm);
    if (self->task_streak == 0) split_token((char *)(normed + cols), l->before ? normed : l->in, cols);
    inputs = (const char *)(normed + cols);
  }
  grid g = band_grid(o, o->threads);
  patch p = patch_of(g, task, o->tasks);
  multiply_band(l, inputs, p, sums);
  if (!l->gated) return;
  multiply_band(l, inputs, (patch){p.token, p.tokens, g.rows + p.row, p.rows}, sums);
  gate_patch(l->gated, l->out, g.rows, p, l->gate);
}
