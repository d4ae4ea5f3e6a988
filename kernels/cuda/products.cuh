// The one family of products, and the kernels that each source of weights exports.
#pragma once

#include "gemm.cuh"

constexpr int kWidenedBytes = kTileRows * (kRecordCols + 8) * sizeof(Half);

// Widen writes packed weights as a row-major 16-bit matrix, for cuBLASLt.
//
// Bound   Memory.
// Work    A warp owns a record.
template <class T, class Source>
struct Widen : Block<256, 8 * kWidenedBytes, 4> {
  struct Args {
    Weights w;
    Half* out;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    const int tile = blockIdx.y, record = blockIdx.x * 8 + warp_id(), top = tile * kTileRows + lane_id() / 4;
    char* copy = shared_memory<char>() + warp_id() * kWidenedBytes;
    if (record * kRecordCols >= a.w.k) return;
    Source::fetch(a.w, copy, tile, record);
    commit_copies();
    const float scales[2] = {Source::row_scale(a.w, min(top, a.w.n - 1)), Source::row_scale(a.w, min(top + 8, a.w.n - 1))};
    await_copies<0>();
    sync_warp();
    await_previous();
    Pairs w[2];
#pragma unroll
    for (int chunk = 0; chunk < 2; chunk++) Source::unpack(w[chunk], a.w, copy, chunk);

    // The weights take the record's place, and leave from there in whole lines.
    auto rows = reinterpret_cast<Half(*)[kRecordCols + 8]>(copy);
    sync_warp();
#pragma unroll
    for (int run = 0; run < 8; run++) {
      const int chunk = run / 4, lower = run / 2 % 2;
      float v[8];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float2 pair = T::unpack(w[chunk][lower][run % 2 * 4 + i]);
        v[2 * i] = pair.x * scales[lower], v[2 * i + 1] = pair.y * scales[lower];
      }
      store8<T>(&rows[lane_id() / 4 + lower * 8][chunk * 64 + lane_id() % 4 * 16 + run % 2 * 8], v);
    }
    sync_warp();
#pragma unroll
    for (int pass = 0; pass < kTileRows; pass += 2) {
      const int i = pass + lane_id() / 16, j = lane_id() % 16 * 8, row = tile * kTileRows + i, col = record * kRecordCols + j;
      if (row < a.w.n && col < a.w.k) as<uint4>(a.out + int64_t{row} * a.w.k + col) = as<uint4>(&rows[i][j]);
    }
  }
};

#define EXPORT_PRODUCTS_OF(code, type, T, Source)              \
  EXPORT_KERNEL(gemm_##code##_16_##type, Gemm<T, Source, 16>)  \
  EXPORT_KERNEL(gemm_##code##_64_##type, Gemm<T, Source, 64>)

// EXPORT_PACKED takes the name that pack.Format gives a source, and the source in terms of T.
#define EXPORT_PACKED(code, ...)                                        \
  template <class T>                                                    \
  using Source_##code = __VA_ARGS__;                                    \
  EXPORT_PRODUCTS_OF(code, bfloat16, BF16, Source_##code<BF16>)         \
  EXPORT_PRODUCTS_OF(code, float16, F16, Source_##code<F16>)            \
  EXPORT_KERNEL(widen_##code##_bfloat16, Widen<BF16, Source_##code<BF16>>) \
  EXPORT_KERNEL(widen_##code##_float16, Widen<F16, Source_##code<F16>>)
