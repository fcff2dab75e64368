/* Memory is traded for time in two ways. The solver picks layouts under a limit, which gives ZeRO
 * and split activations. Around it, recomputation climbs a ladder, a layer a rung.
 *
 * The solver's sums are corrected by the schedule, which knows better. It counts only what lasts
 * until the backward pass, so its limits are lowered by what the true peaks have besides. And it
 * first takes all background traffic to be hidden; if much is not, it is charged as it was found.
 *
 * Working buffers may be what does not fit, as when a weight is stored split and gathered for its
 * op. No limit helps then, so ops are held to ever smaller operands.
 */
#include "planner/search/fit.h"

#include <math.h>

#include "planner/frameworks/target.h"

enum {
    MOST_CORRECTIONS = 5,
    MOST_NARROWINGS = 6,
    MOST_EXPOSURES = SBP_STREAMS - 1, /* after the first; traffic may flee to each stream in turn */
    SNUG = 256,                       /* a plan within this part of the limit is not loosened */
    LOOSE = 200,    /* a gap of this part of the objective calls for a thorough search */
    MISJUDGED = 100 /* an error of this part of the objective calls for another search */
};

typedef struct {
    sbp_space *space;
    const sbp_approach *approach;
    sbp_exposure exposure;
    int64_t usable;
    sbp_candidate best;
    int best_rung;
    const int64_t *best_limit;
    bool is_thorough;
    int64_t widest_bytes;      /* as in the goal */
    int64_t least_usage_bytes; /* of the fullest stage, in any plan so far */
    bool *squeezed;            /* by rung */
    int64_t *suited; /* the limits that would just suit the best plan, as a guess for other rungs */
} search;

bool sbp_step_cost_beats(sbp_step_cost a, sbp_step_cost b, int64_t usable_bytes)
{
    if (sbp_max(a.peak_bytes, b.peak_bytes) <= usable_bytes)
        return a.step_ns < b.step_ns;
    return a.peak_bytes < b.peak_bytes;
}

static const sbp_recompute *modes_on(sbp_arena *arena, const search *s, int rung)
{
    const sbp_request *request = s->space->request;
    int layers = request->graph->layers;
    const int *ladder = request->recompute == SBP_AUTO ? s->approach->ladder : NULL;
    sbp_recompute *modes = SBP_NEW(arena, sbp_recompute, layers);
    if (sbp_target_has_ladder(request))
        for (int i = 0; i < layers; i++)
            modes[i] =
                sbp_target_mode(&s->approach->pipeline, request->target.encoder_layers, rung, i);
    else
        for (int i = 0; i < rung; i++)
            modes[ladder ? ladder[i] : i % layers]++;
    return modes;
}

/* What one solve gave. */
typedef struct {
    int64_t spare_bytes, bound_ns;
    bool overflows;
    int64_t *suited;
} outcome;

static int64_t time_to_beat(const search *s)
{
    return s->best.arena && s->best.schedule.peak_bytes <= s->usable ? s->best.found.objective_ns
                                                                     : 0;
}

/* `limit` is the solver's. */
static sbp_status attempt(outcome *out, search *s, int rung, const int64_t *limit, sbp_error *err)
{
    const sbp_request *request = s->space->request;
    const sbp_approach *approach = s->approach;
    sbp_arena *arena = sbp_arena_child(s->space->arena);
    sbp_candidate tried = {.arena = arena, .exposure = s->exposure};
    const sbp_search_goal goal = {
        .strategy = approach->strategy,
        .zero = approach->zero,
        .flow = sbp_flow_of(arena, request->graph, modes_on(arena, s, rung), approach->pipeline),
        .exposure = s->exposure,
        .limit_bytes = limit,
        .cutoff_ns = time_to_beat(s),
        .price = time_to_beat(s) ? s->best.found.price : 0,
        .is_thorough = s->is_thorough,
        .widest_bytes = s->widest_bytes};
    SBP_TRY(sbp_search(&tried.found, arena, s->space, &goal, err));
    tried.schedule = sbp_schedule_of(arena, s->space, &tried.found.layouts, NULL);
    *out = (outcome){.spare_bytes = s->usable - tried.schedule.peak_bytes,
                     .bound_ns = tried.found.lower_bound_ns,
                     .overflows = tried.found.overflows,
                     .suited = SBP_NEW(s->space->arena, int64_t, approach->pipeline.stages)};
    int64_t usage_bytes = 0;
    for (int stage = 0; stage < approach->pipeline.stages; stage++) {
        out->suited[stage] = sbp_max(1, tried.found.usage_bytes[stage] + s->usable -
                                            tried.schedule.stage[stage].peak_bytes);
        usage_bytes = sbp_max(usage_bytes, tried.found.usage_bytes[stage]);
    }
    s->least_usage_bytes = sbp_min(s->least_usage_bytes, usage_bytes);
    if (s->best.arena && !sbp_step_cost_beats(sbp_step_cost_of(&tried.schedule),
                                              sbp_step_cost_of(&s->best.schedule), s->usable)) {
        sbp_arena_free(arena);
        return SBP_OK;
    }
    sbp_arena_free(s->best.arena);
    s->best = tried;
    s->best_rung = rung;
    s->best_limit = limit;
    s->suited = time_to_beat(s) ? out->suited : NULL;
    return SBP_OK;
}

