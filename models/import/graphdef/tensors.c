/* TensorFlow's ops that make, reshape and index tensors. */
#include <math.h>

#include "models/import/graphdef/graphdef.h"

static sbp_expr *identities(sbp_importer *im)
{
    return sbp_out_all(im, sbp_in_range(im, 0, sbp_in_count(im)), sbp_in_count(im));
}

static sbp_expr *shapes(sbp_importer *im)
{
    sbp_dtype dtype = sbp_item_type(sbp_get_item(im, "out_type", SBP_ITEM_INT32));
    sbp_expr **x = sbp_in_range(im, 0, sbp_in_count(im));
    for (int i = 0; i < sbp_in_count(im); i++)
        x[i] = sbp_expr_vector(im, sbp_numbers_of(im, &x[i]->shape), dtype);
    return sbp_out_all(im, x, sbp_in_count(im));
}

static sbp_expr *rank(sbp_importer *im)
{
    return sbp_expr_scalar(im, sbp_in(im, 0)->shape.dims, SBP_INT32);
}

static sbp_expr *fill(sbp_importer *im)
{
    sbp_expr *value = sbp_in(im, 1);
    return sbp_expr_expand(im, value, sbp_in_shape(im, 0));
}

static sbp_expr *filled_like(sbp_importer *im)
{
    const sbp_expr *like = sbp_in(im, 0);
    return sbp_expr_filled(im, like->shape, im->run->mapping->value, like->dtype);
}

static sbp_expr *random_numbers(sbp_importer *im)
{
    return sbp_expr_random(im, sbp_in_shape(im, 0),
                           sbp_item_type(sbp_get_item(im, "dtype", SBP_ITEM_FP32)));
}

/* The row's value says whether the axis is the first input, or else the last. */
static sbp_expr *concat(sbp_importer *im)
{
    bool leads = im->run->mapping->value != 0;
    int count = sbp_in_count(im) - 1;
    sbp_expr **parts = sbp_in_range(im, leads, count);
    return sbp_expr_concat(im, parts, count, sbp_in_number(im, leads ? 0 : count, 0));
}

static sbp_expr *concat_offsets(sbp_importer *im)
{
    double axis = sbp_in_number(im, 0, 0);
    double start = 0;
    sbp_expr **x = sbp_in_range(im, 1, sbp_in_count(im) - 1);
    for (int i = 0; i < sbp_in_count(im) - 1; i++) {
        const sbp_numbers extents = sbp_expr_numbers(im, x[i]);
        sbp_numbers offset = sbp_numbers_new(im->arena, extents.count);
        int d = sbp_axis_of(im, axis, extents.count);
        offset.at[d] = start;
        start += extents.at[d];
        x[i] = sbp_expr_vector(im, offset, SBP_INT32);
    }
    return sbp_out_all(im, x, sbp_in_count(im) - 1);
}

static sbp_expr *pack(sbp_importer *im)
{
    return sbp_expr_stack(im, sbp_in_range(im, 0, sbp_in_count(im)), sbp_in_count(im),
                          sbp_get(im, "axis", 0));
}

static sbp_expr *unpack(sbp_importer *im)
{
    for (int o = 1; o < sbp_out_count(im); o++)
        sbp_out(im, o, sbp_expr_pick(im, sbp_in(im, 0), sbp_get(im, "axis", 0), o));
    return sbp_expr_pick(im, sbp_in(im, 0), sbp_get(im, "axis", 0), 0);
}

/* Split has the axis and the tensor, and SplitV the tensor, the sizes and the axis. */
static sbp_expr *split(sbp_importer *im)
{
    bool is_sized = sbp_in_count(im) > 2;
    sbp_expr *x = sbp_in(im, !is_sized);
    double axis = sbp_in_number(im, is_sized ? 2 : 0, 0);
    int parts = (int)fmax(0, fmin(sbp_get(im, "num_split", 0), 1 << 16));
    return sbp_out_all(
        im, sbp_expr_split(im, x, axis, is_sized ? sbp_in_numbers(im, 1) : (sbp_numbers){0}, parts),
        parts);
}

static sbp_expr *slice(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    const sbp_numbers starts = sbp_in_numbers(im, 1);
    sbp_numbers stops = sbp_numbers_part(im, sbp_in_numbers(im, 2), 0, starts.count, 1);
    for (int d = 0; d < stops.count; d++)
        stops.at[d] = stops.at[d] < 0 ? INFINITY : starts.at[d] + stops.at[d];
    return sbp_expr_slice(im, x, starts, stops, (sbp_numbers){0}, (sbp_numbers){0});
}

static uint64_t mask(sbp_importer *im, const char *name)
{
    return (uint64_t)sbp_whole(sbp_get(im, name, 0));
}

/* The gradient has the input's shape in its place, and then a fifth input. */
static sbp_expr *strided_slice(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    const sbp_strides strides = sbp_get_strides(im, mask);
    if (sbp_in_count(im) < 5)
        return sbp_expr_strided(im, x, &strides);
    const sbp_shape to = sbp_in_shape(im, 0);
    return sbp_expr_unstrided(im, sbp_in(im, 4), &strides, to);
}

static sbp_expr *reverse(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    const sbp_numbers axes = sbp_in_numbers(im, 1);
    for (int i = 0; i < axes.count; i++)
        x = sbp_expr_slice(im, x, SBP_NUMBERS(-1), SBP_NUMBERS(-INFINITY), SBP_NUMBERS(axes.at[i]),
                           SBP_NUMBERS(-1));
    return x;
}

