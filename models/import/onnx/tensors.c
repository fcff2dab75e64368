/* ONNX's ops that make, reshape and index tensors, and its control flow. */
#include <math.h>

#include "models/import/onnx/onnx.h"

sbp_item sbp_onnx_item(int64_t data_type)
{
    static const sbp_item items[] = {
        SBP_ITEM_OTHER, SBP_ITEM_FP32,  SBP_ITEM_UINT8,  SBP_ITEM_INT8,   SBP_ITEM_UINT16,
        SBP_ITEM_INT16, SBP_ITEM_INT32, SBP_ITEM_INT64,  SBP_ITEM_OTHER,  SBP_ITEM_BOOL,
        SBP_ITEM_FP16,  SBP_ITEM_FP64,  SBP_ITEM_UINT32, SBP_ITEM_UINT64, SBP_ITEM_OTHER,
        SBP_ITEM_OTHER, SBP_ITEM_BF16};
    return data_type < 0                  ? SBP_ITEM_OTHER
           : data_type < SBP_COUNT(items) ? items[data_type]
                                          : SBP_ITEM_PACKED;
}

/* The reader has taken those that hold a tensor of their own. */
static sbp_expr *constant(sbp_importer *im)
{
    static const char *const names[] = {"value_int", "value_float", "value_ints", "value_floats"};
    const sbp_attribute *value = sbp_get_attribute(im, "value");
    if (value && value->tensor)
        return sbp_expr_stored(im, SBP_FILE_CONSTANT, value->tensor);
    for (int n = 0; n < SBP_COUNT(names); n++) {
        sbp_dtype dtype = n % 2 ? SBP_FP32 : SBP_INT64;
        if (sbp_get_attribute(im, names[n]))
            return n < 2 ? sbp_expr_scalar(im, sbp_get(im, names[n], 0), dtype)
                         : sbp_expr_vector(im, sbp_get_list(im, names[n]), dtype);
    }
    return sbp_map_idle(im);
}

static sbp_expr *constant_of_shape(sbp_importer *im)
{
    const sbp_attribute *value = sbp_get_attribute(im, "value");
    sbp_expr *one = value && value->tensor ? sbp_expr_stored(im, SBP_FILE_CONSTANT, value->tensor)
                                           : sbp_expr_scalar(im, 0, SBP_FP32);
    return sbp_expr_filled(im, sbp_in_shape(im, 0), sbp_expr_number(im, one), one->dtype);
}

static sbp_dtype type_or(sbp_importer *im, const sbp_expr *like)
{
    return like && !sbp_get_attribute(im, "dtype")
               ? like->dtype
               : sbp_item_type(sbp_onnx_item(sbp_whole(sbp_get(im, "dtype", 1))));
}

static sbp_expr *random_numbers(sbp_importer *im)
{
    const sbp_expr *like = sbp_in_optional(im, 0);
    return sbp_expr_random(im, like ? like->shape : sbp_shape_from(im, sbp_get_list(im, "shape")),
                           type_or(im, like));
}

static sbp_expr *eye_like(sbp_importer *im)
{
    const sbp_expr *like = sbp_in(im, 0);
    double k = sbp_get(im, "k", 0);
    return sbp_expr_band(im, sbp_expr_filled(im, like->shape, 1, type_or(im, like)), k, k);
}

static sbp_expr *trilu(sbp_importer *im)
{
    double k = sbp_in_number(im, 1, 0);
    bool is_upper = sbp_get(im, "upper", 1) != 0;
    return sbp_expr_band(im, sbp_in(im, 0), is_upper ? k : -INFINITY, is_upper ? INFINITY : k);
}

static sbp_expr *reshape(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_expr_view(im, x, sbp_get_or_in(im, "shape", 1), sbp_get(im, "allowzero", 0) == 0);
}

static sbp_expr *flatten(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    double axis = sbp_get(im, "axis", 1);
    int first = axis == x->shape.dims ? x->shape.dims : sbp_axis_of(im, axis, x->shape.dims);
    sbp_shape flat = {2, {1, 1}};
    for (int d = 0; d < x->shape.dims; d++)
        flat.extent[d >= first] *= x->shape.extent[d];
    return sbp_expr_reshape(im, x, flat);
}

static sbp_expr *split(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    int parts = sbp_out_count(im);
    return sbp_out_all(
        im, sbp_expr_split(im, x, sbp_get(im, "axis", 0), sbp_get_or_in(im, "split", 1), parts),
        parts);
}

static sbp_expr *sequence_of(sbp_importer *im, sbp_expr **items, int count)
{
    const char *why =
        sbp_print(im->arena, "%s makes a sequence, which sbp follows only into SequenceAt",
                  im->run->node->name);
    sbp_expr *sequence = sbp_expr_faulty(im, sbp_fault_new(im, SBP_FAULT_ERROR, NULL, why));
    sequence->items.at = items;
    sequence->items.count = count;
    return sequence;
}

static sbp_expr *sequence_construct(sbp_importer *im)
{
    return sequence_of(im, sbp_in_range(im, 0, sbp_in_count(im)), sbp_in_count(im));
}

