/* XLA's "involuntary full rematerialization": it finds no single collective for a reshard, so every
 * device gathers the whole tensor, and keeps a slice. Steps that move one axis each avoid that. */
#include <inttypes.h>

#include "diagnose/logs/judges/judges.h"

typedef struct {
    sbp_layout layout;
    sbp_spec_order order;
} spec;

static int axes_on(const spec *s, int dim)
{
    return __builtin_popcount(sbp_layout_axes(&s->layout, dim));
}

static bool is_placed(const spec *at, const spec *to, int axis)
{
    return at->layout.on[axis] == to->layout.on[axis] &&
           at->order.depth[axis] == to->order.depth[axis];
}

/* Whether all the axes that split a dimension are where they belong. */
static bool is_settled(const spec *at, const spec *to, int dim)
{
    for (int a = 0; a < at->layout.axes; a++)
        if (at->layout.on[a] == dim && !is_placed(at, to, a))
            return false;
    return true;
}

/* Only the last axis of a dimension can leave it in one collective, and it arrives last. An axis
 * goes to its place if one can, and else one that is in the way is gathered. Gives -1 at the end.
 */
static int take_step(spec *at, const spec *to)
{
    int in_the_way = -1;
    for (int a = 0; a < at->layout.axes; a++) {
        int from = at->layout.on[a];
        int dim = to->layout.on[a];
        bool is_last = !sbp_is_split(from) || at->order.depth[a] == axes_on(at, from) - 1;
        if (is_last && sbp_is_split(dim) && from != dim && is_settled(at, to, dim) &&
            axes_on(at, dim) == to->order.depth[a]) {
            at->layout.on[a] = dim;
            at->order.depth[a] = to->order.depth[a];
            return a;
        }
        if (is_last && sbp_is_split(from) && !is_settled(at, to, from) &&
            (in_the_way < 0 || !sbp_is_split(dim)))
            in_the_way = a;
    }
    if (in_the_way >= 0) {
        at->layout.on[in_the_way] = SBP_BROADCAST;
        at->order.depth[in_the_way] = 0;
    }
    return in_the_way;
}

static void offer_steps(sbp_case *c, int64_t shard_bytes)
{
    const sbp_incident *in = c->incident;
    spec at = {in->layout[0], in->order[0]};
    const spec to = {in->layout[1], in->order[1]};
    const char *code = in->axis_name[0] ? "" : c->dialect->name_axes(c);
    const char *last = "";
    int64_t bytes = 0;
    int steps = 0;
    spec before = at;
    for (int axis = 0; steps < 2 * SBP_MAX_AXES && (axis = take_step(&at, &to)) >= 0; steps++) {
        int64_t size = c->mesh.size[axis];
        if (!sbp_is_split(before.layout.on[axis])) {
            shard_bytes /= size;
        } else if (sbp_is_split(at.layout.on[axis])) {
            bytes += shard_bytes - shard_bytes / size;
        } else {
            bytes += shard_bytes * (size - 1);
            shard_bytes *= size;
        }
        if (*last)
            code = sbp_join(c->arena, code, "\n", last);
        last = c->dialect->reshard(c, "x", &at.layout, &at.order);
        before = at;
    }
    if (steps < 2)
        return;
    sbp_fix *fix =
        sbp_case_fix(c, "go by way of this, so that each step moves one %s%s", c->dialect->axis,
                     shard_bytes ? sbp_print(c->scratch, ", with %s per device in all",
                                             sbp_bytes_text(bytes).text)
                                 : "");
    fix->code = code;
    fix->traffic_bytes = shard_bytes ? bytes : -1;
}

void sbp_judge_rematerialization(sbp_case *c)
{
    const sbp_incident *in = c->incident;
    const char *tensor =
        c->shapes ? sbp_print(c->scratch, "a tensor of shape %s", sbp_shape_text(c->shapes).text)
                  : "a tensor";
    int64_t shard_bytes = c->dtype ? in->size * sbp_dtype_bytes(*c->dtype) : 0;
    bool has_layouts = in->layout[0].axes && in->layout[1].axes && c->mesh.axes;
    c->finding->verdict = SBP_VERDICT_HIDDEN_RESHARD;
    c->finding->wasted_bytes = shard_bytes * sbp_max(0, in->ways - 1);
    const char *ends = has_layouts ? sbp_print(c->scratch, " from %s to %s, on mesh %s",
                                               c->dialect->layout(c, &in->layout[0], &in->order[0]),
                                               c->dialect->layout(c, &in->layout[1], &in->order[1]),
                                               sbp_mesh_text(&c->mesh).text)
                                   : " to another sharding";
    sbp_case_cause(c, "%s goes%s. XLA gathers all of it on every device to do so%s", tensor, ends,
                   c->finding->wasted_bytes
                       ? sbp_print(c->scratch, ", which wastes %s per device each time",
                                   sbp_bytes_text(c->finding->wasted_bytes).text)
                       : "");
    if (has_layouts)
        offer_steps(c, shard_bytes);
    sbp_case_note(c, "to be rid of the reshard, give the op that makes it and the op that reads it "
                     "one sharding");
    if (has_layouts && c->shapes)
        sbp_case_note(
            c, "for the best route: sbp reshard --shape '%s' --mesh %s --from '%s' --to '%s'",
            sbp_shape_text(c->shapes).text, sbp_mesh_text(&c->mesh).text,
            sbp_layout_text(&in->layout[0]).text, sbp_layout_text(&in->layout[1]).text);
}
