// decode: attention of one token over its pages, and if asked, first all that rope.cu does.
//
// Bound   Memory, and for short sequences latency. Each page is read once for up
//         to 8 heads that share it.
// Work    A block owns a range of positions and those heads. Its warps take turns at
//         the pages, each with its own ring, and meet only at the end. Where a sequence
//         has several ranges, the block that finishes last merges them, always in the same order.
//         A block that appends the token reads only older ones from the cache, so
//         it fills its rings while the product before it still runs.
// Oracle  ref.AttentionWithSinks.
#include "rope.cuh"
#include "softmax.cuh"
#ifndef PARTS
#define PARTS 2
#endif

// Range is a block's share of a sequence.
struct Range {
  int slot, row, pos;
  int first, count;
  int begin, end;             // the positions to attend to; none pads the list
  int split, splits, shares;  // which of how many ranges, and their first entry in DecodeArgs::shares
};

struct DecodeArgs {
  Cache cache;
  Rotation rotation;  // has no angles where rope.cu has run
  Half* out;
  const Half* qkv;
  const Range* ranges;
  const float* sinks;  // may be null
  float* shares;       // [entry][head][head_dim + 4]: a range's output, then its log2 weight
  uint32_t* arrivals;  // [entry][head]: zero between launches
  int heads, group, stride;
  float scale_log2;
};

// Merge is a running weighted mean of four columns, with weights given as log2.
struct Merge {
  float4 sum = {};
  float best = -kInfinity, total = 0.f;

  // raise comes before add, with the largest log2 of the weights to come. They are then given over 2^best.
  DEVICE void raise(float log_weight) {
    const float top = fmaxf(best, log_weight), old = fast_exp2(best - top);
    sum = {sum.x * old, sum.y * old, sum.z * old, sum.w * old}, total *= old, best = top;
  }
  DEVICE void add(float4 mean, float weight) {
    sum = {sum.x + mean.x * weight, sum.y + mean.y * weight, sum.z + mean.z * weight, sum.w + mean.w * weight}, total += weight;
  }
  DEVICE float4 mean(float sink = -kInfinity) const {
    const float inverse = fast_divide(1.f, total + fast_exp2(sink - best));
    return {sum.x * inverse, sum.y * inverse, sum.z * inverse, sum.w * inverse};
  }
  DEVICE float log_weight() const { return best + log2f(total); }
};

// A warp's ring holds kRing tiles, keys and values by turns.
template <int kDim, int kBytes, int kWarpCount, int kRing>
struct DecodeShared {
  Tile<kDim, kBytes> rings[kWarpCount][kRing];
  Fresh<kDim> fresh[kHeads + 2];  // the queries, the key and the value
};

template <class T, int kDim, int kBytes, int kWarpCount, int kRing, int kResident>
struct Decode : Block<32 * kWarpCount, sizeof(DecodeShared<kDim, kBytes, kWarpCount, kRing>), kResident> {
  using Args = DecodeArgs;
  using Shared = DecodeShared<kDim, kBytes, kWarpCount, kRing>;
  using Share = float[kHeads][kDim + 4];
  static constexpr int kThreadCount = 32 * kWarpCount, kTurn = kWarpCount * kPageSize;
  static_assert(kRing % 2 == 0 && sizeof(Share) <= kRing * sizeof(Tile<kDim, kBytes>), "a share takes its warp's ring");

  const Args& a;
  Shared& shared = *shared_memory<Shared>();
  Range range;
  int kv_head, first_head, heads;
  bool appends;  // whether this block has the token's own key and value to make

  DEVICE Share& share(int warp) const { return as<Share>(shared.rings[warp]); }

  // take_token brings the token's heads to shared memory, and calls ready once it may read them.
  template <class Ready>
  DEVICE void take_token(Ready ready) const {
    const int dim = a.cache.head_dim;
#pragma unroll 1
    for (int first = 0; first < kHeads + 2; first += kThreadCount / kHeadLanes) {
      const int i = first + threadIdx.x / kHeadLanes;
      Role role = i < heads ? Role::kQuery : Role::kNone;
      if (appends && (i == kHeads || i == kHeads + 1)) role = i == kHeads ? Role::kKey : Role::kValue;
      Head<T, kDim> head(a.rotation, a.cache, role, kv_head);
      for (int col = threadIdx.x % kHeadLanes * 8; col < kDim && i < kHeads + 2; col += kHeadLanes * 8) as<uint4>(shared.fresh[i].bytes + 2 * col) = {};
      sync_warp();
      if (first == 0) ready();
      const int index = i < kHeads ? first_head + i : a.heads + (i - kHeads) * a.cache.kv_heads + kv_head;
      head.load(a.qkv + int64_t{range.row} * a.stride + index * dim, range.row);
      head.store(shared.fresh[min(i, kHeads + 1)]);
    }
  }

