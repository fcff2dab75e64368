/* Gives up a little time for memory to spare. `roomy` is the same search under a lower limit. */
#include <math.h>

#include "planner/search/state.h"

static bool has_like(const sbp_searching *roomy, const sbp_candidate *c)
{
    for (int b = 0; b < roomy->branches.count; b++) {
        const sbp_candidate *other = &roomy->branches.at[b]->estimate;
        if (other->strategy == c->strategy && sbp_parallel_equal(&other->parallel, &c->parallel) &&
            sbp_pipelines_are_alike(&other->pipeline, &c->pipeline))
            return true;
    }
    return false;
}

static void solve_again(sbp_searching *roomy, const sbp_searching *s, const sbp_branch *branch,
                        double slowest_ns)
{
    sbp_candidate start = branch->solved.cost.step_ns ? branch->solved : branch->estimate;
    sbp_search_start(roomy, sbp_search_add(roomy, &start),
                     (sbp_fitting){.depth = SBP_FIT_TIGHTLY,
                                   .slowest_ns = (int64_t)(slowest_ns * SBP_ROUGH_HEADROOM),
                                   .work = sbp_search_budget(s, SBP_WORK_OF_HEADROOM)});
}

/* Its rent is about what each byte costs. A pipeline waits for the stage that pays the most: Llama
 * 3.1 405B in 16 stages pays six times its rent. */
static double cost_of_room_ns(const sbp_candidate *solved, int64_t room_bytes)
{
    double ns = solved->rent * (double)(solved->cost.peak_bytes - room_bytes);
    return solved->parallel.stages > 1 ? 4 * ns : ns;
}

/* Solves again the fastest that may win, is no slower than `slowest_ns`, and that `judge` finds to
 * fit. One that is not solved goes by its estimate. */
static void solve_next(sbp_searching *roomy, const sbp_searching *s, const sbp_searching *judge,
                       double slowest_ns)
{
    const sbp_branch *next = NULL;
    double least_ns = slowest_ns;
    for (int b = 0; b < s->branches.count; b++) {
        const sbp_branch *branch = s->branches.at[b];
        const sbp_candidate *c = branch->is_begun || branch->is_opened || judge == s
                                     ? &branch->solved
                                     : &branch->estimate;
        if (sbp_search_fits(judge, c->cost) && (double)c->cost.step_ns < least_ns &&
            sbp_strategy_may_win(c->strategy, s->request) && !has_like(roomy, c)) {
            least_ns = (double)c->cost.step_ns;
            next = branch;
        }
    }
    if (next &&
        (!sbp_search_is_large(s) || cost_of_room_ns(&next->solved, roomy->room_bytes) <=
                                        slowest_ns * (SBP_COST_OF_HEADROOM - 1) * SBP_FAR_OFF))
        solve_again(roomy, s, next, slowest_ns);
}

/* Less memory makes no plan faster, so only those near the best are solved again, with the best
 * that has the room already. */
static void loosen(sbp_searching *roomy, const sbp_searching *s, double slowest_ns)
{
    for (int i = 0; i < (sbp_search_is_large(s) ? 1 : SBP_MOST_LOOSENED); i++)
        solve_next(roomy, s, s, slowest_ns);
    solve_next(roomy, s, roomy, slowest_ns);
    sbp_search_finish_all(roomy);
}

/* A baseline that filled the memory, and so is faster than the plan, is compared with the same
 * headroom. */
static void loosen_baselines(sbp_searching *roomy, const sbp_searching *s)
{
    for (const sbp_strategy *row = sbp_strategies; row < sbp_strategies + sbp_strategy_count;
         row++) {
        const sbp_branch *best = sbp_search_best_of(s, row);
        if (row->is_baseline && best && !sbp_search_fits(roomy, best->solved.cost) &&
            (double)best->solved.cost.step_ns < sbp_search_best_ns(roomy) &&
            !sbp_search_best_of(roomy, row))
            solve_again(roomy, s, best, sbp_search_best_ns(roomy));
    }
    sbp_search_finish_all(roomy);
}

/* The plans that are faster and lack the room give way to those of `roomy`. */
static void adopt(sbp_searching *s, const sbp_searching *roomy)
{
    for (int b = 0; b < s->branches.count; b++) {
        sbp_candidate *c = &s->branches.at[b]->solved;
        if (!sbp_search_fits(s, c->cost) || !c->strategy->is_baseline ||
            (double)c->cost.step_ns >= sbp_search_best_ns(roomy))
            continue;
        const sbp_branch *again = sbp_search_best_of(roomy, sbp_strategy_row(c->strategy));
        if (again && sbp_search_fits(roomy, again->solved.cost))
            *c = again->solved;
    }
    sbp_search_drop_plans(s);
    s->best = roomy->best;
    s->proved = roomy->proved;
}

/* Predictions of memory are a little off, and running out ends a job. So of nearly equal plans it
 * takes one that leaves the headroom free, or else half of that if it had under a quarter. */
int64_t sbp_search_make_room(sbp_searching *s)
{
    const sbp_request *request = s->request;
    const sbp_step_cost fastest = s->best->plan.candidate.cost;
    double slowest_ns = (double)fastest.step_ns * SBP_COST_OF_HEADROOM;
    bool is_near = sbp_search_fits(s, fastest) && !request->strategy->is_random &&
                   !request->takes_any_fit && !request->is_hasty;
    for (int part = 1; part <= 2 && is_near && !sbp_request_is_stopped(request); part++) {
        sbp_searching roomy = {
            .arena = s->arena,
            .keep = s->keep,
            .request = request,
            .workers = s->workers,
            .refusal = SBP_NEW(s->arena, sbp_error, sbp_strategy_count),
            .solves = s->solves,
            .room_bytes = (int64_t)((double)s->room_bytes * (1 - request->headroom / part))};
        if (request->headroom == 0 || sbp_search_fits(&roomy, fastest))
            break;
        loosen(&roomy, s, slowest_ns);
        double found_ns = sbp_search_best_ns(&roomy);
        if (found_ns <= slowest_ns)
            loosen_baselines(&roomy, s);
        s->solves = roomy.solves;
        if (found_ns <= slowest_ns) {
            adopt(s, &roomy);
            return roomy.room_bytes;
        }
        /* Time rises about evenly as memory falls, which tells what half would cost. */
        double halfway_bytes = (double)(s->room_bytes + roomy.room_bytes) / 2;
        double share = ((double)fastest.peak_bytes - halfway_bytes) /
                       (double)(fastest.peak_bytes - roomy.room_bytes);
        bool is_tight = (double)fastest.peak_bytes > (halfway_bytes + (double)s->room_bytes) / 2;
        is_near =
            is_tight &&
            (isinf(found_ns) ||
             (double)fastest.step_ns + share * (found_ns - (double)fastest.step_ns) <= slowest_ns);
        sbp_search_drop_plans(&roomy);
    }
    return s->room_bytes;
}
