// chosen: either product of the experts that a few rows choose, straight from their scores.
//
// Bound   Memory, and the wait between kernels.
// Work    A strip is a tile of one expert, times one row of inputs. A block owns a few strips,
//         and deals their records out evenly to its warps, each of which streams its own through
//         its own ring. Under a gate, a block has tiles of gate and up of one choice. Otherwise it
//         has the same tiles of all of a row's choices, and sums them by their weights.
//         Every block chooses for itself, which is quicker than a kernel that does it once.
//         The second product knows its experts before the first ends, and fills its rings meanwhile.
// Layout  choose.ChosenFor divides shared memory. A stage is a record and its inputs.
// Needs   An expert's outputs are whole tiles, and k is a multiple of 8. The launch without a
//         gate directly follows the one with it, which starts no successor before the scores are written.
// Oracle  ref.Route, ref.Linear, ref.Gated.
#include "gemv.cuh"
#include "routing.cuh"

struct ChosenArgs {
  Weights w;  // all experts, as one matrix
  Routing routing;
  const Half* x;      // a row for each row under a gate, and else for each of their choices
  const int* orders;  // [expert][k]; may be null
  Outputs out;
  int source;  // as cuda.expertSources numbers them
  int tiles;   // of one expert's outputs
  int blocks, warps, stages;
};

// Two blocks fit on an SM of Hopper, and so does one beside a gemv's.
template <class T>
struct Chosen : Block<512, 78 * 1024, 2> {
  using Args = ChosenArgs;
  static constexpr int kMostStrips = 32, kInputBytes = kRecordCols * sizeof(Half);

  struct Strip {
    int tile, x_row, expert;
    float weight;
  };

  struct Shared {
    Strip strips[kMostStrips];
    float sums[kMostStrips + kWarps][kTileRows];  // a warp's for a strip are at strip + warp, which no other pair has
    float values[kMostStrips][kTileRows];
    alignas(128) char rings[16];
  };

  struct Cursor {
    int strip, record;
    DEVICE void advance(int records) {
      if (++record == records) record = 0, strip++;
    }
  };

  static DEVICE void fetch_inputs(const Args& a, char* to, const Strip& strip, int record) {
    const Half* x = a.x + int64_t{strip.x_row} * a.w.k;
    if (!a.orders) {
      const int col = record * kRecordCols + lane_id() * 8;
      if (lane_id() < kInputBytes / 16) copy_async(to + lane_id() * 16, x + (col < a.w.k ? col : 0), col < a.w.k);
      return;
    }
    const int col = record * kRecordCols + lane_id() * 4;
    uint2 values = {};
    if (col < a.w.k) {
      const uint4 from = as<uint4>(a.orders + int64_t{strip.expert} * a.w.k + col);
      values = {x[from.x] | uint32_t{x[from.y]} << 16, x[from.z] | uint32_t{x[from.w]} << 16};
    }
    as<uint2>(to + lane_id() * 8) = values;
  }

  // stream multiplies count records from the first on, and returns the scale of a row of w.
  template <class Source>
  static DEVICE float stream(const Args& a, Shared& shared, int warp, int first, int count, int row) {
    const int records = ceil_div(a.w.k, kRecordCols), stage_bytes = a.w.record_bytes + kInputBytes;
    char* const ring = shared.rings + warp * a.stages * stage_bytes;
    const float scale = Source::row_scale(a.w, row);
    Cursor at = {first / records, first % records}, ahead = at;
    if (!a.out.gated()) {
#pragma unroll 1
      for (int i = 0; i < min(a.stages, count); i++, ahead.advance(records)) {
        Source::fetch(a.w, ring + i * stage_bytes + kInputBytes, shared.strips[ahead.strip].tile, ahead.record);
      }
      ahead = at;
      await_previous();
      release_next();
    }

    float sums[2][4] = {};
    char* stage = ring;
#pragma unroll 1
    for (int i = -a.stages; i < count; i++) {
      if (i >= 0) {
        await_all_but(a.stages - 1);
        sync_warp();
        Gemv<T, Source>::multiply_record(sums, a.w, stage + kInputBytes, &as<Half>(stage) + lane_id() % 4 * 16, Source{});
        sync_warp();
        if (at.record == records - 1 || i == count - 1) {
          const int lower = lane_id() % 2;  // every column of the sums is the same
          if (lane_id() % 4 < 2) {
            shared.sums[at.strip + warp][lane_id() / 4 + 8 * lower] = lower ? sums[0][2] + sums[1][2] : sums[0][0] + sums[1][0];
          }
#pragma unroll
          for (int j = 0; j < 4; j++) sums[0][j] = sums[1][j] = 0.f;
        }
        at.advance(records);
      }
      if (i + a.stages < count) {
        const Strip strip = shared.strips[ahead.strip];
        if (a.out.gated() || i >= 0) Source::fetch(a.w, stage + kInputBytes, strip.tile, ahead.record);
        fetch_inputs(a, stage, strip, ahead.record);
        ahead.advance(records);
      }
      commit_copies();
      stage = stage + stage_bytes == ring + a.stages * stage_bytes ? ring : stage + stage_bytes;
    }
    return scale;
  }

