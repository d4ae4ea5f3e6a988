// What the matrix products share: y[rows, n] = x[rows, k] * w[n, k]^T.
#pragma once

#include "gate.cuh"
#include "inputs.cuh"
#include "weights.cuh"

// Output says what becomes of a product's fp32 sums.
enum class Output : int {
  kHalf,
  kFloat,
  kAddToFloat,
  kSwiGLU,  // w is [gate; up], and y has n/2 16-bit columns
};

struct Outputs {
  void* y;
  const float* bias;  // may be null
  int stride;
  Output kind;
  Gate gate;  // of kSwiGLU

  DEVICE bool gated() const { return kind == Output::kSwiGLU; }

  // write is called once for each output, so the order of sums is fixed.
  template <class T>
  DEVICE void write(int row, int col, float sum) const {
    const int64_t at = int64_t{row} * stride + col;
    if (kind == Output::kFloat) {
      static_cast<float*>(y)[at] = sum;
    } else if (kind == Output::kAddToFloat) {
      add_to(static_cast<float*>(y) + at, sum);
    } else {
      static_cast<Half*>(y)[at] = narrow<T>(sum);
    }
  }
};

// TileList numbers a block's tiles of w, from its first tile of y on. For SwiGLU,
// each tile of gate is followed by its tile of up.
struct TileList {
  int first, gated, outputs;

  DEVICE TileList(const Weights& w, const Outputs& out, int first_tile)
      : first(first_tile), gated(out.gated()), outputs(w.n >> gated) {}

  DEVICE int tile(int i) const {
    return min(first + (i >> gated), (outputs - 1) / kTileRows) + (i & gated) * (outputs / kTileRows);
  }

  // affine returns the scale and the bias of the list's row i.
  template <class Source>
  DEVICE float2 affine(const Weights& w, const Outputs& out, int i) const {
    const int row = min(tile(i / kTileRows) * kTileRows + i % kTileRows, w.n - 1);
    return {Source::row_scale(w, row), out.bias ? out.bias[row] : 0.f};
  }

  // finish writes the block's column col of a row of y, given sum(i) for the list's row i.
  template <class T, class Sum>
  DEVICE void finish(const Outputs& out, const float2* affines, int row, int col, Sum sum) const {
    if (first * kTileRows + col >= outputs) return;
    auto value = [&](int i) { return sum(i) * affines[i].x + affines[i].y; };
    const int i = (col / kTileRows << gated) * kTileRows + col % kTileRows;
    const float own = value(i);
    out.write<T>(row, first * kTileRows + col, gated ? out.gate(own, value(i + kTileRows)) : own);
  }
};
