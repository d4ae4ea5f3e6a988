// wgmm: Hopper's product of packed weights and more rows than gemv takes.
//
// Bound   Memory for few rows, then tensor cores.
// Work    One block stays on each SM and takes units in turn. Four warps fill a ring with bulk copies.
//         Each of the other sixteen widens a tile of weights in registers, as wgmma's left operand.
// Needs   x is arranged (units.cu).
// Oracle  ref.Linear.
#pragma once

#include "hopper.cuh"
#include "units.cuh"

struct WgmmArgs {
  Weights w;
  const Half* x;  // arranged
  Outputs out;
  Division division;
  int blocks;
  int stages, stage_bytes;  // a stage has a record of x, then one of each tile
};

template <class T, class Source>
struct Wgmm : HopperBlock<5, 222 << 10> {
  using Args = WgmmArgs;
  static constexpr int kRows = 128, kCols = kWgmmCols, kTiles = kCols / kTileRows, kMostStages = 16, kConsumers = 32 * kTiles;
  using Work = Unit<kCols>;
  using Sums = float[kRows / 8][4];

  struct Shared {
    float sums[16][kCols + 4];
    Barrier full[kMostStages], empty[kMostStages];
    alignas(1024) char ring[1024];
  };

  struct Cursor {
    int stage = 0, parity = 0;

    DEVICE void advance(const Args& a) {
      if (++stage == a.stages) stage = 0, parity ^= 1;
    }
  };

  static DEVICE int panel_bytes(const Args& a) { return a.division.block_rows * 128; }

  // top is the first row of a unit's panels, whose swizzle starts anew every 8 rows.
  static DEVICE int top(const Work& unit) { return unit.first & ~7; }

  // produce has three warps fetch the weights, which wait for no other kernel, and the fourth x.
  static DEVICE void produce(const Args& a, Shared& shared, int warp, int row_blocks) {
    const Division& d = a.division;
    const bool of_x = warp == 3;
    const int item = of_x ? lane_id() : 3 * lane_id() + warp;
    if (of_x) await_previous();
    Cursor at;
    for (int index = blockIdx.x; index < row_blocks * d.column_blocks * d.splits; index += a.blocks) {
      const Work unit(a.w, d, row_blocks, index);
      const char* from = of_x ? reinterpret_cast<const char*>(a.x) + (int64_t{item} * d.rows + top(unit)) * 128
                              : unit.weights(a.w, d).at + int64_t{Columns<kCols>::tile(a.w, a.out, unit.column_block, item % kTiles)} * a.w.pitch;
      const int step = of_x ? 256 * d.rows : a.w.record_bytes, x_bytes = (unit.end - top(unit)) * 128;
      const int place = of_x ? item * panel_bytes(a) : 2 * panel_bytes(a) + item * a.w.record_bytes;
      const int copies = of_x ? 2 : (kTiles + 2 - warp) / 3, bytes = of_x ? x_bytes : a.w.record_bytes;
      for (int record = unit.first_record; record < unit.end_record; record++, at.advance(a)) {
        shared.empty[at.stage].await(at.parity ^ 1);
        if (lane_id() == 0) shared.full[at.stage].arrive_expecting(copies * bytes);
        sync_warp();
        if (lane_id() < copies) copy_bulk(shared.ring + at.stage * a.stage_bytes + place, from + int64_t{record} * step, bytes, shared.full[at.stage]);
      }
    }
  }

