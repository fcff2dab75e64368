#include "planner/solver/unconstrained/tables.h"

#include "planner/solver/unconstrained/minplus.h"

enum { IDENTITY, CLASSES, PAIRS, SUBTABLE, MERGED, ABSORBED, BRIDGED }; /* kinds of memo */

/* The memo's place for an operation on these pointers and numbers. */
#define MEMO(tables, ...)                                                                          \
    sbp_map_slot(&(tables)->memo, (const uintptr_t[]){__VA_ARGS__},                                \
                 sizeof((uintptr_t[]){__VA_ARGS__}))
#define ID(value) ((uintptr_t)(value))

sbp_tables sbp_tables_in(sbp_arena *arena)
{
    return (sbp_tables){.arena = arena, .vectors.arena = arena, .memo.arena = arena};
}

const int64_t *sbp_tables_intern(sbp_tables *tables, const int64_t *cost, int choices)
{
    return sbp_intern(&tables->vectors, cost, (size_t)choices * sizeof *cost);
}

static const int *intern_index(sbp_tables *tables, const int *index, int count)
{
    return sbp_intern(&tables->vectors, index, (size_t)count * sizeof *index);
}

static const int *identity(sbp_tables *tables, int count)
{
    void **known = MEMO(tables, IDENTITY, ID(count));
    if (!*known) {
        int *index = SBP_NEW(tables->arena, int, count);
        for (int x = 0; x < count; x++)
            index[x] = x;
        *known = (void *)intern_index(tables, index, count);
    }
    return *known;
}

/* A node's choices, grouped by what one or two maps make of them. */
typedef struct {
    int count;
    const int *index;     /* choice -> class */
    const int *source[2]; /* class -> the value of each map */
} classes;

static const classes *classes_of(sbp_tables *tables, const int *map, int choices, int extent)
{
    void **known = MEMO(tables, CLASSES, ID(map), ID(choices));
    if (*known)
        return *known;
    const int *interned = map ? intern_index(tables, map, choices) : identity(tables, choices);
    if (!map || interned != map)
        return *known = (void *)classes_of(tables, interned, choices, extent);
    int *class_of = SBP_NEW(tables->arena, int, extent);
    int *used = SBP_NEW(tables->arena, int, choices);
    int *index = SBP_NEW(tables->arena, int, choices);
    classes *found = *known = SBP_NEW(tables->arena, classes, 1);
    for (int x = 0; x < choices; x++)
        class_of[map[x]] = 1;
    for (int value = 0; value < extent; value++)
        if (class_of[value]) {
            used[found->count] = value;
            class_of[value] = found->count++;
        }
    for (int x = 0; x < choices; x++)
        index[x] = class_of[map[x]];
    found->index = intern_index(tables, index, choices);
    found->source[0] = intern_index(tables, used, found->count);
    return found;
}

static const classes *pairs_of(sbp_tables *tables, const int *first, const int *second, int choices)
{
    void **known = MEMO(tables, PAIRS, ID(first), ID(second));
    if (*known)
        return *known;
    sbp_map seen = {.arena = sbp_arena_child(tables->arena)};
    int *index = SBP_NEW(seen.arena, int, choices);
    int *source[2] = {SBP_NEW(tables->arena, int, choices), SBP_NEW(tables->arena, int, choices)};
    classes *found = *known = SBP_NEW(tables->arena, classes, 1);
    for (int x = 0; x < choices; x++) {
        void **earlier = sbp_map_slot(&seen, (int[]){first[x], second[x]}, 2 * sizeof(int));
        if (!*earlier) {
            source[0][found->count] = first[x];
            source[1][found->count] = second[x];
            index[x] = found->count++;
            *earlier = &index[x];
        }
        index[x] = *(int *)*earlier;
    }
    found->index = intern_index(tables, index, choices);
    found->source[0] = source[0];
    found->source[1] = source[1];
    sbp_arena_free(seen.arena);
    return found;
}

static int64_t *new_table(void **out, sbp_tables *tables, int64_t rows, int64_t columns)
{
    int64_t *cost = SBP_NEW(tables->arena, int64_t, rows * columns);
    *out =
        sbp_copy(tables->arena, &(sbp_table){{(int)rows, (int)columns}, cost}, sizeof(sbp_table));
    tables->work += rows * columns;
    tables->entries += rows * columns;
    return cost;
}

/* Adds the entries of `m` that the classes' source `which` picks. */
static void add_entries(int64_t *cost, const sbp_matrix *m, const classes *rows,
                        const classes *columns, int which)
{
    for (int i = 0; i < rows->count; i++)
        for (int j = 0; j < columns->count; j++, cost++)
            *cost = sbp_cost_add(
                *cost, sbp_matrix_at(m, rows->source[which][i], columns->source[which][j]));
}

