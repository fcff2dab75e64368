/* Sequential tree-reweighted message passing (TRW-S) on a core: a plan, and a lower bound. */
#ifndef SBP_PLANNER_SOLVER_UNCONSTRAINED_TRWS_H
#define SBP_PLANNER_SOLVER_UNCONSTRAINED_TRWS_H

#include "planner/solver/problem.h"

typedef struct sbp_trws sbp_trws;

sbp_trws *sbp_trws_new(sbp_arena *arena, const sbp_problem *core);

/* What one sweep costs, in additions. */
int64_t sbp_trws_work(const sbp_trws *trws);

/* One pass over the nodes, in the other direction than the last. Gives a choice for every node, and
 * returns a bound below which no choices cost. If that is SBP_FORBIDDEN, `choice` means nothing. */
int64_t sbp_trws_sweep(sbp_trws *trws, int *choice);

/* Each node's belief in the last sweep, divided among its edges: 0 for its most promising choice.
 * Borrowed until the next call. */
int64_t *const *sbp_trws_shares(const sbp_trws *trws);

/* Momentum: moves every message on in the direction that it has gone since the last push. Before
 * every other sweep, this speeds up problems whose edges differ much in stiffness. `arena` is the
 * messages'. */
void sbp_trws_push(sbp_trws *trws, sbp_arena *arena);

/* What the last sweep has left on an entry of an edge's table, which a plan pays above the bound.
 */
int64_t sbp_trws_remainder(const sbp_trws *trws, int edge, int row, int column);

/* Any plan with node u at x costs at least the last sweep's bound plus excess[u][x]. The result is
 * borrowed until the next call. Costs one sweep. */
int64_t *const *sbp_trws_excess(sbp_trws *trws);

/* After sbp_trws_excess(): `graph`, which differs from the core at most in its nodes' costs,
 * with the messages moved from its edges to its nodes. Sweeps over the result start where these
 * ended. A plan costs as before, less what is added to `*constant`; but choices and pairs are
 * forbidden if they lie `gap` or more above the bound. */
sbp_problem sbp_trws_apply(int64_t *constant, sbp_arena *arena, const sbp_trws *trws,
                           const sbp_problem *graph, int64_t gap);

#endif