  template <int kHeight>
  static DEVICE void start(Sums& sums, Pairs& w, Operand x) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint32_t quarter[4] = {w[0][2 * i], w[1][2 * i], w[0][2 * i + 1], w[1][2 * i + 1]};
      wgmma<T>(reinterpret_cast<float(&)[kHeight / 8][4]>(sums), quarter, x + 32 * i);
    }
  }

  // with_height calls use with the least height of wgmma that covers the rows.
  template <int kLeast = 16, int kMost = kRows, class Use>
  static DEVICE void with_height(int rows, Use use) {
    if constexpr (kLeast == kMost) {
      use(std::integral_constant<int, kLeast>{});
    } else {
      constexpr int kMiddle = (kLeast + kMost) / 32 * 16;
      rows <= kMiddle ? with_height<kLeast, kMiddle>(rows, use) : with_height<kMiddle + 16, kMost>(rows, use);
    }
  }

  // A warpgroup awaits each product at once: the other three keep the tensor cores busy while it widens.
  static DEVICE void accumulate(Sums& sums, const Args& a, Shared& shared, Cursor& at, int warp, int records, int rows) {
    with_height(rows, [&](auto height) {
#pragma unroll 1
      for (int left = records; left > 0; left--, at.advance(a)) {
        const char* stage = shared.ring + at.stage * a.stage_bytes;
        const char* record = stage + 2 * panel_bytes(a) + warp * a.w.record_bytes;
        const Operand x = Operand::at(stage);
        shared.full[at.stage].await(at.parity);
#pragma unroll
        for (int chunk = 0; chunk < 2; chunk++) {
          Pairs w;
          Source::unpack(w, a.w, record, chunk);
          pin(w);
          wgmma_fence();
          start<height.value>(sums, w, x + chunk * panel_bytes(a));
          wgmma_commit();
          wgmma_await<0>();
        }
        if (lane_id() == 0) shared.empty[at.stage].arrive();
      }
    });
    pin(sums);
  }

  // finish takes the sums through shared memory, 16 rows at a time, so that a warp writes along a row of y.
  static DEVICE void finish(Sums& sums, const Args& a, Shared& shared, const Work& unit, int warp) {
    const Division& d = a.division;
    float2 affines[2];
    int cols[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int col = warp * kTileRows + 8 * i + lane_id() / 4;
      affines[i] = unit.affine<Source>(a.w, a.out, d, col);
      cols[i] = d.arranges ? arranged_place(col) : col;
    }
#pragma unroll 1
    for (int first = top(unit); first < unit.end; first += 16) {
      sync_named(1, kConsumers);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const int lower = i / 2 % 2;
        shared.sums[i / 4 * 8 + lane_id() % 4 * 2 + i % 2][cols[lower]] = sums[i / 4][i % 4] * affines[lower].x + affines[lower].y;
      }
      sync_named(1, kConsumers);
      const int row = first + warp, col = lane_id() * 4;
      const float4 low = as<float4>(&shared.sums[warp][col]), high = as<float4>(&shared.sums[warp][kCols / 2 + col]);
#pragma unroll
      for (int i = 0; i < kRows / 2 - 8; i++) sums[i / 4][i % 4] = sums[i / 4 + 2][i % 4];
      if (row >= unit.first && row < unit.end) unit.leave<T>(a.out, d, a.w.n, row, col, low, high);
    }
  }

  static DEVICE void consume(const Args& a, Shared& shared, int warp, int row_blocks) {
    const Division& d = a.division;
    Cursor at;
    for (uint32_t index = blockIdx.x; index < uint32_t(row_blocks * d.column_blocks * d.splits); index += a.blocks) {
      const Work unit(a.w, d, row_blocks, index);
      if (lane_id() == 0) prefetch_l2(Source::row_scales(unit.weights(a.w, d), Columns<kCols>::tile(a.w, a.out, unit.column_block, warp)));
      Sums sums = {};
      pin(sums);
      accumulate(sums, a, shared, at, warp, shuffle(unit.end_record - unit.first_record, 0), shuffle(unit.end - top(unit), 0));
      finish(sums, a, shared, unit, warp);
    }
  }

  static DEVICE void run(const Args& a) {
    Shared& shared = *swizzled_memory<Shared>();
    const int warp = shuffle(warp_id(), 0);
    if (threadIdx.x < kMostStages) shared.full[threadIdx.x].init(4), shared.empty[threadIdx.x].init(kTiles);
    fence_async();
    sync_block();
    if (a.division.listed) await_previous();
    release_next();
    const int row_blocks = shuffle(a.division.count_row_blocks(), 0);
    if (warp >= kTiles) {
      shrink_registers<32>();
      produce(a, shared, warp - kTiles, row_blocks);
    } else {
      grow_registers<112>();
      consume(a, shared, warp, row_blocks);
    }
  }
};
