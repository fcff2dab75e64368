/* Collectives on NCCL, over device memory. They have a stream of their own, so kernels run beside
 * them. An event at a collective's begin orders it after its packing, and one at its end before its
 * use, so only wait() blocks the host, and NCCL itself when it first connects two ranks.
 *
 * NCCL's collectives take one count for all ranks. Uneven pieces go as a group of sends and
 * receives, or of reductions to each rank. A fault of the network never ends the operation and
 * shows only as an asynchronous error, so waiting polls for that, and aborts. */
#include <limits.h>
#include <nccl.h>
#include <sched.h>
#include <stdlib.h>

#include "comm/transport.h"
#include "device/cuda/cuda.h"
#include "libsbp/random.h"

enum { DEFAULT_TIMEOUT_S = 600 };

typedef struct channel {
    ncclComm_t comm;
    struct channel *older;
} channel;

typedef struct {
    sbp_transport table;
    sbp_arena *arena;
    sbp_cuda *cuda;
    cudaStream_t stream, callers_stream;
    cudaEvent_t ready;
    double timeout_s;
    MPI_Comm ranks;
    channel world, *newest;
    sbp_error fault; /* once there is one, the communicators are gone */
} nccl;

/* Aborting frees what the stream is stuck on, so that memory can be freed afterwards. One abort may
 * wait for a kernel of another communicator, so they go together, which NCCL allows from 2.22. */
static sbp_status give_up(nccl *n, sbp_error *err)
{
    bool grouped = NCCL_VERSION_CODE >= NCCL_VERSION(2, 22, 0) && ncclGroupStart() == ncclSuccess;
    for (channel *l = n->newest; l; l = l->older)
        if (l->comm) {
            ncclCommAbort(l->comm);
            l->comm = NULL;
        }
    if (grouped)
        ncclGroupEnd();
    if (err)
        *err = n->fault;
    return SBP_ERR_COMM;
}

static sbp_status check(nccl *n, ncclResult_t code, const char *what, sbp_error *err)
{
    if (code == ncclSuccess)
        return SBP_OK;
    sbp_error_set(&n->fault, SBP_ERR_COMM, "NCCL failed in %s: %s: %s", what,
                  ncclGetErrorString(code), ncclGetLastError(NULL));
    return give_up(n, err);
}

/* NCCL refuses this too, with a message that does not say why. Counting GPUs would not tell, since
 * a launcher may show each rank only its own. With NCCL_HOSTID, NCCL takes ranks for separate
 * hosts. */
static sbp_status check_sharing(const nccl *n, MPI_Comm world, sbp_error *err)
{
    MPI_Comm machine = MPI_COMM_NULL;
    MPI_Comm sharers = MPI_COMM_NULL;
    const char *host = getenv("NCCL_HOSTID");
    uint64_t key = sbp_random_key(sbp_random_key(0, 0, host ? host : ""), 0, n->cuda->bus_id);
    int most = 1;
    SBP_TRY(
        sbp_mpi_check(MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine),
                      "finding this machine's ranks", err));
    int code = MPI_Comm_split(machine, (int)(key % INT_MAX), 0, &sharers);
    MPI_Comm_free(&machine);
    SBP_TRY(sbp_mpi_check(code, "comparing GPUs", err));
    MPI_Comm_size(sharers, &most);
    MPI_Comm_free(&sharers);
    SBP_TRY(sbp_mpi_check(MPI_Allreduce(MPI_IN_PLACE, &most, 1, MPI_INT, MPI_MAX, world),
                          "comparing GPUs", err));
    return most == 1 ? SBP_OK
                     : SBP_BAD_INPUT(err,
                                     "%d ranks share one GPU, and NCCL needs one for each; start "
                                     "no more ranks on a machine than it has GPUs",
                                     most);
}

static sbp_status join(sbp_transport *t, MPI_Comm world, sbp_error *err)
{
    nccl *n = (nccl *)t;
    int rank = 0;
    int ranks = 0;
    struct {
        ncclUniqueId id;
        ncclResult_t code;
    } ticket = {0};
    n->ranks = world;
    MPI_Comm_rank(world, &rank);
    MPI_Comm_size(world, &ranks);
    SBP_TRY(check_sharing(n, world, err));
    if (rank == 0)
        ticket.code = ncclGetUniqueId(&ticket.id);
    SBP_TRY(sbp_mpi_check(MPI_Bcast(&ticket, sizeof ticket, MPI_BYTE, 0, world),
                          "sharing NCCL's id", err));
    SBP_TRY(check(n, ticket.code, "making its id", err));
    /* Each group would have about 0.6 GB of buffers of its own. They can share, since all use one
     * stream and are aborted together. */
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.splitShare = 1;
    return check(n, ncclCommInitRankConfig(&n->world.comm, ranks, ticket.id, rank, &config),
                 "starting", err);
}

