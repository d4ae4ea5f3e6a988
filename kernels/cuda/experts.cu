// chosen: either product of the experts that a few rows choose, straight from their scores.
//
// Bound   Memory, and the wait between kernels.
// Work    A strip is a tile of one expert. A unit is a tile of a row's outputs: under a gate it is made
//         from strips of gate and up, and otherwise from one for each of the row's choices, by their
//         weights. A block owns a few units, and deals their records out evenly to its warps, each of
//         which streams its own through its own ring.
//         Every block chooses for itself, which is quicker than a kernel that does it once.
//         A row's inputs are copied once, and not with each record, which leaves the loop few instructions.
// Layout  choose.chosenPlan divides shared memory: inputs in whole records, then rings.
// Needs   An expert's outputs are whole tiles, and k is a multiple of 8. The launch without a gate
//         directly follows the one with it, which starts no successor before the scores are written.
// Oracle  ref.Route, ref.Linear, ref.Gated.
#include <type_traits>

#include "linear.cuh"
#include "lone.cuh"
#include "routing.cuh"

struct ChosenArgs {
  Weights w;  // all experts, as one matrix
  Routing routing;
  const Half* x;      // a row for each row under a gate, and else for each of their choices
  const int* orders;  // [expert][k]; may be null
  Outputs out;
  int source;  // as cuda.expertSources numbers them
  int tiles;   // of one expert's outputs
  int blocks;  // of one row
  int warps, rings_at;
};

template <class T, bool kGated>
struct Chosen : Block<512, kWholeSM> {
  using Args = ChosenArgs;
  static constexpr int kMostStrips = 32;

  struct Strip {
    int tile, x_at;
  };

  struct Shared {
    Choice choices[32];
    Strip strips[kMostStrips + 1];  // a warp looks one past its last
    float sums[kMostStrips + kWarps][kTileRows];  // a warp's for a strip are at strip + warp, which no other pair has
    float values[kMostStrips][kTileRows];
    alignas(16) Half x[8];
  };
  static_assert(sizeof(Shared) <= 6 << 10, "choose.chosenPlan leaves that much");

  template <int kBits, bool kUsual = false>
  using Integers = Records<T, Integer<T, kBits>, kUsual>;
  template <int kExponent, int kMantissa>
  using Floats = Records<T, SmallFloat<T, kExponent, kMantissa>>;
  struct MXFP4 : Floats<2, 1> {};

  // known tells the compiler what a source fixes. Instructions, not memory, would set MXFP4's pace.
  template <class Source>
  static DEVICE Weights known(Weights w, Source) {
    if constexpr (std::is_same_v<Source, MXFP4>) w.record_bytes = 17 * 64, w.group_shift = 5, w.scale_bytes = 1;
    return w;
  }

  static DEVICE int records_of(const Args& a) { return ceil_div(a.w.k, kRecordCols); }

  static DEVICE void copy_inputs(const Args& a, Half* to) {
    const int rows = kGated ? 1 : a.routing.taken(), width = records_of(a) * kRecordCols;
    const Half* from = a.x + blockIdx.y * rows * a.w.k;
#pragma unroll 1
    for (int row = 0; row < rows; row++, from += a.w.k, to += width) {
#pragma unroll 1
      for (int col = threadIdx.x * 8; col < width; col += kThreads * 8) copy_async(to + col, from + (col < a.w.k ? col : 0), col < a.w.k);
    }
    commit_copies();
  }

  // gather_inputs puts the row in the order of each of those choices.
  static DEVICE void gather_inputs(const Args& a, Shared& shared, int first, int last) {
    const int width = records_of(a) * kRecordCols;
    const Half* x = a.x + blockIdx.y * a.w.k;
    for (int which = first; which <= last; which++) {
      const int* order = a.orders + shared.choices[which].expert * a.w.k;
      for (int col = threadIdx.x * 4; col < width; col += kThreads * 4) {
        const uint4 from = as<uint4>(order + (col < a.w.k ? col : 0));
        const uint2 values = {x[from.x] | uint32_t{x[from.y]} << 16, x[from.z] | uint32_t{x[from.w]} << 16};
        as<uint2>(shared.x + which * width + col) = col < a.w.k ? values : uint2{};
      }
    }
  }

