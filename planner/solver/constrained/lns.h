/* Improves a plan by searching one region at a time. */
#ifndef SBP_PLANNER_SOLVER_CONSTRAINED_LNS_H
#define SBP_PLANNER_SOLVER_CONSTRAINED_LNS_H

#include "planner/solver/constrained/branch.h"

/* Walks on from `choice`, which is allowed in the hunt's root but need not fit, until the hunt's
 * budget is spent. The root has its messages applied, and `price` and `bound` are the relaxation's.
 * `*size` is the nodes of a region, which one walk learns for the next; 0 at first. */
void sbp_walk(int *choice, double *size, sbp_hunt *hunt, sbp_arena *arena, const double *price,
              int64_t bound);

#endif
