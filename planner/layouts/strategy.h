/* Strategies. Under auto every layout is searched. A baseline fixes them by the roles of the
 * dimensions: its outer mesh axes are data parallel, and its inner ones are as its row says. */
#ifndef SBP_PLANNER_LAYOUTS_STRATEGY_H
#define SBP_PLANNER_LAYOUTS_STRATEGY_H

#include "planner/request.h"

struct sbp_strategy {
    const char *name;
    bool is_named; /* by parallel.strategy; those rows come first */
    bool is_baseline, is_random;
    bool is_compared;      /* with every plan */
    bool has_tensor_axis;  /* the last one splits heads, feed-forward units and the vocabulary, */
    bool splits_sequence;  /* and the sequence where there are none of those */
    bool has_context_axis; /* the last but one splits the sequence throughout */
    int zero;              /* the ZeRO stage that it implies; 0 if it takes any */
};

extern const sbp_strategy sbp_strategies[];
extern const int sbp_strategy_count;
#define SBP_AUTO_STRATEGY (&sbp_strategies[0])

const sbp_strategy *sbp_strategy_find(const char *name); /* which must be there */

static inline int sbp_strategy_zero(const sbp_strategy *strategy, int asked)
{
    return strategy->zero ? strategy->zero : asked;
}

/* Whether a plan of this strategy answers the request. */
static inline bool sbp_strategy_may_win(const sbp_strategy *strategy, const sbp_request *request)
{
    if (request->strategy != SBP_AUTO_STRATEGY)
        return strategy == request->strategy;
    return request->zero == SBP_AUTO || sbp_strategy_zero(strategy, request->zero) == request->zero;
}

/* Its degrees of data, context and tensor parallelism on a mesh. */
typedef struct {
    int data, context, tensor;
} sbp_degrees;

sbp_degrees sbp_degrees_of(const sbp_strategy *strategy, const sbp_mesh *mesh);

/* What a baseline does on each mesh axis: for an op the factor that it splits, and for a
 * tensor the dimension; else SBP_BROADCAST, or SBP_PARTIAL for a sum of losses. */
void sbp_strategy_factors(int factor[SBP_MAX_AXES], const sbp_strategy *strategy,
                          const sbp_graph *graph, const sbp_op *op, const sbp_mesh *mesh);
sbp_layout sbp_strategy_layout(const sbp_strategy *strategy, const sbp_tensor *tensor,
                               const sbp_mesh *mesh);

/* An imported graph was not written for a strategy. So an op of one that cannot be split as the
 * strategy would is replicated, and where nothing is split, partial sums may pass through. */
bool sbp_strategy_allows(const int factor[SBP_MAX_AXES], const sbp_signature *signature,
                         const sbp_request *request);

/* Fails if the strategy means nothing for this graph. */
sbp_status sbp_strategy_check(const sbp_strategy *strategy, const sbp_graph *graph, sbp_error *err);

/* Says why the op has no signature with those factors, and what would work. */
sbp_status sbp_strategy_refuse(const sbp_strategy *strategy, const sbp_graph *graph,
                               const sbp_op *op, const sbp_mesh *mesh, sbp_error *err);

#endif