  // stream multiplies count records from that one of a strip on, and returns the scale of a row of w.
  template <class Source>
  static DEVICE float stream(const Args& a, Shared& shared, int warp, int strip, int record, int count, int row) {
    constexpr int kStages = Source::kBits <= 4 ? 4 : Source::kBits <= 6 ? 3 : 2;
    const Weights w = known(a.w, Source{});
    const int records = records_of(a);
    char* const ring = shared_memory<char>() + a.rings_at + warp * kStages * w.record_bytes;
    char* const ring_end = ring + kStages * w.record_bytes;
    int ahead_strip = strip, ahead_record = record, ahead_tile = shared.strips[strip].tile;
    auto fetch = [&](char* to) {
      Source::fetch(w, to, ahead_tile, ahead_record);
      if (++ahead_record == records) ahead_record = 0, ahead_tile = shared.strips[++ahead_strip].tile;
    };
#pragma unroll 1
    for (int i = 0; i < kStages; i++) {
      if (i < count) fetch(ring + i * w.record_bytes);
      commit_copies();
    }
    const float scale = Source::row_scale(w, row);
    if (!kGated) {
      await_previous();
      release_next();
      copy_inputs(a, shared.x);
    }
    await_copies<kGated ? kStages : 0>();
    sync_block();

    char* stage = ring;
#pragma unroll 1
    for (int left = count; left > 0; strip++, record = 0) {
      const Half* x = shared.x + shared.strips[strip].x_at + record * kRecordCols;
      Lone<T, Source> sums;
#pragma unroll 1
      for (const int rest = max(0, left - (records - record)); left > rest; left--, x += kRecordCols) {
        await_copies<kStages - 1>();
        sync_warp();
        sums.add(w, stage, x);
        sync_warp();
        if (left > kStages) fetch(stage);
        commit_copies();
        stage = stage + w.record_bytes == ring_end ? ring : stage + w.record_bytes;
      }
      float* const to = shared.sums[strip + warp] + lane_id() / 4;
      if (const float2 total = sums.total(); lane_id() % 4 == 0) to[0] = total.x, to[8] = total.y;
    }
    return scale;
  }

  // One kernel holds the loop of every source, so that all else is compiled once.
  template <class Source, class... Others, class... Rest>
  static DEVICE float stream_from(int source, Rest&&... rest) {
    if constexpr (sizeof...(Others) > 0) {
      if (source > 0) return stream_from<Others...>(source - 1, rest...);
    }
    return stream<Source>(rest...);
  }

  static DEVICE void run(const Args& a) {
    Shared& shared = *shared_memory<Shared>();
    const int taken = a.routing.taken(), all_units = kGated ? taken * a.tiles : a.tiles, group = kGated ? 2 : taken;
    const int first = blockIdx.x * all_units / a.blocks, units = (blockIdx.x + 1) * all_units / a.blocks - first, strips = units * group;
    const int warp = shuffle(warp_id(), 0), records = records_of(a), each = ceil_div(strips * records, a.warps);
    const int first_strip = min(warp * each / records, strips), first_record = warp * each % records;
    // The first warp's lanes describe a strip each.
    const int unit = first + lane_id() / group, member = lane_id() % group;
    const int which = kGated ? unit / a.tiles : member, tile = unit % a.tiles;
    if (kGated) {
      await_previous();
      release_next();
      if (!a.orders) copy_inputs(a, shared.x);
    }
    if (warp == 0) {
      const Choice own = choose(a.routing, blockIdx.y);
      const int expert = shuffle(own.expert, which);
      shared.choices[lane_id()] = own;
      shared.strips[lane_id()] = {(kGated ? 2 * expert + member : expert) * a.tiles + tile, kGated && !a.orders ? 0 : which * records * kRecordCols};
    }
    sync_block();
    if (kGated && a.orders) gather_inputs(a, shared, first / a.tiles, (first + units - 1) / a.tiles);

    const int own = threadIdx.x / kTileRows, strip = min(own, strips - 1), within = threadIdx.x % kTileRows;
    const int w_row = shared.strips[strip].tile * kTileRows + within;
    const float bias = a.out.bias ? a.out.bias[w_row] : 0.f;
    const float scale = stream_from<Integers<4, true>, MXFP4, Integers<4>, Floats<2, 1>, Dense<T>, Floats<4, 3>, Integers<8>, Integers<6>,
                                    Integers<5>, Records<T, Table<T>>, Integers<3>, Integers<2>, Floats<3, 2>, Floats<4, 7>>(
        a.source, a, shared, warp, first_strip, first_record, min(each, strips * records - warp * each), w_row);
    const int first_warp = strip * records / each, weighed = strip % group;
    sync_block();

    float sum = 0.f;
    for (int other = first_warp; other * each < (strip + 1) * records; other++) sum += shared.sums[strip + other][within];
    if (own < strips) shared.values[own][within] = (sum * scale + bias) * (kGated ? 1.f : shared.choices[weighed].weight);
    sync_block();

    if (own >= units) return;
    const auto* values = shared.values + own * group;
    float result = kGated ? a.out.gate(values[0][within], values[1][within]) : 0.f;
    for (int i = 0; i < group && !kGated; i++) result += values[i][within];
    a.out.template write<T>(blockIdx.y, (first + own) * kTileRows + within, result);  // a row's choices lie side by side
  }
};

EXPORT_KERNEL_16(chosen_up, Chosen, true)
EXPORT_KERNEL_16(chosen_down, Chosen, false)
