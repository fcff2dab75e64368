/* State: for each edge end, a message into its node. A node's belief is its cost plus its messages.
 * Adding a message to a node and taking it off the edge changes no plan's total, so the sum of the
 * minima of all the terms is a lower bound, whatever the messages are.
 *
 * Recurrence: a sweep visits the nodes in order. Node u hands each later neighbour v an equal share
 * p of its belief, and the edge passes on all that it can:
 *     message(v, y) = min over x of p(x) - message(u, x) + table(x, y).
 * That is dynamic programming along every monotone chain at once (Kolmogorov, 2006). A sweep is
 * linear in the size of the tables. It is exact on a chain; elsewhere the bound rises towards that
 * of the linear relaxation.
 *
 * All arithmetic is in integers, and a share is rounded down, so the bound is exactly valid. */
#include "planner/solver/unconstrained/trws.h"

#include <stdlib.h>
#include <string.h>

#include "planner/solver/unconstrained/minplus.h"

struct sbp_trws {
    const sbp_problem *core;
    sbp_incidence at;
    int64_t **into;   /* by edge end, then by that end's row or column */
    int64_t *removed; /* by edge: the minimum that its latest message was lowered by */
    int64_t **before; /* `into`, at the last push */
    int64_t **excess; /* or after a sweep, the shares */
    int64_t *belief, *share, *source, *passed; /* scratch, each as long as the most choices */
    bool forward;                              /* the last sweep's direction */
    int64_t work;
};

/* Subtractions must not bring a forbidden cost back to life. */
static int64_t settle(int64_t cost)
{
    return cost >= SBP_FORBIDDEN / 2 ? SBP_FORBIDDEN : cost;
}

sbp_trws *sbp_trws_new(sbp_arena *arena, const sbp_problem *core)
{
    enum { PER_CHOICE = 16, PER_EDGE = 500 }; /* what the work around a table is worth */
    sbp_trws *m = SBP_NEW(arena, sbp_trws, 1);
    m->core = core;
    m->at = sbp_problem_incidence(arena, core);
    m->into = SBP_NEW(arena, int64_t *, 2 * core->edges.count);
    m->removed = SBP_NEW(arena, int64_t, core->edges.count);
    m->excess = SBP_NEW(arena, int64_t *, core->nodes.count);
    int64_t most = 0;
    for (int u = 0; u < core->nodes.count; u++) {
        m->excess[u] = SBP_NEW(arena, int64_t, core->nodes.at[u].choices);
        most = sbp_max(most, core->nodes.at[u].choices);
    }
    for (int e = 0; e < core->edges.count; e++) {
        const sbp_edge *edge = &core->edges.at[e];
        m->work += PER_EDGE + sbp_table_entries(edge->table);
        for (int side = 0; side < 2; side++) {
            m->into[2 * e + side] = SBP_NEW(arena, int64_t, edge->table->size[side]);
            m->work += (int64_t)PER_CHOICE * core->nodes.at[edge->node[side]].choices;
        }
    }
    m->belief = SBP_NEW(arena, int64_t, most);
    m->share = SBP_NEW(arena, int64_t, most);
    m->source = SBP_NEW(arena, int64_t, most);
    m->passed = SBP_NEW(arena, int64_t, most);
    return m;
}

void sbp_trws_push(sbp_trws *m, sbp_arena *arena)
{
    enum { PARTS = 5 };                    /* of which all but one are kept */
    const int64_t safe = INT64_C(1) << 52; /* sums of larger ones could pass for forbidden */
    int ends = 2 * m->core->edges.count;
    if (!m->before)
        m->before = SBP_NEW(arena, int64_t *, ends);
    for (int end = 0; end < ends; end++) {
        int size = m->core->edges.at[end / 2].table->size[end % 2];
        int64_t *now = m->into[end];
        if (!m->before[end])
            m->before[end] = SBP_COPY(arena, now, size);
        for (int c = 0; c < size; c++) {
            int64_t change = now[c] - m->before[end][c];
            m->before[end][c] = now[c];
            if (llabs(now[c]) < safe && llabs(change) < safe)
                now[c] += change - change / PARTS;
        }
    }
}

int64_t *const *sbp_trws_shares(const sbp_trws *m)
{
    return m->excess;
}

int64_t sbp_trws_work(const sbp_trws *trws)
{
    return trws->work;
}

static const sbp_edge *edge_of(const sbp_trws *m, int end)
{
    return &m->core->edges.at[end / 2];
}

/* Whether the node at the other end comes later in the sweep. */
static bool leads_on(const sbp_trws *m, int end)
{
    const sbp_edge *edge = edge_of(m, end);
    return (edge->node[end % 2] < edge->node[!(end % 2)]) == m->forward;
}

