/* The public solver, against enumeration in the test's own arithmetic. SBP_TEST_STRIDE=N checks
 * every Nth seed. */
#include <stdlib.h>
#include <string.h>

#include "libsbp/base/random.h"
#include "planner/solver/problem.h"
#include "tests/support/support.h"

enum { TIMES = 12 };

typedef struct {
    int nodes, edges, most_choices;
    int forbidden_percent, tied_percent; /* of the entries, and of the edges */
    int64_t largest_cost, largest_usage;
} recipe;

typedef struct {
    sbp_node *node;
    struct pair {
        int end[2];
        const int64_t *cost;
    } * edge;
    recipe recipe;
    int64_t limit;
    uint64_t seed, draws;
} instance;

static int64_t roll(instance *in, int64_t sides)
{
    return (int64_t)(sbp_random(in->seed, in->draws++) % (uint64_t)sides);
}

/* On a tied edge, each row has one allowed entry. */
static void draw_edge(struct pair *edge, sbp_arena *arena, instance *in)
{
    const recipe *r = &in->recipe;
    *edge = (struct pair){{(int)roll(in, r->nodes), (int)roll(in, r->nodes)}, NULL};
    int columns = in->node[edge->end[1]].choices;
    int count = in->node[edge->end[0]].choices * columns;
    int64_t *cost = SBP_NEW(arena, int64_t, count);
    bool is_tied = roll(in, 100) < r->tied_percent;
    for (int i = 0, partner = 0; i < count; i++) {
        if (i % columns == 0)
            partner = (int)roll(in, columns);
        bool is_allowed = is_tied ? i % columns == partner : roll(in, 100) >= r->forbidden_percent;
        cost[i] = is_allowed ? roll(in, r->largest_cost) : SBP_FORBIDDEN << roll(in, 3);
    }
    edge->cost = cost;
}

/* What the choices use at their peak. */
static sbp_total peak_of(const instance *in, const int *choice)
{
    sbp_total peak = 0;
    for (int time = 0; time < TIMES; time++) {
        sbp_total held = 0;
        for (int u = 0; u < in->recipe.nodes; u++)
            held += in->node[u].begin <= time && time < in->node[u].end
                        ? in->node[u].usage[choice[u]]
                        : 0;
        if (held > peak)
            peak = held;
    }
    return peak;
}

/* The limit lies around the peak of some choices. */
static instance draw(sbp_arena *arena, uint64_t seed, recipe r)
{
    instance in = {.node = SBP_NEW(arena, sbp_node, r.nodes),
                   .edge = SBP_NEW(arena, struct pair, r.edges),
                   .recipe = r,
                   .seed = seed};
    for (int u = 0; u < r.nodes; u++) {
        int choices = 1 + (int)roll(&in, r.most_choices);
        int64_t *cost = SBP_NEW(arena, int64_t, choices);
        int64_t *usage = SBP_NEW(arena, int64_t, choices);
        for (int x = 0; x < choices; x++) {
            cost[x] =
                roll(&in, 300) < r.forbidden_percent ? SBP_FORBIDDEN : roll(&in, r.largest_cost);
            usage[x] = roll(&in, r.largest_usage);
        }
        int64_t begin = roll(&in, TIMES / 2);
        in.node[u] = (sbp_node){.choices = choices,
                                .cost = cost,
                                .usage = usage,
                                .begin = begin,
                                .end = begin + roll(&in, TIMES / 2 + 1)};
    }
    for (int e = 0; e < r.edges; e++)
        draw_edge(&in.edge[e], arena, &in);
    sbp_total limit = peak_of(&in, SBP_NEW(arena, int, r.nodes)) * (80 + roll(&in, 25)) / 100;
    in.limit = roll(&in, 16) == 0 ? SBP_NO_LIMIT : limit < INT64_MAX ? (int64_t)limit : INT64_MAX;
    return in;
}

static sbp_problem *build(const instance *in)
{
    sbp_problem *problem = NULL;
    assert_int_equal(sbp_problem_create(&problem, in->limit, NULL), SBP_OK);
    for (int u = 0; u < in->recipe.nodes; u++)
        assert_int_equal(sbp_problem_add_node(problem, &in->node[u], NULL), SBP_OK);
    for (const struct pair *e = in->edge; e < in->edge + in->recipe.edges; e++)
        assert_int_equal(sbp_problem_add_edge(problem, e->end[0], e->end[1], e->cost, NULL),
                         SBP_OK);
    return problem;
}

