/* Solving under a limit by Lagrangian relaxation, with one price for all usage.
 *
 * State: two plans, one above the limit and one within it, each the best at some price of usage.
 *
 * Recurrence: solve at the price at which the two cost the same, and replace the one on the
 * result's side. The priced bound, less the price of the limit, bounds every plan that fits.
 * Identical layers all flip at one price, so no price gives a plan that fills the limit. The two
 * are therefore mixed: each connected region in which they differ can be taken from either,
 * whatever the others do, which is a knapsack.
 *
 * The usage that is priced is the mean over the times at which some plan was seen to overflow, and
 * a plan is within the limit if it is at each of them. The gap closes when the regions are small
 * against the limit, and those times overflow alike. */
#include <math.h>
#include <stdlib.h>

#include "planner/solver/solve.h"
#include "planner/solver/unconstrained/unconstrained.h"

enum { MOST_ROUNDS = 8, MOST_TIMES = 256 };

typedef struct {
    int *choice;
    sbp_total cost;
    double usage; /* as it is priced */
    bool fits;    /* at all the times */
} point;

typedef struct {
    sbp_arena *arena;
    const sbp_problem *problem;
    sbp_effort effort;
    sbp_incidence at;
    int times;
    int64_t time[MOST_TIMES];
    int *live; /* of each node: at how many of those times */
    sbp_solution best;
} lagrangian;

static double usage_of(const lagrangian *s, int u, int choice)
{
    return s->live[u] ? (double)s->problem->nodes.at[u].usage[choice] * s->live[u] / s->times : 0;
}

static bool is_live(const sbp_node *node, int64_t time)
{
    return node->usage && node->begin <= time && time < node->end;
}

/* Adds the times at which the plan overflows. False if none is new. */
static bool add_times(lagrangian *s, const int *choice)
{
    sbp_peaks peaks = sbp_problem_peaks(s->arena, s->problem, choice);
    int known = s->times;
    for (int p = 0;
         p < peaks.count && peaks.at[p].usage > s->problem->usage_limit && s->times < MOST_TIMES;
         p++) {
        int t = 0;
        while (t < known && s->time[t] != peaks.at[p].time)
            t++;
        if (t < known)
            continue;
        s->time[s->times++] = peaks.at[p].time;
        for (int u = 0; u < s->problem->nodes.count; u++)
            s->live[u] += is_live(&s->problem->nodes.at[u], peaks.at[p].time);
    }
    return s->times > known;
}

/* Takes from the room at each time what node `u` uses under `choice`, or with a `sign` of -1 gives
 * it back. */
static void occupy(sbp_total *room, const lagrangian *s, int u, int choice, int sign)
{
    const sbp_node *node = &s->problem->nodes.at[u];
    for (int t = 0, left = s->live[u]; left > 0 && t < s->times; t++)
        if (is_live(node, s->time[t])) {
            room[t] -= (sbp_total)sign * node->usage[choice];
            left--;
        }
}

static void find_room(sbp_total *room, const lagrangian *s, const int *choice)
{
    for (int t = 0; t < s->times; t++)
        room[t] = s->problem->usage_limit;
    for (int u = 0; u < s->problem->nodes.count; u++)
        occupy(room, s, u, choice[u], 1);
}

static bool has_room(const sbp_total *room, const lagrangian *s)
{
    bool has = true;
    for (int t = 0; t < s->times; t++)
        has &= room[t] >= 0;
    return has;
}

static point point_of(const lagrangian *s, int *choice)
{
    point p = {.choice = choice, .cost = sbp_problem_cost(s->problem, choice)};
    for (int u = 0; u < s->problem->nodes.count; u++)
        p.usage += usage_of(s, u, choice[u]);
    sbp_total room[MOST_TIMES];
    find_room(room, s, choice);
    p.fits = has_room(room, s);
    return p;
}

static point solve_at(lagrangian *s, double price)
{
    sbp_arena *scratch = sbp_arena_child(s->arena);
    const sbp_problem priced = sbp_problem_priced(scratch, s->problem, price / s->times, s->live);
    sbp_solution solution = sbp_solve_unconstrained(s->arena, &priced, s->effort, NULL);
    sbp_arena_free(scratch);
    sbp_total bound = solution.lower_bound -
                      (sbp_total)ceil(price * (double)s->problem->usage_limit * (1 + 1e-12));
    if (bound > s->best.lower_bound) {
        s->best.lower_bound = bound;
        s->best.price = price;
    }
    sbp_solution_offer(&s->best, s->arena, s->problem, solution.choice);
    return point_of(s, solution.choice);
}

/* What changes when a region is taken from the plan above the limit. */
typedef struct {
    int first, count; /* among the members */
    double saving, usage;
} region_swap;

