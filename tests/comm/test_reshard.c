/* Placements, types and the promises of the API. Cases that need more ranks than there are skip. */
#include "libsbp/base/random.h"
#include "libsbp/number.h"
#include "tests/comm/check.h"
#include "tests/support/ranks.h"

static long allocations, splits;

/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the linker's --wrap gives these names */
void *__real_sbp_alloc(sbp_arena *arena, size_t count, size_t size);
void *__wrap_sbp_alloc(sbp_arena *arena, size_t count, size_t size);

void *__wrap_sbp_alloc(sbp_arena *arena, size_t count, size_t size)
{
    allocations++;
    return __real_sbp_alloc(arena, count, size);
}
/* NOLINTEND(*-reserved-identifier,cert-dcl*) */

static sbp_device real_device;
static sbp_transport real_transport;

static sbp_status counted_alloc(void **out, const sbp_device *dev, size_t size_bytes,
                                sbp_error *err)
{
    allocations++;
    return real_device.alloc(out, dev, size_bytes, err);
}

static sbp_status counted_connect(sbp_transport *t, sbp_group *group, MPI_Comm all, sbp_error *err)
{
    splits++;
    return real_transport.connect(t, group, all, err);
}

static int draw(int below)
{
    static uint64_t drawn;
    return (int)(sbp_random(7, drawn++) % (uint64_t)below);
}

/* Any ranks in any order, on a mesh of up to three axes. */
static sbp_placement draw_placement(void)
{
    int left = world.comm->ranks;
    int *ranks = SBP_NEW(test_arena(), int, left);
    for (int i = 0; i < left; i++) {
        int other = draw(i + 1);
        ranks[i] = ranks[other];
        ranks[other] = i;
    }
    sbp_placement placement = {{.axes = 1 + draw(3)}, draw(4) ? ranks : NULL};
    for (int a = 0; a < placement.mesh.axes; a++) {
        placement.mesh.size[a] = (int)sbp_min(left, 2 + draw(3) - !draw(6));
        left /= placement.mesh.size[a];
    }
    return placement;
}

static sbp_layout draw_layout(const sbp_mesh *mesh, const sbp_shape *shape)
{
    sbp_layout layout = {.axes = mesh->axes};
    for (int a = 0; a < mesh->axes; a++)
        layout.on[a] = SBP_PARTIAL + draw(shape->dims + 2);
    return layout;
}

/* NCCL's communicators are costly, so each pair of placements gets its own few. Slow links make
 * routes of more steps pay. */
static void a_sample_of_placements_shapes_and_types_keeps_the_tensor(void **state)
{
    (void)state;
    const char *given = getenv("SBP_TEST_SEEDS");
    int kinds[SBP_SEND_RECEIVE + 1] = {0};
    sbp_config *slow = NULL;
    assert_ok(try_config(&slow, NULL,
                         "cluster={device: cpu, levels: [{size: 4, bandwidth: 1 MB/s, "
                         "latency: 1 ns}, {size: 16, bandwidth: 10 MB/s, latency: 1 ns}]}"));
    for (long seeds = 2 * (given ? strtol(given, NULL, 10) : 20); seeds > 0; seeds--) {
        sbp_comm *comm = NULL;
        assert_ok(sbp_comm_create(&comm, MPI_COMM_WORLD, &world.options, &test_error));
        const sbp_placement source = draw_placement();
        const sbp_placement target = seeds % 4 ? draw_placement() : source;
        for (int i = 0; i < 30; i++) {
            sbp_shape shape = {.dims = draw(5)};
            for (int d = 0; d < shape.dims; d++)
                shape.extent[d] = 1 + draw(7);
            sbp_layout from = draw_layout(&source.mesh, &shape);
            sbp_layout to = draw_layout(&target.mesh, &shape);
            sbp_route *route = NULL;
            assert_ok(sbp_route_create(&route, i % 5 > 2 ? slow : NULL, &shape,
                                       (sbp_dtype)(i % (SBP_BYTES + 1)), &source, &from, &target,
                                       &to, &test_error));
            for (int s = 0; s < route->steps.count; s++)
                kinds[route->steps.at[s].collective]++;
            check_route(comm, route);
            sbp_route_free(route);
        }
        sbp_comm_free(comm);
    }
    sbp_config_free(slow);
    for (int k = 0; k < SBP_COUNT(kinds) && !given && world.comm->ranks >= 4; k++)
        assert_true(kinds[k] > 0);
}

