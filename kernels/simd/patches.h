// How a product's output is cut into tasks.
#pragma once

#include "rowwise.h"

enum {
  PANEL_ROWS = 64,
  PANEL_TOKENS = 256,        // enough to pay for widening or unpacking a panel
  MAX_STREAMED = 32,         // tokens
  MIN_TASK_BYTES = 16 << 10, // of weights: a claim must cost little beside them
};

// A rectangle of the output.
typedef struct {
  int token, tokens, row, rows;
} patch;

// The whole output, and the multiples at which it may be cut.
typedef struct {
  int tokens, tile_tokens, rows, tile_rows, panel_rows, panel_tokens;
} grid;

INLINE int count_patches(grid g, int64_t weight_bytes, int threads) {
  if (g.tokens == 0) return 0;
  if (g.tokens > MAX_STREAMED) {
    // Fewer tokens a task, if that is what gives every thread several.
    int panels = ceil_div(g.rows, g.panel_rows);
    int wanted = min(ceil_div(2 * threads, panels), ceil_div(g.tokens, MAX_STREAMED));
    return panels * max(ceil_div(g.tokens, g.panel_tokens), wanted);
  }
  // Equal shares, each cut finely enough that a thread that lags can be helped.
  int each = max(1, (int)sqrt((double)weight_bytes / threads / MIN_TASK_BYTES * 2));
  int tiles = ceil_div(g.rows, g.tile_rows);
  return tiles < 2 * threads * each ? tiles : threads * each; // no task is twice as long as another
}

INLINE patch patch_of(grid g, int task, int tasks) {
  if (g.tokens <= MAX_STREAMED) {
    int tiles = ceil_div(g.rows, g.tile_rows), row = part_start(tiles, task, tasks) * g.tile_rows;
    return (patch){0, g.tokens, row, min(g.rows, part_start(tiles, task + 1, tasks) * g.tile_rows) - row};
  }
  int panels = ceil_div(g.rows, g.panel_rows), bands = tasks / panels, band = task / panels;
  int tiles = ceil_div(g.tokens, g.tile_tokens), token = part_start(tiles, band, bands) * g.tile_tokens;
  int row = task % panels * g.panel_rows;
  return (patch){token, min(g.tokens, part_start(tiles, band + 1, bands) * g.tile_tokens) - token, row,
                 min(g.panel_rows, g.rows - row)};
}

// Activates a patch of the gate with the same patch of the up projection.
static void gate_patch(float *gated, const float *gate_up, int width, patch p, gate by) {
  for (int64_t token = p.token; token < p.token + p.tokens; token++) {
    const float *gates = gate_up + 2 * token * width + p.row;
    activate(gated + token * width + p.row, gates, gates + width, p.rows, by);
  }
}
