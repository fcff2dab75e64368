/* The built-in ops, a table a file, each ended by a row without a name. */
#ifndef SBP_LIBSBP_OPS_FAMILIES_H
#define SBP_LIBSBP_OPS_FAMILIES_H

#include <math.h>

#include "libsbp/op.h"

extern const sbp_op_def sbp_elementwise_ops[], sbp_matrix_ops[], sbp_reduction_ops[],
    sbp_attention_ops[], sbp_scores_ops[], sbp_position_ops[], sbp_function_ops[],
    sbp_movement_ops[], sbp_indexing_ops[], sbp_axis_ops[], sbp_window_ops[], sbp_resize_ops[],
    sbp_dot_attention_ops[], sbp_expert_ops[], sbp_packed_ops[], sbp_recurrent_ops[];

/* For tables. An op has the name of its reference function. */
#define SBP_OP(function, count) .name = #function, .inputs = (count), .reference = (function)

/* A matrix product of the first two inputs. */
#define SBP_PRODUCT(counter)                                                                       \
    .saved_inputs = 3, .unit = SBP_UNIT_MATMUL, .flops = (counter), .backward_flops = 2

#define SBP_ATTR(text, usual, low, high)                                                           \
    {                                                                                              \
        .name = (text), .fallback = (usual), .least = (low), .most = (high)                        \
    }
#define SBP_FLAG(name) SBP_ATTR(name, 0, 0, 1)
#define SBP_AXIS(name, fallback) SBP_ATTR(name, fallback, -SBP_MAX_DIMS, SBP_MAX_DIMS - 1)
#define SBP_COUNTER(name, fallback, least) SBP_ATTR(name, fallback, least, 0x1p48)
#define SBP_REAL(name, fallback) SBP_ATTR(name, fallback, -INFINITY, INFINITY)

/* The head of a function for `bind`. */
#define SBP_BINDER(name)                                                                           \
    static sbp_status name(sbp_rule *rule, __attribute__((unused)) const sbp_rule_text *text,      \
                           __attribute__((unused)) const sbp_shape *to,                            \
                           __attribute__((unused)) const double *attr, sbp_error *err)

/* An axis counts from the first dimension, or if it is negative from the end. */
static inline int sbp_axis(double axis, const sbp_shape *shape)
{
    return (int)axis + (axis < 0 ? shape->dims : 0);
}

sbp_status sbp_axis_check(double axis, const sbp_shape *shape, sbp_error *err);

/* For reference functions. */

static inline double sbp_silu(double x)
{
    return x / (1 + exp(-x));
}

static inline double sbp_gelu(double x)
{
    return x / 2 * (1 + erf(x / M_SQRT2));
}

static inline double sbp_gelu_new(double x)
{
    return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

static inline double *sbp_values(const sbp_call *call, int operand)
{
    return call->operand[operand].data;
}

static inline int64_t sbp_elements(const sbp_call *call, int operand)
{
    return sbp_view_elements(&call->operand[operand]);
}

static inline int64_t sbp_extent(const sbp_call *call, int operand, int dim) /* -1 is the last */
{
    const sbp_shape *shape = &call->operand[operand].shard.shape;
    return shape->extent[dim < 0 ? shape->dims + dim : dim];
}

/* An element's position in the whole tensor. */
typedef struct {
    int64_t at[SBP_MAX_DIMS];
} sbp_place;

sbp_place sbp_place_of(const sbp_view *view, int64_t index);   /* of an element of the shard */
double *sbp_element_at(const sbp_view *view, sbp_place place); /* NULL if the shard lacks it */
double sbp_value_at(const sbp_view *view, sbp_place place);    /* 0 if it does */
void sbp_view_fill(const sbp_view *view, double value);

/* The part of the shard that is at `place` in all dimensions but those in the set `open`. It serves
 * only to list places. */
sbp_view sbp_view_through(const sbp_view *view, sbp_place place, unsigned open);

/* The value of `in` that broadcasts to `place` of a tensor of so many dimensions. */
double sbp_broadcast_at(const sbp_view *in, sbp_place place, int dims);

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

static inline void sbp_read_broadcast(double *value, const sbp_call *call, int64_t index)
{
    const sbp_view *out = &call->operand[call->inputs];
    for (int i = 0; i < call->inputs; i++)
        value[i] = sbp_values(call, i)[sbp_broadcast_index(&call->operand[i], 0, out, 0, index)];
}

/* A reference function that gives each element by a formula of `value`, where `read` leaves what
 * each input has for it. */
#define SBP_FORMULA(name, read, formula)                                                           \
    static void name(const sbp_call *call)                                                         \
    {                                                                                              \
        for (int64_t i = 0; i < sbp_elements(call, call->inputs); i++) {                           \
            double value[SBP_MAX_INPUTS] = {0};                                                    \
            read(value, call, i);                                                                  \
            sbp_values(call, call->inputs)[i] = (formula);                                         \
        }                                                                                          \
    }

#endif
