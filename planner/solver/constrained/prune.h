/* Finds the choices that no plan within the limit needs. */
#ifndef SBP_PLANNER_SOLVER_CONSTRAINED_PRUNE_H
#define SBP_PLANNER_SOLVER_CONSTRAINED_PRUNE_H

#include "planner/solver/constrained/loaded.h"
#include "planner/solver/unconstrained/subproblem.h"

/* Every choice of every node. */
sbp_domain *sbp_domains_whole(sbp_arena *arena, const sbp_problem *problem);

/* Drops from `domain` the choices that are forbidden, that cannot fit, or that have no allowed
 * partner on some edge, until none is left. False if a node loses all its choices. */
bool sbp_prune(sbp_domain *domain, sbp_arena *scratch, const sbp_loaded *problem);

#endif
