/* A GPU as a device. Primitives only queue work on its compute stream; the first failure is kept
 * until the transport's wait asks for it. No sum is taken by atomics, so results repeat bit for
 * bit. */
#ifndef SBP_DEVICE_CUDA_CUDA_H
#define SBP_DEVICE_CUDA_CUDA_H

#include <cuda_runtime_api.h>

#include "device/device.h"
#include "libsbp/base/arena.h"

/* For the partial sums of kernels that reduce across blocks. It counts as reserved memory. */
#define SBP_CUDA_PARTIAL_FLOATS (1 << 22)

typedef struct sbp_cuda sbp_cuda;

typedef struct {
    sbp_device table;
    sbp_cuda *cuda;
} sbp_cuda_table;

/* A stream holds about 1,024 launches. With one more the host blocks, for ever if the stream is
 * stuck on a collective. So it marks the end of each lap, and waits in a way that can time out for
 * the lap before the last few. */
enum { SBP_CUDA_LAP = 96, SBP_CUDA_LAPS = 3 };

typedef struct {
    cudaStream_t stream;
    cudaEvent_t lap_end[SBP_CUDA_LAPS];
    int64_t launches;
} sbp_cuda_queue;

struct sbp_cuda {
    sbp_cuda_table typed[SBP_FLOAT_TYPES];
    int number, processors;
    char name[256];
    char bus_id[32]; /* tells it from the other GPUs of its machine */
    sbp_cuda_queue compute;
    struct cublasContext *blas;
    float *partials;
    unsigned *finished_blocks; /* of the kernel that is running; 0 between kernels */
    sbp_error failure;
    /* The transport's. It waits for the event, or with NULL for the compute stream, or fails. */
    void (*wait)(void *waiter, cudaEvent_t event);
    void *waiter;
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

/* These two fail as out of memory, which the ranks can still agree on. An urgent stream's blocks
 * start as soon as any of a kernel's end. */
sbp_status sbp_cuda_make_event(cudaEvent_t *out, sbp_arena *arena, sbp_error *err);
sbp_status sbp_cuda_open_queue(sbp_cuda_queue *out, sbp_arena *arena, bool is_urgent,
                               sbp_error *err);

/* After anything is put on a stream. The second is for the compute stream, and keeps a failure. */
void sbp_cuda_pace(sbp_cuda *cuda, sbp_cuda_queue *queue);
void sbp_cuda_queued(const sbp_device *dev, cudaError_t code, const char *what);

sbp_status sbp_cuda_open_blas(sbp_cuda *cuda, sbp_arena *arena, sbp_error *err);
void sbp_cuda_gemm(const sbp_device *dev, const sbp_gemm *gemm);
bool sbp_cuda_gemm_groups(const sbp_device *dev, const sbp_gemm *all); /* false if it leaves them */

/* Each fills in its file's primitives, for the table's type. */
void sbp_cuda_bind_memory(sbp_device *table);
void sbp_cuda_bind_elementwise(sbp_device *table);
void sbp_cuda_bind_norms(sbp_device *table);
void sbp_cuda_bind_gated(sbp_device *table);
void sbp_cuda_bind_broadcast(sbp_device *table);
void sbp_cuda_bind_moves(sbp_device *table);
void sbp_cuda_bind_rotary(sbp_device *table);
void sbp_cuda_bind_router(sbp_device *table);
void sbp_cuda_bind_loss(sbp_device *table);
void sbp_cuda_bind_tables(sbp_device *table);
void sbp_cuda_bind_optimizer(sbp_device *table);
void sbp_cuda_bind_adafactor(sbp_device *table);
void sbp_cuda_bind_attention(sbp_device *table);

#endif
