// prefill_hopper: what prefill.cu does, with wgmma.
//
// Bound   Tensor cores.
// Work    One block stays on each SM. The blocks deal out the items of work forth and back,
//         which evens out a list that has the longest first. One warpgroup copies pages into
//         a ring, and widens 8-bit ones. The others have 64 packed rows each, and while one
//         weighs its scores the rest keep the tensor cores busy. Three such groups beat two
//         that each overlap their own softmax and products: a page then serves half as many
//         rows again. For heads of 512, two groups have the same rows, and half the columns each.
// Needs   The span's keys and values are in the cache, and its queries rotated.
// Oracle  ref.Attention.
#include "prefill.cuh"

// Staged holds a warp's 8-bit pages as the cache does. Bulk copies bring them, which leaves the warp's
// few registers to the widening: with addresses of its own to keep, it could not hold pace with the products.
template <int kDim, int kPages>
struct Staged {
  static constexpr int kKeys = kPages * kPageSize;

  alignas(16) char pages[2][kPages][kPageSize * (kDim + 4)];  // keys, then values
  Barrier landed[2];

  // find returns the page that this lane fetches.
  static DEVICE int find(const Cache& cache, const Work& work, int pos) { return work.page(cache, pos + lane_id() % kPages * kPageSize); }

  DEVICE void fetch(const Cache& cache, const Work& work, int kv_head, int pos, int page, int values) {
    const int lane = lane_id(), bytes = pos + lane * kPageSize < work.end ? cache.values_offset : 0;
    if (lane >= kPages) return;
    landed[values].arrive_expecting(bytes);
    if (bytes) copy_bulk(pages[values][lane], cache.keys(page, kv_head) + values * bytes, bytes, landed[values]);
  }

  // widen fills a tile's rows from `first` on. Its row 0 is at pos.
  template <class T, class Tile>
  DEVICE void widen(Tile& tile, int first, const Cache& cache, const Work& work, int pos, int values) const {
    constexpr int kPanels = kDim / 64, kRuns = kKeys / 8 * kPanels;
    // Odd rows take the panels of each pair in the other order, which spreads the loads over all banks.
    const int row = lane_id() / 4, run = lane_id() % 4, swap = kPanels > 1 ? row % 2 : 0;
    auto load = [&](int i) {
      const int key = i / kPanels * 8, col = (i % kPanels ^ swap) * 64 + run * 16;
      const char* from = pages[values][key / kPageSize] + (key % kPageSize + row) * cache.head_dim + col;
      return work.holds(pos + first + key + row) && col < cache.head_dim ? as<uint4>(from) : uint4{};
    };
    uint4 next = load(0);  // the compiler cannot tell that a load may pass a store
#pragma unroll
    for (int i = 0; i < kRuns; i++) {
      const uint4 codes = next;
      if (i + 1 < kRuns) next = load(i + 1);
      char* to = tile.bytes + (i % kPanels ^ swap) * Tile::kPanelBytes + (first + i / kPanels * 8) * 128;
#pragma unroll
      for (int odd = 0; odd < 2; odd++) as<uint4>(to + swizzle(row, 2 * run + odd)) = widen_run<T>(cache, codes, odd);
    }
  }

  template <int kAll>
  DEVICE void keep_scales(Scales<kAll>& to, int first, const Cache& cache, const Work& work, int pos, int values) const {
    const int key = lane_id() % kKeys;
    const char* from = pages[values][key / kPageSize] + kPageSize * cache.head_dim + key % kPageSize * 4;
    (values ? to.values : to.keys)[to.place(first + key)] = work.holds(pos + first + key) ? as<float>(from) : 0.f;
  }
};

template <int kDim, int kBytes>
struct Shape {
  static constexpr int kGroups = kDim <= 128 ? 3 : 2, kKeys = kDim <= 128 ? 128 : 128 * 128 / kDim, kStages = kBytes == 2 ? 5 : 4;
  static constexpr int kCols = kDim <= 256 ? kDim : 256, kParts = kDim / kCols, kRows = 64 * kGroups / kParts;
  static constexpr int kWideners = kKeys < 64 ? kKeys / kPageSize : 4;  // warps, which take whole pages

  struct EightBits {
    Scales<kKeys> scales[4];  // outlast their keys in the ring
    Staged<kDim, kKeys / kPageSize / kWideners> staged[kWideners];
  };
  struct Shared {
    Panels<kRows, kDim> queries;
    Panels<kKeys, kDim> ring[kStages];  // keys and values by turns
    Barrier full[kStages], empty[kStages];
    std::conditional_t<kBytes == 1, EightBits, char> eight;
  };
};