static void every_type_is_moved_summed_and_maximised(void **state)
{
    (void)state;
    static const char *const ends[][2] = {{"S0", "B"}, {"S1", "S0"},    {"P", "B"},
                                          {"P", "S1"}, {"P(max)", "B"}, {"P(max)", "S0"},
                                          {"S1", "P"}};
    static const char *const shapes[] = {"840,8", "11,5"};
    for (sbp_dtype dtype = SBP_FP32; dtype <= SBP_BYTES; dtype++)
        for (int i = 0; i < SBP_COUNT(ends) * SBP_COUNT(shapes); i++) {
            const sbp_route *route =
                route_of(shapes[i % 2], dtype, world.mesh_text, ends[i / 2][0], ends[i / 2][1]);
            sbp_trial trial = {.wrong_elements = -1};
            check_route(world.comm, route);
            assert_ok(sbp_route_try(&trial, world.comm, route, 0, &test_error));
            assert_int_equal(trial.wrong_elements, 0);
        }
}

/* A route whose last step is left out ends with a partial sum. */
static void a_trial_notices_wrong_elements(void **state)
{
    (void)state;
    sbp_route broken = *route_of("3,4", SBP_FP32, "2", "P", "B");
    sbp_trial trial = {0};
    broken.steps.count = 0;
    assert_ok(sbp_route_try(&trial, world.comm, &broken, 0, &test_error));
    assert_in_range(trial.wrong_elements, 12, 24);
}

/* The first value that this rank ends with, where element i is i - 20; NaN outside the mesh. */
static double run_pitfall(const sbp_route *route)
{
    if (sbp_route_ranks(route) > world.comm->ranks)
        skip();
    float first = NAN;
    checked_reshard c = check_prepare(world.comm, route);
    check_fill(&c, 0);
    assert_ok(sbp_reshard_begin(c.reshard, c.to, c.from, &test_error));
    assert_ok(sbp_reshard_end(c.reshard, &test_error));
    check_result(&c);
    if (c.to)
        world.comm->device->download(world.comm->device, &first, c.to, sizeof first);
    check_free(&c);
    return first + 20;
}

static void an_axis_of_size_one_takes_no_step(void **state)
{
    (void)state;
    const sbp_route *route = route_of("6,6", SBP_FP32, "2x1", "S0,P", "S0,S0");
    double first = run_pitfall(route);
    assert_int_equal(route->steps.count, 0);
    assert_true(world.comm->rank >= 2 || first == 18 * world.comm->rank);
}

static void an_uneven_all_to_all_evens_out(void **state)
{
    (void)state;
    const sbp_route *route = route_of("3,4,5", SBP_FP32, "2", "S0", "S1");
    double first = run_pitfall(route);
    for (int rank = 0; rank < 2; rank++) {
        sbp_shard shard = sbp_route_shard(route, 1, &route->to, rank);
        assert_string_equal(sbp_shape_text(&shard.shape).text, "(3,2,5)");
    }
    assert_true(world.comm->rank >= 2 || first == 10 * world.comm->rank);
}

static void nested_splits_keep_their_order(void **state)
{
    (void)state;
    double row = run_pitfall(route_of("4,1", SBP_FP32, "2x2", "B,S0", "S0,S0"));
    assert_true(world.comm->rank >= 4 || row == world.comm->rank);
}

static void replicas_are_never_summed(void **state)
{
    (void)state;
    double first = run_pitfall(route_of("4,1", SBP_FP32, "2x2", "S0,B", "B,B"));
    assert_true(world.comm->rank >= 4 || first == 0);
    run_pitfall(route_of("4,1", SBP_FP32, "2x2", "S0,B", "P,P"));
}

static void moving_two_splits_gathers_nothing(void **state)
{
    (void)state;
    const sbp_route *route = route_of("16,16,16", SBP_FP32, "4x2", "S2,S0", "S1,S1");
    for (int s = 0; s < route->steps.count; s++)
        assert_true(route->steps.at[s].to_elements <= 512);
    run_pitfall(route);
}

static void reshards_repeat_together_without_allocating(void **state)
{
    (void)state;
    static const char *const ends[][2] = {
        {"S1", "S0"}, {"P", "S1"}, {"S1", "B"}, {"P", "B"}, {"S0", "S1"}};
    enum { COUNT = SBP_COUNT(ends) };
    sbp_comm *comm = NULL;
    assert_ok(sbp_comm_create(&comm, MPI_COMM_WORLD, &world.options, &test_error));
    real_device = *comm->device;
    real_transport = *comm->transport;
    if (comm->device == &sbp_cpu)
        comm->device = sbp_copy(test_arena(), &sbp_cpu, sizeof sbp_cpu);
    ((sbp_device *)comm->device)->alloc = counted_alloc;
    comm->transport->connect = counted_connect;

    checked_reshard c[COUNT];
    for (int i = 0; i < COUNT; i++)
        c[i] = check_prepare(comm,
                             route_of("130,70", SBP_FP32, world.mesh_text, ends[i][0], ends[i][1]));
    static const int in_order[] = {0, 1, 2, 3, 4, 5, 6, 7};
    sbp_route renamed =
        *route_of("4", SBP_FP32, sbp_print(test_arena(), "1x%d", comm->ranks), "B,P", "B,B");
    renamed.placement[0].ranks = renamed.placement[1].ranks = comm->rank ? NULL : in_order;
    check_route(comm, &renamed);
    assert_int_equal(splits, 1);
    assert_true(allocations > 0);
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < COUNT; i++)
            check_fill(&c[i], 100 * round + i);
        allocations = 0;
        for (int i = 0; i < COUNT; i++)
            assert_ok(sbp_reshard_begin(c[i].reshard, c[i].to, c[i].from, &test_error));
        for (int i = 0; i < COUNT; i++)
            assert_ok(sbp_reshard_end(c[(2 * i + round) % COUNT].reshard, &test_error));
        assert_int_equal(allocations, 0);
        for (int i = 0; i < COUNT; i++)
            check_result(&c[i]);
    }
    for (int i = 0; i < COUNT; i++)
        check_free(&c[i]);
    sbp_comm_free(comm);
}

