/* OneFlow's other errors about layouts. Each is a failure. */
#include <inttypes.h>
#include <string.h>

#include "diagnose/logs/case.h"

static void bare_check(sbp_case *c)
{
    c->finding->cause = "no signature of this op takes its inputs as they are. Before 0.6 OneFlow "
                        "prints neither the candidates nor the inputs";
    sbp_case_fix(c, "run it on OneFlow 0.6 or later, which prints both, and diagnose that log");
    sbp_case_fix(c, "or print each input's sbp, shape and placement, and look for them in")->code =
        sbp_print(c->arena, "sbp signatures %s --shape SHAPE ... --mesh MESH",
                  strstr(c->type, "matmul") ? "matmul" : "OP");
}

static void filtered(sbp_case *c)
{
    const char *small = "";
    int devices = sbp_mesh_devices(&c->mesh);
    for (int d = 0; c->shapes && c->mesh.axes && d < c->shapes->dims; d++)
        if (c->shapes->extent[d] < devices)
            small = sbp_join(c->scratch, small, ", ", sbp_print(c->scratch, "%d", d));
    sbp_case_cause(c,
                   "every candidate was dropped: it splits a dimension into more parts than that "
                   "has elements, or it breaks a layout that was asked for%s",
                   *small
                       ? sbp_print(c->scratch, ". Shape %s cannot be split %d ways in dimension %s",
                                   sbp_shape_text(c->shapes).text, devices, small)
                       : "");
    sbp_layout whole = sbp_layout_uniform(&c->mesh, SBP_BROADCAST);
    sbp_case_fix(c, "broadcast the op's inputs, and remove any sbp that is set on its output")
        ->code = c->mesh.axes ? sbp_to_global(c->arena, "x", NULL, &whole)
                              : "x = x.to_global(sbp=[flow.sbp.broadcast] * len(x.sbp))";
    sbp_case_fix(c, "make each split dimension at least as large as the devices that split it");
    sbp_case_ask(c, "to name the dimension");
}

static int64_t parts_of(const sbp_mesh *mesh, const sbp_layout *layout, int dim)
{
    return sbp_group_size(mesh, sbp_layout_axes(layout, dim));
}

/* Keeps the outer splits of `dim` that fit. The others go to `other`, or to B for -1. */
static sbp_layout relieve(const sbp_case *c, sbp_layout layout, int dim, int other)
{
    for (int a = layout.axes - 1; a >= 0; a--)
        if (layout.on[a] == dim && parts_of(&c->mesh, &layout, dim) > c->shapes->extent[dim])
            layout.on[a] = other;
    return layout;
}

static void offer_other_splits(sbp_case *c, const sbp_layout *layout, int dim)
{
    const sbp_shape *shape = c->shapes;
    int widest = SBP_BROADCAST;
    for (int d = 0; d < shape->dims; d++) {
        sbp_layout other = relieve(c, *layout, dim, d);
        if (d != dim && parts_of(&c->mesh, &other, d) <= shape->extent[d] &&
            (widest < 0 || shape->extent[d] > shape->extent[widest]))
            widest = d;
    }
    for (int to = widest;; to = SBP_BROADCAST) {
        sbp_layout other = relieve(c, *layout, dim, to);
        sbp_case_fix(c, "lay it out as %s, of which a device holds %s elements",
                     sbp_layout_text(&other).text,
                     sbp_count_text(sbp_largest_elements(shape, &c->mesh, &other)).text)
            ->code = sbp_to_global(c->arena, "x", NULL, &other);
        if (to == SBP_BROADCAST)
            break;
    }
}

static void too_small(sbp_case *c)
{
    const sbp_incident *in = c->incident;
    const char *tensor = in->tensor ? in->tensor : "a tensor";
    sbp_layout layout = in->layout[0].axes || in->dim < 0 || c->mesh.axes != 1
                            ? in->layout[0]
                            : sbp_layout_uniform(&c->mesh, in->dim);
    int64_t parts = in->dim >= 0 && c->mesh.axes ? parts_of(&c->mesh, &layout, in->dim) : 0;
    if (!c->shapes || !parts || parts <= c->shapes->extent[in->dim]) {
        sbp_case_cause(c,
                       "%s of %s has fewer elements than the devices that split it. OneFlow allows "
                       "no empty shard",
                       in->dim < 0 ? "a dimension" : sbp_print(c->scratch, "dimension %d", in->dim),
                       tensor);
        sbp_case_fix(c, "broadcast it on that mesh axis, or make the dimension larger");
        sbp_case_ask(c, "for the layouts that work");
        if (!layout.axes && c->mesh.axes > 1)
            sbp_case_note(c, "the log lacks the layout: give the message up to \"nd_sbp:\"");
        return;
    }
    sbp_case_cause(c,
                   "%s has shape %s, and %s splits the %" PRId64 " of dimension %d over %" PRId64
                   " devices. OneFlow allows no empty shard",
                   tensor, sbp_shape_text(c->shapes).text, sbp_layout_text(&layout).text,
                   c->shapes->extent[in->dim], in->dim, parts);
    offer_other_splits(c, &layout, in->dim);
    sbp_case_fix(c, "make dimension %d at least %" PRId64 "%s", in->dim, parts,
                 in->dim == 0 ? "; if it is a last, short batch, drop that" : "");
}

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

