// How the products of many rows divide their work, and finish it.
//
// A unit is a block of rows of x, times a block of rows of w, over a range of k.
// Where k is split, each range leaves its share in a workspace, and the shares
// are added in a fixed order.
#pragma once

#include "linear.cuh"

constexpr int kWgmmCols = 256;

// RowBlock is rows of x that have the same expert.
struct alignas(16) RowBlock {
  int first, end, expert;
};

// Division is choose.Division, with what it refers to.
struct Division {
  float* shares;  // [split][row][column block][the block's columns]
  // Unless null, these take the place of even blocks of rows. Entry 0 has their number in `end`.
  const RowBlock* listed;
  int64_t expert_bytes;
  int rows, block_rows, row_blocks, column_blocks, splits;
  int arranges;  // whether gated outputs are written as arranged_at says

  DEVICE int count_row_blocks() const { return listed ? listed[0].end : row_blocks; }
};

// A lane has 16 adjacent weights of a row, but wgmma deals x to the lanes in pairs. So x is
// arranged for it: [chunk][row][64 columns], where a row has the first pair of each of its four runs
// of 16, then their second pairs, and so on, swizzled as a panel is.
DEVICE int arranged_place(int col) { return (col & ~62) | (col & 14) << 2 | (col & 48) >> 3; }
DEVICE int64_t arranged_at(int rows, int row, int place) { return (int64_t{place / 64} * rows + row) * 64 + (place % 64 ^ row % 8 * 8); }

// Columns are one block of kCols sums in a row: of adjacent outputs, or half of gate and half of up.
template <int kCols>
struct Columns {
  static constexpr int kHalf = kCols / 2, kTiles = kCols / kTileRows, kLanes = kHalf / 4;

  // tile returns the tile of w that gives the block's sums 16i to 16i + 15. Past the end it repeats the last.
  static DEVICE int tile(const Weights& w, const Outputs& out, int block, int i) {
    const int gated = out.gated(), each = kTiles >> gated, tiles = ceil_div(w.n >> gated, kTileRows);
    return min(block * each + (i & (each - 1)), tiles - 1) + (i >= each ? tiles : 0);
  }

  static DEVICE float* share(const Division& d, int split, int row, int block) {
    return d.shares + ((int64_t{split} * d.rows + row) * d.column_blocks + block) * kCols;
  }

  template <class T>
  static DEVICE void write4(const Outputs& out, int n, int row, int col, float4 sums) {
    const int64_t at = int64_t{row} * out.stride + col;
    if (col + 4 > n || reinterpret_cast<uintptr_t>(out.y) % 16) {  // the end of a ragged part, or a part after one
#pragma unroll 1
      for (int i = col; i < min(col + 4, n); i++, sums = {sums.y, sums.z, sums.w}) out.write<T>(row, i, sums.x);
    } else if (out.kind == Output::kAddToFloat) {
      add_to(static_cast<float*>(out.y) + at, sums);
    } else if (out.kind == Output::kFloat) {
      as<float4>(static_cast<float*>(out.y) + at) = sums;
    } else {
      store4<T>(static_cast<Half*>(out.y) + at, sums);
    }
  }

  // write finishes the block's four sums from col on, and the four half a block further.
  template <class T>
  static DEVICE void write(const Outputs& out, const Division& d, int n, int row, int block, int col, float4 low, float4 high) {
    if (!out.gated()) {
      write4<T>(out, n, row, block * kCols + col, low);
      write4<T>(out, n, row, block * kCols + kHalf + col, high);
    } else if (col += block * kHalf; col < n / 2) {
      store4<T>(static_cast<Half*>(out.y) + (d.arranges ? arranged_at(d.rows, row, col) : int64_t{row} * out.stride + col),
                {out.gate(low.x, high.x), out.gate(low.y, high.y), out.gate(low.z, high.z), out.gate(low.w, high.w)});
    }
  }

  // merge is write for the sum of all shares.
  template <class T>
  static DEVICE void merge(const Outputs& out, const Division& d, int n, int row, int block, int col) {
    float4 sums[2] = {};
#pragma unroll 1
    for (int first = 0; first < d.splits; first += 4) {
      float4 shares[8] = {};
#pragma unroll
      for (int i = 0; i < 8; i++) {
        if (first + i / 2 < d.splits) shares[i] = load_fresh(&as<float4>(share(d, first + i / 2, row, block) + i % 2 * kHalf + col));
      }
#pragma unroll
      for (int i = 0; i < 8; i++) sums[i % 2] = plus(sums[i % 2], shares[i]);
    }
    write<T>(out, d, n, row, block, col, sums[0], sums[1]);
  }
};

template <int kCols>
struct Unit : RowBlock {
  int column_block, split, first_record, end_record;

  // Units that run together come from a band of row blocks, so that L2 holds what they share.
  DEVICE Unit(const Weights& w, const Division& d, int row_blocks, uint32_t index) {
    constexpr uint32_t kBand = 16;
    const uint32_t across = d.column_blocks * d.splits, top = index / (kBand * across) * kBand, within = index - top * across;
    const uint32_t height = min(kBand, row_blocks - top), row_block = top + within % height, part = within / height;
    const uint32_t records = ceil_div(w.k, kRecordCols), splits = d.splits;
    first = row_block * d.block_rows, end = min(first + d.block_rows, d.rows), expert = 0;
    if (d.listed) static_cast<RowBlock&>(*this) = d.listed[1 + row_block];
    column_block = part / splits, split = part % splits;
    first_record = split * records / splits, end_record = (split + 1) * records / splits;
  }

  DEVICE Weights weights(Weights w, const Division& d) const {
    w.at += expert * d.expert_bytes;
    return w;
  }

  // affine returns the scale and the bias of the block's sum i.
  template <class Source>
  DEVICE float2 affine(const Weights& w, const Outputs& out, const Division& d, int i) const {
    const int row = min(Columns<kCols>::tile(w, out, column_block, i / kTileRows) * kTileRows + i % kTileRows, w.n - 1);
    return {Source::row_scale(weights(w, d), row), out.bias && split == 0 ? out.bias[expert * w.n + row] : 0.f};
  }

  // leave is Columns::write for sums that may be only a share.
  template <class T>
  DEVICE void leave(const Outputs& out, const Division& d, int n, int row, int col, float4 low, float4 high) const {
    if (d.splits == 1) return Columns<kCols>::template write<T>(out, d, n, row, column_block, col, low, high);
    float* share = Columns<kCols>::share(d, split, row, column_block) + col;
    as<float4>(share) = low, as<float4>(share + kCols / 2) = high;
  }
};
