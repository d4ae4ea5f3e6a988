// gemm: the product for more rows than gemv takes.
//
// Bound   Memory up to about 32 rows, then tensor cores.
// Work    A block owns a unit of up to kRows of x and 8 tiles of w, which pass
//         through a ring a record at a time. A warp takes one chunk of two tiles,
//         so each weight is widened once. Where k is split, the block that
//         finishes last adds the shares.
// Needs   Plain 16-bit inputs; k is a multiple of 8. For SwiGLU, n is a multiple of 32.
// Oracle  ref.Linear.
#pragma once

#include "units.cuh"

struct GemmArgs {
  Weights w;
  const Half* x;
  const int* gather;  // the row of x for each row; may be null
  Outputs out;
  Division division;
  uint32_t* arrivals;  // [block of y]: zero between launches
  int stages;
};

// Where shared memory allows it, two tall blocks on an SM hide each other's barriers, which gains up to 15%.
template <class T, class Source, int kRows>
struct Gemm : Block<256, kRows == 16 ? kWholeSM : 99 << 10, kRows == 16 ? 1 : 2> {
  using Args = GemmArgs;
  static constexpr int kWarps = 8, kCols = kWarps * kTileRows;
  using Work = Unit<kCols>;
  using Slice = Half[kRows][kRecordCols + 8];  // padded, which spreads the lanes over all banks
  using Sums = float[2][kRows / 8][4];

  struct Tail {
    float scales[kCols], biases[kCols];
    uint32_t arrival;
    alignas(16) float sums[kRows][2 * kCols + 4];  // of each chunk

    DEVICE float4 at(int row, int col) const {
      const float4 sum = plus(as<float4>(&sums[row][col]), as<float4>(&sums[row][kCols + col]));
      const float4 scale = as<float4>(scales + col), bias = as<float4>(biases + col);
      return {sum.x * scale.x + bias.x, sum.y * scale.y + bias.y, sum.z * scale.z + bias.z, sum.w * scale.w + bias.w};
    }
  };

  static DEVICE void accumulate(Sums& sums, const Args& a, const Work& unit) {
    const int warp = shuffle(warp_id(), 0), chunk = warp / 4, begin = unit.first_record, end = unit.end_record;
    const int tile = Columns<kCols>::tile(a.w, a.out, unit.column_block, warp);
    const Weights weights = unit.weights(a.w, a.division);
    int sources[kRows / 16];  // negative past the last row
#pragma unroll
    for (int pass = 0; pass < kRows / 16; pass++) {
      const int row = unit.first + pass * 16 + threadIdx.x / 16;
      sources[pass] = row >= unit.end ? -1 : a.gather ? a.gather[row] : row;
    }
    const int rows = unit.end - unit.first, x_bytes = a.division.block_rows * sizeof(Slice) / kRows;
    const int stage_bytes = x_bytes + kWarps * a.w.record_bytes;
    char* const ring = shared_memory<char>();
    auto fetch_w = [&](char* stage, int record) {
      if (record < end) Source::fetch(weights, stage + x_bytes + warp * a.w.record_bytes, tile, record);
    };
    auto fetch_x = [&](char* stage, int record) {
      const int col = threadIdx.x % 16 * 8, from = record * kRecordCols + col;
#pragma unroll
      for (int pass = 0; pass < kRows / 16; pass++) {
        const int row = pass * 16 + threadIdx.x / 16;
        const bool valid = from < a.w.k && sources[pass] >= 0;
        if (record < end && pass * 16 < rows) copy_async(&as<Slice>(stage)[row][col], a.x + (valid ? int64_t{sources[pass]} * a.w.k + from : 0), valid);
      }
      commit_copies();
    };
#pragma unroll 1
    for (int i = 0; i < a.stages - 1; i++) fetch_w(ring + i * stage_bytes, begin + i);
    await_previous();
    release_next();
#pragma unroll 1
    for (int i = 0; i < a.stages - 1; i++) fetch_x(ring + i * stage_bytes, begin + i);

    char *stage = ring, *spent = ring + (a.stages - 1) * stage_bytes;
#pragma unroll 1
    for (int record = begin; record < end; record++) {
      await_all_but(a.stages - 2);
      sync_block();
      fetch_w(spent, record + a.stages - 1);
      fetch_x(spent, record + a.stages - 1);

      Pairs w[2];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        Source::unpack(w[i], a.w, stage + x_bytes + (warp % 4 * 2 + i) * a.w.record_bytes, chunk);
      }
      // The order keeps products that share sums far apart.
#pragma unroll
      for (int row = 0; row < kRows; row += 16) {
        if (row > 0 && row >= rows) break;
#pragma unroll
        for (int half = 0; half < 2; half++) {
          uint32_t x[2][4];
#pragma unroll
          for (int i = 0; i < 2; i++) {
            load_words<4>(x[i], &as<Slice>(stage)[row + 8 * i + lane_id() / 4][chunk * 64 + lane_id() % 4 * 16 + half * 8]);
          }
#pragma unroll
          for (int i = 0; i < 8; i++) {
            multiply<T>(sums[i % 2][row / 8 + i / 2 % 2], w[i % 2], half * 2 + i / 4, x[i / 2 % 2] + i / 4 * 2);
          }
        }
      }
      spent = stage;
      stage = stage + stage_bytes == ring + a.stages * stage_bytes ? ring : stage + stage_bytes;
    }
  }

  static DEVICE void run(const Args& a) {
    const Division& d = a.division;
    if (d.listed) await_previous();
    const int row_blocks = d.count_row_blocks();
    if (static_cast<int>(blockIdx.x) >= row_blocks * d.column_blocks * d.splits) return;
    const Work unit(a.w, d, row_blocks, blockIdx.x);
    const float2 affine = unit.template affine<Source>(a.w, a.out, d, threadIdx.x % kCols);
    Sums sums = {};
    accumulate(sums, a, unit);

    // The sums cross shared memory, so that a warp writes along a row of y.
    Tail& tail = *shared_memory<Tail>();
    sync_block();
    if (threadIdx.x < kCols) tail.scales[threadIdx.x] = affine.x, tail.biases[threadIdx.x] = affine.y;
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      const int tile = i / (kRows / 2), row = i / 4 % (kRows / 8) * 8, part = i % 4;
      if (row >= unit.end - unit.first) continue;
      tail.sums[row + lane_id() % 4 * 2 + part % 2][(warp_id() * 2 + tile) * kTileRows + part / 2 * 8 + lane_id() / 4] =
          sums[tile][row / 8][part];
    }
    sync_block();
    const int top = threadIdx.x / 16, col = threadIdx.x % 16 * 4;
#pragma unroll 1
    for (int row = top; row < unit.end - unit.first; row += 16) {
      unit.template leave<T>(a.out, d, a.w.n, unit.first + row, col, tail.at(row, col), tail.at(row, kCols / 2 + col));
    }
    if (d.splits == 1 || !arrives_last(a.arrivals + unit.first / d.block_rows * d.column_blocks + unit.column_block, d.splits, &tail.arrival)) return;
#pragma unroll 1
    for (int row = unit.first + top; row < unit.end; row += 16) Columns<kCols>::template merge<T>(a.out, d, a.w.n, row, unit.column_block, col);
  }
};
