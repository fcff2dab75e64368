/* A mesh laid over a cluster in rank order, and what reshard steps cost there. */
#ifndef SBP_PLANNER_COST_TOPOLOGY_H
#define SBP_PLANNER_COST_TOPOLOGY_H

#include "libsbp/route.h"
#include "planner/cost/cluster.h"

/* The slowest group of a set of mesh axes, while all its groups communicate at once. */
typedef struct {
    int size;           /* 0 until it has been worked out */
    int level;          /* the outermost that it crosses */
    double latency_s;   /* once around the group */
    double tree_s;      /* the same, up a tree over the members of each level but the innermost */
    double ring_s;      /* for each byte that a rank passes on in a ring */
    double scattered_s; /* for each byte that a rank deals out evenly to the others */
    double ramp_s;      /* for the square root of the bytes */
} sbp_group_speed;

typedef struct {
    sbp_arena *arena;
    sbp_cluster cluster;
    sbp_mesh mesh;
    const int *ranks; /* of the cluster that the mesh lies on; NULL for the first ones */
    int stages;       /* the copies of the mesh that follow each other there; 0 is 1 */
    sbp_group_speed speed[1 << SBP_MAX_AXES];
    /* All that has been done on this mesh, for the search's budget. A unit is about a nanosecond of
     * one core, but is counted and not timed, so that plans repeat. */
    int64_t work;
} sbp_topology;

/* Sets the step's `bytes` and `ns`, from its largest shards and in closed form. */
void sbp_topology_price(sbp_topology *topology, sbp_step *step, sbp_dtype dtype);

/* Of gradients: enough to hide a network's latency. Two are held at a time, so a small model's are
 * an eighth of it. */
enum { SBP_BUCKET_BYTES = 16 << 20 };

/* What a priced step takes of a gradient's way. A small all-reduce shares a bucket's latency. */
int64_t sbp_topology_bucketed_ns(sbp_topology *topology, sbp_step step, sbp_dtype dtype);

/* Whether a priced step crosses the outermost links. */
static inline bool sbp_step_is_on_network(const sbp_step *step)
{
    return !sbp_step_is_local(step) && step->level == 0;
}

/* Prices `step->bytes` going from each rank of a stage to its pipeline peer in another, in so many
 * hops. */
void sbp_topology_price_peers(const sbp_topology *topology, sbp_step *step, int stage, int other,
                              int hops);

/* The links between a route's two placements. */
typedef struct {
    const sbp_route *route;
    sbp_device_rates device;
    const int *source_index; /* of each rank; -1 if it is outside the source */
    double latency_s, byte_s, ramp_s;
} sbp_crossing;

sbp_crossing sbp_crossing_of(sbp_arena *arena, const sbp_cluster *cluster, const sbp_route *route);

/* Prices a send_receive from what up to `sampled` of the target's ranks lack. */
void sbp_crossing_price(const sbp_crossing *crossing, sbp_step *step, int sampled);

#endif
