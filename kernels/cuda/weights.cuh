// How weights reach the tensor cores. kernels/pack writes what this reads.
//
// A record is 16 rows by 128 columns, and the unit that is copied to shared
// memory. Each half of it is a chunk, of which lane 4g + t widens rows g and
// g + 8 at columns 16t to 16t + 15. A dot product does not mind the order of k,
// so a lane feeds the tensor core those columns, and the same ones of x.
//
// A source of weights has
//   record_bytes  its size in shared memory, as a constant where that is possible
//   fetch         one warp starts to copy a record, if it is wanted
//   unpack        a lane's share of a chunk, as pairs of 16-bit weights
//   row_scale     the fp32 factor that a row's sums still lack
#pragma once

#include "common.cuh"

constexpr int kTileRows = 16, kRecordCols = 128;

// Weights describes a matrix of n rows and k columns; see pack.Format.
struct Weights {
  const char* at;
  int n, k;
  int pitch;         // from one row to the next, or one tile of records to the next
  int record_bytes;  // in shared memory
  int group_shift;   // log2 of the columns of a record that share a scale
  int scale_bytes;   // 2; 1 for E5M3, which counts from scale_base; 0 where all are unit_scale
  int zero_bytes;    // 1; 2 for an offset to add; 0 where all are the middle code
  uint32_t unit_scale, scale_base;
  uint32_t table[2][4];  // the low bytes of 16 values, then the high bytes
};

using Pairs = uint32_t[2][8];  // [row g, row g + 8][columns 2i and 2i + 1]

// Scaling holds, for each row of Pairs and in both halves, what makes a code a weight.
struct Scaling {
  uint32_t scale[2], zero[2], offset[2];
};

template <int kWords>
DEVICE void load_words(uint32_t* to, const void* from) {
#pragma unroll
  for (int i = 0; i < kWords / 4; i++) {
    const uint4 v = static_cast<const uint4*>(from)[i];
    to[4 * i] = v.x, to[4 * i + 1] = v.y, to[4 * i + 2] = v.z, to[4 * i + 3] = v.w;
  }
}

// multiply adds a quarter of a chunk times 8 rows of x, of which a lane has those 4 columns of row g.
template <class T>
DEVICE void multiply(float (&sums)[4], const Pairs& w, int quarter, const uint32_t* x) {
  const int i = 2 * quarter;
  T::mma(sums, {w[0][i], w[1][i], w[0][i + 1], w[1][i + 1]}, x[0], x[1]);
}

// The low halves of a lane's words are a stream of its even codes, and the high
// halves of its odd ones. field moves pair p to bit `to` of each half, and adds marks.
template <int kBits>
DEVICE uint32_t field(const uint32_t (&words)[kBits], int p, int to, uint32_t marks) {
  const int word = p * kBits / 16, from = p * kBits % 16, have = min(kBits, 16 - from);
  const uint32_t moved = from > to ? words[word] >> (from - to) : words[word] << (to - from);
  const uint32_t first = and_or(moved, (((1 << have) - 1) << to) * kBoth, marks);
  if (have == kBits) return first;
  return and_or(words[word + 1] << (to + have), (((1 << (kBits - have)) - 1) << (to + have)) * kBoth, first);
}

// An integer dropped into the mantissa of a power of two needs no conversion:
// subtracting the zero point, dropped in likewise, leaves the exact difference.
template <class T, int kWidth>
struct Integer {
  static constexpr int kBits = kWidth;
  static constexpr bool kHasZero = true;
  static constexpr uint32_t kOne = (T::kBias << T::kMantissa) * kBoth;

  // Codes that fit in a mantissa together share one shift, each under the power that makes its last bit 1.
  static DEVICE int place(int p) { return kBits == 2 || kBits == 4 ? p * kBits % (T::kMantissa >= 8 ? 8 : 4) : 0; }
  static DEVICE uint32_t power(int p) { return ((T::kBias + T::kMantissa - place(p)) << T::kMantissa) * kBoth; }

  // In bf16 an eighth bit overflows the mantissa, so it chooses between subtracting 128 and 256.
  static DEVICE uint32_t exact(uint32_t bits) {
    if (kBits <= T::kMantissa) return bits;
    return T::fma(bits & ~(0x80 * kBoth), kOne, and_or(~bits, 0x80 * kBoth, power(0) | kSigns));
  }

  static DEVICE uint32_t marked(const uint32_t (&words)[kBits], int p) { return exact(field(words, p, place(p), power(p))); }

  static DEVICE uint32_t minus_zero(const Scaling& s, int p) {
    if (kBits > T::kMantissa) return exact(s.zero[p / 8] | power(p)) ^ kSigns;
    return (s.zero[p / 8] << place(p)) + (power(p) | kSigns);
  }

