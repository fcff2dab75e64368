/* OpenVINO's ops that make, reshape and index tensors, and its control flow. */
#include <math.h>

#include "models/import/openvino/openvino.h"

static sbp_expr *range(sbp_importer *im)
{
    sbp_expr *x = sbp_map_range(im);
    char type = *sbp_get_text(im, "output_type", "");
    return type ? sbp_expr_convert(im, x, type == 'i' ? SBP_INT64 : SBP_FP32) : x;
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
    const sbp_strides strides = sbp_get_strides(im, mask);
    return sbp_expr_strided(im, x, &strides);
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
                            sbp_get_is(im, "mode", "blocks_first"), im->run->mapping->value != 0);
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

const sbp_mapping sbp_openvino_tensors[] = {
    {SBP_MAP(sbp_map_shape, "ShapeOf")},
    {SBP_MAP(range, "Range")},
    {SBP_MAP(sbp_map_nonzero, "NonZero")},
    {SBP_MAP(sbp_map_reshape, "Reshape"), .attribute = "special_zero"},
    {SBP_MAP(sbp_map_squeeze, "Squeeze")},
    {SBP_MAP(sbp_map_unsqueeze, "Unsqueeze")},
    {SBP_MAP(broadcast, "Broadcast")},
    {SBP_MAP(sbp_map_tile, "Tile")},
    {SBP_MAP(sbp_map_concat, "Concat")},
    {SBP_MAP(split, "Split", "VariadicSplit")},
    {SBP_MAP(slice, "Slice")},
    {SBP_MAP(strided_slice, "StridedSlice")},
    {SBP_MAP(pad, "Pad")},
    {SBP_MAP(roll, "Roll")},
    {SBP_MAP(shuffle, "DepthToSpace")},
    {SBP_MAP(shuffle, "SpaceToDepth"), .value = 1},
    {SBP_MAP(sbp_map_pair, "GatherND"), .op = "gather_nd", .attribute = "batch_dims"},
    {SBP_MAP(sbp_map_pair, "GatherElements"), .op = "gather_elements", .attribute = "axis"},
    {SBP_MAP(sbp_map_scatter_nd, "ScatterNDUpdate")},
    {SBP_MAP(sbp_map_scatter_along, "ScatterElementsUpdate")},
    {SBP_MAP(scatter_slices, "ScatterUpdate")},
    {SBP_MAP(sbp_map_one_hot, "OneHot")},
    {SBP_MAP(sbp_map_identity, "ReadValue")}, /* a stateful model's first call */
    {SBP_MAP(sbp_map_idle, "Assign")},
    {SBP_MAP(sbp_map_if, "If"), .attribute = "body"},
    {SBP_MAP(sbp_map_loop, "Loop", "TensorIterator")},
    {0},
};
