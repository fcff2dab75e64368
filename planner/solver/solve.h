/* The solver. It goes as far through these steps as it must, and as its effort allows:
 *   1. the best plan without the limit (beat.c);
 *   2. one price for all usage, which keeps repeated layers alike, and so is cheap (limit.c);
 *   3. a price for each moment, branch and bound, and searches of regions (deepen.c). */
#ifndef SBP_PLANNER_SOLVER_SOLVE_H
#define SBP_PLANNER_SOLVER_SOLVE_H

#include "planner/solver/incumbent.h"

typedef struct {
    /* Of step 1, and of each price of step 2. */
    int64_t elimination; /* additions, for the first elimination */
    int64_t sweeps;      /* for all that follows: as much as this many sweeps over the core, */
    int64_t additions;   /* and this much more */

    int prices;         /* the most that a round of step 2 tries */
    int64_t deepen;     /* additions of step 3, on each thread */
    int threads;        /* of step 3; with more than one, results vary */
    int64_t gap_one_in; /* steps 2 and 3 end at a gap this small; 0: at none */

    /* Under a limit; each may be 0. */
    int64_t cutoff; /* give up once no plan can cost less */
    double price;   /* of usage, to start from: a like problem's */
} sbp_effort;

#define SBP_EFFORT_DEFAULT                                                                         \
    ((sbp_effort){INT64_C(200000000000), 200, 100000000, 24, 0, 1, .gap_one_in = 2000})

/* Exact claims hold while allowed plans cost less than 1e17. */
sbp_solution sbp_solve(sbp_arena *arena, const sbp_problem *problem, sbp_effort effort);

/* The same, for the board's problem, while others watch the board or stop the search. */
void sbp_solve_on(sbp_board *board, sbp_arena *arena, sbp_effort effort);

/* The steps. */
sbp_solution sbp_solve_freely(sbp_arena *arena, const sbp_problem *problem, sbp_effort effort,
                              atomic_bool *stop);
sbp_solution sbp_solve_at_one_price(sbp_arena *arena, const sbp_problem *problem, sbp_effort effort,
                                    sbp_solution fastest);
void sbp_deepen(sbp_board *board, sbp_arena *arena, sbp_effort effort);

/* Whether the effort asks for no more than this. */
bool sbp_solution_suffices(const sbp_solution *solution, const sbp_problem *problem,
                           sbp_effort effort);

#endif