  static DEVICE void decode(Pairs& out, const uint32_t (&words)[kBits], const Scaling& s, const Weights&) {
#pragma unroll
    for (int p = 0; p < 16; p++) {
      out[p / 8][p % 8] = T::fma(T::fma(marked(words, p), kOne, minus_zero(s, p)), s.scale[p / 8], s.offset[p / 8]);
    }
  }
};

// A small float moved into the wider type's fields lacks only the difference of
// their biases, which its scale includes.
template <class T, int kExponent, int kMantissa>
struct SmallFloat {
  static constexpr int kBits = 1 + kExponent + kMantissa, kTo = T::kMantissa - kMantissa;
  static constexpr bool kHasZero = false;
  static constexpr uint32_t kSign = 1 << (kTo + kBits - 1);

  static DEVICE void decode(Pairs& out, const uint32_t (&words)[kBits], const Scaling& s, const Weights&) {
#pragma unroll
    for (int p = 0; p < 16; p++) {
      const uint32_t carried = field(words, p, kTo, 0) + (0x8000 - kSign) * kBoth;  // the sign, to the top
      out[p / 8][p % 8] = T::fma(carried & (0x8000 | (kSign - 1)) * kBoth, s.scale[p / 8], kSigns);
    }
  }
};

// Table looks up four codes at a time with byte permutes, so its codes keep their order.
template <class T>
struct Table {
  static constexpr int kBits = 4;
  static constexpr bool kHasZero = false;

  static DEVICE void decode(Pairs& out, const uint32_t (&words)[kBits], const Scaling& s, const Weights& w) {
#pragma unroll
    for (int quad = 0; quad < 8; quad++) {
      const int row = quad / 4, shift = quad % 2 * 16;
      const uint32_t entry = (words[quad / 2] & 0x77777777) >> shift;
      const uint32_t upper = and_or(words[quad / 2] >> 1, 0x44444444, 0x32103210) >> shift;
      uint32_t bytes[2];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const uint32_t* t = w.table[i];
        bytes[i] = permute(permute(t[0], t[1], entry), permute(t[2], t[3], entry), upper);
      }
      out[row][quad % 4 * 2] = T::fma(permute(bytes[0], bytes[1], 0x5140), s.scale[row], kSigns);
      out[row][quad % 4 * 2 + 1] = T::fma(permute(bytes[0], bytes[1], 0x7362), s.scale[row], kSigns);
    }
  }
};

template <class Code>
DEVICE Scaling plain_scaling(const Weights& w) {
  constexpr uint32_t kMiddle = (1 << (Code::kBits - 1)) * kBoth;
  return {{w.unit_scale, w.unit_scale}, {kMiddle, kMiddle}, {0, 0}};
}

// Records lie in memory as the lanes want them, each followed by its scales and
// zeros, so a warp reads one contiguous stream. A tile ends with its row scales.
// kUsual fixes AWQ's and GPTQ's one scale and zero to a record, which spares
// instructions where they, not memory, would set the pace.
template <class T, class Code, bool kUsual = false>
struct Records {
  static constexpr int kBits = Code::kBits, kChunkBytes = 128 * kBits;

  static DEVICE int record_bytes(const Weights& w) { return kUsual ? 2 * kChunkBytes + 3 * kTileRows : w.record_bytes; }

  static DEVICE void fetch(const Weights& w, char* to, int tile, int record, bool wanted = true) {
    const int first = lane_id() * 16;
    const char* from = w.at + int64_t{tile} * w.pitch + static_cast<uint32_t>(record * record_bytes(w) + first);
#pragma unroll
    for (int at = 0; at < 2 * kChunkBytes + 512; at += 512) {
      copy_async_if(wanted && (at + 512 <= 2 * kChunkBytes || at + first < record_bytes(w)), to + first + at, from + at, true);
    }
  }

  static DEVICE void spread(uint32_t (&to)[2], uint32_t pair) {
    to[0] = permute(pair, 0, 0x1010), to[1] = permute(pair, 0, 0x3232);
  }
  static DEVICE void spread_bytes(uint32_t (&to)[2], uint32_t pair) {
    to[0] = permute(pair, 0, 0x4040), to[1] = permute(pair, 0, 0x4141);
  }

