/* OpenVINO's ops that make, reshape and index tensors, and its control flow. */
#include <math.h>

#include "models/import/openvino/openvino.h"

static sbp_expr *range(sbp_importer *im)
{
    sbp_expr *x = sbp_map_range(im);
    char type = *sbp_get_text(im, "output_type", "");
    return type ? sbp_expr_convert(im, x, type == 'i' ? SBP_INT64 : SBP_FP32) : x;
}

static sbp_expr *reshape(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_expr_view(im, x, sbp_in_numbers(im, 1), sbp_get(im, "special_zero", 0) != 0);
}

static sbp_expr *broadcast(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    const sbp_shape to = sbp_in_shape(im, 1);
    if (!sbp_get_is(im, "mode", "explicit"))
        return sbp_expr_expand(im, x, to);
    const sbp_numbers axes = sbp_in_numbers(im, 2);
    sbp_shape placed = {.dims = to.dims};
    for (int d = 0; d < to.dims; d++)
        placed.extent[d] = 1;
    for (int d = 0; d < x->shape.dims; d++)
        placed.extent[sbp_axis_of(im, sbp_number_at(im, axes, d), to.dims)] = x->shape.extent[d];
    return sbp_expr_expand(im, sbp_expr_reshape(im, x, placed), to);
}

static sbp_expr *split(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    double axis = sbp_in_number(im, 1, 0);
    int parts = sbp_out_count(im);
    return sbp_out_all(im, sbp_expr_split(im, x, axis, sbp_in_numbers(im, 2), parts), parts);
}

static sbp_expr *slice(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    sbp_numbers given[4];
    for (int i = 0; i < 4; i++)
        given[i] = sbp_in_numbers(im, 1 + i);
    return sbp_expr_slice(im, x, given[0], given[1], given[3], given[2]);
}

static uint64_t mask(sbp_importer *im, const char *name)
{
    const sbp_numbers flags = sbp_get_list(im, name);
    uint64_t bits = 0;
    for (int i = 0; i < flags.count && i < 64; i++)
        bits |= (uint64_t)(flags.at[i] != 0) << i;
    return bits;
}

static sbp_expr *strided_slice(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_expr_strided(im, x,
                            &(sbp_strides){.starts = sbp_in_numbers(im, 1),
                                           .stops = sbp_in_numbers(im, 2),
                                           .steps = sbp_in_numbers(im, 3),
                                           .from_start = mask(im, "begin_mask"),
                                           .to_end = mask(im, "end_mask"),
                                           .ellipsis = mask(im, "ellipsis_mask"),
                                           .new_axis = mask(im, "new_axis_mask"),
                                           .shrink = mask(im, "shrink_axis_mask")});
}

static sbp_expr *pad(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    const sbp_numbers before = sbp_in_numbers(im, 1);
    const sbp_numbers after = sbp_in_numbers(im, 2);
    return sbp_expr_pad(im, x, before, after, sbp_get_text(im, "pad_mode", "constant"),
                        sbp_in_number(im, 3, 0));
}

static sbp_expr *roll(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    const sbp_numbers shifts = sbp_in_numbers(im, 1);
    const sbp_numbers axes = sbp_in_numbers(im, 2);
    for (int i = 0; i < axes.count; i++) {
        double seam = -fmod(sbp_number_at(im, shifts, shifts.count > 1 ? i : 0),
                            (double)sbp_extent_of(im, x, axes.at[i]));
        sbp_expr *parts[2] = {sbp_expr_cut(im, x, axes.at[i], seam, INFINITY)};
        parts[1] = sbp_expr_cut(im, x, axes.at[i], 0, seam);
        x = sbp_expr_concat(im, parts, 2, axes.at[i]);
    }
    return x;
}

static sbp_expr *shuffle(sbp_importer *im)
{
    return sbp_expr_shuffle(im, sbp_in(im, 0), sbp_get(im, "block_size", 1),
                            sbp_get_is(im, "mode", "blocks_first"),
                            sbp_own_mapping(im)->value != 0);
}

static sbp_expr *scatter_elements(sbp_importer *im)
{
    return sbp_scatter_along(im, sbp_in_number(im, 3, 0));
}

/* Replaces whole slices along an axis. */
static sbp_expr *scatter_slices(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    int axis = sbp_axis_of(im, sbp_in_number(im, 3, 0), x[0]->shape.dims);
    sbp_shape slices = x[0]->shape;
    slices.extent[axis] = sbp_expr_elements(x[1]);
    x[0] = sbp_expr_move_axis(im, x[0], axis, 0);
    x[1] = sbp_expr_view(im, x[1], SBP_NUMBERS(-1, 1), false);
    x[2] = sbp_expr_move_axis(im, sbp_expr_reshape(im, x[2], slices), axis, 0);
    return sbp_expr_move_axis(im, SBP_APPLY(im, "scatter_nd", {x[0], x[1], x[2]}), 0, axis);
}

static sbp_expr *branch(sbp_importer *im)
{
    const sbp_attribute *taken =
        sbp_get_attribute(im, sbp_condition(im, 0) ? "then_body" : "else_body");
    return sbp_inline(im, taken ? taken->graph : NULL, 1);
}

const sbp_mapping sbp_openvino_tensors[] = {
    {.type = "ShapeOf", .map = sbp_map_shape},
    {.type = "Range", .map = range},
    {.type = "NonZero", .map = sbp_map_nonzero},
    {.type = "Identity", .map = sbp_map_identity},
    {.type = "Reshape", .map = reshape},
    {.type = "Squeeze", .map = sbp_map_squeeze},
    {.type = "Unsqueeze", .map = sbp_map_unsqueeze},
    {.type = "Transpose", .map = sbp_map_transpose},
    {.type = "Broadcast", .map = broadcast},
    {.type = "Tile", .map = sbp_map_tile},
    {.type = "Concat", .map = sbp_map_concat},
    {.type = "Split", .map = split},
    {.type = "VariadicSplit", .map = split},
    {.type = "Slice", .map = slice},
    {.type = "StridedSlice", .map = strided_slice},
    {.type = "Pad", .map = pad},
    {.type = "Roll", .map = roll},
    {.type = "DepthToSpace", .map = shuffle},
    {.type = "SpaceToDepth", .map = shuffle, .value = 1},
    {.type = "Gather", .map = sbp_map_gather},
    {.type = "GatherND", .map = sbp_map_gather_nd},
    {.type = "GatherElements", .map = sbp_map_gather_elements},
    {.type = "ScatterNDUpdate", .map = sbp_map_scatter_nd},
    {.type = "ScatterElementsUpdate", .map = scatter_elements},
    {.type = "ScatterUpdate", .map = scatter_slices},
    {.type = "OneHot", .map = sbp_map_one_hot},
    {.type = "ReadValue", .map = sbp_map_identity}, /* a stateful model's first call */
    {.type = "Assign", .map = sbp_map_idle},
    {.type = "If", .map = branch},
    {.type = "Loop", .map = sbp_map_loop},
    {.type = "TensorIterator", .map = sbp_map_loop},
    {0},
};
