/* Turns a request into the solver's problem, and the solver's choices into layouts. */
#ifndef SBP_PLANNER_SEARCH_H
#define SBP_PLANNER_SEARCH_H

#include "planner/space.h"

typedef struct {
    sbp_layouts layouts;
    sbp_problem problem;
    int64_t objective_ns, lower_bound_ns;
    int64_t usage_bytes; /* as the solver counts; above its limit if nothing fits that */
    double price;
} sbp_found;

typedef struct {
    sbp_strategy strategy;
    sbp_flow flow;
    int64_t limit_bytes; /* on what is held until the backward pass; 0 for none */
    int64_t cutoff_ns;   /* these two are as in sbp_effort */
    double price;
} sbp_search_goal;

/* Returns SBP_ERR_INFEASIBLE, with the cause, if the strategy and the constraints allow no plan. */
sbp_status sbp_search(sbp_found *out, sbp_arena *arena, sbp_space *space,
                      const sbp_search_goal *goal, sbp_error *err);

#endif
