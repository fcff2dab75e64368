/* ONNX's elementwise ops and reductions. */
#include <math.h>

#include "models/import/onnx/onnx.h"

/* Before version 7, the second input could broadcast from an axis on. The row's value says whether
 * the inputs change places. */
static sbp_expr *binary(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    if (sbp_is_set(im, "broadcast") && sbp_get_attribute(im, "axis"))
        x[1] = sbp_expr_along(im, x[1], x[0], sbp_get(im, "axis", 0));
    bool swaps = im->run->mapping->value != 0;
    return sbp_expr_binary(im, im->run->mapping->op, x[swaps], x[!swaps]);
}

static sbp_expr *power(sbp_importer *im)
{
    return sbp_expr_convert(im, binary(im), sbp_in(im, 0)->dtype);
}

/* Before version 7, a list of slopes is by channel. */
static sbp_expr *prelu(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    if (im->file->version < 7 && x[1]->shape.dims == 1 && x[0]->shape.dims > 2)
        x[1] = sbp_expr_along(im, x[1], x[0], 1);
    return sbp_expr_prelu(im, x[0], x[1]);
}

static sbp_expr *mean(sbp_importer *im)
{
    return sbp_expr_with(im, "div", sbp_map_fold(im), sbp_in_count(im));
}

static sbp_expr *selu(sbp_importer *im)
{
    return sbp_expr_with(im, "mul", sbp_map_unary(im), sbp_get(im, "gamma", 1.05070102214813));
}

static sbp_expr *hard_sigmoid(sbp_importer *im)
{
    return SBP_APPLY(
        im, "hard_sigmoid", {sbp_in(im, 0)},
        .attr = {{"slope", sbp_get(im, "alpha", 0.2)}, {"offset", sbp_get(im, "beta", 0.5)}});
}

static sbp_expr *swish(sbp_importer *im)
{
    return sbp_expr_swish(im, sbp_in(im, 0), sbp_get(im, "alpha", im->run->mapping->value));
}

static sbp_expr *is_inf(sbp_importer *im)
{
    bool above = sbp_get(im, "detect_positive", 1) != 0;
    bool below = sbp_get(im, "detect_negative", 1) != 0;
    if (above && below)
        return sbp_map_activation(im);
    return sbp_expr_with(im, "equal", sbp_in(im, 0), above ? INFINITY : below ? -INFINITY : NAN);
}

static sbp_expr *clip(sbp_importer *im)
{
    sbp_expr *x = sbp_map_clip(im);
    return im->file->version < 11 ? x : sbp_map_clamp(im);
}

static sbp_expr *cast(sbp_importer *im)
{
    return sbp_expr_cast(im, sbp_in(im, 0), sbp_onnx_item(sbp_whole(sbp_get(im, "to", 0))));
}

static sbp_expr *dropout(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    bool trains =
        im->file->version < 7 ? sbp_get(im, "is_test", 0) == 0 : sbp_in_number(im, 2, 0) != 0;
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
    return sbp_expr_reduce(im, im->run->mapping->op, x, axes, sbp_get(im, "keepdims", 1) != 0);
}

/* The row's value is the power of a norm. */
static sbp_expr *reduce(sbp_importer *im)
{
    double norm = im->run->mapping->value;
    sbp_expr *x = sbp_in(im, 0);
    if (norm != 0)
        x = norm == 1 ? SBP_APPLY(im, "abs", {x}) : sbp_expr_with(im, "pow", x, norm);
    return reduce_of(im, x);
}

static sbp_expr *reduce_l2(sbp_importer *im)
{
    return sbp_expr_activate(im, "sqrt", reduce(im));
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
                              {"smallest", im->run->mapping->value},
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
    bool flattens = im->file->version < 13;
    int axis = sbp_axis_of(im, sbp_get(im, "axis", flattens ? 1 : -1), x->shape.dims);
    sbp_shape rows = x->shape;
    for (; flattens && rows.dims > axis + 1; rows.extent[rows.dims] = 0) {
        rows.dims--;
        rows.extent[axis] *= rows.extent[rows.dims];
    }
    return sbp_expr_reshape(
        im, sbp_expr_unary(im, im->run->mapping->op, sbp_expr_reshape(im, x, rows), axis),
        x->shape);
}

