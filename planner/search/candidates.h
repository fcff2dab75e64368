/* Candidates: all that is settled of a plan before its layouts are. */
#ifndef SBP_PLANNER_SEARCH_CANDIDATES_H
#define SBP_PLANNER_SEARCH_CANDIDATES_H

#include "planner/layouts/edges.h"

/* What a plan takes. A step of 0 is no plan. */
typedef struct {
    int64_t step_ns, peak_bytes;
} sbp_step_cost;

/* Of two that fit the faster is better, and otherwise the smaller. */
bool sbp_step_cost_beats(sbp_step_cost a, sbp_step_cost b, int64_t usable_bytes);

typedef struct {
    /* As it is listed, */
    const sbp_request *request; /* whose cluster it is for */
    sbp_parallel parallel;
    const sbp_strategy *strategy;
    int order;
    int64_t kernels_ns; /* a bound on its step, under any layouts */
    /* as it is estimated or solved, */
    int zero;
    sbp_pipeline pipeline;
    const int *recompute_order; /* as in recompute.h */
    int level, estimated_level;
    sbp_exposure exposure; /* these three are as in sbp_goal; all 0 is the least exposure */
    double rent;
    int64_t widest_bytes;
    bool spreads_parameters; /* as in sbp_subspace */
    int64_t bound_ns;        /* under auto it is only of the layouts that were estimated */
    int64_t least_bytes;     /* with all the recomputation that was looked into */
    bool fits;               /* or nearly, since estimates of memory are a little off */
    bool is_sure;            /* it fits with room, or can recompute more */
    /* and its estimate, or once it is solved its simulation. */
    sbp_step_cost cost;
    const char *about; /* its scheme, once it is solved */
} sbp_candidate;

/* The micro-batches whose activations the first stage holds under 1F1B. */
static inline int64_t sbp_first_in_flight(const sbp_parallel *parallel)
{
    return sbp_min(parallel->stages, parallel->accumulation);
}

/* Such a candidate leaves the solver no choice. */
static inline bool sbp_candidate_is_rigid(const sbp_candidate *candidate)
{
    return candidate->strategy->is_baseline &&
           sbp_strategy_zero(candidate->strategy, candidate->zero) != SBP_AUTO;
}

typedef SBP_LIST(sbp_candidate) sbp_candidates;

/* Every parallel config that the request leaves open, with each baseline that suits it. Their
 * variants live in `keep`. */
sbp_candidates sbp_candidates_of(sbp_arena *arena, sbp_arena *keep, const sbp_request *request);

/* Every parallel config on up to three axes under auto, and with a thorough effort those of the
 * baselines on four. */
sbp_candidates sbp_open_candidates_of(sbp_arena *arena, const sbp_request *request,
                                      sbp_candidates baselines);

/* A baseline's, without the axes of one device that serve only to place its roles. */
sbp_parallel sbp_open_parallel(const sbp_request *request, sbp_parallel parallel);

/* The request's own, with its layers shared out evenly. */
sbp_candidate sbp_candidate_as_asked(sbp_arena *arena, const sbp_request *request);

/* The next schedule for which there is room and which the request allows, without its cuts. Start
 * from zeros. False after the last. */
bool sbp_next_pipeline(sbp_pipeline *pipeline, const sbp_request *request,
                       const sbp_parallel *parallel);

#endif
