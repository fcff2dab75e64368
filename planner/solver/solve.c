#include "planner/solver/solve.h"

#include "planner/solver/unconstrained/unconstrained.h"

sbp_solution sbp_solve_freely(sbp_arena *arena, const sbp_problem *problem, sbp_effort effort,
                              atomic_bool *stop)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_problem unlimited = *problem;
    unlimited.usage_limit = 0;
    sbp_outcome best = sbp_beat_all(scratch, &unlimited, effort.elimination, effort.sweeps,
                                    &(sbp_budget){effort.additions, stop});
    sbp_solution solution = sbp_solution_of(
        scratch, problem, sbp_copy(arena, best.choice, (size_t)problem->nodes.count * sizeof(int)));
    solution.lower_bound = best.bound;
    sbp_arena_free(scratch);
    return solution;
}

bool sbp_solution_suffices(const sbp_solution *solution, const sbp_problem *problem,
                           sbp_effort effort)
{
    sbp_total tolerance = effort.gap_one_in ? solution->cost / effort.gap_one_in : 0;
    return solution->lower_bound >= (effort.cutoff ? effort.cutoff : SBP_FORBIDDEN) ||
           (sbp_solution_is_feasible(solution, problem) &&
            solution->cost - solution->lower_bound <= tolerance);
}

void sbp_solve_on(sbp_board *board, sbp_arena *arena, sbp_effort effort)
{
    const sbp_problem *problem = board->problem;
    sbp_solution best = sbp_solve_freely(arena, problem, effort, &board->stop);
    if (effort.prices && best.cost < SBP_FORBIDDEN && !sbp_solution_is_feasible(&best, problem))
        best = sbp_solve_at_one_price(arena, problem, effort, best);
    sbp_board_post(board, &best);
    if (effort.deepen && !sbp_solution_suffices(&best, problem, effort))
        sbp_deepen(board, arena, effort);
}

sbp_solution sbp_solve(sbp_arena *arena, const sbp_problem *problem, sbp_effort effort)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_board *board = sbp_board_new(scratch, problem);
    sbp_solve_on(board, scratch, effort);
    sbp_solution best = sbp_board_read(board, SBP_NEW(arena, int, problem->nodes.count));
    sbp_arena_free(scratch);
    return best;
}
