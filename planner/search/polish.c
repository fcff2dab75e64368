/* The solver minimises a sum, and the step is a simulation. The sum has to guess how much traffic
 * the kernels hide, and knows nothing of buckets, bubbles or working buffers. So the solver only
 * proposes plans, under several guesses and restrictions, and the simulation picks among them. The
 * most telling proposals come first, since the work may run out. */
#include "libsbp/base/random.h"
#include "planner/search/fitter.h"
#include "planner/search/tuning.h"

/* A baseline's ZeRO stage is left to the solver, unless that is the request's. */
static sbp_candidate best_of(const sbp_fitter *f)
{
    sbp_candidate best = f->best.candidate;
    if (best.strategy->is_baseline && f->opens_zero)
        best.zero = sbp_strategy_zero(best.strategy, f->space->request->zero);
    return best;
}

/* A limit fills the memory better than a rent does, but a large problem may not have the work left.
 */
static bool has_fixed_rent(const sbp_fitter *f, const sbp_candidate *c)
{
    return sbp_candidate_is_rigid(c) ||
           (c->rent > 0 && sbp_space_work(f->space) + f->work_of_a_limit > f->last_work);
}

/* Solves a variation of the best plan, and makes it fit if it is faster. One that has no plan is no
 * failure. */
static sbp_status vary(sbp_attempt *last, sbp_fitter *f, sbp_candidate candidate, sbp_error *err)
{
    bool is_fixed = has_fixed_rent(f, &candidate);
    bool needs_limit = !is_fixed && f->best.is_squeezed;
    sbp_status status = SBP_OK;
    *last = (sbp_attempt){0};
    if (!sbp_fitter_may_go_on(f))
        return SBP_OK;
    if (!needs_limit)
        status = sbp_fitter_try(last, f, &candidate, NULL, err);
    bool overflows =
        last->cost.peak_bytes > f->usable && last->cost.step_ns < f->best.candidate.cost.step_ns;
    if (status == SBP_OK && is_fixed && (overflows || (last->has_won && f->best.is_squeezed)))
        status = sbp_fitter_find_level(f, candidate, last, SBP_FINE_TOLERANCE, err);
    else if (status == SBP_OK && !is_fixed && (needs_limit || overflows))
        status = sbp_fitter_squeeze(last, f, candidate, SBP_MOST_CORRECTIONS, err);
    return status == SBP_ERR_INFEASIBLE ? SBP_OK : status;
}

/* Time against the level has roughly one valley. The stride doubles downhill, and else halves. */
static sbp_status walk_levels(sbp_fitter *f, sbp_error *err)
{
    const sbp_recompute_levels *levels = &f->levels;
    int span = levels->highest - levels->lowest;
    bool *is_tried = SBP_NEW(f->space->arena, bool, levels->highest + 1);
    int finest = 1 + span / SBP_FINEST_STRIDES;
    if (f->best.candidate.level == SBP_SELECTIVE_LEVEL)
        return SBP_OK;
    is_tried[f->best.candidate.level] = true;
    for (int stride = finest + span / SBP_FIRST_STRIDES; stride >= finest && f->best.is_squeezed;) {
        sbp_candidate other = best_of(f);
        int from = other.level;
        for (int sign = -1; sign <= 1 && f->best.candidate.level == from; sign += 2) {
            sbp_attempt last;
            other.level =
                (int)sbp_max(levels->lowest, sbp_min(from + sign * stride, levels->highest));
            if (!is_tried[other.level])
                SBP_TRY(vary(&last, f, other, err));
            is_tried[other.level] = true;
        }
        stride = f->best.candidate.level == from ? stride / 2
                                                 : (int)sbp_min(span, stride + (stride + 1) / 2);
    }
    return SBP_OK;
}

/* Without the work for a limit, other rents take its place. A higher one may fit on a lower level.
 */
static sbp_status walk_rents(sbp_fitter *f, sbp_error *err)
{
    static const double factors[] = {1.5, 2.5, 0.6};
    sbp_candidate other = f->best.candidate;
    double rent = other.rent;
    other.level = f->first_level;
    for (int i = 0; i < SBP_COUNT(factors) && rent > 0 && has_fixed_rent(f, &other); i++) {
        sbp_attempt last;
        other.rent = rent * factors[i];
        SBP_TRY(vary(&last, f, other, err));
    }
    return SBP_OK;
}

/* Charges the traffic that was found exposed. It may flee to each stream in turn. */
static sbp_status follow_exposure(sbp_fitter *f, sbp_error *err)
{
    sbp_candidate other = best_of(f);
    bool is_misjudged = sbp_correct_exposure(&other.exposure, &f->best.schedule);
    for (int left = SBP_STREAMS - 1; is_misjudged && left > 0; left--) {
        sbp_attempt last;
        SBP_TRY(vary(&last, f, other, err));
        other.exposure = last.exposure;
        is_misjudged = last.is_misjudged;
    }
    return SBP_OK;
}

