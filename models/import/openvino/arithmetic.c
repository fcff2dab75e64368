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
    {.type = "Negative", .map = sbp_map_unary, .op = "scale", .value = -1},
    {.type = "Convert", .map = convert},
    {.type = "ConvertLike", .map = sbp_map_cast_like},
    {.type = "Clamp", .map = clamp},
    {.type = "Elu", .map = elu},
    {.type = "Gelu", .map = gelu},
    {.type = "Swish", .map = swish},
    {.type = "HardSigmoid", .map = hard_sigmoid},
    {.type = "PRe[Ll][Uu]", .map = sbp_map_prelu},

    {.type = "Add", .map = sbp_map_binary, .op = "add"},
    {.type = "Subtract", .map = sbp_map_binary, .op = "sub"},
    {.type = "Multiply", .map = sbp_map_binary, .op = "mul"},
    {.type = "Divide", .map = divide},
    {.type = "FloorMod", .map = sbp_map_binary, .op = "mod"},
    {.type = "Mod", .map = truncated_mod},
    {.type = "Power", .map = sbp_map_binary, .op = "pow"},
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
    {.type = "LogicalXor", .map = sbp_map_binary, .op = "not_equal"},
    {.type = "BitwiseAnd", .map = bitwise, .op = "and"},
    {.type = "BitwiseOr", .map = bitwise, .op = "or"},
    {.type = "BitwiseNot", .map = bitwise, .op = "not"},
    {.type = "Select", .map = sbp_map_select},

    {.type = "ReduceSum", .map = reduce, .op = "reduce_sum"},
    {.type = "ReduceMean", .map = reduce, .op = "reduce_mean"},
    {.type = "ReduceProd", .map = reduce, .op = "reduce_prod"},
    {.type = "ReduceMax", .map = reduce, .op = "reduce_max"},
    {.type = "ReduceMin", .map = reduce, .op = "reduce_min"},
    {.type = "ReduceLogicalOr", .map = reduce, .op = "reduce_max"},
    {.type = "ReduceLogicalAnd", .map = reduce, .op = "reduce_min"},
    {.type = "ReduceL1", .map = reduce, .op = "reduce_sum", .value = 1},
    {.type = "ReduceL2", .map = reduce, .op = "reduce_sum", .value = 2},
    {.type = "Soft[Mm]ax", .map = softmax, .op = "softmax"},
    {.type = "LogSoftmax", .map = softmax, .op = "log_softmax"},
    {.type = "TopK", .map = top_k},
    {.type = "CumSum", .map = sbp_map_cumsum},
    {0},
};
