/* A problem that a user builds or reads, with the memory that holds it. */
#ifndef SBP_PLANNER_SOLVER_STORE_H
#define SBP_PLANNER_SOLVER_STORE_H

#include "libsbp/base/map.h"
#include "planner/solver/problem.h"

typedef struct {
    sbp_problem problem; /* first: the public handle points here. Its own limit is not set. */
    sbp_arena *arena;
    sbp_map arrays;
    sbp_map condensed;   /* from a table as it was given, to an edge */
    int64_t usage_limit; /* may be 0, or SBP_NO_LIMIT */
} sbp_store;

static inline sbp_store *sbp_store_of(sbp_problem *problem)
{
    return (sbp_store *)problem;
}

/* These take arrays that the store's map holds already, and check them. */
sbp_status sbp_store_add_node(sbp_store *store, const sbp_node *node, sbp_error *err);
sbp_status sbp_store_add_edge(sbp_store *store, const int64_t node[2], const int64_t *cost,
                              int64_t count, sbp_error *err);

#endif
