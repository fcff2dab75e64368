/* Memory is traded for time in two ways. The solver picks layouts under a rent or a limit on
 * memory, which gives ZeRO and split activations. Around it, recomputation goes up by levels
 * (recompute.h).
 *
 * Working buffers may be what does not fit, as when a weight is stored split and gathered for its
 * op. No limit helps then, so ops are held to ever smaller operands. */
#include "planner/search/fitter.h"

/* Where what lasts would fit, and no plan does. A conflict with the pins only ends it. */
static sbp_status narrow(sbp_fitter *f, sbp_candidate candidate, sbp_error *err)
{
    int64_t widest_bytes = f->best.found.widest_bytes;
    bool may_help = candidate.strategy == SBP_AUTO_STRATEGY && f->least_usage_bytes < f->usable;
    for (int i = 0; i < SBP_MOST_NARROWINGS && may_help && !sbp_fitter_fits(f) && widest_bytes > 1;
         i++) {
        sbp_attempt last;
        candidate.widest_bytes = widest_bytes / 2;
        sbp_status status = sbp_fitter_squeeze(&last, f, candidate, SBP_MOST_CORRECTIONS, err);
        if (status != SBP_OK)
            return status == SBP_ERR_INFEASIBLE ? SBP_OK : status;
        widest_bytes = sbp_min(candidate.widest_bytes, f->best.found.widest_bytes);
    }
    return SBP_OK;
}

static sbp_status fit_roughly(sbp_fitter *f, sbp_candidate candidate, sbp_error *err)
{
    sbp_attempt last;
    /* That level is a baseline's, and without a rent only a limit saves as much memory as it does.
     */
    if (!sbp_candidate_is_rigid(&candidate) && candidate.rent == 0 &&
        candidate.level > f->levels.lowest) {
        SBP_TRY(sbp_fitter_squeeze(&last, f, candidate, SBP_MOST_CORRECTIONS, err));
        if (sbp_fitter_fits(f))
            return SBP_OK;
    }
    SBP_TRY(sbp_fitter_find_level(f, candidate, NULL, SBP_ROUGH_TOLERANCE, err));
    if (sbp_candidate_is_rigid(&candidate))
        return SBP_OK;
    if (sbp_fitter_fits(f)) /* if it was taken to need no recomputation, ZeRO may cost less */
        return candidate.rent == 0 && f->best.is_squeezed
                   ? sbp_fitter_squeeze(&last, f, candidate, 1, err)
                   : SBP_OK;
    candidate.level = f->levels.highest;
    SBP_TRY(sbp_fitter_squeeze(&last, f, candidate, SBP_MOST_CORRECTIONS, err));
    SBP_TRY(narrow(f, candidate, err));
    bool just_misses = !sbp_fitter_fits(f) &&
                       (double)f->best.schedule.peak_bytes <= (double)f->usable * SBP_MEMORY_MARGIN;
    return just_misses ? sbp_fitter_narrow_fastest(f, err) : SBP_OK;
}

/* The cuts were chosen by estimates, so where a plan just misses, other cuts may fit. */
static sbp_status cut_to_fit(sbp_fitter *f, sbp_candidate candidate, sbp_error *err)
{
    const sbp_request *request = f->space->request;
    int stages = candidate.pipeline.stages;
    int64_t *bytes = SBP_NEW(f->space->arena, int64_t, stages);
    int64_t before = INT64_MAX;
    for (int i = 0; i < SBP_MOST_RECUTS && stages > 1 && !sbp_fitter_fits(f) &&
                    !sbp_splits_evenly(request, &candidate.pipeline, request->graph->layers);
         i++) {
        int64_t peak = f->best.schedule.peak_bytes;
        for (int s = 0; s < stages; s++)
            bytes[s] = f->best.schedule.stage[s].peak_bytes;
        if (peak >= before || (double)peak > (double)f->usable * SBP_RECUT_MARGIN ||
            !sbp_move_block(&candidate.pipeline, f->space->arena, bytes,
                            request->graph->layers + 1))
            break;
        before = peak;
        candidate.level = f->levels.highest;
        SBP_TRY(fit_roughly(f, candidate, err));
    }
    return SBP_OK;
}

static int64_t last_work_of(const sbp_space *space, sbp_fitting how)
{
    return how.work ? sbp_space_work(space) + how.work : INT64_MAX;
}

sbp_status sbp_fit_in_memory(sbp_fitted *out, sbp_space *space, const sbp_candidate *candidate,
                             sbp_fitting how, sbp_error *err)
{
    const sbp_request *request = space->request;
    sbp_candidate start = *candidate;
    sbp_fitter f = {.space = space,
                    .usable = how.usable_bytes ? how.usable_bytes : INT64_MAX / 2,
                    .last_work = last_work_of(space, how),
                    .levels = sbp_recompute_levels_of(request, &candidate->pipeline),
                    .first_level = candidate->estimated_level,
                    .least_usage_bytes = INT64_MAX,
                    .unqueued_ns = INT64_MAX};
    start.level = (int)sbp_max(start.level, f.levels.lowest);
    if (!start.exposure.parts[SBP_STREAM_COMPUTE])
        start.exposure = sbp_least_exposure(&request->cluster.device);
    if (how.resumes)
        SBP_TRY(sbp_fitter_try(&(sbp_attempt){0}, &f, &start, NULL, err));
    if (!sbp_fitter_fits(&f))
        SBP_TRY(fit_roughly(&f, start, err));
    if (!how.resumes || !sbp_fitter_may_go_on(&f))
        f.last_work = last_work_of(space, how);
    SBP_TRY(cut_to_fit(&f, start, err));
    if (how.depth > SBP_FIT_ROUGHLY && sbp_fitter_fits(&f) &&
        (!how.slowest_ns || f.best.candidate.cost.step_ns <= how.slowest_ns))
        SBP_TRY(sbp_fitter_polish(&f, how.depth, err));
    *out = f.best;
    out->bound_ns = sbp_fitter_bound_ns(&f);
    out->is_proved = f.is_proved;
    return SBP_OK;
}
