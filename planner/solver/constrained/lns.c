/* Large-neighbourhood search (LNS).
 *
 * State: a plan, and the room that it leaves at each moment.
 *
 * Recurrence: cut out a region of a few patches of nodes, and search it by branch and bound, within
 * the room that the others leave. Regions grow while those searches finish, and shrink when they do
 * not.
 *
 * On its own, a region would keep all the room that it has, though a far one may have better use
 * for it. So regions first pay the relaxation's prices for their usage, and give up what is worth
 * less. The prices then fall in steps to nothing, and the best uses get the room first.
 *
 * A plan that overflows is repaired the same way, with ever higher prices where it does. No step
 * adds to an overflow, so a plan that fits keeps fitting. */
#include <math.h>

#include "planner/solver/constrained/branch.h"
#include "planner/solver/constrained/region.h"

enum {
    REGION_WORK = 50000000, /* some 20 ms */
    FIRST_SIZE = 32,
    LEAST_SIZE = 4,
    MOST_PATCHES = 4,
    PRICE_STEPS = 3,
    REGIONS_PER_PENALTY = 8
};

typedef struct {
    sbp_bnb *bnb;
    sbp_arena *arena;
    const sbp_loaded *problem;
    const double *price;
    double gap; /* the scale of what there is to gain */
    double size;

    int *choice;
    sbp_room room;
    sbp_region region;
    /* Running sums. */
    double *paid;   /* of the prices that regions pay */
    double *unpaid; /* of the rest of the relaxation's, from which a region's own start */
    double *appeal; /* of the nodes, as seeds of patches */
} lns_state;

