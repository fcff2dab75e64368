#include "planner/solver/constrained/loaded.h"

#include <stdlib.h>
#include <string.h>

#include "planner/solver/unconstrained/tables.h"

static int64_t dearest(const int64_t *cost, int64_t count, int64_t clip)
{
    int64_t most = 0;
    for (int64_t i = 0; i < count; i++)
        if (cost[i] < SBP_FORBIDDEN)
            most = sbp_max(most, cost[i]);
    return sbp_min(most, clip);
}

sbp_total sbp_problem_ceiling(sbp_arena *arena, const sbp_problem *problem, int64_t clip)
{
    sbp_map seen = {.arena = sbp_arena_child(arena)};
    sbp_total total = 0;
    for (int u = 0; u < problem->nodes.count; u++)
        total += dearest(problem->nodes.at[u].cost, problem->nodes.at[u].choices, clip);
    for (int e = 0; e < problem->edges.count; e++) {
        const sbp_table *table = problem->edges.at[e].table;
        void **known = sbp_map_slot(&seen, &(uintptr_t){(uintptr_t)table}, sizeof(uintptr_t));
        if (!*known)
            *known = sbp_copy(seen.arena,
                              &(int64_t){dearest(table->cost, sbp_table_entries(table), clip)},
                              sizeof(int64_t));
        total += *(int64_t *)*known;
    }
    sbp_arena_free(seen.arena);
    return total;
}

static const int64_t *scaled(sbp_arena *arena, const int64_t *cost, int64_t count, int64_t clip,
                             int power)
{
    int64_t *result = SBP_NEW(arena, int64_t, count);
    for (int64_t i = 0; i < count; i++)
        result[i] = cost[i] == SBP_FORBIDDEN ? cost[i]
                    : power < 0              ? sbp_min(cost[i], clip) >> -power
                                             : sbp_min(cost[i], clip) << power;
    return result;
}

sbp_problem sbp_problem_scale(sbp_arena *arena, const sbp_problem *problem, int64_t clip, int power)
{
    bool changes = power || clip < SBP_FORBIDDEN;
    sbp_map seen = {.arena = arena};
    sbp_problem result = *problem;
    result.nodes.at = SBP_COPY(arena, problem->nodes.at, problem->nodes.count);
    result.edges.at = SBP_COPY(arena, problem->edges.at, problem->edges.count);
    for (int u = 0; changes && u < result.nodes.count; u++) {
        sbp_node *node = &result.nodes.at[u];
        node->cost = scaled(arena, node->cost, node->choices, clip, power);
    }
    for (int e = 0; changes && e < result.edges.count; e++) {
        sbp_table table = *result.edges.at[e].table;
        void **known = sbp_map_slot(&seen, &table, sizeof table);
        if (!*known) {
            table.cost = scaled(arena, table.cost, sbp_table_entries(&table), clip, power);
            *known = sbp_copy(arena, &table, sizeof table);
        }
        result.edges.at[e].table = *known;
    }
    return result;
}

static int earliest_first(const void *left, const void *right)
{
    const sbp_peak *a = left;
    const sbp_peak *b = right;
    return (a->time > b->time) - (a->time < b->time);
}

/* The peaks of a plan in which each node uses its most, as far as they pass the limit. Whatever is
 * live at another time is live at some peak too. */
static sbp_peaks find_moments(sbp_arena *arena, const sbp_problem *problem)
{
    sbp_peaks peaks = sbp_problem_extreme_peaks(arena, problem, true);
    while (peaks.count &&
           (!problem->usage_limit || peaks.at[peaks.count - 1].usage <= problem->usage_limit))
        peaks.count--;
    if (peaks.count)
        qsort(peaks.at, (size_t)peaks.count, sizeof *peaks.at, earliest_first);
    return peaks;
}

