/* Shards of more than 2^31 elements, on 2 ranks or more. They are bytes, to keep the memory small.
 */
#include <unistd.h>

#include "tests/comm/check.h"
#include "tests/support/ranks.h"

/* The values repeat with a prime period, so a count that is cut to 31 or 32 bits shifts them. */
enum { PERIOD = 251, CHUNK = PERIOD << 14 };

#define LARGE ((INT64_C(1) << 31) + 1001)

static unsigned char chunk[CHUNK], pattern[3][CHUNK + PERIOD]; /* one term, and sums of them */
static void *buffer[2];

/* Fills the source, or compares the target. */
static void visit(const sbp_route *route, int side, int terms)
{
    const sbp_device *device = world.comm->device;
    sbp_shard shard =
        sbp_route_shard(route, side, side ? &route->to : &route->from,
                        sbp_placement_index(&route->placement[side], world.comm->rank));
    int64_t length = sbp_shard_row_length(&shard);
    for (int64_t row = 0; row < sbp_shard_rows(&shard); row++)
        for (int64_t done = 0; done < length; done += CHUNK) {
            int64_t first = whole_index(&shard, &route->shape, row * length + done);
            const unsigned char *expected = pattern[terms - 1] + first % PERIOD;
            size_t size = (size_t)sbp_min(CHUNK, length - done);
            char *at = (char *)buffer[side] + row * length + done;
            if (side == 0) {
                device->upload(device, at, expected, size);
                continue;
            }
            device->download(device, chunk, at, size);
            assert_true(memcmp(chunk, expected, size) == 0);
            device->zero(device, at, size);
        }
}

static void check_large(sbp_shape shape, int devices, int from, int to)
{
    const int64_t needed_bytes = INT64_C(15) << 30;
    if ((int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) < needed_bytes ||
        devices > world.comm->ranks)
        skip();
    for (int side = 0; side < 2 && !buffer[side]; side++)
        assert_ok(
            sbp_comm_alloc(&buffer[side], world.comm, world.comm->arena, LARGE + 8, &test_error));
    for (int i = 0; i < CHUNK + PERIOD; i++)
        for (int terms = 1; terms <= 3; terms++)
            pattern[terms - 1][i] = (unsigned char)(i % PERIOD * terms);
    sbp_route *route = NULL;
    sbp_reshard *reshard = NULL;
    assert_ok(sbp_route_create(&route, NULL, &shape, SBP_BYTES,
                               &(sbp_placement){.mesh = {1, {devices}}}, &(sbp_layout){1, {from}},
                               NULL, &(sbp_layout){1, {to}}, &test_error));
    assert_ok(sbp_reshard_create(&reshard, world.comm, route, &test_error));
    visit(route, 0, 1);
    assert_ok(sbp_reshard_begin(reshard, buffer[1], buffer[0], &test_error));
    assert_ok(sbp_reshard_end(reshard, &test_error));
    visit(route, 1, from == SBP_PARTIAL ? devices : 1);
    sbp_reshard_free(reshard);
    sbp_route_free(route);
}

static void one_message_is_larger_than_an_int(void **state)
{
    (void)state;
    check_large((sbp_shape){2, {1, LARGE}}, 2, 0, SBP_BROADCAST);
}

static void rows_are_longer_than_an_int(void **state)
{
    (void)state;
    check_large((sbp_shape){2, {2, LARGE}}, 2, 0, 1);
}

static void an_all_reduce_is_larger_than_an_int(void **state)
{
    (void)state;
    check_large((sbp_shape){1, {LARGE}}, 2, SBP_PARTIAL, SBP_BROADCAST);
}

static void a_scattered_piece_is_larger_than_an_int(void **state)
{
    (void)state;
    check_large((sbp_shape){2, {1, LARGE}}, 2, SBP_PARTIAL, 0);
}

/* More than two ranks reduce by another path. */
static void a_scatter_among_three_is_larger_than_an_int(void **state)
{
    (void)state;
    check_large((sbp_shape){1, {LARGE}}, 3, SBP_PARTIAL, 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_message_is_larger_than_an_int),
        cmocka_unit_test(rows_are_longer_than_an_int),
        cmocka_unit_test(an_all_reduce_is_larger_than_an_int),
        cmocka_unit_test(a_scattered_piece_is_larger_than_an_int),
        cmocka_unit_test(a_scatter_among_three_is_larger_than_an_int),
    };
    start_ranks(argc, argv);
    return stop_ranks(cmocka_run_group_tests(tests, NULL, NULL));
}
