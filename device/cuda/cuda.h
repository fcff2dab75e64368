/* A GPU's memory and products, on one stream. Its other primitives are NULL, so it reshards and
 * does not train. Primitives only queue work; the first failure is kept until it is asked for. */
#ifndef SBP_DEVICE_CUDA_CUDA_H
#define SBP_DEVICE_CUDA_CUDA_H

#include <cuda_runtime_api.h>

#include "device/device.h"
#include "libsbp/arena.h"

typedef struct {
    sbp_device table;
    int number;
    char bus_id[32]; /* tells it from the other GPUs of its machine */
    cudaStream_t stream;
    struct cublasContext *blas; /* made at the first product */
    sbp_error failure;
} sbp_cuda;

/* Takes GPU number `wanted` modulo their count, or with -1 the current one. It lives as long as
 * `arena`. */
sbp_status sbp_cuda_open(sbp_cuda **out, sbp_arena *arena, int wanted, sbp_error *err);

sbp_status sbp_cuda_check(cudaError_t code, const char *what, sbp_error *err);

#endif
