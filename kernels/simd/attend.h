// attend: causal attention over the paged cache, for prefill and decode alike.
//
// Order   Positions are cut into blocks at multiples of BLOCK. A query's softmax
//         and weighted sum over one block make a partial, and partials are merged
//         in ascending order. Who computes a partial, and beside which other
//         queries, does not change its bits.
// Work    A task is a run of tokens and one kv head, so all query heads of the
//         group share each key and value that is loaded. A long context with one
//         token is cut among tasks, whose partials the merge op puts together.
// Reads   Only the pages that a query can see. Other lanes of such a page may
//         hold NaNs: their scores are masked, and their values never loaded.
// Oracle  ref.Attend.
#pragma once

#include "cache.h"

enum {
  TILE_QUERIES = 6,
  TILE_WIDTH = TILE_VECTORS * LANES,
  HELD_QUERIES = 72, // a task's queries go through the context this many at a time
};

_Static_assert(BLOCK % TILE_WIDTH == 0 && BLOCK % PAGE == 0 && PAGE % LANES == 0, "tiles and pages divide a block");
_Static_assert((2 * HELD_QUERIES + TILE_QUERIES) * (MAX_HEAD_DIM + 16) * sizeof(float) <= MIN_SCRATCH,
               "queries and partials fit the scratch");

// A partial is the weighted sum of values in whole cache lines, then a line that
// starts with the largest score and the sum of the weights.
INLINE int partial_floats(int dim) { return round_up(dim, 16) + 16; }
INLINE float *terms_of(float *partial, int dim) { return partial + round_up(dim, 16); }

static void clear_partial(float *partial, int dim) {
  memset(partial, 0, partial_floats(dim) * sizeof(float));
  terms_of(partial, dim)[0] = -INFINITY;
}

INLINE void merge_partial(float *into, float *from, int dim) {
  float *terms = terms_of(into, dim), *more = terms_of(from, dim);
  bool rises = more[0] > terms[0];
  vec shrink = exponential(splat(-fabsf(more[0] - terms[0])));
  vec old = rises ? shrink : splat(1), new = rises ? splat(1) : shrink;
  for (int i = 0; i < dim; i += LANES) store(into + i, fmadd(load(from + i), new, load(into + i) * old));
  terms[0] = rises ? more[0] : terms[0];
  terms[1] = more[1] * new[0] + terms[1] * old[0];
}

static void finish_partial(const attend_op *a, int64_t row, int head, float *partial) {
  int dim = a->dim;
  float *out = a->out + (row * a->heads + head) * dim, *terms = terms_of(partial, dim);
  float inverse = 1 / (terms[1] + (a->sinks ? expf(a->sinks[head] - terms[0]) : 0));
  for (int i = 0; i < dim; i += LANES) store_upto(out + i, load(partial + i) * inverse, dim - i);
}

// Positions from first up to, but without, end.
typedef struct {
  int first, end;
} range;

INLINE range visible_from(const attend_op *a, int position) {
  return (range){a->window ? max(0, position + 1 - a->window) : 0, position + 1};
}

INLINE range within_block(range r, int block) {
  return (range){max(r.first - block * BLOCK, 0), min(r.end - block * BLOCK, BLOCK)};
}
INLINE range blocks_of(range r) { return (range){r.first / BLOCK, ceil_div(r.end, BLOCK)}; }

// Goes through a context's pages ahead of the arithmetic, in the order of their bytes:
// only then does the hardware's own prefetching help.
typedef struct {
  const attend_op *op;
  int slot, kv_head;
  range positions; // those whose pages it has yet to enter
  const char *at, *end;
} scout;

INLINE void scout_ahead(scout *s, int64_t bytes) {
  for (; bytes > 0; bytes -= 256, s->at += 256) {
    if (s->at >= s->end) {
      if (s->positions.first >= s->positions.end) return;
      s->at = page_at(s->op, s->slot, s->kv_head, s->positions.first);
      s->end = s->at + page_bytes(s->op);
      s->positions.first += PAGE;
    }
    UNROLL for (int line = 0; line < 256; line += 64) fetch(s->at + line);
  }
}

typedef vec tile_sums[TILE_QUERIES][TILE_VECTORS];

INLINE void clear_sums(int queries, tile_sums sums) {
  UNROLL for (int q = 0; q < queries; q++) { UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[q][v] = splat(0); }
}

// Where each of a tile's vectors starts, and the bytes from one of its rows to the next.
typedef struct {
  const char *start[TILE_VECTORS];
  int64_t stride;
} columns;

