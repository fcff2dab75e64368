#include "planner/solver/store.h"

#include <inttypes.h>

#include "libsbp/mesh.h"

static sbp_status create(sbp_problem **out, sbp_arena *arena, int64_t usage_limit, sbp_error *err)
{
    if (usage_limit < SBP_NO_LIMIT)
        return SBP_BAD_INPUT(err, "the limit on usage is negative; for none, give SBP_NO_LIMIT");
    sbp_store *store = SBP_NEW(arena, sbp_store, 1);
    *store = (sbp_store){.arena = arena, .arrays.arena = arena, .usage_limit = usage_limit};
    *out = &store->problem;
    return SBP_OK;
}

sbp_status sbp_problem_create(sbp_problem **out, int64_t usage_limit, sbp_error *err)
{
    sbp_arena *arena = sbp_arena_create();
    sbp_status status;
    *out = NULL;
    SBP_GUARD(status, arena, err, create(out, arena, usage_limit, err));
    if (status != SBP_OK)
        sbp_arena_free(arena);
    return status;
}

void sbp_problem_free(sbp_problem *problem)
{
    if (problem)
        sbp_arena_free(sbp_store_of(problem)->arena);
}

static const int64_t *keep(sbp_store *store, const int64_t *values, int64_t count)
{
    return values ? sbp_intern(&store->arrays, values, (size_t)count * sizeof *values) : NULL;
}

/* Gives the costs with none above SBP_FORBIDDEN, or NULL if one is negative. */
static const int64_t *capped(sbp_store *store, const int64_t *cost, int64_t count)
{
    int64_t least = 0;
    int64_t most = 0;
    for (int64_t i = 0; i < count; i++) {
        least = sbp_min(least, cost[i]);
        most = sbp_max(most, cost[i]);
    }
    if (least < 0 || most <= SBP_FORBIDDEN)
        return least < 0 ? NULL : cost;
    sbp_arena *scratch = sbp_arena_child(store->arena);
    int64_t *lowered = SBP_NEW(scratch, int64_t, count);
    for (int64_t i = 0; i < count; i++)
        lowered[i] = sbp_min(cost[i], SBP_FORBIDDEN);
    cost = keep(store, lowered, count);
    sbp_arena_free(scratch);
    return cost;
}

sbp_status sbp_store_add_node(sbp_store *store, const sbp_node *node, sbp_error *err)
{
    int id = store->problem.nodes.count;
    if (node->choices < 1 || !node->cost)
        return SBP_BAD_INPUT(err, "node %d has no choices; it needs at least one cost", id);
    if (node->begin > node->end)
        return SBP_BAD_INPUT(err, "node %d ends at %" PRId64 ", before it begins at %" PRId64, id,
                             node->end, node->begin);
    for (int x = 0; node->usage && x < node->choices; x++)
        if (node->usage[x] < 0)
            return SBP_BAD_INPUT(err, "node %d has a negative usage", id);
    sbp_node kept = *node;
    kept.cost = capped(store, node->cost, node->choices);
    if (!kept.cost)
        return SBP_BAD_INPUT(err, "node %d has a negative cost; add one amount to all its costs",
                             id);
    *SBP_PUSH(store->arena, store->problem.nodes) = kept;
    return SBP_OK;
}

static sbp_status size_table(sbp_table *out, const sbp_problem *problem, const int64_t node[2],
                             sbp_error *err)
{
    for (int side = 0; side < 2; side++) {
        if (node[side] < 0 || node[side] >= problem->nodes.count)
            return SBP_BAD_INPUT(err, "edge %d names node %" PRId64 ", but there are %d, from 0 on",
                                 problem->edges.count, node[side], problem->nodes.count);
        out->size[side] = problem->nodes.at[node[side]].choices;
    }
    return SBP_OK;
}

sbp_status sbp_store_add_edge(sbp_store *store, const int64_t node[2], const int64_t *cost,
                              int64_t count, sbp_error *err)
{
    int id = store->problem.edges.count;
    sbp_table table = {0};
    SBP_TRY(size_table(&table, &store->problem, node, err));
    if (count != (int64_t)table.size[0] * table.size[1])
        return SBP_BAD_INPUT(err,
                             "edge %d has %" PRId64 " costs, but its nodes have %d and %d choices",
                             id, count, table.size[0], table.size[1]);
    table.cost = capped(store, cost, count);
    if (!table.cost)
        return SBP_BAD_INPUT(err, "edge %d has a negative cost; add one amount to all its costs",
                             id);
    sbp_edge edge = {{(int)node[0], (int)node[1]},
                     .table = sbp_intern(&store->arrays, &table, sizeof table)};
    *SBP_PUSH(store->arena, store->problem.edges) = edge;
    return SBP_OK;
}

static sbp_status add_node(sbp_store *store, const sbp_node *node, sbp_error *err)
{
    sbp_node kept = *node;
    kept.cost = keep(store, node->cost, sbp_max(0, node->choices));
    kept.usage = keep(store, node->usage, sbp_max(0, node->choices));
    return sbp_store_add_node(store, &kept, err);
}

sbp_status sbp_problem_add_node(sbp_problem *problem, const sbp_node *node, sbp_error *err)
{
    sbp_status status;
    SBP_GUARD(status, sbp_store_of(problem)->arena, err,
              add_node(sbp_store_of(problem), node, err));
    return status;
}

static sbp_status add_edge(sbp_store *store, const int64_t node[2], const int64_t *cost,
                           sbp_error *err)
{
    sbp_table table = {0};
    SBP_TRY(size_table(&table, &store->problem, node, err));
    int64_t count = cost ? (int64_t)table.size[0] * table.size[1] : 0;
    return sbp_store_add_edge(store, node, keep(store, cost, count), count, err);
}

sbp_status sbp_problem_add_edge(sbp_problem *problem, int first, int second, const int64_t *cost,
                                sbp_error *err)
{
    sbp_status status;
    SBP_GUARD(status, sbp_store_of(problem)->arena, err,
              add_edge(sbp_store_of(problem), (int64_t[]){first, second}, cost, err));
    return status;
}
