/* A host stand-in for the calls of CUDA, cuBLAS and NCCL that sbp makes, built against their real
 * headers. It is as strict as their documentation allows:
 *   - queued work runs only while its stream is waited on, so a missing wait gives stale data;
 *   - the first MiB of device memory is unreadable in between, so a host that touches it crashes;
 *   - on GPUs of odd numbers, a stream with priority runs as early as it can, which catches the
 * opposite fault;
 *   - a stuck stream that gets more than 1,024 launches, where a real host would block, is an
 * error;
 *   - a non-blocking communicator queues a call only once it has been polled;
 *   - kernels run from their own source (threads.h);
 *   - a broken contract aborts the process, with a line that says which.
 * It has one thread, and says nothing of speed. */
#ifndef SBP_TESTS_FAKE_GPU_FAKE_H
#define SBP_TESTS_FAKE_GPU_FAKE_H

#include <stdbool.h>
#include <stddef.h>

#include <cuda_runtime_api.h>
#include <nccl.h>

/* What tests may set and read. */
typedef struct {
    bool tolerant;       /* a broken contract is an error code, and does not abort */
    char violation[256]; /* the first one, if `tolerant` */
    bool network_down;   /* operations never end, and communicators report an error */
    bool peer_missing;   /* NCCL never connects for a new operation */
    bool is_dry;         /* work is counted, and not done */
    int nccl_version;
    int gpus;                               /* 8, or SBP_FAKE_GPUS */
    int device;                             /* the current one */
    int allocations, communicators, aborts; /* the first two are those that exist now */
    long kernels, products, copies;         /* that were queued; fills count as copies */
    long stalls; /* how often the host has waited for work that was queued since it last did */
} fake_gpu_state;

extern fake_gpu_state fake_gpu;

/* The rest is for the stand-in's own files. This one returns false, if it returns. */
__attribute__((format(printf, 1, 2))) bool fake_violation(const char *format, ...);

/* Whether the range lies inside one live allocation. It is a violation if not. */
bool fake_on_device(const void *memory, size_t size_bytes, const char *what);
bool fake_is_device_address(const void *memory);
bool fake_is_pinned(const void *memory);
void fake_expose_memory(bool exposed);

void *fake_new(size_t size_bytes); /* zeroed; aborts if there is none */

/* Queues `poll`, which is called on a copy of `work` until it returns true. */
void fake_enqueue(cudaStream_t stream, bool (*poll)(void *work), const void *work,
                  size_t size_bytes);

#endif
