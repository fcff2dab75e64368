/* Drafts are taken in the order of a lower bound, and each is dropped at the first of three tests
 * that shows it to be clearly slower than the best so far:
 *   1. its kernels, shared out evenly, with all traffic hidden. That holds for any layouts;
 *   2. its strategy's kernels and compute stream, from one profile;
 *   3. its estimate, for each ZeRO stage and interleaving. */
#include "planner/search/estimate.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "planner/cost/cost.h"
#include "planner/frameworks/framework.h"
#include "planner/search/stages.h"
#include "planner/search/tuning.h"

/* The model at one size of micro-batch. */
typedef struct {
    sbp_sketch sketch;
    double launches_ns, work_ns; /* of a micro-batch on one device */
} model;

typedef struct {
    sbp_candidate draft;
    const model *model;
    double bound_ns;
    int order;
} entry;

typedef struct {
    sbp_arena *arena, *scratch;
    const sbp_request *request;
    sbp_estimates *out;
    sbp_map models, speeds, refused;
    double *best_ns; /* of those that surely fit; under auto, of all */
} estimator;

static void add_kernels(model *m, const sbp_device_rates *device, sbp_arena *arena)
{
    const sbp_graph *graph = m->sketch.graph;
    sbp_flow flow = sbp_flow_of(arena, graph, NULL, SBP_NO_PIPELINE);
    int *repeats = SBP_NEW(arena, int, graph->layers + 1);
    for (int b = 0; b < m->sketch.blocks; b++)
        repeats[m->sketch.stand_in[b]]++;
    for (int o = 0; o < graph->ops.count; o++) {
        const sbp_op *op = &graph->ops.at[o];
        const int64_t ns[2] = {
            sbp_cost_forward(device, graph, op, op->rule->shape),
            sbp_cost_backward(device, graph, op, op->rule->shape, flow.op[o].computed)};
        for (int pass = 0; pass < 2; pass++) {
            double launch =
                pass == 0 && op->is_fused ? 0 : fmin((double)ns[pass], device->launch_s * 1e9);
            /* Both the whole and a device's share of it are rounded to a nanosecond. */
            double rounding = ns[pass] > 0;
            m->launches_ns += repeats[op->block] * (launch - rounding);
            m->work_ns += repeats[op->block] * ((double)ns[pass] - launch);
        }
    }
}

static sbp_status find_model(const model **out, estimator *s, const sbp_parallel *parallel,
                             sbp_error *err)
{
    void **known = sbp_map_slot(&s->models, &parallel->accumulation, sizeof parallel->accumulation);
    if (!*known) {
        sbp_arena *scratch = sbp_arena_child(s->scratch);
        sbp_request request;
        SBP_TRY(sbp_request_in(&request, scratch, s->request, parallel, err));
        model *m = *known = SBP_NEW(s->scratch, model, 1);
        m->sketch = sbp_sketch_of(s->scratch, request.graph);
        add_kernels(m, &request.cluster.device, scratch);
        sbp_arena_free(scratch);
    }
    *out = *known;
    return SBP_OK;
}

/* Powers of two, and all small numbers. */
static int next_interleave(const estimator *s, const sbp_parallel *parallel, int after)
{
    for (int v = after + 1; v * parallel->stages <= s->request->graph->layers + 1; v++)
        if (sbp_parallel_interleaves(parallel, s->request, v) &&
            (v <= 8 || !(v & (v - 1)) || v == s->request->interleave))
            return v;
    return 0;
}

/* The least step in which stages do `all_ns` a micro-batch between them. Under 1F1B a stage also
 * waits while one micro-batch goes through those before it, and back; the best cuts make that
 * geometric. */
static double least_step_ns(const estimator *s, const sbp_parallel *parallel, double all_ns)
{
    double m = (double)parallel->accumulation;
    return next_interleave(s, parallel, 1) ? all_ns * m / parallel->stages
                                           : all_ns / (1 - pow(1 - 1 / m, parallel->stages));
}

