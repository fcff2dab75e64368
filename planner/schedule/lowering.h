/* What the files that lower a plan share. Each buffer is written once, by the instruction that
 * makes it, so views and passed-on gradients can share memory freely. Only the buffers that last
 * the whole run are updated in place, until absorb.c has run. */
#ifndef SBP_PLANNER_SCHEDULE_LOWERING_H
#define SBP_PLANNER_SCHEDULE_LOWERING_H

#include "planner/cost/cost.h"
#include "planner/schedule/schedule.h"

enum { SBP_NONE = -1 };

/* A tensor in some layout, or its gradient. */
typedef struct {
    int buffer;
    sbp_layout layout;
} sbp_resident;

/* Where a tensor is, as the walk through a chunk stands. */
typedef struct {
    sbp_resident kept, hub;
    sbp_resident hub_again; /* in backward */
    sbp_resident gradient;  /* in the dual of the hub, or of its one consumer's layout */
    sbp_resident returned;  /* the next chunk's gradient, in the dual of kept */
    int gradients_due;
} sbp_whereabouts;

typedef SBP_LIST(int) sbp_stage_list;

/* A parameter. All but `stages` is about the stage that is being lowered. */
typedef struct {
    sbp_stage_list stages; /* that have it */
    int index;             /* among the stage's parameters */
    int last_chunk;        /* in backward's order */
    bool has_sum;          /* a chunk has added to its gradient buffer */
    int reduced;           /* the buffer of its gradient in the state's layout */
    /* In a framework: */
    sbp_layout in_use;
    bool is_used, is_tied, is_fp8;
    bool is_reduced; /* before the rest of its unit */
    struct sbp_unit *unit;
    int block, group, unit_chunk;
} sbp_holding;

/* A parameter's gradient that waits for the weights' turn: made, or to be made from the op's. */
typedef struct {
    int op, input;
    sbp_resident gradient;
    int output_gradient;
} sbp_deferred;

typedef SBP_LIST(struct sbp_gradient_way) sbp_gradient_ways;
typedef SBP_LIST(struct sbp_flight) sbp_flights;
typedef SBP_LIST(struct sbp_group_reduction) sbp_reductions;

typedef struct {
    sbp_arena *arena, *scratch;
    const sbp_space *space;
    const sbp_graph *graph;
    const sbp_mesh *mesh;
    const sbp_device_rates *device;
    const sbp_layouts *layouts;
    const sbp_flow *flow;
    const sbp_map *prescribed;
    sbp_whereabouts *at;
    sbp_holding *holding;              /* by tensor */
    int (*recalled)[SBP_MAX_OPERANDS]; /* by op: the buffers that backward has brought back */
    int *first_op;                     /* by chunk, and one past the last */
    SBP_LIST(int) crossing;            /* the tensors that leave their chunk */
    sbp_map placements;
    sbp_gradient_ways bucket, under_way, put_off;
    sbp_flights rings; /* that run under the next kernel of attention */
    int64_t bucket_bytes;
    SBP_LIST(sbp_deferred) deferred;
    int first_tiled, last_tiled; /* ops; both NONE if none are */
    int64_t parameters;          /* the elements of all */
    int *stash;                  /* by op; NULL unless PyTorch runs the ops */
    /* These are a framework's, whose runtime is not NULL. */
    const sbp_runtime *runtime;
    unsigned tensor_axes;
    bool splits_context;
    struct sbp_unit *units; /* of the chunk */
    int unit_count;
    int sum_of_parts, held_by_parts; /* buffers, while a loss in parts runs */
    sbp_reductions unreduced, reducing, reduced;
    /* For what is emitted now. */
    sbp_stage *stage;
    int chunk, block;
    bool once;
    int64_t unfusing_ns; /* that the next kernel takes on */
    sbp_schedule out;
} sbp_lowering;

static inline sbp_parameter_buffers *sbp_lower_own(const sbp_lowering *l, int t)
{
    return &l->stage->parameters.at[l->holding[t].index];
}

static inline sbp_layout sbp_lower_dual(const sbp_lowering *l, sbp_layout layout)
{
    return sbp_layout_dual(&layout, l->mesh);
}

void sbp_lower_phase(sbp_lowering *l, sbp_phase phase); /* begins it */
int sbp_lower_buffer(sbp_lowering *l, int64_t elements, sbp_dtype dtype, sbp_use use);
int64_t sbp_lower_elements(const sbp_lowering *l, int t, const sbp_layout *layout);
int64_t sbp_lower_parts(const sbp_lowering *l, int t); /* of which one exists at a time */
sbp_resident sbp_lower_value(sbp_lowering *l, int t, sbp_layout layout); /* in a new buffer */

sbp_instruction sbp_lower_blank(sbp_action action, int op, int tensor);

/* Both results hold until the next instruction is emitted. A pass is over one tensor. */
sbp_instruction *sbp_lower_emit(sbp_lowering *l, const sbp_instruction *made);
sbp_instruction *sbp_lower_pass(sbp_lowering *l, sbp_action action, sbp_pass pass, int t,
                                sbp_resident in, int out);

/* A route on its way. It ends in the buffer `into`, or a new one. If its source is `expendable`, an
 * all-reduce works in place. */
typedef struct sbp_flight {
    int tensor;
    const sbp_route *route; /* NULL: there is nothing to do */
    int buffer, into;
    bool expendable;
    sbp_stream stream;
    sbp_purpose purpose;
    sbp_instruction begun;
} sbp_flight;

void sbp_lower_record(sbp_lowering *l, int t, const sbp_route *route, sbp_purpose purpose);

/* Records the move. NULL if the layouts are equal. */
const sbp_route *sbp_lower_route(sbp_lowering *l, int t, sbp_layout from, sbp_layout to,
                                 sbp_purpose purpose);
