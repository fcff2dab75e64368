/* ONNX's products, convolutions, pools, normalisations and losses. */

#include "models/import/onnx/onnx.h"

sbp_expr *sbp_onnx_gemm(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    sbp_expr *bias = sbp_in_optional(im, 2);
    sbp_expr *y =
        sbp_expr_matmul(im, x[0], x[1], sbp_is_set(im, "transA"), sbp_is_set(im, "transB"));
    y = sbp_expr_with(im, "mul", y, sbp_get(im, "alpha", 1));
    return sbp_expr_add(im, y,
                        bias ? sbp_expr_with(im, "mul", bias, sbp_get(im, "beta", 1)) : NULL);
}

static sbp_sliding window_of(sbp_importer *im)
{
    return (sbp_sliding){.kernel = sbp_get_list(im, "kernel_shape"),
                         .strides = sbp_get_list(im, "strides"),
                         .dilations = sbp_get_list(im, "dilations"),
                         .pads = sbp_get_list(im, "pads"),
                         .padding = sbp_get_padding(im),
                         .rounds_up = sbp_is_set(im, "ceil_mode"),
                         .counts_padding = sbp_is_set(im, "count_include_pad")};
}

static sbp_expr *with_bias(sbp_importer *im, sbp_expr *y)
{
    sbp_expr *bias = sbp_in_optional(im, 2);
    return bias ? SBP_APPLY(im, "bias_add", {y, bias}) : y;
}

sbp_expr *sbp_onnx_conv(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    return with_bias(
        im, sbp_expr_window(im, "conv", x[0], x[1], window_of(im), NULL, sbp_get(im, "group", 1)));
}

static sbp_expr *conv_transpose(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    return with_bias(im, sbp_expr_deconvolve(im, x[0], x[1], window_of(im), sbp_get(im, "group", 1),
                                             sbp_get_list(im, "output_padding"),
                                             sbp_get_list(im, "output_shape")));
}

static sbp_expr *pool(sbp_importer *im)
{
    return sbp_expr_window(im, im->run->mapping->op, sbp_in(im, 0), NULL, window_of(im), NULL, 1);
}

static sbp_expr *global_pool(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_expr_reduce(im, im->run->mapping->op, x, sbp_axes_from(im, 2, x->shape.dims), true);
}

static sbp_expr *batch_norm(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 5);
    sbp_expr *used[2] = {x[3], x[4]};
    if (sbp_get(im, "spatial", 1) == 0)
        SBP_DECLINE_WITH(im, "spatial 0");
    if (sbp_get(im, "training_mode", sbp_out_is_named(im, 1)) != 0) {
        double momentum = sbp_get(im, "momentum", 0.9);
        used[0] = sbp_expr_batch_statistics(im, x[0], 1, &used[1]);
        for (int i = 0; i < 2; i++) {
            sbp_expr *kept = sbp_expr_with(im, "mul", x[3 + i], momentum);
            sbp_out(im, 1 + i,
                    sbp_expr_add(im, kept, sbp_expr_with(im, "mul", used[i], 1 - momentum)));
            sbp_out(im, 3 + i, used[i]);
        }
    }
    return SBP_APPLY(im, "batch_norm", {x[0], x[1], x[2], used[0], used[1]},
                     .attr = {{"epsilon", sbp_get(im, "epsilon", 1e-5)}});
}

static sbp_expr *group_norm(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    return sbp_expr_group_norm(im, x[0], x[1], x[2],
                               sbp_get(im, "num_groups", (double)sbp_extent_of(im, x[0], 1)),
                               sbp_get(im, "epsilon", 1e-5));
}

/* The row's value says whether it subtracts the mean. The later outputs are its statistics. */
static sbp_expr *layer_norm(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    bool centers = im->run->mapping->value != 0;
    double axis = sbp_get(im, "axis", -1);
    double epsilon = sbp_get(im, "epsilon", 1e-5);
    if (sbp_out_count(im) > 1) {
        sbp_numbers axes =
            sbp_axes_from(im, sbp_axis_of(im, axis, x[0]->shape.dims), x[0]->shape.dims);
        sbp_expr *wide =
            sbp_expr_cast(im, x[0], sbp_onnx_item(sbp_whole(sbp_get(im, "stash_type", 1))));
        sbp_expr *mean = sbp_expr_reduce(im, "reduce_mean", wide, axes, true);
        sbp_expr *squares =
            sbp_expr_with(im, "pow", centers ? sbp_expr_binary(im, "sub", wide, mean) : wide, 2);
        sbp_expr *variance = sbp_expr_reduce(im, "reduce_mean", squares, axes, true);
        sbp_out(im, 1, mean);
        sbp_out(im, 1 + centers,
                sbp_expr_with(im, "pow", sbp_expr_with(im, "add", variance, epsilon), -0.5));
    }
    return sbp_expr_layer_norm(im, x[0], x[1], sbp_in_optional(im, 2), axis, epsilon, centers);
}

