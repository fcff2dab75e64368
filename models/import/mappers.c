/* The mappers that formats share. */
#include <math.h>

#include "models/import/mapping.h"

sbp_expr *sbp_map_identity(sbp_importer *im)
{
    return sbp_in(im, 0);
}

static double row_number(const sbp_importer *im)
{
    const sbp_mapping *row = im->run->mapping;
    return row->attribute ? sbp_get(im, row->attribute, row->value) : row->value;
}

sbp_expr *sbp_map_unary(sbp_importer *im)
{
    return sbp_expr_unary(im, im->run->mapping->op, sbp_in(im, 0), row_number(im));
}

sbp_expr *sbp_map_pair(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    return SBP_APPLY(im, im->run->mapping->op, {x[0], x[1]},
                     .first_attr = &(double){row_number(im)});
}

sbp_expr *sbp_map_gelu(sbp_importer *im)
{
    bool is_tanh = sbp_get_is(im, im->run->mapping->attribute, "tanh");
    return sbp_expr_activate(im, is_tanh ? "gelu_new" : "gelu", sbp_in(im, 0));
}

sbp_expr *sbp_map_activation(sbp_importer *im)
{
    return sbp_expr_activate(im, im->run->mapping->op, sbp_in(im, 0));
}

sbp_expr *sbp_map_binary(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    return sbp_expr_binary(im, im->run->mapping->op, x[0], x[1]);
}

sbp_expr *sbp_map_swapped(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    return sbp_expr_binary(im, im->run->mapping->op, x[1], x[0]);
}

sbp_expr *sbp_map_fold(sbp_importer *im)
{
    sbp_expr *total = sbp_in(im, 0);
    for (int i = 1; i < sbp_in_count(im); i++)
        total = sbp_expr_binary(im, im->run->mapping->op, total, sbp_in(im, i));
    return total;
}

sbp_expr *sbp_map_select(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    return sbp_expr_select(im, x[0], x[1], x[2]);
}

sbp_expr *sbp_map_shape(sbp_importer *im)
{
    sbp_expr *all = sbp_expr_vector(im, sbp_numbers_of(im, &sbp_in(im, 0)->shape), SBP_INT64);
    return sbp_expr_cut(im, all, 0, sbp_get(im, "start", 0), sbp_get(im, "end", SBP_MAX_DIMS));
}

sbp_expr *sbp_map_size(sbp_importer *im)
{
    return sbp_expr_scalar(im, (double)sbp_expr_elements(sbp_in(im, 0)), SBP_INT64);
}

sbp_expr *sbp_map_range(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    double bound[3];
    for (int i = 0; i < 3; i++)
        bound[i] = sbp_expr_number(im, x[i]);
    return sbp_expr_range(im, bound[0], bound[1], bound[2], x[0]->dtype);
}

sbp_expr *sbp_map_tile(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_expr_tile(im, x, sbp_in_numbers(im, 1));
}

static sbp_expr *transpose(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_expr_transpose(im, x, sbp_get_or_in(im, "perm", 1));
}

static sbp_expr *einsum(sbp_importer *im)
{
    return sbp_expr_einsum(im, sbp_get_text(im, "equation", ""),
                           sbp_in_range(im, 0, sbp_in_count(im)), sbp_in_count(im));
}

sbp_expr *sbp_map_clamp(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    for (int i = 1; i <= 2; i++) {
        sbp_expr *bound = sbp_in_optional(im, i);
        if (bound)
            x = sbp_expr_binary(im, i == 1 ? "maximum" : "minimum", x, bound);
    }
    return x;
}

sbp_expr *sbp_map_cast_like(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    return sbp_expr_convert(im, x[0], x[1]->dtype);
}

sbp_expr *sbp_map_cumsum(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return SBP_APPLY(im, "cumsum", {x},
                     .attr = {{"axis", sbp_in_number(im, 1, 0)},
                              {"exclusive", sbp_get(im, "exclusive", 0)},
                              {"reverse", sbp_get(im, "reverse", 0)}});
}

/* A row for each dimension. Its shape depends on the values, so they must be known. */
sbp_expr *sbp_map_nonzero(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    const sbp_numbers values = sbp_expr_numbers(im, x);
    int64_t count = 0;
    for (int i = 0; i < values.count; i++)
        count += values.at[i] != 0;
    sbp_numbers places = sbp_numbers_new(im->arena, x->shape.dims * count);
    for (int64_t i = 0, found = 0; i < values.count; found += values.at[i++] != 0)
        for (int64_t d = x->shape.dims - 1, rest = i; d >= 0 && values.at[i] != 0; d--) {
            places.at[d * count + found] = (double)(rest % x->shape.extent[d]);
            rest /= x->shape.extent[d];
        }
    return sbp_expr_reshape(im, sbp_expr_vector(im, places, SBP_INT64),
                            (sbp_shape){2, {x->shape.dims, count}});
}

sbp_expr *sbp_map_squeeze(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    const char *attribute = im->run->mapping->attribute;
    return sbp_expr_squeeze(im, x, sbp_get_or_in(im, attribute ? attribute : "axes", 1));
}

sbp_expr *sbp_map_unsqueeze(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_expr_unsqueeze(im, x, sbp_get_or_in(im, "axes", 1));
}

sbp_expr *sbp_map_expand(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_expr_expand(im, x, sbp_in_shape(im, 1));
}

