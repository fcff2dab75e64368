#include <math.h>

#include "planner/reshard/router.h"
#include "tests/support/support.h"

static sbp_router *router_on(const char *device, int nodes, const char *mesh_text,
                             const char *shape_text)
{
    sbp_mesh mesh = mesh_of(mesh_text);
    sbp_shape shape = shape_of(shape_text);
    sbp_cluster cluster =
        sbp_cluster_of(sbp_preset_find(device), nodes, sbp_mesh_devices(&mesh) / nodes);
    sbp_routers *routers = NULL;
    assert_ok(sbp_routers_new(&routers, test_arena(), &cluster, &mesh, &test_error));
    return sbp_routers_get(routers, &(sbp_router_kind){.shape = shape, .dtype = SBP_FP32});
}

static const sbp_route *route(sbp_router *router, const char *from, const char *to)
{
    sbp_layout ends[] = {layout_of(from), layout_of(to)};
    return sbp_router_route(router, &ends[0], &ends[1]);
}

static sbp_step only_step(sbp_router *router, const char *from, const char *to)
{
    const sbp_route *found =
        sbp_router_route_via(router, (sbp_layout[]){layout_of(from), layout_of(to)}, 2);
    assert_non_null(found);
    return found->steps.at[0];
}

/* Shortest paths are the one solution of Bellman's equations. */
static void every_layout_reaches_every_other_by_a_shortest_path(void **state)
{
    (void)state;
    sbp_router *router = router_on("a100-80gb", 2, "2x3x2", "600,7,90");
    int n = router->count;
    const int64_t *ns = sbp_router_distances(router)->cost;
    for (int i = 0; i < n; i++)
        for (int k = 0; k < n; k++) {
            const sbp_layout ends[] = {router->stop[i].layout, router->stop[k].layout};
            const sbp_route *found = sbp_router_route(router, &ends[0], &ends[1]);
            const sbp_route *direct = sbp_router_route_via(router, ends, 2);
            assert_int_equal(found->ns, ns[i * n + k]);
            assert_true(sbp_layout_equal(&found->to, &ends[1]));
            int64_t whole = router->stop[0].elements;
            bool gathers = router->stop[k].elements == whole && router->stop[i].elements < whole;
            for (int j = 0; direct && j < n; j++)
                if (!gathers || router->stop[j].elements == whole)
                    assert_true(ns[i * n + j] <= direct->ns + ns[k * n + j]);
        }
}

static void each_kind_of_change_is_its_collective(void **state)
{
    (void)state;
    static const struct {
        const char *from, *to;
        sbp_collective collective;
        unsigned axes;
        int64_t elements_sent;
    } steps[] = {
        {.from = "P,B", .to = "B,B", .collective = SBP_ALL_REDUCE, .axes = 1, .elements_sent = 96},
        {.from = "P,P",
         .to = "S0,S1",
         .collective = SBP_REDUCE_SCATTER,
         .axes = 3,
         .elements_sent = 56},
        {.from = "S0,S1",
         .to = "S0,B",
         .collective = SBP_ALL_GATHER,
         .axes = 2,
         .elements_sent = 8},
        {.from = "S0,B",
         .to = "S1,B",
         .collective = SBP_ALL_TO_ALL,
         .axes = 1,
         .elements_sent = 12},
        {.from = "B,B", .to = "S1,S1", .collective = SBP_SLICE, .axes = 3, .elements_sent = 0},
        {.from = "S0,B", .to = "P,P", .collective = SBP_ZERO_FILL, .axes = 3, .elements_sent = 0},
        {.from = "B,S0",
         .to = "S0,S0",
         .collective = SBP_EXCHANGE,
         .axes = 2,
         .elements_sent = 32}}; /* a slice would give the wrong rows */
    sbp_router *router = router_on("h100", 1, "4x2", "8,8");
    for (int i = 0; i < SBP_COUNT(steps); i++) {
        sbp_step step = only_step(router, steps[i].from, steps[i].to);
        assert_int_equal(step.collective, steps[i].collective);
        assert_int_equal(step.axes, steps[i].axes);
        assert_int_equal(step.bytes, 4 * steps[i].elements_sent);
    }
}

