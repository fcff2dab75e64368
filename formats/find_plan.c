/* From a config to a plan that fits. */
#include <inttypes.h>

#include "formats/resolve.h"

static sbp_status attempt(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                          sbp_error *err)
{
    SBP_TRY(sbp_resolve_plan(out, sbp_arena_child(arena), input, err));
    return sbp_plan_search(*out, err);
}

/* The next accumulation that is worth a search, or 0: at least half as much again, and enough for
 * the activations alone to fit. Nothing is assumed of the rest, since smaller micro-batches also
 * make the search split the weights. */
static int64_t next_accumulation(const sbp_plan *plan)
{
    const sbp_request *request = &plan->request;
    int64_t usable = sbp_cluster_usable_bytes(&request->cluster);
    int64_t current = request->accumulation;
    int64_t samples = sbp_plan_samples(plan) * current;
    int64_t least_bytes_each = 16; /* a parameter's weights, gradient and two moments */
    if (sbp_graph_parameter_count(request->graph) / sbp_mesh_devices(&request->mesh) >
        usable / least_bytes_each)
        return 0;
    for (int64_t next = current + (current + 1) / 2; next <= sbp_min(samples, SBP_MAX_ACCUMULATION);
         next++)
        if (samples % next == 0 &&
            (next == samples ||
             plan->schedule.bytes_for[SBP_USE_ACTIVATIONS] / next * current <= usable))
            return next;
    return 0;
}

/* Whether the strategy's own plan fits, so that smaller micro-batches could only be slower. */
static bool is_final(const sbp_plan *plan)
{
    return sbp_plan_fits(plan) && plan->winner == plan->request.strategy;
}

/* The best of `first` and the plans with smaller micro-batches. Frees the others, except `first`.
 */
static sbp_plan *shrink_micro_batches(sbp_plan *first, sbp_arena *arena, sbp_plan_input input)
{
    sbp_plan *best = first;
    for (input.accumulation = input.graph ? 0 : next_accumulation(first); input.accumulation;) {
        sbp_plan *plan = NULL;
        bool found = attempt(&plan, arena, &input, NULL) == SBP_OK;
        input.accumulation = found && !is_final(plan) ? next_accumulation(plan) : 0;
        sbp_plan *worse = found && sbp_plan_is_beaten(best, &plan->schedule) ? best : plan;
        best = worse == best ? plan : best;
        if (worse != first)
            sbp_arena_free(worse->arena);
    }
    return best;
}

static sbp_status refuse(const sbp_plan *asked, const sbp_plan *best, sbp_error *err)
{
    sbp_text fix = {0};
    if (best != asked)
        sbp_text_add(&fix, "with --set train.accumulation=%" PRId64 " it %s %s",
                     best->request.accumulation, sbp_plan_fits(best) ? "fits in" : "still needs",
                     sbp_bytes_text(best->schedule.peak_bytes).text);
    if (sbp_plan_fits(best))
        sbp_text_add(&fix, " and takes %s a step",
                     sbp_duration_text((double)sbp_schedule_step_ns(&best->schedule)).text);
    else
        sbp_text_add(&fix,
                     "%suse more devices, or split the weights further, with pins or with strategy "
                     "megatron on a last mesh axis that divides the heads",
                     best != asked ? ", so " : "");
    return sbp_plan_refuse_memory(asked, fix.text, err);
}

sbp_status sbp_plan_find(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                         sbp_error *err)
{
    bool given = sbp_config_get(input->config, "train.accumulation") != NULL;
    SBP_TRY(attempt(out, arena, input, err));
    if (given ? !sbp_plan_fits(*out) : !is_final(*out)) {
        sbp_plan *best = shrink_micro_batches(*out, arena, *input);
        if (given || !sbp_plan_fits(best))
            return refuse(given ? *out : best, best, err);
        if (best != *out)
            sbp_arena_free((*out)->arena);
        *out = best;
    }
    (*out)->arena = arena;
    return SBP_OK;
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
    SBP_GUARD(status, arena, err, sbp_plan_find(out, arena, &input, err));
    if (status != SBP_OK) {
        sbp_arena_free(arena);
        *out = NULL;
    }
    return status;
}
