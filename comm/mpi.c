/* Collectives on MPI, over host memory.
 *
 * Slices travel as messages that start in begin(), and so do a pair's gathers and scatters. The
 * rest uses MPI's blocking collectives in end(): those have its tuned algorithms, and its
 * nonblocking ones are slower and make no progress in between either. MPI counts in int, so
 * whatever is larger goes in parts. */
#include "comm/transport.h"
#include "libsbp/number.h"

enum {
    PART = 1 << 30,        /* elements of a collective, and bytes of a message */
    REDUCED_PART = 1 << 24 /* elements; MPI allocates buffers in proportion */
};

typedef struct {
    int64_t element_bytes;
    bool by_messages;
    MPI_Request *requests;
    int pending;

    MPI_Datatype type;
    MPI_Op op;
    bool even;
    int *count, *offset; /* of the pieces; NULL if together they are more than a part */
    char *receive;       /* between begin and end */
    const char *send;
} mpi_exchange;

/* MPI has no 16-bit floats, and Open MPI 4.1's vector code saturates sums of bytes. */
#define REDUCTION(name, type, formula)                                                             \
    static void name(void *in, void *inout, int *count, MPI_Datatype *datatype)                    \
    {                                                                                              \
        (void)datatype;                                                                            \
        for (int i = 0, n = *count; i < n; i++) {                                                  \
            type a = ((const type *)in)[i];                                                        \
            type b = ((const type *)inout)[i];                                                     \
            ((type *)inout)[i] = (type)(formula);                                                  \
        }                                                                                          \
    }

REDUCTION(add_fp16, uint16_t, sbp_to_fp16(sbp_from_fp16(a) + sbp_from_fp16(b)))
REDUCTION(max_fp16, uint16_t, sbp_from_fp16(a) > sbp_from_fp16(b) ? a : b)
REDUCTION(add_bf16, uint16_t, sbp_to_bf16(sbp_from_bf16(a) + sbp_from_bf16(b)))
REDUCTION(max_bf16, uint16_t, sbp_from_bf16(a) > sbp_from_bf16(b) ? a : b)
REDUCTION(add_bytes, uint8_t, a + b)

static sbp_status connect_group(sbp_transport *t, sbp_group *group, MPI_Comm world, sbp_error *err)
{
    (void)t;
    return sbp_mpi_check(MPI_Comm_split(world, group->index < 0 ? MPI_UNDEFINED : group->color,
                                        group->index, &group->mpi),
                         "making a group", err);
}

static void free_op(void *op)
{
    MPI_Op_free(op);
}

static sbp_status prepare(sbp_exchange *x, sbp_arena *arena, sbp_error *err)
{
    const struct {
        MPI_Datatype type;
        MPI_User_function *own[2]; /* the sum and the maximum; NULL where MPI's will do */
    } types[] = {[SBP_FP32] = {.type = MPI_FLOAT},
                 [SBP_FP16] = {MPI_UINT16_T, {add_fp16, max_fp16}},
                 [SBP_BF16] = {MPI_UINT16_T, {add_bf16, max_bf16}},
                 [SBP_INT32] = {.type = MPI_INT32_T},
                 [SBP_INT64] = {.type = MPI_INT64_T},
                 [SBP_BYTES] = {MPI_UINT8_T, {add_bytes}}};
    int size = x->group->size;
    bool gathers = x->collective == SBP_ALL_GATHER;
    const sbp_pieces *pieces = gathers ? &x->receive : &x->send;
    mpi_exchange *p = x->state = SBP_NEW(arena, mpi_exchange, 1);
    p->element_bytes = sbp_dtype_bytes(x->dtype);
    p->type = types[x->dtype].type;
    if (pieces->offset[size - 1] + pieces->count[size - 1] <= PART) {
        p->count = SBP_NEW(arena, int, size);
        p->offset = SBP_NEW(arena, int, size);
    }
    bool reduces = x->collective == SBP_ALL_REDUCE || x->collective == SBP_REDUCE_SCATTER;
    p->by_messages = x->collective >= SBP_ALL_TO_ALL || (gathers && !p->count) ||
                     (size == 2 && x->collective != SBP_ALL_REDUCE);
    int64_t messages = 0;
    for (int i = 0; i < size; i++)
        messages += 2 + (x->send.count[i] + x->receive.count[i]) * p->element_bytes / PART;
    p->requests = SBP_NEW(arena, MPI_Request, messages);
    MPI_User_function *own = types[x->dtype].own[x->takes_max];
    p->op = x->takes_max ? MPI_MAX : MPI_SUM;
    if (reduces && own) {
        SBP_TRY(sbp_mpi_check(MPI_Op_create(own, 1, &p->op), "making a reduction", err));
        sbp_arena_defer(arena, free_op, &p->op);
    }
    return SBP_OK;
}

