#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "libsbp/base/random.h"
#include "planner/plan.h"
#include "planner/solver/solve.h"
#include "tests/support/support.h"

typedef struct {
    int nodes, edges, most_choices;
    int forbidden_percent;
    int64_t largest_cost;
} recipe;

typedef struct {
    uint64_t seed, used;
} dice;

static int64_t roll(dice *d, int64_t sides)
{
    return (int64_t)(sbp_random(d->seed, d->used++) % (uint64_t)sides);
}

static int64_t *draw_costs(sbp_arena *arena, dice *d, int count, const recipe *r)
{
    int64_t *cost = SBP_NEW(arena, int64_t, count);
    for (int i = 0; i < count; i++)
        cost[i] = roll(d, 100) < r->forbidden_percent ? SBP_FORBIDDEN : roll(d, r->largest_cost);
    return cost;
}

/* Has loops, parallel edges, shared tables, and maps that repeat and skip rows. */
static sbp_problem draw_problem(sbp_arena *arena, uint64_t seed, const recipe *r)
{
    dice d = {seed, 0};
    sbp_problem problem = {0};
    sbp_table *tables = SBP_NEW(arena, sbp_table, r->edges);
    for (int u = 0; u < r->nodes; u++) {
        int choices = 1 + (int)roll(&d, r->most_choices);
        *SBP_PUSH(arena, problem.nodes) = (sbp_node){
            .choices = choices,
            .cost = draw_costs(arena, &d, choices, &(recipe){.largest_cost = r->largest_cost})};
    }
    for (int e = 0; e < r->edges; e++) {
        int side_length = r->most_choices;
        tables[e] = (sbp_table){{side_length, side_length + 1},
                                draw_costs(arena, &d, side_length * (side_length + 1), r)};
        sbp_edge edge = {.node = {(int)roll(&d, r->nodes), (int)roll(&d, r->nodes)},
                         .table = &tables[roll(&d, 2) ? e : roll(&d, e + 1)]};
        for (int side = 0; side < 2; side++) {
            int *index = SBP_NEW(arena, int, side_length);
            for (int x = 0; x < side_length; x++)
                index[x] = (int)roll(&d, edge.table->size[side]);
            edge.index[side] = roll(&d, 2) ? index : NULL;
        }
        *SBP_PUSH(arena, problem.edges) = edge;
    }
    return problem;
}

static int64_t peak_by_counting(const sbp_problem *problem, const int *choice)
{
    int64_t peak = 0;
    for (int64_t time = 0; time < 8 && problem->usage_limit; time++) {
        int64_t held = 0;
        for (int u = 0; u < problem->nodes.count; u++)
            if (problem->nodes.at[u].begin <= time && time < problem->nodes.at[u].end)
                held += problem->nodes.at[u].usage[choice[u]];
        peak = sbp_max(peak, held);
    }
    return peak;
}

static sbp_total enumerate(sbp_arena *arena, const sbp_problem *problem)
{
    int *choice = SBP_NEW(arena, int, problem->nodes.count);
    sbp_total best = SBP_FORBIDDEN;
    for (int u = 0; u < problem->nodes.count;) {
        sbp_total cost = sbp_problem_cost(problem, choice);
        if (cost < best && peak_by_counting(problem, choice) <= problem->usage_limit)
            best = cost;
        for (u = 0; u < problem->nodes.count && ++choice[u] == problem->nodes.at[u].choices; u++)
            choice[u] = 0;
    }
    return best;
}

/* With full effort the solver must prove the optimum; with less, it must still bracket it. */
static void check_against(sbp_arena *arena, const sbp_problem *problem, sbp_total optimum)
{
    static const sbp_effort efforts[] = {{.elimination = INT64_MAX / 2, .additions = INT64_MAX / 2},
                                         {0},
                                         {.sweeps = 12},
                                         {.elimination = 1000, .sweeps = 30, .additions = 300000}};
    for (int i = 0; i < SBP_COUNT(efforts); i++) {
        sbp_solution s = sbp_solve(arena, problem, efforts[i]);
        assert_true(s.cost == sbp_problem_cost(problem, s.choice));
        assert_true(s.lower_bound <= optimum && optimum <= s.cost);
        if (i == 0)
            assert_true(s.lower_bound == optimum &&
                        (s.cost == optimum || optimum == SBP_FORBIDDEN));
    }
}

