/* State: a plan, and the room that it leaves at each moment.
 *
 * Recurrence: cut out a few patches of nodes, and search them by branch and bound, within the room
 * that the others leave. Patches grow while those searches finish, and shrink when they do not.
 *
 * On its own, a region would keep all the room that it has, though a far one may have better use
 * for it. So regions first pay the relaxation's prices for their usage, and give up what is worth
 * less. The prices then fall in steps to nothing, and the best uses get the room first.
 *
 * A plan that overflows is mended the same way, with ever higher prices where it does. No step adds
 * to an overflow, so a plan that fits keeps fitting. */
#include "planner/solver/constrained/lns.h"

#include <math.h>

#include "libsbp/mesh.h"
#include "planner/solver/constrained/region.h"

enum {
    REGION_WORK = 50000000, /* some 20 ms */
    FIRST_SIZE = 32,
    LEAST_SIZE = 4,
    MOST_PATCHES = 4,
    PRICE_STEPS = 3,
    REGIONS_A_FINE = 8
};

typedef struct {
    sbp_hunt *hunt;
    sbp_arena *arena;
    const sbp_loaded *problem;
    const double *price;
    double gap; /* the scale of what there is to gain */
    double size;

    int *choice;
    sbp_room room;
    sbp_patch patch;
    /* Running sums. */
    double *paid;   /* of the prices that regions pay */
    double *unpaid; /* of the rest of the relaxation's, from which a region's own start */
    double *appeal; /* of the nodes, as seeds of patches */
} walker;

