/* Gives up a little time for memory to spare. `roomy` is the same search under a lower limit. */
#include "planner/search/solved.h"
#include "planner/search/tuning.h"

/* Solves again the fastest plan of `earlier` that may win, is no slower than `slowest_ns`, and that
 * `judge` finds to fit. */
static void solve_next(sbp_solved *roomy, const sbp_solved *earlier, const sbp_solved *judge,
                       double slowest_ns)
{
    const sbp_candidate *next = NULL;
    for (const sbp_candidate *c = earlier->tried.at; c < SBP_END(earlier->tried); c++)
        if (sbp_solved_fits(judge, c->cost) && (double)c->cost.step_ns <= slowest_ns &&
            sbp_strategy_may_win(c->strategy, roomy->request) && !sbp_solved_find(roomy, c) &&
            (!next || c->cost.step_ns < next->cost.step_ns))
            next = c;
    if (next)
        sbp_solved_add(roomy, &(sbp_standing){0}, *next);
}

/* Less memory makes no plan faster, so only those near the best are solved again, with the best
 * estimate that has the room already. */
static void loosen(sbp_solved *roomy, const sbp_solved *s, double slowest_ns)
{
    for (int i = 0; i < sbp_solved_afford(s, SBP_MOST_LOOSENED); i++)
        solve_next(roomy, s, s, slowest_ns);
    solve_next(roomy, s, roomy, slowest_ns);
    bool is_open = s->request->strategy == SBP_AUTO_STRATEGY && !s->request->is_standard;
    for (const sbp_candidate *c = s->estimates.kept.at; c < SBP_END(s->estimates.kept); c++) {
        const sbp_candidate candidate = is_open ? sbp_candidate_for_auto(s->request, *c) : *c;
        if (sbp_solved_fits(roomy, c->cost) &&
            sbp_strategy_may_win(candidate.strategy, s->request) &&
            (double)c->cost.step_ns <= slowest_ns * SBP_BASELINE_MARGIN) {
            sbp_solved_add(roomy, &(sbp_standing){0}, candidate);
            return;
        }
    }
}

/* A baseline that filled the memory is compared with the same headroom, if it can leave that. */
static void loosen_baseline(sbp_solved *roomy, sbp_candidate *best)
{
    sbp_standing again = {0};
    if (!best->cost.step_ns || sbp_solved_fits(roomy, best->cost) ||
        best->cost.step_ns >= roomy->best.candidate.cost.step_ns)
        return;
    sbp_solved_add(roomy, &again, *best);
    if (sbp_solved_fits(roomy, again.best.cost))
        *best = again.best;
}

/* Predictions of memory are a little off, and running out ends a job. So of nearly equal plans it
 * takes one that leaves the headroom free, or else half of that if it had under a quarter. */
int64_t sbp_solved_make_room(sbp_solved *s, sbp_standing *baselines, int count)
{
    const sbp_request *request = s->request;
    const sbp_step_cost fastest = s->best.candidate.cost;
    double slowest_ns = (double)fastest.step_ns * SBP_COST_OF_HEADROOM;
    bool is_near = sbp_solved_fits(s, fastest) && !request->strategy->is_random;
    for (int part = 1; part <= 2 && is_near; part++) {
        sbp_solved roomy = {.arena = s->arena,
                            .request = request,
                            .spaces = s->spaces,
                            .room_bytes =
                                (int64_t)((double)s->room_bytes * (1 - request->headroom / part))};
        if (request->headroom == 0 || sbp_solved_fits(&roomy, fastest))
            break;
        loosen(&roomy, s, slowest_ns);
        const sbp_step_cost found = roomy.best.candidate.cost;
        bool is_taken = sbp_solved_fits(&roomy, found) && (double)found.step_ns <= slowest_ns;
        for (int b = 0; b < count && is_taken; b++)
            loosen_baseline(&roomy, &baselines[b].best);
        s->spaces = roomy.spaces;
        s->ran_out |= roomy.ran_out;
        s->solved_again += roomy.tried.count;
        if (is_taken) {
            sbp_arena_free(s->best.plan.arena);
            s->best = roomy.best;
            return roomy.room_bytes;
        }
        /* Time rises about evenly as memory falls, which tells what half would cost. */
        double halfway_bytes = (double)(s->room_bytes + roomy.room_bytes) / 2;
        double share = ((double)fastest.peak_bytes - halfway_bytes) /
                       (double)(fastest.peak_bytes - roomy.room_bytes);
        bool is_tight = (double)fastest.peak_bytes > (halfway_bytes + (double)s->room_bytes) / 2;
        is_near = is_tight &&
                  (!sbp_solved_fits(&roomy, found) ||
                   (double)fastest.step_ns + share * (double)(found.step_ns - fastest.step_ns) <=
                       slowest_ns);
        sbp_arena_free(roomy.best.plan.arena);
    }
    return s->room_bytes;
}
