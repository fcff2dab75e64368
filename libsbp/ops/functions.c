/* The elementwise functions of imported graphs, whose formulas functions.def lists. */
#include "libsbp/ops/families.h"

#define X value[0]
#define Y value[1]
#define Z value[2]
#define A call->attr[0]
#define B call->attr[1]

#define READS .saved_inputs = 7, .backward_flops = 2
#define REUSES .saved_outputs = 1, .backward_flops = 0.5
#define STEPS .constant_outputs = 1
#define TESTS .constant_outputs = 1, .mask_outputs = 1
#define LINEAR .linear = 1, .backward_flops = 1
#define GRADIENT .linear = 2, READS

#define RULE_1 "...->..."
#define RULE_2 "...,...->..."
#define RULE_3 "...,...,...->..."
#define ROW(function, count, operations, formula, ...)                                             \
    {.name = #function,                                                                            \
     .inputs = (count),                                                                            \
     .rule = {.text = RULE_##count, .broadcasts = true},                                           \
     .takes_any_type = true,                                                                       \
     .is_elementwise = true,                                                                       \
     .flops_each = (operations),                                                                   \
     .reference = function##_reference,                                                            \
     __VA_ARGS__},

#define F(function, count, operations, formula, ...)                                               \
    SBP_FORMULA(function##_reference, sbp_read_broadcast, formula)
#include "libsbp/ops/functions.def"
#undef F

SBP_FORMULA(assign, sbp_read_broadcast, Y)

/* The inputs after the first have a value for each position along the axis. */
static void read_channel(double *value, const sbp_call *call, int64_t index)
{
    const sbp_view *x = &call->operand[0];
    sbp_place channel = {{sbp_place_of(x, index).at[sbp_axis(A, &x->whole.shape)]}};
    X = sbp_values(call, 0)[index];
    for (int i = 1; i < call->inputs; i++)
        value[i] = sbp_value_at(&call->operand[i], channel);
}

SBP_FORMULA(bias_add, read_channel, X + Y)
/* x, gain, bias, mean, variance */
SBP_FORMULA(batch_norm, read_channel, (X - value[3]) / sqrt(value[4] + B) * Y + Z)

SBP_BINDER(bind_channels)
{
    const sbp_shape *x = &rule->shape[0];
    SBP_TRY(sbp_axis_check(attr[0], x, err));
    int axis = sbp_axis(attr[0], x);
    const sbp_shape channels = {1, {x->extent[axis]}};
    sbp_rule_add_output(rule, x);
    for (int d = 0; d < x->dims; d++) {
        sbp_factor *factor = sbp_rule_add_factor(rule, x->extent[d], SBP_FACTOR_FREE);
        factor->dim[0] = factor->dim[rule->inputs] = d;
    }
    for (int i = 1; i < rule->inputs; i++) {
        rule->factor[axis].dim[i] = 0;
        if (!sbp_shape_equal(&rule->shape[i], &channels))
            return SBP_BAD_INPUT(err, "input %d has shape %s, and axis %d of %s needs %s", i,
                                 sbp_shape_text(&rule->shape[i]).text, axis, sbp_shape_text(x).text,
                                 sbp_shape_text(&channels).text);
    }
    return SBP_OK;
}

const sbp_op_def sbp_function_ops[] = {
    {SBP_OP(assign, 2), .rule = {.text = "...,...->..."}, .takes_any_type = true,
     .constant_outputs = 1, .is_elementwise = true, .updates = true},
    {SBP_OP(bias_add, 2), .attr = {SBP_AXIS("axis", 1)}, .bind = bind_channels, .linear = 3,
     .linear_jointly = true, .is_elementwise = true, .passes_gradient = true, .flops_each = 1,
     .backward_flops = 1},
    {SBP_OP(batch_norm, 5),
     .attr = {SBP_AXIS("axis", 1), {.name = "epsilon", .fallback = 1e-5, .most = 1}},
     .bind = bind_channels, .constant_inputs = 8 | 16, .saved_inputs = 1 | 2 | 8 | 16,
     .is_elementwise = true, .flops_each = 2, .backward_flops = 2},
#define F ROW
#include "libsbp/ops/functions.def"
    {0},
};
