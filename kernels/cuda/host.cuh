// Memory that a kernel shares with the host while both run.
#pragma once

#include "ptx.cuh"

// fence_host orders this thread's accesses, as the host sees them.
DEVICE void fence_host() { __threadfence_system(); }

// yield_to_host is what a thread does between two looks at a word that the host will change.
DEVICE void yield_to_host() { __nanosleep(200); }