  // add_token completes the ring's copy of the last page.
  DEVICE void add_token(Tile<kDim, kBytes>& tile, const Fresh<kDim>& fresh) const {
    const int at = range.pos % kPageSize;
    for (int byte = 16 * lane_id(); byte < kDim * kBytes; byte += 512) as<uint4>(&tile.rows[at][byte]) = as<uint4>(fresh.bytes + byte);
    if constexpr (kBytes == 1) tile.scales[at] = fresh.scale;
    sync_warp();
  }

  // attend leaves this warp's share in shared memory.
  DEVICE void attend() const {
    const int warp = shuffle(warp_id(), 0), start = (range.begin / kPageSize + warp) * kPageSize, cached_end = range.end - appends;
    const int* table = a.cache.table(range.slot);
    auto pages_from = [&](int turn) {
      const int pos = start + (turn + lane_id()) * kTurn;
      return pos < range.end ? table[pos / kPageSize] : 0;
    };
    // Each lane holds the page of one turn, so the table is read once in 32 turns, and well ahead.
    int pages = pages_from(0), later_pages = pages_from(32);
    const int last_page = table[(range.end - 1) / kPageSize];
    const char* page;
    auto fetch = [&](Tile<kDim, kBytes>& to, int turn, int is_value) {
      const int pos = start + turn * kTurn;
      if (!is_value) {
        if (turn > 0 && turn % 32 == 0) pages = later_pages, later_pages = pages_from(turn + 32);
        page = a.cache.keys(shuffle(pages, turn % 32), kv_head);
      }
      if (pos < range.end) fetch_tile(to, page + is_value * a.cache.values_offset, a.cache.head_dim, rows_within(range.begin - pos, cached_end - pos));
      commit_copies();
    };
    Tile<kDim, kBytes>* const ring = shared.rings[warp];
    take_token([&] {
      if (!a.rotation.appends) await_previous();
#pragma unroll 1
      for (int i = 0; i < kRing; i++) fetch(ring[i], i / 2, i % 2);
      await_previous();
    });
    sync_block();

    TokenSoftmax<T, kDim, kBytes> softmax(a.cache, shared.fresh[lane_id() % kHeads].bytes);
    Tile<kDim, kBytes>* tiles = ring;
#pragma unroll 1
    for (int turn = kRing / 2, pos = start; pos < range.end; turn++, pos += kTurn) {
      const bool has_token = appends && pos + kPageSize >= range.end;
      float weights[4];
#pragma unroll
      for (int is_value = 0; is_value < 2; is_value++) {
        await_copies<kRing - 1>();
        sync_warp();
        if (has_token) add_token(tiles[is_value], shared.fresh[kHeads + is_value]);
        if (is_value) {
          softmax.add(weights, a.cache, tiles[1]);
        } else {
          softmax.weigh(weights, a.cache, tiles[0], a.scale_log2, rows_within(range.begin - pos, range.end - pos));
        }
        sync_warp();
        fetch(tiles[is_value], turn, is_value);
      }
      tiles = tiles + 2 == ring + kRing ? ring : tiles + 2;
    }
    softmax.store(share(warp));
    if (const int is_value = kWarpCount - 1 - warp; appends && is_value < 2 && first_head == kv_head * a.group) {
      char* rows = a.cache.keys(last_page, kv_head) + is_value * a.cache.values_offset;
      append<32>(rows, range.pos % kPageSize, shared.fresh[kHeads + is_value], a.cache.head_dim, kBytes);
    }
  }

