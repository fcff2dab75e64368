/* DTensor's placements. It nests splits as we do, and cuts each as torch.chunk does. */
#include <inttypes.h>

#include "report/export/dialect.h"

static sbp_split_objection objection(sbp_arena *arena, sbp_split split)
{
    int64_t small = split.extent / split.parts;
    int64_t large = split.extent % split.parts;
    if (!small || !large || large == split.parts - 1)
        return (sbp_split_objection){0};
    int64_t full = split.extent / (small + 1);
    const char *text =
        sbp_print(arena,
                  "DTensor cuts %" PRId64 " over %d devices otherwise: %" PRId64 " get %" PRId64
                  " and the others share %" PRId64 ", where the plan gives %" PRId64
                  " of them %" PRId64 " and each other %" PRId64,
                  split.extent, split.parts, full, small + 1, split.extent % (small + 1), large,
                  small + 1, small);
    return (sbp_split_objection){.text = text};
}

static sbp_text placement_text(int state)
{
    return sbp_text_of(sbp_is_split(state) ? "Shard(%d)" : "Replicate()", state);
}

static void write_preamble(const sbp_export *e)
{
    const sbp_parallel *parallel = &e->plan->parallel;
    if (parallel->stages > 1)
        fprintf(e->out,
                "#\n#     ranks = torch.arange(%d).reshape(%d, *MESH_SHAPE)\n"
                "#     meshes = [DeviceMesh(\"%s\", own) for own in ranks]\n"
                "#     distribute_tensor(weight, meshes[STAGES[name]], PARAMETERS[name])\n",
                parallel->stages * sbp_mesh_devices(&parallel->mesh), parallel->stages,
                sbp_device_kind(e));
    else
        fprintf(e->out,
                "#\n#     mesh = init_device_mesh(\"%s\", MESH_SHAPE)\n"
                "#     distribute_tensor(weight, mesh, PARAMETERS[name])\n",
                sbp_device_kind(e));
    fputs("from torch.distributed.tensor import Replicate, Shard\n\n", e->out);
    sbp_write_mesh_shape(e);
}

static void write_layout(const sbp_export *e, const sbp_sharding *sharding)
{
    const sbp_layout *layout = &sharding->layout;
    for (int a = 0; a < layout->axes; a++)
        sbp_write_tuple_item(e->out, a, layout->axes, placement_text(layout->on[a]).text);
}

static void write_member(sbp_json *json, const sbp_sharding *sharding)
{
    sbp_json_open(json, "placements", '[');
    for (int a = 0; a < sharding->layout.axes; a++)
        sbp_json_string(json, NULL, placement_text(sharding->layout.on[a]).text);
    sbp_json_close(json, ']');
}

const sbp_dialect sbp_torch_dialect = {
    .name = "torch",
    .objection = objection,
    .write_preamble = write_preamble,
    .write_layout = write_layout,
    .write_member = write_member,
};