static sbp_expr *pad(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    const sbp_numbers pairs = sbp_in_numbers(im, 1);
    return sbp_expr_pad(im, x, sbp_numbers_part(im, pairs, 0, x->shape.dims, 2),
                        sbp_numbers_part(im, pairs, 1, x->shape.dims, 2),
                        sbp_get_text(im, "mode", "constant"), sbp_in_number(im, 2, 0));
}

static sbp_expr *band_part(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    double below = sbp_in_number(im, 1, -1);
    double above = sbp_in_number(im, 2, -1);
    return sbp_expr_band(im, x, below < 0 ? -INFINITY : -below, above < 0 ? INFINITY : above);
}

static sbp_expr *where(sbp_importer *im)
{
    return sbp_expr_transpose(im, sbp_map_nonzero(im), (sbp_numbers){0});
}

static sbp_expr *invert_permutation(sbp_importer *im)
{
    const sbp_numbers given = sbp_in_numbers(im, 0);
    sbp_numbers inverse = sbp_numbers_new(im->arena, given.count);
    for (int i = 0; i < given.count; i++)
        inverse.at[sbp_axis_of(im, given.at[i], given.count)] = i;
    return sbp_expr_vector(im, inverse, SBP_INT32);
}

/* Gradients use it on shapes. */
static sbp_expr *dynamic_stitch(sbp_importer *im)
{
    double merged[SBP_MAX_DIMS] = {0};
    int count = 0;
    for (int i = 0, parts = sbp_in_count(im) / 2; i < parts; i++) {
        const sbp_numbers places = sbp_in_numbers(im, i);
        const sbp_numbers values = sbp_in_numbers(im, parts + i);
        for (int p = 0; p < places.count; p++) {
            if (values.count != places.count || !(places.at[p] >= 0 && places.at[p] < SBP_MAX_DIMS))
                SBP_DECLINE(im, "sbp maps this op only for shapes");
            merged[(int)places.at[p]] = values.at[p];
            count = (int)fmax(count, places.at[p] + 1);
        }
    }
    return sbp_expr_vector(im, (sbp_numbers){count, merged}, SBP_INT32);
}

static sbp_expr *scatter_into_zeros(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    return SBP_APPLY(im, "scatter_nd",
                     {sbp_expr_filled(im, sbp_in_shape(im, 2), 0, x[1]->dtype), x[0], x[1]},
                     .attr = {{"adds", 1}});
}

const sbp_mapping sbp_graphdef_tensors[] = {
    {SBP_MAP(identities, "IdentityN")},
    {SBP_MAP(sbp_map_identity, "Snapshot", "StopGradient", "PreventGradient", "CheckNumerics",
             "EnsureShape", "PlaceholderWithDefault")},
    {SBP_MAP(shapes, "Shape", "ShapeN", "VariableShape")},
    {SBP_MAP(sbp_map_size, "Size")},
    {SBP_MAP(rank, "Rank")},
    {SBP_MAP(sbp_map_range, "Range")},
    {SBP_MAP(fill, "Fill")},
    {SBP_MAP(filled_like, "ZerosLike")},
    {SBP_MAP(filled_like, "OnesLike"), .value = 1},
    {SBP_MAP(random_numbers, "RandomUniform", "RandomStandardNormal", "TruncatedNormal",
             "StatelessRandomUniform*", "StatelessRandomNormal*", "StatelessTruncatedNormal*")},
    {SBP_MAP(sbp_map_reshape, "Reshape")},
    {SBP_MAP(sbp_map_squeeze, "Squeeze"), .attribute = "squeeze_dims"},
    {SBP_MAP(sbp_map_unsqueeze, "ExpandDims")},
    {SBP_MAP(sbp_map_expand, "BroadcastTo")},
    {SBP_MAP(sbp_map_tile, "Tile")},
    {SBP_MAP(concat, "Concat"), .value = 1},
    {SBP_MAP(concat, "ConcatV2")},
    {SBP_MAP(concat_offsets, "ConcatOffset")},
    {SBP_MAP(pack, "Pack")},
    {SBP_MAP(unpack, "Unpack")},
    {SBP_MAP(split, "Split", "SplitV")},
    {SBP_MAP(slice, "Slice")},
    {SBP_MAP(strided_slice, "StridedSlice", "StridedSliceGrad")},
    {SBP_MAP(reverse, "ReverseV2")},
    {SBP_MAP(pad, "Pad", "PadV2", "MirrorPad")},
    {SBP_MAP(band_part, "MatrixBandPart")},
    {SBP_MAP(sbp_map_gather, "GatherV2", "ResourceGather")},
    {SBP_MAP(sbp_map_pair, "GatherNd"), .op = "gather_nd", .attribute = "batch_dims"},
    {SBP_MAP(scatter_into_zeros, "ScatterNd")},
    {SBP_MAP(sbp_map_scatter_nd, "TensorScatterUpdate")},
    {SBP_MAP(sbp_map_scatter_nd, "TensorScatterAdd"), .value = 1},
    {SBP_MAP(sbp_map_one_hot, "OneHot")},
    {SBP_MAP(where, "Where")},
    {SBP_MAP(invert_permutation, "InvertPermutation")},
    {SBP_MAP(dynamic_stitch, "DynamicStitch")},
    {0},
};
