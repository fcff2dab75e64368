/* Kernels on the host. A block's threads are coroutines that run until they meet others, at a
 * barrier or in a warp's instruction. Blocks, warps and lanes go in alternating orders, and a warp
 * runs as far ahead as it can, so a missing barrier gives wrong numbers. */
#ifndef SBP_TESTS_FAKE_GPU_THREADS_H
#define SBP_TESTS_FAKE_GPU_THREADS_H

#include <stdbool.h>
#include <stdint.h>

#include <cuda_runtime_api.h>

/* Of the thread that is running. Grids have one dimension. */
typedef struct {
    struct {
        unsigned x;
    } thread, block, threads, blocks;
    void *shared; /* the dynamic part; it starts as NaN */
    size_t shared_bytes;
} fake_thread_place;

extern fake_thread_place fake_place;

typedef struct {
    const void *kernel;
    void (*run)(const void *call);
    unsigned blocks, threads;
    size_t shared_bytes;
} fake_launch;

/* Copies `call`. */
cudaError_t fake_queue_kernel(cudaStream_t stream, const fake_launch *launch, const void *call,
                              size_t size_bytes);
void fake_check_argument(const void *pointer);
void fake_check_list(const void *pointer); /* which must be pinned */

typedef enum { FAKE_SHUFFLE, FAKE_BALLOT, FAKE_LOAD_MATRICES, FAKE_MULTIPLY } fake_meeting;

void fake_meet_block(void);

/* Gives all lanes' values, one after another. They hold until the lane's next meeting. */
const void *fake_meet_warp(unsigned mask, fake_meeting kind, const void *own, size_t size_bytes);

/* cp.async. The 16 bytes are NaN until the thread finishes its copies. NULL stands for zeros. */
void fake_start_copy(void *to, const void *from);
void fake_finish_copies(void);

/* ldmatrix.x4 and mma.m16n8k16, with the fragments that the PTX manual gives them. */
void fake_load_matrices(uint32_t out[4], const void *row, bool transposed);
void fake_multiply_add(float c[4], const uint32_t a[4], uint32_t b0, uint32_t b1, bool is_bf16);

#endif
