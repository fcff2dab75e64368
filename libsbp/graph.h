/* The forward graph. Ops are stored in the order in which they were added, which is the order in
 * which they run. */
#ifndef SBP_LIBSBP_GRAPH_H
#define SBP_LIBSBP_GRAPH_H

#include "libsbp/base/map.h"
#include "libsbp/op.h"

typedef enum { SBP_TENSOR_INPUT, SBP_TENSOR_PARAMETER, SBP_TENSOR_ACTIVATION } sbp_tensor_kind;

/* What is known of each sbp_role. */
typedef struct {
    const char *noun;        /* for what a dimension of that role counts */
    bool is_tensor_parallel; /* Megatron-style tensor parallelism splits it */
} sbp_role_facts;

extern const sbp_role_facts sbp_roles[];

typedef struct {
    const char *name;
    sbp_tensor_kind kind;
    sbp_dtype dtype;
    sbp_shape shape;
    sbp_role role[SBP_MAX_DIMS];
    int op, operand;                  /* of an activation: what produces it */
    double initial_mean, initial_std; /* of a parameter that is trained from scratch */
    bool is_constant;                 /* an input that the model itself holds or makes */
    bool is_state;                    /* a parameter that belongs to the graph's own optimizer */
    bool is_output; /* an activation that is a result, though ops may read it too */
    bool is_fused;  /* it passes from op to op inside one kernel */
} sbp_tensor;

/* The node of a model file that an op comes from. */
typedef struct {
    const char *type, *name;
} sbp_origin;

typedef struct {
    const char *name;
    const sbp_op_def *def;
    const sbp_rule *rule; /* interned: ops with the same shapes share it */
    int tensor[SBP_MAX_OPERANDS];
    const double *attr;       /* interned too */
    const sbp_origin *origin; /* may be NULL; the ops of one node share it */
    bool is_fused;            /* it runs in the kernel of an earlier op */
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
    bool is_imported; /* from a model file, or written out in a config */
    bool has_kernels; /* its source has settled which ops run as one kernel */
    bool updates;     /* it has its own backward pass and optimizer */
    sbp_map names, rules;
    sbp_error error; /* the first one */
};

/* A graph that lives in `arena`, and not in one of its own. */
sbp_graph *sbp_graph_new(sbp_arena *arena);
sbp_graph *sbp_graph_copy(sbp_arena *arena, const sbp_graph *graph);

/* What the public functions do, for a caller that is inside an SBP_GUARD. Both add their tensors at
 * the end. `op` needs its name, definition, inputs and attributes, and may have an origin. */
sbp_status sbp_graph_add_source(sbp_graph *graph, const sbp_tensor *tensor, sbp_error *err);
sbp_status sbp_graph_add_op(sbp_graph *graph, sbp_op op, int inputs, const sbp_shape *to,
                            sbp_error *err);

/* Makes a new layer of the ops from `first_op` on. */
void sbp_graph_end_layer(sbp_graph *graph, int first_op);

int sbp_graph_find(const sbp_graph *graph, const char *name); /* a tensor, or -1 */
const char *sbp_graph_nearest_name(const sbp_graph *graph, const char *name);
int64_t sbp_graph_parameter_count(const sbp_graph *graph);

int64_t sbp_graph_samples(const sbp_graph *graph); /* 0 if no tensor has a batch dimension */

/* A factor has the role of the dimensions that it leads. */
sbp_role sbp_graph_factor_role(const sbp_graph *graph, const sbp_op *op, int factor);

#endif