template <class T, int kDim, int kBytes, class S = Shape<kDim, kBytes>>
struct Prefill : HopperBlock<1 + S::kGroups, sizeof(typename S::Shared)> {
  using Args = PrefillArgs;
  using Shared = typename S::Shared;
  static constexpr int kGroups = S::kGroups, kKeys = S::kKeys, kStages = S::kStages, kCols = S::kCols, kParts = S::kParts;

  // Cursor walks the ring.
  struct Cursor {
    int stage = 0, parity = 0;

    DEVICE Cursor take() {
      const Cursor taken = *this;
      if (++stage == kStages) stage = 0, parity ^= 1;
      return taken;
    }
  };

  static DEVICE Shared& shared() { return *swizzled_memory<Shared>(); }
  static DEVICE int item_of(const Args& a, int round) { return round * a.blocks + (round % 2 ? a.blocks - 1 - blockIdx.x : blockIdx.x); }

  // uniform tells the compiler that all lanes agree, so that wgmma's operands stay in uniform registers.
  static DEVICE int uniform(int value) { return shuffle(value, 0); }
  static DEVICE Work work_of(const Args& a, int item) {
    Work w = a.work[a.work_of(item)];
    w.pos = uniform(w.pos), w.first = uniform(w.first), w.count = uniform(w.count);
    w.begin = uniform(w.begin), w.end = uniform(w.end), w.splits = uniform(w.splits);
    return w;
  }

  // each_item visits this block's work, with its KV head and the first position of its first page.
  template <class Visit>
  static DEVICE void each_item(const Args& a, Visit visit) {
    for (int round = 0, item; (item = item_of(a, round)) < a.items; round++) {
      const Work work = work_of(a, item);
      visit(work, a.kv_head_of(item), work.begin / kPageSize * kPageSize);
    }
  }

  static DEVICE void copy_pages(const Args& a) {
    using Mine = Pages<kDim, 2, kKeys, 4>;
    Cursor cursor;
    each_item(a, [&](const Work& work, int kv_head, int pos) {
      Mine pages = Mine::find(a.cache, work, pos);
      await_previous();
      for (; pos < work.end; pos += kKeys) {
        const Mine next = Mine::find(a.cache, work, pos + kKeys);
#pragma unroll 1
        for (int values = 0; values < 2; values++) {
          const Cursor at = cursor.take();
          shared().empty[at.stage].await(at.parity ^ 1);
          pages.fetch(shared().ring[at.stage], a.cache, work, kv_head, pos, values * a.cache.values_offset);
          shared().full[at.stage].arrive_after_copies();
        }
        pages = next;
      }
    });
    commit_copies();
    await_copies<0>();
  }

  static DEVICE void widen_pages(const Args& a) {
    const int warp = uniform(warp_id());
    if (warp >= S::kWideners) return;
    auto& staged = shared().eight.staged[warp];
    const int first_key = warp * (kKeys / S::kWideners);
    Cursor cursor;
    int step = 0;
    each_item(a, [&](const Work& work, int kv_head, int pos) {
      int page = staged.find(a.cache, work, pos + first_key);
      await_previous();
      for (int values = 0; values < 2; values++) staged.fetch(a.cache, work, kv_head, pos + first_key, page, values);
      for (; pos < work.end; pos += kKeys, step++) {
        page = staged.find(a.cache, work, pos + kKeys + first_key);
#pragma unroll 1
        for (int values = 0; values < 2; values++) {
          const Cursor at = cursor.take();
          shared().empty[at.stage].await(at.parity ^ 1);
          staged.landed[values].await(step & 1);
          staged.template widen<T>(shared().ring[at.stage], first_key, a.cache, work, pos, values);
          staged.keep_scales(shared().eight.scales[step & 3], first_key, a.cache, work, pos, values);
          fence_async();
          shared().full[at.stage].arrive();
          sync_warp();
          if (pos + kKeys < work.end) staged.fetch(a.cache, work, kv_head, pos + kKeys + first_key, page, values);
        }
      }
    });
  }

  // Consumer is what a warp keeps from one item to the next.
  struct Consumer {
    const Args& a;
    const int group, warp = uniform(warp_id() - 4), first_row = warp * 16 % S::kRows, first_col = group % kParts * kCols;
    Cursor cursor;
    int step = 0;

