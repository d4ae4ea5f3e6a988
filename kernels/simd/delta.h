// The gated delta rule, and the sigmoid gate of the attention beside it.
//
// A task takes one value head through one span, a token at a time, so a result has the same
// bits however its sequence was cut up. A head's state is its matrix as [key][value], then the
// last inputs of its query, key and value. Heads that share a key each keep those, and so share nothing.
#pragma once

#include "rowwise.h"

enum { TAPS = 4, STRIP = 4 }; // a strip is that many vectors of value columns

INLINE vec logistic(vec x) { return 1.0f / (1.0f + exponential(-x)); }

INLINE int delta_channels(const delta_op *d) { return 2 * d->key_dim + d->value_dim; }
INLINE int64_t head_floats(const delta_op *d) { return d->key_dim * d->value_dim + (TAPS - 1) * delta_channels(d); }
INLINE float *head_state(const delta_op *d, int state, int head) { return d->states + state * d->state_floats + head * head_floats(d); }

// Convolves n channels, and moves their inputs on by one position. Rows of taps and of past are `apart`.
static void convolve(float *out, const float *in, int n, const float *taps, float *past, int apart) {
  for (int i = 0; i < n; i += LANES) {
    vec later = load_upto(in + i, n - i), sum = later * load_upto(taps + (TAPS - 1) * apart + i, n - i);
    UNROLL for (int tap = TAPS - 2; tap >= 0; tap--) {
      vec earlier = load_upto(past + tap * apart + i, n - i);
      store_upto(past + tap * apart + i, later, n - i);
      sum = fmadd(earlier, load_upto(taps + tap * apart + i, n - i), sum);
      later = earlier;
    }
    store_upto(out + i, sum * logistic(sum), n - i);
  }
}

static void scale_to_length(float *x, int n, float length) {
  float factor = inverse_rms(x, n, 1e-6f / n) * length / sqrtf(n);
  for (int i = 0; i < n; i += LANES) store_upto(x + i, load_upto(x + i, n - i) * factor, n - i);
}

typedef struct {
  const float *q, *k;
  float decay, beta;
  int key_dim, value_dim;
} delta_token;

// Updates n columns of the matrix, and replaces their values by their outputs.
INLINE void delta_strip(int vectors, int n, float *matrix, float *values, const delta_token t) {
  vec predicted[STRIP] = {0}, update[STRIP], out[STRIP] = {0};
  for (int key = 0; key < t.key_dim; key++) {
    UNROLL for (int j = 0; j < vectors; j++)
      predicted[j] = fmadd(splat(t.k[key]), load_upto(matrix + key * t.value_dim + j * LANES, n - j * LANES), predicted[j]);
  }
  UNROLL for (int j = 0; j < vectors; j++) update[j] = (load_upto(values + j * LANES, n - j * LANES) - predicted[j] * t.decay) * t.beta;
  for (int key = 0; key < t.key_dim; key++) {
    vec k = splat(t.k[key]), q = splat(t.q[key]);
    UNROLL for (int j = 0; j < vectors; j++) {
      float *at = matrix + key * t.value_dim + j * LANES;
      vec s = fmadd(k, update[j], load_upto(at, n - j * LANES) * t.decay);
      store_upto(at, s, n - j * LANES);
      out[j] = fmadd(q, s, out[j]);
    }
  }
  UNROLL for (int j = 0; j < vectors; j++) store_upto(values + j * LANES, out[j], n - j * LANES);
}

static int count_delta(const op *o, int threads) { return o->batch->carry_count * o->as.delta.value_heads; }

static void run_delta(const op *o, int task, worker *self) {
  const delta_op *d = &o->as.delta;
  const carry *span = &o->batch->carries[task / d->value_heads];
  int head = task % d->value_heads, key_head = (head + d->skew) / d->share % d->key_heads, channels = delta_channels(d);
  int keys = d->key_heads * d->key_dim, values = d->value_heads * d->value_dim, width = 2 * (keys + values + d->value_heads);
  int columns[] = {key_head * d->key_dim, keys + key_head * d->key_dim, 2 * keys + head * d->value_dim};
  int widths[] = {d->key_dim, d->key_dim, d->value_dim};

  float *matrix = head_state(d, span->to, head), *past = matrix + d->key_dim * d->value_dim;
  size_t bytes = head_floats(d) * sizeof(float);
  if (o->batch->positions[span->row] == 0) {
    memset(matrix, 0, bytes);
  } else if (span->from != span->to) {
    memcpy(matrix, head_state(d, span->from, head), bytes);
  }
  float *taps = self->scratch, *q = taps + TAPS * channels, *k = q + d->key_dim, *v = k + d->key_dim;
  for (int part = 0; part < 3; part++) {
    for (int c = 0; c < widths[part]; c++) {
      UNROLL for (int tap = 0; tap < TAPS; tap++) taps[tap * channels + part * d->key_dim + c] = d->conv[(columns[part] + c) * TAPS + tap];
    }
  }

  for (int64_t row = span->row; row < span->row + span->tokens; row++) {
    const float *in = d->in + row * width, *b = in + 2 * (keys + values) + head;
    for (int part = 0, at = 0; part < 3; part++, at += d->key_dim) convolve(q + at, in + columns[part], widths[part], taps + at, past + at, channels);
    scale_to_length(q, d->key_dim, 1 / sqrtf(d->key_dim));
    scale_to_length(k, d->key_dim, 1);
    float step = b[d->value_heads] + d->step_bias[head];
    delta_token t = {q, k, expf(d->decay[head] * (step > 20 ? step : log1pf(expf(step)))), 1 / (1 + expf(-*b)), d->key_dim, d->value_dim};
    int done = 0;
    for (; done + STRIP * LANES <= d->value_dim; done += STRIP * LANES) delta_strip(STRIP, STRIP * LANES, matrix + done, v + done, t);
    for (; done < d->value_dim; done += LANES) delta_strip(1, d->value_dim - done, matrix + done, v + done, t);
    normalise(v, v, d->value_dim, d->norm);
    swiglu(d->out + row * values + head * d->value_dim, in + 2 * keys + values + head * d->value_dim, v, d->value_dim);
    if (o->batch->snapshots[row] >= 0) memcpy(head_state(d, o->batch->snapshots[row], head), matrix, bytes);
  }
}

static void run_sigmoid_gate(const op *o, int task, worker *self) {
  const sigmoid_gate_op *g = &o->as.sigmoid_gate;
  FOR_ROWS (row) {
    for (int i = 0, n = g->width; i < n; i += LANES) {
      int64_t at = row * n + i;
      store_upto(g->out + at, load_upto(g->in + at, n - i) * logistic(load_upto(g->by + at, n - i)), n - i);
    }
  }
}
