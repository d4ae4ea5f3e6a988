// The twin of ../../host.cuh.
#pragma once

#include <sched.h>

inline void fence_host() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void yield_to_host() { sched_yield(); }
