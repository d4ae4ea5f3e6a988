// gemv: the product for up to 8 rows that fit in shared memory, with their norm.
//
// Bound   Memory, and for small matrices the wait between kernels.
// Work    A block for each SM owns a few tiles of w, and deals their records out
//         evenly to its warps. Each warp streams its own through its own ring, and
//         they meet once, at the end. A block starts as soon as its SM is free, and
//         fills its rings while the previous kernel ends, so memory stays busy.
// Layout  choose.GemvFor divides shared memory: x, partial sums, rings.
// Needs   k is a multiple of 8. For SwiGLU, n is a multiple of 32. Inputs that
//         have places are neither rotated nor rounded.
// Oracle  ref.Linear.
#pragma once

#include "linear.cuh"
#include "residual.cuh"

struct GemvArgs {
  Weights w;
  Inputs in;
  NormedSum sum;           // unless its out is null, it and its next norm stand in for in.x
  const uint16_t* places;  // in place of in.order: the column of each input; may be null
  Outputs out;
  int rows;
  int blocks, warps;      // the warps are those that stream
  int sums_at, rings_at;  // offsets in shared memory
};

template <class T, class Source>
struct Gemv : Block<kPrepareThreads, kWholeSM> {
  using Args = GemvArgs;
  static constexpr int kMostTiles = 16, kStages = Source::kBits <= 4 ? 4 : 2;

  struct Shared {
    float2 affines[kMostTiles * kTileRows];
    float2 scratch[2][kWarps];
    Half x[8];  // rows of whole records, padded by 16 bytes
  };

