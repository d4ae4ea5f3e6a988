// One record of weights times a lone row of x.
#pragma once

#include "record.cuh"

// Lone sums records. Any source can have its weights widened, and give every column of the tensor core the same row.
template <class T, class Source>
struct Lone {
  float sums[2][4] = {};

  DEVICE void add(const Weights& w, const char* record, const Half* x) { multiply_record<T>(sums, w, record, x + lane_id() % 4 * 16, Source{}); }

  // total gives lane 4g + t rows g and g + 8.
  DEVICE float2 total() const { return {sums[0][0] + sums[1][0], sums[0][2] + sums[1][2]}; }
};

// Integer codes are never made weights, which halves the instructions. Column 2t + chunk of the tensor core
// gets only run t of that chunk of x, so each sum lies in one group, and takes its scale and zero afterwards.
template <class T, int kBits, bool kUsual>
struct Lone<T, Records<T, Integer<T, kBits>, kUsual>> {
  using Code = Integer<T, kBits>;
  using Source = Records<T, Code, kUsual>;
  float2 sums = {};

  DEVICE void add(const Weights& w, const char* record, const Half* x) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    uint32_t inputs[8] = {};
    if (g / 2 == t) load_words<8>(inputs, x + g % 2 * 64 + t * 16);

    // The upper rows of plain get the middle code's product, negated, and the lower the sum of x.
    float of_codes[2][4] = {}, plain[4] = {};
    Pairs pairs;
#pragma unroll
    for (int p = 0; p < 8; p++) pairs[0][p] = Code::minus_zero(plain_scaling<Code>(w), p), pairs[1][p] = Code::kOne;
#pragma unroll
    for (int i = 0; i < 4; i++) multiply<T>(plain, pairs, i, inputs + 2 * i);
#pragma unroll
    for (int chunk = 0; chunk < 2; chunk++) {
      uint32_t words[kBits];
      Source::load_codes(words, record, chunk);
#pragma unroll
      for (int p = 0; p < 16; p++) pairs[p / 8][p % 8] = Code::marked(words, p);
#pragma unroll
      for (int i = 0; i < 4; i++) multiply<T>(of_codes[chunk], pairs, i, inputs + 2 * i);
    }

    const int shift = kUsual ? 7 : w.group_shift, scale_bytes = kUsual ? 2 : w.scale_bytes, zero_bytes = kUsual ? 1 : w.zero_bytes;
    const char *scales = record + 2 * Source::kChunkBytes, *zeros = scales + (kRecordCols >> shift) * kTileRows * scale_bytes;
#pragma unroll
    for (int chunk = 0; chunk < 2; chunk++) {
      const int pair = ((chunk * 64 + t * 16) >> shift) * 8 + g;
      const float2 scale = T::unpack(scale_bytes ? as<uint32_t>(scales + 4 * pair) : w.unit_scale);
      float2 offset = T::unpack(zero_bytes == 2 ? as<uint32_t>(zeros + 4 * pair) : 0);
      if (zero_bytes == 1) {
        const uint32_t bytes = as<uint16_t>(zeros + 2 * pair);
        offset = {scale.x * under_middle(permute(bytes, kWhole, 0x7650)), scale.y * under_middle(permute(bytes, kWhole, 0x7651))};
      }
      sums.x += scale.x * (of_codes[chunk][chunk] + plain[chunk]) + offset.x * plain[2 + chunk];
      sums.y += scale.y * (of_codes[chunk][2 + chunk] + plain[chunk]) + offset.y * plain[2 + chunk];
    }
  }

  // kWhole is the float 2^23, whose last place is 1.
  static constexpr uint32_t kWhole = 0x4b000000;
  static DEVICE float under_middle(uint32_t zero) { return __uint_as_float(kWhole + (1 << (kBits - 1))) - __uint_as_float(zero); }

  DEVICE float2 total() const { return {reduce_lanes<4>(sums.x, Sum{}), reduce_lanes<4>(sums.y, Sum{})}; }
};
