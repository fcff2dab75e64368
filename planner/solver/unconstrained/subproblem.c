#include "planner/solver/unconstrained/subproblem.h"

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

sbp_region sbp_problem_region(sbp_arena *arena, const sbp_problem *core, const sbp_incidence *at,
                              const int *choice, int seed, int size, int *place)
{
    sbp_region region = {.original = SBP_NEW(arena, int, size)};
    int count = 1;
    region.original[0] = seed;
    place[seed] = 0;
    for (int next = 0; next < count; next++) {
        int u = region.original[next];
        const sbp_node *node = &core->nodes.at[u];
        int64_t *cost = sbp_copy(arena, node->cost, (size_t)node->choices * sizeof *cost);
        for (int i = at->first[u]; i < at->first[u + 1]; i++) {
            sbp_edge edge = core->edges.at[at->ends[i] / 2];
            int side = at->ends[i] % 2;
            int v = edge.node[!side];
            if (place[v] < 0 && count < size) {
                place[v] = count;
                region.original[count++] = v;
            }
            if (place[v] < 0) {
                for (int x = 0; x < node->choices; x++)
                    cost[x] = sbp_cost_add(cost[x], sbp_edge_cost_from(&edge, side, x, choice[v]));
            } else if (place[v] > next) {
                edge.node[side] = next;
                edge.node[!side] = place[v];
                *SBP_PUSH(arena, region.problem.edges) = edge;
            }
        }
        *SBP_PUSH(arena, region.problem.nodes) = (sbp_node){.choices = node->choices, .cost = cost};
    }
    for (int i = 0; i < count; i++)
        place[region.original[i]] = -1;
    return region;
}