int64_t sbp_kernels_bound_ns(sbp_arena *arena, const sbp_request *request)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    const sbp_parallel parallel = sbp_parallel_of(request);
    model m = {.sketch = sbp_sketch_of(scratch, request->graph)};
    add_kernels(&m, &request->cluster.device, scratch);
    sbp_arena_free(scratch);
    double all_ns = m.launches_ns + m.work_ns / sbp_mesh_devices(&parallel.mesh);
    sbp_request open = *request; /* so that it holds under any interleaving */
    open.interleave = SBP_AUTO;
    return sbp_cost_ns(least_step_ns(&(estimator){.request = &open}, &parallel, all_ns) / 1e9);
}

static double cutoff_ns(const estimator *s, const sbp_strategy *strategy)
{
    double near_best = s->best_ns[0] * SBP_NEAR_BEST;
    return fmin((double)SBP_LONGEST_NS,
                !strategy->is_compared
                    ? near_best
                    : fmax(near_best, s->best_ns[strategy - sbp_strategies] * SBP_NEAR_OWN));
}

static bool fits(const estimator *s, sbp_step_cost cost)
{
    return cost.peak_bytes <= sbp_estimate_limit_bytes(&s->request->cluster);
}

/* No interleaving saves so much. */
static bool is_far_too_large(const estimator *s, int64_t bytes)
{
    return bytes / 3 * 2 > sbp_estimate_limit_bytes(&s->request->cluster);
}

static void keep(estimator *s, const sbp_candidate *draft, int zero, const sbp_staging *staging)
{
    double limit = (double)sbp_cluster_usable_bytes(&s->request->cluster);
    sbp_candidate guess = {.parallel = draft->parallel,
                           .strategy = draft->strategy,
                           .zero = zero,
                           .pipeline = staging->pipeline,
                           .cost = staging->cost,
                           .least_bytes = staging->least_bytes,
                           .fits = (double)staging->cost.peak_bytes <= limit * SBP_MEMORY_MARGIN,
                           .is_sure = fits(s, staging->cost) &&
                                      (double)staging->least_bytes * SBP_MEMORY_MARGIN <= limit,
                           .order = s->out->kept.count};
    double ns = (double)guess.cost.step_ns;
    if (guess.fits ? ns > cutoff_ns(s, draft->strategy)
                   : s->best_ns[draft->strategy - sbp_strategies] < INFINITY)
        return;
    sbp_pipeline *pipeline = &guess.pipeline;
    pipeline->first_block = sbp_copy(s->arena, pipeline->first_block,
                                     (size_t)sbp_pipeline_chunks(pipeline) * sizeof(int));
    if (staging->ladder)
        guess.recompute_order = sbp_copy(s->arena, staging->ladder,
                                         2 * (size_t)s->request->graph->layers * sizeof(int));
    *SBP_PUSH(s->arena, s->out->kept) = guess;
    if (!guess.is_sure)
        return;
    s->best_ns[draft->strategy - sbp_strategies] =
        fmin(s->best_ns[draft->strategy - sbp_strategies], ns);
    if (sbp_strategy_may_win(draft->strategy, s->request) || !draft->strategy->is_compared)
        s->best_ns[0] = fmin(s->best_ns[0], ns);
}

/* One draft, as it is looked into. */
typedef struct {
    const sbp_candidate *draft;
    const sbp_sketch *sketch;
    sbp_arena *arena;
    sbp_space *space;
} study;

/* A recipe, and its profiles as far as they are known. */
typedef struct {
    sbp_recipe recipe;
    const sbp_block_cost *known[3]; /* by mode */
} variant;

static sbp_profile profile_of(const study *t, variant *v, bool climbs)
{
    int given = t->space->request->recompute;
    sbp_profile profile = {.space = t->space, .sketch = t->sketch};
    for (int i = 0; i < (climbs && given == SBP_AUTO ? 3 : 1); i++) {
        int mode = given == SBP_AUTO ? i : given;
        if (!v->known[mode])
            v->known[mode] =
                sbp_profile_blocks(t->arena, t->sketch, t->space, &v->recipe, (sbp_recompute)mode);
        if (!(profile.cost[i] = v->known[mode]))
            return (sbp_profile){0};
    }
    return profile;
}

