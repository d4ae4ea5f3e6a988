//go:build amd64

// The products for AMX, a unit beside AVX-512 that multiplies whole tiles. All
// other kernels, and the products that it does not suit, are those of AVX-512.
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif

// Of the headers that it shares with the others, this file uses only parts.
#pragma GCC diagnostic ignored "-Wunused-function"

#include "avx512.h"

#include "amx_linear.h"
#include "amx_packed.h"

// The kinds that are missing here are filled in from llmd_avx512 at the start.
kernel llmd_amx[OP_KINDS] = {
    [NORM] = {count_norm_for_tiles, run_norm},
    [SPLIT] = {count_split, run_split},
    [LINEAR] = {count_linear_tiles, run_linear_tiles},
    [PREPARE] = {count_prepare, run_prepare_bytes},
    [PACKED] = {count_packed_tiles, run_packed_tiles},
};

#ifdef __clang__
#pragma clang attribute pop
#endif