static sbp_expr *lp_norm(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    double p = sbp_get(im, "p", 2);
    sbp_expr *sum =
        sbp_expr_reduce(im, "reduce_sum", sbp_expr_with(im, "pow", SBP_APPLY(im, "abs", {x}), p),
                        SBP_NUMBERS(sbp_get(im, "axis", -1)), true);
    return sbp_expr_binary(im, "div", x, sbp_expr_with(im, "pow", sum, 1 / p));
}

static sbp_expr *resize(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    bool is_old = im->file->version < 11;
    if (sbp_is_set(im, "antialias") || sbp_is_set(im, "exclude_outside") ||
        (sbp_get_attribute(im, "keep_aspect_ratio_policy") &&
         !sbp_get_is(im, "keep_aspect_ratio_policy", "stretch")))
        SBP_DECLINE_WITH(im, "antialias, exclude_outside or a kept aspect ratio");
    const sbp_attrs *attrs = sbp_resize_attrs(
        im, sbp_get_text(im, "mode", "nearest"),
        sbp_get_text(im, "coordinate_transformation_mode", is_old ? "asymmetric" : "half_pixel"),
        sbp_get_text(im, "nearest_mode", is_old ? "floor" : "round_prefer_floor"),
        sbp_get(im, "cubic_coeff_a", -0.75));
    sbp_numbers sizes = sbp_in_numbers(im, 3);
    return sbp_expr_resize(im, x, sbp_get_list(im, "axes"), sizes,
                           sbp_get_or_in(im, "scales", is_old ? 1 : 2), attrs);
}

/* Of (samples, classes, ...). */
static sbp_expr *likelihood_loss(sbp_importer *im, sbp_expr *logs)
{
    sbp_expr *labels = sbp_in(im, 1);
    sbp_expr *weights = sbp_in_optional(im, 2);
    sbp_expr *counts = NULL;
    if (sbp_get_attribute(im, "ignore_index")) {
        counts = sbp_expr_with(im, "not_equal", labels, sbp_get(im, "ignore_index", 0));
        labels = sbp_expr_select(im, counts, labels, sbp_expr_scalar(im, 0, labels->dtype));
        counts = sbp_expr_convert(im, counts, logs->dtype);
    }
    counts = sbp_expr_mul(im, counts, weights ? sbp_expr_gather(im, weights, labels, 0, 0) : NULL);
    sbp_expr *picked =
        SBP_APPLY(im, "gather_elements", {logs, sbp_expr_unsqueeze(im, labels, SBP_NUMBERS(1))},
                  .attr = {{"axis", 1}});
    sbp_expr *each = sbp_expr_mul(
        im, sbp_expr_with(im, "mul", sbp_expr_reshape(im, picked, labels->shape), -1), counts);
    const sbp_numbers all = sbp_axes_from(im, 0, each->shape.dims);
    if (sbp_get_is(im, "reduction", "none"))
        return each;
    sbp_expr *sum = sbp_expr_reduce(im, "reduce_sum", each, all, false);
    if (sbp_get_is(im, "reduction", "sum"))
        return sum;
    return counts ? sbp_expr_binary(im, "div", sum,
                                    sbp_expr_reduce(im, "reduce_sum", counts, all, false))
                  : sbp_expr_with(im, "div", sum, (double)sbp_expr_elements(each));
}

static sbp_expr *negative_log_likelihood(sbp_importer *im)
{
    return likelihood_loss(im, sbp_in(im, 0));
}

static sbp_expr *cross_entropy(sbp_importer *im)
{
    sbp_expr *logs = sbp_expr_unary(im, "log_softmax", sbp_in(im, 0), 1);
    sbp_out(im, 1, logs);
    return likelihood_loss(im, logs);
}

const sbp_mapping sbp_onnx_layers[] = {
    {SBP_MAP(sbp_onnx_gemm, "MatMul", "Gemm")},
    {SBP_MAP(sbp_onnx_conv, "Conv")},
    {SBP_MAP(conv_transpose, "ConvTranspose")},
    {SBP_MAP(pool, "MaxPool"), .op = "max_pool"},
    {SBP_MAP(pool, "AveragePool"), .op = "average_pool"},
    {SBP_MAP(global_pool, "GlobalMaxPool"), .op = "reduce_max"},
    {SBP_MAP(global_pool, "GlobalAveragePool"), .op = "reduce_mean"},
    {SBP_MAP(batch_norm, "BatchNormalization")},
    {SBP_MAP(group_norm, "InstanceNormalization", "GroupNormalization")},
    {SBP_MAP(layer_norm, "LayerNormalization"), .value = 1},
    {SBP_MAP(layer_norm, "RMSNormalization", "SimplifiedLayerNormalization")},
    {SBP_MAP(lp_norm, "LpNormalization")},
    {SBP_MAP(resize, "Resize")},
    {SBP_MAP(resize, "Upsample"), .since = 7},
    {SBP_MAP(negative_log_likelihood, "NegativeLogLikelihoodLoss")},
    {SBP_MAP(cross_entropy, "SoftmaxCrossEntropyLoss")},
    {0},
};
