/* The solver counts only what lasts until the backward pass, so its limits are lowered by what the
 * schedule's true peaks have besides. */
#include "planner/search/fitter.h"

#include <math.h>

bool sbp_fitter_may_go_on(const sbp_fitter *f)
{
    return sbp_space_work(f->space) < f->last_work && !sbp_request_is_stopped(f->space->request);
}

/* Objectives compare only under one exposure. */
static int64_t objective_to_beat(const sbp_fitter *f, const sbp_candidate *c)
{
    return sbp_fitter_fits(f) && sbp_exposure_equal(&f->best.candidate.exposure, &c->exposure)
               ? f->best.found.objective_ns
               : 0;
}

/* The objective at the least exposure is what a step cannot hide. So other layouts can save at most
 * the solver's gap of it, and all that this plan waits for transfers in the background. The same
 * holds of any mixture of that and the network's time. */
static void note_bound(sbp_fitter *f, const sbp_fitted *tried)
{
    const sbp_request *request = f->space->request;
    const sbp_candidate *c = &tried->candidate;
    sbp_exposure least = sbp_least_exposure(&request->cluster.device);
    least.network = c->exposure.network;
    if (c->cost.peak_bytes > f->usable)
        return;
    bool is_open = tried->found.lower_bound_ns && sbp_exposure_equal(&c->exposure, &least) &&
                   c->zero == sbp_strategy_zero(c->strategy, request->zero);
    double share = is_open ? (double)tried->found.lower_bound_ns /
                                 (double)sbp_max(1, tried->found.objective_ns)
                           : 1;
    int64_t unqueued_ns = sbp_schedule_unqueued_ns(&tried->schedule, tried->arena, request);
    f->unqueued_ns =
        sbp_min(f->unqueued_ns, (int64_t)((least.network ? 1 : share) * (double)unqueued_ns));
    f->is_proved |= is_open && !least.network;
    if (!is_open || !least.network)
        return;
    /* The solver counts the least that any route takes of the network. */
    int64_t mixed_ns =
        sbp_weighted_ns(unqueued_ns, tried->schedule.network_ns / request->stages, 0, &least);
    int64_t solved_ns = tried->found.lower_bound_ns / request->stages;
    f->network_bound_ns =
        sbp_max(f->network_bound_ns, sbp_min((int64_t)(share * (double)mixed_ns), solved_ns));
}

int64_t sbp_fitter_bound_ns(const sbp_fitter *f)
{
    return sbp_min(f->best.candidate.cost.step_ns, sbp_max(f->unqueued_ns, f->network_bound_ns));
}

static sbp_attempt attempt_of(sbp_fitter *f, const sbp_fitted *tried)
{
    int stages = tried->candidate.pipeline.stages;
    sbp_attempt made = {.cost = tried->candidate.cost,
                        .lower_bound_ns = tried->found.lower_bound_ns,
                        .widest_bytes = tried->found.widest_bytes,
                        .overflows = tried->found.overflows,
                        .suited = SBP_NEW(f->space->arena, int64_t, stages),
                        .exposure = tried->candidate.exposure};
    int64_t usage_bytes = 0;
    for (int s = 0; s < stages; s++) {
        made.suited[s] = sbp_max(1, tried->found.usage_bytes[s] + f->usable -
                                        tried->schedule.stage[s].peak_bytes);
        usage_bytes = sbp_max(usage_bytes, tried->found.usage_bytes[s]);
    }
    f->least_usage_bytes = sbp_min(f->least_usage_bytes, usage_bytes);
    made.is_misjudged = sbp_correct_exposure(&made.exposure, &tried->schedule);
    return made;
}

bool sbp_correct_exposure(sbp_exposure *exposure, const sbp_schedule *schedule)
{
    double uncharged = 0;
    double all_ns = (double)sbp_schedule_step_ns(schedule) * schedule->pipeline.stages;
    for (int stream = SBP_STREAM_COMPUTE + 1; stream < SBP_STREAMS; stream++) {
        double part = fmax(1, (double)schedule->stream_ns[stream]) / SBP_EXPOSURE_PARTS;
        int found =
            (int)fmin(SBP_EXPOSURE_PARTS, ceil((double)schedule->exposed_ns[stream] / part));
        uncharged += part * fmax(0, found - exposure->parts[stream]);
        exposure->parts[stream] = (int)sbp_max(exposure->parts[stream], found);
    }
    return uncharged * SBP_MISJUDGED_ONE_IN > all_ns;
}

static void note_near_miss(sbp_fitter *f, const sbp_fitted *tried)
{
    const sbp_candidate *c = &tried->candidate;
    if (c->cost.peak_bytes <= f->usable || !sbp_candidate_is_rigid(c) ||
        (double)c->cost.peak_bytes > (double)f->usable * SBP_FLOOR_MARGIN ||
        (f->near_miss.cost.step_ns && c->cost.peak_bytes > f->near_miss.cost.peak_bytes))
        return;
    f->near_miss = *c;
    for (int s = 0; s < c->pipeline.stages; s++)
        if (tried->schedule.stage[s].peak_bytes == c->cost.peak_bytes)
            f->fullest = s;
}

