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
