// The inline PTX that only Hopper (sm_90a) has. emu/twin/hopper.cuh is its twin.
//
// A module puts its exports inside `#if HOPPER`, so it is empty for other cards,
// and its launcher asks choose.Card.Hopper.
#pragma once

#include <type_traits>

#include "ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOPPER 1
#endif

// swizzled_memory is the block's shared memory, aligned as swizzled tiles must be.
template <class T>
DEVICE T* swizzled_memory() {
  extern __shared__ __align__(1024) char aligned_shared[];
  return reinterpret_cast<T*>(aligned_shared);
}

// A warpgroup, four aligned warps, gives up or takes registers until each thread has kCount.
template <int kCount>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// A named barrier, 1 to 15, opens when that many threads have synced on it.
DEVICE void sync_named(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

// fence_async orders ordinary accesses to shared memory before those of wgmma and of bulk copies.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Barrier lives in shared memory. A phase ends when all its arrivals and expected bytes have come.
struct Barrier {
  uint64_t state;

  // fence_async and sync_block must follow.
  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // arrive_after_copies arrives when all that this thread gave copy_async so far is there.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // await returns once the phase of that parity has ended. At first that is true of parity 1.
  DEVICE void await(int parity) {
#ifdef BOUNDED_WAITS  // makes a deadlock a fault, for work on a kernel
    for (const int64_t start = clock64(); !ended(parity);) {
      if (clock64() - start > 2'000'000'000) __trap();
    }
#else
    while (!ended(parity)) {
    }
#endif
  }
  DEVICE bool ended(int parity) {
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done;
  }
};

// copy_bulk has one thread copy a multiple of 16 bytes to shared memory, which the barrier expects.
DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// wgmma_fence comes before the first wgmma, and after any write to registers that one uses.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// wgmma_await waits until at most kPending groups are unfinished. Until then the registers and
// the shared memory of a wgmma are in use.
template <int kPending>
DEVICE void wgmma_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// pin keeps the compiler from moving the use of registers across a wgmma_fence or a wgmma_await.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(const char*& value) { asm volatile("" : "+l"(value)); }
DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

#include "operands.cuh"

// wgmma has a warpgroup add a[64x16] * b[16xN] to sum, or without `add`, overwrite it.
// Warp w of the four has rows 16w to 16w + 15; a lane holds each 8 columns of sum, and a
// (unless that is in shared memory) as for T::mma. See operands.cuh for b and kTransposed.
#define SUMS_8 "%0, %1, %2, %3"
#define SUMS_16 SUMS_8 ", %4, %5, %6, %7"
#define SUMS_32 SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_48 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_64 SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_80 SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_96 SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_112 SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SUMS_128 SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_144 SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SUMS_160 SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SUMS_176 SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SUMS_192 SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_208 SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define SUMS_224 SUMS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define SUMS_240 SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define SUMS_256 SUMS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define BIND_8(i) "+f"(sum[i][0]), "+f"(sum[i][1]), "+f"(sum[i][2]), "+f"(sum[i][3])
#define BIND_16(i) BIND_8(i), BIND_8(i + 1)
#define BIND_32(i) BIND_16(i), BIND_16(i + 2)
#define BIND_64(i) BIND_32(i), BIND_32(i + 4)
#define BIND_128(i) BIND_64(i), BIND_64(i + 8)

// The inputs come after the sums, so each size says which numbers they have.
#define WGMMA_SHARED(type, n, i0, i1, i2, i3, ...)                                                               \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i2 ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type \
               "." type " {" SUMS_##n "}, %" #i0 ", %" #i1 ", p, 1, 1, 0, %" #i3 "; }"                            \
               : __VA_ARGS__                                                                                     \
               : "l"(a.bits), "l"(b.bits), "r"(int{add}), "n"(int{kTransposed}))
#define WGMMA_REGISTERS(type, n, i0, i1, i2, i3, i4, i5, i6, ...)                                                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i5 ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type        \
               "." type " {" SUMS_##n "}, {%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", p, 1, 1, %" #i6 "; }"       \
               : __VA_ARGS__                                                                                            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits), "r"(int{add}), "n"(int{kTransposed}))
#define DEFINE_WGMMA(n, i0, i1, i2, i3, i4, i5, i6, ...)                                                      \
  template <class T, bool kTransposed = false>                                                                \
  DEVICE void wgmma(float (&sum)[n / 8][4], Operand a, Operand b, bool add = true) {                          \
    if constexpr (std::is_same_v<T, BF16>) WGMMA_SHARED("bf16", n, i0, i1, i2, i3, __VA_ARGS__);              \
    else WGMMA_SHARED("f16", n, i0, i1, i2, i3, __VA_ARGS__);                                                 \
  }                                                                                                           \
  template <class T, bool kTransposed = false>                                                                \
  DEVICE void wgmma(float (&sum)[n / 8][4], const uint32_t (&a)[4], Operand b, bool add = true) {             \
    if constexpr (std::is_same_v<T, BF16>) WGMMA_REGISTERS("bf16", n, i0, i1, i2, i3, i4, i5, i6, __VA_ARGS__); \
    else WGMMA_REGISTERS("f16", n, i0, i1, i2, i3, i4, i5, i6, __VA_ARGS__);                                  \
  }

DEFINE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, BIND_8(0))
DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, BIND_16(0))
DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, BIND_32(0))
DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, BIND_32(0), BIND_16(4))
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, BIND_64(0))
DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, BIND_64(0), BIND_16(8))
DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, BIND_64(0), BIND_32(8))
DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, BIND_64(0), BIND_32(8), BIND_16(12))
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, BIND_128(0))
DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, BIND_128(0), BIND_16(16))
DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, BIND_128(0), BIND_32(16))
DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, BIND_128(0), BIND_32(16), BIND_16(20))
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, BIND_128(0), BIND_64(16))
DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, BIND_128(0), BIND_64(16), BIND_16(24))
DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, BIND_128(0), BIND_64(16), BIND_32(24))
DEFINE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, BIND_128(0), BIND_64(16), BIND_32(24), BIND_16(28))
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, BIND_128(0), BIND_128(16))
