/* The stand-in's communicators. Their messages travel on MPI_COMM_WORLD, under tags of their own.
 */
#ifndef SBP_TESTS_FAKE_GPU_COMMUNICATOR_H
#define SBP_TESTS_FAKE_GPU_COMMUNICATOR_H

#include <mpi.h>
#include <stdint.h>

#include "tests/fake_gpu/fake.h"

enum { FAKE_MOST_RANKS = 64, FAKE_MEETING_TAG = 32000, FAKE_DATA_TAG };

struct ncclComm {
    uint64_t id; /* the same on all its ranks */
    int rank, size;
    int world_rank[FAKE_MOST_RANKS];
    int splits;
    int under_way; /* calls */
    bool gone;     /* aborted; it is freed with its last call */
    ncclResult_t error;
};

extern int fake_group_depth, fake_calls_under_way;

void fake_release_communicator(ncclComm_t comm); /* for a call that has ended */

#endif
