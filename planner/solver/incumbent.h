/* Solutions, and the incumbent: the best plan and bound that are known, which threads share. */
#ifndef SBP_PLANNER_SOLVER_INCUMBENT_H
#define SBP_PLANNER_SOLVER_INCUMBENT_H

#include <pthread.h>

#include "planner/solver/budget.h"
#include "planner/solver/problem.h"

typedef struct {
    int *choice;
    sbp_total cost;        /* SBP_FORBIDDEN or more: no allowed choices were found */
    sbp_total lower_bound; /* equal to `cost`: proved optimal. SBP_FORBIDDEN: none exist */
    /* At its peak. Above the limit: none that fits was found, and this is the least. */
    sbp_total usage;
    double price; /* that gave the bound, if one did */
} sbp_solution;

sbp_solution sbp_solution_of(sbp_arena *arena, const sbp_problem *problem, const int *choice);
bool sbp_solution_is_feasible(const sbp_solution *solution, const sbp_problem *problem);

/* Whether the effort asks for no more than this. */
bool sbp_solution_suffices(const sbp_solution *solution, const sbp_problem *problem,
                           sbp_effort effort);

/* Keeps the choices if they are better: a plan that fits beats one that does not, and of two that
 * do not, the smaller is better. */
void sbp_solution_offer(sbp_solution *best, sbp_arena *arena, const sbp_problem *problem,
                        const int *choice);

typedef struct {
    const sbp_problem *problem;
    atomic_bool stop;
    pthread_mutex_t lock;
    sbp_solution best;
} sbp_incumbent;

sbp_incumbent *sbp_incumbent_new(sbp_arena *arena, const sbp_problem *problem);

/* Keeps what is better of a plan and a bound. Without choices it is a bound alone. */
void sbp_incumbent_offer(sbp_incumbent *incumbent, const sbp_solution *news);
sbp_solution sbp_incumbent_read(sbp_incumbent *incumbent, int *choice); /* `choice` may be NULL */

#endif
