/* What the files that lower a plan share. Each buffer is written once, by the instruction that
 * makes it, so views and passed-on gradients can share memory freely. Only the buffers that last
 * the whole run are updated in place. */
#ifndef SBP_PLANNER_SCHEDULE_LOWERING_H
#define SBP_PLANNER_SCHEDULE_LOWERING_H

#include "planner/cost.h"
#include "planner/schedule/schedule.h"

enum { SBP_NONE = -1 };

/* A tensor in some layout, or its gradient. */
typedef struct {
    int buffer;
    sbp_layout layout;
} sbp_placed;

/* Where a tensor is, as the walk stands. */
typedef struct {
    sbp_placed kept, hub;
    sbp_placed hub_again; /* in backward */
    sbp_placed gradient;  /* in the dual of the hub, or of its one consumer's layout */
    int gradients_due;
} sbp_whereabouts;

/* Gradients that are reduced together. */
typedef struct {
    SBP_LIST(struct sbp_bucket_entry) entries;
    int64_t size_bytes;
} sbp_bucket;

typedef struct {
    sbp_arena *arena, *scratch;
    const sbp_space *space;
    const sbp_graph *graph;
    const sbp_mesh *mesh;
    const sbp_device_rates *device;
    const sbp_layouts *layouts;
    const sbp_map *prescribed;
    sbp_whereabouts *at;
    int (*recalled)[SBP_MAX_OPERANDS]; /* by op: the buffers that backward has brought back */
    sbp_bucket filling, under_way;
    int64_t parameters; /* the elements of all */
    bool once;          /* for the instructions that are emitted now */
    sbp_schedule out;
} sbp_lowering;

int sbp_lower_buffer(sbp_lowering *l, int64_t elements, sbp_dtype dtype, sbp_use use);
int64_t sbp_lower_elements(const sbp_lowering *l, int t, const sbp_layout *layout);
sbp_placed sbp_lower_value(sbp_lowering *l, int t, sbp_layout layout); /* in a new buffer */

sbp_instruction sbp_lower_blank(sbp_action action, int op, int tensor);

/* The result of these two holds until the next instruction is emitted. A pass is over one tensor.
 */
sbp_instruction *sbp_lower_emit(sbp_lowering *l, const sbp_instruction *made);
sbp_instruction *sbp_lower_pass(sbp_lowering *l, sbp_action action, sbp_pass pass, int t,
                                sbp_placed in, int out);

/* A route on its way. It ends in the buffer `into`, or a new one. If its source is `expendable`, an
 * all-reduce works in place. */
typedef struct {
    int tensor;
    const sbp_route *route; /* NULL: there is nothing to do */
    int buffer, into;
    bool expendable;
    sbp_instruction begun;
} sbp_flight;

/* Records the move. NULL if the layouts are equal. */
const sbp_route *sbp_lower_route(sbp_lowering *l, int t, sbp_layout from, sbp_layout to,
                                 sbp_purpose purpose);
void sbp_lower_start(sbp_lowering *l, sbp_flight *flight); /* begins its first step */
int sbp_lower_finish(sbp_lowering *l, sbp_flight *flight); /* runs the rest; gives the buffer */
sbp_placed sbp_lower_move(sbp_lowering *l, int t, sbp_placed from, sbp_layout to,
                          sbp_purpose purpose); /* all three */

/* optimizer.c: a parameter's buffers, its finished gradient, and the end of the step. */
void sbp_lower_parameter(sbp_lowering *l, int t);
void sbp_lower_gradient(sbp_lowering *l, int t, sbp_placed gradient);
void sbp_lower_step_end(sbp_lowering *l);

#endif
