#include "tests/comm/check.h"

#include "libsbp/number.h"

typedef struct {
    const sbp_mesh *mesh;
    const sbp_layout *layout;
    int index;
    sbp_shard shard;
    int64_t count;
    size_t size_bytes;
} end;

static end end_of(const checked_reshard *c, int side)
{
    const sbp_route *route = c->route;
    end e = {.mesh = &route->placement[side].mesh,
             .layout = side ? &route->to : &route->from,
             .index = sbp_placement_index(&route->placement[side], c->comm->rank)};
    if (e.index >= 0) {
        assert_ok(sbp_shard_find(&e.shard, &route->shape, e.mesh, e.layout, e.index, &test_error));
        e.count = sbp_shape_elements(&e.shard.shape);
    }
    e.size_bytes = (size_t)(e.count * sbp_dtype_bytes(route->dtype));
    return e;
}

/* Exact in the type, sums included. Those of int64 need both of its halves. */
static double value_at(const checked_reshard *c, int64_t index)
{
    sbp_dtype dtype = c->route->dtype;
    index += c->salt;
    return (double)(sbp_dtype_bytes(dtype) < 4 ? index % 127 + 3
                    : dtype == SBP_INT64       ? (index - 20) * 0x100000003
                                               : index - 20);
}

static void *source_values(const checked_reshard *c, const end *e)
{
    void *host = sbp_alloc(c->arena, 1, e->size_bytes);
    for (int64_t i = 0; i < e->count; i++) {
        int64_t index = whole_index(&e->shard, &c->route->shape, i);
        sbp_element_set(host, i, c->route->dtype,
                        share_of(value_at(c, index), index, e->mesh, e->layout, e->index));
    }
    return host;
}

static void *download(const checked_reshard *c, const void *memory, size_t size_bytes)
{
    void *host = sbp_alloc(c->arena, 1, size_bytes);
    if (size_bytes)
        c->comm->device->download(c->comm->device, host, memory, size_bytes);
    return host;
}

checked_reshard check_prepare(sbp_comm *comm, const sbp_route *route)
{
    checked_reshard c = {.comm = comm, .route = route, .arena = sbp_arena_child(test_arena())};
    for (int side = 0; side < 2; side++) {
        int64_t bytes = (int64_t)end_of(&c, side).size_bytes;
        if (bytes)
            assert_ok(sbp_comm_alloc(side ? &c.to : &c.from, comm, c.arena, bytes, &test_error));
    }
    assert_ok(sbp_reshard_create(&c.reshard, comm, route, &test_error));
    return c;
}

void check_fill(checked_reshard *c, int salt)
{
    const sbp_device *device = c->comm->device;
    end from = end_of(c, 0);
    size_t to_bytes = end_of(c, 1).size_bytes;
    c->salt = salt;
    if (c->from)
        device->upload(device, c->from, source_values(c, &from), from.size_bytes);
    if (c->to)
        device->upload(device, c->to, memset(sbp_alloc(c->arena, 1, to_bytes), 0xee, to_bytes),
                       to_bytes);
}

/* The terms of partial values meet in a table with a whole tensor for each replica. */
void check_result(const checked_reshard *c)
{
    const sbp_route *route = c->route;
    end from = end_of(c, 0);
    end to = end_of(c, 1);
    assert_memory_equal(download(c, c->from, from.size_bytes), source_values(c, &from),
                        from.size_bytes);
    const void *result = download(c, c->to, to.size_bytes);
    unsigned replicated = sbp_layout_axes(to.layout, SBP_BROADCAST);
    int64_t whole = sbp_shape_elements(&route->shape);
    int cells = (int)whole * sbp_group_size(to.mesh, replicated);
    double *table = SBP_NEW(c->arena, double, cells);
    double *own = table + (to.count ? whole * sbp_group_index(to.mesh, replicated, to.index) : 0);
    bool is_max = sbp_layout_axes(to.layout, SBP_PARTIAL_MAX);
    for (int i = 0; i < cells && is_max; i++)
        table[i] = -INFINITY;
    for (int64_t i = 0; i < to.count; i++)
        own[whole_index(&to.shard, &route->shape, i)] = sbp_element_get(result, i, route->dtype);
    if (sbp_layout_is_partial(to.layout))
        MPI_Allreduce(MPI_IN_PLACE, table, cells, MPI_DOUBLE, is_max ? MPI_MAX : MPI_SUM,
                      c->comm->world);
    for (int64_t i = 0; i < to.count; i++) {
        int64_t index = whole_index(&to.shard, &route->shape, i);
        if ((route->dtype == SBP_BYTES ? fmod(own[index], 256) : own[index]) != value_at(c, index))
            fail_msg("%s %s from %s on %s to %s on %s: element %d of rank %d is %g, not %g",
                     sbp_shape_text(&route->shape).text, sbp_dtype_name(route->dtype),
                     sbp_layout_text(from.layout).text, sbp_mesh_text(from.mesh).text,
                     sbp_layout_text(to.layout).text, sbp_mesh_text(to.mesh).text, (int)i,
                     c->comm->rank, own[index], value_at(c, index));
    }
}

void check_free(checked_reshard *c)
{
    sbp_reshard_free(c->reshard);
    sbp_arena_free(c->arena);
}

void check_route(sbp_comm *comm, const sbp_route *route)
{
    checked_reshard c = check_prepare(comm, route);
    check_fill(&c, 0);
    assert_ok(sbp_reshard_begin(c.reshard, c.to, c.from, &test_error));
    assert_ok(sbp_reshard_end(c.reshard, &test_error));
    check_result(&c);
    check_free(&c);
}

static void free_route(void *route)
{
    sbp_route_free(route);
}

const sbp_route *route_of(const char *shape, sbp_dtype dtype, const char *mesh, const char *from,
                          const char *to)
{
    sbp_route *route = NULL;
    assert_ok(sbp_route_create(&route, NULL, (sbp_shape[]){shape_of(shape)}, dtype,
                               &(sbp_placement){.mesh = mesh_of(mesh)},
                               (sbp_layout[]){layout_of(from)}, NULL, (sbp_layout[]){layout_of(to)},
                               &test_error));
    sbp_arena_defer(test_arena(), free_route, route);
    return route;
}
