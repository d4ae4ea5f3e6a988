// The PTX with which the blocks of a launch wait for each other. Like ptx.cuh, it has a twin.
#pragma once

#include "ptx.cuh"

// take_ticket numbers its callers, and orders nothing. The counter is zero again after that many calls in all.
DEVICE uint32_t take_ticket(uint32_t* counter, uint32_t calls) { return atomicInc(counter, calls - 1); }

// post writes words that another block may be reading with peek, which sees each word as it was or as it becomes.
DEVICE void post(uint32_t* to, uint32_t word) { asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory"); }

DEVICE void post(uint4* to, uint4 v) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

DEVICE void peek(uint32_t& word, const uint32_t* from) { asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(from) : "memory"); }

DEVICE void peek(uint4& v, const uint4* from) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from) : "memory");
}

// poll repeats an attempt, which depends on other blocks, until it succeeds.
template <class Attempt>
DEVICE void poll(Attempt succeeds) {
  while (!succeeds()) continue;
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
