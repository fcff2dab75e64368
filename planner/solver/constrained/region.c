#include "planner/solver/constrained/region.h"

#include <stdlib.h>

#include "libsbp/base/random.h"
#include "planner/solver/constrained/prices.h"

void sbp_region_grow(sbp_region *region, const sbp_loaded *problem, int seed, int size,
                     uint64_t key)
{
    enum { FEW = 8 }; /* neighbours */
    const sbp_incidence *at = &problem->at;
    int first = region->count;
    uint64_t draws = 0;
    sbp_region_add(region, seed);
    for (int pass = 0; pass < FEW; pass++)
        for (int next = first; next < region->count && region->count < first + size; next++) {
            int u = region->node[next];
            int degree = at->first[u + 1] - at->first[u];
            for (int i = at->first[u]; i < at->first[u + 1] && region->count < first + size; i++)
                if (sbp_random_uniform(key, draws++) * degree * degree < FEW * FEW * (pass + 1))
                    sbp_region_add(region, sbp_node_at(&problem->graph, at->ends[i] ^ 1));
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

sbp_cutting sbp_region_cut(sbp_arena *arena, const sbp_loaded *problem, const sbp_region *region,
                           const int *choice, const sbp_room *room, const double *sum)
{
    sbp_loaded *part = SBP_NEW(arena, sbp_loaded, 1);
    int *first = SBP_NEW(arena, int, region->count + 1);
    int *own = SBP_NEW(arena, int, region->count);
    int64_t **cost = SBP_NEW(arena, int64_t *, region->count);
    SBP_LIST(sbp_load) loads = {0};
    for (int i = 0; i < region->count; first[++i] = loads.count) {
        int u = region->node[i];
        own[i] = choice[u];
        cost[i] = SBP_NEW(arena, int64_t, problem->graph.nodes.at[u].choices);
        sbp_prices_charge(cost[i], problem, u, sum);
        for (int l = problem->first_load[u]; l < problem->first_load[u + 1]; l++)
            *SBP_PUSH(arena, loads) = problem->loads[l];
    }
    *part = (sbp_loaded){.unit = problem->unit, .first_load = first, .loads = loads.at};
    part->graph = sbp_region_problem(arena, region, cost, &problem->graph, &problem->at, choice);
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