  // One kernel holds the loop of every source, so that all else is compiled once.
  template <class Source, class... Others>
  static DEVICE float stream_from(int source, const Args& a, Shared& shared, int warp, int first, int count, int row) {
    if constexpr (sizeof...(Others) > 0) {
      if (source > 0) return stream_from<Others...>(source - 1, a, shared, warp, first, count, row);
    }
    return stream<Source>(a, shared, warp, first, count, row);
  }

  template <int kBits, bool kUsual = false>
  using Integers = Records<T, Integer<T, kBits>, kUsual>;
  template <int kExponent, int kMantissa>
  using Floats = Records<T, SmallFloat<T, kExponent, kMantissa>>;

  static DEVICE void run(const Args& a) {
    Shared& shared = *shared_memory<Shared>();
    const bool gated = a.out.gated();
    const int taken = a.routing.taken(), group = gated ? 2 : taken, y_row = blockIdx.x / a.blocks, block = blockIdx.x % a.blocks;
    const int first_tile = block * a.tiles / a.blocks, tiles = (block + 1) * a.tiles / a.blocks - first_tile, strips = tiles * group;
    const int warp = shuffle(warp_id(), 0), records = ceil_div(a.w.k, kRecordCols), each = ceil_div(strips * records, a.warps);
    if (gated) {
      await_previous();
      release_next();
    }
    if (warp == 0) {
      const int row = gated ? y_row / taken : y_row, tile = first_tile + lane_id() / group, member = lane_id() % group;
      const int which = gated ? y_row % taken : member;
      const Choice own = choose(a.routing, row);
      const int expert = shuffle(own.expert, which);
      const float weight = shuffle(own.weight, which);
      shared.strips[lane_id()] = gated ? Strip{(2 * expert + member) * a.tiles + tile, row, expert, 1.f}
                                       : Strip{expert * a.tiles + tile, row * taken + member, expert, weight};
    }
    sync_block();

    const int strip = min(static_cast<int>(threadIdx.x) / kTileRows, strips - 1), within = threadIdx.x % kTileRows;
    const int w_row = shared.strips[strip].tile * kTileRows + within;
    const float bias = a.out.bias ? a.out.bias[w_row] : 0.f;
    const float scale =
        stream_from<Integers<4, true>, Floats<2, 1>, Integers<4>, Dense<T>, Floats<4, 3>, Integers<8>, Integers<6>, Integers<5>,
                    Records<T, Table<T>>, Integers<3>, Integers<3, true>, Integers<2>, Integers<2, true>, Floats<3, 2>, Floats<4, 7>>(
            a.source, a, shared, warp, warp * each, min(each, strips * records - warp * each), w_row);
    sync_block();

    float sum = 0.f;
    for (int other = strip * records / each; other * each < (strip + 1) * records; other++) sum += shared.sums[strip + other][within];
    shared.values[threadIdx.x / kTileRows][within] = (sum * scale + bias) * shared.strips[strip].weight;
    sync_block();

    if (static_cast<int>(threadIdx.x) >= tiles * kTileRows) return;
    const auto* values = shared.values + threadIdx.x / kTileRows * group;
    float result = gated ? a.out.gate(values[0][within], values[1][within]) : 0.f;
    for (int i = 0; i < taken && !gated; i++) result += values[i][within];
    a.out.write<T>(y_row, first_tile * kTileRows + threadIdx.x, result);
  }
};

EXPORT_KERNEL_16(chosen, Chosen)
