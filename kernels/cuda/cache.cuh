// One layer's pages: [page][KV head][keys, values], each kPageSize rows of head_dim.
//
// In an 8-bit cache the rows are followed by an fp32 scale for each. A code is a
// sign and a magnitude whatever its type, so the same few instructions widen any
// of them. Byte 2j + e of a run of 16 holds column 8e + j: loaded as tiles, the
// even and the odd bytes of a word are then tensor core operands, keys and values alike.
#pragma once

#include "common.cuh"

constexpr int kPageSize = 16;

struct Cache {
  char* pages;
  const int* tables;  // [slot][table_len]
  int table_len, kv_heads, head_dim;
  uint32_t stride;    // the bytes from one page to the next, which other layers may lie between
  int values_offset;  // the bytes of a page's keys, for one head
  uint32_t step;      // 8 bits: the power of two that moves a magnitude to its place in the 16-bit type,
  uint32_t gain;      // and the factor, in both halves, that then brings the largest near 2

  DEVICE const int* table(int slot) const { return tables + int64_t{slot} * table_len; }
  DEVICE char* keys(int page, int kv_head) const {
    return pages + kv_head * (2 * values_offset) + uint64_t{static_cast<uint32_t>(page)} * stride;
  }

  // spread moves the even or the odd bytes of a word into two halves, which lack only the gain.
  // Its product runs beside the integer unit, where a shift would queue for it.
  DEVICE uint32_t spread(uint32_t codes, int odd) const { return extend_bytes(codes, odd) * step & (0x7f * kBoth * step | kSigns); }

  template <class T>
  DEVICE uint32_t widen(uint32_t codes, int odd) const {
    return T::fma(spread(codes, odd), gain, kSigns);
  }
};
