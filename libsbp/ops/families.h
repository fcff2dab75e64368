/* The built-in ops, a table a file, each ended by a row without a name. */
#ifndef SBP_LIBSBP_OPS_FAMILIES_H
#define SBP_LIBSBP_OPS_FAMILIES_H

#include "libsbp/op.h"

extern const sbp_op_def sbp_elementwise_ops[];
extern const sbp_op_def sbp_matrix_ops[];
extern const sbp_op_def sbp_reduction_ops[];
extern const sbp_op_def sbp_attention_ops[];
extern const sbp_op_def sbp_scores_ops[];
extern const sbp_op_def sbp_position_ops[];

/* For reference functions. */

static inline double *sbp_values(const sbp_call *call, int operand)
{
    return call->operand[operand].data;
}

static inline int64_t sbp_extent(const sbp_call *call, int operand, int dim) /* -1 is the last */
{
    const sbp_shape *shape = &call->operand[operand].shard.shape;
    return shape->extent[dim < 0 ? shape->dims + dim : dim];
}

/* The block of `in` that broadcasts to block `index` of `out`, where the blocks of each leave out
 * its last `in_tail` and `out_tail` dimensions. */
static inline int64_t sbp_broadcast_index(const sbp_view *in, int in_tail, const sbp_view *out,
                                          int out_tail, int64_t index)
{
    int64_t found = 0;
    int64_t stride = 1;
    int o = out->shard.shape.dims - out_tail - 1;
    for (int i = in->shard.shape.dims - in_tail - 1; i >= 0; i--, o--) {
        if (in->whole.shape.extent[i] > 1)
            found += index % out->shard.shape.extent[o] * stride;
        index /= out->shard.shape.extent[o];
        stride *= in->shard.shape.extent[i];
    }
    return found;
}

#endif
