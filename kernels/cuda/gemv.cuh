// gemv: a chain of products, each for up to 8 rows that fit in shared memory, with their norms.
//
// Bound   Memory, and for small matrices the wait between them.
// Work    A block for each SM owns a few tiles of each matrix, and deals their records out evenly
//         to its warps. Each warp streams its own through its own ring, which runs ahead into
//         the next matrix while the blocks wait for each other. The first is begun while the
//         previous kernel ends. What lies between two streams is on the step's critical
//         path, so the launcher does the divisions, and all else is done before the wait.
// Layout  choose.GemvFor divides shared memory: x, partial sums, rings.
// Needs   The matrices have one format, and k is a multiple of 8. For SwiGLU, n is a multiple
//         of 32. The blocks of a chain of more than one are all resident.
// Oracle  ref.Linear.
#pragma once

#include "gemv_inputs.cuh"
#include "linear.cuh"
#include "lone.cuh"
#include "ptx_grid.cuh"

// Link is one product of a chain. A unit is a tile of its outputs.
struct Link {
  Weights w;
  GemvInputs inputs;
  Outputs out;
  int units, each;    // in all, and of a block, though the last blocks have fewer or none
  int up;             // the first tile of up, or 0 without a gate
  int records;        // in a tile
  uint32_t records_inverse;
};

struct GemvArgs {
  uint32_t* counter;  // zero between launches
  int count, rows;
  uint32_t warps_inverse;
  int blocks, warps;          // the warps are those that stream
  int stages, early_stages;   // of a ring, and how many are fetched before the inputs
  int sums_at, rings_at;      // offsets in shared memory
  Link links[4];
};

// quotient divides by n, given 2^31 / n rounded up.
DEVICE int quotient(uint32_t a, uint32_t inverse) { return uint64_t{a} * inverse >> 31; }

// Share is a block's tiles of a link, and a warp's records of those.
struct Share {
  int first, tiles;
  int each, count, tile, record;

  DEVICE Share(const GemvArgs& a, const Link& link, int warp) {
    first = blockIdx.x * link.each, tiles = max(0, min(link.each, link.units - first)) << (link.up > 0);
    each = quotient(tiles * link.records + a.warps - 1, a.warps_inverse), count = max(0, min(each, tiles * link.records - warp * each));
    tile = quotient(warp * each, link.records_inverse), record = warp * each - tile * link.records;
  }
};

// source_tile finds a block's tile i in the matrix. Each tile of gate is followed by its tile of up.
DEVICE int source_tile(const Link& link, int first, int i) { return link.up ? first + i / 2 + i % 2 * link.up : first + i; }

// Cursor goes through a warp's records of all links, in runs that lie within a tile.
struct Cursor {
  Weights w;
  int link = -1, first, tile, source, record;
  int run = 0, left = 0;  // records in this run, and after it in this link
  bool live = true;

  DEVICE void next_run(const GemvArgs& a, int warp) {
    record = 0, tile++;
    while (left == 0) {
      if (++link == a.count) {
        live = false, run = 1 << 30;
        return;
      }
      const Weights& next = a.links[link].w;
      const Share share(a, a.links[link], warp);
      w.at = next.at, w.n = next.n, w.k = next.k, w.pitch = next.pitch;
      first = share.first, left = share.count, tile = share.tile, record = share.record;
    }
    source = source_tile(a.links[link], first, tile);
    run = min(left, a.links[link].records - record), left -= run;
  }
};

// Lone has a better way than multiply_record only for integer codes.
template <class Source>
constexpr bool kIntegerRecords = false;
template <class T, int kBits, bool kUsual>
constexpr bool kIntegerRecords<Records<T, Integer<T, kBits>, kUsual>> = true;

template <class T, class Source>
struct Gemv : Block<kGemvThreads, kWholeSM> {
  using Args = GemvArgs;
  // Only the widths between these leave the launcher a choice, of 2 or 3 stages.
  static constexpr int kFixedStages = Source::kBits <= 4 ? 4 : Source::kBits == 16 ? 2 : 0;
  // The thread that stands for the block at barriers is among the last to have outputs.
  static constexpr int kWatcher = kThreads - 32;

  const Args& a;
  const Weights& format = a.links[0].w;
  const int warp = shuffle(warp_id(), 0), record_bytes = Source::record_bytes(format), stages = kFixedStages ? kFixedStages : a.stages;
  char* const ring = shared_memory<char>() + a.rings_at + warp * stages * record_bytes;
  char* stage = ring;
  Cursor ahead = {format};

  DEVICE explicit Gemv(const Args& args) : a(args) {}

  // A warp's sums for a tile have slot tile + warp, which no other pair has.
  DEVICE float* slot(int index, int row) const { return &as<float>(shared_memory<char>() + a.sums_at) + (index * a.rows + row) * kTileRows; }

  DEVICE void refill() {
    Source::fetch(ahead.w, stage, ahead.source, ahead.record, ahead.live);
    commit_copies();
    ahead.record++, stage += record_bytes;
    if (stage == ring + stages * record_bytes) stage = ring;
  }

  DEVICE void fill(int count) {
#pragma unroll 1
    for (; count > 0; count--, ahead.run--) {
      if (ahead.run == 0) ahead.next_run(a, warp);
      refill();
    }
  }