    // sync_rows is for the warpgroups that read the same queries.
    DEVICE void sync_rows() const { sync_named(1 + group / kParts, 128 * kParts); }

    DEVICE void fetch_queries(int item) const {
      if (item < a.items && first_col == 0) shared().queries.fetch_queries(a, a.work[a.work_of(item)], a.kv_head_of(item), first_row);
      commit_copies();
    }

    // multiply runs the products that `issue` starts on the ring's next tile, and frees it.
    template <class Issue>
    DEVICE void multiply(Issue issue) {
      const Cursor at = cursor.take();
      shared().full[at.stage].await(at.parity);
      if constexpr (kBytes == 2) fence_async();  // in the copying warps it would wait for the next tile too
      wgmma_fence();
      issue(Operand::at(&shared().ring[at.stage], Panels<kKeys, kDim>::kPanelBytes));
      wgmma_commit();
      wgmma_await<0>();
      if (lane_id() == 0) shared().empty[at.stage].arrive();
    }

    DEVICE void score(Scores<kKeys>& scores) {
      const Operand queries = Operand::at(shared().queries.bytes + group / kParts * 64 * 128);
      multiply([&](Operand keys) {
#pragma unroll
        for (int col = 0; col < kDim; col += 16) {
          const int panel = col / 64, byte = col % 64 * 2;
          wgmma<T>(scores.at, queries + (panel * S::kRows * 128 + byte), keys + (panel * kKeys * 128 + byte), col > 0);
        }
      });
      pin(scores.at);
    }

    DEVICE void accumulate(Strip<T, kCols>& strip, const Scores<kKeys>& scores) {
      uint32_t weights[kKeys / 16][4];
#pragma unroll
      for (int i = 0; i < kKeys / 16; i++) scores.template pack<T>(weights[i], 16 * i);
      pin(strip.out), pin(weights);
      multiply([&](Operand values) {
#pragma unroll
        for (int i = 0; i < kKeys / 16; i++) wgmma<T, true>(strip.out, weights[i], values + (first_col / 64 * kKeys + i * 16) * 128);
      });
      pin(strip.out), pin(weights);
    }

    DEVICE void attend(const Work& work, int kv_head, int next_item) {
      const Open open(a, work);
      await_copies<0>();
      fence_async();
      sync_rows();

      Strip<T, kCols> strip;
      for (int pos = work.begin / kPageSize * kPageSize; pos < work.end; pos += kKeys, step++) {
        Scores<kKeys> scores;
        score(scores);
        if constexpr (kBytes == 1) scores.scale(shared().eight.scales[step & 3].keys);
        if (!open.holds(pos, kKeys)) scores.mask(a, work, first_row, pos);
        strip.weigh(scores, a.scale_log2);
        strip.rescale();
        if constexpr (kBytes == 1) {
          shared().full[cursor.stage].await(cursor.parity);  // the values bring their scales
          scores.scale(shared().eight.scales[step & 3].values);
        }
        accumulate(strip, scores);
      }
      if constexpr (kParts > 1) sync_rows();
      fetch_queries(next_item);
      if (first_row >= work.count || (work.splits > 1 && !strip.merge(a, work, kv_head, warp, 4 * kGroups))) return;
      strip.write(a, work, kv_head, first_row, first_col);
    }

    DEVICE void run() {
      await_previous();
      fetch_queries(blockIdx.x);
      for (int round = 0, item; (item = item_of(a, round)) < a.items; round++) attend(work_of(a, item), a.kv_head_of(item), item_of(a, round + 1));
    }
  };

  static DEVICE void run(const Args& a) {
    release_next();
    if (threadIdx.x < kStages) shared().full[threadIdx.x].init(kBytes == 2 ? 128 : 32 * S::kWideners), shared().empty[threadIdx.x].init(4 * kGroups);
    if constexpr (kBytes == 1) {
      if (threadIdx.x < 2 * S::kWideners) shared().eight.staged[threadIdx.x / 2].landed[threadIdx.x % 2].init(kKeys / kPageSize / S::kWideners);
    }
    fence_async();
    sync_block();
    if (const int group = warpgroup_id(); group == 0) {
      shrink_registers<kGroups == 2 ? 56 : 32>();
      if constexpr (kBytes == 2) copy_pages(a);
      else widen_pages(a);
    } else {
      grow_registers<kGroups == 2 ? 224 : 160>();
      Consumer{a, group - 1}.run();
    }
  }
};

#if HOPPER
EXPORT_PREFILL(Prefill)
#endif
