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
};

static sbp_status prepare(sbp_reshard **out, sbp_arena *arena, sbp_comm *comm,
                          const sbp_route *route, sbp_error *err)
{
    if (sbp_mesh_devices(&route->mesh) != comm->ranks)
        return SBP_BAD_INPUT(err, "mesh %s needs %d ranks, and the communicator has %d",
                             sbp_mesh_text(&route->mesh).text, sbp_mesh_devices(&route->mesh),
                             comm->ranks);
    sbp_reshard *r = *out = SBP_NEW(arena, sbp_reshard, 1);
    *r = (sbp_reshard){arena,
                       comm,
                       sbp_shard_of(&route->shape, &route->mesh, &route->from, comm->rank),
                       sbp_dtype_bytes(route->dtype),
                       route->steps.count,
                       .transfer = SBP_NEW(arena, sbp_transfer *, route->steps.count)};
    int64_t between[2] = {0};
    int64_t scratch = 0;
    for (int s = 0; s < r->steps; s++) {
        SBP_TRY(sbp_transfer_prepare(&r->transfer[s], arena, comm, route, s, err));
        scratch = sbp_max(scratch, sbp_step_scratch_elements(&route->steps.at[s]));
        if (s + 1 < r->steps)
            between[s % 2] = sbp_max(between[s % 2], route->steps.at[s].to_elements);
    }
    for (int i = 0; i < 2; i++)
        SBP_TRY(sbp_comm_alloc(&r->between[i], comm, arena, between[i] * r->element_bytes, err));
    return sbp_comm_alloc(&r->scratch, comm, arena, scratch * r->element_bytes, err);
}

static sbp_status connect_all(sbp_reshard *reshard, sbp_error *err)
{
    for (int s = 0; s < reshard->steps; s++)
        SBP_TRY(sbp_transfer_connect(reshard->transfer[s], err));
    return SBP_OK;
}

sbp_status sbp_reshard_create(sbp_reshard **out, sbp_comm *comm, const sbp_route *route,
                              sbp_error *err)
{
    sbp_arena *arena = sbp_arena_create();
    sbp_status status;
    SBP_GUARD(status, arena, err, prepare(out, arena, comm, route, err));
    status = sbp_comm_agree(comm, status, err);
    if (status == SBP_OK)
        status = connect_all(*out, err);
    if (status != SBP_OK) {
        sbp_arena_free(arena);
        *out = NULL;
    }
    return status;
}

void sbp_reshard_free(sbp_reshard *reshard)
{
    if (reshard)
        sbp_arena_free(reshard->arena);
}

sbp_status sbp_reshard_run(sbp_reshard *reshard, void *to, const void *from, sbp_error *err)
{
    const sbp_device *device = reshard->comm->device;
    const sbp_shard *shard = &reshard->shard;
    if (reshard->steps == 0)
        device->copy(device, to, from,
                     &(sbp_region_copy){shard, shard, shard, reshard->element_bytes});
    for (int s = 0; s < reshard->steps; s++) {
        void *next = s + 1 < reshard->steps ? reshard->between[s % 2] : to;
        SBP_TRY(sbp_transfer_begin(reshard->transfer[s], next, from, reshard->scratch, err));
        SBP_TRY(sbp_transfer_end(reshard->transfer[s], err));
        from = next;
    }
    return SBP_OK;
}
