/* A relaxation beats every true plan in two ways. It blends a light choice with a heavy one to fill
 * the room exactly, and it lets an undecided node agree with all its neighbours at once. A node's
 * stake adds up both, and it is split by usage or by choice, after the larger. */
#include <math.h>

#include "libsbp/base/random.h"
#include "planner/solver/constrained/prices.h"

/* A node's two likeliest choices, and the price of its usage under its odds. */
typedef struct {
    int choice[2];
    double odds[2]; /* of the first, and of all others */
    double mean, spread;
} doubt;

static double charge_of(const sbp_relaxation *r, int u, int x)
{
    return (double)(r->priced.nodes.at[u].cost[x] - r->problem->graph.nodes.at[u].cost[x]);
}

static doubt doubt_at(const sbp_relaxation *r, int u)
{
    const double *odds = r->odds[u];
    int choices = r->priced.nodes.at[u].choices;
    doubt d = {0};
    double all = 1e-30;
    for (int x = 0; x < choices; x++) {
        all += odds[x];
        d.mean += odds[x] * charge_of(r, u, x);
        if (odds[x] > odds[d.choice[0]])
            d.choice[0] = x;
    }
    d.mean /= all;
    d.choice[1] = !d.choice[0];
    for (int x = 0; x < choices; x++) {
        d.spread += odds[x] / all * fabs(charge_of(r, u, x) - d.mean);
        if (x != d.choice[0] && odds[x] > odds[d.choice[1]])
            d.choice[1] = x;
    }
    d.odds[0] = odds[d.choice[0]] / all;
    d.odds[1] = 1 - d.odds[0];
    return d;
}

/* What the node's edges would cost above the bound, if each end drew its choice alone. */
static double friction(const sbp_relaxation *r, const doubt *all, int u, int64_t gap)
{
    const sbp_loaded *problem = r->problem;
    double sum = 0;
    for (int i = problem->at.first[u]; i < problem->at.first[u + 1]; i++) {
        int e = problem->at.ends[i] / 2;
        const sbp_edge *edge = &problem->graph.edges.at[e];
        const doubt *a = &all[edge->node[0]];
        const doubt *b = &all[edge->node[1]];
        for (int pair = 0; pair < 4; pair++) {
            int64_t left = sbp_trws_remainder(r->trws, e, edge->index[0][a->choice[pair / 2]],
                                              edge->index[1][b->choice[pair % 2]]);
            sum += (double)sbp_max(1, sbp_min(left, gap)) * a->odds[pair / 2] * b->odds[pair % 2];
        }
    }
    return sum;
}

sbp_bisection sbp_bisection_choose(sbp_arena *arena, const sbp_relaxation *r, int64_t gap,
                                   uint64_t key)
{
    const double friction_weight = 0.1; /* neighbours mostly do manage to agree */
    int nodes = r->priced.nodes.count;
    doubt *all = SBP_NEW(arena, doubt, nodes);
    for (int u = 0; u < nodes; u++)
        all[u] = doubt_at(r, u);
    sbp_bisection split = {0};
    double most = -1;
    bool is_by_usage = false;
    for (int u = 0; u < nodes; u++) {
        double on_edges = friction_weight * friction(r, all, u, gap);
        double stake = (all[u].spread + on_edges) * (2 + sbp_random_uniform(key, (uint64_t)u));
        if (stake > most) {
            most = stake;
            split.node = u;
            is_by_usage = 3 * all[u].spread > on_edges;
        }
    }
    const doubt *d = &all[split.node];
    int choices = r->priced.nodes.at[split.node].choices;
    bool is_light = charge_of(r, split.node, d->choice[0]) <= d->mean;
    int first = 0;
    split.is_first = SBP_NEW(arena, bool, choices);
    for (int x = 0; x < choices; x++)
        first += split.is_first[x] = (charge_of(r, split.node, x) <= d->mean) == is_light;
    for (int x = 0; (!is_by_usage || first == choices) && x < choices; x++)
        split.is_first[x] = x == d->choice[0];
    return split;
}
