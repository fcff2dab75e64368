#include "planner/solver/store.h"

#include <inttypes.h>

#include "planner/solver/unconstrained/minplus.h"

static sbp_status create(sbp_problem **out, sbp_arena *arena, int64_t usage_limit, sbp_error *err)
{
    if (usage_limit < SBP_NO_LIMIT)
        return SBP_BAD_INPUT(err, "the limit on usage is negative; for none, give SBP_NO_LIMIT");
    sbp_store *store = SBP_NEW(arena, sbp_store, 1);
    *store = (sbp_store){.arena = arena,
                         .arrays.arena = arena,
                         .condensed.arena = arena,
                         .usage_limit = usage_limit};
    *out = &store->problem;
    return SBP_OK;
}

sbp_status sbp_problem_create(sbp_problem **out, int64_t usage_limit, sbp_error *err)
{
    SBP_RETURN_CREATED(out, arena, err, create(out, arena, usage_limit, err));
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

/* Maps the choices at one end to the distinct rows or columns, of which `*first` gets the first. */
static const int *find_alike(int *count, int **first, sbp_store *store, sbp_arena *scratch,
                             const sbp_table *table, int side)
{
    const sbp_matrix m = sbp_matrix_from(table, side);
    sbp_map seen = {.arena = scratch};
    int64_t *line = SBP_NEW(scratch, int64_t, m.columns);
    int *index = SBP_NEW(scratch, int, m.rows);
    *first = SBP_NEW(scratch, int, m.rows);
    for (int x = 0; x < m.rows; x++) {
        for (int y = 0; y < m.columns; y++)
            line[y] = sbp_matrix_at(&m, x, y);
        void **earlier = sbp_map_slot(&seen, line, (size_t)m.columns * sizeof *line);
        if (!*earlier) {
            (*first)[*count] = x;
            index[x] = (*count)++;
            *earlier = &index[x];
        }
        index[x] = *(int *)*earlier;
    }
    return sbp_intern(&store->arrays, index, (size_t)m.rows * sizeof *index);
}

/* An edge without its nodes, whose table has no row or column twice. Many choices of an op give an
 * operand the same layout, so this shrinks tables a lot. */
static const sbp_edge *condense(sbp_store *store, const sbp_table *whole)
{
    sbp_arena *scratch = sbp_arena_child(store->arena);
    sbp_edge *edge = SBP_NEW(store->arena, sbp_edge, 1);
    sbp_table table = {0};
    int *first[2];
    for (int side = 0; side < 2; side++)
        edge->index[side] =
            find_alike(&table.size[side], &first[side], store, scratch, whole, side);
    int64_t *cost = SBP_NEW(scratch, int64_t, sbp_table_entries(&table));
    int64_t count = 0;
    for (int i = 0; i < table.size[0]; i++)
        for (int j = 0; j < table.size[1]; j++)
            cost[count++] = whole->cost[(int64_t)first[0][i] * whole->size[1] + first[1][j]];
    table.cost = keep(store, cost, count);
    edge->table = sbp_intern(&store->arrays, &table, sizeof table);
    sbp_arena_free(scratch);
    return edge;
}

sbp_status sbp_store_add_edge(sbp_store *store, const int64_t node[2], const int64_t *cost,
                              int64_t count, sbp_error *err)
{
    int id = store->problem.edges.count;
    sbp_table table = {0};
    SBP_TRY(size_table(&table, &store->problem, node, err));
    if (count != sbp_table_entries(&table))
        return SBP_BAD_INPUT(err,
                             "edge %d has %" PRId64 " costs, but its nodes have %d and %d choices",
                             id, count, table.size[0], table.size[1]);
    table.cost = cost;
    void **known = sbp_map_slot(&store->condensed, &table, sizeof table);
    if (!*known && !(table.cost = capped(store, cost, count)))
        return SBP_BAD_INPUT(err, "edge %d has a negative cost; add one amount to all its costs",
                             id);
    if (!*known)
        *known = (void *)condense(store, &table);
    sbp_edge edge = *(const sbp_edge *)*known;
    edge.node[0] = (int)node[0];
    edge.node[1] = (int)node[1];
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
    int64_t count = cost ? sbp_table_entries(&table) : 0;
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