/* -1 if the choices are not feasible. */
static sbp_total cost_of(const instance *in, const int *choice)
{
    sbp_total total = 0;
    for (int i = 0; i < in->recipe.nodes + in->recipe.edges; i++) {
        const struct pair *e = i < in->recipe.edges ? &in->edge[i] : NULL;
        int u = i - in->recipe.edges;
        int64_t term =
            e ? e->cost[choice[e->end[0]] * in->node[e->end[1]].choices + choice[e->end[1]]]
              : in->node[u].cost[choice[u]];
        if (term >= SBP_FORBIDDEN)
            return -1;
        total += term;
    }
    return in->limit == SBP_NO_LIMIT || peak_of(in, choice) <= in->limit ? total : -1;
}

static sbp_total enumerate(sbp_arena *arena, const instance *in)
{
    int *choice = SBP_NEW(arena, int, in->recipe.nodes);
    sbp_total best = -1;
    for (int u = 0; u < in->recipe.nodes;) {
        sbp_total cost = cost_of(in, choice);
        if (cost >= 0 && (best < 0 || cost < best))
            best = cost;
        for (u = 0; u < in->recipe.nodes && ++choice[u] == in->node[u].choices; u++)
            choice[u] = 0;
    }
    return best;
}

static sbp_total total_of(sbp_wide wide)
{
    return (sbp_total)wide.high << 64 | wide.low;
}

static sbp_status solve(sbp_answer **out, const instance *in, sbp_solve_options options)
{
    sbp_problem *problem = build(in);
    sbp_status status = sbp_problem_solve(out, problem, &options, NULL);
    sbp_problem_free(problem);
    if (status == SBP_OK) {
        assert_true(total_of((*out)->cost) == cost_of(in, (*out)->choices));
        assert_true(total_of((*out)->lower_bound) <= total_of((*out)->cost));
        assert_true((*out)->peak_usage == peak_of(in, (*out)->choices) ||
                    (*out)->peak_usage == INT64_MAX);
    }
    return status;
}

static const recipe recipes[] = {
    {.nodes = 9, .edges = 8, .most_choices = 4, .largest_cost = 100, .largest_usage = 100},
    {.nodes = 10, .edges = 24, .most_choices = 4, .largest_cost = 3, .largest_usage = 4},
    {.nodes = 11,
     .edges = 16,
     .most_choices = 4,
     .forbidden_percent = 8,
     .largest_cost = 1000000,
     .largest_usage = 1000},
    {.nodes = 11,
     .edges = 11,
     .most_choices = 5,
     .tied_percent = 40,
     .largest_cost = 1000,
     .largest_usage = 100},
    {.nodes = 15, .edges = 0, .most_choices = 3, .largest_cost = 1000, .largest_usage = 1000},
    {.nodes = 14,
     .edges = 40,
     .most_choices = 3,
     .forbidden_percent = 1,
     .tied_percent = 2,
     .largest_cost = 50,
     .largest_usage = INT64_MAX / 3},
    {.nodes = 10,
     .edges = 16,
     .most_choices = 4,
     .forbidden_percent = 3,
     .tied_percent = 10,
     .largest_cost = 2000000000000000,
     .largest_usage = 1000000000000},
    {.nodes = 3, .edges = 2, .most_choices = 3, .largest_cost = 10, .largest_usage = 2},
    {.nodes = 10,
     .edges = 50,
     .most_choices = 4,
     .largest_cost = SBP_FORBIDDEN,
     .largest_usage = 100},
};

/* Costs that add up past 2^56 are rounded for the search, so the proof holds to that rounding. */
static void small_problems_match_enumeration(void **state)
{
    (void)state;
    int infeasible = 0;
    int limited = 0;
    const char *given = getenv("SBP_TEST_STRIDE");
    uint64_t stride = given ? strtoul(given, NULL, 10) : 1;
    for (uint64_t seed = 0; seed < 1800; seed += stride) {
        sbp_arena *arena = sbp_arena_child(test_arena());
        instance in = draw(arena, seed, recipes[seed % SBP_COUNT(recipes)]);
        sbp_total optimum = enumerate(arena, &in);
        sbp_total slack = in.recipe.largest_cost == SBP_FORBIDDEN ? 1 << 16 : 0;
        sbp_answer *answer = NULL;
        assert_int_equal(solve(&answer, &in,
                               (sbp_solve_options){.version = 1, .threads = 1 + (int)seed % 4 / 3}),
                         optimum < 0 ? SBP_ERR_INFEASIBLE : SBP_OK);
        if (answer) {
            assert_true(total_of(answer->lower_bound) <= optimum);
            assert_true(total_of(answer->cost) - total_of(answer->lower_bound) <= slack);
        }
        sbp_answer_free(answer);
        sbp_status hasty = solve(
            &answer, &in, (sbp_solve_options){.version = 1, .work = 1 << seed % 21, .threads = 1});
        assert_true(hasty == SBP_ERR_UNSOLVED ||
                    hasty == (optimum < 0 ? SBP_ERR_INFEASIBLE : SBP_OK));
        assert_true(!answer || total_of(answer->lower_bound) <= optimum);
        sbp_answer_free(answer);
        infeasible += optimum < 0;
        in.limit = SBP_NO_LIMIT;
        limited += optimum > enumerate(arena, &in);
        sbp_arena_free(arena);
    }
    assert_in_range(infeasible * stride, 100, 800);
    assert_in_range(limited * stride, 400, 1800);
}

