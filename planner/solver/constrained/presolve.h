/* Shrinks a problem without losing its best plans within the limit. */
#ifndef SBP_PLANNER_SOLVER_CONSTRAINED_PRESOLVE_H
#define SBP_PLANNER_SOLVER_CONSTRAINED_PRESOLVE_H

#include "planner/solver/budget.h"
#include "planner/solver/constrained/loaded.h"
#include "planner/solver/unconstrained/subproblem.h"

/* prune.c */

/* Every choice of every node. */
sbp_domain *sbp_domains_whole(sbp_arena *arena, const sbp_problem *problem);

/* Drops from `domain` the choices that are forbidden, that cannot fit, or that have no allowed
 * partner on some edge, until none is left. False if a node loses all its choices. */
bool sbp_prune(sbp_domain *domain, sbp_arena *scratch, const sbp_loaded *problem);

/* presolve.c */

/* A descendant of `problem` within `domain`, which is used up, or NULL if no plan is left. It has
 * no loops and no parallel edges. A node's loads do not overlap, and each has a least usage of 0.
 */
const sbp_loaded *sbp_presolve(sbp_arena *arena, const sbp_loaded *problem, sbp_domain *domain,
                               sbp_budget *budget);

#endif
