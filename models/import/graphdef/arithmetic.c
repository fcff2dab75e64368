/* TensorFlow's elementwise ops and reductions, and their gradients. */
#include "models/import/graphdef/graphdef.h"

static sbp_expr *cast(sbp_importer *im)
{
    return sbp_expr_cast(im, sbp_in(im, 0), sbp_get_item(im, "DstT", SBP_ITEM_OTHER));
}

static sbp_expr *div_no_nan(sbp_importer *im)
{
    sbp_expr *quotient = sbp_map_binary(im);
    return sbp_expr_select(im, sbp_in(im, 1), quotient, sbp_expr_scalar(im, 0, quotient->dtype));
}

/* A vector chooses among rows. */
static sbp_expr *select_rows(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    return sbp_expr_select(im, x[0]->shape.dims == 1 ? sbp_expr_along(im, x[0], x[1], 0) : x[0],
                           x[1], x[2]);
}

static sbp_expr *relu6_gradient(sbp_importer *im)
{
    sbp_expr *gradient = sbp_map_swapped(im);
    return sbp_expr_select(im, sbp_expr_with(im, "less", sbp_in(im, 1), 6), gradient,
                           sbp_expr_scalar(im, 0, gradient->dtype));
}

static sbp_expr *sqrt_gradient(sbp_importer *im)
{
    return sbp_expr_with(im, "mul", sbp_map_swapped(im), 0.5);
}

static sbp_expr *arg_max(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    x = SBP_APPLY(im, "arg_max", {x},
                  .attr = {{"keep", 0},
                           {"axis", sbp_in_number(im, 1, 0)},
                           {"smallest", im->run->mapping->value}});
    return sbp_expr_cast(im, x, sbp_get_item(im, "output_type", SBP_ITEM_INT64));
}

static sbp_expr *top_k(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_out_made(im, SBP_APPLY(im, "top_k", {x}, .attr = {{"k", sbp_in_number(im, 1, 1)}}));
}

static sbp_expr *l2_loss(sbp_importer *im)
{
    sbp_expr *squares = sbp_expr_with(im, "pow", sbp_in(im, 0), 2);
    return sbp_expr_with(im, "mul", SBP_APPLY(im, "sum", {squares}), 0.5);
}

static sbp_expr *segment_sum(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    return SBP_APPLY(im, "segment_sum", {x[0], x[1]},
                     .attr = {{"segments", sbp_expr_number(im, x[2])}});
}

/* For each of two shapes, the axes along which it is broadcast. Equal shapes have none. */
static sbp_expr *broadcast_gradient_args(sbp_importer *im)
{
    sbp_shape own[2];
    sbp_expr *axes[2];
    for (int i = 0; i < 2; i++)
        own[i] = sbp_in_shape(im, i);
    int dims = sbp_shape_broadcast(im, own[0], own[1]).dims;
    for (int i = 0; i < 2; i++) {
        double found[SBP_MAX_DIMS];
        int count = 0;
        for (int d = 0; d < dims && !sbp_shape_equal(&own[0], &own[1]); d++)
            if (d < dims - own[i].dims || own[i].extent[d - dims + own[i].dims] == 1)
                found[count++] = d;
        axes[i] = sbp_expr_vector(im, (sbp_numbers){count, found}, SBP_INT32);
    }
    return sbp_out_all(im, axes, 2);
}

