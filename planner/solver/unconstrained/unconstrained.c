/* State: the best plan so far, and a bound on all plans.
 *
 * Recurrence: to find a plan below a given cost,
 *   1. eliminate what can be eliminated exactly (eliminate.c);
 *   2. pass messages on the core for plans and a bound (trws.c);
 *   3. if the bound stalls, improve the plan by solving small regions;
 *   4. drop every choice that the bound shows cannot beat the plan, and solve what is left. If too
 *      few drop out, split a node's choices in two and solve both halves.
 * Nodes that are left with one choice vanish in the next elimination, so step 4 usually ends at
 * once.
 *
 * With enough work this is exact, and exponential at worst. When the work runs out it returns the
 * best plan and the least bound of the parts left open. */
#include "planner/solver/unconstrained/unconstrained.h"

#include <string.h>

#include "planner/solver/unconstrained/eliminate.h"
#include "planner/solver/unconstrained/subproblem.h"
#include "planner/solver/unconstrained/trws.h"

enum {
    SWEEPS_PER_ROUND = 4,
    STALL_SHARE = 16, /* a round that closes less than this part of the gap has stalled */
    DEEPEST = 256,    /* bounds the stack */
    SMALLEST_REGION = 6,
    LARGEST_REGION = 48
};

typedef struct {
    sbp_arena *arena;
    const sbp_problem *core;
    sbp_budget *budget;
    int depth;
    sbp_bounded_plan best;
} core_search;

static sbp_bounded_plan solve_below(sbp_arena *arena, const sbp_problem *problem, int64_t cost,
                                    sbp_budget *budget, int depth);

static bool is_over(const core_search *s)
{
    return s->best.bound >= s->best.cost || sbp_budget_is_spent(s->budget);
}

static void offer(core_search *s, const int *choice)
{
    sbp_total cost = sbp_problem_cost(s->core, choice);
    if (cost < s->best.cost) {
        s->best.cost = (int64_t)cost;
        s->best.found = true;
        memcpy(s->best.choice, choice, (size_t)s->core->nodes.count * sizeof *choice);
    }
}

/* Solves the core within `domain`, and returns the bound on that part. */
static int64_t solve_part(core_search *s, const sbp_domain *domain)
{
    if (is_over(s) || s->depth >= DEEPEST)
        return s->best.bound;
    sbp_arena *scratch = sbp_arena_child(s->arena);
    sbp_problem part = sbp_problem_restrict(scratch, s->core, domain);
    sbp_bounded_plan result = solve_below(scratch, &part, s->best.cost, s->budget, s->depth + 1);
    if (result.found) {
        for (int u = 0; u < part.nodes.count; u++)
            result.choice[u] = domain[u].choice[result.choice[u]];
        offer(s, result.choice);
    }
    sbp_arena_free(scratch);
    return sbp_max(s->best.bound, result.bound);
}

/* Breadth first. */
static void grow_region(sbp_region *region, const core_search *s, const sbp_incidence *at, int seed,
                        int size)
{
    sbp_region_clear(region);
    sbp_region_add(region, seed);
    for (int next = 0; next < region->count; next++)
        for (int u = region->node[next], i = at->first[u];
             i < at->first[u + 1] && region->count < size; i++)
            sbp_region_add(region, sbp_node_at(s->core, at->ends[i] ^ 1));
}

static void improve_region(core_search *s, const sbp_incidence *at, const sbp_region *region,
                           sbp_budget *budget)
{
    sbp_arena *scratch = sbp_arena_child(s->arena);
    int *current = SBP_NEW(scratch, int, region->count);
    int64_t **own = SBP_NEW(scratch, int64_t *, region->count);
    for (int i = 0; i < region->count; i++) {
        const sbp_node *node = &s->core->nodes.at[region->node[i]];
        own[i] = SBP_COPY(scratch, node->cost, node->choices);
        current[i] = s->best.choice[region->node[i]];
    }
    const sbp_problem part = sbp_region_problem(scratch, region, own, s->core, at, s->best.choice);
    int64_t cost = (int64_t)sbp_problem_cost(&part, current);
    sbp_bounded_plan result = solve_below(scratch, &part, cost, budget, s->depth + 1);
    if (result.found) {
        for (int i = 0; i < region->count; i++)
            s->best.choice[region->node[i]] = result.choice[i];
        s->best.cost -= cost - result.cost;
    }
    sbp_arena_free(scratch);
}

/* Covers the core with ever larger regions, on half of the work that is left. */
static void improve_regions(core_search *s)
{
    int count = s->core->nodes.count;
    sbp_incidence at = sbp_problem_incidence(s->arena, s->core);
    sbp_region region = sbp_region_new(s->arena, count);
    sbp_budget half = sbp_budget_take(s->budget, s->budget->left / 2);
    for (int size = SMALLEST_REGION; size <= LARGEST_REGION && size < count; size *= 2)
        for (int seed = 0; seed < count && half.left > 0 && !is_over(s); seed += size / 2) {
            sbp_budget part = sbp_budget_take(&half, half.left / 8 + 1);
            grow_region(&region, s, &at, seed, size);
            improve_region(s, &at, &region, &part);
            sbp_budget_return(&half, &part);
        }
    sbp_budget_return(s->budget, &half);
}

/* Keeps the choices that might beat the best plan, the most promising first. Returns the share of
 * the tables' entries that they leave. */
