/* State: a price for each moment, and the messages of the problem with usage so priced.
 *
 * Recurrence: a sweep's bound, less the price of all the room, bounds every plan that fits. Its
 * beliefs give each choice odds, and the odds give the usage to expect at each moment. A price is
 * multiplied up where that overflows and down where it does not. So it takes prices of any size,
 * and of many moments that overflow together, the worst ends up with all of the price.
 *
 * The sweep's own plan would be a poor guide: where choices tie, it is often far from the best. */
#include "planner/solver/constrained/prices.h"

#include <math.h>
#include <string.h>

void sbp_prices_add_up(double *sum, const double *price, int moments)
{
    sum[0] = 0;
    for (int t = 0; t < moments; t++)
        sum[t + 1] = sum[t] + price[t];
}

void sbp_prices_charge(int64_t *cost, const sbp_loaded *problem, int u, const double *sum)
{
    enum { STRIP = 64 };
    const sbp_node *node = &problem->graph.nodes.at[u];
    const double most = 0x1p56 / problem->graph.nodes.count; /* so that no total looks forbidden */
    for (int first = 0; first < node->choices; first += STRIP) {
        int width = (int)sbp_min(STRIP, node->choices - first);
        double charge[STRIP];
        memset(charge, 0, (size_t)width * sizeof *charge);
        for (int l = problem->first_load[u]; l < problem->first_load[u + 1]; l++) {
            const sbp_load *load = &problem->loads[l];
            double price = sum[load->end] - sum[load->begin];
            for (int x = 0; price > 0 && x < width; x++)
                charge[x] += price * (double)load->usage[first + x];
        }
        for (int x = 0; x < width; x++)
            cost[first + x] =
                sbp_cost_add(node->cost[first + x], (int64_t)(charge[x] < most ? charge[x] : most));
    }
}

const double *sbp_prices_inherit(sbp_arena *arena, const sbp_loaded *problem,
                                 const sbp_loaded *ancestor, const double *price)
{
    if (problem == ancestor || !price)
        return price;
    price = sbp_prices_inherit(arena, problem->parent, ancestor, price);
    double *own = SBP_NEW(arena, double, problem->moments);
    for (int t = 0; t < problem->parent->moments; t++)
        if (problem->moment_of[t] >= 0)
            own[problem->moment_of[t]] += price[t];
    return own;
}

sbp_relaxation *sbp_relaxation_new(sbp_arena *arena, const sbp_loaded *problem, const double *price)
{
    enum { PER_MOMENT = 30, PER_CHOICE = 2 };
    int moments = problem->moments;
    int nodes = problem->graph.nodes.count;
    sbp_relaxation *r = SBP_NEW(arena, sbp_relaxation, 1);
    *r = (sbp_relaxation){.arena = arena,
                          .problem = problem,
                          .price = SBP_NEW(arena, double, moments),
                          .sum = SBP_NEW(arena, double, moments + 1),
                          .priced = problem->graph,
                          .work = (int64_t)PER_MOMENT * moments,
                          .choice = SBP_NEW(arena, int, nodes),
                          .odds = SBP_NEW(arena, double *, nodes),
                          .lack = SBP_NEW(arena, double, moments),
                          .rise = SBP_NEW(arena, double, moments + 1)};
    if (price)
        memcpy(r->price, price, (size_t)moments * sizeof *price);
    r->priced.nodes.at = SBP_COPY(arena, r->priced.nodes.at, nodes);
    int64_t most = 0;
    for (int u = 0; u < nodes; u++) {
        sbp_node *node = &r->priced.nodes.at[u];
        node->cost = SBP_NEW(arena, int64_t, node->choices);
        r->odds[u] = SBP_NEW(arena, double, node->choices);
        r->work += (int64_t)PER_CHOICE * (node->choices + 8) *
                   (4 + problem->first_load[u + 1] - problem->first_load[u]);
        most = sbp_max(most, node->choices);
    }
    r->weight = SBP_NEW(arena, double, most);
    r->trws = sbp_trws_new(arena, &r->priced);
    r->work += sbp_trws_work(r->trws);
    return r;
}

/* About exp(-x), in arithmetic that rounds alike on every processor. */
static double decay(double x)
{
    double root = x < 16 ? 1 - x / 16 : 0;
    for (int i = 0; i < 4; i++)
        root *= root;
    return root;
}

