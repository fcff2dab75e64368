#include "libsbp/graph.h"
#include "tests/support/support.h"

enum { X, W, IDS };

static sbp_graph *three_tensors(void)
{
    sbp_graph *g = NULL;
    assert_ok(sbp_graph_create(&g, &test_error));
    assert_int_equal(sbp_graph_input(g, &(sbp_tensor_spec){.name = "x",
                                                           .dtype = SBP_BF16,
                                                           .shape = {2, {4, 6}},
                                                           .role = {SBP_ROLE_BATCH}}),
                     X);
    assert_int_equal(sbp_graph_parameter(g, &(sbp_tensor_spec){.name = "w",
                                                               .dtype = SBP_BF16,
                                                               .shape = {2, {8, 6}},
                                                               .role = {SBP_ROLE_HEADS}}),
                     W);
    assert_int_equal(
        sbp_graph_input(g,
                        &(sbp_tensor_spec){.name = "ids", .dtype = SBP_INT32, .shape = {1, {5}}}),
        IDS);
    return g;
}

static void shapes_types_and_roles_pass_through_ops(void **state)
{
    (void)state;
    sbp_graph *g = three_tensors();
    int y = sbp_graph_op(
        g, &(sbp_op_spec){.type = "linear", .name = "y", .inputs = 2, .input = {X, W}});
    int z = sbp_graph_op(g, &(sbp_op_spec){.type = "reshape",
                                           .name = "z",
                                           .inputs = 1,
                                           .input = {y},
                                           .to = &(sbp_shape){3, {4, 2, 4}}});
    assert_ok(sbp_graph_check(g, &test_error));
    const sbp_tensor *t = &g->tensors.at[z];
    assert_string_equal(sbp_shape_text(&g->tensors.at[y].shape).text, "(4,8)");
    assert_int_equal(t->dtype, SBP_BF16);
    assert_memory_equal(t->role, ((sbp_role[]){SBP_ROLE_BATCH, SBP_ROLE_HEADS, SBP_ROLE_NONE}),
                        3 * sizeof(sbp_role));
    sbp_graph_free(g);
}

static void the_first_mistake_is_named_and_sticks(void **state)
{
    (void)state;
    const struct {
        sbp_op_spec op;
        const char *message;
    } mistakes[] = {
        {{.type = "matmul", .name = "y", .inputs = 2, .input = {X, W}},
         "y: matmul: input 1 has shape (8,6)"},
        {{.type = "conv2d", .name = "y", .inputs = 1},
         "there is no op \"conv2d\"; the nearest is conv"},
        {{.type = "relu", .name = "x", .inputs = 1}, "named x already"},
        {{.type = "relu", .name = "caf\xe9", .inputs = 1}, "in UTF-8"},
        {{.type = "relu", .inputs = 1}, "needs a name"},
        {{.type = "relu", .name = "y", .inputs = 2}, "takes 1 input, not 2"},
        {{.type = "relu", .name = "y", .inputs = 99}, "takes 1 input, not 99"},
        {{.type = "relu", .name = "y", .inputs = 1, .input = {7}}, "not a tensor of this graph"},
        {{.type = "relu", .name = "y", .inputs = 1, .input = {IDS}}, "must hold floats"},
        {{.type = "embedding", .name = "y", .inputs = 2, .input = {X, W}}, "must hold integers"},
        {{.type = "softmax_terms", .name = "y", .inputs = 3, .input = {X, X, IDS}},
         "needs it to be 3-D"},
        {{.type = "reshape", .name = "y", .inputs = 1, .to = &(sbp_shape){1, {25}}}, "24 elements"},
        {{.type = "dropout", .name = "y", .inputs = 1, .attr = {{"rate", 1.5}}}, "rate is 1.5"},
        {{.type = "dropout", .name = "y", .inputs = 1, .attr = {{"p", 0.5}}}, "no attribute \"p\""},
    };
    for (int i = 0; i < SBP_COUNT(mistakes); i++) {
        sbp_graph *g = three_tensors();
        sbp_plan *plan = NULL;
        assert_int_equal(sbp_graph_op(g, &mistakes[i].op), -1);
        assert_int_equal(
            sbp_graph_op(g, &(sbp_op_spec){.type = "relu", .name = "later", .inputs = 1}), -1);
        assert_refused(try_plan(&plan, NULL, "cluster.device=cpu", g), SBP_ERR_INPUT,
                       mistakes[i].message);
        sbp_graph_free(g);
    }
}

static void a_loss_is_a_scalar_that_depends_on_a_parameter(void **state)
{
    (void)state;
    sbp_plan *plan = NULL;
    sbp_graph *g = three_tensors();
    sbp_graph_minimize(
        g,
        sbp_graph_op(g, &(sbp_op_spec){.type = "sum", .name = "loss", .inputs = 1, .input = {X}}));
    assert_refused(try_plan(&plan, NULL, "cluster.device=cpu", g), SBP_ERR_INPUT,
                   "depends on no parameter");
    sbp_graph_minimize(g, W);
    assert_refused(sbp_graph_check(g, &test_error), SBP_ERR_INPUT, "must be a float scalar");
    sbp_graph_free(g);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shapes_types_and_roles_pass_through_ops),
        cmocka_unit_test(the_first_mistake_is_named_and_sticks),
        cmocka_unit_test(a_loss_is_a_scalar_that_depends_on_a_parameter),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
