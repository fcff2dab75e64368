/* Branch and bound under the limit, and large-neighbourhood search (LNS) on top of it. */
#ifndef SBP_PLANNER_SOLVER_CONSTRAINED_BRANCH_H
#define SBP_PLANNER_SOLVER_CONSTRAINED_BRANCH_H

#include "libsbp/base/random.h"
#include "planner/solver/budget.h"
#include "planner/solver/constrained/prices.h"
#include "planner/solver/unconstrained/subproblem.h"

/* A branch-and-bound search for plans of `root` that fit and beat `cost`. */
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
} sbp_bnb;

static inline uint64_t sbp_bnb_key(sbp_bnb *bnb)
{
    return sbp_random(bnb->seed, bnb->draws++);
}

static inline double sbp_bnb_draw(sbp_bnb *bnb) /* from [0, 1) */
{
    return sbp_random_uniform(bnb->seed, bnb->draws++);
}

/* Keeps the choices if they fit and are the best so far. `problem` is the root or a descendant. */
void sbp_bnb_offer(sbp_bnb *bnb, sbp_arena *arena, const sbp_loaded *problem, const int *choice);

/* Searches the root within `domain`, from the prices `price`. NULL stands for all choices, and for
 * no prices. Returns a bound on those plans, or the search's cost if none gains the margin on it.
 */
int64_t sbp_branch(sbp_bnb *bnb, sbp_arena *arena, sbp_domain *domain, const double *price);

/* lns.c: improves a plan by searching one region at a time. It starts from `choice`, which is
 * allowed in the search's root but need not fit, and goes on until the search's budget is spent.
 * The root has its messages applied, and `price` and `bound` are the relaxation's.
 * `*size` is the nodes of a region, which one run learns for the next; 0 at first. */
void sbp_lns(int *choice, double *size, sbp_bnb *bnb, sbp_arena *arena, const double *price,
             int64_t bound);

#endif
