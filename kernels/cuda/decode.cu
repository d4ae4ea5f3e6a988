// decode: attention of one token over its pages, and if asked, first all that rope.cu does.
//
// Bound   Memory, and for short sequences latency. Each page is read once for up
//         to 8 heads that share it.
// Work    A block owns a range of positions and those heads. Its warps take turns at
//         the pages, each with its own ring, and meet only at the end. Where a sequence
//         has several ranges, the block that starts last merges them, as shares.cuh describes.
//         A block that appends the token reads only older ones from the cache, so
//         it fills its rings while the product before it still runs.
// Oracle  ref.AttentionWithSinks.
#include "rope.cuh"
#include "shares.cuh"
#include "softmax.cuh"

// Range is a block's share of a sequence.
struct Range {
  int slot, row, pos;
  int first, count;
  int begin, end;             // the positions to attend to; none pads the list
  int split, splits, shares;  // which of how many ranges, and their first entry in DecodeArgs::strips
};

struct DecodeArgs {
  Cache cache;
  Rotation rotation;  // has no angles where rope.cu has run
  Half* out;
  const Half* qkv;
  const Range* ranges;
  const float* sinks;  // may be null
  Strip* strips;       // [head][column / Strip::kCols][entry]
  int entries, heads, group, stride;
  float scale_log2;
};

// A warp's ring holds kRing tiles, keys and values by turns.
template <int kDim, int kBytes, int kWarpCount, int kRing>
struct DecodeShared {
  Tile<kDim, kBytes> rings[kWarpCount][kRing];
  Fresh<kDim> fresh[kHeads + 2];  // the queries, the key and the value
  bool merges;
};

template <class T, int kDim, int kBytes, int kWarpCount, int kRing, int kResident>
struct Decode : Block<32 * kWarpCount, sizeof(DecodeShared<kDim, kBytes, kWarpCount, kRing>), kResident> {
  using Args = DecodeArgs;
  using Shared = DecodeShared<kDim, kBytes, kWarpCount, kRing>;
  using Softmax = TokenSoftmax<T, kDim, kBytes>;
  using Share = typename Softmax::Share;
  static constexpr int kThreadCount = 32 * kWarpCount, kTurn = kWarpCount * kPageSize;
  // The next kernel's first fetches would hold up the queries, so it starts only this many turns before the end.
  static constexpr int kLastTurns = 4;
  static_assert(kRing % 2 == 0 && sizeof(Share) <= kRing * sizeof(Tile<kDim, kBytes>), "a share takes its warp's ring");

  const Args& a;
  Shared& shared = *shared_memory<Shared>();
  Range range;
  int kv_head, first_head, heads;
  bool appends;  // whether this block has the token's own key and value to make

  DEVICE Share& share(int warp) const { return as<Share>(shared.rings[warp]); }

  DEVICE Strip* strips(int head, int col) const { return a.strips + (((first_head + head) * kDim + col) / Strip::kCols * a.entries + range.shares); }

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
      if (pos < range.end) fetch_tile(to, page + is_value * a.cache.values_offset, a.cache.head_dim, {range.begin - pos, cached_end - pos});
      commit_copies();
    };
    Tile<kDim, kBytes>* const ring = shared.rings[warp];
    uint32_t ticket = 0;
    take_token([&] {
      if (!a.rotation.appends) await_previous();
#pragma unroll 1
      for (int i = 0; i < kRing; i++) {
        // All rings of a long sequence at once would queue up in front of what the kernel before still has to read.
        if (range.splits > 1 && a.rotation.appends) await_copies<0>();
        fetch(ring[i], i / 2, i % 2);
      }
      if (kRing == 2 && range.splits == 1 && start + kTurn < range.end) {
        const char* second = a.cache.keys(shuffle(pages, 1), kv_head);
        for (int byte = 128 * lane_id(); byte < 2 * a.cache.values_offset; byte += 128 * 32) prefetch_l2(second + byte);
      }
      await_previous();
      if (threadIdx.x == kThreadCount - 1 && range.splits > 1) ticket = take_ticket(&strips(0, 0)->tickets, range.splits);
    });
    sync_block();

    Softmax softmax(shared.fresh[lane_id() % kHeads].bytes);
    Tile<kDim, kBytes>* tiles = ring;
