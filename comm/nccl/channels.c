/* NCCL's communicators, and every wait. They are non-blocking: a call returns at once and goes on
 * in a thread of NCCL's, so one that has to reach another rank, as the first collective does to
 * connect, can be given up. A fault of the network never ends an operation, and shows only as an
 * asynchronous error. So each wait polls for that and for its time limit, and then aborts. */
#include <limits.h>
#include <sched.h>
#include <stdlib.h>

#include "comm/nccl/transport.h"
#include "libsbp/base/random.h"

/* Aborting frees what the stream is stuck on, so that memory can be freed afterwards. One abort may
 * wait for a kernel of another communicator, so they go together, which NCCL allows from 2.22. */
static sbp_status give_up(sbp_nccl *n, sbp_error *err)
{
    bool grouped = NCCL_VERSION_CODE >= NCCL_VERSION(2, 22, 0) && ncclGroupStart() == ncclSuccess;
    for (sbp_channel *c = n->newest; c; c = c->older)
        if (c->comm) {
            ncclCommAbort(c->comm);
            c->comm = NULL;
        }
    if (grouped)
        ncclGroupEnd();
    if (err)
        *err = n->fault;
    return SBP_ERR_COMM;
}

static void note(sbp_nccl *n, ncclResult_t code, const char *what)
{
    if (sbp_nccl_has_failed(code) && n->fault.status == SBP_OK)
        sbp_error_set(&n->fault, SBP_ERR_COMM, "NCCL failed in %s: %s: %s", what,
                      ncclGetErrorString(code), ncclGetLastError(NULL));
}

/* Whether a call is still at work. It notes the faults that it finds. */
static bool is_busy(sbp_nccl *n, const char *what)
{
    bool found = false;
    for (const sbp_channel *c = n->newest; c; c = c->older) {
        ncclResult_t state = ncclSuccess;
        if (c->comm)
            note(n, ncclCommGetAsyncError(c->comm, &state), "polling");
        note(n, state, what);
        found |= state == ncclInProgress;
    }
    return found;
}

static void idle(sbp_nccl *n, double start_s, const char *what)
{
    if (MPI_Wtime() - start_s > n->timeout_s && n->fault.status == SBP_OK)
        sbp_error_set(&n->fault, SBP_ERR_COMM,
                      "NCCL did not finish within %g s, in %s; another rank may have failed or be "
                      "out of step",
                      n->timeout_s, what);
    /* Another rank may need a message of ours to move before it can take part. */
    if (n->ranks != MPI_COMM_NULL)
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, n->ranks, &(int){0}, MPI_STATUS_IGNORE);
    sched_yield();
}

sbp_status sbp_nccl_settle(sbp_nccl *n, ncclResult_t code, const char *what, sbp_error *err)
{
    double start_s = MPI_Wtime();
    note(n, code, what);
    while (n->fault.status == SBP_OK && code == ncclInProgress && is_busy(n, what))
        idle(n, start_s, what);
    return n->fault.status == SBP_OK ? SBP_OK : give_up(n, err);
}

static const char under_way[] = "an operation under way";

static bool is_pending(sbp_nccl *n, cudaEvent_t event)
{
    if (n->fault.status == SBP_OK)
        n->fault = n->cuda->failure;
    if (n->fault.status != SBP_OK)
        return false;
    cudaError_t code = event ? cudaEventQuery(event) : cudaStreamQuery(n->cuda->compute.stream);
    is_busy(n, under_way);
    if (code != cudaSuccess && code != cudaErrorNotReady)
        sbp_cuda_check(code, "its stream", &n->fault);
    return code == cudaErrorNotReady;
}

sbp_status sbp_nccl_wait(sbp_nccl *n, cudaEvent_t event, sbp_error *err)
{
    double start_s = MPI_Wtime();
    while (is_pending(n, event))
        idle(n, start_s, under_way);
    return n->fault.status == SBP_OK ? SBP_OK : give_up(n, err);
}

sbp_status sbp_nccl_poll(sbp_transport *t, sbp_error *err)
{
    sbp_nccl *n = (sbp_nccl *)t;
    is_pending(n, NULL);
    return n->fault.status == SBP_OK ? SBP_OK : give_up(n, err);
}

/* NCCL refuses this too, with a message that does not say why. Counting GPUs would not tell, since
 * a launcher may show each rank only its own. With NCCL_HOSTID, NCCL takes ranks for separate
 * hosts. */