sbp_status sbp_fitter_try(sbp_attempt *out, sbp_fitter *f, const sbp_candidate *candidate,
                          const int64_t *limit, sbp_error *err)
{
    const sbp_request *request = f->space->request;
    sbp_arena *arena = sbp_arena_child(f->space->arena);
    sbp_fitted tried = {.arena = arena, .candidate = *candidate};
    sbp_recompute *modes = SBP_NEW(arena, sbp_recompute, request->graph->layers);
    sbp_recompute_modes(modes, request, &candidate->pipeline, candidate->recompute_order,
                        candidate->level);
    /* Under a rent, layers with as many micro-batches in flight are alike, and share their
     * products. Where those take long, all pay what the first stage does. The solver then bounds
     * nothing. */
    bool is_levelled = !limit && candidate->rent > 0 && request->stages > 1 && f->space->part.guide;
    const sbp_goal goal = {.strategy = candidate->strategy,
                           .in_flight = is_levelled ? sbp_first_in_flight(&candidate->parallel) : 0,
                           .zero = candidate->zero,
                           .flow = sbp_flow_of(arena, request->graph, modes, candidate->pipeline),
                           .exposure = candidate->exposure,
                           .limit_bytes = limit,
                           .cutoff_ns = objective_to_beat(f, candidate),
                           .price = sbp_fitter_fits(f) ? f->best.found.price : 0,
                           .rent = candidate->rent,
                           .is_thorough = f->is_thorough,
                           .widest_bytes = candidate->widest_bytes};
    int64_t work = sbp_space_work(f->space);
    SBP_TRY(sbp_layouts_solve(&tried.found, arena, f->space, &goal, err));
    work = sbp_space_work(f->space) - work;
    if (limit || !f->best.arena)
        f->work_of_a_limit =
            limit ? work : SBP_PRICES_OF_A_LIMIT * work * (is_levelled ? goal.in_flight : 1);
    if (is_levelled)
        tried.found.lower_bound_ns = 0;
    tried.schedule = sbp_schedule_of(arena, f->space, &tried.found.layouts, NULL);
    tried.candidate.cost = sbp_step_cost_of(&tried.schedule);
    tried.is_squeezed = limit || candidate->rent > 0 || candidate->level != f->levels.lowest;
    *out = attempt_of(f, &tried);
    note_bound(f, &tried);
    note_near_miss(f, &tried);
    out->has_won =
        !f->best.arena || sbp_step_cost_beats(out->cost, f->best.candidate.cost, f->usable);
    sbp_arena_free(out->has_won ? f->best.arena : arena);
    if (!out->has_won)
        return SBP_OK;
    f->best = tried;
    f->best_attempt = *out;
    f->best_limit = limit;
    f->suited = sbp_fitter_fits(f) && !is_levelled ? out->suited : NULL;
    return SBP_OK;
}

/* Without a limit. */
static bool is_best_again(const sbp_fitter *f, const sbp_candidate *c)
{
    const sbp_candidate *best = &f->best.candidate;
    return f->best.arena && !f->best_limit && c->zero == best->zero && c->level == best->level &&
           c->rent == best->rent && c->widest_bytes == best->widest_bytes &&
           c->pipeline.first_block == best->pipeline.first_block &&
           sbp_exposure_equal(&c->exposure, &best->exposure);
}

sbp_status sbp_fitter_squeeze(sbp_attempt *last, sbp_fitter *f, sbp_candidate candidate,
                              int corrections, sbp_error *err)
{
    const int64_t *limit = f->suited;
    if (!limit && is_best_again(f, &candidate))
        *last = f->best_attempt;
    else
        SBP_TRY(sbp_fitter_try(last, f, &candidate, limit, err));
    for (int i = 0; i < corrections && (!sbp_fitter_fits(f) || sbp_fitter_may_go_on(f)); i++) {
        int64_t spare = f->usable - last->cost.peak_bytes;
        int64_t to_beat = objective_to_beat(f, &candidate);
        bool is_hopeless =
            spare < 0 && sbp_fitter_fits(f) && last->cost.step_ns >= f->best.candidate.cost.step_ns;
        if (is_hopeless || (to_beat && !last->has_won && last->lower_bound_ns >= to_beat) ||
            (spare >= 0 ? !limit || spare < f->usable / SBP_SNUG_ONE_IN : last->overflows))
            break;
        /* Each miss is corrected by more, since the difference moves too. */
        int64_t margin = i * (f->usable / SBP_SNUG_ONE_IN / 4 - sbp_min(spare, 0));
        int64_t *next = SBP_NEW(f->space->arena, int64_t, candidate.pipeline.stages);
        bool loosens = false;
        for (int stage = 0; stage < candidate.pipeline.stages; stage++) {
            next[stage] = sbp_max(1, last->suited[stage] - margin);
            loosens |= limit && next[stage] > limit[stage] + f->usable / SBP_SNUG_ONE_IN;
        }
        if (spare >= 0 && !loosens)
            break;
        SBP_TRY(sbp_fitter_try(last, f, &candidate, limit = next, err));
    }
    return SBP_OK;
}