static int draw_seed(walker *w)
{
    int nodes = w->problem->graph.nodes.count;
    double target = sbp_hunt_draw(w->hunt) * w->appeal[nodes];
    int low = 0;
    for (int high = nodes - 1; low < high;) {
        int middle = low + (high - low) / 2;
        if (w->appeal[middle + 1] <= target)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void move(walker *w, int u, int x)
{
    const sbp_loaded *problem = w->problem;
    for (int l = problem->first_load[u]; l < problem->first_load[u + 1]; l++) {
        const sbp_load *load = &problem->loads[l];
        int64_t freed = load->usage[w->choice[u]] - load->usage[x];
        if (freed)
            sbp_room_add(&w->room, load->begin, load->end, freed);
    }
    w->choice[u] = x;
}

/* Returns whether the search finished. */
static bool search_patch(walker *w)
{
    sbp_arena *scratch = sbp_arena_child(w->arena);
    sbp_cutting cut = sbp_patch_cut(scratch, w->problem, &w->patch, w->choice, &w->room, w->paid);
    sbp_hunt hunt = {.root = cut.problem,
                     .choice = cut.choice,
                     .cost = sbp_loaded_cost(cut.problem, cut.choice),
                     .margin = sbp_max(w->problem->unit, (int64_t)(w->gap * 1e-5)),
                     .budget = sbp_budget_take(&w->hunt->budget, REGION_WORK),
                     .most_bytes = w->hunt->most_bytes,
                     .seed = sbp_hunt_key(w->hunt)};
    double *price = SBP_NEW(scratch, double, cut.problem->moments);
    for (int t = 0; t < cut.problem->moments; t++)
        price[t] = w->unpaid[cut.border[t + 1]] - w->unpaid[cut.border[t]];
    int64_t bound = sbp_branch(&hunt, scratch, NULL, price);
    for (int i = 0; hunt.found && i < w->patch.count; i++)
        move(w, w->patch.node[i], hunt.choice[i]);
    sbp_budget_return(&w->hunt->budget, &hunt.budget);
    sbp_arena_free(scratch);
    return bound >= hunt.cost;
}

/* Returns how many nodes it had. About three searches in four finish. */
static int search_region(walker *w)
{
    int size = (int)(w->size * (0.5 + sbp_hunt_draw(w->hunt)));
    double few = sbp_hunt_draw(w->hunt);
    int patches = 1 + (int)(few * few * MOST_PATCHES);
    for (int p = 0; p < patches; p++) {
        int seed = draw_seed(w);
        sbp_patch_grow(&w->patch, w->problem, seed, size / patches + 1, sbp_hunt_key(w->hunt));
    }
    int count = w->patch.count;
    w->size *= search_patch(w) ? 1.02 : 0.94;
    w->size = fmax(LEAST_SIZE, fmin(w->size, w->problem->graph.nodes.count));
    sbp_patch_clear(&w->patch);
    return count;
}

/* What the plan pays at a node and its edges, above their least. */
static double regret_at(const walker *w, sbp_arena *scratch, int u)
{
    const sbp_loaded *problem = w->problem;
    int choices = problem->graph.nodes.at[u].choices;
    int64_t *cost = SBP_NEW(scratch, int64_t, choices);
    sbp_prices_charge(cost, problem, u, w->paid);
    int64_t regret = 0;
    for (int x = 0; x < choices; x++)
        regret = sbp_max(regret, cost[w->choice[u]] - cost[x]);
    for (int i = problem->at.first[u]; i < problem->at.first[u + 1]; i++) {
        const sbp_edge *edge = &problem->graph.edges.at[problem->at.ends[i] / 2];
        regret += sbp_edge_cost(edge, w->choice[edge->node[0]], w->choice[edge->node[1]]) / 2;
    }
    return (double)regret;
}

/* Searches about as many nodes as there are, most often where the regret is. */
static void pass(walker *w, int64_t work_to_leave)
{
    int nodes = w->problem->graph.nodes.count;
    const sbp_budget *budget = &w->hunt->budget;
    sbp_arena *scratch = sbp_arena_child(w->arena);
    for (int u = 0; u < nodes; u++)
        w->appeal[u + 1] = w->appeal[u] + sqrt(regret_at(w, scratch, u) + w->gap / 10 / nodes);
    sbp_arena_free(scratch);
    for (int seen = 0;
         seen < nodes && budget->left > work_to_leave && !sbp_budget_is_spent(budget);)
        seen += search_region(w);
    sbp_hunt_offer(w->hunt, w->arena, w->problem, w->choice);
}

/* Charges the relaxation's prices, and `fine` for all of the overflow, most where it is worst.
 * Seeds lie where the overflow is held. */
static void fine_overflow(walker *w, double fine)
{
    const sbp_loaded *problem = w->problem;
    sbp_arena *scratch = sbp_arena_child(w->arena);
    sbp_total *left = SBP_NEW(scratch, sbp_total, problem->moments);
    double *over = SBP_NEW(scratch, double, problem->moments + 1);
    double squares = 0;
    sbp_loaded_room(left, problem, w->choice);
    for (int t = 0; t < problem->moments; t++) {
        double lack = left[t] < 0 ? -(double)left[t] : 0;
        over[t + 1] = over[t] + lack;
        squares += lack * lack;
    }
    sbp_prices_add_up(w->paid, w->price, problem->moments);
    for (int t = 0; t <= problem->moments; t++)
        w->paid[t] += fine / squares * over[t];
    for (int u = 0; u < problem->graph.nodes.count; u++) {
        w->appeal[u + 1] = w->appeal[u];
        for (int l = problem->first_load[u]; l < problem->first_load[u + 1]; l++) {
            const sbp_load *load = &problem->loads[l];
            w->appeal[u + 1] +=
                (over[load->end] - over[load->begin]) * (double)load->usage[w->choice[u]];
        }
    }
    sbp_arena_free(scratch);
}

static bool overflows(const walker *w)
{
    return w->problem->moments && sbp_room_least(&w->room, 0, w->problem->moments) < 0;
}

static void mend(walker *w)
{
    double fine = w->gap / 64;
    for (int i = 0; overflows(w) && !sbp_budget_is_spent(&w->hunt->budget); i++) {
        if (i % REGIONS_A_FINE == 0)
            fine_overflow(w, fine = fmin(1.6 * fine, 0x1p56));
        search_region(w);
    }
    sbp_hunt_offer(w->hunt, w->arena, w->problem, w->choice);
}

void sbp_walk(int *choice, double *size, sbp_hunt *hunt, sbp_arena *arena, const double *price,
              int64_t bound)
{
    const sbp_loaded *problem = hunt->root;
    int moments = problem->moments;
    sbp_arena *scratch = sbp_arena_child(arena);
    walker w = {.hunt = hunt,
                .arena = scratch,
                .problem = problem,
                .price = price,
                .gap = sbp_gap_scale(problem, bound, hunt->cost),
                .size = *size > 0 ? *size : FIRST_SIZE,
                .choice = choice,
                .room = sbp_room_new(scratch, moments),
                .patch = sbp_patch_new(scratch, problem),
                .paid = SBP_NEW(scratch, double, moments + 1),
                .unpaid = SBP_NEW(scratch, double, moments + 1),
                .appeal = SBP_NEW(scratch, double, problem->graph.nodes.count + 1)};
    sbp_total *left = SBP_NEW(scratch, sbp_total, moments);
    sbp_loaded_room(left, problem, choice);
    sbp_room_set(&w.room, left);
    mend(&w);
    for (int step = PRICE_STEPS; step >= 0; step--) {
        int64_t work_to_leave = hunt->budget.left / (step + 1) * step;
        for (int t = 0; t < moments; t++) {
            w.paid[t + 1] = w.paid[t] + price[t] * step / PRICE_STEPS;
            w.unpaid[t + 1] = w.unpaid[t] + price[t] * (PRICE_STEPS - step) / PRICE_STEPS;
        }
        while (hunt->budget.left > work_to_leave && !sbp_budget_is_spent(&hunt->budget))
            pass(&w, work_to_leave);
    }
    *size = w.size;
    sbp_arena_free(scratch);
}