const sbp_mapping sbp_onnx_arithmetic[] = {
    {SBP_ACTIVATION("ceil", "Ceil")},
    {SBP_ACTIVATION("hard_swish", "HardSwish")},
    {SBP_ACTIVATION("is_nan", "IsNaN")},
    {SBP_ACTIVATION("mish", "Mish")},
    {SBP_ACTIVATION("not", "Not")},
    {SBP_ACTIVATION("relu", "Relu")},
    {SBP_ACTIVATION("softplus", "Softplus")},
    {SBP_ACTIVATION("softsign", "Softsign")},
    {SBP_MAP(sbp_map_unary, "Neg"), .op = "scale", .value = -1},
    {SBP_MAP(sbp_map_unary, "Reciprocal"), .op = "power", .value = -1},
    {SBP_MAP(sbp_map_unary, "LeakyRelu"), .op = "leaky_relu", .attribute = "alpha", .value = 0.01},
    {SBP_MAP(sbp_map_unary, "Elu"), .op = "elu", .attribute = "alpha", .value = 1},
    {SBP_MAP(selu, "Selu"), .op = "elu", .attribute = "alpha", .value = 1.67326319217682},
    {SBP_MAP(hard_sigmoid, "HardSigmoid")},
    {SBP_MAP(prelu, "PRelu")},
    {SBP_MAP(sbp_map_gelu, "Gelu"), .attribute = "approximate"},
    {SBP_MAP(swish, "Swish"), .value = 1},
    {SBP_MAP(swish, "com.microsoft.QuickGelu"), .value = 1.702},
    {SBP_MAP(is_inf, "IsInf"), .op = "is_inf"},
    {SBP_MAP(clip, "Clip")},
    {SBP_MAP(cast, "Cast"), .since = 6},
    {SBP_MAP(sbp_map_cast_like, "CastLike")},
    {SBP_MAP(dropout, "Dropout")},

    {SBP_MAP(binary, "Add"), .op = "add"},
    {SBP_MAP(binary, "Sub"), .op = "sub"},
    {SBP_MAP(binary, "Mul"), .op = "mul"},
    {SBP_MAP(binary, "Div"), .op = "div"},
    {SBP_MAP(power, "Pow"), .op = "pow"},
    {SBP_MAP(binary, "Equal"), .op = "equal"},
    {SBP_MAP(binary, "Less"), .op = "less"},
    {SBP_MAP(binary, "LessOrEqual"), .op = "less_equal"},
    {SBP_MAP(binary, "Greater"), .op = "less", .value = 1},
    {SBP_MAP(binary, "GreaterOrEqual"), .op = "less_equal", .value = 1},
    {SBP_MAP(binary, "And"), .op = "and"},
    {SBP_MAP(binary, "Or"), .op = "or"},
    {SBP_MAP(binary, "Xor"), .op = "not_equal"},
    {SBP_MAP(sbp_map_pair, "Mod"), .op = "mod", .attribute = "fmod"},
    {SBP_MAP(sbp_map_fold, "Max"), .op = "maximum"},
    {SBP_MAP(sbp_map_fold, "Min"), .op = "minimum"},
    {SBP_MAP(sbp_map_fold, "Sum"), .op = "add"},
    {SBP_MAP(mean, "Mean"), .op = "add"},
    {SBP_MAP(sbp_map_select, "Where")},

    {SBP_MAP(reduce, "ReduceSum"), .op = "reduce_sum"},
    {SBP_MAP(reduce, "ReduceMean"), .op = "reduce_mean"},
    {SBP_MAP(reduce, "ReduceProd"), .op = "reduce_prod"},
    {SBP_MAP(reduce, "ReduceMax"), .op = "reduce_max"},
    {SBP_MAP(reduce, "ReduceMin"), .op = "reduce_min"},
    {SBP_MAP(reduce, "ReduceL1"), .op = "reduce_sum", .value = 1},
    {SBP_MAP(reduce_l2, "ReduceL2"), .op = "reduce_sum", .value = 2},
    {SBP_MAP(reduce, "ReduceSumSquare"), .op = "reduce_sum", .value = 2},
    {SBP_MAP(reduce_log_sum_exp, "ReduceLogSumExp"), .op = "reduce_sum"},
    {SBP_MAP(arg_max, "ArgMax")},
    {SBP_MAP(arg_max, "ArgMin"), .value = 1},
    {SBP_MAP(top_k, "TopK")},
    {SBP_MAP(sbp_map_cumsum, "CumSum")},
    {SBP_MAP(softmax, "Softmax"), .op = "softmax"},
    {SBP_MAP(softmax, "LogSoftmax"), .op = "log_softmax"},
    {0},
};
