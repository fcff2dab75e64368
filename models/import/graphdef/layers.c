/* TensorFlow's products, convolutions, pools, normalisations and losses, and their gradients. */
#include <string.h>

#include "models/import/graphdef/graphdef.h"

static double channel_axis(sbp_importer *im)
{
    return strncmp(sbp_get_text(im, "data_format", ""), "NC", 2) == 0 ? 1 : -1;
}

static sbp_expr *bias_add(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    return SBP_APPLY(im, "bias_add", {x[0], x[1]}, .attr = {{"axis", channel_axis(im)}});
}

static sbp_expr *sum_by_channel(sbp_importer *im, sbp_expr *x)
{
    sbp_numbers others = sbp_axes_from(im, 0, x->shape.dims);
    int own = sbp_axis_of(im, channel_axis(im), x->shape.dims);
    others.at[own] = others.at[--others.count];
    return sbp_expr_reduce(im, "reduce_sum", x, others, false);
}

static sbp_expr *bias_gradient(sbp_importer *im)
{
    return sum_by_channel(im, sbp_in(im, 0));
}

/* Its lists have an entry for the samples and the channels too. */
static sbp_sliding window_of(sbp_importer *im)
{
    bool is_last = channel_axis(im) < 0;
    int first = is_last ? 1 : 2;
    int spatial = (int)sbp_max(0, sbp_min(sbp_get_list(im, "strides").count - 2, SBP_MAX_DIMS));
    const sbp_numbers pairs = sbp_get_list(im, "explicit_paddings");
    sbp_numbers pads = sbp_numbers_new(im->arena, pairs.count ? 2 * spatial : 0);
    for (int p = 0; spatial && p < pads.count; p++)
        pads.at[p] = sbp_number_at(im, pairs, 2 * (first + p % spatial) + p / spatial);
    return (sbp_sliding){
        .kernel = sbp_numbers_part(im, sbp_get_list(im, "ksize"), first, spatial, 1),
        .strides = sbp_numbers_part(im, sbp_get_list(im, "strides"), first, spatial, 1),
        .dilations = sbp_numbers_part(im, sbp_get_list(im, "dilations"), first, spatial, 1),
        .pads = pads,
        .padding = sbp_get_is(im, "padding", "same") ? SBP_PADS_SAME_UPPER : SBP_PADS_GIVEN,
        .channels_last = is_last};
}

/* A filter is (..., channels, features) in either format. A depthwise one, which the row's value
 * marks, has a few features for each channel. */
static sbp_expr *as_filter(sbp_importer *im, sbp_expr *filter)
{
    if (im->run->mapping->value != 0)
        filter = sbp_expr_view(im, filter, SBP_NUMBERS(0, 0, 1, -1), true);
    return channel_axis(im) < 0
               ? filter
               : sbp_expr_move_axis(im, sbp_expr_move_axis(im, filter, -1, 0), -1, 1);
}

static sbp_expr *conv(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    return sbp_expr_window(im, "conv", x[0], as_filter(im, x[1]), window_of(im), NULL, 0);
}

static sbp_expr *conv_input_gradient(sbp_importer *im)
{
    const sbp_shape to = sbp_in_shape(im, 0);
    sbp_expr **x = sbp_in_range(im, 1, 2);
    return sbp_expr_window(im, "conv_transpose", x[1], as_filter(im, x[0]), window_of(im), &to, 0);
}

static sbp_expr *conv_filter_gradient(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    const sbp_shape stored = sbp_in_shape(im, 1);
    const sbp_shape *to = &as_filter(im, sbp_expr_filled(im, stored, 0, SBP_FP32))->shape;
    sbp_expr *y = sbp_expr_window(im, "conv_filter_gradient", x[0], x[2], window_of(im), to, 0);
    if (channel_axis(im) > 0)
        y = sbp_expr_move_axis(im, sbp_expr_move_axis(im, y, 1, -1), 0, -1);
    return sbp_expr_reshape(im, y, stored);
}

static sbp_expr *pool(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_expr_window(im, im->run->mapping->op, x, sbp_in_optional(im, 2), window_of(im), NULL,
                           1);
}

static sbp_expr *average_pool_gradient(sbp_importer *im)
{
    const sbp_shape to = sbp_in_shape(im, 0);
    return sbp_expr_window(im, "average_pool_gradient", sbp_in(im, 1), NULL, window_of(im), &to, 1);
}

static sbp_expr *batch_norm(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 5);
    sbp_expr *used[2] = {x[3], x[4]};
    double factor = sbp_get(im, "exponential_avg_factor", 1);
    if (sbp_get(im, "is_training", 1) != 0)
        used[0] = sbp_expr_batch_statistics(im, x[0], channel_axis(im), &used[1]);
    for (int i = 0; i < 2; i++) {
        sbp_expr *kept = factor != 1 ? sbp_expr_with(im, "mul", x[3 + i], 1 - factor) : NULL;
        sbp_out(im, 1 + i, sbp_expr_add(im, kept, sbp_expr_with(im, "mul", used[i], factor)));
        sbp_out(im, 3 + i, used[i]);
    }
    sbp_out(im, 5, sbp_expr_vector(im, (sbp_numbers){0}, SBP_FP32));
    return SBP_APPLY(
        im, "batch_norm", {x[0], x[1], x[2], used[0], used[1]},
        .attr = {{"axis", channel_axis(im)}, {"epsilon", sbp_get(im, "epsilon", 1e-4)}});
}

