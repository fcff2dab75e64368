#include "libsbp/rule.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

static sbp_factor *add_factor(sbp_rule *rule, int64_t size, sbp_factor_kind kind)
{
    assert(rule->factors < SBP_MAX_FACTORS);
    sbp_factor *factor = &rule->factor[rule->factors++];
    factor->size = size;
    factor->kind = kind;
    factor->variant = 0;
    for (int o = 0; o < SBP_MAX_OPERANDS; o++)
        factor->dim[o] = -1;
    return factor;
}

bool sbp_rule_are_beside(const sbp_rule *rule, int operand, int factor, int other)
{
    const sbp_factor *a = &rule->factor[factor];
    const sbp_factor *b = &rule->factor[other];
    return a->dim[operand] >= 0 && a->dim[operand] == b->dim[operand] && a->variant == b->variant;
}

bool sbp_rule_leads(const sbp_rule *rule, int operand, int factor)
{
    for (int f = 0; f < factor; f++)
        if (sbp_rule_are_beside(rule, operand, factor, f))
            return false;
    return rule->factor[factor].dim[operand] >= 0;
}

/* One operand's part of the text. */
typedef struct {
    bool ellipsis;
    const char *letters;
    int length;
} term;

typedef struct {
    sbp_rule *rule;
    const sbp_rule_text *text;
    term term[SBP_MAX_OPERANDS];
    int leading; /* the dimensions that "..." stands for: the first factors */
    sbp_factor *by_letter[128];
} binder;

static void split_terms(binder *b)
{
    sbp_rule *rule = b->rule;
    bool outputs = false;
    for (const char *at = b->text->text; *at;) {
        term t = {.ellipsis = *at == '.'};
        t.letters = at + (t.ellipsis ? 3 : 0);
        t.length = (int)strcspn(t.letters, ",-");
        if (outputs || rule->operands < rule->inputs)
            b->term[rule->operands++] = t;
        at = t.letters + t.length;
        if (*at == '-') {
            outputs = true;
            at += 2;
            if (!*at) /* a scalar output */
                b->term[rule->operands++] = (term){.letters = at};
        } else if (*at) {
            at++;
        }
    }
}

static sbp_factor_kind kind_of(const sbp_rule_text *text, char letter)
{
    if (text->whole && strchr(text->whole, letter))
        return SBP_FACTOR_WHOLE;
    if (text->summed && strchr(text->summed, letter))
        return SBP_FACTOR_SUMMED;
    return text->maxed && strchr(text->maxed, letter) ? SBP_FACTOR_MAXED : SBP_FACTOR_FREE;
}

static sbp_status mismatch(const binder *b, int input, int dim, int64_t expected, sbp_error *err)
{
    return SBP_BAD_INPUT(
        err, "input %d has shape %s, and rule %s needs its dimension %d to be %" PRId64, input,
        sbp_shape_text(&b->rule->shape[input]).text, b->text->text, dim, expected);
}

static sbp_status wrong_dims(const binder *b, int input, int expected, sbp_error *err)
{
    return SBP_BAD_INPUT(err, "input %d has shape %s, and rule %s needs it to be %d-D", input,
                         sbp_shape_text(&b->rule->shape[input]).text, b->text->text, expected);
}

static sbp_status bind_leading(binder *b, sbp_error *err)
{
    sbp_rule *rule = b->rule;
    for (int i = 0; i < rule->inputs; i++) {
        const term *t = &b->term[i];
        int extra = rule->shape[i].dims - t->length;
        if (extra < 0 || (extra > 0 && !t->ellipsis))
            return wrong_dims(b, i, t->length, err);
        b->leading = (int)sbp_max(b->leading, extra);
    }
    for (int f = 0; f < b->leading; f++) {
        sbp_factor *factor = add_factor(rule, 1, kind_of(b->text, '.'));
        int dim[SBP_MAX_INPUTS] = {0};
        for (int i = 0; i < rule->inputs; i++) {
            dim[i] = f - b->leading + rule->shape[i].dims - b->term[i].length;
            if (dim[i] >= 0 && factor->size == 1)
                factor->size = rule->shape[i].extent[dim[i]];
        }
        for (int i = 0; i < rule->inputs; i++) {
            if (dim[i] >= 0 && rule->shape[i].extent[dim[i]] == factor->size)
                factor->dim[i] = dim[i];
            else if (dim[i] >= 0 && (rule->shape[i].extent[dim[i]] != 1 || !b->text->broadcasts))
                return mismatch(b, i, dim[i], factor->size, err);
            else if (b->term[i].ellipsis && !b->text->broadcasts)
                return wrong_dims(b, i, b->leading + b->term[i].length, err);
        }
    }
    return SBP_OK;
}

static sbp_factor *letter_factor(binder *b, char letter, int64_t size_if_new)
{
    sbp_factor **factor = &b->by_letter[letter & 127];
    if (!*factor)
        *factor = add_factor(b->rule, size_if_new, kind_of(b->text, letter));
    return *factor;
}

