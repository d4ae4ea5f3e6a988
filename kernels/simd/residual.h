// The row-by-row ops of models that normalise what they add to the residual stream.
//
// Oracle  ref.AddNormed, ref.Scale, ref.Gated.
#pragma once

#include "rowwise.h"

static void run_add_normed(const op *o, int task, worker *self) {
  const add_normed_op *a = &o->as.add_normed;
  float gain = a->gain ? *a->gain : 1;
  FOR_ROWS (row)
    for (int64_t at = row * a->width; at < (row + 1) * a->width; at += a->run) {
      float inverse = inverse_rms(a->delta + at, a->run, a->norm.eps);
      for (int i = 0; i < a->run; i += LANES) {
        int n = a->run - i;
        vec normed = load_upto(a->delta + at + i, n) * inverse * load_upto(a->norm.scale + i, n);
        store_upto(a->out + at + i, (load_upto(a->residual + at + i, n) + normed) * gain, n);
      }
    }
}

static void run_scale(const op *o, int task, worker *self) {
  const scale_op *s = &o->as.scale;
  FOR_ROWS (row)
    for (int i = 0; i < s->width; i += LANES) {
      float *at = s->values + row * s->width + i;
      vec x = load_upto(at, s->width - i) * s->by;
      if (s->cap) x = s->cap * (2.0f / (1.0f + exponential(x * (-2 / s->cap))) - 1.0f) + x * 0; // the cap would hide an infinity
      store_upto(at, x, s->width - i);
    }
}

static void run_gate_columns(const op *o, int task, worker *self) {
  const gate_columns_op *g = &o->as.gate_columns;
  FOR_ROWS (row) activate(g->out + row * g->width, g->gates + row * g->width, g->ups + row * g->ups_width, g->width, g->gate);
}