static int count_ends(const sbp_trws *m, int u, bool later)
{
    int count = 0;
    for (int i = m->at.first[u]; i < m->at.first[u + 1]; i++)
        count += leads_on(m, m->at.ends[i]) == later;
    return count;
}

/* Lowers `cost` until its minimum is 0, and returns by how much. */
static int64_t normalise(int64_t *cost, int count)
{
    int64_t least = SBP_FORBIDDEN;
    for (int i = 0; i < count; i++)
        least = sbp_min(least, cost[i]);
    for (int i = 0; i < count; i++)
        cost[i] = settle(cost[i]) == SBP_FORBIDDEN ? SBP_FORBIDDEN : cost[i] - least;
    return settle(least);
}

static void add_message(const sbp_trws *m, int64_t *cost, int choices, int end)
{
    const int *index = edge_of(m, end)->index[end % 2];
    for (int x = 0; x < choices; x++)
        cost[x] = sbp_cost_add(cost[x], m->into[end][index[x]]);
}

static int64_t find_belief(const sbp_trws *m, int64_t *belief, int u)
{
    const sbp_node *node = &m->core->nodes.at[u];
    memcpy(belief, node->cost, (size_t)node->choices * sizeof *belief);
    for (int i = m->at.first[u]; i < m->at.first[u + 1]; i++)
        add_message(m, belief, node->choices, m->at.ends[i]);
    return normalise(belief, node->choices);
}

static void divide(int64_t *share, const int64_t *cost, int choices, int64_t parts)
{
    for (int x = 0; x < choices; x++)
        share[x] = cost[x] == SBP_FORBIDDEN ? SBP_FORBIDDEN : cost[x] / parts;
}

/* The recurrence: what `m->share`, of the node at `end`, means for the other end. */
static void pass_share(const sbp_trws *m, int64_t *out, int end)
{
    const sbp_edge *edge = edge_of(m, end);
    int side = end % 2;
    const int *index = edge->index[side];
    for (int c = 0; c < edge->table->size[side]; c++)
        m->source[c] = SBP_FORBIDDEN;
    for (int x = 0; x < m->core->nodes.at[edge->node[side]].choices; x++)
        if (m->share[x] != SBP_FORBIDDEN)
            m->source[index[x]] =
                sbp_min(m->source[index[x]], m->share[x] - m->into[end][index[x]]);
    sbp_minplus_send(out, m->source, edge->table, side);
}

/* The best choice, given those of earlier nodes and the messages of later ones. */
static int choose(const sbp_trws *m, int u, const int *choice)
{
    const sbp_node *node = &m->core->nodes.at[u];
    int64_t *cost = m->passed;
    memcpy(cost, node->cost, (size_t)node->choices * sizeof *cost);
    for (int i = m->at.first[u]; i < m->at.first[u + 1]; i++) {
        int end = m->at.ends[i];
        if (leads_on(m, end)) {
            add_message(m, cost, node->choices, end);
            continue;
        }
        const sbp_edge *edge = edge_of(m, end);
        int other = choice[edge->node[!(end % 2)]];
        for (int x = 0; x < node->choices; x++)
            cost[x] = sbp_cost_add(cost[x], sbp_edge_cost_from(edge, end % 2, x, other));
    }
    int best = 0;
    for (int x = 1; x < node->choices; x++)
        if (cost[x] < cost[best])
            best = x;
    return best;
}

int64_t sbp_trws_sweep(sbp_trws *m, int *choice)
{
    int count = m->core->nodes.count;
    sbp_total bound = 0;
    m->forward = !m->forward;
    for (int step = 0; step < count; step++) {
        int u = m->forward ? step : count - 1 - step;
        choice[u] = choose(m, u, choice);
        int64_t least = find_belief(m, m->belief, u);
        if (least == SBP_FORBIDDEN)
            return SBP_FORBIDDEN;
        bound += least;
        int64_t parts = sbp_max(1, sbp_max(count_ends(m, u, true), count_ends(m, u, false)));
        divide(m->share, m->belief, m->core->nodes.at[u].choices, parts);
        memcpy(m->excess[u], m->share, (size_t)m->core->nodes.at[u].choices * sizeof *m->share);
        for (int i = m->at.first[u]; i < m->at.first[u + 1]; i++) {
            int end = m->at.ends[i];
            if (!leads_on(m, end))
                continue;
            pass_share(m, m->into[end ^ 1], end);
            m->removed[end / 2] =
                normalise(m->into[end ^ 1], edge_of(m, end)->table->size[!(end % 2)]);
            bound += m->removed[end / 2];
        }
    }
    return bound < 0 ? 0 : bound > SBP_FORBIDDEN ? SBP_FORBIDDEN : (int64_t)bound;
}

