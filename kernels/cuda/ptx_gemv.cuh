// The PTX that only gemv needs. Like ptx.cuh, it has a twin.
#pragma once

#include "ptx.cuh"

// EXPORT_WITHIN is EXPORT_KERNEL with a limit on each thread's registers.
#define EXPORT_WITHIN(registers, name, Kernel)                                                                   \
  extern "C" {                                                                                                   \
  __device__ int name##_info[3] = {Kernel::kThreads, Kernel::kSharedBytes, sizeof(Kernel::Args)};                \
  __global__ void __maxnreg__(registers) name(const __grid_constant__ Kernel::Args args) { Kernel::run(args); }  \
  }

// The calls below make a barrier between blocks that are all resident. One thread of
// a block makes them, and sync_block around them extends their order to the others.

// count_in publishes the block's writes. The counter is zero again after that many calls in all.
DEVICE void count_in(uint32_t* counter, uint32_t calls) {
  asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"(calls - 1) : "memory");
}

// count_out is a call that publishes nothing, and so waits for nothing.
DEVICE void count_out(uint32_t* counter, uint32_t calls) {
  asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"(calls - 1) : "memory");
}

DEVICE void await_count(const uint32_t* counter, uint32_t least) {
  for (uint32_t now = 0; now < least;) asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
}
