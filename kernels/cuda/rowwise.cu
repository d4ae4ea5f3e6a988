// The kernels that handle each row on its own: embedding, and what comes before
// and after a large product.
//
// Bound   Memory for many rows, latency for few.
// Layout  The residual stream is fp32, so that an fp16 model's may pass 65,504.
//         All else is 16-bit.
// Needs   Widths are multiples of 8.
// Oracle  ref.RMSNorm, ref.SwiGLU.
#include "linear.cuh"
#include "ptx_rows.cuh"

// Patch writes a list of words: new page table entries, biases and token counts.
struct Patch : Block<256> {
  struct Args {
    uint32_t* words;
    const uint2* patches;  // index, value
    int count;
  };

  static DEVICE void run(const Args& a) {
    await_previous();
    const int i = blockIdx.x * kThreads + threadIdx.x;
    if (i < a.count) a.words[a.patches[i].x] = a.patches[i].y;
  }
};
EXPORT_KERNEL(patch, Patch)

// Embed opens a step. It holds back the next kernel until the last step has
// ended, which is what lets later kernels read page tables early.
template <class T>
struct Embed : Block<256> {
  struct Args {
    float* out;
    const Half* table;
    const Row* rows;
    const int* last_tokens;  // by slot, for a row whose token the host has yet to see
    uint64_t* began;         // takes the time; may be null
    int width;
    int first, tokens;  // the table's; the other tokens get zeros
  };

  static DEVICE void run(const Args& a) {
    await_previous();
    release_next();
    if (a.began && blockIdx.x + threadIdx.x == 0) *a.began = nanoseconds();
    const Row row = a.rows[blockIdx.x];
    const int token = (row.token >= 0 ? row.token : a.last_tokens[row.slot]) - a.first;
    float* out = a.out + int64_t{blockIdx.x} * a.width;
    for (int i = threadIdx.x * 8; i < a.width; i += kThreads * 8) {
      float v[8] = {};
      if (token >= 0 && token < a.tokens) load8<T>(v, a.table + int64_t{token} * a.width + i);
      as<float4>(out + i) = {v[0], v[1], v[2], v[3]};
      as<float4>(out + i + 4) = {v[4], v[5], v[6], v[7]};
    }
  }
};
EXPORT_KERNEL_16(embed, Embed)

// Copy moves a step's inputs or results between the card and pinned host memory. A copy
// engine would take longer to start, and to hand back to the kernels, than the copy takes.
struct Copy : Block<256> {
  struct Args {
    uint2* to;
    const uint2* from;
    int count;
  };

  static DEVICE void run(const Args& a) {
    const int i = blockIdx.x * kThreads + threadIdx.x;
    await_previous();
    if (i < a.count) a.to[i] = a.from[i];
  }
};
EXPORT_KERNEL(copy, Copy)

// KeepRows moves some rows to the top, in place: a thread takes its columns through them
// in order, and the rows ascend, so none is overwritten before it has moved.
struct KeepRows : Block<64> {
  struct Args {
    uint4* values;
    const int* kept;
    int count, width;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    const int col = blockIdx.x * kThreads + threadIdx.x;
    if (col >= a.width) return;
    for (int64_t row = 0; row < a.count; row++) {
      if (const int64_t from = a.kept[row]; from > row) a.values[row * a.width + col] = a.values[from * a.width + col];
    }
  }
};
EXPORT_KERNEL(keep_rows, KeepRows)

// Stamp notes the time at which all kernels before it have ended.
struct Stamp : Block<32> {
  struct Args {
    uint64_t* time;
  };

  static DEVICE void run(const Args& a) {
    await_previous();
    if (threadIdx.x == 0) *a.time = nanoseconds();
  }
};
EXPORT_KERNEL(stamp, Stamp)

// Prepare gives a block to each row of a product's inputs.
template <class T>
struct Prepare : Block<kPrepareThreads, kPrepareThreads / 32 * sizeof(float2), 2> {
  struct Args {
    Inputs in;
    void* out;
    float* scales;      // unless null, out takes 8-bit codes, and this each row's scale
    const int* gather;  // the input row of each output row; may be null
    int width, integer;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    prefetch_inputs(a.in, a.width);
    const int row = a.gather ? a.gather[blockIdx.x] : blockIdx.x;
    await_previous();
    prepare_row<T>(a.in, a.in.row(row, a.width), a.width, a.width, shared_memory<float2>(), [&](int col, float (&v)[8], float scale) {
      const int64_t at = int64_t{blockIdx.x} * a.width + col;
      if (!a.scales) {
        as<uint4>(static_cast<Half*>(a.out) + at) = narrow_inputs<T>(a.in, v, scale);
        return;
      }
      uint32_t words[2] = {};
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const uint32_t code = a.in.rounding.code(v[i]);
        words[i / 4] |= (a.integer && code > 127 ? (128 - code) & 0xff : code) << i % 4 * 8;
      }
      as<uint2>(static_cast<char*>(a.out) + at) = {words[0], words[1]};
      if (col == 0) a.scales[blockIdx.x] = scale;
    });
  }
};
EXPORT_KERNEL_16(prepare, Prepare)

