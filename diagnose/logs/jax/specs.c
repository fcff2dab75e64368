#include "diagnose/logs/jax/specs.h"

#include <string.h>

void sbp_specs_begin(sbp_incident *out, const sbp_message *m)
{
    out->mesh = (sbp_mesh){0};
    out->idle_axes = NULL;
    memset((void *)out->axis_name, 0, sizeof out->axis_name);
    memset(out->layout, 0, sizeof out->layout);
    memset(out->order, 0, sizeof out->order);
    if (!sbp_scan_named_mesh(SBP_AFTER(m->text, "Mesh("), out, m->arena) &&
        !sbp_scan_named_mesh(SBP_AFTER(m->text, "mesh={"), out, m->arena) &&
        !sbp_scan_named_mesh(SBP_AFTER(m->text, "{mesh["), out, m->arena))
        sbp_scan_named_mesh(SBP_AT(m->last_mesh), out, m->arena);
}

void sbp_specs_end(sbp_incident *out)
{
    int axes = 0;
    while (axes < SBP_MAX_AXES && out->axis_name[axes])
        axes++;
    if (axes != out->mesh.axes)
        out->mesh = (sbp_mesh){0};
    for (sbp_layout *layout = out->layout; layout < out->layout + 2; layout++) {
        layout->axes = layout->axes ? axes : 0;
        for (int a = layout->axes; a < SBP_MAX_AXES; a++)
            layout->on[a] = 0;
    }
}

/* A spec while it is read. */
typedef struct {
    sbp_incident *incident;
    sbp_arena *arena;
    sbp_layout layout;
    sbp_spec_order order;
} spec_reader;

static spec_reader start_spec(sbp_incident *incident, sbp_arena *arena)
{
    spec_reader s = {.incident = incident, .arena = arena, .layout.axes = SBP_MAX_AXES};
    for (int a = 0; a < SBP_MAX_AXES; a++)
        s.layout.on[a] = SBP_BROADCAST;
    return s;
}

static bool scan_axis(const char **at, spec_reader *s, int depth)
{
    const char **names = s->incident->axis_name;
    const char *idle = s->incident->idle_axes;
    const char *name = NULL;
    if (!sbp_scan_identifier(at, &name, s->arena))
        return false;
    if (strcmp(name, "None") == 0 || strcmp(name, "UNCONSTRAINED") == 0 ||
        (idle && strstr(idle, sbp_print(s->arena, " %s ", name))))
        return true;
    int a = 0;
    while (a < SBP_MAX_AXES && names[a] && strcmp(names[a], name) != 0)
        a++;
    if (a == SBP_MAX_AXES || depth >= SBP_MAX_AXES || s->layout.on[a] != SBP_BROADCAST)
        return false;
    names[a] = name;
    s->layout.on[a] = s->order.dims;
    s->order.depth[a] = depth;
    return true;
}

/* The axes of the next dimension: one, or any number in brackets. */
static bool scan_entry(const char **at, spec_reader *s)
{
    if (!sbp_scan_word(at, "(") && !sbp_scan_word(at, "{"))
        return scan_axis(at, s, 0);
    for (int depth = 0; !sbp_scan_word(at, ")") && !sbp_scan_word(at, "}"); depth++) {
        if (!scan_axis(at, s, depth))
            return false;
        sbp_scan_word(at, ",");
    }
    return true;
}

static bool finish_spec(const spec_reader *s, int side)
{
    s->incident->layout[side] = s->layout;
    s->incident->order[side] = s->order;
    return true;
}

bool sbp_scan_spec(const char **at, sbp_incident *out, int side, sbp_arena *arena)
{
    spec_reader s = start_spec(out, arena);
    const char *next = *at;
    if (!sbp_scan_word(&next, "PartitionSpec"))
        sbp_scan_word(&next, "P");
    if (!sbp_scan_word(&next, "(") && !sbp_scan_word(&next, "["))
        return false;
    for (; !sbp_scan_word(&next, ")") && !sbp_scan_word(&next, "]"); s.order.dims++) {
        if (s.order.dims == SBP_MAX_DIMS || !scan_entry(&next, &s))
            return false;
        sbp_scan_word(&next, ",");
    }
    *at = next;
    return finish_spec(&s, side);
}

bool sbp_scan_array_type(const char **at, sbp_incident *out, int side, sbp_arena *arena)
{
    spec_reader s = start_spec(out, arena);
    const char *next = *at;
    const sbp_dtype *dtype = NULL;
    sbp_shape shape = {0};
    sbp_scan_word(&next, "ShapedArray(");
    if (!sbp_scan_dtype(&next, &dtype) || !sbp_scan_word(&next, "["))
        return false;
    for (; !sbp_scan_word(&next, "]"); s.order.dims++) {
        if (shape.dims == SBP_MAX_DIMS || !sbp_scan_size(&next, &shape.extent[shape.dims++]) ||
            (sbp_scan_word(&next, "@") && !scan_entry(&next, &s)))
            return false;
        sbp_scan_word(&next, ",");
    }
    if (sbp_shape_check(&shape, NULL) != SBP_OK)
        return false;
    s.order.may_be_promoted = shape.dims && shape.extent[0] == 1;
    if (side) {
        out->other_shape = shape;
    } else {
        out->shape = shape;
        out->dtype = dtype;
    }
    *at = next;
    return finish_spec(&s, side);
}

typedef struct {
    const char *at, *name, *other;
    int kept;
    sbp_arena *arena;
} respelling;

/* Gives "" for no axis, and NULL if it cannot be read. */
static const char *respell_axis(respelling *s)
{
    const char *name = NULL;
    if (!sbp_scan_identifier(&s->at, &name, s->arena))
        return NULL;
    if (s->name && strcmp(name, s->name) == 0 && s->kept-- <= 0) {
        name = s->other;
        s->other = NULL;
    }
    if (!name || strcmp(name, "None") == 0)
        return "";
    return strcmp(name, "UNCONSTRAINED") == 0 ? "P.UNCONSTRAINED"
                                              : sbp_print(s->arena, "\"%s\"", name);
}

static const char *respell_entry(respelling *s)
{
    if (!sbp_scan_word(&s->at, "("))
        return respell_axis(s);
    const char *list = "";
    for (int count = 0; !sbp_scan_word(&s->at, ")"); count++, sbp_scan_word(&s->at, ",")) {
        const char *axis = count < SBP_MAX_AXES ? respell_axis(s) : NULL;
        if (!axis)
            return NULL;
        list = *axis ? sbp_join(s->arena, list, ", ", axis) : list;
    }
    return strchr(list, ',') ? sbp_print(s->arena, "(%s)", list) : list;
}

const char *sbp_respell_spec(const char *at, const char *name, int kept, const char *other,
                             sbp_arena *arena)
{
    respelling s = {.at = at, .name = name, .other = other, .kept = kept, .arena = arena};
    if (!sbp_scan_word(&s.at, "PartitionSpec(") && !sbp_scan_word(&s.at, "P("))
        return NULL;
    const char *list = "";
    for (int dims = 0; !sbp_scan_word(&s.at, ")"); dims++, sbp_scan_word(&s.at, ",")) {
        const char *entry = dims < SBP_MAX_DIMS ? respell_entry(&s) : NULL;
        if (!entry)
            return NULL;
        list = sbp_join(arena, list, ", ", *entry ? entry : "None");
    }
    return sbp_print(arena, "P(%s)", list);
}
