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

static void adopt(sbp_plan *plan, const sbp_candidate *candidate, sbp_strategy strategy)
{
    plan->found = candidate->found;
    plan->schedule = candidate->schedule;
    plan->winner = strategy;
}

static void try_rival(sbp_plan *plan, sbp_strategy strategy)
{
    sbp_rival *rival = SBP_PUSH(plan->arena, plan->rivals);
    sbp_candidate own = {.schedule = plan->schedule};
    sbp_error err;
    rival->name = sbp_strategy_names[strategy];
    if (strategy != plan->request.strategy &&
        sbp_fit(&own, plan->space, strategy, true, &err) != SBP_OK) {
        rival->refusal = sbp_print(plan->arena, "%s", err.message);
        return;
    }
    rival->step_ns = sbp_schedule_step_ns(&own.schedule);
    rival->peak_bytes = own.schedule.peak_bytes;
    bool may_win = plan->request.strategy == SBP_STRATEGY_AUTO &&
                   (strategy != SBP_STRATEGY_FSDP || plan->request.zero == SBP_AUTO ||
                    plan->request.zero == 3);
    if (!may_win || !sbp_schedule_beats(&own.schedule, &plan->schedule, &plan->request.cluster))
        return;
    if (!plan->is_squeezed) { /* a hand plan is one of auto's choices, so auto's problem and bound
                                 stay */
        own.found.problem = plan->found.problem;
        own.found.lower_bound_ns = plan->found.lower_bound_ns;
    }
    adopt(plan, &own, plan->is_squeezed ? strategy : SBP_STRATEGY_AUTO);
}

sbp_status sbp_plan_search(sbp_plan *plan, bool squeezes, sbp_error *err)
{
    sbp_candidate own;
    SBP_TRY(sbp_plan_prepare(plan, err));
    SBP_TRY(sbp_fit(&own, plan->space, plan->request.strategy, squeezes, err));
    adopt(plan, &own, plan->request.strategy);
    plan->is_squeezed = own.is_squeezed;
    return SBP_OK;
}

void sbp_plan_compare(sbp_plan *plan)
{
    for (sbp_strategy s = SBP_STRATEGY_DATA; s <= SBP_STRATEGY_FSDP; s++)
        try_rival(plan, s);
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
    return plan->schedule.peak_bytes <= sbp_cluster_usable_bytes(&plan->request.cluster);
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
