/* State: the best plan so far, and a problem with prices.
 *
 * Recurrence: to search a problem within some choices,
 *   1. prune it and tie its nodes (tie.c). If nothing can overflow any more, beat.c solves it;
 *   2. move prices and messages while the bound rises (prices.c), and try each sweep's plan;
 *   3. apply the messages, and forbid the choices and pairs that the bound rules out;
 *   4. split a node's choices (split.c), and search both halves.
 * Step 3 lets a half start where its parent ended, and gives step 1 new ties. So problems shrink
 * fast on the way down.
 *
 * With enough work and memory this is exact, and exponential at worst. */
#include "planner/solver/constrained/branch.h"

#include <string.h>

#include "libsbp/mesh.h"
#include "planner/solver/constrained/presolve.h"
#include "planner/solver/constrained/prune.h"
#include "planner/solver/constrained/split.h"
#include "planner/solver/unconstrained/unconstrained.h"

enum {
    SWEEPS_A_ROUND = 6,
    STALL_SHARE = 16, /* a round that closes less than this part of the gap has stalled */
    DEEPEST = 1000    /* bounds the stack */
};

static void expand_into(int *out, const sbp_hunt *h, sbp_arena *scratch, const sbp_loaded *problem,
                        const int *choice)
{
    memcpy(out, sbp_loaded_expand(scratch, problem, choice, h->root),
           (size_t)h->root->graph.nodes.count * sizeof *out);
}

void sbp_hunt_offer(sbp_hunt *h, sbp_arena *arena, const sbp_loaded *problem, const int *choice)
{
    int64_t cost = sbp_loaded_cost(problem, choice);
    if (cost >= h->cost)
        return;
    sbp_arena *scratch = sbp_arena_child(arena);
    if (sbp_loaded_room(SBP_NEW(scratch, sbp_total, problem->moments), problem, choice)) {
        expand_into(h->choice, h, scratch, problem, choice);
        h->cost = cost;
        h->found = true;
    }
    sbp_arena_free(scratch);
}

/* A plan is of no use unless it costs less. */
static int64_t aim_of(const sbp_hunt *h)
{
    return h->cost - h->margin + 1;
}

static int64_t solve_freely(sbp_hunt *h, sbp_arena *arena, const sbp_loaded *problem)
{
    sbp_outcome best = sbp_beat(arena, &problem->graph, aim_of(h) - problem->constant, &h->budget);
    if (best.found)
        sbp_hunt_offer(h, arena, problem, best.choice);
    return best.bound >= best.cost ? h->cost : best.bound + problem->constant;
}

static int64_t relax(sbp_hunt *h, sbp_relaxation *r)
{
    int64_t bound = -2 * SBP_FORBIDDEN;
    for (bool rises = true; rises;) {
        int64_t before = bound;
        for (int i = 0; i < SWEEPS_A_ROUND && bound < aim_of(h); i++) {
            sbp_relaxation_step(r, 6.0 / (12 + r->sweeps), h->cost);
            h->budget.left -= r->work;
            bound = sbp_max(bound, r->bound);
            sbp_hunt_offer(h, r->arena, r->problem, r->choice);
        }
        rises = bound < aim_of(h) && bound - before > (aim_of(h) - bound) / STALL_SHARE &&
                !sbp_budget_is_spent(&h->budget);
    }
    return bound;
}

/* Any lead is better than none, and an open branch's is better than its ancestors'. */
static void note_lead(sbp_hunt *h, const sbp_relaxation *r, int64_t open_bound)
{
    if (!h->lead || (h->has_lead && open_bound >= h->lead_bound) ||
        sbp_loaded_cost(r->problem, r->choice) == SBP_FORBIDDEN)
        return;
    expand_into(h->lead, h, r->arena, r->problem, r->choice);
    h->has_lead = true;
    h->lead_bound = open_bound;
}

static int64_t search(sbp_hunt *h, sbp_arena *arena, const sbp_loaded *whole, sbp_domain *domain,
                      const double *price, int depth);

static sbp_domain *half_of(sbp_arena *arena, const sbp_problem *graph, sbp_split at, bool is_first)
{
    sbp_domain *domain = sbp_domains_whole(arena, graph);
    sbp_domain *own = &domain[at.node];
    own->count = 0;
    for (int x = 0; x < graph->nodes.at[at.node].choices; x++)
        if (at.is_first[x] == is_first)
            own->choice[own->count++] = x;
    return domain;
}

static int64_t search_tied(sbp_hunt *h, sbp_arena *arena, const sbp_loaded *problem,
                           const double *price, int depth)
{
    sbp_relaxation *r = sbp_relaxation_new(sbp_arena_child(arena), problem, price);
    int64_t bound = relax(h, r);
    int64_t bytes = 2 * r->work; /* both grow with the tables and the loads */
    bool stays_open = sbp_budget_is_spent(&h->budget) || depth == DEEPEST || bytes > h->most_bytes;
    if (bound < aim_of(h))
        note_lead(h, r, stays_open ? bound : INT64_MAX);
    if (bound >= aim_of(h) || stays_open)
        return bound;
    sbp_split at = sbp_split_choose(arena, r, aim_of(h) - r->bound, sbp_hunt_key(h));
    const sbp_loaded *narrow = sbp_relaxation_narrow(arena, r, aim_of(h));
    price = sbp_copy(arena, r->price, (size_t)problem->moments * sizeof *price);
    h->budget.left -= 3 * r->work;
    sbp_arena_free(r->arena);

    h->most_bytes -= bytes;
    int64_t kept = h->is_wide ? sbp_max(0, h->budget.left / 2) : 0;
    h->budget.left -= kept;
    int64_t first =
        search(h, arena, narrow, half_of(arena, &narrow->graph, at, true), price, depth + 1);
    h->budget.left = kept ? sbp_max(1, h->budget.left + kept) : h->budget.left;
    int64_t second =
        bound >= aim_of(h) || sbp_budget_is_spent(&h->budget)
            ? bound
            : search(h, arena, narrow, half_of(arena, &narrow->graph, at, false), price, depth + 1);
    h->most_bytes += bytes;
    return sbp_max(bound, sbp_min(first, second));
}

static int64_t search(sbp_hunt *h, sbp_arena *arena, const sbp_loaded *whole, sbp_domain *domain,
                      const double *price, int depth)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    const sbp_loaded *tied = sbp_tie(scratch, whole, domain, &h->budget);
    int64_t bound =
        !tied ? h->cost
        : tied->moments == 0
            ? solve_freely(h, scratch, tied)
            : search_tied(h, scratch, tied, sbp_prices_inherit(scratch, tied, whole, price), depth);
    sbp_arena_free(scratch);
    return bound >= aim_of(h) ? h->cost : bound;
}

int64_t sbp_branch(sbp_hunt *hunt, sbp_arena *arena, sbp_domain *domain, const double *price)
{
    return search(hunt, arena, hunt->root, domain, price, 0);
}