const sbp_mapping sbp_graphdef_arithmetic[] = {
    {SBP_ACTIVATION("ceil", "Ceil")},
    {SBP_ACTIVATION("elu", "Elu")},
    {SBP_ACTIVATION("erfc", "Erfc")},
    {SBP_ACTIVATION("is_finite", "IsFinite")},
    {SBP_ACTIVATION("is_inf", "IsInf")},
    {SBP_ACTIVATION("is_nan", "IsNan")},
    {SBP_ACTIVATION("log1p", "Log1p")},
    {SBP_ACTIVATION("not", "LogicalNot")},
    {SBP_ACTIVATION("relu", "Relu")},
    {SBP_ACTIVATION("relu6", "Relu6")},
    {SBP_ACTIVATION("softplus", "Softplus")},
    {SBP_ACTIVATION("softsign", "Softsign")},
    {SBP_ACTIVATION("softmax", "Softmax")},
    {SBP_ACTIVATION("log_softmax", "LogSoftmax")},
    {SBP_MAP(sbp_map_unary, "Neg"), .op = "scale", .value = -1},
    {SBP_MAP(sbp_map_unary, "Square"), .op = "power", .value = 2},
    {SBP_MAP(sbp_map_unary, "Rsqrt"), .op = "power", .value = -0.5},
    {SBP_MAP(sbp_map_unary, "Reciprocal"), .op = "power", .value = -1},
    {SBP_MAP(sbp_map_unary, "LeakyRelu"), .op = "leaky_relu", .attribute = "alpha", .value = 0.2},
    {SBP_MAP(sbp_map_clamp, "ClipByValue")},
    {SBP_MAP(cast, "Cast")},

    {SBP_BINARY("add", "Add", "AddV2")},
    {SBP_MAP(sbp_map_fold, "AddN"), .op = "add"},
    {SBP_BINARY("sub", "Sub")},
    {SBP_BINARY("mul", "Mul")},
    {SBP_BINARY("div", "Div", "RealDiv")},
    {SBP_MAP(div_no_nan, "DivNoNan"), .op = "div"},
    {SBP_BINARY("floor_div", "FloorDiv")},
    {SBP_BINARY("mod", "FloorMod")},
    {SBP_BINARY("pow", "Pow")},
    {SBP_BINARY("maximum", "Maximum")},
    {SBP_BINARY("minimum", "Minimum")},
    {SBP_BINARY("squared_difference", "SquaredDifference")},
    {SBP_BINARY("equal", "Equal")},
    {SBP_BINARY("not_equal", "NotEqual")},
    {SBP_BINARY("less", "Less")},
    {SBP_BINARY("less_equal", "LessEqual")},
    {SBP_MAP(sbp_map_swapped, "Greater"), .op = "less"},
    {SBP_MAP(sbp_map_swapped, "GreaterEqual"), .op = "less_equal"},
    {SBP_BINARY("and", "LogicalAnd")},
    {SBP_BINARY("or", "LogicalOr")},
    {SBP_MAP(select_rows, "Select")},
    {SBP_MAP(sbp_map_select, "SelectV2")},

    {SBP_MAP(sbp_map_swapped, "ReluGrad"), .op = "relu_gradient"},
    {SBP_MAP(relu6_gradient, "Relu6Grad"), .op = "relu_gradient"},
    {SBP_BINARY("tanh_gradient", "TanhGrad")},
    {SBP_BINARY("sigmoid_gradient", "SigmoidGrad")},
    {SBP_BINARY("rsqrt_gradient", "RsqrtGrad")},
    {SBP_MAP(sqrt_gradient, "SqrtGrad"), .op = "div"},
    {SBP_MAP(broadcast_gradient_args, "BroadcastGradientArgs")},

    {SBP_MAP(sbp_map_reduce, "Sum"), .op = "reduce_sum"},
    {SBP_MAP(sbp_map_reduce, "Mean"), .op = "reduce_mean"},
    {SBP_MAP(sbp_map_reduce, "Prod"), .op = "reduce_prod"},
    {SBP_MAP(sbp_map_reduce, "Max", "Any"), .op = "reduce_max"},
    {SBP_MAP(sbp_map_reduce, "Min", "All"), .op = "reduce_min"},
    {SBP_MAP(arg_max, "ArgMax")},
    {SBP_MAP(arg_max, "ArgMin"), .value = 1},
    {SBP_MAP(top_k, "TopKV2")},
    {SBP_MAP(sbp_map_cumsum, "Cumsum")},
    {SBP_MAP(l2_loss, "L2Loss")},
    {SBP_MAP(segment_sum, "UnsortedSegmentSum")},
    {0},
};
