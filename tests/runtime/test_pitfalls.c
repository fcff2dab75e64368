/* Small sums that other systems got wrong, planned and executed on two ranks. */
#include <math.h>

#include "runtime/executor/executor.h"
#include "tests/support/ranks.h"

enum { MOST_TENSORS = 16 };

typedef struct {
    sbp_graph *graph;
    const float *values[MOST_TENSORS];
} sample;

typedef struct {
    double loss, grad_norm;
} outcome;

static const float ones[] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
static const float zeros[] = {0, 0, 0, 0};
static const float counting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};

static int matrix(sample *s, const char *name, int64_t rows, int64_t columns, const float *values)
{
    if (!s->graph)
        assert_ok(sbp_graph_create(&s->graph, &test_error));
    int t = sbp_graph_parameter(
        s->graph,
        &(sbp_tensor_spec){.name = name, .dtype = SBP_FP32, .shape = {2, {rows, columns}}});
    assert_in_range(t, 0, MOST_TENSORS - 1);
    s->values[t] = values;
    return t;
}

static int binary(const sample *s, const char *type, const char *name, int a, int b)
{
    return sbp_graph_op(s->graph,
                        &(sbp_op_spec){.type = type, .name = name, .inputs = 2, .input = {a, b}});
}

static int reshape(const sample *s, const char *name, int x, sbp_shape to)
{
    return sbp_graph_op(
        s->graph,
        &(sbp_op_spec){.type = "reshape", .name = name, .inputs = 1, .input = {x}, .to = &to});
}

static void load_values(const sbp_executor *executor, const sample *s)
{
    const sbp_plan *plan = executor->plan;
    for (int t = 0; t < MOST_TENSORS; t++) {
        if (!s->values[t])
            continue;
        const sbp_shape *shape = &s->graph->tensors.at[t].shape;
        sbp_shard shard = sbp_shard_of(
            shape, &world.mesh, &plan->found.layouts.tensor[t][SBP_AT_SOURCE], world.comm->rank);
        float *stored = sbp_executor_buffer(executor, executor->parameter[t]->stored);
        for (int64_t i = 0; i < sbp_shape_elements(&shard.shape); i++)
            stored[i] = s->values[t][whole_index(&shard, shape, i)];
    }
}

/* Takes the 1x1 tensor `result` as the loss, under `pins` and many draws of all other layouts. */
static void check(sample *s, int result, const char *pins, outcome expected)
{
    sbp_graph_minimize(s->graph, reshape(s, "loss", result, (sbp_shape){0}));
    for (int seed = 0; seed < 30; seed++) {
        sbp_arena *arena = sbp_arena_child(test_arena());
        sbp_plan *plan = NULL;
        sbp_executor executor;
        assert_ok(try_plan(
            &plan, NULL,
            sbp_print(arena,
                      "cluster.device=cpu; parallel={mesh: 2, strategy: %s, seed: %d, pins: {%s}}",
                      seed ? "random" : "auto", seed, pins),
            s->graph));
        assert_ok(sbp_executor_prepare(&executor, arena, world.comm, plan, (sbp_inputs){0}, NULL,
                                       &test_error));
        assert_ok(sbp_executor_connect(&executor, &test_error));
        load_values(&executor, s);
        assert_ok(sbp_executor_differentiate(&executor, &test_error));
        const float *totals = sbp_executor_buffer(&executor, plan->schedule.stage->totals);
        assert_true(fabs(totals[0] - expected.loss) < 1e-5);
        assert_true(fabs(sqrt((double)totals[1]) - expected.grad_norm) < 1e-3);
        sbp_arena_free(arena);
        sbp_plan_free(plan);
    }
    sbp_graph_free(s->graph);
}

/* The squared gradients are 10 ones, 285 for the numbers 0 to 9, and the bias's single 1. */
static void a_bias_on_a_partial_sum_counts_once_and_so_does_its_gradient(void **state)
{
    (void)state;
    sample s = {0};
    int x = matrix(&s, "x", 1, 10, counting);
    int sum = binary(&s, "linear", "sum", x, matrix(&s, "w", 1, 10, ones));
    int y = binary(&s, "add", "y", sum, matrix(&s, "b", 1, 1, (float[]){10}));
    check(&s, y, "x: S1, sum: P, b: B", (outcome){55, sqrt(10 + 285 + 1)});
}

static void a_nonlinear_op_sees_the_sum_and_not_its_terms(void **state)
{
    (void)state;
    sample s = {0};
    int x = matrix(&s, "x", 1, 2, (float[]){-3, 5});
    int sum = binary(&s, "linear", "sum", x, matrix(&s, "w", 1, 2, ones));
    int y = sbp_graph_op(s.graph,
                         &(sbp_op_spec){.type = "relu", .name = "y", .inputs = 1, .input = {sum}});
    check(&s, y, "x: S1, sum: P", (outcome){2, sqrt(2 + 9 + 25)});
}

static void check_mean(int64_t rows, outcome expected)
{
    sample s = {0};
    int x = matrix(&s, "x", rows, 4, counting);
    int sums = binary(&s, "linear", "sums", x, matrix(&s, "across", 1, 4, ones));
    int row = reshape(&s, "row", sums, (sbp_shape){2, {1, rows}});
    int total = binary(&s, "linear", "total", row, matrix(&s, "down", 1, rows, ones));
    int mean = sbp_graph_op(s.graph, &(sbp_op_spec){.type = "scale",
                                                    .name = "mean",
                                                    .inputs = 1,
                                                    .input = {total},
                                                    .attr = {{"factor", 0.25 / (double)rows}}});
    check(&s, mean, "x: S0, sums: S0", expected);
}

/* The gradients are ones, the columns' sums and the rows' sums, all over the count. */
static void a_mean_over_uneven_and_empty_shards_weighs_elements_alike(void **state)
{
    (void)state;
    check_mean(3, (outcome){5.5, sqrt(12 + (144 + 225 + 324 + 441) + (36 + 484 + 1444)) / 12});
    check_mean(1, (outcome){1.5, sqrt(4 + 14 + 36) / 4});
}

/* The shards of w's gradient have the squared norms 20 and 100. */
static void the_gradient_norm_counts_each_element_once(void **state)
{
    (void)state;
    static const char *const pins[] = {"w: S1", "w: B"};
    for (int i = 0; i < SBP_COUNT(pins); i++) {
        sample s = {0};
        int x = matrix(&s, "x", 1, 4, (float[]){2, 4, 6, 8});
        check(&s, binary(&s, "linear", "y", x, matrix(&s, "w", 1, 4, zeros)), pins[i],
              (outcome){0, 10.954});
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bias_on_a_partial_sum_counts_once_and_so_does_its_gradient),
        cmocka_unit_test(a_nonlinear_op_sees_the_sum_and_not_its_terms),
        cmocka_unit_test(a_mean_over_uneven_and_empty_shards_weighs_elements_alike),
        cmocka_unit_test(the_gradient_norm_counts_each_element_once),
    };
    start_ranks(argc, argv);
    return stop_ranks(cmocka_run_group_tests(tests, NULL, NULL));
}