static void a_communicator_of_some_ranks_works_alone(void **state)
{
    (void)state;
    MPI_Comm half = MPI_COMM_NULL;
    sbp_comm *comm = NULL;
    sbp_text mesh = {0};

    MPI_Comm_split(MPI_COMM_WORLD, world.comm->rank % 2, -world.comm->rank, &half);
    assert_ok(sbp_comm_create(&comm, half, &world.options, &test_error));
    MPI_Comm_free(&half);
    sbp_text_add(&mesh, "%d", comm->ranks);
    check_route(comm,
                route_of("9,5", SBP_FP32, mesh.text, world.comm->rank % 2 ? "P" : "S0", "S1"));
    sbp_comm_free(comm);
}

static void misuse_is_refused_and_spoils_nothing(void **state)
{
    (void)state;
    checked_reshard c =
        check_prepare(world.comm, route_of("16,16", SBP_FP32, world.mesh_text, "S0", "S1"));
    float host[16 * 16];
    check_fill(&c, 0);
    assert_refused(sbp_reshard_end(c.reshard, &test_error), SBP_ERR_INPUT, "has not begun");
    assert_refused(sbp_reshard_begin(c.reshard, NULL, c.from, &test_error), SBP_ERR_INPUT,
                   "`to` is NULL");
    assert_refused(sbp_reshard_begin(c.reshard, (char *)c.from + 4, c.from, &test_error),
                   SBP_ERR_INPUT, "overlap");
    if (world.options.transport == SBP_TRANSPORT_NCCL)
        assert_refused(sbp_reshard_begin(c.reshard, c.to, host, &test_error), SBP_ERR_INPUT,
                       "GPU's memory");
    assert_ok(sbp_reshard_begin(c.reshard, c.to, c.from, &test_error));
    assert_refused(sbp_reshard_begin(c.reshard, c.to, c.from, &test_error), SBP_ERR_INPUT,
                   "under way");
    sbp_reshard_free(c.reshard); /* which ends it */
    c.reshard = NULL;
    check_result(&c);
    check_free(&c);
}

static void a_failure_on_one_rank_reaches_all(void **state)
{
    (void)state;
    bool last = world.comm->rank == world.comm->ranks - 1;
    sbp_reshard *reshard = NULL;
    assert_refused(sbp_comm_agree(world.comm,
                                  last ? SBP_BAD_INPUT(&test_error, "only here") : SBP_OK,
                                  &test_error),
                   SBP_ERR_INPUT, "only here");
    assert_refused(sbp_reshard_create(&reshard, world.comm,
                                      route_of("()", SBP_FP32, "65", "B", "B"), &test_error),
                   SBP_ERR_INPUT, "needs 65 ranks");
    assert_refused(sbp_reshard_create(&reshard, world.comm,
                                      route_of(last ? "4,5" : "5,4", SBP_FP32, "2", "S0", "B"),
                                      &test_error),
                   SBP_ERR_INPUT, "different routes");
    assert_null(reshard);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sample_of_placements_shapes_and_types_keeps_the_tensor),
        cmocka_unit_test(every_type_is_moved_summed_and_maximised),
        cmocka_unit_test(a_trial_notices_wrong_elements),
        cmocka_unit_test(an_axis_of_size_one_takes_no_step),
        cmocka_unit_test(an_uneven_all_to_all_evens_out),
        cmocka_unit_test(nested_splits_keep_their_order),
        cmocka_unit_test(replicas_are_never_summed),
        cmocka_unit_test(moving_two_splits_gathers_nothing),
        cmocka_unit_test(reshards_repeat_together_without_allocating),
        cmocka_unit_test(a_communicator_of_some_ranks_works_alone),
        cmocka_unit_test(misuse_is_refused_and_spoils_nothing),
        cmocka_unit_test(a_failure_on_one_rank_reaches_all),
    };
    start_ranks(argc, argv);
    return stop_ranks(cmocka_run_group_tests(tests, NULL, NULL));
}
