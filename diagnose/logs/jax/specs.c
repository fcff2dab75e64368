#include "diagnose/logs/jax/specs.h"

#include <string.h>

void sbp_specs_begin(sbp_incident *out, const sbp_message *m)
{
    out->mesh = (sbp_mesh){0};
    memset((void *)out->axis_name, 0, sizeof out->axis_name);
    memset(out->layout, 0, sizeof out->layout);
    memset(out->order, 0, sizeof out->order);
    if (!sbp_scan_named_mesh(SBP_AFTER(m->text, "Mesh("), out, m->arena) &&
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
    const char *name = NULL;
    if (!sbp_scan_identifier(at, &name, s->arena))
        return false;
    if (strcmp(name, "None") == 0 || strcmp(name, "UNCONSTRAINED") == 0)
        return true;
    int a = 0;
    while (a < SBP_MAX_AXES && names[a] && strcmp(names[a], name) != 0)
        a++;
    if (a == SBP_MAX_AXES || depth == SBP_MAX_AXES || s->layout.on[a] != SBP_BROADCAST)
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