static void small_problems_match_enumeration(void **state)
{
    (void)state;
    static const recipe recipes[] = {
        {.nodes = 7, .edges = 6, .most_choices = 4, .forbidden_percent = 0, .largest_cost = 100},
        {.nodes = 8, .edges = 24, .most_choices = 4, .forbidden_percent = 0, .largest_cost = 3},
        {.nodes = 9, .edges = 40, .most_choices = 4, .forbidden_percent = 0, .largest_cost = 1000},
        {.nodes = 8, .edges = 20, .most_choices = 4, .forbidden_percent = 15, .largest_cost = 100},
        {.nodes = 8,
         .edges = 30,
         .most_choices = 4,
         .forbidden_percent = 5,
         .largest_cost = 1000000000000000},
        {.nodes = 13, .edges = 60, .most_choices = 3, .forbidden_percent = 2, .largest_cost = 50}};
    int infeasible = 0;
    for (uint64_t seed = 0; seed < 1200; seed++) {
        sbp_arena *arena = sbp_arena_child(test_arena());
        sbp_problem problem = draw_problem(arena, seed, &recipes[seed % SBP_COUNT(recipes)]);
        sbp_total optimum = enumerate(arena, &problem);
        check_against(arena, &problem, optimum);
        infeasible += optimum == SBP_FORBIDDEN;
        sbp_arena_free(arena);
    }
    assert_in_range(infeasible, 20, 400);
}

/* In the .wcsp format, where `top` means forbidden. */
static void write_wcsp(FILE *out, const sbp_problem *problem, int64_t top)
{
    const sbp_node *nodes = problem->nodes.at;
    int most = 0;
    for (int u = 0; u < problem->nodes.count; u++)
        most = (int)sbp_max(most, nodes[u].choices);
    fprintf(out, "p %d %d %d %" PRId64 "\n", problem->nodes.count, most,
            problem->nodes.count + problem->edges.count, top);
    for (int u = 0; u < problem->nodes.count; u++)
        fprintf(out, "%d ", nodes[u].choices);
    for (int u = 0; u < problem->nodes.count; u++) {
        fprintf(out, "\n1 %d 0 %d", u, nodes[u].choices);
        for (int x = 0; x < nodes[u].choices; x++)
            fprintf(out, "\n%d %" PRId64, x, nodes[u].cost[x]);
    }
    for (int e = 0; e < problem->edges.count; e++) {
        const sbp_edge *edge = &problem->edges.at[e];
        int rows = nodes[edge->node[0]].choices;
        int columns = nodes[edge->node[1]].choices;
        if (edge->node[0] == edge->node[1]) {
            fprintf(out, "\n1 %d 0 %d", edge->node[0], rows);
            for (int x = 0; x < rows; x++)
                fprintf(out, "\n%d %" PRId64, x, sbp_min(top, sbp_edge_cost(edge, x, x)));
            continue;
        }
        fprintf(out, "\n2 %d %d 0 %d", edge->node[0], edge->node[1], rows * columns);
        for (int i = 0; i < rows * columns; i++)
            fprintf(out, "\n%d %d %" PRId64, i / columns, i % columns,
                    sbp_min(top, sbp_edge_cost(edge, i / columns, i % columns)));
    }
    fputc('\n', out);
}

static sbp_total ask_toulbar2(const sbp_problem *problem)
{
    const char *path = temp_text("problem.wcsp", "");
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    write_wcsp(file, problem, INT64_C(1000000000000));
    fclose(file);
    /* NOLINTNEXTLINE(cert-env33-c): the oracle is a program */
    FILE *answer = popen(sbp_print(test_arena(), "toulbar2 '%s' 2>&1", path), "r");
    assert_non_null(answer);
    char line[512];
    sbp_total optimum = -1;
    while (fgets(line, sizeof line, answer)) {
        if (strncmp(line, "Optimum: ", strlen("Optimum: ")) == 0)
            optimum = strtoll(line + strlen("Optimum: "), NULL, 10);
        if (strncmp(line, "No solution", strlen("No solution")) == 0)
            optimum = SBP_FORBIDDEN;
    }
    pclose(answer);
    if (optimum < 0)
        fail_msg("toulbar2 gave no answer; scripts/test.sh installs it");
    return optimum;
}