static double narrow(core_search *s, sbp_domain *domain, int64_t *const *excess,
                     int64_t sweep_bound)
{
    const sbp_problem *core = s->core;
    for (int u = 0; u < core->nodes.count; u++) {
        int *kept = domain[u].choice;
        int count = 0;
        for (int x = 0; x < core->nodes.at[u].choices; x++) {
            if (sweep_bound + excess[u][x] >= s->best.cost)
                continue;
            kept[count] = x;
            if (excess[u][x] < excess[u][kept[0]]) {
                kept[count] = kept[0];
                kept[0] = x;
            }
            count++;
        }
        domain[u].count = count;
        if (count == 0)
            s->best.bound = s->best.cost;
    }
    double before = 1;
    double after = 1;
    for (int e = 0; e < core->edges.count; e++) {
        const int *node = core->edges.at[e].node;
        before += (double)core->nodes.at[node[0]].choices * core->nodes.at[node[1]].choices;
        after += (double)domain[node[0]].count * domain[node[1]].count;
    }
    return after / before;
}

/* Tries the most promising choice of the best-connected open node, and then its others. */
static int64_t branch(core_search *s, sbp_domain *domain)
{
    int *open_edges = SBP_NEW(s->arena, int, s->core->nodes.count);
    int pivot = 0;
    for (int end = 0; end < 2 * s->core->edges.count; end++) {
        const int *node = s->core->edges.at[end / 2].node;
        int u = node[end % 2];
        open_edges[u] += domain[node[0]].count > 1 && domain[node[1]].count > 1;
        if (open_edges[u] > open_edges[pivot])
            pivot = u;
    }
    if (open_edges[pivot] == 0)
        return solve_part(s, domain);
    sbp_domain all = domain[pivot];
    domain[pivot].count = 1;
    int64_t bound = solve_part(s, domain);
    domain[pivot] = (sbp_domain){all.count - 1, all.choice + 1};
    return sbp_min(bound, solve_part(s, domain));
}

static void search_core(core_search *s, sbp_trws *trws)
{
    int count = s->core->nodes.count;
    int *choice = SBP_NEW(s->arena, int, count);
    sbp_domain *domain = SBP_NEW(s->arena, sbp_domain, count);
    for (int u = 0; u < count; u++)
        domain[u].choice = SBP_NEW(s->arena, int, s->core->nodes.at[u].choices);
    double share = 1;
    for (bool stalled = false; !stalled && share > 0.25;) {
        int64_t before = s->best.bound;
        int64_t bound = 0;
        for (int i = 0; i < SWEEPS_PER_ROUND; i++) {
            bound = sbp_trws_sweep(trws, choice);
            s->budget->left -= sbp_trws_work(trws);
            s->best.bound = sbp_max(s->best.bound, bound);
            offer(s, choice);
            if (is_over(s))
                return;
        }
        stalled = s->best.bound - before <= (s->best.cost - s->best.bound) / STALL_SHARE;
        if (stalled && s->depth == 0 && s->best.found)
            improve_regions(s);
        share = narrow(s, domain, sbp_trws_excess(trws), bound);
        s->budget->left -= sbp_trws_work(trws);
        if (is_over(s))
            return;
    }
    s->best.bound = share <= 0.75 ? solve_part(s, domain) : branch(s, domain);
}

static sbp_bounded_plan solve_reduced(sbp_arena *arena, const sbp_reduction *reduction,
                                      sbp_trws *trws, int64_t cost, sbp_budget *budget, int depth)
{
    const sbp_problem *core = &reduction->core;
    core_search s = {.arena = arena,
                     .core = core,
                     .budget = budget,
                     .depth = depth,
                     .best = {.choice = SBP_NEW(arena, int, core->nodes.count),
                              .cost = cost - reduction->constant}};
    if (s.best.cost > 0)
        search_core(&s, trws);
    sbp_bounded_plan whole = {
        .choice = SBP_NEW(arena, int, core->nodes.count + reduction->removals.count),
        .cost = s.best.cost + reduction->constant,
        .bound = sbp_min(s.best.bound, s.best.cost) + reduction->constant,
        .found = s.best.found};
    sbp_reduction_expand(whole.choice, reduction, s.best.choice);
    return whole;
}

static sbp_bounded_plan solve_below(sbp_arena *arena, const sbp_problem *problem, int64_t cost,
                                    sbp_budget *budget, int depth)
{
    sbp_reduction reduction = sbp_eliminate(arena, problem, budget);
    return solve_reduced(arena, &reduction, sbp_trws_new(arena, &reduction.core), cost, budget,
                         depth);
}

sbp_bounded_plan sbp_solve_below(sbp_arena *arena, const sbp_problem *problem, int64_t cost,
                                 sbp_budget *budget)
{
    return solve_below(arena, problem, cost, budget, 0);
}

sbp_solution sbp_solve_unconstrained(sbp_arena *arena, const sbp_problem *problem,
                                     sbp_effort effort, atomic_bool *stop)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_problem unlimited = *problem;
    unlimited.usage_limit = 0;
    sbp_budget first = {effort.elimination, stop};
    sbp_reduction reduction = effort.products
                                  ? sbp_eliminate_with(scratch, effort.products, &unlimited, &first)
                                  : sbp_eliminate(scratch, &unlimited, &first);
    sbp_trws *trws = sbp_trws_new(scratch, &reduction.core);
    sbp_budget budget = {effort.additions + effort.sweeps * sbp_trws_work(trws), stop};
    int64_t granted = effort.elimination + budget.left;
    sbp_bounded_plan best = solve_reduced(scratch, &reduction, trws, SBP_FORBIDDEN, &budget, 0);
    if (effort.spent)
        *effort.spent += granted - first.left - budget.left;
    sbp_solution solution =
        sbp_solution_of(scratch, problem, SBP_COPY(arena, best.choice, problem->nodes.count));
    solution.lower_bound = best.bound;
    sbp_arena_free(scratch);
    return solution;
}
