/* A job that solves one candidate in full. */
#ifndef SBP_PLANNER_SEARCH_SOLVE_H
#define SBP_PLANNER_SEARCH_SOLVE_H

#include "planner/search/fit.h"

typedef struct {
    sbp_arena *arena; /* from sbp_arena_apart(); it holds all of this */
    sbp_candidate asked;
    sbp_fitting how;
    struct sbp_branch *branch; /* the caller's */
    /* The results. */
    sbp_error err;
    sbp_space *space;
    sbp_fitted plan; /* its candidate has its scheme */
    int64_t work;
} sbp_solving;

void sbp_solve_candidate(void *solving);

/* The layouts through which a baseline's reshards may go. Its floors hold only if they are found
 * among the same as its plan. */
sbp_subspace sbp_subspace_of_baseline(const sbp_candidate *candidate);

#endif
