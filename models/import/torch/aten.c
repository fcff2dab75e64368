/* ATen's ops, and those that the Python package makes of several, which begin with "sbp.". */
#include <string.h>

#include "models/import/torch/torch.h"

static const sbp_record *recorded(const sbp_importer *im)
{
    return sbp_file_record(im->run->scope->graph, im->run->node->name);
}

/* Of the node's inputs, with its recorded shape. */
static sbp_expr_spec spec_of(sbp_importer *im, const char *op)
{
    sbp_expr_spec spec = {.op = op, .to = &recorded(im)->shape};
    if (sbp_in_count(im) > SBP_MAX_INPUTS)
        SBP_REFUSE(im, "an op has at most %d inputs", SBP_MAX_INPUTS);
    for (int i = 0; i < sbp_max(1, sbp_in_count(im)); i++)
        spec.input[i] = sbp_in(im, i);
    return spec;
}

static sbp_expr *apply(sbp_importer *im, sbp_expr_spec spec)
{
    return sbp_out_made(im, sbp_expr_apply(im, &spec));
}

static sbp_expr *map_plain(sbp_importer *im)
{
    return apply(im, spec_of(im, im->run->mapping->op));
}

/* An op that the table lacks, and that treats all places alike but along the dimensions `whole`. */
static sbp_expr *aligned(sbp_importer *im, unsigned whole, sbp_alignment how)
{
    const char *type = im->run->node->type;
    const char *name = strchr(type, '.') ? strchr(type, '.') + 1 : type;
    const char *key =
        sbp_print(im->arena, "=%s %d%d%d", name, how.broadcasts, how.is_linear, how.is_constant);
    for (int i = 0; i < sbp_in_count(im); i++)
        if (sbp_in(im, i)->shape.dims > recorded(im)->shape.dims)
            SBP_DECLINE_WITH(im, "an input of more dimensions than its output");
    void **known = sbp_name_slot(&im->mappings, key);
    if (!*known)
        *known = (void *)sbp_op_aligned(im->keep, sbp_name_copy(im->keep, name), how);
    sbp_expr_spec spec = spec_of(im, NULL);
    spec.def = *known;
    spec.attr[0].name = "type";
    spec.attr[0].value = sbp_item_type(recorded(im)->item);
    spec.attr[1].name = "whole";
    spec.attr[1].value = whole;
    return apply(im, spec);
}

static sbp_expr *map_pointwise(sbp_importer *im)
{
    if (!sbp_is_set(im, "pointwise"))
        SBP_DECLINE(im, "sbp does not know this op");
    return aligned(im, 0, (sbp_alignment){.broadcasts = true});
}

static sbp_expr *map_detach(sbp_importer *im)
{
    return aligned(im, 0, (sbp_alignment){.is_constant = true});
}

static bool is_all_floats(sbp_importer *im, int first)
{
    bool is_float = !sbp_dtype_is_integer(sbp_item_type(recorded(im)->item));
    for (int i = first; i < sbp_in_count(im); i++)
        is_float &= !sbp_dtype_is_integer(sbp_in(im, i)->dtype);
    return is_float;
}

static sbp_expr *map_function(sbp_importer *im)
{
    return is_all_floats(im, 0) && sbp_in_count(im) == 1 ? map_plain(im) : map_pointwise(im);
}

/* The row's `attribute` is the op that it is if the second operand is a number. */
static sbp_expr *map_arithmetic(sbp_importer *im)
{
    const sbp_mapping *row = im->run->mapping;
    if (!is_all_floats(im, 0) || sbp_get_attribute(im, "rounding_mode"))
        return map_pointwise(im);
    return apply(im, spec_of(im, sbp_in_count(im) == 2 ? row->op : row->attribute));
}

static sbp_expr *map_where(sbp_importer *im)
{
    return sbp_in_count(im) == 3 && is_all_floats(im, 1) ? map_plain(im) : map_pointwise(im);
}

static sbp_expr *map_cast(sbp_importer *im)
{
    const double type = sbp_item_type(recorded(im)->item);
    sbp_expr_spec spec = spec_of(im, "cast");
    spec.first_attr = &type;
    return is_all_floats(im, 0) ? apply(im, spec) : map_pointwise(im);
}

