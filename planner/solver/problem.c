#include "planner/solver/problem.h"

#include <math.h>
#include <stdlib.h>

#include "libsbp/base/map.h"

sbp_text sbp_total_text(sbp_total total, bool has_commas)
{
    sbp_text text = total < 1000 ? (sbp_text){0} : sbp_total_text(total / 1000, has_commas);
    sbp_text_add(&text, total < 1000 ? "%d" : has_commas ? ",%03d" : "%03d", (int)(total % 1000));
    return text;
}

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

typedef struct {
    int64_t time, change;
} usage_event;

static uint8_t digit_of(int64_t time, int shift)
{
    return (uint8_t)((uint64_t)(time ^ INT64_MIN) >> shift);
}

/* A stable radix sort, since the planner's times are few and small, and it asks often. */
static const usage_event *sort_by_time(sbp_arena *scratch, usage_event *events, size_t count)
{
    enum { BITS = 8, DIGITS = 1 << BITS };
    usage_event *sorted = SBP_NEW(scratch, usage_event, count);
    uint64_t varying = 0;
    for (size_t i = 0; i < count; i++)
        varying |= (uint64_t)(events[i].time ^ events[0].time);
    for (int shift = 0; shift < 64 && varying >> shift; shift += BITS) {
        size_t next[DIGITS + 1] = {0};
        for (size_t i = 0; i < count; i++)
            next[digit_of(events[i].time, shift) + 1]++;
        for (int digit = 0; digit < DIGITS; digit++)
            next[digit + 1] += next[digit];
        for (size_t i = 0; i < count; i++)
            sorted[next[digit_of(events[i].time, shift)]++] = events[i];
        usage_event *spare = events;
        events = sorted;
        sorted = spare;
    }
    return events;
}

static int highest_first(const void *left, const void *right)
{
    const sbp_peak *a = left;
    const sbp_peak *b = right;
    return a->usage != b->usage ? (a->usage < b->usage) - (a->usage > b->usage)
                                : (a->time > b->time) - (a->time < b->time);
}

sbp_peaks sbp_problem_peaks(sbp_arena *arena, const sbp_problem *problem, const int *choice)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    usage_event *unsorted = SBP_NEW(scratch, usage_event, 2 * (int64_t)problem->nodes.count);
    size_t count = 0;
    for (int sign = -1; sign <= 1; sign += 2) /* at one time, what ends goes before what begins */
        for (int u = 0; u < problem->nodes.count; u++) {
            const sbp_node *node = &problem->nodes.at[u];
            if (node->usage && node->usage[choice[u]] && node->begin < node->end)
                unsorted[count++] = (usage_event){sign < 0 ? node->end : node->begin,
                                                  sign * node->usage[choice[u]]};
        }
    const usage_event *events = sort_by_time(scratch, unsorted, count);
    sbp_peaks peaks = {0};
    sbp_total held = 0;
    for (size_t i = 0; i + 1 < count; i++) {
        held += events[i].change;
        if (events[i].change > 0 && events[i + 1].change < 0)
            *SBP_PUSH(arena, peaks) = (sbp_peak){held, events[i].time};
    }
    sbp_arena_free(scratch);
    if (peaks.count)
        qsort(peaks.at, (size_t)peaks.count, sizeof *peaks.at, highest_first);
    return peaks;
}

sbp_peak sbp_problem_peak(sbp_arena *arena, const sbp_problem *problem, const int *choice)
{
    sbp_peaks peaks = sbp_problem_peaks(arena, problem, choice);
    return peaks.count ? peaks.at[0] : (sbp_peak){0};
}

sbp_incidence sbp_problem_incidence(sbp_arena *arena, const sbp_problem *problem)
{
    int ends = 2 * problem->edges.count;
    sbp_incidence at = {SBP_NEW(arena, int, problem->nodes.count + 2), SBP_NEW(arena, int, ends)};
    for (int end = 0; end < ends; end++)
        at.first[sbp_node_at(problem, end) + 2]++;
    for (int u = 0; u < problem->nodes.count; u++)
        at.first[u + 2] += at.first[u + 1];
    for (int end = 0; end < ends; end++)
        at.ends[at.first[sbp_node_at(problem, end) + 1]++] = end;
    return at;
}

bool sbp_node_holds_something(const sbp_node *node)
{
    for (int x = 0; node->usage && node->begin < node->end && x < node->choices; x++)
        if (node->usage[x])
            return true;
    return false;
}

sbp_peaks sbp_problem_extreme_peaks(sbp_arena *arena, const sbp_problem *problem, bool at_most)
{
    int *choice = SBP_NEW(arena, int, problem->nodes.count);
    for (int u = 0; u < problem->nodes.count; u++) {
        const sbp_node *node = &problem->nodes.at[u];
        for (int x = 0; node->usage && x < node->choices; x++)
            if ((node->usage[x] > node->usage[choice[u]]) == at_most)
                choice[u] = x;
    }
    return sbp_problem_peaks(arena, problem, choice);
}

sbp_problem sbp_problem_priced(sbp_arena *arena, const sbp_problem *problem, double price,
                               const int *weight)
{
    const double dearest = 1e16; /* of one node, so that it stays allowed */
    sbp_problem priced = *problem;
    sbp_map known = {.arena = arena};
    priced.usage_limit = 0;
    priced.nodes.at = SBP_COPY(arena, priced.nodes.at, priced.nodes.count);
    for (int u = 0; u < priced.nodes.count; u++) {
        sbp_node *node = &priced.nodes.at[u];
        const int64_t *usage = node->usage;
        int times = weight ? weight[u] : 1;
        node->usage = NULL;
        if (!usage || !times)
            continue;
        const intptr_t key[] = {(intptr_t)node->cost, (intptr_t)usage, node->choices, times};
        void **slot = sbp_map_slot(&known, key, sizeof key);
        if (!*slot) {
            int64_t *cost = *slot = SBP_NEW(arena, int64_t, node->choices);
            for (int x = 0; x < node->choices; x++)
                cost[x] = sbp_cost_add(node->cost[x],
                                       (int64_t)fmin(price * times * (double)usage[x], dearest));
        }
        node->cost = *slot;
    }
    return priced;
}
