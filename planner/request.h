/* What the planner is asked. */
#ifndef SBP_PLANNER_REQUEST_H
#define SBP_PLANNER_REQUEST_H

#include <stdatomic.h>

#include "models/model.h"
#include "planner/cost/cluster.h"
#include "planner/flow.h"
#include "planner/software.h"
#include "sbp/config.h"

#define SBP_MAX_ACCUMULATION (1 << 20)
#define SBP_AUTO (-1) /* in place of a ZeRO stage, a mode of recomputation or an interleaving */

typedef struct sbp_strategy sbp_strategy;   /* layouts/strategy.h */
typedef struct sbp_framework sbp_framework; /* frameworks/framework.h */

/* A parallel config: a way to lay a step over the cluster, before any layout is chosen. */
typedef struct {
    int stages;
    sbp_mesh mesh;
    int64_t accumulation;
} sbp_parallel;

/* The degrees of a standard scheme. The experts lie on the same devices as the others' product. */
typedef struct {
    int data, context, tensor, experts, expert_tensor;
    int shard; /* the data-parallel replicas over which ZeRO shards */
} sbp_degrees;

/* How attention meets the keys of a split sequence. */
typedef enum { SBP_CONTEXT_RING, SBP_CONTEXT_ALL_TO_ALL, SBP_CONTEXT_ALL_GATHER } sbp_context;
extern const char *const sbp_context_names[]; /* ended by NULL */

/* A constraint on the tensors whose names match `glob`. */
typedef struct {
    const char *glob;
    const char *where; /* it was written, for messages */
    bool no_reshard;   /* they must be consumed as they are; else they are pinned to `layout` */
    sbp_layout layout;
} sbp_constraint;

typedef struct {
    const sbp_model *model;
    const sbp_graph *graph; /* of one micro-batch */
    sbp_cluster cluster;
    const sbp_framework *framework; /* that is to run the plan */
    sbp_software software;
    sbp_mesh mesh; /* of one stage */
    int stages, interleave;
    unsigned schedules; /* the set of sbp_pipeline_kind that it allows */
    int64_t accumulation;
    /* Which of those are only a start for the search. The stages are open only if the mesh is. */
    struct {
        bool mesh, stages, accumulation;
    } open;
    const sbp_strategy *strategy;
    /* Only a standard scheme will do, with one ZeRO stage: the user or the framework says so. */
    bool is_standard;
    bool has_degrees;               /* the user does, by one of those or by the context */
    sbp_degrees degrees;            /* that are given; 0 for the others, and for data */
    int64_t micro_batch;            /* for each data-parallel replica; 0 if it is open */
    int context, sequence_parallel; /* or SBP_AUTO */
    bool has_even_stages;           /* where the layers divide so */
    bool has_ring;                  /* keys that attention gathers pass under its kernel */
    bool is_factored;               /* the optimizer is Adafactor, and not Adam */
    double run_tokens, price;       /* for reports; 0 if they are not given */
    uint64_t seed;
    int zero, recompute;
    double headroom; /* the share of the usable memory that stays free, if that costs little */
    SBP_LIST(sbp_constraint) constraints; /* of two pins on a tensor, the later holds */
    bool compares;                        /* the plan with the baselines */
    bool takes_any_fit;                   /* it asks only whether some plan fits */
    bool is_hasty;                        /* or for a rough plan of the best estimate */
    double effort;                        /* multiplies the work that the search may do */
    SBP_LIST(sbp_cluster) smaller;        /* clusters of fewer nodes, that are to be looked into */
    const char *mesh_where, *strategy_where, *framework_where, *recompute_where;
    const char *degrees_where, *micro_batch_where;
    sbp_progress *progress; /* these six may be NULL, and so may the last */
    void *progress_context;
    const atomic_bool *stop;
} sbp_request;

sbp_parallel sbp_parallel_of(const sbp_request *request);
bool sbp_parallel_equal(const sbp_parallel *a, const sbp_parallel *b);
void **sbp_parallel_slot(sbp_map *map, const sbp_parallel *parallel); /* as sbp_map_slot() */

/* "4 stages of mesh 8x2, interleave 2, 16 micro-batches" */
sbp_text sbp_parallel_text(const sbp_parallel *parallel, const sbp_pipeline *pipeline);

/* The request in another parallel config. Its graph lives in `arena`, unless it is the same. */
sbp_status sbp_request_in(sbp_request *out, sbp_arena *arena, const sbp_request *request,
                          const sbp_parallel *parallel, sbp_error *err);

void sbp_request_tell(const sbp_request *request, const char *format, ...) SBP_PRINTF(2);

static inline bool sbp_request_is_stopped(const sbp_request *request)
{
    return request->stop && atomic_load(request->stop);
}

/* Whether an op's input passes round a ring, if it comes split along dimension 1 alone. */
static inline bool sbp_may_ring(const sbp_request *request, const sbp_op *op, int input)
{
    return request->has_ring && sbp_has(op->def->ring_inputs, input);
}

/* Whether a parameter's gradient is written straight into its buffer, and not added to it. */
static inline bool sbp_gradient_is_direct(const sbp_request *request, const sbp_flow *flow,
                                          int tensor)
{
    return request->accumulation == 1 && request->stages == 1 && !request->software.is_eager &&
           request->graph->tensors.at[tensor].dtype == SBP_FP32 &&
           !flow->tensor[tensor].shares_gradient;
}

static inline bool sbp_splits_evenly(const sbp_request *request, const sbp_pipeline *pipeline,
                                     int layers)
{
    return request->has_even_stages && layers > 0 && layers % sbp_pipeline_chunks(pipeline) == 0;
}

#endif
