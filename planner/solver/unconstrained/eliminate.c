/* State: a graph with a cost vector on each node and a table on each edge.
 *
 * Recurrence: a node v with neighbours a and b leaves an edge
 *     T(a, b) = min over x of A(a, x) + cost(x) + B(x, b),
 * which is added to an edge that a and b may have already. With one neighbour it leaves a vector,
 * and with none a constant. A node with one choice is absorbed by all its neighbours.
 *
 * Each removal is exact, and takes time cubic in the number of choices. Chains, trees and
 * series-parallel graphs vanish altogether. Cheap removals go first: that keeps tables small, and
 * treats repeated layers alike, so that their products are found in the memo. */
#include "planner/solver/unconstrained/eliminate.h"

#include "planner/solver/unconstrained/tables.h"

typedef struct sbp_removal {
    int id, degree;
    sbp_node node;
    sbp_edge edge[2];
} removal;

typedef struct {
    sbp_node node;
    SBP_LIST(int) edges; /* may hold dead ones */
    int degree;
    bool removed, queued, stays;
} vertex;

typedef struct {
    sbp_arena *arena;
    sbp_tables *tables;
    vertex *vertices;
    SBP_LIST(sbp_edge) edges; /* a dead one has no table */
    SBP_LIST(int) queue;
    sbp_reduction result;
} graph;

static void drop_dead_edges(const graph *g, vertex *v)
{
    int kept = 0;
    for (int i = 0; i < v->edges.count; i++)
        if (g->edges.at[v->edges.at[i]].table)
            v->edges.at[kept++] = v->edges.at[i];
    v->edges.count = kept;
}

static sbp_edge *edge_between(graph *g, int a, int b)
{
    if (g->vertices[b].degree < g->vertices[a].degree)
        return edge_between(g, b, a);
    vertex *v = &g->vertices[a];
    drop_dead_edges(g, v);
    for (int i = 0; i < v->edges.count; i++) {
        sbp_edge *edge = &g->edges.at[v->edges.at[i]];
        if (edge->node[0] == b || edge->node[1] == b)
            return edge;
    }
    return NULL;
}

static void connect(graph *g, const sbp_edge *edge)
{
    sbp_edge *parallel = edge_between(g, edge->node[0], edge->node[1]);
    if (parallel) {
        int choices[2] = {g->vertices[parallel->node[0]].node.choices,
                          g->vertices[parallel->node[1]].node.choices};
        *parallel = sbp_tables_merge(g->tables, parallel, edge, choices);
        return;
    }
    for (int side = 0; side < 2; side++) {
        vertex *v = &g->vertices[edge->node[side]];
        *SBP_PUSH(g->arena, v->edges) = g->edges.count;
        v->degree++;
    }
    *SBP_PUSH(g->arena, g->edges) = *edge;
}

static void absorb_loop(graph *g, const sbp_edge *edge)
{
    sbp_node *node = &g->vertices[edge->node[0]].node;
    int64_t *cost = SBP_NEW(g->arena, int64_t, node->choices);
    for (int x = 0; x < node->choices; x++)
        cost[x] = sbp_cost_add(node->cost[x], sbp_edge_cost(edge, x, x));
    node->cost = sbp_tables_intern(g->tables, cost, node->choices);
}

static void load(graph *g, const sbp_problem *problem)
{
    sbp_map interned = {.arena = g->arena}; /* by address, which is quicker than by content */
    g->vertices = SBP_NEW(g->arena, vertex, problem->nodes.count);
    for (int u = 0; u < problem->nodes.count; u++) {
        const sbp_node *node = &problem->nodes.at[u];
        g->vertices[u].stays = problem->usage_limit && sbp_node_holds_something(node);
        g->vertices[u].node = *node;
        void **known =
            sbp_map_slot(&interned, (const intptr_t[]){(intptr_t)node->cost, node->choices},
                         2 * sizeof(intptr_t));
        if (!*known)
            *known = (void *)sbp_tables_intern(g->tables, node->cost, node->choices);
        g->vertices[u].node.cost = *known;
    }
    for (int e = 0; e < problem->edges.count; e++) {
        const sbp_edge *edge = &problem->edges.at[e];
        if (edge->node[0] == edge->node[1]) {
            absorb_loop(g, edge);
            continue;
        }
        int choices[2] = {problem->nodes.at[edge->node[0]].choices,
                          problem->nodes.at[edge->node[1]].choices};
        sbp_edge compact = sbp_tables_compact(g->tables, edge, choices);
        connect(g, &compact);
    }
}

static void enqueue(graph *g, int id)
{
    vertex *v = &g->vertices[id];
    if (!v->removed && !v->queued && !v->stays && (v->degree <= 2 || v->node.choices == 1)) {
        v->queued = true;
        *SBP_PUSH(g->arena, g->queue) = id;
    }
}

