#include "planner/search/state.h"

#include <math.h>

bool sbp_search_fits(const sbp_searching *s, sbp_step_cost cost)
{
    return cost.step_ns && cost.peak_bytes <= s->room_bytes;
}

bool sbp_search_beats(const sbp_searching *s, sbp_step_cost a, sbp_step_cost b)
{
    return a.step_ns && (!b.step_ns || sbp_step_cost_beats(a, b, s->room_bytes));
}

static sbp_step_cost cost_of(const sbp_solving *job)
{
    return job ? job->plan.candidate.cost : (sbp_step_cost){0};
}

double sbp_search_best_ns(const sbp_searching *s)
{
    return sbp_search_fits(s, cost_of(s->best)) ? (double)cost_of(s->best).step_ns : INFINITY;
}

/* What there may be to gain is the best step's loss to the kernels' bound. A deep graph gets less
 * too, since its estimates are good and its solves long. */
double sbp_search_share(const sbp_searching *s)
{
    double ns = sbp_search_best_ns(s);
    if (isinf(ns))
        ns = sbp_screen_fastest(s->screen, s->request, NULL).ns / SBP_NEAR_BEST;
    double by_loss = isinf(ns) ? 1 : (1 - fmin(ns, s->kernels_ns) / ns) / SBP_LOSS_OF_FULL_BUDGET;
    double by_size = (double)SBP_OPS_OF_FULL_BUDGET / s->request->graph->ops.count;
    by_loss = fmax(by_loss * fmax(by_loss, 0.5), SBP_LEAST_BUDGET);
    by_size = fmax(by_size * by_size, SBP_BUDGET_OF_THE_LARGEST);
    return s->request->is_hasty ? SBP_LEAST_BUDGET : fmin(1, fmin(by_loss, by_size));
}

int64_t sbp_search_budget(const sbp_searching *s, int64_t work)
{
    return (int64_t)((double)sbp_effort_of(s->request, work) * sbp_search_share(s));
}

bool sbp_candidates_are_twins(const sbp_candidate *a, const sbp_candidate *b)
{
    return sbp_candidate_is_rigid(a) && sbp_candidate_is_rigid(b) &&
           !a->request->constraints.count && a->cost.step_ns &&
           a->cost.step_ns == b->cost.step_ns && a->cost.peak_bytes == b->cost.peak_bytes &&
           a->parallel.stages == b->parallel.stages &&
           a->parallel.accumulation == b->parallel.accumulation;
}

sbp_branch *sbp_search_add(sbp_searching *s, const sbp_candidate *estimate)
{
    sbp_branch *branch = SBP_NEW(s->arena, sbp_branch, 1);
    branch->estimate = *estimate;
    *SBP_PUSH(s->arena, s->branches) = branch;
    return branch;
}

void sbp_search_grow(sbp_searching *s)
{
    while (s->grown_to < s->screen->estimates.count)
        sbp_search_add(s, &s->screen->estimates.at[s->grown_to++]);
}

sbp_candidate sbp_candidate_opened(sbp_candidate candidate)
{
    const sbp_request *request = candidate.request;
    candidate.parallel = sbp_open_parallel(request, candidate.parallel);
    candidate.strategy = request->strategy;
    candidate.zero = request->zero;
    candidate.exposure = (sbp_exposure){0};
    return candidate;
}

void sbp_search_start(sbp_searching *s, sbp_branch *branch, sbp_fitting how)
{
    sbp_arena *arena = sbp_arena_apart(s->keep);
    sbp_solving *job = SBP_NEW(arena, sbp_solving, 1);
    how.usable_bytes = s->room_bytes;
    how.resumes = branch->solved.cost.step_ns;
    *job = (sbp_solving){.arena = arena,
                         .asked = branch->solved.cost.step_ns ? branch->solved : branch->estimate,
                         .how = how,
                         .branch = branch};
    branch->is_begun = true;
    branch->is_polished |= how.depth > SBP_FIT_ROUGHLY;
    sbp_workers_start(s->workers, sbp_solve_candidate, job, arena);
}

static void record(sbp_searching *s, const sbp_solving *job)
{
    sbp_branch *branch = job->branch;
    const sbp_candidate *made = &job->plan.candidate;
    if (job->how.depth > SBP_FIT_ROUGHLY || !branch->is_polished)
        branch->layouts_bound_ns = job->plan.bound_ns;
    branch->is_proved = job->plan.is_proved && job->how.depth > SBP_FIT_ROUGHLY;
    if (!sbp_search_beats(s, made->cost, branch->solved.cost))
        return;
    branch->solved = *made;
    branch->solved.about = sbp_print(s->keep, "%s", made->about);
    branch->solved.recompute_order = branch->estimate.recompute_order;
    branch->solved.pipeline.first_block =
        SBP_COPY(s->keep, made->pipeline.first_block, sbp_pipeline_chunks(&made->pipeline));
}

/* Of two that take the same, the one with the wider proof wins: auto's, and a polished one. */
static bool replaces(const sbp_searching *s, const sbp_solving *job, const sbp_solving *best)
{
    if (sbp_search_beats(s, cost_of(best), cost_of(job)))
        return false;
    if (sbp_search_beats(s, cost_of(job), cost_of(best)))
        return true;
    bool is_baseline = job->asked.strategy->is_baseline;
    return is_baseline == best->asked.strategy->is_baseline ? job->branch == best->branch
                                                            : !is_baseline;
}

static void drop(sbp_solving *job)
{
    if (job)
        sbp_arena_free(job->arena);
}

void sbp_search_drop_plans(sbp_searching *s)
{
    drop(s->best);
    drop(s->proved);
    s->best = s->proved = NULL;
}

static void offer(sbp_searching *s, sbp_solving *job)
{
    if (sbp_strategy_may_win(job->asked.strategy, s->request) && replaces(s, job, s->best)) {
        sbp_solving *beaten = s->best;
        s->best = job;
        job = beaten;
    }
    if (job && job->asked.strategy == SBP_AUTO_STRATEGY && replaces(s, job, s->proved)) {
        sbp_solving *beaten = s->proved;
        s->proved = job;
        job = beaten;
    }
    drop(job);
    if (s->best && !s->best->asked.strategy->is_baseline) {
        drop(s->proved);
        s->proved = NULL;
    }
}

void sbp_search_finish(sbp_searching *s)
{
    sbp_text line = sbp_text_of("solving candidate %d", s->solves + 1);
    if (isfinite(sbp_search_best_ns(s)))
        sbp_text_add(&line, "; the best step so far is %s",
                     sbp_duration_text(sbp_search_best_ns(s)).text);
    sbp_solving *job = sbp_workers_finish(s->workers, line.text);
    sbp_error *refusal = &s->refusal[sbp_strategy_row(job->asked.strategy) - sbp_strategies];
    s->solves++;
    s->work += job->work;
    if (job->err.status == SBP_OK) {
        record(s, job);
        offer(s, job);
        return;
    }
    s->refusals++;
    if (!refusal->status)
        *refusal = job->err;
    drop(job);
}

void sbp_search_finish_all(sbp_searching *s)
{
    while (sbp_workers_pending(s->workers))
        sbp_search_finish(s);
}

sbp_branch *sbp_search_best_of(const sbp_searching *s, const sbp_strategy *row)
{
    sbp_branch *best = NULL;
    for (int b = 0; b < s->branches.count; b++) {
        sbp_branch *branch = s->branches.at[b];
        if (sbp_candidate_is_of(&branch->estimate, row) &&
            sbp_search_beats(s, branch->solved.cost, best ? best->solved.cost : (sbp_step_cost){0}))
            best = branch;
    }
    return best;
}
