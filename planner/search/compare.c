/* What the plan is shown beside: each baseline's best found, and the next best configs. */
#include <math.h>

#include "planner/frameworks/framework.h"
#include "planner/search/state.h"

static bool suits(const sbp_strategy *row, const sbp_request *request)
{
    const sbp_framework *framework = request->framework;
    if (!row->is_baseline || sbp_strategy_check(row, request->graph, NULL) != SBP_OK)
        return false;
    if (row->axes.context) /* its variants may have no tensor axis */
        return !framework->runs_only_baselines || framework->contexts;
    return (!row->axes.tensor || sbp_framework_has(framework, SBP_HAS_TENSOR)) &&
           (!row->axes.experts || sbp_framework_has(framework, SBP_HAS_EXPERT));
}

/* INFINITY unless the row has a plan that fits. */
static double plan_ns_of(const sbp_searching *s, const sbp_strategy *row)
{
    const sbp_branch *best = sbp_search_best_of(s, row);
    return best && sbp_search_fits(s, best->solved.cost) ? (double)best->solved.cost.step_ns
                                                         : INFINITY;
}

/* The best estimate that is not solved, if it is better than the row's plan: after the first round,
 * clearly better. */
static sbp_branch *next_of(const sbp_searching *s, const sbp_strategy *row, int round)
{
    sbp_branch *next = NULL;
    double least_ns = plan_ns_of(s, row) / (round ? SBP_NEAR_BEST : 1);
    for (int b = 0; b < s->branches.count; b++) {
        sbp_branch *branch = s->branches.at[b];
        const sbp_candidate *c = &branch->estimate;
        bool may_fit = round < SBP_HOPEFUL_COMPARISONS ? c->fits : c->is_sure;
        if (!branch->is_begun && may_fit && (double)c->cost.step_ns < least_ns &&
            sbp_candidate_is_of(c, row) && !sbp_search_would_miss(s, c)) {
            least_ns = (double)c->cost.step_ns;
            next = branch;
        }
    }
    return next;
}

/* A branch takes the rough plan of its twin, and waits for one that is being solved. */
static void start_or_copy(sbp_searching *s, sbp_branch *branch)
{
    for (int b = 0; b < s->branches.count; b++) {
        const sbp_branch *twin = s->branches.at[b];
        if (!twin->is_begun ||
            !sbp_parallel_equal(&twin->estimate.parallel, &branch->estimate.parallel) ||
            memcmp(&twin->estimate.strategy->axes, &branch->estimate.strategy->axes,
                   sizeof(sbp_axis_roles)) != 0 ||
            !sbp_candidates_are_twins(&twin->estimate, &branch->estimate) ||
            twin->solved.zero == SBP_AUTO)
            continue;
        branch->is_begun = twin->solved.cost.step_ns;
        branch->solved = twin->solved;
        branch->solved.strategy = branch->estimate.strategy;
        return;
    }
    sbp_search_start(s, branch, (sbp_fitting){0});
}

typedef SBP_LIST(const sbp_strategy *) strategy_rows;

/* Where there is no plan at all, every baseline is asked for its reason. */
static strategy_rows rows_to_compare(sbp_searching *s)
{
    strategy_rows rows = {0};
    for (const sbp_strategy *row = sbp_strategies; row < sbp_strategies + sbp_strategy_count; row++)
        if (suits(row, s->request) && (row->is_compared || !s->best))
            *SBP_PUSH(s->arena, rows) = row;
    return rows;
}

/* At first an estimate that only just fits rules out the slower ways. If the row's plan then falls
 * short of it, only those that surely fit do. */
static void screen_row(sbp_searching *s, const sbp_strategy *row, int round, int64_t work)
{
    sbp_cutoff cutoff = sbp_screen_fastest(s->screen, s->request, row);
    if (round == 1 && plan_ns_of(s, row) > cutoff.ns) {
        cutoff.ns = plan_ns_of(s, row);
        cutoff.is_trusting = false;
        sbp_screen_standard(s->screen, row, sbp_screen_followed(s->screen, row, cutoff), work);
    } else if (round == 0) {
        sbp_screen_standard(s->screen, row, cutoff, work);
    }
}

void sbp_search_solve_baselines(sbp_searching *s)
{
    const sbp_request *request = s->request;
    const strategy_rows rows = rows_to_compare(s);
    int64_t work =
        sbp_search_budget(s, SBP_WORK_OF_A_COMPARISON) + s->screen->work / SBP_COMPARISON_ONE_IN;
    for (int round = 0;
         round < SBP_HOPEFUL_COMPARISONS + SBP_SURE_COMPARISONS && !sbp_request_is_stopped(request);
         round++) {
        for (int r = 0; r < rows.count; r++) {
            screen_row(s, rows.at[r], round, work); /* while the rows before it are solved */
            sbp_search_grow(s);
            sbp_branch *next = next_of(s, rows.at[r], round);
            if (next)
                start_or_copy(s, next);
        }
        sbp_search_finish_all(s);
    }
    for (int r = 0; r < rows.count && !sbp_request_is_stopped(request); r++)
        if (isinf(plan_ns_of(s, rows.at[r]))) {
            sbp_search_start_smallest(s, rows.at[r], 1);
            sbp_search_finish_all(s);
        }
    for (int r = 0; r < rows.count && !(s->best && sbp_request_is_stopped(request)); r++) {
        sbp_branch *best = sbp_search_best_of(s, rows.at[r]);
        if (!best)
            sbp_search_start_as_asked(s, rows.at[r]);
        else if (!best->is_polished && !request->open.mesh && sbp_search_fits(s, best->solved.cost))
            sbp_search_start(
                s, best,
                (sbp_fitting){.depth = SBP_FIT_WIDELY,
                              .work = sbp_search_budget(s, SBP_WORK_OF_A_COMPARISON) / 4});
    }
    sbp_search_finish_all(s);
}

