/* ONNX's elementwise ops and reductions. */
#include <math.h>
#include <string.h>

#include "models/import/onnx/onnx.h"

/* Before version 7, the second input could broadcast from an axis on. The row's value says whether
 * the inputs change places. */
static sbp_expr *binary(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    if (sbp_get(im, "broadcast", 0) != 0 && sbp_get_attribute(im, "axis"))
        x[1] = sbp_expr_along(im, x[1], x[0], sbp_get(im, "axis", 0));
    bool swaps = sbp_own_mapping(im)->value != 0;
    return sbp_expr_binary(im, sbp_own_mapping(im)->op, x[swaps], x[!swaps]);
}

static sbp_expr *power(sbp_importer *im)
{
    return sbp_expr_convert(im, binary(im), sbp_in(im, 0)->dtype);
}

/* Before version 7, a list of slopes is by channel. */
static sbp_expr *prelu(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    if (sbp_own_version(im) < 7 && x[1]->shape.dims == 1 && x[0]->shape.dims > 2)
        x[1] = sbp_expr_along(im, x[1], x[0], 1);
    return sbp_expr_prelu(im, x[0], x[1]);
}

static sbp_expr *mod(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    return SBP_APPLY(im, "mod", {x[0], x[1]}, .attr = {{"truncates", sbp_get(im, "fmod", 0)}});
}

static sbp_expr *mean(sbp_importer *im)
{
    return sbp_expr_with(im, "div", sbp_map_fold(im), sbp_in_count(im));
}

static sbp_expr *with_alpha(sbp_importer *im)
{
    const sbp_mapping *row = sbp_own_mapping(im);
    return sbp_expr_unary(im, row->op, sbp_in(im, 0), sbp_get(im, "alpha", row->value));
}

static sbp_expr *selu(sbp_importer *im)
{
    return sbp_expr_with(im, "mul", with_alpha(im), sbp_get(im, "gamma", 1.05070102214813));
}

static sbp_expr *hard_sigmoid(sbp_importer *im)
{
    return SBP_APPLY(
        im, "hard_sigmoid", {sbp_in(im, 0)},
        .attr = {{"slope", sbp_get(im, "alpha", 0.2)}, {"offset", sbp_get(im, "beta", 0.5)}});
}

static sbp_expr *gelu(sbp_importer *im)
{
    return sbp_expr_activate(im, sbp_get_is(im, "approximate", "tanh") ? "gelu_new" : "gelu",
                             sbp_in(im, 0));
}

static sbp_expr *swish(sbp_importer *im)
{
    return sbp_expr_swish(im, sbp_in(im, 0), sbp_get(im, "alpha", sbp_own_mapping(im)->value));
}

static sbp_expr *is_inf(sbp_importer *im)
{
    bool above = sbp_get(im, "detect_positive", 1) != 0;
    bool below = sbp_get(im, "detect_negative", 1) != 0;
    return above && below ? sbp_map_activation(im)
                          : sbp_expr_with(im, "equal", sbp_in(im, 0),
                                          above   ? INFINITY
                                          : below ? -INFINITY
                                                  : NAN);
}

static sbp_expr *clip(sbp_importer *im)
{
    sbp_expr *x = sbp_expr_clip(im, sbp_in(im, 0), sbp_get(im, "min", -INFINITY),
                                sbp_get(im, "max", INFINITY));
    return sbp_own_version(im) < 11 ? x : sbp_map_clamp(im);
}

static sbp_expr *cast(sbp_importer *im)
{
    return sbp_expr_cast(im, sbp_in(im, 0), sbp_onnx_item(sbp_whole(sbp_get(im, "to", 0))));
}

