/* A reshard route: the steps from one layout to another. The planner finds it, and comm runs it. */
#ifndef SBP_LIBSBP_ROUTE_H
#define SBP_LIBSBP_ROUTE_H

#include "libsbp/layout.h"
#include "sbp/plan.h"

typedef enum {
    SBP_SLICE,          /* B -> S; local */
    SBP_ZERO_FILL,      /* B or S -> P; local */
    SBP_ALL_REDUCE,     /* P -> B */
    SBP_REDUCE_SCATTER, /* P -> S */
    SBP_ALL_GATHER,     /* S -> B */
    SBP_ALL_TO_ALL,     /* S -> S of another dimension */
    SBP_EXCHANGE,       /* any other move of slices; partial axes stay as they are */
    SBP_SEND_RECEIVE    /* slices go from the source placement to the target; nothing is partial */
} sbp_collective;

typedef struct {
    sbp_collective collective;
    unsigned axes; /* those of the group that communicates; of a local step, those that change */
    int side;      /* the placement in which it starts: 0 the source, 1 the target */
    sbp_layout from, to;
    int64_t from_elements, to_elements; /* of the largest shards */
    /* Whether the peers' pieces lie scattered in the shard, and so pass through scratch memory. */
    bool packs, unpacks;
    int64_t bytes; /* the most that a rank sends or receives; these three come from pricing */
    int64_t ns;
    int level; /* the outermost of the cluster that it crosses */
} sbp_step;

struct sbp_route {
    sbp_arena *arena; /* of a route made by sbp_route_create() */
    sbp_shape shape;
    sbp_dtype dtype;
    sbp_placement placement[2]; /* the source and the target */
    sbp_layout from, to;
    SBP_LIST(sbp_step) steps;
    int64_t ns;
    const char *device; /* that it was priced for, if it was made by sbp_route_create() */
};

int sbp_route_ranks(const sbp_route *route); /* one more than the highest of its placements */

/* The shard of the device at `index` in the source (side 0) or the target; an empty one for -1. */
sbp_shard sbp_route_shard(const sbp_route *route, int side, const sbp_layout *layout, int index);

uint64_t sbp_route_digest(const sbp_route *route); /* of all that running it depends on */

/* The most that running a route needs besides its ends. The layouts on the way take turns in two
 * buffers. */
typedef struct {
    int64_t between_bytes[2], scratch_bytes;
} sbp_route_buffers;

sbp_route_buffers sbp_route_buffers_of(const sbp_route *route);

/* A layout with what steps need to know of it, worked out once. */
typedef struct {
    sbp_layout layout;
    int64_t elements;    /* of the largest shard */
    unsigned outer_dims; /* outside which that shard is stored as no more than one element */
    unsigned broadcast, sum, max; /* sets of axes */
} sbp_stop;

sbp_stop sbp_stop_at(const sbp_shape *shape, const sbp_mesh *mesh, const sbp_layout *layout);

/* The one step that leads from `from` to `to`, if there is one. It is not priced. */
bool sbp_step_between(sbp_step *out, const sbp_stop *from, const sbp_stop *to);

sbp_step sbp_step_across(const sbp_stop *from, const sbp_stop *to); /* to the other placement */

static inline bool sbp_step_is_local(const sbp_step *step)
{
    return step->collective == SBP_SLICE || step->collective == SBP_ZERO_FILL;
}

static inline int64_t sbp_step_scratch_elements(const sbp_step *step)
{
    return (step->packs ? step->from_elements : 0) + (step->unpacks ? step->to_elements : 0);
}

const char *sbp_collective_name(sbp_collective collective);

sbp_text sbp_step_text(const sbp_step *step);    /* "all_gather[0,1]", with its mesh axes */
sbp_text sbp_route_text(const sbp_route *route); /* its ends and steps */

#endif
