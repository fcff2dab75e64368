/* Plans a config under every hand strategy, mesh, number of stages and of
 * micro-batches, ZeRO stage, schedule, interleaving and recomputation. bench/auto_vs_hand.py runs
 * it.
 *
 * It skips only what a plan that it has made shows to be slower than the best so far: kernels and
 * traffic that cannot be hidden are least under ZeRO 3, and recomputation only adds to them. It
 * also skips a parallel whose stages on average overflow with ZeRO 3 and full recomputation.
 *
 * --coarse tries only `auto` for ZeRO and recomputation, and interleaves by 1, 2, 4 or 8. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "driver/request.h"
#include "planner/plan.h"

typedef struct {
    sbp_arena *arena;
    const sbp_config *config;
    sbp_request asked;
    bool is_coarse;
    int64_t best_ns, plans;
    sbp_text best;
} sweep;

/* NULL if there is no plan, whatever its size. The caller frees it. */
static sbp_plan *plan_with(sweep *s, const sbp_parallel *parallel, const char *keys, bool as_asked)
{
    sbp_arena *arena = sbp_arena_child(s->arena);
    sbp_config *config = sbp_config_copy(arena, s->config);
    const char *all = sbp_print(arena, "{mesh: %s, stages: %d, %s}",
                                sbp_mesh_text(&parallel->mesh).text, parallel->stages, keys);
    sbp_warnings warnings = sbp_warnings_in(arena);
    sbp_request request;
    sbp_plan *plan = NULL;
    bool is_valid =
        sbp_config_set(config, "parallel", all, NULL) == SBP_OK &&
        sbp_config_set(config, "train.accumulation",
                       sbp_print(arena, "%" PRId64, parallel->accumulation), NULL) == SBP_OK &&
        sbp_resolve_request(&request, &warnings, arena, &(sbp_plan_input){.config = config},
                            NULL) == SBP_OK;
    request.compares = false;
    if (!is_valid ||
        (as_asked ? sbp_plan_as_asked : sbp_search)(&plan, arena, &request, NULL) != SBP_OK) {
        sbp_arena_free(arena);
        return NULL;
    }
    s->plans++;
    return plan;
}

static void try_recomputation(sweep *s, const sbp_parallel *parallel, const char *strategy,
                              const char *zero, const char *pipeline)
{
    static const char *const modes[] = {"none", "selective", "full", "auto"};
    bool is_settled = false;
    /* With ZeRO open, a plan can be made to fit without recomputation, and be the slower for it. */
    for (int m = strcmp(zero, "auto") == 0 ? 3 : 0; m < SBP_COUNT(modes) && !is_settled; m++) {
        sbp_text keys = {0};
        sbp_text_add(&keys, "%s, zero: %s, %s, recompute: %s", strategy, zero, pipeline, modes[m]);
        sbp_plan *plan = plan_with(s, parallel, keys.text, false);
        if (!plan)
            return;
        int64_t ns = sbp_schedule_step_ns(&plan->schedule);
        is_settled = m == 0 ? sbp_plan_fits(plan) || ns >= s->best_ns
                            : m == SBP_RECOMPUTE_FULL && !sbp_plan_fits(plan);
        if (sbp_plan_fits(plan) && ns < s->best_ns) {
            s->best_ns = ns;
            s->best = sbp_parallel_text(parallel, &SBP_NO_PIPELINE);
            sbp_text_add(&s->best, ", %s", keys.text);
        }
        sbp_plan_free(plan);
    }
}

static bool is_too_large(sweep *s, const sbp_parallel *parallel, const char *strategy)
{
    sbp_text least = {0};
    sbp_text_add(&least, "%s, zero: 3, interleave: 1, recompute: full", strategy);
    sbp_plan *plan = plan_with(s, parallel, least.text, true);
    if (!plan)
        return false;
    const sbp_schedule *schedule = &plan->schedule;
    double held = 0;
    for (int stage = 0; stage < parallel->stages; stage++)
        for (int use = 0; use <= SBP_USE_ACTIVATIONS; use++)
            held += (double)schedule->stage[stage].bytes_for[use];
    sbp_plan_free(plan);
    return held / parallel->stages > (double)sbp_cluster_usable_bytes(&s->asked.cluster);
}

