/* Candidates are taken in the order of a lower bound, and each is dropped at the first of three
 * tests that shows it to be clearly slower than the best so far:
 *   1. its kernels, shared out evenly, with all traffic hidden. That holds for any layouts;
 *   2. the floors that other candidates have shown, or else its outline: one block of each run;
 *   3. its estimate from the reduced graph, for each ZeRO stage and interleaving. */
#include "planner/search/estimate.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "planner/cost/cost.h"
#include "planner/frameworks/framework.h"
#include "planner/search/bounds.h"
#include "planner/search/floors.h"
#include "planner/search/tuning.h"

/* The model at one size of micro-batch. */
typedef struct {
    sbp_reduced outline, reduced;
    int64_t samples;
    sbp_kernel_times kernels;
} sized_model;

typedef struct {
    sbp_candidate candidate;
    const sized_model *model;
    double bound_ns;
    int smallest; /* the order of the one that differs only by having the most micro-batches */
    bool is_estimated, may_fit;
} bounded_candidate;

typedef struct {
    sbp_arena *arena, *scratch;
    const sbp_request *request;
    sbp_estimates *out;
    sbp_map models, speeds, refused, profiles;
    sbp_floors floors;
    bool has_experts;
    bool has_room;   /* some estimate that may win fits beyond doubt */
    int fitting;     /* estimates so far */
    double *best_ns; /* of those that surely fit; under auto, of all */
} estimator;

static sbp_status find_model(const sized_model **out, estimator *s, const sbp_parallel *parallel,
                             sbp_error *err)
{
    void **known = sbp_map_slot(&s->models, &parallel->accumulation, sizeof parallel->accumulation);
    if (!*known) {
        sbp_arena *scratch = sbp_arena_child(s->scratch);
        sbp_request request;
        SBP_TRY(sbp_request_in(&request, scratch, s->request, parallel, err));
        sized_model *m = *known = SBP_NEW(s->scratch, sized_model, 1);
        m->samples = sbp_graph_samples(request.graph);
        m->outline = sbp_reduced_of(s->scratch, request.graph, 1, 0);
        m->reduced =
            sbp_reduced_of(s->scratch, request.graph, SBP_LEADING_BLOCKS,
                           s->has_experts ? SBP_TRAILING_BLOCKS_OF_EXPERTS : SBP_TRAILING_BLOCKS);
        m->kernels = sbp_kernel_times_of(&m->outline, &request.cluster.device, scratch);
        sbp_arena_free(scratch);
    }
    *out = *known;
    return SBP_OK;
}

static double cutoff_ns(const estimator *s, const sbp_strategy *strategy)
{
    double ns = s->best_ns[0] * SBP_NEAR_BEST;
    if (strategy->is_compared)
        ns = fmax(ns, s->best_ns[sbp_strategy_row(strategy) - sbp_strategies] * SBP_NEAR_OWN);
    return fmin((double)SBP_LONGEST_NS, ns);
}

static void keep(estimator *s, sbp_candidate c)
{
    double limit = (double)sbp_cluster_usable_bytes(&s->request->cluster);
    double ns = (double)c.cost.step_ns;
    double *own_best_ns = &s->best_ns[sbp_strategy_row(c.strategy) - sbp_strategies];
    c.fits = (double)c.cost.peak_bytes <= limit * SBP_MEMORY_MARGIN;
    c.is_sure =
        c.cost.peak_bytes <= sbp_estimate_limit_bytes(&s->request->cluster) &&
        (double)c.least_bytes * (s->has_experts ? SBP_SURE_MARGIN_OF_EXPERTS : SBP_MEMORY_MARGIN) <=
            limit;
    c.order = s->out->kept.count;
    s->fitting += c.fits;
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
    s->has_room |= sbp_strategy_may_win(c.strategy, s->request) &&
                   (double)c.least_bytes * SBP_BEYOND_DOUBT <= limit;
    if (sbp_strategy_may_win(c.strategy, s->request) || !c.strategy->is_compared)
        s->best_ns[0] = fmin(s->best_ns[0], ns);
}

/* A candidate with its ZeRO stage, and its profiles as far as they are known. */
typedef struct {
    sbp_candidate candidate;
    sbp_exposure exposure;
    sbp_arena *arena;
    sbp_routers *routers;
    sbp_space *space; /* of the profiles' graph, once one is needed */
    sbp_profiles profiles;
} variant;

/* Returns false if the baseline has no plan in that mode. Candidates of the same degrees share
 * their profiles, unless parameters are spread over the mesh's axes. */
