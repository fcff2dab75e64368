#include "planner/reshard/router.h"

#include <assert.h>
#include <string.h>

#include "planner/solver/unconstrained/minplus.h"

enum { MOST_LAYOUTS = 4096 }; /* a table of 128 MiB: 6-D tensors on 4 axes */

static int count_layouts(const sbp_mesh *mesh, int states)
{
    int count = 1;
    for (int a = sbp_mesh_split_axes(mesh); a > 0; a--)
        count *= states;
    return count;
}

sbp_status sbp_routers_new(sbp_routers **out, sbp_arena *arena, const sbp_cluster *cluster,
                           const sbp_mesh *mesh, sbp_error *err)
{
    SBP_TRY(sbp_mesh_check(mesh, err));
    if (sbp_mesh_split_axes(mesh) > SBP_MAX_PLANNED_AXES)
        return SBP_BAD_INPUT(
            err, "mesh %s has %d axes, and planning takes at most %d; merge two of them",
            sbp_mesh_text(mesh).text, sbp_mesh_split_axes(mesh), SBP_MAX_PLANNED_AXES);
    if (sbp_cluster_devices(cluster) % sbp_mesh_devices(mesh) != 0)
        return SBP_BAD_INPUT(err, "mesh %s has %d devices, and the cluster has %d",
                             sbp_mesh_text(mesh).text, sbp_mesh_devices(mesh),
                             sbp_cluster_devices(cluster));
    sbp_routers *routers = *out = SBP_NEW(arena, sbp_routers, 1);
    routers->topology.arena = routers->known.arena = arena;
    routers->topology.cluster = *cluster;
    routers->topology.mesh = *mesh;
    routers->topology.stages = sbp_cluster_devices(cluster) / sbp_mesh_devices(mesh);
    return SBP_OK;
}

sbp_status sbp_routers_check(const sbp_routers *routers, const sbp_shape *shape, sbp_error *err)
{
    const sbp_mesh *mesh = &routers->topology.mesh;
    int count = count_layouts(mesh, shape->dims + 2);
    if (count > MOST_LAYOUTS)
        return SBP_BAD_INPUT(
            err,
            "shape %s has %d layouts on mesh %s, and planning takes at most %d; use fewer axes",
            sbp_shape_text(shape).text, count, sbp_mesh_text(mesh).text, MOST_LAYOUTS);
    return SBP_OK;
}

static unsigned splits_on(const sbp_router *router, int axis)
{
    return ((1U << router->kind.shape.dims) - 1) & ~router->kind.unsplit[axis];
}

/* A layout's number has one digit for each axis of more than one device. */
static int digit_of(const sbp_router *router, int axis, int state)
{
    unsigned splits = splits_on(router, axis);
    if (sbp_has(router->kind.fixed, axis))
        return !sbp_is_split(state) || !sbp_has(splits, state);
    if (sbp_is_split(state))
        return sbp_has(splits, state) ? 1 + __builtin_popcount(splits & ((1U << state) - 1))
                                      : router->states[axis];
    return state == SBP_BROADCAST ? 0 : __builtin_popcount(splits) + (state == SBP_PARTIAL ? 1 : 2);
}

static int state_of(const sbp_router *router, int axis, int digit)
{
    int state = SBP_PARTIAL_MAX;
    while (digit_of(router, axis, state) != digit)
        state++;
    return state;
}

int sbp_router_index(const sbp_router *router, const sbp_layout *layout)
{
    const sbp_mesh *mesh = &router->topology->mesh;
    int index = 0;
    for (int a = 0; a < mesh->axes; a++) {
        int digit = digit_of(router, a, layout->on[a]);
        if (digit >= router->states[a])
            return -1;
        if (mesh->size[a] > 1)
            index = index * router->states[a] + digit;
    }
    return index;
}

static void list_layouts(sbp_router *router, sbp_arena *arena)
{
    const sbp_mesh *mesh = &router->topology->mesh;
    const sbp_router_kind *kind = &router->kind;
    int unsplit = sbp_dtype_is_integer(kind->dtype) ? 1 : kind->may_be_max ? 3 : 2;
    router->count = 1;
    for (int a = 0; a < mesh->axes; a++) {
        router->states[a] =
            sbp_has(kind->fixed, a) ? 1 : __builtin_popcount(splits_on(router, a)) + unsplit;
        router->count *= mesh->size[a] > 1 ? router->states[a] : 1;
    }
    router->whole_elements = sbp_stored_elements(&kind->sparsity, &kind->shape, &kind->shape);
    router->stop = SBP_NEW(arena, sbp_stop, router->count);
    router->dual = SBP_NEW(arena, int, router->count);
    for (int i = 0; i < router->count; i++) {
        sbp_layout layout = sbp_layout_uniform(mesh, SBP_BROADCAST);
        for (int a = mesh->axes - 1, rest = i; a >= 0; a--)
            if (mesh->size[a] > 1) {
                layout.on[a] = state_of(router, a, rest % router->states[a]);
                rest /= router->states[a];
            }
        sbp_layout dual = sbp_layout_dual(&layout, mesh);
        router->stop[i] = sbp_stop_at(&kind->shape, mesh, &layout);
        router->dual[i] = sbp_router_index(router, &dual);
        if (sbp_is_sparse(&kind->sparsity)) {
            const sbp_shape local = sbp_largest_shard(&kind->shape, mesh, &layout);
            router->stop[i].elements = sbp_stored_elements(&kind->sparsity, &kind->shape, &local);
            router->stop[i].outer_dims = 1U << kind->sparsity.dim; /* rows go expert by expert */
        }
    }
}

