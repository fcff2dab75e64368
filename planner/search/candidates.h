/* Candidates: all that is settled of a plan before its layouts are. */
#ifndef SBP_PLANNER_SEARCH_CANDIDATES_H
#define SBP_PLANNER_SEARCH_CANDIDATES_H

#include "planner/layouts/strategy.h"

/* What a plan takes. A step of 0 is no plan. */
typedef struct {
    int64_t step_ns, peak_bytes;
} sbp_step_cost;

/* Of two that fit the faster is better, and otherwise the smaller. */
bool sbp_step_cost_beats(sbp_step_cost a, sbp_step_cost b, int64_t usable_bytes);

typedef struct {
    /* As it is listed, */
    sbp_parallel parallel;
    const sbp_strategy *strategy;
    /* as it is estimated, */
    int zero;
    sbp_pipeline pipeline;
    const int *recompute_order; /* as in recompute.h */
    int64_t least_bytes;        /* with all the recomputation that was looked into */
    bool fits;                  /* or nearly, since estimates of memory are a little off */
    bool is_sure;               /* it fits with room, or can recompute more */
    int order;                  /* in which it was made */
    /* and its estimate, or once it is solved its simulation. */
    sbp_step_cost cost;
    const char *about; /* its scheme, once it is solved */
} sbp_candidate;

typedef SBP_LIST(sbp_candidate) sbp_candidates;

/* Every parallel config that the request leaves open, with each baseline that suits it. Their
 * variants live in `keep`. */
sbp_candidates sbp_candidates_of(sbp_arena *arena, sbp_arena *keep, const sbp_request *request);

/* The request's own, with its layers shared out evenly. */
sbp_candidate sbp_candidate_as_asked(sbp_arena *arena, const sbp_request *request);

/* Whether there is room for so many chunks per stage, and the request allows them. */
bool sbp_parallel_interleaves(const sbp_parallel *parallel, const sbp_request *request,
                              int interleave);

#endif