// Rescale finishes a product of 8-bit codes, whose sums are int32 or bf16. A thread
// takes 8 columns through several rows, since their scales may lie far apart.
template <class T>
struct Rescale : Block<128> {
  struct Args {
    Weights w;
    Outputs out;
    const void* sums;
    const float* scales;         // of the rows of x
    const float* column_scales;  // those of w side by side; may be null
    int rows, rows_per_block, integer;
  };
  using Columns = float2[8];  // scale, bias

  static DEVICE void describe(Columns& columns, const Args& a, int col) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float scale = a.column_scales ? a.column_scales[col + i] : as<float>(a.w.at + int64_t{col + i + 1} * a.w.pitch - 4);
      columns[i] = {scale, a.out.bias ? a.out.bias[col + i] : 0.f};
    }
  }

  static DEVICE void load(float (&v)[8], const Args& a, const Columns& columns, int row, int col) {
    const int64_t at = int64_t{row} * a.w.n + col;
    if (a.integer) {
      load8(v, static_cast<const float*>(a.sums) + at);
#pragma unroll
      for (float& value : v) value = static_cast<int>(__float_as_uint(value));
    } else {
      load8<BF16>(v, static_cast<const Half*>(a.sums) + at);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = v[i] * a.scales[row] * columns[i].x + columns[i].y;
  }

  static DEVICE void run(const Args& a) {
    release_next();
    const int outputs = a.w.n >> a.out.gated(), col = (blockIdx.x * kThreads + threadIdx.x) * 8;
    if (col >= outputs) return;
    Columns own, up;
    describe(own, a, col);
    if (a.out.gated()) describe(up, a, outputs + col);
    await_previous();
    const int first = blockIdx.y * a.rows_per_block;
#pragma unroll 2
    for (int row = first; row < min(a.rows, first + a.rows_per_block); row++) {
      const int64_t at = int64_t{row} * a.out.stride + col;
      float v[8], other[8] = {};
      load(v, a, own, row, col);
      if (a.out.gated()) {
        load(other, a, up, row, outputs + col);
#pragma unroll
        for (int i = 0; i < 8; i++) v[i] = a.out.gate(v[i], other[i]);
      }
      if (a.out.gated() || a.out.kind == Output::kHalf) {
        store8<T>(static_cast<Half*>(a.out.y) + at, v);
        continue;
      }
      float* y = static_cast<float*>(a.out.y) + at;
      if (a.out.kind == Output::kAddToFloat) load8(other, y);
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        as<float4>(y + i) = {v[i] + other[i], v[i + 1] + other[i + 1], v[i + 2] + other[i + 2], v[i + 3] + other[i + 3]};
      }
    }
  }
};
EXPORT_KERNEL_16(rescale, Rescale)

// SwiGLU follows a large product; the small ones apply it themselves.
template <class T>
struct SwiGLU : Block<256> {
  struct Args {
    Half* out;
    const Half* gate_up;
    int width;  // of out
    Gate gate;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    const int col = (blockIdx.y * kThreads + threadIdx.x) * 8;
    if (col >= a.width) return;
    const int64_t row = int64_t{blockIdx.x} * a.width;
    float gate[8], up[8];
    load8<T>(gate, a.gate_up + 2 * row + col);
    load8<T>(up, a.gate_up + 2 * row + a.width + col);
#pragma unroll
    for (int i = 0; i < 8; i++) gate[i] = a.gate(gate[i], up[i]);
    store8<T>(a.out + row + col, gate);
  }
};
EXPORT_KERNEL_16(swiglu, SwiGLU)

// AddBias follows a large product, whose output is 16-bit or fp32.
template <class T>
struct AddBias : Block<256> {
  struct Args {
    void* out;
    const float* bias;
    int width, stride, is_float;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    const int col = (blockIdx.y * kThreads + threadIdx.x) * 8;
    if (col >= a.width) return;
    const int64_t at = int64_t{blockIdx.x} * a.stride + col;
    if (a.is_float) {
      for (int i = 0; i < min(8, a.width - col); i++) static_cast<float*>(a.out)[at + i] += a.bias[col + i];
      return;
    }
    float v[8], bias[8];
    load8<T>(v, static_cast<Half*>(a.out) + at);
    load8(bias, a.bias + col);
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] += bias[i];
    store8<T>(static_cast<Half*>(a.out) + at, v);
  }
};
EXPORT_KERNEL_16(add_bias, AddBias)
