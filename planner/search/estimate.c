/* Candidates are taken in the order of a lower bound, and each is dropped at the first of three
 * tests that shows it to be clearly slower than the best so far:
 *   1. its kernels, shared out evenly, with all traffic hidden. That holds for any layouts;
 *   2. its baseline's kernels and compute stream, in the outline: one block of each run;
 *   3. its estimate from the reduced graph, for each ZeRO stage and interleaving. */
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
    sbp_reduced outline, reduced;
    double launches_ns, work_ns; /* of a micro-batch on one device */
} sized_model;

typedef struct {
    sbp_candidate candidate;
    const sized_model *model;
    double bound_ns;
} bounded_candidate;

typedef struct {
    sbp_arena *arena, *scratch;
    const sbp_request *request;
    sbp_estimates *out;
    sbp_map models, speeds, refused, profiles;
    double *best_ns; /* of those that surely fit; under auto, of all */
} estimator;

static void add_kernels(sized_model *m, const sbp_device_rates *device, sbp_arena *arena)
{
    const sbp_graph *graph = m->outline.graph;
    sbp_flow flow = sbp_flow_of(arena, graph, NULL, SBP_NO_PIPELINE);
    int *repeats = SBP_NEW(arena, int, graph->layers + 1);
    for (int b = 0; b < m->outline.blocks; b++)
        repeats[m->outline.stand_in[b]]++;
    for (int o = 0; o < graph->ops.count; o++) {
        const sbp_op *op = &graph->ops.at[o];
        const int64_t ns[2] = {
            sbp_cost_forward(device, graph, op, op->rule->shape),
            sbp_cost_backward(device, graph, op, op->rule->shape, flow.op[o].computed)};
        for (int pass = 0; pass < 2; pass++) {
            double launch = pass == 0 && op->is_fused
                                ? 0
                                : fmin((double)ns[pass], sbp_cost_fixed_s(device) * 1e9);
            /* Both the whole and a device's share of it are rounded to a nanosecond. */
            double rounding = ns[pass] > 0;
            m->launches_ns += repeats[op->block] * (launch - rounding);
            m->work_ns += repeats[op->block] * ((double)ns[pass] - launch);
        }
    }
}

static double kernels_ns(const sized_model *m, const sbp_mesh *mesh)
{
    return m->launches_ns + m->work_ns / sbp_mesh_devices(mesh);
}

static sbp_status find_model(const sized_model **out, estimator *s, const sbp_parallel *parallel,
                             sbp_error *err)
{
    void **known = sbp_map_slot(&s->models, &parallel->accumulation, sizeof parallel->accumulation);
    if (!*known) {
        sbp_arena *scratch = sbp_arena_child(s->scratch);
        sbp_request request;
        SBP_TRY(sbp_request_in(&request, scratch, s->request, parallel, err));
        sized_model *m = *known = SBP_NEW(s->scratch, sized_model, 1);
        m->outline = sbp_reduced_of(s->scratch, request.graph, 1, 0);
        m->reduced =
            sbp_reduced_of(s->scratch, request.graph, SBP_LEADING_BLOCKS, SBP_TRAILING_BLOCKS);
        add_kernels(m, &request.cluster.device, scratch);
        sbp_arena_free(scratch);
    }
    *out = *known;
    return SBP_OK;
}

/* Powers of two, and all small numbers. */
static int next_interleave(const sbp_request *request, const sbp_parallel *parallel, int after)
{
    for (int v = after + 1; v * parallel->stages <= request->graph->layers + 1; v++)
        if (sbp_parallel_interleaves(parallel, request, v) &&
            (v <= SBP_EVERY_INTERLEAVE_UP_TO || !(v & (v - 1)) || v == request->interleave))
            return v;
    return 0;
}

/* The least step in which stages do `all_ns` a micro-batch between them. Under 1F1B a stage also
 * waits while one micro-batch goes through those before it, and back; the best cuts make that
 * geometric. */
