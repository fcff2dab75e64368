/* OneFlow's placements and sbp. It splits as we do, and has no empty shards. */
#include <inttypes.h>

#include "report/export/dialect.h"

static sbp_split_objection objection(sbp_arena *arena, sbp_split split)
{
    if (split.extent < split.parts)
        return (sbp_split_objection){
            .text = sbp_print(arena, "OneFlow refuses to split %" PRId64 " over %d devices",
                              split.extent, split.parts),
            .is_refusal = true};
    if (split.mesh->axes == 1 || split.extent % split.parts == 0)
        return (sbp_split_objection){0};
    const char *text = sbp_print(arena,
                                 "OneFlow's nn.Graph aborts on %" PRId64
                                 " split over %d devices, on a mesh of several axes",
                                 split.extent, split.parts);
    return (sbp_split_objection){.text = text, .is_refusal = true};
}

static sbp_text sbp_of(int state)
{
    return sbp_text_of(sbp_is_split(state) ? "flow.sbp.split(%d)" : "flow.sbp.broadcast", state);
}

static void write_preamble(const sbp_export *e)
{
    const sbp_parallel *parallel = &e->plan->parallel;
    fprintf(
        e->out,
        "#\n"
        "# to_global() takes a local tensor for its rank's shard, so broadcast a whole one first.\n"
        "#\n"
        "#     whole = weight.to_global(placement=PLACEMENTS[%s], sbp=BROADCAST)\n"
        "#     whole.to_global(sbp=PARAMETERS[name])\n"
        "import numpy\nimport oneflow as flow\n\n",
        parallel->stages > 1 ? "STAGES[name]" : "0");
    sbp_write_mesh_shape(e);
    fprintf(e->out,
            "RANKS = numpy.arange(%d).reshape(%d, *MESH_SHAPE).tolist()  # of each stage\n"
            "PLACEMENTS = [flow.placement(\"%s\", ranks=ranks) for ranks in RANKS]\n"
            "BROADCAST = (flow.sbp.broadcast,) * len(MESH_SHAPE)\n",
            parallel->stages * sbp_mesh_devices(&parallel->mesh), parallel->stages,
            sbp_device_kind(e));
}

static void write_layout(const sbp_export *e, const sbp_sharding *sharding)
{
    const sbp_layout *layout = &sharding->layout;
    for (int a = 0; a < layout->axes; a++)
        sbp_write_tuple_item(e->out, a, layout->axes, sbp_of(layout->on[a]).text);
}

static void write_member(sbp_json *json, const sbp_sharding *sharding)
{
    sbp_json_open(json, "sbp", '[');
    for (int a = 0; a < sharding->layout.axes; a++)
        sbp_json_string(json, NULL, sbp_of(sharding->layout.on[a]).text + sizeof "flow.sbp");
    sbp_json_close(json, ']');
}

const sbp_dialect sbp_oneflow_dialect = {
    .name = "oneflow",
    .objection = objection,
    .places_stages = true,
    .write_preamble = write_preamble,
    .write_layout = write_layout,
    .write_member = write_member,
};