static sbp_status try_exposure(sbp_fitter *f, sbp_exposure exposure, sbp_error *err)
{
    sbp_candidate other = best_of(f);
    sbp_attempt last;
    if (sbp_exposure_equal(&other.exposure, &exposure))
        return SBP_OK;
    other.exposure = exposure;
    return vary(&last, f, other, err);
}

/* Whether other layouts could gain enough to look for them. */
static bool has_gap(const sbp_fitter *f)
{
    int64_t ns = f->best.candidate.cost.step_ns;
    return ns - sbp_fitter_bound_ns(f) > ns / SBP_CLOSED_ONE_IN;
}

/* Where the network is busy for much of the step, its time counts more and more. */
static sbp_status weigh_network(sbp_fitter *f, sbp_error *err)
{
    static const int parts[] = {28, 16, 31};
    const sbp_request *request = f->space->request;
    for (int i = 0; i < SBP_COUNT(parts) && has_gap(f) && sbp_is_network_bound(&f->best.schedule);
         i++) {
        sbp_candidate other = best_of(f);
        sbp_attempt last;
        other.zero = sbp_strategy_zero(other.strategy, request->zero);
        other.exposure = sbp_least_exposure(&request->cluster.device);
        other.exposure.network = parts[i];
        SBP_TRY(vary(&last, f, other, err));
        other.exposure = last.exposure;
        if (last.is_misjudged)
            SBP_TRY(vary(&last, f, other, err));
    }
    return SBP_OK;
}

/* All traffic half exposed or fully, and then each stream's at either end. */
static sbp_status guess_exposures(sbp_fitter *f, sbp_error *err)
{
    const sbp_exposure least = sbp_least_exposure(&f->space->request->cluster.device);
    int lowest = least.parts[SBP_STREAM_REDUCE];
    for (int half = 2; half > 0 && has_gap(f) && lowest < SBP_EXPOSURE_PARTS; half--)
        SBP_TRY(try_exposure(f, sbp_exposure_of(lowest + (SBP_EXPOSURE_PARTS - lowest) * half / 2),
                             err));
    for (int stream = SBP_STREAM_COMPUTE + 1; stream < SBP_STREAMS; stream++) {
        const int parts[] = {lowest, (lowest + SBP_EXPOSURE_PARTS) / 2, SBP_EXPOSURE_PARTS};
        for (int i = 0; i < SBP_COUNT(parts) && has_gap(f) &&
                        (stream != SBP_STREAM_RING || f->best.schedule.stream_ns[stream]);
             i++) {
            sbp_exposure other = f->best.candidate.exposure;
            other.parts[stream] = parts[i];
            SBP_TRY(try_exposure(f, other, err));
        }
    }
    return SBP_OK;
}

/* Plans under like guesses differ in ways that the objective cannot tell apart, and the simulation
 * can. So it draws more guesses, each near the best one, until so many in a row bring nothing. */
static sbp_status draw_guesses(sbp_fitter *f, sbp_error *err)
{
    const sbp_request *request = f->space->request;
    const sbp_exposure least = sbp_least_exposure(&request->cluster.device);
    for (uint64_t draw = 0, in_vain = 0;
         in_vain < SBP_MOST_DRAWS_IN_VAIN && has_gap(f) && sbp_fitter_may_go_on(f); draw++) {
        sbp_candidate other = best_of(f);
        int64_t before_ns = other.cost.step_ns;
        for (int stream = SBP_STREAM_COMPUTE + 1; stream < SBP_STREAMS; stream++) {
            uint64_t number = sbp_random(draw, (uint64_t)stream);
            if (number % 2)
                other.exposure.parts[stream] =
                    least.parts[stream] +
                    (int)(number / 2 % (uint64_t)(SBP_EXPOSURE_PARTS + 1 - least.parts[stream]));
        }
        uint64_t number = sbp_random(draw, 0);
        if (number % 3 == 0 && sbp_is_network_bound(&f->best.schedule))
            other.exposure.network = (int)(number / 3 % 4) * (SBP_EXPOSURE_PARTS - 2) / 3;
        if (number % 5 == 0 && request->zero == SBP_AUTO && !other.strategy->is_baseline)
            other.zero = other.zero == SBP_AUTO ? 1 + (int)(number / 5 % 3) : SBP_AUTO;
        sbp_attempt last;
        SBP_TRY(vary(&last, f, other, err));
        /* The same plan again says more, and so does one that no limit makes small enough. */
        in_vain += last.cost.step_ns == before_ns || last.overflows ? 3 : 1;
        if (f->best.candidate.cost.step_ns < before_ns - before_ns / SBP_CLOSED_ONE_IN)
            in_vain = 0;
    }
    return SBP_OK;
}

