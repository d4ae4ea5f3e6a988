// sum_words: adds up a buffer's 32-bit words, to measure how fast the card reads memory.
//
// Bound   Memory, and nothing else.
// Work    A block takes one run of kBytes, and a thread has all its loads in flight at once.
// Needs   The buffer is a whole number of runs.
// Oracle  The same sum on the host, modulo 2^32.
#include "common.cuh"

struct SumWords : Block<256> {
  static constexpr int kLoads = 16, kBytes = kThreads * kLoads * sizeof(uint4);
  static_assert(kBytes == 64 << 10, "SumRunBytes in bandwidth.go");
  struct Args {
    uint32_t* sums;  // one for each warp
    const uint4* words;
  };

  static DEVICE void run(const Args& a) {
    await_previous();
    const uint4* from = a.words + int64_t{blockIdx.x} * kThreads * kLoads + threadIdx.x;
    uint4 loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; i++) loaded[i] = from[i * kThreads];
    uint32_t sum = 0;
#pragma unroll
    for (const uint4& v : loaded) sum += v.x + v.y + v.z + v.w;
    for (int mask = 16; mask > 0; mask /= 2) sum += shuffle_xor(sum, mask);
    if (lane_id() == 0) a.sums[int64_t{blockIdx.x} * kWarps + warp_id()] = sum;
  }
};
EXPORT_KERNEL(sum_words, SumWords)
