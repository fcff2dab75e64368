/* Parts of a tensor, and padding. */
#include <math.h>

#include "models/import/importer.h"

/* A slice of each dimension. */
typedef struct {
    sbp_shape shape;
    double start[SBP_MAX_DIMS], step[SBP_MAX_DIMS];
} selection;

static selection select_all(const sbp_shape *shape)
{
    selection all = {.shape = *shape};
    for (int d = 0; d < shape->dims; d++)
        all.step[d] = 1;
    return all;
}

static int64_t bound_in(double bound, int64_t extent, int64_t step)
{
    int64_t at = sbp_whole(bound) + (bound < 0 ? extent : 0);
    return sbp_max(step < 0 ? -1 : 0, sbp_min(at, step < 0 ? extent - 1 : extent));
}

static void narrow(sbp_importer *im, selection *s, int dim, double start, double stop,
                   double stride)
{
    int64_t step = sbp_whole(stride);
    if (step == 0)
        SBP_REFUSE(im, "a slice has a step of 0");
    int64_t first = bound_in(start, s->shape.extent[dim], step);
    int64_t span = bound_in(stop, s->shape.extent[dim], step) - first;
    int64_t count = sbp_max(0, (span + step - (step < 0 ? -1 : 1)) / step);
    s->shape.extent[dim] = count;
    s->start[dim] = (double)(count ? first : 0);
    s->step[dim] = (double)(count > 1 ? step : 1);
}

static sbp_expr *apply(sbp_importer *im, const char *op, sbp_expr *x, selection s, sbp_shape to)
{
    bool is_all = sbp_shape_equal(&x->shape, &to);
    for (int d = 0; d < to.dims; d++)
        is_all &= s.step[d] == 1;
    return is_all
               ? x
               : SBP_APPLY(im, op, {x}, .to = &to,
                           .list = {{"starts", {to.dims, s.start}}, {"steps", {to.dims, s.step}}});
}

sbp_expr *sbp_expr_slice(sbp_importer *im, sbp_expr *x, sbp_numbers starts, sbp_numbers stops,
                         sbp_numbers axes, sbp_numbers steps)
{
    selection s = select_all(&x->shape);
    for (int i = 0; i < starts.count; i++)
        narrow(im, &s, sbp_axis_of(im, sbp_number_or(im, axes, i, i), x->shape.dims), starts.at[i],
               sbp_number_at(im, stops, i), sbp_number_or(im, steps, i, 1));
    return apply(im, "slice", x, s, s.shape);
}

sbp_expr *sbp_expr_cut(sbp_importer *im, sbp_expr *x, double axis, double start, double stop)
{
    return sbp_expr_slice(im, x, SBP_NUMBERS(start), SBP_NUMBERS(stop), SBP_NUMBERS(axis),
                          (sbp_numbers){0});
}

sbp_expr *sbp_expr_pick(sbp_importer *im, sbp_expr *x, double axis, double index)
{
    sbp_expr *one = sbp_expr_cut(im, x, axis, index, index == -1 ? INFINITY : index + 1);
    if (sbp_extent_of(im, one, axis) != 1)
        SBP_REFUSE(im, "axis %g of %s has no element %g", axis, sbp_shape_text(&x->shape).text,
                   index);
    return sbp_expr_squeeze(im, one, SBP_NUMBERS(axis));
}

sbp_expr **sbp_expr_split(sbp_importer *im, sbp_expr *x, double axis, sbp_numbers sizes, int parts)
{
    double extent = (double)sbp_extent_of(im, x, axis);
    double rest = extent;
    if (parts < 1 || (sizes.count && sizes.count != parts))
        SBP_REFUSE(im, "it has %d outputs and %d sizes", parts, sizes.count);
    sbp_expr **all = SBP_NEW(im->arena, sbp_expr *, parts);
    for (int i = 0; i < sizes.count; i++)
        rest -= fmax(0, sizes.at[i]);
    double start = 0;
    for (int i = 0; i < parts; i++) {
        double size = !sizes.count      ? fmin(ceil(extent / parts), extent - start)
                      : sizes.at[i] < 0 ? rest
                                        : sizes.at[i];
        all[i] = sbp_expr_cut(im, x, axis, start, start + size);
        start += size;
    }
    if (start != extent)
        SBP_REFUSE(im, "its parts have %g elements along axis %g, and %s has %g", start, axis,
                   sbp_shape_text(&x->shape).text, extent);
    return all;
}

/* `kept` gets the extents of the result, in which dimensions come and go. */
static selection select_strided(sbp_importer *im, const sbp_shape *shape, const sbp_strides *s,
                                sbp_numbers *kept)
{
    selection own = select_all(shape);
    int entries = s->starts.count;
    int dim = 0;
    if (entries > 2 * SBP_MAX_DIMS)
        SBP_REFUSE(im, "it has %d indices", entries);
    *kept = sbp_numbers_new(im->arena, entries + shape->dims);
    kept->count = 0;
    for (int i = 0; i <= entries; i++) {
        if (i == entries || s->ellipsis >> i & 1) {
            int later = 0;
            for (int k = i + 1; k < entries; k++)
                later += !(s->new_axis >> k & 1);
            while (dim < shape->dims - later)
                kept->at[kept->count++] = (double)shape->extent[dim++];
        } else if (s->new_axis >> i & 1) {
            kept->at[kept->count++] = 1;
        } else if (s->shrink >> i & 1) {
            double index = s->starts.at[i];
            narrow(im, &own, sbp_axis_of(im, dim++, shape->dims), index,
                   index == -1 ? INFINITY : index + 1, 1);
        } else {
            double step = sbp_number_or(im, s->steps, i, 1);
            narrow(im, &own, sbp_axis_of(im, dim, shape->dims),
                   s->from_start >> i & 1 ? -step * INFINITY : s->starts.at[i],
                   s->to_end >> i & 1 ? step * INFINITY : sbp_number_at(im, s->stops, i), step);
            kept->at[kept->count++] = (double)own.shape.extent[dim++];
        }
    }
    return own;
}

sbp_expr *sbp_expr_strided(sbp_importer *im, sbp_expr *x, const sbp_strides *strides)
{
    sbp_numbers kept;
    selection s = select_strided(im, &x->shape, strides, &kept);
    return sbp_expr_reshape(im, apply(im, "slice", x, s, s.shape), sbp_shape_from(im, kept));
}

sbp_expr *sbp_expr_unstrided(sbp_importer *im, sbp_expr *x, const sbp_strides *strides,
                             sbp_shape to)
{
    sbp_numbers kept;
    selection s = select_strided(im, &to, strides, &kept);
    return apply(im, "unslice", sbp_expr_reshape(im, x, s.shape), s, to);
}

sbp_expr *sbp_expr_pad(sbp_importer *im, sbp_expr *x, sbp_numbers before, sbp_numbers after,
                       const char *mode, double value)
{
    bool pads = false;
    for (int d = 0; d < before.count; d++)
        pads |= before.at[d] != 0 || sbp_number_at(im, after, d) != 0;
    return pads ? SBP_APPLY(im, "pad", {x}, .attrs = sbp_attrs_with(im, NULL, "pad", "mode", mode),
                            .attr = {{"value", value}},
                            .list = {{"before", before}, {"after", after}})
                : x;
}
