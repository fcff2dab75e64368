/* Each ZeRO stage of a baseline is dropped at the first of three bounds that reaches the cutoff:
 *   1. the floors that other candidates have shown;
 *   2. those of its own outline, which has one block of each run;
 *   3. those of its reduced graph, which gives the estimate too. */
#include <math.h>

#include "planner/cost/cost.h"
#include "planner/frameworks/framework.h"
#include "planner/search/screen/look.h"
#include "planner/search/solve.h"

typedef struct {
    sbp_looking *looking;
    sbp_floors *floors;
    sbp_listed *listed;
    const sbp_request *request;
    sbp_candidate candidate; /* with the ZeRO stage at hand */
    int highest;             /* of those stages */
    sbp_arena *arena;
    sbp_routers *routers;
    sbp_profiles outline, reduced; /* without profiles */
    sbp_space *outline_space, *reduced_space;
} standard_look;

/* Its blocks are NULL if the baseline has no plan. */
static sbp_profile profile_of(standard_look *l, const sbp_profiles *of, int index)
{
    bool is_outline = of == &l->outline;
    sbp_space **space = is_outline ? &l->outline_space : &l->reduced_space;
    const sbp_subspace part = sbp_subspace_of_baseline(&l->candidate);
    if (!*space && sbp_space_on(space, l->arena, of->request, l->routers, part, NULL) != SBP_OK)
        return (sbp_profile){0};
    return sbp_profile_of(is_outline ? l->floors->weights.arena : l->arena, of->reduced, *space,
                          &l->candidate, sbp_mode_of(l->request, index));
}

typedef struct {
    sbp_listed notes;   /* of the schedules that are ruled out */
    uint64_t pipelines; /* that are not, a bit for each in their order */
    bool lacks_modes;   /* one of those needs recomputation, of which nothing is known */
    bool is_too_large;  /* under every schedule */
} floor_verdict;

static sbp_micro_batch_time time_of(const sbp_profiles *floors)
{
    sbp_micro_batch_time time = {0};
    for (int b = 0; b <= floors->reduced->graph->layers; b++) {
        const sbp_block_cost *own = &floors->of_mode->block[b];
        double repeats = floors->reduced->repeats[b];
        time.all_ns += repeats * (double)(own->took_ns[SBP_FORWARD] + own->took_ns[SBP_BACKWARD]);
        time.urgent_ns +=
            repeats * (double)(own->took_ns[SBP_FORWARD] + own->front_ns[1] - own->weights_ns);
    }
    return time;
}

static floor_verdict judge(standard_look *l, int zero)
{
    floor_verdict v = {.notes = *l->listed, .is_too_large = true};
    sbp_arena *scratch = sbp_arena_child(l->arena);
    sbp_profiles floors = l->outline;
    sbp_candidate c = l->candidate;
    c.zero = zero;
    if (!sbp_floors_recall(&floors, scratch, l->floors, &c, l->listed->model->samples)) {
        sbp_arena_free(scratch);
        return (floor_verdict){.notes = v.notes, .pipelines = UINT64_MAX};
    }
    bool lacks_modes =
        l->request->recompute == SBP_AUTO && !floors.of_mode[SBP_RECOMPUTE_FULL].block;
    if (lacks_modes)
        floors.of_mode[SBP_RECOMPUTE_SELECTIVE].block = NULL;
    const sbp_micro_batch_time time = time_of(&floors);
    c.pipeline = (sbp_pipeline){0};
    for (int i = 0; sbp_next_pipeline(&c.pipeline, l->request, &c.parallel); i++) {
        c.cost = (sbp_step_cost){
            .step_ns = (int64_t)fmin(sbp_least_cut_step_ns(&c.parallel, &c.pipeline, time),
                                     (double)SBP_LONGEST_NS)};
        c.least_bytes = 0;
        if ((double)c.cost.step_ns < l->looking->cutoff.ns)
            sbp_stages_arrange(&c, scratch, &floors, 0);
        const sbp_step_cost least = {sbp_max(c.cost.step_ns, c.kernels_ns),
                                     lacks_modes ? 0 : c.least_bytes};
        v.is_too_large &= (double)least.peak_bytes >= l->looking->cutoff.bytes;
        if (!sbp_look_admits(l->looking, &v.notes, least))
            continue;
        v.pipelines |= UINT64_C(1) << i;
        v.lacks_modes |=
            lacks_modes && (double)c.cost.peak_bytes >=
                               fmin(l->looking->cutoff.bytes,
                                    (double)sbp_estimate_limit_bytes(&l->request->cluster));
    }
    sbp_arena_free(scratch);
    return v;
}

/* Each teaches the floors one thing, and returns whether it was new. A failure sets `*has_plan`. */

