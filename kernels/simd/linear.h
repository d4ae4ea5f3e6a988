// linear: out[T,N] = in[T,K] * weight[N,K]^T, with an optional norm before it,
// and a bias, a residual or SwiGLU after it.
//
// Order   K is cut into stretches whose length depends on K alone. Within one,
//         lane i sums every LANES-th product; the lanes are then summed and added
//         to the output. Every tile and both paths do just this, so an output
//         has the same bits in any batch and on any number of threads.
// Few T   Bound by memory. Weights stream once, straight into registers.
// Many T  Bound by arithmetic. A panel of weights is widened into L2 once, and
//         each tile of tokens stays in L1 while the panel passes by.
// Oracle  ref.Linear.
#pragma once

#include "patches.h"

enum {
  TILE_ROWS = 4,
  MAX_STRETCH = 768, // TILE_TOKENS of them leave half of L1 free
};

_Static_assert(PANEL_ROWS *MAX_STRETCH * sizeof(float) <= MIN_SCRATCH, "a panel fits the scratch");

INLINE int stretch_length(int cols) { return round_up(ceil_div(cols, ceil_div(cols, MAX_STRETCH)), 32); }

typedef struct {
  float *out;
  const float *in;
  const char *weight;
  int64_t out_stride, in_stride, weight_stride; // the last in bytes
  int rows, cols;                               // rows <= TILE_ROWS
  const char *ahead;                            // fetched at the pace at which weight is read
  int64_t ahead_step;
} tile;

INLINE void multiply_step(int tokens, dtype type, vec sums[][TILE_ROWS], const tile *t, const char *const *rows,
                          int64_t col, int n) {
  vec x[TILE_TOKENS];
  UNROLL for (int i = 0; i < tokens; i++) x[i] = load_upto(t->in + i * t->in_stride + col, n);
  UNROLL for (int r = 0; r < TILE_ROWS; r++) {
    vec w = load_as_upto(type, rows[r] + col * size_of(type), n);
    UNROLL for (int i = 0; i < tokens; i++) sums[i][r] = fmadd(w, x[i], sums[i][r]);
  }
}

INLINE void add_sums(int tokens, vec sums[][TILE_ROWS], const tile *t) {
  UNROLL for (int i = 0; i < tokens; i++) {
    quad total = sum_each(sums[i][0], sums[i][1], sums[i][2], sums[i][3]), before;
    float *out = t->out + i * t->out_stride;
    if (__builtin_expect(t->rows == TILE_ROWS, 1)) {
      memcpy(&before, out, sizeof before);
      total += before;
      memcpy(out, &total, sizeof total);
    } else {
      for (int r = 0; r < t->rows; r++) out[r] += total[r];
    }
  }
}

// Multiplies the columns that fill whole vectors.
INLINE void multiply_tile(int tokens, dtype type, bool fetches, const tile *t) {
  const char *rows[TILE_ROWS]; // a short tile repeats its last row
  UNROLL for (int r = 0; r < TILE_ROWS; r++) rows[r] = t->weight + min(r, t->rows - 1) * t->weight_stride;
  vec sums[TILE_TOKENS][TILE_ROWS];
  UNROLL for (int i = 0; i < tokens; i++) { UNROLL for (int r = 0; r < TILE_ROWS; r++) sums[i][r] = splat(0); }
  const char *ahead = t->ahead;
  for (int64_t col = 0; col + LANES <= t->cols; col += LANES, ahead += t->ahead_step) {
    if (fetches) UNROLL for (int at = 0; at < TILE_ROWS * LANES * size_of(type); at += 64) fetch(ahead + at);
    multiply_step(tokens, type, sums, t, rows, col, LANES);
  }
  add_sums(tokens, sums, t);
}

// Multiplies the columns that are left, if any: no real model has them.
OUTLINE void multiply_ragged(dtype type, tile t, int tokens) {
  const char *rows[TILE_ROWS];
  for (int r = 0; r < TILE_ROWS; r++) rows[r] = t.weight + min(r, t.rows - 1) * t.weight_stride;
  for (; tokens > 0; tokens--, t.in += t.in_stride, t.out += t.out_stride) {
    vec sums[1][TILE_ROWS] = {0};
    multiply_step(1, type, sums, &t, rows, t.cols / LANES * LANES, t.cols % LANES);
    add_sums(1, sums, &t);
  }
}

INLINE void multiply_as(dtype type, bool fetches, const tile *t, int tokens) {
  FOR_COUNT(tokens, TILE_TOKENS, multiply_tile, type, fetches, t);
  if (t->cols % LANES != 0) multiply_ragged(type, *t, tokens);
}

