/* OneFlow's placements and sbp. It splits as we do, and has no empty shards. */
#include <inttypes.h>

#include "formats/export/dialect.h"

static const char *objection(sbp_arena *arena, sbp_split split)
{
    if (split.extent >= split.parts && (split.mesh->axes == 1 || split.extent % split.parts == 0))
        return NULL;
    return sbp_print(arena, "OneFlow %s to split %" PRId64 " over %d devices%s",
                     split.extent < split.parts ? "refuses" : "before 0.9 refuses", split.extent,
                     split.parts,
                     split.extent < split.parts ? ", which leaves some empty; pin another layout"
                                                : " on a mesh of several axes");
}

static sbp_text sbp_of(int state)
{
    sbp_text text = {0};
    sbp_text_add(&text, sbp_is_split(state) ? "flow.sbp.split(%d)" : "flow.sbp.broadcast", state);
    return text;
}

static void write_preamble(const sbp_export *e)
{
    const sbp_frame *frame = &e->plan->frame;
    bool is_cpu = sbp_path_ends_with(sbp_saved_plan_text(e->plan, "cluster", "device"), "cpu");
    fprintf(e->out,
            "#\n"
            "#     weight.to_global(placement=PLACEMENTS[%s], sbp=PARAMETERS[name])\n"
            "import numpy\nimport oneflow as flow\n\n",
            frame->stages > 1 ? "STAGES[name]" : "0");
    sbp_write_mesh_shape(e);
    fprintf(e->out,
            "RANKS = numpy.arange(%d).reshape(%d, *MESH_SHAPE).tolist()  # of each stage\n"
            "PLACEMENTS = [flow.placement(\"%s\", ranks=ranks) for ranks in RANKS]\n",
            frame->stages * sbp_mesh_devices(&frame->mesh), frame->stages, is_cpu ? "cpu" : "cuda");
}

static void write_layout(const sbp_export *e, const sbp_saved_tensor *tensor)
{
    const sbp_layout *layout = tensor->layout;
    for (int a = 0; a < layout->axes; a++)
        sbp_write_tuple_item(e->out, a, layout->axes, sbp_of(layout->on[a]).text);
}

static void write_member(sbp_json *json, const sbp_saved_tensor *tensor)
{
    sbp_json_open(json, "sbp", '[');
    for (int a = 0; a < tensor->layout->axes; a++)
        sbp_json_string(json, NULL, sbp_of(tensor->layout->on[a]).text + sizeof "flow.sbp");
    sbp_json_close(json, ']');
}

const sbp_framework sbp_export_oneflow =
    SBP_DIALECT("oneflow", objection, true, write_preamble, write_layout, write_member);
