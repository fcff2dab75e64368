/* Lagrangian relaxation of the limit, with a price of usage at each moment. */
#ifndef SBP_PLANNER_SOLVER_CONSTRAINED_PRICES_H
#define SBP_PLANNER_SOLVER_CONSTRAINED_PRICES_H

#include "planner/solver/constrained/loaded.h"
#include "planner/solver/unconstrained/trws.h"

/* Running sums: to hold one unit over a span costs sum[end] - sum[begin]. */
void sbp_prices_add_up(double *sum, const double *price, int moments);

/* Node u's costs, plus the price of its loads, rounded down. */
void sbp_prices_charge(int64_t *cost, const sbp_loaded *problem, int u, const double *sum);

/* About how far the optimum may lie above `bound`, given a plan of `cost`, which may be poor. */
double sbp_gap_scale(const sbp_loaded *problem, int64_t bound, int64_t cost);

/* An ancestor's prices, for the moments of `problem`. */
const double *sbp_prices_inherit(sbp_arena *arena, const sbp_loaded *problem,
                                 const sbp_loaded *ancestor, const double *price);

typedef struct {
    sbp_arena *arena;
    const sbp_loaded *problem;
    double *price, *sum;
    sbp_problem priced;
    sbp_trws *trws;
    int sweeps;
    int64_t work; /* of one */

    /* Of the last sweep. */
    int64_t bound; /* on the plans that fit */
    int *choice;   /* may be forbidden, and may not fit */

    /* Averages over the last few. */
    double **odds; /* of each choice */
    double *lack;  /* of room at each moment, as a share of it */

    double *weight, *rise; /* scratch */
} sbp_relaxation;

/* `price` may be NULL, for none. */
sbp_relaxation *sbp_relaxation_new(sbp_arena *arena, const sbp_loaded *problem,
                                   const double *price);

/* Moves the prices, by a share of at most about `rate`, and sweeps once. `cost` is that of the best
 * plan so far, and sets the scale. */
void sbp_relaxation_step(sbp_relaxation *r, double rate, int64_t cost);

/* The problem with the messages applied, and without the choices and pairs that cannot beat `cost`.
 * It has the same nodes and moments, and the same parent. */
const sbp_loaded *sbp_relaxation_narrow(sbp_arena *arena, sbp_relaxation *r, int64_t cost);

/* split.c: where to branch. */
typedef struct {
    int node;
    bool *is_first; /* of each choice: whether it is in the likelier half. Neither half is empty. */
} sbp_bisection;

/* Splits the node at which the relaxation gains most from not deciding. `gap` is how far its bound
 * is from enough, and `key` varies the result among near equals. Every node has several choices. */
sbp_bisection sbp_bisection_choose(sbp_arena *arena, const sbp_relaxation *r, int64_t gap,
                                   uint64_t key);

#endif
