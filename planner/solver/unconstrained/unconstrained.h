/* The search for problems without a limit: dynamic programming with a certificate. */
#ifndef SBP_PLANNER_SOLVER_UNCONSTRAINED_UNCONSTRAINED_H
#define SBP_PLANNER_SOLVER_UNCONSTRAINED_UNCONSTRAINED_H

#include "planner/solver/budget.h"
#include "planner/solver/problem.h"

typedef struct {
    int *choice;   /* of the best plan, if `found` */
    int64_t cost;  /* of that, or the one to beat */
    int64_t bound; /* on the lesser of the optimum and `cost` */
    bool found;
} sbp_outcome;

/* Looks for the best plan below `cost`. */
sbp_outcome sbp_beat(sbp_arena *arena, const sbp_problem *problem, int64_t cost,
                     sbp_budget *budget);

/* Looks for the best plan. The first elimination has a budget of its own, and `budget` grows by
 * `sweeps` sweeps over what that leaves. */
sbp_outcome sbp_beat_all(sbp_arena *arena, const sbp_problem *problem, int64_t elimination,
                         int64_t sweeps, sbp_budget *budget);

#endif
