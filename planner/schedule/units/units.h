/* Parameters, as the frameworks on PyTorch treat them: in flat units, with one collective for each
 * unit. A unit is a layer, or the ops between two layers, such as the embedding or the head. */
#ifndef SBP_PLANNER_SCHEDULE_UNITS_UNITS_H
#define SBP_PLANNER_SCHEDULE_UNITS_UNITS_H

#include "planner/schedule/lowering.h"

/* The parameters of a unit that travel together. Experts have other peers than the rest. */
typedef struct {
    unsigned shards, replicas; /* the axes along which they have copies: sharded, and not */
    int64_t elements, trained; /* of one copy */
    sbp_dtype dtype;
    SBP_LIST(int) tensors;
    sbp_flight gather;
    int weights;      /* the buffer that ops read, while there is one */
    bool joins_later; /* its gradient is only a term of another group's */
} sbp_parameter_group;

typedef struct {
    int tensor, buffer;
} sbp_waiting_gradient;

typedef struct sbp_unit {
    int block;
    int first, stop; /* its ops */
    SBP_LIST(sbp_parameter_group) groups;
    bool stays; /* gathered, from forward to backward */
    SBP_LIST(sbp_waiting_gradient) gradients;
} sbp_parameter_unit;

/* A group's gradients, on their way to the optimizer or there. */
typedef struct sbp_group_reduction {
    const sbp_parameter_group *group;
    int block;
    sbp_flight flight;
    int input; /* which stays until it has arrived */
} sbp_group_reduction;

static inline const sbp_request *sbp_lower_request(const sbp_lowering *l)
{
    return l->space->request;
}

/* PyTorch's pipelines keep FSDP2's weights gathered, and its gradients whole, for the whole step. A
 * loss in parts undoes that for the head. */
static inline bool sbp_is_whole_in_pipeline(const sbp_lowering *l, int block)
{
    return sbp_lower_request(l)->stages > 1 &&
           (block < l->graph->layers || sbp_lower_request(l)->software.loss_chunks <= 1);
}

static inline bool sbp_keeps_weights_whole(const sbp_lowering *l, int block)
{
    return l->runtime->is_fsdp2 ? sbp_is_whole_in_pipeline(l, block) : l->layouts->zero < 3;
}

static inline bool sbp_keeps_gradients_whole(const sbp_lowering *l, int block)
{
    return l->runtime->is_fsdp2 ? sbp_is_whole_in_pipeline(l, block) : l->layouts->zero < 2;
}

static inline sbp_dtype sbp_gradient_type(const sbp_lowering *l, sbp_dtype own)
{
    return sbp_lower_request(l)->software.has_half_gradients ? own : SBP_FP32;
}

static inline const sbp_layout *sbp_layout_in_use(const sbp_lowering *l, int t)
{
    return &l->holding[t].in_use;
}

static inline int64_t sbp_elements_in_use(const sbp_lowering *l, int t)
{
    return sbp_lower_elements(l, t, sbp_layout_in_use(l, t));
}

static inline int64_t sbp_shard_elements(const sbp_lowering *l, int64_t elements, unsigned axes)
{
    int64_t parts = sbp_group_size(l->mesh, axes);
    return (elements + parts - 1) / parts;
}

static inline sbp_parameter_group *sbp_group_of(const sbp_lowering *l, int t)
{
    return &l->holding[t].unit->groups.at[l->holding[t].group];
}

static inline int sbp_lower_working(sbp_lowering *l, int64_t elements, sbp_dtype dtype)
{
    return sbp_lower_buffer(l, elements, dtype, SBP_USE_WORKING);
}

/* traffic.c */

/* These two give NULL where there is no traffic. */
const sbp_route *sbp_group_gather_route(sbp_lowering *l, const sbp_parameter_group *group,
                                        int64_t elements, sbp_purpose purpose);
const sbp_route *sbp_group_reduce_route(sbp_lowering *l, const sbp_parameter_group *group,
                                        sbp_purpose purpose);
/* Of the last instruction. */
void sbp_set_launches(sbp_lowering *l, int launches);
void sbp_group_start(sbp_lowering *l, sbp_flight *flight, const sbp_parameter_group *group);
/* A kernel that reads and writes so many bytes of a group. With none, it only holds its buffers. */
void sbp_group_touch(sbp_lowering *l, sbp_action action, const sbp_parameter_group *group, int in,
                     int out, int64_t bytes);

/* weights.c */

/* The instructions belong to the block whose weights they bring. */
void sbp_unit_begin_gather(sbp_lowering *l, sbp_parameter_unit *unit, sbp_purpose purpose);
void sbp_unit_end_gather(sbp_lowering *l, sbp_parameter_unit *unit);
void sbp_unit_release(sbp_lowering *l, sbp_parameter_unit *unit);

/* gradients.c */

/* `input` has the group's gradients; without one they are reduced where they lie. */
void sbp_group_begin_reduction(sbp_lowering *l, const sbp_parameter_group *g, int block, int input);

#endif
