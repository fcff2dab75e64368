/* Ops that change a tensor's shape, or copy it. */
#include <inttypes.h>

#include "models/import/importer.h"

double sbp_number_at(sbp_importer *im, sbp_numbers numbers, int index)
{
    if (index < 0 || index >= numbers.count)
        SBP_REFUSE(im, "one of its lists has %d numbers, and needs at least %d", numbers.count,
                   index + 1);
    return numbers.at[index];
}

double sbp_number_or(sbp_importer *im, sbp_numbers list, int index, double fallback)
{
    return list.count ? sbp_number_at(im, list, index) : fallback;
}

sbp_numbers sbp_numbers_part(sbp_importer *im, sbp_numbers numbers, int first, int count, int step)
{
    sbp_numbers part = sbp_numbers_new(im->arena, numbers.count ? sbp_max(0, count) : 0);
    for (int i = 0; i < part.count; i++)
        part.at[i] = sbp_number_at(im, numbers, first + i * step);
    return part;
}

sbp_numbers sbp_axes_from(sbp_importer *im, int first, int stop)
{
    sbp_numbers axes = sbp_numbers_new(im->arena, sbp_max(0, stop - first));
    for (int i = 0; i < axes.count; i++)
        axes.at[i] = first + i;
    return axes;
}

sbp_numbers sbp_numbers_of(sbp_importer *im, const sbp_shape *shape)
{
    sbp_numbers extents = sbp_numbers_new(im->arena, shape->dims);
    for (int d = 0; d < shape->dims; d++)
        extents.at[d] = (double)shape->extent[d];
    return extents;
}

static void append(sbp_importer *im, sbp_shape *shape, int64_t extent)
{
    if (shape->dims == SBP_MAX_DIMS)
        SBP_REFUSE(im, "a tensor has at most %d dimensions", SBP_MAX_DIMS);
    shape->extent[shape->dims++] = extent;
}

sbp_shape sbp_shape_from(sbp_importer *im, sbp_numbers extents)
{
    sbp_shape shape = {0};
    for (int d = 0; d < extents.count; d++)
        append(im, &shape, sbp_whole(extents.at[d]));
    return sbp_expr_leaf(im, SBP_FILE_CONSTANT, shape, SBP_FP32)->shape;
}

int sbp_axis_of(sbp_importer *im, double axis, int dims)
{
    if (!(axis >= -dims && axis < dims))
        SBP_REFUSE(im, "a %d-D tensor has no axis %g", dims, axis);
    return (int)axis + ((int)axis < 0 ? dims : 0);
}

int64_t sbp_extent_of(sbp_importer *im, const sbp_expr *x, double axis)
{
    return x->shape.extent[sbp_axis_of(im, axis, x->shape.dims)];
}

sbp_shape sbp_shape_broadcast(sbp_importer *im, sbp_shape a, sbp_shape b)
{
    sbp_shape both = a.dims > b.dims ? a : b;
    for (int d = 1; d <= sbp_min(a.dims, b.dims); d++) {
        int64_t first = a.extent[a.dims - d];
        int64_t second = b.extent[b.dims - d];
        if (first != second && first != 1 && second != 1)
            SBP_REFUSE(im, "%s and %s do not broadcast", sbp_shape_text(&a).text,
                       sbp_shape_text(&b).text);
        both.extent[both.dims - d] = first == 1 ? second : first;
    }
    return both;
}

sbp_expr *sbp_expr_reshape(sbp_importer *im, sbp_expr *x, sbp_shape to)
{
    return sbp_shape_equal(&x->shape, &to) ? x : SBP_APPLY(im, "reshape", {x}, .to = &to);
}

