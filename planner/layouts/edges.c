#include "planner/layouts/edges.h"

#include "planner/cost/cost.h"

sbp_exposure sbp_exposure_of(int parts)
{
    return (sbp_exposure){.parts = {SBP_EXPOSURE_PARTS, parts, parts, parts, parts}};
}

bool sbp_exposure_equal(const sbp_exposure *a, const sbp_exposure *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

sbp_exposure sbp_least_exposure(const sbp_device_rates *device)
{
    return sbp_exposure_of(SBP_EXPOSURE_PARTS - (int)(device->overlap * SBP_EXPOSURE_PARTS));
}

static int64_t exposed(int64_t ns, int parts)
{
    return ns < SBP_FORBIDDEN ? ns - ns / SBP_EXPOSURE_PARTS * (SBP_EXPOSURE_PARTS - parts) : ns;
}

/* Of keys or values that go from `from` to `to` round a ring, with their gradient; else -1. */
static int64_t ring_ns(sbp_router *router, int from, int to, sbp_edge_traffic t, int parts)
{
    const sbp_route *there = sbp_router_ring(router, from, to, false);
    if (!there)
        return -1;
    const sbp_route *back = sbp_router_ring(router, from, to, true);
    return exposed(
        sbp_cost_add(sbp_cost_times(there->ns, t.forward), sbp_cost_times(back->ns, t.gradient)),
        parts);
}

/* Of a gradient's way to the state, whose route takes `ns` by itself. */
static int64_t bucketed_ns(sbp_router *router, int from, int to, int64_t ns)
{
    sbp_step step;
    if (!sbp_step_between(&step, &router->stop[from], &router->stop[to]))
        return ns;
    sbp_topology_price(router->topology, &step, router->kind.dtype);
    return step.ns == ns ? sbp_topology_bucketed_ns(router->topology, step, router->kind.dtype)
                         : ns;
}

int64_t sbp_weighted_ns(int64_t ns, int64_t network_ns, int64_t bubble,
                        const sbp_exposure *exposure)
{
    if (ns >= SBP_FORBIDDEN || (!bubble && !exposure->network))
        return ns;
    double share = (double)exposure->network / SBP_EXPOSURE_PARTS;
    double own = (double)ns * (1 + (double)bubble / SBP_EXPOSURE_PARTS);
    double weighted = own * (1 - share) + (double)network_ns * share;
    return weighted < (double)SBP_FORBIDDEN ? (int64_t)weighted : SBP_FORBIDDEN;
}

static void weigh(int64_t *cost, sbp_router *router, sbp_edge_traffic t,
                  const sbp_exposure *exposure)
{
    int64_t n = router->count;
    const int64_t *ns = exposure->network ? sbp_router_network_distances(router)->cost : NULL;
    for (int64_t i = 0; i < n; i++)
        for (int64_t j = 0; j < n; j++) {
            int64_t network_ns = 0;
            if (ns)
                network_ns = sbp_cost_times(ns[i * n + j], t.forward) +
                             sbp_cost_times(ns[j * n + i], t.reverse);
            if (ns && t.gradient)
                network_ns += sbp_cost_times(ns[router->dual[j] * n + router->dual[i]], t.gradient);
            cost[i * n + j] = sbp_weighted_ns(cost[i * n + j], network_ns, t.bubble, exposure);
        }
}

const sbp_table *sbp_edge_table(sbp_space *space, sbp_router *router, sbp_edge_traffic t,
                                const sbp_exposure *exposure)
{
    enum { WORK_OF_A_PAIR = 5 };
    int parts = exposure->parts[t.stream];
    if (t.is_at_edge) /* a gather is in both passes */
        parts =
            t.stream == SBP_STREAM_GATHER ? (parts + SBP_EXPOSURE_PARTS) / 2 : SBP_EXPOSURE_PARTS;
    bool may_ring = t.stream == SBP_STREAM_RING;
    int64_t key[] = {(int64_t)(intptr_t)router,
                     t.forward,
                     t.reverse,
                     t.gradient,
                     t.ban,
                     parts,
                     t.unfusing,
                     t.stream,
                     t.bubble,
                     exposure->network};
    bool is_weighted = t.bubble || exposure->network;
    void **known = sbp_map_slot(&space->links, key, sizeof key);
    if (*known)
        return *known;
    if (t.forward == 1 && !t.reverse && !t.gradient && !t.ban && !t.unfusing && !may_ring &&
        !is_weighted && t.stream != SBP_STREAM_REDUCE && parts == SBP_EXPOSURE_PARTS)
        return sbp_router_distances(router);
    int64_t n = router->count;
    const sbp_stop *stop = router->stop;
    const int64_t *ns = sbp_router_distances(router)->cost;
    int64_t *cost = SBP_NEW(space->arena, int64_t, n * n);
    router->topology->work += WORK_OF_A_PAIR * n * n;
    for (int64_t i = 0; i < n; i++)
        for (int64_t j = 0; j < n; j++) {
            int64_t sum =
                sbp_cost_times(ns[i * n + j], t.forward) + sbp_cost_times(ns[j * n + i], t.reverse);
            if (t.stream == SBP_STREAM_REDUCE && stop[i].sum &&
                stop[i].elements == stop[j].elements)
                sum = bucketed_ns(router, (int)i, (int)j, sum);
            bool is_local =
                !((stop[i].sum & ~stop[j].sum) | (stop[j].elements >= stop[i].elements));
            if (!is_local && !may_ring)
                sum = exposed(sum, parts);
            if (t.gradient)
                sum += sbp_cost_times(ns[router->dual[j] * n + router->dual[i]], t.gradient);
            int64_t ring = may_ring ? ring_ns(router, (int)i, (int)j, t, parts) : -1;
            if (ring >= 0)
                sum = ring;
            if (t.unfusing && i != j)
                sum += sbp_cost_times(sbp_cost_unfusing(&space->request->cluster.device,
                                                        stop[i].elements, stop[j].elements,
                                                        router->kind.dtype),
                                      t.unfusing);
            bool gathers = stop[j].elements > stop[i].elements;
            bool banned = t.ban == SBP_BAN_MOVING ? i != j : t.ban == SBP_BAN_GATHERING && gathers;
            cost[i * n + j] = banned ? SBP_FORBIDDEN : sbp_min(sum, SBP_FORBIDDEN);
        }
    if (is_weighted)
        weigh(cost, router, t, exposure);
    *known = sbp_copy(space->arena, &(sbp_table){{(int)n, (int)n}, cost}, sizeof(sbp_table));
    return *known;
}
