/* The forward graph. Ops are stored in the order in which they were added, which is the order in
 * which they run. */
#ifndef SBP_LIBSBP_GRAPH_H
#define SBP_LIBSBP_GRAPH_H

#include "libsbp/base/map.h"
#include "libsbp/implementation.h"
#include "libsbp/op.h"

typedef enum { SBP_TENSOR_INPUT, SBP_TENSOR_PARAMETER, SBP_TENSOR_ACTIVATION } sbp_tensor_kind;

/* What is known of each sbp_role. */
typedef struct {
    const char *noun;        /* for what a dimension of that role counts */
    bool is_tensor_parallel; /* Megatron-style tensor parallelism splits it */
} sbp_role_facts;

extern const sbp_role_facts sbp_roles[];

/* What an op does with the positions of a sequence, for the baselines that split those. */
typedef enum {
    SBP_ZONE_TOKENS,    /* it treats each alone */
    SBP_ZONE_ATTENTION, /* it needs all keys, so either those travel, or all go to their heads */
    SBP_ZONE_RECURRENCE /* it needs all of them */
} sbp_zone;

typedef struct {
    const char *name;
    sbp_tensor_kind kind;
    sbp_dtype dtype;
    sbp_shape shape;
    sbp_role role[SBP_MAX_DIMS];
    sbp_sparsity sparsity;
    sbp_zone zone;                    /* the last of those of the ops that make or read it */
    int op, operand;                  /* of an activation: what produces it */
    double initial_mean, initial_std; /* of a parameter that is trained from scratch */
    bool is_constant;                 /* an input that the model itself holds or makes */
    bool is_state;                    /* a parameter that belongs to the graph's own optimizer */
    bool is_frozen;                   /* a parameter that is not trained */
    bool stays_precise;               /* a weight whose product is never in fp8 */
    bool is_output; /* an activation that is a result, though ops may read it too */
    bool is_fused;  /* it passes from op to op inside one kernel */
} sbp_tensor;

/* -1 if it has none. */
static inline int sbp_batch_dim(const sbp_tensor *tensor)
{
    for (int d = 0; d < tensor->shape.dims; d++)
        if (tensor->role[d] == SBP_ROLE_BATCH)
            return d;
    return -1;
}

/* The node of a model file that an op comes from. */
typedef struct {
    const char *type, *name;
} sbp_origin;

typedef struct {
    const char *name;
    const sbp_op_def *def;
    const sbp_rule *rule; /* interned: ops with the same shapes share it */
    int tensor[SBP_MAX_OPERANDS];
    const double *attr;  /* interned too */
    const double *table; /* more numbers than attributes hold, on which no cost depends; or NULL */
    sbp_zone zone;
    bool is_fp8; /* a product whose operands are scaled and cast first */
    const sbp_implementation *implementation; /* a framework's; or NULL */
    const sbp_origin *origin;                 /* may be NULL; the ops of one node share it */
    bool is_fused;                            /* it runs in the kernel of an earlier op */
    unsigned unmoved; /* the operands that it therefore neither reads from memory nor writes */
    int layer;        /* -1 outside all */
    int block; /* a layer with the ops before it; the last block has those after all layers */
} sbp_op;

struct sbp_graph {
    sbp_arena *arena;
    SBP_LIST(sbp_tensor) tensors;
    SBP_LIST(sbp_op) ops;
    int loss; /* -1 for inference */
    int layers;
    bool is_imported;  /* from a model file, or written out in a config */
    bool has_kernels;  /* its source has settled which ops run as one kernel */
    bool has_scores;   /* its attention is ops that store them */
    bool tiles_logits; /* in fp32 they exist for a few tokens at a time */
    bool is_reduced;   /* its blocks stand for a deeper model's */
    bool updates;      /* it has its own backward pass and optimizer */
    sbp_map names, rules;
    sbp_map defined; /* the caller's ops, by their types */
    sbp_error error; /* the first one */
};

/* A graph that lives in `arena`, and not in one of its own. */
sbp_graph *sbp_graph_new(sbp_arena *arena);
sbp_graph *sbp_graph_copy(sbp_arena *arena, const sbp_graph *graph);

/* Makes a copy independent of the graph in which its ops were defined. */
void sbp_graph_keep_definitions(sbp_graph *copy);

/* What the public functions do, for a caller that is inside an SBP_GUARD. Both add their tensors at
 * the end. `op` needs its name, definition, inputs and attributes, and may have an origin. */
sbp_status sbp_graph_add_source(sbp_graph *graph, const sbp_tensor *tensor, sbp_error *err);
sbp_status sbp_graph_add_op(sbp_graph *graph, sbp_op op, int inputs, const sbp_shape *to,
                            sbp_error *err);

/* Makes a new layer of the ops from `first_op` on. */
void sbp_graph_end_layer(sbp_graph *graph, int first_op);

/* Puts the ops from `first_op` on, and their operands, into a zone. */
void sbp_graph_end_zone(sbp_graph *graph, int first_op, sbp_zone zone);

const char *sbp_layer_number_in(const char *name); /* the dot before it; NULL if it has none */

int sbp_graph_find(const sbp_graph *graph, const char *name); /* a tensor, or -1 */
const char *sbp_graph_nearest_name(const sbp_graph *graph, const char *name);
int64_t sbp_graph_parameter_count(const sbp_graph *graph);
int64_t sbp_graph_trainable_count(const sbp_graph *graph);
int64_t sbp_graph_active_count(const sbp_graph *graph); /* those that one token meets */

sbp_text sbp_graph_parameters_text(const sbp_graph *graph); /* all three, where they differ */

const sbp_tensor *sbp_graph_gates(const sbp_graph *graph); /* of the first router, or NULL */
int64_t sbp_graph_experts(const sbp_graph *graph);         /* of a layer; 0 if none routes */

/* Whether the op takes and gives rows that have been dispatched to experts. */
static inline bool sbp_is_experts_op(const sbp_graph *graph, const sbp_op *op)
{
    return sbp_is_sparse(&graph->tensors.at[op->tensor[0]].sparsity) &&
           sbp_is_sparse(&graph->tensors.at[op->tensor[op->rule->inputs]].sparsity);
}

/* What the fullest device stores of a tensor. */
static inline int64_t sbp_tensor_elements(const sbp_tensor *tensor, const sbp_mesh *mesh,
                                          const sbp_layout *layout)
{
    const sbp_shape local = sbp_largest_shard(&tensor->shape, mesh, layout);
    return sbp_stored_elements(&tensor->sparsity, &tensor->shape, &local);
}

/* Of its forward pass, on the largest shards `local`, and without the rows that are not stored. */
double sbp_graph_op_flops(const sbp_graph *graph, const sbp_op *op, const sbp_shape *local);

int64_t sbp_graph_samples(const sbp_graph *graph); /* 0 if no tensor has a batch dimension */

/* That of the first tensor with one, so not of T5's targets; 0 if none has. */
int64_t sbp_graph_sequence_length(const sbp_graph *graph);

/* A factor has the role of the dimensions that it leads. */
sbp_role sbp_graph_factor_role(const sbp_graph *graph, const sbp_op *op, int factor);

#endif
