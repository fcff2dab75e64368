#include "diagnose/logs/case.h"

#include <string.h>

void sbp_case_note(sbp_case *c, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    const char *note = sbp_vprint(c->arena, format, args);
    va_end(args);
    for (int i = 0; i < c->finding->notes.count; i++)
        if (strcmp(c->finding->notes.at[i], note) == 0)
            return;
    *SBP_PUSH(c->arena, c->finding->notes) = note;
}

void sbp_case_cause(sbp_case *c, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    c->finding->cause = sbp_vprint(c->arena, format, args);
    va_end(args);
}

sbp_fix *sbp_case_fix(sbp_case *c, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    const char *text = sbp_vprint(c->arena, format, args);
    va_end(args);
    sbp_fix *fix = SBP_PUSH(c->arena, c->finding->fixes);
    *fix = (sbp_fix){.text = text, .traffic_bytes = -1};
    return fix;
}

void sbp_case_ask(sbp_case *c, const char *what)
{
    const sbp_mismatch *mismatch = &c->incident->mismatch;
    const char *flags = c->mesh.axes ? "" : "--mesh";
    const char *names = "";
    for (int i = 0; i < mismatch->inputs.count; i++)
        names = sbp_join(c->scratch, names, ", ", mismatch->inputs.at[i].name);
    if (!c->shapes)
        flags = sbp_join(c->scratch, flags, " and ",
                         mismatch->inputs.count > 1 && !c->has_one_shape
                             ? sbp_print(c->scratch, "a --shape for each of %s", names)
                             : "--shape");
    if (*flags && c->incident->axis_name[0] && !c->mesh.axes)
        sbp_case_note(c, "the log lacks the sizes of %s: give them as --mesh, in that order, %s",
                      sbp_case_axes_text(c, (1U << c->incident->layout[0].axes) - 1), what);
    else if (*flags)
        sbp_case_note(c, "the log lacks %s: give %s %s",
                      c->shapes      ? "the mesh"
                      : c->mesh.axes ? "the shapes"
                                     : "the mesh and the shapes",
                      flags, what);
}

bool sbp_case_differs(const sbp_case *c, const sbp_layout *a, const sbp_layout *b, int axis)
{
    return a->on[axis] != b->on[axis] && (c->mesh.axes != a->axes || c->mesh.size[axis] > 1);
}

const char *sbp_case_axes_text(const sbp_case *c, unsigned axes)
{
    const char *list = "";
    for (int a = 0; a < SBP_MAX_AXES; a++) {
        const char *name = c->incident->axis_name[a];
        if (sbp_has(axes, a))
            list = sbp_join(c->scratch, list, axes >> (a + 1) ? ", " : " and ",
                            name ? sbp_print(c->scratch, "'%s'", name)
                                 : sbp_print(c->scratch, "%d", a));
    }
    bool is_one = __builtin_popcount(axes) == 1;
    return sbp_print(c->scratch, "%s %s", is_one ? c->dialect->axis : c->dialect->axes, list);
}

const char *sbp_case_layout_text(const sbp_case *c, const sbp_layout *layout)
{
    return c->dialect->layout(c, layout, &c->incident->order[0]);
}

int64_t sbp_case_ways(const sbp_case *c, const sbp_layout *layout, int dim)
{
    bool is_known = layout->axes && layout->axes == c->mesh.axes;
    return is_known ? sbp_group_size(&c->mesh, sbp_layout_axes(layout, dim)) : 0;
}

bool sbp_has_empty_shard(const sbp_shape *shape, const sbp_mesh *mesh, const sbp_layout *layout)
{
    sbp_shard last = sbp_shard_of(shape, mesh, layout, sbp_mesh_devices(mesh) - 1);
    return sbp_shape_elements(&last.shape) == 0;
}

bool sbp_split_is_allowed(sbp_split_rule rule, const sbp_shape *shape, const sbp_mesh *mesh,
                          const sbp_layout *layout)
{
    bool must_be_even = rule == SBP_SPLITS_EVEN || mesh->axes > 1;
    for (int d = 0; d < shape->dims && rule != SBP_SPLITS_ANY; d++) {
        int ways = sbp_group_size(mesh, sbp_layout_axes(layout, d));
        if (shape->extent[d] < ways || (must_be_even && shape->extent[d] % ways))
            return false;
    }
    return true;
}

sbp_layout sbp_layout_with(sbp_layout layout, unsigned axes, int state)
{
    for (int a = 0; a < layout.axes; a++)
        if (sbp_has(axes, a))
            layout.on[a] = state;
    return layout;
}

sbp_layout sbp_layout_everywhere(int axes, int state)
{
    return sbp_layout_with((sbp_layout){.axes = axes}, ~0U, state);
}
