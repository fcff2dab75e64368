/* A forward computation, built op by op. It holds shapes and no data. docs/ops.md lists the ops. */
#ifndef SBP_GRAPH_H
#define SBP_GRAPH_H

#include "sbp/layout.h"

typedef struct sbp_graph sbp_graph;

/* What a dimension means. The baselines map roles to mesh axes. Only inputs and parameters
 * declare roles; ops pass them on. */
typedef enum {
    SBP_ROLE_NONE,
    SBP_ROLE_BATCH,
    SBP_ROLE_SEQUENCE,
    SBP_ROLE_HEADS,
    SBP_ROLE_FEED_FORWARD,
    SBP_ROLE_VOCABULARY,
    SBP_ROLE_EXPERT
} sbp_role;

typedef struct {
    const char *name;
    sbp_dtype dtype;
    sbp_shape shape;
    sbp_role role[SBP_MAX_DIMS];
} sbp_tensor_spec;

#define SBP_MAX_INPUTS 6
#define SBP_MAX_OUTPUTS 3
#define SBP_MAX_ATTRS 8
#define SBP_MAX_LISTS 4

typedef struct {
    const char *type; /* "matmul", "reshape", ... */
    const char *name; /* also the name of its first output */
    int inputs;
    int input[SBP_MAX_INPUTS]; /* tensors, as the functions below return them */
    const sbp_shape *to;       /* the output's shape, where the inputs do not settle it */
    struct {
        const char *name; /* NULL: unused */
        double value;
    } attr[SBP_MAX_ATTRS];
    struct { /* attributes such as perm and strides */
        const char *name;
        int count;
        const double *item;
    } list[SBP_MAX_LISTS];
} sbp_op_spec;

SBP_API sbp_status sbp_graph_create(sbp_graph **out, sbp_error *err);
SBP_API void sbp_graph_free(sbp_graph *graph); /* accepts NULL */

/* Each returns the new tensor, or -1. The first failure sticks and later calls do nothing, so a
 * builder need only ask sbp_graph_check() at the end. The graph copies what it is given. */
SBP_API int sbp_graph_input(sbp_graph *graph, const sbp_tensor_spec *spec);
SBP_API int sbp_graph_parameter(sbp_graph *graph, const sbp_tensor_spec *spec);
SBP_API int sbp_graph_op(sbp_graph *graph, const sbp_op_spec *spec);

/* Makes a layer of the ops from the one that produces `first` to the latest. Recomputation and
 * pipelines go by layers. In a graph that marks none, sbp takes the runs of ops that repeat. */
SBP_API void sbp_graph_layer(sbp_graph *graph, int first);

/* One rank's part of an operand, in the device's memory and the tensor's type. */
typedef struct {
    void *data; /* backward gets the inputs', and not the outputs' */
    /* In backward, an output's is given and an input's is to be set. It is NULL for an output that
     * the loss does not depend on, and for an input that needs none. */
    void *gradient;
    sbp_shard shard; /* it may be empty */
} sbp_operand;

/* `operands` are the inputs and then the outputs. On a GPU it queues its work on `cuda_stream`. It
 * communicates with no other rank, and may be called again for the same values. */
typedef void sbp_op_kernel(const sbp_operand *operands, void *cuda_stream, void *context);

typedef struct {
    const char *type; /* for sbp_op_spec */
    const char *rule; /* as in "mk,kn->mn sum=k linear=0,1"; docs/ops.md has the notation */
    sbp_op_kernel *forward, *backward; /* a plan needs neither */
    void *context;
    int runs_on_gpu; /* else on the CPU */
} sbp_op_definition;

/* Gives this graph a new type of op. sbp derives its signatures and its cost from the rule. */
SBP_API void sbp_graph_define(sbp_graph *graph, const sbp_op_definition *definition);

/* Makes this a training graph: plans then cover the backward pass from the scalar `loss`, and the
 * optimizer. Without it, they cover inference. */
SBP_API void sbp_graph_minimize(sbp_graph *graph, int loss);

SBP_API sbp_status sbp_graph_check(const sbp_graph *graph, sbp_error *err);

#endif
