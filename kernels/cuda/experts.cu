// chosen: either product of the experts that a few rows choose, straight from their scores.
//
// Bound   Memory, and the wait between kernels.
// Work    A strip is a tile of one expert, times one row of inputs. A unit is a tile of outputs: under
//         a gate it is made from strips of gate and up, and otherwise from one for each of a row's
//         choices, by their weights. A block owns a few units, and deals their records out evenly
//         to its warps, each of which streams its own through its own ring.
//         Every block chooses for itself, which is quicker than a kernel that does it once.
//         The second product knows its experts before the first ends, and fills its rings meanwhile.
// Layout  choose.ChosenFor divides shared memory. A stage is a record and its inputs.
// Needs   At most 16 rows. An expert's outputs are whole tiles, and k is a multiple of 8. The launch without a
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
  int units, blocks, warps;
};

// An SM of Hopper has room for one block of the first product, and then for only one of the second.
// Blocks that could double up did, and took twice as long.
template <class T, bool kGated>
struct Chosen : Block<512, kGated ? kWholeSM : 78 * 1024, 2> {
  using Args = ChosenArgs;
  static constexpr int kMostStrips = 32, kInputBytes = kRecordCols * sizeof(Half);

  struct Strip {
    int tile, x_row, expert;
    float weight;
  };

  struct Shared {
    Strip strips[kMostStrips];
    float sums[kMostStrips + 16][kTileRows];  // a warp's for a strip are at strip + warp, which no other pair has
    float values[kMostStrips][kTileRows];
    alignas(128) char rings[16];
  };

  struct Cursor {
    int strip, record;
    // advance returns whether a new strip begins.
    DEVICE bool advance(int records) {
      if (++record == records) record = 0, strip++;
      return record == 0;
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
    constexpr int kStages = Source::kBits > 4 ? 2 : kGated ? 4 : 3;
    const int records = ceil_div(a.w.k, kRecordCols), stage_bytes = a.w.record_bytes + kInputBytes;
    char* const ring = shared.rings + warp * kStages * stage_bytes;
    const float scale = Source::row_scale(a.w, row);
    Cursor at = {first / records, first % records}, ahead = at;
    if (!kGated) {
#pragma unroll 1
      for (int i = 0; i < min(int{kStages}, count); i++, ahead.advance(records)) {
        Source::fetch(a.w, ring + i * stage_bytes + kInputBytes, shared.strips[ahead.strip].tile, ahead.record);
      }
      ahead = at;
      await_previous();
      release_next();
    }

    Strip strip = shared.strips[ahead.strip % kMostStrips];
    auto fetch = [&](char* stage, bool wanted, bool weights) {
      if (wanted) {
        if (weights) Source::fetch(a.w, stage + kInputBytes, strip.tile, ahead.record);
        fetch_inputs(a, stage, strip, ahead.record);
        if (ahead.advance(records)) strip = shared.strips[ahead.strip % kMostStrips];
      }
      commit_copies();
    };
#pragma unroll 1
    for (int i = 0; i < kStages; i++) fetch(ring + i * stage_bytes, i < count, kGated);

    float sums[2][4] = {};
    char* stage = ring;
#pragma unroll 1
    for (int left = count; left > 0; left--) {
      await_copies<kStages - 1>();
      sync_warp();
      Gemv<T, Source>::multiply_record(sums, a.w, stage + kInputBytes, &as<Half>(stage) + lane_id() % 4 * 16, Source{});
      sync_warp();
      fetch(stage, left > kStages, true);
      stage = stage + stage_bytes == ring + kStages * stage_bytes ? ring : stage + stage_bytes;

      float* const to = shared.sums[at.strip + warp] + lane_id() / 4;
      if (!at.advance(records) && left > 1) continue;
      if (lane_id() % 4 == 0) to[0] = sums[0][0] + sums[1][0], to[8] = sums[0][2] + sums[1][2];  // every column is the same
#pragma unroll
      for (int i = 0; i < 4; i++) sums[0][i] = sums[1][i] = 0.f;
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

  // list_strips has a warp for each row choose, and describe that row's strips.
  static DEVICE void list_strips(const Args& a, Strip* strips, int warp, int first, int units) {
    const int taken = a.routing.taken(), group = kGated ? 2 : taken, per_row = kGated ? taken * a.tiles : a.tiles;
    const int row = first / per_row + warp, unit = first + lane_id() / group, member = lane_id() % group;
    if (row * per_row >= first + units) return;
    const int which = kGated ? unit / a.tiles % taken : member, tile = unit % a.tiles;
    const Choice own = choose(a.routing, row);
    const int expert = shuffle(own.expert, which);
    const float weight = shuffle(own.weight, which);
    if (unit / per_row != row) return;
    strips[lane_id()] = kGated ? Strip{(2 * expert + member) * a.tiles + tile, row, expert, 1.f}
                               : Strip{expert * a.tiles + tile, row * taken + member, expert, weight};
  }

  static DEVICE void run(const Args& a) {
    Shared& shared = *shared_memory<Shared>();
    const int first = blockIdx.x * a.units / a.blocks, units = (blockIdx.x + 1) * a.units / a.blocks - first;
    const int group = kGated ? 2 : a.routing.taken(), strips = units * group;
    const int warp = shuffle(warp_id(), 0), records = ceil_div(a.w.k, kRecordCols), each = ceil_div(strips * records, a.warps);
    if (kGated) {
      await_previous();
      release_next();
    }
    list_strips(a, shared.strips, warp, first, units);
    sync_block();

    const int strip = min(static_cast<int>(threadIdx.x) / kTileRows, strips - 1), within = threadIdx.x % kTileRows;
    const int w_row = shared.strips[strip].tile * kTileRows + within;
    const float bias = a.out.bias ? a.out.bias[w_row] : 0.f;
    const float scale = stream_from<Integers<4, true>, Floats<2, 1>, Integers<4>, Dense<T>, Floats<4, 3>, Integers<8>, Integers<6>,
                                    Integers<5>, Records<T, Table<T>>, Integers<3>, Integers<2>, Floats<3, 2>, Floats<4, 7>>(
        a.source, a, shared, warp, warp * each, min(each, strips * records - warp * each), w_row);
    sync_block();

    float sum = 0.f;
    for (int other = strip * records / each; other * each < (strip + 1) * records; other++) sum += shared.sums[strip + other][within];
    shared.values[threadIdx.x / kTileRows][within] = (sum * scale + bias) * shared.strips[strip].weight;
    sync_block();

    const int own = threadIdx.x / kTileRows, unit = first + own;
    if (own >= units) return;
    const auto* values = shared.values + own * group;
    float result = kGated ? a.out.gate(values[0][within], values[1][within]) : 0.f;
    for (int i = 0; i < group && !kGated; i++) result += values[i][within];
    a.out.write<T>(unit / a.tiles, unit % a.tiles * kTileRows + within, result);
  }
};

EXPORT_KERNEL_16(chosen_up, Chosen, true)
EXPORT_KERNEL_16(chosen_down, Chosen, false)