static sbp_status squeeze(search *s, int rung, sbp_error *err)
{
    outcome last;
    if (s->squeezed[rung])
        return SBP_OK;
    s->squeezed[rung] = true;
    const int64_t *limit = s->suited;
    SBP_TRY(attempt(&last, s, rung, limit, err));
    for (int i = 0; i < MOST_CORRECTIONS; i++) {
        int64_t spare = last.spare_bytes;
        bool is_hopeless = time_to_beat(s) && last.bound_ns >= time_to_beat(s);
        if (is_hopeless || (spare >= 0 ? !limit || spare < s->usable / SNUG : last.overflows))
            break;
        /* Each miss is corrected by more, since the difference moves too. */
        int64_t margin = i * (s->usable / SNUG / 4 - sbp_min(spare, 0));
        int64_t *next = SBP_NEW(s->space->arena, int64_t, s->approach->pipeline.stages);
        bool loosens = false;
        for (int stage = 0; stage < s->approach->pipeline.stages; stage++) {
            next[stage] = sbp_max(1, last.suited[stage] - margin);
            loosens |= limit && next[stage] > limit[stage];
        }
        if (spare >= 0 && !loosens)
            break;
        SBP_TRY(attempt(&last, s, rung, limit = next, err));
    }
    return SBP_OK;
}

/* Such an approach leaves the solver no way to save memory. */
static bool is_rigid(const sbp_approach *approach)
{
    return approach->strategy == SBP_STRATEGY_FSDP ||
           (sbp_strategy_is_by_hand(approach->strategy) && approach->zero != SBP_AUTO);
}

/* A rung, and the memory that the fastest layouts leave on it. */
typedef struct {
    int rung;
    double spare;
} sounding;

/* The lowest rung on which the fastest layouts fit, give or take `slack`; else the highest. Memory
 * falls about evenly over each half of the ladder, so it interpolates. Every third step bisects,
 * in case it does not. */
static sbp_status find_top(int *out, search *s, sounding low, int highest, int slack,
                           sbp_error *err)
{
    sounding top = {highest, -1}; /* not tried yet */
    for (int i = 0; top.rung - low.rung > (top.spare < 0 ? 0 : slack); i++) {
        int span = top.rung - low.rung;
        int rung = i % 3 == 0 && span > 1 ? low.rung + span / 2 : top.rung;
        if (i % 3 && top.spare >= 0)
            rung = low.rung + (int)fmin(span - 1, ceil(span * low.spare / (low.spare - top.spare)));
        outcome result;
        SBP_TRY(attempt(&result, s, rung, NULL, err));
        *(result.spare_bytes >= 0 ? &top : &low) = (sounding){rung, (double)result.spare_bytes};
    }
    *out = top.rung;
    return SBP_OK;
}

/* From the top rung that is needed, it walks from the best one in ever shorter strides, since time
 * against the rung has roughly one valley. */
static sbp_status climb(search *s, sounding start, int highest, sbp_error *err)
{
    int lowest = start.rung;
    const sbp_layout split = sbp_layout_uniform(&s->space->request->mesh, 0);
    int axes = __builtin_popcount(sbp_layout_axes(&split, 0));
    /* A solve takes ten times as long with each axis, so on more of them it stops sooner. */
    int finest = 1 + (highest - lowest) / (axes < 3 ? 64 : axes == 3 ? 24 : 8);
    int top = highest;
    SBP_TRY(find_top(&top, s, start, highest, axes < 4 ? 1 : finest, err));
    if (is_rigid(s->approach))
        return SBP_OK;
    SBP_TRY(squeeze(s, top, err));
    for (int stride = top - lowest; stride >= finest; stride = stride > 1 ? (stride + 1) / 2 : 0) {
        int from = s->best_rung;
        SBP_TRY(squeeze(s, (int)sbp_max(lowest, from - stride), err));
        if (s->best_rung == from)
            SBP_TRY(squeeze(s, (int)sbp_min(top, from + stride), err));
        if (!time_to_beat(s))
            break;
    }
    return SBP_OK;
}

