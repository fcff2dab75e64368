/* A plan for another graph of the same parameters: those stay where the file has them, and the rest
 * is solved again. */
#include <string.h>

#include "report/plan_file/plan_file.h"

static sbp_status hold_parameter(sbp_plan *plan, int t, const sbp_value *entry, sbp_arena *scratch,
                                 sbp_error *err)
{
    const sbp_tensor *tensor = &plan->request.graph->tensors.at[t];
    sbp_tensor_rules *rules = &plan->space->rules[t];
    rules->held = SBP_NEW(plan->arena, sbp_layout, SBP_STATIONS);
    for (int s = 0; s < SBP_STATIONS; s++) {
        const sbp_value *layout = sbp_value_get(entry, sbp_station_keys[s]);
        if (s == SBP_AT_SOURCE || (s >= SBP_AT_GRADIENT && layout->kind))
            SBP_TRY(sbp_plan_read_layout(&rules->held[s], layout, &tensor->shape,
                                         &plan->request.mesh, scratch, err));
    }
    return SBP_OK;
}

/* Where the layers are others, each is like the one at its share of the depth. */
static sbp_status read_flow(sbp_flow *out, sbp_plan *plan, const sbp_value *root, sbp_error *err)
{
    const sbp_graph *graph = plan->request.graph;
    const sbp_value *list = sbp_value_get(root, "recompute");
    sbp_pipeline *pipeline = &plan->chosen.pipeline;
    sbp_recompute *given = NULL;
    sbp_recompute *modes = SBP_NEW(plan->arena, sbp_recompute, graph->layers);
    SBP_TRY(sbp_plan_read_modes(&given, plan->arena, list, err));
    for (int64_t layer = 0; layer < graph->layers && list->members.count; layer++)
        modes[layer] = given[layer * list->members.count / graph->layers];
    SBP_TRY(sbp_plan_read_boundaries(pipeline, plan->arena, sbp_value_get(root, "boundaries"),
                                     graph->layers, err));
    *out = sbp_flow_of(plan->arena, graph, modes, *pipeline);
    return SBP_OK;
}

/* What the plan's devices may hold until backward. */
static const int64_t *read_limits(sbp_arena *arena, const sbp_value *root, int stages)
{
    int64_t usable = 0;
    int64_t working = 0;
    int64_t *limits = SBP_NEW(arena, int64_t, stages);
    if (!sbp_integer_parse(&usable, sbp_value_get(root, "limit_bytes")->text) ||
        !sbp_integer_parse(&working, sbp_value_get(sbp_value_get(root, "memory"), "working")->text))
        return NULL;
    for (int s = 0; s < stages; s++)
        limits[s] = sbp_max(1, usable - working);
    return limits;
}

sbp_status sbp_plan_refit(sbp_plan *plan, const sbp_value *root, sbp_arena *scratch, sbp_error *err)
{
    const sbp_graph *graph = plan->request.graph;
    const sbp_value *parameters = sbp_value_get(root, "parameters");
    sbp_goal goal = {.strategy = SBP_AUTO_STRATEGY,
                     .zero = SBP_AUTO,
                     .exposure = sbp_least_exposure(&plan->request.cluster.device),
                     .limit_bytes = read_limits(scratch, root, plan->request.stages)};
    SBP_TRY(read_flow(&goal.flow, plan, root, err));
    for (const sbp_member *m = parameters->members.at; m < SBP_END(parameters->members); m++) {
        int t = m->key ? sbp_graph_find(graph, m->key) : -1;
        if (t >= 0)
            SBP_TRY_AT(m->key, hold_parameter(plan, t, m->value, scratch, err), err);
    }
    plan->space->is_pinned = true;
    SBP_TRY(sbp_layouts_solve(&plan->found, plan->arena, plan->space, &goal, err));
    plan->schedule = sbp_schedule_of(plan->arena, plan->space, &plan->found.layouts, NULL);
    return SBP_OK;
}
