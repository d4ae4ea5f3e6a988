// The data that Go hands to the kernels. No pointer here leads into Go's heap.
// Activations are float32 and row-major, with no padding between rows.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
  PAGE = 16,  // positions in a page of the cache
  BLOCK = 64, // positions that attention reduces at once
  HEIGHT = 32, // rows in a tile of a packed matrix
  MAX_PARTS = 4,
  MAX_TOP = 20,
  MAX_HEAD_DIM = 512,
  IN_PROMPT = 1 << 15,      // set beside a token's count in the output
  MIN_SCRATCH = 320 << 10,  // bytes of a thread's scratch
  SAMPLER_SPARE = 32 << 10, // bytes that sampling needs beside two rows of logits
};

// After the dense types come those of a cache, and those of scales and zero points.
typedef enum { BF16, F16, F32, E4M3, E5M2, INT8, UINT8, E8M0, ABSENT } dtype;

// The codes of packed matrices. Those up to TABLE_CODE are paired, and the operands of those before it are unsigned bytes.
typedef enum {
  INT2_CODE, INT3_CODE, INT4_CODE, INT5_CODE, INT6_CODE, INT8_CODE, E2M1_CODE, TABLE_CODE, E3M2_CODE, E4M3_CODE, E4M7_CODE
} code_type;

// A dense matrix, row-major.
typedef struct {
  const char *data;
  dtype type;
  int rows, cols;
} matrix;

typedef struct {
  const float *scale; // NULL: there is no norm
  float eps;
} norm;

// The activation g * sigmoid(slope g + cubic g^3) * (u + shift), with g and |u| capped at limit.
typedef struct {
  float slope, cubic, limit, shift;
} gate;

// A run is a few consecutive tokens of one sequence, or one of several parts of
// a single token's context.
typedef struct {
  int row, tokens, slot;
  int part, parts;
  int partial; // the first of its blocks in attend_op.partials, if parts > 1
} run;

typedef struct {
  int32_t token;
  float value;
} scored;

typedef struct {
  int row;
  int32_t target; // negative: draw one
  bool logprobs;
  int top;
  float temperature, top_p, min_p, repetition, frequency, presence;
  int top_k;
  int biases;
  const scored *bias;
  const uint16_t *counts; // NULL: no penalties
  double uniform;
  const uint32_t *allowed; // a bit for each token; NULL for all
  int late_biases;
  const scored *late_bias;
  float dynatemp_min, dynatemp_max, dynatemp_exponent, top_n_sigma, top_a, typical_p, xtc_threshold;
} query;

typedef struct {
  scored chosen, top[MAX_TOP];
  bool non_finite;
} result;

// A carry is a span's rows, and the recurrent states before and after them.
typedef struct {
  int row, tokens, from, to;
} carry;

// A batch is all that changes from step to step.
typedef struct {
  int rows, query_count, run_count, split_count;
  bool lone_tokens; // no sequence has more than one row
  int32_t *tokens, *positions;
  run *runs;
  run *splits; // the first part of each context that is in several
  query *queries;
  result *results;
  int carry_count;
  carry *carries;
  int32_t *snapshots; // for each row, the state that gets a copy after it, or -1
} batch;

typedef struct {
  float *out;
  matrix table;
  int first; // the token of the table's first row
} embed_op;

// Serves the ops that work row by row. width is that of out.
typedef struct {
  float *out;
  const float *in;
  int width;
  norm norm;
  gate gate;
  bool fused; // the linear op that follows normalises a few rows by itself
} rowwise_op;

typedef struct {
  float *out;
  const float *in;
  matrix weight;
  int width; // of out, of which the weight may make only a part
  const float *bias;
  bool accumulate;     // add to what out holds
  float *gated;        // if set, receives the gate's activation of out
  gate gate;
  const float *before; // if set, in is norm applied to this
  norm norm;
  char *prepared; // room for in as the tile unit reads it
} linear_op;

// Some rows of a packed matrix, in tiles.
typedef struct {
  const char *data;
  int row, rows;
} packed_part;

// Its parts have one layout and one order. With `gated` they are the gate and the up projection.
typedef struct {
  float *out, *gated;
  const float *in, *bias;
  int width, cols; // of out and of in
  bool accumulate;
  gate gate;

  norm norm;
  const int32_t *order; // NULL: the columns are in order
  int rotate;
  char *prepared; // input_bytes for each row
  int64_t input_bytes;

  code_type code;
  dtype scale, zero;
  int group, block;            // in columns
  int zeros_at, scaling_bytes; // within a group of a tile
  float usual_zero;            // where zero is ABSENT; fp4's table is raised by it
  float reach;                 // the largest magnitude of a paired operand
  float factor;                // turns the kernels' operands and scales into the layout's values
  int16_t table[16];

  int tiles;
  int64_t tile_bytes;
  packed_part parts[MAX_PARTS];
} packed_op;

