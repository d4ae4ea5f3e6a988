// The kernels that hand a step's rows to the CPU and take its results back. They are
// ordinary launches, so a graph replays them, and the host makes no call in between.
//
// Bound   The link to the host: its latency for few rows.
// Layout  Rows cross as fp32 in pinned memory, with no gap between them. Those that
//         only pad the step, which come last, stay behind and get zeros.
// Needs   Widths are multiples of 8.
// Oracle  The same model with all its experts on the card.
#include "common.cuh"
#include "host.cuh"

struct Mailbox {
  int errand;  // the card sets it, and the host clears it when the results are there
  int rows;
  int closed;  // the host has gone
};

// ToHost widens a run of one row.
template <class T>
struct ToHost : Block<256> {
  struct Args {
    float* out;
    const Half* in;
    const Row* rows;
    Mailbox* mailbox;
    int width, count;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    const int row = blockIdx.x, col = (blockIdx.y * kThreads + threadIdx.x) * 4;
    if (a.rows[row].slot < 0 || col >= a.width) return;
    if (col == 0 && (row + 1 == a.count || a.rows[row + 1].slot < 0)) a.mailbox->rows = row + 1;
    const int64_t at = int64_t{row} * a.width + col;
    const uint2 words = as<uint2>(a.in + at);
    const float2 low = T::unpack(words.x), high = T::unpack(words.y);
    as<float4>(a.out + at) = {low.x, low.y, high.x, high.y};
    fence_host();
  }
};
EXPORT_KERNEL_16(to_host, ToHost)

// AwaitHost sends the host on an errand, and ends when that is done.
struct AwaitHost : Block<32> {
  struct Args {
    volatile Mailbox* mailbox;
    int64_t errand;
  };

  static DEVICE void run(const Args& a) {
    await_previous();
    if (threadIdx.x != 0) return;
    fence_host();
    a.mailbox->errand = static_cast<int>(a.errand);
    while (a.mailbox->errand != 0 && a.mailbox->closed == 0) yield_to_host();
    fence_host();
  }
};
EXPORT_KERNEL(await_host, AwaitHost)

// FromHost stores or adds a run of one row. Its loads are volatile, as a cache may hold the last layer's.
template <class T>
struct FromHost : Block<256> {
  struct Args {
    void* out;
    const volatile float* in;
    const Row* rows;
    int width;
    int16_t narrows, adds;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    const int row = blockIdx.x, col = blockIdx.y * kThreads + threadIdx.x;
    if (col >= a.width) return;
    const int64_t at = int64_t{row} * a.width + col;
    const float value = a.rows[row].slot < 0 ? 0.f : a.in[at];
    if (a.narrows) {
      static_cast<Half*>(a.out)[at] = narrow<T>(value);
    } else {
      float& out = static_cast<float*>(a.out)[at];
      out = a.adds ? out + value : value;
    }
  }
};
EXPORT_KERNEL_16(from_host, FromHost)