  // each_quad deals out the heads' columns, four at a time.
  template <class Visit>
  DEVICE void each_quad(Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x * 4; i < heads * kDim; i += kThreadCount * 4) {
      if (i % kDim < a.cache.head_dim) visit(i / kDim, i % kDim);
    }
  }

  DEVICE void finish(const Merge& merge, int head, int col) const {
    const float sink = a.sinks ? a.sinks[first_head + head] * kLog2E : -kInfinity;
    store4<T>(a.out + (int64_t{range.row} * a.heads + first_head + head) * a.cache.head_dim + col, merge.mean(sink));
  }

  DEVICE float* range_share(int split, int head) const {
    return a.shares + (int64_t{range.shares + split} * a.heads + first_head + head) * (a.cache.head_dim + 4);
  }

  DEVICE void merge_warps(int head, int col) const {
    Merge merge;
#pragma unroll
    for (int warp = 0; warp < kWarpCount; warp++) merge.best = fmaxf(merge.best, share(warp)[head][kDim]);
#pragma unroll
    for (int warp = 0; warp < kWarpCount; warp++) {
      const float log_weight = share(warp)[head][kDim];  // a warp without a page has no mean
      if (log_weight != -kInfinity) merge.add(as<float4>(&share(warp)[head][col]), fast_exp2(log_weight - merge.best));
    }
    if (range.splits == 1) return finish(merge, head, col);
    as<float4>(range_share(range.split, head) + col) = merge.mean();
    if (col == 0) range_share(range.split, head)[a.cache.head_dim] = merge.log_weight();
  }

  // merge_ranges has a warp finish kMergeCols columns of a head. Nothing else runs by now, so it loads
  // 32 ranges at once: a lane has the weight of one, and four columns of every kParts-th.
  static constexpr int kParts = PARTS, kMergeCols = 128 / kParts;
  DEVICE void merge_ranges(int head, int first_col) const {
    const int part = lane_id() / (32 / kParts), wanted = first_col + lane_id() % (32 / kParts) * 4, col = min(wanted, a.cache.head_dim - 4);
    Merge merge;
#pragma unroll 1
    for (int first = 0; first < range.splits; first += 32) {
      const int own = first + lane_id();
      const float log_weight = own < range.splits ? load_fresh(range_share(own, head) + a.cache.head_dim) : -kInfinity;
      float4 means[32 / kParts];
#pragma unroll
      for (int i = 0; i < 32 / kParts; i++) {
        const int split = first + i * kParts + part;
        means[i] = split < range.splits ? load_fresh(&as<float4>(range_share(split, head) + col)) : float4{};
      }
      merge.raise(reduce_lanes<32>(log_weight, Max{}));
      const float weight = fast_exp2(log_weight - merge.best);
#pragma unroll
      for (int i = 0; i < 32 / kParts; i++) merge.add(means[i], shuffle(weight, i * kParts + part));
    }
#pragma unroll
    for (int mask = 32 / kParts; mask < 32; mask *= 2) {
      merge.sum = plus(merge.sum, {shuffle_xor(merge.sum.x, mask), shuffle_xor(merge.sum.y, mask), shuffle_xor(merge.sum.z, mask), shuffle_xor(merge.sum.w, mask)});
      merge.total += shuffle_xor(merge.total, mask);
    }
    if (part == 0 && wanted == col) finish(merge, head, col);
  }

  DEVICE explicit Decode(const Args& args) : a(args), range(args.ranges[blockIdx.y]) {
    const int parts = ceil_div(a.group, kHeads), skipped = blockIdx.x % parts * kHeads;
    kv_head = blockIdx.x / parts, first_head = kv_head * a.group + skipped, heads = min(kHeads, a.group - skipped);
    appends = a.rotation.appends && range.end > range.pos;
  }

  static DEVICE void run(const Args& a) {
    release_next();
    const Decode block(a);
    const Range& range = block.range;
    if (range.end == 0) return;
    if (a.sinks && threadIdx.x == 0) prefetch_l2(a.sinks + block.first_head);
    block.attend();
    sync_block();
    block.each_quad([&](int head, int col) { block.merge_warps(head, col); });
    if (range.splits == 1) return;
    if (!arrives_last(a.arrivals + range.shares * a.heads + block.first_head, range.splits, shared_memory<uint32_t>())) return;
#pragma unroll 1
    for (int i = warp_id() * kMergeCols; i < block.heads * kDim; i += kWarpCount * kMergeCols) block.merge_ranges(i / kDim, i % kDim);
  }
};

// Warps, tiles in a ring, and blocks on one of Hopper's SMs; choose.Heads.Cuts knows the last.
EXPORT_KERNEL_16(decode_64, Decode, 64, 2, 4, 6, 4)
EXPORT_KERNEL_16(decode_128, Decode, 128, 2, 4, 4, 4)
EXPORT_KERNEL_16(decode_256, Decode, 256, 2, 4, 2, 3)
EXPORT_KERNEL_16(decode_512, Decode, 512, 2, 2, 2, 3)
EXPORT_KERNEL_16(decode8_64, Decode, 64, 1, 4, 8, 4)
EXPORT_KERNEL_16(decode8_128, Decode, 128, 1, 4, 4, 4)
EXPORT_KERNEL_16(decode8_256, Decode, 256, 1, 4, 2, 3)
EXPORT_KERNEL_16(decode8_512, Decode, 512, 1, 2, 2, 3)