typedef struct {
  float *out; // for each row, `pairs` cosines and then as many sines
  const float *frequencies;
  int pairs;
  float scale;
} angles_op;

typedef struct {
  float *out;
  const float *qkv;
  const float *angles; // NULL: no rotation
  norm q_norm, k_norm;
  bool norm_values;   // without a scale, and with the epsilon of k_norm
  bool borrows;       // qkv has only queries, and an earlier op has written the cache
  const float *sinks; // if set, a score for each head that has no value
  int heads, kv_heads, dim, window;
  float scale;
  char *cache;
  dtype cache_type;
  const float *key_scales, *value_scales; // for each kv head. NULL: each token has its own
  int64_t head_stride, page_stride; // in bytes
  const int32_t *tables;
  int64_t table_len;
  float *partials;
} attend_op;

typedef struct {
  const float *logits;
  int vocab;
} sample_op;

typedef struct {
  const char *data;
  int64_t bytes;
  int streams;
  bool prefetch;
} read_op;

typedef struct {
  float *out;
  const float *in;
  int key_heads, value_heads, key_dim, value_dim, share, skew;
  const float *conv, *decay, *step_bias;
  norm norm;
  float *states;
  int64_t state_floats;
} delta_op;

typedef struct {
  float *out;
  const float *in, *by;
  int width;
} sigmoid_gate_op;

typedef struct {
  float *out;
  const float *residual, *delta;
  const float *gain; // NULL: 1
  norm norm;
  int width, run; // the norm acts on each run of a row
} add_normed_op;

typedef struct {
  float *values;
  int width;
  float by, cap; // cap may be 0
} scale_op;

typedef struct {
  float *out;
  const float *gates, *ups;
  int width, ups_width;
  gate gate;
} gate_columns_op;

// An expert that a row goes through. Its place is a row of the sorted activations.
typedef struct {
  int expert;
  float weight;
  int place;
} choice;

// The sorted rows that chose one expert, and their tasks in the current op.
typedef struct {
  int expert, first, rows;
  int first_task, tasks;
} cohort;

typedef struct {
  choice *choices; // mixture_op.taken for each row
  cohort *cohorts;
  int cohort_count;
} routing;

typedef struct {
  float *out;
  const float *in, *scores, *factors;
  float *sorted; // the experts' inputs, and later their results
  routing *routing;
  int width, count, top;
  int taken; // top, or one more where the last expert is shared
  bool normalise;
} mixture_op;

// A product for each of the experts from first up to end, given as that of the first.
typedef struct {
  const struct op *product;
  const struct kernel *kernels;
  routing *routing;
  int first, end;
  int64_t expert_bytes, input_bytes;
} grouped_op;

typedef enum {
  EMBED,
  LOOKUP,
  NORM,
  SPLIT,
  LINEAR,
  PREPARE,
  PACKED,
  SWIGLU,
  ADD,
  GATHER,
  ANGLES,
  APPEND,
  ATTEND,
  MERGE,
  ROUTE,
  SORT,
  SCATTER,
  GROUPED,
  COMBINE,
  SAMPLE,
  READ,
  DELTA,
  SIGMOID_GATE,
  ADD_NORMED,
  SCALE,
  GATE_COLUMNS,
  OP_KINDS
} op_kind;

// An op is one phase of a step: its tasks may run in any order, on any thread,
// and all of them end before the next op's begin.
typedef struct op {
  op_kind kind;
  bool sampled;    // it has a row for each query, not for each token
  int rows, tasks; // of the step being run
  int threads;     // for which its tasks were counted
  const batch *batch;
  // The weights that will be read next, for waiting threads to fetch.
  const char *ahead;
  int64_t ahead_bytes;
  union {
    embed_op embed;
    rowwise_op rowwise;
    linear_op linear;
    packed_op packed;
    angles_op angles;
    attend_op attend;
    mixture_op mixture;
    grouped_op grouped;
    sample_op sample;
    read_op read;
    delta_op delta;
    sigmoid_gate_op sigmoid_gate;
    add_normed_op add_normed;
    scale_op scale;
    gate_columns_op gate_columns;
  } as;
} op;

// What one thread keeps to itself.
typedef struct {
  float *scratch;
  int task_streak; // the tasks of the current op that it has already run
  const cohort *cohort; // that of its last grouped task
} worker;

typedef struct kernel {
  int (*count)(const op *, int threads);
  void (*run)(const op *, int task, worker *);
} kernel;

// Each is indexed by op_kind.
extern kernel llmd_portable[OP_KINDS], llmd_avx2[OP_KINDS], llmd_avx512[OP_KINDS], llmd_amx[OP_KINDS];
