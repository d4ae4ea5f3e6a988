// What the two prefill kernels share: how queries and pages reach shared memory,
// and a warp's online softmax, down to the merge of ranges and the output.
//
// kDim is the head size rounded up to 64, 128, 256 or 512; the columns beyond are
// zeros. So is every position outside a block's range, since a page may hold NaN
// there, and a masked weight of 0 would not hide that.
#pragma once

#include "cache.cuh"
#include "hopper.cuh"

// Work is a block's share of a span. The query heads that share a KV head are
// packed as rows, token by token, so that each page is read once for them all.
struct Work {
  int slot, row, pos;         // the span's slot, and its first row and position
  int first, count;           // the packed rows
  int begin, end;             // the positions to attend to
  int split, splits, shares;  // which of how many ranges, and their first entry in PrefillArgs::shares

  DEVICE bool holds(int at) const { return at >= begin && at < end; }
  // page returns the page that holds a position, or 0 where the table need not be valid.
  DEVICE int page(const Cache& cache, int at) const { return at < end ? cache.table(slot)[static_cast<uint32_t>(at) / kPageSize] : 0; }
};

struct PrefillArgs {
  Cache cache;
  Half* out;
  const Half* queries;
  const Work* work;
  float4* shares;      // [entry][KV head][strip]: a Strip's registers
  uint32_t* arrivals;  // likewise; zero between launches
  const float* sinks;  // a logit for each head that only adds to the sum of weights; may be null
  int heads, group, query_stride, window;
  int items, blocks;  // work times KV heads, and the blocks that share them
  float scale_log2;
  uint32_t group_inverse, kv_inverse;  // 2^31 over group and over KV heads, rounded up

  DEVICE int token_of(int packed) const { return uint64_t{group_inverse} * static_cast<uint32_t>(packed) >> 31; }
  DEVICE int work_of(int item) const { return uint64_t{kv_inverse} * static_cast<uint32_t>(item) >> 31; }
  DEVICE int kv_head_of(int item) const { return item - work_of(item) * cache.kv_heads; }
};

// Panels holds rows of 16-bit values, 64 columns to a swizzled panel.
template <int kRows, int kDim>
struct Panels {
  static constexpr int kPanelBytes = kRows * 128;
  char bytes[kDim / 64 * kPanelBytes];

  // fetch_queries has a warp copy 16 of a work's packed rows.
  DEVICE void fetch_queries(const PrefillArgs& a, const Work& work, int kv_head, int first) {
    const int dim = a.cache.head_dim, run = lane_id() % 8;
#pragma unroll 1
    for (int row = first + lane_id() / 8; row < first + 16; row += 4) {
      const int packed = work.first + row, token = a.token_of(packed), head = (kv_head - token) * a.group + packed;
      const Half* from = a.queries + int64_t{work.row + token} * a.query_stride + head * dim + run * 8;
#pragma unroll
      for (int col = 0; col < kDim; col += 64) {
        copy_async(bytes + col / 64 * kPanelBytes + swizzle(row, run), from + col, row < work.count && col + run * 8 < dim);
      }
    }
  }
};

// Scales belong to the keys and the values of one step, in an 8-bit cache.
template <int kKeys>
struct Scales {
  alignas(16) float keys[kKeys], values[kKeys];

  // place puts the four of each 16 that a lane needs side by side, which halves its loads.
  static DEVICE int place(int key) { return key / 16 * 16 + key % 8 / 2 * 4 + key % 16 / 8 * 2 + key % 2; }
};

// widen_run returns the first or the second 8 columns of 16 codes.
template <class T>
DEVICE uint4 widen_run(const Cache& cache, uint4 codes, int odd) {
  return {cache.widen<T>(codes.x, odd), cache.widen<T>(codes.y, odd), cache.widen<T>(codes.z, odd), cache.widen<T>(codes.w, odd)};
}