  // multiply takes that many records of one tile. Its inner loop ends only where a tile or a run does.
  template <class Add>
  DEVICE void multiply(const Half* x, int records, Add add) {
#pragma unroll 1
    while (records > 0) {
      if (ahead.run == 0) ahead.next_run(a, warp);
      const int count = min(records, ahead.run);
      records -= count, ahead.run -= count;
#pragma unroll 1
      for (const int end = ahead.record + count; ahead.record != end; x += kRecordCols) {
        await_copies<kFixedStages == 4 ? 3 : 2>();
        if (stages == 2) await_copies<1>();
        sync_warp();
        add(x);
        sync_warp();
        refill();
      }
    }
  }

  // each_tile visits a warp's part of each tile, with its slot, its first column and its records.
  template <class Visit>
  DEVICE void each_tile(const Share& share, int records, Visit visit) {
#pragma unroll 1
    for (int left = share.count, record = share.record, tile = share.tile; left > 0; record = 0, tile++) {
      const int count = min(left, records - record);
      visit(tile + warp, record * kRecordCols, count);
      left -= count;
    }
  }

  DEVICE void stream(const Share& share, int records, const Half* row) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    if (kIntegerRecords<Source> && a.rows == 1) {
      return each_tile(share, records, [&](int index, int col, int count) {
        Lone<T, Source> sums;
        multiply(row + col, count, [&](const Half* x) { sums.add(format, stage, x); });
        const float2 total = sums.total();
        if (t == 0) slot(index, 0)[g] = total.x, slot(index, 0)[g + 8] = total.y;
      });
    }
    each_tile(share, records, [&](int index, int col, int count) {
      float sums[2][4] = {};
      multiply(row + col + t * 16, count, [&](const Half* x) { multiply_record<T>(sums, format, stage, x, Source{}); });
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (2 * t + i % 2 < a.rows) slot(index, 2 * t + i % 2)[g + i / 2 * 8] = sums[0][i] + sums[1][i];
      }
    });
  }

  // Finisher is a thread's row of the block's tiles, so gate and up are 16 lanes apart.
  struct Finisher {
    int w_row, first_slot = 0, last_slot = -1;
    float scale = 0.f, bias = 0.f;

    DEVICE Finisher(const Link& link, const Share& share) {
      const int tile = threadIdx.x / kTileRows;
      w_row = source_tile(link, share.first, tile) * kTileRows + threadIdx.x % kTileRows;
      if (tile >= share.tiles || w_row >= link.w.n) return;
      scale = Source::row_scale(link.w, w_row), bias = link.out.bias ? link.out.bias[w_row] : 0.f;
      first_slot = tile + static_cast<int>(fast_divide(tile * link.records + 0.5f, share.each));
      last_slot = tile + static_cast<int>(fast_divide((tile + 1) * link.records - 0.5f, share.each));
    }
  };

  DEVICE void finish(const Link& link, const Finisher& own, int row) const {
    constexpr int kAtOnce = 8;
    const int step = a.rows * kTileRows;
    const float* from = slot(own.first_slot, row) + threadIdx.x % kTileRows;
    float sum = 0.f;
#pragma unroll 1
    for (int left = own.last_slot - own.first_slot; left >= 0; left -= kAtOnce, from += kAtOnce * step) {
      float parts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; i++) parts[i] = i <= left ? from[i * step] : 0.f;
#pragma unroll
      for (float part : parts) sum += part;
    }
    sum = sum * own.scale * shared_memory<GemvShared>()->scales[row] + own.bias;
    if (link.up) sum = link.out.gate(sum, shuffle_xor(sum, kTileRows));
    if (own.last_slot >= 0 && !(link.up && lane_id() >= kTileRows)) link.out.write<T>(row, own.w_row, sum);
  }

  // await_link returns when all blocks have written the outputs of the link before.
  DEVICE void await_link(int index) const {
    if (index == 0) return await_previous();
    if (threadIdx.x == kWatcher) {
      await_count(a.counter, index * a.blocks);
      if (index == a.count - 1) count_out(a.counter, a.count * a.blocks);
    }
    sync_block();
  }

  DEVICE void run_link(int index) {
    const Link& link = a.links[index];
    const Share share(a, link, warp);
    const Finisher own(link, share);
    GemvRows<T> rows(link.inputs, a.rows, link.w.k, link.records * kRecordCols);
    await_link(index);
    if (index == a.count - 1) release_next();
    rows.fetch(0, rows.first);
    if (index == 0) fill(stages - a.early_stages);
    rows.load();
    stream(share, link.records, rows.row_at(min(lane_id() / 4, a.rows - 1)));
    sync_block();
#pragma unroll 1
    for (int row = 0; row < a.rows && 2 * warp < share.tiles; row++) finish(link, own, row);
  }

  static DEVICE void run(const Args& a) {
    Gemv block(a);
    block.fill(a.early_stages);
#pragma unroll 1
    for (int index = 0;; index++) {
      block.run_link(index);
      if (index == a.count - 1) return;
      sync_block();
      if (threadIdx.x == kWatcher) count_in(a.counter, a.count * a.blocks);
    }
  }
};

// EXPORT_GEMV takes the name that pack.Format gives a source, and the source in terms of T.
#define EXPORT_GEMV(code, ...)              \
  template <class T>                        \
  using Gemv_##code = Gemv<T, __VA_ARGS__>; \
  EXPORT_KERNEL_16(gemv_##code, Gemv_##code)
