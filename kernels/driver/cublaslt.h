// The few calls of cuBLASLt that llmd makes. It is opened at run time, so
// neither the build nor the program needs it installed.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct lt_library lt_library;
typedef struct lt_product lt_product;

// lt_open returns NULL and sets *why, to a string to free, where it cannot be used.
lt_library* lt_open(const char* path, char** why);
size_t lt_version(lt_library* lt);
void lt_close(lt_library* lt);

// lt_prepare picks an algorithm for y[rows, n] = x[rows, k] * w[n, k]^T. Types are cudaDataType values.
// The scales are both 0, or hold a factor for each row. It and lt_multiply return a cublasStatus_t.
int lt_prepare(lt_library* lt, lt_product** product, int in_type, int out_type, int rows, int n, int k, int w_stride,
               int y_stride, uint64_t x_scales, uint64_t w_scales, size_t workspace_bytes);
int lt_multiply(lt_library* lt, lt_product* product, uint64_t y, uint64_t x, uint64_t w, uint64_t x_scales,
                uint64_t w_scales, bool add, uint64_t workspace, size_t workspace_bytes, void* stream);
void lt_discard(lt_library* lt, lt_product* product);
