/* What the backward pass needs of each tensor and op, whatever their layouts.
 *
 * A tensor runs producer -> kept -> hub -> consumers, with a reshard on each arrow.
 *   kept  is the copy that waits for the backward pass, which repeats the route from it. Inputs and
 *         parameters are kept as they are stored.
 *   hub   serves several consumers, so that a reshard that they share is paid once. Their gradients
 *         are summed in its dual.
 * A gradient goes back along the same arrows, between the dual layouts. A parameter's leaves at the
 * hub (or the one consumer) for a gradient buffer, and goes from there to the optimizer's state.
 *
 * An op that updates a parameter takes it as it is stored, with no reshard.
 *
 * A layer that is recomputed holds less for backward, which replays ops to get it back.
 *
 * In a pipeline an activation goes from chunk to chunk as it is kept, up to its last consumer, and
 * its gradient comes back the same way. Each chunk has its own inputs and parameters. */
#ifndef SBP_PLANNER_FLOW_H
#define SBP_PLANNER_FLOW_H

#include "libsbp/graph.h"
#include "planner/pipeline.h"

typedef enum {
    SBP_RECOMPUTE_NONE,
    SBP_RECOMPUTE_SELECTIVE, /* stored scores; if there are none, norms, activations and dropout */
    SBP_RECOMPUTE_FULL       /* all ops; only what leaves the layer is held */
} sbp_recompute;

extern const char *const sbp_recompute_names[]; /* ended by NULL */

typedef struct {
    int uses, gradient_uses;
    int first_chunk, last_chunk, last_gradient_chunk; /* that make or use it */
    bool crosses; /* it is an activation that leaves its chunk */
    bool has_gradient;
    bool is_trained;      /* a parameter with a gradient */
    bool shares_gradient; /* it gets one that is not made for it alone */
    bool saved_by_consumer, saved_by_producer;
    bool is_replayed;       /* its kept copy is made again in backward, and not held */
    bool is_result;         /* of inference: it must end up whole, and is kept to the end */
    bool has_kept, has_hub; /* layouts of their own */
    bool may_be_max;        /* it can be produced as P(max) */
} sbp_tensor_flow;

/* The sets of operands are empty if the op has no backward. */
typedef struct {
    int chunk;
    unsigned wanted;   /* inputs that get a gradient */
    unsigned computed; /* those that take a kernel, and not the output's gradient as it is */
    unsigned saved;    /* inputs and outputs that the kernel reads */
    bool is_replayed;  /* backward runs it again, and so needs all its inputs */
} sbp_op_flow;

typedef struct {
    sbp_tensor_flow *tensor;
    sbp_op_flow *op;
    const sbp_recompute *recompute; /* by layer */
    sbp_pipeline pipeline;
} sbp_flow;

/* Keeps `recompute`, which may be NULL for none. */
sbp_flow sbp_flow_of(sbp_arena *arena, const sbp_graph *graph, const sbp_recompute *recompute,
                     sbp_pipeline pipeline);

#endif
