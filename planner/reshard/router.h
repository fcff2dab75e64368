/* Reshards are shortest paths. The nodes are a tensor's layouts, and the edges single steps. */
#ifndef SBP_PLANNER_RESHARD_ROUTER_H
#define SBP_PLANNER_RESHARD_ROUTER_H

#include "libsbp/base/map.h"
#include "libsbp/sparsity.h"
#include "planner/cost/topology.h"
#include "planner/solver/problem.h"

#define SBP_MAX_PLANNED_AXES 4 /* that have more than one device */

/* What tensors share a router. */
typedef struct {
    sbp_shape shape;
    sbp_dtype dtype;
    sbp_sparsity sparsity;
    bool may_be_max;
    /* The dimensions that each axis may not split. Its tables are then small, and its routes may be
     * dearer. */
    unsigned unsplit[SBP_MAX_AXES];
    unsigned fixed; /* the axes that always split the one dimension that they may */
} sbp_router_kind;

/* All layouts of tensors of one kind, numbered. */
typedef struct {
    sbp_topology *topology;
    sbp_router_kind kind;
    /* On each axis: B, each S, P unless it holds integers, and maybe P(max). */
    int states[SBP_MAX_AXES];
    int count;
    int64_t whole_elements;
    sbp_stop *stop;
    int *dual;          /* of each layout that a gradient can belong to */
    sbp_table distance; /* in ns; empty until sbp_router_distances() is called */
    sbp_table network_distance;
    sbp_map routes;
} sbp_router;

/* The routers of one mesh on one cluster, made on demand. */
typedef struct {
    sbp_topology topology;
    sbp_map known;
} sbp_routers;

/* Fails if copies of the mesh do not fill the cluster, or it has too many axes. */
sbp_status sbp_routers_new(sbp_routers **out, sbp_arena *arena, const sbp_cluster *cluster,
                           const sbp_mesh *mesh, sbp_error *err);

/* Fails if a tensor of this shape has more layouts than tables can hold. Check before getting. */
sbp_status sbp_routers_check(const sbp_routers *routers, const sbp_shape *shape, sbp_error *err);
sbp_router *sbp_routers_get(sbp_routers *routers, const sbp_router_kind *kind);

int sbp_router_index(const sbp_router *router, const sbp_layout *layout); /* -1 if it has none */
const sbp_table *sbp_router_distances(sbp_router *router);

/* The least that any route takes of the cluster's outermost links. */
const sbp_table *sbp_router_network_distances(sbp_router *router);

/* The cheapest route; NULL if there is none, which needs P(max) at an end. */
const sbp_route *sbp_router_route(sbp_router *router, const sbp_layout *from, const sbp_layout *to);

/* The route that visits `count` given layouts; NULL if a step is missing between two of them. */
const sbp_route *sbp_router_route_via(sbp_router *router, const sbp_layout *stops, int count);

/* The one step that passes pieces of dimension 1 round a ring: an all-gather, or their gradient's
 * reduce-scatter. NULL if the layouts differ in another way. */
const sbp_route *sbp_router_ring(sbp_router *router, int from, int to, bool is_gradient);

/* reroute.c: the cheapest route of one tensor, also from one placement to another. Fills in the
 * steps of a route that has its shape, type, placements and ends, all valid and inside the cluster.
 * Returns false if there is none, which needs P(max) at an end. */
bool sbp_route_search(sbp_route *route, sbp_arena *arena, const sbp_cluster *cluster);

#endif
