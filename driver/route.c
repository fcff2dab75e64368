/* The route of one reshard, on a config's cluster. */
#include <string.h>

#include "driver/cluster.h"
#include "planner/reshard/router.h"

static sbp_status adopt_placement(sbp_placement *out, sbp_arena *arena, const sbp_placement *given,
                                  sbp_error *err)
{
    SBP_TRY(sbp_mesh_check(&given->mesh, err));
    int count = sbp_mesh_devices(&given->mesh);
    *out = (sbp_placement){.mesh.axes = given->mesh.axes};
    memcpy(out->mesh.size, given->mesh.size, (size_t)given->mesh.axes * sizeof(int));
    if (!given->ranks)
        return SBP_OK;
    sbp_map seen = {.arena = sbp_arena_child(arena)};
    for (int i = 0; i < count; i++) {
        int rank = given->ranks[i];
        void **earlier = sbp_map_slot(&seen, &rank, sizeof rank);
        if (rank < 0 || rank >= SBP_MAX_DEVICES || *earlier)
            return SBP_BAD_INPUT(err, "rank %d is %s; mesh %s needs %d different ranks", rank,
                                 *earlier ? "listed twice" : "out of range",
                                 sbp_mesh_text(&given->mesh).text, count);
        *earlier = out;
    }
    sbp_arena_free(seen.arena);
    out->ranks = SBP_COPY(arena, given->ranks, count);
    return SBP_OK;
}

/* The cluster may be larger than the placements need. */
static sbp_status find_cluster(sbp_cluster *out, const sbp_config *config, int ranks,
                               sbp_error *err)
{
    bool described = false;
    for (int i = 0; config && i < config->assignments.count; i++)
        described |=
            strncmp(config->assignments.at[i].key->name, "cluster.", strlen("cluster.")) == 0;
    if (!described) {
        *out = sbp_cluster_of(sbp_preset_find("cpu"), 1, ranks);
        return SBP_OK;
    }
    return sbp_resolve_cluster_around(out, config, ranks, err);
}

static sbp_status make_route(sbp_route **out, sbp_arena *arena, const sbp_config *config,
                             const sbp_route *wanted, sbp_error *err)
{
    sbp_route *route = *out = SBP_NEW(arena, sbp_route, 1);
    *route = (sbp_route){.arena = arena, .shape = wanted->shape, .dtype = wanted->dtype};
    SBP_TRY(sbp_shape_check(&route->shape, err));
    SBP_TRY(sbp_dtype_check(route->dtype, err));
    for (int side = 0; side < 2; side++) {
        const char *end = side ? "to" : "from";
        sbp_placement *placement = &route->placement[side];
        sbp_layout *layout = side ? &route->to : &route->from;
        const sbp_layout *given = side ? &wanted->to : &wanted->from;
        SBP_TRY_AT(end, adopt_placement(placement, arena, &wanted->placement[side], err), err);
        SBP_TRY_AT(end, sbp_layout_adopt(layout, given, &route->shape, &placement->mesh, err), err);
    }
    sbp_cluster cluster;
    SBP_TRY(find_cluster(&cluster, config, sbp_route_ranks(route), err));
    route->device = sbp_print(arena, "%s", sbp_cluster_text(&cluster).text);
    if (!sbp_route_search(route, arena, &cluster))
        return SBP_BAD_INPUT(
            err,
            "no route leads from %s to %s: nothing turns into P(max), and it does not mix with P",
            sbp_layout_text(&route->from).text, sbp_layout_text(&route->to).text);
    return SBP_OK;
}

sbp_status sbp_route_create(sbp_route **out, const sbp_config *config, const sbp_shape *shape,
                            sbp_dtype dtype, const sbp_placement *source, const sbp_layout *from,
                            const sbp_placement *target, const sbp_layout *to, sbp_error *err)
{
    const sbp_route wanted = {.shape = *shape,
                              .dtype = dtype,
                              .placement = {*source, target ? *target : *source},
                              .from = *from,
                              .to = *to};
    SBP_RETURN_CREATED(out, arena, err, make_route(out, arena, config, &wanted, err));
}

void sbp_route_free(sbp_route *route)
{
    if (route)
        sbp_arena_free(route->arena);
}
