/* Memory is traded for time in two ways. The solver picks layouts under a limit, which gives ZeRO
 * and split activations. Around it, recomputation goes up by levels (recompute.h).
 *
 * The solver's sums are corrected by the schedule, which knows better. It counts only what lasts
 * until the backward pass, so its limits are lowered by what the true peaks have besides. And it
 * first takes all background traffic to be hidden; if much is not, it is charged as it was found.
 *
 * Working buffers may be what does not fit, as when a weight is stored split and gathered for its
 * op. No limit helps then, so ops are held to ever smaller operands. */
#include "planner/search/fit.h"

#include <math.h>

#include "planner/recompute.h"
#include "planner/search/tuning.h"

typedef struct {
    sbp_space *space;
    const sbp_candidate *candidate;
    sbp_exposure exposure;
    int64_t usable;
    sbp_fitted best;
    int best_level;
    const int64_t *best_limit;
    bool is_thorough;
    int64_t widest_bytes;      /* as in the goal */
    int64_t least_usage_bytes; /* of the fullest stage, in any plan so far */
    bool *squeezed;            /* by level */
    int64_t *suited; /* the limits that just suit the best plan; other levels start there */
} fitter;

/* What one solve gave. */
typedef struct {
    int64_t spare_bytes, bound_ns;
    bool overflows;
    int64_t *suited;
} attempt_result;

static int64_t time_to_beat(const fitter *s)
{
    return s->best.arena && s->best.schedule.peak_bytes <= s->usable ? s->best.found.objective_ns
                                                                     : 0;
}