/* One stage for all parameters fills buckets and queues more evenly than the solver can see. */
static sbp_status try_zero_stages(sbp_fitter *f, sbp_error *err)
{
    const sbp_request *request = f->space->request;
    sbp_candidate other = best_of(f);
    for (other.zero = 3; other.zero >= 0 && request->zero == SBP_AUTO && has_gap(f); other.zero--) {
        sbp_attempt last;
        other.exposure = sbp_least_exposure(&request->cluster.device);
        SBP_TRY(vary(&last, f, other, err));
        if (last.overflows)
            break; /* a lower stage is larger still */
        other.exposure = last.exposure;
        if (last.is_misjudged)
            SBP_TRY(vary(&last, f, other, err));
    }
    return SBP_OK;
}

/* Where a far faster level was just too large, its fullest stage gives a layer to either side. */
static sbp_status relieve_near_miss(sbp_fitter *f, sbp_error *err)
{
    const sbp_candidate miss = f->near_miss;
    int stages = miss.pipeline.stages;
    int fullest = f->fullest;
    if (!miss.cost.step_ns || miss.pipeline.interleave > 1 ||
        (double)miss.cost.step_ns * SBP_NEAR_BEST > (double)f->best.candidate.cost.step_ns)
        return SBP_OK;
    for (int to = fullest - 1; to <= fullest + 1; to += 2) {
        sbp_candidate other = miss;
        int64_t *load = SBP_NEW(f->space->arena, int64_t, stages);
        if (to < 0 || to == stages)
            continue;
        load[fullest] = 1;
        load[to] = -1;
        if (sbp_move_block(&other.pipeline, f->space->arena, load,
                           f->space->request->graph->layers + 1))
            SBP_TRY(sbp_fitter_try(&(sbp_attempt){0}, f, &other, NULL, err));
    }
    return SBP_OK;
}

/* Moves a layer off the busiest stage, and in a short pipeline each cut by a layer, while that
 * helps. */
static sbp_status move_cuts(sbp_fitter *f, sbp_error *err)
{
    const sbp_request *request = f->space->request;
    sbp_arena *arena = f->space->arena;
    int blocks = request->graph->layers + 1;
    int chunks = sbp_pipeline_chunks(&f->best.candidate.pipeline);
    int moves = chunks <= SBP_MOST_MOVED_CUTS ? 2 * chunks - 1 : 1;
    int64_t *busy_ns = SBP_NEW(arena, int64_t, request->stages);
    if (chunks == 1 || sbp_splits_evenly(request, &f->best.candidate.pipeline, blocks - 1))
        return SBP_OK;
    for (int move = 0, in_vain = 0; in_vain < moves; move = (move + 1) % moves) {
        sbp_candidate other = best_of(f);
        int64_t before_ns = other.cost.step_ns;
        bool is_valid = false;
        if (move == 0) {
            for (int s = 0; s < request->stages; s++)
                busy_ns[s] = sbp_pipeline_busy_ns(&other.pipeline, request->accumulation, s,
                                                  f->best.schedule.chunk_cost);
            is_valid = sbp_move_block(&other.pipeline, arena, busy_ns, blocks);
        } else {
            int c = (move + 1) / 2;
            int *first = SBP_COPY(arena, other.pipeline.first_block, chunks);
            first[c] += move % 2 ? -1 : 1;
            other.pipeline.first_block = first;
            is_valid =
                first[c] > first[c - 1] && first[c] < (c + 1 < chunks ? first[c + 1] : blocks);
        }
        sbp_attempt last;
        if (is_valid)
            SBP_TRY(vary(&last, f, other, err));
        in_vain = f->best.candidate.cost.step_ns < before_ns ? 0 : in_vain + 1;
    }
    return relieve_near_miss(f, err);
}

/* Solves the best plan's problem again, if one price for all usage has left a wide gap. Whichever
 * plan wins, the better bound holds for it. */
static sbp_status close_gap(sbp_fitter *f, sbp_error *err)
{
    sbp_found *best = &f->best.found;
    const sbp_candidate same = f->best.candidate;
    int64_t bound_ns = best->lower_bound_ns;
    if (!f->best_limit || same.strategy != SBP_AUTO_STRATEGY || !sbp_fitter_may_go_on(f) ||
        best->objective_ns - bound_ns <= best->objective_ns / SBP_LOOSE_ONE_IN)
        return SBP_OK;
    sbp_attempt again;
    f->is_thorough = true;
    SBP_TRY(sbp_fitter_try(&again, f, &same, f->best_limit, err));
    f->is_thorough = false;
    best->lower_bound_ns = sbp_min(best->objective_ns, sbp_max(bound_ns, again.lower_bound_ns));
    return SBP_OK;
}

