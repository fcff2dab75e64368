/* NCCL's operations. In each, a rank sends every peer one message a round: a header that describes
 * the call, and what that peer needs of its data. Messages between two ranks keep their order
 * within a family of communicators, so a header that differs from the receiver's own is a broken
 * contract. A send ends only once it is received, so calls that need a group hang without one. */
#include <stdlib.h>
#include <string.h>

#include "libsbp/number.h"
#include "tests/fake_gpu/communicator.h"

typedef enum { ALL_REDUCE, REDUCE_SCATTER, REDUCE, ALL_GATHER, SEND, RECEIVE } kind;

static const char *const names[] = {"ncclAllReduce", "ncclReduceScatter", "ncclReduce",
                                    "ncclAllGather", "ncclSend",          "ncclRecv"};

enum { ROUND = 1 << 16 }; /* elements */

typedef struct {
    uint64_t comm, count;
    int32_t kind, type, op, root;
} header;

typedef struct call {
    kind kind;
    const char *send;
    char *receive;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    int peer; /* or the root */
    ncclComm_t comm;
    cudaStream_t stream;
    size_t done;         /* elements */
    bool started, ended; /* this round, and all rounds */
    header *out[FAKE_MOST_RANKS], *in[FAKE_MOST_RANKS];
    MPI_Request sent[FAKE_MOST_RANKS];
    struct call *next; /* of its group */
} call;

static call *group, **group_end = &group;
int fake_group_depth, fake_calls_under_way;

static const struct {
    sbp_dtype dtype;
    size_t bytes;
} types[ncclNumTypes] = {
    [ncclFloat32] = {SBP_FP32, 4}, [ncclFloat16] = {SBP_FP16, 2}, [ncclBfloat16] = {SBP_BF16, 2},
    [ncclInt32] = {SBP_INT32, 4},  [ncclInt64] = {SBP_INT64, 8},  [ncclUint8] = {SBP_BYTES, 1}};

static size_t piece_bytes(const call *c)
{
    return c->count * types[c->type].bytes;
}

static size_t round_bytes(const call *c)
{
    return (c->count - c->done < ROUND ? c->count - c->done : ROUND) * types[c->type].bytes;
}

/* Where this round's part of a piece starts. */
static size_t offset_of(const call *c, int piece)
{
    return ((size_t)piece * c->count + c->done) * types[c->type].bytes;
}

static bool talks(const call *c, int peer, kind one_way)
{
    return !c->ended && (c->kind < SEND || (c->kind == one_way && peer == c->peer));
}

static header header_of(const call *c)
{
    return (header){.comm = c->comm->id,
                    .count = c->count,
                    .kind = c->kind == RECEIVE ? SEND : (int32_t)c->kind,
                    .type = c->type,
                    .op = (int32_t)c->op,
                    .root = c->kind == REDUCE ? c->peer : 0};
}

static void start(call *c)
{
    c->started = true;
    for (int peer = 0; peer < c->comm->size; peer++) {
        c->sent[peer] = MPI_REQUEST_NULL;
        if (!talks(c, peer, SEND))
            continue;
        size_t bytes = c->kind == REDUCE && peer != c->peer ? 0 : round_bytes(c);
        c->out[peer] = fake_new(sizeof(header) + bytes);
        *c->out[peer] = header_of(c);
        if (bytes)
            memcpy(c->out[peer] + 1, c->send + offset_of(c, c->kind == REDUCE_SCATTER ? peer : 0),
                   bytes);
        (c->kind == SEND ? MPI_Issend : MPI_Isend)(
            c->out[peer], (int)(sizeof(header) + bytes), MPI_BYTE, c->comm->world_rank[peer],
            FAKE_DATA_TAG + c->comm->family, MPI_COMM_WORLD, &c->sent[peer]);
    }
}

static bool matches(const call *c, const header *got)
{
    header own = header_of(c);
    if (got->comm != own.comm || got->kind != own.kind)
        return fake_violation("%s: mismatched order: a peer is in %s%s", names[c->kind],
                              names[got->kind],
                              got->comm != own.comm ? " on another communicator" : "");
    if (got->count != own.count)
        return fake_violation("%s: unequal counts: %zu here and %zu on a peer", names[c->kind],
                              c->count, (size_t)got->count);
    return memcmp(got, &own, sizeof own) == 0 ||
           fake_violation("%s: a peer has another type, reduction or root", names[c->kind]);
}

