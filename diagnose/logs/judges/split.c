/* A layout that the framework refuses for a tensor, whatever the op. */
#include <inttypes.h>

#include "diagnose/logs/judges/judges.h"

typedef struct {
    sbp_case *c;
    const sbp_shape *shape;
    sbp_layout layout;
    int dim;
    int64_t ways;
    sbp_split_rule rule;
} refused_split;

static const char *rule_text(const sbp_case *c)
{
    if (c->incident->kind == SBP_INCIDENT_TOO_SMALL)
        return sbp_print(c->scratch, "%s allows no empty shard", c->dialect->title);
    return sbp_print(c->scratch, "%s allows only shards of equal size",
                     c->dialect->splits == SBP_SPLITS_EVEN ? c->dialect->title
                                                           : "This kernel or op");
}

static void judge_without_layout(sbp_case *c)
{
    const sbp_incident *in = c->incident;
    const char *dim = in->dim < 0 ? "a dimension" : sbp_print(c->scratch, "dimension %d", in->dim);
    const char *tensor = in->tensor ? in->tensor : "a tensor";
    const char *ways = in->ways ? sbp_print(c->scratch, "%" PRId64 " ", in->ways) : "";
    if (in->kind == SBP_INCIDENT_TOO_SMALL)
        sbp_case_cause(c, "%s of %s has fewer elements%s than the %sdevices that split it. %s", dim,
                       tensor, in->size ? sbp_print(c->scratch, " (%" PRId64 ")", in->size) : "",
                       ways, rule_text(c));
    else
        sbp_case_cause(c, "%s of %s does not divide by the %sdevices that split it%s%s. %s", dim,
                       tensor, ways, in->detail[0] ? ", with a remainder of " : "",
                       in->detail[0] ? in->detail[0] : "", rule_text(c));
    if (!in->is_layout_fixed)
        sbp_case_fix(c, "keep it whole on every device instead")->code = c->dialect->replicate;
    sbp_case_note(c, "or split a larger dimension, or pad this one to a multiple of its devices");
    sbp_case_ask(c, "for the layouts that work");
}

/* Of the layouts that put some of the dimension's axes to `state`, the one that splits the most and
 * changes the least. Inner axes change first. */
static void try_state(const refused_split *s, int state, sbp_layout *best)
{
    const sbp_mesh *mesh = &s->c->mesh;
    unsigned own = sbp_layout_axes(&s->layout, s->dim);
    for (int changed = 1; changed <= mesh->axes; changed++)
        for (unsigned axes = own; axes; axes = (axes - 1) & own) {
            sbp_layout other = sbp_layout_with(s->layout, axes, state);
            if (__builtin_popcount(axes) == changed &&
                sbp_split_is_allowed(s->rule, s->shape, mesh, &other) &&
                sbp_largest_elements(s->shape, mesh, &other) <
                    sbp_largest_elements(s->shape, mesh, best))
                *best = other;
        }
}

static void offer_layout(const refused_split *s, const sbp_layout *layout)
{
    sbp_case *c = s->c;
    sbp_case_fix(c, "%s as %s instead, of which a device holds %s elements",
                 c->incident->layout[1].axes ? "create it" : "lay it out",
                 sbp_case_layout_text(c, layout),
                 sbp_count_text(sbp_largest_elements(s->shape, &c->mesh, layout)).text)
        ->code = c->dialect->declare(c, layout);
}

static void offer_other_layout(const refused_split *s)
{
    sbp_layout best = sbp_layout_everywhere(s->layout.axes, SBP_BROADCAST);
    for (int d = 0; d < s->shape->dims; d++)
        if (d != s->dim)
            try_state(s, d, &best);
    try_state(s, SBP_BROADCAST, &best);
    offer_layout(s, &best);
}

