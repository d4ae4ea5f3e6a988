// The twin of ../../ptx_rows.cuh.
#pragma once

#include <time.h>

#include "common.cuh"

inline uint64_t nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * uint64_t{1000000000} + now.tv_nsec;
}

inline uint32_t e4m3_pair(float first, float second) {
  const Rounding e4m3 = {448.f, __float_as_uint(0x1p-6f), 20};
  return e4m3.code(first) | e4m3.code(second) << 8;
}