static bool passes_whole(const sbp_route *found)
{
    int64_t whole = sbp_shape_elements(&found->shape);
    int count = found->steps.count;
    if (count == 0 || found->steps.at[0].from_elements == whole ||
        found->steps.at[count - 1].to_elements == whole)
        return false;
    for (int s = 0; s < count; s++)
        if (found->steps.at[s].to_elements == whole)
            return true;
    return false;
}

/* Small tensors are where a gather and a slice would be the cheapest. */
static void one_route_costs_what_the_table_says_and_gathers_no_whole_tensor(void **state)
{
    (void)state;
    static const char *const shapes[] = {"4,3", "1,2", "4096,3000"};
    sbp_config *config = NULL;
    assert_ok(try_config(&config, NULL, "cluster={device: h100, nodes: 2, devices_per_node: 6}"));
    for (int s = 0; s < SBP_COUNT(shapes); s++) {
        sbp_router *router = router_on("h100", 2, "2x3x2", shapes[s]);
        for (int pair = 0; pair < router->count * router->count; pair++) {
            const sbp_layout *from = &router->stop[pair / router->count].layout;
            const sbp_layout *to = &router->stop[pair % router->count].layout;
            sbp_route *alone = NULL;
            assert_ok(sbp_route_create(&alone, config, &router->kind.shape, SBP_FP32,
                                       &(sbp_placement){.mesh = router->topology->mesh}, from, NULL,
                                       to, &test_error));
            assert_int_equal(alone->ns, sbp_router_route(router, from, to)->ns);
            assert_false(passes_whole(alone) || passes_whole(sbp_router_route(router, from, to)));
            sbp_route_free(alone);
        }
    }
    sbp_config_free(config);
}

static void moving_a_split_gathers_nothing(void **state)
{
    (void)state;
    for (int p = 0; sbp_preset_at(p); p++)
        for (int nodes = 1; nodes <= 4; nodes *= 2) {
            const sbp_route *found =
                route(router_on(sbp_preset_at(p)->rates.name, nodes, "4x2", "16,16,16"), "S2,S0",
                      "S1,S1");
            for (int s = 0; s < found->steps.count; s++)
                assert_true(found->steps.at[s].to_elements <= 512);
        }
}

static void assert_bandwidth(sbp_step step, double bytes_per_s)
{
    assert_true(fabs((double)step.bytes / ((double)step.ns * 1e-9) / bytes_per_s - 1) < 0.03);
}

static void a_collective_runs_at_the_speed_of_the_links_that_it_crosses(void **state)
{
    (void)state;
    const sbp_preset *a100 = sbp_preset_find("a100-80gb");
    double node = 8 * a100->network.bytes_per_s;
    sbp_router *router = router_on("a100-80gb", 2, "2x8", "65536,65536");
    assert_bandwidth(only_step(router, "B,P", "B,B"), a100->link.bytes_per_s);
    assert_bandwidth(only_step(router, "P,B", "B,B"), node / 8); /* eight groups share the cards */
    assert_bandwidth(only_step(router, "P,P", "B,B"), node);
    /* Groups of three in nodes of eight: two of them straddle the middle node's edges. */
    router = router_on("a100-80gb", 3, "8x3", "65536,65536");
    assert_bandwidth(only_step(router, "B,P", "B,B"), node / 2);
}

static void a_slow_network_is_crossed_with_the_smallest_shards(void **state)
{
    (void)state;
    sbp_router *router = router_on("a100-80gb", 2, "2x8", "8192,8192");
    const sbp_route *found = route(router, "P,B", "B,B");
    assert_int_equal(found->steps.at[0].collective, SBP_SLICE);
    assert_true(found->ns < only_step(router, "P,B", "B,B").ns / 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layout_reaches_every_other_by_a_shortest_path),
        cmocka_unit_test(each_kind_of_change_is_its_collective),
        cmocka_unit_test(one_route_costs_what_the_table_says_and_gathers_no_whole_tensor),
        cmocka_unit_test(moving_a_split_gathers_nothing),
        cmocka_unit_test(a_collective_runs_at_the_speed_of_the_links_that_it_crosses),
        cmocka_unit_test(a_slow_network_is_crossed_with_the_smallest_shards),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
