/* From a config to a plan that fits. */
#include <inttypes.h>

#include "formats/resolve.h"

static sbp_status attempt(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                          sbp_error *err)
{
    SBP_TRY(sbp_resolve_plan(out, sbp_arena_child(arena), input, err));
    return sbp_plan_search(*out, err);
}

/* The next accumulation that is worth a search, or 0. Activations shrink at best in step with the
 * micro-batch. */
static int64_t next_accumulation(const sbp_plan *plan)
{
    int64_t activations = plan->schedule.bytes_for[SBP_USE_ACTIVATIONS];
    int64_t room = sbp_cluster_usable_bytes(&plan->request.cluster) -
                   (plan->schedule.peak_bytes - activations);
    int64_t current = plan->request.accumulation;
    int64_t samples = sbp_plan_samples(plan) * current;
    for (int64_t next = current + 1; next <= sbp_min(samples, SBP_MAX_ACCUMULATION) && room > 0;
         next++)
        if (samples % next == 0 && activations / next * current <= room)
            return next;
    return 0;
}

/* A plan with smaller micro-batches that fits; NULL if none is found. */
static sbp_plan *shrink_until_it_fits(const sbp_plan *first, sbp_arena *arena, sbp_plan_input input)
{
    for (input.accumulation = input.graph ? 0 : next_accumulation(first); input.accumulation;) {
        sbp_plan *plan = NULL;
        bool found = attempt(&plan, arena, &input, NULL) == SBP_OK;
        if (found && sbp_plan_fits(plan))
            return plan;
        input.accumulation = found ? next_accumulation(plan) : 0;
        sbp_arena_free(plan->arena);
    }
    return NULL;
}

sbp_status sbp_plan_find(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                         sbp_error *err)
{
    SBP_TRY(attempt(out, arena, input, err));
    if (!sbp_plan_fits(*out)) {
        sbp_plan *smaller = shrink_until_it_fits(*out, arena, *input);
        if (!smaller)
            return sbp_plan_refuse_memory(
                *out,
                "use more devices, or split the weights further: with a longer last mesh "
                "axis and strategy megatron, or with pins",
                err);
        if (sbp_config_get(input->config, "train.accumulation"))
            return sbp_plan_refuse_memory(
                *out,
                sbp_print(arena,
                          "with --set train.accumulation=%" PRId64
                          " it fits in %s and takes %s a step",
                          smaller->request.accumulation,
                          sbp_bytes_text(smaller->schedule.peak_bytes).text,
                          sbp_duration_text((double)sbp_schedule_step_ns(&smaller->schedule)).text),
                err);
        sbp_arena_free((*out)->arena);
        *out = smaller;
    }
    (*out)->arena = arena;
    return SBP_OK;
}

sbp_status sbp_plan_create(sbp_plan **out, const sbp_config *config, const sbp_graph *graph,
                           sbp_error *err)
{
    const sbp_plan_input input = {config, .graph = graph};
    sbp_arena *arena = sbp_arena_create();
    sbp_status status;
    SBP_GUARD(status, arena, err, sbp_plan_find(out, arena, &input, err));
    if (status != SBP_OK) {
        sbp_arena_free(arena);
        *out = NULL;
    }
    return status;
}
