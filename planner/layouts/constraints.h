/* What pins and hand strategies allow. Both only narrow the one search. */
#ifndef SBP_PLANNER_LAYOUTS_CONSTRAINTS_H
#define SBP_PLANNER_LAYOUTS_CONSTRAINTS_H

#include "planner/request.h"

/* The constraints on one tensor; NULL where there is none. */
typedef struct {
    const sbp_constraint *pin, *no_reshard;
    sbp_layout layout; /* of the pin, in its internal form */
} sbp_tensor_rules;

/* Matches the request's globs, and gives an entry for each tensor. */
sbp_status sbp_constraints_match(sbp_tensor_rules **out, sbp_arena *arena,
                                 const sbp_request *request, sbp_error *err);

extern const char *const sbp_strategy_names[]; /* those of the config, ended by NULL */
const char *sbp_strategy_name(sbp_strategy strategy);

static inline bool sbp_strategy_is_by_hand(sbp_strategy strategy)
{
    return strategy != SBP_STRATEGY_AUTO && strategy != SBP_STRATEGY_RANDOM;
}

/* Whether a plan of this strategy answers the request. */
static inline bool sbp_strategy_may_win(sbp_strategy strategy, const sbp_request *request)
{
    return request->strategy != SBP_STRATEGY_AUTO
               ? strategy == request->strategy
               : strategy != SBP_STRATEGY_FSDP || request->zero == SBP_AUTO || request->zero == 3;
}

/* What a hand strategy does on each mesh axis: for an op the factor that it splits, and for a
 * tensor the dimension; else SBP_BROADCAST, or SBP_PARTIAL for a sum of losses. */
void sbp_strategy_factors(int factor[SBP_MAX_AXES], sbp_strategy strategy, const sbp_graph *graph,
                          const sbp_op *op, const sbp_mesh *mesh);
sbp_layout sbp_strategy_layout(sbp_strategy strategy, const sbp_tensor *tensor,
                               const sbp_mesh *mesh);

/* An imported graph was not written for a strategy. So an op of one that cannot be split as the
 * strategy would is replicated, and where nothing is split, partial sums may pass through. */
bool sbp_strategy_allows(const int factor[SBP_MAX_AXES], const sbp_signature *signature,
                         const sbp_request *request);

/* Fails if the strategy means nothing for this graph. */
sbp_status sbp_strategy_check(sbp_strategy strategy, const sbp_graph *graph, sbp_error *err);

/* Says why the op has no signature with those factors, and what would work. */
sbp_status sbp_strategy_refuse(sbp_strategy strategy, const sbp_graph *graph, const sbp_op *op,
                               const sbp_mesh *mesh, sbp_error *err);

#endif
