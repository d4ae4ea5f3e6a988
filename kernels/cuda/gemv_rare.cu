// gemv for weights of 2, 3, 6 and 12 bits.
#include "gemv.cuh"

EXPORT_GEMV(int2, Records<T, Integer<T, 2>>)
EXPORT_GEMV(int2_usual, Records<T, Integer<T, 2>, true>)
EXPORT_GEMV(int3, Records<T, Integer<T, 3>>)
EXPORT_GEMV(int3_usual, Records<T, Integer<T, 3>, true>)
EXPORT_GEMV(fp6_e3m2, Records<T, SmallFloat<T, 3, 2>>)
EXPORT_GEMV(fp12_e4m7, Records<T, SmallFloat<T, 4, 7>>)
