/* Effort is counted in work and never in seconds, so results repeat. A clock or a user ends a
 * search from outside, through `stop`. */
#ifndef SBP_PLANNER_SOLVER_BUDGET_H
#define SBP_PLANNER_SOLVER_BUDGET_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t left;      /* in additions */
    atomic_bool *stop; /* may be NULL */
} sbp_budget;

/* How far the solver goes through the steps that solve.h lists. */
typedef struct {
    /* Of step 1, and of each price of step 2. */
    int64_t elimination; /* additions, for the first elimination */
    int64_t sweeps;      /* for all that follows: as much as this many sweeps over the core, */
    int64_t additions;   /* and this much more */

    int prices;         /* the most that a round of step 2 tries */
    int64_t anytime;    /* additions of step 3, on each thread */
    int threads;        /* of step 3; with more than one, results vary */
    int64_t gap_one_in; /* steps 2 and 3 end at a gap this small; 0: at none */

    /* Under a limit; each may be 0. */
    int64_t cutoff; /* give up once no plan can cost less */
    double price;   /* of usage, to start from: a like problem's */

    struct sbp_tables *products; /* for step 1, shared with like problems (tables.h); or NULL */
    int64_t *spent;              /* is raised by the additions of steps 1 and 2; may be NULL */
} sbp_effort;

static inline bool sbp_budget_is_spent(const sbp_budget *budget)
{
    return budget->left <= 0 ||
           (budget->stop && atomic_load_explicit(budget->stop, memory_order_relaxed));
}

/* Sets aside at most `work`. What is left of it goes back with sbp_budget_return(). */
static inline sbp_budget sbp_budget_take(sbp_budget *budget, int64_t work)
{
    sbp_budget part = {work < budget->left ? work : budget->left, budget->stop};
    budget->left -= part.left;
    return part;
}

static inline void sbp_budget_return(sbp_budget *budget, const sbp_budget *part)
{
    budget->left += part->left;
}

#endif
