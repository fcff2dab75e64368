/* The search for problems without a limit: dynamic programming with a certificate. */
#ifndef SBP_PLANNER_SOLVER_UNCONSTRAINED_UNCONSTRAINED_H
#define SBP_PLANNER_SOLVER_UNCONSTRAINED_UNCONSTRAINED_H

#include "planner/solver/incumbent.h"

typedef struct {
    int *choice;   /* of the best plan, if `found` */
    int64_t cost;  /* of that, or the one to beat */
    int64_t bound; /* on the lesser of the optimum and `cost` */
    bool found;
} sbp_bounded_plan;

/* Looks for the best plan below `cost`. */
sbp_bounded_plan sbp_solve_below(sbp_arena *arena, const sbp_problem *problem, int64_t cost,
                                 sbp_budget *budget);

/* Looks for the best plan, whatever the problem's limit. `stop` may be NULL. */
sbp_solution sbp_solve_unconstrained(sbp_arena *arena, const sbp_problem *problem,
                                     sbp_effort effort, atomic_bool *stop);

#endif
