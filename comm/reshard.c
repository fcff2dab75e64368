/* A whole route on the caller's buffers. */
#include "comm/transfer.h"

struct sbp_reshard {
    sbp_arena *arena;
    sbp_comm *comm;
    sbp_shard shard; /* for a route without steps, which is a copy */
    int64_t element_bytes;
    int steps;
    sbp_transfer **transfer;
    void *between[2]; /* the layouts on the way take turns in these */
    void *scratch;
    size_t from_bytes, to_bytes; /* of this rank's shards */
    bool under_way;
    int step; /* that has begun and not ended; `steps` once all have */
    void *to;
};

static sbp_shard own_shard(const sbp_comm *comm, const sbp_route *route, int side)
{
    return sbp_route_shard(route, side, side ? &route->to : &route->from,
                           sbp_placement_index(&route->placement[side], comm->rank));
}

static sbp_status prepare(sbp_reshard **out, sbp_arena *arena, sbp_comm *comm,
                          const sbp_route *route, sbp_error *err)
{
    int needed = sbp_route_ranks(route);
    if (needed > comm->ranks)
        return SBP_BAD_INPUT(
            err, "the reshard needs %d ranks, and this run has %d; start it with mpirun -n %d",
            needed, comm->ranks, needed);

    sbp_reshard *r = *out = SBP_NEW(arena, sbp_reshard, 1);
    *r = (sbp_reshard){.arena = arena,
                       .comm = comm,
                       .shard = own_shard(comm, route, 0),
                       .element_bytes = sbp_dtype_bytes(route->dtype),
                       .steps = route->steps.count,
                       .transfer = SBP_NEW(arena, sbp_transfer *, route->steps.count)};
    sbp_shard target = own_shard(comm, route, 1);
    r->from_bytes = (size_t)(sbp_shape_elements(&r->shard.shape) * r->element_bytes);
    r->to_bytes = (size_t)(sbp_shape_elements(&target.shape) * r->element_bytes);
    sbp_route_buffers buffers = {0};
    for (int s = 0; s < r->steps; s++) {
        SBP_TRY(sbp_transfer_prepare(&r->transfer[s], arena, comm, route, s, false, err));
        buffers.scratch_bytes =
            sbp_max(buffers.scratch_bytes, sbp_transfer_scratch_bytes(r->transfer[s]));
        if (s + 1 < r->steps)
            buffers.between_bytes[s % 2] =
                sbp_max(buffers.between_bytes[s % 2], sbp_transfer_result_bytes(r->transfer[s]));
    }
    for (int i = 0; i < 2; i++)
        SBP_TRY(sbp_comm_alloc(&r->between[i], comm, arena, buffers.between_bytes[i], err));
    return sbp_comm_alloc(&r->scratch, comm, arena, buffers.scratch_bytes, err);
}

sbp_status sbp_reshard_create(sbp_reshard **out, sbp_comm *comm, const sbp_route *route,
                              sbp_error *err)
{
    sbp_arena *arena = sbp_arena_create();
    sbp_status status;
    SBP_GUARD(status, arena, err, prepare(out, arena, comm, route, err));
    status = sbp_comm_agree_on(comm, status, sbp_route_digest(route), "routes", err);
    for (int s = 0; status == SBP_OK && s < (*out)->steps; s++)
        status = sbp_transfer_connect((*out)->transfer[s], err);
    if (status != SBP_OK) {
        sbp_arena_free(arena);
        *out = NULL;
    }
    return status;
}

void sbp_reshard_free(sbp_reshard *reshard)
{
    if (!reshard)
        return;
    if (reshard->under_way)
        sbp_reshard_end(reshard, NULL);
    sbp_arena_free(reshard->arena);
}

static sbp_status begin_step(sbp_reshard *r, const void *from, sbp_error *err)
{
    void *to = r->step + 1 < r->steps ? r->between[r->step % 2] : r->to;
    return sbp_transfer_begin(r->transfer[r->step], to, from, r->scratch, err);
}

/* Ends the current step and begins the next, until one would have to wait for other ranks. */
static sbp_status advance(sbp_reshard *r, bool may_block, sbp_error *err)
{
    while (r->step < r->steps && (may_block || !sbp_transfer_blocks(r->transfer[r->step]))) {
        SBP_TRY(sbp_transfer_end(r->transfer[r->step], err));
        if (++r->step < r->steps)
            SBP_TRY(begin_step(r, r->between[(r->step - 1) % 2], err));
    }
    return SBP_OK;
}

static sbp_status check_buffer(const sbp_reshard *r, const char *name, const void *memory,
                               size_t size_bytes, sbp_error *err)
{
    const sbp_device *device = r->comm->device;
    if (size_bytes && (!memory || (device->reaches && !device->reaches(device, memory))))
        return SBP_BAD_INPUT(err, "`%s` is %s, and rank %d holds %s there", name,
                             memory ? "not this rank's GPU's memory" : "NULL", r->comm->rank,
                             sbp_bytes_text((int64_t)size_bytes).text);
    return SBP_OK;
}

sbp_status sbp_reshard_begin(sbp_reshard *r, void *to, const void *from, sbp_error *err)
{
    const sbp_device *device = r->comm->device;
    sbp_transport *transport = r->comm->transport;
    if (r->under_way)
        return SBP_BAD_INPUT(err, "this reshard is under way; end it before it begins again");
    SBP_TRY(check_buffer(r, "from", from, r->from_bytes, err));
    SBP_TRY(check_buffer(r, "to", to, r->to_bytes, err));
    if (r->from_bytes && r->to_bytes &&
        ((uintptr_t)to - (uintptr_t)from < r->from_bytes ||
         (uintptr_t)from - (uintptr_t)to < r->to_bytes))
        return SBP_BAD_INPUT(err, "`from` and `to` overlap; a reshard needs two buffers");
    if (transport->enter)
        SBP_TRY(transport->enter(transport, err));
    r->under_way = true;
    r->step = 0;
    r->to = to;
    if (r->steps == 0) {
        const sbp_region_copy all = {.region = &r->shard,
                                     .to = &r->shard,
                                     .from = &r->shard,
                                     .element_bytes = r->element_bytes};
        device->copy(device, to, from, &all);
        return SBP_OK;
    }
    SBP_TRY(begin_step(r, from, err));
    return advance(r, false, err);
}

sbp_status sbp_reshard_end(sbp_reshard *reshard, sbp_error *err)
{
    if (!reshard->under_way)
        return SBP_BAD_INPUT(err, "this reshard has not begun");
    reshard->under_way = false;
    SBP_TRY(advance(reshard, true, err));
    return sbp_comm_wait(reshard->comm, err);
}
