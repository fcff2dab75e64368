/* Collectives on MPI, over host memory. */
#include <limits.h>

#include "comm/transport.h"

typedef struct {
    int *offset[2], *count[2]; /* of send, and of receive */
    MPI_Datatype type;
    MPI_Request request;
} prepared;

sbp_status sbp_mpi_check(int code, const char *what, sbp_error *err)
{
    if (code == MPI_SUCCESS)
        return SBP_OK;
    char cause[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    MPI_Error_string(code, cause, &length);
    return SBP_FAIL(err, SBP_ERR_COMM, "MPI failed in %s: %s", what, cause);
}

static sbp_status connect_group(sbp_group *group, MPI_Comm world, sbp_error *err)
{
    return sbp_mpi_check(MPI_Comm_split(world, group->first_rank, group->index, &group->mpi),
                         "making a group", err);
}

static void disconnect_group(void *resource)
{
    sbp_group *group = resource;
    if (group->connected)
        MPI_Comm_free(&group->mpi);
}

static sbp_status prepare(sbp_exchange *exchange, sbp_arena *arena, sbp_error *err)
{
    bool half = exchange->dtype == SBP_FP16 || exchange->dtype == SBP_BF16;
    if (half &&
        (exchange->collective == SBP_ALL_REDUCE || exchange->collective == SBP_REDUCE_SCATTER))
        return SBP_BAD_INPUT(err, "this version cannot reduce %s over MPI; use fp32",
                             sbp_dtype_name(exchange->dtype));
    prepared *p = exchange->state = SBP_NEW(arena, prepared, 1);
    p->type = half ? MPI_UINT16_T : exchange->dtype == SBP_FP32 ? MPI_FLOAT : MPI_INT32_T;
    p->request = MPI_REQUEST_NULL;
    for (int side = 0; side < 2; side++) {
        const sbp_pieces *pieces = side ? &exchange->receive : &exchange->send;
        p->offset[side] = SBP_NEW(arena, int, exchange->group->size);
        p->count[side] = SBP_NEW(arena, int, exchange->group->size);
        for (int i = 0; i < exchange->group->size; i++) {
            if (pieces->offset[i] + pieces->count[i] > INT_MAX)
                return SBP_BAD_INPUT(err, "this version cannot move a shard of 2^31 elements or "
                                          "more over MPI; split the tensor further");
            p->offset[side][i] = (int)pieces->offset[i];
            p->count[side][i] = (int)pieces->count[i];
        }
    }
    return SBP_OK;
}

static int start(const sbp_exchange *exchange, prepared *p, void *receive, const void *send)
{
    MPI_Comm group = exchange->group->mpi;
    MPI_Op op = exchange->takes_max ? MPI_MAX : MPI_SUM;
    switch (exchange->collective) {
    case SBP_ALL_REDUCE:
        return MPI_Iallreduce(send == receive ? MPI_IN_PLACE : send, receive, p->count[0][0],
                              p->type, op, group, &p->request);
    case SBP_REDUCE_SCATTER:
        return MPI_Ireduce_scatter(send, receive, p->count[0], p->type, op, group, &p->request);
    case SBP_ALL_GATHER:
        return MPI_Iallgatherv(send, p->count[1][exchange->group->index], p->type, receive,
                               p->count[1], p->offset[1], p->type, group, &p->request);
    default:
        return MPI_Ialltoallv(send, p->count[0], p->offset[0], p->type, receive, p->count[1],
                              p->offset[1], p->type, group, &p->request);
    }
}

static sbp_status begin(sbp_exchange *exchange, void *receive, const void *send, sbp_error *err)
{
    return sbp_mpi_check(start(exchange, exchange->state, receive, send),
                         sbp_collective_name(exchange->collective), err);
}

static sbp_status end(sbp_exchange *exchange, sbp_error *err)
{
    prepared *p = exchange->state;
    return sbp_mpi_check(MPI_Wait(&p->request, MPI_STATUS_IGNORE),
                         sbp_collective_name(exchange->collective), err);
}

const sbp_transport sbp_mpi_transport = {connect_group, disconnect_group, prepare, begin, end};
