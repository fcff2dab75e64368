/* Sequential tree-reweighted message passing (TRW-S) on a core: a plan, and a lower bound. */
#ifndef SBP_PLANNER_SOLVER_MESSAGES_H
#define SBP_PLANNER_SOLVER_MESSAGES_H

#include "planner/solver/problem.h"

typedef struct sbp_messages sbp_messages;

sbp_messages *sbp_messages_new(sbp_arena *arena, const sbp_problem *core);

/* What one sweep costs, in additions. */
int64_t sbp_messages_work(const sbp_messages *messages);

/* One pass over the nodes, in the other direction than the last. Gives a choice for every node, and
 * returns a bound below which no choices cost. If that is SBP_FORBIDDEN, `choice` means nothing. */
int64_t sbp_messages_sweep(sbp_messages *messages, int *choice);

/* Any plan with node u at x costs at least the last sweep's bound plus excess[u][x]. The result is
 * borrowed until the next call. Costs one sweep. */
int64_t *const *sbp_messages_excess(sbp_messages *messages);

#endif