static void add_comparison(sbp_plan *plan, const sbp_strategy *row, const sbp_branch *best,
                           const sbp_error *refusal)
{
    sbp_comparison own = {.name = row->name};
    if (best) {
        own.about = best->solved.about;
        own.cost = best->solved.cost;
    } else {
        own.refusal = sbp_print(plan->arena, "%s", refusal->message);
    }
    for (int b = plan->baselines.count - 1; b >= 0 && best; b--) {
        const sbp_comparison *other = &plan->baselines.at[b];
        if (!other->refusal && strcmp(other->about, own.about) == 0 &&
            other->cost.step_ns == own.cost.step_ns &&
            other->cost.peak_bytes == own.cost.peak_bytes)
            own.same_as = other->name;
    }
    *SBP_PUSH(plan->arena, plan->baselines) = own;
}

static bool is_listed(const sbp_plan *plan, const sbp_request *request,
                      const sbp_candidate *candidate)
{
    const sbp_parallel own = sbp_open_parallel(request, candidate->parallel);
    for (int i = -1; i < plan->runners_up.count; i++) {
        const sbp_candidate *listed = i < 0 ? &plan->chosen : &plan->runners_up.at[i];
        const sbp_parallel other = sbp_open_parallel(request, listed->parallel);
        if (sbp_parallel_equal(&own, &other) || strcmp(listed->about, candidate->about) == 0)
            return true;
    }
    return false;
}

/* Whether the parallel config had a faster plan, without the headroom. */
static bool was_given_up(const sbp_searching *s, const sbp_parallel *parallel)
{
    for (int b = 0; b < s->branches.count; b++) {
        const sbp_candidate *c = &s->branches.at[b]->solved;
        if (sbp_search_fits(s, c->cost) && sbp_parallel_equal(&c->parallel, parallel) &&
            sbp_strategy_may_win(c->strategy, s->request) &&
            (double)c->cost.step_ns < sbp_search_best_ns(s))
            return true;
    }
    return false;
}

/* The best plan in each of the next best parallel configs, but for those that read the same. */
static void list_runners_up(const sbp_searching *s, sbp_plan *plan)
{
    enum { MOST_RUNNERS_UP = 3 };
    const double far_behind_ns = 1.5 * (double)plan->chosen.cost.step_ns;
    while (plan->runners_up.count < MOST_RUNNERS_UP) {
        const sbp_candidate *next = NULL;
        for (int b = 0; b < s->branches.count; b++) {
            const sbp_candidate *c = &s->branches.at[b]->solved;
            if (sbp_search_fits(s, c->cost) && sbp_strategy_may_win(c->strategy, s->request) &&
                (!next || sbp_search_beats(s, c->cost, next->cost)) &&
                !is_listed(plan, s->request, c) && !was_given_up(s, &c->parallel))
                next = c;
        }
        if (!next || (double)next->cost.step_ns > far_behind_ns)
            return;
        sbp_candidate *listed = SBP_PUSH(plan->arena, plan->runners_up);
        *listed = *next;
        listed->request = &plan->request;
        listed->recompute_order = NULL;
    }
}

/* A plan may beat the baseline of its own scheme by many small things. */
static void note_small_departures(sbp_plan *plan)
{
    for (const sbp_comparison *b = plan->baselines.at; b < SBP_END(plan->baselines); b++) {
        double saving =
            100 * (1 - (double)plan->chosen.cost.step_ns / (double)sbp_max(1, b->cost.step_ns));
        if (!plan->scheme.departures.count && saving >= 2 && !b->refusal &&
            strcmp(b->about, plan->chosen.about) == 0)
            *SBP_PUSH(plan->arena, plan->scheme.departures) = sbp_print(
                plan->arena, "small ops and the routes of reshards differ, which saves %.0f%%",
                saving);
    }
}

/* Rows that differ only in ZeRO share their plans: FSDP is one of data parallelism's stages. */
static const sbp_branch *shown_of(const sbp_searching *s, const sbp_strategy *row)
{
    const sbp_branch *best = sbp_search_best_of(s, row);
    int zero = sbp_strategy_zero(row, s->request->zero);
    for (const sbp_strategy *like = sbp_strategies;
         best && like < sbp_strategies + sbp_strategy_count; like++) {
        const sbp_branch *other = sbp_search_best_of(s, like);
        if (other && like->is_baseline && memcmp(&like->axes, &row->axes, sizeof row->axes) == 0 &&
            (zero == SBP_AUTO || zero == other->solved.zero) &&
            sbp_search_beats(s, other->solved.cost, best->solved.cost))
            best = other;
    }
    return best;
}

void sbp_search_list_others(const sbp_searching *s, sbp_plan *plan)
{
    for (const sbp_strategy *row = sbp_strategies; row < sbp_strategies + sbp_strategy_count;
         row++) {
        const sbp_branch *best = shown_of(s, row);
        const sbp_error *refusal = &s->refusal[row - sbp_strategies];
        if (s->request->compares && !sbp_request_is_stopped(s->request) && suits(row, s->request) &&
            (best || (refusal->status && row->is_compared)))
            add_comparison(plan, row, best, refusal);
    }
    note_small_departures(plan);
    list_runners_up(s, plan);
}
