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
    {"Neg", sbp_map_unary, "scale", .value = -1},
    {"Square", sbp_map_unary, "power", .value = 2},
    {"Rsqrt", sbp_map_unary, "power", .value = -0.5},
    {"Reciprocal", sbp_map_unary, "power", .value = -1},
    {"LeakyRelu", .map = leaky_relu},
    {"ClipByValue", .map = sbp_map_clamp},
    {"Cast", .map = cast},

    {"Add", sbp_map_binary, .op = "add"},
    {"AddV2", sbp_map_binary, .op = "add"},
    {"AddN", sbp_map_fold, .op = "add"},
    {"Sub", sbp_map_binary, .op = "sub"},
    {"Mul", sbp_map_binary, .op = "mul"},
    {"Div", sbp_map_binary, .op = "div"},
    {"RealDiv", sbp_map_binary, .op = "div"},
    {"DivNoNan", div_no_nan, .op = "div"},
    {"FloorDiv", sbp_map_binary, .op = "floor_div"},
    {"FloorMod", sbp_map_binary, .op = "mod"},
    {"Pow", sbp_map_binary, .op = "pow"},
    {"Maximum", sbp_map_binary, .op = "maximum"},
    {"Minimum", sbp_map_binary, .op = "minimum"},
    {"SquaredDifference", sbp_map_binary, .op = "squared_difference"},
    {"Equal", sbp_map_binary, .op = "equal"},
    {"NotEqual", sbp_map_binary, .op = "not_equal"},
    {"Less", sbp_map_binary, .op = "less"},
    {"LessEqual", sbp_map_binary, .op = "less_equal"},
    {"Greater", sbp_map_swapped, .op = "less"},
    {"GreaterEqual", sbp_map_swapped, .op = "less_equal"},
    {"LogicalAnd", sbp_map_binary, .op = "and"},
    {"LogicalOr", sbp_map_binary, .op = "or"},
    {"Select", .map = select_rows},
    {"SelectV2", .map = sbp_map_select},

    {"ReluGrad", sbp_map_swapped, .op = "relu_gradient"},
    {"Relu6Grad", relu6_gradient, .op = "relu_gradient"},
    {"TanhGrad", sbp_map_binary, .op = "tanh_gradient"},
    {"SigmoidGrad", sbp_map_binary, .op = "sigmoid_gradient"},
    {"RsqrtGrad", sbp_map_binary, .op = "rsqrt_gradient"},
    {"SqrtGrad", sqrt_gradient, .op = "div"},
    {"BroadcastGradientArgs", .map = broadcast_gradient_args},

    {"Sum", reduce, .op = "reduce_sum"},
    {"Mean", reduce, .op = "reduce_mean"},
    {"Prod", reduce, .op = "reduce_prod"},
    {"Max", reduce, .op = "reduce_max"},
    {"Min", reduce, .op = "reduce_min"},
    {"Any", reduce, .op = "reduce_max"},
    {"All", reduce, .op = "reduce_min"},
    {"ArgMax", .map = arg_max},
    {"ArgMin", arg_max, .value = 1},
    {"TopKV2", .map = top_k},
    {"Cumsum", .map = sbp_map_cumsum},
    {"L2Loss", .map = l2_loss},
    {"UnsortedSegmentSum", .map = segment_sum},
    {0},
};
