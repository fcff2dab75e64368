/* The elementwise functions of imported graphs, with their formulas in one list. */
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

/* Name, inputs, operations an element, formula, and the rest of the definition. */
#define FUNCTIONS(F)                                                                               \
    F(cast, 1, 1, X, LINEAR, .converts = true, .attr = {{"type", 0, 0, SBP_BYTES}},                \
      .words = {sbp_dtype_words})                                                                  \
    F(shift, 1, 1, X + A, .attr = {SBP_REAL("by", 0)}, .passes_gradient = true)                    \
    F(power, 1, 4, pow(X, A), READS, .attr = {SBP_REAL("exponent", 2)})                            \
    F(abs, 1, 1, fabs(X), READS)                                                                   \
    F(sqrt, 1, 4, sqrt(X), REUSES)                                                                 \
    F(exp, 1, 8, exp(X), REUSES)                                                                   \
    F(log, 1, 8, log(X), READS)                                                                    \
    F(sin, 1, 12, sin(X), READS)                                                                   \
    F(cos, 1, 12, cos(X), READS)                                                                   \
    F(erf, 1, 12, erf(X), READS)                                                                   \
    F(sigmoid, 1, 10, 1 / (1 + exp(-X)), REUSES)                                                   \
    F(softplus, 1, 16, fmax(X, 0) + log1p(exp(-fabs(X))), READS)                                   \
    F(leaky_relu, 1, 2, X < 0 ? A * X : X, READS, .attr = {SBP_REAL("slope", 0.01)})               \
    F(elu, 1, 10, X < 0 ? A * expm1(X) : X, READS, .attr = {SBP_REAL("alpha", 1)})                 \
    F(clip, 1, 2, fmin(fmax(X, A), B), READS,                                                      \
      .attr = {SBP_REAL("min", -INFINITY), SBP_REAL("max", INFINITY)})                             \
    F(hard_sigmoid, 1, 4, fmin(fmax(A *X + B, 0), 1), READS,                                       \
      .attr = {SBP_REAL("slope", 0.2), SBP_REAL("offset", 0.5)})                                   \
    F(floor, 1, 1, floor(X), STEPS)                                                                \
    F(ceil, 1, 1, ceil(X), STEPS)                                                                  \
    F(round, 1, 1, rint(X), STEPS)                                                                 \
    F(sign, 1, 1, (X > 0) - (X < 0), STEPS)                                                        \
    F(sub, 2, 1, X - Y, .linear = 3, .linear_jointly = true, .backward_flops = 1)                  \
    F(div, 2, 4, X / Y, .linear = 1, READS)                                                        \
    F(pow, 2, 20, pow(X, Y), READS)                                                                \
    F(maximum, 2, 1, fmax(X, Y), READS)                                                            \
    F(minimum, 2, 1, fmin(X, Y), READS)                                                            \
    F(squared_difference, 2, 2, pow(X - Y, 2), READS)                                              \
    F(floor_div, 2, 4, floor(X / Y), STEPS)                                                        \
    F(mod, 2, 4, A != 0 ? fmod(X, Y) : X - floor(X / Y) * Y, STEPS,                                \
      .attr = {SBP_FLAG("truncates")})                                                             \
    F(equal, 2, 1, X == Y, TESTS)                                                                  \
    F(not_equal, 2, 1, X != Y, TESTS)                                                              \
    F(less, 2, 1, X < Y, TESTS)                                                                    \
    F(less_equal, 2, 1, X <= Y, TESTS)                                                             \
    F(and, 2, 1, X != 0 && Y != 0, TESTS)                                                          \
    F(or, 2, 1, X != 0 || Y != 0, TESTS)                                                           \
    F(select, 3, 1, X != 0 ? Y : Z, .index_inputs = 1, .linear = 6, .linear_jointly = true,        \
      .saved_inputs = 1, .backward_flops = 1)                                                      \
    F(relu_gradient, 2, 1, X > 0 ? Y : 0, GRADIENT)                                                \
    F(tanh_gradient, 2, 3, (1 - X * X) * Y, GRADIENT)                                              \
    F(sigmoid_gradient, 2, 3, (X - X * X) * Y, GRADIENT)                                           \
    F(rsqrt_gradient, 2, 4, -0.5 * X * X * X * Y, GRADIENT)

