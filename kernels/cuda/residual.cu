// The row-by-row kernels of models that normalise what they add to the residual stream.
//
// Bound   Memory for many rows, latency for few.
// Layout  What joins the stream is fp32, as the stream is: Gemma's passes 65,504.
// Needs   Widths are multiples of 8.
// Oracle  ref.AddNormed, ref.RMSNorm, ref.Scale, ref.Gated.
#include "gate.cuh"

// AddNormed holds a row in registers, and also applies the norm of the product that follows.
template <class T, int kThreadCount>
struct AddNormed : Block<kThreadCount, 2 * kThreadCount / 32 * sizeof(float), 1024 / kThreadCount> {
  static constexpr int kPasses = 2, kWarpCount = kThreadCount / 32;
  using Values = float[kPasses][8];

  struct Args {
    float* out;
    const float *residual, *delta;  // residual may be null
    const float *norm, *gain;       // gain may be null
    Half* normed;                   // unless null, takes next_norm of out
    const float* next_norm;
    float eps, next_eps;
    int width;
  };

  template <class Visit>
  static DEVICE void each_pass(const Args& a, Visit visit) {
#pragma unroll
    for (int pass = 0; pass < kPasses; pass++) {
      const int col = (pass * kThreadCount + threadIdx.x) * 8;
      if (col < a.width) visit(pass, col);
    }
  }

  static DEVICE float inverse_rms(const Values& v, int width, float eps, float* scratch) {
    float squares = 0.f;
#pragma unroll
    for (auto& run : v) squares += sum_squares(run);
    return rsqrtf(reduce_block<kWarpCount>(squares, Sum{}, scratch) / width + eps);
  }

  static DEVICE void run(const Args& a) {
    release_next();
    Values x = {}, delta = {}, scale = {};
    each_pass(a, [&](int pass, int col) {
      load8(scale[pass], a.norm + col);
      if (a.normed) prefetch_l2(a.next_norm + col);
    });
    const float gain = a.gain ? *a.gain : 1.f;
    const int64_t row = int64_t{blockIdx.x} * a.width;
    await_previous();

    each_pass(a, [&](int pass, int col) {
      load8(delta[pass], a.delta + row + col);
      if (a.residual) load8(x[pass], a.residual + row + col);
    });
    const float inverse = inverse_rms(delta, a.width, a.eps, shared_memory<float>());
    each_pass(a, [&](int pass, int col) {
      float(&v)[8] = x[pass];
#pragma unroll
      for (int i = 0; i < 8; i++) v[i] = (v[i] + delta[pass][i] * inverse * scale[pass][i]) * gain;
      if (a.normed) load8(scale[pass], a.next_norm + col);
#pragma unroll
      for (int i = 0; i < 8; i += 4) as<float4>(a.out + row + col + i) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
    });
    if (!a.normed) return;

    const float next_inverse = inverse_rms(x, a.width, a.next_eps, shared_memory<float>() + kWarpCount);
    each_pass(a, [&](int pass, int col) {
#pragma unroll
      for (int i = 0; i < 8; i++) x[pass][i] = x[pass][i] * scale[pass][i] * next_inverse;
      store8<T>(a.normed + row + col, x[pass]);
    });
  }
};
EXPORT_KERNEL_16(add_normed_512, AddNormed, 32)
EXPORT_KERNEL_16(add_normed_4096, AddNormed, 256)
EXPORT_KERNEL_16(add_normed_8192, AddNormed, 512)

struct Scale : Block<256> {
  struct Args {
    float4* values;
    int64_t count;
    float by, cap;  // cap may be 0
  };

  static DEVICE float scaled(const Args& a, float x) {
    x *= a.by;
    return a.cap ? a.cap * tanhf(x / a.cap) + 0.f * x : x;  // the cap would hide an infinity
  }

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
    if (at >= a.count) return;
    const float4 v = a.values[at];
    a.values[at] = {scaled(a, v.x), scaled(a, v.y), scaled(a, v.z), scaled(a, v.w)};
  }
};
EXPORT_KERNEL(scale, Scale)

template <class T>
struct GateColumns : Block<64> {
  struct Args {
    Half* out;
    const Half* gates;
    const float* ups;
    int width, ups_stride;
    Gate gate;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    const int64_t row = blockIdx.x;
    for (int col = threadIdx.x * 8; col < a.width; col += kThreads * 8) {
      float v[8], up[8];
      load8<T>(v, a.gates + row * a.width + col);
      load8(up, a.ups + row * a.ups_stride + col);
#pragma unroll
      for (int i = 0; i < 8; i++) v[i] = a.gate(v[i], up[i]);
      store8<T>(a.out + row * a.width + col, v);
    }
  }
};
EXPORT_KERNEL_16(gate_columns, GateColumns)