static const recipe hard = {.nodes = 300,
                            .edges = 900,
                            .most_choices = 6,
                            .forbidden_percent = 0,
                            .tied_percent = 0,
                            .largest_cost = 1000,
                            .largest_usage = 1000};

static void counted_work_repeats_and_more_of_it_helps(void **state)
{
    (void)state;
    instance in = draw(test_arena(), 3, hard);
    sbp_answer *answer[3];
    for (int i = 0; i < 3; i++)
        assert_int_equal(solve(&answer[i], &in,
                               (sbp_solve_options){
                                   .version = 1, .work = i ? 400000000 : 60000000, .threads = 1}),
                         SBP_OK);
    assert_memory_equal(answer[1]->choices, answer[2]->choices, (size_t)hard.nodes * sizeof(int));
    assert_int_equal(answer[1]->lower_bound.low, answer[2]->lower_bound.low);
    assert_true(answer[1]->cost.low < answer[0]->cost.low);
    for (int i = 0; i < 3; i++)
        sbp_answer_free(answer[i]);
}

static bool until_found(void *context, const sbp_answer *so_far)
{
    *(sbp_answer *)context = *so_far;
    return !so_far->found;
}

static void the_watcher_or_the_clock_ends_a_search(void **state)
{
    (void)state;
    instance in = draw(test_arena(), 3, hard);
    sbp_answer seen = {0};
    sbp_answer *answer = NULL;
    assert_int_equal(
        solve(&answer, &in,
              (sbp_solve_options){.version = 1, .watch = until_found, .context = &seen}),
        SBP_OK);
    assert_true(seen.found && answer->cost.low <= seen.cost.low);
    assert_true(answer->lower_bound.low < answer->cost.low);
    sbp_answer_free(answer);
    assert_int_not_equal(solve(&answer, &in, (sbp_solve_options){.version = 1, .seconds = 0.05}),
                         SBP_ERR_INFEASIBLE);
    sbp_answer_free(answer);
}

static void a_refusal_leaves_the_problem_as_it_was(void **state)
{
    (void)state;
    const int64_t good[] = {5, 3, 4, 7};
    const int64_t bad[] = {5, -3, 4, 7};
    sbp_problem *problem = NULL;
    sbp_answer *answer = NULL;
    sbp_error err;
    assert_int_equal(sbp_problem_create(&problem, -2, NULL), SBP_ERR_INPUT);
    assert_int_equal(sbp_problem_create(&problem, SBP_NO_LIMIT, NULL), SBP_OK);
    const sbp_node wrong[] = {{.choices = 0, .cost = good},
                              {.choices = -1, .cost = good},
                              {.choices = 2, .cost = NULL},
                              {.choices = 2, .cost = bad},
                              {.choices = 2, .cost = good, .usage = bad, .begin = 0, .end = 1},
                              {.choices = 2, .cost = good, .usage = good, .begin = 1, .end = 0}};
    for (int i = 0; i < SBP_COUNT(wrong); i++)
        assert_int_equal(sbp_problem_add_node(problem, &wrong[i], NULL), SBP_ERR_INPUT);
    assert_int_equal(sbp_problem_add_node(problem, &(sbp_node){.choices = 2, .cost = good}, NULL),
                     SBP_OK);
    assert_int_equal(sbp_problem_add_edge(problem, 0, 0, bad, NULL), SBP_ERR_INPUT);
    assert_int_equal(sbp_problem_add_edge(problem, 0, 0, NULL, NULL), SBP_ERR_INPUT);
    assert_int_equal(sbp_problem_add_edge(problem, 0, 1, good, &err), SBP_ERR_INPUT);
    assert_non_null(strstr(err.message, "names node 1"));
    assert_int_equal(sbp_problem_solve(&answer, problem, &(sbp_solve_options){0}, NULL),
                     SBP_ERR_INPUT);
    assert_int_equal(sbp_problem_solve(&answer, problem, NULL, NULL), SBP_OK);
    assert_true(answer->nodes == 1 && answer->choices[0] == 1 && answer->cost.low == 3);
    sbp_answer_free(answer);
    sbp_problem_free(problem);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_problems_match_enumeration),
        cmocka_unit_test(counted_work_repeats_and_more_of_it_helps),
        cmocka_unit_test(the_watcher_or_the_clock_ends_a_search),
        cmocka_unit_test(a_refusal_leaves_the_problem_as_it_was),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
