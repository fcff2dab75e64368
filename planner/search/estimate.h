/* Estimates the baselines in every parallel config, so that only the best need to be solved. */
#ifndef SBP_PLANNER_SEARCH_ESTIMATE_H
#define SBP_PLANNER_SEARCH_ESTIMATE_H

#include "planner/search/fit.h"

typedef struct {
    /* Those near the best of all or of their baseline: the fastest that fit, then the smallest. */
    sbp_candidates kept;
    sbp_candidate *first; /* that was listed, for each row of strategies; else it has no strategy */
    int listed, bounded;  /* of those, the ones that a bound ruled out */
    int64_t bound_ns;     /* that no plan in any parallel config can beat */
} sbp_estimates;

/* Pins and no_reshard are left out of account. */
sbp_status sbp_estimates_of(sbp_estimates *out, sbp_arena *arena, const sbp_request *request,
                            sbp_error *err);

#endif
