/* Finds the choices that no plan within the limit needs. */
#include "planner/solver/constrained/presolve.h"
#include "planner/solver/constrained/room.h"

typedef struct {
    const sbp_loaded *problem;
    sbp_domain *domain;
    int *stack, height; /* the nodes that have lost choices */
    bool *is_stacked;
} pruner;

sbp_domain *sbp_domains_whole(sbp_arena *arena, const sbp_problem *problem)
{
    sbp_domain *domain = SBP_NEW(arena, sbp_domain, problem->nodes.count);
    for (int u = 0; u < problem->nodes.count; u++) {
        domain[u].choice = SBP_NEW(arena, int, problem->nodes.at[u].choices);
        for (; domain[u].count < problem->nodes.at[u].choices; domain[u].count++)
            domain[u].choice[domain[u].count] = domain[u].count;
    }
    return domain;
}

static bool fits(const sbp_loaded *problem, const sbp_total *most, int u, int x)
{
    for (int l = problem->first_load[u]; l < problem->first_load[u + 1]; l++)
        if (problem->loads[l].usage[x] > most[l])
            return false;
    return problem->graph.nodes.at[u].cost[x] < SBP_FORBIDDEN;
}

/* The most that each load may hold, while all others hold their least. */
static const sbp_total *find_most(const pruner *p, sbp_arena *scratch)
{
    const sbp_loaded *problem = p->problem;
    int nodes = problem->graph.nodes.count;
    sbp_total *most = SBP_NEW(scratch, sbp_total, problem->first_load[nodes]);
    sbp_room room = sbp_room_new(scratch, problem->moments);
    sbp_room_set(&room, problem->room);
    for (int u = 0; u < nodes; u++)
        for (int l = problem->first_load[u]; l < problem->first_load[u + 1]; l++) {
            const sbp_load *load = &problem->loads[l];
            int64_t least = INT64_MAX;
            for (int i = 0; i < p->domain[u].count; i++)
                least = sbp_min(least, load->usage[p->domain[u].choice[i]]);
            most[l] = least;
            if (least)
                sbp_room_add(&room, load->begin, load->end, -most[l]);
        }
    for (int l = 0; l < problem->first_load[nodes]; l++)
        most[l] += sbp_room_least(&room, problem->loads[l].begin, problem->loads[l].end);
    return most;
}

static bool has_partner(const pruner *p, const sbp_edge *edge, int side, int x)
{
    const sbp_domain *other = &p->domain[edge->node[!side]];
    for (int i = 0; i < other->count; i++)
        if (sbp_edge_cost_from(edge, side, x, other->choice[i]) < SBP_FORBIDDEN)
            return true;
    return false;
}

static void revise(pruner *p, int end)
{
    const sbp_edge *edge = &p->problem->graph.edges.at[end / 2];
    int u = edge->node[end % 2];
    sbp_domain *own = &p->domain[u];
    int kept = 0;
    if (edge->node[0] == edge->node[1])
        return;
    for (int i = 0; i < own->count; i++)
        if (has_partner(p, edge, end % 2, own->choice[i]))
            own->choice[kept++] = own->choice[i];
    if (kept < own->count && !p->is_stacked[u]) {
        p->is_stacked[u] = true;
        p->stack[p->height++] = u;
    }
    own->count = kept;
}

bool sbp_prune(sbp_domain *domain, sbp_arena *scratch, const sbp_loaded *problem)
{
    int nodes = problem->graph.nodes.count;
    pruner p = {.problem = problem,
                .domain = domain,
                .stack = SBP_NEW(scratch, int, nodes),
                .height = nodes,
                .is_stacked = SBP_NEW(scratch, bool, nodes)};
    const sbp_total *most = find_most(&p, scratch);
    for (int u = 0; u < nodes; u++) {
        int kept = 0;
        for (int i = 0; i < domain[u].count; i++)
            if (fits(problem, most, u, domain[u].choice[i]))
                domain[u].choice[kept++] = domain[u].choice[i];
        domain[u].count = kept;
        p.stack[u] = u;
        p.is_stacked[u] = true;
    }
    while (p.height > 0) {
        int u = p.stack[--p.height];
        p.is_stacked[u] = false;
        if (domain[u].count == 0)
            return false;
        for (int i = problem->at.first[u]; i < problem->at.first[u + 1]; i++)
            revise(&p, problem->at.ends[i] ^ 1);
    }
    return true;
}