static bool add_profile(estimator *s, variant *v, int index)
{
    const sbp_candidate *c = &v->candidate;
    sbp_space *space = v->space;
    const sbp_degrees parts = sbp_degrees_of(c->strategy, &c->parallel.mesh);
    int mode = s->request->recompute == SBP_AUTO ? index : s->request->recompute;
    const intptr_t key[] = {(intptr_t)v->profiles.reduced,
                            parts.data,
                            parts.context,
                            parts.tensor,
                            parts.experts,
                            parts.expert_tensor,
                            parts.shard,
                            c->strategy->axes.sequence != 0,
                            c->strategy->axes.exchanged != 0,
                            c->zero,
                            mode};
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

typedef enum { NO_PLAN, FAR_TOO_LARGE, ESTIMATED } estimate_outcome;

/* Recomputation is looked into only where the step without it is fast enough, and has no room to
 * spare. */
static estimate_outcome estimate(estimator *s, variant way)
{
    if (!add_profile(s, &way, 0))
        return NO_PLAN;
    const sbp_profiles plain = way.profiles;
    double usable = (double)sbp_cluster_usable_bytes(&s->request->cluster);
    sbp_candidate c = way.candidate;
    for (int v = sbp_next_interleave(s->request, &c.parallel, 0); v;
         v = sbp_next_interleave(s->request, &c.parallel, v)) {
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
            return FAR_TOO_LARGE;
    }
    return ESTIMATED;
}

static sbp_profiles no_profiles(const variant *v, const estimator *s, const sbp_reduced *reduced)
{
    sbp_request *request = sbp_copy(v->arena, s->request, sizeof *request);
    request->graph = reduced->graph;
    request->stages = v->candidate.parallel.stages;
    request->mesh = v->candidate.parallel.mesh;
    request->accumulation = v->candidate.parallel.accumulation;
    request->constraints.count = 0;
    return (sbp_profiles){
        .request = request, .topology = &v->routers->topology, .reduced = reduced};
}

/* Returns false if the graph cannot be planned on this mesh. */
static bool use_graph(variant *v, const estimator *s, const sbp_reduced *reduced,
                      bool spreads_parameters)
{
    v->profiles = no_profiles(v, s, reduced);
    return sbp_space_new_narrow(&v->space, v->arena, v->profiles.request, v->routers,
                                v->candidate.strategy, spreads_parameters, NULL) == SBP_OK;
}

static bool is_too_slow(estimator *s, const sized_model *m, const sbp_candidate *c)
{
    const sbp_floor least = sbp_floor_of(&s->floors, c, m->samples);
    return sbp_least_step_ns(s->request, &c->parallel, fmax(least.front_ns, least.weights_ns)) >
           cutoff_ns(s, c->strategy) * SBP_NEAR_OWN;
}

/* By its floors, a candidate is too slow, or too large beside one that fits. */
static bool is_ruled_out(estimator *s, const sized_model *m, const variant *v)
{
    sbp_candidate c = v->candidate;
    double most_ns = cutoff_ns(s, c.strategy) * SBP_NEAR_OWN;
    if (most_ns >= (double)SBP_LONGEST_NS)
        return false;
    if (is_too_slow(s, m, &c))
        return true;
    sbp_profiles floors = no_profiles(v, s, &m->outline);
    if (!sbp_floor_profiles(&floors, v->arena, &s->floors, &c, m->samples))
        return false;
    double most_bytes = (double)sbp_cluster_usable_bytes(&s->request->cluster) * SBP_MEMORY_MARGIN;
    if (s->request->recompute == SBP_AUTO && !floors.of_mode[SBP_RECOMPUTE_FULL].block) {
        floors.of_mode[SBP_RECOMPUTE_SELECTIVE].block = NULL;
        most_bytes = INFINITY;
    }
    for (int chunks = sbp_next_interleave(s->request, &c.parallel, 0); chunks;
         chunks = sbp_next_interleave(s->request, &c.parallel, chunks)) {
        c.pipeline = (sbp_pipeline){.stages = c.parallel.stages, .interleave = chunks};
        sbp_stages_arrange(&c, v->arena, &floors, (int64_t)most_ns);
        if ((double)c.cost.step_ns <= most_ns && (double)c.cost.peak_bytes <= most_bytes)
            return false;
    }
    return true;
}

/* Gives the floors what they lack: first the plain outline, then its recomputation. Returns whether
 * that rules the candidate out, in any ZeRO stage. The highest accumulates the least, so it gives
 * the floor of all. */
static bool is_ruled_out_by_outline(estimator *s, const sized_model *m, variant way)
{
    const sbp_candidate *c = &way.candidate;
    variant any_stage = way;
    any_stage.candidate.zero = SBP_AUTO;
    if (is_ruled_out(s, m, &any_stage))
        return true;
    if (cutoff_ns(s, c->strategy) >= (double)SBP_LONGEST_NS ||
        sbp_floor_of(&s->floors, c, m->samples).is_exact ||
        !use_graph(&way, s, &m->outline, false) || !add_profile(s, &way, 0))
        return false;
    sbp_profile *known = sbp_floors_add_outline(&s->floors, c, m->samples, &way.profiles);
    if (is_too_slow(s, m, &any_stage.candidate))
        return true;
    for (int mode = 1; mode < 3 && s->request->recompute == SBP_AUTO; mode++)
        if (add_profile(s, &way, mode))
            known[mode] = way.profiles.of_mode[mode];
    return is_ruled_out(s, m, &any_stage);
}

static bool has_too_many_weights(estimator *s, const sized_model *m, const sbp_candidate *c)
{
    double usable = (double)sbp_cluster_usable_bytes(&s->request->cluster);
    return sbp_floor_of(&s->floors, c, m->samples).lasting_bytes >
           usable * SBP_MEMORY_MARGIN * c->parallel.stages;
}

/* Goes down from the highest ZeRO stage, which is the smallest. */
static estimate_outcome estimate_stages(estimator *s, const sized_model *m, variant way, int lowest)
{
    sbp_candidate *c = &way.candidate;
    const sbp_degrees parts = sbp_degrees_of(c->strategy, &c->parallel.mesh);
    bool has_copies = parts.data * parts.context > 1 ||
                      (s->has_experts && parts.experts * parts.expert_tensor < parts.tensor);
    unsigned offered = sbp_framework_zero_stages(s->request, &c->parallel, c->strategy);
    if (!has_copies && s->request->framework->runs_only_baselines) /* all are the same */
        c->zero = lowest = __builtin_ctz(offered);
    for (int highest = c->zero; c->zero >= lowest; c->zero -= has_copies ? 1 : 3) {
        if (!sbp_has(offered, c->zero))
            continue;
        bool may_skip = c->zero < highest || cutoff_ns(s, c->strategy) < (double)SBP_LONGEST_NS;
        if (may_skip && has_too_many_weights(s, m, c))
            return c->zero < highest ? ESTIMATED : FAR_TOO_LARGE;
        if (is_ruled_out(s, m, &way))
            continue;
        if (!way.space && !use_graph(&way, s, &m->reduced, false))
            return NO_PLAN;
        memset(way.profiles.of_mode, 0, sizeof way.profiles.of_mode);
        if (!add_profile(s, &way, 0))
            return NO_PLAN;
        sbp_floors_add_weights(&s->floors, c, &way.profiles);
        if (estimate(s, way) == FAR_TOO_LARGE)
            return c->zero < highest ? ESTIMATED : FAR_TOO_LARGE;
    }
    return ESTIMATED;
}

/* Returns false if the baseline has no plan on this mesh. */
static bool look_into(estimator *s, const sized_model *m, variant way)
{
    sbp_candidate *c = &way.candidate;
    const sbp_strategy *strategy = c->strategy;
    const sbp_degrees parts = sbp_degrees_of(strategy, &c->parallel.mesh);
    int given = sbp_strategy_zero(strategy, s->request->zero);
    unsigned offered = sbp_framework_zero_stages(s->request, &c->parallel, strategy);
    for (c->zero = 3; !sbp_has(offered, c->zero);)
        c->zero--;
    if (is_ruled_out_by_outline(s, m, way))
        return true;
    /* Below stage 1, replicas are as the variant without them. */
    bool shards = s->request->degrees.shard ? parts.shard > 1 : strategy->axes.replicas != 0;
    estimate_outcome outcome = estimate_stages(s, m, way, given == SBP_AUTO ? shards : given);
    if (outcome != ESTIMATED || given != SBP_AUTO || parts.data <= c->parallel.mesh.size[0] ||
        strategy->axes.experts || s->request->is_standard || !use_graph(&way, s, &m->reduced, true))
        return outcome != NO_PLAN;
    /* On two axes of the batch, a mixture may beat each stage. One is made for kernels that hide
     * the traffic, and one for short ones, which hide only some of what goes in buckets. */
    const int all = SBP_EXPOSURE_PARTS;
    c->zero = SBP_AUTO;
    estimate(s, way);
    way.exposure = (sbp_exposure){
        {all, all, all, [SBP_STREAM_REDUCE] = all / 2, way.exposure.parts[SBP_STREAM_RING]}};
    estimate(s, way);
    return true;
}

/* What is known of a mesh's links serves all its candidates. */
static void estimate_candidate(estimator *s, const bounded_candidate *e)
{
    const sbp_mesh *mesh = &e->candidate.parallel.mesh;
    intptr_t key[1 + SBP_MAX_AXES] = {(intptr_t)e->candidate.strategy};
    for (int a = 0; a < mesh->axes; a++)
        key[1 + a] = mesh->size[a];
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

/* Until some plan of a baseline fits, nothing is too slow. So a candidate waits for its smallest
 * kin, and is dropped if that does not fit. One micro-batch may be smaller, having no sums to keep.
 */
static void estimate_in_turn(estimator *s, bounded_candidate *all, bounded_candidate *e)
{
    bool has_cutoff = cutoff_ns(s, e->candidate.strategy) < (double)SBP_LONGEST_NS;
    bounded_candidate *smallest = &all[e->smallest];
    if (!has_cutoff && e != smallest && e->candidate.parallel.accumulation > 1) {
        estimate_in_turn(s, all, smallest);
        if (!smallest->may_fit)
            return;
    }
    if (e->is_estimated)
        return;
    int fitting = s->fitting;
    estimate_candidate(s, e);
    e->is_estimated = true;
    e->may_fit = s->fitting > fitting;
}

static bool are_kin(const sbp_candidate *a, const sbp_candidate *b)
{
    sbp_parallel same = a->parallel;
    same.accumulation = b->parallel.accumulation;
    return a->strategy == b->strategy && sbp_parallel_equal(&same, &b->parallel);
}

static int by_bound(const void *left, const void *right)
{
    const bounded_candidate *a = *(bounded_candidate *const *)left;
    const bounded_candidate *b = *(bounded_candidate *const *)right;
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
                   .has_experts = sbp_graph_experts(request->graph),
                   .models.arena = scratch,
                   .speeds.arena = scratch,
                   .refused.arena = scratch,
                   .profiles.arena = scratch,
                   .floors = {.outlines.arena = scratch, .weights.arena = scratch}};
    sbp_candidates listed = sbp_candidates_of(scratch, arena, request);
    bounded_candidate *entries = SBP_NEW(scratch, bounded_candidate, listed.count);
    *out = (sbp_estimates){.listed = listed.count,
                           .first = SBP_NEW(arena, sbp_candidate, sbp_strategy_count)};
    for (int i = 0; i < sbp_strategy_count; i++)
        s.best_ns[i] = INFINITY;
    for (int i = 0; i < listed.count; i++) {
        bounded_candidate *e = &entries[i];
        const sbp_parallel *parallel = &listed.at[i].parallel;
        *e = (bounded_candidate){.candidate = listed.at[i]};
        e->candidate.order = i;
        SBP_TRY(find_model(&e->model, &s, parallel, err));
        e->bound_ns = sbp_least_step_ns(request, parallel,
                                        sbp_kernels_ns(e->model->kernels, &parallel->mesh));
    }
    bounded_candidate **ranked = SBP_NEW(scratch, bounded_candidate *, listed.count);
    for (int i = listed.count - 1; i >= 0; i--) {
        bool has_kin = i + 1 < listed.count && are_kin(&listed.at[i], &listed.at[i + 1]);
        entries[i].smallest = has_kin ? entries[i + 1].smallest : i;
        ranked[i] = &entries[i];
        out->first[sbp_strategy_row(listed.at[i].strategy) - sbp_strategies] = listed.at[i];
    }
    qsort(ranked, (size_t)listed.count, sizeof(bounded_candidate *), by_bound);
    out->bound_ns = sbp_cost_ns(listed.count ? ranked[0]->bound_ns / 1e9 : 0);
    for (int i = 0; i < listed.count && !(request->takes_any_fit && s.has_room); i++) {
        if (i % 16 == 0)
            sbp_request_tell(request, "estimating %d of %d ways to use the cluster", i + 1,
                             listed.count);
        if (ranked[i]->bound_ns > cutoff_ns(&s, ranked[i]->candidate.strategy))
            out->bounded++;
        else
            estimate_in_turn(&s, entries, ranked[i]);
    }
    if (out->kept.count)
        qsort(out->kept.at, (size_t)out->kept.count, sizeof(sbp_candidate), by_promise);
    sbp_arena_free(scratch);
    return SBP_OK;
}