/* Recomputation is looked into only where the step without it is fast enough, and has no room to
 * spare. */
static void estimate(estimator *s, const study *t, variant way)
{
    const sbp_candidate *draft = t->draft;
    sbp_profile plain = profile_of(t, &way, false);
    for (int v = next_interleave(s, &draft->parallel, 0); v && plain.space;
         v = next_interleave(s, &draft->parallel, v)) {
        int64_t cutoff = (int64_t)cutoff_ns(s, draft->strategy);
        sbp_staging staging = sbp_stages_arrange(t->arena, &plain, v, cutoff);
        if (staging.cost.step_ns > cutoff)
            continue;
        bool is_roomy = (double)staging.cost.peak_bytes * SBP_MEMORY_MARGIN <=
                        (double)sbp_cluster_usable_bytes(&s->request->cluster);
        sbp_profile climbing = is_roomy ? plain : profile_of(t, &way, true);
        if (climbing.cost[1])
            staging = sbp_stages_arrange(t->arena, &climbing, v, cutoff);
        keep(s, draft, way.recipe.zero, &staging);
        if (v == 1 && is_far_too_large(s, staging.least_bytes))
            return; /* finer chunks may balance the weights, but hold more activations */
    }
}

static double front_ns(const sbp_profile *profile)
{
    double ns = 0;
    for (int b = 0; b < profile->sketch->blocks; b++) {
        const sbp_block_cost *cost = &profile->cost[0][profile->sketch->stand_in[b]];
        ns += (double)(cost->front_ns[0] + cost->front_ns[1]);
    }
    return ns;
}

/* Returns false if the strategy has no plan on this mesh. */
static bool look_into(estimator *s, study *t)
{
    const sbp_candidate *draft = t->draft;
    int given = sbp_strategy_zero(draft->strategy, s->request->zero);
    const sbp_framework *framework = s->request->framework;
    int data_parts = sbp_degrees_of(draft->strategy, &draft->parallel.mesh).data;
    int highest = given != SBP_AUTO      ? given
                  : framework->most_zero ? framework->most_zero(&draft->parallel, draft->strategy)
                                         : 3;
    sbp_exposure least = sbp_least_exposure(&s->request->cluster.device);
    variant most = {.recipe = {highest, least}};
    sbp_profile first = profile_of(t, &most, false); /* the least is accumulated there */
    if (!first.space)
        return false;
    if (least_step_ns(s, &draft->parallel, front_ns(&first)) >
        cutoff_ns(s, draft->strategy) * SBP_NEAR_OWN)
        return true;
    bool splits_state = data_parts > 1 || draft->strategy->has_context_axis;
    for (int zero = highest; zero >= (given == SBP_AUTO ? 0 : given); zero -= splits_state ? 1 : 3)
        estimate(s, t, zero == highest ? most : (variant){.recipe = {zero, least}});
    /* On two axes of the batch, a mixture may beat each stage. One is made for kernels that hide
     * the traffic, and one for short ones, which hide only some of what goes in buckets. */
    const int all = SBP_EXPOSURE_PARTS;
    const sbp_exposure exposures[] = {least, {{all, all, all, [SBP_STREAM_REDUCE] = all / 2}}};
    for (int i = 0; i < SBP_COUNT(exposures); i++)
        if (given == SBP_AUTO && data_parts > draft->parallel.mesh.size[0] &&
            !framework->runs_only_baselines)
            estimate(s, t, (variant){.recipe = {SBP_AUTO, exposures[i]}});
    return true;
}

