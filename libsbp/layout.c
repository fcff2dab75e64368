#include "libsbp/layout.h"

sbp_layout sbp_layout_uniform(const sbp_mesh *mesh, int state)
{
    sbp_layout layout = {.axes = mesh->axes};
    for (int a = 0; a < mesh->axes; a++)
        layout.on[a] = mesh->size[a] > 1 ? state : SBP_BROADCAST;
    return layout;
}

sbp_layout sbp_layout_dual(const sbp_layout *layout, const sbp_mesh *mesh)
{
    sbp_layout dual = *layout;
    for (int a = 0; a < mesh->axes; a++)
        if (mesh->size[a] > 1 && !sbp_is_split(layout->on[a]))
            dual.on[a] = layout->on[a] == SBP_BROADCAST ? SBP_PARTIAL : SBP_BROADCAST;
    return dual;
}

sbp_status sbp_layout_adopt(sbp_layout *out, const sbp_layout *layout, const sbp_shape *shape,
                            const sbp_mesh *mesh, sbp_error *err)
{
    if (layout->axes < 1 || layout->axes > SBP_MAX_AXES)
        return SBP_BAD_INPUT(err, "a layout has 1 to %d axes, not %d", SBP_MAX_AXES, layout->axes);
    sbp_layout adopted = sbp_layout_uniform(mesh, SBP_BROADCAST);
    for (int a = 0; a < layout->axes; a++) {
        int state = layout->on[a];
        if (state < SBP_PARTIAL_MAX)
            return SBP_BAD_INPUT(err, "%d is not a layout's entry", state);
        if (state >= shape->dims)
            return SBP_BAD_INPUT(
                err, "layout %s splits dimension %d, which shape %s lacks; they count from 0",
                sbp_layout_text(layout).text, state, sbp_shape_text(shape).text);
        if (a < mesh->axes && mesh->size[a] > 1)
            adopted.on[a] = state;
    }
    if (layout->axes != mesh->axes)
        return SBP_BAD_INPUT(
            err,
            "layout %s is for a %d-D mesh, and mesh %s is %d-D; give one entry an axis, as in %s",
            sbp_layout_text(layout).text, layout->axes, sbp_mesh_text(mesh).text, mesh->axes,
            sbp_layout_text(&adopted).text);
    *out = adopted;
    return SBP_OK;
}

unsigned sbp_layout_axes(const sbp_layout *layout, int state)
{
    unsigned axes = 0;
    for (int a = 0; a < layout->axes; a++)
        axes |= (unsigned)(layout->on[a] == state) << a;
    return axes;
}

int sbp_layout_dims(const sbp_layout *layout)
{
    int dims = 0;
    for (int a = 0; a < layout->axes; a++)
        dims = (int)sbp_max(dims, layout->on[a] + 1);
    return dims;
}

bool sbp_layout_is_partial(const sbp_layout *layout)
{
    return sbp_layout_axes(layout, SBP_PARTIAL) || sbp_layout_axes(layout, SBP_PARTIAL_MAX);
}

bool sbp_layout_equal(const sbp_layout *a, const sbp_layout *b)
{
    bool is_equal = a->axes == b->axes;
    for (int axis = 0; axis < a->axes && is_equal; axis++)
        is_equal = a->on[axis] == b->on[axis];
    return is_equal;
}

sbp_shard sbp_shard_of(const sbp_shape *shape, const sbp_mesh *mesh, const sbp_layout *layout,
                       int rank)
{
    int coordinate[SBP_MAX_AXES] = {0};
    sbp_mesh_coordinates(coordinate, mesh, rank);
    sbp_shard shard = {.shape = *shape};
    for (int a = 0; a < mesh->axes; a++) {
        int d = layout->on[a];
        if (!sbp_is_split(d))
            continue;
        int64_t each = shard.shape.extent[d] / mesh->size[a];
        int64_t longer = shard.shape.extent[d] % mesh->size[a];
        shard.start[d] += coordinate[a] * each + sbp_min(coordinate[a], longer);
        shard.shape.extent[d] = each + (coordinate[a] < longer);
    }
    return shard;
}

sbp_status sbp_shard_find(sbp_shard *out, const sbp_shape *shape, const sbp_mesh *mesh,
                          const sbp_layout *layout, int rank, sbp_error *err)
{
    sbp_layout adopted;
    SBP_TRY(sbp_shape_check(shape, err));
    SBP_TRY(sbp_mesh_check(mesh, err));
    SBP_TRY(sbp_layout_adopt(&adopted, layout, shape, mesh, err));
    if (rank < 0 || rank >= sbp_mesh_devices(mesh))
        return SBP_BAD_INPUT(err, "mesh %s has no rank %d", sbp_mesh_text(mesh).text, rank);
    *out = sbp_shard_of(shape, mesh, &adopted, rank);
    return SBP_OK;
}

sbp_shape sbp_largest_shard(const sbp_shape *shape, const sbp_mesh *mesh, const sbp_layout *layout)
{
    sbp_shape first = *shape;
    for (int a = 0; a < mesh->axes; a++)
        if (sbp_is_split(layout->on[a]))
            first.extent[layout->on[a]] =
                (first.extent[layout->on[a]] + mesh->size[a] - 1) / mesh->size[a];
    return first;
}

int64_t sbp_largest_elements(const sbp_shape *shape, const sbp_mesh *mesh, const sbp_layout *layout)
{
    sbp_shape largest = sbp_largest_shard(shape, mesh, layout);
    return sbp_shape_elements(&largest);
}

sbp_shard sbp_shard_overlap(const sbp_shard *a, const sbp_shard *b)
{
    sbp_shard both = {.shape.dims = a->shape.dims};
    for (int d = 0; d < a->shape.dims; d++) {
        int64_t stop = sbp_min(a->start[d] + a->shape.extent[d], b->start[d] + b->shape.extent[d]);
        both.start[d] = sbp_max(a->start[d], b->start[d]);
        both.shape.extent[d] = sbp_max(0, stop - both.start[d]);
    }
    return both;
}

int64_t sbp_shard_row_length(const sbp_shard *shard)
{
    return shard->shape.dims ? shard->shape.extent[shard->shape.dims - 1] : 1;
}

int64_t sbp_shard_rows(const sbp_shard *shard)
{
    int64_t length = sbp_shard_row_length(shard);
    return length ? sbp_shape_elements(&shard->shape) / length : 0;
}

int64_t sbp_shard_row_offset(const sbp_shard *shard, const sbp_shard *outer, int64_t row)
{
    int64_t offset = 0;
    int64_t stride = 1;
    for (int d = shard->shape.dims - 1; d >= 0; stride *= outer->shape.extent[d--]) {
        int64_t index = shard->start[d] - outer->start[d];
        if (d < shard->shape.dims - 1) {
            index += row % shard->shape.extent[d];
            row /= shard->shape.extent[d];
        }
        offset += index * stride;
    }
    return offset;
}
