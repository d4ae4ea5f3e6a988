// gemv for 16-bit weights.
#include "gemv.cuh"

EXPORT_GEMV(dense, Dense<T>)