static sbp_expr *dropout(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    bool trains =
        sbp_own_version(im) < 7 ? sbp_get(im, "is_test", 0) == 0 : sbp_in_number(im, 2, 0) != 0;
    double ratio = trains ? sbp_in_number(im, 1, sbp_get(im, "ratio", 0.5)) : 0;
    if (ratio == 0) {
        sbp_out(im, 1, sbp_expr_filled(im, x->shape, 1, SBP_BYTES));
        return x;
    }
    sbp_expr *y =
        sbp_expr_unary(im, sbp_out_is_named(im, 1) ? "stored_dropout" : "dropout", x, ratio);
    y->depends |= SBP_ON_RUN;
    return sbp_out_made(im, y);
}

static sbp_expr *reduce_of(sbp_importer *im, sbp_expr *x)
{
    sbp_numbers axes = sbp_get_or_in(im, "axes", 1);
    if (!axes.count && sbp_get(im, "noop_with_empty_axes", 0) == 0)
        axes = sbp_axes_from(im, 0, x->shape.dims);
    return sbp_expr_reduce(im, sbp_own_mapping(im)->op, x, axes, sbp_get(im, "keepdims", 1) != 0);
}

static sbp_expr *reduce(sbp_importer *im)
{
    return reduce_of(im, sbp_in(im, 0));
}

static sbp_expr *reduce_l1(sbp_importer *im)
{
    return reduce_of(im, sbp_expr_activate(im, "abs", sbp_in(im, 0)));
}

static sbp_expr *reduce_squares(sbp_importer *im)
{
    return reduce_of(im, sbp_expr_with(im, "pow", sbp_in(im, 0), 2));
}

static sbp_expr *reduce_l2(sbp_importer *im)
{
    return sbp_expr_activate(im, "sqrt", reduce_squares(im));
}

static sbp_expr *reduce_log_sum_exp(sbp_importer *im)
{
    return sbp_expr_activate(im, "log", reduce_of(im, sbp_expr_activate(im, "exp", sbp_in(im, 0))));
}

static sbp_expr *arg_max(sbp_importer *im)
{
    return SBP_APPLY(im, "arg_max", {sbp_in(im, 0)},
                     .attr = {{"keep", sbp_get(im, "keepdims", 1)},
                              {"axis", sbp_get(im, "axis", 0)},
                              {"smallest", sbp_own_mapping(im)->value},
                              {"last", sbp_get(im, "select_last_index", 0)}});
}

static sbp_expr *top_k(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_out_made(im,
                        SBP_APPLY(im, "top_k", {x},
                                  .attr = {{"axis", sbp_get(im, "axis", -1)},
                                           {"k", sbp_number_at(im, sbp_get_or_in(im, "k", 1), 0)},
                                           {"smallest", sbp_get(im, "largest", 1) == 0}}));
}

/* Before version 13, all dimensions from the axis on count as one. */
static sbp_expr *softmax(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    bool flattens = sbp_own_version(im) < 13;
    int axis = sbp_axis_of(im, sbp_get(im, "axis", flattens ? 1 : -1), x->shape.dims);
    sbp_shape rows = x->shape;
    for (; flattens && rows.dims > axis + 1; rows.extent[rows.dims] = 0) {
        rows.dims--;
        rows.extent[axis] *= rows.extent[rows.dims];
    }
    return sbp_expr_reshape(
        im, sbp_expr_unary(im, sbp_own_mapping(im)->op, sbp_expr_reshape(im, x, rows), axis),
        x->shape);
}

