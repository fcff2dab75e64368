/* A reshape that cannot keep its input's shards as they lie. */
#include <inttypes.h>

#include "diagnose/logs/judges/judges.h"

/* What becomes of a dimension of the input. Those after the first are trouble if it is split, the
 * worst last. */
typedef enum { KEPT, MAYBE_CUT, INNER, REMOVED, FLATTENED, CUT } fate;

typedef struct {
    sbp_case *c;
    const sbp_shape *from, *to;
} reshape;

/* The output's dimension that starts where the input's does; -1 if none does. */
static int counterpart(const reshape *r, int dim)
{
    int64_t before = 1;
    for (int d = 0; d < dim; d++)
        before *= r->from->extent[d];
    int64_t passed = 1;
    for (int d = 0; d < r->to->dims; d++) {
        if (passed == before && (r->to->extent[d] > 1) == (r->from->extent[dim] > 1))
            return d;
        passed *= r->to->extent[d];
    }
    return -1;
}

/* `ways` is 0 if it is unknown. */
static fate fate_of(const reshape *r, int dim, int64_t ways)
{
    int64_t extent = r->from->extent[dim];
    int out = counterpart(r, dim);
    if (ways == 1 || (out >= 0 && r->to->extent[out] == extent))
        return KEPT;
    if (out < 0)
        return extent == 1 ? REMOVED : INNER;
    if (r->to->extent[out] % extent == 0)
        return ways && extent % ways ? FLATTENED : KEPT;
    if (!ways)
        return MAYBE_CUT;
    return r->to->extent[out] % ways || extent % ways ? CUT : KEPT;
}

static fate fate_in(const reshape *r, const sbp_layout *layout, int dim)
{
    return sbp_layout_axes(layout, dim) ? fate_of(r, dim, sbp_case_ways(r->c, layout, dim)) : KEPT;
}

/* Puts the inner axes of each troubled dimension to `state`, until it is kept. */
static sbp_layout relieve(const reshape *r, sbp_layout layout, int state)
{
    for (int a = layout.axes - 1; a >= 0; a--)
        if (sbp_is_split(layout.on[a]) && fate_in(r, &layout, layout.on[a]) != KEPT)
            layout.on[a] = state;
    return layout;
}

static void offer_reshards(const reshape *r, const sbp_layout *layout)
{
    sbp_case *c = r->c;
    const sbp_spec_order *order = &c->incident->order[0];
    for (int d = 0; d < r->from->dims; d++) {
        sbp_layout moved = relieve(r, *layout, d);
        int64_t ways = sbp_case_ways(c, &moved, d);
        if (ways && r->from->extent[d] % ways == 0 && fate_of(r, d, ways) == KEPT) {
            sbp_case_offer_reshard(c, sbp_print(c->scratch, "first split dimension %d", d), "x",
                                   r->from, layout, &moved, order);
            break;
        }
    }
    sbp_layout gathered = relieve(r, *layout, SBP_BROADCAST);
    sbp_case_offer_reshard(c, "first gather it", "x", r->from, layout, &gathered, order);
}

static void judge_cut(const reshape *r, const sbp_layout *layout, int dim)
{
    sbp_case *c = r->c;
    unsigned axes = sbp_layout_axes(layout, dim);
    int64_t ways = sbp_case_ways(c, layout, dim);
    int out = counterpart(r, dim);
    int64_t count = r->to->extent[out];
    bool is_fused = count <= 3 && out < r->to->dims - 2; /* queries, keys and values */
    bool are_heads = dim == r->from->dims - 1 && r->to->dims >= 3 && out > 0 && !is_fused;
    if (are_heads)
        sbp_case_check_config(c, count, SBP_QUANTITY_HEADS);
    sbp_case_cause(c,
                   "%" PRId64 " %s do not split %sover %s. To make %s of %s, a shard of dimension "
                   "%d would have to end in the middle of one",
                   count, are_heads ? "heads" : "blocks",
                   ways ? sbp_print(c->scratch, "%" PRId64 " ways, ", ways) : "",
                   sbp_case_axes_text(c, axes), sbp_shape_text(r->to).text,
                   sbp_shape_text(r->from).text, dim);
    sbp_ways better = sbp_case_find_ways(c, sbp_gcd(count, r->from->extent[dim]), ways,
                                         are_heads ? SBP_DEGREE_TENSOR : SBP_DEGREE_DATA);
    if (__builtin_popcount(axes) == 1)
        sbp_case_offer_resize(c, layout, __builtin_ctz(axes), better);
    else
        sbp_case_note(c, "or give those %s a product of %s", c->dialect->axes, better.words);
}

