/* State: the best plan so far, and a problem with prices.
 *
 * Recurrence: to search a problem within some choices,
 *   1. presolve it (presolve.c). If nothing can overflow any more, unconstrained.c solves it;
 *   2. move prices and messages while the bound rises (prices.c), and try each sweep's plan;
 *   3. apply the messages, and forbid the choices and pairs that the bound rules out;
 *   4. split a node's choices (split.c), and search both halves.
 * Step 3 lets a half start where its parent ended, and gives step 1 new ties. So problems shrink
 * fast on the way down.
 *
 * With enough work and memory this is exact, and exponential at worst. */
#include "planner/solver/constrained/branch.h"

#include <string.h>

#include "planner/solver/constrained/presolve.h"
#include "planner/solver/unconstrained/unconstrained.h"

enum {
    SWEEPS_PER_ROUND = 6,
    STALL_SHARE = 16, /* a round that closes less than this part of the gap has stalled */
    DEEPEST = 1000    /* bounds the stack */
};

static void expand_into(int *out, const sbp_bnb *bnb, sbp_arena *scratch, const sbp_loaded *problem,
                        const int *choice)
{
    memcpy(out, sbp_loaded_expand(scratch, problem, choice, bnb->root),
           (size_t)bnb->root->graph.nodes.count * sizeof *out);
}

void sbp_bnb_offer(sbp_bnb *bnb, sbp_arena *arena, const sbp_loaded *problem, const int *choice)
{
    int64_t cost = sbp_loaded_cost(problem, choice);
    if (cost >= bnb->cost)
        return;
    sbp_arena *scratch = sbp_arena_child(arena);
    if (sbp_loaded_room(SBP_NEW(scratch, sbp_total, problem->moments), problem, choice)) {
        expand_into(bnb->choice, bnb, scratch, problem, choice);
        bnb->cost = cost;
        bnb->found = true;
    }
    sbp_arena_free(scratch);
}

/* A plan is of no use unless it costs less. */
static int64_t aim_of(const sbp_bnb *bnb)
{
    return bnb->cost - bnb->margin + 1;
}

static int64_t solve_unconstrained(sbp_bnb *bnb, sbp_arena *arena, const sbp_loaded *problem)
{
    sbp_bounded_plan best =
        sbp_solve_below(arena, &problem->graph, aim_of(bnb) - problem->constant, &bnb->budget);
    if (best.found)
        sbp_bnb_offer(bnb, arena, problem, best.choice);
    return best.bound >= best.cost ? bnb->cost : best.bound + problem->constant;
}

static int64_t relax(sbp_bnb *bnb, sbp_relaxation *r)
{
    int64_t bound = -2 * SBP_FORBIDDEN;
    for (bool rises = true; rises;) {
        int64_t before = bound;
        for (int i = 0; i < SWEEPS_PER_ROUND && bound < aim_of(bnb); i++) {
            sbp_relaxation_step(r, 6.0 / (12 + r->sweeps), bnb->cost);
            bnb->budget.left -= r->work;
            bound = sbp_max(bound, r->bound);
            sbp_bnb_offer(bnb, r->arena, r->problem, r->choice);
        }
        rises = bound < aim_of(bnb) && bound - before > (aim_of(bnb) - bound) / STALL_SHARE &&
                !sbp_budget_is_spent(&bnb->budget);
    }
    return bound;
}

/* Any lead is better than none, and an open branch's is better than its ancestors'. */
static void note_lead(sbp_bnb *bnb, const sbp_relaxation *r, int64_t open_bound)
{
    if (!bnb->lead || (bnb->has_lead && open_bound >= bnb->lead_bound) ||
        sbp_loaded_cost(r->problem, r->choice) == SBP_FORBIDDEN)
        return;
    expand_into(bnb->lead, bnb, r->arena, r->problem, r->choice);
    bnb->has_lead = true;
    bnb->lead_bound = open_bound;
}

static int64_t search(sbp_bnb *bnb, sbp_arena *arena, const sbp_loaded *whole, sbp_domain *domain,
                      const double *price, int depth);

static sbp_domain *half_of(sbp_arena *arena, const sbp_problem *graph, sbp_bisection at,
                           bool is_first)
{
    sbp_domain *domain = sbp_domains_whole(arena, graph);
    sbp_domain *own = &domain[at.node];
    own->count = 0;
    for (int x = 0; x < graph->nodes.at[at.node].choices; x++)
        if (at.is_first[x] == is_first)
            own->choice[own->count++] = x;
    return domain;
}

static int64_t search_presolved(sbp_bnb *bnb, sbp_arena *arena, const sbp_loaded *problem,
                                const double *price, int depth)
{
    sbp_relaxation *r = sbp_relaxation_new(sbp_arena_child(arena), problem, price);
    int64_t bound = relax(bnb, r);
    int64_t bytes = 2 * r->work; /* both grow with the tables and the loads */
    bool stays_open =
        sbp_budget_is_spent(&bnb->budget) || depth == DEEPEST || bytes > bnb->most_bytes;
    if (bound < aim_of(bnb))
        note_lead(bnb, r, stays_open ? bound : INT64_MAX);
    if (bound >= aim_of(bnb) || stays_open)
        return bound;
    sbp_bisection at = sbp_bisection_choose(arena, r, aim_of(bnb) - r->bound, sbp_bnb_key(bnb));
    const sbp_loaded *narrow = sbp_relaxation_narrow(arena, r, aim_of(bnb));
    price = SBP_COPY(arena, r->price, problem->moments);
    bnb->budget.left -= 3 * r->work;
    sbp_arena_free(r->arena);

    bnb->most_bytes -= bytes;
    int64_t kept = bnb->is_wide ? sbp_max(0, bnb->budget.left / 2) : 0;
    bnb->budget.left -= kept;
    int64_t first =
        search(bnb, arena, narrow, half_of(arena, &narrow->graph, at, true), price, depth + 1);
    if (kept)
        bnb->budget.left = sbp_max(1, bnb->budget.left + kept);
    int64_t second = bound;
    if (bound < aim_of(bnb) && !sbp_budget_is_spent(&bnb->budget))
        second =
            search(bnb, arena, narrow, half_of(arena, &narrow->graph, at, false), price, depth + 1);
    bnb->most_bytes += bytes;
    return sbp_max(bound, sbp_min(first, second));
}

static int64_t search(sbp_bnb *bnb, sbp_arena *arena, const sbp_loaded *whole, sbp_domain *domain,
                      const double *price, int depth)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    const sbp_loaded *problem = sbp_presolve(scratch, whole, domain, &bnb->budget);
    int64_t bound = bnb->cost;
    if (problem && problem->moments == 0)
        bound = solve_unconstrained(bnb, scratch, problem);
    else if (problem)
        bound = search_presolved(bnb, scratch, problem,
                                 sbp_prices_inherit(scratch, problem, whole, price), depth);
    sbp_arena_free(scratch);
    return bound >= aim_of(bnb) ? bnb->cost : bound;
}

int64_t sbp_branch(sbp_bnb *bnb, sbp_arena *arena, sbp_domain *domain, const double *price)
{
    return search(bnb, arena, bnb->root, domain, price, 0);
}
