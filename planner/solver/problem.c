#include "planner/solver/problem.h"

sbp_total sbp_problem_cost(const sbp_problem *problem, const int *choice)
{
    sbp_total total = 0;
    for (int u = 0; u < problem->nodes.count; u++)
        total += problem->nodes.at[u].cost[choice[u]];
    for (int e = 0; e < problem->edges.count; e++) {
        const sbp_edge *edge = &problem->edges.at[e];
        total += sbp_edge_cost(edge, choice[edge->node[0]], choice[edge->node[1]]);
    }
    return total;
}

sbp_incidence sbp_problem_incidence(sbp_arena *arena, const sbp_problem *problem)
{
    int ends = 2 * problem->edges.count;
    sbp_incidence at = {SBP_NEW(arena, int, problem->nodes.count + 2), SBP_NEW(arena, int, ends)};
    for (int end = 0; end < ends; end++)
        at.first[problem->edges.at[end / 2].node[end % 2] + 2]++;
    for (int u = 0; u < problem->nodes.count; u++)
        at.first[u + 2] += at.first[u + 1];
    for (int end = 0; end < ends; end++)
        at.ends[at.first[problem->edges.at[end / 2].node[end % 2] + 1]++] = end;
    return at;
}
