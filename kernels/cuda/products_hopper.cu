// Hopper's products, for the sources that choose.HasWgmm lists.
#include "wgmm.cuh"

#if HOPPER
#define EXPORT_WGMM(code, ...)                                           \
  template <class T>                                                     \
  using Source_##code = __VA_ARGS__;                                     \
  EXPORT_KERNEL(wgmm_##code##_bfloat16, Wgmm<BF16, Source_##code<BF16>>) \
  EXPORT_KERNEL(wgmm_##code##_float16, Wgmm<F16, Source_##code<F16>>)

EXPORT_WGMM(int4, Records<T, Integer<T, 4>>)
EXPORT_WGMM(int4_usual, Records<T, Integer<T, 4>, true>)
EXPORT_WGMM(fp4_e2m1, Records<T, SmallFloat<T, 2, 1>>)
EXPORT_WGMM(table4, Records<T, Table<T>>)
EXPORT_WGMM(int5, Records<T, Integer<T, 5>>)
EXPORT_WGMM(int6, Records<T, Integer<T, 6>>)
EXPORT_WGMM(int8, Records<T, Integer<T, 8>>)
EXPORT_WGMM(fp8_e4m3, Records<T, SmallFloat<T, 4, 3>>)
#endif