/* Where what lasts would fit, and no plan does. A conflict with the pins only ends it. */
static sbp_status narrow(search *s, int rung, sbp_error *err)
{
    int64_t widest_bytes = s->best.found.widest_bytes;
    bool may_help = s->approach->strategy == SBP_STRATEGY_AUTO && s->least_usage_bytes < s->usable;
    for (int i = 0; i < MOST_NARROWINGS && may_help && !time_to_beat(s) && widest_bytes > 1; i++) {
        s->widest_bytes = widest_bytes / 2;
        s->squeezed[rung] = false;
        sbp_status status = squeeze(s, rung, err);
        if (status != SBP_OK)
            return status == SBP_ERR_INFEASIBLE ? SBP_OK : status;
        widest_bytes = sbp_min(s->widest_bytes, s->best.found.widest_bytes);
    }
    return SBP_OK;
}

/* Solves the best plan's problem again, if one price for all usage has left a wide gap. Whichever
 * plan wins, the better bound holds for it. */
static sbp_status close_gap(search *s, sbp_error *err)
{
    sbp_found *best = &s->best.found;
    if (!s->best_limit || !time_to_beat(s) || s->approach->strategy != SBP_STRATEGY_AUTO ||
        time_to_beat(s) - best->lower_bound_ns <= time_to_beat(s) / LOOSE)
        return SBP_OK;
    outcome again;
    int64_t bound_ns = best->lower_bound_ns;
    s->is_thorough = true;
    SBP_TRY(attempt(&again, s, s->best_rung, s->best_limit, err));
    best->lower_bound_ns = sbp_min(best->objective_ns, sbp_max(bound_ns, again.bound_ns));
    return SBP_OK;
}

static sbp_status fit_at(sbp_candidate *out, search s, bool squeezes, sbp_error *err)
{
    const sbp_request *request = s.space->request;
    int layers = request->graph->layers;
    int lowest = request->recompute == SBP_AUTO ? 0 : request->recompute * layers;
    int highest = request->recompute == SBP_AUTO ? 2 * layers : lowest;
    if (sbp_target_has_ladder(request))
        highest =
            sbp_target_top_rung(&s.approach->pipeline, layers, request->target.encoder_layers);
    s.squeezed = SBP_NEW(s.space->arena, bool, highest + 1);
    outcome fastest;
    SBP_TRY(attempt(&fastest, &s, lowest, NULL, err));
    if (fastest.spare_bytes < 0 && squeezes) {
        outcome scores;
        SBP_TRY(climb(&s, (sounding){lowest, (double)fastest.spare_bytes}, highest, err));
        if (sbp_target_has_ladder(request) && request->target.has_scores)
            SBP_TRY(attempt(&scores, &s, SBP_RUNG_OF_SCORES, NULL, err));
        SBP_TRY(narrow(&s, highest, err));
        SBP_TRY(close_gap(&s, err));
    }
    *out = s.best;
    out->is_squeezed = fastest.spare_bytes < 0;
    return SBP_OK;
}

/* Returns whether it was far enough off to matter. */
static bool correct_exposure(sbp_exposure *exposure, const sbp_candidate *candidate)
{
    const sbp_schedule *schedule = &candidate->schedule;
    double uncharged = 0;
    for (int stream = SBP_STREAM_COMPUTE + 1; stream < SBP_STREAMS; stream++) {
        double part = fmax(1, (double)schedule->stream_ns[stream]) / SBP_EXPOSURE_PARTS;
        int found =
            (int)fmin(SBP_EXPOSURE_PARTS, ceil((double)schedule->exposed_ns[stream] / part));
        uncharged += part * fmax(0, found - exposure->parts[stream]);
        exposure->parts[stream] = (int)sbp_max(exposure->parts[stream], found);
    }
    return uncharged * MISJUDGED > (double)candidate->found.objective_ns;
}

sbp_status sbp_fit(sbp_candidate *out, sbp_space *space, const sbp_approach *approach,
                   int64_t usable_bytes, sbp_error *err)
{
    const sbp_cluster *cluster = &space->request->cluster;
    bool squeezes = usable_bytes > 0;
    search s = {.space = space,
                .approach = approach,
                .exposure = sbp_least_exposure(&cluster->device),
                .usable = squeezes ? usable_bytes : sbp_cluster_usable_bytes(cluster),
                .least_usage_bytes = INT64_MAX};
    SBP_TRY(fit_at(out, s, squeezes, err));
    bool is_open = squeezes && !is_rigid(approach) && approach->strategy != SBP_STRATEGY_RANDOM &&
                   out->schedule.peak_bytes <= s.usable && correct_exposure(&s.exposure, out);
    for (int left = out->is_squeezed ? 1 : MOST_EXPOSURES; is_open && left > 0; left--) {
        sbp_candidate next;
        SBP_TRY(fit_at(&next, s, squeezes, err));
        is_open = correct_exposure(&s.exposure, &next);
        bool is_better = sbp_step_cost_beats(sbp_step_cost_of(&next.schedule),
                                             sbp_step_cost_of(&out->schedule), s.usable);
        sbp_arena_free((is_better ? out : &next)->arena);
        *out = is_better ? next : *out;
    }
    return SBP_OK;
}
