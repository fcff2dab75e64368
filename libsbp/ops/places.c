/* What the ops' definitions share. A reference that works in whole-tensor positions is right on any
 * shard: what the shard lacks counts as zero, which is its part of a partial sum. */
#include "libsbp/ops/families.h"

sbp_status sbp_axis_check(double axis, const sbp_shape *shape, sbp_error *err)
{
    if (axis >= -shape->dims && axis < shape->dims && axis == floor(axis))
        return SBP_OK;
    return SBP_BAD_INPUT(err, "shape %s has no axis %g", sbp_shape_text(shape).text, axis);
}

sbp_place sbp_place_of(const sbp_view *view, int64_t index)
{
    sbp_place place = {0};
    for (int d = view->shard.shape.dims - 1; d >= 0; d--) {
        place.at[d] = view->shard.start[d] + index % view->shard.shape.extent[d];
        index /= view->shard.shape.extent[d];
    }
    return place;
}

double *sbp_element_at(const sbp_view *view, sbp_place place)
{
    int64_t index = 0;
    for (int d = 0; d < view->shard.shape.dims; d++) {
        int64_t local = place.at[d] - view->shard.start[d];
        if (local < 0 || local >= view->shard.shape.extent[d])
            return NULL;
        index = index * view->shard.shape.extent[d] + local;
    }
    return (double *)view->data + index;
}

double sbp_value_at(const sbp_view *view, sbp_place place)
{
    const double *element = sbp_element_at(view, place);
    return element ? *element : 0;
}

void sbp_view_fill(const sbp_view *view, double value)
{
    for (int64_t i = 0; i < sbp_view_elements(view); i++)
        ((double *)view->data)[i] = value;
}

sbp_view sbp_view_through(const sbp_view *view, sbp_place place, unsigned open)
{
    sbp_view part = {.shard = view->shard};
    for (int d = 0; d < view->shard.shape.dims; d++)
        if (!sbp_has(open, d)) {
            part.shard.start[d] = place.at[d];
            part.shard.shape.extent[d] = 1;
        }
    return part;
}

double sbp_broadcast_at(const sbp_view *in, sbp_place place, int dims)
{
    const sbp_shape *shape = &in->whole.shape;
    sbp_place own = {0};
    for (int d = 0; d < shape->dims; d++)
        own.at[d] = shape->extent[d] == 1 ? 0 : place.at[d + dims - shape->dims];
    return sbp_value_at(in, own);
}