#pragma unroll 1
    for (int turn = kRing / 2, pos = start; pos < range.end; turn++, pos += kTurn) {
      const bool has_token = appends && pos + kPageSize >= range.end;
      if (pos + kLastTurns * kTurn >= range.end) release_next();
      float weights[4];
#pragma unroll
      for (int is_value = 0; is_value < 2; is_value++) {
        await_copies<kRing - 1>();
        sync_warp();
        if (has_token) add_token(tiles[is_value], shared.fresh[kHeads + is_value]);
        if (is_value) {
          softmax.add(weights, a.cache, tiles[1]);
        } else {
          softmax.weigh(weights, a.cache, tiles[0], a.scale_log2, {range.begin - pos, range.end - pos});
        }
        sync_warp();
        fetch(tiles[is_value], turn, is_value);
      }
      tiles = tiles + 2 == ring + kRing ? ring : tiles + 2;
    }
    release_next();
    softmax.store(share(warp));
    if (threadIdx.x == kThreadCount - 1) shared.merges = static_cast<int>(ticket) == range.splits - 1;
    if (const int is_value = kWarpCount - 1 - warp; appends && is_value < 2 && first_head == kv_head * a.group) {
      char* rows = a.cache.keys(last_page, kv_head) + is_value * a.cache.values_offset;
      append<32>(rows, range.pos % kPageSize, shared.fresh[kHeads + is_value], a.cache.head_dim, kBytes);
    }
  }

  DEVICE void finish(const Merge& merge, int head, int col) const {
    if (col >= a.cache.head_dim) return;
    const float sink = a.sinks ? a.sinks[first_head + head] * kLog2E : -kInfinity;
    store4<T>(a.out + (int64_t{range.row} * a.heads + first_head + head) * a.cache.head_dim + col, merge.mean(sink));
  }

  DEVICE void merge_warps(int head, int col) const {
    Merge merge;
#pragma unroll
    for (int warp = 0; warp < kWarpCount; warp++) merge.best = fmaxf(merge.best, share(warp)[head][kDim]);
#pragma unroll
    for (int warp = 0; warp < kWarpCount; warp++) {
      const float2 weight = as<float2>(&share(warp)[head][kDim]);
      const float factor = fast_exp2(weight.x - merge.best);
      merge.add(as<float4>(&share(warp)[head][col]), factor), merge.total += weight.y * factor;
    }
    merge.sum = merge.times(Softmax::gain(a.cache));
    if (range.splits == 1) return finish(merge, head, col);
    strips(head, col)[range.split].write(col % Strip::kCols / 4, merge);
  }

  DEVICE void merge_ranges(int head, int col) const {
    const Merge merge = merge_strips(strips(head, col), range.splits);
    if (lane_id() < Strip::kQuads) finish(merge, head, col + 4 * lane_id());
  }

  DEVICE explicit Decode(const Args& args) : a(args), range(args.ranges[blockIdx.y]) {
    const int parts = ceil_div(a.group, kHeads), skipped = blockIdx.x % parts * kHeads;
    kv_head = blockIdx.x / parts, first_head = kv_head * a.group + skipped, heads = min(kHeads, a.group - skipped);
    appends = a.rotation.appends && range.end > range.pos;
  }

  static DEVICE void run(const Args& a) {
    const Decode block(a);
    const Range& range = block.range;
    if (range.end == 0) return;
    if (a.sinks && threadIdx.x == 0) prefetch_l2(a.sinks + block.first_head);
    if (const int col = 8 * threadIdx.x; col < 2 * a.rotation.half) prefetch_l2(a.rotation.angles + int64_t{range.row} * 2 * a.rotation.half + col);
    block.attend();
    sync_block();
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < block.heads * kDim; i += 4 * kThreadCount) block.merge_warps(i / kDim, i % kDim);
    if (range.splits == 1 || !block.shared.merges) return;
    sync_warp();  // no lane waits for what another of its warp has yet to write
#pragma unroll 1
    for (int i = Strip::kCols * warp_id(); i < block.heads * kDim; i += Strip::kCols * kWarpCount) block.merge_ranges(i / kDim, i % kDim);
  }
};

// Warps, tiles in a ring, and blocks on one of Hopper's SMs; choose.Heads.Cuts knows the last.
// Wide blocks win where there are few: a short sequence takes fewer turns, and a long one fewer ranges.
EXPORT_KERNEL_16(decode_wide_64, Decode, 64, 2, 8, 4, 2)
EXPORT_KERNEL_16(decode_wide_128, Decode, 128, 2, 8, 2, 2)
EXPORT_KERNEL_16(decode8_wide_64, Decode, 64, 1, 8, 6, 2)
EXPORT_KERNEL_16(decode8_wide_128, Decode, 128, 1, 8, 4, 2)
EXPORT_KERNEL_16(decode_64, Decode, 64, 2, 4, 6, 4)
EXPORT_KERNEL_16(decode_128, Decode, 128, 2, 4, 4, 4)
EXPORT_KERNEL_16(decode_256, Decode, 256, 2, 4, 2, 3)
EXPORT_KERNEL_16(decode_512, Decode, 512, 2, 2, 2, 3)
EXPORT_KERNEL_16(decode8_64, Decode, 64, 1, 4, 8, 4)
EXPORT_KERNEL_16(decode8_128, Decode, 128, 1, 4, 4, 4)
EXPORT_KERNEL_16(decode8_256, Decode, 256, 1, 4, 2, 3)
EXPORT_KERNEL_16(decode8_512, Decode, 512, 1, 2, 2, 3)
