// The twin of ../../ptx_gemv.cuh.
#pragma once

#include "ptx.cuh"

#define EXPORT_WITHIN(registers, name, Kernel) EXPORT_KERNEL(name, Kernel)

inline void count_in(uint32_t* counter, uint32_t calls) { *counter = (*counter + 1) % calls; }
inline void count_out(uint32_t* counter, uint32_t calls) { count_in(counter, calls); }

inline void await_count(const uint32_t* counter, uint32_t least) {
  emu::wait_for_other_blocks([=] { return *counter >= least; });
}
