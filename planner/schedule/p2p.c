/* What passes between stages. All stages have the same mesh and layouts, so a rank deals only with
 * its peers, and a buffer goes as it is. */
#include "planner/schedule/lowering.h"

/* A route of one step, which treats a rank's buffer as a vector. */
static sbp_route *route_of(sbp_lowering *l, int64_t elements, sbp_dtype dtype, sbp_step step)
{
    sbp_route *route = SBP_NEW(l->arena, sbp_route, 1);
    *route = (sbp_route){
        .shape = {1, {elements}}, .dtype = dtype, .from = step.from, .to = step.to, .ns = step.ns};
    step.from_elements = step.to_elements = elements;
    *SBP_PUSH(l->arena, route->steps) = step;
    return route;
}

/* The ranks of these stages, as a mesh of stages by peers. */
static sbp_placement placement_of(sbp_lowering *l, const int *stages, int count)
{
    int each = sbp_mesh_devices(l->mesh);
    void **known = sbp_map_slot(&l->placements, stages, (size_t)count * sizeof *stages);
    if (!*known) {
        int *ranks = *known = SBP_NEW(l->arena, int, count *each);
        for (int i = 0; i < count * each; i++)
            ranks[i] = stages[i / each] * each + i % each;
    }
    return (sbp_placement){{2, {count, each}}, *known};
}

static const sbp_layout replicas = {2, {SBP_BROADCAST, SBP_BROADCAST}};

/* The sender is charged, and the receiver waits for it. */
static void hand_over(sbp_lowering *l, int t, sbp_resident value, int other_chunk, bool sends)
{
    int stages = l->out.pipeline.stages;
    const int ends[2] = {(sends ? l->chunk : other_chunk) % stages,
                         (sends ? other_chunk : l->chunk) % stages};
    sbp_dtype dtype = l->graph->tensors.at[t].dtype;
    int64_t elements = sbp_lower_elements(l, t, &value.layout);
    sbp_step step = {.collective = SBP_SEND_RECEIVE,
                     .from = replicas,
                     .to = replicas,
                     .bytes = elements * sbp_dtype_bytes(dtype)};
    if (sends) {
        sbp_topology_price_peers(&l->space->routers->topology, &step, ends[0], ends[1], 1);
        *SBP_PUSH(l->arena, l->out.handovers) =
            (sbp_handover){.tensor = t,
                           .stage = {ends[0], ends[1]},
                           .is_gradient = other_chunk < l->chunk,
                           .layout = value.layout};
    }
    sbp_route *route = route_of(l, elements, dtype, step);
    for (int side = 0; side < 2; side++)
        route->placement[side] = placement_of(l, &ends[side], 1);
    sbp_flight flight = {.tensor = t,
                         .route = route,
                         .buffer = sends ? value.buffer : SBP_NONE,
                         .into = sends ? SBP_NONE : value.buffer};
    sbp_lower_start(l, &flight);
    sbp_lower_finish(l, &flight);
}

void sbp_lower_send(sbp_lowering *l, int t, sbp_resident value, int to_chunk)
{
    hand_over(l, t, value, to_chunk, true);
}

sbp_resident sbp_lower_receive(sbp_lowering *l, int t, sbp_layout layout, int from_chunk)
{
    sbp_resident value = sbp_lower_value(l, t, layout);
    hand_over(l, t, value, from_chunk, false);
    return value;
}

void sbp_lower_sum_stages(sbp_lowering *l, int t, int buffer, int64_t floats,
                          const sbp_stage_list *stages)
{
    int count = stages->count;
    if (count < 2)
        return;
    sbp_step step = {.collective = SBP_ALL_REDUCE,
                     .axes = 1,
                     .from = {2, {SBP_PARTIAL, SBP_BROADCAST}},
                     .to = replicas,
                     .bytes = 2 * (floats - floats / count) * (int64_t)sizeof(float)};
    sbp_topology_price_peers(&l->space->routers->topology, &step, stages->at[0],
                             stages->at[count - 1], 2 * (count - 1));
    sbp_route *route = route_of(l, floats, SBP_FP32, step);
    route->placement[0] = route->placement[1] = placement_of(l, stages->at, count);
    sbp_flight flight = {
        .tensor = t, .route = route, .buffer = buffer, .into = SBP_NONE, .expendable = true};
    sbp_lower_start(l, &flight);
    sbp_lower_finish(l, &flight);
}

void sbp_lower_totals(sbp_lowering *l)
{
    sbp_stage_list all = {0};
    sbp_flight totals = {.tensor = SBP_NONE,
                         .route = sbp_space_totals_route(l->space),
                         .buffer = l->stage->totals,
                         .into = SBP_NONE,
                         .expendable = true};
    sbp_lower_start(l, &totals);
    sbp_lower_finish(l, &totals);
    for (int stage = 0; stage < l->out.pipeline.stages; stage++)
        *SBP_PUSH(l->scratch, all) = stage;
    sbp_lower_sum_stages(l, SBP_NONE, l->stage->totals, 2, &all);
}
