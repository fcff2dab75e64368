/* The NCCL transport, as its two files share it. */
#ifndef SBP_COMM_NCCL_TRANSPORT_H
#define SBP_COMM_NCCL_TRANSPORT_H

#include <nccl.h>

#include "comm/transport.h"
#include "device/cuda/cuda.h"

typedef struct sbp_channel {
    ncclComm_t comm; /* NULL on a rank outside its group, and after a fault */
    struct sbp_channel *older;
} sbp_channel;

/* A stream for collectives. Its groups are split from one communicator of all ranks, and share that
 * one's buffers, so NCCL runs them one after another. */
typedef struct {
    sbp_cuda_queue queue;
    sbp_channel *world; /* NULL until a group needs it */
} sbp_nccl_stream;

typedef struct {
    sbp_transport table;
    sbp_arena *arena;
    sbp_cuda *cuda;
    sbp_nccl_stream stream[2]; /* by a group's `is_background` */
    cudaStream_t callers_stream;
    cudaEvent_t ready;
    double timeout_s;
    MPI_Comm ranks;
    sbp_channel *newest;
    sbp_error fault; /* once there is one, the communicators are gone */
} sbp_nccl;

static inline bool sbp_nccl_has_failed(ncclResult_t code)
{
    return code != ncclSuccess && code != ncclInProgress;
}

/* channels.c. All but the last abort the communicators if they fail. */
sbp_status sbp_nccl_join(sbp_transport *t, MPI_Comm world, sbp_error *err);
sbp_status sbp_nccl_connect(sbp_transport *t, sbp_group *group, MPI_Comm world, sbp_error *err);

/* For the result of a call to NCCL: waits until the call has done its part on the host. */
sbp_status sbp_nccl_settle(sbp_nccl *n, ncclResult_t code, const char *what, sbp_error *err);

/* For the event, or with NULL for the compute stream. */
sbp_status sbp_nccl_wait(sbp_nccl *n, cudaEvent_t event, sbp_error *err);
sbp_status sbp_nccl_poll(sbp_transport *t, sbp_error *err);

void sbp_nccl_close(void *nccl);

#endif
