/* A transport is a table of collectives over contiguous pieces. MPI launches the ranks and
 * introduces them to each other, whichever transport then moves the data. */
#ifndef SBP_COMM_TRANSPORT_H
#define SBP_COMM_TRANSPORT_H

#include "device/device.h"
#include "libsbp/route.h"
#include "sbp/run.h"

/* The ranks that differ only along some mesh axes. */
typedef struct {
    int size, index;    /* of this rank in it; -1 if it is outside the mesh */
    int color;          /* tells it from the other groups of those axes */
    bool is_world;      /* it is all ranks, in their order */
    bool is_background; /* its traffic must not hold up that of the other groups */
    bool connected;
    MPI_Comm mpi;
    void *state; /* of another transport */
} sbp_group;

/* A range of elements in a buffer, for each member of the group. */
typedef struct {
    int64_t *offset, *count;
} sbp_pieces;

/* The buffers of each collective, in elements:
 *   all-reduce      send and receive have `send.count[0]`, and may be the same memory;
 *   reduce-scatter  send has every piece, in order and without gaps, and receive this rank's;
 *   all-gather      send has this rank's piece, and receive all, in order and without gaps;
 *   the others      each other member gets its piece of send, and fills its piece of receive.
 *                   Pieces of send may coincide, and this rank's own are empty.
 * From one beginning to the next the pieces may change, up to the counts that were prepared. */
typedef struct {
    sbp_collective collective;
    sbp_group *group;
    sbp_dtype dtype;
    bool takes_max; /* in place of the sum */
    sbp_pieces send, receive;
    void *state; /* the transport's */
} sbp_exchange;

static inline bool sbp_pieces_are_even(const sbp_pieces *pieces, int size)
{
    for (int i = 1; i < size; i++)
        if (pieces->count[i] != pieces->count[0])
            return false;
    return true;
}

typedef struct sbp_transport sbp_transport;

struct sbp_transport {
    /* All ranks of `world` call it. The group lives as long as the transport. */
    sbp_status (*connect)(sbp_transport *t, sbp_group *group, MPI_Comm world, sbp_error *err);
    sbp_status (*prepare)(sbp_exchange *exchange, sbp_arena *arena, sbp_error *err); /* local */
    /* The buffers are the transport's from begin to end. Neither allocates. */
    sbp_status (*begin)(sbp_transport *t, sbp_exchange *exchange, void *receive, const void *send,
                        sbp_error *err);
    sbp_status (*end)(sbp_transport *t, sbp_exchange *exchange, sbp_error *err);
    /* These are NULL if work is complete when its call returns. Otherwise the transport and its
     * device only queue it: begin comes after what the device has queued, and end before what it
     * queues next. `enter` makes the queue wait for the caller's own, and `wait` blocks until it is
     * empty, and reports what failed in it. `poll` reports that without blocking. */
    sbp_status (*enter)(sbp_transport *t, sbp_error *err);
    sbp_status (*wait)(sbp_transport *t, sbp_error *err);
    sbp_status (*poll)(sbp_transport *t, sbp_error *err);
};

extern const sbp_transport sbp_mpi_transport;

static inline sbp_status sbp_mpi_check(int code, const char *what, sbp_error *err)
{
    if (code == MPI_SUCCESS)
        return SBP_OK;
    char cause[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    MPI_Error_string(code, cause, &length);
    return SBP_FAIL(err, SBP_ERR_COMM, "MPI failed in %s: %s", what, cause);
}

/* An all-reduce of `values` on the host, in place. */
static inline sbp_status sbp_mpi_reduce(void *values, int count, MPI_Datatype type, MPI_Op op,
                                        MPI_Comm ranks, const char *what, sbp_error *err)
{
    return sbp_mpi_check(MPI_Allreduce(MPI_IN_PLACE, values, count, type, op, ranks), what, err);
}

/* CUDA and NCCL are one shared library, loaded on demand, so that one binary runs everywhere. It
 * exports this table. Raise the version with any change to it or to the types that it reaches. */
#define SBP_GPU_MODULE_VERSION 7
#define SBP_GPU_MODULE_SYMBOL "sbp_gpu_module_table"

typedef struct {
    unsigned version;
    /* SBP_OK if this process sees a GPU. */
    sbp_status (*probe)(sbp_error *err);
    /* Local. Both results live as long as `arena`. */
    sbp_status (*open)(const sbp_device **device, sbp_transport **transport, sbp_arena *arena,
                       const sbp_comm_options *options, int local_rank, sbp_error *err);
    sbp_status (*join)(sbp_transport *transport, MPI_Comm world, sbp_error *err); /* collective */
} sbp_gpu_module;

/* Whether loading is worth its time: there is a driver, or a module was named. */
bool sbp_gpu_is_likely(void);
sbp_status sbp_gpu_module_load(const sbp_gpu_module **out, sbp_error *err);

#endif