/* One size is that of every part but the last. */
static sbp_expr *split_to_sequence(sbp_importer *im)
{
    enum { MOST_PARTS = 1 << 12 };
    sbp_expr *x = sbp_in(im, 0);
    const sbp_expr *given = sbp_in_optional(im, 1);
    double axis = sbp_get(im, "axis", 0);
    sbp_numbers sizes = sbp_in_numbers(im, 1);
    if (!given || !given->shape.dims) {
        double each = fmax(1, sbp_in_number(im, 1, 1));
        sizes = sbp_numbers_new(
            im->arena,
            sbp_whole(fmin(ceil((double)sbp_extent_of(im, x, axis) / each), MOST_PARTS + 1)));
        for (int i = 0; i < sizes.count; i++)
            sizes.at[i] = i + 1 < sizes.count ? each : -1;
    }
    if (sizes.count > MOST_PARTS)
        SBP_REFUSE(im, "a sequence has at most %d tensors", MOST_PARTS);
    sbp_expr **parts = sbp_expr_split(im, x, axis, sizes, sizes.count);
    for (int i = 0; i < sizes.count && !given && sbp_get(im, "keepdims", 1) == 0; i++)
        parts[i] = sbp_expr_squeeze(im, parts[i], SBP_NUMBERS(axis));
    return sequence_of(im, parts, sizes.count);
}

static sbp_expr *sequence_at(sbp_importer *im)
{
    const sbp_expr *sequence = sbp_in_unchecked(im, 0);
    if (!sequence || !sequence->items.count) {
        sbp_in(im, 0);
        SBP_REFUSE(im, "its input is no sequence");
    }
    return sequence->items.at[sbp_axis_of(im, sbp_in_number(im, 1, 0), sequence->items.count)];
}

static sbp_expr *slice(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    sbp_numbers starts = sbp_get_or_in(im, "starts", 1);
    sbp_numbers stops = sbp_get_or_in(im, "ends", 2);
    sbp_numbers axes = sbp_get_or_in(im, "axes", 3);
    return sbp_expr_slice(im, x, starts, stops, axes, sbp_in_numbers(im, 4));
}

static sbp_expr *pad(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    sbp_numbers pads = sbp_get_or_in(im, "pads", 1);
    sbp_numbers axes = sbp_in_numbers(im, 3);
    sbp_numbers side[2];
    if (!axes.count)
        axes = sbp_axes_from(im, 0, x->shape.dims);
    for (int s = 0; s < 2; s++) {
        side[s] = sbp_numbers_new(im->arena, x->shape.dims);
        for (int i = 0; i < axes.count; i++)
            side[s].at[sbp_axis_of(im, axes.at[i], x->shape.dims)] =
                sbp_number_at(im, pads, s * axes.count + i);
    }
    return sbp_expr_pad(im, x, side[0], side[1], sbp_get_text(im, "mode", "constant"),
                        sbp_in_number(im, 2, sbp_get(im, "value", 0)));
}

static sbp_expr *one_hot(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    double depth = trunc(sbp_expr_number(im, x[1]));
    if (im->file->version >= 11) { /* a negative index counts from the end */
        if (!sbp_dtype_is_integer(x[0]->dtype))
            x[0] = sbp_expr_convert(im, x[0], SBP_INT64);
        sbp_expr *wrapped = sbp_expr_with(im, "add", x[0], depth);
        x[0] = sbp_expr_select(im, sbp_expr_with(im, "less", x[0], 0), wrapped, x[0]);
    }
    return sbp_expr_one_hot(im, x[0], depth, sbp_expr_pick(im, x[2], 0, 1),
                            sbp_expr_pick(im, x[2], 0, 0), sbp_get(im, "axis", -1));
}

static sbp_expr *shuffle(sbp_importer *im)
{
    return sbp_expr_shuffle(im, sbp_in(im, 0), sbp_get(im, "blocksize", 0),
                            !sbp_get_is(im, "mode", "CRD"), im->run->mapping->value != 0);
}

const sbp_mapping sbp_onnx_tensors[] = {
    {SBP_MAP(constant, "Constant")},
    {SBP_MAP(constant_of_shape, "ConstantOfShape")},
    {SBP_MAP(random_numbers, "RandomUniform*", "RandomNormal*")},
    {SBP_MAP(eye_like, "EyeLike")},
    {SBP_MAP(sbp_map_range, "Range")},
    {SBP_MAP(sbp_map_shape, "Shape")},
    {SBP_MAP(sbp_map_size, "Size")},
    {SBP_MAP(sbp_map_nonzero, "NonZero")},
    {SBP_MAP(reshape, "Reshape")},
    {SBP_MAP(flatten, "Flatten")},
    {SBP_MAP(sbp_map_squeeze, "Squeeze")},
    {SBP_MAP(sbp_map_unsqueeze, "Unsqueeze")},
    {SBP_MAP(sbp_map_expand, "Expand")},
    {SBP_MAP(sbp_map_tile, "Tile"), .since = 6},
    {SBP_MAP(sbp_map_concat, "Concat")},
    {SBP_MAP(split, "Split")},
    {SBP_MAP(split_to_sequence, "SplitToSequence")},
    {SBP_MAP(sequence_construct, "SequenceConstruct")},
    {SBP_MAP(sequence_at, "SequenceAt")},
    {SBP_MAP(slice, "Slice")},
    {SBP_MAP(pad, "Pad"), .since = 2},
    {SBP_MAP(trilu, "Trilu")},
    {SBP_MAP(shuffle, "DepthToSpace")},
    {SBP_MAP(shuffle, "SpaceToDepth"), .value = 1},
    {SBP_MAP(sbp_map_pair, "GatherND"), .op = "gather_nd", .attribute = "batch_dims"},
    {SBP_MAP(sbp_map_pair, "GatherElements"), .op = "gather_elements", .attribute = "axis"},
    {SBP_MAP(sbp_map_scatter_nd, "ScatterND")},
    {SBP_MAP(sbp_map_scatter_along, "ScatterElements", "Scatter"), .attribute = "axis"},
    {SBP_MAP(one_hot, "OneHot")},
    {SBP_MAP(sbp_map_if, "If"), .attribute = "branch"},
    {SBP_MAP(sbp_map_loop, "Loop", "Scan", "SequenceMap", "com.microsoft.*Search")},
    {0},
};