sbp_router *sbp_routers_get(sbp_routers *routers, const sbp_router_kind *kind)
{
    enum { HEAD = 5 };
    const sbp_sparsity *sparsity = &kind->sparsity;
    int64_t key[HEAD + SBP_MAX_DIMS] = {(int64_t)kind->dtype << SBP_MAX_AXES | kind->fixed,
                                        2 * sparsity->dim + kind->may_be_max};
    memcpy(&key[2], &sparsity->density, sizeof *key);
    memcpy(&key[3], &sparsity->imbalance, sizeof *key);
    for (int a = 0; a < routers->topology.mesh.axes; a++)
        key[4] = (int64_t)((uint64_t)key[4] << SBP_MAX_DIMS |
                           (kind->unsplit[a] & ((1U << kind->shape.dims) - 1)));
    for (int d = 0; d < kind->shape.dims; d++)
        key[HEAD + d] = kind->shape.extent[d];
    void **known =
        sbp_map_slot(&routers->known, key, (size_t)(HEAD + kind->shape.dims) * sizeof *key);
    if (!*known) {
        sbp_arena *arena = routers->known.arena;
        sbp_router *router = SBP_NEW(arena, sbp_router, 1);
        *router =
            (sbp_router){.topology = &routers->topology, .kind = *kind, .routes.arena = arena};
        list_layouts(router, arena);
        *known = router;
    }
    return *known;
}

static bool priced_step(sbp_step *out, const sbp_router *router, int from, int to)
{
    if (!sbp_step_between(out, &router->stop[from], &router->stop[to]))
        return false;
    sbp_topology_price(router->topology, out, router->kind.dtype);
    return true;
}

static bool is_whole(const sbp_router *router, int64_t layout)
{
    return router->stop[layout].elements == router->whole_elements;
}

/* Floyd and Warshall's algorithm over the pivots that are whole, or over the others. It takes them
 * a batch at a time, so that each row passes through the cache once a batch: the pivots' rows are
 * finished first, and then all others. */
static void close_paths(int64_t *ns, const sbp_router *router, bool whole)
{
    enum { BATCH = 32 };
    int64_t n = router->count;
    for (int64_t first = 0; first < n; first += BATCH) {
        int64_t stop = sbp_min(n, first + BATCH);
        for (int64_t k = first; k < stop; k++)
            for (int64_t i = first; i < stop && is_whole(router, k) == whole; i++)
                if (i != k)
                    sbp_minplus_relax(ns + i * n, ns + k * n, ns[i * n + k], (int)n);
        for (int64_t i = 0; i < n; i++)
            for (int64_t k = first; k < stop && (i < first || i >= stop); k++)
                if (is_whole(router, k) == whole && ns[i * n + k] < SBP_FORBIDDEN)
                    sbp_minplus_relax(ns + i * n, ns + k * n, ns[i * n + k], (int)n);
    }
}

/* A route may pass through a layout that gives a rank the whole tensor only if one of its ends
 * does. */
static void find_paths(int64_t *ns, const sbp_router *router)
{
    int64_t n = router->count;
    close_paths(ns, router, false);
    sbp_arena *scratch = sbp_arena_child(router->routes.arena);
    const int64_t *without_whole = SBP_COPY(scratch, ns, n * n);
    close_paths(ns, router, true);
    for (int64_t i = 0; i < n; i++)
        for (int64_t j = 0; j < n && !is_whole(router, i); j++)
            if (!is_whole(router, j))
                ns[i * n + j] = without_whole[i * n + j];
    sbp_arena_free(scratch);
}

static sbp_table find_distances(sbp_router *router, bool is_of_network)
{
    enum { WORK_OF_A_STEP = 20, RELAXED_AT_ONCE = 8 };
    int n = router->count;
    int64_t *ns = SBP_NEW(router->routes.arena, int64_t, (int64_t)n * n);
    sbp_step step;
    for (int i = 0; i < n; i++)
        for (int j = 0; j < n; j++)
            if (i != j && !priced_step(&step, router, i, j))
                ns[(int64_t)i * n + j] = SBP_FORBIDDEN;
            else if (i != j && (!is_of_network || sbp_step_is_on_network(&step)))
                ns[(int64_t)i * n + j] = step.ns;
    find_paths(ns, router);
    router->topology->work += (int64_t)n * n * (WORK_OF_A_STEP + n / RELAXED_AT_ONCE);
    return (sbp_table){{n, n}, ns};
}