static sbp_layout everywhere(int axes, int state)
{
    sbp_layout layout = {.axes = axes};
    for (int a = 0; a < axes; a++)
        layout.on[a] = state;
    return layout;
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
    sbp_layout middle[2] = {everywhere(layout[0].axes, state), everywhere(layout[1].axes, state)};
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
    sbp_layout whole = everywhere(ends[0].axes, SBP_BROADCAST);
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
        sbp_case_fix(c, "this is one step already, so make each split size a multiple of its "
                        "devices, or use a later OneFlow");
}

static void no_route(sbp_case *c)
{
    const sbp_layout *layout = c->incident->layout;
    if (!layout[0].axes || !layout[1].axes) {
        c->finding->cause = "OneFlow has no reshard between two layouts, which are cut off here";
        sbp_case_fix(c, "go through broadcast on every axis, and change the placement there");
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

static void deep_mesh(sbp_case *c)
{
    c->finding->cause = "OneFlow reshards only on meshes of one or two axes, and this has more";
    sbp_case_fix(c, "use a mesh of two axes, data by tensor; give each pipeline stage a placement "
                    "of its own")
        ->code = "placement = flow.placement(\"cuda\", ranks=ranks.reshape(-1, ranks.shape[-1]))";
}

static void two_placements(sbp_case *c)
{
    const sbp_logged_placement *p = c->incident->placement;
    bool is_whole = p[0].code && p[1].code;
    const char *name[2] = {"one input", "another"};
    for (int side = 0; side < 2; side++)
        if (is_whole && p[side].position >= 0)
            name[side] = sbp_print(c->scratch, "argument %d", p[side].position);
    sbp_case_cause(c, "%s. Most often a move between pipeline stages is missing",
                   is_whole ? sbp_print(c->scratch, "%s is on %s, and %s on %s", name[0], p[0].code,
                                        name[1], p[1].code)
                            : "the op's inputs are on different devices");
    if (!is_whole)
        sbp_case_fix(c, "move the activation to the devices that hold the weight")->code =
            sbp_to_global(c->arena, "x", "weight.placement", NULL);
    for (int side = 0; is_whole && side < 2; side++) {
        int axes = p[!side].placement.mesh.axes;
        sbp_layout whole = everywhere(axes, SBP_BROADCAST);
        sbp_case_fix(c, "if %s is the activation, move it", name[side])->code =
            sbp_to_global(c->arena, "x", p[!side].code,
                          axes && axes != p[side].placement.mesh.axes ? &whole : NULL);
    }
}

static void in_place(sbp_case *c)
{
    const sbp_layout *layout = c->incident->layout;
    bool is_whole = layout[0].axes && layout[0].axes == layout[1].axes;
    sbp_case_cause(c, "an op that works in place would change its input's layout%s",
                   is_whole
                       ? sbp_print(c->scratch, ", from %s to %s", sbp_layout_text(&layout[0]).text,
                                   sbp_layout_text(&layout[1]).text)
                       : "");
    sbp_case_fix(c, "use the form that makes a new tensor")->code =
        "x = x + y  # for x += y, x.add_(y) or inplace=True";
    if (!is_whole) {
        sbp_case_fix(c, "bring the other operand to its layout first")->code =
            "y = y.to_global(sbp=x.sbp)";
        return;
    }
    sbp_traffic traffic = sbp_case_traffic(c, c->shapes, &layout[0], &layout[1], NULL);
    sbp_fix *fix = sbp_case_fix(c, "move the input first, with %s", sbp_traffic_text(c, traffic));
    fix->code = sbp_to_global(c->arena, "x", NULL, &layout[1]);
    fix->traffic_bytes = traffic.is_measured ? traffic.bytes : -1;
    if (!traffic.is_measured)
        sbp_case_ask(c, "for the bytes");
}

static void does_not_divide(sbp_case *c, int64_t count, bool are_heads, int dim, int64_t ways)
{
    const char *what = are_heads ? "heads" : sbp_print(c->scratch, "blocks of dimension %d", dim);
    int64_t below = count / ways * ways;
    sbp_case_cause(c,
                   "%" PRId64 " %s do not split %" PRId64
                   " ways. The input is cut into equal shards, which end in the middle of one",
                   count, what, ways);
    sbp_case_fix(c, "split them %s ways%s", sbp_divisors_text(count, 2).text,
                 are_heads ? " (in LiBai, train.dist.tensor_parallel_size)" : "")
        ->traffic_bytes = 0;
    sbp_case_fix(c, "use %s%" PRId64 " %s",
                 below ? sbp_print(c->scratch, "%" PRId64 " or ", below) : "", below + ways, what)
        ->traffic_bytes = 0;
    sbp_case_fix(c, "gather that dimension before the reshape, at an all_gather each time")->code =
        sbp_print(c->arena,
                  "x = x.to_global(sbp=[flow.sbp.broadcast if s == flow.sbp.split(%d) else s for s "
                  "in x.sbp])",
                  dim);
}

/* The two local shapes agree in the dimensions that the reshape leaves alone. In the others, the
 * input is the whole output over the number of ways. */
static void reshape(sbp_case *c)
{
    const sbp_shape *local = c->incident->local;
    const sbp_shape *whole = c->to ? c->to : &c->incident->shape;
    if (local[0].dims < 0 || local[1].dims < 0 || whole->dims != local[1].dims) {
        c->finding->cause = "a reshape's input and output differ in their number of elements";
        sbp_case_fix(c, "check the target shape, and that the heads divide by the devices that "
                        "split them");
        sbp_case_note(c,
                      "the log lacks a shape: if the op is split, give its whole output as --to");
        return;
    }
    int dim = 0;
    while (dim + 1 < sbp_min(local[0].dims, local[1].dims) &&
           local[0].extent[dim] == local[1].extent[dim])
        dim++;
    double ways = (double)sbp_shape_elements(whole) / (double)sbp_shape_elements(&local[0]);
    for (int d = 0; d < whole->dims; d++)
        ways /= d == dim ? 1 : (double)whole->extent[d] / (double)local[1].extent[d];
    int64_t rounded = (int64_t)(ways + 0.5);
    if (dim < whole->dims && rounded > 1 && whole->extent[dim] % rounded != 0) {
        bool names_attention = c->finding->op && strstr(c->finding->op, "att");
        does_not_divide(c, whole->extent[dim],
                        dim == whole->dims - 2 && (whole->dims >= 4 || names_attention), dim,
                        rounded);
        return;
    }
    sbp_case_cause(c, "a shard of the input, %s, does not fill the shard of the output, %s of %s",
                   sbp_shape_text(&local[0]).text, sbp_shape_text(&local[1]).text,
                   sbp_shape_text(whole).text);
    sbp_case_fix(c, "check the target shape; if it is right, broadcast the input first")->code =
        "x = x.to_global(sbp=[flow.sbp.broadcast] * len(x.sbp))";
}

static void local_shape(sbp_case *c)
{
    const sbp_shape *local = c->incident->local;
    const sbp_shape *whole = c->to ? c->to : c->shapes;
    int dim = 0;
    while (dim < local[0].dims && local[0].extent[dim] == local[1].extent[dim])
        dim++;
    bool is_located = local[0].dims == local[1].dims && dim < local[0].dims;
    sbp_case_cause(
        c, "%s. Most often a reshape before it split heads that do not divide",
        local[0].dims < 0
            ? "a shard's shape is not the one that its layout gives"
            : sbp_print(c->scratch, "a shard has shape %s where its layout gives %s%s",
                        sbp_shape_text(&local[0]).text, sbp_shape_text(&local[1]).text,
                        is_located ? sbp_print(c->scratch, ", in dimension %d", dim) : ""));
    if (is_located && whole && whole->dims == local[0].dims)
        sbp_case_fix(c, "split the %" PRId64 " of dimension %d %s ways", whole->extent[dim], dim,
                     sbp_divisors_text(whole->extent[dim], 2).text);
    else
        sbp_case_note(c, "the log lacks the whole shape: give --shape for the sizes that work");
    sbp_case_fix(c, "make the heads, and each other split size, a multiple of the devices that "
                    "split it");
}

void sbp_diagnose_sibling(sbp_case *c)
{
    static void (*const by_kind[])(sbp_case *) = {
        [SBP_INCIDENT_BARE_CHECK] = bare_check,  [SBP_INCIDENT_FILTERED] = filtered,
        [SBP_INCIDENT_TOO_SMALL] = too_small,    [SBP_INCIDENT_NO_ROUTE] = no_route,
        [SBP_INCIDENT_DEEP_MESH] = deep_mesh,    [SBP_INCIDENT_TWO_PLACEMENTS] = two_placements,
        [SBP_INCIDENT_IN_PLACE] = in_place,      [SBP_INCIDENT_RESHAPE] = reshape,
        [SBP_INCIDENT_LOCAL_SHAPE] = local_shape};
    by_kind[c->incident->kind](c);
}