static sbp_status check_sharing(const sbp_nccl *n, MPI_Comm world, sbp_error *err)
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
    SBP_TRY(sbp_mpi_reduce(&most, 1, MPI_INT, MPI_MAX, world, "comparing GPUs", err));
    return most == 1 ? SBP_OK
                     : SBP_BAD_INPUT(err,
                                     "%d ranks share one GPU, and NCCL needs one for each; start "
                                     "no more ranks on a machine than it has GPUs",
                                     most);
}

static sbp_status push_channel(sbp_nccl *n)
{
    sbp_channel *made = SBP_NEW(n->arena, sbp_channel, 1);
    made->older = n->newest;
    n->newest = made;
    return SBP_OK;
}

/* Its failure is not one to agree on: the other ranks are making the communicator already. */
static sbp_status add_channel(sbp_nccl *n, sbp_error *err)
{
    sbp_status status;
    SBP_GUARD(status, n->arena, err, push_channel(n));
    return status == SBP_OK ? SBP_OK
                            : SBP_FAIL(err, SBP_ERR_COMM, "out of memory while making a group");
}

/* PyTorch met random hangs of non-blocking communicators in 2.26 (its pull request 154055). */
static bool hangs_unless_blocking(void)
{
    int version = 0;
    return ncclGetVersion(&version) == ncclSuccess && version >= NCCL_VERSION(2, 26, 0) &&
           version < NCCL_VERSION(2, 27, 0);
}

/* Without sharing, each group would have about 0.6 GB of buffers of its own. */
static sbp_status open_stream(sbp_nccl *n, sbp_nccl_stream *stream, sbp_error *err)
{
    int rank = 0;
    int ranks = 0;
    struct {
        ncclUniqueId id;
        ncclResult_t code;
    } ticket = {0};
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = hangs_unless_blocking();
    config.splitShare = 1;
    MPI_Comm_rank(n->ranks, &rank);
    MPI_Comm_size(n->ranks, &ranks);
    if (rank == 0)
        ticket.code = ncclGetUniqueId(&ticket.id);
    SBP_TRY(sbp_mpi_check(MPI_Bcast(&ticket, sizeof ticket, MPI_BYTE, 0, n->ranks),
                          "sharing NCCL's id", err));
    SBP_TRY(sbp_nccl_settle(n, ticket.code, "making its id", err));
    SBP_TRY(add_channel(n, err));
    stream->world = n->newest;
    return sbp_nccl_settle(
        n, ncclCommInitRankConfig(&stream->world->comm, ranks, ticket.id, rank, &config),
        "starting", err);
}

sbp_status sbp_nccl_join(sbp_transport *t, MPI_Comm world, sbp_error *err)
{
    sbp_nccl *n = (sbp_nccl *)t;
    n->ranks = world;
    SBP_TRY(check_sharing(n, world, err));
    return open_stream(n, &n->stream[0], err);
}

/* A communicator may be split only while none of its operations is under way. NCCL's thread hands
 * the new one over when it is done, and has the old one busy until then. */
sbp_status sbp_nccl_connect(sbp_transport *t, sbp_group *group, MPI_Comm world, sbp_error *err)
{
    (void)world;
    sbp_nccl *n = (sbp_nccl *)t;
    sbp_nccl_stream *stream = &n->stream[group->is_background];
    if (!stream->world)
        SBP_TRY(open_stream(n, stream, err));
    group->state = stream->world;
    if (group->is_world)
        return SBP_OK;
    SBP_TRY(sbp_nccl_wait(n, NULL, err));
    SBP_TRY(add_channel(n, err));
    group->state = n->newest;
    ncclResult_t code =
        ncclCommSplit(stream->world->comm, group->index < 0 ? NCCL_SPLIT_NOCOLOR : group->color,
                      group->index, &n->newest->comm, NULL);
    /* Some versions return success while their thread is still at work. */
    SBP_TRY(sbp_nccl_settle(n, code == ncclSuccess ? ncclInProgress : code, "making a group", err));
    return sbp_nccl_settle(n, ncclInProgress, "making a group", err); /* the new one, too */
}

void sbp_nccl_close(void *nccl)
{
    sbp_nccl *n = nccl;
    n->ranks = MPI_COMM_NULL; /* it may be freed already */
    for (const sbp_channel *c = n->newest; c; c = c->older)
        if (c->comm)
            sbp_nccl_settle(n, ncclCommFinalize(c->comm), "ending", NULL);
    for (const sbp_channel *c = n->newest; c; c = c->older)
        if (c->comm)
            ncclCommDestroy(c->comm);
}
