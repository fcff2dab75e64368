/* Elementwise ops, reductions and lookups. */
#include <math.h>
#include <string.h>

#include "models/import/importer.h"

enum { LONGEST_RANGE = 1 << 20 }; /* that has numbers */

static bool is(const char *op, const char *name)
{
    return strcmp(op, name) == 0;
}

sbp_expr *sbp_expr_unary(sbp_importer *im, const char *op, sbp_expr *x, double attribute)
{
    return SBP_APPLY(im, op, {x}, .first_attr = &attribute);
}

sbp_expr *sbp_expr_clip(sbp_importer *im, sbp_expr *x, double least, double most)
{
    return SBP_APPLY(im, "clip", {x}, .attr = {{"min", least}, {"max", most}});
}

sbp_expr *sbp_expr_swish(sbp_importer *im, sbp_expr *x, double steepness)
{
    return steepness == 1
               ? SBP_APPLY(im, "silu", {x})
               : sbp_expr_mul(im, x,
                              SBP_APPLY(im, "sigmoid", {sbp_expr_with(im, "mul", x, steepness)}));
}

sbp_expr *sbp_expr_prelu(sbp_importer *im, sbp_expr *x, sbp_expr *slopes)
{
    sbp_expr *below = sbp_expr_mul(im, sbp_expr_with(im, "minimum", x, 0), slopes);
    return sbp_expr_add(im, SBP_APPLY(im, "relu", {x}), below);
}

sbp_expr *sbp_expr_band(sbp_importer *im, sbp_expr *x, double lowest, double highest)
{
    return SBP_APPLY(im, "band", {x}, .attr = {{"lowest", lowest}, {"highest", highest}});
}

sbp_expr *sbp_expr_activate(sbp_importer *im, const char *name, sbp_expr *x)
{
    if (is(name, "relu6"))
        return sbp_expr_clip(im, x, 0, 6);
    if (is(name, "hard_sigmoid"))
        return sbp_expr_unary(im, name, x, 1.0 / 6);
    if (is(name, "hard_swish"))
        return sbp_expr_mul(im, x, sbp_expr_activate(im, "hard_sigmoid", x));
    if (is(name, "mish"))
        return sbp_expr_mul(im, x, SBP_APPLY(im, "tanh", {SBP_APPLY(im, "softplus", {x})}));
    if (is(name, "softsign"))
        return sbp_expr_binary(im, "div", x,
                               sbp_expr_with(im, "add", SBP_APPLY(im, "abs", {x}), 1));
    if (is(name, "erfc"))
        return sbp_expr_with(im, "add", sbp_expr_with(im, "mul", SBP_APPLY(im, "erf", {x}), -1), 1);
    if (is(name, "log1p"))
        return SBP_APPLY(im, "log", {sbp_expr_with(im, "add", x, 1)});
    if (is(name, "not"))
        return sbp_expr_with(im, "equal", x, 0);
    if (is(name, "is_nan"))
        return sbp_expr_binary(im, "not_equal", x, x);
    if (is(name, "is_finite") || is(name, "is_inf"))
        return sbp_expr_with(im, is(name, "is_inf") ? "equal" : "less", SBP_APPLY(im, "abs", {x}),
                             INFINITY);
    return SBP_APPLY(im, name, {x});
}

/* A constant number becomes an attribute, so that it is no tensor of the plan. NULL if it cannot.
 */
static sbp_expr *with_number(sbp_importer *im, const char *op, sbp_expr *x, sbp_expr *other)
{
    double c = 0;
    if (!x->depends || other->shape.dims > x->shape.dims ||
        sbp_dtype_is_integer(x->dtype) > sbp_dtype_is_integer(other->dtype) ||
        !sbp_expr_is_number(&c, im, other) || !isfinite(c))
        return NULL;
    if (is(op, "mul") || (is(op, "div") && !sbp_dtype_is_integer(x->dtype) && isfinite(1 / c)))
        return sbp_expr_unary(im, "scale", x, is(op, "mul") ? c : 1 / c);
    if (is(op, "add") || is(op, "sub"))
        return sbp_expr_unary(im, "shift", x, is(op, "add") ? c : -c);
    if (is(op, "maximum") || is(op, "minimum"))
        return is(op, "maximum") ? sbp_expr_clip(im, x, c, INFINITY)
                                 : sbp_expr_clip(im, x, -INFINITY, c);
    return is(op, "pow") ? sbp_expr_unary(im, "power", x, c) : NULL;
}

sbp_expr *sbp_expr_binary(sbp_importer *im, const char *op, sbp_expr *a, sbp_expr *b)
{
    sbp_expr *made = with_number(im, op, a, b);
    if (!made && (is(op, "mul") || is(op, "add") || is(op, "maximum") || is(op, "minimum")))
        made = with_number(im, op, b, a);
    if (!made && a == b && is(op, "mul"))
        made = sbp_expr_unary(im, "power", a, 2);
    return made ? made : SBP_APPLY(im, op, {a, b});
}

sbp_expr *sbp_expr_with(sbp_importer *im, const char *op, sbp_expr *a, double b)
{
    return b == 1 && is(op, "mul") ? a
                                   : sbp_expr_binary(im, op, a, sbp_expr_scalar(im, b, a->dtype));
}

sbp_expr *sbp_expr_add(sbp_importer *im, sbp_expr *a, sbp_expr *b)
{
    return a && b ? sbp_expr_binary(im, "add", a, b) : a ? a : b;
}

