/* From a config to a plan that fits. */
#include <inttypes.h>
#include <math.h>

#include "formats/resolve.h"

enum { MOST_TRIED = 64 }; /* accumulations; each is half as large again, up to 2^20 */

static sbp_status attempt(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                          bool squeezes, sbp_error *err)
{
    SBP_TRY(sbp_resolve_plan(out, sbp_arena_child(arena), input, err));
    return sbp_plan_search(*out, squeezes, err);
}

/* The next accumulation that is worth a search, or 0: at least half as much again. */
static int64_t next_accumulation(int64_t samples, int64_t current)
{
    for (int64_t next = current + (current + 1) / 2; next <= sbp_min(samples, SBP_MAX_ACCUMULATION);
         next++)
        if (samples % next == 0)
            return next;
    return 0;
}

/* What no layout and no micro-batch size can go below. */
static sbp_status check_hope(sbp_plan *plan, sbp_error *err)
{
    const sbp_request *request = &plan->request;
    double least = 16.0 * (double)sbp_graph_parameter_count(
                              request->graph); /* weight, gradient, two moments */
    int64_t usable = sbp_cluster_usable_bytes(&request->cluster);
    int64_t each = (int64_t)(least / sbp_mesh_devices(&request->mesh));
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

/* Lists the accumulations from `first`'s up to the one beyond which smaller micro-batches are no
 * help: the fastest plan fits there, or its activations are a small part of the memory. */
static int list_accumulations(int64_t list[MOST_TRIED], const sbp_plan *first, sbp_arena *arena,
                              sbp_plan_input input)
{
    int64_t samples = sbp_plan_samples(first) * first->request.accumulation;
    int64_t usable = sbp_cluster_usable_bytes(&first->request.cluster);
    int count = 0;
    list[count++] = input.accumulation = first->request.accumulation;
    for (bool helps = !input.graph;
         helps && (input.accumulation = next_accumulation(samples, input.accumulation));) {
        sbp_plan *plan = NULL;
        if (attempt(&plan, arena, &input, false, NULL) != SBP_OK)
            break;
        list[count++] = input.accumulation;
        helps = plan->is_squeezed && plan->schedule.bytes_for[SBP_USE_ACTIVATIONS] > usable / 16;
        sbp_arena_free(plan->arena);
    }
    return count;
}

/* Searches those from the smallest micro-batches to the largest, until a plan is worse than the
 * last. */
static sbp_status shrink_micro_batches(sbp_plan **best, const sbp_plan *first, sbp_arena *arena,
                                       sbp_plan_input input, sbp_error *err)
{
    int64_t list[MOST_TRIED];
    int count = list_accumulations(list, first, arena, input);
    input.accumulation = list[count - 1];
    SBP_TRY(attempt(best, arena, &input, true, err));
    for (int i = count - 2; i >= 0; i--) {
        sbp_plan *plan = NULL;
        input.accumulation = list[i];
        SBP_TRY(attempt(&plan, arena, &input, true, err));
        bool is_better =
            sbp_schedule_beats(&plan->schedule, &(*best)->schedule, &plan->request.cluster);
        sbp_arena_free((is_better ? *best : plan)->arena);
        if (!is_better)
            break;
        *best = plan;
    }
    return SBP_OK;
}

sbp_status sbp_plan_find(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                         sbp_error *err)
{
    bool given = sbp_config_get(input->config, "train.accumulation") != NULL;
    SBP_TRY(attempt(out, arena, input, given, err));
    if (!sbp_plan_fits(*out))
        SBP_TRY(check_hope(*out, err));
    if (!given && (*out)->is_squeezed) {
        sbp_plan *first = *out;
        SBP_TRY(shrink_micro_batches(out, first, arena, *input, err));
        sbp_arena_free(first->arena);
    }
    sbp_plan *plan = *out;
    /* A run shows no comparison, so there it matters only if a hand plan may win. */
    if (!input->host || plan->request.strategy == SBP_STRATEGY_AUTO)
        sbp_plan_compare(plan);
    if (!sbp_plan_fits(plan)) {
        plan->shortfall.need_bytes = plan->schedule.peak_bytes;
        return sbp_plan_refuse_memory(
            plan, given ? "use more micro-batches or more devices" : "use more devices", err);
    }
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
    sbp_status status = attempt(&hand, scratch, &(sbp_plan_input){.config = own}, false, &refusal);
    if (status == SBP_ERR_NOMEM)
        return SBP_OUT_OF_MEMORY(err);
    sbp_rival *rival = SBP_PUSH(plan->arena, plan->rivals);
    rival->name = "libai";
    if (status != SBP_OK) {
        rival->refusal = sbp_print(plan->arena, "%s", refusal.message);
    } else {
        const sbp_request *request = &hand->request;
        rival->step_ns = sbp_schedule_step_ns(&hand->schedule);
        rival->peak_bytes = hand->schedule.peak_bytes;
        rival->about = sbp_print(plan->arena,
                                 "the file's own plan: mesh %s, %" PRId64
                                 " micro-batch%s, ZeRO %d, recompute %s",
                                 sbp_mesh_text(&request->mesh).text, request->accumulation,
                                 request->accumulation == 1 ? "" : "es", request->zero,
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
    const sbp_plan_input input = {config, .graph = graph};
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
