/* Reshards, checked element by element. */
#include <math.h>

#include "planner/router.h"
#include "tests/support/ranks.h"

/* Sums up this rank's partial values with those of the ranks that hold the other terms. */
static void resolve_sums(float *values, int64_t count, const sbp_layout *layout, sbp_arena *arena)
{
    unsigned axes = sbp_layout_axes(layout, SBP_PARTIAL);
    if (!axes)
        return;
    sbp_group *group = NULL;
    assert_ok(sbp_comm_group(&group, world.comm, &world.mesh, axes, &test_error));
    if (!group->connected)
        assert_ok(world.comm->transport->connect(group, world.comm->world, &test_error));
    group->connected = true;
    MPI_Allreduce(sbp_copy(arena, values, (size_t)count * sizeof *values), values, (int)count,
                  MPI_FLOAT, MPI_SUM, group->mpi);
}

static void check_route(const sbp_route *route)
{
    sbp_arena *arena = sbp_arena_child(test_arena());
    int rank = world.comm->rank;
    sbp_shard from = sbp_shard_of(&route->shape, &world.mesh, &route->from, rank);
    sbp_shard to = sbp_shard_of(&route->shape, &world.mesh, &route->to, rank);
    int64_t count = sbp_shape_elements(&to.shape);
    float *before = SBP_NEW(arena, float, sbp_shape_elements(&from.shape));
    float *after = SBP_NEW(arena, float, count);
    for (int64_t i = 0; i < sbp_shape_elements(&from.shape); i++) {
        int64_t index = whole_index(&from, &route->shape, i);
        before[i] = (float)share_of((double)index - 20, index, &world.mesh, &route->from, rank);
    }
    for (int64_t i = 0; i < count; i++)
        after[i] = NAN;
    sbp_reshard *reshard = NULL;
    assert_ok(sbp_reshard_create(&reshard, world.comm, route, &test_error));
    assert_ok(sbp_reshard_run(reshard, after, before, &test_error));
    sbp_reshard_free(reshard);
    resolve_sums(after, count, &route->to, arena);
    for (int64_t i = 0; i < count; i++)
        if (after[i] != (float)(whole_index(&to, &route->shape, i) - 20))
            fail_msg("%s from %s to %s: element %d of rank %d is %g",
                     sbp_shape_text(&route->shape).text, sbp_layout_text(&route->from).text,
                     sbp_layout_text(&route->to).text, (int)i, rank, after[i]);
    sbp_arena_free(arena);
}

static sbp_router *router_for(const char *shape_text, bool with_max)
{
    sbp_shape shape = shape_of(shape_text);
    sbp_cluster cluster = sbp_cluster_of(sbp_preset_find("cpu"), world.mesh.size[0],
                                         world.comm->ranks / world.mesh.size[0]);
    sbp_routers *routers = NULL;
    assert_ok(sbp_routers_new(&routers, test_arena(), &cluster, &world.mesh, &test_error));
    return sbp_routers_get(routers, &shape, SBP_FP32, with_max);
}

/* Tries the cheapest route, and also the direct step where that is another. */
static void every_pair_of_layouts_keeps_the_tensor(void **state)
{
    (void)state;
    static const char *const shapes[] = {"7,5", "1,3", "4,1", "12,6", "3,4,5", "()"};
    for (int s = 0; s < SBP_COUNT(shapes); s++) {
        sbp_router *router = router_for(shapes[s], false);
        int stride =
            router->count > 25 && s > 0 ? 7 : 1; /* a sample of the largest meshes' pairs */
        for (int pair = 0; pair < router->count * router->count; pair += stride) {
            const sbp_layout ends[] = {router->stop[pair / router->count].layout,
                                       router->stop[pair % router->count].layout};
            const sbp_route *cheapest = sbp_router_route(router, &ends[0], &ends[1]);
            const sbp_route *direct = sbp_router_route_via(router, ends, 2);
            check_route(cheapest);
            if (direct && cheapest->steps.count > 1)
                check_route(direct);
        }
    }
}

static void partial_maxima_are_reduced_by_maximum(void **state)
{
    (void)state;
    sbp_router *router = router_for("5", true);
    for (int i = 0; i < router->count; i++)
        for (int j = 0; j < router->count; j++)
            if (router->stop[i].max && !router->stop[i].sum && !router->stop[j].max)
                check_route(
                    sbp_router_route(router, &router->stop[i].layout, &router->stop[j].layout));
}

static void a_failure_on_one_rank_reaches_all(void **state)
{
    (void)state;
    bool last = world.comm->rank == world.comm->ranks - 1;
    assert_refused(sbp_comm_agree(world.comm,
                                  last ? SBP_BAD_INPUT(&test_error, "only here") : SBP_OK,
                                  &test_error),
                   SBP_ERR_INPUT, "only here");

    sbp_route *route = NULL;
    sbp_reshard *reshard = NULL;
    sbp_layout layout = layout_of("B");
    assert_ok(sbp_route_create(&route, NULL, &(sbp_shape){0}, SBP_FP32, &(sbp_mesh){1, {17}},
                               &layout, &layout, &test_error));
    assert_refused(sbp_reshard_create(&reshard, world.comm, route, &test_error), SBP_ERR_INPUT,
                   "needs 17 ranks");
    sbp_route_free(route);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_pair_of_layouts_keeps_the_tensor),
        cmocka_unit_test(partial_maxima_are_reduced_by_maximum),
        cmocka_unit_test(a_failure_on_one_rank_reaches_all),
    };
    start_ranks(argc, argv);
    return stop_ranks(cmocka_run_group_tests(tests, NULL, NULL));
}