// Pages is one warp's part in bringing kKeys keys or values to shared memory: whole pages,
// or where there are more warps than pages, some panels of one.
//
// 8-bit codes land in half of the place of their values, and the thread that copied them widens
// them there: once for the block, and with no other buffer. Their scales stay apart, in fp32.
template <int kDim, int kBytes, int kKeys, int kWarps>
struct Pages {
  using Tile = Panels<kKeys, kDim>;
  static constexpr int kPages = kKeys / kPageSize, kAbreast = kPages < kWarps ? kPages : kWarps;
  static constexpr int kMine = kPages / kAbreast, kPanels = kDim / 64 * kAbreast / kWarps;
  static constexpr int kLanes = 4 * kBytes, kRowsAtOnce = 32 / kLanes;  // the lanes of a panel's row
  static_assert(kMine * kAbreast == kPages && kMine <= 2 && kPanels >= 1);

  int ids[kMine];

  static DEVICE int first_key() { return warp_id() % kAbreast * kMine * kPageSize; }
  static DEVICE int first_panel() { return kAbreast == kWarps ? 0 : warp_id() % kWarps / kAbreast * kPanels; }

  // place is where this lane's 16 bytes go, and their odd codes once widened.
  static DEVICE int place(int page, int row, int panel, int odd = 0) {
    const int mine = swizzle(first_key() + lane_id() / kLanes, lane_id() % kLanes * 2 / kBytes) + first_panel() * Tile::kPanelBytes;
    return (mine ^ (row % 8 + odd) * 16) + (page * kPageSize + row) * 128 + panel * Tile::kPanelBytes;
  }

  static DEVICE Pages find(const Cache& cache, const Work& work, int pos) {
    Pages pages;
#pragma unroll
    for (int i = 0; i < kMine; i++) pages.ids[i] = work.page(cache, pos + first_key() + i * kPageSize);
    return pages;
  }

  // fetch starts to copy keys, or with the cache's values_offset, values.
  DEVICE void fetch(Tile& to, const Cache& cache, const Work& work, int kv_head, int pos, int offset) const {
    const int row_bytes = cache.head_dim * kBytes, byte = first_panel() * 64 * kBytes + lane_id() % kLanes * 16;
    auto copy = [&](int stride, auto valid) {
#pragma unroll
      for (int page = 0; page < kMine; page++) {
        const char* from = start(cache, ids[page], kv_head, offset + lane_id() / kLanes * stride + byte);
        pin(from);  // or each copy gets a sum of its own, instead of a constant offset
#pragma unroll
        for (int i = 0; i < kPageSize / kRowsAtOnce * kPanels; i++) {
          const int row = i / kPanels * kRowsAtOnce, panel = i % kPanels;
          copy_async(to.bytes + place(page, row, panel), from + row * stride + panel * 64 * kBytes, valid(page * kPageSize + row, panel));
        }
      }
    };
    if (cache.head_dim == kDim && pos >= work.begin && pos + kKeys <= work.end) return copy(kDim * kBytes, [](int, int) { return true; });
    const int mine = pos + first_key() + lane_id() / kLanes;
    copy(row_bytes, [&](int row, int panel) { return work.holds(mine + row) && byte + panel * 64 * kBytes < row_bytes; });
  }

  // widen follows the arrival of this thread's copies.
  template <class T>
  static DEVICE void widen(Tile& tile, const Cache& cache) {
    // The compiler cannot tell that a load may pass a store, so each is written one turn ahead.
    constexpr int kRuns = kMine * 2 * kPanels;
    auto run = [&](int i, int odd) -> uint4& { return as<uint4>(tile.bytes + place(i / (2 * kPanels), i / kPanels % 2 * 8, i % kPanels, odd)); };
    uint4 next = run(0, 0);
#pragma unroll
    for (int i = 0; i < kRuns; i++) {
      const uint4 codes = next;
      if (i + 1 < kRuns) next = run(i + 1, 0);
#pragma unroll
      for (int odd = 0; odd < 2; odd++) run(i, odd) = widen_run<T>(cache, codes, odd);
    }
  }

  // read_scales returns the two scales of this lane's position, which keep_scales stores.
  DEVICE float2 read_scales(const Cache& cache, const Work& work, int kv_head, int pos) const {
    if (!work.holds(pos + scaled_key())) return {};
    const char* at = start(cache, lane_id() < kPageSize ? ids[0] : ids[kMine - 1], kv_head, kPageSize * cache.head_dim + lane_id() % kPageSize * 4);
    return {load_fresh(&as<float>(at)), load_fresh(&as<float>(at + cache.values_offset))};
  }
  static DEVICE void keep_scales(Scales<kKeys>& to, float2 scales) {
    const int at = to.place(scaled_key());
    to.keys[at] = scales.x, to.values[at] = scales.y;
  }