/* A level, the memory that a plan leaves on it, and its step. */
typedef struct {
    int level;
    double spare, ns;
} level_probe;

/* Where the line through two probes leaves no memory; NAN unless memory falls between them. */
static double level_of_no_spare(level_probe a, level_probe b)
{
    double slope = (b.spare - a.spare) / (b.level - a.level);
    return slope > 0 ? ceil(a.level - a.spare / slope) : NAN;
}

/* Memory falls about evenly over each half of the levels, so it follows secants. Every third step
 * bisects or doubles the stride, in case it does not. */
sbp_status sbp_fitter_find_level(sbp_fitter *f, sbp_candidate candidate, const sbp_attempt *known,
                                 double tolerance, sbp_error *err)
{
    const sbp_recompute_levels *levels = &f->levels;
    level_probe low = {levels->lowest - 1, NAN, NAN}; /* too large */
    level_probe top = {levels->highest + 1, NAN, NAN};
    level_probe before = {0, NAN, NAN};
    double next = candidate.level;
    int stride = candidate.pipeline.stages;
    sbp_attempt made;
    for (int i = 1; top.level - low.level > 1 && !(top.ns <= low.ns * tolerance); i++) {
        candidate.level = (int)fmin(fmax(next, low.level + 1), top.level - 1);
        if (known && i == 1 && candidate.level == next)
            made = *known;
        else
            SBP_TRY(sbp_fitter_try(&made, f, &candidate, NULL, err));
        const level_probe now = {candidate.level, (double)(f->usable - made.cost.peak_bytes),
                                 (double)made.cost.step_ns};
        *(now.spare >= 0 ? &top : &low) = now;
        if (now.spare < 0 && sbp_fitter_fits(f) &&
            made.cost.step_ns >= f->best.candidate.cost.step_ns)
            break; /* more recomputation is slower still */
        if (now.spare >= 0 && now.spare < (double)f->usable * (tolerance - 1) * SBP_SPARE_FOR_TIME)
            break;
        bool is_between = !isnan(low.spare) && !isnan(top.spare);
        next = i % 3 == 0   ? NAN
               : is_between ? level_of_no_spare(low, top)
                            : level_of_no_spare(before, now);
        if (isnan(next))
            next = is_between ? (low.level + top.level) / 2
                              : now.level + (now.spare < 0 ? stride : -stride);
        stride *= 4;
        before = now;
    }
    candidate.level = SBP_SELECTIVE_LEVEL;
    if (levels->has_selective && top.level > levels->lowest)
        SBP_TRY(sbp_fitter_try(&made, f, &candidate, NULL, err));
    return SBP_OK;
}

sbp_status sbp_fitter_narrow_fastest(sbp_fitter *f, sbp_error *err)
{
    const sbp_schedule *best = &f->best.schedule;
    sbp_candidate candidate = f->best.candidate;
    if (candidate.strategy != SBP_AUTO_STRATEGY || !f->best.is_squeezed ||
        best->bytes_for[SBP_USE_WORKING] < best->peak_bytes / 2)
        return SBP_OK;
    candidate.rent = 0;
    candidate.widest_bytes = 0;
    for (int i = 0; i < SBP_MOST_NARROWINGS && sbp_fitter_may_go_on(f); i++) {
        sbp_attempt last;
        sbp_status status = sbp_fitter_try(&last, f, &candidate, NULL, err);
        if (status != SBP_OK)
            return status == SBP_ERR_INFEASIBLE ? SBP_OK : status;
        int64_t widest = i ? sbp_min(candidate.widest_bytes, last.widest_bytes) : last.widest_bytes;
        if (last.cost.peak_bytes <= f->usable || widest < 2)
            break;
        candidate.widest_bytes = widest / 2;
    }
    return SBP_OK;
}

bool sbp_move_block(sbp_pipeline *pipeline, sbp_arena *arena, const int64_t *load, int blocks)
{
    int chunks = sbp_pipeline_chunks(pipeline);
    int *first = SBP_NEW(arena, int, chunks + 1);
    memcpy(first, pipeline->first_block, (size_t)chunks * sizeof *first);
    first[chunks] = blocks;
    int from = 0;
    int to = 0;
    for (int c = 0; c < chunks; c++) {
        int64_t over = load[c % pipeline->stages] - load[from % pipeline->stages];
        if (over > 0 || (over == 0 && first[c + 1] - first[c] > first[from + 1] - first[from]))
            from = c;
        if (load[c % pipeline->stages] < load[to])
            to = c;
    }
    if (first[from + 1] - first[from] < 2 || from % pipeline->stages == to)
        return false;
    to += from - from % pipeline->stages; /* in the same round of chunks */
    for (int c = (int)sbp_min(from, to) + 1; c <= sbp_max(from, to); c++)
        first[c] += from < to ? -1 : 1;
    pipeline->first_block = first;
    return true;
}
