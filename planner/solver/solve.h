/* The solver. It goes as far through these steps as it must, and as its effort allows:
 *   1. the best plan without the limit (unconstrained.c);
 *   2. one price for all usage, which keeps repeated layers alike and so is cheap (lagrangian.c);
 *   3. a price for each moment, branch and bound, and LNS (anytime.c). */
#ifndef SBP_PLANNER_SOLVER_SOLVE_H
#define SBP_PLANNER_SOLVER_SOLVE_H

#include "planner/solver/incumbent.h"

#define SBP_EFFORT_DEFAULT                                                                         \
    ((sbp_effort){.elimination = INT64_C(200000000000),                                            \
                  .sweeps = 200,                                                                   \
                  .additions = 100000000,                                                          \
                  .prices = 24,                                                                    \
                  .threads = 1,                                                                    \
                  .gap_one_in = 2000})

/* Exact claims hold while allowed plans cost less than 1e17. */
sbp_solution sbp_solve(sbp_arena *arena, const sbp_problem *problem, sbp_effort effort);

/* The same, for the incumbent's problem, while others watch the incumbent or stop the search. */
void sbp_solve_on(sbp_incumbent *incumbent, sbp_arena *arena, sbp_effort effort);

/* Steps 2 and 3. `fastest` is the result of step 1. */
sbp_solution sbp_solve_lagrangian(sbp_arena *arena, const sbp_problem *problem, sbp_effort effort,
                                  sbp_solution fastest);
void sbp_solve_anytime(sbp_incumbent *incumbent, sbp_arena *arena, sbp_effort effort);

#endif
