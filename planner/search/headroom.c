/* Gives up a little time for memory to spare. */
#include "planner/search/search.h"

enum { MOST_LOOSENED = 2 }; /* of the fastest plans */

#define NEARLY_EQUAL 1.01 /* what headroom may cost */

/* The fastest plan of `earlier` that may win, is no slower than `slowest_ns` and has not been
 * solved again; with `is_roomy`, of those that fit as they are. */
static const sbp_entrant *next_to_loosen(const sbp_chooser *c, const sbp_chooser *earlier,
                                         double slowest_ns, bool is_roomy)
{
    const sbp_entrant *next = NULL;
    for (const sbp_entrant *e = earlier->tried.at; e < SBP_END(earlier->tried); e++)
        if (sbp_chooser_fits(is_roomy ? c : earlier, e->price) &&
            (double)e->price.step_ns <= slowest_ns &&
            sbp_strategy_may_win(e->strategy, &c->asked) && !sbp_chooser_find_tried(c, e) &&
            (!next || e->price.step_ns < next->price.step_ns))
            next = e;
    return next;
}

static void solve_again(sbp_chooser *c, sbp_heat *h, const sbp_entrant *entrant)
{
    if (entrant)
        sbp_chooser_solve(c, h,
                          &(sbp_guess){.frame = entrant->frame, .approach = entrant->approach});
}

/* Less memory makes no plan faster, so only those near the best are solved again, with the best
 * guess that has the room already. */
static void loosen(sbp_chooser *roomy, const sbp_chooser *c, double slowest_ns)
{
    sbp_heat h = {0};
    for (int i = 0; i < sbp_chooser_afford(c, MOST_LOOSENED); i++)
        solve_again(roomy, &h, next_to_loosen(roomy, c, slowest_ns, false));
    solve_again(roomy, &h, next_to_loosen(roomy, c, slowest_ns, true));
    bool is_open = c->asked.strategy == SBP_STRATEGY_AUTO && !c->asked.target.is_megatron;
    for (const sbp_guess *g = c->survey.guesses.at; g < SBP_END(c->survey.guesses); g++) {
        const sbp_guess guess = is_open ? sbp_chooser_for_auto(c, *g) : *g;
        if (sbp_chooser_fits(roomy, g->price) &&
            sbp_strategy_may_win(guess.approach.strategy, &c->asked) &&
            (double)g->price.step_ns <= slowest_ns * SBP_HAND_DOUBT) {
            sbp_chooser_solve(roomy, &h, &guess);
            return;
        }
    }
}

/* A hand strategy that filled the memory is compared with the same headroom, if it can leave that.
 */
static void loosen_rivals(sbp_chooser *roomy, sbp_heat *rivals, int count)
{
    for (sbp_heat *rival = rivals; rival < rivals + count; rival++) {
        sbp_heat again = {0};
        if (!rival->best.price.step_ns || sbp_chooser_fits(roomy, rival->best.price) ||
            rival->best.price.step_ns >= sbp_schedule_step_ns(&roomy->best.schedule))
            continue;
        solve_again(roomy, &again, &rival->best);
        if (sbp_chooser_fits(roomy, again.best.price))
            rival->best = again.best;
    }
}

/* Predictions of memory are a little off, and running out ends a job. So of nearly equal plans it
 * takes one that leaves the headroom free, or else half of that if it had under a quarter. */
void sbp_chooser_make_room(sbp_chooser *c, sbp_heat *rivals, int count)
{
    sbp_plan *plan = c->plan;
    const sbp_step_cost fastest = sbp_step_cost_of(&c->best.schedule);
    const sbp_strategy winner = plan->winner;
    const sbp_approach approach = plan->approach;
    double slowest_ns = (double)fastest.step_ns * NEARLY_EQUAL;
    bool is_near = sbp_chooser_fits(c, fastest) && c->asked.strategy != SBP_STRATEGY_RANDOM;
    for (int part = 1; part <= 2 && is_near; part++) {
        sbp_chooser roomy = {.plan = plan,
                             .asked = c->asked,
                             .scope = c->scope,
                             .sites = c->sites,
                             .room_bytes =
                                 (int64_t)((double)c->room_bytes * (1 - c->asked.headroom / part))};
        if (c->asked.headroom == 0 || sbp_chooser_fits(&roomy, fastest))
            break;
        loosen(&roomy, c, slowest_ns);
        const sbp_step_cost found = sbp_step_cost_of(&roomy.best.schedule);
        bool is_taken = sbp_chooser_fits(&roomy, found) && (double)found.step_ns <= slowest_ns;
        if (is_taken)
            loosen_rivals(&roomy, rivals, count);
        c->sites = roomy.sites;
        c->ran_out |= roomy.ran_out;
        c->solved_again += roomy.tried.count;
        if (is_taken) {
            sbp_arena_free(c->best.arena);
            c->best = roomy.best;
            c->site = roomy.site;
            plan->room_bytes = roomy.room_bytes;
            plan->fastest = fastest;
            return;
        }
        /* Time rises about evenly as memory falls, which tells what half would cost. */
        double halfway_bytes = (double)(c->room_bytes + roomy.room_bytes) / 2;
        double share = ((double)fastest.peak_bytes - halfway_bytes) /
                       (double)(fastest.peak_bytes - roomy.room_bytes);
        bool is_tight = (double)fastest.peak_bytes > (halfway_bytes + (double)c->room_bytes) / 2;
        is_near = is_tight &&
                  (!sbp_chooser_fits(&roomy, found) ||
                   (double)fastest.step_ns + share * (double)(found.step_ns - fastest.step_ns) <=
                       slowest_ns);
        sbp_arena_free(roomy.best.arena);
    }
    plan->winner = winner;
    plan->approach = approach;
}