static sbp_status new_channel(channel **out, nccl *n)
{
    *out = SBP_NEW(n->arena, channel, 1);
    (*out)->older = n->newest;
    n->newest = *out;
    return SBP_OK;
}

static sbp_status wait_for_stream(sbp_transport *t, sbp_error *err);

/* A communicator may be split only while none of its operations is under way. */
static sbp_status connect_group(sbp_transport *t, sbp_group *group, MPI_Comm world, sbp_error *err)
{
    (void)world;
    nccl *n = (nccl *)t;
    sbp_status status;
    group->state = &n->world;
    if (group->is_world)
        return SBP_OK;
    SBP_TRY(wait_for_stream(t, err));
    SBP_GUARD(status, n->arena, err, new_channel((channel **)&group->state, n));
    if (status != SBP_OK) /* the other ranks are in the split already */
        return SBP_FAIL(err, SBP_ERR_COMM, "out of memory while making a group");
    return check(n,
                 ncclCommSplit(n->world.comm, group->index < 0 ? NCCL_SPLIT_NOCOLOR : group->color,
                               group->index, &((channel *)group->state)->comm, NULL),
                 "making a group", err);
}

typedef struct {
    bool is_even;
    cudaEvent_t done;
} prepared;

static void destroy_event(void *event)
{
    cudaEventDestroy(event);
}

/* It fails as out of memory, which the ranks can still agree on. */
static sbp_status make_event(cudaEvent_t *out, sbp_arena *arena, sbp_error *err)
{
    cudaError_t code = cudaEventCreateWithFlags(out, cudaEventDisableTiming);
    if (code != cudaSuccess)
        return SBP_FAIL(err, SBP_ERR_NOMEM, "cannot make a CUDA event: %s",
                        cudaGetErrorString(code));
    sbp_arena_defer(arena, destroy_event, *out);
    return SBP_OK;
}

static sbp_status prepare(sbp_exchange *x, sbp_arena *arena, sbp_error *err)
{
    prepared *own = x->state = SBP_NEW(arena, prepared, 1);
    own->is_even = sbp_pieces_are_even(x->collective == SBP_ALL_GATHER ? &x->receive : &x->send,
                                       x->group->size);
    return make_event(&own->done, arena, err);
}

/* What `later` is given from now on comes after what `earlier` has been given. A wait takes the
 * event as it was last recorded, so one event serves all. */
static sbp_status order(const nccl *n, cudaStream_t earlier, cudaStream_t later, sbp_error *err)
{
    cudaError_t code = cudaEventRecord(n->ready, earlier);
    return sbp_cuda_check(code ? code : cudaStreamWaitEvent(later, n->ready, 0),
                          "ordering two streams", err);
}

typedef struct {
    const sbp_exchange *x;
    char *receive;
    const char *send;
    ncclDataType_t type;
    ncclRedOp_t op;
    ncclComm_t comm;
    cudaStream_t stream;
} call;

static ncclResult_t queue_for_peer(const call *c, int peer)
{
    const sbp_exchange *x = c->x;
    int64_t width = sbp_dtype_bytes(x->dtype);
    size_t sent = (size_t)x->send.count[peer];
    size_t received = (size_t)x->receive.count[peer];
    ncclResult_t code = ncclSuccess;
    if (x->collective == SBP_REDUCE_SCATTER)
        return sent ? ncclReduce(c->send + x->send.offset[peer] * width,
                                 peer == x->group->index ? c->receive : NULL, sent, c->type, c->op,
                                 peer, c->comm, c->stream)
                    : code;
    if (sent)
        code = ncclSend(c->send + x->send.offset[peer] * width, sent, c->type, peer, c->comm,
                        c->stream);
    if (received && code == ncclSuccess)
        code = ncclRecv(c->receive + x->receive.offset[peer] * width, received, c->type, peer,
                        c->comm, c->stream);
    return code;
}

static ncclResult_t queue(const call *c)
{
    const sbp_exchange *x = c->x;
    size_t count = (size_t)x->send.count[0];
    if (((const prepared *)x->state)->is_even && x->collective < SBP_ALL_TO_ALL) {
        if (count == 0)
            return ncclSuccess;
        if (x->collective == SBP_ALL_GATHER)
            return ncclAllGather(c->send, c->receive, count, c->type, c->comm, c->stream);
        return (x->collective == SBP_ALL_REDUCE ? ncclAllReduce : ncclReduceScatter)(
            c->send, c->receive, count, c->type, c->op, c->comm, c->stream);
    }
    ncclResult_t code = ncclGroupStart();
    if (code != ncclSuccess)
        return code;
    for (int peer = 0; peer < x->group->size && code == ncclSuccess; peer++)
        code = queue_for_peer(c, peer);
    ncclResult_t ended = ncclGroupEnd();
    return code == ncclSuccess ? ended : code;
}