sbp_edge sbp_tables_compact(sbp_tables *tables, const sbp_edge *edge, const int choices[2])
{
    const classes *rows = classes_of(tables, edge->index[0], choices[0], edge->table->size[0]);
    const classes *columns = classes_of(tables, edge->index[1], choices[1], edge->table->size[1]);
    sbp_edge compact = {.node = {edge->node[0], edge->node[1]},
                        .table = edge->table,
                        .index = {rows->index, columns->index}};
    if (rows->count == edge->table->size[0] && columns->count == edge->table->size[1])
        return compact;
    void **known =
        MEMO(tables, SUBTABLE, ID(edge->table), ID(rows->source[0]), ID(columns->source[0]));
    if (!*known) {
        sbp_matrix whole = sbp_matrix_from(edge->table, 0);
        add_entries(new_table(known, tables, rows->count, columns->count), &whole, rows, columns,
                    0);
    }
    compact.table = *known;
    return compact;
}

sbp_edge sbp_tables_merge(sbp_tables *tables, const sbp_edge *a, const sbp_edge *b,
                          const int choices[2])
{
    int flip = a->node[0] != b->node[0];
    const classes *rows = pairs_of(tables, a->index[0], b->index[flip], choices[0]);
    const classes *columns = pairs_of(tables, a->index[1], b->index[!flip], choices[1]);
    void **known =
        MEMO(tables, MERGED, ID(a->table), ID(b->table), ID(flip), ID(rows), ID(columns));
    if (!*known) {
        int64_t *cost = new_table(known, tables, rows->count, columns->count);
        sbp_matrix parts[2] = {sbp_matrix_from(a->table, 0), sbp_matrix_from(b->table, flip)};
        for (int which = 0; which < 2; which++)
            add_entries(cost, &parts[which], rows, columns, which);
    }
    return (sbp_edge){
        .node = {a->node[0], a->node[1]}, .table = *known, .index = {rows->index, columns->index}};
}

static void fill_forbidden(int64_t *cost, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        cost[i] = SBP_FORBIDDEN;
}

const int64_t *sbp_tables_absorb(sbp_tables *tables, const sbp_edge *edge, int side,
                                 const sbp_node *from, const sbp_node *to)
{
    const int *own = edge->index[side];
    const int *other = edge->index[!side];
    void **known = MEMO(tables, ABSORBED, ID(edge->table), ID(side), ID(own), ID(other),
                        ID(from->cost), ID(to->cost));
    if (*known)
        return *known;
    const int *size = edge->table->size;
    int64_t *least = SBP_NEW(tables->arena, int64_t, size[0] + size[1] + to->choices);
    int64_t *message = least + size[side];
    int64_t *cost = message + size[!side];
    fill_forbidden(least, size[side]);
    for (int x = 0; x < from->choices; x++)
        least[own[x]] = sbp_min(least[own[x]], from->cost ? from->cost[x] : 0);
    sbp_minplus_send(message, least, edge->table, side);
    for (int y = 0; y < to->choices; y++)
        cost[y] = sbp_cost_add(to->cost[y], message[other[y]]);
    tables->work += (int64_t)size[0] * size[1];
    *known = (void *)sbp_tables_intern(tables, cost, to->choices);
    return *known;
}

/* The work of going from a's far end through the middle node's choices, and then through b. */
static int64_t one_way_work(const sbp_edge *a, const sbp_edge *b, int id, int choices)
{
    int64_t far = a->table->size[a->node[0] == id];
    return far * (choices + sbp_table_entries(b->table));
}

int64_t sbp_tables_bridge_work(const sbp_edge *a, const sbp_edge *b, int id, int choices)
{
    return sbp_min(one_way_work(a, b, id, choices), one_way_work(b, a, id, choices));
}

sbp_edge sbp_tables_bridge(sbp_tables *tables, const sbp_edge *a, const sbp_edge *b, int id,
                           const sbp_node *middle)
{
    if (one_way_work(b, a, id, middle->choices) < one_way_work(a, b, id, middle->choices))
        return sbp_tables_bridge(tables, b, a, id, middle);
    int a_side = a->node[1] == id;
    int b_side = b->node[1] == id;
    const int *in = a->index[a_side];
    const int *out = b->index[b_side];
    void **known = MEMO(tables, BRIDGED, ID(a->table), ID(a_side), ID(in), ID(middle->cost),
                        ID(out), ID(b_side), ID(b->table));
    if (!*known) {
        sbp_matrix left = sbp_matrix_from(a->table, !a_side);
        sbp_matrix right = sbp_matrix_from(b->table, b_side);
        sbp_arena *scratch = sbp_arena_child(tables->arena);
        int64_t *through = SBP_NEW(scratch, int64_t, left.rows * right.rows);
        fill_forbidden(through, left.rows * right.rows);
        for (int64_t i = 0; i < left.rows; i++) {
            int64_t *row = through + i * right.rows;
            for (int x = 0; x < middle->choices; x++)
                row[out[x]] =
                    sbp_min(row[out[x]], sbp_matrix_at(&left, i, in[x]) + middle->cost[x]);
        }
        sbp_minplus_product(new_table(known, tables, left.rows, right.columns), through, left.rows,
                            &right, scratch);
        tables->work += one_way_work(a, b, id, middle->choices);
        sbp_arena_free(scratch);
    }
    return (sbp_edge){.node = {a->node[!a_side], b->node[!b_side]},
                      .table = *known,
                      .index = {a->index[!a_side], b->index[!b_side]}};
}