static int draw_seed(lns_state *s)
{
    int nodes = s->problem->graph.nodes.count;
    double target = sbp_bnb_draw(s->bnb) * s->appeal[nodes];
    int low = 0;
    for (int high = nodes - 1; low < high;) {
        int middle = low + (high - low) / 2;
        if (s->appeal[middle + 1] <= target)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void move(lns_state *s, int u, int x)
{
    const sbp_loaded *problem = s->problem;
    for (int l = problem->first_load[u]; l < problem->first_load[u + 1]; l++) {
        const sbp_load *load = &problem->loads[l];
        int64_t freed = load->usage[s->choice[u]] - load->usage[x];
        if (freed)
            sbp_room_add(&s->room, load->begin, load->end, freed);
    }
    s->choice[u] = x;
}

/* Returns whether the search finished. */
static bool search_cut(lns_state *s)
{
    sbp_arena *scratch = sbp_arena_child(s->arena);
    sbp_cutting cut = sbp_region_cut(scratch, s->problem, &s->region, s->choice, &s->room, s->paid);
    sbp_bnb bnb = {.root = cut.problem,
                   .choice = cut.choice,
                   .cost = sbp_loaded_cost(cut.problem, cut.choice),
                   .margin = sbp_max(s->problem->unit, (int64_t)(s->gap * 1e-5)),
                   .budget = sbp_budget_take(&s->bnb->budget, REGION_WORK),
                   .most_bytes = s->bnb->most_bytes,
                   .seed = sbp_bnb_key(s->bnb)};
    double *price = SBP_NEW(scratch, double, cut.problem->moments);
    for (int t = 0; t < cut.problem->moments; t++)
        price[t] = s->unpaid[cut.border[t + 1]] - s->unpaid[cut.border[t]];
    int64_t bound = sbp_branch(&bnb, scratch, NULL, price);
    for (int i = 0; bnb.found && i < s->region.count; i++)
        move(s, s->region.node[i], bnb.choice[i]);
    sbp_budget_return(&s->bnb->budget, &bnb.budget);
    sbp_arena_free(scratch);
    return bound >= bnb.cost;
}

/* Returns how many nodes it had. About three searches in four finish. */
static int search_region(lns_state *s)
{
    int size = (int)(s->size * (0.5 + sbp_bnb_draw(s->bnb)));
    double few = sbp_bnb_draw(s->bnb);
    int patches = 1 + (int)(few * few * MOST_PATCHES);
    for (int p = 0; p < patches; p++) {
        int seed = draw_seed(s);
        sbp_region_grow(&s->region, s->problem, seed, size / patches + 1, sbp_bnb_key(s->bnb));
    }
    int count = s->region.count;
    s->size *= search_cut(s) ? 1.02 : 0.94;
    s->size = fmax(LEAST_SIZE, fmin(s->size, s->problem->graph.nodes.count));
    sbp_region_clear(&s->region);
    return count;
}

/* What the plan pays at a node and its edges, above their least. */
static double regret_at(const lns_state *s, sbp_arena *scratch, int u)
{
    const sbp_loaded *problem = s->problem;
    int choices = problem->graph.nodes.at[u].choices;
    int64_t *cost = SBP_NEW(scratch, int64_t, choices);
    sbp_prices_charge(cost, problem, u, s->paid);
    int64_t regret = 0;
    for (int x = 0; x < choices; x++)
        regret = sbp_max(regret, cost[s->choice[u]] - cost[x]);
    for (int i = problem->at.first[u]; i < problem->at.first[u + 1]; i++) {
        const sbp_edge *edge = &problem->graph.edges.at[problem->at.ends[i] / 2];
        regret += sbp_edge_cost(edge, s->choice[edge->node[0]], s->choice[edge->node[1]]) / 2;
    }
    return (double)regret;
}

/* Searches about as many nodes as there are, most often where the regret is. */
static void pass(lns_state *s, int64_t work_to_leave)
{
    int nodes = s->problem->graph.nodes.count;
    const sbp_budget *budget = &s->bnb->budget;
    sbp_arena *scratch = sbp_arena_child(s->arena);
    for (int u = 0; u < nodes; u++)
        s->appeal[u + 1] = s->appeal[u] + sqrt(regret_at(s, scratch, u) + s->gap / 10 / nodes);
    sbp_arena_free(scratch);
    for (int seen = 0;
         seen < nodes && budget->left > work_to_leave && !sbp_budget_is_spent(budget);)
        seen += search_region(s);
    sbp_bnb_offer(s->bnb, s->arena, s->problem, s->choice);
}

/* Charges the relaxation's prices, and `penalty` for all of the overflow, most where it is worst.
 * Seeds lie where the overflow is held. */
static void penalise_overflow(lns_state *s, double penalty)
{
    const sbp_loaded *problem = s->problem;
    sbp_arena *scratch = sbp_arena_child(s->arena);
    sbp_total *left = SBP_NEW(scratch, sbp_total, problem->moments);
    double *over = SBP_NEW(scratch, double, problem->moments + 1);
    double squares = 0;
    sbp_loaded_room(left, problem, s->choice);
    for (int t = 0; t < problem->moments; t++) {
        double lack = left[t] < 0 ? -(double)left[t] : 0;
        over[t + 1] = over[t] + lack;
        squares += lack * lack;
    }
    sbp_prices_add_up(s->paid, s->price, problem->moments);
    for (int t = 0; t <= problem->moments; t++)
        s->paid[t] += penalty / squares * over[t];
    for (int u = 0; u < problem->graph.nodes.count; u++) {
        s->appeal[u + 1] = s->appeal[u];
        for (int l = problem->first_load[u]; l < problem->first_load[u + 1]; l++) {
            const sbp_load *load = &problem->loads[l];
            s->appeal[u + 1] +=
                (over[load->end] - over[load->begin]) * (double)load->usage[s->choice[u]];
        }
    }
    sbp_arena_free(scratch);
}

static bool overflows(const lns_state *s)
{
    return s->problem->moments && sbp_room_least(&s->room, 0, s->problem->moments) < 0;
}

static void repair(lns_state *s)
{
    double penalty = s->gap / 64;
    for (int i = 0; overflows(s) && !sbp_budget_is_spent(&s->bnb->budget); i++) {
        if (i % REGIONS_PER_PENALTY == 0)
            penalise_overflow(s, penalty = fmin(1.6 * penalty, 0x1p56));
        search_region(s);
    }
    sbp_bnb_offer(s->bnb, s->arena, s->problem, s->choice);
}

void sbp_lns(int *choice, double *size, sbp_bnb *bnb, sbp_arena *arena, const double *price,
             int64_t bound)
{
    const sbp_loaded *problem = bnb->root;
    int moments = problem->moments;
    sbp_arena *scratch = sbp_arena_child(arena);
    lns_state s = {.bnb = bnb,
                   .arena = scratch,
                   .problem = problem,
                   .price = price,
                   .gap = sbp_gap_scale(problem, bound, bnb->cost),
                   .size = *size > 0 ? *size : FIRST_SIZE,
                   .choice = choice,
                   .room = sbp_room_new(scratch, moments),
                   .region = sbp_region_new(scratch, problem->graph.nodes.count),
                   .paid = SBP_NEW(scratch, double, moments + 1),
                   .unpaid = SBP_NEW(scratch, double, moments + 1),
                   .appeal = SBP_NEW(scratch, double, problem->graph.nodes.count + 1)};
    sbp_total *left = SBP_NEW(scratch, sbp_total, moments);
    sbp_loaded_room(left, problem, choice);
    sbp_room_set(&s.room, left);
    repair(&s);
    for (int step = PRICE_STEPS; step >= 0; step--) {
        int64_t work_to_leave = bnb->budget.left / (step + 1) * step;
        for (int t = 0; t < moments; t++) {
            s.paid[t + 1] = s.paid[t] + price[t] * step / PRICE_STEPS;
            s.unpaid[t + 1] = s.unpaid[t] + price[t] * (PRICE_STEPS - step) / PRICE_STEPS;
        }
        while (bnb->budget.left > work_to_leave && !sbp_budget_is_spent(&bnb->budget))
            pass(&s, work_to_leave);
    }
    *size = s.size;
    sbp_arena_free(scratch);
}
