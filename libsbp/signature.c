/* On each mesh axis an op splits one factor, is replicated, or passes partial sums through.
 *
 * A split is valid if on every rank all operands then hold the same range of the factor. That
 * depends on what the earlier axes left, so signatures are not a product of 1-D lists. Balanced
 * splits leave a factor with at most two local extents, so the state of the walk is that pair for
 * each factor, and it never looks at single ranks. */
#include "libsbp/signature.h"

#include <inttypes.h>

typedef struct {
    int64_t least, most;
} extents;

typedef struct {
    const sbp_rule *rule;
    const sbp_mesh *mesh;
    bool rejected_too;
    unsigned left_out[SBP_MAX_AXES];
    sbp_signature_visitor *visit;
    void *context;
    sbp_signature signature;
    extents local[SBP_MAX_FACTORS];
} walk;

static extents split_extents(extents e, int parts)
{
    return (extents){e.least / parts, (e.most + parts - 1) / parts};
}

/* The local extent of the factors [first, stop) that lie in the same dimension as `factor`. */
static extents beside(const walk *w, int operand, int factor, int first, int stop)
{
    extents product = {1, 1};
    for (int f = first; f < stop; f++)
        if (sbp_rule_are_beside(w->rule, operand, factor, f)) {
            product.least *= w->local[f].least;
            product.most *= w->local[f].most;
        }
    return product;
}

static extents outside(const walk *w, int operand, int factor)
{
    return beside(w, operand, factor, 0, factor);
}

static extents inside(const walk *w, int operand, int factor)
{
    return beside(w, operand, factor, factor + 1, w->rule->factors);
}

static sbp_text operand_text(const walk *w, int operand)
{
    sbp_text text = {0};
    bool input = operand < w->rule->inputs;
    sbp_text_add(&text, "%s %d", input ? "input" : "output",
                 input ? operand : operand - w->rule->inputs);
    return text;
}

static sbp_text extents_text(extents e, int64_t times)
{
    sbp_text text = sbp_text_of("%" PRId64, e.most * times);
    if (e.least != e.most)
        sbp_text_add(&text, " or %" PRId64, e.least * times);
    return text;
}

static void explain_uneven(sbp_text *why, const walk *w, int axis, int factor, int operand)
{
    int parts = w->mesh->size[axis];
    extents own = w->local[factor];
    int64_t inner = inside(w, operand, factor).most;
    int other = operand < w->rule->inputs ? w->rule->inputs : 0;
    extents flat = split_extents((extents){own.least * inner, own.most * inner}, parts);
    sbp_text_add(why,
                 "mesh axis %d cuts %s blocks of %" PRId64 " into %d: along its dimension %d, "
                 "shards of %s hold %s elements, where shards of %s need %s",
                 axis, extents_text(own, 1).text, inner, parts,
                 w->rule->factor[factor].dim[operand], operand_text(w, operand).text,
                 extents_text(flat, 1).text, operand_text(w, other).text,
                 extents_text(split_extents(own, parts), inner).text);
}

/* Whether cutting each operand's dimension into balanced parts cuts `factor` into balanced parts.
 * If not, fills in `why` unless it is NULL. */
static bool split_is_valid(const walk *w, int axis, int factor, sbp_text *why)
{
    int parts = w->mesh->size[axis];
    extents own = w->local[factor];
    for (int o = 0; o < w->rule->operands; o++) {
        int dim = w->rule->factor[factor].dim[o];
        if (dim < 0)
            continue;
        if (outside(w, o, factor).most > 1) {
            if (why)
                sbp_text_add(why,
                             "mesh axis %d splits an inner part of dimension %d of %s: a shard "
                             "would be %" PRId64 " separate pieces of it, not one range",
                             axis, dim, operand_text(w, o).text, outside(w, o, factor).most);
            return false;
        }
        if (inside(w, o, factor).most > 1 && (own.least % parts || own.most % parts)) {
            if (why)
                explain_uneven(why, w, axis, factor, o);
            return false;
        }
    }
    return true;
}

/* A split is a candidate if it is what S(d) of some input means: that of the outermost factor of
 * the dimension that earlier axes have not used up. */
static bool split_is_candidate(const walk *w, int factor)
{
    bool in_an_input = false;
    if (w->rule->factor[factor].kind == SBP_FACTOR_WHOLE)
        return false;
    for (int i = 0; i < w->rule->inputs; i++) {
        if (w->rule->factor[factor].dim[i] < 0)
            continue;
        in_an_input = true;
        bool used_up = w->local[factor].most == 1 && inside(w, i, factor).most > 1;
        if (outside(w, i, factor).most <= 1 && !used_up)
            return true;
    }
    return !in_an_input;
}

/* The first split of a variant's factor settles the variant. */
static bool suits_variant(const walk *w, int axis, int factor)
{
    int own = w->rule->factor[factor].variant;
    for (int a = 0; a < axis && own; a++) {
        int earlier = w->signature.factor[a];
        if (earlier >= 0 && w->rule->factor[earlier].variant &&
            w->rule->factor[earlier].variant != own)
            return false;
    }
    return true;
}

static void walk_axis(walk *w, int axis, const char *rejection);

