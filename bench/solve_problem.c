/* Times the solver on a file that `sbp plan --dump-problem` wrote, and prints one line of JSON.
 *
 * The clock starts with the file's dense arrays in memory. So it includes finding the tables that
 * repeat, which the planner knows without looking.
 */
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <time.h>

#include "libsbp/map.h"
#include "planner/solver/solve.h"

static double now_s(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

static int64_t *integers(sbp_arena *arena, const json_t *list)
{
    int64_t *values = SBP_NEW(arena, int64_t, json_array_size(list));
    for (size_t i = 0; i < json_array_size(list); i++)
        values[i] = json_integer_value(json_array_get(list, i));
    return values;
}

static sbp_problem read_dense(sbp_arena *arena, const json_t *file)
{
    const json_t *costs = json_object_get(json_object_get(file, "nodes"), "costs");
    const json_t *edges = json_object_get(file, "edges");
    sbp_problem problem = {0};
    for (size_t u = 0; u < json_array_size(costs); u++) {
        const json_t *cost = json_array_get(costs, u);
        *SBP_PUSH(arena, problem.nodes) =
            (sbp_node){(int)json_array_size(cost), .cost = integers(arena, cost)};
    }
    for (size_t e = 0; problem.nodes.count && e < json_array_size(json_object_get(edges, "nodes"));
         e++) {
        const int64_t *ends = integers(arena, json_array_get(json_object_get(edges, "nodes"), e));
        sbp_table table = {{problem.nodes.at[ends[0]].choices, problem.nodes.at[ends[1]].choices},
                           integers(arena, json_array_get(json_object_get(edges, "costs"), e))};
        *SBP_PUSH(arena, problem.edges) = (sbp_edge){
            {(int)ends[0], (int)ends[1]}, .table = sbp_copy(arena, &table, sizeof table)};
    }
    return problem;
}

static sbp_problem share_tables(sbp_arena *arena, const sbp_problem *dense)
{
    sbp_map contents = {.arena = arena};
    sbp_problem problem = *dense;
    problem.edges.at =
        sbp_copy(arena, dense->edges.at, (size_t)dense->edges.count * sizeof(sbp_edge));
    for (int e = 0; e < problem.edges.count; e++) {
        sbp_table table = *problem.edges.at[e].table;
        table.cost = sbp_intern(&contents, table.cost,
                                (size_t)table.size[0] * (size_t)table.size[1] * sizeof(int64_t));
        problem.edges.at[e].table = sbp_intern(&contents, &table, sizeof table);
    }
    return problem;
}

static sbp_status run(sbp_arena *arena, const json_t *file)
{
    enum { RUNS = 11 };
    sbp_problem dense = read_dense(arena, json_object_get(file, "problem"));
    sbp_solution solution = {0};
    printf("{\"seconds\": [");
    for (int i = 0; i < RUNS; i++) {
        double start = now_s();
        sbp_arena *scratch = sbp_arena_child(arena);
        sbp_problem problem = share_tables(scratch, &dense);
        solution = sbp_solve(scratch, &problem, SBP_EFFORT_DEFAULT);
        sbp_arena_free(scratch);
        printf("%s%.6f", i ? ", " : "", now_s() - start);
    }
    printf("], \"cost\": %" PRId64 ", \"lower_bound\": %" PRId64 "}\n", (int64_t)solution.cost,
           (int64_t)solution.lower_bound);
    return SBP_OK;
}

int main(int argc, char **argv)
{
    json_error_t problem = {.text = "usage: solve_problem PROBLEM.json"};
    json_t *file = argc == 2 ? json_load_file(argv[1], 0, &problem) : NULL;
    if (!file) {
        fprintf(stderr, "%s\n", problem.text);
        return 2;
    }
    sbp_arena *arena = sbp_arena_create();
    sbp_status status;
    SBP_GUARD(status, arena, NULL, run(arena, file));
    sbp_arena_free(arena);
    json_decref(file);
    return status != SBP_OK;
}
