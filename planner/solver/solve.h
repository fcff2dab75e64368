/* The solver: dynamic programming with a certificate. */
#ifndef SBP_PLANNER_SOLVER_SOLVE_H
#define SBP_PLANNER_SOLVER_SOLVE_H

#include "planner/solver/problem.h"

/* Effort is counted in work and never in seconds, so results repeat. */
typedef struct {
    int64_t elimination; /* additions, for the first elimination */
    int64_t sweeps;      /* for all that follows: as much as this many sweeps over the core, */
    int64_t additions;   /* and this much more */
    /* Under a limit; each may be 0. */
    int64_t cutoff; /* give up once no plan can cost less */
    double price;   /* of usage, to start from: a like problem's */
} sbp_effort;

#define SBP_EFFORT_DEFAULT ((sbp_effort){INT64_C(200000000000), 200, .additions = 100000000})

typedef struct {
    int *choice;
    sbp_total cost;        /* SBP_FORBIDDEN or more: no allowed choices were found */
    sbp_total lower_bound; /* equal to `cost`: proved optimal. SBP_FORBIDDEN: none exist */
    sbp_total
        usage; /* at its peak. Above the limit: none that fits was found, and this is the least */
    double price; /* that gave the bound */
} sbp_solution;

/* Exact claims hold while allowed plans cost less than 1e17. */
sbp_solution sbp_solve(sbp_arena *arena, const sbp_problem *problem, sbp_effort effort);

/* The part of it that follows when `fastest`, the best plan without the limit, overflows. */
sbp_solution sbp_solve_within_limit(sbp_arena *arena, const sbp_problem *problem, sbp_effort effort,
                                    sbp_solution fastest);

#endif
