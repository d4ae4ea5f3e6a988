// The PTX that only row-wise kernels need. Like ptx.cuh, it has a twin.
#pragma once

#include "ptx.cuh"

// nanoseconds reads a clock that all SMs share.
DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

// e4m3_pair rounds two values to the nearest finite codes, the first in the low byte.
// Cards before Ada have no such instruction, and round no inputs to fp8.
DEVICE uint32_t e4m3_pair(float first, float second) {
  uint16_t pair = 0;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
#else
  __trap();
#endif
  return pair;
}
