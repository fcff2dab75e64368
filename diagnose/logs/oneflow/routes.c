/* A reshard that OneFlow lacks, and the ways around it. */
#include <string.h>

#include "diagnose/logs/oneflow/oneflow.h"

/* Up to three calls: to one state on every axis, to the target's devices, to its layout. */
typedef struct {
    sbp_traffic total;
    const char *code, *stops;
    int calls;
} detour;

static const detour no_calls = {.total.is_measured = true, .code = "", .stops = ""};

static void add_call(detour *d, sbp_case *c, const sbp_layout *from, const sbp_layout *to,
                     const sbp_placement *ends, const char *placement)
{
    if (!placement && sbp_layout_equal(from, to))
        return;
    sbp_traffic one = from->axes == to->axes || ends
                          ? sbp_case_traffic(c, c->shapes, from, to, ends)
                          : (sbp_traffic){.how = ""};
    d->total.bytes += one.bytes;
    d->total.is_measured &= one.is_measured;
    d->code = sbp_join(c->arena, d->code, "\n", sbp_to_global(c->arena, "x", placement, to));
    d->stops = sbp_join(c->scratch, d->stops, "; then ",
                        sbp_print(c->scratch, "to %s%s%s%s", sbp_layout_text(to).text,
                                  placement ? " on the new placement" : "", *one.how ? " by " : "",
                                  one.how));
    d->calls++;
}

/* A layout that is the same on every axis is a 1-D one to OneFlow, and it has all 1-D reshards. */
static detour go_through(sbp_case *c, int state)
{
    const sbp_layout *layout = c->incident->layout;
    const sbp_logged_placement *logged = c->incident->placement;
    const sbp_placement at[2] = {logged[0].placement, logged[1].placement};
    bool is_placed = at[0].mesh.axes == layout[0].axes && at[1].mesh.axes == layout[1].axes;
    bool crosses =
        layout[0].axes != layout[1].axes ||
        (logged[0].code && logged[1].code && strcmp(logged[0].code, logged[1].code) != 0);
    sbp_layout middle[2] = {sbp_layout_everywhere(layout[0].axes, state),
                            sbp_layout_everywhere(layout[1].axes, state)};
    detour d = no_calls;
    add_call(&d, c, &layout[0], &middle[0], is_placed ? (sbp_placement[]){at[0], at[0]} : NULL,
             NULL);
    if (crosses)
        add_call(&d, c, &middle[0], &middle[1], is_placed ? at : NULL,
                 logged[1].code ? logged[1].code : "placement");
    add_call(&d, c, &middle[1], &layout[1], is_placed ? (sbp_placement[]){at[1], at[1]} : NULL,
             NULL);
    return d;
}

static bool splits_evenly(const sbp_case *c, int dim)
{
    int64_t extent = c->shapes->extent[dim];
    return c->mesh.axes && extent % sbp_mesh_devices(&c->mesh) == 0 &&
           extent % sbp_mesh_devices(&c->incident->placement[1].placement.mesh) == 0;
}

static void offer_detour(sbp_case *c, const detour *d)
{
    sbp_fix *fix =
        sbp_case_fix(c, "go %s; in all with %s", d->stops, sbp_traffic_text(c, d->total));
    fix->code = d->code;
    fix->traffic_bytes = d->total.is_measured ? d->total.bytes : -1;
}

/* For a reshard that starts or ends whole. Splits are made from the first axis, and undone from the
 * last. */
static void offer_axis_by_axis(sbp_case *c)
{
    const sbp_layout *ends = c->incident->layout;
    sbp_layout whole = sbp_layout_everywhere(ends[0].axes, SBP_BROADCAST);
    sbp_layout at = ends[0];
    detour d = no_calls;
    for (int i = 0; i < at.axes && at.axes == ends[1].axes; i++) {
        int axis = sbp_layout_equal(&ends[0], &whole) ? i : at.axes - 1 - i;
        sbp_layout next = at;
        next.on[axis] = ends[1].on[axis];
        add_call(&d, c, &at, &next, NULL, NULL);
        at = next;
    }
    if (d.calls > 1)
        offer_detour(c, &d);
    else
        sbp_case_note(c, "this is one step already, so make each split size a multiple of its "
                         "devices, or use a later OneFlow");
}

void sbp_diagnose_no_route(sbp_case *c)
{
    const sbp_layout *layout = c->incident->layout;
    if (!layout[0].axes || !layout[1].axes) {
        c->finding->cause = "OneFlow has no reshard between two layouts, which are cut off here";
        sbp_case_fix(c, "go through broadcast on every axis, and change the placement there")
            ->code = c->dialect->replicate;
        return;
    }
    const char *end[2];
    for (int side = 0; side < 2; side++) {
        const sbp_mesh *mesh = &c->incident->placement[side].placement.mesh;
        end[side] =
            sbp_print(c->scratch, "%s%s%s", sbp_layout_text(&layout[side]).text,
                      mesh->axes ? " on mesh " : "", mesh->axes ? sbp_mesh_text(mesh).text : "");
    }
    sbp_case_cause(c, "OneFlow has no single reshard from %s to %s", end[0], end[1]);
    detour whole = go_through(c, SBP_BROADCAST);
    detour best = whole;
    for (int d = 0; c->shapes && d < c->shapes->dims; d++) {
        detour split = go_through(c, d);
        if (splits_evenly(c, d) && split.calls > 1 && split.total.bytes < best.total.bytes)
            best = split;
    }
    if (best.code != whole.code)
        offer_detour(c, &best);
    if (whole.calls > 1)
        offer_detour(c, &whole);
    else
        offer_axis_by_axis(c);
    sbp_case_ask(c, "for the bytes, and for a route that keeps the tensor split");
}
