#include "planner/solver/unconstrained/subproblem.h"

#include <string.h>

sbp_problem sbp_problem_restrict(sbp_arena *arena, const sbp_problem *core,
                                 const sbp_domain *domain)
{
    sbp_problem part = {0};
    for (int u = 0; u < core->nodes.count; u++) {
        int64_t *cost = SBP_NEW(arena, int64_t, domain[u].count);
        for (int i = 0; i < domain[u].count; i++)
            cost[i] = core->nodes.at[u].cost[domain[u].choice[i]];
        *SBP_PUSH(arena, part.nodes) = (sbp_node){.choices = domain[u].count, .cost = cost};
    }
    for (int e = 0; e < core->edges.count; e++) {
        sbp_edge edge = core->edges.at[e];
        for (int side = 0; side < 2; side++) {
            const sbp_domain *kept = &domain[edge.node[side]];
            int *index = SBP_NEW(arena, int, kept->count);
            for (int i = 0; i < kept->count; i++)
                index[i] = edge.index[side][kept->choice[i]];
            edge.index[side] = index;
        }
        *SBP_PUSH(arena, part.edges) = edge;
    }
    return part;
}

sbp_region sbp_region_new(sbp_arena *arena, int nodes)
{
    sbp_region region = {.node = SBP_NEW(arena, int, nodes), .place = SBP_NEW(arena, int, nodes)};
    memset(region.place, -1, (size_t)nodes * sizeof *region.place);
    return region;
}

void sbp_region_add(sbp_region *region, int u)
{
    if (region->place[u] < 0)
        region->node[region->place[u] = region->count++] = u;
}

void sbp_region_clear(sbp_region *region)
{
    while (region->count > 0)
        region->place[region->node[--region->count]] = -1;
}

sbp_problem sbp_region_problem(sbp_arena *arena, const sbp_region *region, int64_t *const *cost,
                               const sbp_problem *core, const sbp_incidence *at, const int *choice)
{
    sbp_problem part = {0};
    for (int own = 0; own < region->count; own++) {
        int u = region->node[own];
        int choices = core->nodes.at[u].choices;
        int64_t *total = cost[own];
        for (int i = at->first[u]; i < at->first[u + 1]; i++) {
            sbp_edge edge = core->edges.at[at->ends[i] / 2];
            int side = at->ends[i] % 2;
            int v = edge.node[!side];
            for (int x = 0; region->place[v] < 0 && x < choices; x++)
                total[x] = sbp_cost_add(total[x], sbp_edge_cost_from(&edge, side, x, choice[v]));
            edge.node[side] = own;
            edge.node[!side] = region->place[v];
            if (region->place[v] > own)
                *SBP_PUSH(arena, part.edges) = edge;
        }
        *SBP_PUSH(arena, part.nodes) = (sbp_node){.choices = choices, .cost = total};
    }
    return part;
}
