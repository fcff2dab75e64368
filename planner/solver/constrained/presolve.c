/* A round prunes the choices, and then joins each node whose choice follows from a neighbour's to
 * that neighbour: forbidden pairs leave it one partner for each of the neighbour's choices. Its
 * edges keep their tables under new maps. Edges that become parallel are added up, which may tie
 * further nodes in the next round.
 *
 * Unlike elimination, this keeps every usage a function of one node's choice. */
#include "planner/solver/constrained/presolve.h"

#include <stdlib.h>

#include "planner/solver/unconstrained/tables.h"

typedef struct {
    sbp_arena *arena, *scratch;
    const sbp_loaded *from;
    const sbp_domain *domain;
    sbp_loaded *to;
    sbp_tables tables;
    int *leader;   /* of each node: the neighbour that it follows, or itself */
    int **follows; /* its choice under each of its leader's */
    int *group;    /* a shortcut towards its last leader */
    int *owner;
    const int **source;
    int64_t **cost; /* of the new nodes */
} presolver;

static int last_leader(const presolver *p, int u)
{
    while (p->group[u] != u)
        u = p->group[u] = p->group[p->group[u]];
    return u;
}

/* The only allowed partner of choice x, or -1 if it has several. */
static int only_partner(const presolver *p, const sbp_edge *edge, int side, int x)
{
    const sbp_domain *other = &p->domain[edge->node[!side]];
    int partner = -1;
    for (int i = 0; i < other->count; i++)
        if (sbp_edge_cost_from(edge, side, x, other->choice[i]) < SBP_FORBIDDEN) {
            if (partner >= 0)
                return -1;
            partner = other->choice[i];
        }
    return partner;
}

static void try_to_lead(presolver *p, const sbp_edge *edge, int side)
{
    int u = edge->node[side];
    int v = edge->node[!side];
    const sbp_domain *own = &p->domain[u];
    if (p->leader[v] != v || p->domain[v].count == 1 || last_leader(p, u) == v ||
        only_partner(p, edge, side, own->choice[0]) < 0)
        return;
    int *partner = SBP_NEW(p->scratch, int, p->from->graph.nodes.at[u].choices);
    for (int i = 0; i < own->count; i++)
        if ((partner[own->choice[i]] = only_partner(p, edge, side, own->choice[i])) < 0)
            return;
    p->leader[v] = p->group[v] = u;
    p->follows[v] = partner;
}

static int choices_of(const presolver *p, int v)
{
    return p->owner[v] < 0 ? 1 : p->to->graph.nodes.at[p->owner[v]].choices;
}

static void number_nodes(presolver *p)
{
    int count = p->from->graph.nodes.count;
    int *path = SBP_NEW(p->scratch, int, count);
    for (int v = 0; v < count; v++) {
        const sbp_domain *own = &p->domain[v];
        if (p->leader[v] != v)
            continue;
        p->owner[v] = own->count > 1 ? p->to->graph.nodes.count : -1;
        p->source[v] =
            sbp_intern(&p->tables.vectors, own->choice, (size_t)own->count * sizeof(int));
        if (own->count > 1) {
            int64_t *cost = p->cost[p->owner[v]] = SBP_NEW(p->arena, int64_t, own->count);
            *SBP_PUSH(p->arena, p->to->graph.nodes) =
                (sbp_node){.choices = own->count, .cost = cost};
        }
    }
    for (int first = 0; first < count; first++) {
        int length = 0;
        for (int v = first; !p->source[v]; v = p->leader[v])
            path[length++] = v;
        while (length > 0) {
            int v = path[--length];
            p->owner[v] = p->owner[p->leader[v]];
            int *source = SBP_NEW(p->scratch, int, choices_of(p, v));
            for (int x = 0; x < choices_of(p, v); x++)
                source[x] = p->follows[v][p->source[p->leader[v]][x]];
            p->source[v] =
                sbp_intern(&p->tables.vectors, source, (size_t)choices_of(p, v) * sizeof(int));
        }
    }
}

static int64_t *cost_of(const presolver *p, int owner)
{
    return owner < 0 ? &p->to->constant : p->cost[owner];
}

/* An edge within one new node, or to a settled one, goes into that node's costs. */
static void absorb_edge(const presolver *p, const sbp_edge *edge)
{
    const int *node = edge->node;
    int open = node[p->owner[node[0]] < 0];
    int64_t *cost = cost_of(p, p->owner[open]);
    for (int x = 0; x < choices_of(p, open); x++)
        cost[x] = sbp_cost_add(
            cost[x], sbp_edge_cost(edge, p->source[node[0]][p->owner[node[0]] < 0 ? 0 : x],
                                   p->source[node[1]][p->owner[node[1]] < 0 ? 0 : x]));
}

