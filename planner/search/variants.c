#include "planner/search/variants.h"

#include "planner/reshard/router.h"

/* Makes two axes of one, whose inner has so many devices. Both keep its roles. */
static void split_axis(sbp_variant *v, int axis, int inner)
{
    sbp_axis_roles *roles = &v->axes;
    unsigned *const sets[] = {&roles->tensor, &roles->context, &roles->experts,
                              &roles->expert_tensor};
    unsigned bit = sbp_axis_bit(&v->mesh, axis);
    for (int s = 0; s < SBP_COUNT(sets); s++)
        *sets[s] = (*sets[s] & (2 * bit - 1)) | (*sets[s] & ~(bit - 1)) << 1;
    for (int a = v->mesh.axes++; a > axis; a--)
        v->mesh.size[a] = v->mesh.size[a - 1];
    v->mesh.size[axis] /= inner;
    v->mesh.size[axis + 1] = inner;
}

/* Gives the innermost axes that have so many devices. */
static bool find_inner(unsigned *out, sbp_variant *v, int64_t devices, bool may_split)
{
    int count = 0;
    for (; devices > 1; count++) {
        int axis = v->mesh.axes - 1 - count;
        int size = axis < 0 ? 0 : v->mesh.size[axis];
        if (size > devices && size % devices == 0 && may_split && v->mesh.axes < SBP_MAX_AXES) {
            size = (int)devices;
            split_axis(v, axis, size);
        }
        if (!size || devices % size != 0)
            return false;
        devices /= size;
    }
    *out = (1U << count) - 1;
    return true;
}

bool sbp_variant_of(sbp_variant *out, sbp_mesh mesh, bool may_split, sbp_degrees degrees)
{
    sbp_axis_roles *axes = &out->axes;
    int64_t model = (int64_t)degrees.tensor * degrees.context;
    unsigned inner = 0;
    *out = (sbp_variant){.mesh = mesh};
    if (!find_inner(&inner, out, degrees.tensor, may_split))
        return false;
    axes->tensor = inner;
    if (!find_inner(&inner, out, model, may_split))
        return false;
    axes->context = inner & ~axes->tensor;
    if (!find_inner(&inner, out, degrees.expert_tensor, may_split))
        return false;
    axes->expert_tensor = inner;
    if (!find_inner(&inner, out, (int64_t)degrees.expert_tensor * degrees.experts, may_split))
        return false;
    axes->experts = inner & ~axes->expert_tensor;
    if (!find_inner(&inner, out, model * degrees.shard, may_split))
        return false;
    if (degrees.shard < degrees.data)
        axes->replicas = ((1U << out->mesh.axes) - 1) & ~inner;
    return sbp_mesh_split_axes(&out->mesh) <= SBP_MAX_PLANNED_AXES;
}