sbp_expr *sbp_expr_mul(sbp_importer *im, sbp_expr *a, sbp_expr *b)
{
    return a && b ? sbp_expr_binary(im, "mul", a, b) : a ? a : b;
}

sbp_expr *sbp_expr_select(sbp_importer *im, sbp_expr *condition, sbp_expr *a, sbp_expr *b)
{
    double holds = 0;
    if (!sbp_expr_is_number(&holds, im, condition))
        return SBP_APPLY(im, "select", {sbp_expr_cast(im, condition, SBP_ITEM_BOOL), a, b});
    sbp_shape shape =
        sbp_shape_broadcast(im, sbp_shape_broadcast(im, a->shape, b->shape), condition->shape);
    return sbp_expr_expand(im, holds != 0 ? a : b, shape);
}

sbp_expr *sbp_expr_convert(sbp_importer *im, sbp_expr *x, sbp_dtype dtype)
{
    dtype = sbp_import_type(im, dtype);
    return x->dtype == dtype ? x : sbp_expr_unary(im, "cast", x, dtype);
}

/* A plan has fewer types than a file. Only a constant's numbers can show the difference. */
static sbp_expr *cast_constant(sbp_importer *im, sbp_expr *x, sbp_item item)
{
    sbp_dtype dtype = sbp_import_type(im, sbp_item_type(item));
    if (item >= SBP_ITEM_INT8 && item <= SBP_ITEM_UINT16) {
        double range = exp2(8 * sbp_item_bytes(item));
        double half = item == SBP_ITEM_INT8 || item == SBP_ITEM_INT16 ? range / 2 : 0;
        x = sbp_expr_with(im, "add", sbp_expr_convert(im, x, SBP_INT64), half);
        x = sbp_expr_with(im, "sub", sbp_expr_with(im, "mod", x, range), half);
    }
    if (x->dtype == dtype && x->is_double == (item == SBP_ITEM_FP64))
        return x;
    x = sbp_expr_unary(im, "cast", x, dtype);
    x->is_double = item == SBP_ITEM_FP64;
    return x;
}

sbp_expr *sbp_expr_cast(sbp_importer *im, sbp_expr *x, sbp_item item)
{
    if (item == SBP_ITEM_OTHER)
        SBP_DECLINE(im, "it converts to what is no number");
    if (item == SBP_ITEM_BOOL && (x->dtype != SBP_BYTES || !x->depends))
        return sbp_expr_with(im, "not_equal", x, 0);
    return x->depends ? sbp_expr_convert(im, x, sbp_item_type(item)) : cast_constant(im, x, item);
}

sbp_expr *sbp_expr_range(sbp_importer *im, double start, double stop, double step, sbp_dtype dtype)
{
    if (step == 0)
        SBP_REFUSE(im, "a range has a step of 0");
    int64_t count = sbp_max(0, sbp_whole(ceil((stop - start) / step)));
    sbp_expr *x = sbp_expr_leaf(im, SBP_FILE_CONSTANT, (sbp_shape){1, {count}}, dtype);
    x->numbers = count <= LONGEST_RANGE ? SBP_NEW(im->arena, double, count) : NULL;
    for (int64_t i = 0; x->numbers && i < count; i++)
        x->numbers[i] = start + (double)i * step;
    return x;
}

/* Each rank draws its own part, so it is an input like any other. */
sbp_expr *sbp_expr_random(sbp_importer *im, sbp_shape shape, sbp_dtype dtype)
{
    sbp_expr *x = sbp_expr_leaf(im, SBP_FILE_CONSTANT, shape, dtype);
    x->depends = sbp_expr_elements(x) ? SBP_ON_RUN : 0;
    return x;
}

sbp_expr *sbp_expr_reduce(sbp_importer *im, const char *op, sbp_expr *x, sbp_numbers axes,
                          bool keeps)
{
    if (!axes.count)
        return x;
    sbp_expr *made = SBP_APPLY(im, op, {x}, .attr = {{"keep", keeps}}, .list = {{"axes", axes}});
    return sbp_expr_elements(made) == sbp_expr_elements(x) ? sbp_expr_reshape(im, x, made->shape)
                                                           : made;
}

sbp_expr *sbp_expr_gather(sbp_importer *im, sbp_expr *x, sbp_expr *indices, double axis,
                          double batch_dims)
{
    double index = 0;
    if (!indices->shape.dims && batch_dims == 0 && sbp_expr_is_number(&index, im, indices))
        return sbp_expr_pick(im, x, axis, index);
    return SBP_APPLY(
        im, "gather", {x, indices},
        .attr = {{"axis", axis},
                 {"batch_dims", batch_dims + (batch_dims < 0 ? indices->shape.dims : 0)}});
}

sbp_expr *sbp_expr_one_hot(sbp_importer *im, sbp_expr *indices, double depth, sbp_expr *on,
                           sbp_expr *off, double axis)
{
    double value = sbp_expr_number(im, on);
    if (!sbp_dtype_is_integer(indices->dtype))
        indices = sbp_expr_convert(im, indices, SBP_INT64);
    sbp_expr *x = SBP_APPLY(im, "one_hot", {indices},
                            .attr = {{"type", on->dtype},
                                     {"depth", depth},
                                     {"on", value},
                                     {"off", sbp_expr_number(im, off)}});
    return sbp_expr_move_axis(im, x, -1, axis);
}
