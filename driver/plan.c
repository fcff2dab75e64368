/* From a config to a plan that fits. */
#include <math.h>

#include "driver/request.h"
#include "planner/plan.h"

/* What no layout and no micro-batch size can go below. */
static sbp_status check_hope(sbp_shortfall *shortfall, sbp_arena *arena, const sbp_request *request,
                             sbp_error *err)
{
    const sbp_graph *graph = request->graph;
    /* A weight and its gradient in fp32, and Adam's two moments. */
    double least = (request->is_factored ? 8 : 16) * (double)sbp_graph_trainable_count(graph);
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
        return SBP_FAIL(err, SBP_ERR_UNSOLVED,
                        "the search was interrupted before it had a plan that fits");
    *shortfall = (sbp_shortfall){.cause = sbp_plan_excess_text(arena, *out),
                                 .need_bytes = (*out)->schedule.peak_bytes};
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE, "%s; %s", shortfall->cause,
                    request->model->is_module && !request->open.accumulation
                        ? "use more devices, or smaller inputs"
                    : request->model->import && !request->model->is_module
                        ? "use more devices, or smaller model.inputs"
                    : request->has_degrees || request->micro_batch
                        ? "leave more of the degrees and the micro-batch open, or use more devices"
                    : request->model->family && !request->open.accumulation
                        ? "use more micro-batches or more devices"
                        : "use more devices");
}

/* A power of two times 1, 3, 5, 7, 9 or 15, as divides batches and layers. */
static bool is_round(int nodes)
{
    int odd = nodes >> __builtin_ctz((unsigned)nodes);
    return odd <= 9 || odd == 15;
}

/* Those that the config allows. Of many nodes, only the round numbers. */
static void list_smaller_clusters(sbp_request *request, sbp_arena *arena, const sbp_config *config)
{
    enum { EVERY_COUNT_UP_TO = 64 };
    const sbp_mesh *mesh = config->given.mesh ? &config->given.mesh->mesh : NULL;
    if (!config->settings.fewer_nodes || !config->given.nodes || request->strategy->is_random)
        return;
    sbp_config *other = sbp_copy(arena, config, sizeof *config);
    for (int nodes = sbp_cluster_nodes(&request->cluster) - 1; nodes > 0; nodes--) {
        sbp_cluster cluster;
        sbp_dtype precision;
        other->settings.nodes = nodes;
        if ((nodes > EVERY_COUNT_UP_TO && !is_round(nodes)) ||
            sbp_resolve_cluster(&cluster, &precision, other, NULL, mesh, config->settings.stages,
                                "", NULL) != SBP_OK ||
            cluster.devices_per_node != request->cluster.devices_per_node)
            continue;
        sbp_software_apply(&cluster, &request->software);
        *SBP_PUSH(arena, request->smaller) = cluster;
    }
}

sbp_status sbp_plan_of(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                       sbp_error *err)
{
    sbp_request request;
    sbp_warnings warnings = sbp_warnings_in(arena);
    SBP_TRY(sbp_resolve_request(&request, &warnings, arena, input, err));
    if (input->tries_fewer_nodes)
        list_smaller_clusters(&request, arena, input->config);
    SBP_TRY(sbp_plan_find(out, &(sbp_shortfall){0}, arena, &request, err));
    sbp_warn_of_unknown_ops(&warnings, *out);
    (*out)->warnings = warnings;
    return SBP_OK;
}