const sbp_table *sbp_router_distances(sbp_router *router)
{
    if (!router->distance.cost)
        router->distance = find_distances(router, false);
    return &router->distance;
}

const sbp_table *sbp_router_network_distances(sbp_router *router)
{
    if (!router->network_distance.cost)
        router->network_distance = find_distances(router, true);
    return &router->network_distance;
}

static sbp_route *empty_route(const sbp_router *router, int at)
{
    sbp_route *route = SBP_NEW(router->routes.arena, sbp_route, 1);
    route->shape = router->kind.shape;
    route->dtype = router->kind.dtype;
    route->placement[0].mesh = route->placement[1].mesh = router->topology->mesh;
    route->from = route->to = router->stop[at].layout;
    return route;
}

static void extend(const sbp_router *router, sbp_route *route, const sbp_step *step)
{
    *SBP_PUSH(router->routes.arena, route->steps) = *step;
    route->to = step->to;
    route->ns += step->ns;
}

/* Every step costs something, so following steps that use up the distance exactly must arrive. A
 * shortest path to a split goal may have to be followed to its last whole layout first, since the
 * table's distances between split layouts do not count those. */
static void follow(sbp_router *router, sbp_route *route, int at, int goal)
{
    while (at != goal) {
        sbp_matrix ns = sbp_matrix_from(sbp_router_distances(router), 0);
        int64_t left = sbp_matrix_at(&ns, at, goal);
        sbp_step step;
        int next = -1;
        for (int tried = -1; tried < router->count && next < 0; tried++) {
            int k = tried < 0 ? goal : tried;
            bool allowed = !is_whole(router, k) || is_whole(router, at) || is_whole(router, goal);
            if (allowed && priced_step(&step, router, at, k) &&
                step.ns + sbp_matrix_at(&ns, k, goal) == left) {
                extend(router, route, &step);
                next = k;
            }
        }
        for (int k = 0; k < router->count && next < 0; k++)
            if (k != at && is_whole(router, k) &&
                sbp_matrix_at(&ns, at, k) + sbp_matrix_at(&ns, k, goal) == left) {
                follow(router, route, at, k);
                next = k;
            }
        assert(next >= 0);
        at = next;
    }
}

static sbp_route *trace(sbp_router *router, int at, int goal)
{
    if (at != goal &&
        sbp_router_distances(router)->cost[(int64_t)at * router->count + goal] >= SBP_FORBIDDEN)
        return NULL;
    sbp_route *route = empty_route(router, at);
    follow(router, route, at, goal);
    return route;
}

const sbp_route *sbp_router_route(sbp_router *router, const sbp_layout *from, const sbp_layout *to)
{
    int ends[2] = {sbp_router_index(router, from), sbp_router_index(router, to)};
    if (ends[0] < 0 || ends[1] < 0)
        return NULL;
    void **known = sbp_map_slot(&router->routes, ends, sizeof ends);
    if (!*known)
        *known = trace(router, ends[0], ends[1]);
    return *known;
}

const sbp_route *sbp_router_route_via(sbp_router *router, const sbp_layout *stops, int count)
{
    int at = sbp_router_index(router, &stops[0]);
    if (at < 0)
        return NULL;
    sbp_route *route = empty_route(router, at);
    for (int i = 1; i < count; i++) {
        int next = sbp_router_index(router, &stops[i]);
        sbp_step step;
        if (next < 0 || !priced_step(&step, router, at, next))
            return NULL;
        extend(router, route, &step);
        at = next;
    }
    return route;
}

const sbp_route *sbp_router_ring(sbp_router *router, int from, int to, bool is_gradient)
{
    const sbp_stop *stop = router->stop;
    sbp_step step;
    for (int a = 0; a < stop->layout.axes; a++)
        if (stop[from].layout.on[a] != stop[to].layout.on[a] && stop[from].layout.on[a] != 1)
            return NULL;
    if (!sbp_step_between(&step, &stop[from], &stop[to]) || step.collective != SBP_ALL_GATHER)
        return NULL;
    const int key[] = {from, to, is_gradient};
    void **known = sbp_map_slot(&router->routes, key, sizeof key);
    if (!*known) {
        const sbp_layout ends[] = {stop[is_gradient ? router->dual[to] : from].layout,
                                   stop[is_gradient ? router->dual[from] : to].layout};
        *known = (void *)sbp_router_route_via(router, ends, 2);
    }
    return *known;
}
