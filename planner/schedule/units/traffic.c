/* A group's collectives and copies, as routes and instructions. */
#include <math.h>

#include "planner/schedule/units/units.h"

/* What the host does, in launches of a kernel. */
enum { HOST_FOR_COLLECTIVE = 10, HOST_FOR_PARAMETER = 1 };

static void add_step(sbp_lowering *l, sbp_route *route, sbp_step step)
{
    if (!step.axes)
        return;
    sbp_topology_price(&l->space->routers->topology, &step, route->dtype);
    route->ns += step.ns;
    *SBP_PUSH(l->arena, route->steps) = step;
}

static sbp_layout on_axes(sbp_layout layout, unsigned axes, int state)
{
    for (int a = 0; a < layout.axes; a++)
        if (sbp_has(axes, a))
            layout.on[a] = state;
    return layout;
}

static bool travels(const sbp_lowering *l, int t, sbp_purpose purpose)
{
    return purpose <= SBP_FOR_BACKWARD ||
           (l->flow->tensor[t].is_trained && !l->holding[t].is_reduced);
}

/* Reports speak of tensors, so each gets its share of the group's route. */
static void record_shares(sbp_lowering *l, const sbp_parameter_group *group, const sbp_route *route,
                          sbp_purpose purpose)
{
    bool is_gradient = purpose == SBP_FOR_GRADIENT || purpose == SBP_FOR_REDUCE;
    double elements = 0;
    for (const int *t = group->tensors.at; t < SBP_END(group->tensors); t++)
        elements += travels(l, *t, purpose) ? (double)sbp_elements_in_use(l, *t) : 0;
    for (const int *t = group->tensors.at; t < SBP_END(group->tensors); t++) {
        const sbp_layout *used = sbp_layout_in_use(l, *t);
        if (!travels(l, *t, purpose))
            continue;
        double share = (double)sbp_lower_elements(l, *t, used) / elements;
        sbp_layout at = is_gradient ? on_axes(*used, group->shards | group->replicas, SBP_PARTIAL)
                                    : on_axes(*used, group->shards, 0);
        sbp_route *own = SBP_NEW(l->arena, sbp_route, 1);
        *own =
            (sbp_route){.shape = l->graph->tensors.at[*t].shape, .dtype = route->dtype, .from = at};
        for (const sbp_step *whole = route->steps.at; whole < SBP_END(route->steps); whole++) {
            sbp_step *step = SBP_PUSH(l->arena, own->steps);
            *step = *whole;
            step->from = at;
            at =
                on_axes(at, step->axes, step->collective == SBP_REDUCE_SCATTER ? 0 : SBP_BROADCAST);
            own->to = step->to = at;
            step->bytes = llround(share * (double)step->bytes);
            step->ns = llround(share * (double)step->ns);
            own->ns += step->ns;
        }
        sbp_lower_record(l, *t, own, purpose);
    }
}

const sbp_route *sbp_group_gather_route(sbp_lowering *l, const sbp_parameter_group *group,
                                        int64_t elements, sbp_purpose purpose)
{
    if (!group->shards || !elements)
        return NULL;
    sbp_route *route = SBP_NEW(l->arena, sbp_route, 1);
    *route = (sbp_route){.shape = {1, {elements}}, .dtype = group->dtype};
    add_step(l, route,
             (sbp_step){.collective = SBP_ALL_GATHER,
                        .axes = group->shards,
                        .from_elements = sbp_shard_elements(l, elements, group->shards),
                        .to_elements = elements});
    record_shares(l, group, route, purpose);
    return route;
}

const sbp_route *sbp_group_reduce_route(sbp_lowering *l, const sbp_parameter_group *group,
                                        sbp_purpose purpose)
{
    unsigned scattered = l->runtime->all_reduces && l->layouts->zero < 3 ? 0 : group->shards;
    int64_t shard = sbp_shard_elements(l, group->trained, scattered);
    if (!(group->shards | group->replicas))
        return NULL;
    sbp_route *route = SBP_NEW(l->arena, sbp_route, 1);
    *route =
        (sbp_route){.shape = {1, {group->trained}}, .dtype = sbp_gradient_type(l, group->dtype)};
    if (scattered != group->shards && l->splits_context) /* DeepSpeed then insists on it */
        route->dtype = SBP_FP32;
    add_step(l, route,
             (sbp_step){.collective = SBP_REDUCE_SCATTER,
                        .axes = scattered,
                        .from_elements = group->trained,
                        .to_elements = shard});
    add_step(l, route,
             (sbp_step){.collective = SBP_ALL_REDUCE,
                        .axes = (group->shards | group->replicas) & ~scattered,
                        .from_elements = shard,
                        .to_elements = shard});
    record_shares(l, group, route, purpose);
    return route;
}

void sbp_set_launches(sbp_lowering *l, int launches)
{
    l->out.instructions.at[l->out.instructions.count - 1].launches = launches;
}

void sbp_group_start(sbp_lowering *l, sbp_flight *flight, const sbp_parameter_group *group)
{
    sbp_lower_start(l, flight);
    if (flight->route)
        sbp_set_launches(l, HOST_FOR_COLLECTIVE + HOST_FOR_PARAMETER * group->tensors.count);
}

void sbp_group_touch(sbp_lowering *l, sbp_action action, const sbp_parameter_group *group, int in,
                     int out, int64_t bytes)
{
    sbp_instruction made = sbp_lower_blank(action, SBP_NONE, group->tensors.at[0]);
    made.buffer[SBP_SLOT_IN] = in;
    made.buffer[SBP_SLOT_OUT] = out;
    made.ns = bytes ? sbp_cost_pass(l->device, SBP_PASS_FILL, bytes, SBP_BYTES) : 0;
    made.launches = bytes > 0;
    sbp_lower_emit(l, &made);
}
