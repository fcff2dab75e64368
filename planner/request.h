/* What the planner is asked, and what it answers with. */
#ifndef SBP_PLANNER_REQUEST_H
#define SBP_PLANNER_REQUEST_H

#include "libsbp/graph.h"
#include "libsbp/signature.h"
#include "planner/cost/cluster.h"
#include "planner/flow.h"

#define SBP_MAX_ACCUMULATION (1 << 20)
#define SBP_AUTO (-1) /* in place of a ZeRO stage, a mode of recomputation or an interleaving */

typedef enum {
    SBP_STRATEGY_AUTO,
    SBP_STRATEGY_DATA,
    SBP_STRATEGY_MEGATRON,
    SBP_STRATEGY_FSDP,
    SBP_STRATEGY_RANDOM,
    SBP_STRATEGY_SEQUENCE, /* megatron with sequence parallelism */
    SBP_STRATEGY_CONTEXT,  /* the same, and the last axis but one splits the sequence throughout */
    SBP_STRATEGIES
} sbp_strategy;

/* A constraint on the tensors whose names match `glob`. */
typedef struct {
    const char *glob;
    const char *where; /* it was written, for messages */
    bool no_reshard;   /* they must be consumed as they are; else they are pinned to `layout` */
    sbp_layout layout;
} sbp_constraint;

/* Who is to run the plan, and what that needs to know of the model (target.h). All zero for sbp. */
typedef struct {
    bool is_megatron;
    bool is_gpt;         /* a decoder-only model */
    bool splits_context; /* only its fused attention in half precision can */
    bool has_scores;     /* attention stores them */
    int encoder_layers;  /* of a T5; else 0 */
    int64_t heads, feed_forward, samples, lengths[2]; /* these must split evenly */
} sbp_target;

typedef struct {
    const sbp_graph *graph; /* of one micro-batch */
    sbp_cluster cluster;
    sbp_mesh mesh; /* of one stage */
    int stages, interleave;
    int64_t accumulation;
    sbp_strategy strategy;
    uint64_t seed;
    int zero, recompute;
    double headroom; /* the share of the usable memory that stays free, if that costs little */
    sbp_target target;
    SBP_LIST(sbp_constraint) constraints;    /* of two pins on a tensor, the later holds */
    const char *mesh_where, *strategy_where; /* may be NULL */
} sbp_request;

/* A reshard in the compute stream is waited for at once. The others run under kernels. */
typedef enum {
    SBP_STREAM_COMPUTE,
    SBP_STREAM_GATHER,  /* weights, on their way to their ops */
    SBP_STREAM_SCATTER, /* a micro-batch's gradients, to their buffers */
    SBP_STREAM_REDUCE,  /* a step's gradients, to the optimizer's state */
    SBP_STREAMS
} sbp_stream;

/* The places on a tensor's way that have a layout (flow.h). */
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

/* Whether a parameter's gradient is written straight into its buffer, and not added to it. */
static inline bool sbp_gradient_is_direct(const sbp_request *request, const sbp_flow *flow,
                                          int tensor)
{
    return request->accumulation == 1 && request->stages == 1 &&
           request->graph->tensors.at[tensor].dtype == SBP_FP32 &&
           !flow->tensor[tensor].shares_gradient;
}

#endif