static void try_split(walk *w, int axis, int factor, const char *rejection)
{
    sbp_text why;
    why.text[0] = '\0';
    if (!rejection && !split_is_valid(w, axis, factor, w->rejected_too ? &why : NULL)) {
        if (!w->rejected_too)
            return;
        rejection = why.text;
    }
    const sbp_factor *f = &w->rule->factor[factor];
    int reduced = f->kind == SBP_FACTOR_MAXED ? SBP_PARTIAL_MAX : SBP_PARTIAL;
    for (int o = 0; o < w->rule->operands; o++)
        w->signature.layout[o].on[axis] = f->dim[o] >= 0        ? f->dim[o]
                                          : o < w->rule->inputs ? SBP_BROADCAST
                                                                : reduced;
    w->signature.factor[axis] = factor;
    extents before = w->local[factor];
    w->local[factor] = split_extents(before, w->mesh->size[axis]);
    walk_axis(w, axis + 1, rejection);
    w->local[factor] = before;
}

/* Splits nothing: the `partial` inputs and then the outputs are P, and the rest is B. */
static void try_unsplit(walk *w, int axis, unsigned partial, const char *rejection)
{
    for (int o = 0; o < w->rule->operands; o++) {
        bool is_partial = o < w->rule->inputs ? sbp_has(partial, o) : partial != 0;
        w->signature.layout[o].on[axis] = is_partial ? SBP_PARTIAL : SBP_BROADCAST;
    }
    w->signature.factor[axis] = partial ? SBP_PARTIAL : SBP_BROADCAST;
    walk_axis(w, axis + 1, rejection);
}

static void walk_axis(walk *w, int axis, const char *rejection)
{
    const sbp_rule *rule = w->rule;
    if (axis == w->mesh->axes) {
        w->visit(w->context, &w->signature, rejection);
        return;
    }
    if (w->mesh->size[axis] == 1) {
        try_unsplit(w, axis, 0, rejection);
        return;
    }
    for (int f = 0; f < rule->factors; f++)
        if (!sbp_has(w->left_out[axis], f) && suits_variant(w, axis, f) && split_is_candidate(w, f))
            try_split(w, axis, f, rejection);
    if (sbp_has(w->left_out[axis], SBP_NO_FACTOR))
        return;
    try_unsplit(w, axis, 0, rejection);
    if (rule->linear_jointly && rule->linear)
        try_unsplit(w, axis, rule->linear, rejection);
    for (int i = 0; i < rule->inputs && !rule->linear_jointly; i++)
        if (sbp_has(rule->linear, i))
            try_unsplit(w, axis, 1U << i, rejection);
}

static void walk_all(walk *w)
{
    const sbp_rule *rule = w->rule;
    for (int o = 0; o < rule->operands; o++)
        w->signature.layout[o].axes = w->mesh->axes;
    for (int f = 0; f < rule->factors; f++)
        w->local[f] = (extents){rule->factor[f].size, rule->factor[f].size};
    walk_axis(w, 0, NULL);
}

void sbp_signatures_visit(const sbp_rule *rule, const sbp_mesh *mesh, bool rejected_too,
                          sbp_signature_visitor *visit, void *context)
{
    walk_all(&(walk){.rule = rule,
                     .mesh = mesh,
                     .rejected_too = rejected_too,
                     .visit = visit,
                     .context = context});
}

void sbp_signatures_visit_but(const sbp_rule *rule, const sbp_mesh *mesh,
                              const unsigned left_out[SBP_MAX_AXES], sbp_signature_visitor *visit,
                              void *context)
{
    walk w = {.rule = rule, .mesh = mesh, .visit = visit, .context = context};
    for (int a = 0; a < mesh->axes; a++)
        w.left_out[a] = left_out[a];
    walk_all(&w);
}

void sbp_signature_loosen(int factor[SBP_MAX_AXES], const sbp_rule *rule, const sbp_mesh *mesh)
{
    walk w = {.rule = rule, .mesh = mesh};
    for (int f = 0; f < rule->factors; f++)
        w.local[f] = (extents){rule->factor[f].size, rule->factor[f].size};
    for (int a = 0; a < mesh->axes; a++) {
        int f = factor[a];
        if (f >= 0 && suits_variant(&w, a, f) && split_is_candidate(&w, f) &&
            split_is_valid(&w, a, f, NULL))
            w.local[f] = split_extents(w.local[f], mesh->size[a]);
        else if (f >= 0)
            factor[a] = SBP_BROADCAST;
        w.signature.factor[a] = factor[a];
    }
}

const char *sbp_row_part_text(sbp_arena *arena, const sbp_row *row, int first, int stop)
{
    const char *text = "";
    for (int o = first; o < stop; o++)
        text = sbp_join(arena, text, " ", sbp_layout_text(&row->layout[o]).text);
    return text;
}

const char *sbp_row_text(sbp_arena *arena, const sbp_row *row)
{
    const char *inputs = sbp_row_part_text(arena, row, 0, row->inputs);
    return row->operands == row->inputs
               ? inputs
               : sbp_print(arena, "%s -> %s", inputs,
                           sbp_row_part_text(arena, row, row->inputs, row->operands));
}

const char *sbp_objection(sbp_arena *arena, const char *name, const sbp_layout *layout,
                          unsigned axes)
{
    const char *text = "";
    for (int a = 0; a < layout->axes; a++)
        if (sbp_has(axes, a))
            text = sbp_join(
                arena, text, " and ",
                sbp_print(arena, "%s on mesh axis %d", sbp_state_text(layout->on[a]).text, a));
    return sbp_print(arena, "%s is %s", name, text);
}