static unsigned dims_of(sbp_importer *im, sbp_numbers axes)
{
    unsigned set = 0;
    for (int i = 0; i < axes.count; i++)
        set |= 1U << sbp_axis_of(im, axes.at[i], recorded(im)->shape.dims);
    return axes.count ? set : (1U << SBP_MAX_DIMS) - 1;
}

/* It works along the dimensions in the row's attribute; without any, along all. */
static sbp_expr *map_along(sbp_importer *im)
{
    return aligned(im, dims_of(im, sbp_get_list(im, im->run->mapping->attribute)),
                   (sbp_alignment){0});
}

/* It works along so many last dimensions: the row's value, or that for each item of its attribute.
 */
static sbp_expr *map_trailing(sbp_importer *im)
{
    const sbp_mapping *row = im->run->mapping;
    int count = (int)(row->value * (row->attribute ? sbp_get_list(im, row->attribute).count : 1));
    return aligned(im, dims_of(im, sbp_axes_from(im, -count, 0)), (sbp_alignment){0});
}

/* Of (samples, channels, ...), it keeps apart so many first dimensions as the row's value. */
static sbp_expr *map_leading(sbp_importer *im)
{
    const sbp_numbers rest =
        sbp_axes_from(im, (int)im->run->mapping->value, recorded(im)->shape.dims);
    return aligned(im, dims_of(im, rest), (sbp_alignment){0});
}

/* A chain of ops on rows. Unless it is linear, backward runs it again from its inputs. */
static sbp_expr *map_fused(sbp_importer *im)
{
    const sbp_shape *shape = &recorded(im)->shape;
    bool is_linear = sbp_is_set(im, "linear");
    bool needs_rows = sbp_is_set(im, "rows") && shape->dims;
    if (is_linear && needs_rows && shape->dims == 4 && shape->extent[3] % 2 == 0 &&
        sbp_shape_equal(shape, &sbp_in(im, 0)->shape) &&
        sbp_in(im, 0)->dtype == sbp_item_type(recorded(im)->item))
        return apply(im, spec_of(im, "rotary"));
    double moved = fmax(0, fmin(sbp_get(im, "passes", 0), 1e4) - 2);
    int more = (int)fmax(0, fmin(sbp_get(im, "kernels", 1), 1e4) - 1);
    int backward_runs = is_linear ? 1 : 3;
    const sbp_implementation eager = {.op = "fused",
                                      .is_by_output = true,
                                      .working = {{.own = 1}, {.own = 1 + backward_runs}},
                                      .moved = {{.own = moved}, {.own = backward_runs * moved}},
                                      .more_launches = {more, backward_runs * more}};
    im->run->implementation = sbp_copy(im->keep, &eager, sizeof eager);
    return aligned(im, needs_rows ? 1U << (shape->dims - 1) : 0,
                   (sbp_alignment){.broadcasts = true, .is_linear = is_linear});
}

/* The node's attribute that the row names is the op's first list, or else its first number. */
static sbp_expr *map_with_attribute(sbp_importer *im)
{
    const sbp_op_def *def = NULL;
    const sbp_numbers given = sbp_get_list(im, im->run->mapping->attribute);
    sbp_expr_spec spec = spec_of(im, im->run->mapping->op);
    if (sbp_op_find(&def, spec.op, NULL) == SBP_OK && def->list[0].name) {
        spec.list[0].name = def->list[0].name;
        spec.list[0].items = given;
    } else if (given.count) {
        spec.first_attr = given.at;
    }
    return apply(im, spec);
}

static sbp_expr *map_sum(sbp_importer *im)
{
    sbp_expr_spec spec = spec_of(im, im->run->mapping->op);
    spec.attr[0].name = "keep";
    spec.attr[0].value = 1;
    spec.list[0].name = "axes";
    spec.list[0].items = sbp_get_list(im, "dim");
    return apply(im, spec);
}