  // Gathering from global memory would cost a transaction for each column, so reordered inputs are scattered.
  static DEVICE void scatter(Half* to, const uint4& places, const uint4& values) {
    const uint32_t where[4] = {places.x, places.y, places.z, places.w}, what[4] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int i = 0; i < 8; i++) to[where[i / 2] >> i % 2 * 16 & 0xffff] = what[i / 2] >> i % 2 * 16;
  }

  // copy_rows brings 16-bit rows with all their loads in flight at once.
  static DEVICE void copy_rows(const Args& a, Shared& shared, int width) {
    constexpr int kAtOnce = 4, kPass = 8 * kThreads;
    for (int row = 0; row < a.rows; row++) {
      const Half* from = static_cast<const Half*>(a.in.x) + row * a.w.k;
      Half* to = shared.x + row * (width + 8);
      for (int col = threadIdx.x * 8; col < width && !a.places; col += kPass) {
        copy_async(to + col, from + (col < a.w.k ? col : 0), col < a.w.k);
      }
      for (int first = threadIdx.x * 8; first < width && a.places; first += kAtOnce * kPass) {
        uint4 places[kAtOnce], values[kAtOnce] = {};
#pragma unroll
        for (int i = 0; i < kAtOnce; i++) {
          if (first + i * kPass < width) places[i] = as<uint4>(a.places + first + i * kPass);
          if (first + i * kPass < a.w.k) values[i] = as<uint4>(from + first + i * kPass);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; i++) {
          if (first + i * kPass < width) scatter(to, places[i], values[i]);
        }
      }
    }
    commit_copies();
    await_copies<0>();
  }

  // Every block works out the whole sum, which costs less than a launch, and the first stores it.
  static DEVICE void sum_rows(const Args& a, Shared& shared, int width) {
    for (int row = 0; row < a.rows; row++) {
      Half* to = shared.x + row * (width + 8);
      a.sum.add<kThreads>(row, a.w.k, width, blockIdx.x == 0, &shared.scratch[1][0].x, [&](int col, float (&v)[8]) { place(a, to, col, narrow8<T>(v)); });
    }
  }

  static DEVICE void place(const Args& a, Half* row, int col, const uint4& values) {
    if (a.places) return scatter(row, as<uint4>(a.places + col), values);
    as<uint4>(row + col) = values;
  }

  // Without a norm, each thread prepares in place the columns that it brought.
  static DEVICE void load_x(const Args& a, Shared& shared, int width) {
    Inputs in = a.in;
    in.order = nullptr;  // which leaves the gather out of this kernel
    if (a.sum.out) {
      sum_rows(a, shared, width);
    } else if (!a.in.norm) {
      copy_rows(a, shared, width);
    }
    for (int row = 0; row < a.rows && !a.in.plain(); row++) {
      Half* to = shared.x + row * (width + 8);
      const void* from = a.in.norm ? a.in.row(row, a.w.k) : to;
      prepare_row<T>(in, from, a.w.k, width, shared.scratch[row % 2], [&](int col, float (&v)[8], float scale) {
        place(a, to, col, narrow_inputs<T>(a.in, v, scale));
      });
    }
    sync_block();
  }

  template <class Any>
  static DEVICE void multiply_record(float (&sums)[2][4], const Weights& w, const char* record, const Half* x, Any) {
#pragma unroll
    for (int chunk = 0; chunk < 2; chunk++) {
      Pairs pairs;
      uint32_t inputs[8];
      Source::unpack(pairs, w, record, chunk);
      load_words<8>(inputs, x + chunk * 64);
#pragma unroll
      for (int i = 0; i < 4; i++) multiply<T>(sums[chunk], pairs, i, inputs + 2 * i);
    }
  }

  // With one scale and zero to a record, the codes are never made weights: the tensor
  // core takes off the zero, and the scale goes on its few sums. That saves a third of the instructions.
  template <class Code>
  static DEVICE void multiply_record(float (&sums)[2][4], const Weights& w, const char* record, const Half* x,
                                     Records<T, Code, true>) {
    const Scaling s = Source::scaling(w, record, 0);
    float of_codes[4] = {}, of_zeros[4] = {};
#pragma unroll
    for (int chunk = 0; chunk < 2; chunk++) {
      Pairs pairs, zeros;
      uint32_t words[Code::kBits], inputs[8];
      Source::load_codes(words, record, chunk);
      load_words<8>(inputs, x + chunk * 64);
#pragma unroll
      for (int p = 0; p < 16; p++) pairs[p / 8][p % 8] = Code::marked(words, p), zeros[p / 8][p % 8] = Code::minus_zero(s, p);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        multiply<T>(of_codes, pairs, i, inputs + 2 * i);
        multiply<T>(of_zeros, zeros, i, inputs + 2 * i);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) sums[0][i] += (of_codes[i] + of_zeros[i]) * T::unpack(s.scale[i / 2]).x;
  }

  static DEVICE void run(const Args& a) {
    Shared& shared = *shared_memory<Shared>();
    const int units = ceil_div(a.w.n >> a.out.gated(), kTileRows), records = ceil_div(a.w.k, kRecordCols);
    const TileList list(a.w, a.out, blockIdx.x * units / a.blocks);
    const int own_units = (blockIdx.x + 1) * units / a.blocks - list.first, tiles = own_units << list.gated;
    const int warp = shuffle(warp_id(), 0), g = lane_id() / 4, t = lane_id() % 4;
    const int each = ceil_div(tiles * records, a.warps), count = min(each, tiles * records - warp * each);

    char* const ring = shared_memory<char>() + a.rings_at + warp * kStages * a.w.record_bytes;
    char* const ring_end = ring + kStages * a.w.record_bytes;
    int tile = warp * each / records, record = warp * each % records;
    int ahead_tile = tile, ahead_record = record, source_tile = list.tile(tile);
    auto fetch = [&](char* to, bool wanted) {
      if (wanted) Source::fetch(a.w, to, source_tile, ahead_record);
      commit_copies();
      if (++ahead_record == records) ahead_record = 0, source_tile = list.tile(++ahead_tile);
    };
    prefetch_inputs(a.in, a.w.k);
    if (a.sum.out) a.sum.prefetch<kThreads>(a.w.k);
    for (int col = threadIdx.x * 64; col < a.w.k && a.places; col += kThreads * 64) prefetch_l2(a.places + col);
    float2 affine = {};
    if (static_cast<int>(threadIdx.x) < tiles * kTileRows) affine = list.affine<Source>(a.w, a.out, threadIdx.x);
#pragma unroll 1
    for (int stage = 0; stage < kStages; stage++) fetch(ring + stage * a.w.record_bytes, stage < count);
    if (threadIdx.x < kMostTiles * kTileRows) shared.affines[threadIdx.x] = affine;

    await_previous();
    release_next();
    load_x(a, shared, records * kRecordCols);

    // A warp's sums for a tile have slot tile + warp, which no other pair has.
    auto slots = reinterpret_cast<float(*)[kTileRows]>(shared_memory<char>() + a.sums_at);
    const Half* x = shared.x + min(g, a.rows - 1) * (records * kRecordCols + 8) + t * 16;
    float sums[2][4] = {};
    char* stage = ring;
#pragma unroll 1
    for (int left = count; left > 0; left--) {
      await_copies<kStages - 1>();
      sync_warp();
      multiply_record(sums, a.w, stage, x + record * kRecordCols, Source{});
      sync_warp();
      fetch(stage, left > kStages);
      stage = stage + a.w.record_bytes == ring_end ? ring : stage + a.w.record_bytes;

      if (++record < records && left > 1) continue;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int row = 2 * t + i % 2;
        if (row < a.rows) slots[(tile + warp) * a.rows + row][g + i / 2 * 8] = sums[0][i] + sums[1][i];
        sums[0][i] = sums[1][i] = 0.f;
      }
      record = 0, tile++;
    }
    sync_block();

    const int cols = own_units * kTileRows;
    for (int at = threadIdx.x; at < a.rows * cols; at += kThreads) {
      const int row = at / cols;
      list.finish<T>(a.out, shared.affines, row, at % cols, [&](int i) {
        const int tile = i / kTileRows;
        float sum = 0.f;
        for (int warp = tile * records / each; warp * each < (tile + 1) * records; warp++) {
          sum += slots[(tile + warp) * a.rows + row][i % kTileRows];
        }
        return sum;
      });
    }
  }
};
