#include "planner/solver/solve.h"

#include "planner/solver/unconstrained/unconstrained.h"

void sbp_solve_on(sbp_incumbent *incumbent, sbp_arena *arena, sbp_effort effort)
{
    const sbp_problem *problem = incumbent->problem;
    sbp_solution best = sbp_solve_unconstrained(arena, problem, effort, &incumbent->stop);
    if (effort.prices && best.cost < SBP_FORBIDDEN && !sbp_solution_is_feasible(&best, problem))
        best = sbp_solve_lagrangian(arena, problem, effort, best);
    sbp_incumbent_offer(incumbent, &best);
    effort.products = NULL;
    if (effort.anytime && !sbp_solution_suffices(&best, problem, effort))
        sbp_solve_anytime(incumbent, arena, effort);
}

sbp_solution sbp_solve(sbp_arena *arena, const sbp_problem *problem, sbp_effort effort)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_incumbent *incumbent = sbp_incumbent_new(scratch, problem);
    sbp_solve_on(incumbent, scratch, effort);
    sbp_solution best = sbp_incumbent_read(incumbent, SBP_NEW(arena, int, problem->nodes.count));
    sbp_arena_free(scratch);
    return best;
}
