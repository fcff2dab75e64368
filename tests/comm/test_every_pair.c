/* Every pair of layouts on one mesh, element by element. SBP_TEST_STRIDE=N checks every Nth. */
#include "planner/reshard/router.h"
#include "tests/comm/check.h"
#include "tests/support/ranks.h"

static sbp_router *router_for(const char *shape_text, bool with_max)
{
    sbp_shape shape = shape_of(shape_text);
    sbp_cluster cluster = sbp_cluster_of(sbp_preset_find("cpu"), world.mesh.size[0],
                                         world.comm->ranks / world.mesh.size[0]);
    sbp_routers *routers = NULL;
    assert_ok(sbp_routers_new(&routers, test_arena(), &cluster, &world.mesh, &test_error));
    return sbp_routers_get(
        routers, &(sbp_router_kind){.shape = shape, .dtype = SBP_FP32, .may_be_max = with_max});
}

/* Tensors this small take the direct step wherever there is one, so every kind of step is run. */
static void check_pairs(const char *shape, bool with_max)
{
    const char *given = getenv("SBP_TEST_STRIDE");
    sbp_router *router = router_for(shape, with_max);
    int stride = given && router->count > 25 ? (int)strtol(given, NULL, 10) : 1;
    for (int pair = 0; pair < router->count * router->count; pair += stride) {
        const sbp_stop *from = &router->stop[pair / router->count];
        const sbp_stop *to = &router->stop[pair % router->count];
        if (with_max && (!from->max || from->sum || (to->max & ~from->max) || (to->max && to->sum)))
            continue;
        check_route(world.comm, sbp_router_route(router, &from->layout, &to->layout));
    }
}

static void even_shards(void **state)
{
    (void)state;
    int n = world.comm->ranks;
    sbp_text shape = {0};
    sbp_text_add(&shape, "%d,%d,%d", n, n, n);
    check_pairs(shape.text, false);
}

static void uneven_shards(void **state)
{
    (void)state;
    check_pairs("9,11,13", false);
}

static void empty_shards(void **state)
{
    (void)state;
    check_pairs("1,3,2", false);
}

static void scalars(void **state)
{
    (void)state;
    check_pairs("()", false);
}

static void partial_maxima(void **state)
{
    (void)state;
    check_pairs("5", true);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(even_shards),    cmocka_unit_test(uneven_shards),
        cmocka_unit_test(empty_shards),   cmocka_unit_test(scalars),
        cmocka_unit_test(partial_maxima),
    };
    start_ranks(argc, argv);
    return stop_ranks(cmocka_run_group_tests(tests, NULL, NULL));
}