static void remove_vertex(graph *g, int id)
{
    vertex *v = &g->vertices[id];
    bool settled = v->node.choices == 1;
    removal r = {.id = id, .node = v->node};
    for (int i = 0; i < v->edges.count; i++) {
        sbp_edge edge = g->edges.at[v->edges.at[i]];
        int side = edge.node[1] == id;
        vertex *neighbour = &g->vertices[edge.node[!side]];
        if (settled || v->degree == 1)
            neighbour->node.cost =
                sbp_tables_absorb(g->tables, &edge, side,
                                  settled ? &(sbp_node){.choices = 1} : &v->node, &neighbour->node);
        if (!settled)
            r.edge[r.degree++] = edge;
        g->edges.at[v->edges.at[i]].table = NULL;
        neighbour->degree--;
        enqueue(g, edge.node[!side]);
    }
    if (r.degree == 2) {
        sbp_edge bridge = sbp_tables_bridge(g->tables, &r.edge[0], &r.edge[1], id, &v->node);
        connect(g, &bridge);
    } else if (r.degree == 0) {
        int64_t least = SBP_FORBIDDEN;
        for (int x = 0; x < v->node.choices; x++)
            least = sbp_min(least, v->node.cost[x]);
        g->result.constant = sbp_cost_add(g->result.constant, least);
    }
    v->removed = true;
    *SBP_PUSH(g->arena, g->result.removals) = r;
}

/* Removes the nodes whose product takes at most `limit`. Returns the least that was put off. */
static int64_t remove_up_to(graph *g, int count, int64_t limit, const sbp_budget *budget)
{
    int64_t put_off = INT64_MAX;
    g->queue.count = 0;
    for (int id = 0; id < count; id++)
        enqueue(g, id);
    for (int next = 0; next < g->queue.count; next++) {
        int id = g->queue.at[next];
        vertex *v = &g->vertices[id];
        v->queued = false;
        drop_dead_edges(g, v);
        int64_t work = 0;
        if (v->node.choices > 1 && v->degree > 2)
            continue;
        if (v->node.choices > 1 && v->degree == 2)
            work = sbp_tables_bridge_work(&g->edges.at[v->edges.at[0]],
                                          &g->edges.at[v->edges.at[1]], id, v->node.choices);
        if (work > 0 && (work > budget->left - g->tables->work || sbp_budget_is_spent(budget)))
            continue;
        if (work <= limit)
            remove_vertex(g, id);
        else
            put_off = sbp_min(put_off, work);
    }
    return put_off;
}

static void collect_core(graph *g, int count)
{
    sbp_problem *core = &g->result.core;
    int *renumbered = SBP_NEW(g->arena, int, count);
    g->result.original = SBP_NEW(g->arena, int, count - g->result.removals.count);
    for (int id = 0; id < count; id++)
        if (!g->vertices[id].removed) {
            renumbered[id] = core->nodes.count;
            g->result.original[core->nodes.count] = id;
            *SBP_PUSH(g->arena, core->nodes) = g->vertices[id].node;
        }
    for (int e = 0; e < g->edges.count; e++) {
        sbp_edge edge = g->edges.at[e];
        for (int side = 0; side < 2; side++)
            edge.node[side] = renumbered[edge.node[side]];
        if (edge.table)
            *SBP_PUSH(g->arena, core->edges) = edge;
    }
}

sbp_reduction sbp_eliminate(sbp_arena *arena, const sbp_problem *problem, sbp_budget *budget)
{
    sbp_tables products = sbp_tables_in(arena);
    return sbp_eliminate_with(arena, &products, problem, budget);
}

sbp_reduction sbp_eliminate_with(sbp_arena *arena, sbp_tables *products, const sbp_problem *problem,
                                 sbp_budget *budget)
{
    enum { BOOKKEEPING = 1000 }; /* what handling a node or an edge is worth, in additions */
    int count = problem->nodes.count;
    graph g = {.arena = arena, .tables = products};
    products->work = 0;
    g.result.removals.at = SBP_NEW(arena, removal, count);
    g.result.removals.capacity = count;
    g.edges.capacity = problem->edges.count + count; /* a removal adds at most one */
    g.edges.at = SBP_NEW(arena, sbp_edge, g.edges.capacity);
    load(&g, problem);
    for (int64_t cheapest = 0; cheapest < INT64_MAX;)
        cheapest = remove_up_to(&g, count, cheapest + cheapest / 2, budget);
    collect_core(&g, count);
    g.result.core.usage_limit = problem->usage_limit;
    budget->left -= products->work + (int64_t)BOOKKEEPING * (count + problem->edges.count);
    return g.result;
}

void sbp_reduction_expand(int *choice, const sbp_reduction *reduction, const int *core_choice)
{
    for (int u = 0; u < reduction->core.nodes.count; u++)
        choice[reduction->original[u]] = core_choice[u];
    for (int i = reduction->removals.count - 1; i >= 0; i--) {
        const removal *r = &reduction->removals.at[i];
        /* Of each edge, the costs with its other end as it was chosen. */
        const int64_t *line[2];
        const int *index[2];
        int64_t stride[2];
        for (int e = 0; e < r->degree; e++) {
            const sbp_edge *edge = &r->edge[e];
            int side = edge->node[1] == r->id;
            int64_t other = edge->index[!side][choice[edge->node[!side]]];
            line[e] = edge->table->cost + (side ? other * edge->table->size[1] : other);
            stride[e] = side ? 1 : edge->table->size[1];
            index[e] = edge->index[side];
        }
        int64_t least = INT64_MAX;
        for (int x = 0; x < r->node.choices; x++) {
            int64_t cost = r->node.cost[x];
            for (int e = 0; e < r->degree; e++)
                cost += line[e][index[e][x] * stride[e]];
            if (cost < least) {
                least = cost;
                choice[r->id] = x;
            }
        }
    }
}
