// gemv for 8-bit weights.
#include "gemv.cuh"

EXPORT_GEMV(int8, Records<T, Integer<T, 8>>)
EXPORT_GEMV(fp8_e4m3, Records<T, SmallFloat<T, 4, 3>>)
EXPORT_GEMV(int8_rows, ByteRows<T, Integer<T, 8>>)
EXPORT_GEMV(fp8_e4m3_rows, ByteRows<T, SmallFloat<T, 4, 3>>)
