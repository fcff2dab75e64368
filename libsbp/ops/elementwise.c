/* Ops that treat each element alone. */
#include <float.h>
#include <math.h>

#include "libsbp/base/random.h"
#include "libsbp/ops/families.h"

static double broadcast_value(const sbp_call *call, int input, int64_t index)
{
    const sbp_view *in = &call->operand[input];
    return sbp_values(call, input)[sbp_broadcast_index(in, 0, &call->operand[2], 0, index)];
}

static void add(const sbp_call *call)
{
    for (int64_t i = 0; i < sbp_view_elements(&call->operand[2]); i++)
        sbp_values(call, 2)[i] = broadcast_value(call, 0, i) + broadcast_value(call, 1, i);
}

static void mul(const sbp_call *call)
{
    for (int64_t i = 0; i < sbp_view_elements(&call->operand[2]); i++)
        sbp_values(call, 2)[i] = broadcast_value(call, 0, i) * broadcast_value(call, 1, i);
}

#define UNARY(name, formula)                                                                       \
    static void name(const sbp_call *call)                                                         \
    {                                                                                              \
        for (int64_t i = 0; i < sbp_view_elements(&call->operand[1]); i++) {                       \
            double x = sbp_values(call, 0)[i];                                                     \
            sbp_values(call, 1)[i] = (formula);                                                    \
        }                                                                                          \
    }

UNARY(identity, x)
UNARY(scale, call->attr[0] * x)
UNARY(relu, fmax(x, 0))
UNARY(gelu, x / 2 * (1 + erf(x / M_SQRT2)))
UNARY(gelu_new, x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))))
UNARY(silu, x / (1 + exp(-x)))
UNARY(hyperbolic_tangent, tanh(x))

static double dropout_factor(const sbp_call *call, int64_t i)
{
    const sbp_view *x = &call->operand[0];
    int64_t length = sbp_shard_row_length(&x->shard);
    int64_t index = sbp_shard_row_offset(&x->shard, &x->whole, i / length) + i % length;
    return sbp_dropout_factor(call->random_key, index, call->attr[0]);
}

static void dropout(const sbp_call *call)
{
    for (int64_t i = 0; i < sbp_view_elements(&call->operand[0]); i++)
        sbp_values(call, 1)[i] = sbp_values(call, 0)[i] * dropout_factor(call, i);
}

static void stored_dropout(const sbp_call *call)
{
    dropout(call);
    for (int64_t i = 0; i < sbp_view_elements(&call->operand[0]); i++)
        sbp_values(call, 2)[i] = dropout_factor(call, i) != 0;
}

SBP_BINDER(bind_reshape)
{
    return sbp_rule_bind_reshape(rule, to, err);
}

#define ACTIVATION(function, flops)                                                                \
    {                                                                                              \
        .name = #function, .inputs = 1, .rule = {"...->..."}, .saved_inputs = 1,                   \
        .is_elementwise = true, .flops_each = (flops), .backward_flops = 2,                        \
        .reference = (function)                                                                    \
    }

const sbp_op_def sbp_elementwise_ops[] = {
    {.name = "add",
     .takes_any_type = true,
     .inputs = 2,
     .rule = {.text = "...,...->...", .broadcasts = true},
     .linear = 3,
     .linear_jointly = true,
     .passes_gradient = true,
     .flops_each = 1,
     .backward_flops = 1,
     .is_elementwise = true,
     .reference = add},
    {.name = "mul",
     .takes_any_type = true,
     .inputs = 2,
     .rule = {.text = "...,...->...", .broadcasts = true},
     .linear = 3,
     .saved_inputs = 3,
     .flops_each = 1,
     .backward_flops = 2,
     .is_elementwise = true,
     .reference = mul},
    {.name = "scale",
     .inputs = 1,
     .attr = {{.name = "factor", .fallback = 1, .least = -DBL_MAX, .most = DBL_MAX}},
     .takes_any_type = true,
     .rule = {.text = "...->..."},
     .linear = 1,
     .flops_each = 1,
     .backward_flops = 1,
     .is_elementwise = true,
     .reference = scale},
    ACTIVATION(relu, 1),
    ACTIVATION(gelu, 16),
    ACTIVATION(gelu_new, 16),
    ACTIVATION(silu, 12),
    {.name = "tanh",
     .inputs = 1,
     .rule = {.text = "...->..."},
     .saved_outputs = 1,
     .is_elementwise = true,
     .flops_each = 12,
     .backward_flops = 0.25,
     .reference = hyperbolic_tangent},
    /* The mask is drawn again in backward, so nothing is saved. */
    {.name = "dropout",
     .inputs = 1,
     .attr = {{.name = "rate", .fallback = 0.1, .most = 1 - FLT_EPSILON}},
     .rule = {.text = "...->..."},
     .linear = 1,
     .flops_each = 10,
     .backward_flops = 1,
     .is_elementwise = true,
     .reference = dropout},
    {.name = "stored_dropout",
     .inputs = 1,
     .attr = {{.name = "rate", .fallback = 0.1, .most = 1 - FLT_EPSILON}},
     .rule = {.text = "...->...,..."},
     .constant_outputs = 2,
     .mask_outputs = 2,
     .later_outputs = {"mask"},
     .saved_outputs = 2,
     .flops_each = 10,
     .backward_flops = 0.1,
     .is_elementwise = true,
     .reference = stored_dropout},
    {.name = "reshape",
     .takes_any_type = true,
     .inputs = 1,
     .bind = bind_reshape,
     .linear = 1,
     .is_view = true,
     .passes_gradient = true,
     .reference = identity},
    {0},
};