/* Adds node u's expected usage to `rise`. Beliefs within `heat` of the best have like odds. */
static void expect_usage(sbp_relaxation *r, int u, double heat)
{
    const sbp_loaded *problem = r->problem;
    const int64_t *share = sbp_trws_shares(r->trws)[u];
    int choices = problem->graph.nodes.at[u].choices;
    double all = 0;
    for (int x = 0; x < choices; x++)
        all += r->weight[x] = decay((double)share[x] / heat);
    for (int x = 0; x < choices; x++) {
        double odds = r->weight[x] / all;
        r->odds[u][x] += (odds - r->odds[u][x]) / 8;
        for (int l = problem->first_load[u]; odds > 1e-4 && l < problem->first_load[u + 1]; l++) {
            const sbp_load *load = &problem->loads[l];
            r->rise[load->begin] += odds * (double)load->usage[x];
            r->rise[load->end] -= odds * (double)load->usage[x];
        }
    }
}

/* Moments that overflow get at least a small part of the gap between them, so that none has to
 * climb from nothing. */
static void move_prices(sbp_relaxation *r, double rate, double gap)
{
    const sbp_loaded *problem = r->problem;
    memset(r->rise, 0, (size_t)problem->moments * sizeof *r->rise);
    for (int u = 0; u < problem->graph.nodes.count; u++)
        expect_usage(r, u, gap * rate / 2 / problem->graph.nodes.count);
    double held = 0;
    double overflow = 0;
    for (int t = 0; t < problem->moments; t++) {
        held += r->rise[t];
        double lack = held / ((double)problem->room[t] + 1) - 1;
        r->lack[t] += ((lack < 1 ? lack : 1) - r->lack[t]) / 2;
        overflow += r->lack[t] > 0 ? r->lack[t] : 0;
    }
    for (int t = 0; t < problem->moments; t++) {
        double room = (double)problem->room[t] + 1;
        double push = rate * r->lack[t];
        double price = push > 0 ? r->price[t] * (1 + push) : r->price[t] / (1 - push);
        double least = push > 0 ? gap / 32 * push / overflow / room : 0;
        if (price < least)
            price = least;
        r->price[t] = price * room < 1e-6 * gap / problem->moments ? 0 : fmin(price, 0x1p56 / room);
    }
}

static int64_t sweep(sbp_relaxation *r)
{
    const sbp_loaded *problem = r->problem;
    sbp_prices_add_up(r->sum, r->price, problem->moments);
    for (int u = 0; u < r->priced.nodes.count; u++)
        sbp_prices_charge((int64_t *)r->priced.nodes.at[u].cost, problem, u, r->sum);
    int64_t bound = sbp_trws_sweep(r->trws, r->choice);
    double refund = 0;
    for (int t = 0; t < problem->moments; t++)
        refund += (r->sum[t + 1] - r->sum[t]) * (double)problem->room[t];
    refund = ceil(refund * (1 + 0x1p-50 * (problem->moments + 4))); /* covers all rounding */
    return bound == SBP_FORBIDDEN ? bound
                                  : bound + problem->constant - (int64_t)fmin(refund, 0x1p61);
}

double sbp_gap_scale(const sbp_loaded *problem, int64_t bound, int64_t cost)
{
    double gap = (double)(cost - bound);
    return fmax(fmin(gap, bound > 0 ? (double)bound / 4 : gap), (double)problem->unit);
}

void sbp_relaxation_step(sbp_relaxation *r, double rate, int64_t cost)
{
    enum { FIRST_PUSH = 4 };
    if (r->sweeps > 0)
        move_prices(r, rate, sbp_gap_scale(r->problem, r->bound, cost));
    if (r->sweeps >= FIRST_PUSH && r->sweeps % 2 == 0)
        sbp_trws_push(r->trws, r->arena);
    r->bound = sweep(r);
    r->sweeps++;
}

const sbp_loaded *sbp_relaxation_narrow(sbp_arena *arena, sbp_relaxation *r, int64_t cost)
{
    sbp_loaded *narrow = sbp_copy(arena, r->problem, sizeof *narrow);
    sbp_trws_excess(r->trws);
    narrow->graph = sbp_trws_apply(&narrow->constant, arena, r->trws, &r->problem->graph,
                                   sbp_min(cost - r->bound, SBP_FORBIDDEN / 2));
    return narrow;
}
