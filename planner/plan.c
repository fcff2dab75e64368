#include "planner/plan.h"

sbp_status sbp_plan_prepare(sbp_plan *plan, sbp_error *err)
{
    const sbp_graph *graph = plan->request.graph;
    if (graph->ops.count == 0)
        return SBP_BAD_INPUT(err, "the graph has no ops");
    SBP_TRY(sbp_space_new(&plan->space, plan->arena, &plan->request, err));
    if (graph->loss >= 0 && !plan->space->flow.tensor[graph->loss].has_gradient)
        return SBP_BAD_INPUT(err, "the loss, %s, depends on no parameter",
                             graph->tensors.at[graph->loss].name);
    return SBP_OK;
}

static bool fits(const sbp_plan *plan, const sbp_schedule *schedule)
{
    return schedule->peak_bytes <= sbp_cluster_usable_bytes(&plan->request.cluster);
}

bool sbp_plan_is_beaten(const sbp_plan *plan, const sbp_schedule *schedule)
{
    if (fits(plan, schedule) && fits(plan, &plan->schedule))
        return sbp_schedule_step_ns(schedule) < sbp_schedule_step_ns(&plan->schedule);
    return schedule->peak_bytes < plan->schedule.peak_bytes;
}

static void try_rival(sbp_plan *plan, sbp_strategy strategy)
{
    sbp_rival *rival = SBP_PUSH(plan->arena, plan->rivals);
    sbp_found found = plan->found;
    sbp_schedule schedule = plan->schedule;
    sbp_error err;
    rival->strategy = strategy;
    if (strategy != plan->request.strategy) {
        if (sbp_search(&found, plan->space, strategy, &err) != SBP_OK) {
            rival->refusal = sbp_print(plan->arena, "%s", err.message);
            return;
        }
        schedule = sbp_schedule_of(plan->space, &found.layouts, NULL);
    }
    rival->step_ns = sbp_schedule_step_ns(&schedule);
    rival->peak_bytes = schedule.peak_bytes;
    if (plan->request.strategy == SBP_STRATEGY_AUTO && sbp_plan_is_beaten(plan, &schedule)) {
        /* A hand plan is one of auto's choices, so auto's problem and bound stay. */
        plan->found.layouts = found.layouts;
        plan->found.objective_ns = found.objective_ns;
        plan->schedule = schedule;
        plan->winner = strategy;
    }
}

sbp_status sbp_plan_search(sbp_plan *plan, sbp_error *err)
{
    const sbp_request *request = &plan->request;
    SBP_TRY(sbp_plan_prepare(plan, err));
    plan->winner = request->strategy;
    SBP_TRY(sbp_search(&plan->found, plan->space, request->strategy, err));
    plan->schedule = sbp_schedule_of(plan->space, &plan->found.layouts, NULL);
    try_rival(plan, SBP_STRATEGY_DATA);
    try_rival(plan, SBP_STRATEGY_MEGATRON);
    return SBP_OK;
}

int64_t sbp_plan_samples(const sbp_plan *plan)
{
    const sbp_graph *graph = plan->request.graph;
    for (int t = 0; t < graph->tensors.count; t++)
        for (int d = 0; d < graph->tensors.at[t].shape.dims; d++)
            if (graph->tensors.at[t].role[d] == SBP_ROLE_BATCH)
                return graph->tensors.at[t].shape.extent[d];
    return 0;
}

sbp_text sbp_memory_uses_text(const sbp_schedule *schedule)
{
    static const char *const names[SBP_USES] = {"weights", "gradients", "optimizer", "activations"};
    sbp_text text = {0};
    for (int use = 0; use < SBP_USES; use++)
        if (schedule->bytes_for[use])
            sbp_text_add(&text, "%s%s %s", text.text[0] ? ", " : "", names[use],
                         sbp_bytes_text(schedule->bytes_for[use]).text);
    return text;
}

bool sbp_plan_fits(const sbp_plan *plan)
{
    return fits(plan, &plan->schedule);
}

sbp_status sbp_plan_refuse_memory(const sbp_plan *plan, const char *fix, sbp_error *err)
{
    const sbp_cluster *cluster = &plan->request.cluster;
    const sbp_schedule *schedule = &plan->schedule;
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                    "the plan does not fit: with %lld micro-batch%s it needs %s a device (%s), "
                    "which is %s more than the %s that are usable (%s less %s reserved); %s",
                    (long long)plan->request.accumulation,
                    plan->request.accumulation == 1 ? "" : "es",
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