static void grow_region(region_swap *r, int *member, bool *seen, const lagrangian *s,
                        const int *within, const int *above)
{
    const sbp_problem *problem = s->problem;
    for (int i = r->first; i < r->first + r->count; i++) {
        int u = member[i];
        r->saving +=
            (double)(problem->nodes.at[u].cost[within[u]] - problem->nodes.at[u].cost[above[u]]);
        r->usage += usage_of(s, u, above[u]) - usage_of(s, u, within[u]);
        for (int e = s->at.first[u]; e < s->at.first[u + 1]; e++) {
            const sbp_edge *edge = &problem->edges.at[s->at.ends[e] / 2];
            int side = s->at.ends[e] % 2;
            int v = edge->node[!side];
            if (within[v] == above[v] || side == 0) /* an inner edge counts once */
                r->saving += (double)(sbp_edge_cost_from(edge, side, within[u], within[v]) -
                                      sbp_edge_cost_from(edge, side, above[u], above[v]));
            if (within[v] != above[v] && !seen[v]) {
                seen[v] = true;
                member[r->first + r->count++] = v;
            }
        }
    }
}

static int by_saving_for_usage(const void *left, const void *right)
{
    const region_swap *a = left;
    const region_swap *b = right;
    double first = a->saving / fmax(a->usage, 1e-3);
    double second = b->saving / fmax(b->usage, 1e-3);
    return first != second ? (first < second) - (first > second) : a->first - b->first;
}

static void take_region(int *choice, sbp_total *room, const lagrangian *s, const int *member,
                        int count, const int *from)
{
    for (int i = 0; i < count; i++) {
        int u = member[i];
        occupy(room, s, u, choice[u], -1);
        occupy(room, s, u, choice[u] = from[u], 1);
    }
}

static void mix(lagrangian *s, const point *within, const point *above)
{
    int nodes = s->problem->nodes.count;
    sbp_arena *scratch = sbp_arena_child(s->arena);
    region_swap *regions = SBP_NEW(scratch, region_swap, nodes);
    int *member = SBP_NEW(scratch, int, nodes);
    bool *seen = SBP_NEW(scratch, bool, nodes);
    int count = 0;
    for (int u = 0, used = 0; u < nodes; u++)
        if (within->choice[u] != above->choice[u] && !seen[u]) {
            seen[member[used] = u] = true;
            regions[count] = (region_swap){.first = used, .count = 1};
            grow_region(&regions[count], member, seen, s, within->choice, above->choice);
            used += regions[count++].count;
        }
    qsort(regions, (size_t)count, sizeof *regions, by_saving_for_usage);
    int *choice = SBP_COPY(scratch, within->choice, nodes);
    sbp_total room[MOST_TIMES];
    find_room(room, s, choice);
    for (const region_swap *r = regions; r < regions + count; r++) {
        if (r->saving > 0)
            take_region(choice, room, s, member + r->first, r->count, above->choice);
        if (!has_room(room, s))
            take_region(choice, room, s, member + r->first, r->count, within->choice);
    }
    sbp_solution_offer(&s->best, s->arena, s->problem, choice);
    sbp_arena_free(scratch);
}

static bool is_settled(const lagrangian *s)
{
    return sbp_solution_suffices(&s->best, s->problem, s->effort);
}

/* Returns the last plan on the limit's lower side; it has no choices if there is none. */
static point search_prices(lagrangian *s, point above)
{
    double limit = (double)s->problem->usage_limit;
    double least = 0;
    double most = 1;
    for (int u = 0; u < s->problem->nodes.count; u++) {
        double low = INFINITY;
        double high = 0;
        for (int x = 0; x < s->problem->nodes.at[u].choices; x++) {
            low = fmin(low, usage_of(s, u, x));
            high = fmax(high, usage_of(s, u, x));
        }
        least += low;
        most += high;
    }
    const double dearest = 1e16 / most; /* so that totals stay exact */
    point within = {0};
    double price = least > limit ? dearest
                   : s->effort.price > 0
                       ? s->effort.price
                       : fmax((double)above.cost, 1) / 64 / fmax(above.usage - limit, 1);
    for (int i = 0; i < s->effort.prices && !is_settled(s); i++) {
        point found = solve_at(s, price = fmin(price, dearest));
        if (within.choice ? found.usage >= above.usage || found.usage <= within.usage
                          : !found.fits && price == dearest)
            break;
        if (found.fits)
            within = found;
        else
            above = found;
        if (within.choice)
            mix(s, &within, &above);
        price = within.choice
                    ? fmax(0, (double)(within.cost - above.cost)) / (above.usage - within.usage)
                    : price * (2 << sbp_min(2 * (int64_t)i, 5));
    }
    return within;
}

sbp_solution sbp_solve_lagrangian(sbp_arena *arena, const sbp_problem *problem, sbp_effort effort,
                                  sbp_solution fastest)
{
    effort.products = NULL; /* no price comes twice */
    sbp_arena *scratch = sbp_arena_child(arena);
    lagrangian s = {.arena = scratch,
                    .problem = problem,
                    .effort = effort,
                    .at = sbp_problem_incidence(scratch, problem),
                    .live = SBP_NEW(scratch, int, problem->nodes.count),
                    .best = fastest};
    int *first = SBP_COPY(scratch, fastest.choice, problem->nodes.count);
    const int *last = first;
    for (int round = 0; round < MOST_ROUNDS && last && !is_settled(&s) && add_times(&s, last);
         round++) {
        point above = point_of(&s, first);
        last = search_prices(&s, above).choice;
        if (s.times > 1 && s.best.usage <= problem->usage_limit) /* some times have room to spare */
            mix(&s, &(point){.choice = s.best.choice}, &above);
    }
    sbp_arena_free(scratch);
    return s.best;
}