sbp_expr *sbp_expr_view(sbp_importer *im, sbp_expr *x, sbp_numbers to, bool copies)
{
    sbp_numbers extents = sbp_numbers_part(im, to, 0, to.count, 1);
    int open = -1;
    for (int d = 0; d < extents.count; d++)
        if (extents.at[d] == -1 && open < 0)
            extents.at[open = d] = 1;
        else if (extents.at[d] == 0 && copies)
            extents.at[d] = (double)sbp_extent_of(im, x, d);
    sbp_shape shape = sbp_shape_from(im, extents);
    int64_t rest = sbp_shape_elements(&shape);
    if (open >= 0 && rest && sbp_expr_elements(x) % rest)
        SBP_REFUSE(im, "its input is %s, and its target needs a multiple of %" PRId64 " elements%s",
                   sbp_shape_text(&x->shape).text, rest, sbp_sizes_hint(im));
    if (open >= 0 && rest)
        shape.extent[open] = sbp_expr_elements(x) / rest;
    else if (open >= 0) { /* of an empty tensor: as if its empty dimensions had one element */
        for (int d = 0; d < x->shape.dims; d++)
            shape.extent[open] *= sbp_max(1, x->shape.extent[d]);
        for (int d = 0; d < shape.dims; d++)
            shape.extent[open] /= d == open ? 1 : sbp_max(1, shape.extent[d]);
    }
    return sbp_expr_reshape(im, x, shape);
}

static unsigned axes_set(sbp_importer *im, sbp_numbers axes, int dims)
{
    unsigned set = 0;
    if (dims > SBP_MAX_DIMS)
        SBP_REFUSE(im, "a tensor has at most %d dimensions", SBP_MAX_DIMS);
    for (int i = 0; i < axes.count; i++)
        set |= 1U << sbp_axis_of(im, axes.at[i], dims);
    return set;
}

sbp_expr *sbp_expr_squeeze(sbp_importer *im, sbp_expr *x, sbp_numbers axes)
{
    unsigned set = axes.count ? axes_set(im, axes, x->shape.dims) : ~0U;
    sbp_shape shape = {0};
    for (int d = 0; d < x->shape.dims; d++)
        if (!sbp_has(set, d) || x->shape.extent[d] != 1)
            append(im, &shape, x->shape.extent[d]);
    return sbp_expr_reshape(im, x, shape);
}

sbp_expr *sbp_expr_unsqueeze(sbp_importer *im, sbp_expr *x, sbp_numbers axes)
{
    unsigned set = axes_set(im, axes, x->shape.dims + axes.count);
    sbp_shape shape = {0};
    for (int d = 0, own = 0; own < x->shape.dims || set >> d; d++)
        append(im, &shape, sbp_has(set, d) || own == x->shape.dims ? 1 : x->shape.extent[own++]);
    return sbp_expr_reshape(im, x, shape);
}

sbp_expr *sbp_expr_along(sbp_importer *im, sbp_expr *x, const sbp_expr *like, double axis)
{
    sbp_shape shape = x->shape;
    while (shape.dims < like->shape.dims - sbp_axis_of(im, axis, like->shape.dims))
        append(im, &shape, 1);
    return sbp_expr_reshape(im, x, shape);
}

/* One that moves only dimensions of 1 moves no element. */
sbp_expr *sbp_expr_transpose(sbp_importer *im, sbp_expr *x, sbp_numbers perm)
{
    sbp_expr *turned = SBP_APPLY(im, "transpose", {x}, .list = {{"perm", perm}});
    for (int d = 0, last = -1; d < x->shape.dims; d++) {
        int from = perm.count ? sbp_axis_of(im, perm.at[d], x->shape.dims) : x->shape.dims - 1 - d;
        if (x->shape.extent[from] > 1 && from < last)
            return turned;
        if (x->shape.extent[from] > 1)
            last = from;
    }
    return sbp_expr_reshape(im, x, turned->shape);
}

sbp_expr *sbp_expr_move_axis(sbp_importer *im, sbp_expr *x, double from, double to)
{
    int source = sbp_axis_of(im, from, x->shape.dims);
    int target = sbp_axis_of(im, to, x->shape.dims);
    sbp_numbers perm = sbp_axes_from(im, 0, x->shape.dims);
    for (int d = 0, other = 0; d < perm.count; d++) {
        other += d != target && other == source;
        perm.at[d] = d == target ? source : other++;
    }
    return sbp_expr_transpose(im, x, perm);
}

sbp_expr *sbp_expr_expand(sbp_importer *im, sbp_expr *x, sbp_shape to)
{
    to = sbp_shape_broadcast(im, x->shape, to);
    sbp_expr *expanded = SBP_APPLY(im, "expand", {x}, .to = &to);
    return sbp_expr_elements(expanded) == sbp_expr_elements(x) ? sbp_expr_reshape(im, x, to)
                                                               : expanded;
}

