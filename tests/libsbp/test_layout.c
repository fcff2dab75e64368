#include "tests/support/support.h"

static void splits_are_balanced_and_nested(void **state)
{
    (void)state;
    static const int64_t start[] = {0, 2, 3, 5};
    static const int64_t extent[] = {2, 1, 2, 1};
    sbp_shape shape = shape_of("6");
    sbp_mesh mesh = mesh_of("2x2");
    sbp_layout layout = layout_of("S0,S0");
    for (int rank = 0; rank < 4; rank++) {
        sbp_shard shard;
        assert_ok(sbp_shard_find(&shard, &shape, &mesh, &layout, rank, &test_error));
        assert_int_equal(shard.start[0], start[rank]);
        assert_int_equal(shard.shape.extent[0], extent[rank]);
    }
}

static void shards_on_eight_axes_cover_the_tensor_once_and_the_first_is_largest(void **state)
{
    (void)state;
    sbp_shape shape = shape_of("7,50,3");
    sbp_mesh mesh = mesh_of("2x3x1x2x2x3x2x2");
    sbp_layout layout = layout_of("S1,S0,S2,S1,S2,S0,S1,S2");
    int *owners = SBP_NEW(test_arena(), int, sbp_shape_elements(&shape));
    for (int rank = 0; rank < sbp_mesh_devices(&mesh); rank++) {
        sbp_shard shard = sbp_shard_of(&shape, &mesh, &layout, rank);
        assert_true(sbp_shape_elements(&shard.shape) <=
                    sbp_largest_elements(&shape, &mesh, &layout));
        for (int64_t i = 0; i < sbp_shape_elements(&shard.shape); i++)
            owners[whole_index(&shard, &shape, i)]++;
    }
    for (int64_t i = 0; i < sbp_shape_elements(&shape); i++)
        assert_int_equal(owners[i], 1);
}

static void layouts_are_read_in_every_spelling(void **state)
{
    (void)state;
    static const char *const spellings[][2] = {
        {"(S(0), B)", "(S(0), B)"},
        {"S0,B", "(S(0), B)"},
        {" [ s(0) , b ] ", "(S(0), B)"},
        {"split(2)", "(S(2))"},
        {"(S(1),)", "(S(1))"},
        {"broadcast, partial_sum", "(B, P)"},
        {"(oneflow.sbp.split(dim=0), oneflow.sbp.broadcast)", "(S(0), B)"},
        {"flow.sbp.split(axis=1)", "(S(1))"},
        {"[Shard(0), Replicate(), Partial()]", "(S(0), B, P)"},
        {"(SHARD(dim=3), Partial(sum), P(max))", "(S(3), P, P(max))"}};
    for (int i = 0; i < SBP_COUNT(spellings); i++) {
        sbp_layout layout = layout_of(spellings[i][0]);
        assert_layout(&layout, spellings[i][1]);
    }
}

static void malformed_text_is_refused(void **state)
{
    (void)state;
    static const char *const layouts[] = {"",         "()",           "S",  "S(-1)",
                                          "(S(0), B", "S0 B",         "B,", "Q",
                                          "S(0))",    "Partial(avg)", "bb", "B,B,B,B,B,B,B,B,B"};
    static const char *const meshes[] = {"",
                                         "()",
                                         "4x",
                                         "x2",
                                         "4x0",
                                         "-2",
                                         "4.5",
                                         "[4, 2)",
                                         "4 2",
                                         "1x1x1x1x1x1x1x1x1",
                                         "99999999999999999999",
                                         "2048x2048"};
    sbp_layout layout;
    sbp_mesh mesh;
    sbp_shape shape;
    for (int i = 0; i < SBP_COUNT(layouts); i++)
        assert_refused(sbp_layout_parse(&layout, layouts[i], &test_error), SBP_ERR_INPUT,
                       "is not a layout");
    for (int i = 0; i < SBP_COUNT(meshes); i++)
        assert_refused(sbp_mesh_parse(&mesh, meshes[i], &test_error), SBP_ERR_INPUT, "mesh");
    assert_refused(sbp_shape_parse(&shape, "4000000000,4000000000", &test_error), SBP_ERR_INPUT,
                   "too large");
    assert_refused(sbp_shape_parse(&shape, "3,0", &test_error), SBP_ERR_INPUT, "at least 1");
}

static void meshes_are_read_in_every_spelling(void **state)
{
    (void)state;
    static const char *const spellings[] = {"4x2", "4X2", "[4, 2]", "(4,2)", "4,2", " 4 x 2 "};
    for (int i = 0; i < SBP_COUNT(spellings); i++) {
        sbp_mesh mesh = mesh_of(spellings[i]);
        assert_string_equal(sbp_mesh_text(&mesh).text, "4x2");
    }
}

static void a_layout_must_suit_its_mesh_and_tensor(void **state)
{
    (void)state;
    sbp_shape shape = shape_of("4,4");
    sbp_mesh mesh = mesh_of("2x2");
    sbp_layout short_one = layout_of("S(0)");
    sbp_layout deep = layout_of("S2,B");
    sbp_layout fine = layout_of("S1,B");
    sbp_shard shard;
    assert_refused(sbp_shard_find(&shard, &shape, &mesh, &short_one, 0, &test_error), SBP_ERR_INPUT,
                   "is for a 1-D mesh, and mesh 2x2 is 2-D");
    assert_refused(sbp_shard_find(&shard, &shape, &mesh, &deep, 0, &test_error), SBP_ERR_INPUT,
                   "splits dimension 2");
    assert_refused(sbp_shard_find(&shard, &shape, &mesh, &fine, 4, &test_error), SBP_ERR_INPUT,
                   "no rank 4");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(splits_are_balanced_and_nested),
        cmocka_unit_test(shards_on_eight_axes_cover_the_tensor_once_and_the_first_is_largest),
        cmocka_unit_test(layouts_are_read_in_every_spelling),
        cmocka_unit_test(malformed_text_is_refused),
        cmocka_unit_test(meshes_are_read_in_every_spelling),
        cmocka_unit_test(a_layout_must_suit_its_mesh_and_tensor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
