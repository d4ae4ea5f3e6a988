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

template <int kDim>
struct Shape {
  static constexpr int kGroups = kDim <= 128 ? 3 : 2, kKeys = kDim <= 128 ? 128 : 128 * 128 / kDim, kStages = 5;
  static constexpr int kCols = kDim <= 256 ? kDim : 256, kParts = kDim / kCols, kRows = 64 * kGroups / kParts;

  struct Shared {
    Panels<kRows, kDim> queries;
    Panels<kKeys, kDim> ring[kStages];  // keys and values by turns
    Scales<kKeys> scales[4];            // outlast their keys in the ring
    Barrier full[kStages], empty[kStages];
  };
};

template <class T, int kDim, int kBytes, class S = Shape<kDim>>
struct Prefill : HopperBlock<1 + S::kGroups, sizeof(typename S::Shared)> {
  using Args = PrefillArgs;
  using Shared = typename S::Shared;
  static constexpr int kGroups = S::kGroups, kKeys = S::kKeys, kStages = S::kStages, kCols = S::kCols, kParts = S::kParts;
  using Mine = Pages<kDim, kBytes, kKeys, 4>;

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

  static DEVICE void produce(const Args& a) {
    Cursor cursor;
    int narrow = -1;  // an 8-bit tile is widened while the next one is on its way
    auto widen = [&] {
      Mine::template widen<T>(shared().ring[narrow], a.cache);
      shared().full[narrow].arrive();
    };
    for (int round = 0, step = 0, item; (item = item_of(a, round)) < a.items; round++) {
      const Work work = work_of(a, item);
      const int kv_head = a.kv_head_of(item);
      int pos = work.begin / kPageSize * kPageSize;
      Mine pages = Mine::find(a.cache, work, pos);
      await_previous();
      for (; pos < work.end; pos += kKeys, step++) {
        const Mine next = Mine::find(a.cache, work, pos + kKeys);
        const float2 scales = kBytes == 1 ? pages.read_scales(a.cache, work, kv_head, pos) : float2{};
#pragma unroll 1
        for (int values = 0; values < 2; values++) {
          const Cursor at = cursor.take();
          shared().empty[at.stage].await(at.parity ^ 1);
          pages.fetch(shared().ring[at.stage], a.cache, work, kv_head, pos, values * a.cache.values_offset);
          if constexpr (kBytes == 2) {
            shared().full[at.stage].arrive_after_copies();
          } else {
            commit_copies();
            await_copies<1>();
            if (values) Mine::keep_scales(shared().scales[step & 3], scales);
            if (narrow >= 0) widen();
            narrow = at.stage;
          }
        }
        pages = next;
      }
    }
    commit_copies();
    await_copies<0>();
    if constexpr (kBytes == 1) widen();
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
      fence_async();  // in the copying warps it would wait for the next tile too
      wgmma_fence();
      issue(Operand::at(&shared().ring[at.stage], Mine::Tile::kPanelBytes));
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
        if constexpr (kBytes == 1) scores.scale(shared().scales[step & 3].keys);
        if (!open.holds(pos, kKeys)) scores.mask(a, work, first_row, pos);
        strip.weigh(scores, a.scale_log2);
        if constexpr (kBytes == 1) scores.scale(shared().scales[step & 3].values);
        strip.rescale();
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
    if (threadIdx.x < kStages) shared().full[threadIdx.x].init(128), shared().empty[threadIdx.x].init(4 * kGroups);
    sync_block();
    if (const int group = warpgroup_id(); group == 0) {
      shrink_registers<kGroups == 2 ? 56 : 32>();
      produce(a);
    } else {
      grow_registers<kGroups == 2 ? 224 : 160>();
      Consumer{a, group - 1}.run();
    }
  }
};

#if HOPPER
EXPORT_PREFILL(Prefill)
#endif
