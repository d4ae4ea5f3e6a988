// The paged cache of one layer.
//
// Layout  [kv head][page]{values[PAGE][dim], keys[dim][PAGE]}. Keys lie across the
//         positions and values along them, so neither of attention's products
//         sums over lanes. A vector that overhangs the last value reads keys.
//         An 8-bit page ends in a scale for each position's values, then for its keys.
#pragma once

#include "rowwise.h"

INLINE int64_t half_page_bytes(const attend_op *a) { return PAGE * a->dim * size_of(a->cache_type); }

INLINE bool is_scaled(dtype type) { return size_of(type) == 1; }

INLINE int64_t page_bytes(const attend_op *a) {
  return 2 * (half_page_bytes(a) + (is_scaled(a->cache_type) ? PAGE * sizeof(float) : 0));
}

// Returns a page's scales: those of its values, then those of its keys.
INLINE float *scales_of(const attend_op *a, const char *page) { return (float *)(page + 2 * half_page_bytes(a)); }

// Returns the values of the page that holds a position.
INLINE char *page_at(const attend_op *a, int slot, int kv_head, int position) {
  return a->cache + kv_head * a->head_stride + a->tables[slot * a->table_len + position / PAGE] * a->page_stride;
}

// Both conversions round to the nearest even, and return the result in the low 16 bits.
INLINE bits to_bf16(vec x) {
  bits b = (bits)x;
  return (bits)pick(x == x, (vec)(b + 0x7fff + (b >> 16 & 1)), splat(NAN)) >> 16;
}

// A value beyond float16's range becomes a NaN, which fails its request. An
// infinite key could score minus infinity, and be dropped without a trace.
INLINE bits to_f16(vec x) {
  bits size = (bits)x & 0x7fffffff;
  bits normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  bits subnormal = (bits)((vec)size + 0.5f) - (bits)splat(0.5f);
  bits finite = (bits)pick((vec)size < 0x1p-14f, (vec)subnormal, (vec)normal) | ((bits)x >> 16 & 0x8000);
  return (bits)pick((vec)size < 65520.0f, (vec)finite, (vec)((bits){0} + 0x7e00));
}

INLINE float largest_of(dtype type) { return type == E4M3 ? 448 : type == E5M2 ? 57344 : 127; }

// Clamps, and rounds to the nearest even. The result is in the low 8 bits.
INLINE bits to_byte(dtype type, vec x) {
  x = smaller(larger(x, splat(-largest_of(type))), splat(largest_of(type)));
  if (type == INT8) return (bits)(x + ROUNDER);
  // Adding a power of two whose last place is the result's does the rounding.
  int dropped = type == E4M3 ? 20 : 21;
  bits least = (bits)splat(type == E4M3 ? 0x1p-6f : 0x1p-14f);
  bits exponent = (bits)larger((vec)((bits)x & 0x7f800000), (vec)least), power = exponent + (dropped << 23);
  return ((bits)x >> 24 & 0x80) | ((bits)(magnitude(x) + (vec)power) - power + ((exponent - least) >> dropped));
}

// Bytes cannot hold a value that is not finite, so it makes their scale a NaN.
static float choose_scale(dtype type, const float *in, int n, const float *fixed) {
  vec most = splat(0), poison = most;
  for (int i = 0; i < n; i += LANES) {
    vec x = load_upto(in + i, n - i);
    most = larger(most, magnitude(x));
    poison += x * 0;
  }
  return (fixed ? *fixed : largest_lane(most) / largest_of(type)) + sum_lanes(poison);
}

// Stores one token's keys or values, and in an 8-bit cache their scale.
INLINE void narrow_as(dtype type, char *out, int stride, float *out_scale, const float *in, int n, const float *fixed) {
  float scale = is_scaled(type) ? choose_scale(type, in, n, fixed) : 1;
  if (is_scaled(type)) *out_scale = type == E4M3 ? scale * 256 : scale; // as load_e4m3 needs
  for (int i = 0; i < n; i += LANES) {
    vec x = load_upto(in + i, n - i);
    bits narrowed = type == BF16 ? to_bf16(x) : type == F16 ? to_f16(x) : to_byte(type, scale == 0 ? x : x / scale);
    for (int lane = 0; lane < min(LANES, n - i); lane++) {
      if (type == F32) {
        ((float *)out)[(i + lane) * stride] = x[lane];
      } else if (is_scaled(type)) {
        ((uint8_t *)out)[(i + lane) * stride] = (uint8_t)narrowed[lane];
      } else {
        ((uint16_t *)out)[(i + lane) * stride] = (uint16_t)narrowed[lane];
      }
    }
  }
}

// Returns head number `head` of a row of [queries | keys | values].
INLINE const float *head_at(const attend_op *a, int64_t row, int head) {
  return a->qkv + (row * (a->heads + (a->borrows ? 0 : 2 * a->kv_heads)) + head) * a->dim;
}

// Copies a query or a key, normalised and rotated.
static void prepare_head(float *out, const attend_op *a, int64_t row, int head, norm by) {
  if (by.scale) {
    normalise(out, head_at(a, row, head), a->dim, by);
  } else {
    memcpy(out, head_at(a, row, head), a->dim * sizeof(float));
  }
  if (!a->angles) return;
  int pairs = a->dim / 2;
  const float *angles = a->angles + row * 2 * pairs;
  for (int i = 0; i < pairs; i += LANES) {
    int n = pairs - i;
    vec x = load_upto(out + i, n), y = load_upto(out + pairs + i, n);
    vec cosine = load_upto(angles + i, n), sine = load_upto(angles + pairs + i, n);
    store_upto(out + i, x * cosine - y * sine, n);
    store_upto(out + pairs + i, y * cosine + x * sine, n);
  }
}

static void append_run(const op *o, const run *r, int kv_head) {
  const attend_op *a = &o->as.attend;
  int64_t size = size_of(a->cache_type);
  if (a->borrows) return;
  for (int row = r->row; row < r->row + r->tokens; row++) {
    float key[MAX_HEAD_DIM], normed[MAX_HEAD_DIM];
    const float *value = head_at(a, row, a->heads + a->kv_heads + kv_head);
    if (a->norm_values) {
      float inverse = inverse_rms(value, a->dim, a->k_norm.eps);
      for (int i = 0; i < a->dim; i++) normed[i] = value[i] * inverse;
      value = normed;
    }
    prepare_head(key, a, row, a->heads + kv_head, a->k_norm);
    int position = o->batch->positions[row], within = position % PAGE;
    char *page = page_at(a, r->slot, kv_head, position);
    float *scale = scales_of(a, page) + within;
    FOR_CACHE_TYPE(a->cache_type, narrow_as, page + within * a->dim * size, 1, scale, value, a->dim,
                   a->value_scales ? a->value_scales + kv_head : NULL);
    FOR_CACHE_TYPE(a->cache_type, narrow_as, page + half_page_bytes(a) + within * size, PAGE, scale + PAGE, key, a->dim,
                   a->key_scales ? a->key_scales + kv_head : NULL);
  }
}

// Where every sequence has one token, the task that reads its key also writes it.
static int count_append(const op *o, int threads) {
  return o->batch->lone_tokens || o->as.attend.borrows ? 0 : o->batch->run_count * o->as.attend.kv_heads;
}

static void run_append(const op *o, int task, worker *self) {
  const run *r = &o->batch->runs[task % o->batch->run_count];
  if (r->part == 0) append_run(o, r, task / o->batch->run_count);
}
