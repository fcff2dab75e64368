/* Strategies. Under auto every layout is searched. A baseline fixes them by the roles of the
 * dimensions: a mesh axis is data parallel, unless it is in one of the baseline's sets of axes.
 * A row has the simplest sets, and the search makes variants of it with others. */
#ifndef SBP_PLANNER_LAYOUTS_STRATEGY_H
#define SBP_PLANNER_LAYOUTS_STRATEGY_H

#include "planner/request.h"

/* Each is a set of mesh axes, in which bit 0 is the innermost. */
typedef struct {
    unsigned tensor;    /* they split heads, feed-forward units and the vocabulary */
    unsigned context;   /* the sequence, throughout; */
    unsigned exchanged; /* but these split attention's heads, after an all-to-all */
    unsigned replicas;  /* the data-parallel ones over which ZeRO does not shard */
    /* For the experts' rows and weights, these take the place of the others. */
    unsigned experts, expert_tensor;
    unsigned sequence; /* the tensor axes that split the sequence, where there is nothing else */
} sbp_axis_roles;

struct sbp_strategy {
    const char *name;
    bool is_named; /* by parallel.strategy; those rows come first */
    bool is_baseline, is_random;
    bool is_compared; /* with every plan that it suits */
    int zero;         /* the ZeRO stage that it implies; 0 if it takes any */
    sbp_axis_roles axes;
    const sbp_strategy *row; /* of a variant */
};

extern const sbp_strategy sbp_strategies[];
extern const int sbp_strategy_count;
#define SBP_AUTO_STRATEGY (&sbp_strategies[0])

const sbp_strategy *sbp_strategy_find(const char *name); /* which must be there */

static inline const sbp_strategy *sbp_strategy_row(const sbp_strategy *strategy)
{
    return strategy->row ? strategy->row : strategy;
}

static inline int sbp_strategy_zero(const sbp_strategy *strategy, int asked)
{
    return strategy->zero ? strategy->zero : asked;
}

/* Whether a plan of this strategy answers the request. */
static inline bool sbp_strategy_may_win(const sbp_strategy *strategy, const sbp_request *request)
{
    if (request->strategy != SBP_AUTO_STRATEGY)
        return sbp_strategy_row(strategy) == request->strategy;
    return request->zero == SBP_AUTO || sbp_strategy_zero(strategy, request->zero) == request->zero;
}

static inline unsigned sbp_axis_bit(const sbp_mesh *mesh, int axis)
{
    return 1U << (mesh->axes - 1 - axis);
}

int sbp_axes_devices(const sbp_mesh *mesh, unsigned axes);
sbp_degrees sbp_degrees_of(const sbp_strategy *strategy, const sbp_mesh *mesh);

/* Whether ops take the tensor in other layouts than sbp_strategy_layout(), after an all-to-all. */
bool sbp_strategy_exchanges(const sbp_strategy *strategy, const sbp_tensor *tensor);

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

/* For a message: one who gave degrees has named no strategy. */
const char *sbp_strategy_called(const sbp_strategy *strategy, const sbp_request *request);

/* Says why the op has no signature with those factors, and what would work. */
sbp_status sbp_strategy_refuse(const sbp_strategy *strategy, const sbp_request *request,
                               const sbp_op *op, sbp_error *err);

#endif
