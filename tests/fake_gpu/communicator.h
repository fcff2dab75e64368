/* The stand-in's communicators. Their messages travel on MPI_COMM_WORLD, under tags of their own.
 */
#ifndef SBP_TESTS_FAKE_GPU_COMMUNICATOR_H
#define SBP_TESTS_FAKE_GPU_COMMUNICATOR_H

#include <mpi.h>
#include <stdint.h>

#include "tests/fake_gpu/fake.h"

enum { FAKE_MOST_RANKS = 64, FAKE_MEETING_TAG = 32000, FAKE_DATA_TAG };
enum { FAKE_FAMILIES = 64 }; /* each has a tag, from FAKE_DATA_TAG on */

struct ncclComm {
    uint64_t id; /* the same on all its ranks */
    int rank, size;
    int world_rank[FAKE_MOST_RANKS];
    int splits;
    int under_way; /* calls */
    bool gone;     /* aborted; it is freed with its last call */
    ncclResult_t error;
    int family;            /* the same for all that were split from one, and share its buffers */
    struct ncclComm *root; /* that one */
    cudaStream_t stream;   /* a root's: the one that its family uses, or NULL */
    bool is_blocking;
    int polls_left; /* until the last call has returned, as a blocking one would have */
    void *unqueued; /* that call's operations */
};

extern int fake_group_depth, fake_calls_under_way;

void fake_release_communicator(ncclComm_t comm); /* for a call that has ended */

/* What a call returns: a non-blocking one is in progress until it has been polled. */
ncclResult_t fake_begin_call(ncclComm_t comm);
void fake_queue_operations(ncclComm_t comm); /* its unqueued ones */

#endif
