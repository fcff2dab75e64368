#include "planner/plan.h"

sbp_status sbp_plan_new(sbp_plan **out, sbp_arena *arena, const sbp_request *request,
                        sbp_error *err)
{
    const sbp_graph *graph = request->graph;
    sbp_plan *plan = *out = SBP_NEW(arena, sbp_plan, 1);
    *plan = (sbp_plan){.arena = arena,
                       .request = *request,
                       .chosen = sbp_candidate_as_asked(arena, request),
                       .winner = request->strategy,
                       .warnings = sbp_warnings_in(arena)};
    plan->chosen.request = &plan->request;
    SBP_TRY(sbp_space_check(arena, request, err));
    if (graph->ops.count == 0)
        return SBP_BAD_INPUT(err, "the graph has no ops");
    if (graph->loss >= 0 &&
        !sbp_flow_of(arena, graph, NULL, SBP_NO_PIPELINE).tensor[graph->loss].has_gradient)
        return SBP_BAD_INPUT(err, "the loss, %s, depends on no parameter that is trained",
                             graph->tensors.at[graph->loss].name);
    return SBP_OK;
}

sbp_status sbp_plan_as_asked(sbp_plan **out, sbp_arena *arena, const sbp_request *request,
                             sbp_error *err)
{
    sbp_fitted fitted;
    SBP_TRY(sbp_plan_new(out, arena, request, err));
    SBP_TRY(sbp_space_new(&(*out)->space, arena, &(*out)->request, (sbp_subspace){0}, err));
    SBP_TRY(sbp_fit_in_memory(&fitted, (*out)->space, &(*out)->chosen, (sbp_fitting){0}, err));
    (*out)->found = fitted.found;
    (*out)->schedule = fitted.schedule;
    (*out)->scheme =
        sbp_scheme_of(arena, request, &fitted.found.layouts, request->strategy, request->zero);
    return SBP_OK;
}

static void prescribe_again(sbp_map *prescribed, const sbp_space *space, const sbp_move *move)
{
    const sbp_route *old = move->route;
    sbp_layout *stops = SBP_NEW(prescribed->arena, sbp_layout, old->steps.count + 1);
    stops[0] = old->from;
    for (int s = 0; s < old->steps.count; s++)
        stops[s + 1] = old->steps.at[s].to;
    sbp_router *router = move->purpose == SBP_FOR_REDUCE
                             ? sbp_space_gradient_router(space, move->tensor)
                             : space->router[move->tensor];
    const sbp_route *route = sbp_router_route_via(router, stops, old->steps.count + 1);
    if (route)
        sbp_prescribe_route(prescribed, move->tensor, move->purpose, route);
}

sbp_status sbp_plan_widen(sbp_plan *out, sbp_arena *arena, const sbp_plan *plan, double imbalance,
                          sbp_error *err)
{
    sbp_graph *graph = SBP_COPY(arena, plan->request.graph, 1);
    sbp_request *request = SBP_COPY(arena, &plan->request, 1);
    graph->tensors.at = SBP_COPY(arena, graph->tensors.at, graph->tensors.count);
    for (sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++)
        if (sbp_is_sparse(&t->sparsity))
            t->sparsity.imbalance = fmax(t->sparsity.imbalance, imbalance);
    request->graph = graph;
    *out = *plan;
    out->request = *request;
    SBP_TRY(sbp_space_new(&out->space, arena, request, (sbp_subspace){0}, err));
    sbp_map prescribed = {.arena = sbp_arena_child(arena)};
    for (const sbp_move *move = plan->schedule.moves.at; move < SBP_END(plan->schedule.moves);
         move++)
        prescribe_again(&prescribed, out->space, move);
    out->schedule = sbp_schedule_of(arena, out->space, &plan->found.layouts, &prescribed);
    sbp_arena_free(prescribed.arena);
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

const char *sbp_plan_excess_text(sbp_arena *arena, const sbp_plan *plan)
{
    const sbp_cluster *cluster = &plan->request.cluster;
    const sbp_schedule *schedule = &plan->schedule;
    return sbp_print(arena,
                     "the plan does not fit: with %s, it needs %s a device (%s), which is %s more "
                     "than the %s that are usable (%s less %s reserved%s)",
                     sbp_parallel_text(&plan->chosen.parallel, &schedule->pipeline).text,
                     sbp_bytes_text(schedule->peak_bytes).text, sbp_memory_uses_text(schedule).text,
                     sbp_bytes_text(schedule->peak_bytes - sbp_cluster_usable_bytes(cluster)).text,
                     sbp_bytes_text(sbp_cluster_usable_bytes(cluster)).text,
                     sbp_bytes_text(cluster->memory_bytes).text,
                     sbp_bytes_text(cluster->reserved_bytes).text,
                     cluster->slack > 0
                         ? sbp_print(arena, ", and %.0f%% for the allocator", 100 * cluster->slack)
                         : "");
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
    return plan->warnings.text;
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
