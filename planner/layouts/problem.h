/* Turns a request into the solver's problem, and the solver's choices into layouts. */
#ifndef SBP_PLANNER_LAYOUTS_PROBLEM_H
#define SBP_PLANNER_LAYOUTS_PROBLEM_H

#include "planner/layouts/edges.h"
#include "planner/layouts/space.h"

typedef struct {
    sbp_layouts layouts;
    sbp_problem problem;
    int64_t objective_ns, lower_bound_ns;
    int64_t *usage_bytes; /* of each stage, as the solver counts */
    bool overflows;       /* nothing fits the limit, and this is the smallest */
    double price;
    int64_t widest_bytes; /* the most that an op's operands take, where less would do */
    bool is_narrowed;     /* the goal limited that */
} sbp_found;

typedef struct {
    const sbp_strategy *strategy;
    int zero;
    sbp_flow flow;
    sbp_exposure exposure;
    const int64_t *limit_bytes; /* on what each stage holds until backward; NULL for none */
    int64_t cutoff_ns;          /* these two are as in sbp_effort */
    double price;
    /* Without a limit: the nanoseconds that holding a byte costs. The plan is then the best among
     * those that hold no more. */
    double rent;
    /* Unless they are 0, these take the place of the flow's: the micro-batches in flight at every
     * layer, and the chunks a stage. */
    int64_t in_flight;
    int interleave;
    bool is_thorough;     /* worth branch and bound under the limit */
    int64_t widest_bytes; /* the limit on an op's operands, if it can do with that; 0 for none */
} sbp_goal;

/* Returns SBP_ERR_INFEASIBLE, with the cause, if the strategy and the constraints allow no plan. */
sbp_status sbp_layouts_solve(sbp_found *out, sbp_arena *arena, sbp_space *space,
                             const sbp_goal *goal, sbp_error *err);

#endif