/* After a sweep, a plan costs the bound plus terms that are never negative. This runs against the
 * sweep and collects, for each choice, the least of those terms that it forces on later nodes. A
 * node's excess is divided among its earlier neighbours, so no term counts more than once. */
int64_t *const *sbp_trws_excess(sbp_trws *m)
{
    int count = m->core->nodes.count;
    for (int u = 0; u < count; u++)
        find_belief(m, m->excess[u], u);
    for (int step = 0; step < count; step++) {
        int v = m->forward ? count - 1 - step : step;
        divide(m->share, m->excess[v], m->core->nodes.at[v].choices,
               sbp_max(1, count_ends(m, v, false)));
        for (int i = m->at.first[v]; i < m->at.first[v + 1]; i++) {
            int end = m->at.ends[i];
            if (leads_on(m, end))
                continue;
            pass_share(m, m->passed, end);
            int u = edge_of(m, end)->node[!(end % 2)];
            const int *index = edge_of(m, end)->index[!(end % 2)];
            int64_t *excess = m->excess[u];
            for (int x = 0; x < m->core->nodes.at[u].choices; x++)
                if (excess[x] != SBP_FORBIDDEN)
                    excess[x] = settle(excess[x] + m->passed[index[x]] -
                                       m->into[end ^ 1][index[x]] - m->removed[end / 2]);
        }
    }
    return m->excess;
}

int64_t sbp_trws_remainder(const sbp_trws *m, int edge, int row, int column)
{
    const sbp_table *table = m->core->edges.at[edge].table;
    int64_t cost = table->cost[(int64_t)row * table->size[1] + column];
    int64_t *const *into = &m->into[2 * (int64_t)edge];
    if (cost == SBP_FORBIDDEN || into[0][row] == SBP_FORBIDDEN || into[1][column] == SBP_FORBIDDEN)
        return SBP_FORBIDDEN;
    return cost - into[0][row] - into[1][column] - m->removed[edge];
}

/* Takes from edge e the message that its later end got, and then all that its earlier end can be
 * given, which is added to that node's `cost`. */
static const sbp_table *drain(sbp_arena *arena, const sbp_trws *m, int e, int64_t *const *cost,
                              int64_t gap)
{
    const sbp_edge *edge = &m->core->edges.at[e];
    int early = !leads_on(m, 2 * e);
    const int64_t *got = m->into[2 * e + !early];
    sbp_table table = *edge->table;
    for (int c = 0; c < table.size[!early]; c++)
        m->source[c] = got[c] == SBP_FORBIDDEN ? SBP_FORBIDDEN : -got[c];
    sbp_minplus_send(m->passed, m->source, &table, !early);
    const int64_t *taken[2] = {early ? got : m->passed, early ? m->passed : got};
    for (int side = 0; side < 2; side++) {
        int64_t *own = cost[edge->node[side]];
        for (int x = 0; x < m->core->nodes.at[edge->node[side]].choices; x++)
            own[x] = settle(own[x] + settle(taken[side][edge->index[side][x]]));
    }
    int64_t *left = SBP_NEW(arena, int64_t, sbp_table_entries(&table));
    const int64_t *whole = table.cost;
    table.cost = left;
    for (int i = 0; i < table.size[0]; i++)
        for (int j = 0; j < table.size[1]; j++, whole++, left++) {
            int64_t rest = *whole - taken[0][i] - taken[1][j];
            *left = *whole == SBP_FORBIDDEN || rest < 0 || rest >= gap ? SBP_FORBIDDEN : rest;
        }
    return sbp_copy(arena, &table, sizeof table);
}

sbp_problem sbp_trws_apply(int64_t *constant, sbp_arena *arena, const sbp_trws *m,
                           const sbp_problem *graph, int64_t gap)
{
    sbp_problem result = *graph;
    result.nodes.at = SBP_NEW(arena, sbp_node, graph->nodes.count);
    result.edges.at = SBP_COPY(arena, graph->edges.at, graph->edges.count);
    int64_t **cost = SBP_NEW(arena, int64_t *, graph->nodes.count);
    for (int u = 0; u < graph->nodes.count; u++) {
        const sbp_node *node = &graph->nodes.at[u];
        cost[u] = SBP_NEW(arena, int64_t, node->choices);
        for (int x = 0; x < node->choices; x++)
            cost[u][x] = m->excess[u][x] >= gap ? SBP_FORBIDDEN : node->cost[x];
        result.nodes.at[u] = (sbp_node){.choices = node->choices, .cost = cost[u]};
    }
    for (int e = 0; e < graph->edges.count; e++)
        result.edges.at[e].table = drain(arena, m, e, cost, gap);
    for (int u = 0; u < graph->nodes.count; u++) {
        int64_t least = normalise(cost[u], graph->nodes.at[u].choices);
        *constant += least == SBP_FORBIDDEN ? 0 : least;
    }
    return result;
}
