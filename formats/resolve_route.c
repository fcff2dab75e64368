/* The route of one reshard, on a config's cluster. */
#include "formats/resolve.h"

static sbp_status make_route(sbp_route **out, sbp_arena *arena, const sbp_config *config,
                             const sbp_route *wanted, sbp_error *err)
{
    const sbp_mesh *mesh = &wanted->mesh;
    sbp_layout from;
    sbp_layout to;
    SBP_TRY(sbp_mesh_check(mesh, err));
    SBP_TRY(sbp_shape_check(&wanted->shape, err));
    SBP_TRY(sbp_dtype_check(wanted->dtype, err));
    SBP_TRY(sbp_layout_adopt(&from, &wanted->from, &wanted->shape, mesh, err));
    SBP_TRY(sbp_layout_adopt(&to, &wanted->to, &wanted->shape, mesh, err));

    sbp_cluster cluster = sbp_cluster_of(sbp_preset_find("cpu"), 1, sbp_mesh_devices(mesh));
    sbp_dtype precision;
    if (config)
        SBP_TRY(sbp_resolve_cluster(&cluster, &precision, config, NULL, mesh, config->name, err));
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_routers *routers = NULL;
    SBP_TRY(sbp_routers_new(&routers, scratch, &cluster, mesh, err));
    SBP_TRY(sbp_routers_check(routers, &wanted->shape, err));
    sbp_router *router = sbp_routers_get(routers, &wanted->shape, wanted->dtype,
                                         sbp_layout_axes(&from, SBP_PARTIAL_MAX));
    const sbp_route *found = sbp_router_route(router, &from, &to);
    if (!found)
        return SBP_BAD_INPUT(err, "no route leads from %s to %s: %s", sbp_layout_text(&from).text,
                             sbp_layout_text(&to).text,
                             wanted->dtype == SBP_INT32
                                 ? "integers are never partial"
                                 : "nothing turns into P(max), and it does not mix with P");
    sbp_route *route = *out = sbp_copy(arena, found, sizeof *found);
    route->arena = arena;
    route->steps.capacity = found->steps.count;
    route->steps.at =
        sbp_copy(arena, found->steps.at, (size_t)found->steps.count * sizeof(sbp_step));
    sbp_arena_free(scratch);
    return SBP_OK;
}

sbp_status sbp_route_create(sbp_route **out, const sbp_config *config, const sbp_shape *shape,
                            sbp_dtype dtype, const sbp_mesh *mesh, const sbp_layout *from,
                            const sbp_layout *to, sbp_error *err)
{
    const sbp_route wanted = {
        .shape = *shape, .dtype = dtype, .mesh = *mesh, .from = *from, .to = *to};
    sbp_arena *arena = sbp_arena_create();
    sbp_status status;
    SBP_GUARD(status, arena, err, make_route(out, arena, config, &wanted, err));
    if (status != SBP_OK) {
        sbp_arena_free(arena);
        *out = NULL;
    }
    return status;
}

void sbp_route_free(sbp_route *route)
{
    if (route)
        sbp_arena_free(route->arena);
}
