/* Where to branch. */
#ifndef SBP_PLANNER_SOLVER_CONSTRAINED_SPLIT_H
#define SBP_PLANNER_SOLVER_CONSTRAINED_SPLIT_H

#include "planner/solver/constrained/prices.h"

typedef struct {
    int node;
    bool *is_first; /* of each choice: whether it is in the likelier half. Neither half is empty. */
} sbp_split;

/* Splits the node at which the relaxation gains most from not deciding. `gap` is how far its bound
 * is from enough, and `key` varies the result among near equals. Every node has several choices. */
sbp_split sbp_split_choose(sbp_arena *arena, const sbp_relaxation *r, int64_t gap, uint64_t key);

#endif
