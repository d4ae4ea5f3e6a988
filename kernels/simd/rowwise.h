// The ops that work on each row by itself. A task is a few whole rows.
#pragma once

#include "vector.h"

INLINE void widen_as(dtype type, float *out, const char *in, int n) {
  for (int i = 0; i < n; i += LANES) store_upto(out + i, load_as_upto(type, in + i * size_of(type), n - i), n - i);
}

INLINE const char *matrix_at(const matrix *m, int row, int col) {
  return m->data + ((int64_t)row * m->cols + col) * size_of(m->type);
}

// Decodes n values of one row.
static void widen(float *out, const matrix *m, int row, int col, int n) {
  FOR_DTYPE(m->type, widen_as, out, matrix_at(m, row, col), n);
}

INLINE float inverse_rms(const float *in, int n, float eps) {
  vec squares = {0};
  for (int i = 0; i < n; i += LANES) {
    vec x = load_upto(in + i, n - i);
    squares = fmadd(x, x, squares);
  }
  return 1 / sqrtf(sum_lanes(squares) / n + eps);
}

INLINE void scale_by(float *out, const float *in, int n, float all, const float *each) {
  for (int i = 0; i < n; i += LANES)
    store_upto(out + i, load_upto(in + i, n - i) * all * load_upto(each + i, n - i), n - i);
}

static void normalise(float *out, const float *in, int n, norm by) {
  scale_by(out, in, n, inverse_rms(in, n, by.eps), by.scale);
}

static void activate(float *out, const float *gates, const float *ups, int n, gate by) {
  for (int i = 0; i < n; i += LANES) {
    vec g = smaller(splat(by.limit), load_upto(gates + i, n - i));
    vec u = larger(splat(-by.limit), smaller(splat(by.limit), load_upto(ups + i, n - i)));
    store_upto(out + i, g / (1.0f + exponential(-g * (by.slope + by.cubic * g * g))) * (u + by.shift), n - i);
  }
}

INLINE void swiglu(float *out, const float *gates, const float *ups, int n) {
  activate(out, gates, ups, n, (gate){.slope = 1, .limit = INFINITY});
}

static void add_to(float *out, const float *in, int n) {
  for (int i = 0; i < n; i += LANES) store_upto(out + i, load_upto(out + i, n - i) + load_upto(in + i, n - i), n - i);
}

// For a few rows, every thread normalising them anew costs less than a barrier.
INLINE bool norm_is_fused(int rows, int width) { return rows <= 4 && rows * width * sizeof(float) <= MIN_SCRATCH; }

static int count_none(const op *o, int threads) { return 0; }
static int count_rowwise(const op *o, int threads) { return min(o->rows, 2 * threads); }

static int count_norm(const op *o, int threads) {
  return o->as.rowwise.fused && norm_is_fused(o->rows, o->as.rowwise.width) ? 0 : count_rowwise(o, threads);
}

#define FOR_ROWS(row) \
  for (int64_t row = part_start(o->rows, task, o->tasks); row < part_start(o->rows, task + 1, o->tasks); row++)

static void run_embed(const op *o, int task, worker *self) {
  const embed_op *e = &o->as.embed;
  FOR_ROWS (row) {
    float *out = e->out + row * e->table.cols;
    int64_t held = (int64_t)o->batch->tokens[row] - e->first;
    if (held >= 0 && held < e->table.rows) {
      widen(out, &e->table, (int)held, 0, e->table.cols);
    } else {
      memset(out, 0, e->table.cols * sizeof(float));
    }
  }
}

static void run_norm(const op *o, int task, worker *self) {
  const rowwise_op *r = &o->as.rowwise;
  FOR_ROWS (row) normalise(r->out + row * r->width, r->in + row * r->width, r->width, r->norm);
}

static void run_swiglu(const op *o, int task, worker *self) {
  const rowwise_op *r = &o->as.rowwise;
  FOR_ROWS (row)
    activate(r->out + row * r->width, r->in + 2 * row * r->width, r->in + (2 * row + 1) * r->width, r->width, r->gate);
}

static void run_add(const op *o, int task, worker *self) {
  const rowwise_op *r = &o->as.rowwise;
  FOR_ROWS (row) add_to(r->out + row * r->width, r->in + row * r->width, r->width);
}

static void run_gather(const op *o, int task, worker *self) {
  const rowwise_op *r = &o->as.rowwise;
  FOR_ROWS (row)
    memcpy(r->out + row * r->width, r->in + (int64_t)o->batch->queries[row].row * r->width, r->width * sizeof(float));
}

static void run_angles(const op *o, int task, worker *self) {
  const angles_op *a = &o->as.angles;
  FOR_ROWS (row) {
    float *cosines = a->out + 2 * row * a->pairs, *sines = cosines + a->pairs;
    for (int i = 0; i < a->pairs; i++) {
      float angle = (float)o->batch->positions[row] * a->frequencies[i];
      cosines[i] = cosf(angle) * a->scale;
      sines[i] = sinf(angle) * a->scale;
    }
  }
}