void sbp_lower_start(sbp_lowering *l, sbp_flight *flight);   /* begins its first step */
bool sbp_lower_advance(sbp_lowering *l, sbp_flight *flight); /* ends it; true if another begins */
int sbp_lower_finish(sbp_lowering *l, sbp_flight *flight);   /* runs the rest; gives the buffer */
sbp_resident sbp_lower_move(sbp_lowering *l, int t, sbp_resident from, sbp_layout to,
                            sbp_purpose purpose); /* all three */

/* ring.c. Takes keys or values from their hub to an op's input: under its kernel, if they pass
 * round a ring, and else at once. */
sbp_resident sbp_lower_input(sbp_lowering *l, int op, int input, sbp_resident from,
                             sbp_purpose purpose);

/* Where backward's kernel writes an input's gradient, and in `*arrived` where that is when the
 * kernel has ended. */
int sbp_lower_input_gradient(sbp_lowering *l, int op, int input, sbp_resident *arrived);
void sbp_lower_end_rings(sbp_lowering *l);

/* ops.c: one op, forward and backward. In a replay, it `is_kept` if its first outputs still exist.
 */
void sbp_lower_forward(sbp_lowering *l, int op, bool is_kept);
void sbp_lower_backward(sbp_lowering *l, int op);
void sbp_lower_deferred(sbp_lowering *l, const sbp_deferred *gradient);

/* Their parts. */
int sbp_lower_fetch(sbp_lowering *l, int op, int input);    /* its buffer, in the op's layout */
int sbp_lower_recall(sbp_lowering *l, int op, int operand); /* the same, in backward */
int64_t sbp_lower_kernel(sbp_lowering *l, sbp_instruction *kernel); /* gives its time */
void sbp_lower_publish(sbp_lowering *l, int t, sbp_resident made);
sbp_resident sbp_lower_kept_gradient(sbp_lowering *l, int t); /* from all its consumers */
int sbp_lower_collect(sbp_lowering *l, int t);                /* that, for its producer */
void sbp_lower_deliver(sbp_lowering *l, int op, int input, sbp_resident gradient);

/* tiles.c: the ops that run a tile of tokens at a time. */
void sbp_tiles_find(sbp_lowering *l);
void sbp_tiles_forward(sbp_lowering *l);
void sbp_tiles_backward(sbp_lowering *l);

static inline bool sbp_lower_is_tiled(const sbp_lowering *l, int op)
{
    return op >= l->first_tiled && op <= l->last_tiled;
}

/* lower.c: the forward and the backward pass of `l->chunk`. */
void sbp_lower_chunk(sbp_lowering *l);

/* p2p.c. A sum is in place, and is over the stages' pipeline peers. */
void sbp_lower_send(sbp_lowering *l, int t, sbp_resident value, int to_chunk);
sbp_resident sbp_lower_receive(sbp_lowering *l, int t, sbp_layout layout, int from_chunk);
void sbp_lower_sum_stages(sbp_lowering *l, int t, int buffer, int64_t floats,
                          const sbp_stage_list *stages);
void sbp_lower_totals(sbp_lowering *l); /* sums the loss and the norm over all ranks */

/* optimizer.c: a parameter's buffers, its finished gradient, and the ends of a block's backward
 * pass, of a chunk's and of the step. */
void sbp_lower_parameter(sbp_lowering *l, int t, sbp_parameter_buffers *own);
void sbp_lower_gradient(sbp_lowering *l, int t, sbp_resident gradient);
void sbp_lower_block_end(sbp_lowering *l);
void sbp_lower_drain(sbp_lowering *l);
void sbp_lower_step_end(sbp_lowering *l);

/* adafactor.c: its buffers; its passes before the update, with their sums; and the update. */
void sbp_adafactor_parameter(sbp_lowering *l, int t, sbp_parameter_buffers *own);
void sbp_adafactor_prepare_updates(sbp_lowering *l);
sbp_instruction *sbp_adafactor_pass_of(sbp_lowering *l, sbp_action action, sbp_pass pass, int t);

/* units/: the same for a framework. Units are numbered in their chunk. */
void sbp_units_prepare(sbp_lowering *l);
void sbp_units_parameter(sbp_lowering *l, int t, sbp_parameter_buffers *own);
void sbp_units_of_chunk(sbp_lowering *l);
void sbp_unit_begin(sbp_lowering *l, int index, bool is_backward);
void sbp_unit_prefetch(sbp_lowering *l, int index, bool is_backward); /* the one after it */
int sbp_units_weights(const sbp_lowering *l, int t);                  /* the buffer that ops read */
void sbp_units_gradient(sbp_lowering *l, int t, int buffer);
void sbp_units_begin_parts(sbp_lowering *l, int head);
void sbp_units_end_parts(sbp_lowering *l, int t, int gradient);
void sbp_unit_end(sbp_lowering *l, int index, bool is_backward);
void sbp_units_drain(sbp_lowering *l);
void sbp_units_step_end(sbp_lowering *l);

/* autograd.c: a framework's ops. */
void sbp_autograd_prepare(sbp_lowering *l);
void sbp_autograd_add_buffers(sbp_lowering *l, sbp_instruction *kernel);
int sbp_autograd_weight_in_parts(const sbp_lowering *l, int op);          /* the head's, or NONE */
bool sbp_autograd_replays_layer(const sbp_lowering *l, const sbp_op *op); /* all at once */

/* Whether backward needs anything of an op; or anything that only running it gives. */
bool sbp_autograd_saves(const sbp_lowering *l, int index, bool only_results);

/* Whether a replay of its layer passes the op over. `products` counts those so far. */
bool sbp_autograd_keeps_output(const sbp_lowering *l, int index, int *products);

#endif
