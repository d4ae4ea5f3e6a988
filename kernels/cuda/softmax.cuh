// One warp's online softmax over pages, for up to kHeads query heads of one token.
//
// Keys and values are the tensor cores' 16 rows, and heads their 8 columns, which takes half
// the products and half the registers of the other way round. Lane 4g + t has the scores
// of keys g and g + 8, and the sums of columns g and g + 8 of each 16, for heads 2t and 2t + 1.
#pragma once

#include "cache.cuh"

constexpr int kHeads = 8;

// Tile is a page's keys or values in shared memory, with kBytes to a value. Its rows
// are padded by 16 bytes, which spreads them over all banks.
template <int kDim, int kBytes>
struct Tile {
  char rows[kPageSize][kDim * kBytes + 16];
};

template <int kDim>
struct Tile<kDim, 1> {
  char rows[kPageSize][kDim + 16];
  float scales[kPageSize];
};

// Rows are those of a page in [begin, end), which may reach past it on either side.
struct Rows {
  int begin, end;

  DEVICE bool whole() const { return begin <= 0 && end >= kPageSize; }
  DEVICE uint32_t bits() const { return ((1u << min(end, kPageSize)) - 1) & ~0u << max(begin, 0); }
};

template <bool kWhole, int kDim, int kBytes>
DEVICE void fetch_rows(Tile<kDim, kBytes>& to, const char* from, uint32_t row_bytes, uint32_t rows) {
  constexpr int kRowBytes = kDim * kBytes, kLanes = kRowBytes < 512 ? kRowBytes / 16 : 32;
  const uint32_t first_row = lane_id() / kLanes, first_byte = lane_id() % kLanes * 16;
  const char* at = from + (kWhole ? 16u * lane_id() : first_row * row_bytes + first_byte);
  if constexpr (kBytes == 1) {
    if (lane_id() < 4) copy_async(&to.scales[4 * lane_id()], from + 16u * lane_id() + kPageSize * row_bytes, true);
  }
#pragma unroll
  for (int byte = 0; byte < kRowBytes; byte += 512) {
    const uint32_t wanted = first_byte + byte < row_bytes ? rows >> first_row : 0;
#pragma unroll
    for (int row = 0; row < kPageSize; row += 32 / kLanes) {
      copy_async(&to.rows[first_row + row][first_byte + byte], at + byte + uint64_t{row_bytes} * row, kWhole || wanted >> row & 1);
    }
  }
}

// fetch_tile has a warp start to copy some rows of a page's keys or values. The other rows, and the
// columns from dim on, are zeros: a page may hold NaN there, which a weight of 0 would not hide.
// A whole tile takes half the instructions, of which an 8-bit cache has few to spare.
template <int kDim, int kBytes>
DEVICE void fetch_tile(Tile<kDim, kBytes>& to, const char* from, int dim, Rows rows) {
  if (dim == kDim && rows.whole()) return fetch_rows<true>(to, from, kDim * kBytes, 0);
  fetch_rows<false>(to, from, dim * kBytes, rows.bits());
}

template <class T, int kDim, int kBytes>
struct TokenSoftmax {
  static constexpr int kSquares = 2 / kBytes;  // of 16 x 16, in one load
  // 8-bit codes enter the products without their gain. In bf16 they are then so small
  // that what they multiply is lifted, to keep the sums normal.
  static constexpr float kLift = kBytes == 1 && T::kBias == 127 ? 0x1p64f : 1.f;
  // Those weights also have the range to pass 1, which spares most raises, and are rounded with their scales anyway.
  static constexpr float kSlack = kLift == 1.f ? 0.f : 8.f;

  // Share is what a warp leaves: for each head its weighted sums, and after them best and total.
  using Share = float[kHeads][kDim + 4];

  uint32_t queries[kDim / 16][2];
  float sums[kDim / 16][4] = {};
  float best[2] = {-kInfinity, -kInfinity};  // the largest score so far, less at most kSlack, as log2 of a weight
  float total[2] = {};                       // this lane's part of the sum of weights

  // gain is what products with the cache lack.
  static DEVICE float gain(const Cache& cache) { return kBytes == 1 ? T::unpack(cache.gain).x / kLift : 1.f; }

  // Lane i points to column 0 of head i % 8.
  DEVICE explicit TokenSoftmax(const char* query) {
#pragma unroll
    for (int square = 0; square < kDim / 16; square += 2) {
      uint32_t words[4];
      load_tiles(words, query + square * 32 + lane_id() / 8 * 16);
#pragma unroll
      for (int i = 0; i < 4; i++) queries[square + i / 2][i % 2] = kLift == 1.f ? words[i] : T::fma(words[i], T::pack(kLift, kLift), kSigns);
    }
  }

