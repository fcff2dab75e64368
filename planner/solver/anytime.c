/* The anytime search, which goes on for as long as it may. The problem is reduced once
 * (eliminate.c, presolve.c). Each thread then works in rounds, each a little longer than the last:
 *   1. it moves the prices and messages of the whole problem on (prices.c), for a bound;
 *   2. it branches from there (branch.c), which ends small problems, and leads to new plans;
 *   3. it runs LNS from such a lead or from the best plan (lns.c), which improves large ones;
 *   4. after LNS from a lead, it searches the blends of the result with the best plan.
 * Threads draw different numbers, and share their best plans and bounds between these steps. */
#include <math.h>

#include "planner/solver/constrained/branch.h"
#include "planner/solver/constrained/presolve.h"
#include "planner/solver/solve.h"
#include "planner/solver/team.h"
#include "planner/solver/unconstrained/eliminate.h"

enum {
    FIRST_SWEEPS = 100,       /* the length of the first round */
    BRANCH_BYTES = 768 << 20, /* for all threads, */
    LEAST_BYTES = 128 << 20   /* unless each would get less than this */
};

typedef struct {
    sbp_incumbent *incumbent;
    sbp_effort effort;
    sbp_reduction reduction;
    const sbp_loaded *root; /* made from its core */
} task;

typedef struct {
    const task *task;
    sbp_arena *arena;
    sbp_budget budget;
    sbp_relaxation *relaxation;
    sbp_bnb bnb; /* its root is the task's, or that with messages applied */
    int64_t bound;
    int64_t shared_cost; /* the best that the incumbent has been offered */
    double region_size;
} worker;

static const int *expand(sbp_arena *scratch, const task *t, const int *choice)
{
    int *whole = SBP_NEW(scratch, int, t->incumbent->problem->nodes.count);
    sbp_reduction_expand(whole, &t->reduction, sbp_loaded_expand(scratch, t->root, choice, NULL));
    return whole;
}

static const int *contract(sbp_arena *scratch, const task *t, const int *whole)
{
    int *core = SBP_NEW(scratch, int, t->reduction.core.nodes.count);
    for (int u = 0; u < t->reduction.core.nodes.count; u++)
        core[u] = whole[t->reduction.original[u]];
    return sbp_loaded_contract(scratch, t->root, core);
}

/* Trades plans and bounds with the incumbent. Returns whether the search goes on. */
static bool exchange(worker *w)
{
    const sbp_loaded *root = w->task->root;
    sbp_incumbent *incumbent = w->task->incumbent;
    sbp_bnb *bnb = &w->bnb;
    sbp_arena *scratch = sbp_arena_child(w->arena);
    sbp_solution news = {0};
    if (bnb->cost < w->shared_cost)
        news = sbp_solution_of(scratch, incumbent->problem, expand(scratch, w->task, bnb->choice));
    int64_t bound = sbp_min(w->bound, bnb->cost);
    news.lower_bound =
        bound < root->ceiling ? (bound + root->unit - 1) / root->unit : SBP_FORBIDDEN;
    sbp_incumbent_offer(incumbent, &news);
    sbp_solution best =
        sbp_incumbent_read(incumbent, SBP_NEW(scratch, int, incumbent->problem->nodes.count));
    if (sbp_solution_is_feasible(&best, incumbent->problem) && best.cost * root->unit < bnb->cost)
        sbp_bnb_offer(bnb, scratch, root, contract(scratch, w->task, best.choice));
    w->shared_cost = bnb->cost;
    sbp_arena_free(scratch);
    if (sbp_solution_suffices(&best, incumbent->problem, w->task->effort))
        atomic_store(&incumbent->stop, true);
    return !sbp_budget_is_spent(&w->budget);
}

static void begin_step(worker *w, int64_t work)
{
    w->bnb.budget = sbp_budget_take(&w->budget, work);
}

static bool end_step(worker *w)
{
    sbp_budget_return(&w->budget, &w->bnb.budget);
    return exchange(w);
}

static void relax(worker *w)
{
    sbp_relaxation *r = w->relaxation;
    while (!sbp_budget_is_spent(&w->bnb.budget) && w->bound < w->bnb.cost) {
        sbp_relaxation_step(r, fmax(0.02, 60.0 / (60 + r->sweeps)), w->bnb.cost);
        w->bnb.budget.left -= r->work;
        w->bound = sbp_max(w->bound, r->bound);
        sbp_bnb_offer(&w->bnb, w->arena, r->problem, r->choice);
    }
}

