/* Collectives on NCCL, over device memory. Those that the next kernel waits for have one stream and
 * background ones another, so neither queues behind the other, and kernels run beside both. An
 * event at a collective's begin orders it after its packing, and one at its end before its use.
 *
 * NCCL's collectives take one count for all ranks. Uneven pieces go as a group of sends and
 * receives, or of reductions to each rank. */
#include "comm/nccl/transport.h"

enum { DEFAULT_TIMEOUT_S = 600 };

typedef struct {
    cudaEvent_t done;
} nccl_exchange;

static sbp_status prepare(sbp_exchange *x, sbp_arena *arena, sbp_error *err)
{
    nccl_exchange *own = x->state = SBP_NEW(arena, nccl_exchange, 1);
    return sbp_cuda_make_event(&own->done, arena, err);
}

/* For the result of putting something on a stream. */
static sbp_status queued(sbp_nccl *n, sbp_cuda_queue *queue, cudaError_t code, sbp_error *err)
{
    SBP_TRY(sbp_cuda_check(code, "ordering two streams", err));
    sbp_cuda_pace(n->cuda, queue);
    return sbp_nccl_settle(n, ncclSuccess, "waiting", err);
}

typedef struct {
    const sbp_exchange *x;
    char *receive;
    const char *send;
    ncclDataType_t type;
    ncclRedOp_t op;
    ncclComm_t comm;
    cudaStream_t stream;
} nccl_call;

static ncclResult_t queue_for_peer(const nccl_call *c, int peer)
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
    if (received && !sbp_nccl_has_failed(code))
        code = ncclRecv(c->receive + x->receive.offset[peer] * width, received, c->type, peer,
                        c->comm, c->stream);
    return code;
}

static ncclResult_t queue(const nccl_call *c)
{
    const sbp_exchange *x = c->x;
    size_t count = (size_t)x->send.count[0];
    const sbp_pieces *pieces = x->collective == SBP_ALL_GATHER ? &x->receive : &x->send;
    if (x->collective < SBP_ALL_TO_ALL && sbp_pieces_are_even(pieces, x->group->size)) {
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
    for (int peer = 0; peer < x->group->size && !sbp_nccl_has_failed(code); peer++)
        code = queue_for_peer(c, peer);
    ncclResult_t ended = ncclGroupEnd();
    return sbp_nccl_has_failed(code) ? code : ended;
}

/* A wait takes an event as it was last recorded, so `ready` serves every collective. */
static sbp_status begin(sbp_transport *t, sbp_exchange *x, void *receive, const void *send,
                        sbp_error *err)
{
    static const ncclDataType_t types[] = {
        [SBP_FP32] = ncclFloat32, [SBP_FP16] = ncclFloat16, [SBP_BF16] = ncclBfloat16,
        [SBP_INT32] = ncclInt32,  [SBP_INT64] = ncclInt64,  [SBP_BYTES] = ncclUint8};
    sbp_nccl *n = (sbp_nccl *)t;
    sbp_cuda_queue *compute = &n->cuda->compute;
    sbp_cuda_queue *own = &n->stream[x->group->is_background].queue;
    SBP_TRY(queued(n, compute, cudaEventRecord(n->ready, compute->stream), err));
    SBP_TRY(queued(n, own, cudaStreamWaitEvent(own->stream, n->ready, 0), err));
    const nccl_call c = {.x = x,
                         .receive = receive,
                         .send = send,
                         .type = types[x->dtype],
                         .op = x->takes_max ? ncclMax : ncclSum,
                         .comm = ((sbp_channel *)x->group->state)->comm,
                         .stream = own->stream};
    SBP_TRY(sbp_nccl_settle(n, queue(&c), sbp_collective_name(x->collective), err));
    sbp_cuda_pace(n->cuda, own);
    return queued(n, own, cudaEventRecord(((nccl_exchange *)x->state)->done, own->stream), err);
}

static sbp_status end(sbp_transport *t, sbp_exchange *x, sbp_error *err)
{
    sbp_nccl *n = (sbp_nccl *)t;
    sbp_cuda_queue *compute = &n->cuda->compute;
    return queued(n, compute,
                  cudaStreamWaitEvent(compute->stream, ((nccl_exchange *)x->state)->done, 0), err);
}

static sbp_status enter(sbp_transport *t, sbp_error *err)
{
    sbp_nccl *n = (sbp_nccl *)t;
    sbp_cuda_queue *compute = &n->cuda->compute;
    SBP_TRY(sbp_cuda_check(cudaEventRecord(n->ready, n->callers_stream),
                           "marking the caller's stream", err));
    return queued(n, compute, cudaStreamWaitEvent(compute->stream, n->ready, 0), err);
}

/* The compute stream waits for every collective that has ended, so it alone is watched. */
static sbp_status wait_for_stream(sbp_transport *t, sbp_error *err)
{
    return sbp_nccl_wait((sbp_nccl *)t, NULL, err);
}

/* A fault is kept, and the next collective or wait reports it. */
static void wait_for_device(void *nccl, cudaEvent_t event)
{
    sbp_nccl_wait(nccl, event, NULL);
}

static sbp_status open_module(const sbp_device **device, sbp_transport **transport,
                              sbp_arena *arena, const sbp_comm_options *options, int local_rank,
                              sbp_error *err)
{
    sbp_nccl *n = SBP_NEW(arena, sbp_nccl, 1);
    *n = (sbp_nccl){.table = {.connect = sbp_nccl_connect,
                              .prepare = prepare,
                              .begin = begin,
                              .end = end,
                              .enter = enter,
                              .wait = wait_for_stream,
                              .poll = sbp_nccl_poll},
                    .arena = arena,
                    .callers_stream = options->cuda_stream,
                    .timeout_s = options->timeout_s > 0 ? options->timeout_s : DEFAULT_TIMEOUT_S,
                    .ranks = MPI_COMM_NULL};
    SBP_TRY(sbp_cuda_open(&n->cuda, arena, options->keep_current_gpu ? -1 : local_rank, err));
    n->cuda->wait = wait_for_device;
    n->cuda->waiter = n;
    SBP_TRY(sbp_cuda_make_event(&n->ready, arena, err));
    for (int l = 0; l < SBP_COUNT(n->stream); l++)
        SBP_TRY(sbp_cuda_open_queue(&n->stream[l].queue, arena, true, err));
    sbp_arena_defer(arena, sbp_nccl_close, n);
    *device = &n->cuda->typed[SBP_FP32].table;
    *transport = &n->table;
    return SBP_OK;
}

SBP_API const sbp_gpu_module sbp_gpu_module_table = {.version = SBP_GPU_MODULE_VERSION,
                                                     .probe = sbp_cuda_probe,
                                                     .open = open_module,
                                                     .join = sbp_nccl_join};