  // each_square visits a tile's squares as left operands, with keys as rows or, if kTransposed, as columns.
  template <bool kTransposed, class Visit>
  static DEVICE void each_square(const Cache& cache, const Tile<kDim, kBytes>& tile, Visit visit) {
    const int lane = lane_id();
    const char* row = kTransposed && kBytes == 2 ? &tile.rows[lane % 8 + lane / 16 * 8][lane / 8 % 2 * 16] : &tile.rows[lane % 16][lane / 16 * 16];
#pragma unroll
    for (int load = 0; load < kDim * kBytes / 32; load++) {
      uint32_t words[4];
      kTransposed ? load_tiles_transposed(words, row + 32 * load) : load_tiles(words, row + 32 * load);
#pragma unroll
      for (int square = 0; square < kSquares; square++) {
        uint32_t operand[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          operand[i] = kBytes == 2 ? words[i] : cache.spread(words[2 * square + (kTransposed ? i / 2 : i % 2)], kTransposed ? i % 2 : i / 2);
        }
        visit(load * kSquares + square, operand);
      }
    }
  }

  static DEVICE float scale_of(const Tile<kDim, kBytes>& tile, int key) {
    if constexpr (kBytes == 1) return tile.scales[key];
    return 1.f;
  }

  // weigh gives the weights of the keys in rows, and 0 for the others.
  DEVICE void weigh(float (&weights)[4], const Cache& cache, const Tile<kDim, kBytes>& keys, float scale_log2, Rows rows) {
    float scores[2][4] = {};
    each_square<false>(cache, keys, [&](int i, const uint32_t (&square)[4]) { T::mma(scores[i % 2], square, queries[i][0], queries[i][1]); });
    const int first_key = lane_id() / 4;
#pragma unroll
    for (int i = 0; i < 4; i++) weights[i] = (scores[0][i] + scores[1][i]) * (gain(cache) * scale_log2) * scale_of(keys, first_key + i / 2 * 8);
    if (!rows.whole()) {
#pragma unroll
      for (int i = 0; i < 4; i++) weights[i] = rows.bits() >> (first_key + i / 2 * 8) & 1 ? weights[i] : -kInfinity;
    }
    const bool higher = fmaxf(weights[0], weights[2]) > best[0] + kSlack || fmaxf(weights[1], weights[3]) > best[1] + kSlack;
    if (any_lane(higher)) raise(weights);
#pragma unroll
    for (int i = 0; i < 4; i++) total[i % 2] += weights[i] = fast_exp2(weights[i] - best[i % 2]);
  }

  // raise takes up new largest scores, which few pages of a long sequence have.
  DEVICE void raise(const float (&scores)[4]) {
#pragma unroll
    for (int head = 0; head < 2; head++) {
      const float top = over_keys(fmaxf(best[head], fmaxf(scores[head], scores[head + 2])), Max{});
      const float shrink = fast_exp2(best[head] - top);
      best[head] = top;
      total[head] *= shrink;
#pragma unroll
      for (auto& sum : sums) sum[head] *= shrink, sum[head + 2] *= shrink;
    }
  }

  DEVICE void add(const float (&weights)[4], const Cache& cache, const Tile<kDim, kBytes>& values) {
    uint32_t pairs[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const float first = weights[2 * i], second = weights[2 * i + 1];
      // The scale of a row outside the range may be NaN.
      const float scale = kBytes == 2 ? 1.f : first + second == 0.f ? 0.f : scale_of(values, lane_id() / 4 + 8 * i) * kLift;
      pairs[i] = transposed(T::pack(first * scale, second * scale));
    }
    each_square<true>(cache, values, [&](int i, const uint32_t (&square)[4]) { T::mma(sums[i], square, pairs[0], pairs[1]); });
  }

  template <class Combine>
  static DEVICE float over_keys(float value, Combine combine) {
#pragma unroll
    for (int mask = 4; mask < 32; mask *= 2) value = combine(value, shuffle_xor(value, mask));
    return value;
  }

  DEVICE void store(Share& to) const {
#pragma unroll
    for (int head = 0; head < 2; head++) {
      const float all = over_keys(total[head], Sum{});
      float* row = to[lane_id() % 4 * 2 + head];
#pragma unroll
      for (int i = 0; i < kDim / 8; i++) row[8 * i + lane_id() / 4] = sums[i / 2][i % 2 * 2 + head];
      if (lane_id() < 4) as<float2>(row + kDim) = {best[head], all};
    }
  }
};
