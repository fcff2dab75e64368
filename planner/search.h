/* Turns a request into the solver's problem, and the solver's choices into layouts. */
#ifndef SBP_PLANNER_SEARCH_H
#define SBP_PLANNER_SEARCH_H

#include "planner/space.h"

typedef struct {
    sbp_layouts layouts;
    sbp_problem problem;
    int64_t objective_ns, lower_bound_ns;
} sbp_found;

/* Returns SBP_ERR_INFEASIBLE, with the cause, if the strategy and the constraints allow no plan. */
sbp_status sbp_search(sbp_found *out, sbp_space *space, sbp_strategy strategy, sbp_error *err);

#endif
