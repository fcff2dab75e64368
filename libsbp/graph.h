/* The forward graph. Ops are stored in the order in which they were added, which is the order in
 * which they run. */
#ifndef SBP_LIBSBP_GRAPH_H
#define SBP_LIBSBP_GRAPH_H

#include "libsbp/map.h"
#include "libsbp/op.h"

typedef enum { SBP_TENSOR_INPUT, SBP_TENSOR_PARAMETER, SBP_TENSOR_ACTIVATION } sbp_tensor_kind;

typedef struct {
    const char *name;
    sbp_tensor_kind kind;
    sbp_dtype dtype;
    sbp_shape shape;
    sbp_role role[SBP_MAX_DIMS];
    int op, operand;                  /* of an activation: what produces it */
    double initial_mean, initial_std; /* of a parameter that is trained from scratch */
} sbp_tensor;

typedef struct {
    const char *name;
    const sbp_op_def *def;
    const sbp_rule *rule; /* interned: ops with the same shapes share it */
    int tensor[SBP_MAX_OPERANDS];
    double attr[SBP_MAX_ATTRS];
    int layer; /* -1 outside all */
    int block; /* a layer with the ops that lead up to it; the last block has those that follow all
                */
} sbp_op;

struct sbp_graph {
    sbp_arena *arena;
    SBP_LIST(sbp_tensor) tensors;
    SBP_LIST(sbp_op) ops;
    int loss; /* -1 for inference */
    int layers;
    sbp_map names, rules;
    sbp_error error; /* the first one */
};

/* A graph that lives in `arena`, and not in one of its own. */
sbp_graph *sbp_graph_new(sbp_arena *arena);
sbp_graph *sbp_graph_copy(sbp_arena *arena, const sbp_graph *graph);

/* Makes a new layer of the ops from `first_op` on. */
void sbp_graph_end_layer(sbp_graph *graph, int first_op);

int sbp_graph_find(const sbp_graph *graph, const char *name); /* a tensor, or -1 */
const char *sbp_graph_nearest_name(const sbp_graph *graph, const char *name);
int64_t sbp_graph_parameter_count(const sbp_graph *graph);

int64_t sbp_graph_samples(const sbp_graph *graph); /* 0 if no tensor has a batch dimension */

/* A factor has the role of the input dimensions that it leads. */
sbp_role sbp_graph_factor_role(const sbp_graph *graph, const sbp_op *op, int factor);

#endif