INLINE void stream_as(dtype type, const linear_op *l, const float *in, patch p) {
  const matrix *w = &l->weight;
  int stretch = stretch_length(w->cols);
  tile t = {.out_stride = l->width, .in_stride = w->cols, .weight_stride = w->cols * size_of(type)};
  // A tile's rows are short streams that hardware cannot foresee, but the tiles
  // lie end to end. Each pass over a tile fetches its part of a later one.
  int64_t lead = TILE_ROWS * t.weight_stride + 4096;
  t.ahead_step = TILE_ROWS * LANES * size_of(type) / ceil_div(p.tokens, TILE_TOKENS);
  for (int row = p.row; row < p.row + p.rows; row += TILE_ROWS) {
    t.rows = min(TILE_ROWS, p.row + p.rows - row);
    for (int col = 0; col < w->cols; col += stretch) {
      t.cols = min(stretch, w->cols - col);
      t.weight = matrix_at(w, row, col);
      t.ahead = matrix_at(w, row, 0) + lead + TILE_ROWS * col * size_of(type);
      for (int token = 0; token < p.tokens; token += TILE_TOKENS, t.ahead += t.cols / LANES * t.ahead_step) {
        t.in = in + token * t.in_stride + col;
        t.out = l->out + token * t.out_stride + row;
        multiply_as(type, true, &t, min(TILE_TOKENS, p.tokens - token));
      }
    }
  }
}

OUTLINE void stream(const linear_op *l, const float *in, patch p) { FOR_DTYPE(l->weight.type, stream_as, l, in, p); }

OUTLINE void multiply_panel(const linear_op *l, patch p, int col, int cols, float *panel) {
  const matrix *w = &l->weight;
  int stride = round_up(cols, 16);
  for (int r = 0; r < p.rows; r++) {
    fetch_bytes(matrix_at(w, p.row + r + 2, col), cols * size_of(w->type));
    widen(panel + r * stride, w, p.row + r, col, cols);
  }
  tile t = {.out_stride = l->width, .in_stride = w->cols, .weight_stride = stride * sizeof(float), .cols = cols};
  for (int token = p.token; token < p.token + p.tokens; token += TILE_TOKENS) {
    t.in = l->in + token * t.in_stride + col;
    for (int r = 0; r < p.rows; r += TILE_ROWS) {
      // The next tile of tokens is fetched half a row at a time.
      int half = r / TILE_ROWS;
      if (half < 2 * TILE_TOKENS)
        fetch_bytes(t.in + (TILE_TOKENS + half / 2) * t.in_stride + half % 2 * cols / 2, cols * sizeof(float) / 2);
      t.rows = min(TILE_ROWS, p.rows - r);
      t.weight = (const char *)(panel + r * stride);
      t.out = l->out + token * t.out_stride + p.row + r;
      multiply_as(F32, false, &t, min(TILE_TOKENS, p.token + p.tokens - token));
    }
  }
}

static void multiply_patch(const op *o, const float *in, patch p, worker *self) {
  const linear_op *l = &o->as.linear;
  for (int64_t token = p.token; token < p.token + p.tokens; token++) {
    float *out = l->out + token * l->width + p.row;
    if (!l->accumulate) memset(out, 0, p.rows * sizeof(float));
    if (l->bias) add_to(out, l->bias + p.row, p.rows);
  }
  if (o->rows <= MAX_STREAMED) {
    stream(l, in, p);
    return;
  }
  int cols = l->weight.cols, stretch = stretch_length(cols);
  for (int col = 0; col < cols; col += stretch) multiply_panel(l, p, col, min(stretch, cols - col), self->scratch);
}

// With SwiGLU, a task takes the same rows of the gate and of the up projection.
INLINE grid linear_grid(const op *o) {
  const linear_op *l = &o->as.linear;
  return (grid){o->rows, TILE_TOKENS, l->gated ? l->weight.rows / 2 : l->weight.rows, TILE_ROWS, PANEL_ROWS, PANEL_TOKENS};
}

static int count_linear(const op *o, int threads) {
  const matrix *w = &o->as.linear.weight;
  return count_patches(linear_grid(o), (int64_t)w->rows * w->cols * size_of(w->type), threads);
}

static void run_linear(const op *o, int task, worker *self) {
  const linear_op *l = &o->as.linear;
  const float *in = l->in;
  int cols = l->weight.cols, width = linear_grid(o).rows;
  if (l->before && norm_is_fused(o->rows, cols)) {
    for (int row = 0; row < o->rows && self->task_streak == 0; row++)
      normalise(self->scratch + row * cols, l->before + row * cols, cols, l->norm);
    in = self->scratch;
  }
  patch p = patch_of(linear_grid(o), task, o->tasks);
  multiply_patch(o, in, p, self);
  if (!l->gated) return;
  multiply_patch(o, in, (patch){p.token, p.tokens, width + p.row, p.rows}, self);
  gate_patch(l->gated, l->out, width, p, l->gate);
}