/* The highest ZeRO stage accumulates the least, so it gives the floor of all. */
static bool learn_activations(standard_look *l, bool *has_plan)
{
    int zero = l->candidate.zero;
    if (sbp_floors_outline(l->floors, &l->candidate, l->listed->model->samples))
        return false;
    l->candidate.zero = l->highest;
    const sbp_block_cost *blocks = profile_of(l, &l->outline, 0).block;
    if (blocks) {
        sbp_floors_add_outline(l->floors, &l->candidate, l->listed->model->samples, blocks);
        *sbp_floors_weights(l->floors, &l->candidate) = blocks;
    }
    l->candidate.zero = zero;
    return *has_plan = blocks;
}

static bool learn_weights(standard_look *l, bool *has_plan)
{
    const sbp_block_cost **known = sbp_floors_weights(l->floors, &l->candidate);
    if (*known)
        return false;
    *known = profile_of(l, &l->outline, 0).block;
    return *has_plan = *known;
}

static bool learn_modes(standard_look *l)
{
    sbp_known_outline *known =
        sbp_floors_outline(l->floors, &l->candidate, l->listed->model->samples);
    int zero = l->candidate.zero;
    if (known->of_mode[SBP_RECOMPUTE_FULL])
        return false;
    l->candidate.zero = l->highest;
    for (int mode = SBP_RECOMPUTE_SELECTIVE; mode <= SBP_RECOMPUTE_FULL; mode++)
        known->of_mode[mode] = profile_of(l, &l->outline, mode).block;
    l->candidate.zero = zero;
    return known->of_mode[SBP_RECOMPUTE_FULL];
}

/* Recomputation is looked into only where the step without it has no room to spare. Returns false
 * if there is no plan. */
static bool estimate(standard_look *l, uint64_t pipelines)
{
    sbp_profiles profiles = l->reduced;
    sbp_candidate c = l->candidate;
    profiles.of_mode[0] = profile_of(l, &l->reduced, 0);
    if (!profiles.of_mode[0].block)
        return false;
    c.pipeline = (sbp_pipeline){0};
    for (int i = 0; sbp_next_pipeline(&c.pipeline, l->request, &c.parallel); i++) {
        if (!(pipelines >> i & 1))
            continue;
        if (l->request->recompute == SBP_AUTO && !profiles.of_mode[SBP_RECOMPUTE_FULL].block) {
            sbp_stages_arrange(&c, l->arena, &profiles, 0);
            for (int mode = SBP_RECOMPUTE_SELECTIVE;
                 mode <= SBP_RECOMPUTE_FULL && !sbp_is_roomy(&c); mode++)
                profiles.of_mode[mode] = profile_of(l, &l->reduced, mode);
            if (!profiles.of_mode[SBP_RECOMPUTE_FULL].block)
                profiles.of_mode[SBP_RECOMPUTE_SELECTIVE].block = NULL;
        }
        sbp_look_estimate(l->looking, l->arena, l->listed, c, &profiles);
    }
    return true;
}

/* Of the parameters alone, by what the ZeRO stage leaves whole in any framework. */
static double unsharded_bytes(const standard_look *l)
{
    static const int trained_bytes[] = {16, 4, 2, 0}; /* by ZeRO stage */
    const sbp_reduced *outline = l->outline.reduced;
    const sbp_graph *graph = outline->graph;
    const sbp_parallel *parallel = &l->candidate.parallel;
    double bytes = 0;
    for (const sbp_op *op = graph->ops.at; op < SBP_END(graph->ops) && graph->loss >= 0; op++)
        for (const int *t = op->tensor; t < op->tensor + op->rule->inputs; t++) {
            const sbp_tensor *tensor = &graph->tensors.at[*t];
            if (tensor->kind != SBP_TENSOR_PARAMETER || outline->sharing_of[*t] ||
                graph->is_imported)
                continue;
            const sbp_layout layout =
                sbp_strategy_layout(l->candidate.strategy, tensor, &parallel->mesh);
            int each =
                trained_bytes[tensor->is_frozen || tensor->is_state ? sbp_max(2, l->candidate.zero)
                                                                    : l->candidate.zero];
            bytes += (double)outline->repeats[op->block] * each *
                     (double)sbp_tensor_elements(tensor, &parallel->mesh, &layout);
        }
    return bytes / parallel->stages;
}

typedef enum { NO_PLAN, TOO_LARGE, LOOKED_AT } stage_outcome;

