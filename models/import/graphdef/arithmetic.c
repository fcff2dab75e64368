/* TensorFlow's elementwise ops and reductions, and their gradients. */
#include "models/import/graphdef/graphdef.h"

static sbp_expr *cast(sbp_importer *im)
{
    return sbp_expr_cast(im, sbp_in(im, 0), sbp_get_item(im, "DstT", SBP_ITEM_OTHER));
}

static sbp_expr *leaky_relu(sbp_importer *im)
{
    return sbp_expr_unary(im, "leaky_relu", sbp_in(im, 0), sbp_get(im, "alpha", 0.2));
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

static sbp_expr *reduce(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_expr_reduce(im, sbp_own_mapping(im)->op, x, sbp_in_numbers(im, 1),
                           sbp_get(im, "keep_dims", 0) != 0);
}

static sbp_expr *arg_max(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    x = SBP_APPLY(im, "arg_max", {x},
                  .attr = {{"keep", 0},
                           {"axis", sbp_in_number(im, 1, 0)},
                           {"smallest", sbp_own_mapping(im)->value}});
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
    SBP_ACTIVATION("Abs", "abs"),
    SBP_ACTIVATION("Ceil", "ceil"),
    SBP_ACTIVATION("Cos", "cos"),
    SBP_ACTIVATION("Elu", "elu"),
    SBP_ACTIVATION("Erf", "erf"),
    SBP_ACTIVATION("Erfc", "erfc"),
    SBP_ACTIVATION("Exp", "exp"),
    SBP_ACTIVATION("Floor", "floor"),
    SBP_ACTIVATION("IsFinite", "is_finite"),
    SBP_ACTIVATION("IsInf", "is_inf"),
    SBP_ACTIVATION("IsNan", "is_nan"),
    SBP_ACTIVATION("Log", "log"),
    SBP_ACTIVATION("Log1p", "log1p"),
    SBP_ACTIVATION("LogicalNot", "not"),
    SBP_ACTIVATION("Relu", "relu"),
    SBP_ACTIVATION("Relu6", "relu6"),
    SBP_ACTIVATION("Round", "round"),
    SBP_ACTIVATION("Sigmoid", "sigmoid"),
    SBP_ACTIVATION("Sign", "sign"),
    SBP_ACTIVATION("Sin", "sin"),
    SBP_ACTIVATION("Softplus", "softplus"),
    SBP_ACTIVATION("Softsign", "softsign"),
    SBP_ACTIVATION("Sqrt", "sqrt"),
    SBP_ACTIVATION("Tanh", "tanh"),
    SBP_ACTIVATION("Softmax", "softmax"),
    SBP_ACTIVATION("LogSoftmax", "log_softmax"),
    {.type = "Neg", .map = sbp_map_unary, .op = "scale", .value = -1},
    {.type = "Square", .map = sbp_map_unary, .op = "power", .value = 2},
    {.type = "Rsqrt", .map = sbp_map_unary, .op = "power", .value = -0.5},
    {.type = "Reciprocal", .map = sbp_map_unary, .op = "power", .value = -1},
    {.type = "LeakyRelu", .map = leaky_relu},
    {.type = "ClipByValue", .map = sbp_map_clamp},
    {.type = "Cast", .map = cast},

    {.type = "Add", .map = sbp_map_binary, .op = "add"},
    {.type = "AddV2", .map = sbp_map_binary, .op = "add"},
    {.type = "AddN", .map = sbp_map_fold, .op = "add"},
    {.type = "Sub", .map = sbp_map_binary, .op = "sub"},
    {.type = "Mul", .map = sbp_map_binary, .op = "mul"},
    {.type = "Div", .map = sbp_map_binary, .op = "div"},
    {.type = "RealDiv", .map = sbp_map_binary, .op = "div"},
    {.type = "DivNoNan", .map = div_no_nan, .op = "div"},
    {.type = "FloorDiv", .map = sbp_map_binary, .op = "floor_div"},
    {.type = "FloorMod", .map = sbp_map_binary, .op = "mod"},
    {.type = "Pow", .map = sbp_map_binary, .op = "pow"},
    {.type = "Maximum", .map = sbp_map_binary, .op = "maximum"},
    {.type = "Minimum", .map = sbp_map_binary, .op = "minimum"},
    {.type = "SquaredDifference", .map = sbp_map_binary, .op = "squared_difference"},
    {.type = "Equal", .map = sbp_map_binary, .op = "equal"},
    {.type = "NotEqual", .map = sbp_map_binary, .op = "not_equal"},
    {.type = "Less", .map = sbp_map_binary, .op = "less"},
    {.type = "LessEqual", .map = sbp_map_binary, .op = "less_equal"},
    {.type = "Greater", .map = sbp_map_swapped, .op = "less"},
    {.type = "GreaterEqual", .map = sbp_map_swapped, .op = "less_equal"},
    {.type = "LogicalAnd", .map = sbp_map_binary, .op = "and"},
    {.type = "LogicalOr", .map = sbp_map_binary, .op = "or"},
    {.type = "Select", .map = select_rows},
    {.type = "SelectV2", .map = sbp_map_select},

    {.type = "ReluGrad", .map = sbp_map_swapped, .op = "relu_gradient"},
    {.type = "Relu6Grad", .map = relu6_gradient, .op = "relu_gradient"},
    {.type = "TanhGrad", .map = sbp_map_binary, .op = "tanh_gradient"},
    {.type = "SigmoidGrad", .map = sbp_map_binary, .op = "sigmoid_gradient"},
    {.type = "RsqrtGrad", .map = sbp_map_binary, .op = "rsqrt_gradient"},
    {.type = "SqrtGrad", .map = sqrt_gradient, .op = "div"},
    {.type = "BroadcastGradientArgs", .map = broadcast_gradient_args},

    {.type = "Sum", .map = reduce, .op = "reduce_sum"},
    {.type = "Mean", .map = reduce, .op = "reduce_mean"},
    {.type = "Prod", .map = reduce, .op = "reduce_prod"},
    {.type = "Max", .map = reduce, .op = "reduce_max"},
    {.type = "Min", .map = reduce, .op = "reduce_min"},
    {.type = "Any", .map = reduce, .op = "reduce_max"},
    {.type = "All", .map = reduce, .op = "reduce_min"},
    {.type = "ArgMax", .map = arg_max},
    {.type = "ArgMin", .map = arg_max, .value = 1},
    {.type = "TopKV2", .map = top_k},
    {.type = "Cumsum", .map = sbp_map_cumsum},
    {.type = "L2Loss", .map = l2_loss},
    {.type = "UnsortedSegmentSum", .map = segment_sum},
    {0},
};