/* `limit` is the solver's. */
static sbp_status attempt(attempt_result *out, fitter *s, int level, const int64_t *limit,
                          sbp_error *err)
{
    const sbp_request *request = s->space->request;
    const sbp_candidate *candidate = s->candidate;
    sbp_arena *arena = sbp_arena_child(s->space->arena);
    sbp_fitted tried = {.arena = arena, .exposure = s->exposure};
    sbp_recompute *modes = SBP_NEW(arena, sbp_recompute, request->graph->layers);
    sbp_recompute_modes(modes, request, &candidate->pipeline, candidate->recompute_order, level);
    const sbp_goal goal = {.strategy = candidate->strategy,
                           .zero = candidate->zero,
                           .flow = sbp_flow_of(arena, request->graph, modes, candidate->pipeline),
                           .exposure = s->exposure,
                           .limit_bytes = limit,
                           .cutoff_ns = time_to_beat(s),
                           .price = time_to_beat(s) ? s->best.found.price : 0,
                           .is_thorough = s->is_thorough,
                           .widest_bytes = s->widest_bytes};
    SBP_TRY(sbp_layouts_solve(&tried.found, arena, s->space, &goal, err));
    tried.schedule = sbp_schedule_of(arena, s->space, &tried.found.layouts, NULL);
    *out =
        (attempt_result){.spare_bytes = s->usable - tried.schedule.peak_bytes,
                         .bound_ns = tried.found.lower_bound_ns,
                         .overflows = tried.found.overflows,
                         .suited = SBP_NEW(s->space->arena, int64_t, candidate->pipeline.stages)};
    int64_t usage_bytes = 0;
    for (int stage = 0; stage < candidate->pipeline.stages; stage++) {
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
    s->best_level = level;
    s->best_limit = limit;
    s->suited = time_to_beat(s) ? out->suited : NULL;
    return SBP_OK;
}

static sbp_status squeeze(fitter *s, int level, sbp_error *err)
{
    attempt_result last;
    if (s->squeezed[level])
        return SBP_OK;
    s->squeezed[level] = true;
    const int64_t *limit = s->suited;
    SBP_TRY(attempt(&last, s, level, limit, err));
    for (int i = 0; i < SBP_MOST_CORRECTIONS; i++) {
        int64_t spare = last.spare_bytes;
        bool is_hopeless = time_to_beat(s) && last.bound_ns >= time_to_beat(s);
        if (is_hopeless ||
            (spare >= 0 ? !limit || spare < s->usable / SBP_SNUG_ONE_IN : last.overflows))
            break;
        /* Each miss is corrected by more, since the difference moves too. */
        int64_t margin = i * (s->usable / SBP_SNUG_ONE_IN / 4 - sbp_min(spare, 0));
        int64_t *next = SBP_NEW(s->space->arena, int64_t, s->candidate->pipeline.stages);
        bool loosens = false;
        for (int stage = 0; stage < s->candidate->pipeline.stages; stage++) {
            next[stage] = sbp_max(1, last.suited[stage] - margin);
            loosens |= limit && next[stage] > limit[stage];
        }
        if (spare >= 0 && !loosens)
            break;
        SBP_TRY(attempt(&last, s, level, limit = next, err));
    }
    return SBP_OK;
}

/* Such a candidate leaves the solver no way to save memory. */
static bool is_rigid(const sbp_candidate *candidate)
{
    return candidate->strategy->is_baseline &&
           sbp_strategy_zero(candidate->strategy, candidate->zero) != SBP_AUTO;
}

/* A level, and the memory that the fastest layouts leave on it. */
typedef struct {
    int level;
    double spare;
} level_probe;

/* The lowest level on which the fastest layouts fit, give or take `slack`; else the highest. Memory
 * falls about evenly over each half of the levels, so it interpolates. Every third step bisects,
 * in case it does not. */
static sbp_status find_top(int *out, fitter *s, level_probe low, int highest, int slack,
                           sbp_error *err)
{
    level_probe top = {highest, -1}; /* not tried yet */
    for (int i = 0; top.level - low.level > (top.spare < 0 ? 0 : slack); i++) {
        int span = top.level - low.level;
        int level = i % 3 == 0 && span > 1 ? low.level + span / 2 : top.level;
        if (i % 3 && top.spare >= 0)
            level =
                low.level + (int)fmin(span - 1, ceil(span * low.spare / (low.spare - top.spare)));
        attempt_result result;
        SBP_TRY(attempt(&result, s, level, NULL, err));
        const level_probe found = {level, (double)result.spare_bytes};
        if (result.spare_bytes >= 0)
            top = found;
        else
            low = found;
    }
    *out = top.level;
    return SBP_OK;
}

/* From the top level that is needed, it walks from the best one in ever shorter strides, since time
 * against the level has roughly one valley. */
static sbp_status climb(fitter *s, level_probe start, int highest, sbp_error *err)
{
    int lowest = start.level;
    int axes = sbp_mesh_split_axes(&s->space->request->mesh);
    int finest = 1 + (highest - lowest) / (axes < 3    ? SBP_STRIDES_ON_2_AXES
                                           : axes == 3 ? SBP_STRIDES_ON_3_AXES
                                                       : SBP_STRIDES_ON_4_AXES);
    int top = highest;
    SBP_TRY(find_top(&top, s, start, highest, axes < 4 ? 1 : finest, err));
    if (is_rigid(s->candidate))
        return SBP_OK;
    SBP_TRY(squeeze(s, top, err));
    for (int stride = top - lowest; stride >= finest; stride = stride > 1 ? (stride + 1) / 2 : 0) {
        int from = s->best_level;
        SBP_TRY(squeeze(s, (int)sbp_max(lowest, from - stride), err));
        if (s->best_level == from)
            SBP_TRY(squeeze(s, (int)sbp_min(top, from + stride), err));
        if (!time_to_beat(s))
            break;
    }
    return SBP_OK;
}

/* Where what lasts would fit, and no plan does. A conflict with the pins only ends it. */
static sbp_status narrow(fitter *s, int level, sbp_error *err)
{
    int64_t widest_bytes = s->best.found.widest_bytes;
    bool may_help = s->candidate->strategy == SBP_AUTO_STRATEGY && s->least_usage_bytes < s->usable;
    for (int i = 0; i < SBP_MOST_NARROWINGS && may_help && !time_to_beat(s) && widest_bytes > 1;
         i++) {
        s->widest_bytes = widest_bytes / 2;
        s->squeezed[level] = false;
        sbp_status status = squeeze(s, level, err);
        if (status != SBP_OK)
            return status == SBP_ERR_INFEASIBLE ? SBP_OK : status;
        widest_bytes = sbp_min(s->widest_bytes, s->best.found.widest_bytes);
    }
    return SBP_OK;
}

/* Solves the best plan's problem again, if one price for all usage has left a wide gap. Whichever
 * plan wins, the better bound holds for it. */
static sbp_status close_gap(fitter *s, sbp_error *err)
{
    sbp_found *best = &s->best.found;
    if (!s->best_limit || !time_to_beat(s) || s->candidate->strategy != SBP_AUTO_STRATEGY ||
        time_to_beat(s) - best->lower_bound_ns <= time_to_beat(s) / SBP_LOOSE_ONE_IN)
        return SBP_OK;
    attempt_result again;
    int64_t bound_ns = best->lower_bound_ns;
    s->is_thorough = true;
    SBP_TRY(attempt(&again, s, s->best_level, s->best_limit, err));
    best->lower_bound_ns = sbp_min(best->objective_ns, sbp_max(bound_ns, again.bound_ns));
    return SBP_OK;
}

static sbp_status fit_at(sbp_fitted *out, fitter s, bool squeezes, sbp_error *err)
{
    const sbp_recompute_levels levels =
        sbp_recompute_levels_of(s.space->request, &s.candidate->pipeline);
    int lowest = levels.lowest;
    int highest = levels.highest;
    s.squeezed = SBP_NEW(s.space->arena, bool, highest + 1);
    attempt_result fastest;
    SBP_TRY(attempt(&fastest, &s, lowest, NULL, err));
    if (fastest.spare_bytes < 0 && squeezes) {
        attempt_result selective;
        SBP_TRY(climb(&s, (level_probe){lowest, (double)fastest.spare_bytes}, highest, err));
        if (levels.has_selective)
            SBP_TRY(attempt(&selective, &s, SBP_SELECTIVE_LEVEL, NULL, err));
        SBP_TRY(narrow(&s, highest, err));
        SBP_TRY(close_gap(&s, err));
    }
    *out = s.best;
    out->is_squeezed = fastest.spare_bytes < 0;
    return SBP_OK;
}

/* Returns whether it was far enough off to matter. */
static bool correct_exposure(sbp_exposure *exposure, const sbp_fitted *plan)
{
    const sbp_schedule *schedule = &plan->schedule;
    double uncharged = 0;
    for (int stream = SBP_STREAM_COMPUTE + 1; stream < SBP_STREAMS; stream++) {
        double part = fmax(1, (double)schedule->stream_ns[stream]) / SBP_EXPOSURE_PARTS;
        int found =
            (int)fmin(SBP_EXPOSURE_PARTS, ceil((double)schedule->exposed_ns[stream] / part));
        uncharged += part * fmax(0, found - exposure->parts[stream]);
        exposure->parts[stream] = (int)sbp_max(exposure->parts[stream], found);
    }
    return uncharged * SBP_MISJUDGED_ONE_IN > (double)plan->found.objective_ns;
}

sbp_status sbp_fit_in_memory(sbp_fitted *out, sbp_space *space, const sbp_candidate *candidate,
                             int64_t usable_bytes, sbp_error *err)
{
    const sbp_cluster *cluster = &space->request->cluster;
    bool squeezes = usable_bytes > 0;
    fitter s = {.space = space,
                .candidate = candidate,
                .exposure = sbp_least_exposure(&cluster->device),
                .usable = squeezes ? usable_bytes : sbp_cluster_usable_bytes(cluster),
                .least_usage_bytes = INT64_MAX};
    SBP_TRY(fit_at(out, s, squeezes, err));
    bool is_open = squeezes && !is_rigid(candidate) && !candidate->strategy->is_random &&
                   out->schedule.peak_bytes <= s.usable && correct_exposure(&s.exposure, out);
    /* Traffic may flee to each stream in turn. */
    for (int left = out->is_squeezed ? 1 : SBP_STREAMS - 1; is_open && left > 0; left--) {
        sbp_fitted next;
        SBP_TRY(fit_at(&next, s, squeezes, err));
        is_open = correct_exposure(&s.exposure, &next);
        bool is_better = sbp_step_cost_beats(sbp_step_cost_of(&next.schedule),
                                             sbp_step_cost_of(&out->schedule), s.usable);
        sbp_arena_free(is_better ? out->arena : next.arena);
        if (is_better)
            *out = next;
    }
    return SBP_OK;
}