static void try_config(sweep *s, const sbp_parallel *parallel, const char *strategy)
{
    static const char *const zeros[] = {"0", "1", "2", "3", "auto"};
    sbp_text least = {0};
    sbp_text_add(&least, "%s, zero: 3, interleave: 1, recompute: none", strategy);
    sbp_plan *plan = plan_with(s, parallel, least.text, true);
    if (!plan)
        return;
    int64_t ns = plan->schedule.stream_ns[SBP_STREAM_COMPUTE];
    for (int o = 0; o < plan->request.graph->ops.count; o++)
        ns += plan->schedule.op_ns[o];
    sbp_plan_free(plan);
    if (ns / parallel->stages >= s->best_ns || is_too_large(s, parallel, strategy))
        return;
    int most = s->is_coarse ? 8 : (s->asked.graph->layers + 1) / parallel->stages;
    bool may_interleave = parallel->stages > 1 && parallel->accumulation % parallel->stages == 0;
    for (int z = s->is_coarse ? SBP_COUNT(zeros) - 1 : 0; z < SBP_COUNT(zeros); z++) {
        for (int v = 1; v <= most; v += s->is_coarse ? v : 1) {
            sbp_text pipeline = {0};
            sbp_text_add(&pipeline, "interleave: %d", v);
            if (ns / parallel->stages < s->best_ns &&
                (v == 1 || (may_interleave && parallel->stages * v <= s->asked.graph->layers + 1)))
                try_recomputation(s, parallel, strategy, zeros[z], pipeline.text);
        }
        if (ns / parallel->stages < s->best_ns && parallel->stages > 1)
            try_recomputation(s, parallel, strategy, zeros[z], "schedule: zero_bubble");
    }
}

static void try_all(sweep *s, int64_t batch)
{
    static const char *const strategies[] = {"strategy: data", "strategy: megatron",
                                             "strategy: megatron, sequence_parallel: true"};
    int devices = sbp_cluster_devices(&s->asked.cluster);
    for (int stages = 1; stages <= s->asked.graph->layers + 1; stages++)
        for (int inner = 1; devices % stages == 0 && inner <= devices / stages; inner++)
            for (int64_t count = 1; devices / stages % inner == 0 && count <= batch; count++)
                for (int i = 0; batch % count == 0 && i < (inner > 1 ? 3 : 1); i++)
                    try_config(s,
                               &(sbp_parallel){.stages = stages,
                                               .mesh = {2, {devices / stages / inner, inner}},
                                               .accumulation = count},
                               strategies[i]);
}

static sbp_status run(sbp_arena *arena, const sbp_config *config, bool is_coarse, sbp_error *err)
{

    sweep s = {.arena = arena, .config = config, .is_coarse = is_coarse, .best_ns = INT64_MAX};
    sbp_warnings warnings = sbp_warnings_in(arena);
    SBP_TRY(
        sbp_resolve_request(&s.asked, &warnings, arena, &(sbp_plan_input){.config = config}, err));
    try_all(&s, sbp_graph_samples(s.asked.graph) * s.asked.accumulation);
    printf("{\"plans\": %" PRId64 ", \"about\": \"%s\", \"step_seconds\": %.9f}\n", s.plans,
           s.best.text, s.best_ns < INT64_MAX ? (double)s.best_ns / 1e9 : 0);
    return SBP_OK;
}

int main(int argc, char **argv)
{
    sbp_error err = {.message = "usage: hand_sweep CONFIG [--coarse]"};
    sbp_config *config = NULL;
    volatile bool is_coarse = argc == 3 && strcmp(argv[2], "--coarse") == 0;
    sbp_status status =
        argc == 2 || is_coarse ? sbp_config_create(&config, argv[1], &err) : SBP_ERR_INPUT;
    sbp_arena *arena = sbp_arena_create();
    if (status == SBP_OK)
        SBP_GUARD(status, arena, &err, run(arena, config, is_coarse, &err));
    if (status != SBP_OK)
        fprintf(stderr, "%s\n", err.message);
    sbp_arena_free(arena);
    sbp_config_free(config);
    return status != SBP_OK;
}
