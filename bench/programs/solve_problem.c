/* Times the solver on a file that `sbp plan --dump-problem` wrote, and prints one line of JSON.
 *
 * The clock starts with the file's dense arrays in memory. So it includes finding the tables that
 * repeat, which the planner knows without looking.
 */
#include <inttypes.h>
#include <stdio.h>
#include <time.h>
#include <yajl/yajl_tree.h>

#include "formats/file.h"
#include "libsbp/base/map.h"
#include "planner/solver/solve.h"

static double now_s(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

static yajl_val member(yajl_val map, const char *key)
{
    return yajl_tree_get(map, (const char *[]){key, NULL}, yajl_t_any);
}

static size_t length(yajl_val list)
{
    return YAJL_IS_ARRAY(list) ? list->u.array.len : 0;
}

static int64_t *integers(sbp_arena *arena, yajl_val list)
{
    int64_t *values = SBP_NEW(arena, int64_t, length(list));
    for (size_t i = 0; i < length(list); i++)
        values[i] = YAJL_GET_INTEGER(list->u.array.values[i]);
    return values;
}

static sbp_problem read_dense(sbp_arena *arena, yajl_val file)
{
    yajl_val costs = member(member(file, "nodes"), "costs");
    yajl_val pairs = member(member(file, "edges"), "nodes");
    yajl_val tables = member(member(file, "edges"), "costs");
    sbp_problem problem = {0};
    for (size_t u = 0; u < length(costs); u++) {
        yajl_val cost = costs->u.array.values[u];
        *SBP_PUSH(arena, problem.nodes) =
            (sbp_node){.choices = (int)length(cost), .cost = integers(arena, cost)};
    }
    for (size_t e = 0; problem.nodes.count && e < length(pairs) && e < length(tables); e++) {
        const int64_t *ends = integers(arena, pairs->u.array.values[e]);
        sbp_table table = {{problem.nodes.at[ends[0]].choices, problem.nodes.at[ends[1]].choices},
                           integers(arena, tables->u.array.values[e])};
        *SBP_PUSH(arena, problem.edges) = (sbp_edge){
            .node = {(int)ends[0], (int)ends[1]}, .table = sbp_copy(arena, &table, sizeof table)};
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

static void free_tree(void *tree)
{
    yajl_tree_free(tree);
}

static sbp_status run(sbp_arena *arena, const char *path, sbp_error *err)
{
    enum { RUNS = 11 };
    sbp_bytes text;
    SBP_TRY(sbp_file_read(&text, arena, path, INT32_MAX, err));
    yajl_val file = yajl_tree_parse(text.data, NULL, 0);
    if (!file)
        return SBP_BAD_INPUT(err, "%s is not valid JSON", path);
    sbp_arena_defer(arena, free_tree, file);
    sbp_problem dense = read_dense(arena, member(file, "problem"));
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
    if (argc != 2) {
        fputs("usage: solve_problem PROBLEM.json\n", stderr);
        return 2;
    }
    sbp_arena *arena = sbp_arena_create();
    sbp_error err;
    sbp_status status;
    SBP_GUARD(status, arena, &err, run(arena, argv[1], &err));
    sbp_arena_free(arena);
    if (status != SBP_OK)
        fprintf(stderr, "%s\n", err.message);
    return status != SBP_OK;
}