static void offer_padding(const refused_split *s)
{
    sbp_case *c = s->c;
    sbp_shape padded = *s->shape;
    for (int d = 0; d < padded.dims; d++) {
        int64_t ways = sbp_case_ways(c, &s->layout, d);
        padded.extent[d] = sbp_round_up(padded.extent[d], ways);
    }
    sbp_case_fix(c, "pad it to %s, and mask the padding%s", sbp_shape_text(&padded).text,
                 s->dim == 0 && s->shape->extent[0] < 1024
                     ? "; if it is a last, short batch, drop that"
                     : "")
        ->code = c->dialect->pad(c, s->shape, &padded);
}

/* With flags for a log that names no layout, it is the first dimension that cannot be split. */
static bool locate(refused_split *s)
{
    const sbp_case *c = s->c;
    bool has_layout = s->layout.axes > 0;
    for (int d = 0; c->shapes && c->mesh.axes && d < s->shape->dims; d++) {
        if (!has_layout)
            s->layout = sbp_layout_uniform(&c->mesh, d);
        s->dim = d;
        s->ways = sbp_case_ways(c, &s->layout, d);
        bool is_small = c->incident->kind == SBP_INCIDENT_TOO_SMALL;
        if (s->ways && (c->incident->dim < 0 || c->incident->dim == d) &&
            (is_small ? s->shape->extent[d] < s->ways : s->shape->extent[d] % s->ways != 0))
            return true;
    }
    return false;
}

void sbp_judge_split(sbp_case *c)
{
    const sbp_incident *in = c->incident;
    refused_split s = {.c = c,
                       .shape = c->shapes,
                       .layout = in->layout[0],
                       .rule =
                           in->kind == SBP_INCIDENT_UNEVEN ? SBP_SPLITS_EVEN : c->dialect->splits};
    if (!locate(&s)) {
        judge_without_layout(c);
        return;
    }
    unsigned axes = sbp_layout_axes(&s.layout, s.dim);
    sbp_case_cause(
        c,
        "%s has shape %s, and %s splits the %" PRId64 " of dimension %d over %" PRId64
        " devices%s. %s%s",
        in->tensor ? in->tensor : "a tensor", sbp_shape_text(s.shape).text,
        sbp_case_layout_text(c, &s.layout), s.shape->extent[s.dim], s.dim, s.ways,
        in->axis_name[0] ? sbp_print(c->scratch, ", on %s", sbp_case_axes_text(c, axes)) : "",
        rule_text(c),
        in->layout[1].axes
            ? sbp_print(c->scratch, ", on the way to %s", sbp_case_layout_text(c, &in->layout[1]))
            : "");
    if (!in->is_layout_fixed)
        offer_other_layout(&s);
    offer_padding(&s);
    int64_t size = s.shape->extent[s.dim];
    if (c->dialect->resize && __builtin_popcount(axes) == 1 && sbp_gcd(size, s.ways) > 1)
        sbp_case_offer_resize(
            c, &s.layout, __builtin_ctz(axes),
            sbp_case_find_ways(c, size, s.ways, s.dim ? SBP_DEGREE_TENSOR : SBP_DEGREE_DATA));
}

void sbp_judge_layout_count(sbp_case *c)
{
    const sbp_incident *in = c->incident;
    const char *noun = in->detail[0] ? in->detail[0] : "layout";
    if (in->ways < 1 || in->ways > SBP_MAX_AXES || in->size < 0) {
        sbp_case_cause(c, "a tensor needs one %s for each %s, and got more or fewer", noun,
                       c->dialect->axis);
        return;
    }
    bool is_plural = in->size != 1 && c->dialect != &sbp_oneflow_log;
    sbp_case_cause(c, "a tensor got %" PRId64 " %s%s for %" PRId64 " %s, and needs one for each",
                   in->size, noun, is_plural ? "s" : "", in->ways,
                   in->ways == 1 ? c->dialect->axis : c->dialect->axes);
    sbp_layout rows = sbp_layout_with(sbp_layout_everywhere((int)in->ways, SBP_BROADCAST), 1, 0);
    sbp_case_fix(c, "give %" PRId64 " instead; this splits the rows on the first %s alone",
                 in->ways, c->dialect->axis)
        ->code = c->dialect->declare(c, &rows);
}
