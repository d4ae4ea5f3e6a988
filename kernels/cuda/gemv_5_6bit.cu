// gemv for 5-bit and 6-bit integers.
#include "gemv.cuh"

EXPORT_GEMV(int5, Records<T, Integer<T, 5>>)
EXPORT_GEMV(int6, Records<T, Integer<T, 6>>)