static sbp_expr *map_slice(sbp_importer *im)
{
    return sbp_expr_slice(im, sbp_in(im, 0), sbp_get_list(im, "start"), sbp_get_list(im, "end"),
                          sbp_get_list(im, "dim"), sbp_get_list(im, "step"));
}

static sbp_expr *map_einsum(sbp_importer *im)
{
    return sbp_expr_einsum(im, sbp_get_text(im, "equation", ""),
                           sbp_in_range(im, 0, sbp_in_count(im)), sbp_in_count(im));
}

static sbp_expr *map_layer_norm(sbp_importer *im)
{
    bool is_plain = sbp_get_list(im, "normalized_shape").count == 1 && !sbp_is_set(im, "only_bias");
    return is_plain ? map_plain(im) : map_trailing(im);
}

static sbp_expr *map_rms_norm(sbp_importer *im)
{
    sbp_expr_spec spec = spec_of(im, "rms_norm");
    if (sbp_get_attribute(im, "normalized_shape"))
        SBP_DECLINE_WITH(im, "several dimensions");
    spec.attr[0].name = "offset";
    spec.attr[0].value = sbp_get(im, "has_offset", 0);
    return apply(im, spec);
}

static sbp_expr *map_convolution(sbp_importer *im)
{
    const sbp_numbers padding = sbp_get_list(im, "padding");
    sbp_sliding window = {.strides = sbp_get_list(im, "stride"),
                          .dilations = sbp_get_list(im, "dilation"),
                          .pads = sbp_numbers_new(im->arena, 2 * (int64_t)padding.count)};
    double groups = sbp_get(im, "groups", 1);
    for (int i = 0; i < window.pads.count; i++)
        window.pads.at[i] = padding.at[i % padding.count];
    if (!sbp_is_set(im, "transposed"))
        return sbp_expr_window(im, "conv", sbp_in(im, 0), sbp_in(im, 1), window, NULL, groups);
    if (groups > 1)
        SBP_DECLINE_WITH(im, "groups");
    return sbp_expr_window(im, "conv_transpose", sbp_in(im, 0), sbp_in(im, 1), window,
                           &recorded(im)->shape, 1);
}

static sbp_expr *map_attention(sbp_importer *im)
{
    static const char *const names[] = {"heads_last", "causal", "window"};
    sbp_expr_spec spec = spec_of(im, "dot_attention");
    for (int a = 0; a < SBP_COUNT(names); a++) {
        spec.attr[a].name = names[a];
        spec.attr[a].value = sbp_get(im, names[a], a == 0);
    }
    return apply(im, spec);
}

static sbp_expr *map_spread(sbp_importer *im)
{
    sbp_expr_spec spec = spec_of(im, "spread");
    spec.attr[0].name = "experts";
    spec.attr[0].value = sbp_get(im, "experts", 1);
    spec.attr[1].name = "imbalance";
    spec.attr[1].value = im->options->imbalance;
    return apply(im, spec);
}

/* It stands for the loss that the caller computes of an output, which is therefore no partial sum.
 */
static sbp_expr *map_result(sbp_importer *im)
{
    static const sbp_op_def result = {.name = "result",
                                      .inputs = 1,
                                      .rule = {.text = "...->", .summed = "."},
                                      .fp32_outputs = 1,
                                      .flops_each = 2,
                                      .backward_flops = 1};
    sbp_expr_spec spec = spec_of(im, NULL);
    spec.def = &result;
    return apply(im, spec);
}

#define PLAIN(name, ...) SBP_MAP(map_plain, __VA_ARGS__), .op = (name)
#define FUNCTION(name, ...) SBP_MAP(map_function, __VA_ARGS__), .op = (name)
#define ARITHMETIC(name, with_number, type)                                                        \
    SBP_MAP(map_arithmetic, type), .op = (name), .attribute = (with_number)
#define WITH(name, key, type) SBP_MAP(map_with_attribute, type), .op = (name), .attribute = (key)