/* Some older files have scalars among the parts of a shape. */
sbp_expr *sbp_map_concat(sbp_importer *im)
{
    sbp_expr **parts = sbp_in_range(im, 0, sbp_in_count(im));
    for (int i = 0; i < sbp_in_count(im); i++)
        if (!parts[i]->shape.dims && !parts[i]->depends)
            parts[i] = sbp_expr_unsqueeze(im, parts[i], SBP_NUMBERS(0));
    return sbp_expr_concat(im, parts, sbp_in_count(im), sbp_get(im, "axis", 1));
}

sbp_expr *sbp_map_matmul(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    return sbp_expr_matmul(im, x[0], x[1], sbp_get(im, "transpose_a", sbp_get(im, "adj_x", 0)) != 0,
                           sbp_get(im, "transpose_b", sbp_get(im, "adj_y", 0)) != 0);
}

sbp_expr *sbp_map_one_hot(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 4);
    return sbp_expr_one_hot(im, x[0], sbp_expr_number(im, x[1]), x[2], x[3],
                            sbp_get(im, "axis", -1));
}

sbp_expr *sbp_map_gather(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    double batch_dims = sbp_get(im, "batch_dims", 0);
    return sbp_expr_gather(im, x[0], x[1], sbp_in_number(im, 2, sbp_get(im, "axis", batch_dims)),
                           batch_dims);
}

static bool scatter_adds(sbp_importer *im)
{
    bool adds = im->run->mapping->value != 0 || sbp_get_is(im, "reduction", "add") ||
                sbp_get_is(im, "reduction", "sum");
    if (!adds && sbp_get_attribute(im, "reduction") && !sbp_get_is(im, "reduction", "none"))
        SBP_DECLINE_WITH(im, "the reduction %s", sbp_get_text(im, "reduction", ""));
    return adds;
}

sbp_expr *sbp_map_scatter_nd(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    return SBP_APPLY(im, "scatter_nd", {x[0], x[1], x[2]}, .attr = {{"adds", scatter_adds(im)}});
}

/* The axis is the row's attribute, or without one an input. */
sbp_expr *sbp_map_scatter_along(sbp_importer *im)
{
    double axis = im->run->mapping->attribute ? row_number(im) : sbp_in_number(im, 3, 0);
    sbp_expr **x = sbp_in_range(im, 0, 3);
    return SBP_APPLY(im, "scatter_elements", {x[0], x[1], x[2]},
                     .attr = {{"axis", axis}, {"adds", scatter_adds(im)}});
}

sbp_expr *sbp_map_loop(sbp_importer *im)
{
    SBP_REFUSE(im, "the result depends on this control flow, and sbp plans no loops; export the "
                   "model with the loop unrolled, or one turn of it alone");
}

sbp_expr *sbp_map_idle(sbp_importer *im)
{
    sbp_import_fail(im, SBP_FAULT_IDLE, "it saves, initialises, logs or loads data");
}

sbp_expr *sbp_map_clip(sbp_importer *im)
{
    return sbp_expr_clip(im, sbp_in(im, 0), sbp_get(im, "min", -INFINITY),
                         sbp_get(im, "max", INFINITY));
}

/* The row's value is the power of a norm. */
sbp_expr *sbp_map_reduce(sbp_importer *im)
{
    const sbp_mapping *row = im->run->mapping;
    sbp_expr *x = sbp_in(im, 0);
    if (row->value != 0)
        x = row->value == 1 ? SBP_APPLY(im, "abs", {x}) : sbp_expr_mul(im, x, x);
    x = sbp_expr_reduce(im, row->op, x, sbp_in_numbers(im, 1), sbp_is_set(im, "keep_dims"));
    return row->value == 2 ? SBP_APPLY(im, "sqrt", {x}) : x;
}

/* The row's attribute says whether a 0 copies the input's extent. */
sbp_expr *sbp_map_reshape(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_expr_view(im, x, sbp_in_numbers(im, 1), row_number(im) != 0);
}

/* The row's attribute is what follows "then_" and "else_". */
sbp_expr *sbp_map_if(sbp_importer *im)
{
    const char *side = sbp_condition(im, 0) ? "then" : "else";
    const sbp_attribute *taken =
        sbp_get_attribute(im, sbp_print(im->arena, "%s_%s", side, im->run->mapping->attribute));
    return sbp_inline(im, taken ? taken->graph : NULL, 1);
}

const sbp_mapping sbp_common_mappings[] = {
    {SBP_ACTIVATION("abs", "Abs")},
    {SBP_ACTIVATION("cos", "Cos")},
    {SBP_ACTIVATION("erf", "Erf")},
    {SBP_ACTIVATION("exp", "Exp")},
    {SBP_ACTIVATION("floor", "Floor")},
    {SBP_ACTIVATION("log", "Log")},
    {SBP_ACTIVATION("round", "Round")},
    {SBP_ACTIVATION("sigmoid", "Sigmoid")},
    {SBP_ACTIVATION("sign", "Sign")},
    {SBP_ACTIVATION("sin", "Sin")},
    {SBP_ACTIVATION("sqrt", "Sqrt")},
    {SBP_ACTIVATION("tanh", "Tanh")},
    {SBP_MAP(einsum, "Einsum")},
    {SBP_MAP(sbp_map_gather, "Gather")},
    {SBP_MAP(sbp_map_identity, "Identity")},
    {SBP_MAP(transpose, "Transpose")},
    {0},
};
