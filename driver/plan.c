/* From a config to a plan that fits. */
#include <math.h>

#include "driver/nodes.h"

/* What no layout and no micro-batch size can go below. */
static sbp_status check_hope(sbp_shortfall *shortfall, sbp_arena *arena, const sbp_request *request,
                             sbp_error *err)
{
    enum { PARAMETER_BYTES = 16 }; /* a weight, its gradient and two moments, in fp32 */
    const sbp_graph *graph = request->graph;
    double least = PARAMETER_BYTES * (double)sbp_graph_trainable_count(graph);
    if (!request->software.runtime && request->model->family &&
        request->model->batch.precision != SBP_FP32)
        least +=
            2 * (double)sbp_graph_trainable_count(graph); /* the weight again, in its own type */
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++)
        if (t->is_frozen)
            least += (double)(sbp_shape_elements(&t->shape) * sbp_dtype_bytes(t->dtype));
    int64_t usable = sbp_cluster_usable_bytes(&request->cluster);
    int64_t each = (int64_t)(least / sbp_cluster_devices(&request->cluster));
    if (request->graph->loss < 0 || each <= usable)
        return SBP_OK;
    *shortfall = (sbp_shortfall){
        .cause =
            sbp_print(arena,
                      "the model does not fit: split over all devices, its weights, gradients and "
                      "optimizer state alone need %s a device, and %s are usable",
                      sbp_bytes_text(each).text, sbp_bytes_text(usable).text),
        .need_bytes = each,
        .is_bound = true,
        .times_too_large = (double)each / (double)usable};
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE, "%s; use more than %.0f devices, or more memory",
                    shortfall->cause, floor(least / (double)usable));
}

sbp_status sbp_plan_find(sbp_plan **out, sbp_shortfall *shortfall, sbp_arena *arena,
                         const sbp_request *request, sbp_error *err)
{
    SBP_TRY(check_hope(shortfall, arena, request, err));
    SBP_TRY(sbp_search(out, arena, request, err));
    if (sbp_plan_fits(*out))
        return SBP_OK;
    if (sbp_request_is_stopped(request))
        return SBP_FAIL(err, SBP_ERR_UNSOLVED, "the search was interrupted before it had a plan that fits");
    *shortfall = (sbp_shortfall){.cause = sbp_plan_excess_text(arena, *out),
                                 .need_bytes = (*out)->schedule.peak_bytes};
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE, "%s; %s", shortfall->cause,
                    request->model->import ? "use more devices, or smaller model.inputs"
                    : request->has_degrees || request->micro_batch
                        ? "leave more of the degrees and the micro-batch open, or use more devices"
                    : request->model->family && !request->open.accumulation
                        ? "use more micro-batches or more devices"
                        : "use more devices");
}

sbp_status sbp_plan_of(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                       sbp_error *err)
{
    sbp_request request;
    sbp_warnings warnings = sbp_warnings_in(arena);
    SBP_TRY(sbp_resolve_request(&request, &warnings, arena, input, err));
    if (input->tries_fewer_nodes)
        sbp_list_smaller_clusters(&request, arena, input->config);
    SBP_TRY(sbp_plan_find(out, &(sbp_shortfall){0}, arena, &request, err));
    sbp_warn_of_unknown_ops(&warnings, *out);
    (*out)->warnings = warnings;
    return SBP_OK;
}

/* The plan that a LiBai config describes, whatever memory it takes. */
static sbp_status add_own_plan(sbp_plan *plan, const sbp_config *config, sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(plan->arena);
    sbp_config *own = sbp_config_copy(scratch, config);
    for (int i = 0; i < config->own_plan.count; i++)
        *SBP_PUSH(scratch, own->assignments) = config->own_plan.at[i];
    sbp_config_settle(own);
    sbp_warnings unheard = sbp_warnings_in(scratch);
    sbp_request request;
    sbp_plan *made = NULL;
    sbp_error refusal;
    sbp_status status = sbp_resolve_request(&request, &unheard, scratch,
                                            &(sbp_plan_input){.config = own}, &refusal);
    if (status == SBP_OK)
        status = sbp_plan_as_asked(&made, scratch, &request, &refusal);
    if (status == SBP_ERR_NOMEM)
        return SBP_OUT_OF_MEMORY(err);
    sbp_comparison *baseline = SBP_PUSH(plan->arena, plan->baselines);
    baseline->name = "libai";
    if (status != SBP_OK) {
        baseline->refusal = sbp_print(plan->arena, "%s", refusal.message);
    } else {
        baseline->cost = sbp_step_cost_of(&made->schedule);
        baseline->about =
            sbp_print(plan->arena, "the file's own plan: %s", sbp_scheme_text(&made->scheme).text);
    }
    sbp_arena_free(scratch);
    return SBP_OK;
}

static sbp_status create(sbp_plan **out, sbp_arena *arena, sbp_plan_input input, sbp_error *err)
{
    bool has_auto_nodes = sbp_has_auto_nodes(&input);
    if (has_auto_nodes)
        SBP_TRY(sbp_resolve_auto_nodes(&input, arena, err));
    input.tries_fewer_nodes = !has_auto_nodes;
    SBP_TRY(sbp_plan_of(out, arena, &input, err));
    (has_auto_nodes ? sbp_find_more_nodes : sbp_find_fewer_nodes)(*out, &input);
    sbp_plan *plan = *out;
    plan->search.is_interrupted |= sbp_request_is_stopped(&plan->request);
    if (plan->search.is_interrupted)
        sbp_warn(&plan->warnings, "the search was interrupted; this is the best plan so far");
    plan->request.stop = NULL; /* these are the config's, which the plan may outlive */
    plan->request.progress = NULL;
    return input.config->own_plan.count && !input.graph ? add_own_plan(plan, input.config, err)
                                                        : SBP_OK;
}

sbp_status sbp_plan_create(sbp_plan **out, const sbp_config *config, const sbp_graph *graph,
                           sbp_error *err)
{
    const sbp_plan_input input = {.config = config, .graph = graph};
    *out = NULL;
    if (!config)
        return SBP_BAD_INPUT(err, "a plan needs a config that names cluster.device");
    SBP_RETURN_CREATED(out, arena, err, create(out, arena, input, err));
}