/* The plan as the request leaves it to the solver: no rent, ZeRO open, and all traffic hidden that
 * can be. Only that gives a bound. */
static sbp_status solve_openly(sbp_fitter *f, sbp_error *err)
{
    const sbp_request *request = f->space->request;
    sbp_candidate open = f->best.candidate;
    sbp_attempt last;
    open.zero = sbp_strategy_zero(open.strategy, request->zero);
    open.exposure = sbp_least_exposure(&request->cluster.device);
    if (f->is_proved && (!f->best.is_squeezed || has_fixed_rent(f, &open)))
        return SBP_OK;
    return vary(&last, f, open, err);
}

static sbp_status polish_layouts(sbp_fitter *f, sbp_fit_depth depth, sbp_error *err)
{
    const sbp_request *request = f->space->request;
    sbp_candidate own = f->best.candidate;
    const sbp_exposure least = sbp_least_exposure(&request->cluster.device);
    sbp_attempt last;
    f->opens_zero = true;
    SBP_TRY(sbp_fitter_narrow_fastest(f, err));
    SBP_TRY(walk_rents(f, err));
    if (own.level > f->first_level &&
        !has_fixed_rent(f, &own)) { /* a limit may save what it missed by */
        sbp_candidate estimated = own;
        estimated.level = (int)sbp_max(f->first_level, f->levels.lowest);
        SBP_TRY(vary(&last, f, estimated, err));
    }
    bool is_roomy = !f->best.is_squeezed;
    /* Where there is work for few solves, and the network takes most of the step, that comes first.
     */
    if (sbp_space_work(f->space) + f->work_of_a_limit > f->last_work &&
        f->best.schedule.network_ns / request->stages > f->best.candidate.cost.step_ns / 2)
        SBP_TRY(weigh_network(f, err));
    if (is_roomy)
        SBP_TRY(follow_exposure(f, err));
    SBP_TRY(solve_openly(f, err));
    own.zero = sbp_strategy_zero(own.strategy, request->zero);
    if (f->best.is_squeezed && !sbp_exposure_equal(&own.exposure, &least))
        SBP_TRY(vary(&last, f, own, err));
    if (sbp_candidate_is_rigid(&f->best.candidate) && !has_gap(f))
        return SBP_OK;
    if (!is_roomy)
        SBP_TRY(follow_exposure(f, err));
    SBP_TRY(walk_levels(f, err));
    if (depth < SBP_FIT_WIDELY)
        return close_gap(f, err);
    const sbp_candidate before = f->best.candidate;
    SBP_TRY(move_cuts(f, err));
    SBP_TRY(weigh_network(f, err));
    SBP_TRY(guess_exposures(f, err));
    if (!own.strategy->is_baseline)
        SBP_TRY(try_zero_stages(f, err));
    if (!f->best.is_squeezed)
        SBP_TRY(draw_guesses(f, err));
    if (f->best.candidate.cost.step_ns < before.cost.step_ns)
        SBP_TRY(walk_levels(f, err));
    if (!sbp_exposure_equal(&f->best.candidate.exposure, &before.exposure) ||
        f->best.candidate.zero != before.zero)
        SBP_TRY(move_cuts(f, err));
    SBP_TRY(close_gap(f, err));
    return f->best.is_squeezed ? draw_guesses(f, err) : SBP_OK;
}

sbp_status sbp_fitter_polish(sbp_fitter *f, sbp_fit_depth depth, sbp_error *err)
{
    const sbp_candidate rough = f->best.candidate;
    sbp_candidate open = rough;
    open.zero = sbp_strategy_zero(rough.strategy, f->space->request->zero);
    if (rough.strategy->is_random)
        return SBP_OK;
    if (sbp_candidate_is_rigid(&rough) && rough.level > f->levels.lowest)
        SBP_TRY(sbp_fitter_find_level(f, rough, &(sbp_attempt){.cost = rough.cost},
                                      SBP_FINE_TOLERANCE, err));
    if (sbp_candidate_is_rigid(&rough) && depth == SBP_FIT_WIDELY)
        SBP_TRY(move_cuts(f, err));
    if (sbp_candidate_is_rigid(&open) || f->space->request->is_standard)
        return SBP_OK;
    return polish_layouts(f, depth, err);
}
