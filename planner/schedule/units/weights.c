/* Weights that are stored in shards are gathered for each pass, under the unit before. */
#include "planner/schedule/units/units.h"

static bool is_gathered_for(const sbp_lowering *l, const sbp_parameter_unit *unit, bool is_backward)
{
    return !sbp_keeps_weights_whole(l, unit->block) && !(is_backward && unit->stays);
}

void sbp_unit_begin_gather(sbp_lowering *l, sbp_parameter_unit *unit, sbp_purpose purpose)
{
    int block = l->block;
    l->block = unit->block;
    for (sbp_parameter_group *g = unit->groups.at; g < SBP_END(unit->groups); g++) {
        g->gather = (sbp_flight){.tensor = g->tensors.at[0],
                                 .route = sbp_group_gather_route(l, g, g->elements, purpose),
                                 .buffer = sbp_lower_own(l, g->tensors.at[0])->stored,
                                 .into = SBP_NONE,
                                 .stream = SBP_STREAM_GATHER};
        sbp_group_start(l, &g->gather, g);
    }
    l->block = block;
}

void sbp_unit_end_gather(sbp_lowering *l, sbp_parameter_unit *unit)
{
    for (sbp_parameter_group *g = unit->groups.at; g < SBP_END(unit->groups); g++) {
        g->weights = sbp_lower_finish(l, &g->gather);
        if (!l->runtime->is_fsdp2)
            continue;
        int gathered = g->weights;
        g->weights = sbp_lower_working(l, g->elements, g->dtype);
        sbp_group_touch(l, SBP_DO_COPY, g, gathered, g->weights,
                        2 * g->elements * sbp_dtype_bytes(g->dtype));
    }
}

void sbp_unit_release(sbp_lowering *l, sbp_parameter_unit *unit)
{
    for (sbp_parameter_group *g = unit->groups.at; g < SBP_END(unit->groups); g++)
        if (g->weights != SBP_NONE) {
            sbp_group_touch(l, SBP_DO_COPY, g, g->weights, SBP_NONE, 0);
            g->weights = SBP_NONE;
        }
}

int sbp_units_weights(const sbp_lowering *l, int t)
{
    int gathered = sbp_group_of(l, t)->weights;
    return gathered == SBP_NONE ? sbp_lower_own(l, t)->stored : gathered;
}

void sbp_unit_begin(sbp_lowering *l, int index, bool is_backward)
{
    if (!is_gathered_for(l, &l->units[index], is_backward))
        return;
    if (index == (is_backward ? l->unit_count - 1 : 0))
        sbp_unit_begin_gather(l, &l->units[index],
                              is_backward ? SBP_FOR_BACKWARD : SBP_FOR_FORWARD);
    sbp_unit_end_gather(l, &l->units[index]);
}

void sbp_unit_prefetch(sbp_lowering *l, int index, bool is_backward)
{
    int next = is_backward ? index - 1 : index + 1;
    if (next >= 0 && next < l->unit_count && is_gathered_for(l, &l->units[next], is_backward))
        sbp_unit_begin_gather(l, &l->units[next], is_backward ? SBP_FOR_BACKWARD : SBP_FOR_FORWARD);
}
