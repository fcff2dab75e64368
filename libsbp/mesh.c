#include "libsbp/mesh.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char *skip_spaces(const char *at)
{
    while (isspace((unsigned char)*at))
        at++;
    return at;
}

/* Reads "4x2", "4,2", "[4, 2]" or "(4,)". Counts all the numbers, and stores those that fit. */
static bool parse_extents(sbp_shape *out, const char *text)
{
    const char *at = skip_spaces(text);
    int close = *at == '(' ? ')' : *at == '[' ? ']' : '\0';
    *out = (sbp_shape){0};
    at = skip_spaces(at + (close != '\0'));
    while (isdigit((unsigned char)*at)) {
        char *end = NULL;
        int64_t value = strtoll(at, &end, 10);
        if (out->dims < SBP_MAX_DIMS)
            out->extent[out->dims] = value;
        out->dims++;
        at = skip_spaces(end);
        if (*at != ',' && tolower((unsigned char)*at) != 'x')
            break;
        bool may_end = close && *at == ',';
        at = skip_spaces(at + 1);
        if (!may_end && !isdigit((unsigned char)*at))
            return false;
    }
    return close ? *at == close && !*skip_spaces(at + 1) : !*at && out->dims > 0;
}

sbp_status sbp_mesh_parse(sbp_mesh *out, const char *text, sbp_error *err)
{
    sbp_shape sizes;
    if (!parse_extents(&sizes, text))
        return SBP_BAD_INPUT(err, "\"%s\" is not a mesh; write it as 4x2 or [4, 2]", text);
    *out = (sbp_mesh){.axes = sizes.dims};
    for (int a = 0; a < sizes.dims && a < SBP_MAX_AXES; a++)
        out->size[a] = (int)sbp_min(sizes.extent[a], SBP_MAX_DEVICES + 1);
    return sbp_mesh_check(out, err);
}

sbp_status sbp_mesh_check(const sbp_mesh *mesh, sbp_error *err)
{
    if (mesh->axes < 1 || mesh->axes > SBP_MAX_AXES)
        return SBP_BAD_INPUT(err, "a mesh has 1 to %d axes, not %d", SBP_MAX_AXES, mesh->axes);
    int64_t devices = 1;
    for (int a = 0; a < mesh->axes; a++) {
        if (mesh->size[a] < 1)
            return SBP_BAD_INPUT(err, "mesh axis %d has size %d; use at least 1", a, mesh->size[a]);
        devices *= mesh->size[a];
        if (devices > SBP_MAX_DEVICES)
            return SBP_BAD_INPUT(err, "a mesh has at most %d devices", SBP_MAX_DEVICES);
    }
    return SBP_OK;
}

int sbp_mesh_devices(const sbp_mesh *mesh)
{
    return sbp_group_size(mesh, ~0U);
}

void sbp_mesh_coordinates(int coordinate[SBP_MAX_AXES], const sbp_mesh *mesh, int rank)
{
    for (int a = mesh->axes - 1; a >= 0; a--) {
        coordinate[a] = rank % mesh->size[a];
        rank /= mesh->size[a];
    }
}

sbp_text sbp_mesh_text(const sbp_mesh *mesh)
{
    sbp_text text = {0};
    for (int a = 0; a < mesh->axes; a++)
        sbp_text_add(&text, "%s%d", a ? "x" : "", mesh->size[a]);
    return text;
}

int sbp_group_size(const sbp_mesh *mesh, unsigned axes)
{
    int size = 1;
    for (int a = 0; a < mesh->axes; a++)
        if (sbp_has(axes, a))
            size *= mesh->size[a];
    return size;
}

int sbp_group_member(const sbp_mesh *mesh, unsigned axes, int rank, int index)
{
    int member = 0;
    for (int a = mesh->axes - 1, stride = 1; a >= 0; stride *= mesh->size[a--]) {
        int size = mesh->size[a];
        member += stride * (sbp_has(axes, a) ? index % size : rank / stride % size);
        if (sbp_has(axes, a))
            index /= size;
    }
    return member;
}

int sbp_group_index(const sbp_mesh *mesh, unsigned axes, int rank)
{
    int coordinate[SBP_MAX_AXES] = {0};
    sbp_mesh_coordinates(coordinate, mesh, rank);
    int index = 0;
    for (int a = 0; a < mesh->axes; a++)
        if (sbp_has(axes, a))
            index = index * mesh->size[a] + coordinate[a];
    return index;
}

int sbp_placement_rank(const sbp_placement *placement, int index)
{
    return placement->ranks ? placement->ranks[index] : index;
}

int sbp_placement_index(const sbp_placement *placement, int rank)
{
    int count = sbp_mesh_devices(&placement->mesh);
    int index = placement->ranks ? 0 : rank;
    while (index < count && sbp_placement_rank(placement, index) != rank)
        index++;
    return index < count ? index : -1;
}

int *sbp_placement_indices(sbp_arena *arena, const sbp_placement *placement, int ranks)
{
    int *indices = memset(SBP_NEW(arena, int, ranks), -1, (size_t)ranks * sizeof(int));
    for (int i = sbp_mesh_devices(&placement->mesh) - 1; i >= 0; i--)
        indices[sbp_placement_rank(placement, i)] = i;
    return indices;
}

bool sbp_placement_equal(const sbp_placement *a, const sbp_placement *b)
{
    bool equal = a->mesh.axes == b->mesh.axes &&
                 memcmp(a->mesh.size, b->mesh.size, (size_t)a->mesh.axes * sizeof(int)) == 0;
    for (int i = sbp_mesh_devices(&a->mesh) - 1; equal && i >= 0; i--)
        equal = sbp_placement_rank(a, i) == sbp_placement_rank(b, i);
    return equal;
}

sbp_status sbp_shape_parse(sbp_shape *out, const char *text, sbp_error *err)
{
    if (!parse_extents(out, text))
        return SBP_BAD_INPUT(err, "\"%s\" is not a shape; write it as 64,512,768", text);
    return sbp_shape_check(out, err);
}

sbp_status sbp_shape_check(const sbp_shape *shape, sbp_error *err)
{
    if (shape->dims < 0 || shape->dims > SBP_MAX_DIMS)
        return SBP_BAD_INPUT(err, "a tensor has at most %d dimensions, not %d", SBP_MAX_DIMS,
                             shape->dims);
    int64_t elements = 1;
    for (int d = 0; d < shape->dims; d++) {
        if (shape->extent[d] < 1)
            return SBP_BAD_INPUT(err, "shape %s is empty; every extent must be at least 1",
                                 sbp_shape_text(shape).text);
        if (__builtin_mul_overflow(elements, shape->extent[d], &elements) ||
            elements > SBP_MAX_ELEMENTS)
            return SBP_BAD_INPUT(err, "shape %s is too large; a tensor has at most 2^48 elements",
                                 sbp_shape_text(shape).text);
    }
    return SBP_OK;
}

int64_t sbp_shape_elements(const sbp_shape *shape)
{
    int64_t elements = 1;
    for (int d = 0; d < shape->dims; d++)
        elements *= shape->extent[d];
    return elements;
}

bool sbp_shape_equal(const sbp_shape *a, const sbp_shape *b)
{
    return a->dims == b->dims &&
           memcmp(a->extent, b->extent, (size_t)a->dims * sizeof *a->extent) == 0;
}

sbp_text sbp_shape_text(const sbp_shape *shape)
{
    sbp_text text = {"("};
    for (int d = 0; d < shape->dims; d++)
        sbp_text_add(&text, "%s%" PRId64, d ? "," : "", shape->extent[d]);
    sbp_text_add(&text, ")");
    return text;
}