static sbp_status bind_input(binder *b, int input, sbp_error *err)
{
    const term *t = &b->term[input];
    const sbp_shape *shape = &b->rule->shape[input];
    for (int k = 0; k < t->length; k++) {
        int dim = shape->dims - t->length + k;
        sbp_factor *factor = letter_factor(b, t->letters[k], shape->extent[dim]);
        if (factor->size != shape->extent[dim])
            return mismatch(b, input, dim, factor->size, err);
        factor->dim[input] = dim;
    }
    return SBP_OK;
}

static sbp_status bind_output(binder *b, int operand, const sbp_shape *to, sbp_error *err)
{
    const term *t = &b->term[operand];
    sbp_shape *shape = &b->rule->shape[operand];
    int leading = t->ellipsis ? b->leading : 0;
    shape->dims = leading + t->length;
    if (shape->dims > SBP_MAX_DIMS)
        return sbp_shape_check(shape, err);
    for (int dim = 0; dim < shape->dims; dim++) {
        sbp_factor *factor = &b->rule->factor[dim];
        if (dim >= leading) {
            char letter = t->letters[dim - leading];
            bool given = to && to->dims == shape->dims;
            if (!b->by_letter[letter & 127] && !given)
                return SBP_BAD_INPUT(err,
                                     "rule %s needs the output's %d-D shape; give it with --to",
                                     b->text->text, shape->dims);
            factor = letter_factor(b, letter, given ? to->extent[dim] : 0);
        }
        factor->dim[operand] = dim;
        shape->extent[dim] = factor->size;
    }
    if (to && !sbp_shape_equal(to, shape))
        return SBP_BAD_INPUT(err, "these inputs give an output of shape %s, not %s",
                             sbp_shape_text(shape).text, sbp_shape_text(to).text);
    return sbp_shape_check(shape, err);
}

sbp_status sbp_rule_bind(sbp_rule *rule, const sbp_rule_text *text, const sbp_shape *to,
                         sbp_error *err)
{
    binder b = {.rule = rule, .text = text};
    split_terms(&b);
    SBP_TRY(bind_leading(&b, err));
    for (int i = 0; i < rule->inputs; i++)
        SBP_TRY(bind_input(&b, i, err));
    for (int o = rule->inputs; o < rule->operands; o++)
        SBP_TRY(bind_output(&b, o, o == rule->inputs ? to : NULL, err));
    return SBP_OK;
}

static int64_t gcd(int64_t a, int64_t b)
{
    return b ? gcd(b, a % b) : a;
}

/* One side of a reshape, consumed from its outermost dimension. */
typedef struct {
    const sbp_shape *shape;
    int operand, dim;
    int64_t left; /* of the current dimension */
} side;

static void next_dim(side *s)
{
    s->dim++;
    s->left = s->dim < s->shape->dims ? s->shape->extent[s->dim] : 0;
}

/* Makes the rest of the current dimension a factor that only this side has. */
static int64_t take_whole(sbp_rule *rule, side *s)
{
    int64_t size = s->left;
    add_factor(rule, size, SBP_FACTOR_WHOLE)->dim[s->operand] = s->dim;
    next_dim(s);
    return size;
}

/* Peels common divisors off both shapes: (4,4,4) -> (8,8) is a,(bc),d -> (ab),(cd). Where what is
 * left is coprime, as in (3,4) -> (2,6), the sides share nothing until their products meet again.
 */
sbp_status sbp_rule_bind_reshape(sbp_rule *rule, const sbp_shape *to, sbp_error *err)
{
    if (!to)
        return SBP_BAD_INPUT(err, "the output's shape is missing; give it with --to");
    if (sbp_shape_elements(to) != sbp_shape_elements(&rule->shape[0]))
        return SBP_BAD_INPUT(
            err, "%s has %" PRId64 " elements and %s has %" PRId64 "; they must be equal",
            sbp_shape_text(&rule->shape[0]).text, sbp_shape_elements(&rule->shape[0]),
            sbp_shape_text(to).text, sbp_shape_elements(to));
    rule->operands = 2;
    rule->shape[1].dims = to->dims;
    memcpy(rule->shape[1].extent, to->extent, (size_t)to->dims * sizeof *to->extent);
    side in = {&rule->shape[0], 0, -1, 0};
    side out = {&rule->shape[1], 1, -1, 0};
    next_dim(&in);
    next_dim(&out);
    while (in.left && out.left) {
        int64_t common = gcd(in.left, out.left);
        if (common > 1 || in.left == out.left) {
            sbp_factor *factor = add_factor(rule, common, SBP_FACTOR_FREE);
            factor->dim[0] = in.dim;
            factor->dim[1] = out.dim;
            if ((in.left /= common) == 1)
                next_dim(&in);
            if ((out.left /= common) == 1)
                next_dim(&out);
        } else if (in.left == 1 || out.left == 1) {
            next_dim(in.left == 1 ? &in : &out);
        } else {
            int64_t taken_in = take_whole(rule, &in);
            int64_t taken_out = take_whole(rule, &out);
            while (taken_in != taken_out) {
                if (taken_in < taken_out)
                    taken_in *= take_whole(rule, &in);
                else
                    taken_out *= take_whole(rule, &out);
            }
        }
    }
    return SBP_OK;
}