static void move_edge(presolver *p, const sbp_edge *edge, sbp_map *between)
{
    sbp_edge moved = {.node = {p->owner[edge->node[0]], p->owner[edge->node[1]]},
                      .table = edge->table};
    int choices[2] = {choices_of(p, edge->node[0]), choices_of(p, edge->node[1])};
    for (int side = 0; side < 2; side++) {
        int *index = SBP_NEW(p->scratch, int, choices[side]);
        for (int x = 0; x < choices[side]; x++)
            index[x] = edge->index[side][p->source[edge->node[side]][x]];
        moved.index[side] = index;
    }
    moved = sbp_tables_compact(&p->tables, &moved, choices);
    int flip = moved.node[0] > moved.node[1];
    void **known =
        sbp_map_slot(between, (int[]){moved.node[flip], moved.node[!flip]}, sizeof choices);
    sbp_edge *parallel = *known;
    if (parallel)
        *parallel = sbp_tables_merge(&p->tables, &moved, parallel, choices);
    else
        *(sbp_edge *)(*known = &p->to->graph.edges.at[p->to->graph.edges.count++]) = moved;
}

static void move_costs(presolver *p)
{
    const sbp_problem *graph = &p->from->graph;
    sbp_map between = {.arena = p->scratch};
    for (int v = 0; v < graph->nodes.count; v++) {
        int64_t *cost = cost_of(p, p->owner[v]);
        for (int x = 0; x < choices_of(p, v); x++)
            cost[x] = sbp_cost_add(cost[x], graph->nodes.at[v].cost[p->source[v][x]]);
    }
    p->to->graph.edges.at = SBP_NEW(p->arena, sbp_edge, graph->edges.count);
    for (int e = 0; e < graph->edges.count; e++) {
        const sbp_edge *edge = &graph->edges.at[e];
        int first = p->owner[edge->node[0]];
        int second = p->owner[edge->node[1]];
        if (first == second || first < 0 || second < 0)
            absorb_edge(p, edge);
        else
            move_edge(p, edge, &between);
    }
}

/* A load of the parent's node begins or ends. */
typedef struct {
    int owner, moment, sign, node;
    const int64_t *usage;
} load_event;

static int by_owner_and_moment(const void *left, const void *right)
{
    const load_event *a = left;
    const load_event *b = right;
    return a->owner != b->owner ? a->owner - b->owner : a->moment - b->moment;
}

typedef SBP_LIST(load_event) load_events;

static load_events find_events(const presolver *p)
{
    const sbp_loaded *from = p->from;
    int64_t loads = from->first_load[from->graph.nodes.count];
    load_events all = {.at = SBP_NEW(p->scratch, load_event, 2 * loads)};
    for (int v = 0; v < from->graph.nodes.count; v++)
        for (int l = from->first_load[v]; l < from->first_load[v + 1]; l++) {
            const sbp_load *load = &from->loads[l];
            load_event e = {.owner = p->owner[v],
                            .moment = load->begin,
                            .sign = 1,
                            .node = v,
                            .usage = load->usage};
            all.at[all.count++] = e;
            e.moment = load->end;
            e.sign = -1;
            all.at[all.count++] = e;
        }
    qsort(all.at, (size_t)all.count, sizeof *all.at, by_owner_and_moment);
    return all;
}

/* What `held` has above its least, or NULL for nothing. A choice that holds more than any limit is
 * forbidden. */
static const int64_t *above_least(sbp_total *least, presolver *p, const sbp_total *held, int v)
{
    int choices = choices_of(p, v);
    int64_t *usage = SBP_NEW(p->scratch, int64_t, choices);
    bool differs = false;
    *least = held[0];
    for (int x = 1; x < choices; x++)
        *least = sbp_total_min(*least, held[x]);
    for (int x = 0; x < choices; x++) {
        if (held[x] - *least > INT64_MAX)
            cost_of(p, p->owner[v])[x] = SBP_FORBIDDEN;
        else
            usage[x] = (int64_t)(held[x] - *least);
        differs |= usage[x] > 0;
    }
    return differs ? sbp_tables_intern(&p->tables, usage, choices) : NULL;
}