static double least_step_ns(const sbp_request *request, const sbp_parallel *parallel, double all_ns)
{
    double m = (double)parallel->accumulation;
    return next_interleave(request, parallel, 1) ? all_ns * m / parallel->stages
                                                 : all_ns / (1 - pow(1 - 1 / m, parallel->stages));
}

int64_t sbp_kernels_bound_ns(sbp_arena *arena, const sbp_request *request)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    const sbp_parallel parallel = sbp_parallel_of(request);
    sized_model m = {.outline = sbp_reduced_of(scratch, request->graph, 1, 0)};
    add_kernels(&m, &request->cluster.device, scratch);
    sbp_arena_free(scratch);
    double all_ns = kernels_ns(&m, &parallel.mesh);
    sbp_request open = *request; /* so that it holds under any interleaving */
    open.interleave = SBP_AUTO;
    return sbp_cost_ns(least_step_ns(&open, &parallel, all_ns) / 1e9);
}

static double cutoff_ns(const estimator *s, const sbp_strategy *strategy)
{
    double ns = s->best_ns[0] * SBP_NEAR_BEST;
    if (strategy->is_compared)
        ns = fmax(ns, s->best_ns[strategy - sbp_strategies] * SBP_NEAR_OWN);
    return fmin((double)SBP_LONGEST_NS, ns);
}

static void keep(estimator *s, sbp_candidate c)
{
    double limit = (double)sbp_cluster_usable_bytes(&s->request->cluster);
    double ns = (double)c.cost.step_ns;
    double *own_best_ns = &s->best_ns[c.strategy - sbp_strategies];
    c.fits = (double)c.cost.peak_bytes <= limit * SBP_MEMORY_MARGIN;
    c.is_sure = c.cost.peak_bytes <= sbp_estimate_limit_bytes(&s->request->cluster) &&
                (double)c.least_bytes * SBP_MEMORY_MARGIN <= limit;
    c.order = s->out->kept.count;
    if (c.fits ? ns > cutoff_ns(s, c.strategy) : *own_best_ns < INFINITY)
        return;
    c.pipeline.first_block =
        SBP_COPY(s->arena, c.pipeline.first_block, sbp_pipeline_chunks(&c.pipeline));
    if (c.recompute_order)
        c.recompute_order = SBP_COPY(s->arena, c.recompute_order, 2 * s->request->graph->layers);
    *SBP_PUSH(s->arena, s->out->kept) = c;
    if (!c.is_sure)
        return;
    *own_best_ns = fmin(*own_best_ns, ns);
    if (sbp_strategy_may_win(c.strategy, s->request) || !c.strategy->is_compared)
        s->best_ns[0] = fmin(s->best_ns[0], ns);
}

/* A candidate with its ZeRO stage, and its profiles as far as they are known. */
typedef struct {
    sbp_candidate candidate;
    sbp_exposure exposure;
    sbp_arena *arena;
    sbp_routers *routers;
    sbp_profiles profiles;
} variant;

/* Returns false if the baseline has no plan in that mode. Candidates of the same degrees share
 * their profiles, unless parameters are spread over the mesh's axes. */
static bool add_profile(estimator *s, variant *v, int index)
{
    const sbp_candidate *c = &v->candidate;
    sbp_space *space = v->profiles.space;
    const sbp_degrees parts = sbp_degrees_of(c->strategy, &c->parallel.mesh);
    int mode = s->request->recompute == SBP_AUTO ? index : s->request->recompute;
    const intptr_t key[] = {(intptr_t)v->profiles.reduced, parts.data, parts.context, parts.tensor,
                            c->strategy->splits_sequence,  c->zero,    mode};
    sbp_profile *profile = &v->profiles.of_mode[index];
    if (!profile->block && !space->has_spread) {
        void **known = sbp_map_slot(&s->profiles, key, sizeof key);
        if (!*known)
            *known = SBP_NEW(s->scratch, sbp_profile, 1);
        profile = *known;
    }
    if (!profile->block)
        *profile = sbp_profile_of(s->scratch, v->profiles.reduced, space, c->zero, v->exposure,
                                  (sbp_recompute)mode);
    v->profiles.of_mode[index] = *profile;
    return profile->block;
}

