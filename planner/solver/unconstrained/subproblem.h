/* Smaller problems cut from a core. They share its tables. */
#ifndef SBP_PLANNER_SOLVER_UNCONSTRAINED_SUBPROBLEM_H
#define SBP_PLANNER_SOLVER_UNCONSTRAINED_SUBPROBLEM_H

#include "planner/solver/problem.h"

/* Some of a node's choices. */
typedef struct {
    int count;
    int *choice;
} sbp_domain;

/* The same nodes, in which choice i of node u stands for domain[u].choice[i]. */
sbp_problem sbp_problem_restrict(sbp_arena *arena, const sbp_problem *core,
                                 const sbp_domain *domain);

/* Some connected nodes of a core, while all others keep their choices. */
typedef struct {
    sbp_problem problem;
    int *original; /* of each node */
} sbp_region;

/* Grows breadth first from `seed` to `size` nodes. `place` has a -1 for each node of the core; it
 * is used as scratch and left so. */
sbp_region sbp_problem_region(sbp_arena *arena, const sbp_problem *core, const sbp_incidence *at,
                              const int *choice, int seed, int size, int *place);

#endif
