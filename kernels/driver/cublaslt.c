//go:build cuda

#include "cublaslt.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

// Values from cublasLt.h, which are the same in CUDA 12 and 13.
enum {
  FLOAT32 = 0,
  INT32 = 10,
  COMPUTE_32F = 68,
  COMPUTE_32I = 72,
  DESC_TRANSA = 3,
  DESC_A_SCALE_POINTER = 17,
  DESC_B_SCALE_POINTER = 18,
  DESC_A_SCALE_MODE = 31,
  DESC_B_SCALE_MODE = 32,
  SCALE_OUTER_VECTOR = 3,
  OP_TRANSPOSE = 1,
  PREF_MAX_WORKSPACE_BYTES = 1,
  PREF_REDUCTION_SCHEME_MASK = 3,
  REDUCE_IN_COMPUTE_TYPE = 2,
  STATUS_NOT_SUPPORTED = 15,
};

typedef struct {
  uint64_t algo[8];
  size_t workspace_bytes;
  int state;
  float waves;
  int reserved[4];
} heuristic;

#define CALLS(X)                                                                                                    \
  X(int, Create, void**)                                                                                            \
  X(int, Destroy, void*)                                                                                            \
  X(size_t, GetVersion, void)                                                                                       \
  X(int, MatmulDescCreate, void**, int, int)                                                                        \
  X(int, MatmulDescDestroy, void*)                                                                                  \
  X(int, MatmulDescSetAttribute, void*, int, const void*, size_t)                                                   \
  X(int, MatrixLayoutCreate, void**, int, uint64_t, uint64_t, int64_t)                                              \
  X(int, MatrixLayoutDestroy, void*)                                                                                \
  X(int, MatmulPreferenceCreate, void**)                                                                            \
  X(int, MatmulPreferenceDestroy, void*)                                                                            \
  X(int, MatmulPreferenceSetAttribute, void*, int, const void*, size_t)                                             \
  X(int, MatmulAlgoGetHeuristic, void*, void*, void*, void*, void*, void*, void*, int, heuristic*, int*)            \
  X(int, Matmul, void*, void*, const void*, uint64_t, void*, uint64_t, void*, const void*, uint64_t, void*,         \
    uint64_t, void*, const void*, uint64_t, size_t, void*)

struct lt_library {
  void* handle;
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
  CALLS(DECLARE)
};

struct lt_product {
  void *desc, *preference, *w, *x, *y;
  bool integer;
  heuristic choice;
};

lt_library* lt_open(const char* path, char** why) {
  lt_library lt = {0};
  void* file = dlopen(path, RTLD_NOW | RTLD_LOCAL);
#define RESOLVE(result, name, ...) || !(lt.name = dlsym(file, "cublasLt" #name))
  if (!file CALLS(RESOLVE)) {
    *why = strdup(dlerror());
    return NULL;
  }
  if (lt.Create(&lt.handle)) {
    *why = strdup("it does not start on this driver");
    return NULL;
  }
  return memcpy(malloc(sizeof lt), &lt, sizeof lt);
}

size_t lt_version(lt_library* lt) { return lt->GetVersion(); }

void lt_close(lt_library* lt) {
  lt->Destroy(lt->handle);
  free(lt);
}

static int set_scales(lt_library* lt, lt_product* p, uint64_t x_scales, uint64_t w_scales) {
  const int32_t mode = SCALE_OUTER_VECTOR;
  if (!x_scales) return 0;
  return lt->MatmulDescSetAttribute(p->desc, DESC_A_SCALE_MODE, &mode, sizeof mode)
             ?: lt->MatmulDescSetAttribute(p->desc, DESC_B_SCALE_MODE, &mode, sizeof mode)
             ?: lt->MatmulDescSetAttribute(p->desc, DESC_A_SCALE_POINTER, &w_scales, sizeof w_scales)
             ?: lt->MatmulDescSetAttribute(p->desc, DESC_B_SCALE_POINTER, &x_scales, sizeof x_scales);
}

// The first algorithm that it proposes is taken. At a model's shapes the best of eight is about 2% faster
// over a layer, and each kernel that is tried takes 3 ms to load.
//
// cuBLASLt is column-major, so it sees y^T[n, rows] = w^T[k, n]^T * x^T[k, rows].
int lt_prepare(lt_library* lt, lt_product** product, int in_type, int out_type, int rows, int n, int k, int w_stride,
               int y_stride, uint64_t x_scales, uint64_t w_scales, size_t workspace_bytes) {
  lt_product* p = *product = calloc(1, sizeof *p);
  const int32_t transpose = OP_TRANSPOSE;
  const uint32_t reduction = REDUCE_IN_COMPUTE_TYPE;  // partial sums stay fp32
  int status, found = 0;
  p->integer = out_type == INT32;
  if ((status = lt->MatmulDescCreate(&p->desc, p->integer ? COMPUTE_32I : COMPUTE_32F, p->integer ? INT32 : FLOAT32)) ||
      (status = lt->MatmulDescSetAttribute(p->desc, DESC_TRANSA, &transpose, sizeof transpose)) ||
      (status = set_scales(lt, p, x_scales, w_scales)) ||
      (status = lt->MatrixLayoutCreate(&p->w, in_type, k, n, w_stride)) ||
      (status = lt->MatrixLayoutCreate(&p->x, in_type, k, rows, k)) ||
      (status = lt->MatrixLayoutCreate(&p->y, out_type, n, rows, y_stride)) ||
      (status = lt->MatmulPreferenceCreate(&p->preference)) ||
      (status = lt->MatmulPreferenceSetAttribute(p->preference, PREF_MAX_WORKSPACE_BYTES, &workspace_bytes,
                                                 sizeof workspace_bytes)) ||
      (status = lt->MatmulPreferenceSetAttribute(p->preference, PREF_REDUCTION_SCHEME_MASK, &reduction,
                                                 sizeof reduction)) ||
      (status = lt->MatmulAlgoGetHeuristic(lt->handle, p->desc, p->w, p->x, p->y, p->y, p->preference, 1, &p->choice,
                                           &found))) {
    return status;
  }
  return found ? 0 : STATUS_NOT_SUPPORTED;
}

int lt_multiply(lt_library* lt, lt_product* p, uint64_t y, uint64_t x, uint64_t w, uint64_t x_scales,
                uint64_t w_scales, bool add, uint64_t workspace, size_t workspace_bytes, void* stream) {
  static const float floats[] = {0, 1};
  static const int32_t integers[] = {0, 1};
  const void* one = p->integer ? (const void*)&integers[1] : &floats[1];
  const void* keep_y = p->integer ? (const void*)&integers[add] : &floats[add];
  const int status = set_scales(lt, p, x_scales, w_scales);
  if (status) return status;
  return lt->Matmul(lt->handle, p->desc, one, w, p->w, x, p->x, keep_y, y, p->y, y, p->y, p->choice.algo, workspace,
                    workspace_bytes, stream);
}

void lt_discard(lt_library* lt, lt_product* p) {
  if (p->desc) lt->MatmulDescDestroy(p->desc);
  if (p->preference) lt->MatmulPreferenceDestroy(p->preference);
  if (p->w) lt->MatrixLayoutDestroy(p->w);
  if (p->x) lt->MatrixLayoutDestroy(p->x);
  if (p->y) lt->MatrixLayoutDestroy(p->y);
  free(p);
}
