/* OpenVINO's products, convolutions, pools, normalisations and attention. */
#include "models/import/openvino/openvino.h"

static sbp_sliding window_of(sbp_importer *im)
{
    const sbp_numbers before = sbp_get_list(im, "pads_begin");
    sbp_numbers pads =
        sbp_numbers_new(im->arena, sbp_get_is(im, "auto_pad", "valid") ? 0 : 2 * before.count);
    for (int p = 0; p < pads.count; p++)
        pads.at[p] = p < before.count
                         ? before.at[p]
                         : sbp_number_at(im, sbp_get_list(im, "pads_end"), p - before.count);
    return (sbp_sliding){.kernel = sbp_get_list(im, "kernel"),
                         .strides = sbp_get_list(im, "strides"),
                         .dilations = sbp_get_list(im, "dilations"),
                         .pads = pads,
                         .padding = sbp_get_padding(im),
                         .rounds_up = *sbp_get_text(im, "rounding_type", "") == 'c',
                         .counts_padding = sbp_get(im, "exclude-pad", 1) == 0};
}

/* A grouped filter has a dimension for the groups. The row's value says whether it is transposed.
 */
static sbp_expr *conv(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    double groups = 1;
    if (x[1]->shape.dims == x[0]->shape.dims + 1 && x[0]->shape.dims) {
        sbp_numbers joined =
            sbp_numbers_part(im, sbp_numbers_of(im, &x[1]->shape), 1, x[0]->shape.dims, 1);
        groups = (double)x[1]->shape.extent[0];
        joined.at[0] *= groups;
        x[1] = sbp_expr_view(im, x[1], joined, false);
    }
    if (im->run->mapping->value == 0)
        return sbp_expr_window(im, "conv", x[0], x[1], window_of(im), NULL, groups);
    return sbp_expr_deconvolve(im, x[0], x[1], window_of(im), groups,
                               sbp_get_list(im, "output_padding"), sbp_in_numbers(im, 2));
}

static sbp_expr *pool(sbp_importer *im)
{
    return sbp_expr_window(im, im->run->mapping->op, sbp_in(im, 0), NULL, window_of(im), NULL, 1);
}

static sbp_expr *adaptive_average_pool(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    const sbp_numbers sizes = sbp_in_numbers(im, 1);
    sbp_numbers kernel = sbp_numbers_new(im->arena, sizes.count);
    for (int s = 0; s < sizes.count; s++) {
        int64_t extent = sbp_extent_of(im, x, 2 + s);
        if (sbp_whole(sizes.at[s]) < 1 || extent % sbp_whole(sizes.at[s]))
            SBP_DECLINE(im, "sbp maps this op only where its windows are equal");
        kernel.at[s] = (double)extent / sizes.at[s];
    }
    return sbp_expr_window(im, "average_pool", x, NULL,
                           (sbp_sliding){.kernel = kernel, .strides = kernel}, NULL, 1);
}

static sbp_expr *mvn(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    const sbp_numbers axes =
        sbp_in_count(im) > 1
            ? sbp_in_numbers(im, 1)
            : sbp_axes_from(im, sbp_is_set(im, "across_channels") ? 1 : 2, x->shape.dims);
    if (sbp_get(im, "normalize_variance", 1) == 0)
        return sbp_expr_binary(im, "sub", x, sbp_expr_reduce(im, "reduce_mean", x, axes, true));
    return SBP_APPLY(im, "normalize", {x}, .attr = {{"epsilon", sbp_get(im, "eps", 0)}},
                     .list = {{"axes", axes}});
}

static sbp_expr *normalize_l2(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    sbp_expr *sum =
        sbp_expr_reduce(im, "reduce_sum", sbp_expr_mul(im, x, x), sbp_in_numbers(im, 1), true);
    sum = sbp_expr_with(im, sbp_get_is(im, "eps_mode", "max") ? "maximum" : "add", sum,
                        sbp_get(im, "eps", 0));
    return sbp_expr_mul(im, x, sbp_expr_with(im, "pow", sum, -0.5));
}

static sbp_expr *batch_norm(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 5);
    int first =
        x[0]->shape.dims > 1 ? 0 : 2; /* the op's first version has the gain and bias before it */
    return SBP_APPLY(im, "batch_norm",
                     {x[first], x[(first + 1) % 3], x[(first + 2) % 3], x[3], x[4]},
                     .attr = {{"epsilon", sbp_get(im, "epsilon", 1e-5)}});
}

static sbp_expr *group_norm(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    return sbp_expr_group_norm(im, x[0], x[1], x[2], sbp_get(im, "num_groups", 1),
                               sbp_get(im, "epsilon", 1e-5));
}

/* Version 4 has sizes, scales and axes. Version 11 has one of the first two, and axes. */
static sbp_expr *interpolate(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    const sbp_expr *third = sbp_in_optional(im, 2);
    bool has_both = third && !sbp_dtype_is_integer(third->dtype);
    bool by_size = !sbp_get_is(im, "shape_calculation_mode", "scales");
    const char *mode =
        sbp_get_is(im, "mode", "linear_onnx") ? "linear" : sbp_get_text(im, "mode", "");
    const char *rounding = sbp_get_is(im, "nearest_mode", "simple")
                               ? "floor"
                               : sbp_get_text(im, "nearest_mode", "round_prefer_floor");
    const sbp_attrs *attrs =
        sbp_resize_attrs(im, mode, sbp_get_text(im, "coordinate_transformation_mode", "half_pixel"),
                         rounding, sbp_get(im, "cube_coeff", -0.75));
    const sbp_numbers target = sbp_in_numbers(im, has_both && !by_size ? 2 : 1);
    return sbp_expr_resize(im, x, sbp_in_numbers(im, 2 + has_both),
                           by_size ? target : (sbp_numbers){0}, target, attrs);
}

static sbp_expr *attention(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    sbp_expr *mask = sbp_in_optional(im, 3);
    bool is_causal = sbp_is_set(im, "causal");
    sbp_attending a = {.q = x[0],
                       .k = x[1],
                       .v = x[2],
                       .heads = 1,
                       .scale = sbp_in_number(im, 4, 0),
                       .is_causal = is_causal};
    if (mask && !is_causal && mask->shape.dims)
        a.mask = x[0]->shape.dims == 3 && mask->shape.dims == 3
                     ? sbp_expr_unsqueeze(im, mask, SBP_NUMBERS(1))
                     : mask;
    return sbp_expr_attention(im, a);
}

const sbp_mapping sbp_openvino_layers[] = {
    {SBP_MAP(sbp_map_matmul, "MatMul")},
    {SBP_MAP(conv, "Convolution", "GroupConvolution")},
    {SBP_MAP(conv, "ConvolutionBackpropData", "GroupConvolutionBackpropData"), .value = 1},
    {SBP_MAP(pool, "MaxPool"), .op = "max_pool"},
    {SBP_MAP(pool, "AvgPool"), .op = "average_pool"},
    {SBP_MAP(adaptive_average_pool, "AdaptiveAvgPool")},
    {SBP_MAP(mvn, "MVN")},
    {SBP_MAP(normalize_l2, "NormalizeL2")},
    {SBP_MAP(batch_norm, "BatchNormInference")},
    {SBP_MAP(group_norm, "GroupNormalization")},
    {SBP_MAP(interpolate, "Interpolate")},
    {SBP_MAP(attention, "ScaledDotProductAttention")},
    {0},
};
