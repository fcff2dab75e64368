/* Ops that treat each element alone. */
#include <float.h>

#include "libsbp/base/random.h"
#include "libsbp/ops/families.h"

SBP_FORMULA(add, sbp_read_broadcast, value[0] + value[1])
SBP_FORMULA(mul, sbp_read_broadcast, value[0] * value[1])

#define UNARY(name, formula)                                                                       \
    static void name(const sbp_call *call)                                                         \
    {                                                                                              \
        for (int64_t i = 0; i < sbp_elements(call, 1); i++) {                                      \
            double x = sbp_values(call, 0)[i];                                                     \
            sbp_values(call, 1)[i] = (formula);                                                    \
        }                                                                                          \
    }

UNARY(reshape, x)
UNARY(scale, call->attr[0] * x)
UNARY(relu, fmax(x, 0))
UNARY(gelu, sbp_gelu(x))
UNARY(gelu_new, sbp_gelu_new(x))
UNARY(silu, sbp_silu(x))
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
    for (int64_t i = 0; i < sbp_elements(call, 0); i++)
        sbp_values(call, 1)[i] = sbp_values(call, 0)[i] * dropout_factor(call, i);
}

static void stored_dropout(const sbp_call *call)
{
    dropout(call);
    for (int64_t i = 0; i < sbp_elements(call, 0); i++)
        sbp_values(call, 2)[i] = dropout_factor(call, i) != 0;
}

SBP_BINDER(bind_reshape)
{
    return sbp_rule_bind_reshape(rule, to, err);
}

#define EACH(spelling) .rule.text = (spelling), .is_elementwise = true
#define ACTIVATION(function)                                                                       \
    SBP_OP(function, 1), EACH("...->..."), .saved_inputs = 1, .backward_flops = 2
#define BROADCASTS                                                                                 \
    EACH("...,...->..."), .rule.broadcasts = true, .takes_any_type = true, .linear = 3
#define DROPS .attr = {{.name = "rate", .fallback = 0.1, .most = 1 - FLT_EPSILON}}, .flops_each = 10

const sbp_op_def sbp_elementwise_ops[] = {
    {SBP_OP(add, 2), BROADCASTS, .linear_jointly = true, .passes_gradient = true, .flops_each = 1,
     .backward_flops = 1},
    {SBP_OP(mul, 2), BROADCASTS, .saved_inputs = 3, .flops_each = 1, .backward_flops = 2},
    {SBP_OP(scale, 1), EACH("...->..."),
     .attr = {{.name = "factor", .fallback = 1, .least = -DBL_MAX, .most = DBL_MAX}},
     .takes_any_type = true, .linear = 1, .flops_each = 1, .backward_flops = 1},
    {ACTIVATION(relu), .flops_each = 1},
    {ACTIVATION(gelu), .flops_each = 16},
    {ACTIVATION(gelu_new), .flops_each = 16},
    {ACTIVATION(silu), .flops_each = 12},
    {.name = "tanh",
     .inputs = 1,
     EACH("...->..."),
     .saved_outputs = 1,
     .flops_each = 12,
     .backward_flops = 0.25,
     .reference = hyperbolic_tangent},
    /* The mask is drawn again in backward, so nothing is saved. */
    {SBP_OP(dropout, 1), EACH("...->..."), DROPS, .linear = 1, .backward_flops = 1},
    {SBP_OP(stored_dropout, 1), EACH("...->...,..."), DROPS, .constant_outputs = 2,
     .mask_outputs = 2, .later_outputs = {"mask"}, .saved_outputs = 2, .backward_flops = 0.1},
    {SBP_OP(reshape, 1), .takes_any_type = true, .bind = bind_reshape, .linear = 1, .is_view = true,
     .passes_gradient = true},
    {0},
};
