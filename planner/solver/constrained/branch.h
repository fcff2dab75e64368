/* Branch and bound under the limit. */
#ifndef SBP_PLANNER_SOLVER_CONSTRAINED_BRANCH_H
#define SBP_PLANNER_SOLVER_CONSTRAINED_BRANCH_H

#include "libsbp/base/random.h"
#include "planner/solver/budget.h"
#include "planner/solver/constrained/prices.h"
#include "planner/solver/unconstrained/subproblem.h"

/* A search for plans of `root` that fit and beat `cost`. */
typedef struct {
    const sbp_loaded *root;
    int *choice; /* of the best plan, if `found` */
    int64_t cost;
    bool found;
    int64_t margin; /* the least gain that is worth a search; at least the unit */
    sbp_budget budget;
    int64_t most_bytes; /* about, for the open branches */
    uint64_t seed, draws;

    /* A wide search shares its budget between the halves of a split, which raises the bound. A deep
     * one gives the first half all that it wants, which finds plans sooner. */
    bool is_wide;

    /* If `lead` is not NULL, it gets an allowed plan from the best branch that was left open. That
     * plan need not fit. */
    int *lead;
    bool has_lead;
    int64_t lead_bound;
} sbp_hunt;

static inline uint64_t sbp_hunt_key(sbp_hunt *hunt)
{
    return sbp_random(hunt->seed, hunt->draws++);
}

static inline double sbp_hunt_draw(sbp_hunt *hunt) /* from [0, 1) */
{
    return sbp_random_uniform(hunt->seed, hunt->draws++);
}

/* Keeps the choices if they fit and are the best so far. `problem` is the root or a descendant. */
void sbp_hunt_offer(sbp_hunt *hunt, sbp_arena *arena, const sbp_loaded *problem, const int *choice);

/* Searches the root within `domain`, from the prices `price`. NULL stands for all choices, and for
 * no prices. Returns a bound on those plans, or the hunt's cost if none gains the margin on it. */
int64_t sbp_branch(sbp_hunt *hunt, sbp_arena *arena, sbp_domain *domain, const double *price);

#endif
