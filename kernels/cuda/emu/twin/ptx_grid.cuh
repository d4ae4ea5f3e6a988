// The twin of ../../ptx_grid.cuh.
#pragma once

#include "ptx.cuh"

inline uint32_t take_ticket(uint32_t* counter, uint32_t calls) { return std::exchange(*counter, (*counter + 1) % calls); }

template <class Words>
inline void post(Words* to, Words words) { *to = words; }

template <class Words>
inline void peek(Words& words, const Words* from) { words = *from; }

// An attempt may judge what the one before it read.
template <class Attempt>
inline void poll(Attempt succeeds) {
  emu::wait_for_other_blocks([&] { return succeeds() || succeeds(); });
}

inline void count_in(uint32_t* counter, uint32_t calls) { take_ticket(counter, calls); }
inline void count_out(uint32_t* counter, uint32_t calls) { count_in(counter, calls); }

inline void await_count(const uint32_t* counter, uint32_t least) {
  emu::wait_for_other_blocks([=] { return *counter >= least; });
}