static sbp_expr *batch_norm_gradient(sbp_importer *im)
{
    enum { GRADIENT, INPUT, GAIN, MEAN, VARIANCE };
    sbp_expr **x = sbp_in_range(im, 0, 5);
    double axis = channel_axis(im);
    double share = -(double)sbp_extent_of(im, x[INPUT], axis) / (double)sbp_expr_elements(x[INPUT]);
    sbp_expr *scale = sbp_expr_with(
        im, "pow", sbp_expr_with(im, "add", x[VARIANCE], sbp_get(im, "epsilon", 1e-4)), -0.5);
    sbp_expr *normal =
        sbp_expr_binary(im, "sub", x[INPUT], sbp_expr_along(im, x[MEAN], x[INPUT], axis));
    normal = sbp_expr_mul(im, normal, sbp_expr_along(im, scale, normal, axis));
    sbp_expr *y = x[GRADIENT];
    for (int i = 0; i < 2; i++) { /* the gain's, then the bias's */
        sbp_expr *sum = sum_by_channel(im, sbp_expr_mul(im, x[GRADIENT], i ? NULL : normal));
        sbp_expr *mean = sbp_expr_along(im, sbp_expr_with(im, "mul", sum, share), y, axis);
        sbp_out(im, 1 + i, sum);
        if (sbp_get(im, "is_training", 1) != 0)
            y = sbp_expr_add(im, y, sbp_expr_mul(im, mean, i ? NULL : normal));
    }
    return sbp_expr_mul(im, y, sbp_expr_along(im, sbp_expr_mul(im, scale, x[GAIN]), y, axis));
}

static sbp_expr *resize(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    bool is_nearest = im->run->mapping->value != 0;
    bool aligns = sbp_is_set(im, "align_corners");
    const char *centered = is_nearest ? "tf_half_pixel_for_nn" : "half_pixel";
    const char *unaligned = sbp_is_set(im, "half_pixel_centers") ? centered : "asymmetric";
    const sbp_attrs *attrs = sbp_resize_attrs(im, is_nearest ? "nearest" : "linear",
                                              aligns ? "align_corners" : unaligned,
                                              aligns ? "round_prefer_ceil" : "floor", -0.75);
    return sbp_expr_resize(im, x, SBP_NUMBERS(1, 2), sbp_in_numbers(im, 1), (sbp_numbers){0},
                           attrs);
}

/* The second output is the gradient. */
static sbp_expr *cross_entropy(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    sbp_expr *logs = SBP_APPLY(im, "log_softmax", {x[0]});
    if (sbp_dtype_is_integer(x[1]->dtype))
        x[1] = sbp_expr_one_hot(im, x[1], (double)sbp_extent_of(im, logs, -1),
                                sbp_expr_scalar(im, 1, logs->dtype),
                                sbp_expr_scalar(im, 0, logs->dtype), -1);
    sbp_out(im, 1, sbp_expr_binary(im, "sub", SBP_APPLY(im, "exp", {logs}), x[1]));
    return sbp_expr_with(
        im, "mul",
        sbp_expr_reduce(im, "reduce_sum", sbp_expr_mul(im, logs, x[1]), SBP_NUMBERS(-1), false),
        -1);
}

const sbp_mapping sbp_graphdef_layers[] = {
    {SBP_MAP(sbp_map_matmul, "MatMul", "BatchMatMul*")},
    {SBP_MAP(bias_add, "BiasAdd")},
    {SBP_MAP(bias_gradient, "BiasAddGrad")},
    {SBP_MAP(conv, "Conv[23]D")},
    {SBP_MAP(conv_input_gradient, "Conv2DBackpropInput", "Conv3DBackpropInputV2")},
    {SBP_MAP(conv_filter_gradient, "Conv2DBackpropFilter", "Conv3DBackpropFilterV2")},
    {SBP_MAP(conv, "DepthwiseConv2dNative"), .value = 1},
    {SBP_MAP(conv_input_gradient, "DepthwiseConv2dNativeBackpropInput"), .value = 1},
    {SBP_MAP(conv_filter_gradient, "DepthwiseConv2dNativeBackpropFilter"), .value = 1},
    {SBP_MAP(pool, "MaxPool", "MaxPool3D"), .op = "max_pool"},
    {SBP_MAP(pool, "MaxPoolGrad"), .op = "max_pool_gradient"},
    {SBP_MAP(pool, "AvgPool", "AvgPool3D"), .op = "average_pool"},
    {SBP_MAP(average_pool_gradient, "AvgPoolGrad")},
    {SBP_MAP(batch_norm_gradient, "FusedBatchNormGrad*")},
    {SBP_MAP(batch_norm, "FusedBatchNorm*")},
    {SBP_MAP(resize, "ResizeBilinear")},
    {SBP_MAP(resize, "ResizeNearestNeighbor"), .value = 1},
    {SBP_MAP(cross_entropy, "*SoftmaxCrossEntropyWithLogits")},
    {0},
};