// Both products: sums[q][v] += left[q][i] * (vector v of right's row i), for a range of i.
INLINE void accumulate(int queries, dtype type, tile_sums sums, const float *left, int64_t left_stride,
                       const columns *right, int64_t from, int64_t to) {
  for (int64_t i = from; i < to; i++) {
    vec row[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) row[v] = load_as(type, right->start[v] + i * right->stride);
    UNROLL for (int q = 0; q < queries; q++) {
      vec factor = splat(left[q * left_stride + i]);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[q][v] = fmadd(factor, row[v], sums[q][v]);
    }
  }
}

typedef struct {
  const attend_op *op;
  const char *const *pages; // of the block. One that is out of sight is replaced by the nearest in sight.
  scout *scout;
  range seen; // within the block, and the same for all its queries
  const float *queries;
  float *partials;
} attention_tile;

// Turns a block's scores into weights, and records the softmax terms. The scales of
// an 8-bit cache go into both: a key's before the softmax, and a value's after it.
INLINE void weigh(dtype type, const attention_tile *t, float *scores, float *terms) {
  vec scaled[BLOCK / LANES], best = splat(-INFINITY), total = splat(0);
  const float *scales[BLOCK / LANES];
  UNROLL for (int v = 0; v < BLOCK / LANES; v++) {
    scales[v] = scales_of(t->op, t->pages[v * LANES / PAGE]) + v * LANES % PAGE;
    scaled[v] = load(scores + v * LANES) * t->op->scale;
    if (is_scaled(type)) scaled[v] *= load(scales[v] + PAGE);
    if (t->seen.end - t->seen.first < BLOCK) {
      mask position = lane_numbers() + v * LANES;
      scaled[v] = pick((position >= t->seen.first) & (position < t->seen.end), scaled[v], splat(-INFINITY));
    }
    best = larger(best, scaled[v]);
  }
  float largest = largest_lane(best);
  for (int v = 0; v < BLOCK / LANES; v++) {
    vec weight = exponential(scaled[v] - largest);
    store(scores + v * LANES, is_scaled(type) ? weight * load(scales[v]) : weight);
    total += weight;
  }
  terms[0] = largest;
  terms[1] = sum_lanes(total);
}

INLINE void score_tile(int queries, dtype type, const attention_tile *t, float scores[][BLOCK]) {
  int64_t size = size_of(type), half_page = half_page_bytes(t->op);
  for (int first = 0; first < BLOCK; first += TILE_WIDTH) {
    tile_sums sums;
    clear_sums(queries, sums);
    columns keys = {.stride = PAGE * size};
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
      int position = first + v * LANES;
      keys.start[v] = t->pages[position / PAGE] + half_page + position % PAGE * size;
    }
    for (int i = 0; i < t->op->dim && first < t->seen.end && first + TILE_WIDTH > t->seen.first; i += PAGE) {
      scout_ahead(t->scout, PAGE * TILE_WIDTH * size);
      accumulate(queries, type, sums, t->queries, t->op->dim, &keys, i, min(i + PAGE, t->op->dim));
    }
    UNROLL for (int q = 0; q < queries; q++) {
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) store(&scores[q][first + v * LANES], sums[q][v]);
    }
  }
}

INLINE void mix_tile(int queries, dtype type, const attention_tile *t, float weights[][BLOCK]) {
  int dim = t->op->dim, last_vector = (dim - 1) / LANES * LANES;
  int64_t size = size_of(type);
  for (int first = 0; first < dim; first += TILE_WIDTH) {
    tile_sums sums;
    clear_sums(queries, sums);
    for (int at = t->seen.first, end; at < t->seen.end; at = end) {
      end = min(t->seen.end, (at / PAGE + 1) * PAGE);
      columns values = {.stride = dim * size};
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
          values.start[v] = t->pages[at / PAGE] + (at % PAGE * dim + min(first + v * LANES, last_vector)) * size;
      scout_ahead(t->scout, PAGE * TILE_WIDTH * size);
      accumulate(queries, type, sums, &weights[0][at], BLOCK, &values, 0, end - at);
    }
    UNROLL for (int q = 0; q < queries; q++) {
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
          store(t->partials + q * partial_floats(dim) + min(first + v * LANES, last_vector), sums[q][v]);
    }
  }
}

INLINE void attend_tile_as(dtype type, const attention_tile *t, int queries) {
  _Alignas(64) float scores[TILE_QUERIES][BLOCK];
  int dim = t->op->dim;
  FOR_COUNT(queries, TILE_QUERIES, score_tile, type, t, scores);
  for (int q = 0; q < queries; q++) weigh(type, t, scores[q], terms_of(t->partials + q * partial_floats(dim), dim));
  FOR_COUNT(queries, TILE_QUERIES, mix_tile, type, t, scores);
}