/* Recomputation is looked into only where the step without it is fast enough, and has no room to
 * spare. Returns false if the baseline has no plan. */
static bool estimate(estimator *s, variant way)
{
    if (!add_profile(s, &way, 0))
        return false;
    const sbp_profiles plain = way.profiles;
    double usable = (double)sbp_cluster_usable_bytes(&s->request->cluster);
    sbp_candidate c = way.candidate;
    for (int v = next_interleave(s->request, &c.parallel, 0); v;
         v = next_interleave(s->request, &c.parallel, v)) {
        int64_t cutoff = (int64_t)cutoff_ns(s, c.strategy);
        c.pipeline = (sbp_pipeline){.stages = c.parallel.stages, .interleave = v};
        sbp_stages_arrange(&c, way.arena, &plain, cutoff);
        if (c.cost.step_ns > cutoff)
            continue;
        bool is_roomy = (double)c.cost.peak_bytes * SBP_MEMORY_MARGIN <= usable;
        if (!is_roomy && s->request->recompute == SBP_AUTO &&
            add_profile(s, &way, SBP_RECOMPUTE_SELECTIVE) &&
            add_profile(s, &way, SBP_RECOMPUTE_FULL))
            sbp_stages_arrange(&c, way.arena, &way.profiles, cutoff);
        keep(s, c);
        if (v == 1 && (double)c.least_bytes > usable * SBP_FAR_TOO_LARGE)
            break;
    }
    return true;
}

static double front_ns(const sbp_profiles *profiles)
{
    double ns = 0;
    for (int b = 0; b < profiles->reduced->blocks; b++) {
        const sbp_block_cost *cost = &profiles->of_mode->block[profiles->reduced->stand_in[b]];
        ns += (double)(cost->front_ns[0] + cost->front_ns[1]);
    }
    return ns;
}

/* Returns false if the graph cannot be planned on this mesh. */
static bool use_graph(variant *v, const estimator *s, const sbp_reduced *reduced,
                      bool spreads_parameters)
{
    sbp_request *request = sbp_copy(v->arena, s->request, sizeof *request);
    request->graph = reduced->graph;
    request->stages = v->candidate.parallel.stages;
    request->mesh = v->candidate.parallel.mesh;
    request->accumulation = v->candidate.parallel.accumulation;
    request->constraints.count = 0;
    v->profiles = (sbp_profiles){.reduced = reduced};
    return sbp_space_new_narrow(&v->profiles.space, v->arena, request, v->routers,
                                v->candidate.strategy, spreads_parameters, NULL) == SBP_OK;
}

/* Returns false if the baseline has no plan on this mesh. */
static bool look_into(estimator *s, const sized_model *m, variant way)
{
    const sbp_parallel *parallel = &way.candidate.parallel;
    const sbp_strategy *strategy = way.candidate.strategy;
    const sbp_framework *framework = s->request->framework;
    const sbp_degrees parts = sbp_degrees_of(strategy, &parallel->mesh);
    int given = sbp_strategy_zero(strategy, s->request->zero);
    int *zero = &way.candidate.zero;
    /* The highest stage accumulates the least, so it gives the bound. */
    *zero = given != SBP_AUTO      ? given
            : framework->most_zero ? framework->most_zero(parallel, strategy)
                                   : 3;
    double most_ns = cutoff_ns(s, strategy) * SBP_NEAR_OWN;
    if (most_ns < (double)SBP_LONGEST_NS && use_graph(&way, s, &m->outline, false) &&
        add_profile(s, &way, 0) &&
        least_step_ns(s->request, parallel, front_ns(&way.profiles)) > most_ns)
        return true;
    if (!use_graph(&way, s, &m->reduced, false))
        return false;
    for (; *zero >= (given == SBP_AUTO ? 0 : given);
         *zero -= parts.data * parts.context > 1 ? 1 : 3)
        if (!estimate(s, way))
            return false;
    if (given != SBP_AUTO || parts.data <= parallel->mesh.size[0] ||
        framework->runs_only_baselines || !use_graph(&way, s, &m->reduced, true))
        return true;
    /* On two axes of the batch, a mixture may beat each stage. One is made for kernels that hide
     * the traffic, and one for short ones, which hide only some of what goes in buckets. */
    const int all = SBP_EXPOSURE_PARTS;
    *zero = SBP_AUTO;
    estimate(s, way);
    way.exposure = (sbp_exposure){{all, all, all, [SBP_STREAM_REDUCE] = all / 2}};
    estimate(s, way);
    return true;
}

