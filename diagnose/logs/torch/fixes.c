/* Fixes, as DTensor's calls. */
#include <inttypes.h>

#include "diagnose/logs/case.h"

static const char *layout_text(const sbp_case *c, const sbp_layout *layout,
                               const sbp_spec_order *order)
{
    (void)order;
    const char *list = "";
    for (int a = 0; a < layout->axes; a++) {
        int state = layout->on[a];
        const char *whole = state == SBP_BROADCAST ? "Replicate()" : "Partial()";
        list = sbp_join(c->scratch, list, ", ",
                        sbp_is_split(state) ? sbp_print(c->scratch, "Shard(%d)", state) : whole);
    }
    return sbp_print(c->arena, "[%s]", list);
}

static const char *reshard(const sbp_case *c, const char *tensor, const sbp_layout *layout,
                           const sbp_spec_order *order)
{
    return sbp_print(c->arena, "%s = %s.redistribute(placements=%s)", tensor, tensor,
                     layout_text(c, layout, order));
}

static const char *declare(const sbp_case *c, const sbp_layout *layout)
{
    return sbp_print(c->arena, "placements = %s", layout_text(c, layout, NULL));
}

/* A mesh of one dimension may be a slice of a larger one, so it is sliced from the whole job. */
static const char *resize(const sbp_case *c, const sbp_mesh *mesh, int axis, int64_t ways)
{
    const sbp_incident *in = c->incident;
    const char *device = in->device ? in->device : "cuda";
    if (!mesh) {
        const char *name = in->axis_name[axis] ? in->axis_name[axis] : "tp";
        return sbp_print(c->arena,
                         "mesh = init_device_mesh(\"%s\", (dist.get_world_size() // %" PRId64
                         ", %" PRId64 "), mesh_dim_names=(\"%s\", \"%s\"))[\"%s\"]",
                         device, ways, ways, strcmp(name, "dp") == 0 ? "replica" : "dp", name,
                         name);
    }
    const char *sizes = "";
    const char *names = "";
    for (int a = 0; a < mesh->axes; a++) {
        sizes = sbp_join(c->scratch, sizes, ", ", sbp_print(c->scratch, "%d", mesh->size[a]));
        if (in->axis_name[a])
            names = sbp_join(c->scratch, names, ", ",
                             sbp_print(c->scratch, "\"%s\"", in->axis_name[a]));
    }
    return sbp_print(c->arena, "mesh = init_device_mesh(\"%s\", (%s)%s)", device, sizes,
                     *names ? sbp_print(c->scratch, ", mesh_dim_names=(%s)", names) : "");
}

const sbp_log_dialect sbp_torch_log = {
    .name = "torch",
    .title = "DTensor",
    .axis = "mesh dimension",
    .axes = "mesh dimensions",
    .splits = SBP_SPLITS_ANY,
    .layout = layout_text,
    .reshard = reshard,
    .declare = declare,
    .resize = resize,
    .replicate = "x = x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)"};