static void blend(worker *w, sbp_arena *scratch, const int *first, const int *second)
{
    int nodes = w->bnb.root->graph.nodes.count;
    sbp_domain *domain = SBP_NEW(scratch, sbp_domain, nodes);
    for (int u = 0; u < nodes; u++)
        domain[u] = (sbp_domain){1 + (first[u] != second[u]),
                                 sbp_copy(scratch, (int[]){first[u], second[u]}, 2 * sizeof(int))};
    w->bnb.is_wide = false;
    sbp_branch(&w->bnb, scratch, domain, w->relaxation->price);
}

/* Steps 2 to 4. `turn` varies them. */
static bool search(worker *w, sbp_arena *scratch, int turn, int64_t work)
{
    sbp_bnb *bnb = &w->bnb;
    const double *price = w->relaxation->price;
    size_t plan_bytes = (size_t)bnb->root->graph.nodes.count * sizeof(int);
    int *lead = bnb->lead = sbp_alloc(scratch, 1, plan_bytes);
    bnb->root = sbp_relaxation_narrow(scratch, w->relaxation, bnb->cost + 1);
    bnb->has_lead = false;
    bnb->is_wide = turn % 3 != 0;
    begin_step(w, work);
    w->bound = sbp_max(w->bound, sbp_branch(bnb, scratch, NULL, price));
    bnb->lead = NULL;
    if (!end_step(w))
        return false;
    bool follows_lead = bnb->has_lead && (!bnb->found || turn % 2 == 0);
    if (!follows_lead && !bnb->found)
        return true;
    int *best = bnb->found ? sbp_copy(scratch, bnb->choice, plan_bytes) : NULL;
    begin_step(w, 3 * work);
    sbp_lns(follows_lead ? lead : best, &w->region_size, bnb, scratch, price, w->bound);
    bool goes_on = end_step(w);
    if (!goes_on || !follows_lead || !best)
        return goes_on;
    begin_step(w, work / 2);
    blend(w, scratch, best, lead);
    return end_step(w);
}

static void work_on(void *context, sbp_arena *arena, int index)
{
    const task *t = context;
    const sbp_loaded *root = t->root;
    worker w = {.task = t,
                .arena = arena,
                .budget = {t->effort.anytime, &t->incumbent->stop},
                .relaxation = sbp_relaxation_new(arena, root, NULL),
                .bnb = {.root = root,
                        .choice = SBP_NEW(arena, int, root->graph.nodes.count),
                        .cost = root->ceiling,
                        .margin = root->unit,
                        .most_bytes = sbp_max(LEAST_BYTES, BRANCH_BYTES / t->effort.threads),
                        .seed = sbp_random(0, (uint64_t)index)},
                .shared_cost = root->ceiling};
    int64_t work = FIRST_SWEEPS * (w.relaxation->work + 1);
    for (int round = 0, goes_on = exchange(&w); goes_on; round++) {
        begin_step(&w, round ? work / 2 : work);
        relax(&w);
        sbp_arena *scratch = sbp_arena_child(arena);
        goes_on = end_step(&w) && search(&w, scratch, round + index, work);
        w.bnb.root = root;
        sbp_arena_free(scratch);
        work = sbp_min(work + work / 4, INT64_MAX / 8);
    }
}

/* Each thread holds a few copies of every edge's table, so very large problems get fewer. */
static int affordable_threads(const sbp_problem *graph, int threads)
{
    const int64_t most_entries = INT64_C(1) << 27;
    int64_t entries = 1;
    for (int e = 0; e < graph->edges.count; e++)
        entries += sbp_table_entries(graph->edges.at[e].table);
    return (int)sbp_max(1, sbp_min(threads, most_entries / entries));
}

void sbp_solve_anytime(sbp_incumbent *incumbent, sbp_arena *arena, sbp_effort effort)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_budget budget = {effort.anytime, &incumbent->stop};
    sbp_budget first = sbp_budget_take(&budget, effort.elimination);
    task t = {.incumbent = incumbent,
              .effort = effort,
              .reduction = sbp_eliminate(scratch, incumbent->problem, &first)};
    sbp_budget_return(&budget, &first);
    if (t.reduction.constant < SBP_FORBIDDEN)
        t.root =
            sbp_presolve(scratch, sbp_loaded_new(scratch, &t.reduction.core, t.reduction.constant),
                         NULL, &budget);
    t.effort.anytime = budget.left;
    if (t.root) {
        t.effort.threads = affordable_threads(&t.root->graph, effort.threads);
        sbp_team_run(scratch, 1, t.effort.threads, work_on, &t, &incumbent->stop);
    } else {
        sbp_incumbent_offer(incumbent, &(sbp_solution){.lower_bound = SBP_FORBIDDEN});
    }
    sbp_arena_free(scratch);
}
