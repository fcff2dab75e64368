/* Exact elimination of the nodes that have at most two neighbours, or only one choice. Under a
 * limit, the nodes that use something stay. */
#ifndef SBP_PLANNER_SOLVER_UNCONSTRAINED_ELIMINATE_H
#define SBP_PLANNER_SOLVER_UNCONSTRAINED_ELIMINATE_H

#include "planner/solver/budget.h"
#include "planner/solver/problem.h"

typedef struct {
    /* What is left, in the nodes' original order. Its edges are compact (see tables.h), and no two
     * join the same nodes. Its optimum plus `constant` is the original's. */
    sbp_problem core;
    int64_t constant;
    int *original; /* of each node of the core */
    SBP_LIST(struct sbp_removal) removals;
} sbp_reduction;

/* Does no product that would overdraw the budget. The result points into `problem`. */
sbp_reduction sbp_eliminate(sbp_arena *arena, const sbp_problem *problem, sbp_budget *budget);

/* The same with the products of earlier problems, whose tables and maps must still be there. */
sbp_reduction sbp_eliminate_with(sbp_arena *arena, struct sbp_tables *products,
                                 const sbp_problem *problem, sbp_budget *budget);

/* The best choices for the whole problem that agree with those of the core. */
void sbp_reduction_expand(int *choice, const sbp_reduction *reduction, const int *core_choice);

#endif