sbp_expr *sbp_expr_filled(sbp_importer *im, sbp_shape shape, double value, sbp_dtype dtype)
{
    return sbp_expr_expand(im, sbp_expr_scalar(im, value, dtype), shape);
}

/* A repeated dimension gets a new one before it, which is expanded. */
sbp_expr *sbp_expr_tile(sbp_importer *im, sbp_expr *x, sbp_numbers repeats)
{
    x = sbp_expr_unsqueeze(im, x, sbp_axes_from(im, 0, repeats.count - x->shape.dims));
    sbp_numbers extents = sbp_numbers_of(im, &x->shape);
    sbp_shape before = {0};
    sbp_shape after = {0};
    for (int d = 0; d < x->shape.dims; d++) {
        int index = d - x->shape.dims + repeats.count;
        int64_t times = index < 0 ? 1 : sbp_whole(repeats.at[index]);
        if (times != 1 && x->shape.extent[d] != 1) {
            append(im, &before, 1);
            append(im, &after, times);
        }
        append(im, &before, x->shape.extent[d]);
        append(im, &after, x->shape.extent[d] == 1 ? times : x->shape.extent[d]);
        extents.at[d] *= (double)times;
    }
    return sbp_expr_reshape(im, sbp_expr_expand(im, sbp_expr_reshape(im, x, before), after),
                            sbp_shape_from(im, extents));
}

sbp_expr *sbp_expr_concat(sbp_importer *im, sbp_expr **parts, int count, double axis)
{
    sbp_expr **filled = SBP_NEW(im->arena, sbp_expr *, count + 1);
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (sbp_expr_elements(parts[i]) ||
            (parts[i]->shape.dims > 1 && sbp_extent_of(im, parts[i], axis)))
            filled[kept++] = parts[i];
    if (kept <= 1)
        return kept ? filled[0] : parts[0];
    int joined = 0;
    for (int first = 0; first < kept; first += SBP_MAX_INPUTS) {
        sbp_expr_spec spec = {.op = "concat", .attr = {{"axis", axis}}};
        for (int i = 0; i < SBP_MAX_INPUTS && first + i < kept; i++)
            spec.input[i] = filled[first + i];
        filled[joined++] = spec.input[1] ? sbp_expr_apply(im, &spec) : spec.input[0];
    }
    return sbp_expr_concat(im, filled, joined, axis);
}

sbp_expr *sbp_expr_stack(sbp_importer *im, sbp_expr **parts, int count, double axis)
{
    sbp_expr **raised = SBP_NEW(im->arena, sbp_expr *, count + 1);
    for (int i = 0; i < sbp_max(1, count); i++)
        raised[i] = sbp_expr_unsqueeze(im, parts[i], SBP_NUMBERS(axis));
    return sbp_expr_concat(im, raised, count, axis);
}

sbp_expr *sbp_expr_shuffle(sbp_importer *im, sbp_expr *x, double block, bool blocks_first,
                           bool gathers)
{
    if (x->shape.dims != 4 || !(block >= 1))
        SBP_DECLINE(im, "sbp maps this op only for images, and blocks of at least 1");
    double h = (double)x->shape.extent[2];
    double w = (double)x->shape.extent[3];
    if (gathers) {
        x = sbp_expr_view(im, x, SBP_NUMBERS(0, 0, h / block, block, w / block, block), true);
        x = sbp_expr_transpose(
            im, x, blocks_first ? SBP_NUMBERS(0, 3, 5, 1, 2, 4) : SBP_NUMBERS(0, 1, 3, 5, 2, 4));
        return sbp_expr_view(im, x, SBP_NUMBERS(0, -1, h / block, w / block), true);
    }
    if (blocks_first) {
        x = sbp_expr_view(im, x, SBP_NUMBERS(0, block, block, -1, h, w), true);
        x = sbp_expr_transpose(im, x, SBP_NUMBERS(0, 3, 4, 1, 5, 2));
    } else {
        x = sbp_expr_view(im, x, SBP_NUMBERS(0, -1, block, block, h, w), true);
        x = sbp_expr_transpose(im, x, SBP_NUMBERS(0, 1, 4, 2, 5, 3));
    }
    return sbp_expr_view(im, x, SBP_NUMBERS(0, -1, h * block, w * block), true);
}
