/* Fixes, as JAX's calls. */
#include <inttypes.h>

#include "diagnose/logs/case.h"

static const char *axis_code(const sbp_case *c, int axis)
{
    const char *name = c->incident->axis_name[axis];
    return name ? sbp_print(c->scratch, "\"%s\"", name) : sbp_print(c->scratch, "\"axis%d\"", axis);
}

static const char *entry(const sbp_case *c, const sbp_layout *layout, const sbp_spec_order *order,
                         int dim)
{
    unsigned axes = sbp_layout_axes(layout, dim);
    const char *list = "";
    for (int depth = 0; depth < SBP_MAX_AXES; depth++)
        for (int a = 0; a < layout->axes; a++)
            if (sbp_has(axes, a) && order->depth[a] == depth)
                list = sbp_join(c->scratch, list, ", ", axis_code(c, a));
    if (__builtin_popcount(axes) > 1)
        return sbp_print(c->scratch, "(%s)", list);
    return axes ? list : "None";
}

static const char *entries(const sbp_case *c, const sbp_layout *layout, const sbp_spec_order *order)
{
    const char *list = "";
    for (int d = 0; d < sbp_max(order->dims, sbp_layout_dims(layout)); d++)
        list = sbp_join(c->scratch, list, ", ", entry(c, layout, order, d));
    return list;
}

static const char *spec(const sbp_case *c, const sbp_layout *layout, const sbp_spec_order *order)
{
    return sbp_print(c->arena, "P(%s)", entries(c, layout, order));
}

static const char *reshard(const sbp_case *c, const char *tensor, const sbp_layout *layout,
                           const sbp_spec_order *order)
{
    const char *target = spec(c, layout, order);
    if (order->may_be_promoted && order->dims > 1 && !sbp_layout_axes(layout, 0))
        target = sbp_print(c->scratch, "P(*[%s][-%s.ndim:])", entries(c, layout, order), tensor);
    return sbp_print(c->arena, "%s = jax.sharding.reshard(%s, %s)", tensor, tensor, target);
}

static const char *constrain(const sbp_case *c, const char *tensor, const sbp_layout *layout,
                             const sbp_spec_order *order)
{
    return sbp_print(c->arena, "%s = jax.lax.with_sharding_constraint(%s, NamedSharding(%s, %s))",
                     tensor, tensor, c->incident->axis_name[0] ? "mesh" : "grid",
                     spec(c, layout, order));
}

/* The mesh that the log's device lists give may be coarser than the user's. */
static const char *name_axes(const sbp_case *c)
{
    const char *names = "";
    for (int a = 0; a < c->mesh.axes; a++)
        names = sbp_join(c->scratch, names, ", ", axis_code(c, a));
    sbp_shape sizes = {.dims = c->mesh.axes};
    for (int a = 0; a < c->mesh.axes; a++)
        sizes.extent[a] = c->mesh.size[a];
    return sbp_print(c->arena, "grid = jax.sharding.Mesh(mesh.devices.reshape%s, [%s])",
                     sbp_shape_text(&sizes).text, names);
}

static const char *declare(const sbp_case *c, const sbp_layout *layout)
{
    return sbp_print(c->arena, "spec = %s", spec(c, layout, &c->incident->order[0]));
}

static const char *pad(const sbp_case *c, const sbp_shape *from, const sbp_shape *to)
{
    const char *amounts = "";
    for (int d = 0; d < from->dims; d++)
        amounts =
            sbp_join(c->scratch, amounts, ", ",
                     sbp_print(c->scratch, "(0, %" PRId64 ")", to->extent[d] - from->extent[d]));
    return sbp_print(c->arena, "x = jnp.pad(x, [%s])", amounts);
}

static const char *resize(const sbp_case *c, const sbp_mesh *mesh, int axis, int64_t ways)
{
    const sbp_incident *in = c->incident;
    const char *sizes = "";
    const char *names = "";
    if (in->idle_axes) /* such a mesh comes from a config */
        return NULL;
    if (mesh) {
        for (int a = 0; a < mesh->axes; a++) {
            sizes = sbp_join(c->scratch, sizes, ", ", sbp_print(c->scratch, "%d", mesh->size[a]));
            names = sbp_join(c->scratch, names, ", ", axis_code(c, a));
        }
    } else {
        bool is_data = in->axis_name[axis] && strcmp(in->axis_name[axis], "data") == 0;
        const char *fresh = is_data ? "\"replica\"" : "\"data\"";
        sizes = sbp_print(c->scratch, "jax.device_count() // %" PRId64 ", %" PRId64, ways, ways);
        names =
            sbp_print(c->scratch, "%s, %s", in->layout[0].axes == 2 ? axis_code(c, !axis) : fresh,
                      axis_code(c, axis));
    }
    return sbp_print(c->arena, "mesh = jax.make_mesh((%s), (%s), mesh.axis_types%s)", sizes, names,
                     mesh ? "" : "[:1] * 2");
}

const sbp_log_dialect sbp_jax_log = {.name = "jax",
                                     .title = "JAX",
                                     .axis = "mesh axis",
                                     .axes = "mesh axes",
                                     .splits = SBP_SPLITS_EVEN,
                                     .layout = spec,
                                     .reshard = reshard,
                                     .declare = declare,
                                     .pad = pad,
                                     .resize = resize,
                                     .replicate =
                                         "x = jax.device_put(x, NamedSharding(mesh, P()))"};

const sbp_log_dialect sbp_xla_log = {.name = "xla",
                                     .title = "XLA",
                                     .axis = "mesh axis",
                                     .axes = "mesh axes",
                                     .splits = SBP_SPLITS_ANY,
                                     .layout = spec,
                                     .reshard = constrain,
                                     .name_axes = name_axes};