/* Each rank starts with its next neighbour, so that no rank is everyone's first. */
static int post(mpi_exchange *p, const sbp_exchange *x, bool sends)
{
    const sbp_group *group = x->group;
    const sbp_pieces *pieces = sends ? &x->send : &x->receive;
    int code = MPI_SUCCESS;
    for (int distance = 1; distance < group->size; distance++) {
        int peer = (group->index + (sends ? distance : group->size - distance)) % group->size;
        /* The peer's term of a scatter lands where the result belongs. */
        int64_t at = !sends && x->collective == SBP_REDUCE_SCATTER
                         ? 0
                         : pieces->offset[peer] * p->element_bytes;
        int64_t stop = at + pieces->count[peer] * p->element_bytes;
        for (; at < stop && code == MPI_SUCCESS; at += PART) {
            int bytes = (int)sbp_min(PART, stop - at);
            MPI_Request *request = &p->requests[p->pending++];
            code = sends
                       ? MPI_Isend(p->send + at, bytes, MPI_BYTE, peer, 0, group->mpi, request)
                       : MPI_Irecv(p->receive + at, bytes, MPI_BYTE, peer, 0, group->mpi, request);
        }
    }
    return code;
}

static sbp_status begin(sbp_transport *t, sbp_exchange *x, void *receive, const void *send,
                        sbp_error *err)
{
    (void)t;
    mpi_exchange *p = x->state;
    int own = x->group->index;
    p->receive = receive;
    p->send = send;
    p->pending = 0;
    const sbp_pieces *pieces = x->collective == SBP_ALL_GATHER ? &x->receive : &x->send;
    p->even = sbp_pieces_are_even(pieces, x->group->size);
    for (int i = 0; p->count && i < x->group->size; i++) {
        p->count[i] = (int)pieces->count[i];
        p->offset[i] = (int)pieces->offset[i];
    }
    if (!p->by_messages)
        return SBP_OK;
    SBP_TRY(sbp_mpi_check(post(p, x, false), "a receive", err));
    SBP_TRY(sbp_mpi_check(post(p, x, true), "a send", err));
    if (x->collective == SBP_ALL_GATHER && x->receive.count[own])
        memcpy(p->receive + x->receive.offset[own] * p->element_bytes, send,
               (size_t)(x->receive.count[own] * p->element_bytes));
    return SBP_OK;
}

/* Reduces `count` elements from `offset` of send into the start of receive, on `root` or on all. */
static int reduce_in_parts(const mpi_exchange *p, const sbp_group *group, int64_t offset,
                           int64_t count, int root)
{
    int code = MPI_SUCCESS;
    for (int64_t done = 0; done < count && code == MPI_SUCCESS; done += REDUCED_PART) {
        int part = (int)sbp_min(REDUCED_PART, count - done);
        const void *send = p->send + (offset + done) * p->element_bytes;
        void *receive =
            root < 0 || root == group->index ? p->receive + done * p->element_bytes : NULL;
        code = root < 0 ? MPI_Allreduce(send == receive ? MPI_IN_PLACE : send, receive, part,
                                        p->type, p->op, group->mpi)
                        : MPI_Reduce(send, receive, part, p->type, p->op, root, group->mpi);
    }
    return code;
}

static int add_own_term(const mpi_exchange *p, const sbp_exchange *x)
{
    int own = x->group->index;
    int code = MPI_SUCCESS;
    for (int64_t done = 0; done < x->send.count[own] && code == MPI_SUCCESS; done += PART)
        code = MPI_Reduce_local(p->send + (x->send.offset[own] + done) * p->element_bytes,
                                p->receive + done * p->element_bytes,
                                (int)sbp_min(PART, x->send.count[own] - done), p->type, p->op);
    return code;
}

static int finish(mpi_exchange *p, const sbp_exchange *x)
{
    const sbp_group *group = x->group;
    if (p->by_messages) {
        int code = MPI_Waitall(p->pending, p->requests, MPI_STATUSES_IGNORE);
        return code == MPI_SUCCESS && x->collective == SBP_REDUCE_SCATTER ? add_own_term(p, x)
                                                                          : code;
    }
    if (x->collective == SBP_ALL_REDUCE)
        return reduce_in_parts(p, group, 0, x->send.count[0], -1);
    if (x->collective == SBP_ALL_GATHER)
        return p->even ? MPI_Allgather(p->send, p->count[0], p->type, p->receive, p->count[0],
                                       p->type, group->mpi)
                       : MPI_Allgatherv(p->send, p->count[group->index], p->type, p->receive,
                                        p->count, p->offset, p->type, group->mpi);
    if (p->count) /* also for even pieces: MPI_Reduce_scatter_block is slower */
        return MPI_Reduce_scatter(p->send, p->receive, p->count, p->type, p->op, group->mpi);
    int code = MPI_SUCCESS;
    for (int root = 0; root < group->size && code == MPI_SUCCESS; root++)
        code = reduce_in_parts(p, group, x->send.offset[root], x->send.count[root], root);
    return code;
}

static sbp_status end(sbp_transport *t, sbp_exchange *x, sbp_error *err)
{
    (void)t;
    return sbp_mpi_check(finish(x->state, x), sbp_collective_name(x->collective), err);
}

const sbp_transport sbp_mpi_transport = {
    .connect = connect_group, .prepare = prepare, .begin = begin, .end = end};
