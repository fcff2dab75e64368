/* OpenVINO's elementwise ops and reductions. */
#include <math.h>

#include "models/import/openvino/openvino.h"

/* A weight that is stored compressed is planned as the model uses it. */
static sbp_expr *convert(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    sbp_item item = sbp_get_item(im, "destination_type", SBP_ITEM_OTHER);
    if (!x->stored || sbp_expr_elements(x) < 2 || item > SBP_ITEM_FP64)
        return sbp_expr_cast(im, x, item);
    sbp_expr *weight = sbp_expr_leaf(im, SBP_FILE_WEIGHT, x->shape, sbp_item_type(item));
    weight->stored = x->stored;
    return weight;
}

static sbp_expr *clamp(sbp_importer *im)
{
    return sbp_expr_clip(im, sbp_in(im, 0), sbp_get(im, "min", -INFINITY),
                         sbp_get(im, "max", INFINITY));
}

static sbp_expr *elu(sbp_importer *im)
{
    return sbp_expr_unary(im, "elu", sbp_in(im, 0), sbp_get(im, "alpha", 1));
}

static sbp_expr *gelu(sbp_importer *im)
{
    return sbp_expr_activate(im, sbp_get_is(im, "approximation_mode", "tanh") ? "gelu_new" : "gelu",
                             sbp_in(im, 0));
}

static sbp_expr *swish(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_expr_swish(im, x, sbp_in_number(im, 1, 1));
}

static sbp_expr *hard_sigmoid(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return SBP_APPLY(
        im, "hard_sigmoid", {x},
        .attr = {{"slope", sbp_in_number(im, 1, 0.2)}, {"offset", sbp_in_number(im, 2, 0.5)}});
}

static sbp_expr *divide(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    bool floors = sbp_dtype_is_integer(x[0]->dtype) && sbp_get(im, "m_pythondiv", 1) != 0;
    return sbp_expr_binary(im, floors ? "floor_div" : "div", x[0], x[1]);
}

static sbp_expr *truncated_mod(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    return SBP_APPLY(im, "mod", {x[0], x[1]}, .attr = {{"truncates", 1}});
}

static sbp_expr *bitwise(sbp_importer *im)
{
    if (sbp_in(im, 0)->dtype != SBP_BYTES)
        SBP_DECLINE(im, "sbp maps this op only for masks");
    return sbp_in_count(im) == 1 ? sbp_map_activation(im) : sbp_map_binary(im);
}

static sbp_expr *softmax(sbp_importer *im)
{
    return sbp_expr_unary(im, sbp_own_mapping(im)->op, sbp_in(im, 0), sbp_get(im, "axis", 1));
}

/* The row's value is the power of a norm. */
static sbp_expr *reduce(sbp_importer *im)
{
    const sbp_mapping *row = sbp_own_mapping(im);
    sbp_expr *x = sbp_in(im, 0);
    x = row->value == 1 ? SBP_APPLY(im, "abs", {x}) : row->value == 2 ? sbp_expr_mul(im, x, x) : x;
    x = sbp_expr_reduce(im, row->op, x, sbp_in_numbers(im, 1), sbp_get(im, "keep_dims", 0) != 0);
    return row->value == 2 ? SBP_APPLY(im, "sqrt", {x}) : x;
}

static sbp_expr *top_k(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_out_made(im, SBP_APPLY(im, "top_k", {x},
                                      .attr = {{"axis", sbp_get(im, "axis", -1)},
                                               {"k", sbp_in_number(im, 1, 1)},
                                               {"smallest", sbp_get_is(im, "mode", "min")}}));
}

const sbp_mapping sbp_openvino_arithmetic[] = {
    SBP_ACTIVATION("Abs", "abs"),
    SBP_ACTIVATION("Ceiling", "ceil"),
    SBP_ACTIVATION("Cos", "cos"),
    SBP_ACTIVATION("Erf", "erf"),
    SBP_ACTIVATION("Exp", "exp"),
    SBP_ACTIVATION("Floor", "floor"),
    SBP_ACTIVATION("HSigmoid", "hard_sigmoid"),
    SBP_ACTIVATION("HSwish", "hard_swish"),
    SBP_ACTIVATION("IsFinite", "is_finite"),
    SBP_ACTIVATION("IsInf", "is_inf"),
    SBP_ACTIVATION("IsNaN", "is_nan"),
    SBP_ACTIVATION("Log", "log"),
    SBP_ACTIVATION("LogicalNot", "not"),
    SBP_ACTIVATION("Mish", "mish"),
    SBP_ACTIVATION("Re[Ll][Uu]", "relu"),
    SBP_ACTIVATION("Round", "round"),
    SBP_ACTIVATION("Sigmoid", "sigmoid"),
    SBP_ACTIVATION("Sign", "sign"),
    SBP_ACTIVATION("Sin", "sin"),
    SBP_ACTIVATION("SoftPlus", "softplus"),
    SBP_ACTIVATION("SoftSign", "softsign"),
    SBP_ACTIVATION("Sqrt", "sqrt"),
    SBP_ACTIVATION("Tanh", "tanh"),
    {"Negative", sbp_map_unary, "scale", .value = -1},
    {"Convert", .map = convert},
    {"ConvertLike", .map = sbp_map_cast_like},
    {"Clamp", .map = clamp},
    {"Elu", .map = elu},
    {"Gelu", .map = gelu},
    {"Swish", .map = swish},
    {"HardSigmoid", .map = hard_sigmoid},
    {"PRe[Ll][Uu]", .map = sbp_map_prelu},

    {"Add", sbp_map_binary, .op = "add"},
    {"Subtract", sbp_map_binary, .op = "sub"},
    {"Multiply", sbp_map_binary, .op = "mul"},
    {"Divide", .map = divide},
    {"FloorMod", sbp_map_binary, .op = "mod"},
    {"Mod", .map = truncated_mod},
    {"Power", sbp_map_binary, .op = "pow"},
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
    {"LogicalXor", sbp_map_binary, .op = "not_equal"},
    {"BitwiseAnd", bitwise, .op = "and"},
    {"BitwiseOr", bitwise, .op = "or"},
    {"BitwiseNot", bitwise, .op = "not"},
    {"Select", .map = sbp_map_select},

    {"ReduceSum", reduce, .op = "reduce_sum"},
    {"ReduceMean", reduce, .op = "reduce_mean"},
    {"ReduceProd", reduce, .op = "reduce_prod"},
    {"ReduceMax", reduce, .op = "reduce_max"},
    {"ReduceMin", reduce, .op = "reduce_min"},
    {"ReduceLogicalOr", reduce, .op = "reduce_max"},
    {"ReduceLogicalAnd", reduce, .op = "reduce_min"},
    {"ReduceL1", reduce, "reduce_sum", .value = 1},
    {"ReduceL2", reduce, "reduce_sum", .value = 2},
    {"Soft[Mm]ax", softmax, .op = "softmax"},
    {"LogSoftmax", softmax, .op = "log_softmax"},
    {"TopK", .map = top_k},
    {"CumSum", .map = sbp_map_cumsum},
    {0},
};