/* What is known of a mesh's links serves all its candidates. */
static void estimate_candidate(estimator *s, const bounded_candidate *e)
{
    const sbp_mesh *mesh = &e->candidate.parallel.mesh;
    int key[1 + SBP_MAX_AXES] = {(int)(e->candidate.strategy - sbp_strategies)};
    memcpy(key + 1, mesh->size, (size_t)mesh->axes * sizeof *key);
    void **refused = sbp_map_slot(&s->refused, key, sizeof key);
    if (*refused)
        return;
    variant way = {.candidate = e->candidate,
                   .exposure = sbp_least_exposure(&s->request->cluster.device),
                   .arena = sbp_arena_child(s->scratch)};
    if (sbp_routers_new(&way.routers, way.arena, &s->request->cluster, mesh, NULL) == SBP_OK) {
        sbp_group_speed *speed = way.routers->topology.speed;
        size_t size = sizeof *speed << mesh->axes;
        void **known = sbp_map_slot(&s->speeds, key + 1, sizeof key - sizeof *key);
        if (!*known)
            *known = sbp_alloc(s->scratch, 1, size);
        memcpy(speed, *known, size);
        *refused = look_into(s, e->model, way) ? NULL : s;
        memcpy(*known, speed, size);
    }
    sbp_arena_free(way.arena);
}

static int by_bound(const void *left, const void *right)
{
    const bounded_candidate *a = left;
    const bounded_candidate *b = right;
    return a->bound_ns != b->bound_ns ? (a->bound_ns > b->bound_ns ? 1 : -1)
                                      : a->candidate.order - b->candidate.order;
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
                   .refused.arena = scratch,
                   .profiles.arena = scratch};
    sbp_candidates listed = sbp_candidates_of(scratch, request);
    bounded_candidate *entries = SBP_NEW(scratch, bounded_candidate, listed.count);
    *out = (sbp_estimates){.listed = listed.count};
    for (int i = 0; i < sbp_strategy_count; i++)
        s.best_ns[i] = INFINITY;
    for (int i = 0; i < listed.count; i++) {
        bounded_candidate *e = &entries[i];
        const sbp_parallel *parallel = &listed.at[i].parallel;
        *e = (bounded_candidate){.candidate = listed.at[i]};
        e->candidate.order = i;
        SBP_TRY(find_model(&e->model, &s, parallel, err));
        e->bound_ns = least_step_ns(request, parallel, kernels_ns(e->model, &parallel->mesh));
    }
    qsort(entries, (size_t)listed.count, sizeof *entries, by_bound);
    out->bound_ns = sbp_cost_ns(listed.count ? entries->bound_ns / 1e9 : 0);
    for (int i = 0; i < listed.count; i++) {
        if (i % 16 == 0)
            sbp_request_tell(request, "estimating %d of %d ways to use the cluster", i + 1,
                             listed.count);
        if (entries[i].bound_ns > cutoff_ns(&s, entries[i].candidate.strategy))
            out->bounded++;
        else
            estimate_candidate(&s, &entries[i]);
    }
    if (out->kept.count)
        qsort(out->kept.at, (size_t)out->kept.count, sizeof(sbp_candidate), by_promise);
    sbp_arena_free(scratch);
    return SBP_OK;
}