static int moments_before(const sbp_peaks *moments, int64_t time)
{
    int low = 0;
    for (int high = moments->count; low < high;) {
        int middle = low + (high - low) / 2;
        if (moments->at[middle].time < time)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void add_loads(sbp_loaded *out, sbp_arena *arena, const sbp_problem *problem)
{
    const sbp_peaks moments = find_moments(arena, problem);
    sbp_total *room = SBP_NEW(arena, sbp_total, moments.count);
    int *first = SBP_NEW(arena, int, problem->nodes.count + 1);
    sbp_load *loads = SBP_NEW(arena, sbp_load, problem->nodes.count);
    for (int t = 0; t < moments.count; t++)
        room[t] = problem->usage_limit;
    for (int u = 0; u < problem->nodes.count; u++) {
        const sbp_node *node = &problem->nodes.at[u];
        sbp_load load = {.begin = moments_before(&moments, node->begin),
                         .end = moments_before(&moments, node->end),
                         .usage = node->usage};
        loads[first[u]] = load;
        first[u + 1] = first[u] + (sbp_node_holds_something(node) && load.begin < load.end);
    }
    out->moments = moments.count;
    out->room = room;
    out->first_load = first;
    out->loads = loads;
}

const sbp_loaded *sbp_loaded_new(sbp_arena *arena, const sbp_problem *problem, int64_t constant)
{
    enum { FINEST = 12, WIDEST = 50 }; /* in bits: of a unit, and of the ceiling for it */
    sbp_total ceiling = sbp_problem_ceiling(arena, problem, SBP_FORBIDDEN) + constant + 1;
    int power = 0;
    while (problem->usage_limit && power < FINEST && ceiling << power >> WIDEST == 0)
        power++;
    sbp_loaded *out = SBP_NEW(arena, sbp_loaded, 1);
    out->graph = sbp_problem_scale(arena, problem, SBP_FORBIDDEN, power);
    out->graph.usage_limit = 0;
    out->constant = constant << power;
    out->unit = INT64_C(1) << power;
    out->ceiling = ceiling < SBP_FORBIDDEN ? (int64_t)ceiling << power : SBP_FORBIDDEN;
    sbp_tables tables = sbp_tables_in(arena);
    for (int e = 0; e < problem->edges.count; e++) {
        sbp_edge *edge = &out->graph.edges.at[e];
        *edge = sbp_tables_compact(&tables, edge,
                                   (int[]){problem->nodes.at[edge->node[0]].choices,
                                           problem->nodes.at[edge->node[1]].choices});
    }
    out->at = sbp_problem_incidence(arena, &out->graph);
    add_loads(out, arena, problem);
    return out;
}

int64_t sbp_loaded_cost(const sbp_loaded *problem, const int *choice)
{
    sbp_total cost = sbp_problem_cost(&problem->graph, choice);
    return cost < SBP_FORBIDDEN ? problem->constant + (int64_t)cost : SBP_FORBIDDEN;
}

bool sbp_loaded_room(sbp_total *left, const sbp_loaded *problem, const int *choice)
{
    memset(left, 0, (size_t)problem->moments * sizeof *left);
    for (int u = 0; u < problem->graph.nodes.count; u++)
        for (int l = problem->first_load[u]; l < problem->first_load[u + 1]; l++) {
            const sbp_load *load = &problem->loads[l];
            left[load->begin] += load->usage[choice[u]];
            if (load->end < problem->moments)
                left[load->end] -= load->usage[choice[u]];
        }
    sbp_total held = 0;
    bool fits = true;
    for (int t = 0; t < problem->moments; t++) {
        held += left[t];
        left[t] = problem->room[t] - held;
        fits &= left[t] >= 0;
    }
    return fits;
}

int *sbp_loaded_expand(sbp_arena *arena, const sbp_loaded *problem, const int *choice,
                       const sbp_loaded *ancestor)
{
    int *own = SBP_COPY(arena, choice, problem->graph.nodes.count);
    for (; problem->parent != (ancestor ? ancestor->parent : NULL); problem = problem->parent) {
        int *above = SBP_NEW(arena, int, problem->parent->graph.nodes.count);
        for (int v = 0; v < problem->parent->graph.nodes.count; v++)
            above[v] = problem->source[v][problem->owner[v] < 0 ? 0 : own[problem->owner[v]]];
        own = above;
    }
    return own;
}

const int *sbp_loaded_contract(sbp_arena *arena, const sbp_loaded *problem, const int *original)
{
    if (!problem->parent)
        return original;
    const int *above = sbp_loaded_contract(arena, problem->parent, original);
    int *choice = SBP_NEW(arena, int, problem->graph.nodes.count);
    for (bool has_moved = true; has_moved;) { /* to the first that suits all of its nodes */
        has_moved = false;
        for (int v = 0; v < problem->parent->graph.nodes.count; v++)
            for (int u = problem->owner[v]; u >= 0 && problem->source[v][choice[u]] != above[v];) {
                choice[u]++;
                has_moved = true;
            }
    }
    return choice;
}

/* Sets `moment_of`, and gives for each moment how many are kept before it. */
static const int *keep_moments(sbp_loaded *problem, sbp_arena *arena, sbp_arena *scratch)
{
    int moments = problem->moments;
    sbp_total *rise = SBP_NEW(scratch, sbp_total, moments + 1);
    bool *is_border = SBP_NEW(scratch, bool, moments + 1);
    for (int u = 0; u < problem->graph.nodes.count; u++)
        for (int l = problem->first_load[u]; l < problem->first_load[u + 1]; l++) {
            const sbp_load *load = &problem->loads[l];
            int64_t most = 0;
            for (int x = 0; x < problem->graph.nodes.at[u].choices; x++)
                most = sbp_max(most, load->usage[x]);
            rise[load->begin] += most;
            rise[load->end] -= most;
            is_border[load->begin] = is_border[load->end] = true;
        }
    int *kept_before = SBP_NEW(scratch, int, moments + 1);
    int *moment_of = SBP_NEW(arena, int, moments);
    sbp_total *room = SBP_NEW(scratch, sbp_total, moments);
    sbp_total held = 0;
    int kept = 0;
    for (int t = 0, is_new = true; t < moments; kept_before[++t] = kept) {
        held += rise[t];
        is_new |= is_border[t];
        moment_of[t] = -1;
        if (held <= problem->room[t])
            continue;
        kept += is_new;
        moment_of[t] = kept - 1;
        if (is_new || problem->room[t] < room[kept - 1])
            room[kept - 1] = problem->room[t];
        is_new = false;
    }
    problem->moments = kept;
    problem->room = SBP_COPY(arena, room, kept);
    problem->moment_of = moment_of;
    return kept_before;
}

void sbp_loaded_trim(sbp_loaded *problem, sbp_arena *arena, sbp_arena *scratch)
{
    int nodes = problem->graph.nodes.count;
    const int *kept_before = keep_moments(problem, arena, scratch);
    int *first = SBP_NEW(arena, int, nodes + 1);
    sbp_load *loads = SBP_NEW(scratch, sbp_load, problem->first_load[nodes]);
    int count = 0;
    for (int u = 0; u < nodes; first[++u] = count)
        for (int l = problem->first_load[u]; l < problem->first_load[u + 1]; l++) {
            const sbp_load *own = &problem->loads[l];
            sbp_load load = {.begin = kept_before[own->begin],
                             .end = kept_before[own->end],
                             .usage = own->usage};
            sbp_load *last = count > first[u] ? &loads[count - 1] : NULL;
            if (last && last->end == load.begin && last->usage == load.usage)
                last->end = load.end;
            else if (load.begin < load.end)
                loads[count++] = load;
        }
    problem->first_load = first;
    problem->loads = SBP_COPY(arena, loads, count);
}
