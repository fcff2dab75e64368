/* What a reshard costs, and the fix that asks for it. */
#include <string.h>

#include "diagnose/logs/case.h"
#include "planner/reshard/router.h"

enum { STAND_IN_BITS = 40 }; /* every stand-in tensor has 2^40 elements */

static sbp_shape stand_in_shape(int dims)
{
    sbp_shape shape = {.dims = dims};
    for (int d = 0; d < dims; d++)
        shape.extent[d] = (int64_t)1 << (STAND_IN_BITS / dims + (d ? 0 : STAND_IN_BITS % dims));
    return shape;
}

static sbp_mesh stand_in_mesh(int axes)
{
    sbp_mesh mesh = {.axes = axes};
    for (int a = 0; a < axes; a++)
        mesh.size[a] = 2;
    return mesh;
}

/* One switch that passes a byte per ns. Local copies and the number of steps only break ties. */
static sbp_cluster flat_cluster(const sbp_route *route)
{
    double start_s = (double)sbp_shape_elements(&route->shape) * 1e-12 /
                     sbp_mesh_devices(&route->placement[0].mesh);
    return (sbp_cluster){
        .device = {.name = "flat", .memory_bytes_per_s = 1e14, .collective_s = start_s},
        .devices_per_node = sbp_route_ranks(route),
        .levels = 1,
        .level = {{.size = sbp_route_ranks(route), .bytes_per_s = 1e9}}};
}

static const char *step_text(const sbp_case *c, const sbp_step *step)
{
    const char *name = sbp_collective_name(step->collective);
    return sbp_step_is_local(step) || step->collective == SBP_SEND_RECEIVE || step->from.axes == 1
               ? name
               : sbp_print(c->arena, "%s on %s", name, sbp_case_axes_text(c, step->axes));
}

static sbp_traffic search(sbp_case *c, sbp_route *route)
{
    sbp_traffic traffic = {.how = ""};
    sbp_cluster cluster = flat_cluster(route);
    sbp_route_search(route, c->scratch,
                     &cluster); /* nothing here goes to P(max), so there is one */
    for (int s = 0; s < route->steps.count; s++) {
        const sbp_step *step = &route->steps.at[s];
        traffic.bytes += step->bytes;
        if (step->collective != SBP_SEND_RECEIVE || step->bytes)
            traffic.how = sbp_join(c->arena, traffic.how, ", then ", step_text(c, step));
    }
    traffic.makes_partial =
        sbp_layout_axes(&route->to, SBP_PARTIAL) & ~sbp_layout_axes(&route->from, SBP_PARTIAL);
    return traffic;
}

sbp_traffic sbp_case_traffic(sbp_case *c, const sbp_shape *shape, const sbp_layout *from,
                             const sbp_layout *to, const sbp_placement *ends)
{
    bool has_mesh = ends || c->mesh.axes == from->axes;
    sbp_placement own = {.mesh = has_mesh ? c->mesh : stand_in_mesh(from->axes)};
    int dims = (int)sbp_max(1, sbp_max(sbp_layout_dims(from), sbp_layout_dims(to)));
    sbp_route route = {.shape = shape ? *shape : stand_in_shape(dims),
                       .dtype = c->dtype ? *c->dtype : SBP_FP32,
                       .placement = {ends ? ends[0] : own, ends ? ends[1] : own}};
    sbp_layout_adopt(&route.from, from, &route.shape, &route.placement[0].mesh, NULL);
    sbp_layout_adopt(&route.to, to, &route.shape, &route.placement[1].mesh, NULL);

    const char *key =
        sbp_print(c->scratch, "%s %s %s %d %s %s", sbp_case_axes_text(c, (1U << from->axes) - 1),
                  sbp_shape_text(&route.shape).text, sbp_mesh_text(&own.mesh).text, route.dtype,
                  sbp_layout_text(from).text, sbp_layout_text(to).text);
    void *unshared = NULL;
    void **known = ends ? &unshared : sbp_name_slot(c->routes, key);
    if (!*known) {
        sbp_traffic found = search(c, &route);
        *known = sbp_copy(c->arena, &found, sizeof found);
    }
    sbp_traffic traffic = *(const sbp_traffic *)*known;
    traffic.is_measured = (shape && has_mesh) || !traffic.bytes;
    return traffic;
}

const char *sbp_traffic_text(sbp_case *c, sbp_traffic traffic)
{
    if (!traffic.bytes || !traffic.is_measured)
        return traffic.bytes ? "some traffic" : "no traffic";
    if (!c->dtype)
        sbp_case_note(c, "bytes are for fp32; --dtype gives another type");
    return sbp_print(c->scratch, "%s per device", sbp_bytes_text(traffic.bytes).text);
}

void sbp_case_offer_reshard(sbp_case *c, const char *purpose, const char *tensor,
                            const sbp_shape *shape, const sbp_layout *from, const sbp_layout *to,
                            const sbp_spec_order *order)
{
    /* P(max) stands for any reduction but a sum, so it cannot be written back. */
    sbp_layout target = sbp_layout_with(*to, sbp_layout_axes(to, SBP_PARTIAL_MAX), SBP_BROADCAST);
    sbp_traffic traffic = sbp_case_traffic(c, shape, from, &target, NULL);
    sbp_fix *fix = sbp_case_fix(c, "%s%s%s%s%s", purpose, *traffic.how ? ", by " : "", traffic.how,
                                traffic.is_measured ? ", with " : "",
                                traffic.is_measured ? sbp_traffic_text(c, traffic) : "");
    fix->code = c->dialect->reshard(c, tensor, &target, order);
    fix->traffic_bytes = traffic.is_measured ? traffic.bytes : -1;
}