static void judge_without_shapes(sbp_case *c)
{
    const sbp_incident *in = c->incident;
    if (in->size > 0 && in->ways > 0) {
        sbp_case_cause(
            c, "a reshape needs a dimension of %" PRId64 " to split evenly %" PRId64 " ways",
            in->size, in->ways);
        sbp_case_note(c, "the ways that divide it are %s",
                      sbp_case_find_ways(c, in->size, in->ways, SBP_DEGREE_TENSOR).words);
    } else {
        c->finding->cause = "a reshape merges, cuts or removes a dimension that is split";
    }
    sbp_case_fix(c, "first gather it")->code = c->dialect->replicate;
    sbp_case_note(c, "for cheaper fixes, give the whole message, with its shapes");
}

void sbp_judge_reshape(sbp_case *c)
{
    const sbp_incident *in = c->incident;
    const sbp_layout *layout = &in->layout[0];
    const reshape r = {.c = c, .from = c->shapes, .to = c->to ? c->to : &in->other_shape};
    bool is_known =
        r.from && r.to->dims >= 0 && sbp_shape_elements(r.from) == sbp_shape_elements(r.to);
    int dim = 0;
    for (int d = 0; is_known && d < r.from->dims; d++)
        if (fate_in(&r, layout, d) > fate_in(&r, layout, dim))
            dim = d;
    fate worst = is_known && r.from->dims ? fate_in(&r, layout, dim) : KEPT;
    if (worst == KEPT) {
        judge_without_shapes(c);
        return;
    }
    const char *axes = sbp_case_axes_text(c, sbp_layout_axes(layout, dim));
    sbp_text from = sbp_shape_text(r.from);
    sbp_text to = sbp_shape_text(r.to);
    if (worst == FLATTENED)
        sbp_case_cause(c,
                       "%" PRId64 " %s do not split evenly over the %" PRId64
                       " devices of %s. So %s cannot be flattened to %s as it lies",
                       r.from->extent[dim],
                       dim ? sbp_print(c->scratch, "entries of dimension %d", dim) : "rows",
                       sbp_case_ways(c, layout, dim), axes, from.text, to.text);
    else if (worst == REMOVED)
        sbp_case_cause(c, "the reshape of %s to %s removes dimension %d, which is split over %s",
                       from.text, to.text, dim, axes);
    else if (worst == INNER)
        sbp_case_cause(
            c,
            "dimension %d of %s is split over %s, and the reshape to %s flattens it into "
            "an earlier one. A shard would no longer be one piece",
            dim, from.text, axes, to.text);
    else
        judge_cut(&r, layout, dim);
    offer_reshards(&r, layout);
    sbp_case_ask(c, "for the bytes and for cheaper fixes");
}

/* The config tells how many ways the projection is split. */
static bool judge_heads_by_config(sbp_case *c, int64_t width, int64_t depth)
{
    const sbp_model_facts *model = c->model;
    bool are_queries = c->incident->quantity == SBP_QUANTITY_HEADS;
    int64_t heads = are_queries ? model->heads : model->key_value_heads;
    if (model->head_depth != depth || heads * depth % width) {
        sbp_case_note(c, "the config was not used: its heads do not give these sizes");
        return false;
    }
    int64_t ways = heads * depth / width;
    c->finding->verdict = SBP_VERDICT_FAILURE;
    sbp_case_cause(c,
                   "%" PRId64 " %sheads do not split %" PRId64
                   " ways. A shard of their projection has %" PRId64
                   " columns, and a head has %" PRId64,
                   heads, are_queries ? "" : "key-value ", ways, width, depth);
    sbp_case_offer_resize(c, &c->incident->layout[0], 0,
                          sbp_case_find_ways(c, heads, ways, SBP_DEGREE_TENSOR));
    return true;
}

void sbp_judge_part_of_head(sbp_case *c)
{
    const sbp_incident *in = c->incident;
    const sbp_shape *target = &in->other_shape;
    int64_t depth = target->extent[target->dims - 1];
    int64_t width = in->size;
    for (int d = 0; d < target->dims - 2; d++)
        width /= target->extent[d];
    c->finding->verdict = SBP_VERDICT_UNKNOWN;
    if (width % depth == 0) {
        sbp_case_cause(c,
                       "%s. That is %" PRId64 " of the %" PRId64
                       " heads. Under tensor parallelism a "
                       "device holds only its own, so the view may be counting all of them",
                       in->detail[0], width / depth, target->extent[target->dims - 2]);
        sbp_case_fix(c, "let the view count the heads instead")->code =
            sbp_print(c->arena, "x = x.view(*x.shape[:-1], -1, %" PRId64 ")", depth);
    } else if (!c->model || !judge_heads_by_config(c, width, depth)) {
        sbp_case_cause(
            c,
            "%s. That is %" PRId64 " columns, where a head has %" PRId64
            ". Under tensor parallelism, a shard then holds %s a head: the devices do not "
            "divide the %sheads",
            in->detail[0], width, depth, 2 * width % depth ? "part of" : "half",
            in->quantity == SBP_QUANTITY_HEADS ? "" : "key-value ");
        if (!c->model)
            sbp_case_note(
                c, "the log names no layout: give the model's --config to check that, and for "
                   "the sizes that work");
    }
}