/* What is known of a mesh's links serves all its drafts. */
static void survey_draft(estimator *s, const entry *e)
{
    const sbp_parallel *parallel = &e->draft.parallel;
    int key[1 + SBP_MAX_AXES] = {(int)(e->draft.strategy - sbp_strategies)};
    memcpy(key + 1, parallel->mesh.size, (size_t)parallel->mesh.axes * sizeof *key);
    void **refused = sbp_map_slot(&s->refused, key, sizeof key);
    if (*refused)
        return;
    study t = {
        .draft = &e->draft, .sketch = &e->model->sketch, .arena = sbp_arena_child(s->scratch)};
    sbp_request request = *s->request;
    request.graph = t.sketch->graph;
    request.stages = parallel->stages;
    request.mesh = parallel->mesh;
    request.accumulation = parallel->accumulation;
    request.constraints.count = 0;
    if (sbp_space_new_narrow(&t.space, t.arena, &request, e->draft.strategy, NULL) == SBP_OK) {
        sbp_group_speed *speed = t.space->routers->topology.speed;
        size_t size = sizeof *speed << parallel->mesh.axes;
        void **known = sbp_map_slot(&s->speeds, key + 1, sizeof key - sizeof *key);
        if (!*known)
            *known = sbp_alloc(s->scratch, 1, size);
        memcpy(speed, *known, size);
        *refused = look_into(s, &t) ? NULL : s;
        memcpy(*known, speed, size);
    }
    sbp_arena_free(t.arena);
}

static int by_bound(const void *left, const void *right)
{
    const entry *a = left;
    const entry *b = right;
    return a->bound_ns != b->bound_ns ? (a->bound_ns > b->bound_ns ? 1 : -1) : a->order - b->order;
}

static int by_promise(const void *left, const void *right)
{
    const sbp_candidate *a = left;
    const sbp_candidate *b = right;
    int64_t first = a->fits ? a->cost.step_ns : a->least_bytes;
    int64_t second = b->fits ? b->cost.step_ns : b->least_bytes;
    return a->fits != b->fits ? b->fits - a->fits
           : first != second  ? (first > second ? 1 : -1)
                              : a->order - b->order;
}

sbp_status sbp_estimates_of(sbp_estimates *out, sbp_arena *arena, const sbp_request *request,
                            sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    estimator s = {.arena = arena,
                   .scratch = scratch,
                   .request = request,
                   .best_ns = SBP_NEW(scratch, double, sbp_strategy_count),
                   .out = out,
                   .models.arena = scratch,
                   .speeds.arena = scratch,
                   .refused.arena = scratch};
    sbp_candidates drafts = sbp_candidates_of(scratch, request);
    entry *entries = SBP_NEW(scratch, entry, drafts.count);
    *out = (sbp_estimates){.listed = drafts.count};
    for (int i = 0; i < sbp_strategy_count; i++)
        s.best_ns[i] = INFINITY;
    for (int i = 0; i < drafts.count; i++) {
        entry *e = &entries[i];
        const sbp_parallel *parallel = &drafts.at[i].parallel;
        *e = (entry){.draft = drafts.at[i], .order = i};
        SBP_TRY(find_model(&e->model, &s, parallel, err));
        e->bound_ns = least_step_ns(&s, parallel,
                                    e->model->launches_ns +
                                        e->model->work_ns / sbp_mesh_devices(&parallel->mesh));
    }
    qsort(entries, (size_t)drafts.count, sizeof *entries, by_bound);
    out->bound_ns = sbp_cost_ns(drafts.count ? entries->bound_ns / 1e9 : 0);
    for (int i = 0; i < drafts.count; i++) {
        if (i % 16 == 0)
            sbp_request_tell(request, "estimating %d of %d ways to use the cluster", i + 1,
                             drafts.count);
        if (entries[i].bound_ns > cutoff_ns(&s, entries[i].draft.strategy))
            out->bounded++;
        else
            survey_draft(&s, &entries[i]);
    }
    if (out->kept.count)
        qsort(out->kept.at, (size_t)out->kept.count, sizeof(sbp_candidate), by_promise);
    sbp_arena_free(scratch);
    return SBP_OK;
}