  // start is Cache::keys plus an offset, with one wide product.
  static DEVICE const char* start(const Cache& cache, uint32_t id, int kv_head, int offset) {
    const uint32_t head_bytes = 2 * cache.values_offset;
    return cache.pages + (kv_head * head_bytes + offset) + uint64_t{id} * cache.stride;
  }
  static DEVICE int scaled_key() { return first_key() + lane_id() % (kMine * kPageSize); }
};

// Scores are a warp's 16 rows against kKeys keys. A lane holds rows lane/4 and lane/4 + 8: its two "halves".
template <int kKeys>
struct Scores {
  float at[kKeys / 8][4];

  DEVICE void scale(const float* scales) {
#pragma unroll
    for (int i = 0; i < kKeys / 8; i += 2) {
      const float4 four = as<float4>(scales + i * 8 + lane_id() % 4 * 4);
#pragma unroll
      for (int j = 0; j < 4; j++) at[i][j] *= j % 2 ? four.y : four.x, at[i + 1][j] *= j % 2 ? four.w : four.z;
    }
  }

  // mask hides the keys, from pos on, that the rows from `first` on do not see.
  DEVICE void mask(const PrefillArgs& a, const Work& work, uint32_t first, int pos) {
    pin(first);  // few steps need what follows, so it is not worth registers throughout
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int after = work.pos + a.token_of(work.first + first + half * 8 + lane_id() / 4) + 1, mine = pos + lane_id() % 4 * 2;
      auto hide = [&](auto hidden) {
#pragma unroll
        for (int i = 0; i < kKeys / 4; i++) {
          if (hidden(i / 2 * 8 + i % 2)) at[i / 2][2 * half + i % 2] = -kInfinity;
        }
      };
      hide([&](int key) { return key >= min(after, work.end) - mine; });
      if (a.window) hide([&](int key) { return key < after - a.window - mine; });
    }
  }

  // pack makes an operand of 16 keys' weights.
  template <class T>
  DEVICE void pack(uint32_t (&to)[4], int key) const {
#pragma unroll
    for (int i = 0; i < 4; i++) to[i] = T::pack(at[key / 8 + i / 2][i % 2 * 2], at[key / 8 + i / 2][i % 2 * 2 + 1]);
  }
};

// Open is the range of keys that all of a work's rows see, which needs no mask.
struct Open {
  int begin, end;

  DEVICE Open(const PrefillArgs& a, const Work& work)
      : begin(a.window ? work.pos + a.token_of(work.first + work.count - 1) + 1 - a.window : 0),
        end(min(work.pos + a.token_of(work.first) + 1, work.end)) {}
  DEVICE bool holds(int pos, int keys) const { return pos >= begin && pos + keys <= end; }
};

// Strip is the running output of a warp's 16 rows, kCols wide.
template <class T, int kCols>
struct Strip {
  float out[kCols / 8][4] = {};
  float best[2] = {-kInfinity, -kInfinity};  // the largest score so far
  float total[2] = {};                       // this lane's part of the sum of weights
  float shrink[2];                           // what rescale owes to out

  // raise takes a new largest score, and returns what to subtract from scores: never an infinity.
  DEVICE float raise(int half, float top, float scale_log2) {
    const float base = top == -kInfinity ? 0.f : top;
    shrink[half] = fast_exp2((best[half] - base) * scale_log2);
    best[half] = top;
    total[half] *= shrink[half];
    return base * scale_log2;
  }

