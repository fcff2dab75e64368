/* From a config to a plan that fits. */

#include <math.h>

#include "driver/request.h"

static sbp_status build(const sbp_graph **out, const void *model, sbp_arena *arena,
                        int64_t accumulation, sbp_error *err)
{
    sbp_plan_input input = *(const sbp_plan_input *)model;
    sbp_plan *plan = NULL;
    input.accumulation = accumulation;
    SBP_TRY(sbp_resolve_plan(&plan, arena, &input, err));
    *out = plan->request.graph;
    return SBP_OK;
}

/* What no layout and no micro-batch size can go below. */
static sbp_status check_hope(sbp_plan *plan, sbp_error *err)
{
    const sbp_request *request = &plan->request;
    double least = 16.0 * (double)sbp_graph_parameter_count(
                              request->graph); /* weight, gradient, two moments */
    int64_t usable = sbp_cluster_usable_bytes(&request->cluster);
    int64_t each = (int64_t)(least / sbp_cluster_devices(&request->cluster));
    if (request->graph->loss < 0 || each <= usable)
        return SBP_OK;
    plan->shortfall = (sbp_shortfall){each, true};
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                    "the model does not fit: split over all devices, its weights, gradients and "
                    "optimizer state alone need %s a device, and %s are usable; use more than %.0f "
                    "devices, or more memory",
                    sbp_bytes_text(each).text, sbp_bytes_text(usable).text,
                    floor(least / (double)usable));
}

sbp_status sbp_plan_find(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                         sbp_error *err)
{
    const sbp_config *config = input->config;
    bool given = sbp_config_get(config, "train.accumulation") != NULL;
    const sbp_scope scope = {.mesh = !sbp_config_get(config, "parallel.mesh"),
                             .stages = !sbp_config_get(config, "parallel.stages") &&
                                       (!input->graph || input->graph->layers),
                             .accumulation = !given && !input->graph &&
                                             sbp_config_model(config) != SBP_FOR_GRAPH,
                             .build = build,
                             .model = input,
                             .progress = config->progress,
                             .progress_context = config->progress_context};
    SBP_TRY(sbp_resolve_plan(out, sbp_arena_child(arena), input, err));
    sbp_plan *plan = *out;
    SBP_TRY(check_hope(plan, err));
    /* A run shows no comparison, so there it matters only if a hand plan may win. */
    SBP_TRY(sbp_plan_choose(plan, &scope,
                            !input->host || plan->request.strategy == SBP_STRATEGY_AUTO, err));
    if (!sbp_plan_fits(plan)) {
        plan->shortfall.need_bytes = plan->schedule.peak_bytes;
        return sbp_plan_refuse_memory(plan,
                                      plan->import ? "use more devices, or smaller model.inputs"
                                      : given      ? "use more micro-batches or more devices"
                                                   : "use more devices",
                                      err);
    }
    sbp_plan_warn_of_unknown_ops(plan);
    plan->arena = arena;
    return SBP_OK;
}

/* The plan that an imported config describes, whatever memory it takes. */
static sbp_status add_hand_plan(sbp_plan *plan, const sbp_config *config, sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(plan->arena);
    sbp_config *own = sbp_config_copy(scratch, config);
    for (int i = 0; i < config->hand_plan.count; i++)
        *SBP_PUSH(scratch, own->settings) = config->hand_plan.at[i];
    sbp_plan *hand = NULL;
    sbp_error refusal;
    sbp_status status =
        sbp_resolve_plan(&hand, scratch, &(sbp_plan_input){.config = own}, &refusal);
    status = status == SBP_OK ? sbp_plan_solve_as_asked(hand, &refusal) : status;
    if (status == SBP_ERR_NOMEM)
        return SBP_OUT_OF_MEMORY(err);
    sbp_rival *rival = SBP_PUSH(plan->arena, plan->rivals);
    rival->name = "libai";
    if (status != SBP_OK) {
        rival->refusal = sbp_print(plan->arena, "%s", refusal.message);
    } else {
        const sbp_request *request = &hand->request;
        const sbp_parallel frame = sbp_parallel_of(request);
        rival->price = sbp_step_cost_of(&hand->schedule);
        rival->about = sbp_print(plan->arena, "the file's own plan: %s, ZeRO %d, recompute %s",
                                 sbp_parallel_text(&frame, 1).text, request->zero,
                                 sbp_recompute_names[request->recompute]);
    }
    sbp_arena_free(scratch);
    return SBP_OK;
}

static sbp_status create(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                         sbp_error *err)
{
    SBP_TRY(sbp_plan_find(out, arena, input, err));
    return input->config->hand_plan.count && !input->graph ? add_hand_plan(*out, input->config, err)
                                                           : SBP_OK;
}

sbp_status sbp_plan_create(sbp_plan **out, const sbp_config *config, const sbp_graph *graph,
                           sbp_error *err)
{
    const sbp_plan_input input = {.config = config, .graph = graph};
    *out = NULL;
    if (!config)
        return SBP_BAD_INPUT(err, "a plan needs a config that names cluster.device");
    sbp_arena *arena = sbp_arena_create();
    sbp_status status;
    SBP_GUARD(status, arena, err, create(out, arena, &input, err));
    if (status != SBP_OK) {
        sbp_arena_free(arena);
        *out = NULL;
    }
    return status;
}
