#include "planner/plan.h"

sbp_status sbp_plan_adopt_space(sbp_plan *plan, sbp_space *space, sbp_error *err)
{
    const sbp_graph *graph = plan->request.graph;
    plan->space = space;
    if (graph->ops.count == 0)
        return SBP_BAD_INPUT(err, "the graph has no ops");
    if (graph->loss >= 0 && !space->flow.tensor[graph->loss].has_gradient)
        return SBP_BAD_INPUT(err, "the loss, %s, depends on no parameter",
                             graph->tensors.at[graph->loss].name);
    return SBP_OK;
}

sbp_status sbp_plan_prepare(sbp_plan *plan, sbp_error *err)
{
    sbp_space *space = NULL;
    SBP_TRY(sbp_space_new(&space, plan->arena, &plan->request, err));
    return sbp_plan_adopt_space(plan, space, err);
}

sbp_approach sbp_approach_of(sbp_arena *arena, const sbp_request *request)
{
    sbp_pipeline pipeline = {.stages = request->stages,
                             .interleave =
                                 request->stages > 1 ? (int)sbp_max(1, request->interleave) : 1};
    int chunks = sbp_pipeline_chunks(&pipeline);
    int *first = SBP_NEW(arena, int, chunks);
    for (int c = 0; c < chunks; c++)
        first[c] = (int)sbp_max(c, c * request->graph->layers / chunks);
    pipeline.first_block = first;
    return (sbp_approach){
        .strategy = request->strategy, .zero = request->zero, .pipeline = pipeline};
}

sbp_status sbp_plan_solve_as_asked(sbp_plan *plan, sbp_error *err)
{
    sbp_candidate own;
    SBP_TRY(sbp_plan_prepare(plan, err));
    plan->approach = sbp_approach_of(plan->arena, &plan->request);
    SBP_TRY(sbp_fit(&own, plan->space, &plan->approach, 0, err));
    plan->found = own.found;
    plan->schedule = own.schedule;
    return SBP_OK;
}

sbp_text sbp_memory_uses_text(const sbp_schedule *schedule)
{
    sbp_text text = {0};
    for (int use = 0; use < SBP_USES; use++)
        if (schedule->bytes_for[use])
            sbp_text_add(&text, "%s%s %s", text.text[0] ? ", " : "", sbp_use_names[use],
                         sbp_bytes_text(schedule->bytes_for[use]).text);
    return text;
}

bool sbp_plan_fits(const sbp_plan *plan)
{
    return plan->schedule.peak_bytes <= sbp_cluster_usable_bytes(&plan->request.cluster);
}

sbp_status sbp_plan_refuse_memory(const sbp_plan *plan, const char *fix, sbp_error *err)
{
    const sbp_cluster *cluster = &plan->request.cluster;
    const sbp_schedule *schedule = &plan->schedule;
    const sbp_parallel frame = sbp_parallel_of(&plan->request);
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                    "the plan does not fit: with %s, it needs %s a device (%s), which is %s more "
                    "than the %s that are usable (%s less %s reserved); %s",
                    sbp_parallel_text(&frame, schedule->pipeline.interleave).text,
                    sbp_bytes_text(schedule->peak_bytes).text, sbp_memory_uses_text(schedule).text,
                    sbp_bytes_text(schedule->peak_bytes - sbp_cluster_usable_bytes(cluster)).text,
                    sbp_bytes_text(sbp_cluster_usable_bytes(cluster)).text,
                    sbp_bytes_text(cluster->memory_bytes).text,
                    sbp_bytes_text(cluster->reserved_bytes).text, fix);
}

void sbp_plan_free(sbp_plan *plan)
{
    if (plan)
        sbp_arena_free(plan->arena);
}

double sbp_plan_step_seconds(const sbp_plan *plan)
{
    return (double)sbp_schedule_step_ns(&plan->schedule) / 1e9;
}

int64_t sbp_plan_peak_bytes(const sbp_plan *plan)
{
    return plan->schedule.peak_bytes;
}

const char *sbp_plan_warnings(const sbp_plan *plan)
{
    return plan->warnings;
}

sbp_status sbp_plan_layout(sbp_layout *out, const sbp_plan *plan, const char *tensor,
                           sbp_error *err)
{
    int t = sbp_graph_find(plan->request.graph, tensor);
    if (t < 0)
        return SBP_BAD_INPUT(err, "there is no tensor %s; did you mean %s?", tensor,
                             sbp_graph_nearest_name(plan->request.graph, tensor));
    *out = plan->found.layouts.tensor[t][SBP_AT_SOURCE];
    return SBP_OK;
}
