/* Estimates the hand strategies in every frame, so that only the best frames need to be solved. */
#ifndef SBP_PLANNER_SEARCH_SURVEY_H
#define SBP_PLANNER_SEARCH_SURVEY_H

#include "planner/search/configs.h"
#include "planner/search/fit.h"

typedef struct {
    sbp_parallel frame;
    sbp_approach approach;
    sbp_step_cost price;
    int64_t least_bytes; /* with all the recomputation that was looked into */
    bool fits;           /* or nearly, since estimates of memory are some percent off */
    bool is_sure;        /* it fits with room, or can recompute more */
    int order;           /* in which it was made */
} sbp_guess;

typedef struct {
    /* Those near the best of all or of their strategy: the fastest that fit, and then the smallest.
     */
    SBP_LIST(sbp_guess) guesses;
    int drafts, bounded; /* of those, the ones that a bound ruled out */
    int64_t bound_ns;    /* that no plan in any frame can beat */
} sbp_survey;

/* Pins and no_reshard are left out of account. */
sbp_status sbp_survey_of(sbp_survey *out, sbp_arena *arena, const sbp_request *request,
                         const sbp_scope *scope, sbp_error *err);

/* The same bound, for the request's own frame. */
int64_t sbp_survey_bound_ns(sbp_arena *arena, const sbp_request *request);

#endif