#define REFERENCE(function, count, operations, formula, ...)                                       \
    static void function##_reference(const sbp_call *call)                                         \
    {                                                                                              \
        for (int64_t i = 0; i < sbp_view_elements(&call->operand[count]); i++) {                   \
            double value[3] = {0};                                                                 \
            read_inputs(value, call, i);                                                           \
            sbp_values(call, count)[i] = (formula);                                                \
        }                                                                                          \
    }

#define ROW(function, count, operations, formula, ...)                                             \
    {.name = #function,                                                                            \
     .inputs = (count),                                                                            \
     .rule = {(count) == 1   ? "...->..."                                                          \
              : (count) == 2 ? "...,...->..."                                                      \
                             : "...,...,...->...",                                                 \
              .broadcasts = true},                                                                 \
     .takes_any_type = true,                                                                       \
     .is_elementwise = true,                                                                       \
     .flops_each = (operations),                                                                   \
     .reference = function##_reference,                                                            \
     __VA_ARGS__},

static void read_inputs(double *value, const sbp_call *call, int64_t index)
{
    const sbp_view *out = &call->operand[call->inputs];
    for (int i = 0; i < call->inputs; i++)
        value[i] = sbp_values(call, i)[sbp_broadcast_index(&call->operand[i], 0, out, 0, index)];
}

FUNCTIONS(REFERENCE)

static void assign(const sbp_call *call)
{
    for (int64_t i = 0; i < sbp_view_elements(&call->operand[2]); i++)
        sbp_values(call, 2)[i] = sbp_values(call, 1)[i];
}

/* The inputs after the first have a value for each position along the axis. */
static void read_channel(double *value, const sbp_call *call, int64_t index)
{
    const sbp_view *x = &call->operand[0];
    sbp_place channel = {{sbp_place_of(x, index).at[sbp_axis(A, &x->whole.shape)]}};
    X = sbp_values(call, 0)[index];
    for (int i = 1; i < call->inputs; i++)
        value[i] = sbp_value_at(&call->operand[i], channel);
}

static void bias_add(const sbp_call *call)
{
    for (int64_t i = 0; i < sbp_view_elements(&call->operand[0]); i++) {
        double value[SBP_MAX_INPUTS] = {0};
        read_channel(value, call, i);
        sbp_values(call, 2)[i] = X + Y;
    }
}

/* x, gain, bias, mean, variance */
static void batch_norm(const sbp_call *call)
{
    for (int64_t i = 0; i < sbp_view_elements(&call->operand[0]); i++) {
        double value[SBP_MAX_INPUTS] = {0};
        read_channel(value, call, i);
        sbp_values(call, 5)[i] = (X - value[3]) / sqrt(value[4] + B) * Y + Z;
    }
}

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
    {.name = "assign",
     .inputs = 2,
     .rule = {.text = "...,...->..."},
     .takes_any_type = true,
     .constant_outputs = 1,
     .is_elementwise = true,
     .updates = true,
     .reference = assign},
    {.name = "bias_add",
     .inputs = 2,
     .attr = {SBP_AXIS("axis", 1)},
     .bind = bind_channels,
     .linear = 3,
     .linear_jointly = true,
     .is_elementwise = true,
     .passes_gradient = true,
     .flops_each = 1,
     .backward_flops = 1,
     .reference = bias_add},
    {.name = "batch_norm",
     .inputs = 5,
     .attr = {SBP_AXIS("axis", 1), {.name = "epsilon", .fallback = 1e-5, .most = 1}},
     .bind = bind_channels,
     .constant_inputs = 8 | 16,
     .saved_inputs = 1 | 2 | 8 | 16,
     .is_elementwise = true,
     .flops_each = 2,
     .backward_flops = 2,
     .reference = batch_norm},
    FUNCTIONS(ROW){0},
};
