// The kernels on either side of an exchange between ranks.
//
// Bound   Memory for many rows, latency for few.
// Layout  Sums of many rows travel as bf16, whatever the model's type: that halves
//         the traffic, and fp16 could overflow.
// Needs   Counts of summed values are multiples of 8. Joined widths may be anything.
// Oracle  The same model on one rank.
#include "common.cuh"

// Narrow rounds a rank's share of a sum.
struct Narrow : Block<256> {
  struct Args {
    Half* out;
    const float* in;
    int64_t count;
  };

  static DEVICE void run(const Args& a) {
    await_previous();
    const int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * 8;
    if (at >= a.count) return;
    float v[8];
    load8(v, a.in + at);
    store8<BF16>(a.out + at, v);
  }
};
EXPORT_KERNEL(narrow_share, Narrow)

// WidenSum stores the ranks' sum in fp32, or adds it to the residual stream.
template <bool kAdd>
struct WidenSum : Block<256> {
  struct Args {
    float* out;
    const Half* in;
    int64_t count;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    const int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * 8;
    if (at >= a.count) return;
    float v[8];
    load8<BF16>(v, a.in + at);
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      float4& out = as<float4>(a.out + at + i);
      out = plus(kAdd ? out : float4{}, {v[i], v[i + 1], v[i + 2], v[i + 3]});
    }
  }
};
EXPORT_KERNEL(add_sum, WidenSum<true>)
EXPORT_KERNEL(widen_sum, WidenSum<false>)

// Join puts gathered pieces side by side. A block takes a run of one row of one piece.
template <class Value, bool kAdd>
struct Join : Block<256> {
  static constexpr int kRun = kThreads * 8;

  struct Args {
    Value* out;
    const Value* pieces;  // [member][piece_len], with the rows of each padded to a multiple of 8
    const int* starts;    // each member's first column, and then the whole width
    int64_t piece_len;
    int stride, runs;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    const int member = blockIdx.y / a.runs, first = blockIdx.y % a.runs * kRun;
    const int start = a.starts[member], width = a.starts[member + 1] - start;
    const Value* in = a.pieces + member * a.piece_len + int64_t{blockIdx.x} * (ceil_div(width, 8) * 8);
    Value* out = a.out + int64_t{blockIdx.x} * a.stride + start;
    await_previous();
#pragma unroll
    for (int i = 0; i < kRun; i += kThreads) {
      const int col = first + i + threadIdx.x;
      if (col < width) out[col] = kAdd ? out[col] + in[col] : in[col];
    }
  }
};
EXPORT_KERNEL(join_halves, Join<Half, false>)
EXPORT_KERNEL(join_floats, Join<float, false>)
EXPORT_KERNEL(join_adding, Join<float, true>)