const sbp_mapping sbp_onnx_arithmetic[] = {
    SBP_ACTIVATION("Abs", "abs"),
    SBP_ACTIVATION("Ceil", "ceil"),
    SBP_ACTIVATION("Cos", "cos"),
    SBP_ACTIVATION("Erf", "erf"),
    SBP_ACTIVATION("Exp", "exp"),
    SBP_ACTIVATION("Floor", "floor"),
    SBP_ACTIVATION("HardSwish", "hard_swish"),
    SBP_ACTIVATION("IsNaN", "is_nan"),
    SBP_ACTIVATION("Log", "log"),
    SBP_ACTIVATION("Mish", "mish"),
    SBP_ACTIVATION("Not", "not"),
    SBP_ACTIVATION("Relu", "relu"),
    SBP_ACTIVATION("Round", "round"),
    SBP_ACTIVATION("Sigmoid", "sigmoid"),
    SBP_ACTIVATION("Sign", "sign"),
    SBP_ACTIVATION("Sin", "sin"),
    SBP_ACTIVATION("Softplus", "softplus"),
    SBP_ACTIVATION("Softsign", "softsign"),
    SBP_ACTIVATION("Sqrt", "sqrt"),
    SBP_ACTIVATION("Tanh", "tanh"),
    {.type = "Neg", .map = sbp_map_unary, .op = "scale", .value = -1},
    {.type = "Reciprocal", .map = sbp_map_unary, .op = "power", .value = -1},
    {.type = "LeakyRelu", .map = with_alpha, .op = "leaky_relu", .value = 0.01},
    {.type = "Elu", .map = with_alpha, .op = "elu", .value = 1},
    {.type = "Selu", .map = selu, .op = "elu", .value = 1.67326319217682},
    {.type = "HardSigmoid", .map = hard_sigmoid},
    {.type = "PRelu", .map = prelu},
    {.type = "Gelu", .map = gelu},
    {.type = "Swish", .map = swish, .value = 1},
    {.type = "com.microsoft.QuickGelu", .map = swish, .value = 1.702},
    {.type = "IsInf", .map = is_inf, .op = "is_inf"},
    {.type = "Clip", .map = clip},
    {.type = "Cast", .map = cast, .since = 6},
    {.type = "CastLike", .map = sbp_map_cast_like},
    {.type = "Dropout", .map = dropout},

    {.type = "Add", .map = binary, .op = "add"},
    {.type = "Sub", .map = binary, .op = "sub"},
    {.type = "Mul", .map = binary, .op = "mul"},
    {.type = "Div", .map = binary, .op = "div"},
    {.type = "Pow", .map = power, .op = "pow"},
    {.type = "Equal", .map = binary, .op = "equal"},
    {.type = "Less", .map = binary, .op = "less"},
    {.type = "LessOrEqual", .map = binary, .op = "less_equal"},
    {.type = "Greater", .map = binary, .op = "less", .value = 1},
    {.type = "GreaterOrEqual", .map = binary, .op = "less_equal", .value = 1},
    {.type = "And", .map = binary, .op = "and"},
    {.type = "Or", .map = binary, .op = "or"},
    {.type = "Xor", .map = binary, .op = "not_equal"},
    {.type = "Mod", .map = mod},
    {.type = "Max", .map = sbp_map_fold, .op = "maximum"},
    {.type = "Min", .map = sbp_map_fold, .op = "minimum"},
    {.type = "Sum", .map = sbp_map_fold, .op = "add"},
    {.type = "Mean", .map = mean, .op = "add"},
    {.type = "Where", .map = sbp_map_select},

    {.type = "ReduceSum", .map = reduce, .op = "reduce_sum"},
    {.type = "ReduceMean", .map = reduce, .op = "reduce_mean"},
    {.type = "ReduceProd", .map = reduce, .op = "reduce_prod"},
    {.type = "ReduceMax", .map = reduce, .op = "reduce_max"},
    {.type = "ReduceMin", .map = reduce, .op = "reduce_min"},
    {.type = "ReduceL1", .map = reduce_l1, .op = "reduce_sum"},
    {.type = "ReduceL2", .map = reduce_l2, .op = "reduce_sum"},
    {.type = "ReduceSumSquare", .map = reduce_squares, .op = "reduce_sum"},
    {.type = "ReduceLogSumExp", .map = reduce_log_sum_exp, .op = "reduce_sum"},
    {.type = "ArgMax", .map = arg_max},
    {.type = "ArgMin", .map = arg_max, .value = 1},
    {.type = "TopK", .map = top_k},
    {.type = "CumSum", .map = sbp_map_cumsum},
    {.type = "Softmax", .map = softmax, .op = "softmax"},
    {.type = "LogSoftmax", .map = softmax, .op = "log_softmax"},
    {0},
};