static sbp_status begin(sbp_transport *t, sbp_exchange *x, void *receive, const void *send,
                        sbp_error *err)
{
    static const ncclDataType_t types[] = {
        [SBP_FP32] = ncclFloat32, [SBP_FP16] = ncclFloat16, [SBP_BF16] = ncclBfloat16,
        [SBP_INT32] = ncclInt32,  [SBP_INT64] = ncclInt64,  [SBP_BYTES] = ncclUint8};
    nccl *n = (nccl *)t;
    if (n->fault.status != SBP_OK)
        return give_up(n, err);
    const call c = {x,
                    receive,
                    send,
                    types[x->dtype],
                    x->takes_max ? ncclMax : ncclSum,
                    ((channel *)x->group->state)->comm,
                    n->stream};
    SBP_TRY(order(n, n->cuda->stream, n->stream, err));
    SBP_TRY(check(n, queue(&c), sbp_collective_name(x->collective), err));
    return sbp_cuda_check(cudaEventRecord(((prepared *)x->state)->done, n->stream),
                          "marking a collective", err);
}

static sbp_status end(sbp_transport *t, sbp_exchange *x, sbp_error *err)
{
    return sbp_cuda_check(
        cudaStreamWaitEvent(((nccl *)t)->cuda->stream, ((prepared *)x->state)->done, 0),
        "ending a collective", err);
}

static sbp_status enter(sbp_transport *t, sbp_error *err)
{
    nccl *n = (nccl *)t;
    return order(n, n->callers_stream, n->cuda->stream, err);
}

/* The compute stream waits for every collective that has ended, so it alone is watched. */
static sbp_status wait_for_stream(sbp_transport *t, sbp_error *err)
{
    nccl *n = (nccl *)t;
    double start = MPI_Wtime();
    if (n->fault.status == SBP_OK)
        n->fault = n->cuda->failure;
    while (n->fault.status == SBP_OK) {
        cudaError_t code = cudaStreamQuery(n->cuda->stream);
        for (const channel *l = n->newest; l; l = l->older) {
            ncclResult_t pending = ncclSuccess;
            if (l->comm)
                SBP_TRY(check(n, ncclCommGetAsyncError(l->comm, &pending), "polling", err));
            SBP_TRY(check(n, pending, "an operation under way", err));
        }
        if (code == cudaSuccess)
            return SBP_OK;
        if (code != cudaErrorNotReady)
            sbp_cuda_check(code, "its stream", &n->fault);
        else if (MPI_Wtime() - start > n->timeout_s)
            sbp_error_set(
                &n->fault, SBP_ERR_COMM,
                "NCCL did not finish within %g s; another rank may have failed or be out of step",
                n->timeout_s);
        /* Another rank may need a message of ours to move before it can join the collective. */
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, n->ranks, &(int){0}, MPI_STATUS_IGNORE);
        sched_yield();
    }
    return give_up(n, err);
}

static void close_nccl(void *resource)
{
    nccl *n = resource;
    for (const channel *l = n->newest; l; l = l->older)
        if (l->comm)
            ncclCommDestroy(l->comm);
    cudaStreamDestroy(n->stream);
}

static sbp_status open_module(const sbp_device **device, sbp_transport **transport,
                              sbp_arena *arena, const sbp_comm_options *options, int local_rank,
                              sbp_error *err)
{
    nccl *n = SBP_NEW(arena, nccl, 1);
    *n = (nccl){{connect_group, prepare, begin, end, enter, wait_for_stream},
                arena,
                .callers_stream = options->cuda_stream,
                .timeout_s = options->timeout_s > 0 ? options->timeout_s : DEFAULT_TIMEOUT_S,
                .newest = &n->world};
    SBP_TRY(sbp_cuda_open(&n->cuda, arena, options->keep_current_gpu ? -1 : local_rank, err));
    SBP_TRY(make_event(&n->ready, arena, err));
    /* With priority, a collective's few blocks start as soon as any of a kernel's end. */
    int lowest = 0;
    int highest = 0;
    cudaError_t code = cudaDeviceGetStreamPriorityRange(&lowest, &highest);
    code = code ? code : cudaStreamCreateWithPriority(&n->stream, cudaStreamNonBlocking, highest);
    if (code != cudaSuccess)
        return SBP_FAIL(err, SBP_ERR_NOMEM, "cannot make a CUDA stream: %s",
                        cudaGetErrorString(code));
    sbp_arena_defer(arena, close_nccl, n);
    *device = &n->cuda->typed[SBP_FP32].table;
    *transport = &n->table;
    return SBP_OK;
}

SBP_API const sbp_gpu_module sbp_gpu_module_table = {SBP_GPU_MODULE_VERSION, sbp_cuda_probe,
                                                     open_module, join};