static stage_outcome look_at_stage(standard_look *l)
{
    bool has_plan = true;
    double bytes = l->candidate.zero < l->highest ? unsharded_bytes(l) : 0;
    if (bytes >= l->looking->cutoff.bytes) {
        l->listed->large_bytes = fmin(l->listed->large_bytes, bytes);
        return TOO_LARGE;
    }
    floor_verdict v = judge(l, l->candidate.zero);
    if (v.pipelines && learn_activations(l, &has_plan))
        v = judge(l, l->candidate.zero);
    if (v.pipelines && has_plan && learn_weights(l, &has_plan))
        v = judge(l, l->candidate.zero);
    if (v.pipelines && has_plan && v.lacks_modes && learn_modes(l))
        v = judge(l, l->candidate.zero);
    if (!has_plan)
        return NO_PLAN;
    *l->listed = v.notes;
    if (v.pipelines)
        return estimate(l, v.pipelines) ? LOOKED_AT : NO_PLAN;
    return v.is_too_large ? TOO_LARGE : LOOKED_AT;
}

/* On two axes of the batch, a mixture may beat each stage. One is made for kernels that hide the
 * traffic, and one for short ones, which hide only some of what goes in buckets. */
static void look_at_mixtures(standard_look *l)
{
    sbp_candidate *c = &l->candidate;
    const floor_verdict v = judge(l, SBP_AUTO);
    if (!v.pipelines)
        return;
    c->zero = SBP_AUTO;
    c->spreads_parameters = true;
    l->reduced_space = NULL;
    estimate(l, v.pipelines);
    int ring = c->exposure.parts[SBP_STREAM_RING];
    c->exposure = sbp_exposure_of(SBP_EXPOSURE_PARTS);
    c->exposure.parts[SBP_STREAM_REDUCE] /= 2;
    c->exposure.parts[SBP_STREAM_RING] = ring;
    estimate(l, v.pipelines);
}

/* Goes down from the highest ZeRO stage, which is the smallest. */
static bool look_at_stages(standard_look *l)
{
    const sbp_request *request = l->request;
    sbp_candidate *c = &l->candidate;
    const sbp_strategy *strategy = c->strategy;
    const sbp_degrees parts = sbp_degrees_of(strategy, &c->parallel.mesh);
    unsigned offered = sbp_framework_zero_stages(request, &c->parallel, strategy);
    bool is_open = sbp_strategy_zero(strategy, request->zero) == SBP_AUTO;
    bool has_copies =
        parts.data * parts.context > 1 ||
        (l->floors->has_experts && parts.experts * parts.expert_tensor < parts.tensor);
    /* Below stage 1, replicas are as the variant without them. */
    bool shards = request->degrees.shard ? parts.shard > 1 : strategy->axes.replicas != 0;
    if (is_open && shards)
        offered &= ~1U;
    if (!offered)
        return true;
    int estimates = l->looking->estimates.count;
    l->highest = 31 - __builtin_clz(offered);
    if (!has_copies && request->framework->runs_only_baselines) /* all are the same */
        offered = 1U << (l->highest = __builtin_ctz(offered));
    else if (!has_copies)
        offered &= 1U << l->highest | 1;
    for (c->zero = l->highest; c->zero >= 0; c->zero--) {
        const floor_verdict of_any =
            c->zero >= l->highest - 1 ? judge(l, SBP_AUTO) : (floor_verdict){.pipelines = 1};
        if (!of_any.pipelines) {
            *l->listed = of_any.notes;
            return true;
        }
        stage_outcome outcome = sbp_has(offered, c->zero) ? look_at_stage(l) : LOOKED_AT;
        if (outcome == NO_PLAN || (outcome == TOO_LARGE && c->zero == l->highest))
            return outcome != NO_PLAN;
        if (outcome == TOO_LARGE)
            break;
    }
    if (is_open && parts.data > c->parallel.mesh.size[0] && !strategy->axes.experts &&
        !request->is_standard && l->looking->estimates.count > estimates)
        look_at_mixtures(l);
    return true;
}

bool sbp_look_at_standard(sbp_looking *looking, sbp_floors *floors, sbp_listed *listed)
{
    enum { WORK_OF_A_LOOK = 5000 };
    const sbp_request *request = listed->candidate.request;
    standard_look l = {.looking = looking,
                       .floors = floors,
                       .listed = listed,
                       .request = request,
                       .candidate = listed->candidate,
                       .arena = sbp_arena_child(looking->arena)};
    l.candidate.exposure = sbp_least_exposure(&request->cluster.device);
    listed->slow_ns = listed->large_bytes = listed->likely_ns = INFINITY;
    bool has_plan = sbp_routers_new(&l.routers, l.arena, &request->cluster,
                                    &l.candidate.parallel.mesh, NULL) == SBP_OK;
    if (has_plan) {
        l.outline = sbp_no_profiles(l.arena, &l.candidate, &listed->model->outline);
        l.reduced = sbp_no_profiles(l.arena, &l.candidate, &listed->model->reduced);
        l.outline.topology = l.reduced.topology = &l.routers->topology;
        has_plan = look_at_stages(&l);
        looking->work += WORK_OF_A_LOOK + l.routers->topology.work;
    }
    sbp_arena_free(l.arena);
    return has_plan;
}