  static DEVICE Scaling scaling(const Weights& w, const char* record, int chunk) {
    const char* scales = record + 2 * kChunkBytes;
    const int shift = kUsual ? 7 : w.group_shift;
    const int scale_bytes = kUsual ? 2 : w.scale_bytes, zero_bytes = kUsual ? 1 : w.zero_bytes;
    const int pair = ((chunk * 64 + lane_id() % 4 * 16) >> shift) * 8 + lane_id() / 4;
    Scaling s = plain_scaling<Code>(w);
    if (scale_bytes == 2) spread(s.scale, as<uint32_t>(scales + 4 * pair));
    if (Code::kHasZero) {
      const char* zeros = scales + (kRecordCols >> shift) * kTileRows * scale_bytes;
      if (zero_bytes == 1) spread_bytes(s.zero, as<uint16_t>(zeros + 2 * pair));
      if (zero_bytes == 2) spread(s.offset, as<uint32_t>(zeros + 4 * pair));
    } else if (scale_bytes == 1) {
      spread(s.scale, (permute(as<uint16_t>(scales + 2 * pair), 0, 0x4140) << (T::kMantissa - 3)) + w.scale_base);
    }
    return s;
  }

  static DEVICE void load_codes(uint32_t (&words)[kBits], const char* record, int chunk) {
    const char* codes = record + chunk * kChunkBytes;
#pragma unroll
    for (int i = 0; i + 4 <= kBits; i += 4) load_words<4>(words + i, codes + 128 * i + 16 * lane_id());
#pragma unroll
    for (int i = kBits / 4 * 4; i < kBits; i++) words[i] = as<uint32_t>(codes + 128 * i + 4 * lane_id());
  }

  static DEVICE void unpack(Pairs& out, const Weights& w, const char* record, int chunk) {
    uint32_t words[kBits];
    load_codes(words, record, chunk);
    Code::decode(out, words, scaling(w, record, chunk), w);
  }

  static DEVICE const float* row_scales(const Weights& w, int tile) { return &as<float>(w.at + int64_t{tile + 1} * w.pitch) - kTileRows; }
  static DEVICE float row_scale(const Weights& w, int row) { return row_scales(w, row / kTileRows)[row % kTileRows]; }
};

// RowMajor weights are shared with cuBLASLt.
template <int kWidth>
struct RowMajor {
  static constexpr int kBits = kWidth, kRowBytes = kRecordCols * kBits / 8;

  static DEVICE int record_bytes(const Weights&) { return kTileRows * kRowBytes; }

  // place swaps pieces of the odd rows, which spreads the lanes over all banks of shared memory.
  static DEVICE int place(int row, int byte) { return row * kRowBytes + (byte ^ row % 2 * (kBits == 8 ? 64 : 16)); }

  static DEVICE void fetch(const Weights& w, char* to, int tile, int record, bool wanted = true) {
    constexpr int kLanes = kRowBytes / 16, kAtOnce = 32 / kLanes;
    const int byte = lane_id() % kLanes * 16, first = lane_id() / kLanes, last = w.n - 1 - tile * kTileRows;
    const bool valid = record * kRowBytes + byte < w.k * (kBits / 8);
    const char* from = w.at + int64_t{tile} * kTileRows * w.pitch + (valid ? record * kRowBytes + byte : 0);
#pragma unroll
    for (int row = 0; row < kTileRows; row += kAtOnce) {
      copy_async_if(wanted, to + place(first, byte) + row * kRowBytes, from + min(first + row, last) * w.pitch, valid);
    }
  }

  static DEVICE void load_run(uint32_t* to, const char* record, int chunk, int row) {
    const int first = (chunk * 64 + lane_id() % 4 * 16) * (kBits / 8);
#pragma unroll
    for (int i = 0; i < kBits / 8; i++) load_words<4>(to + 4 * i, record + place(lane_id() / 4 + 8 * row, first + 16 * i));
  }
};

template <class T>
struct Dense : RowMajor<16> {
  static DEVICE void unpack(Pairs& out, const Weights&, const char* record, int chunk) {
    load_run(out[0], record, chunk, 0);
    load_run(out[1], record, chunk, 1);
  }
  static DEVICE float row_scale(const Weights&, int) { return 1.f; }
};

// ByteRows suit the 8-bit tensor cores: integers are signed, and a row ends with its scale.
template <class T, class Code>
struct ByteRows : RowMajor<8> {
  static DEVICE void unpack(Pairs& out, const Weights& w, const char* record, int chunk) {
    uint32_t words[8];
    load_run(words, record, chunk, 0);
    load_run(words + 4, record, chunk, 1);
#pragma unroll
    for (uint32_t& word : words) word = permute(word, 0, 0x3120) ^ (Code::kHasZero ? 0x80808080 : 0);
    Code::decode(out, words, plain_scaling<Code>(w), w);
  }
  static DEVICE float row_scale(const Weights& w, int row) { return as<float>(w.at + int64_t{row + 1} * w.pitch - 4); }
};