static void move_loads(presolver *p, int most_choices)
{
    const load_events all = find_events(p);
    int nodes = p->to->graph.nodes.count;
    sbp_total *held = SBP_NEW(p->scratch, sbp_total, most_choices);
    sbp_total *room = SBP_NEW(p->scratch, sbp_total, p->from->moments + 1);
    int *first = SBP_NEW(p->scratch, int, nodes + 1);
    SBP_LIST(sbp_load) loads = {0};
    for (const load_event *e = all.at; e < SBP_END(all); e++) {
        for (int x = 0; x < choices_of(p, e->node); x++)
            held[x] += (sbp_total)e->sign * e->usage[p->source[e->node][x]];
        if (e + 1 == SBP_END(all) || e[1].owner != e->owner || e[1].moment == e->moment)
            continue;
        sbp_total least = 0;
        sbp_load load = {
            .begin = e->moment, .end = e[1].moment, .usage = above_least(&least, p, held, e->node)};
        room[load.begin] += least;
        room[load.end] -= least;
        if (!load.usage)
            continue;
        *SBP_PUSH(p->scratch, loads) = load;
        first[e->owner + 1]++;
    }
    for (int u = 0; u < nodes; u++)
        first[u + 1] += first[u];
    sbp_total taken = 0;
    for (int m = 0; m < p->from->moments; m++) {
        taken += room[m];
        room[m] = p->from->room[m] - taken;
    }
    p->to->room = room;
    p->to->first_load = first;
    p->to->loads = loads.at;
    sbp_loaded_trim(p->to, p->arena, p->scratch);
}

static const sbp_loaded *presolve_once(sbp_arena *arena, sbp_arena *scratch, const sbp_loaded *from,
                                       const sbp_domain *domain)
{
    int count = from->graph.nodes.count;
    presolver p = {.arena = arena,
                   .scratch = scratch,
                   .from = from,
                   .domain = domain,
                   .to = SBP_NEW(arena, sbp_loaded, 1),
                   .tables = sbp_tables_in(arena),
                   .leader = SBP_NEW(scratch, int, count),
                   .follows = SBP_NEW(scratch, int *, count),
                   .group = SBP_NEW(scratch, int, count),
                   .owner = SBP_NEW(arena, int, count),
                   .source = SBP_NEW(arena, const int *, count),
                   .cost = SBP_NEW(scratch, int64_t *, count)};
    *p.to = (sbp_loaded){.unit = from->unit,
                         .ceiling = from->ceiling,
                         .moments = from->moments,
                         .parent = from,
                         .owner = p.owner,
                         .source = p.source};
    int64_t most_choices = 1;
    for (int v = 0; v < count; v++) {
        p.leader[v] = p.group[v] = v;
        most_choices = sbp_max(most_choices, domain[v].count);
    }
    for (int end = 0; end < 2 * from->graph.edges.count; end++)
        try_to_lead(&p, &from->graph.edges.at[end / 2], end % 2);
    number_nodes(&p);
    move_costs(&p);
    move_loads(&p, (int)most_choices);
    p.to->at = sbp_problem_incidence(arena, &p.to->graph);
    bool is_possible = p.to->constant < SBP_FORBIDDEN;
    for (int m = 0; m < p.to->moments; m++)
        is_possible &= p.to->room[m] >= 0;
    if (!is_possible)
        return NULL;
    p.to->constant += from->constant;
    return p.to;
}

static int64_t count_choices(const sbp_problem *graph)
{
    int64_t count = 0;
    for (int u = 0; u < graph->nodes.count; u++)
        count += graph->nodes.at[u].choices;
    return count;
}

const sbp_loaded *sbp_presolve(sbp_arena *arena, const sbp_loaded *problem, sbp_domain *domain,
                               sbp_budget *budget)
{
    enum { PER_CHOICE = 200, PER_MOMENT = 300, SMALL_SHARE = 16 };
    for (bool shrank = true; shrank; domain = NULL) {
        sbp_arena *scratch = sbp_arena_child(arena);
        int64_t before = count_choices(&problem->graph);
        budget->left -= PER_CHOICE * before +
                        (int64_t)PER_MOMENT *
                            (problem->moments + problem->first_load[problem->graph.nodes.count]);
        if (!domain)
            domain = sbp_domains_whole(scratch, &problem->graph);
        problem = sbp_prune(domain, scratch, problem)
                      ? presolve_once(arena, scratch, problem, domain)
                      : NULL;
        sbp_arena_free(scratch);
        if (!problem)
            return NULL;
        shrank = count_choices(&problem->graph) < before - before / SMALL_SHARE;
    }
    return problem;
}