// Writes the partials of up to TILE_QUERIES queries over one block.
OUTLINE void attend_tile(const attention_tile *t, int queries) {
  FOR_CACHE_TYPE(t->op->cache_type, attend_tile_as, t, queries);
}

INLINE float *shared_partial(const attend_op *a, const run *r, int nth_block, int head) {
  return a->partials + ((int64_t)(r->partial + nth_block) * a->heads + head) * partial_floats(a->dim);
}

// Attends for `count` of a run's queries, which are numbered by token and then
// by head within the group.
static void attend_queries(const op *o, const run *r, int kv_head, int first, int count, float *scratch) {
  const attend_op *a = &o->as.attend;
  int dim = a->dim, group = a->heads / a->kv_heads, stride = partial_floats(dim);
  float *fresh = scratch, *merged = fresh + TILE_QUERIES * stride, *queries = merged + count * stride;
  range sight[HELD_QUERIES];
  for (int q = 0; q < count; q++) {
    int row = r->row + (first + q) / group;
    prepare_head(queries + q * dim, a, row, kv_head * group + (first + q) % group, a->q_norm);
    clear_partial(merged + q * stride, dim);
    sight[q] = visible_from(a, o->batch->positions[row]);
  }

  range all = {sight[0].first, sight[count - 1].end}, blocks = blocks_of(all);
  int length = blocks.end - blocks.first;
  range mine = {part_start(length, r->part, r->parts), part_start(length, r->part + 1, r->parts)};
  scout ahead = {a, r->slot, kv_head, {max((blocks.first + mine.first) * BLOCK, all.first / PAGE * PAGE)}};
  for (int nth = mine.first; nth < mine.end; nth++) {
    int block = blocks.first + nth;
    const char *pages[BLOCK / PAGE];
    for (int i = 0; i < BLOCK / PAGE; i++)
      pages[i] = page_at(a, r->slot, kv_head, min(max(block * BLOCK + i * PAGE, all.first), all.end - 1));
    // The scout ends this block, if it has not yet, and may then go through the next.
    ahead.positions.end = min((block + 1) * BLOCK, all.end);
    scout_ahead(&ahead, INT64_MAX);
    if (nth + 1 < mine.end) ahead.positions.end = min((block + 2) * BLOCK, all.end);
    for (int q = 0, n; q < count; q += n) {
      attention_tile t = {a, pages, &ahead, within_block(sight[q], block), queries + q * dim, fresh};
      for (n = 1; n < min(TILE_QUERIES, count - q); n++) {
        range next = within_block(sight[q + n], block);
        if (next.first != t.seen.first || next.end != t.seen.end) break;
      }
      if (t.seen.first >= t.seen.end) continue;
      if (r->parts > 1) t.partials = shared_partial(a, r, nth, kv_head * group + first + q);
      attend_tile(&t, n);
      for (int i = 0; i < n && r->parts == 1; i++) merge_partial(merged + (q + i) * stride, fresh + i * stride, dim);
    }
  }

  for (int q = 0; q < count && r->parts == 1; q++)
    finish_partial(a, r->row + (first + q) / group, kv_head * group + (first + q) % group, merged + q * stride);
}

static int count_attend(const op *o, int threads) { return o->batch->run_count * o->as.attend.kv_heads; }

static void run_attend(const op *o, int task, worker *self) {
  const attend_op *a = &o->as.attend;
  const run *r = &o->batch->runs[task % o->batch->run_count];
  int kv_head = task / o->batch->run_count, queries = r->tokens * (a->heads / a->kv_heads);
  // The last part is never empty, and it alone reads the last block.
  if (o->batch->lone_tokens && r->part == r->parts - 1) {
    // The stores of a key would miss one after another.
    fetch_bytes(page_at(a, r->slot, kv_head, o->batch->positions[r->row]), page_bytes(a));
    append_run(o, r, kv_head);
  }
  for (int first = 0; first < queries; first += HELD_QUERIES)
    attend_queries(o, r, kv_head, first, min(HELD_QUERIES, queries - first), self->scratch);
}

static int count_merge(const op *o, int threads) { return o->batch->split_count * o->as.attend.heads; }

static void run_merge(const op *o, int task, worker *self) {
  const attend_op *a = &o->as.attend;
  const run *r = &o->batch->splits[task / a->heads];
  int head = task % a->heads;
  range blocks = blocks_of(visible_from(a, o->batch->positions[r->row]));
  clear_partial(self->scratch, a->dim);
  for (int nth = 0; nth < blocks.end - blocks.first; nth++)
    merge_partial(self->scratch, shared_partial(a, r, nth, head), a->dim);
  finish_partial(a, r->row, head, self->scratch);
}
