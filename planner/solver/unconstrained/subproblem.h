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

/* A set of nodes. */
typedef struct {
    int *node, count;
    int *place; /* of each node of the problem in `node`, or -1 */
} sbp_region;

sbp_region sbp_region_new(sbp_arena *arena, int nodes); /* empty */
void sbp_region_add(sbp_region *region, int u);
void sbp_region_clear(sbp_region *region);

/* The problem of a region's nodes, in its order, while all others keep their choices. Node i's own
 * costs are `cost[i]`, to which its edges out of the region are added. */
sbp_problem sbp_region_problem(sbp_arena *arena, const sbp_region *region, int64_t *const *cost,
                               const sbp_problem *core, const sbp_incidence *at, const int *choice);

#endif
