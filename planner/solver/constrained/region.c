#include "planner/solver/constrained/region.h"

#include <stdlib.h>
#include <string.h>

#include "libsbp/base/random.h"
#include "planner/solver/constrained/prices.h"

sbp_patch sbp_patch_new(sbp_arena *arena, const sbp_loaded *problem)
{
    int nodes = problem->graph.nodes.count;
    sbp_patch patch = {
        .node = SBP_NEW(arena, int, nodes), .count = 0, .place = SBP_NEW(arena, int, nodes)};
    memset(patch.place, -1, (size_t)nodes * sizeof *patch.place);
    return patch;
}

void sbp_patch_clear(sbp_patch *patch)
{
    while (patch->count > 0)
        patch->place[patch->node[--patch->count]] = -1;
}

static void add(sbp_patch *patch, int u)
{
    if (patch->place[u] < 0)
        patch->node[patch->place[u] = patch->count++] = u;
}

void sbp_patch_grow(sbp_patch *patch, const sbp_loaded *problem, int seed, int size, uint64_t key)
{
    enum { FEW = 8 }; /* neighbours */
    const sbp_incidence *at = &problem->at;
    int first = patch->count;
    uint64_t draws = 0;
    add(patch, seed);
    for (int pass = 0; pass < FEW; pass++)
        for (int next = first; next < patch->count && patch->count < first + size; next++) {
            int u = patch->node[next];
            int degree = at->first[u + 1] - at->first[u];
            for (int i = at->first[u]; i < at->first[u + 1] && patch->count < first + size; i++)
                if (sbp_random_uniform(key, draws++) * degree * degree < FEW * FEW * (pass + 1))
                    add(patch, problem->graph.edges.at[at->ends[i] / 2].node[!(at->ends[i] % 2)]);
        }
}

static void cut_graph(sbp_problem *out, sbp_arena *arena, const sbp_loaded *problem,
                      const sbp_patch *patch, const int *choice, const double *sum)
{
    for (int own = 0; own < patch->count; own++) {
        int u = patch->node[own];
        int choices = problem->graph.nodes.at[u].choices;
        int64_t *cost = SBP_NEW(arena, int64_t, choices);
        sbp_prices_charge(cost, problem, u, sum);
        for (int i = problem->at.first[u]; i < problem->at.first[u + 1]; i++) {
            sbp_edge edge = problem->graph.edges.at[problem->at.ends[i] / 2];
            int side = problem->at.ends[i] % 2;
            int v = edge.node[!side];
            for (int x = 0; patch->place[v] < 0 && x < choices; x++)
                cost[x] = sbp_cost_add(cost[x], sbp_edge_cost_from(&edge, side, x, choice[v]));
            edge.node[side] = own;
            edge.node[!side] = patch->place[v];
            if (patch->place[v] > own)
                *SBP_PUSH(arena, out->edges) = edge;
        }
        *SBP_PUSH(arena, out->nodes) = (sbp_node){.choices = choices, .cost = cost};
    }
}

static int ascending(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

static int index_in(const int *sorted, int count, int value)
{
    return (int)((const int *)bsearch(&value, sorted, (size_t)count, sizeof value, ascending) -
                 sorted);
}

/* Numbers the moments anew, by the loads' distinct ends, and gives those. */
static const int *renumber(int *moments, sbp_arena *arena, sbp_load *loads, int count)
{
    int *border = SBP_NEW(arena, int, 2 * (int64_t)count);
    int distinct = 0;
    for (int end = 0; end < 2 * count; end++)
        border[end] = end % 2 ? loads[end / 2].end : loads[end / 2].begin;
    qsort(border, 2 * (size_t)count, sizeof *border, ascending);
    for (int end = 0; end < 2 * count; end++)
        if (end == 0 || border[end] != border[distinct - 1])
            border[distinct++] = border[end];
    for (int l = 0; l < count; l++) {
        loads[l].begin = index_in(border, distinct, loads[l].begin);
        loads[l].end = index_in(border, distinct, loads[l].end);
    }
    *moments = distinct ? distinct - 1 : 0;
    return border;
}

sbp_cutting sbp_patch_cut(sbp_arena *arena, const sbp_loaded *problem, const sbp_patch *patch,
                          const int *choice, const sbp_room *room, const double *sum)
{
    sbp_loaded *part = SBP_NEW(arena, sbp_loaded, 1);
    int *first = SBP_NEW(arena, int, patch->count + 1);
    int *own = SBP_NEW(arena, int, patch->count);
    SBP_LIST(sbp_load) loads = {0};
    for (int i = 0; i < patch->count; first[++i] = loads.count) {
        int u = patch->node[i];
        own[i] = choice[u];
        for (int l = problem->first_load[u]; l < problem->first_load[u + 1]; l++)
            *SBP_PUSH(arena, loads) = problem->loads[l];
    }
    *part = (sbp_loaded){.unit = problem->unit, .first_load = first, .loads = loads.at};
    cut_graph(&part->graph, arena, problem, patch, choice, sum);
    part->at = sbp_problem_incidence(arena, &part->graph);
    const int *border = renumber(&part->moments, arena, loads.at, loads.count);
    sbp_total *spare = SBP_NEW(arena, sbp_total, part->moments);
    sbp_total *owed = SBP_NEW(arena, sbp_total, part->moments);
    part->room = spare;
    sbp_loaded_room(owed, part, own);
    for (int t = 0; t < part->moments; t++) {
        sbp_total left = sbp_room_least(room, border[t], border[t + 1]);
        spare[t] = (left > 0 ? left : 0) - owed[t];
    }
    return (sbp_cutting){.problem = part, .choice = own, .border = border};
}
