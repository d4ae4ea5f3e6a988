// prepare: a token's inputs as a packed product reads them: normalised, ordered,
// rotated, and padded with zeros to whole units.
//
// For paired codes they are then int16s, followed by the terms of each block. An
// input is off by about 2^-16 of its block's largest, where bfloat16 would be off
// by 2^-9 of itself. Sums of their products are exact, in any order.
#pragma once

#include "rowwise.h"
#include "unpack.h"

enum {
  MAX_BLOCK = 128,
  MAX_INPUT = 0x7f7f, // the most that two signed bytes make up
};

// A block's inputs are scale times its integers, which add up to sum.
typedef struct {
  float scale, sum;
} block_terms;

INLINE int padded_cols(const packed_op *p) { return round_up(p->cols, UNIT); }
INLINE const block_terms *terms_in(const char *inputs, const packed_op *p) {
  return (const block_terms *)(inputs + 2 * padded_cols(p));
}

// Applies quant's hadamardSigns.
static void flip_signs(float *x, int n, int run) {
  static const uint32_t signs[] = {0xb1ebb8b7, 0xfc8f5910, 0x98286a6b, 0x4c8221c9};
  for (int i = 0; i < n; i += LANES) {
    const int at = i & (run - 1);
    store(x + i, (vec)((bits)load(x + i) ^ (signs[at / 32] >> at % 32 >> (bits)lane_numbers()) << 31));
  }
}

// Is quant.Hadamard.
static void rotate(float *x, int n, int run) {
  flip_signs(x, n, run);
  float norm = 1 / sqrtf((float)run);
  for (int i = 0; i < n; i += LANES) {
    vec v = load(x + i) * norm;
    UNROLL for (int span = 1; span < LANES; span *= 2) {
      vec other;
      UNROLL for (int lane = 0; lane < LANES; lane++) other[lane] = v[lane ^ span];
      v = other + pick((lane_numbers() & span) == 0, v, -v);
    }
    store(x + i, v);
  }
  for (int span = LANES; span < run; span *= 2) {
    for (int i = 0; i < n; i += LANES) {
      if (i & span) continue;
      vec a = load(x + i), b = load(x + i + span);
      store(x + i, a + b);
      store(x + i + span, a - b);
    }
  }
  flip_signs(x, n, run);
}

// No sum of the integers' products with weights up to `reach` overflows. An input
// that is not finite makes the scale so.
INLINE block_terms to_integers(char *out, const float *x, int n, float reach) {
  vec most = splat(0), mass = most, sum = most;
  for (int i = 0; i < n; i += LANES) {
    vec size = magnitude(load(x + i));
    most = larger(most, size);
    mass += size;
  }
  float fits = largest_lane(most) * (1.0f / MAX_INPUT) + FLT_MIN, sums = sum_lanes(mass) * (reach / 2e9f);
  float scale = fits > sums ? fits : sums, inverse = 1 / scale;
  for (int i = 0; i < n; i += LANES) {
    vec shifted = fmadd(load(x + i), splat(inverse), splat(ROUNDER));
    store_low_halves(out + 2 * i, (bits)shifted);
    sum += shifted - ROUNDER;
  }
  return (block_terms){scale, sum_lanes(sum)};
}

static void prepare_inputs(char *out, const packed_op *p, int64_t row) {
  const float *in = p->in + row * p->cols, *scale = p->norm.scale;
  float inverse = scale ? inverse_rms(in, p->cols, p->norm.eps) : 1;
  block_terms *terms = (block_terms *)terms_in(out, p);
  // Eight blocks are whole runs of any rotation.
  for (int col = 0; col < p->cols; col += 8 * p->block) {
    _Alignas(64) float staged[8 * MAX_BLOCK];
    float *x = is_paired(p->code) ? staged : (float *)out + col;
    int n = min(8 * p->block, p->cols - col), padded = round_up(n, UNIT);
    if (p->order) {
      const int32_t *order = p->order + col;
      for (int i = 0; i < n; i++) x[i] = scale ? in[order[i]] * inverse * scale[order[i]] : in[order[i]];
    } else if (scale) {
      scale_by(x, in + col, n, inverse, scale + col);
    } else {
      memcpy(x, in + col, n * sizeof(float));
    }
    for (int i = n; i < padded; i++) x[i] = 0;
    if (p->rotate) rotate(x, padded, p->rotate);
    for (int at = 0; at < padded && is_paired(p->code); at += p->block)
      *terms++ = to_integers(out + 2 * (col + at), x + at, min(p->block, padded - at), p->reach);
  }
}

enum { OWN_INPUT_BYTES = 96 << 10 };

// For a few rows, every thread preparing them anew costs less than a barrier.
INLINE bool prepares_alone(const op *o) {
  return o->rows <= 2 && o->rows * o->as.packed.input_bytes <= OWN_INPUT_BYTES;
}

static int count_prepare(const op *o, int threads) { return prepares_alone(o) ? 0 : count_rowwise(o, threads); }

static void run_prepare(const op *o, int task, worker *self) {
  const packed_op *p = &o->as.packed;
  FOR_ROWS (row) prepare_inputs(p->prepared + row * p->input_bytes, p, row);
}
