// The row-by-row kernels of models that normalise what they add to the residual stream.
//
// Bound   Memory for many rows, latency for few.
// Needs   Widths are multiples of 8.
// Oracle  ref.AddNormed, ref.Scale, ref.Gated.
#include "gate.cuh"
#include "residual.cuh"

template <class T, int kThreadCount>
struct AddNormed : Block<kThreadCount, 2 * kThreadCount / 32 * sizeof(float), 1024 / kThreadCount> {
  struct Args {
    NormedSum sum;
    Half* normed;  // takes the result of the next norm
    int width;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    a.sum.template prefetch<kThreadCount>(a.width);
    await_previous();
    a.sum.template add<kThreadCount>(blockIdx.x, a.width, a.width, true, shared_memory<float>(), [&](int col, float (&v)[8]) {
      store8<T>(a.normed + int64_t{blockIdx.x} * a.width + col, v);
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