/* Whether all of its messages are in. */
static bool collect(call *c)
{
    for (int peer = 0; peer < c->comm->size; peer++) {
        if (c->in[peer] || !talks(c, peer, RECEIVE))
            continue;
        int found = 0;
        int bytes = 0;
        MPI_Message message = MPI_MESSAGE_NULL;
        MPI_Status status;
        MPI_Improbe(c->comm->world_rank[peer], FAKE_DATA_TAG + c->comm->family, MPI_COMM_WORLD,
                    &found, &message, &status);
        if (!found)
            return false;
        MPI_Get_count(&status, MPI_BYTE, &bytes);
        c->in[peer] = fake_new((size_t)bytes);
        MPI_Mrecv(c->in[peer], bytes, MPI_BYTE, &message, MPI_STATUS_IGNORE);
        if (!matches(c, c->in[peer]))
            c->comm->error = ncclInvalidUsage;
    }
    return true;
}

#define COMBINE(type, unsigned_type)                                                               \
    for (size_t i = 0; i < size_bytes / sizeof(type); i++) {                                       \
        type a = ((type *)total)[i];                                                               \
        type b = ((const type *)term)[i];                                                          \
        ((type *)total)[i] = sums ? (type)((unsigned_type)a + (unsigned_type)b) : a > b ? a : b;   \
    }

static void combine(void *total, const void *term, size_t size_bytes, sbp_dtype dtype, bool sums)
{
    if (dtype == SBP_INT64) {
        COMBINE(int64_t, uint64_t)
    } else if (dtype == SBP_BYTES) {
        COMBINE(uint8_t, uint8_t)
    } else {
        for (int64_t i = 0;
             i < (int64_t)size_bytes / (dtype == SBP_FP16 || dtype == SBP_BF16 ? 2 : 4); i++) {
            double a = sbp_element_get(total, i, dtype);
            double b = sbp_element_get(term, i, dtype);
            sbp_element_set(total, i, dtype, sums ? a + b : fmax(a, b));
        }
    }
}

static void deliver(const call *c)
{
    if (c->count == 0 || (c->kind == REDUCE && c->peer != c->comm->rank))
        return;
    for (int peer = 0; peer < c->comm->size; peer++) {
        if (!c->in[peer])
            continue;
        char *place = c->receive + offset_of(c, c->kind == ALL_GATHER ? peer : 0);
        if (c->kind < ALL_GATHER && peer > 0)
            combine(place, c->in[peer] + 1, round_bytes(c), types[c->type].dtype, c->op == ncclSum);
        else
            memcpy(place, c->in[peer] + 1, round_bytes(c));
    }
}

/* The message of an aborted call that nobody has received must stay in memory. */
static void end_round(call *c, bool aborted)
{
    static header *volatile abandoned[1024];
    static size_t abandoned_count;
    if (!aborted)
        deliver(c);
    for (int peer = 0; peer < c->comm->size && c->started; peer++) {
        free(c->in[peer]);
        if (c->sent[peer] == MPI_REQUEST_NULL) {
            free(c->out[peer]);
        } else {
            MPI_Request_free(&c->sent[peer]);
            abandoned[abandoned_count++ % (sizeof abandoned / sizeof *abandoned)] = c->out[peer];
        }
        c->in[peer] = c->out[peer] = NULL;
    }
    c->started = false;
    c->done += ROUND;
    c->ended = aborted || c->done >= c->count;
}

/* Whether the round has ended for a group's calls. After a fault it never does. */
static bool exchange(call *first)
{
    int sent = 1;
    for (call *c = first; c; c = c->next) {
        if (fake_gpu.network_down)
            c->comm->error = ncclRemoteError;
        if (!c->started && !c->comm->error)
            start(c);
    }
    for (call *c = first; c; c = c->next)
        if (c->comm->error || !collect(c) || c->comm->error)
            return false;
    for (call *c = first; c && sent; c = c->next)
        MPI_Testall(c->comm->size, c->sent, &sent, MPI_STATUSES_IGNORE);
    return sent;
}

