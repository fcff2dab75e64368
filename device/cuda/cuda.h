/* A GPU as a device. Primitives only queue work on its compute stream; the first failure is kept
 * until the transport's wait asks for it. No kernel uses atomics, so results repeat bit for bit. */
#ifndef SBP_DEVICE_CUDA_CUDA_H
#define SBP_DEVICE_CUDA_CUDA_H

#include <cuda_runtime_api.h>

#include "device/device.h"
#include "libsbp/arena.h"

/* For the partial sums of kernels that reduce across blocks. It counts as reserved memory. */
#define SBP_CUDA_PARTIAL_FLOATS (1 << 22)

typedef struct sbp_cuda sbp_cuda;

typedef struct {
    sbp_device table;
    sbp_cuda *cuda;
} sbp_cuda_table;

struct sbp_cuda {
    sbp_cuda_table typed[SBP_FLOAT_TYPES];
    int number, processors;
    char name[256];
    char bus_id[32]; /* tells it from the other GPUs of its machine */
    cudaStream_t stream;
    struct cublasContext *blas;
    float *partials;
    sbp_error failure;
};

static inline sbp_cuda *sbp_cuda_of(const sbp_device *dev)
{
    return ((const sbp_cuda_table *)dev)->cuda;
}

/* SBP_OK if this process sees a GPU. Starts nothing on it. */
sbp_status sbp_cuda_probe(sbp_error *err);

/* Takes GPU number `wanted` modulo their count, or with -1 the current one. It lives as long as
 * `arena`. */
sbp_status sbp_cuda_open(sbp_cuda **out, sbp_arena *arena, int wanted, sbp_error *err);

sbp_status sbp_cuda_check(cudaError_t code, const char *what, sbp_error *err);
void sbp_cuda_note(const sbp_device *dev, cudaError_t code, const char *what); /* keeps a failure */

sbp_status sbp_cuda_open_blas(sbp_cuda *cuda, sbp_arena *arena, sbp_error *err);

/* Each fills in its file's primitives, for the table's type. */
void sbp_cuda_bind_memory(sbp_device *table);
void sbp_cuda_bind_gemm(sbp_device *table);
void sbp_cuda_bind_elementwise(sbp_device *table);
void sbp_cuda_bind_rows(sbp_device *table);
void sbp_cuda_bind_tables(sbp_device *table);
void sbp_cuda_bind_optimizer(sbp_device *table);
void sbp_cuda_bind_attention(sbp_device *table);

#endif
