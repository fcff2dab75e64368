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
#include "libsbp/signature.h"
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

/* A reshard in the compute stream is waited for at once. The others run under kernels. */
typedef enum {
    SBP_STREAM_COMPUTE,
    SBP_STREAM_GATHER,  /* weights, on their way to their ops */
    SBP_STREAM_SCATTER, /* a micro-batch's gradients, to their buffers */
    SBP_STREAM_REDUCE,  /* a step's gradients, to the optimizer's state */
    SBP_STREAM_RING,    /* keys and values, and their gradients, under their own attention */
    SBP_STREAMS
} sbp_stream;

/* The places on a tensor's way that have a layout. */
typedef enum {
    SBP_AT_SOURCE, /* produced, loaded or stored */
    SBP_AT_KEPT,
    SBP_AT_HUB,
    SBP_AT_GRADIENT, /* a parameter's gradient buffer */
    SBP_AT_STATE,    /* its master weights and moments */
    SBP_STATIONS
} sbp_station;

/* Every decision of a plan. A tensor without a kept or a hub layout of its own has that of the
 * station before. */
typedef struct {
    sbp_flow flow; /* with what is recomputed */
    int zero;      /* the stage that they were held to; a framework's schedule follows it */
    sbp_signature *op;
    sbp_layout (*tensor)[SBP_STATIONS];
} sbp_layouts;

static inline sbp_layouts sbp_layouts_new(sbp_arena *arena, const sbp_graph *graph, sbp_flow flow)
{
    return (sbp_layouts){.flow = flow,
                         .op = SBP_NEW(arena, sbp_signature, graph->ops.count),
                         .tensor = sbp_alloc(arena, (size_t)graph->tensors.count,
                                             SBP_STATIONS * sizeof(sbp_layout))};
}

#endif