static void larger_problems_match_toulbar2(void **state)
{
    (void)state;
    static const recipe recipes[] = {
        {.nodes = 60,
         .edges = 130,
         .most_choices = 6,
         .forbidden_percent = 0,
         .largest_cost = 1000},
        {.nodes = 30, .edges = 120, .most_choices = 5, .forbidden_percent = 2, .largest_cost = 100},
        {.nodes = 150,
         .edges = 220,
         .most_choices = 8,
         .forbidden_percent = 1,
         .largest_cost = 100000}};
    for (uint64_t seed = 0; seed < 30; seed++) {
        sbp_arena *arena = sbp_arena_child(test_arena());
        sbp_problem problem = draw_problem(arena, seed, &recipes[seed % SBP_COUNT(recipes)]);
        check_against(arena, &problem, ask_toulbar2(&problem));
        sbp_arena_free(arena);
    }
}

static void plans_match_toulbar2(void **state)
{
    (void)state;
    static const char *const settings[] = {
        "parallel.mesh=4; train.global_batch=2", "parallel.mesh=3; train.global_batch=1",
        "parallel.mesh=2x2; train.global_batch=2; cluster.nodes=2"};
    for (int i = 0; i < SBP_COUNT(settings); i++) {
        sbp_plan *plan = plan_of(NULL, sbp_print(test_arena(),
                                                 "model={model_type: mt5, num_layers: 1, d_model: "
                                                 "2048, d_ff: 8192, vocab_size: 8000};"
                                                 "cluster.device=v100; %s",
                                                 settings[i]));
        assert_int_equal(plan->found.objective_ns, (int64_t)ask_toulbar2(&plan->found.problem));
        assert_int_equal(plan->found.lower_bound_ns, plan->found.objective_ns);
        sbp_plan_free(plan);
    }
}

/* Even seeds have nested intervals, as a training step does, and then a plan that fits is always
 * found. */
static void under_a_limit_the_optimum_is_bracketed(void **state)
{
    (void)state;
    int bound_by_limit = 0;
    int optimal = 0;
    for (uint64_t seed = 0, draws = 0; seed < 400; seed++) {
        sbp_arena *arena = sbp_arena_child(test_arena());
        sbp_problem problem = draw_problem(arena, seed,
                                           &(recipe){.nodes = 7,
                                                     .edges = 7,
                                                     .most_choices = 4,
                                                     .forbidden_percent = 0,
                                                     .largest_cost = 1000000});
        sbp_total without = enumerate(arena, &problem);
        for (sbp_node *node = problem.nodes.at; node < SBP_END(problem.nodes); node++) {
            int64_t *usage = SBP_NEW(arena, int64_t, node->choices);
            for (int x = 0; x < node->choices; x++)
                usage[x] = (int64_t)(sbp_random(1, draws++) % 100);
            node->usage = usage;
            node->begin = (int64_t)(sbp_random(1, draws++) % 4);
            node->end = seed % 2 ? node->begin + 4 : 8 - node->begin;
        }
        problem.usage_limit = 150 + (int64_t)(sbp_random(1, draws++) % 200);
        sbp_total optimum = enumerate(arena, &problem);
        sbp_solution s = sbp_solve(arena, &problem, SBP_EFFORT_DEFAULT);
        assert_true(s.cost == sbp_problem_cost(&problem, s.choice) &&
                    s.usage == peak_by_counting(&problem, s.choice));
        assert_true(s.lower_bound <= optimum);
        assert_true(s.usage <= problem.usage_limit || optimum == SBP_FORBIDDEN || seed % 2);
        if (optimum > without && optimum < SBP_FORBIDDEN) {
            bound_by_limit++;
            optimal += s.usage <= problem.usage_limit && s.cost == optimum;
        }
        sbp_effort thorough = SBP_EFFORT_DEFAULT;
        thorough.anytime = INT64_MAX / 2;
        thorough.gap_one_in = 0;
        s = sbp_solve(arena, &problem, thorough);
        assert_true(optimum == SBP_FORBIDDEN ? s.lower_bound >= optimum
                                             : s.lower_bound == optimum && s.cost == optimum);
        sbp_arena_free(arena);
    }
    assert_true(bound_by_limit > 100 && optimal > bound_by_limit / 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(under_a_limit_the_optimum_is_bracketed),
        cmocka_unit_test(small_problems_match_enumeration),
        cmocka_unit_test(larger_problems_match_toulbar2),
        cmocka_unit_test(plans_match_toulbar2),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
