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
// gets only one run of that chunk of x, so each sum lies in one group, and takes its scale and zero afterwards.
template <class T, int kBits, bool kUsual>
struct Lone<T, Records<T, Integer<T, kBits>, kUsual>> {
  using Code = Integer<T, kBits>;
  using Source = Records<T, Code, kUsual>;
  // A byte overflows bf16's mantissa under any mark, but alone it is a multiple of 2^-133. x is then lifted by 2^64, to keep the sums normal.
  static constexpr bool kBare = kBits > T::kMantissa;
  static constexpr uint32_t kLift = ((T::kBias + 64u) << T::kMantissa) * kBoth;
  static constexpr float kGain = kBare ? 0x1p69f : 1.f;

  float2 sums = {};
  uint32_t inputs[8] = {};  // three lanes in four keep these zeros

  // run_of pairs the chunks' runs so that they lie in different banks.
  static DEVICE int run_of(int t, int chunk) { return chunk * 64 + (t ^ chunk) * 16; }

  DEVICE void add(const Weights& w, const char* record, const Half* x) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    const Half* run = x + run_of(g / 2, g % 2);
    if ((g / 2 ^ g % 2) == t) load_words<8>(inputs, run);

    // Here a column's four lanes share its run. The upper rows get the middle code's product, negated, and the lower the sum of x.
    float plain[4] = {}, of_codes[2][4] = {};
    const uint2 quarter = as<uint2>(run + 4 * t);
    auto middle = [&](int p) { return kBare ? Code::power(0) | kSigns : Code::minus_zero(plain_scaling<Code>(w), p); };
    T::mma(plain, {middle(2 * t), Code::kOne, middle(2 * t + 1), Code::kOne}, quarter.x, quarter.y);

    uint32_t lifted[8];
#pragma unroll
    for (int i = 0; i < 8; i++) lifted[i] = kBare ? T::fma(inputs[i], kLift, kSigns) : inputs[i];
#pragma unroll
    for (int chunk = 0; chunk < 2; chunk++) {
      Pairs pairs;
      uint32_t words[kBits];
      Source::load_codes(words, record, chunk);
#pragma unroll
      for (int p = 0; p < 16; p++) pairs[p / 8][p % 8] = kBare ? permute(words[p * kBits / 16], 0, p % 2 ? 0x4341 : 0x4240) : Code::marked(words, p);
#pragma unroll
      for (int i = 0; i < 4; i++) multiply<T>(of_codes[chunk], pairs, i, lifted + 2 * i);
    }

    const int shift = kUsual ? 7 : w.group_shift, scale_bytes = kUsual ? 2 : w.scale_bytes, zero_bytes = kUsual ? 1 : w.zero_bytes;
    const char *scales = record + 2 * Source::kChunkBytes, *zeros = scales + (kRecordCols >> shift) * kTileRows * scale_bytes;
#pragma unroll
    for (int chunk = 0; chunk < 2; chunk++) {
      const int pair = (run_of(t, chunk) >> shift) * 8 + g;
      const float2 scale = T::unpack(scale_bytes ? as<uint32_t>(scales + 4 * pair) : w.unit_scale);
      float2 offset = T::unpack(zero_bytes == 2 ? as<uint32_t>(zeros + 4 * pair) : 0);
      if (zero_bytes == 1) {
        const uint32_t bytes = as<uint16_t>(zeros + 2 * pair);
        offset = {scale.x * under_middle(permute(bytes, kWhole, 0x7650)), scale.y * under_middle(permute(bytes, kWhole, 0x7651))};
      }
      sums.x += scale.x * (of_codes[chunk][chunk] * kGain + plain[chunk]) + offset.x * plain[2 + chunk];
      sums.y += scale.y * (of_codes[chunk][2 + chunk] * kGain + plain[chunk]) + offset.y * plain[2 + chunk];
    }
  }

  // kWhole is the float 2^23, whose last place is 1.
  static constexpr uint32_t kWhole = 0x4b000000;
  static DEVICE float under_middle(uint32_t zero) { return __uint_as_float(kWhole + (1 << (kBits - 1))) - __uint_as_float(zero); }

  DEVICE float2 total() const { return {reduce_lanes<4>(sums.x, Sum{}), reduce_lanes<4>(sums.y, Sum{})}; }
};

// With one scale and zero to a record, a column may mix runs: it gets the same quarter of each run of a chunk. One load then
// brings all of x, and one product takes off the zeros. The tensor core sees mostly 0, which keeps a card below its power limit.
template <class T>
struct Lone<T, Records<T, Integer<T, 4>, true>> {
  using Code = Integer<T, 4>;
  using Source = Records<T, Code, true>;
  float2 sums = {};

  // quarter_of pairs the chunks' quarters so that they lie in different banks.
  static DEVICE int quarter_of(int t, int chunk) { return t ^ 2 * chunk; }

  DEVICE void add(const Weights& w, const char* record, const Half* x) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    const uint2 own = as<uint2>(x + (g % 2 * 64 + t * 16 + quarter_of(g / 2, g % 2) * 4));
    const Scaling s = Source::scaling(w, record, 0);
    float of_zeros[4] = {};
    T::mma(of_zeros, {Code::minus_zero(s, 0), Code::minus_zero(s, 8), Code::minus_zero(s, 1), Code::minus_zero(s, 9)}, own.x, own.y);
    float2 both = {};
#pragma unroll
    for (int chunk = 0; chunk < 2; chunk++) {
      Pairs pairs;
      uint32_t words[4];
      Source::load_codes(words, record, chunk);
#pragma unroll
      for (int p = 0; p < 16; p++) pairs[p / 8][p % 8] = Code::marked(words, p);
      float part[4] = {of_zeros[0], of_zeros[1], of_zeros[2], of_zeros[3]};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        // A product chooses here, as the integer unit is busy.
        const uint32_t taken = g / 2 == quarter_of(i, chunk) ? Code::kOne : 0;
        const uint32_t inputs[2] = {T::fma(own.x, taken, kSigns), T::fma(own.y, taken, kSigns)};
        multiply<T>(part, pairs, i, inputs);
      }
      both = chunk ? float2{both.x + part[1], both.y + part[3]} : float2{part[0], part[2]};
    }
    const float2 scale = T::unpack(as<uint32_t>(record + 2 * Source::kChunkBytes + 4 * g));
    sums = {sums.x + scale.x * both.x, sums.y + scale.y * both.y};
  }

  DEVICE float2 total() const { return {reduce_lanes<4>(sums.x, Sum{}), reduce_lanes<4>(sums.y, Sum{})}; }
};
