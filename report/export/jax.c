/* JAX's PartitionSpecs, which list each dimension's mesh axes, outermost first. */
#include <inttypes.h>

#include "report/export/dialect.h"

static sbp_split_objection objection(sbp_arena *arena, sbp_split split)
{
    if (split.extent % split.parts == 0)
        return (sbp_split_objection){0};
    return (sbp_split_objection){
        .text = sbp_print(arena, "JAX refuses to split %" PRId64 " over %d devices", split.extent,
                          split.parts),
        .is_refusal = true};
}

static void write_axes(const sbp_export *e, unsigned axes)
{
    for (int a = 0, index = 0; a < SBP_MAX_AXES; a++)
        if (sbp_has(axes, a))
            sbp_write_tuple_item(e->out, index++, __builtin_popcount(axes),
                                 sbp_print(e->arena, "\"axis%d\"", a));
}

static void write_preamble(const sbp_export *e)
{
    fprintf(
        e->out,
        "#\n"
        "# Dimensions are in PyTorch's order. A Flax kernel is the transpose: reverse its spec.\n"
        "#\n"
        "#     mesh = Mesh(numpy.reshape(jax.devices(), %s, AXIS_NAMES)\n"
        "#     jax.device_put(weight, NamedSharding(mesh, PARAMETERS[name]))\n"
        "from jax.sharding import PartitionSpec as P\n\n",
        e->plan->parallel.stages > 1 ? "(-1, *MESH_SHAPE))[STAGES[name]]" : "MESH_SHAPE)");
    sbp_write_mesh_shape(e);
    fputs("AXIS_NAMES = ", e->out);
    write_axes(e, (1U << e->plan->parallel.mesh.axes) - 1);
    fputc('\n', e->out);
}

static void write_layout(const sbp_export *e, const sbp_sharding *sharding)
{
    fputs("P(", e->out);
    for (int d = 0; d < sharding->shape.dims; d++) {
        unsigned axes = sbp_layout_axes(&sharding->layout, d);
        fputs(d ? ", " : "", e->out);
        if (__builtin_popcount(axes) == 1)
            fprintf(e->out, "\"axis%d\"", __builtin_ctz(axes));
        else if (axes)
            write_axes(e, axes);
        else
            fputs("None", e->out);
    }
    fputc(')', e->out);
}

static void write_member(sbp_json *json, const sbp_sharding *sharding)
{
    sbp_json_open(json, "spec", '[');
    for (int d = 0; d < sharding->shape.dims; d++) {
        if (!sbp_layout_axes(&sharding->layout, d)) {
            sbp_json_string(json, NULL, NULL);
            continue;
        }
        sbp_json_open(json, NULL, '[');
        for (int a = 0; a < sharding->layout.axes; a++)
            if (sharding->layout.on[a] == d)
                sbp_json_string(json, NULL, sbp_text_of("axis%d", a).text);
        sbp_json_close(json, ']');
    }
    sbp_json_close(json, ']');
}

const sbp_dialect sbp_jax_dialect = {
    .name = "jax",
    .objection = objection,
    .write_preamble = write_preamble,
    .write_layout = write_layout,
    .write_member = write_member,
};