static bool progress(void *work)
{
    call *first = *(call **)work;
    bool aborted = false;
    for (const call *c = first; c; c = c->next)
        aborted |= c->comm->gone;
    for (bool ended = false; !ended;) {
        if (!aborted && !exchange(first))
            return false;
        ended = true;
        for (call *c = first; c; c = c->next) {
            end_round(c, aborted);
            ended &= c->ended;
        }
    }
    for (call *next = NULL; first; first = next) {
        next = first->next;
        fake_release_communicator(first->comm);
        fake_calls_under_way--;
        free(first);
    }
    return true;
}

void fake_queue_operations(ncclComm_t comm)
{
    call *first = comm->unqueued;
    comm->unqueued = NULL;
    if (!first)
        return;
    cudaStream_t *usual = &comm->root->stream;
    if (*usual && *usual != first->stream)
        fake_violation(
            "NCCL: communicators that share buffers are on two streams, and would take turns");
    *usual = first->stream;
    fake_enqueue(first->stream, progress, &first, sizeof(call *));
}

/* nccl.h declares these two without prototypes. */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"

ncclResult_t ncclGroupStart(void)
{
    fake_group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    if (fake_group_depth == 0 && !fake_violation("ncclGroupEnd: no group has started"))
        return ncclInvalidUsage;
    if (--fake_group_depth > 0 || !group)
        return ncclSuccess;
    ncclComm_t comm = group->comm;
    comm->unqueued = group;
    group = NULL;
    group_end = &group;
    return fake_begin_call(comm);
}

static bool check_buffers(const call *c)
{
    const char *name = names[c->kind];
    size_t piece = piece_bytes(c);
    size_t all = piece * (size_t)c->comm->size;
    size_t own = piece * (size_t)c->comm->rank;
    bool receives = c->kind != SEND && (c->kind != REDUCE || c->peer == c->comm->rank);
    size_t sent = c->kind == RECEIVE ? 0 : c->kind == REDUCE_SCATTER ? all : piece;
    size_t received = !receives ? 0 : c->kind == ALL_GATHER ? all : piece;
    if ((sent && !fake_on_device(c->send, sent, name)) ||
        (received && !fake_on_device(c->receive, received, name)))
        return false;
    if (!sent || !received || c->send + sent <= c->receive || c->receive + received <= c->send)
        return true;
    return c->send + (c->kind == REDUCE_SCATTER ? own : 0) ==
               c->receive + (c->kind == ALL_GATHER ? own : 0) ||
           fake_violation("%s: its buffers overlap at a bad in-place offset", name);
}

static ncclResult_t submit(kind what, const void *send, void *receive, size_t count,
                           ncclDataType_t type, ncclRedOp_t op, int peer, ncclComm_t comm,
                           cudaStream_t stream)
{
    if ((!comm || peer < 0 || peer >= comm->size || !types[type].bytes ||
         (op != ncclSum && op != ncclMax) || (group && group->stream != stream)) &&
        !fake_violation("%s: a bad communicator, peer, type, reduction or stream", names[what]))
        return ncclInvalidArgument;
    const call c = {.kind = what,
                    .send = send,
                    .receive = receive,
                    .count = count,
                    .type = type,
                    .op = op,
                    .peer = peer,
                    .comm = comm,
                    .stream = stream};
    if (!comm || !check_buffers(&c))
        return ncclInvalidArgument;
    comm->under_way++;
    fake_calls_under_way++;
    ncclGroupStart();
    *group_end = memcpy(fake_new(sizeof c), &c, sizeof c);
    group_end = &(*group_end)->next;
    return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void *send, void *receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return submit(ALL_REDUCE, send, receive, count, type, op, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *send, void *receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return submit(REDUCE_SCATTER, send, receive, count, type, op, 0, comm, stream);
}

ncclResult_t ncclReduce(const void *send, void *receive, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    return submit(REDUCE, send, receive, count, type, op, root, comm, stream);
}

ncclResult_t ncclAllGather(const void *send, void *receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    return submit(ALL_GATHER, send, receive, count, type, ncclSum, 0, comm, stream);
}

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    return submit(SEND, send, NULL, count, type, ncclSum, peer, comm, stream);
}

ncclResult_t ncclRecv(void *receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return submit(RECEIVE, NULL, receive, count, type, ncclSum, peer, comm, stream);
}
