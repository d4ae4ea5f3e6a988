//go:build amd64

// The kernels for AVX-512.
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif

#define KERNELS llmd_avx512
#include "avx512.h"
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
