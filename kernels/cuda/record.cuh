// One record of weights times up to 8 rows of x, of which lane 4g + t points to column 16t of row g.
// The product is the sum of the two halves of sums.
#pragma once

#include "weights.cuh"

template <class T, class Unpack>
DEVICE void multiply_chunks(float (&sums)[2][4], const Half* x, Unpack unpack) {
#pragma unroll
  for (int chunk = 0; chunk < 2; chunk++) {
    Pairs pairs;
    uint32_t inputs[8];
    unpack(pairs, chunk);
    load_words<8>(inputs, x + chunk * 64);
#pragma unroll
    for (int i = 0; i < 4; i++) multiply<T>(sums[chunk], pairs, i, inputs + 2 * i);
  }
}

template <class T, class Source>
DEVICE void multiply_record(float (&sums)[2][4], const Weights& w, const char* record, const Half* x, Source) {
  multiply_chunks<T>(sums, x, [&](Pairs& pairs, int chunk) { Source::unpack(pairs, w, record, chunk); });
}

// With one scale and zero to a record, the codes are never made weights: the tensor
// core takes off the zero, and the scale goes on its few sums. That saves a third of the instructions.
template <class T, class Code>
DEVICE void multiply_record(float (&sums)[2][4], const Weights& w, const char* record, const Half* x, Records<T, Code, true>) {
  using Source = Records<T, Code, true>;
  const Scaling s = Source::scaling(w, record, 0);
  float of_codes[4] = {}, of_zeros[4] = {};
#pragma unroll
  for (int chunk = 0; chunk < 2; chunk++) {
    Pairs pairs, zeros;
    uint32_t words[Code::kBits], inputs[8];
    Source::load_codes(words, record, chunk);
    load_words<8>(inputs, x + chunk * 64);
#pragma unroll
    for (int p = 0; p < 16; p++) pairs[p / 8][p % 8] = Code::marked(words, p), zeros[p / 8][p % 8] = Code::minus_zero(s, p);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      multiply<T>(of_codes, pairs, i, inputs + 2 * i);
      multiply<T>(of_zeros, zeros, i, inputs + 2 * i);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; i++) sums[0][i] += (of_codes[i] + of_zeros[i]) * T::unpack(s.scale[i / 2]).x;
}

// A byte that is extended by its sign and multiplied into place lacks only a mask, which halves the integer unit's work.
template <class T>
DEVICE void multiply_record(float (&sums)[2][4], const Weights& w, const char* record, const Half* x, ByteRows<T, SmallFloat<T, 4, 3>>) {
  constexpr uint32_t kStep = 1 << (T::kMantissa - 3), kMask = 0x7f * kBoth * kStep | kSigns;
  multiply_chunks<T>(sums, x, [&](Pairs& pairs, int chunk) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      uint32_t words[4];
      RowMajor<8>::load_run(words, record, chunk, row);
#pragma unroll
      for (int i = 0; i < 8; i++) pairs[row][i] = T::fma(permute(words[i / 2], 0, i % 2 ? 0xb3a2 : 0x9180) * kStep & kMask, w.unit_scale, kSigns);
    }
  });
}
