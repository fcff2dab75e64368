/* Every step is the same in outline: a rank owes each peer the overlap of its old shard with the
 * peer's new one, and is owed the reverse. Only the collective that carries the pieces differs. */
#include "comm/transfer.h"

struct sbp_transfer {
    sbp_comm *comm;
    sbp_step step;
    int64_t element_bytes;
    sbp_shard from, to;
    bool keeps;                 /* of a local step: whether this rank's values go on */
    sbp_shard *sent, *received; /* by peer; a piece that an earlier peer gets too is empty here */
    sbp_exchange exchange;
    char *target, *staged; /* between begin and end */
};

static void find_pieces(sbp_transfer *t, sbp_arena *arena, const sbp_route *route)
{
    const sbp_mesh *mesh = &route->mesh;
    const sbp_step *step = &t->step;
    sbp_exchange *x = &t->exchange;
    int size = x->group->size;
    unsigned replicated = step->axes & sbp_layout_axes(&step->to, SBP_BROADCAST);
    t->sent = SBP_NEW(arena, sbp_shard, size);
    t->received = SBP_NEW(arena, sbp_shard, size);
    x->send = (sbp_pieces){SBP_NEW(arena, int64_t, size), SBP_NEW(arena, int64_t, size)};
    x->receive = (sbp_pieces){SBP_NEW(arena, int64_t, size), SBP_NEW(arena, int64_t, size)};
    bool reduces = step->collective == SBP_ALL_REDUCE || step->collective == SBP_REDUCE_SCATTER;
    int64_t sent = 0;
    int64_t received = 0;
    for (int i = 0; i < size; i++) {
        int peer = sbp_group_member(mesh, step->axes, t->comm->rank, i);
        int twin = sbp_group_index(mesh, step->axes, sbp_group_member(mesh, replicated, peer, 0));
        sbp_shard wanted = sbp_shard_of(&route->shape, mesh, &step->to, peer);
        sbp_shard held = sbp_shard_of(&route->shape, mesh, &step->from, peer);
        sbp_shard owed = sbp_shard_overlap(&t->from, &wanted);
        x->send.count[i] = sbp_shape_elements(&owed.shape);
        x->send.offset[i] = twin < i ? x->send.offset[twin] : sent;
        t->sent[i] = twin < i ? (sbp_shard){.shape.dims = 1} : owed;
        sent += twin < i ? 0 : x->send.count[i];
        t->received[i] = sbp_shard_overlap(&held, &t->to);
        x->receive.count[i] = sbp_shape_elements(&t->received[i].shape);
        x->receive.offset[i] = received;
        received += reduces ? 0 : x->receive.count[i];
    }
}

sbp_status sbp_transfer_prepare(sbp_transfer **out, sbp_arena *arena, sbp_comm *comm,
                                const sbp_route *route, int step, sbp_error *err)
{
    sbp_transfer *t = *out = SBP_NEW(arena, sbp_transfer, 1);
    const sbp_step *s = &route->steps.at[step];
    t->comm = comm;
    t->step = *s;
    t->element_bytes = sbp_dtype_bytes(route->dtype);
    t->from = sbp_shard_of(&route->shape, &route->mesh, &s->from, comm->rank);
    t->to = sbp_shard_of(&route->shape, &route->mesh, &s->to, comm->rank);
    /* When replicas become the terms of a sum, the first keeps the value and the others hold zeros.
     */
    unsigned spent =
        sbp_layout_axes(&s->from, SBP_BROADCAST) & sbp_layout_axes(&s->to, SBP_PARTIAL);
    t->keeps = sbp_group_index(&route->mesh, spent, comm->rank) == 0;
    if (sbp_step_is_local(s))
        return SBP_OK;
    t->exchange = (sbp_exchange){s->collective, .dtype = route->dtype,
                                 .takes_max = sbp_layout_axes(&s->from, SBP_PARTIAL_MAX)};
    SBP_TRY(sbp_comm_group(&t->exchange.group, comm, &route->mesh, s->axes, err));
    find_pieces(t, arena, route);
    return comm->transport->prepare(&t->exchange, arena, err);
}

sbp_status sbp_transfer_connect(sbp_transfer *transfer, sbp_error *err)
{
    sbp_group *group = transfer->exchange.group;
    if (!group || group->connected)
        return SBP_OK;
    SBP_TRY(transfer->comm->transport->connect(group, transfer->comm->world, err));
    group->connected = true;
    return SBP_OK;
}

static void copy(const sbp_transfer *t, void *to, const sbp_shard *target, const void *from,
                 const sbp_shard *source, const sbp_shard *region)
{
    const sbp_device *device = t->comm->device;
    if (sbp_shape_elements(&region->shape))
        device->copy(device, to, from,
                     &(sbp_region_copy){region, target, source, t->element_bytes});
}

static void run_local(const sbp_transfer *t, void *to, const void *from)
{
    const sbp_device *device = t->comm->device;
    sbp_shard both = sbp_shard_overlap(&t->from, &t->to);
    if (!t->keeps || !sbp_shape_equal(&both.shape, &t->to.shape))
        device->zero(device, to, (size_t)(sbp_shape_elements(&t->to.shape) * t->element_bytes));
    if (t->keeps)
        copy(t, to, &t->to, from, &t->from, &both);
}

sbp_status sbp_transfer_begin(sbp_transfer *t, void *to, const void *from, void *scratch,
                              sbp_error *err)
{
    if (sbp_step_is_local(&t->step)) {
        run_local(t, to, from);
        return SBP_OK;
    }
    sbp_exchange *x = &t->exchange;
    for (int i = 0; t->step.packs && i < x->group->size; i++)
        copy(t, (char *)scratch + x->send.offset[i] * t->element_bytes, &t->sent[i], from, &t->from,
             &t->sent[i]);
    t->target = t->staged = to;
    if (t->step.unpacks)
        t->staged =
            (char *)scratch + (t->step.packs ? t->step.from_elements * t->element_bytes : 0);
    return t->comm->transport->begin(x, t->staged, t->step.packs ? scratch : from, err);
}

sbp_status sbp_transfer_end(sbp_transfer *t, sbp_error *err)
{
    if (sbp_step_is_local(&t->step))
        return SBP_OK;
    sbp_exchange *x = &t->exchange;
    SBP_TRY(t->comm->transport->end(x, err));
    for (int i = 0; t->step.unpacks && i < x->group->size; i++)
        copy(t, t->target, &t->to, t->staged + x->receive.offset[i] * t->element_bytes,
             &t->received[i], &t->received[i]);
    return SBP_OK;
}
