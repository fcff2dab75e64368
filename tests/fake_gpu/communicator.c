#include "tests/fake_gpu/communicator.h"

#include <stdlib.h>
#include <string.h>

#include "libsbp/base/random.h"

/* What a rank brings to the making of a communicator. */
typedef struct {
    uint64_t id;
    int world_rank, rank, size;
    int key, color; /* of a split; at the start, `key` is the GPU */
} ticket;

/* The rank `host` of MPI_COMM_WORLD collects the tickets, and hands all of them to each rank. */
static bool meet(ticket *all, const ticket *own, int host)
{
    int bytes = own->size * (int)sizeof *own;
    if (own->world_rank != host) {
        MPI_Send(own, sizeof *own, MPI_BYTE, host, FAKE_MEETING_TAG, MPI_COMM_WORLD);
        MPI_Recv(all, bytes, MPI_BYTE, host, FAKE_MEETING_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else {
        all[own->rank] = *own;
        for (int i = 1; i < own->size; i++) {
            ticket other;
            MPI_Recv(&other, sizeof other, MPI_BYTE, MPI_ANY_SOURCE, FAKE_MEETING_TAG,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            all[other.rank] = other;
        }
        for (int i = 0; i < own->size; i++)
            if (i != own->rank)
                MPI_Send(all, bytes, MPI_BYTE, all[i].world_rank, FAKE_MEETING_TAG, MPI_COMM_WORLD);
    }
    for (int i = 0; i < own->size; i++)
        if (all[i].id != own->id || all[i].size != own->size)
            return fake_violation("the ranks are making different communicators");
    return true;
}

static ncclComm_t new_communicator(uint64_t id)
{
    ncclComm_t comm = fake_new(sizeof *comm);
    comm->id = id;
    fake_gpu.communicators++;
    return comm;
}

ncclResult_t fake_begin_call(ncclComm_t comm)
{
    if (comm->polls_left &&
        !fake_violation("NCCL: the communicator's last call is still in progress"))
        return ncclInvalidUsage;
    if (comm->is_blocking && fake_gpu.peer_missing &&
        !fake_violation("NCCL: it would connect for ever"))
        return ncclSystemError;
    if (comm->is_blocking) {
        fake_queue_operations(comm);
        return ncclSuccess;
    }
    comm->polls_left = 2;
    return ncclInProgress;
}

ncclResult_t ncclGetVersion(int *version)
{
    *version = fake_gpu.nccl_version;
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *out)
{
    static uint64_t made;
    ticket host = {0};
    MPI_Comm_rank(MPI_COMM_WORLD, &host.world_rank);
    host.color = (int)(made % FAKE_FAMILIES);
    host.id = sbp_random((uint64_t)host.world_rank, made++);
    *out = (ncclUniqueId){0};
    memcpy(out->internal, &host, sizeof host);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    if (config && config->size != sizeof *config &&
        !fake_violation("the config was not initialised"))
        return ncclInvalidArgument;
    ticket host;
    ticket all[FAKE_MOST_RANKS] = {0};
    memcpy(&host, id.internal, sizeof host);
    ticket own = {.id = host.id, .rank = rank, .size = size, .key = fake_gpu.device};
    MPI_Comm_rank(MPI_COMM_WORLD, &own.world_rank);
    *out = NULL;
    if (size > FAKE_MOST_RANKS || rank < 0 || rank >= size || !meet(all, &own, host.world_rank))
        return ncclInvalidArgument;
    for (int i = 0; i < size; i++)
        for (int j = 0; j < i; j++)
            if (all[i].key == all[j].key && !getenv("NCCL_HOSTID"))
                return ncclInvalidUsage;
    *out = new_communicator(host.id);
    (*out)->rank = rank;
    (*out)->size = size;
    for (int i = 0; i < size; i++)
        (*out)->world_rank[i] = all[i].world_rank;
    (*out)->family = host.color;
    (*out)->root = *out;
    (*out)->is_blocking = !config || config->blocking != 0;
    if (!(*out)->is_blocking && fake_gpu.nccl_version / 100 == 226)
        fake_violation("NCCL 2.26: a non-blocking communicator may hang");
    return fake_begin_call(*out);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *out,
                           ncclConfig_t *config)
{
    (void)config;
    *out = NULL;
    if (parent->under_way && !fake_violation("ncclCommSplit: operations are under way"))
        return ncclInvalidUsage;
    ticket all[FAKE_MOST_RANKS] = {0};
    const ticket own = {.id = sbp_random(parent->id, (uint64_t)parent->splits++),
                        .world_rank = parent->world_rank[parent->rank],
                        .rank = parent->rank,
                        .size = parent->size,
                        .key = key,
                        .color = color};
    if (!meet(all, &own, parent->world_rank[0]))
        return ncclInvalidUsage;
    if (color == NCCL_SPLIT_NOCOLOR)
        return fake_begin_call(parent);
    ncclComm_t comm = *out = new_communicator(sbp_random(own.id, (uint64_t)color));
    for (int i = 0; i < parent->size; i++) {
        if (all[i].color != color)
            continue;
        int place = 0;
        for (int j = 0; j < parent->size; j++)
            place += all[j].color == color &&
                     (all[j].key < all[i].key || (all[j].key == all[i].key && j < i));
        comm->world_rank[place] = all[i].world_rank;
        if (i == parent->rank)
            comm->rank = place;
        comm->size++;
    }
    comm->family = parent->family;
    comm->root = parent->root;
    comm->is_blocking = parent->is_blocking;
    fake_begin_call(comm);
    return fake_begin_call(parent);
}

void fake_release_communicator(ncclComm_t comm)
{
    if (--comm->under_way == 0 && comm->gone)
        free(comm);
}

static ncclResult_t give_back(ncclComm_t comm)
{
    fake_gpu.communicators--;
    comm->gone = true;
    comm->under_way++;
    fake_queue_operations(comm); /* they end at once */
    fake_release_communicator(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    if (!fake_group_depth && fake_calls_under_way > comm->under_way)
        fake_violation("ncclCommAbort: outside a group, it may wait for another communicator");
    fake_gpu.aborts++;
    return give_back(comm);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    return fake_begin_call(comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    if (comm->under_way && !fake_violation("ncclCommDestroy: operations are under way"))
        return ncclInvalidUsage;
    return give_back(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *out)
{
    if (comm->polls_left && !fake_gpu.peer_missing && --comm->polls_left == 0)
        fake_queue_operations(comm);
    *out = comm->polls_left ? ncclInProgress : comm->error;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t code)
{
    return code == ncclRemoteError ? "a remote process or the network failed" : "invalid usage";
}

const char *ncclGetLastError(ncclComm_t comm)
{
    (void)comm;
    return fake_gpu.violation;
}