const sbp_mapping sbp_aten_mappings[] = {
    {PLAIN("reshape", "aten.reshape")},
    {PLAIN("expand", "aten.expand")},
    {WITH("transpose", "dims", "aten.permute")},
    {WITH("concat", "dim", "aten.cat")},
    {SBP_MAP(map_slice, "aten.slice")},
    {SBP_MAP(map_cast, "aten._to_copy")},
    {SBP_MAP(map_detach, "aten.detach")},

    {ARITHMETIC("add", "shift", "aten.add")},
    {ARITHMETIC("sub", "shift", "aten.sub")},
    {ARITHMETIC("mul", "scale", "aten.mul")},
    {ARITHMETIC("div", "scale", "aten.div")},
    {SBP_MAP(map_where, "aten.where"), .op = "select"},
    {FUNCTION("scale", "aten.neg")},
    {FUNCTION("relu", "aten.relu")},
    {FUNCTION("gelu", "aten.gelu")},
    {FUNCTION("silu", "aten.silu")},
    {FUNCTION("tanh", "aten.tanh")},
    {FUNCTION("sigmoid", "aten.sigmoid")},
    {FUNCTION("exp", "aten.exp")},
    {FUNCTION("sqrt", "aten.sqrt", "aten.rsqrt")},
    {PLAIN("dropout", "aten.dropout")},
    {SBP_MAP(map_fused, "sbp.fused")},

    {PLAIN("linear", "aten.linear")},
    {PLAIN("matmul", "aten.matmul")},
    {PLAIN("embedding", "aten.embedding")},
    {SBP_MAP(map_einsum, "aten.einsum")},
    {SBP_MAP(map_convolution, "aten.convolution")},
    {SBP_MAP(map_attention, "aten.scaled_dot_product_attention")},

    {SBP_MAP(map_sum, "aten.sum"), .op = "reduce_sum"},
    {SBP_MAP(map_sum, "aten.mean"), .op = "reduce_mean"},
    {WITH("softmax", "dim", "aten.softmax")},
    {WITH("log_softmax", "dim", "aten.log_softmax")},
    {SBP_MAP(map_rms_norm, "aten.rms_norm")},
    {SBP_MAP(map_layer_norm, "aten.layer_norm"), .op = "layer_norm",
     .attribute = "normalized_shape", .value = 1},
    {SBP_MAP(map_along, "aten.topk", "aten.sort", "aten.argsort", "aten.gather", "aten.scatter*",
             "aten.cum*", "aten.index_select", "aten.slice_scatter"),
     .attribute = "dim"},
    {SBP_MAP(map_along, "aten.amax", "aten.amin", "aten.max", "aten.min", "aten.argmax",
             "aten.argmin", "aten.any", "aten.all"),
     .attribute = "dim"},
    {SBP_MAP(map_along, "aten.logsumexp", "aten.prod", "aten.var", "aten.std",
             "aten.linalg_vector_norm"),
     .attribute = "dim"},
    {SBP_MAP(map_along, "aten.flip", "aten.roll"), .attribute = "dims"},
    {SBP_MAP(map_trailing, "aten.pad", "aten.constant_pad_nd"), .attribute = "pad", .value = 0.5},
    {SBP_MAP(map_trailing, "aten.*_pool1d"), .value = 1},
    {SBP_MAP(map_trailing, "aten.*_pool2d", "aten.tril", "aten.triu"), .value = 2},
    {SBP_MAP(map_trailing, "aten.*_pool3d"), .value = 3},
    {SBP_MAP(map_leading, "aten.group_norm"), .value = 1},
    {SBP_MAP(map_leading, "aten.upsample_*", "aten._upsample_*"), .value = 2},

    {SBP_MAP(map_spread, "sbp.spread")},
    {PLAIN("dispatch", "sbp.dispatch")},
    {WITH("expert_linear", "transposed", "sbp.expert_linear")},
    {PLAIN("add", "sbp.expert_bias")},
    {PLAIN("combine", "sbp.combine")},
    {PLAIN("row_max", "sbp.row_max")},
    {PLAIN("softmax_terms", "sbp.softmax_terms")},
    {PLAIN("cross_entropy", "sbp.cross_entropy")},
    {SBP_MAP(map_result, "sbp.result")},
    {SBP_MAP(map_pointwise, "*")},
    {0},
};
