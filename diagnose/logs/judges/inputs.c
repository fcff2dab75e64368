/* An op that does not take its inputs as they lie. */
#include "diagnose/logs/judges/judges.h"

static const char *const names[] = {"x", "y"};

static const sbp_shape *shape_of(const sbp_case *c, int input)
{
    const sbp_shape *shape = input ? &c->incident->other_shape : &c->incident->shape;
    return shape->dims >= sbp_layout_dims(&c->incident->layout[input]) ? shape : NULL;
}

static const char *clash_text(const sbp_case *c)
{
    const sbp_layout *x = &c->incident->layout[0];
    const sbp_layout *y = &c->incident->layout[1];
    for (int a = 0; a < x->axes; a++)
        if (sbp_is_split(x->on[a]) && sbp_is_split(y->on[a]) && x->on[a] != y->on[a])
            return sbp_print(c->scratch,
                             "on %s: it splits dimension %d of x, and dimension %d of y",
                             sbp_case_axes_text(c, 1U << a), x->on[a], y->on[a]);
    for (int d = 0; d < SBP_MAX_DIMS; d++) {
        unsigned of_x = sbp_layout_axes(x, d);
        unsigned of_y = sbp_layout_axes(y, d);
        if (of_x != of_y && ((of_x && of_y) || c->incident->inputs_are == SBP_INPUTS_ALIKE))
            return sbp_print(c->scratch, "on what splits dimension %d: %s in x, and %s in y", d,
                             of_x ? sbp_case_axes_text(c, of_x) : "nothing",
                             of_y ? sbp_case_axes_text(c, of_y) : "nothing");
    }
    return "on the order of their axes";
}

/* Whether an input has the whole of the result's dimension, and is not broadcast along it. */
static bool spans(const sbp_case *c, int input, int dim)
{
    const sbp_shape *shape = shape_of(c, input);
    if (c->incident->inputs_are != SBP_INPUTS_BROADCAST)
        return c->incident->inputs_are == SBP_INPUTS_ALIKE;
    return sbp_layout_axes(&c->incident->layout[input], dim) ||
           (shape && dim < shape->dims && shape->extent[dim] > 1);
}

/* The layout nearest to its own in which an input suits the other. */
static sbp_layout give_way(const sbp_case *c, int input)
{
    const sbp_incident *in = c->incident;
    const sbp_layout *other = &in->layout[!input];
    sbp_layout layout = in->layout[input];
    for (int a = 0; a < layout.axes; a++) {
        bool is_taken = in->inputs_are == SBP_INPUTS_ALIKE ||
                        (in->inputs_are == SBP_INPUTS_BROADCAST && sbp_is_split(layout.on[a]) &&
                         sbp_layout_axes(other, layout.on[a]));
        if (sbp_is_split(other->on[a]) && layout.on[a] != other->on[a])
            layout.on[a] = spans(c, input, other->on[a]) ? other->on[a] : SBP_BROADCAST;
        else if (!sbp_is_split(other->on[a]) && is_taken)
            layout.on[a] = SBP_BROADCAST;
    }
    return layout;
}

void sbp_judge_disagreement(sbp_case *c)
{
    const sbp_incident *in = c->incident;
    if (!in->layout[0].axes || in->layout[0].axes != in->layout[1].axes) {
        c->finding->cause = "the inputs disagree on how they are split. The message is cut short";
        return;
    }
    sbp_case_cause(c, "the inputs of %s disagree %s. x is %s, and y is %s",
                   c->name ? c->name : "an op", clash_text(c),
                   c->dialect->layout(c, &in->layout[0], &in->order[0]),
                   c->dialect->layout(c, &in->layout[1], &in->order[1]));
    const sbp_layout to[2] = {give_way(c, 0), give_way(c, 1)};
    sbp_traffic cost[2];
    for (int i = 0; i < 2; i++)
        cost[i] = sbp_case_traffic(c, shape_of(c, i), &in->layout[i], &to[i], NULL);
    int first = cost[0].bytes >= cost[1].bytes;
    for (int turn = 0; turn < 2; turn++) {
        int i = turn ? !first : first;
        sbp_spec_order order = in->order[i];
        for (int a = 0; a < to[i].axes; a++)
            if (to[i].on[a] == in->layout[!i].on[a])
                order.depth[a] = in->order[!i].depth[a];
        sbp_case_offer_reshard(c, sbp_print(c->scratch, "first reshard %s", names[i]), names[i],
                               shape_of(c, i), &in->layout[i], &to[i], &order);
    }
}

void sbp_judge_needs_whole(sbp_case *c)
{
    const sbp_incident *in = c->incident;
    const sbp_layout *layout = &in->layout[0];
    unsigned axes = in->dim >= 0 ? sbp_layout_axes(layout, in->dim) : 0;
    if (!axes) {
        c->finding->cause = "the op works along a dimension, and needs it whole on each device";
        sbp_case_fix(c, "first gather it")->code = c->dialect->replicate;
        return;
    }
    sbp_case_cause(c, "the op needs dimension %d whole on each device, and it is split over %s",
                   in->dim, sbp_case_axes_text(c, axes));
    sbp_layout gathered = sbp_layout_with(*layout, axes, SBP_BROADCAST);
    sbp_case_offer_reshard(c, "first gather it", "x", c->shapes, layout, &gathered, &in->order[0]);
}

void sbp_judge_in_place(sbp_case *c)
{
    const sbp_incident *in = c->incident;
    const sbp_layout *from = &in->layout[0];
    const sbp_layout *to = &in->layout[1];
    const char *op = c->name ? c->name : "an op";
    bool has_target = from->axes && from->axes == to->axes;
    unsigned partial = sbp_layout_axes(from, SBP_PARTIAL) | sbp_layout_axes(from, SBP_PARTIAL_MAX);
    const char *change = has_target
                             ? sbp_print(c->scratch, ", from %s to %s",
                                         sbp_case_layout_text(c, from), sbp_case_layout_text(c, to))
                             : "";
    if (partial)
        sbp_case_cause(c,
                       "%s works in place, and its input is a partial sum on "
                       "%s. It would have to change that input's layout%s",
                       op, sbp_case_axes_text(c, partial), change);
    else
        sbp_case_cause(c, "%s works in place, and would have to change its input's layout%s", op,
                       change);
    sbp_layout target =
        has_target ? *to : sbp_layout_with(*from, partial ? partial : ~0U, SBP_BROADCAST);
    if (from->axes)
        sbp_case_offer_reshard(c, partial ? "reduce it first" : "move it first", "x", c->shapes,
                               from, &target, &in->order[0]);
    else
        sbp_case_fix(c, "make it whole on every device first")->code = c->dialect->replicate;
    if (in->detail[0])
        sbp_case_fix(c, "make a new tensor instead, which %s reshards for by itself",
                     c->dialect->title)
            ->code = sbp_print(c->arena, "%s", in->detail[0]);
    sbp_case_ask(c, "for the bytes");
}
