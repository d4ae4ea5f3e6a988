// gemv for 4-bit weights.
#include "gemv.cuh"

EXPORT_GEMV(int4, Records<T, Integer<T, 4>>)
EXPORT_GEMV(int4_usual, Records<T, Integer<T, 4>, true>)
EXPORT_GEMV(fp4_e2m1, Records<T, SmallFloat<T, 2, 1>>)
EXPORT_GEMV(table4, Records<T, Table<T>>)
