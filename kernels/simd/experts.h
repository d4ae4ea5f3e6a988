// A mixture of experts, around the ordinary products.
//
// Route    Each row's scores become its choices.
// Sort     The choices are ordered by expert, so each has a cohort of consecutive rows.
// Scatter  Each row is copied to its places in that order.
// Grouped  Any product's kernel runs on each cohort, with its expert's weights. A row's
//          bits depend on no other row, so neither do they on its cohort.
// Combine  A row's results are weighted and added, the best first.
// Oracle   ref.Route, ref.Gated and ref.Linear.
#pragma once

#include "rowwise.h"

// Returns the first of the highest scores that is not yet taken. A NaN goes before
// all, so that it reaches the weights.
static int best_left(const float *scores, int n, const choice *taken, int count) {
  int best = -1;
  for (int e = 0; e < n; e++) {
    if (best >= 0 && scores[e] <= scores[best]) continue;
    int i = 0;
    while (i < count && taken[i].expert != e) i++;
    if (i < count) continue;
    best = e;
    if (isnan(scores[e])) break;
  }
  return best;
}

static void run_route(const op *o, int task, worker *self) {
  const mixture_op *m = &o->as.mixture;
  int routed = m->count - (m->taken - m->top);
  FOR_ROWS (row) {
    const float *scores = m->scores + row * m->count;
    choice *c = m->routing->choices + row * m->taken;
    for (int i = 0; i < m->top; i++) c[i].expert = best_left(scores, routed, c, i);
    float highest = scores[c[0].expert], total = 0;
    for (int i = 0; i < (m->normalise ? m->top : routed); i++)
      total += expf(scores[m->normalise ? c[i].expert : i] - highest);
    for (int i = 0; i < m->top; i++) c[i].weight = expf(scores[c[i].expert] - highest) / total;
    if (m->taken > m->top) c[m->top] = (choice){routed, 1 / (1 + expf(-scores[routed]))};
    for (int i = 0; i < m->taken && m->factors; i++) c[i].weight *= m->factors[c[i].expert];
  }
}

static int count_sort(const op *o, int threads) { return 1; }

static void run_sort(const op *o, int task, worker *self) {
  const mixture_op *m = &o->as.mixture;
  routing *r = m->routing;
  int *next = (int *)self->scratch, choices = o->rows * m->taken;
  memset(next, 0, m->count * sizeof *next);
  for (int i = 0; i < choices; i++) next[r->choices[i].expert]++;
  r->cohort_count = 0;
  for (int e = 0, first = 0; e < m->count; e++) {
    int rows = next[e];
    if (rows > 0) r->cohorts[r->cohort_count++] = (cohort){e, first, rows};
    next[e] = first;
    first += rows;
  }
  for (int i = 0; i < choices; i++) r->choices[i].place = next[r->choices[i].expert]++;
}

INLINE float *sorted_row(const mixture_op *m, const choice *c) { return m->sorted + (int64_t)c->place * m->width; }

static void run_scatter(const op *o, int task, worker *self) {
  const mixture_op *m = &o->as.mixture;
  FOR_ROWS (row) {
    const choice *c = m->routing->choices + row * m->taken;
    for (int i = 0; i < m->taken; i++) memcpy(sorted_row(m, c + i), m->in + row * m->width, m->width * sizeof(float));
  }
}

static void run_combine(const op *o, int task, worker *self) {
  const mixture_op *m = &o->as.mixture;
  FOR_ROWS (row) {
    const choice *c = m->routing->choices + row * m->taken;
    for (int col = 0; col < m->width; col += LANES) {
      vec sum = splat(0);
      for (int i = 0; i < m->taken; i++)
        sum = fmadd(load_upto(sorted_row(m, c + i) + col, m->width - col), splat(c[i].weight), sum);
      store_upto(m->out + row * m->width + col, sum, m->width - col);
    }
  }
}

// Moves a pointer, if it is set, by that many of its values.
#define ADVANCE(pointer, by) ((pointer) = (pointer) ? (pointer) + (by) : NULL)

// Returns the product of one cohort, which gets an equal share of the threads.
static op product_of(const op *o, const cohort *c) {
  const grouped_op *g = &o->as.grouped;
  op part = *g->product;
  int64_t row = c->first, expert = c->expert - g->first;
  part.rows = c->rows, part.tasks = c->tasks;
  part.threads = ceil_div(o->threads, min(g->routing->cohort_count, g->end - g->first));
  if (part.kind == SWIGLU) {
    rowwise_op *r = &part.as.rowwise;
    r->out += row * r->width, r->in += 2 * row * r->width;
  } else if (part.kind == SPLIT || part.kind == LINEAR) {
    linear_op *l = &part.as.linear;
    l->out += row * l->width, l->in += row * l->weight.cols, l->prepared += row * g->input_bytes;
    l->weight.data += expert * g->expert_bytes;
    ADVANCE(l->gated, row * l->width / 2), ADVANCE(l->bias, expert * l->width);
  } else {
    packed_op *p = &part.as.packed;
    p->out += row * p->width, p->in += row * p->cols, p->prepared += row * g->input_bytes;
    for (int i = 0; i < MAX_PARTS; i++) ADVANCE(p->parts[i].data, expert * g->expert_bytes);
    ADVANCE(p->gated, row * p->width / 2), ADVANCE(p->bias, expert * p->width), ADVANCE(p->order, expert * p->cols);
  }
  return part;
}

// This runs when the op's turn has come, and numbers each cohort's tasks.
static int count_grouped(const op *o, int threads) {
  const grouped_op *g = &o->as.grouped;
  int tasks = 0;
  for (cohort *c = g->routing->cohorts; c != g->routing->cohorts + g->routing->cohort_count; c++) {
    c->first_task = tasks, c->tasks = 0;
    if (c->expert < g->first || c->expert >= g->end) continue;
    op part = product_of(o, c);
    tasks += c->tasks = g->kernels[part.kind].count(&part, part.threads);
  }
  return tasks;
}

static void run_grouped(const op *o, int task, worker *self) {
  const grouped_op *g = &o->as.grouped;
  const cohort *c = g->routing->cohorts;
  while (task >= c->first_task + c->tasks) c++;
  op part = product_of(o, c);
  // Inputs that the thread has prepared for itself serve only one cohort.
  if (self->cohort != c) self->task_streak = 0;
  self->cohort = c;
  g->kernels[part.kind].run(&part, task - c->first_task, self);
}