  // weigh turns scores into weights.
  template <int kKeys>
  DEVICE void weigh(Scores<kKeys>& scores, float scale_log2) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float top = best[half];
#pragma unroll
      for (int i = 0; i < kKeys / 4; i++) top = fmaxf(top, scores.at[i / 2][2 * half + i % 2]);
      const float shift = raise(half, reduce_lanes<4>(top, Max{}), scale_log2);
#pragma unroll
      for (int i = 0; i < kKeys / 4; i++) {
        float& score = scores.at[i / 2][2 * half + i % 2];
        score = fast_exp2(score * scale_log2 - shift);
        total[half] += score;
      }
    }
  }

  DEVICE void rescale() {
#pragma unroll
    for (int i = 0; i < kCols / 2; i++) out[i / 4][i % 4] *= shrink[i % 4 / 2];
  }

  // merge leaves this range's share, and is true in the last range to do so, which then holds
  // the sum of them all, always added in the same order. This is strip `index` of `count` in its block.
  DEVICE bool merge(const PrefillArgs& a, const Work& work, int kv_head, int index, int count) {
    constexpr int kShare = 32 * (kCols / 8 + 1);
    const int first = (work.shares * a.cache.kv_heads + kv_head) * count + index, stride = a.cache.kv_heads * count * kShare;
    float4* share = a.shares + first * kShare + lane_id();
    float4* mine = share + work.split * stride;
    mine[0] = {best[0], best[1], total[0], total[1]};
#pragma unroll
    for (int i = 0; i < kCols / 8; i++) mine[32 + 32 * i] = {out[i][0], out[i][1], out[i][2], out[i][3]};
    fence_device();
    sync_warp();
    if (shuffle(lane_id() == 0 ? static_cast<int>(atomic_add(a.arrivals + first, 1)) : 0, 0) != work.splits - 1) return false;
    fence_device();
    if (lane_id() == 0) a.arrivals[first] = 0;

    *this = {};
#pragma unroll 1
    for (int split = 0; split < work.splits; split++, share += stride) {
      const float4 theirs = load_fresh(share);
      const float weights[2] = {fast_exp2(theirs.x * a.scale_log2 - raise(0, fmaxf(best[0], theirs.x), a.scale_log2)),
                                fast_exp2(theirs.y * a.scale_log2 - raise(1, fmaxf(best[1], theirs.y), a.scale_log2))};
      total[0] += theirs.z * weights[0], total[1] += theirs.w * weights[1];
#pragma unroll
      for (int i = 0; i < kCols / 8; i++) {
        const float4 v = load_fresh(share + 32 + 32 * i);
        const float sums[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (int j = 0; j < 4; j++) out[i][j] = out[i][j] * shrink[j / 2] + sums[j] * weights[j / 2];
      }
    }
    return true;
  }

  // write stores the rows from `first` on, at column col.
  DEVICE void write(const PrefillArgs& a, const Work& work, int kv_head, int first, int col) const {
    const int dim = a.cache.head_dim, lane = lane_id();
    col += lane % 4 * 8;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int row = first + half * 8 + lane / 4, packed = work.first + row;
      const int token = a.token_of(packed), head = (kv_head - token) * a.group + packed;
      float sum = reduce_lanes<4>(total[half], Sum{});
      if (a.sinks) sum += fast_exp2(a.sinks[head] * kLog2E - best[half] * a.scale_log2);
      const float inverse = fast_divide(1.f, sum);
      Half* to = a.out + (int64_t{work.row + token} * a.heads + head) * dim + col;
#pragma unroll
      for (int run = 0; run < kCols / 8; run += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; i++) words[i] = T::pack(out[run + i][2 * half] * inverse, out[run + i][2 * half + 1] * inverse);
        // A row's four lanes transpose their words, so that each stores 16 bytes.
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const int bit = 1 + i / 2, low = i % 2 * (3 - bit);
          const uint32_t theirs = shuffle_xor(lane & bit ? words[low] : words[low + bit], bit);
          words[low] = lane & bit ? theirs : words[low], words[low + bit] = lane & bit ? words[low + bit] : theirs;
        }
        if (row < work.count && col + run * 8 < dim) as<uint4>(to + run * 8) = {words[0], words[1], words[2], words[3]};
      }
    }
  }
};

#define EXPORT_PREFILL_SIZE(Kernel, dim) EXPORT_KERNEL_16(prefill_##dim, Kernel, dim, 2) EXPORT_KERNEL_16(prefill8_##dim, Kernel, dim, 1)

// EXPORT_PREFILL exports a kernel for each head size, over 16-bit and 8-bit caches.
#define EXPORT_PREFILL(Kernel) \
  EXPORT_PREFILL_SIZE(Kernel, 64) EXPORT_PREFILL_SIZE(Kernel, 128) EXPORT_PREFILL_SIZE(Kernel, 256) EXPORT_PREFILL_SIZE(Kernel, 512)
