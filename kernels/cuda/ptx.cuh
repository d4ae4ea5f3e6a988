// All inline PTX and warp intrinsics. emu/twin/ptx.cuh is the same interface in
// plain C++, so a kernel that uses nothing else also runs on the CPU.
#pragma once

#include <stdint.h>

#define DEVICE __device__ __forceinline__

// EXPORT_KERNEL names an instance of a kernel struct. Its launcher reads the
// block's size and shared memory from NAME_info, and checks the arguments' size.
#define EXPORT_KERNEL(name, ...)                                                                    \
  extern "C" {                                                                                      \
  __device__ int name##_info[3] = {__VA_ARGS__::kThreads, __VA_ARGS__::kSharedBytes,                \
                                   sizeof(__VA_ARGS__::Args)};                                      \
  __global__ void __launch_bounds__(__VA_ARGS__::kThreads, __VA_ARGS__::kBlocksPerSM)               \
      name(const __grid_constant__ __VA_ARGS__::Args args) {                                        \
    __VA_ARGS__::run(args);                                                                         \
  }                                                                                                 \
  }

template <class T>
DEVICE T* shared_memory() {
  extern __shared__ __align__(128) char block_shared[];
  return reinterpret_cast<T*>(block_shared);
}

// From Hopper on, a kernel starts while the one before it still runs. Until
// await_previous returns it may read only weights and the step's inputs, and
// write nothing.
DEVICE void release_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void fence_device() { __threadfence(); }

template <class T>
DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

DEVICE float2 shuffle_xor(float2 pair, int mask) { return {shuffle_xor(pair.x, mask), shuffle_xor(pair.y, mask)}; }

template <class T>
DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}

DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(~0u, value); }

DEVICE bool any_lane(bool holds) { return __any_sync(~0u, holds); }

DEVICE uint32_t atomic_add(uint32_t* at, uint32_t value) { return atomicAdd(at, value); }

// add_to does not wait for the old value.
DEVICE void add_to(float* at, float value) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(at), "f"(value) : "memory"); }

DEVICE void add_to(float* at, float4 v) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(at), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
#else
  add_to(at, v.x), add_to(at + 1, v.y), add_to(at + 2, v.z), add_to(at + 3, v.w);
#endif
}

// and_or is a & mask | b in one instruction, which the compiler misses where two are constants.
DEVICE uint32_t and_or(uint32_t a, uint32_t mask, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// permute picks four of the eight bytes of low and high, by the low four nibbles of picks. With 8 added, a nibble picks that byte's sign.
DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(picks));
  return result;
}

// extend_bytes gives a word's even or odd bytes as two signed halves.
DEVICE uint32_t extend_bytes(uint32_t word, int odd) { return permute(word, 0, odd ? 0xb391 : 0xa280); }

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_divide(float a, float b) { return __fdividef(a, b); }

// load_fresh sees what other blocks of this launch wrote before their fence.
template <class T>
DEVICE T load_fresh(const T* from) {
  return __ldcg(from);
}

DEVICE void prefetch_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

DEVICE uint32_t shared_address(const void* at) { return static_cast<uint32_t>(__cvta_generic_to_shared(at)); }

// copy_async copies 16 bytes to shared memory, or writes zeros and reads nothing.
DEVICE void copy_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

// copy_async_if spares the branch that the compiler would put around each copy.
DEVICE void copy_async_if(bool wanted, void* to, const void* from, bool valid) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }" ::"r"(shared_address(to)),
               "l"(from), "r"(valid ? 16 : 0), "r"(int{wanted})
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// await_copies waits until at most kPending of this thread's groups are unfinished.
template <int kPending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// load_tiles reads four 8x8 tiles; lane i points to row i%8 of tile i/8.
DEVICE void load_tiles(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

DEVICE void load_tiles_transposed(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// transposed turns over an 8x8 tile, of which lane 4g + t holds columns 2t and 2t + 1 of row g.
DEVICE uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// The 16-bit types. A word holds two values, the first in its low half.
// mma adds a[16x16] * b[16x8] to sum. With g = lane/4 and t = lane%4, a lane holds
//   a    rows g, g+8, g, g+8 at k = 2t, 2t, 2t+8, 2t+8 (and the next k)
//   b    column g at k = 2t and 2t+8 (and the next k)
//   sum  rows g, g, g+8, g+8 at columns 2t, 2t+1, 2t, 2t+1
// fma works on both halves, rounds once, and keeps subnormals.
#define DEFINE_ARITHMETIC(type)                                                                \
  static DEVICE uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {                             \
    uint32_t result;                                                                           \
    asm("fma.rn." type "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));          \
    return result;                                                                             \
  }                                                                                            \
  static DEVICE void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                         \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                       \
  }

struct BF16 {
  static constexpr int kMantissa = 7, kBias = 127;
  DEFINE_ARITHMETIC("bf16")
  static DEVICE uint32_t pack(float first, float second) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return word;
  }
  static DEVICE float2 unpack(uint32_t word) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  }
};

struct F16 {
  static constexpr int kMantissa = 10, kBias = 15;
  DEFINE_ARITHMETIC("f16")
  static DEVICE uint32_t pack(float first, float second) {
    uint32_t word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return word;
  }
  static DEVICE float2 unpack(uint32_t word) {
    float2 pair;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
  }
};
