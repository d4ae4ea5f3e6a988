// prefill: causal attention of a span of tokens over its pages, whether the span
// is a whole prompt, a chunk of one, or what follows a cached prefix.
//
// Bound   Tensor cores.
// Work    A block owns 128 packed rows (64 for heads over 128) of one KV head, over a
//         range of keys. Values arrive while keys are scored, and the next keys while
//         values are summed. The output of a head of 512 is too wide for a warp's
//         registers, so two warps score the same rows, and each sums half of the columns.
// Needs   The span's keys and values are in the cache, and its queries rotated.
// Oracle  ref.Attention.
#include "prefill.cuh"

template <int kDim>
struct Shape {
  // Two strips to a warp halve its reading of shared memory, where the registers hold them.
  static constexpr int kStrips = kDim <= 128 ? 2 : 1, kRows = 64 * kStrips, kKeys = kDim <= 256 ? 64 : 16;
  static constexpr int kCols = kDim <= 256 ? kDim : 256, kWarps = 4 * kDim / kCols;

  struct Shared {
    Panels<kRows, kDim> queries;
    Panels<kKeys, kDim> keys, values;
    Scales<kKeys> scales;
  };
};

template <class T, int kDim, int kBytes, class S = Shape<kDim>>
struct Prefill : Block<32 * S::kWarps, sizeof(typename S::Shared), kDim <= 256 ? 2 : 1> {
  using Args = PrefillArgs;
  using Shared = typename S::Shared;
  static constexpr int kStrips = S::kStrips, kKeys = S::kKeys, kCols = S::kCols;
  using Mine = Pages<kDim, kBytes, kKeys, S::kWarps>;

  static DEVICE int first_row() { return warp_id() % 4 * 16 * kStrips; }
  static DEVICE int first_col() { return kCols == kDim ? 0 : warp_id() / 4 * kCols; }

  // Squares are this lane's addresses for loading 16 rows and 16 columns of a tile.
  struct Squares {
    uint32_t first;

    DEVICE Squares(int at) : first(at) { pin(first); }  // the compiler would rather work each one out anew
    template <class Tile>
    DEVICE const char* at(const Tile& tile, int row, int col) const {
      return tile.bytes + (first ^ col % 64 * 2) + row * 128 + col / 64 * Tile::kPanelBytes;
    }
  };

  static DEVICE void score(Scores<kKeys> (&scores)[kStrips], const Shared& shared) {
    // The two words that one product takes from keys must come in neighbouring registers.
    const int lane = lane_id();
    const Squares queries = swizzle(first_row() + lane % 16, lane / 16), keys = swizzle(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int col = 0; col < kDim; col += 16) {
      uint32_t q[kStrips][4], k[4];
#pragma unroll
      for (int i = 0; i < kStrips; i++) load_tiles(q[i], queries.at(shared.queries, 16 * i, col));
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        load_tiles(k, keys.at(shared.keys, key, col));
#pragma unroll
        for (int i = 0; i < kStrips; i++) {
          T::mma(scores[i].at[key / 8], q[i], k[0], k[1]);
          T::mma(scores[i].at[key / 8 + 1], q[i], k[2], k[3]);
        }
      }
    }
  }

  static DEVICE void accumulate(Strip<T, kCols> (&strips)[kStrips], const Scores<kKeys> (&scores)[kStrips], const Shared& shared) {
    const Squares values = swizzle(lane_id() % 16, lane_id() / 16) + first_col() / 64 * shared.values.kPanelBytes;
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t weights[kStrips][4], v[4];
#pragma unroll
      for (int i = 0; i < kStrips; i++) scores[i].template pack<T>(weights[i], key);
#pragma unroll
      for (int col = 0; col < kCols; col += 16) {
        load_tiles_transposed(v, values.at(shared.values, key, col));
#pragma unroll
        for (int i = 0; i < kStrips; i++) {
          T::mma(strips[i].out[col / 8], weights[i], v[0], v[1]);
          T::mma(strips[i].out[col / 8 + 1], weights[i], v[2], v[3]);
        }
      }
    }
  }

  // receive waits for a tile, and until all warps are done with the other.
  static DEVICE void receive(typename Mine::Tile& tile, const Cache& cache) {
    commit_copies();
    await_copies<0>();
    if constexpr (kBytes == 1) Mine::template widen<T>(tile, cache);
    sync_block();
  }

  static DEVICE void run(const Args& a) {
    release_next();
    Shared& shared = *shared_memory<Shared>();
    const Work work = a.work[blockIdx.y];
    const Open open(a, work);
    const int kv_head = blockIdx.x;
    int pos = work.begin / kPageSize * kPageSize;
    Mine pages = Mine::find(a.cache, work, pos);
    await_previous();

    if (first_col() == 0) {
#pragma unroll 1
      for (int i = 0; i < kStrips; i++) shared.queries.fetch_queries(a, work, kv_head, first_row() + 16 * i);
    }
    pages.fetch(shared.keys, a.cache, work, kv_head, pos, 0);

    Strip<T, kCols> strips[kStrips];
    for (; pos < work.end; pos += kKeys) {
      const Mine next = Mine::find(a.cache, work, pos + kKeys);
      receive(shared.keys, a.cache);
      pages.fetch(shared.values, a.cache, work, kv_head, pos, a.cache.values_offset);
      const float2 scales = kBytes == 1 ? pages.read_scales(a.cache, work, kv_head, pos) : float2{};
      Scores<kKeys> scores[kStrips] = {};
      score(scores, shared);

      if constexpr (kBytes == 1) Mine::keep_scales(shared.scales, scales);
      receive(shared.values, a.cache);
      pages = next;
      if (pos + kKeys < work.end) pages.fetch(shared.keys, a.cache, work, kv_head, pos + kKeys, 0);
#pragma unroll
      for (int i = 0; i < kStrips; i++) {
        if constexpr (kBytes == 1) scores[i].scale(shared.scales.keys);
      }
      if (!open.holds(pos, kKeys)) {
#pragma unroll
        for (int i = 0; i < kStrips; i++) scores[i].mask(a, work, first_row() + 16 * i, pos);
      }
#pragma unroll
      for (int i = 0; i < kStrips; i++) {
        strips[i].weigh(scores[i], a.scale_log2);
        if constexpr (kBytes == 1) scores[i].scale(shared.scales.values);
      }
#pragma unroll
      for (int i = 0; i < kStrips; i++) strips[i].rescale();
      accumulate(strips, scores, shared);
    }

    // One copy of this code serves both strips.
#pragma unroll 1
    for (int i = 0; i < kStrips && first_row() + 16 * i < work.count; i++, strips[0] = strips[kStrips - 1]) {
      if (work.splits > 1 && !strips[0].merge(a, work, kv_head, warp_id() * kStrips + i, S::kWarps * kStrips)) continue;
      strips[0].write(a, work, kv_head, first_row() + 16 * i, first_col());
    }
  }
};

EXPORT_PREFILL(Prefill)
