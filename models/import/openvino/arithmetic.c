/* OpenVINO's elementwise ops and reductions. */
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

/* A slope of one dimension that does not suit the last is by channel. */
static sbp_expr *prelu(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    if (x[1]->shape.dims == 1 && x[0]->shape.dims > 2 &&
        sbp_expr_elements(x[1]) != sbp_extent_of(im, x[0], -1))
        x[1] = sbp_expr_along(im, x[1], x[0], 1);
    return sbp_expr_prelu(im, x[0], x[1]);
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

static sbp_expr *bitwise(sbp_importer *im)
{
    if (sbp_in(im, 0)->dtype != SBP_BYTES)
        SBP_DECLINE(im, "sbp maps this op only for masks");
    return sbp_in_count(im) == 1 ? sbp_map_activation(im) : sbp_map_binary(im);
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
    {SBP_ACTIVATION("ceil", "Ceiling")},
    {SBP_ACTIVATION("hard_sigmoid", "HSigmoid")},
    {SBP_ACTIVATION("hard_swish", "HSwish")},
    {SBP_ACTIVATION("is_finite", "IsFinite")},
    {SBP_ACTIVATION("is_inf", "IsInf")},
    {SBP_ACTIVATION("is_nan", "IsNaN")},
    {SBP_ACTIVATION("not", "LogicalNot")},
    {SBP_ACTIVATION("mish", "Mish")},
    {SBP_ACTIVATION("relu", "Re[Ll][Uu]")},
    {SBP_ACTIVATION("softplus", "SoftPlus")},
    {SBP_ACTIVATION("softsign", "SoftSign")},
    {SBP_MAP(sbp_map_unary, "Negative"), .op = "scale", .value = -1},
    {SBP_MAP(convert, "Convert")},
    {SBP_MAP(sbp_map_cast_like, "ConvertLike")},
    {SBP_MAP(sbp_map_clip, "Clamp")},
    {SBP_MAP(sbp_map_unary, "Elu"), .op = "elu", .attribute = "alpha", .value = 1},
    {SBP_MAP(sbp_map_gelu, "Gelu"), .attribute = "approximation_mode"},
    {SBP_MAP(swish, "Swish")},
    {SBP_MAP(hard_sigmoid, "HardSigmoid")},
    {SBP_MAP(prelu, "PRe[Ll][Uu]")},

    {SBP_BINARY("add", "Add")},
    {SBP_BINARY("sub", "Subtract")},
    {SBP_BINARY("mul", "Multiply")},
    {SBP_MAP(divide, "Divide")},
    {SBP_BINARY("mod", "FloorMod")},
    {SBP_MAP(sbp_map_pair, "Mod"), .op = "mod", .value = 1},
    {SBP_BINARY("pow", "Power")},
    {SBP_BINARY("maximum", "Maximum")},
    {SBP_BINARY("minimum", "Minimum")},
    {SBP_BINARY("squared_difference", "SquaredDifference")},
    {SBP_BINARY("equal", "Equal")},
    {SBP_BINARY("not_equal", "NotEqual", "LogicalXor")},
    {SBP_BINARY("less", "Less")},
    {SBP_BINARY("less_equal", "LessEqual")},
    {SBP_MAP(sbp_map_swapped, "Greater"), .op = "less"},
    {SBP_MAP(sbp_map_swapped, "GreaterEqual"), .op = "less_equal"},
    {SBP_BINARY("and", "LogicalAnd")},
    {SBP_BINARY("or", "LogicalOr")},
    {SBP_MAP(bitwise, "BitwiseAnd"), .op = "and"},
    {SBP_MAP(bitwise, "BitwiseOr"), .op = "or"},
    {SBP_MAP(bitwise, "BitwiseNot"), .op = "not"},
    {SBP_MAP(sbp_map_select, "Select")},

    {SBP_MAP(sbp_map_reduce, "ReduceSum"), .op = "reduce_sum"},
    {SBP_MAP(sbp_map_reduce, "ReduceMean"), .op = "reduce_mean"},
    {SBP_MAP(sbp_map_reduce, "ReduceProd"), .op = "reduce_prod"},
    {SBP_MAP(sbp_map_reduce, "ReduceMax", "ReduceLogicalOr"), .op = "reduce_max"},
    {SBP_MAP(sbp_map_reduce, "ReduceMin", "ReduceLogicalAnd"), .op = "reduce_min"},
    {SBP_MAP(sbp_map_reduce, "ReduceL1"), .op = "reduce_sum", .value = 1},
    {SBP_MAP(sbp_map_reduce, "ReduceL2"), .op = "reduce_sum", .value = 2},
    {SBP_MAP(sbp_map_unary, "Soft[Mm]ax"), .op = "softmax", .attribute = "axis", .value = 1},
    {SBP_MAP(sbp_map_unary, "LogSoftmax"), .op = "log_softmax", .attribute = "axis", .value = 1},
    {SBP_MAP(top_k, "TopK")},
    {SBP_MAP(sbp_map_cumsum, "CumSum")},
    {0},
};
